//! A verb that succeeds has taken effect, even where a worker must hear of it in time.

use rustix::process::Signal;

use crate::harness::{Cluster, Daemon, assert_has, is_alive, until};
use crate::probes::FOR_EVER;

/// An array whose short elements each note their start, with some of them prefetched by a worker
/// that has just been stopped.
fn with_stalled_prefetch(settings: &str) -> (Cluster, Daemon) {
    let cluster = Cluster::without_workers(settings);
    let worker = cluster.worker("a", "--cpus 2");
    cluster.submit("--array 1-1000000 --stdout none", "echo $XCE_ARRAY_INDEX >> ran");
    until("elements wait on the stopped worker", || {
        worker.signal(Signal::STOP);
        let rows = cluster.ok("jobs 1 --elements --state pending --limit 3 --json");
        let has_prefetched = rows.contains("sent_ahead");
        if !has_prefetched {
            worker.signal(Signal::CONT);
            cluster.wait_for_lines("ran", cluster.lines("ran").len() + 20);
        }
        has_prefetched
    });
    (cluster, worker)
}

#[test]
fn a_hold_returns_only_once_the_worker_has_given_its_elements_back() {
    let (cluster, worker) = with_stalled_prefetch("heartbeat_interval = '1m'");
    let mut hold = cluster.daemon("xcectl", "hold 1");
    until("the hold is in the log", || cluster.job(1)["counts"]["held"] != 0);
    assert!(is_alive(hold.pid()), "{}", hold.log());
    worker.signal(Signal::CONT);
    assert!(hold.wait().success());
    let at_return = cluster.lines("ran").len();
    cluster.wait_for_state(1, "held");
    assert!(cluster.lines("ran").len() <= at_return + 2, "only the running two may finish");
}

#[test]
fn a_cancel_that_a_silent_worker_cannot_confirm_names_the_elements_in_doubt() {
    let (cluster, worker) = with_stalled_prefetch("");
    let refusal = cluster.fails("cancel 1");
    assert_has(&refusal, "the worker on a is not connected, and may run the elements ");
    worker.signal(Signal::CONT);
    assert_eq!(cluster.ended(1)["state"], "cancelled");
}

#[test]
fn a_signal_is_delivered_or_the_command_fails() {
    let cluster = Cluster::without_workers("");
    let mut worker = cluster.worker("a", "--cpus 1");
    let script =
        format!("trap 'echo >> got' USR1; echo > ready; while :; do ({FOR_EVER}) & wait; done");
    let id = cluster.submit("--checkpoint-signal USR1", &script);
    cluster.wait_for_lines("ready", 1);
    worker.signal(Signal::HUP);
    worker.wait();
    for verb in ["signal --main USR1", "checkpoint"] {
        assert_has(&cluster.fails(&format!("{verb} {id}")), "may not have reached job 1");
    }
    let _worker = cluster.worker("a", "--cpus 1");
    cluster.ok(&format!("signal --main USR1 {id}"));
    assert_eq!(cluster.wait_for_lines("got", 1).len(), 1);
}

#[test]
fn a_cancel_of_a_running_job_fails_if_its_stalled_worker_does_not_confirm() {
    let cluster = Cluster::without_workers("heartbeat_interval = '1s'");
    let worker = cluster.worker("a", "--cpus 1");
    let id = cluster.submit("", &format!("echo > ready; {FOR_EVER}"));
    cluster.wait_for_lines("ready", 1);
    worker.signal(Signal::STOP);
    assert_has(&cluster.fails(&format!("cancel {id}")), "may run job 1 until it hears of it");
    worker.signal(Signal::CONT);
    assert_eq!(cluster.ended(id)["state"], "cancelled");
}

#[test]
fn a_hold_that_was_recorded_outlasts_the_loss_of_the_host() {
    let (cluster, worker) =
        with_stalled_prefetch("heartbeat_interval = '1s'\nhost_lost_after = '3s'");
    assert_has(&cluster.fails("hold 1"), "the change is recorded");
    until("the host's elements are given up", || cluster.job(1)["counts"]["running"] == 0);
    let waiting = cluster.job(1)["counts"]["pending"].as_u64().unwrap();
    assert!(waiting <= 2, "{waiting} are not held, and only two were running");
    worker.signal(Signal::CONT);
}
