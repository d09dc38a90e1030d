//! Running again after a failure: how often, when, where, and with how much memory.

use serde_json::json;

use crate::harness::Cluster;
use crate::probes::{failed_with, hog, of_attempts};

const MIB: u64 = 1 << 20;

#[test]
fn retries_wait_twice_as_long_each_time_and_then_run_out() {
    let cluster = Cluster::with_cpus(1, "");
    let id = cluster.submit("--retries 3 --retry-delay 200ms", "date +%s.%N >> starts; exit 3");
    assert_eq!(of_attempts(&failed_with(&cluster, id, "exit"), "/exit_code"), json!([3, 3, 3, 3]));
    let starts: Vec<f64> = cluster.lines("starts").iter().map(|at| at.parse().unwrap()).collect();
    for (pair, least) in starts.windows(2).zip([0.2, 0.4, 0.8]) {
        assert!(pair[1] - pair[0] >= least, "{starts:?}");
    }
}

#[test]
fn each_element_has_its_own_retries_and_stops_at_its_first_success() {
    let cluster = Cluster::with_cpus(2, "");
    let options = "--array 1-4 --retries 2 --retry-delay 1ms";
    let id = cluster.submit(options, "test $XCE_ATTEMPT = $XCE_ARRAY_INDEX");
    cluster.ended(id);
    let elements = cluster.rows(&format!("jobs {id} --elements"));
    let ends: Vec<_> = elements.iter().map(|one| json!([one["state"], one["attempt"]])).collect();
    assert_eq!(json!(ends), json!([["done", 1], ["done", 2], ["done", 3], ["failed", 3]]));
}

#[test]
fn a_retry_goes_to_another_host() {
    let cluster = Cluster::without_workers("");
    let _workers = ["a", "b"].map(|name| cluster.worker(name, "--cpus 4"));
    for _ in 0..4 {
        let job =
            cluster.done(cluster.submit("--retries 1 --retry-delay 1ms", "test $XCE_ATTEMPT = 2"));
        let hosts = of_attempts(&job, "/host");
        assert_ne!(hosts[0], hosts[1]);
    }
}

#[test]
fn a_cancelled_job_is_not_retried() {
    let cluster = Cluster::with_cpus(1, "");
    let id = cluster.submit("--retries 5 --retry-delay 1ms", "echo > ran; exec sleep 1000");
    cluster.wait_for_lines("ran", 1);
    cluster.ok(&format!("cancel {id}"));
    assert_eq!(of_attempts(&cluster.ended(id), "/reason/code"), json!(["cancelled"]));
}

#[test]
fn memory_doubles_until_the_job_fits() {
    let cluster = Cluster::with_cpus(1, "");
    let script = format!("[ $XCE_ATTEMPT = 3 ] || {}", hog("48M"));
    let job = cluster.done(cluster.submit("--mem 16M --mem-growth 2", &script));
    assert_eq!(of_attempts(&job, "/mem"), json!([16 * MIB, 32 * MIB, 64 * MIB]));
    assert_eq!(
        of_attempts(&job, "/reason/code"),
        json!(["out_of_memory", "out_of_memory", "exit"])
    );
}

#[test]
fn memory_grows_no_further_than_the_largest_host() {
    let cluster = Cluster::without_workers("");
    let _workers = [cluster.worker("small", "--mem 20M"), cluster.worker("large", "--mem 40M")];
    let id = cluster.submit("--mem 16M --mem-growth 2", &hog("64M"));
    let job = failed_with(&cluster, id, "out_of_memory");
    assert_eq!(of_attempts(&job, "/mem"), json!([16 * MIB, 32 * MIB, 40 * MIB]));
}

#[test]
fn a_plain_failure_does_not_grow() {
    let cluster = Cluster::with_cpus(1, "");
    let id = cluster.submit("--mem 16M --mem-growth 2 --retries 1 --retry-delay 1ms", "kill -9 $$");
    let job = failed_with(&cluster, id, "signal");
    assert_eq!(of_attempts(&job, "/mem"), json!([16 * MIB, 16 * MIB]));
}

#[test]
fn only_the_chosen_exit_codes_use_the_retries() {
    let cluster = Cluster::with_cpus(2, "");
    let options = "--retries 5 --retry-delay 1ms --retry-on 75,1";
    let job = cluster.ended(cluster.submit(options, "exit $((XCE_ATTEMPT < 3 ? 75 : 2))"));
    assert_eq!((&job["attempt"], &job["exit_code"]), (&3.into(), &2.into()));
    assert_eq!(cluster.ended(cluster.submit(options, "kill -9 $$"))["attempt"], 1);
    let on_term = "--retries 1 --retry-delay 1ms --retry-on 143";
    assert_eq!(cluster.ended(cluster.submit(on_term, "kill -TERM $$"))["attempt"], 2);
    assert!(cluster.fails("submit --retry-on 75 -- true").contains("needs --retries"));
}
