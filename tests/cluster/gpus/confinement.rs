//! Keeping jobs to the GPUs, and the shares of them, that they were given.

use serde_json::json;

use super::driver::{Driver, GIB, own_devices, using, using_own, wait_for_column};
use crate::harness::{Cluster, Ran, assert_has};
use crate::probes::{Unprivileged, failed_with, of_attempts};
use crate::scenario::{finish, running, script};

/// Prints the devices' numbers for CUDA, and then the stand-in's number of each that can be read.
const LOOK: &str = "echo $CUDA_VISIBLE_DEVICES: $(for n in 0 1 2 3; do \
    [ $(head -c1 /dev/nvidia$((9 - n)) | wc -c) = 1 ] && echo $n; done)";

fn look(cluster: &Cluster, options: &str, before: &str) -> String {
    Ran::of(cluster.xcectl(&format!("run {options} -- sh -c")).arg(format!("{before} {LOOK}"))).ok()
}

#[test]
fn the_kernel_hides_the_other_devices_and_cuda_counts_those_that_are_left() {
    let cluster = Cluster::without_workers("");
    let driver = Driver::install(&cluster, 4);
    let _worker = driver.worker_through(own_devices(&cluster), "");
    assert_eq!(cluster.host("a")["gpu_confinement"], "kernel");
    assert_has(&cluster.ok("hosts"), "kernel");
    assert_eq!(look(&cluster, "", "export CUDA_VISIBLE_DEVICES=0;"), "0:\n");

    let first = running(&cluster, "--gpus 1");
    assert_eq!(look(&cluster, "--gpus 2", ""), "0,1: 1 2\n");
    assert_eq!(look(&cluster, "--gpus 0.5", ""), "0: 1\n");
    assert_eq!(look(&cluster, "", ""), ":\n");
    let around = format!("--gpus 1 --pre-exec '{LOOK} > pre' --post-exec '{LOOK} > post'");
    cluster.done(script(&cluster, &around, "true"));
    assert_eq!([cluster.read("pre"), cluster.read("post")], ["0: 1\n", "0: 1\n"]);
    finish(&cluster, first);
    assert_eq!(look(&cluster, "--gpus 4", ""), "0,1,2,3: 0 1 2 3\n");
}

#[test]
fn the_tasks_of_a_job_reach_each_others_gpus() {
    let cluster = Cluster::without_workers("");
    let driver = Driver::install(&cluster, 4);
    let _worker = driver.worker_through(own_devices(&cluster), "");
    running(&cluster, "--gpus 1");
    cluster.write("look", format!("{LOOK} > task.$XCE_RANK"));
    cluster.done(script(&cluster, "--tasks 2 --gpus 1", "xcectl tasks -- sh look"));
    assert_eq!([cluster.read("task.0"), cluster.read("task.1")], ["0: 1 2\n", "1: 1 2\n"]);
}

#[test]
fn a_user_cannot_lift_the_mask() {
    let cluster = Cluster::without_workers("");
    let driver = Driver::install(&cluster, 4);
    let _worker = driver.worker_through(own_devices(&cluster), "");
    let user = cluster.as_user("nobody");
    cluster.write("look", format!("umount /dev/nvidia? 2>/dev/null; {LOOK}"));
    let tries = "unshare --map-root-user --mount sh look > inner 2>/dev/null; sh look; exit;";
    assert_eq!(look(&cluster, &format!("{user} --gpus 1"), tries), "0: 0\n");
    assert!(["", "0: 0\n"].contains(&cluster.read("inner").as_str()));
}

#[test]
fn confinement_can_be_turned_off() {
    let cluster = Cluster::without_workers("");
    let driver = Driver::install(&cluster, 4);
    cluster.write("a.settings", "confine_gpus = false");
    let _worker = driver.worker_through(own_devices(&cluster), "");
    running(&cluster, "--gpus 1");
    assert_eq!(look(&cluster, "--gpus 1", ""), "1: 0 1 2 3\n");
    assert_eq!(cluster.host("a")["gpu_confinement"], "variable");
}

#[test]
fn a_worker_without_privilege_ends_an_intruder_and_nobody_else() {
    let cluster = Cluster::without_workers("");
    let driver = Driver::install(&cluster, 2);
    let user = Unprivileged::new(&cluster, "nobody");
    let _worker = driver.worker_through(&user.wrapper, "");
    assert_eq!(cluster.host("a")["gpu_confinement"], "watched");
    let submit =
        |options: &str, body: &str| script(&cluster, &format!("{} {options}", user.access), body);
    let owner = submit("--gpus 1", &using_own(1));
    driver.set(&format!("0/use.{}", std::process::id()), GIB);
    wait_for_column(&cluster, "mem_used", json!([2 * GIB, 0]));

    cluster.write("intrude", using("0", 1));
    for (options, body) in [("", "sh intrude"), ("--gpus 1", "(setsid sh intrude &); sleep 1000")] {
        let intruder = failed_with(&cluster, submit(options, body), "gpu_not_granted");
        assert_has(&cluster.ok(&format!("logs {}", intruder["id"])), "GPU 0");
    }
    finish(&cluster, owner);
}

#[test]
fn a_job_that_exceeds_its_share_is_ended_and_its_neighbour_lives() {
    let cluster = Cluster::without_workers("");
    let driver = Driver::install(&cluster, 1);
    let _worker = driver.worker("");
    let neighbour = script(&cluster, "--gpus 0.5", &using_own(20));
    cluster.write("six", using_own(6));
    let greedy = script(&cluster, "--gpus 0.25", "sh six & sh six");
    let job = failed_with(&cluster, greedy, "out_of_gpu_memory");
    assert_has(job["reason"]["text"].as_str().unwrap(), "10G");
    assert_eq!(of_attempts(&job, "/gpu_peak_mem"), json!([12 * GIB]));
    finish(&cluster, neighbour);
}

#[test]
fn the_script_for_real_hardware_passes_on_the_stand_in() {
    let cluster = Cluster::unstarted("");
    Driver::install(&cluster, 1).add(0, "Tesla K20", 2);
    let mut script = cluster.command("env");
    script.env("LD_LIBRARY_PATH", cluster.path("")).args(own_devices(&cluster).split(' '));
    let printed =
        Ran::of(script.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/real_gpu.py"))).ok();
    assert_eq!(printed.lines().filter(|line| line.starts_with("ok: ")).count(), 8, "{printed}");
}
