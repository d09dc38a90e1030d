//! Nothing that a job starts survives it, and its slot is free only then.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cluster, assert_has, gate, is_alive, needs_root, signal, skip, until};
use crate::probes::{
    FOR_EVER, Unprivileged, compile, failed_with, pid_in, stat_field, wrapped_worker,
};

/// Leaves five processes that ignore TERM, each in another way, and lists them in `pids`.
const ESCAPES: &str = "
    sh stay &
    setsid sh stay &
    (sh stay &)
    (env -i setsid sh stay &)
    (setsid sh -c '(sh stay &)' &)";

/// Succeeds if none of them is left.
const AUDIT: &str = "for pid in $(cat pids); do [ ! -e /proc/$pid ] || exit 1; done";

fn nothing_survives(cluster: &Cluster, user: &str) {
    cluster.write("stay", "trap '' TERM; echo $$ >> pids; exec sleep 1000");
    for state in ["done", "cancelled"] {
        let id = cluster.submit(user, &format!("{ESCAPES}\n{}", gate("go.$XCE_JOB_ID")));
        let pids = cluster.wait_for_lines("pids", 5);
        // The host has one slot, so this runs the moment that it is free.
        let audit = cluster.submit(user, AUDIT);
        match state {
            "done" => cluster.touch(&format!("go.{id}")),
            _ => drop(cluster.ok(&format!("cancel {id}"))),
        }
        assert_eq!(cluster.ended(id)["state"], state);
        assert!(!pids.iter().any(|pid| is_alive(pid.parse().unwrap())));
        cluster.done(audit);
        std::fs::remove_file(cluster.path("pids")).unwrap();
    }
}

#[test]
fn no_descendant_escapes_a_root_worker() {
    needs_root();
    let cluster = Cluster::with_cpus(1, "kill_grace = '300ms'");
    nothing_survives(&cluster, "");
    nothing_survives(&cluster, &cluster.as_user("nobody"));
}

#[test]
fn no_descendant_escapes_a_worker_without_root_or_cgroups() {
    let cluster = Cluster::without_workers("kill_grace = '300ms'");
    let user = Unprivileged::new(&cluster, "nobody");
    cluster.write("a.conf", "cpus = 1\ncgroup = false");
    let _worker = wrapped_worker(&cluster, &user.wrapper, "a", "-c a.conf");
    assert_eq!(cluster.host("a")["containment"], "sampling");
    assert_has(&cluster.ok("hosts"), "sampling");
    nothing_survives(&cluster, &user.access);
}

#[test]
fn a_process_that_keeps_changing_its_pid_is_caught() {
    let cluster = Cluster::with_cpus(1, "kill_grace = '100ms'");
    cluster.write("hop", "trap '' TERM; echo >> hops; sh hop &");
    let id = cluster.submit("", &format!("setsid sh hop; {}", gate("go")));
    cluster.wait_for_lines("hops", 20);
    cluster.touch("go");
    cluster.done(id);
    let hops = cluster.read("hops").len();
    cluster.done(cluster.submit("", "true"));
    assert_eq!(cluster.read("hops").len(), hops);
}

#[test]
fn term_reaches_every_process_and_kill_follows_after_the_grace() {
    let cluster = Cluster::with_cpus(1, "kill_grace = '2s'");
    cluster.write("stay", format!("trap 'echo >> warned' TERM; echo >> ready; {FOR_EVER}"));
    let id = cluster.submit("", "(setsid sh stay &); . ./stay");
    cluster.wait_for_lines("ready", 2);
    let before = Instant::now();
    cluster.ok(&format!("cancel {id}"));
    let job = cluster.ended(id);
    assert!(before.elapsed() >= Duration::from_secs(2));
    assert_eq!(json!([job["state"], job["signal"]]), json!(["cancelled", 9]));
    assert_eq!(cluster.lines("warned").len(), 2);
}

#[test]
fn a_job_that_xce_ends_is_not_done_even_if_it_exits_0() {
    let cluster = Cluster::with_cpus(2, "");
    let script = format!("trap 'exit 0' TERM; echo $$ > $XCE_JOB_ID; {FOR_EVER}");
    let ids = [cluster.submit("", &script), cluster.submit("", &script)];
    let dependants = ids.map(|id| cluster.submit(&format!("--after-ok {id}"), "touch started"));
    let pids = ids.map(|id| pid_in(&cluster, &id.to_string()));
    cluster.ok(&format!("cancel {}", ids[0]));
    cluster.ok(&format!("update {} --time 1ms", ids[1]));
    until("both have ended", || pids.map(is_alive) == [false; 2]);

    assert_eq!(cluster.ended(ids[0])["state"], "cancelled");
    assert_eq!(failed_with(&cluster, ids[1], "time_limit")["exit_code"], json!(null));
    for id in dependants {
        assert_eq!(cluster.ended(id)["reason"]["code"], "dependency_failed");
    }
    assert!(!cluster.path("started").exists());
}

