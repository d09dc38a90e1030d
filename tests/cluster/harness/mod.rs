//! A real cluster for one test: its own folder, home and port, and nothing left running after it.

mod daemon;
mod group;
mod http;
mod network;
mod person;
mod raw;
mod terminal;

use std::ffi::OsStr;
use std::fmt::Display;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::Value;

#[allow(unused_imports, reason = "the benchmarks share this module")]
pub use daemon::stop_passing_on_ignored_signals;
pub use daemon::{Daemon, is_alive, memory_kib, signal};
pub use group::{Group, TRIO, free_address};
pub use http::{Api, WITH_API};
pub use network::Network;
#[allow(unused_imports, reason = "the benchmarks share this module")]
pub use person::Person;
pub use raw::RawLink;
#[allow(unused_imports, reason = "the benchmarks share this module")]
pub use terminal::Terminal;
pub use xce_test_runner::{needs_root, skip};

/// How long a condition may take. It only ends tests that have already failed.
const PATIENCE: Duration = Duration::from_secs(90);
/// Every process of a cluster inherits this variable, which is how strays are found.
const MARKER: &str = "XCE_TEST_CLUSTER";

/// Runs a command beside a throw-away Slurm, which its `SLURM_CONF` names.
pub const WITH_REAL_SLURM: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/slurm/with-real-slurm.sh");

/// Polls until `condition` gives something.
#[track_caller]
pub fn until_some<T>(what: &str, mut condition: impl FnMut() -> Option<T>) -> T {
    let (started, mut pause) = (Instant::now(), Duration::from_millis(2));
    loop {
        if let Some(value) = condition() {
            return value;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}

#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    until_some(what, || condition().then_some(()));
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}

/// A shell command that ends once the test has called [`Cluster::touch`] with that name.
pub fn gate(name: &str) -> String {
    format!("until [ -e {name} ]; do sleep 0.02; done")
}

/// The folder of the programs under test.
pub fn programs() -> &'static Path {
    Path::new(env!("CARGO_BIN_EXE_xced")).parent().unwrap()
}

/// How a command ended.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    /// Its stdout.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout
    }

    /// Its stderr.
    #[track_caller]
    pub fn failed(self) -> String {
        assert!(self.code.is_some_and(|code| code != 0), "{self:#?}");
        self.stderr
    }
}

pub struct Cluster {
    folder: tempfile::TempDir,
    pub controller: Option<Daemon>,
    /// Added to every command's environment.
    pub variables: Vec<(&'static str, String)>,
}

impl Cluster {
    /// Only the folder and `controller.conf`, to which `settings` are added.
    pub fn unstarted(settings: &str) -> Self {
        let folder = tempfile::Builder::new().prefix("xce-test-").tempdir().unwrap();
        let cluster = Self { folder, controller: None, variables: Vec::new() };
        std::fs::create_dir(cluster.path("tmp")).unwrap();
        // Jobs of other users run here too.
        for shared in [cluster.path(""), cluster.path("tmp")] {
            std::fs::set_permissions(shared, PermissionsExt::from_mode(0o1777)).unwrap();
        }
        cluster.configure(settings);
        cluster
    }

    pub fn start(settings: &str) -> Self {
        let mut cluster = Self::unstarted(settings);
        cluster.start_controller();
        cluster
    }

    /// With a local worker named `local`.
    pub fn with_cpus(cpus: u32, settings: &str) -> Self {
        Self::start(&format!("{settings}\n[local_worker]\nname = 'local'\ncpus = {cpus}\n"))
    }

    pub fn without_workers(settings: &str) -> Self {
        Self::start(&format!("{settings}\n[local_worker]\nenabled = false\n"))
    }

    pub fn configure(&self, settings: &str) {
        self.write(
            "controller.conf",
            format!("state_dir = 'state'\nlisten = '127.0.0.1:0'\n{settings}"),
        );
    }

    pub fn start_controller(&mut self) {
        let mut daemon = self.daemon("xced", "-c controller.conf");
        daemon.wait_for_log("ready on");
        self.controller = Some(daemon);
    }

    /// Sends the signal, and waits for the controller to exit. Returns its log.
    pub fn stop_controller(&mut self, signal: Signal) -> String {
        let mut daemon = self.controller.take().expect("the controller is running");
        daemon.signal(signal);
        daemon.wait();
        daemon.log()
    }

    pub fn crash_and_restart(&mut self) {
        self.stop_controller(Signal::KILL);
        self.start_controller();
    }

    pub fn controller(&self) -> &Daemon {
        self.controller.as_ref().expect("the controller is running")
    }

    /// Starts a worker, and waits until it has joined. Its folder goes by its name.
    pub fn worker(&self, name: &str, arguments: &str) -> Daemon {
        let mut daemon = self.spawn_worker(name, arguments);
        daemon.wait_for_log("joined");
        daemon
    }

    pub fn spawn_worker(&self, name: &str, arguments: &str) -> Daemon {
        if !self.path("workers.access").exists() {
            self.ok("access issue --role worker -o workers.access");
        }
        self.daemon(
            "xce-worker",
            &format!("--access workers.access --name {name} --state-dir {name}.state {arguments}"),
        )
    }

    /// Starts one of XCE's programs in the background.
    pub fn daemon(&self, program: &str, arguments: &str) -> Daemon {
        Daemon::spawn(self.command(program).args(words(arguments)), self.folder.path())
    }

