//! Two attempts of one job never run at once, since a job runs only while its worker has a lease.

use rustix::process::Signal;

use crate::harness::{Cluster, assert_has, gate, until};

const SHORT_LEASE: &str = "heartbeat_interval = '500ms'\nhost_lost_after = '3s'";

/// A script that writes its attempt's number again and again until the file `end` is there.
pub fn ticks(name: &str) -> String {
    format!(
        "echo $$ > {name}.$XCE_ATTEMPT.pid; \
         while [ ! -e end ]; do echo $XCE_ATTEMPT >> {name}; sleep 0.05; done"
    )
}

/// Whether the first attempt of [`ticks`] is frozen, by a signal or in its cgroup.
pub fn is_frozen(cluster: &Cluster, name: &str) -> bool {
    let pid = cluster.read(&format!("{name}.1.pid"));
    let read = |file| std::fs::read_to_string(format!("/proc/{}/{file}", pid.trim()));
    read("status").is_ok_and(|status| status.contains("State:\tT"))
        || read("wchan").is_ok_and(|wchan| wchan.contains("freezer"))
}

#[test]
fn a_job_on_a_stalled_worker_is_frozen_before_it_runs_elsewhere() {
    let cluster = Cluster::without_workers(SHORT_LEASE);
    let stalled = cluster.worker("n1", "--cpus 1");
    let id = cluster.submit("", &format!("trap 'echo 1 >> out' TERM; {}", ticks("out")));
    cluster.wait_for_lines("out", 1);
    let _other = cluster.worker("n2", "--cpus 1");
    stalled.signal(Signal::STOP);

    let second_attempt = || cluster.lines("out").iter().filter(|line| *line == "2").count();
    until("the second attempt runs", || second_attempt() > 5);
    stalled.signal(Signal::CONT);
    let first = cluster.read("out.1.pid").trim().parse().unwrap();
    until("the first attempt is killed", || !crate::harness::is_alive(first));
    cluster.touch("end");
    assert_eq!(cluster.done(id)["attempt"], 2);
    assert!(cluster.lines("out").is_sorted(), "{:?}", cluster.lines("out"));
}

#[test]
fn a_start_that_a_stalled_worker_reads_too_late_runs_nothing() {
    let cluster = Cluster::without_workers(SHORT_LEASE);
    let stalled = cluster.worker("n1", "--cpus 1");
    stalled.signal(Signal::STOP);
    let id = cluster.submit("", &format!("echo $XCE_ATTEMPT >> runs; {}", gate("end")));
    let _other = cluster.worker("n2", "--cpus 1");
    cluster.wait_for_lines("runs", 1);
    stalled.signal(Signal::CONT);

    cluster.done(cluster.submit("--require host=n1", "true"));
    cluster.touch("end");
    cluster.done(id);
    assert_eq!(cluster.lines("runs").len(), 1);
}

#[test]
fn a_long_crash_of_the_controller_freezes_only_jobs_that_could_run_again() {
    let mut cluster = Cluster::without_workers(SHORT_LEASE);
    let _worker = cluster.worker("n1", "--cpus 2");
    let ids = [cluster.submit("", &ticks("a")), cluster.submit("--no-requeue", &ticks("b"))];
    cluster.wait_for_lines("a", 1);
    cluster.wait_for_lines("b", 1);
    cluster.stop_controller(Signal::KILL);

    until("the job is frozen", || is_frozen(&cluster, "a"));
    cluster.wait_for_lines("b", cluster.lines("b").len() + 10);
    cluster.start_controller();
    cluster.touch("end");
    for id in ids {
        assert_eq!(cluster.done(id)["attempt"], 1);
    }
}

#[test]
fn a_host_that_is_never_given_up_keeps_its_job_and_says_that_it_is_silent() {
    let cluster =
        Cluster::without_workers("heartbeat_interval = '200ms'\nhost_lost_after = 'never'");
    let stalled = cluster.worker("n1", "");
    let id = cluster.submit("", &ticks("out"));
    cluster.wait_for_state(id, "running");
    stalled.signal(Signal::STOP);

    let host = cluster.wait_for_host("n1", "unavail");
    assert_has(host["reason"].as_str().unwrap(), "silent");
    assert_has(&cluster.ok(&format!("why --json {id}")), "host_silent");
    // These lines take longer to write than the shortest lease lasts.
    cluster.wait_for_lines("out", cluster.lines("out").len() + 70);
    stalled.signal(Signal::CONT);
    cluster.touch("end");
    assert_eq!(cluster.done(id)["attempt"], 1);
}

#[test]
fn a_second_worker_cannot_take_the_place_of_a_stalled_one() {
    let cluster = Cluster::without_workers("heartbeat_interval = '200ms'");
    let stalled = cluster.worker("n1", "");
    let id = cluster.submit("", &ticks("out"));
    cluster.wait_for_lines("out", 1);
    stalled.signal(Signal::STOP);
    cluster.wait_for_host("n1", "unavail");

    std::fs::rename(cluster.path("n1.state"), cluster.path("old.state")).unwrap();
    let mut second = cluster.spawn_worker("n1", "");
    assert!(!second.wait().success());
    assert_has(&second.log(), "another worker is running under the name n1");
    for verb in ["suspend", "resume", "update --time 1h", "cancel"] {
        assert_has(&cluster.fails(&format!("{verb} {id}")), "the change is recorded");
    }
    stalled.signal(Signal::CONT);
    let job = cluster.ended(id);
    assert_eq!((&job["state"], &job["attempt"]), (&"cancelled".into(), &1.into()));
}

#[test]
fn a_job_that_is_never_frozen_is_not_requeued_off_a_silent_host() {
    let cluster = Cluster::without_workers(SHORT_LEASE);
    let stalled = cluster.worker("n1", "");
    let id = cluster.submit("--no-requeue", &ticks("out"));
    cluster.wait_for_state(id, "running");
    let _other = cluster.worker("n2", "");
    stalled.signal(Signal::STOP);
    cluster.ok(&format!("requeue {id}"));

    let job = cluster.ended(id);
    assert_eq!((&job["state"], &job["attempt"]), (&"failed".into(), &1.into()));
    stalled.signal(Signal::CONT);
}

#[test]
fn a_job_that_no_lease_freezes_cannot_be_requeued_while_it_may_still_run() {
    let cluster = Cluster::without_workers(SHORT_LEASE);
    let stalled = cluster.worker("n1", "--cpus 1");
    let id = cluster.submit("--no-requeue", &ticks("out"));
    cluster.wait_for_lines("out", 1);
    let _other = cluster.worker("n2", "--cpus 1");
    stalled.signal(Signal::STOP);
    assert_eq!(cluster.ended(id)["state"], "failed");
    assert_has(&cluster.fails(&format!("requeue {id}")), "may still be running on n1");

    stalled.signal(Signal::CONT);
    until("the job can be requeued", || cluster.run(&format!("requeue {id}")).code == Some(0));
    until("the second attempt runs", || cluster.lines("out").iter().any(|line| line == "2"));
    cluster.touch("end");
    cluster.done(id);
    assert!(cluster.lines("out").is_sorted(), "{:?}", cluster.lines("out"));
}
