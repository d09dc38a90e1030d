//! Hosts that fall silent, come back, are given up, or have a double.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cluster, assert_has, gate, is_alive, until};
use crate::probes::{FOR_EVER, assert_waits, failed_with, of_attempts, pid_in, wait_until_unused};
use crate::relay::Relay;

#[test]
fn a_hundred_reconnects_under_a_full_queue_lose_nothing_and_repeat_nothing() {
    const TASKS: u32 = 1500;
    let cluster = Cluster::without_workers("");
    let relay = Relay::to(&cluster);
    let worker = relay.worker(&cluster, "a", "--cpus 3");
    let options = format!("--array 1-{TASKS} --mem 64M --stdout none");
    let tasks = cluster.submit(&options, "echo $XCE_ARRAY_INDEX >> ran; exec sleep 0.01");
    // However fast the tasks go, these keep the queue full.
    let tail = cluster.submit("--array 1-6 --stdout none --priority=-1", &gate("go"));
    for round in 1..=100 {
        relay.cut();
        relay.mend();
        until("the worker is back", || worker.log().matches("is back").count() >= round);
    }
    cluster.touch("go");
    cluster.done(tasks);
    cluster.done(tail);

    let mut ran: Vec<u32> = cluster.lines("ran").iter().map(|line| line.parse().unwrap()).collect();
    ran.sort_unstable();
    assert_eq!(ran, Vec::from_iter(1..=TASKS));
    assert_eq!(cluster.rows("hosts").len(), 1);
    wait_until_unused(&cluster, "a");
    cluster.done(cluster.submit("--cpus 3", "true"));
}

#[test]
fn results_and_orders_from_a_time_of_silence_arrive_after_it() {
    let cluster = Cluster::without_workers("");
    let relay = Relay::to(&cluster);
    let _worker = relay.worker(&cluster, "a", "--cpus 2");
    let ending = cluster.submit("", &format!("echo $$ > ending; {}; exit 7", gate("go")));
    let cancelled = cluster.submit("", &format!("echo $$ > cancelled; {FOR_EVER}"));
    let pids = ["ending", "cancelled"].map(|file| pid_in(&cluster, file));

    relay.cut();
    cluster.wait_for_host("a", "unavail");
    assert_has(&cluster.fails(&format!("cancel {cancelled}")), "the change is recorded");
    cluster.touch("go");
    until("the first job has ended", || !is_alive(pids[0]));
    relay.mend();
    assert_eq!(of_attempts(&cluster.ended(ending), "/exit_code"), json!([7]));
    assert_eq!(cluster.ended(cancelled)["state"], "cancelled");
    assert!(!is_alive(pids[1]));
}

#[test]
fn a_second_live_worker_under_the_same_name_is_refused() {
    let cluster = Cluster::without_workers("");
    let _first = cluster.worker("a", "--cpus 1");
    let id = cluster.submit("", &gate("go"));
    cluster.wait_for_state(id, "running");

    let mut same_folder = cluster.spawn_worker("a", "");
    assert!(!same_folder.wait().success());
    assert_has(&same_folder.log(), "pass another --name or --state-dir");
    let arguments = "--access workers.access --name a --state-dir other --cpus 9";
    let mut other_folder = cluster.daemon("xce-worker", arguments);
    assert!(!other_folder.wait().success());
    assert_has(&other_folder.log(), "another worker is running under the name a");

    assert_eq!(cluster.host("a")["cpus"], 1);
    cluster.touch("go");
    assert_eq!(cluster.done(id)["attempt"], 1);
}

#[test]
fn a_host_that_misses_heartbeats_gets_no_work_until_it_answers() {
    let cluster = Cluster::without_workers("heartbeat_interval = '300ms'");
    let worker = cluster.worker("a", "--cpus 2");
    let running = cluster.submit("", &gate("go"));
    cluster.wait_for_state(running, "running");
    worker.signal(Signal::STOP);
    cluster.wait_for_host("a", "unavail");
    let waiting = cluster.submit("", "true");
    assert_waits(&cluster, waiting);
    assert_eq!(cluster.host("a")["cpus_used"], 1);

    worker.signal(Signal::CONT);
    cluster.done(waiting);
    cluster.touch("go");
    assert_eq!(cluster.done(running)["attempt"], 1);
}

#[test]
fn a_lost_hosts_jobs_move_on_and_are_killed_there_when_it_returns() {
    let cluster = Cluster::without_workers("heartbeat_interval = '1s'\nhost_lost_after = '3s'");
    let relay = Relay::to(&cluster);
    let _cut_off = relay.worker(&cluster, "a", "--cpus 2");
    let script = format!("trap '' TERM; echo $$ > $XCE_JOB_ID.$XCE_HOST; {}", gate("go.$XCE_HOST"));
    let (moved, once) = (cluster.submit("", &script), cluster.submit("--no-requeue", &script));
    let stale = [moved, once].map(|id| pid_in(&cluster, &format!("{id}.a")));
    let _other = cluster.worker("b", "--cpus 2");

    relay.cut();
    failed_with(&cluster, once, "host_lost");
    let rerun = pid_in(&cluster, &format!("{moved}.b"));
    assert_eq!(stale.map(is_alive), [true; 2], "silence alone kills no job");

    relay.mend();
    until("the superseded attempts are dead", || stale.map(is_alive) == [false; 2]);
    cluster.wait_for_host("a", "ok");
    assert!(is_alive(rerun));
    cluster.touch("go.b");
    let job = cluster.done(moved);
    assert_eq!(of_attempts(&job, "/host"), json!(["a", "b"]));
    assert_eq!(of_attempts(&job, "/reason/code"), json!(["host_lost", "exit"]));
    assert_eq!(failed_with(&cluster, once, "host_lost")["attempt"], 1);
    wait_until_unused(&cluster, "a");
}

#[test]
fn a_worker_that_restarts_without_its_folder_has_lost_its_jobs_at_once() {
    let cluster = Cluster::without_workers("");
    let worker = cluster.worker("a", "");
    let id = cluster.submit("", &format!("[ $XCE_ATTEMPT = 2 ] || {FOR_EVER}"));
    cluster.wait_for_state(id, "running");
    drop(worker);
    cluster.wait_for_host("a", "unavail");
    let _worker = cluster.daemon("xce-worker", "--access workers.access --name a --state-dir new");
    assert_eq!(of_attempts(&cluster.done(id), "/reason/code"), json!(["host_lost", "exit"]));
}
