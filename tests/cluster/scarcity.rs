//! A worker on a host that is short of descriptors or processes, and what it costs there.

use std::time::Duration;

use serde_json::json;

use crate::harness::{Cluster, Ran, gate, memory_kib, needs_root, until};
use crate::probes::{Unprivileged, of_attempts, pid_in, stat_field, wrapped_worker};

/// Sets a soft limit, such as `nproc`, of a running process. Returns the one before.
fn set_limit(cluster: &Cluster, user: &Unprivileged, pid: u32, resource: &str, to: &str) -> String {
    let prlimit = |arguments: String| {
        let line = format!("{} prlimit --pid {pid} {arguments}", user.wrapper);
        Ran::of(cluster.command("env").args(line.split_whitespace())).ok()
    };
    let before = prlimit(format!("--{resource} --output SOFT --noheadings"));
    prlimit(format!("--{resource}={to}:"));
    before.trim().into()
}

/// The tasks start no process of their own, which a shortage could make them fail at.
fn submit_sleepers(cluster: &Cluster, user: &str) -> String {
    cluster.ok(&format!("{user} submit --array 1-100 --stdout none -- sleep 0.05")).trim().into()
}

#[track_caller]
fn assert_unharmed(cluster: &Cluster, id: &str) {
    cluster.done(id);
    let elements = cluster.rows(&format!("jobs {id} --elements"));
    assert_eq!(elements.iter().filter(|element| element["attempt"] == 1).count(), 100);
    assert_eq!(cluster.host("a")["state"], "ok");
}

#[test]
fn few_descriptors_for_many_slots_fail_no_job() {
    let cluster = Cluster::without_workers("");
    let mut worker = wrapped_worker(&cluster, "prlimit --nofile=40", "a", "--cpus 100");
    worker.wait_for_log("allow only 8 jobs at once");
    assert_unharmed(&cluster, &submit_sleepers(&cluster, ""));
}

#[test]
fn few_processes_for_many_slots_fail_no_job() {
    // The limit counts all of a user's processes, so it takes a user that nothing else here uses.
    needs_root();
    let cluster = Cluster::without_workers("");
    let user = Unprivileged::new(&cluster, "daemon");
    let wrapper = format!("{} prlimit --nproc=32", user.wrapper);
    let _worker = wrapped_worker(&cluster, &wrapper, "a", "--cpus 100");
    assert_unharmed(&cluster, &submit_sleepers(&cluster, &user.access));
}

#[test]
fn launches_wait_out_a_sudden_shortage() {
    for (resource, limit) in [("nproc", "1"), ("nofile", "20")] {
        let cluster = Cluster::without_workers("");
        let user = Unprivileged::new(&cluster, "nobody");
        let worker = wrapped_worker(&cluster, &user.wrapper, "a", "--cpus 100");
        let earlier = cluster.submit(&user.access, "echo $PPID > shepherd");
        cluster.done(earlier);
        // The idle shepherd meets the shortage when it starts a job, and the worker when it starts
        // a shepherd.
        set_limit(&cluster, &user, pid_in(&cluster, "shepherd"), resource, "1");
        let before = set_limit(&cluster, &user, worker.pid(), resource, limit);

        let id = submit_sleepers(&cluster, &user.access);
        until("the host has the tasks", || {
            cluster.host("a")["jobs"] != 0 || cluster.job(&id)["state"] == "done"
        });
        // An answer from the worker, whatever it is, comes after it has tried to launch.
        cluster.run(&format!("logs {earlier}"));
        set_limit(&cluster, &user, worker.pid(), resource, &before);
        assert_unharmed(&cluster, &id);
    }
}

#[test]
fn a_shortage_between_pre_exec_and_job_repeats_neither() {
    let cluster = Cluster::without_workers("");
    let user = Unprivileged::new(&cluster, "nobody");
    let _worker = wrapped_worker(&cluster, &user.wrapper, "a", "");
    let pre_exec = format!("echo $PPID > shepherd; echo $$ >> pre; {}", gate("go"));
    let id = cluster.submit(&format!("{} --pre-exec '{pre_exec}'", user.access), "echo >> ran");
    let (pre_exec, shepherd) = (pid_in(&cluster, "pre"), pid_in(&cluster, "shepherd"));
    let before = set_limit(&cluster, &user, shepherd, "nproc", "1");
    cluster.touch("go");
    until("the pre-exec is reaped", || !cluster.path(format!("/proc/{pre_exec}")).exists());
    assert_eq!(cluster.job(id)["state"], "running");
    assert_eq!(cluster.read("ran"), "");

    set_limit(&cluster, &user, shepherd, "nproc", &before);
    assert_eq!(of_attempts(&cluster.done(id), "/exit_code"), json!([0]));
    assert_eq!([cluster.lines("pre").len(), cluster.lines("ran").len()], [1, 1]);
}

#[test]
fn an_idle_worker_and_a_shepherd_cost_next_to_nothing() {
    const WINDOW: Duration = Duration::from_secs(3);
    let cluster = Cluster::without_workers("");
    let worker = cluster.worker("a", "--cpus 4");
    cluster.done(cluster.submit("--array 1-200 --stdout none", "true"));
    let id = cluster.submit("", &format!("echo $PPID > shepherd; {}", gate("go")));
    let shepherd = memory_kib(pid_in(&cluster, "shepherd"), "RssAnon");
    cluster.touch("go");
    cluster.done(id);

    let ticks = |field| stat_field(worker.pid(), field).parse::<u64>().unwrap();
    let before = ticks(14) + ticks(15);
    std::thread::sleep(WINDOW);
    // The other resident pages are the program's code, whose size depends on how it was built.
    let (used, own) = (ticks(14) + ticks(15) - before, memory_kib(worker.pid(), "RssAnon"));
    println!("worker: {own} KiB, {used} ticks in {WINDOW:?}; shepherd: {shepherd} KiB");
    // A heartbeat can carry either count over the edge of a tick.
    assert!(used <= 2 && own < 3 << 10 && shepherd < 1 << 10);
}
