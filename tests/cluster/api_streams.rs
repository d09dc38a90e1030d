//! The API's server-sent events.

use serde_json::Value;

use crate::harness::{Cluster, Daemon, Group, WITH_API, assert_has, gate, until};

/// The data of the events that have arrived whole.
fn data(stream: &Daemon) -> Vec<Value> {
    let log = stream.log();
    let lines = log
        .split_inclusive('\n')
        .filter_map(|line| line.strip_prefix("data: ")?.strip_suffix('\n'));
    lines.map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn streams_get_every_event_once_and_resume_on_another_server() {
    let cluster = Cluster::with_cpus(2, "");
    let (lost, first) = cluster.apiserver("--listen 127.0.0.1:0");
    let (_kept, second) = cluster.apiserver("--listen 127.0.0.1:0");
    let mut cut = first.follow("/v1/events?after=0", &[]);
    let unbroken = [(); 3].map(|()| second.follow("/v1/events?after=0", &[]));
    cluster.done(cluster.submit("--array 1-50 --stdout none", "true"));
    cut.wait_for_log("\"ended\"");
    drop(lost);
    cut.wait();
    cluster.done(cluster.submit("--array 1-600 --stdout none", "true"));

    let before = data(&cut);
    let last = &before.last().unwrap()["sequence"];
    assert_has(&cut.log(), &format!("id: {last}\n"));
    let resumed = second.follow("/v1/events?after=0", &["-H", &format!("Last-Event-ID: {last}")]);
    cluster.done(cluster.submit("", "true"));
    let all = cluster.events();
    assert!(all.len() > 1300);
    for (stream, before) in unbroken.iter().map(|it| (it, Vec::new())).chain([(&resumed, before)]) {
        until("a stream has caught up", || data(stream).last() == all.last());
        assert!([before, data(stream)].concat() == all);
    }
    let from_the_future = second.request("/v1/events?after=999999&follow=false", &[]);
    assert_has(&from_the_future.body, &format!("event: gap\nid: {}\n", all.len()));
}

#[test]
fn a_stream_and_a_token_outlive_the_leader() {
    let mut group = Group::start("");
    let (_server, api) = group.apiserver("--listen 127.0.0.1:0");
    let (mut stream, url, token) = (api.follow("/v1/events?after=0", &[]), api.url, api.token);
    stream.wait_for_log("\"leader\"");
    group.kill_leader();
    let api = crate::harness::Api { cluster: &group, url, token };
    let job = serde_json::json!({ "command": ["true"], "hold": true });
    let submit = || api.post("/v1/jobs", job.clone(), &["-H", "Idempotency-Key: k"]);
    until("a new leader takes the job", || submit().status == 201);
    stream.wait_for_log("\"submitted\"");
    assert!(group.events().starts_with(&data(&stream)));
    assert_eq!(group.api().url, api.url);
    assert_eq!(api.request("/metrics", &[]).body.matches("\nxce_raft_lag_entries{").count(), 3);
}

#[test]
fn a_stream_ends_with_its_token() {
    let cluster = Cluster::without_workers(WITH_API);
    let api = cluster.api();
    // On a busy machine so brief a token may be over before the stream begins.
    until("a stream begins and ends", || {
        let body = api.with_token("--expires 2s").request("/v1/overview", &[]).body;
        assert_has(&body, "the token expired");
        body.contains("event: error")
    });
}

#[test]
fn an_elastic_job_s_generations_are_a_stream() {
    let cluster = Cluster::with_cpus(3, WITH_API);
    let api = cluster.api();
    let id = cluster.submit("--tasks 1:3", &gate("end"));
    let mut stream = api.follow(&format!("/v1/jobs/{id}/generations"), &[]);
    stream.wait_for_log("\"size\":3");
    api.post(&format!("/v1/jobs/{id}/resize"), serde_json::json!({ "size": 2 }), &[]).json(200);
    stream.wait_for_log("\"size\":2");
    let present = api.get(&format!("/v1/jobs/{id}/members"));
    assert_eq!(
        (data(&stream).last(), &present),
        (Some(&present), &cluster.json(&format!("members {id}")))
    );
    cluster.touch("end");
    assert!(stream.wait().success());
    assert_has(&stream.log(), "event: end");
}
