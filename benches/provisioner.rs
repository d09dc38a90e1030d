//! One array on Debian's Slurm: submitted to it directly, and to an XCE cluster with no workers that
//! must first obtain them from it. It needs root, for Slurm's namespaces.

#[allow(dead_code, reason = "the other benchmarks use the rest")]
mod common;
#[path = "../tests/cluster/harness/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
mod harness;

use std::process::Command;

use common::{seconds, spread};
use harness::{Cluster, Ran, until};

const ROUNDS: usize = 3;
const TASKS: usize = 5000;

fn slurm(line: &str) -> String {
    Ran::of(Command::new("sh").args(["-c", line])).ok()
}

/// Each task leaves its index in a file, so both sides are checked alike.
fn check(cluster: &Cluster, file: &str) {
    let mut ran: Vec<usize> = cluster.lines(file).iter().map(|it| it.parse().unwrap()).collect();
    ran.sort();
    assert_eq!(ran, Vec::from_iter(1..=TASKS));
}

fn main() {
    let (Some(_), Ok(conf)) = (std::env::var_os("SLURM_SANDBOX"), std::env::var("SLURM_CONF"))
    else {
        if harness::is_root("the benchmark beside Slurm") {
            let mut again = Command::new(harness::WITH_REAL_SLURM);
            again.arg(std::env::current_exe().unwrap()).env("SLURM_SETTING", "MinJobAge=10");
            assert!(again.status().unwrap().success());
        }
        return;
    };
    let (mut direct, mut grown) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let mut cluster = Cluster::unstarted(
            "[local_worker]\nenabled = false\n[[provisioner]]\nname = 'hpc'\nsbatch = []\ncpus = 4\n\
             max_workers = 2\ntime = '1h'\nidle_timeout = '1s'\nlog_dir = '.'",
        );
        cluster.variables.push(("SLURM_CONF", conf.clone()));
        cluster.start_controller();
        let submit = format!(
            "submit --wait --array 1-{TASKS} --stdout none -- sh -c 'echo $XCE_ARRAY_INDEX >> grown'"
        );
        grown.push(seconds(|| drop(cluster.ok(&submit))));
        check(&cluster, "grown");
        until("the allocations are given back", || slurm("squeue -h").is_empty());

        // `sbatch --wait` looks ever more seldom, which would count against Slurm.
        let mut sbatch = cluster.command("sbatch");
        sbatch.args([&format!("--array=1-{TASKS}"), "--output=/dev/null", "--wrap"]);
        sbatch.arg("echo $SLURM_ARRAY_TASK_ID >> direct");
        direct.push(seconds(|| {
            Ran::of(&mut sbatch).ok();
            while cluster.lines("direct").len() < TASKS {
                std::thread::sleep(std::time::Duration::from_millis(200));
            }
        }));
        check(&cluster, "direct");
        until("Slurm is idle", || slurm("squeue -h").is_empty());
    }
    let ratios: Vec<_> = direct.iter().zip(&grown).map(|(direct, grown)| direct / grown).collect();
    println!("An array of {TASKS} on two Slurm nodes of 4 CPUs; medians of {ROUNDS} rounds");
    println!("  submitted to Slurm, s       {}", spread(&direct, 1));
    println!("  XCE, from no workers, s     {}", spread(&grown, 2));
    println!("  ratio                       {}", spread(&ratios, 1));
}
