//! `--stall-after`: what counts as progress, and what happens without any.

use crate::c_api::{C, build};
use crate::harness::{Cluster, assert_has};
use crate::parallel::cluster_of;
use crate::probes::pid_in;

#[test]
fn each_sign_of_progress_on_any_host_keeps_a_job_running() {
    let cluster = Cluster::without_workers("");
    let _workers = ["a", "b"].map(|name| cluster.worker(name, "--cpus 8"));
    let repeated = |sign: &str| format!("for i in $(seq 30); do {sign}; sleep 0.1; done");
    let on_rank_1 = |options: &str, sign: &str| {
        let task = format!("[ $XCE_RANK = 0 ] || {}", repeated(sign));
        cluster.submit(
            "--nodes 2 --stall-after 2s",
            &format!("xcectl tasks {options} -- sh -c '{task}' > /dev/null"),
        )
    };
    build(&cluster, C, "tests/cluster/c/heartbeat.c");
    let ids = [
        cluster.submit("--stall-after 2s", &repeated("echo step")),
        cluster.submit("--stall-after 2s", &repeated("xcectl checkpoint --done")),
        cluster.submit("--stall-after 2s", "./heartbeat"),
        on_rank_1("", "touch $XCE_HEARTBEAT"),
        on_rank_1("", "echo step"),
        on_rank_1("--stdout rank%t.log", "echo step"),
    ];
    for id in ids {
        assert_eq!(cluster.done(id)["attempt"], 1, "job {id}");
    }
}

#[test]
fn a_hung_job_is_reported_and_inspected_on_every_host_and_then_runs_again() {
    let cluster = Cluster::without_workers("");
    let inspect = "for pid in $XCE_PIDS; do cat /proc/$pid/comm; done";
    cluster.write("worker.conf", format!("on_stall = '{inspect}'"));
    let _workers = ["a", "b"].map(|name| cluster.worker(name, "-c worker.conf --cpus 1"));
    let task =
        "case $XCE_ATTEMPT.$XCE_RANK in 1.0) exec sha1sum /dev/zero;; 1.1) exec sleep 600;; esac";
    let id =
        cluster.submit("--nodes 2 --stall-after 2s", &format!("xcectl tasks -- sh -c '{task}'"));

    let job = cluster.done(id);
    let first = &job["attempts"][0];
    assert_eq!(first["reason"]["code"], "stalled");
    assert_eq!(first["reason"]["text"], "made no progress for 2s, and rank 1 was idle");
    for (rank, program) in ["sha1sum", "sleep"].into_iter().enumerate() {
        let host = first["members"][rank]["host"].as_str().unwrap();
        assert_has(&cluster.read(&format!("xce-{id}.1.{host}.stacks")), program);
    }
    let kinds = Vec::from_iter(
        cluster.events().into_iter().filter(|it| it["id"] == id).map(|it| it["kind"].clone()),
    );
    assert_eq!(kinds, ["submitted", "started", "stalled", "requeued", "started", "ended"]);
}

#[test]
fn a_job_that_always_hangs_fails_in_the_end() {
    let (cluster, _workers) = cluster_of("a", "");
    let ids = ["", "--no-requeue"]
        .map(|options| cluster.submit(&format!("--stall-after 1s {options}"), "sleep 600"));
    for (id, attempts) in ids.into_iter().zip([5, 1]) {
        let job = cluster.ended(id);
        assert_eq!([&job["state"], &job["reason"]["code"]], ["failed", "stalled"]);
        assert_eq!(job["attempt"], attempts);
    }
}

#[test]
fn a_line_that_overwrites_the_last_is_progress() {
    let (cluster, _workers) = cluster_of("a", "");
    let script = "for i in $(seq 10 49); do echo step $i > /dev/stderr; sleep 0.1; done";
    assert_eq!(cluster.done(cluster.submit("--stall-after 3s", script))["attempt"], 1);
}

#[test]
fn suspended_time_is_no_stall() {
    let (cluster, _workers) = cluster_of("a", "");
    let script = "echo $$ > pid; until [ -e end ]; do echo step; sleep 0.1; done";
    let id = cluster.submit("--stall-after 2s", script);
    pid_in(&cluster, "pid");
    cluster.ok(&format!("suspend {id}"));
    cluster.done(cluster.submit("", "sleep 3"));
    cluster.ok(&format!("resume {id}"));
    cluster.touch("end");
    assert_eq!(cluster.done(id)["attempt"], 1);
}
