//! The real programs, durable and over TLS, against what the kernel does with no scheduler at all.
//! Rounds are interleaved, and the results are ratios within this one run.

mod common;
mod flows;

use std::ffi::{CString, c_char};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use common::{is_wanted, percentile, seconds, spread};

const ROUNDS: usize = 5;
const TASKS: u32 = 10_000;
const RUNS_PER_ROUND: usize = 100;
/// Both sides get this environment.
const PATH: &str = "/usr/bin:/bin";

struct Cluster {
    controller: Child,
    folder: tempfile::TempDir,
}

impl Cluster {
    fn start(slots: u32) -> Self {
        // Beside the build, as the temporary folder may be in memory, where a sync costs nothing.
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let settings = format!(
            "state_dir = 'state'\nlisten = '127.0.0.1:0'\n[local_worker]\ncpus = {slots}\n"
        );
        std::fs::write(folder.path().join("controller.conf"), settings).unwrap();
        let mut xced = Self::command(&folder, env!("CARGO_BIN_EXE_xced"));
        let mut controller =
            xced.args(["-c", "controller.conf"]).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(controller.stderr.take().unwrap()).lines();
        assert!(log.any(|line| line.unwrap().contains("ready on")), "xced did not start");
        Self { controller, folder }
    }

    fn command(folder: &tempfile::TempDir, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(folder).stdin(Stdio::null()).env_clear().env("PATH", PATH);
        command.env("XCE_ACCESS", folder.path().join("state/admin.access"));
        command
    }

    fn xcectl(&self, arguments: &str) -> String {
        let mut command = Self::command(&self.folder, env!("CARGO_BIN_EXE_xcectl"));
        let output = command.args(arguments.split_whitespace()).output().unwrap();
        assert!(output.status.success(), "xcectl {arguments}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.xcectl("shutdown");
        self.controller.wait().unwrap();
    }
}

/// Spawns and reaps `/bin/true` `count` times, on `slots` threads.
fn spawn_loop(slots: u32, count: u32) {
    let taken = AtomicU32::new(0);
    let slot = || {
        let (program, path) = (c"/bin/true", CString::new(format!("PATH={PATH}")).unwrap());
        let [argv, envp] =
            [program, &path].map(|word| [word.as_ptr() as *mut c_char, std::ptr::null_mut()]);
        while taken.fetch_add(1, Ordering::Relaxed) < count {
            let (mut pid, mut status, none) = (0, -1, std::ptr::null());
            // SAFETY: both lists end in NULL, and their strings outlive the calls.
            unsafe {
                assert_eq!(
                    libc::posix_spawn(
                        &mut pid,
                        program.as_ptr(),
                        none,
                        none.cast(),
                        argv.as_ptr(),
                        envp.as_ptr()
                    ),
                    0
                );
                libc::waitpid(pid, &mut status, 0);
            }
            assert_eq!(status, 0);
        }
    };
    std::thread::scope(|scope| {
        (1..slots).for_each(|_| drop(scope.spawn(slot)));
        slot();
    });
}

fn launch_rate(slots: u32) {
    let cluster = Cluster::start(slots);
    let (mut bare, mut xce) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        bare.push(f64::from(TASKS) / seconds(|| spawn_loop(slots, TASKS)));
        let mut id = String::new();
        let submit = format!("submit --wait --array 1-{TASKS} --stdout none -- /bin/true");
        xce.push(f64::from(TASKS) / seconds(|| id = cluster.xcectl(&submit)));
        let job: serde_json::Value =
            serde_json::from_str(&cluster.xcectl(&format!("show --json {id}"))).unwrap();
        assert_eq!(job["counts"]["done"], TASKS);
    }
    report_rates(&format!("Array of {TASKS} /bin/true on {slots} slots"), &bare, &xce);
}

fn report_rates(title: &str, bare: &[f64], xce: &[f64]) {
    let ratios: Vec<_> = xce.iter().zip(bare).map(|(xce, bare)| xce / bare).collect();
    println!("{title}");
    println!("  posix_spawn loop, tasks/s   {}", spread(bare, 0));
    println!("  XCE, tasks/s                {}", spread(xce, 0));
    println!("  ratio                       {}", spread(&ratios, 2));
}

