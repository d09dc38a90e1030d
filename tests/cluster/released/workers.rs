//! Workers' state folders, and running the stored jobs.
//!
//! Each run of a job appends `JOB INDEX ATTEMPT MEMBER:SET:RANK` to the file `ran`, which the
//! archive has too.

use std::collections::BTreeSet;

use serde_json::Value;

use super::archive::{Archive, build_library};
use super::fixture;
use crate::harness::{Daemon, until};

fn start_workers(archive: &Archive) -> Vec<Daemon> {
    let paths = std::fs::read_dir(archive.path("workers")).unwrap().map(|it| it.unwrap().path());
    let settings = paths.filter(|path| path.extension().is_some_and(|it| it == "conf"));
    settings.map(|path| archive.start_worker(path.file_stem().unwrap().to_str().unwrap())).collect()
}

/// The lines that a job has added to `ran` since the archive was made, without the job's id.
fn new_runs(archive: &Archive, stored_lines: usize, job: &Value) -> Vec<String> {
    let prefix = format!("{} ", job["id"]);
    let lines = archive.lines("ran").into_iter().skip(stored_lines);
    lines.filter_map(|line| Some(line.strip_prefix(&prefix)?.to_owned())).collect()
}

/// Lets a job that runs again end at once, and returns how many lines `ran` has.
pub fn prepare_to_run(archive: &Archive) -> usize {
    build_library(archive, &fixture("released/shell_function.c"));
    archive.touch("go");
    archive.lines("ran").len()
}

/// This job ended while no controller was there, so only its worker's journal says how.
#[track_caller]
pub fn assert_result_arrives(archive: &Archive, stored_lines: usize, name: &str, exit_code: i32) {
    let job = archive.jobs_named(name)[0];
    assert_eq!(job["state"], "running");
    let (id, ended) = (&job["id"], archive.ended(&job["id"]));
    assert_eq!(ended["state"], if exit_code == 0 { "done" } else { "failed" }, "{ended:#}");
    assert!(ended["exit_code"] == exit_code && ended["attempt"] == 1, "{ended:#}");
    assert_eq!(new_runs(archive, stored_lines, job), [""; 0], "{job}");
    if name.ends_with("function") {
        assert_eq!(archive.ok(&format!("results {id}")), format!("result of job {id}"));
    }
}

#[test]
fn results_in_journals_reach_the_controller_and_their_jobs_do_not_run_again() {
    let archive = Archive::start("killed");
    let stored_lines = prepare_to_run(&archive);
    let _workers = start_workers(&archive);
    // A parallel job is left out, as its other member was still running.
    let kinds = "plain script array dependent delayed retried keyed gpus share resources typed \
                 exclusive elastic function step attached checkpointing";
    for kind in kinds.split_whitespace() {
        assert_result_arrives(&archive, stored_lines, &format!("unreported-{kind}"), 0);
    }
    assert_result_arrives(&archive, stored_lines, "small-failure", 3);
}

#[test]
fn waiting_jobs_run_once_and_no_attempt_starts_twice() {
    let archive = Archive::start("killed");
    let stored_lines = prepare_to_run(&archive);
    let _workers = start_workers(&archive);
    let runs_of = |job: &Value| new_runs(&archive, stored_lines, job);

    // The shepherds of the running attempts were killed with the workers.
    for job in [archive.jobs_named("running-plain"), archive.jobs_named("suspended-gpus")].concat()
    {
        let ended = archive.ended(&job["id"]);
        assert!(ended["reason"]["code"] == "host_lost" && ended["attempt"] == 1, "{ended:#}");
        assert_eq!(runs_of(job), [""; 0]);
    }
    for job in archive.jobs_named("running-retried") {
        assert_eq!(archive.done(&job["id"])["attempt"], 2);
        assert_eq!(runs_of(job).len(), 1);
    }
    // The elements after the twentieth had been sent ahead, or still waited.
    for job in archive.jobs_named("running-ahead") {
        assert_eq!(archive.ended(&job["id"])["counts"]["done"], 23);
        assert_eq!(runs_of(job).len(), 4);
    }

    archive.ok("queue activate paused");
    let held = [archive.jobs_named("held-"), archive.jobs_named("pending-updated")].concat();
    for job in held {
        archive.ok(&format!("release {}", job["id"]));
    }
    for job in [archive.jobs_named("held-"), archive.jobs_named("pending-")].concat() {
        let (ended, runs) = (archive.ended(&job["id"]), runs_of(job));
        let (state, counts) = match job["name"].as_str().unwrap().split_once('-').unwrap().1 {
            // One of its eight elements was cancelled.
            "updated" => ("cancelled", 7..=7),
            "array" | "each" | "tasks" => ("done", 3..=3),
            "elastic" => ("done", 1..=2),
            _ => ("done", 1..=1),
        };
        assert!(ended["state"] == state && counts.contains(&runs.len()), "{runs:?} {ended:#}");
        assert!(runs.iter().all(|run| run.split(' ').nth(1) == Some("1")), "{runs:?} {ended:#}");
    }
    for job in [archive.jobs_named("after-held-"), archive.jobs_named("after-pending-")].concat() {
        archive.done(&job["id"]);
    }
    for job in archive.jobs_named("preempted-").into_iter().filter(|it| it["state"] == "pending") {
        archive.done(&job["id"]);
        assert_eq!(runs_of(job).len(), if job["name"] == "preempted-array" { 2 } else { 1 });
    }

    until("all that was held is free again", || {
        archive.json("cluster")["cpus_used"] == 0
            && archive.rows("resources").iter().all(|resource| resource["used"] == 0)
    });
    for job in
        ["done-", "failed-", "cancelled-", "later-"].map(|it| archive.jobs_named(it)).concat()
    {
        assert_eq!(runs_of(job), [""; 0], "{job}");
    }
    let (lines, mut seen) = (archive.lines("ran"), BTreeSet::new());
    let repeated: Vec<_> = lines.iter().filter(|line| !seen.insert(*line)).collect();
    assert!(repeated.is_empty(), "these attempts started twice: {repeated:?}");
}
