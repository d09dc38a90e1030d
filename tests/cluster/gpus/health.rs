//! GPUs that fail.

use serde_json::json;

use super::driver::{Driver, GIB, column, own_devices, using, using_own, wait_for_column};
use crate::harness::{Cluster, Ran, WITH_API, assert_has, until};
use crate::probes::{of_attempts, wait_for_attempt};
use crate::scenario::{finish, quick, running, script, waits_because};

#[test]
fn a_failed_gpu_leaves_service_and_its_job_runs_again_at_no_cost() {
    for (file, value, cause) in
        [("xid", 79, "Xid 79"), ("ecc", 1, "uncorrectable memory error"), ("lost", 1, "lost")]
    {
        let cluster = Cluster::without_workers("");
        let driver = Driver::install(&cluster, 3);
        let _worker = driver.worker("");
        let bystander = running(&cluster, "--gpus 1");
        let id = script(&cluster, "--gpus 1", &using_own(1));
        wait_for_attempt(&cluster, id, 1);
        driver.set(&format!("1/{file}"), value);
        wait_for_attempt(&cluster, id, 2);
        assert_eq!(column(&cluster, "state"), json!(["used", "failed", "used"]));
        assert_has(column(&cluster, "reason")[1].as_str().unwrap(), cause);
        assert_eq!(cluster.host("a")["state"], "ok");
        finish(&cluster, id);
        finish(&cluster, bystander);
        let job = cluster.job(id);
        assert_eq!(of_attempts(&job, "/gpus"), json!([["1"], ["2"]]));
        assert_eq!(job["attempts"][0]["reason"]["code"], "gpu_failed");
        assert_eq!(cluster.job(bystander)["attempt"], 1);
    }
}

#[test]
fn a_job_that_crashes_of_its_gpus_fault_runs_again_too() {
    let cluster = Cluster::without_workers("");
    let driver = Driver::install(&cluster, 2);
    let _worker = driver.worker("");
    let id =
        script(&cluster, "--gpus 1", "[ $XCE_ATTEMPT = 2 ] || { echo 48 > driver/0/xid; exit 1; }");
    assert_eq!(of_attempts(&cluster.done(id), "/gpus"), json!([["0"], ["1"]]));
}

#[test]
fn notices_and_errors_that_a_program_can_raise_take_nothing_out_of_service() {
    let cluster = Cluster::without_workers("");
    let driver = Driver::install(&cluster, 2);
    let _worker = driver.worker("");
    let id = running(&cluster, "--gpus 1");
    for xid in [13, 31, 43, 45, 68, 109, 8, 32, 69, 137, 63, 92] {
        driver.set("0/xid", xid);
        until("the error has been read", || !cluster.path("driver/0/xid").exists());
    }
    driver.set("1/xid", 79);
    wait_for_column(&cluster, "state", json!(["used", "failed"]));
    finish(&cluster, id);
    assert_eq!(cluster.job(id)["attempt"], 1);
}

#[test]
fn a_fault_outlasts_the_worker_and_ends_when_the_host_is_opened() {
    let cluster = Cluster::without_workers("");
    let driver = Driver::install(&cluster, 1);
    let worker = driver.worker("");
    driver.set("0/ecc", 2);
    wait_for_column(&cluster, "state", json!(["failed"]));
    drop(worker);
    let _worker = driver.worker("");
    assert_eq!(column(&cluster, "state"), json!(["failed"]));
    let id = quick(&cluster, "--gpus 1");
    assert_has(&waits_because(&cluster, id, "gpus_failed"), "service");
    cluster.ok("host open a");
    cluster.done(id);
    driver.set("0/ecc", 3);
    wait_for_column(&cluster, "state", json!(["failed"]));
}

#[test]
fn a_lost_gpu_returns_once_it_has_been_reset() {
    let cluster = Cluster::without_workers("");
    let driver = Driver::install(&cluster, 2);
    let _worker = driver.worker("");
    driver.set("0/lost", 1);
    wait_for_column(&cluster, "state", json!(["failed", "free"]));
    driver.unset("0/lost");
    wait_for_column(&cluster, "state", json!(["free", "free"]));
}

#[test]
fn the_other_gpus_keep_their_ids_when_the_driver_drops_one() {
    let cluster = Cluster::without_workers("");
    let driver = Driver::install(&cluster, 4);
    let _worker = driver.worker_through(own_devices(&cluster), "");
    let uuids = column(&cluster, "uuid");
    let unlucky = running(&cluster, "--gpus 1");
    let bystander = script(&cluster, "--gpus 1", &using("1", 1));
    wait_for_column(&cluster, "mem_used", json!([0, GIB, 0, 0]));
    driver.set("0/unplugged", 1);
    wait_for_attempt(&cluster, unlucky, 2);
    assert_eq!(column(&cluster, "state"), json!(["failed", "used", "used", "free"]));
    assert_eq!(column(&cluster, "uuid"), uuids);
    assert_eq!(cluster.ok("run --gpus 1 -- head -qc1 /dev/nvidia6 /dev/nvidia9"), "\0");
    driver.unset("0/unplugged");
    wait_for_column(&cluster, "state", json!(["free", "used", "used", "free"]));
    finish(&cluster, bystander);
    assert_eq!(cluster.job(bystander)["attempt"], 1);
}

#[test]
fn a_job_that_sees_every_gpu_gets_the_drivers_present_number_for_its_own() {
    let cluster = Cluster::without_workers("");
    let driver = Driver::install(&cluster, 2);
    driver.add(1, "Tesla T4", 16);
    let _worker = driver.worker("");
    driver.set("0/unplugged", 1);
    wait_for_column(&cluster, "state", json!(["failed", "free"]));
    assert_eq!(cluster.ok("run --gpu-model t4 -- printenv CUDA_VISIBLE_DEVICES"), "0\n");
}

#[test]
fn totals_count_only_the_gpus_in_service() {
    let cluster = Cluster::without_workers(WITH_API);
    let driver = Driver::install(&cluster, 3);
    let _worker = driver.worker("");
    driver.set("0/xid", 79);
    wait_for_column(&cluster, "state", json!(["failed", "free", "free"]));
    assert_has(&cluster.ok("hosts"), " 0/2 ");
    assert_has(&cluster.api().request("/metrics", &[]).body, "\nxce_gpus 2");
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_xcectl"), cluster.path("sinfo")).unwrap();
    assert_eq!(Ran::of(cluster.command("env").args(["./sinfo", "-ho%G"])).ok().trim(), "gpu:2");
}
