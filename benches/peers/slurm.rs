//! Debian's Slurm, tuned for short jobs. It needs root, for its namespaces.

use std::process::Command;

use crate::common::harness::{Cluster, Ran, WITH_REAL_SLURM, until};
use crate::common::{seconds, time};
use crate::{Scheduler, await_size, compare_in};

/// Its nodes share the machine, and each has as many CPUs as one of the benchmarks has slots.
const NODES: [(&str, u32); 3] = [("n1", 2), ("n2", 16), ("n3", 8)];
const GROWING_TASKS: u32 = 5000;
/// Each takes Slurm minutes.
const GROWING_ROUNDS: usize = 3;

pub struct Slurm {
    folder: Cluster,
    node: &'static str,
    slots: u32,
}

/// Unless it cannot be had, or this is that run.
pub fn has_run_again_beside_slurm() -> bool {
    if std::env::var_os("SLURM_SANDBOX").is_some() {
        return false;
    }
    if !rustix::process::geteuid().is_root() {
        eprintln!("Slurm, HyperQueue and Nomad are left out, as they need root");
        return false;
    }
    let mut again = Command::new(WITH_REAL_SLURM);
    again.arg(std::env::current_exe().unwrap()).args(std::env::args().skip(1));
    let cpus = NODES.map(|(_, cpus)| cpus.to_string()).join(" ");
    assert!(
        again
            .env("SLURM_NODE_CPUS", cpus)
            .env("SLURM_SETTING", "MinJobAge=10")
            .status()
            .unwrap()
            .success()
    );
    true
}

impl Slurm {
    pub fn find(slots: u32) -> Option<Self> {
        let mut folder = Cluster::unstarted("");
        folder.variables.push(("SLURM_CONF", std::env::var("SLURM_CONF").ok()?));
        Some(Self { folder, node: NODES.iter().find(|(_, cpus)| *cpus == slots)?.0, slots })
    }

    fn command(&self, program: &str, arguments: &str) -> Command {
        let mut command = self.folder.command(program);
        command.args(["--nodelist", self.node]).args(arguments.split(' '));
        command
    }

    /// Each task adds a line to a file, since Slurm keeps no record for long.
    fn sbatch(&self, options: &str) -> String {
        let mut sbatch =
            self.command("sbatch", &format!("--parsable --output=/dev/null {options}"));
        Ran::of(sbatch.args(["--wrap", "echo >> ran"])).ok().trim().into()
    }

    /// From the first task to the last, scaled to all of them. The wait for Slurm's next pass would
    /// weigh on its small share of work, and `sbatch --wait` looks ever more seldom.
    fn time_until_ran(&self, tasks: u32, start: impl FnOnce()) -> f64 {
        self.folder.touch("ran");
        let wait_for = |count| await_size(&self.folder.path("ran"), count);
        start();
        wait_for(1);
        let time = seconds(|| wait_for(tasks));
        self.settle();
        time * f64::from(tasks) / f64::from(tasks - 1)
    }

    fn settle(&self) {
        until("Slurm is idle", || {
            Ran::of(&mut self.command("squeue", "--noheader")).ok().is_empty()
        });
    }

    /// The same array, on an XCE cluster that has no worker until it has obtained one from Slurm.
    pub fn beside_provisioned_workers(&self) {
        let grown = || {
            let mut cluster = Cluster::unstarted(&format!(
                "[local_worker]\nenabled = false\n[[provisioner]]\nname = 'hpc'\nsbatch = ['--nodelist={}']\n\
                 cpus = {}\nmax_workers = 2\ntime = '1h'\nidle_timeout = '1s'\nlog_dir = '.'",
                self.node,
                self.slots / 2
            ));
            cluster.variables = self.folder.variables.clone();
            cluster.start_controller();
            let submit = format!(
                "submit --wait --array 1-{GROWING_TASKS} --stdout none -- sh -c 'echo >> ran'"
            );
            let (time, _) = time(&mut cluster.xcectl(&submit));
            assert_eq!(cluster.lines("ran").len(), GROWING_TASKS as usize);
            self.settle();
            time
        };
        compare_in(
            GROWING_ROUNDS,
            &format!(
                "An array of {GROWING_TASKS} on {} of Slurm's CPUs, in {GROWING_ROUNDS} rounds, s",
                self.slots
            ),
            2,
            vec![
                ("XCE, from no workers", Box::new(grown)),
                ("submitted to Slurm", Box::new(|| self.array(GROWING_TASKS))),
            ],
        );
    }
}

impl Scheduler for Slurm {
    fn name(&self) -> &'static str {
        "Slurm"
    }

    fn most_tasks(&self) -> u32 {
        200
    }

    fn array(&self, tasks: u32) -> f64 {
        self.time_until_ran(tasks, || drop(self.sbatch(&format!("--array=1-{tasks}"))))
    }

    fn run(&self) -> f64 {
        time(&mut self.command("srun", "/bin/true")).0
    }

    fn submit(&self) -> f64 {
        let (time, id) = time(&mut self.command("sbatch", "--parsable --hold --wrap=true"));
        Ran::of(self.folder.command("scancel").arg(id.trim())).ok();
        time
    }

    fn chain(&self, hops: u32) -> f64 {
        let first = self.sbatch("--hold");
        (1..hops).fold(first.clone(), |before, _| {
            self.sbatch(&format!("--dependency=afterok:{before}"))
        });
        self.time_until_ran(hops, || {
            drop(Ran::of(self.folder.command("scontrol").args(["release", &first])).ok())
        })
    }
}
