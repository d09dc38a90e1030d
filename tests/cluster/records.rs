//! The cluster's records stay right, and one user's or one moment's trouble does not spoil them.

use rustix::process::Signal;

use crate::harness::{Cluster, Daemon, Ran, assert_has, gate, is_alive, until};
use crate::probes::pid_in;
use crate::scenario::*;
use crate::upkeep::{history_rows, start_with_stepped_clock};

const DAY: u64 = 86_400;

fn set_clock_ahead(cluster: &Cluster, seconds: u64) {
    std::fs::File::create(cluster.path("next")).unwrap().set_len(DAY + seconds).unwrap();
    std::fs::rename(cluster.path("next"), cluster.path("step")).unwrap();
}

fn error_of_the_clusters_time(cluster: &Cluster) -> f64 {
    let now = jiff::Timestamp::now().as_second() as f64;
    seconds(&cluster.job(quick(cluster, "--hold"))["submitted_at"]) - now
}

#[test]
fn a_clock_that_is_far_ahead_for_a_moment_changes_nothing() {
    let cluster = Cluster::unstarted("[local_worker]\ncpus = 1");
    let _controller = start_with_stepped_clock(&cluster);
    let (old, later) = (quick(&cluster, ""), quick(&cluster, "--begin +1h"));
    cluster.done(old);
    set_clock_ahead(&cluster, 300 * DAY);
    cluster.done(quick(&cluster, ""));
    set_clock_ahead(&cluster, 0);
    assert!(error_of_the_clusters_time(&cluster).abs() < 100.0);
    waits(&cluster, later, "begin");
    assert_eq!(cluster.job(old)["attempts"][0]["exit_code"], 0);
}

#[test]
fn after_a_start_with_a_wrong_clock_the_time_follows_the_correction_and_history_is_whole() {
    let mut cluster = Cluster::unstarted("[history]\nmax_age = '30d'\n[local_worker]\ncpus = 1");
    cluster.start_controller();
    let old = quick(&cluster, "");
    cluster.done(old);
    until("history has its own clock", || history_rows(&cluster, "retention") == 1);
    cluster.stop_controller(Signal::TERM);

    set_clock_ahead(&cluster, 300 * DAY);
    let mut controller = start_with_stepped_clock(&cluster);
    let soon = quick(&cluster, "--begin +1s --hold");
    set_clock_ahead(&cluster, 0);
    controller.wait_for_log("this machine's clock has been set");
    assert!(error_of_the_clusters_time(&cluster).abs() < 100.0);
    cluster.ok(&format!("release {soon}"));
    cluster.done(soon);
    assert_eq!(cluster.job(old)["attempts"][0]["exit_code"], 0);
}

#[test]
fn a_users_records_push_out_only_their_own() {
    let cluster = Cluster::without_workers("[history]\nmax_jobs = 100");
    let end_array = |user: &str, indexes: &str| {
        let access = cluster.as_user(user);
        let id = cluster.ok(&format!("{access} submit --hold --array {indexes} -- true"));
        cluster.ok(&format!("cancel {id}"));
    };
    end_array("bob", "1-3");
    end_array("ann", "1-3");
    end_array("ann", "1-5000000");
    until("only ann's first array has gone", || kept_jobs(&cluster) == [1, 3]);
}

fn kept_jobs(cluster: &Cluster) -> Vec<u64> {
    let history = rusqlite::Connection::open(cluster.path("state/history.db")).unwrap();
    let mut ids = history.prepare("SELECT id FROM jobs ORDER BY id").unwrap();
    ids.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
}

#[test]
fn large_scripts_count_by_their_size() {
    let cluster = Cluster::without_workers("[history]\nmax_size = '3M'");
    cluster.write("large.sh", format!("#!/bin/sh\n# {}\n", "x".repeat(2 << 20)));
    for user in ["bob", "ann", "ann", "ann", "ann"] {
        let id = cluster.ok(&format!("{} submit --hold large.sh", cluster.as_user(user)));
        cluster.ok(&format!("cancel {id}"));
    }
    until("only ann's older jobs have gone", || kept_jobs(&cluster) == [1, 4, 5]);
}

#[test]
fn a_job_that_ends_while_the_controller_is_away_keeps_its_own_end() {
    let mut cluster = Cluster::without_workers("");
    let _worker = cluster.worker("a", "--cpus 1");
    let id = cluster.submit("", &format!("echo $$ > pid; {}", gate("go")));
    let pid = pid_in(&cluster, "pid");
    cluster.wait_for_state(id, "running");
    cluster.stop_controller(Signal::TERM);
    cluster.touch("go");
    until("the job is over", || !is_alive(pid));
    cluster.start_controller();
    let job = cluster.done(id);
    assert_eq!(job["ended_at"], job["attempts"][0]["ended_at"]);
}

#[test]
fn suspended_time_counts_neither_before_a_job_ends_nor_after() {
    let cluster = Cluster::with_cpus(1, "");
    let id = running(&cluster, "");
    cluster.ok(&format!("suspend {id}"));
    let used = || cluster.rows("usage")[0]["cpu_hours"].as_f64().unwrap() * 3600.0;
    let (at_first, began) = (used(), std::time::Instant::now());
    until("two seconds have passed", || began.elapsed().as_secs() >= 2);
    assert!(used() - at_first < 1.0, "{} s after {at_first} s", used());
    cluster.ok(&format!("cancel {id}"));
    cluster.ended(id);
    assert!((used() - at_first).abs() < 1.0, "{} s after {at_first} s", used());
}

#[test]
fn a_drained_host_stays_out_with_its_reason_until_it_is_opened() {
    let cluster = Cluster::without_workers("");
    let mut worker = cluster.worker("a", "--cpus 1");
    cluster.ok("host drain a --reason 'bad dimm'");
    worker.wait();
    let _worker = cluster.worker("a", "--cpus 1");
    assert_eq!(cluster.wait_for_host("a", "closed")["reason"], "bad dimm");
    let id = quick(&cluster, "");
    waits(&cluster, id, "hosts_not_open");
    cluster.ok("host open a");
    cluster.done(id);
}

#[test]
fn an_exceeded_quota_is_waited_out_and_named() {
    let cluster = Cluster::unstarted("[local_worker]\ncpus = 1");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/c/exceeded_quota.c");
    let flags = "-Wall -Wextra -Werror -shared -fPIC -o quota.so".split(' ');
    Ran::of(cluster.command("cc").args(flags).arg(source)).ok();
    let mut xced = cluster.command("xced");
    xced.args(["-c", "controller.conf"]).env("LD_PRELOAD", cluster.path("quota.so"));
    let mut controller = Daemon::spawn(&mut xced, &cluster.path(""));
    controller.wait_for_log("ready on");

    let id = running(&cluster, "");
    cluster.touch("over-quota");
    cluster.touch(&format!("finish-{id}"));
    controller.wait_for_log("quota exceeded");
    assert_has(&cluster.fails("submit -- true"), "disk is full");
    std::fs::remove_file(cluster.path("over-quota")).unwrap();
    assert_eq!(cluster.done(id)["attempt"], 1);
    cluster.done(quick(&cluster, ""));
}

#[test]
fn a_snapshot_that_was_being_written_at_a_crash_is_removed() {
    let mut cluster = Cluster::without_workers("");
    cluster.write("state/.tmpAbC123", "half a snapshot");
    cluster.crash_and_restart();
    assert!(!cluster.path("state/.tmpAbC123").exists());
}
