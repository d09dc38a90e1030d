//! Nothing that a job starts survives it, and its slot is free only then.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::harness::{Cluster, assert_has, gate, is_alive, needs_root, until};
use crate::probes::{FOR_EVER, Unprivileged, failed_with, pid_in, wrapped_worker};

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
