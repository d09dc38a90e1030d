//! Handing GPUs out, and getting them back.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cluster, Ran, gate, signal, until};
use crate::probes::{
    FOR_EVER, assert_waits, failed_with, hog, of_attempts, pid_in, wait_until_unused,
    wrapped_worker,
};

/// Notes its GPUs in a file named after the job, and ends when the test opens `go.ID`.
fn holder(cluster: &Cluster, options: &str) -> u64 {
    let script = format!("echo $CUDA_VISIBLE_DEVICES > $XCE_JOB_ID; {}", gate("go.$XCE_JOB_ID"));
    cluster.submit(options, &script)
}

fn gpus_of(cluster: &Cluster, id: u64) -> String {
    cluster.wait_for_lines(&id.to_string(), 1).remove(0)
}

#[test]
fn a_job_that_asks_for_no_gpu_sees_none_whatever_its_submitter_exported() {
    let cluster = Cluster::without_workers("");
    let _worker = wrapped_worker(&cluster, "CUDA_VISIBLE_DEVICES=3,7", "a", "");
    let seen = |options: &str| {
        let mut run = cluster.xcectl(&format!("run {options} -- printenv CUDA_VISIBLE_DEVICES"));
        Ran::of(run.env("CUDA_VISIBLE_DEVICES", "0,1")).ok()
    };
    assert_eq!(seen(""), "\n");
    assert_eq!(seen("--gpus 2"), "3,7\n");
}

#[test]
fn only_the_hosts_gpus_are_handed_out_each_to_one_job() {
    let cluster = Cluster::without_workers("");
    let worker = cluster.worker("a", "--cpus 8 --gpus 3,7");
    let [first, second, third] = [(); 3].map(|()| holder(&cluster, "--gpus 1"));
    let mut given = [first, second].map(|id| gpus_of(&cluster, id));
    let freed = given[1].clone();
    given.sort();
    assert_eq!(given, ["3", "7"]);

    drop(worker);
    let _worker = cluster.worker("a", "--cpus 8 --gpus 3,7");
    assert_waits(&cluster, third);
    cluster.touch(&format!("go.{second}"));
    assert_eq!(gpus_of(&cluster, third), freed);
    assert_eq!(of_attempts(&cluster.done(second), "/gpus"), json!([[freed]]));
}

#[test]
fn short_tasks_never_share_a_gpu() {
    let cluster = Cluster::without_workers("");
    let _worker = cluster.worker("a", "--cpus 8 --gpus 3,7");
    let script = "mkdir gpu$CUDA_VISIBLE_DEVICES && rmdir gpu$CUDA_VISIBLE_DEVICES";
    cluster.done(cluster.submit("--array 1-200 --gpus 1 --stdout none", script));
    wait_until_unused(&cluster, "a");
}

#[test]
fn fractions_share_one_device() {
    let cluster = Cluster::without_workers("");
    let _worker = cluster.worker("a", "--cpus 8 --gpus 3,7");
    let halves = [(); 2].map(|()| holder(&cluster, "--gpus 0.5"));
    let whole = holder(&cluster, "--gpus 1");
    let shared = gpus_of(&cluster, halves[0]);
    assert_eq!(gpus_of(&cluster, halves[1]), shared);
    assert_ne!(gpus_of(&cluster, whole), shared);

    let (large, small) = (holder(&cluster, "--gpus 0.75"), halves[0]);
    cluster.touch(&format!("go.{small}"));
    cluster.done(small);
    assert_eq!(cluster.host("a")["gpus_used"], 1.5);
    assert_waits(&cluster, large);
    cluster.touch(&format!("go.{}", halves[1]));
    assert_eq!(gpus_of(&cluster, large), shared);
}

#[test]
fn gpus_return_on_every_path() {
    let cluster = Cluster::without_workers("");
    let mut worker = cluster.worker("a", "--cpus 8 --gpus 3");
    for share in ["1", "0.75"] {
        // Each job needs the device that the one before it had.
        let submit = |options: &str, script: &str| {
            cluster.submit(&format!("--gpus {share} --retry-delay 1ms {options}"), script)
        };
        let running = |options| {
            let script =
                format!("[ $XCE_ATTEMPT = 2 ] && exit; echo $PPID > $XCE_JOB_ID; {FOR_EVER}");
            let id = submit(options, &script);
            (id, pid_in(&cluster, &id.to_string()))
        };
        cluster.done(submit("", "true"));
        failed_with(&cluster, submit("--retries 1", "false"), "exit");
        failed_with(&cluster, submit("", "kill -9 $$"), "signal");
        failed_with(&cluster, submit("--time 50ms", FOR_EVER), "time_limit");
        failed_with(&cluster, submit("--mem 16M", &hog("32M")), "out_of_memory");
        failed_with(&cluster, submit("--cwd /no/such", "true"), "launch_failed");
        failed_with(&cluster, submit("--pre-exec false", "true"), "launch_failed");
        for verb in ["cancel", "requeue"] {
            let (id, _) = running("");
            cluster.ok(&format!("{verb} {id}"));
            cluster.ended(id);
        }
        let (id, shepherd) = running("");
        signal(shepherd, Signal::KILL);
        failed_with(&cluster, id, "host_lost");

        let (id, _) = running("");
        worker.signal(Signal::TERM);
        worker.wait();
        until("the host has left", || cluster.host("a")["state"] == "gone");
        worker = cluster.worker("a", "--cpus 8 --gpus 3");
        cluster.done(id);
        wait_until_unused(&cluster, "a");
    }
}
