//! Function tasks on GPUs.

use serde_json::json;

use super::driver::Driver;
use crate::functions::{call, with_library};
use crate::harness::{Cluster, needs_root};
use crate::probes::of_attempts;
use crate::scenario::script;

#[test]
fn a_process_that_waits_for_another_call_leaves_the_gpu_to_the_next_job() {
    needs_root();
    let cluster = with_library(Cluster::without_workers(""));
    let _worker = Driver::install(&cluster, 1).worker("");
    // Another user's job cannot take over the same shepherd.
    let user = cluster.as_user("nobody");
    let calls = call(&cluster, "occupy_gpu", "--array 1-3 --gpus 1");
    // The process would stay for five seconds, which is longer than this job may take.
    let next = script(
        &cluster,
        &format!("{user} --gpus 1 --time 4s --after-ok {calls}"),
        "for use in driver/0/use.*; do while [ -e /proc/${use##*.} ]; do sleep 0.02; done; done",
    );
    cluster.done(next);
    let mut pids =
        Vec::from_iter(cluster.ok(&format!("results {calls}")).lines().map(String::from));
    pids.dedup();
    assert_eq!(pids.len(), 1, "the calls share one process");
}

#[test]
fn a_call_that_fails_of_its_gpus_fault_runs_again() {
    let cluster = with_library(Cluster::without_workers(""));
    let _worker = Driver::install(&cluster, 2).worker("");
    let job = cluster.done(call(&cluster, "break_gpu", "--gpus 1"));
    assert_eq!(of_attempts(&job, "/gpus"), json!([["0"], ["1"]]));
}
