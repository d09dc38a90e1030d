//! Suspended jobs that lend their GPUs.

use serde_json::json;

use super::driver::{Driver, GIB, column, using_own, wait_for_column};
use crate::harness::{Cluster, until};
use crate::probes::{assert_waits, of_attempts, wait_for_attempt, wait_until_unused};
use crate::scenario::{finish, running, script, waits};

const QUEUES: &str =
    "[[queue]]\nname = 'low'\n[[queue]]\nname = 'high'\npriority = 1\npreempt = 'suspend'";
const URGENT: &str = "--queue high --gpus 1";

/// Starts a job of the low queue with 3 GiB on the host's only GPU.
fn victim(cluster: &Cluster) -> u64 {
    let id = script(cluster, "--queue low --gpus 1 --mem 1G", &using_own(3));
    wait_for_column(cluster, "mem_used", json!([3 * GIB]));
    id
}

#[test]
fn a_victims_gpu_memory_waits_on_the_host_and_comes_back() {
    let mut cluster = Cluster::without_workers(QUEUES);
    let worker = Driver::install(&cluster, 1).worker("--mem 16G");
    let low = victim(&cluster);
    let high = script(&cluster, URGENT, &using_own(38));
    wait_for_column(&cluster, "mem_used", json!([38 * GIB]));
    assert_eq!(cluster.lines("driver/calls"), ["lock", "checkpoint"]);
    assert_eq!(cluster.job(low)["state"], "suspended");
    assert_eq!(cluster.host("a")["mem_used"], 4 * GIB);
    assert_eq!(column(&cluster, "jobs"), json!([[high]]));

    cluster.crash_and_restart();
    drop(worker);
    let _worker = Driver(&cluster).worker("--mem 16G");
    assert_eq!(cluster.host("a")["mem_used"], 4 * GIB);
    finish(&cluster, high);
    assert_eq!(cluster.wait_for_lines("driver/calls", 4)[2..], ["restore", "unlock"]);
    wait_for_column(&cluster, "mem_used", json!([3 * GIB]));
    assert_eq!(cluster.host("a")["mem_used"], GIB);

    finish(&cluster, running(&cluster, URGENT));
    cluster.wait_for_lines("driver/calls", 8);
    finish(&cluster, low);
    assert_eq!(cluster.job(low)["attempt"], 1);
    wait_until_unused(&cluster, "a");
}

#[test]
fn a_job_whose_memory_cannot_move_keeps_its_gpu_unharmed() {
    for (obstacle, calls) in [
        ("old driver", &[][..]),
        ("small host", &[]),
        ("foreign pids", &[]),
        ("lock", &[]),
        ("checkpoint", &["lock", "unlock"]),
    ] {
        let cluster = Cluster::without_workers(QUEUES);
        let driver = Driver::install(&cluster, 1);
        if obstacle == "old driver" {
            driver.build(&["-DOLD_DRIVER"]);
        }
        if obstacle == "foreign pids" {
            driver.use_foreign_pids();
        }
        driver.set(&format!("refuse-{obstacle}"), "");
        let _worker =
            driver.worker(if obstacle == "small host" { "--mem 3G" } else { "--mem 16G" });
        let low = victim(&cluster);
        let high = script(&cluster, URGENT, "true");
        until("no loan is under way", || {
            cluster.host("a")["mem_used"] == GIB && cluster.lines("driver/calls") == calls
        });
        waits(&cluster, high, "resources");
        assert_eq!(cluster.job(low)["state"], "running", "{obstacle}");
        assert_waits(&cluster, high);
        finish(&cluster, low);
        cluster.done(high);
        assert_eq!(cluster.job(low)["attempt"], 1);
        assert_eq!(cluster.lines("driver/calls"), calls);
    }
}

#[test]
fn a_job_whose_memory_cannot_come_back_runs_again() {
    let cluster = Cluster::without_workers(QUEUES);
    let driver = Driver::install(&cluster, 1);
    let _worker = driver.worker("--mem 16G");
    let low = victim(&cluster);
    let high = running(&cluster, URGENT);
    driver.set("refuse-restore", "");
    finish(&cluster, high);
    let job = wait_for_attempt(&cluster, low, 2);
    assert_eq!(of_attempts(&job, "/reason/code"), json!(["preempted", null]));
    finish(&cluster, low);
}

#[test]
fn a_lender_that_is_cancelled_leaves_the_borrower_alone() {
    let cluster = Cluster::without_workers(QUEUES);
    let _worker = Driver::install(&cluster, 1).worker("--mem 16G");
    let low = victim(&cluster);
    let high = script(&cluster, URGENT, &using_own(38));
    wait_for_column(&cluster, "mem_used", json!([38 * GIB]));
    cluster.ok(&format!("cancel {low}"));
    assert_eq!(cluster.ended(low)["state"], "cancelled");
    assert_eq!(cluster.lines("driver/calls"), ["lock", "checkpoint"]);
    assert_eq!(cluster.host("a")["gpus_used"], 1.0);
    finish(&cluster, high);
    wait_until_unused(&cluster, "a");
}

/// Lends the victim's GPU, and returns while its memory is on the way back.
fn delay_the_return(cluster: &Cluster, driver: &Driver) {
    driver.set("delay-restore", "");
    finish(cluster, running(cluster, URGENT));
    until("the memory is on its way back", || cluster.path("driver/delayed").exists());
}

#[test]
fn a_job_that_is_suspended_while_its_memory_comes_back_keeps_its_work() {
    let cluster = Cluster::without_workers(QUEUES);
    let driver = Driver::install(&cluster, 1);
    let _worker = driver.worker("--mem 16G");
    let low = victim(&cluster);
    delay_the_return(&cluster, &driver);
    cluster.ok(&format!("suspend {low}"));
    until("the job is suspended", || cluster.job(low)["state"] == "suspended");
    driver.unset("delay-restore");
    assert_eq!(cluster.wait_for_lines("driver/calls", 4)[2..], ["restore", "unlock"]);
    cluster.ok(&format!("resume {low}"));
    finish(&cluster, low);
    assert_eq!(cluster.job(low)["attempt"], 1);
}

#[test]
fn a_borrower_that_comes_while_the_memory_returns_gets_the_gpu_next() {
    let cluster = Cluster::without_workers(QUEUES);
    let driver = Driver::install(&cluster, 1);
    let _worker = driver.worker("--mem 16G");
    let low = victim(&cluster);
    delay_the_return(&cluster, &driver);
    let high = script(&cluster, URGENT, "true");
    assert_waits(&cluster, high);
    driver.unset("delay-restore");
    cluster.done(high);
    assert_eq!(cluster.wait_for_lines("driver/calls", 8)[4..6], ["lock", "checkpoint"]);
    finish(&cluster, low);
    assert_eq!(cluster.job(low)["attempt"], 1);
}
