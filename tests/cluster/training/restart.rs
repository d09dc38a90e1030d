//! A job that loses a host is soon running again, and never twice at once.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cluster, assert_has, gate, is_alive, until};
use crate::lease::{is_frozen, ticks};
use crate::parallel::{cluster_of, hosts_of, worker};
use crate::probes::{FOR_EVER, pid_in, wait_for_attempt};

/// Takes all of two hosts, and has a task on each.
fn train(cluster: &Cluster, options: &str) -> u64 {
    let task = format!("echo $$ > $XCE_HOST.$XCE_ATTEMPT; {}", gate("end"));
    let id = cluster.submit(
        &format!("--nodes 2 --cpus 2 {options}"),
        &format!("xcectl tasks -- sh -c '{task}'"),
    );
    for host in ["a", "b"] {
        pid_in(cluster, &format!("{host}.1"));
    }
    id
}

#[test]
fn a_job_with_its_own_wait_is_frozen_and_moved_while_its_neighbour_goes_on() {
    // With so few heartbeats, only the missing renewals can show that the worker has stalled.
    let cluster = Cluster::without_workers("heartbeat_interval = '5m'");
    let stalled = cluster.worker("n1", "--cpus 2");
    let quick = cluster.submit("--host-lost-after 5s", &ticks("quick"));
    let patient = cluster.submit("", &ticks("patient"));
    cluster.wait_for_lines("patient", 1);
    // These lines take longer to write than the job's lease lasts.
    cluster.wait_for_lines("quick", 110);
    assert_eq!(cluster.job(quick)["attempt"], 1);
    let _spare = cluster.worker("n2", "--cpus 2");
    stalled.signal(Signal::STOP);

    until("the job has moved", || {
        cluster.lines("quick").iter().filter(|it| *it == "2").count() > 5
    });
    assert!(is_frozen(&cluster, "quick") && !is_frozen(&cluster, "patient"));
    stalled.signal(Signal::CONT);
    let first = pid_in(&cluster, "quick.1.pid");
    until("the first attempt is killed", || !is_alive(first));
    cluster.touch("end");
    assert_eq!([quick, patient].map(|id| cluster.done(id)["attempt"].clone()), [2, 1]);
    assert!(cluster.lines("quick").is_sorted(), "{:?}", cluster.lines("quick"));
}

#[test]
fn a_queue_and_the_kind_of_job_give_the_default_wait() {
    let cluster = Cluster::without_workers(
        "[[queue]]\nname = 'normal'\n[[queue]]\nname = 'train'\nhost_lost_after = '7s'",
    );
    for (options, wait) in [
        ("--nodes 2", None),
        ("--checkpoint-signal USR1", None),
        ("--nodes 2 --checkpoint-signal USR1", Some("20s")),
        ("--nodes 2 --checkpoint-signal USR1 --no-requeue", None),
        ("--tasks 1:2", Some("20s")),
        ("--tasks 1:2 --queue train", Some("7s")),
        ("--queue train --host-lost-after 10m", Some("10m")),
    ] {
        let job = cluster.job(cluster.submit(options, "true"));
        let mut flags = job["options"].as_array().unwrap().iter();
        let found = flags.find_map(|it| it.as_str()?.strip_prefix("--host-lost-after="));
        assert_eq!(found, wait, "{options}");
    }
    assert_has(&cluster.fails("submit --host-lost-after 4s -- true"), "at least 5s");
}

#[test]
fn a_restart_keeps_its_healthy_host_and_takes_the_next_free_one_before_waiting_jobs() {
    let (cluster, workers) = cluster_of("ab", "");
    let id = train(&cluster, "");
    let _third = worker(&cluster, 'c');
    let blocker = cluster.submit("--cpus 2 --time 1h", &gate("unblock"));
    cluster.wait_for_state(blocker, "running");
    let urgent = cluster.submit("--priority 9 --time 1m", "echo $XCE_HOST > urgent");
    workers[1].signal(Signal::STOP);
    cluster.ok("host down b --reason 'no power'");

    cluster.wait_for_state(id, "pending");
    assert_eq!(cluster.job(urgent)["state"], "pending");
    cluster.touch("unblock");
    pid_in(&cluster, "c.2");
    assert_eq!(hosts_of(&cluster.job(id)), "ac");
    assert_eq!(cluster.job(urgent)["state"], "pending");
    workers[1].signal(Signal::CONT);
    assert_eq!(cluster.wait_for_host("b", "closed")["reason"], "no power");
    cluster.touch("end");
    assert_eq!(cluster.done(id)["attempt"], 2);
    cluster.done(urgent);
}

