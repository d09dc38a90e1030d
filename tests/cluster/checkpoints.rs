//! The four occasions for a checkpoint, and the next attempt's use of it.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cluster, assert_has, until};
use crate::probes::{FOR_EVER, of_attempts};

/// Its first attempt saves when it is asked to. Its second succeeds if it finds what was saved.
fn saver(cluster: &Cluster, options: &str) -> u64 {
    let script = format!(
        "trap 'echo >> $XCE_CHECKPOINT_DIR/state; xcectl checkpoint --done' USR1
        [ $XCE_ATTEMPT = 1 ] || exec test -s $XCE_CHECKPOINT_DIR/state
        echo $XCE_CHECKPOINT_DIR >> ready; {FOR_EVER}"
    );
    cluster.submit(&format!("--checkpoint-signal USR1 {options}"), &script)
}

#[track_caller]
fn wait_for_checkpoints(cluster: &Cluster, id: impl std::fmt::Display, count: u64) {
    until("checkpoints are recorded", || cluster.job(&id)["checkpoints"].as_u64() >= Some(count));
}

#[test]
fn a_checkpoint_on_request_is_recorded_durably_and_reaches_the_next_attempt() {
    let mut cluster = Cluster::with_cpus(1, "");
    let id = saver(&cluster, "--checkpoint-dir saves/%j");
    let folder = cluster.wait_for_lines("ready", 1).remove(0);
    assert!(folder.ends_with(&format!("/saves/{id}")), "{folder}");
    assert_eq!(cluster.job(id)["checkpoints"], 0);
    cluster.ok(&format!("checkpoint {id}"));
    wait_for_checkpoints(&cluster, id, 1);

    cluster.crash_and_restart();
    let job = cluster.job(id);
    assert_eq!(json!([job["checkpoints"], job["checkpoint_dir"]]), json!([1, folder]));
    assert!(job["checkpointed_at"].is_string());
    cluster.ok(&format!("requeue {id}"));
    cluster.done(id);
}

#[test]
fn each_element_has_its_own_folder_and_record() {
    let cluster = Cluster::with_cpus(2, "");
    let id = saver(&cluster, "--array 1-2 --name pair");
    let folders = cluster.wait_for_lines("ready", 2);
    assert_ne!(folders[0], folders[1]);
    cluster.ok(&format!("checkpoint {id}_2"));
    wait_for_checkpoints(&cluster, format!("{id}_2"), 1);
    assert_eq!(cluster.job(format!("{id}_1"))["checkpoints"], 0);
    cluster.ok("checkpoint --name pair");
    wait_for_checkpoints(&cluster, format!("{id}_1"), 1);
    wait_for_checkpoints(&cluster, format!("{id}_2"), 2);
}

#[test]
fn checkpoints_are_asked_for_on_a_period() {
    let cluster = Cluster::with_cpus(1, "");
    let id = saver(&cluster, "--checkpoint-every 1s");
    wait_for_checkpoints(&cluster, id, 3);
    cluster.ok(&format!("requeue {id}"));
    assert!(cluster.done(id)["attempts"][0]["run_time"].as_f64().unwrap() >= 3.0);
}

#[test]
fn a_job_checkpoints_before_its_time_limit_and_a_retry_resumes() {
    let cluster = Cluster::with_cpus(1, "");
    let job = cluster
        .done(saver(&cluster, "--time 4s --checkpoint-before 3s --retries 1 --retry-delay 1ms"));
    assert_eq!(of_attempts(&job, "/reason/code"), json!(["time_limit", "exit"]));
    assert_eq!(job["checkpoints"], 1);
}

#[test]
fn a_job_that_asked_checkpoints_and_moves_when_its_host_drains_or_stops() {
    for signal in [None, Some(Signal::USR1), Some(Signal::TERM)] {
        let cluster = Cluster::without_workers("");
        let mut worker = cluster.worker("a", "");
        // The stop goes on as soon as the job says that it is done.
        let id = saver(&cluster, "--checkpoint-before 1h");
        cluster.wait_for_lines("ready", 1);
        let _other = cluster.worker("b", "");
        match signal {
            Some(signal) => worker.signal(signal),
            None => drop(cluster.ok("host drain a")),
        }
        let job = cluster.done(id);
        assert_eq!(json!([of_attempts(&job, "/host"), job["checkpoints"]]), json!([["a", "b"], 1]));
        assert!(worker.wait().success());
    }
}

#[test]
fn a_drain_waits_for_a_checkpoint_only_as_long_as_the_job_asked() {
    let cluster = Cluster::without_workers("");
    let mut worker = cluster.worker("a", "");
    let options = "--checkpoint-signal USR1 --checkpoint-before 200ms";
    let id = cluster.submit(options, &format!("trap '' USR1; echo > ready; {FOR_EVER}"));
    cluster.wait_for_lines("ready", 1);
    cluster.ok("host drain a");
    assert!(worker.wait().success());
    let job = cluster.wait_for_state(id, "pending");
    assert_eq!(
        json!([of_attempts(&job, "/reason/code"), job["checkpoints"]]),
        json!([["drained"], 0])
    );
}

#[test]
fn the_example_resumes_where_it_was() {
    let cluster = Cluster::without_workers("");
    let _first = cluster.worker("a", "");
    cluster.write("checkpoint.sh", include_str!("../../examples/checkpoint.sh"));
    let id =
        cluster.ok("submit --stdout log checkpoint.sh 400 sh -c '[ $XCE_HOST = b ] || sleep 0.2'");
    cluster.wait_for_lines("log", 1);
    let _second = cluster.worker("b", "");
    cluster.ok("host drain a");
    cluster.done(id.trim());

    let log = cluster.read("log");
    let saved = log.lines().find_map(|line| line.strip_prefix("saved step ")).unwrap();
    assert_has(&log, &format!("attempt 2 starts after step {saved}\nthe sum is 80200\n"));
}

#[test]
fn a_drain_does_not_wait_for_a_checkpoint_beyond_the_time_limit() {
    let cluster = Cluster::without_workers("");
    let mut worker = cluster.worker("a", "");
    let options = "--time 3s --checkpoint-signal USR1 --checkpoint-before 1h";
    cluster.submit(options, &format!("trap '' USR1; echo > ready; {FOR_EVER}"));
    cluster.wait_for_lines("ready", 1);
    cluster.ok("host drain a");
    assert!(worker.wait().success());
    assert_has(&worker.log(), "the controller is draining this host");
}

#[test]
fn a_warning_that_falls_during_the_pre_exec_comes_later() {
    let cluster = Cluster::with_cpus(1, "");
    let options = "--time 4s --checkpoint-signal USR1 --checkpoint-before 3900ms";
    let options = format!("{options} --pre-exec 'sleep 0.2'");
    cluster.done(cluster.submit(&options, &format!("trap 'exit 0' USR1; {FOR_EVER}")));
}

#[test]
fn a_default_folder_that_stays_empty_is_removed() {
    let cluster = Cluster::with_cpus(1, "");
    let is_kept = |options: &str, script| {
        let id = cluster.submit(&format!("--checkpoint-signal USR1 {options}"), script);
        cluster.path(cluster.done(id)["checkpoint_dir"].as_str().unwrap()).exists()
    };
    assert!(!is_kept("", "test -d $XCE_CHECKPOINT_DIR"));
    assert!(is_kept("", "touch $XCE_CHECKPOINT_DIR/state"));
    assert!(is_kept("--checkpoint-dir shared", "true"));
}
