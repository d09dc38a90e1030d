//! The hours that an account may use in a period.

use serde_json::json;

use super::{account, number};
use crate::harness::{Cluster, assert_has, until};
use crate::probes::of_attempts;
use crate::scenario::{finish, lasting, quick, running, waits};

fn settings(hours: f64) -> String {
    format!(
        "account = [{{ name = 'lab', members = ['*'], budget = {{ cpu_hours = {hours}, period = 'year' }} }}]\nlocal_worker.cpus = 4"
    )
}

#[test]
fn a_job_has_its_hours_set_aside_and_gives_back_those_that_it_does_not_use() {
    let mut cluster = Cluster::start(&settings(10.0));
    assert_has(
        &cluster.fails("submit --cpus 2 --time 6h -- true"),
        "needs 12 CPU hours for its time limit, and account lab has a budget of 10",
    );
    let first = running(&cluster, "--cpus 2 --time 3h");
    let second = quick(&cluster, "--time 5h");
    let why = waits(&cluster, second, "budget");
    assert_has(why["reason"]["text"].as_str().unwrap(), "has 4 of its 10 left");
    assert!(why["expected_start"].as_str().unwrap().contains("-01-01T00:00"));
    cluster.done(quick(&cluster, "--time 1h"));
    finish(&cluster, first);
    cluster.done(second);

    let left = account(&cluster, "lab")["budget_left"]["cpu_hours"].clone();
    let billed = number(&cluster.rows("usage")[0]["cpu_hours"]);
    assert!(billed > 0.0 && (number(&left) + billed - 10.0).abs() < 1e-6, "{left} {billed}");
    cluster.crash_and_restart();
    assert_eq!(account(&cluster, "lab")["budget_left"]["cpu_hours"], left);
}

#[test]
fn a_job_without_a_time_limit_is_stopped_when_the_budget_is_spent_and_goes_on_when_there_is_more() {
    let cluster = Cluster::start(&settings(0.001));
    let id = lasting(&cluster, "--cpus 2");
    until("the job has been stopped", || cluster.job(id)["attempts"][0]["ended_at"].is_string());
    waits(&cluster, id, "budget");
    assert_eq!(of_attempts(&cluster.job(id), "/reason/code"), json!(["over_budget"]));
    assert_has(&cluster.ok(&format!("logs {id}")), "budget is spent");
    cluster.configure(&settings(1.0));
    cluster.ok("reload");
    finish(&cluster, id);
}

#[test]
fn no_update_sets_aside_more_hours_than_are_left() {
    let cluster = Cluster::start(&settings(10.0));
    let timed = running(&cluster, "--time 4h");
    let open_ended = lasting(&cluster, "--array 1-2");
    until("both elements run", || cluster.job(open_ended)["counts"]["running"] == 2);
    assert_has(&cluster.fails(&format!("update {open_ended} --time 4h")), "of its 10 left");
    cluster.ok(&format!("update {open_ended} --time 2h"));
    assert_has(&cluster.fails(&format!("update {timed} --time 7h")), "has 2 of its 10 left");
    cluster.ok(&format!("update {timed} --time 6h"));
    cluster.ok(&format!("update {timed} --time 1h"));
    assert_eq!(number(&account(&cluster, "lab")["budget_left"]["cpu_hours"]), 5.0);
}