fn run_latency() {
    let cluster = Cluster::start(2);
    let run = || {
        let mut command = Cluster::command(&cluster.folder, env!("CARGO_BIN_EXE_xcectl"));
        assert!(command.args(["run", "--", "/bin/true"]).status().unwrap().success());
    };
    let median_ms = |work: &dyn Fn()| {
        percentile(&(0..RUNS_PER_ROUND).map(|_| 1e3 * seconds(work)).collect::<Vec<_>>(), 0.5)
    };
    let (mut bare, mut xce) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        bare.push(median_ms(&|| spawn_loop(1, 1)));
        xce.push(median_ms(&run));
    }
    let ratios: Vec<_> = xce.iter().zip(&bare).map(|(xce, bare)| xce / bare).collect();
    println!("xcectl run -- /bin/true, back to back");
    println!("  spawn and reap, p50 ms      {}", spread(&bare, 2));
    println!("  XCE, p50 ms                 {}", spread(&xce, 2));
    println!("  ratio                       {}", spread(&ratios, 1));
}

/// The sum of these fields of a process's `smaps_rollup`.
fn kib(pid: u32, fields: &[&str]) -> f64 {
    let rollup = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    let wanted = rollup
        .lines()
        .filter_map(|line| line.split_once(':'))
        .filter(|(name, _)| fields.contains(name));
    wanted.map(|(_, value)| value.trim_end_matches("kB").trim().parse::<f64>().unwrap()).sum()
}

fn huge_array() {
    let (mut times, mut growths) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let cluster = Cluster::start(2);
        cluster.xcectl("queue inactivate normal");
        // The first submits make the threads' buffers, which are not the array's cost.
        (0..8).for_each(|_| drop(cluster.xcectl("submit -- /bin/true")));
        let before = kib(cluster.controller.id(), &["Rss"]);
        times.push(1e3 * seconds(|| drop(cluster.xcectl("submit --array 1-1000000 -- /bin/true"))));
        growths.push(kib(cluster.controller.id(), &["Rss"]) - before);
        assert!(cluster.xcectl("cluster").contains("1000008 pending"));
    }
    println!("A pending array of a million");
    println!("  xcectl submit, ms           {}", spread(&times, 1));
    println!("  controller's growth, KiB    {}", spread(&growths, 0));
}

fn footprint() {
    let cluster = Cluster::start(2);
    let parent = |pid: u32| {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        stat.rsplit_once(')').unwrap().1.split_whitespace().nth(1).unwrap().parse::<u32>().unwrap()
    };
    cluster.xcectl("submit --wait --array 1-1000 --stdout none -- /bin/true");
    std::fs::write(cluster.folder.path().join("parent.sh"), "echo $PPID").unwrap();
    let shepherd: u32 = cluster.xcectl("run -- sh parent.sh").trim().parse().unwrap();
    let worker = parent(shepherd);
    let cpu_ms = || {
        let tasks = std::fs::read_dir(format!("/proc/{worker}/task")).unwrap();
        let stats = tasks
            .filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("schedstat")).ok());
        stats.map(|stat| stat.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e6).sum::<f64>()
    };
    let before = cpu_ms();
    std::thread::sleep(std::time::Duration::from_secs(10));
    println!("Idle, after 1,000 tasks");
    println!("  worker, resident KiB        {:.0}", kib(worker, &["Rss"]));
    println!("  worker, CPU ms in 10 s      {:.1}", cpu_ms() - before);
    // A shepherd is not dumpable, so only root may look at it.
    if rustix::process::geteuid().is_root() {
        println!(
            "  shepherd, private KiB       {:.0}",
            kib(shepherd, &["Private_Clean", "Private_Dirty"])
        );
    }
    println!("  controller, resident KiB    {:.0}", kib(cluster.controller.id(), &["Rss"]));
}

fn main() {
    let cores = std::thread::available_parallelism().unwrap().get() as u32;
    println!("{cores} cores; medians of {ROUNDS} rounds, with their ranges");
    let parts: [(&str, &dyn Fn()); 8] = [
        ("launch", &|| launch_rate(cores)),
        ("oversubscribed", &|| launch_rate(8 * cores)),
        ("run", &run_latency),
        ("array", &huge_array),
        ("footprint", &footprint),
        ("chain", &flows::chain),
        ("up-to-date", &flows::up_to_date),
        ("functions", &|| flows::functions(cores)),
    ];
    parts.into_iter().filter(|(name, _)| is_wanted(name)).for_each(|(_, part)| part());
}