#[test]
fn term_ends_a_shepherd_only_once_it_has_no_job() {
    let cluster = Cluster::with_cpus(1, "");
    let id = cluster.submit("", &format!("echo $PPID > busy; {}", gate("over")));
    signal(pid_in(&cluster, "busy"), Signal::TERM);
    cluster.touch("over");
    cluster.done(id);

    // A shepherd that had outlived its TERM would be the next job's too.
    let shepherd = || cluster.ok("run -- sh -c 'echo $PPID'").trim().parse().unwrap();
    let idle = shepherd();
    signal(idle, Signal::TERM);
    assert_ne!(shepherd(), idle);
    until("the shepherd has exited", || !is_alive(idle));
}

#[test]
fn a_job_stands_still_when_its_worker_and_its_shepherd_are_both_killed() {
    let cluster = Cluster::without_workers("");
    let mut worker = cluster.worker("a", "");
    let script = "echo $PPID > shepherd; sleep 1000 & echo $! > child
        (env -i setsid sleep 1000 & echo $! > orphan); echo $$ > first; exec sleep 1000";
    let id = cluster.submit(&Unprivileged::new(&cluster, "nobody").access, script);
    let [shepherd, child, orphan, first] =
        ["shepherd", "child", "orphan", "first"].map(|file| pid_in(&cluster, file));
    // A shepherd has two sockets for its workers, and two for each process group that it has seen.
    until("the shepherd has seen the orphan's group", || {
        let links = std::fs::read_dir(format!("/proc/{shepherd}/fd"));
        let links = links.unwrap_or_else(|_| skip("only root can list a shepherd's descriptors"));
        let targets = links.filter_map(|link| std::fs::read_link(link.ok()?.path()).ok());
        targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count() == 6
    });
    worker.signal(Signal::KILL);
    worker.wait();
    signal(shepherd, Signal::KILL);
    until("the first group is stopped", || {
        [first, child].map(|pid| stat_field(pid, 3)) == ["T"; 2]
    });
    until("the orphan is dead", || !is_alive(orphan));

    let _worker = cluster.worker("a", "");
    failed_with(&cluster, id, "host_lost");
    assert_eq!([first, child].map(is_alive), [false; 2]);
}

#[test]
fn a_suspended_job_that_is_continued_is_stopped_again_and_charged() {
    let cluster = Cluster::with_cpus(1, "");
    let id = cluster.submit("--time 3s", "sleep 1000 & echo $! > pid; wait");
    let pid = pid_in(&cluster, "pid");
    cluster.wait_for_state(id, "running");
    cluster.ok(&format!("suspend {id}"));
    until("the job is stopped", || stat_field(pid, 3) == "T");
    signal(pid, Signal::CONT);
    until("the job is stopped again", || stat_field(pid, 3) == "T");
    let target = rustix::process::Pid::from_raw(pid as i32).unwrap();
    until("the job has used up its time", || {
        rustix::process::kill_process(target, Signal::CONT).is_err()
    });
    failed_with(&cluster, id, "time_limit");
}

#[test]
fn a_job_that_does_not_stay_frozen_without_a_lease_is_killed() {
    let cluster = Cluster::without_workers("heartbeat_interval = '500ms'\nhost_lost_after = '3s'");
    let stalled = cluster.worker("a", "");
    cluster.submit("", "echo $$ > pid; exec sleep 1000");
    let pid = pid_in(&cluster, "pid");
    stalled.signal(Signal::STOP);
    let target = rustix::process::Pid::from_raw(pid as i32).unwrap();
    until("the job is dead", || rustix::process::kill_process(target, Signal::CONT).is_err());
    until("the log says why", || cluster.read("xce-1.out").contains("did not stay frozen"));
}

#[test]
fn files_in_memory_count_towards_the_limit_and_only_once() {
    let cluster = Cluster::with_cpus(1, "");
    compile(&cluster, "memory_file", &[]);
    for kind in ["memfd", "shm"] {
        let id = cluster.submit("--mem 40M", &format!("exec ./memory_file {kind} 64 1000"));
        failed_with(&cluster, id, "out_of_memory");
    }
    cluster.done(cluster.submit("--mem 40M", "exec ./memory_file mapped 30 1"));
}

#[test]
fn the_kernel_takes_jobs_without_a_memory_request_first_and_shepherds_last() {
    let cluster = Cluster::with_cpus(1, "");
    let own = std::fs::read_to_string("/proc/self/oom_score_adj").unwrap();
    let own: i16 = own.trim().parse().unwrap();
    // The shepherd holds its child's score until the child has started.
    let scores = format!(
        "cat /proc/self/oom_score_adj; until grep -qx -e {own} /proc/$PPID/oom_score_adj; do :; done"
    );
    for (option, score) in [("--mem 32M", own.max(300)), ("", 1000)] {
        let printed = cluster.ok(&format!("run --time 1m {option} -- sh -c '{scores}'"));
        assert_eq!(printed, format!("{score}\n"));
    }
}
