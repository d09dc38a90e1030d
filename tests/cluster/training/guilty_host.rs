//! Which host of a failed parallel job was to blame.

use crate::harness::{Cluster, Daemon, assert_has, needs_root};
use crate::parallel::{cluster_of, hosts_of, worker};

/// The task on `b` crashes once both run. The other then fails too, as if it had lost its peer.
const CRASH_ON_B: &str = "xcectl tasks --keep-going -- sh -c 'if [ $XCE_HOST = b ]; \
    then echo $$ > $XCE_JOB_ID.pid; kill -SEGV $$; fi; \
    until [ -s $XCE_JOB_ID.pid ] && [ ! -e /proc/$(cat $XCE_JOB_ID.pid) ]; do sleep 0.05; done; \
    sleep 0.2; exit 1'";

#[test]
fn the_first_failure_is_shown_and_not_those_that_followed() {
    let (cluster, _workers) = cluster_of("ab", "");
    let id = cluster.submit("--nodes 2", CRASH_ON_B);
    let failure = &cluster.ended(id)["attempts"][0]["first_failure"];
    assert_eq!(failure["host"], "b");
    assert_has(failure["text"].as_str().unwrap(), "SEGV");
    assert_has(&cluster.ok(&format!("show {id}")), "on b in attempt 1: task");
}

#[test]
fn a_failed_job_runs_again_only_on_hosts_that_have_passed_their_check() {
    let cluster = Cluster::without_workers("");
    let check = format!("test ! -e {}/broken.$XCE_HOST", cluster.path("").display());
    cluster.write("worker.conf", format!("health_check = '{check}'\nhealth_check_interval = '1h'"));
    let start = |name| -> Daemon { cluster.worker(name, "-c worker.conf --cpus 1") };
    let _workers = ["a", "b", "c"].map(start);
    // The host that breaks is not the one on which the job fails.
    let script =
        "[ $XCE_ATTEMPT = 2 ] && exit; xcectl tasks -- true; touch broken.${XCE_HOSTS#*,}; exit 1";
    let job = cluster.done(cluster.submit("--nodes 2 --retries 1 --retry-delay 0s", script));

    let broken = job["attempts"][0]["members"][1]["host"].as_str().unwrap();
    assert!(!hosts_of(&job).contains(broken), "{job:#}");
    assert_has(cluster.host(broken)["reason"].as_str().unwrap(), "health check");
}

#[test]
fn a_host_is_avoided_once_it_has_failed_first_for_different_users() {
    needs_root();
    let (cluster, _workers) = cluster_of("ab", "");
    let [one, other] = ["nobody", "daemon"].map(|user| cluster.as_user(user));
    for _ in 0..4 {
        cluster.ended(cluster.submit(&format!("{one} --nodes 2"), CRASH_ON_B));
    }
    assert!(cluster.host("b")["reason"].is_null());

    let last = cluster.submit(&format!("{other} --nodes 2"), CRASH_ON_B);
    cluster.ended(last);
    let host = cluster.host("b");
    assert_eq!([&host["state"], &host["labels"]["suspect"]], ["ok", "yes"]);
    assert_has(host["reason"].as_str().unwrap(), &format!("job {last} of daemon (task"));

    let _spare = worker(&cluster, 'c');
    assert_eq!(hosts_of(&cluster.done(cluster.submit("--nodes 2", "true"))), "ac");
    assert_eq!(hosts_of(&cluster.done(cluster.submit("--nodes 3", "true"))), "abc");
    cluster.ok("host open b");
    assert!(cluster.host("b")["reason"].is_null());
    assert_eq!(hosts_of(&cluster.done(cluster.submit("--nodes 2", "true"))), "ab");
}
