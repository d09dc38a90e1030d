//! The totals that outlast history.

use rustix::process::Signal;
use serde_json::Value;

use super::number;
use crate::harness::{Cluster, Group, Ran, until};
use crate::scenario::{quick, script};

const SHORT_HISTORY: &str = "history.max_jobs = 1\naccount = [{ name = 'a' }, { name = 'b' }]\n";

/// Runs a few jobs, and gives the CPU hours of their attempts.
fn run_jobs(cluster: &Cluster) -> f64 {
    let mut hours = 0.0;
    for options in
        ["--account a --cpus 2", "--account b", "--account a --retries 2 --retry-delay 1ms"]
    {
        let job = cluster.ended(script(cluster, options, "sleep 0.02; [ $XCE_CPUS = 2 ]"));
        let spent =
            |attempt: &Value| number(&attempt["cpus"]) * number(&attempt["run_time"]) / 3600.0;
        hours += job["attempts"].as_array().unwrap().iter().map(spent).sum::<f64>();
    }
    hours
}

#[track_caller]
fn assert_bill(cluster: &Cluster, hours: f64) {
    for question in
        ["--by account", "--by day,queue", "--since 2001-01-01", "--since 1h --until 2999-01-01"]
    {
        let rows = cluster.rows(&format!("usage {question}"));
        let sum = |field| rows.iter().map(|row| number(&row[field])).sum::<f64>();
        assert!(
            (sum("cpu_hours") / hours - 1.0).abs() < 1e-4 && sum("attempts") == 5.0,
            "{question}: {rows:?}"
        );
    }
}

#[test]
fn the_totals_equal_the_attempts_and_survive_trimming_a_crash_and_a_backup() {
    let mut cluster = Cluster::with_cpus(2, "account = [{ name = 'a' }, { name = 'b' }]");
    let hours = run_jobs(&cluster);
    assert_bill(&cluster, hours);
    cluster.configure(&format!("{SHORT_HISTORY}local_worker.enabled = false"));
    cluster.ok("reload");
    until("history has been trimmed", || cluster.rows("usage --by job").len() == 1);
    assert_bill(&cluster, hours);
    cluster.crash_and_restart();
    assert_bill(&cluster, hours);

    cluster.ok("backup copy");
    cluster.stop_controller(Signal::TERM);
    std::fs::remove_dir_all(cluster.path("state")).unwrap();
    Ran::of(cluster.command("xced").args(["restore", "-c", "controller.conf", "copy"])).ok();
    cluster.start_controller();
    assert_bill(&cluster, hours);
}

#[test]
fn the_totals_survive_a_failover() {
    let mut group = Group::start("account = [{ name = 'a' }, { name = 'b' }]\n");
    let _worker = group.worker("n1", "--cpus 2");
    let hours = run_jobs(&group);
    group.kill_leader();
    assert_bill(&group, hours);
}

#[test]
fn jobs_are_listed_by_their_waste() {
    let cluster = Cluster::with_cpus(8, "");
    let ids = [quick(&cluster, ""), script(&cluster, "--cpus 6", "sleep 0.5")];
    ids.iter().for_each(|id| drop(cluster.done(id)));
    let rows = cluster.rows("usage --by job");
    assert!(rows.iter().map(|row| &row["job"]).eq([ids[1], ids[0]].iter()));
    assert!(number(&rows[0]["idle_cpu_hours"]) > 2.5 / 3600.0);
    assert!(cluster.ok("usage --by job --csv").starts_with("job,user,attempts,"));
}