    /// A program that runs in the cluster's folder, as its administrator, with XCE on `PATH`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.folder.path()).stdin(Stdio::null()).env_clear();
        command.env("PATH", format!("{}:/usr/local/bin:/usr/bin:/bin", programs().display()));
        command
            .env("HOME", self.folder.path())
            .env("TMPDIR", self.path("tmp"))
            .env(MARKER, self.folder.path());
        command.env("XCE_ACCESS", self.admin_access()).envs(self.variables.clone());
        command
    }

    /// `arguments` are split as a shell would.
    pub fn xcectl(&self, arguments: &str) -> Command {
        let mut command = self.command("xcectl");
        command.args(words(arguments));
        command
    }

    pub fn run(&self, arguments: &str) -> Ran {
        Ran::of(&mut self.xcectl(arguments))
    }

    /// The stdout of an xcectl command that must succeed.
    #[track_caller]
    pub fn ok(&self, arguments: &str) -> String {
        self.run(arguments).ok()
    }

    /// The stderr of an xcectl command that must fail.
    #[track_caller]
    pub fn fails(&self, arguments: &str) -> String {
        self.run(arguments).failed()
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("--json {arguments}"))).unwrap()
    }

    #[track_caller]
    pub fn rows(&self, arguments: &str) -> Vec<Value> {
        serde_json::from_value(self.json(arguments)).unwrap()
    }

    /// All that are kept.
    pub fn events(&self) -> Vec<Value> {
        let lines = self.ok("events --after 0 --json");
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Submits a shell command.
    #[track_caller]
    pub fn submit(&self, options: &str, script: &str) -> u64 {
        let mut command = self.xcectl(&format!("submit {options} -- sh -c"));
        Ran::of(command.arg(script)).ok().trim().parse().unwrap()
    }

    /// What `show --json` prints.
    #[track_caller]
    pub fn job(&self, id: impl Display) -> Value {
        self.json(&format!("show {id}"))
    }

    #[track_caller]
    pub fn wait_for_state(&self, id: impl Display, state: &str) -> Value {
        until_some(&format!("job {id} is {state}"), || {
            Some(self.job(&id)).filter(|job| job["state"] == state)
        })
    }

    /// Waits for the job to end in any way.
    #[track_caller]
    pub fn ended(&self, id: impl Display) -> Value {
        let waited = self.run(&format!("wait --timeout {}s {id}", PATIENCE.as_secs()));
        let job = self.job(id);
        assert!(
            matches!(waited.code, Some(0 | 1)) && !job["ended_at"].is_null(),
            "{waited:#?}\n{job:#}"
        );
        job
    }

    #[track_caller]
    pub fn done(&self, id: impl Display) -> Value {
        let job = self.ended(id);
        assert_eq!(job["state"], "done", "{job:#}");
        job
    }

    /// Null if there is no such host.
    pub fn host(&self, name: &str) -> Value {
        self.rows("hosts").into_iter().find(|host| host["name"] == name).unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for_host(&self, name: &str, state: &str) -> Value {
        until_some(&format!("host {name} is {state}"), || {
            Some(self.host(name)).filter(|host| host["state"] == state)
        })
    }

    /// An access file for a client that is not an administrator. Returns the option that uses it.
    pub fn as_user(&self, user: &str) -> String {
        self.ok(&format!("access issue --role client --name {user} -o {user}.access --force"));
        format!("--access {user}.access")
    }

    pub fn admin_access(&self) -> PathBuf {
        self.path("state/admin.access")
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn touch(&self, name: &str) {
        self.write(name, "");
    }

    /// Empty if the file is missing.
    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&std::fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }

    pub fn lines(&self, name: &str) -> Vec<String> {
        self.read(name).lines().map(Into::into).collect()
    }

    /// Waits until the file has that many whole lines, and returns all of its lines.
    #[track_caller]
    pub fn wait_for_lines(&self, name: &str, count: usize) -> Vec<String> {
        until(&format!("{name} has {count} lines"), || {
            self.read(name).matches('\n').count() >= count
        });
        self.lines(name)
    }

    /// The processes that descend from this cluster's commands.
    pub fn processes(&self) -> Vec<u32> {
        let marker = format!("{MARKER}={}", self.folder.path().display());
        let is_ours = |pid: &u32| {
            let environment = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            let folder = std::fs::read_link(format!("/proc/{pid}/cwd"));
            environment.split(|&byte| byte == 0).any(|entry| entry == marker.as_bytes())
                || folder.is_ok_and(|folder| folder.starts_with(self.folder.path()))
        };
        let pids = std::fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        // Only root can read a shepherd's variables, so anyone else knows it by its job.
        let shepherd_of = |pid: &u32| {
            let status = |pid: u32| std::fs::read_to_string(format!("/proc/{pid}/status")).ok();
            let parent = status(*pid)?
                .lines()
                .find_map(|line| line.strip_prefix("PPid:\t")?.parse().ok())?;
            status(parent)?.starts_with("Name:\txce-shepherd").then_some(parent)
        };
        let mut found: std::collections::BTreeSet<_> = pids.filter(is_ours).collect();
        found.extend(found.iter().filter_map(shepherd_of).collect::<Vec<u32>>());
        found.into_iter().collect()
    }
}

fn words(arguments: &str) -> Vec<String> {
    shlex::split(arguments).expect("the quotes are balanced")
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.controller = None;
        if std::thread::panicking() {
            eprintln!("--- the local worker's log\n{}", self.read("state/worker.log"));
        }
        let started = Instant::now();
        while let strays @ [_, ..] = &self.processes()[..]
            && started.elapsed() < PATIENCE
        {
            strays.iter().for_each(|&pid| daemon::note_shepherds_of(pid));
            strays.iter().for_each(|&pid| signal(pid, Signal::KILL));
        }
        daemon::kill_noted_shepherds();
    }
}
