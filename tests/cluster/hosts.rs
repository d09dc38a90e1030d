//! What a host offers, and the ways in which it stops taking work.

use rustix::process::{Pid, Signal};
use rustix::thread::CpuSet;
use serde_json::json;

use crate::harness::{Cluster, assert_has, gate, is_alive, until};
use crate::probes::{
    FOR_EVER, assert_waits, configured_worker, failed_with, of_attempts, own_cpus, pid_in,
    wrapped_worker,
};

#[test]
fn a_worker_detects_its_cpus_memory_and_disk() {
    let cluster = Cluster::without_workers("");
    let _all = cluster.worker("all", "");
    let _one = wrapped_worker(&cluster, &format!("taskset -c {}", own_cpus()[0]), "one", "");
    assert_eq!(cluster.host("one")["cpus"], 1);

    let host = cluster.host("all");
    assert_eq!(host["cpus"], std::thread::available_parallelism().unwrap().get());
    let system = rustix::system::sysinfo();
    let installed = system.totalram * u64::from(system.mem_unit);
    assert!((64 << 20..=installed).contains(&host["mem"].as_u64().unwrap()), "{host:#}");
    let disk = rustix::fs::statvfs(cluster.path("tmp")).unwrap();
    let size = disk.f_blocks * disk.f_frsize;
    assert!((1..=size).contains(&host["disk"].as_u64().unwrap()), "{host:#}");
}

#[test]
fn a_running_worker_notices_that_it_has_lost_cpus() {
    let cluster = Cluster::without_workers("");
    let worker = configured_worker(&cluster, "a", "health_check_interval = '100ms'");
    let mut one = CpuSet::new();
    one.set(own_cpus()[0]);
    until("the host has one CPU", || {
        for thread in std::fs::read_dir(format!("/proc/{}/task", worker.pid())).unwrap() {
            let id = thread.unwrap().file_name().to_str().unwrap().parse().unwrap();
            rustix::thread::sched_setaffinity(Pid::from_raw(id), &one).unwrap();
        }
        cluster.host("a")["cpus"] == 1
    });
}

#[test]
fn settings_override_detection_and_flags_override_settings() {
    let cluster = Cluster::without_workers("");
    cluster.write("a.conf", "cpus = 3\nmem = '5G'\ndisk = '7G'\ngpus = [4]");
    let _worker = cluster.worker("a", "-c a.conf --cpus 96");
    let host = cluster.host("a");
    assert_eq!(
        json!([host["cpus"], host["mem"], host["disk"], host["gpu_ids"]]),
        json!([96, 5u64 << 30, 7u64 << 30, ["4"]])
    );
}

#[test]
fn an_administrators_labels_win_and_outlast_the_worker() {
    let cluster = Cluster::without_workers("");
    let worker = cluster.worker("a", "--label rack=1 --label os=old");
    let id = cluster.submit("--require rack=9 --require os=old", "true");
    assert_waits(&cluster, id);
    cluster.ok("host label a rack=9 owner=lab");
    cluster.done(id);

    drop(worker);
    let _worker = cluster.worker("a", "--label rack=2 --label os=new");
    let mut labels = cluster.host("a")["labels"].take();
    // This one depends on what the machine has installed.
    labels.as_object_mut().unwrap().remove("container");
    assert_eq!(labels, json!({"os": "new", "owner": "lab", "rack": "9"}));
    cluster.ok("host label a --remove rack");
    assert_eq!(cluster.host("a")["labels"]["rack"], "2");
}

#[test]
fn a_closed_host_finishes_its_jobs_and_starts_none_until_it_is_opened() {
    let cluster = Cluster::with_cpus(2, "");
    let running = cluster.submit("", &gate("go"));
    cluster.wait_for_state(running, "running");
    cluster.ok("host close local --reason 'new fans'");
    let host = cluster.host("local");
    assert_eq!(json!([host["state"], host["reason"]]), json!(["closed", "new fans"]));
    assert_has(&cluster.ok("hosts"), "new fans");

    let waiting = cluster.submit("", "true");
    cluster.touch("go");
    cluster.done(running);
    assert_waits(&cluster, waiting);
    cluster.ok("host open local");
    cluster.done(waiting);
    assert_has(&cluster.fails("host close locl"), "local");
}

#[test]
fn a_drained_worker_finishes_what_runs_and_then_exits() {
    for by_signal in [false, true] {
        let cluster = Cluster::without_workers("");
        let mut worker = cluster.worker("a", "--cpus 2");
        let running = cluster.submit("", &gate("go"));
        cluster.wait_for_state(running, "running");
        match by_signal {
            true => worker.signal(Signal::USR1),
            false => drop(cluster.ok("host drain a --reason upgrade")),
        }
        cluster.wait_for_host("a", "draining");
        let waiting = cluster.submit("", "true");
        cluster.touch("go");
        assert!(worker.wait().success());
        assert_eq!(cluster.done(running)["attempt"], 1);
        cluster.wait_for_host("a", "gone");
        assert_waits(&cluster, waiting);

        let _worker = cluster.worker("a", "");
        if !by_signal {
            cluster.ok("host open a");
        }
        cluster.done(waiting);
    }
}

#[test]
fn opening_a_host_calls_off_its_drain() {
    let cluster = Cluster::without_workers("");
    let worker = cluster.worker("a", "--cpus 1");
    let running = cluster.submit("", &gate("go"));
    cluster.wait_for_state(running, "running");
    worker.signal(Signal::USR1);
    cluster.wait_for_host("a", "draining");
    cluster.ok("host open a");
    // The worker answers this only after it has taken the order before it.
    cluster.ok(&format!("logs {running}"));
    cluster.touch("go");
    cluster.done(running);
    cluster.done(cluster.submit("", "true"));
}

#[test]
fn a_worker_leaves_once_it_has_been_idle_and_not_while_it_works() {
    let cluster = Cluster::without_workers("");
    let id = cluster.submit("", "sleep 2.5");
    let mut worker = cluster.worker("a", "--idle-timeout 2s");
    assert!(worker.wait().success());
    assert_eq!(cluster.done(id)["attempt"], 1);
    cluster.wait_for_host("a", "gone");
}

#[test]
fn on_sigterm_a_worker_stops_its_jobs_and_has_them_requeued() {
    let cluster = Cluster::without_workers("kill_grace = '2s'");
    let mut worker = cluster.worker("a", "--cpus 3");
    let first_time = |script: &str| format!("[ $XCE_HOST = b ] && exit; {script}; {FOR_EVER}");
    let polite = cluster.submit("", &first_time("trap 'echo > warned; exit 0' TERM; echo $$ > 1"));
    let deaf = cluster.submit("", &first_time("trap '' TERM; echo $$ > 2"));
    let once = cluster.submit("--no-requeue", &first_time("echo $$ > 3"));
    let pids = ["1", "2", "3"].map(|file| pid_in(&cluster, file));

    worker.signal(Signal::TERM);
    assert!(worker.wait().success());
    assert_eq!(pids.map(is_alive), [false; 3]);
    assert!(cluster.path("warned").exists());
    cluster.wait_for_host("a", "gone");
    failed_with(&cluster, once, "host_lost");

    let _other = cluster.worker("b", "");
    assert_eq!(of_attempts(&cluster.done(polite), "/host"), json!(["a", "b"]));
    assert_eq!(of_attempts(&cluster.done(deaf), "/signal"), json!([9, null]));
}
