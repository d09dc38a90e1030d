//! Jobs that name several queues.

use serde_json::json;

use crate::harness::{Cluster, Daemon, assert_has};
use crate::probes::of_attempts;
use crate::scenario::{finish, lasting, quick, running, waits};

fn site(more: &str) -> (Cluster, [Daemon; 2]) {
    let queues = "queue = [{ name = 'short', hosts = ['a'], max_time = '1h' }, { name = 'long', hosts = ['b'], pre_exec = 'echo >> long' }]";
    let cluster = Cluster::without_workers(&format!("{queues}\n{more}"));
    let workers = ["a", "b"].map(|name| cluster.worker(name, "--cpus 1"));
    (cluster, workers)
}

#[test]
fn the_first_queue_with_room_gets_the_job_and_gives_it_its_own_defaults() {
    let (mut cluster, _workers) = site("");
    let [short, long] =
        ["short", "long"].map(|queue| running(&cluster, &format!("--queue {queue}")));
    let [first, second] = [(); 2].map(|()| lasting(&cluster, "--queue short,long"));
    cluster.crash_and_restart();
    finish(&cluster, long);
    let job = cluster.wait_for_state(first, "running");
    assert_eq!(
        (&job["queue"], &job["time_limit"], &job["hosts"]),
        (&json!("long"), &json!(null), &json!(["b"]))
    );
    cluster.wait_for_lines("long", 2);
    finish(&cluster, short);
    let job = cluster.wait_for_state(second, "running");
    assert_eq!((&job["queue"], &job["time_limit"]), (&json!("short"), &json!(3600)));
    assert_eq!(of_attempts(&job, "/queue"), json!(["short"]));
}

#[test]
fn an_array_runs_once_and_all_in_one_queue() {
    let (cluster, _workers) = site("");
    let job = cluster.done(cluster.submit("--queue long,short --array 1-20", "echo >> ran"));
    assert_eq!((cluster.lines("ran").len(), job["hosts"].as_array().unwrap().len()), (20, 1));
}

#[test]
fn queues_that_do_not_take_the_job_are_left_out() {
    let (cluster, _workers) = site("");
    let long = running(&cluster, "--queue long");
    let id = quick(&cluster, "--queue short,long --time 2h");
    waits(&cluster, id, "resources");
    assert_has(&cluster.fails("submit --queue short,lnog -- true"), "no queue \"lnog\"");
    cluster.ok(&format!("update {id} --queue long,short --time 1m"));
    assert_eq!(cluster.done(id)["queue"], "short");
    finish(&cluster, long);
}

#[test]
fn a_list_of_queues_does_not_get_round_the_submit_hook() {
    let (cluster, _workers) =
        site(r#"hooks.on_submit = "! grep -q '\"queue\":\"long\"' || { echo no >&2; exit 1; }""#);
    assert_has(&cluster.fails("submit --queue long -- true"), "the site refuses");
    let short = running(&cluster, "--queue short");
    let id = quick(&cluster, "--queue long,short");
    waits(&cluster, id, "resources");
    finish(&cluster, short);
    assert_eq!(cluster.done(id)["queue"], "short");
}
