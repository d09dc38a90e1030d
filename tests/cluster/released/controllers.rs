//! Controllers' state folders and backups.

use std::time::Duration;

use rustix::process::Signal;

use super::archive::{Archive, ROOT};
use crate::harness::{Daemon, Ran, TRIO, assert_has, until};
use crate::scenario::activate_queues;

#[test]
fn the_state_after_a_clean_stop_gives_the_same_answers() {
    Archive::start("stopped").assert_same_answers();
}

#[test]
fn a_log_with_only_the_first_snapshot_gives_the_same_answers() {
    Archive::start("log-only").assert_same_answers();
}

#[test]
fn a_snapshot_with_a_long_log_gives_the_same_answers_and_again_after_restarts() {
    let mut archive = Archive::start("killed");
    archive.assert_same_answers();
    for signal in [Signal::KILL, Signal::TERM] {
        archive.cluster.stop_controller(signal);
        archive.cluster.start_controller();
        archive.assert_same_listings();
    }
}

#[test]
fn a_backup_restores_and_gives_the_same_answers() {
    let mut archive = Archive::open("backup");
    let said =
        Ran::of(archive.command("xced").args(["restore", "all.backup", "--state-dir", "state"]))
            .ok();
    archive.cluster.start_controller();
    activate_queues(&archive, &said);
    archive.assert_same_answers();
    assert!(archive.submit("--hold", "true") > 1_000_000);
}

/// After a week, the controller rewrites the rows of history to drop the jobs' variables.
#[test]
fn history_gives_the_same_answers_months_later() {
    let mut archive = Archive::open("stopped");
    archive.set_age(Duration::from_secs(200 * 86_400));
    archive.cluster.start_controller();
    until("the ended jobs have left memory", || {
        archive.rows("jobs").iter().all(|job| job["ended_at"].is_null())
    });
    let ended = archive.jobs().iter().filter(|job| !job["ended_at"].is_null());
    let shows: Vec<_> = ended.map(|job| format!("show {}", job["id"])).collect();
    archive.assert_same_answers_to(|it| it.starts_with("results") || shows.contains(&it.into()));
}

#[test]
fn a_job_that_is_only_in_history_can_be_requeued_and_depended_on() {
    let archive = Archive::start("stopped");
    let _worker = archive.worker("new", "--cpus 2 --label pool=main");
    let id = &archive.jobs_named("done-plain")[0]["id"];
    archive.done(archive.submit(&format!("--require host=new --after-ok {id}"), "true"));
    archive.ok(&format!("requeue {id}"));
    // The job fails unless it still has the environment that it was submitted with.
    assert_eq!(archive.done(id)["attempt"], 2);
}

#[test]
fn a_repeated_key_gives_the_old_job() {
    let archive = Archive::start("killed");
    let submit = |name: &str, position: usize, options: &str| {
        let id = &archive.jobs_named(name)[position]["id"];
        let command = archive.answers[&format!("show {id}")][0]["command"].as_array().unwrap();
        let own = format!("--name {name} --stdout none --require pool=main");
        let mut submit = archive.xcectl(&format!("submit {own} {options} --"));
        submit.current_dir(ROOT).args(command.iter().map(|word| word.as_str().unwrap()));
        (id.to_string(), Ran::of(&mut submit))
    };
    for (name, position, options) in [
        ("done-keyed", 0, "--key done-keyed-history"),
        ("failed-keyed", 2, "--key failed-keyed-b"),
        ("running-keyed", 0, "--key running-keyed-a"),
        ("held-keyed", 1, "--hold --key held-keyed-b"),
        // The submit hook changed these two.
        ("held-to-amend", 0, "--hold --key amended-a"),
        ("held-to-amend", 1, "--hold --key amended-b"),
    ] {
        let (id, ran) = submit(name, position, options);
        assert_eq!(ran.ok().trim(), id, "{options}");
    }
    let (_, other_request) = submit("running-keyed", 0, "--cpus 2 --key running-keyed-a");
    assert_has(&other_request.failed(), "key");
    assert_eq!(archive.submit("--hold", "true") as usize, archive.jobs().len() + 1);
}

fn start_controller(archive: &Archive, name: &str) -> Daemon {
    let own = format!("--access state/{name}.access --state-dir {name}.state");
    let mut controller = archive.daemon("xced", &format!("-c controller.conf {own}"));
    controller.wait_for_log("ready on");
    controller
}

/// c1 has only a log, c2 has a snapshot too, and c3 lacks most of the log.
#[test]
fn each_of_three_controllers_gives_the_same_answers_though_one_lagged() {
    let archive = Archive::open("three");
    let _controllers = TRIO.map(|name| start_controller(&archive, name));
    for name in ["c3", "c2", "c1"] {
        until(&format!("{name} leads"), || {
            archive.run(&format!("controller lead {name}"));
            archive.json("cluster")["leader"] == name
        });
        match name {
            "c3" => archive.assert_same_answers(),
            _ => archive.assert_same_listings(),
        }
    }
    assert_eq!(archive.json("cluster")["candidates"].as_array().unwrap().len(), 3);
    assert_eq!(archive.submit("--hold", "true") as usize, archive.jobs().len() + 1);
}

#[test]
fn one_of_three_controllers_recovers_alone() {
    let archive = Archive::open("three");
    let said = Ran::of(archive.command("xced").args(["recover", "--state-dir", "c1.state"])).ok();
    let _controller = start_controller(&archive, "c1");
    activate_queues(&archive, &said);
    archive.assert_same_answers_to(|question| question == "jobs --all --elements");
}
