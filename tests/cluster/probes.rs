//! What the tests of workers and their jobs share: workers with a past or a handicap, shell
//! fragments, and looks at processes.

use std::fmt::Display;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::harness::{Cluster, Daemon, Ran, programs, skip, until, until_some};

/// A shell command that never ends, and lets the shell run its traps meanwhile.
pub const FOR_EVER: &str = "while :; do sleep 0.02; done";

/// A shell command that holds this much memory until it is killed.
pub fn hog(size: &str) -> String {
    format!("dd if=/dev/zero bs={size} count=1 2>/dev/null | sleep 1000")
}

/// Starts a worker through `wrapper`, such as `taskset -c 0`, and waits until it has joined.
pub fn wrapped_worker(cluster: &Cluster, wrapper: &str, name: &str, arguments: &str) -> Daemon {
    let access = format!("{name}.access");
    cluster.ok(&format!("access issue --role worker --force -o {access}"));
    // The wrapper may change to another user, who cannot always reach the build folder.
    std::fs::set_permissions(cluster.path(&access), PermissionsExt::from_mode(0o644)).unwrap();
    let program = format!("./{name}.worker");
    let mut install = cluster.command("install");
    Ran::of(install.arg(programs().join("xce-worker")).arg(&program)).ok();
    let own = format!("--access {access} --name {name} --state-dir {name}.state");
    let mut worker = cluster.daemon("env", &format!("{wrapper} {program} {own} {arguments}"));
    worker.wait_for_log("joined");
    worker
}

/// Starts a worker that sees a file system of this size at `folder`, in a mount namespace of its own.
/// Returns the worker, and the path by which the test reaches that folder.
pub fn cramped_worker(
    cluster: &Cluster,
    name: &str,
    (folder, size): (&str, &str),
    arguments: &str,
) -> (Daemon, PathBuf) {
    std::fs::create_dir_all(cluster.path(folder)).unwrap();
    cluster.write("cramp", format!("mount -t tmpfs -o size={size} tmpfs {folder} && exec \"$@\""));
    let wrapper = "unshare --mount sh cramp";
    if Ran::of(cluster.command("env").args(wrapper.split(' ')).arg("true")).code != Some(0) {
        skip("a file system cannot be mounted in a new mount namespace");
    }
    let worker = wrapped_worker(cluster, wrapper, name, arguments);
    let path = format!("/proc/{}/root{}", worker.pid(), cluster.path(folder).display());
    (worker, path.into())
}

/// Compiles `tests/cluster/c/NAME.c` into the file `NAME` in the cluster's folder.
pub fn compile(cluster: &Cluster, name: &str, flags: &[&str]) {
    let source = format!("{}/tests/cluster/c/{name}.c", env!("CARGO_MANIFEST_DIR"));
    let mut cc = cluster.command("cc");
    Ran::of(cc.args(["-Wall", "-Wextra", "-Werror", "-o", name, &source]).args(flags)).ok();
}

/// Starts a worker with a settings file.
pub fn configured_worker(cluster: &Cluster, name: &str, settings: &str) -> Daemon {
    cluster.write(&format!("{name}.conf"), settings);
    cluster.worker(name, &format!("-c {name}.conf"))
}

/// A user without privileges: the given one if the tests run as root, and otherwise their own.
pub struct Unprivileged {
    /// For [`wrapped_worker`].
    pub wrapper: String,
    /// The option with which `xcectl` acts as this user.
    pub access: String,
}

impl Unprivileged {
    pub fn new(cluster: &Cluster, user: &str) -> Self {
        if !rustix::process::geteuid().is_root() {
            return Self { wrapper: String::new(), access: String::new() };
        }
        let group = Ran::of(Command::new("id").args(["-g", user])).ok();
        let wrapper = format!("setpriv --reuid {user} --regid {} --clear-groups", group.trim());
        Self { wrapper, access: cluster.as_user(user) }
    }
}

/// Waits for a job to write a pid to the file.
#[track_caller]
pub fn pid_in(cluster: &Cluster, file: &str) -> u32 {
    cluster.wait_for_lines(file, 1)[0].parse().unwrap()
}

/// A field of `/proc/PID/stat`, numbered as in proc(5).
pub fn stat_field(pid: u32, number: usize) -> String {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    stat.rsplit_once(") ").unwrap().1.split(' ').nth(number - 3).unwrap().into()
}

/// One field of each of a job's attempts, as an array. `pointer` is such as `/reason/code`.
pub fn of_attempts(job: &Value, pointer: &str) -> Value {
    let attempts = job["attempts"].as_array().unwrap().iter();
    attempts.map(|attempt| attempt.pointer(pointer).cloned().unwrap_or_default()).collect()
}

/// Waits for the job to fail for this reason.
#[track_caller]
pub fn failed_with(cluster: &Cluster, id: impl Display, code: &str) -> Value {
    let job = cluster.ended(id);
    assert!(job["state"] == "failed" && job["reason"]["code"] == code, "{job:#}");
    job
}

/// Asserts that the job waits, and has never run.
#[track_caller]
pub fn assert_waits(cluster: &Cluster, id: impl Display) {
    let job = cluster.job(id);
    assert!(job["state"] == "pending" && job["started_at"].is_null(), "{job:#}");
}

#[track_caller]
pub fn wait_for_attempt(cluster: &Cluster, id: u64, number: u32) -> Value {
    until_some(&format!("job {id} runs its attempt {number}"), || {
        Some(cluster.job(id)).filter(|job| job["attempt"] == number && job["state"] == "running")
    })
}

#[track_caller]
pub fn wait_until_unused(cluster: &Cluster, name: &str) {
    until(&format!("all the capacity of {name} is free"), || {
        let host = cluster.host(name);
        ["jobs", "cpus_used", "mem_used", "gpus_used"].iter().all(|used| host[used] == 0.0)
    });
}

/// The CPUs that the tests may use.
pub fn own_cpus() -> Vec<usize> {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect()
}
