//! Which host, and which of its GPUs, a job gets.

use serde_json::{Value, json};

use super::driver::{Driver, GIB, column, using_own, wait_for_column};
use crate::harness::{Cluster, Ran, assert_has};
use crate::probes::failed_with;
use crate::scenario::{finish, host_of, quick, running, script, waits, waits_because};

fn gpus_of(cluster: &Cluster, id: u64) -> Value {
    cluster.job(id)["attempts"][0]["gpus"].clone()
}

#[test]
fn jobs_choose_by_model_and_memory() {
    let cluster = Cluster::without_workers("");
    let driver = Driver::install(&cluster, 3);
    driver.add(0, "NVIDIA A10", 24);
    driver.add(2, "NVIDIA H100 80GB HBM3", 80);
    let _worker = driver.worker("");
    for (options, gpus) in [
        ("--gpu-model A100", json!(["1"])),
        ("--gpu-model a10", json!(["0"])),
        ("--gpu-model v100,h100", json!(["2"])),
        ("--gpus 2 --gpu-mem 30G", json!(["1", "2"])),
    ] {
        let id = quick(&cluster, options);
        cluster.done(id);
        assert_eq!(gpus_of(&cluster, id), gpus, "{options}");
    }
    let holder = running(&cluster, "--gpu-model h100");
    let second = quick(&cluster, "--gpu-model h100");
    waits(&cluster, second, "resources");
    finish(&cluster, holder);
    cluster.done(second);
    let unknown = quick(&cluster, "--gpu-model v100");
    assert_has(&waits_because(&cluster, unknown, "no_host_with_gpu"), "v100");
}

#[test]
fn slurms_requests_choose_by_the_detected_model() {
    let cluster = Cluster::without_workers("");
    let driver = Driver::install(&cluster, 3);
    driver.add(0, "NVIDIA A10", 24);
    let _worker = driver.worker("");
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_xcectl"), cluster.path("sbatch")).unwrap();
    for (options, gpus) in [
        ("--gres=gpu:a100:2", json!(["1", "2"])),
        ("--gpus-per-task=a100_40gb:2", json!(["1", "2"])),
        ("--gpus=a10:1", json!(["0"])),
        ("--gres=gpu:a10:0", json!([])),
    ] {
        let mut sbatch = cluster.command("env");
        sbatch.args(["./sbatch", "--parsable", "--wrap=true"]).args(options.split(' '));
        let id = Ran::of(&mut sbatch).ok().trim().parse().unwrap();
        cluster.done(id);
        assert_eq!(gpus_of(&cluster, id), gpus, "{options}");
    }
}

#[test]
fn gpu_memory_alone_is_a_share_of_that_size() {
    let cluster = Cluster::without_workers("");
    let _worker = Driver::install(&cluster, 1).worker("");
    let within = script(&cluster, "--gpu-mem 10G", &using_own(10));
    wait_for_column(&cluster, "mem_used", json!([10 * GIB]));
    assert_eq!(column(&cluster, "held"), json!([0.25]));
    failed_with(&cluster, script(&cluster, "--gpu-mem 10G", &using_own(11)), "out_of_gpu_memory");
    finish(&cluster, within);
}

#[test]
fn several_gpus_are_the_best_linked_and_a_single_one_breaks_no_pair() {
    let cluster = Cluster::without_workers("");
    let driver = Driver::install(&cluster, 5);
    for (one, other) in [(0, 2), (2, 0), (1, 4), (4, 1)] {
        driver.set(&format!("{one}/link.0"), other);
    }
    let _worker = driver.worker("");
    assert_eq!(gpus_of(&cluster, running(&cluster, "--gpus 1")), json!(["3"]));
    assert_eq!(gpus_of(&cluster, running(&cluster, "--gpus 2")), json!(["0", "2"]));
}

#[test]
fn work_without_gpus_keeps_off_gpu_hosts_while_others_have_room() {
    let cluster = Cluster::without_workers("");
    let _workers =
        [cluster.worker("gpu", "--cpus 2 --gpus 0"), cluster.worker("plain", "--cpus 3")];
    let hosts = [(); 4].map(|()| host_of(&cluster.job(running(&cluster, ""))));
    assert_eq!(hosts, ["plain", "plain", "plain", "gpu"]);
}

#[test]
fn a_job_leaves_cpus_for_the_free_gpus() {
    let cluster = Cluster::without_workers("");
    let _workers = [
        cluster.worker("lean", "--cpus 8 --gpus 0,1"),
        cluster.worker("rich", "--cpus 32 --gpus 0,1"),
    ];
    assert_eq!(host_of(&cluster.job(running(&cluster, "--gpus 1 --cpus 8"))), "rich");
}