#[test]
fn the_hosts_are_kept_when_the_program_fails_before_its_host_is_given_up() {
    let (cluster, workers) = cluster_of("ab", "");
    let script = format!("echo $$ > $XCE_ATTEMPT.pid; {}; [ $XCE_ATTEMPT = 2 ]", gate("crash"));
    let id = cluster.submit("--nodes 2 --cpus 2", &script);
    pid_in(&cluster, "1.pid");
    let job = cluster.job(id);
    let [first, second] = [0, 1].map(|rank| job["hosts"][rank].as_str().unwrap());
    let lost = &workers[usize::from(second == "b")];
    lost.signal(Signal::STOP);
    let _spare = worker(&cluster, 'c');
    let waiting = cluster.submit(&format!("--require host={first}"), "true");
    cluster.touch("crash");

    until("the command's member has ended", || cluster.host(first)["cpus_used"] == 0);
    cluster.ok(&format!("host down {second}"));
    let job = cluster.done(id);
    assert_eq!((&job["attempt"], &job["hosts"]), (&json!(2), &json!([first, "c"])));
    assert!(cluster.done(waiting)["started_at"].as_str() > job["started_at"].as_str());
    lost.signal(Signal::CONT);
}

#[test]
fn a_live_host_that_is_declared_down_has_its_jobs_killed_first() {
    let (cluster, _workers) = cluster_of("ab", "");
    let id = cluster.submit("", &format!("trap '' TERM; {}", ticks("out")));
    cluster.wait_for_lines("out", 1);
    let host = hosts_of(&cluster.job(id));
    cluster.ok(&format!("host down {host}"));
    until("the job has moved", || cluster.lines("out").iter().filter(|it| *it == "2").count() > 5);
    assert!(cluster.lines("out").is_sorted(), "{:?}", cluster.lines("out"));

    cluster.wait_for_host(&host, "closed");
    cluster.ok(&format!("host open {host}"));
    cluster.done(cluster.submit(&format!("--require host={host}"), "sleep 0.5"));
}

#[test]
fn only_a_fence_command_that_succeeds_ends_the_wait() {
    let cluster = Cluster::without_workers(
        "heartbeat_interval = '500ms'\nhost_lost_after = 'never'\n\
         [hooks]\nfence = 'cat >> asked; test -e off'\nfence_after = '100ms'",
    );
    let stalled = cluster.worker("n1", "");
    let id = cluster.submit("", &format!("echo $$ > $XCE_ATTEMPT.pid; {FOR_EVER}"));
    pid_in(&cluster, "1.pid");
    let _spare = cluster.worker("n2", "");
    stalled.signal(Signal::STOP);

    assert_has(&cluster.wait_for_lines("asked", 2)[0], r#""host":"n1""#);
    assert_eq!(cluster.job(id)["attempt"], 1);
    cluster.touch("off");
    pid_in(&cluster, "2.pid");
    stalled.signal(Signal::CONT);
}

#[test]
fn a_job_that_takes_checkpoints_outlives_any_number_of_hosts() {
    let (cluster, workers) = cluster_of("a", "");
    let script = format!("xcectl checkpoint --done; echo $$ > $XCE_ATTEMPT.pid; {FOR_EVER}");
    let id = cluster.submit("--checkpoint-dir saved", &script);
    for attempt in 1..=6 {
        pid_in(&cluster, &format!("{attempt}.pid"));
        workers[0].signal(Signal::STOP);
        cluster.ok("host down a");
        cluster.wait_for_state(id, "pending");
        workers[0].signal(Signal::CONT);
        cluster.ok("host open a");
    }
    wait_for_attempt(&cluster, id, 7);
}
