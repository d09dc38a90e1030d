//! The steps that the scheduling tests are told in.

use std::fmt::Display;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::Value;
use xceclient::{Client, Settings};

use crate::harness::{Cluster, Ran, gate, until_some};

/// Each job gets a name of its own. Namesakes of a short job would be sent ahead to a worker, and
/// then wait for another reason than the one under test.
#[track_caller]
pub fn script(cluster: &Cluster, options: &str, script: &str) -> u64 {
    static SERIAL: AtomicU32 = AtomicU32::new(0);
    let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
    cluster.submit(&format!("--name job{serial} {options}"), script)
}

/// Submits a job that succeeds at once.
#[track_caller]
pub fn quick(cluster: &Cluster, options: &str) -> u64 {
    script(cluster, options, "true")
}

/// Submits a job that runs until [`finish`].
#[track_caller]
pub fn lasting(cluster: &Cluster, options: &str) -> u64 {
    script(cluster, options, &gate("finish-$XCE_JOB_ID"))
}

/// A [`lasting`] job, once it has started.
#[track_caller]
pub fn running(cluster: &Cluster, options: &str) -> u64 {
    let id = lasting(cluster, options);
    cluster.wait_for_state(id, "running");
    id
}

#[track_caller]
pub fn finish(cluster: &Cluster, id: u64) {
    cluster.touch(&format!("finish-{id}"));
    cluster.done(id);
}

/// What `why --json` prints, once the reason has this code.
#[track_caller]
pub fn waits(cluster: &Cluster, id: impl Display, code: &str) -> Value {
    let mut last = Value::Null;
    until_some(&format!("job {id} waits with the reason {code}"), || {
        let why = cluster.json(&format!("why {id}"));
        if why != last {
            eprintln!("{why}");
        }
        assert!(!matches!(why["state"].as_str(), Some("done" | "failed")), "expected {code}");
        last = why;
        (last["reason"]["code"] == code).then(|| last.clone())
    })
}

/// The words of the reason, once it has this code.
#[track_caller]
pub fn waits_because(cluster: &Cluster, id: impl Display, code: &str) -> String {
    waits(cluster, id, code)["reason"]["text"].as_str().unwrap().into()
}

#[track_caller]
pub fn host_of(job: &Value) -> String {
    job["hosts"][0].as_str().unwrap().into()
}

/// Waits until the jobs are done, and gives the order in which they started.
#[track_caller]
pub fn start_order(cluster: &Cluster, ids: &[u64]) -> Vec<u64> {
    ids.iter().for_each(|id| drop(cluster.done(id)));
    let starts = cluster.events().into_iter().filter(|event| event["kind"] == "started");
    starts.filter_map(|event| event["id"].as_u64()).filter(|id| ids.contains(id)).collect()
}

/// The user who runs the tests.
pub fn own_user() -> String {
    Ran::of(std::process::Command::new("id").arg("-un")).ok().trim().into()
}

/// A client in this process, with an access file in the cluster's folder.
pub fn client(cluster: &Cluster, access: &str) -> Client {
    Client::new(Settings { access: Some(cluster.path(access)), ..Settings::default() }).unwrap()
}

/// Seconds since the Unix epoch, for a time in JSON.
#[track_caller]
pub fn seconds(time: &Value) -> f64 {
    let mut date = std::process::Command::new("date");
    Ran::of(date.args(["+%s.%N", "-d", time.as_str().unwrap()])).ok().trim().parse().unwrap()
}

/// Runs the `xcectl queue activate` commands that a restore or a recovery has printed.
pub fn activate_queues(cluster: &Cluster, printed: &str) {
    for arguments in printed.lines().filter_map(|line| line.trim().strip_prefix("xcectl ")) {
        cluster.ok(arguments);
    }
}
