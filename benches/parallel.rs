//! Tasks across eight workers against spawning them directly, and how fast a resize spreads.
//!
//! This program is the job's command too, so that it times `xcectl tasks` from inside a job.

mod common;

use std::io::{BufRead, BufReader, Lines};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use common::{is_wanted, percentile, spread};
use serde_json::Value;

const ROUNDS: usize = 5;
const RUNS_PER_ROUND: usize = 40;
const WORKERS: usize = 8;
const TASKS: usize = 64;
const RESIZES: usize = 100;
const XCECTL: &str = env!("CARGO_BIN_EXE_xcectl");

struct Cluster {
    /// The controller comes last, to be stopped last.
    daemons: Vec<Child>,
    folder: tempfile::TempDir,
}

impl Cluster {
    fn start() -> Self {
        // Beside the build, as the temporary folder may be in memory, where a sync costs nothing.
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let settings =
            "state_dir = 'state'\nlisten = '127.0.0.1:0'\n[local_worker]\nenabled = false\n";
        std::fs::write(folder.path().join("controller.conf"), settings).unwrap();
        let mut cluster = Self { daemons: Vec::new(), folder };
        cluster.daemon(env!("CARGO_BIN_EXE_xced"), "-c controller.conf", "ready on");
        cluster.xcectl("access issue --role worker -o workers.access");
        for number in 0..WORKERS {
            let arguments = format!(
                "--access workers.access --name n{number} --state-dir n{number} --cpus {}",
                TASKS / WORKERS
            );
            cluster.daemon(env!("CARGO_BIN_EXE_xce-worker"), &arguments, "joined");
        }
        cluster
    }

    fn daemon(&mut self, program: &str, arguments: &str, ready: &str) {
        let mut daemon = self.command(program, arguments).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(daemon.stderr.take().unwrap()).lines();
        assert!(log.any(|line| line.unwrap().contains(ready)), "{program} did not start");
        self.daemons.insert(0, daemon);
    }

    fn command(&self, program: &str, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.args(arguments.split_whitespace()).current_dir(&self.folder).stdin(Stdio::null());
        command.env_clear().env("PATH", "/usr/bin:/bin");
        command.env("XCE_ACCESS", self.folder.path().join("state/admin.access"));
        command
    }

    fn xcectl(&self, arguments: &str) -> String {
        let output = self.command(XCECTL, arguments).output().unwrap();
        assert!(output.status.success(), "xcectl {arguments}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for daemon in &mut self.daemons {
            let pid = rustix::process::Pid::from_child(daemon);
            rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
            daemon.wait().unwrap();
        }
    }
}

fn milliseconds(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    1e3 * started.elapsed().as_secs_f64()
}

/// Starts all of them, a share from each core, and then waits for all.
fn spawn_directly(cores: usize) {
    let share = || {
        let spawn = |_| Command::new("/bin/true").spawn().unwrap();
        let children: Vec<_> = (0..TASKS / cores).map(spawn).collect();
        children.into_iter().for_each(|mut child| assert!(child.wait().unwrap().success()));
    };
    std::thread::scope(|scope| {
        (1..cores).for_each(|_| drop(scope.spawn(share)));
        share();
    });
}

fn time_tasks_in_this_job(cores: usize) {
    let through_xce = || {
        let mut tasks = Command::new(XCECTL);
        assert!(tasks.args(["tasks", "--", "/bin/true"]).status().unwrap().success());
    };
    let median = |work: &dyn Fn()| {
        percentile(&Vec::from_iter((0..RUNS_PER_ROUND).map(|_| milliseconds(work))), 0.5)
    };
    let first = milliseconds(through_xce);
    let rounds = (0..ROUNDS).map(|_| (median(&|| spawn_directly(cores)), median(&through_xce)));
    let (bare, xce): (Vec<_>, Vec<_>) = rounds.unzip();
    let ratios: Vec<_> = xce.iter().zip(&bare).map(|(xce, bare)| xce / bare).collect();
    println!(
        "{} /bin/true over {WORKERS} workers, started and ended",
        std::env::var("XCE_SIZE").unwrap()
    );
    println!("  spawned directly, p50 ms    {}", spread(&bare, 1));
    println!("  xcectl tasks, p50 ms        {}", spread(&xce, 1));
    println!("  ratio                       {}", spread(&ratios, 2));
    println!("  the job's first, ms         {first:.1}");
}

fn tasks(cluster: &Cluster, cores: usize) {
    let options = format!("run --nodes {WORKERS} --tasks-per-node {} --", TASKS / WORKERS);
    let mut run = cluster.command(XCECTL, &options);
    run.arg(std::env::current_exe().unwrap()).env("BENCH_SPAWNING_THREADS", cores.to_string());
    assert!(run.status().unwrap().success());
}

fn generation_in(file: &Path) -> u64 {
    serde_json::from_slice::<Value>(&std::fs::read(file).unwrap()).unwrap()["generation"]
        .as_u64()
        .unwrap()
}

/// The generation in the next line of `members --watch` that has that many hosts.
fn await_size(watch: &mut Lines<BufReader<ChildStdout>>, size: usize) -> u64 {
    let line = watch.map(Result::unwrap).find(|line| line.matches(':').count() == size).unwrap();
    line.split(' ').next().unwrap().parse().unwrap()
}

/// From before `xcectl resize` starts until every survivor's members file has the new generation.
fn resize(cluster: &Cluster) {
    let member = "echo $XCE_MEMBERS_FILE > file.$XCE_MEMBER; exec sleep 1000";
    std::fs::write(cluster.folder.path().join("member.sh"), member).unwrap();
    let id = cluster.xcectl(&format!("submit --nodes 1:{WORKERS} --stdout none member.sh"));
    let mut watcher = cluster
        .command(XCECTL, &format!("members --watch {id}"))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut watch = BufReader::new(watcher.stdout.take().unwrap()).lines();
    let file_of = |member: usize| loop {
        match std::fs::read_to_string(cluster.folder.path().join(format!("file.{member}"))) {
            Ok(path) if path.ends_with('\n') => break path.trim_end().to_owned(),
            _ => std::thread::sleep(Duration::from_millis(1)),
        }
    };
    let survivors: Vec<_> = (1..WORKERS).map(file_of).collect();

    let mut generation = await_size(&mut watch, WORKERS);
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..RESIZES {
        for (size, times) in [WORKERS - 1, WORKERS].into_iter().zip(&mut times) {
            times.push(milliseconds(|| {
                cluster.xcectl(&format!("resize {id} {size}"));
                while survivors.iter().any(|file| generation_in(Path::new(file)) <= generation) {
                    std::thread::sleep(Duration::from_micros(200));
                }
            }));
            generation = await_size(&mut watch, size);
        }
    }
    cluster.xcectl(&format!("cancel {id}"));
    watcher.wait().unwrap();
    println!("A resize, until all {} survivors have it; {RESIZES} of each", WORKERS - 1);
    for (name, times) in ["shrinking, ms", "growing, ms"].into_iter().zip(times) {
        println!("  {name:28}{}", spread(&times, 1));
    }
}

fn main() {
    if let Ok(cores) = std::env::var("BENCH_SPAWNING_THREADS") {
        return time_tasks_in_this_job(cores.parse().unwrap());
    }
    let cores = std::thread::available_parallelism().unwrap().get();
    println!("{cores} cores; medians, with their ranges");
    let cluster = Cluster::start();
    if is_wanted("tasks") {
        // Not from more threads than XCE has workers to spawn from.
        tasks(&cluster, 1 << cores.min(WORKERS).ilog2());
    }
    if is_wanted("resize") {
        resize(&cluster);
    }
}
