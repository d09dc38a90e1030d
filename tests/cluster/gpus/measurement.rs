//! What jobs make of their GPUs, and the end of those that make nothing of them.

use serde_json::json;

use super::driver::{Driver, GIB, column, using, using_own, wait_for_column};
use crate::harness::{Cluster, WITH_API, assert_has};
use crate::probes::{failed_with, of_attempts};
use crate::scenario::{finish, lasting, script};

#[test]
fn an_attempt_records_its_utilisation_peak_and_energy() {
    let cluster = Cluster::without_workers(WITH_API);
    let driver = Driver::install(&cluster, 2);
    driver.set("0/utilisation", 80);
    driver.set("0/energy", 5_000_000);
    let _worker = driver.worker("");
    let id = script(&cluster, "--gpus 1", &using_own(3));
    wait_for_column(&cluster, "mem_used", json!([3 * GIB, 0]));
    assert_eq!(column(&cluster, "jobs"), json!([[id], []]));
    assert_eq!(column(&cluster, "utilisation"), json!([0.8, 0.0]));
    driver.set("0/energy", 5_000_000 + 360_000_000);
    // Two more rounds show that the one with the energy has reached the job.
    for percent in [1, 2] {
        driver.set("1/utilisation", percent);
        wait_for_column(&cluster, "utilisation", json!([0.8, f64::from(percent) / 100.0]));
    }
    finish(&cluster, id);

    let job = cluster.job(id);
    assert!((job["attempts"][0]["gpu_utilisation"].as_f64().unwrap() - 0.8).abs() < 1e-3);
    assert_eq!(of_attempts(&job, "/gpu_peak_mem"), json!([3 * GIB]));
    assert_eq!(of_attempts(&job, "/gpu_energy"), json!([360_000.0]));
    assert_has(&cluster.ok(&format!("show {id}")), "80%");
    let usage = cluster.rows("usage").remove(0);
    assert_eq!(usage["gpu_kwh"], 0.1);
    assert!((usage["gpu_efficiency"].as_f64().unwrap() - 0.8).abs() < 1e-3);
    let metrics = cluster.api().request("/metrics", &[]).body;
    assert_has(&metrics, "xce_gpu_utilisation_ratio{host=\"a\",gpu=\"0\"} 0.8");
    assert!(
        metrics.lines().any(|line| line.starts_with("xce_gpu_energy") && line.contains(" 360000"))
    );
}

#[test]
fn a_queue_warns_and_then_ends_a_job_whose_gpus_stay_idle() {
    let cluster = Cluster::without_workers("[[queue]]\nname = 'q'\ngpu_idle_timeout = '1s'");
    let driver = Driver::install(&cluster, 3);
    driver.set("0/utilisation", 5);
    let _worker = driver.worker("");
    let partly_busy = script(&cluster, "--gpus 2", &using("0", 1));
    let without = lasting(&cluster, "");
    let idle = script(&cluster, "--gpus 1", &using_own(1));
    failed_with(&cluster, idle, "gpu_idle");
    assert_has(&cluster.ok(&format!("logs {idle}")), "its queue ends it at 1s");
    finish(&cluster, partly_busy);
    finish(&cluster, without);
}

#[test]
fn a_busy_share_is_not_idle_just_because_its_processes_cannot_be_traced() {
    let cluster = Cluster::without_workers("[[queue]]\nname = 'q'\ngpu_idle_timeout = '1s'");
    let driver = Driver::install(&cluster, 2);
    driver.use_foreign_pids();
    driver.set("0/utilisation", 90);
    let _worker = driver.worker("");
    let busy = script(&cluster, "--gpus 0.5", &using_own(1));
    wait_for_column(&cluster, "mem_used", json!([GIB, 0]));
    failed_with(&cluster, script(&cluster, "--gpus 1", &using_own(1)), "gpu_idle");
    finish(&cluster, busy);
}
