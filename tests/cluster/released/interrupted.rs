//! A first start on released state is killed at each step that changes the disk, one step later
//! each time. The start after it must lose nothing.

use std::path::Path;
use std::process::Command;

use rustix::process::Signal;

use super::archive::{Archive, ROOT, build_library};
use super::workers::{assert_result_arrives, prepare_to_run};
use crate::harness::{Daemon, Ran, is_alive, until};

fn shell(archive: &Archive, script: &str) {
    Ran::of(archive.command("sh").args(["-ec", script])).ok();
}

/// Calls `round` with 1, 2 and so on, each time on fresh copies of the folders, until it says that
/// its program was not killed.
fn for_each_step(archive: &mut Archive, folders: &str, round: impl Fn(&mut Archive, u32) -> bool) {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cluster/c/kill_at_step.c");
    build_library(archive, &source);
    shell(archive, &format!("mkdir released; cp -a {folders} released"));
    let mut step = 1;
    while round(archive, step) {
        shell(archive, &format!("rm -r {folders}; cp -a released/* ."));
        step += 1;
    }
    assert!(step > 1, "the program was never killed");
}

/// Runs a program until it is killed at that step, or has finished starting. Says if it was killed.
fn is_killed_at(
    archive: &Archive,
    step: u32,
    mut program: Command,
    has_started: impl Fn(&Daemon) -> bool,
) -> bool {
    program.env("LD_PRELOAD", format!("{ROOT}/shifted_clock.so {ROOT}/kill_at_step.so"));
    let mut daemon =
        Daemon::spawn(program.env("KILL_AT_STEP", step.to_string()), &archive.path(""));
    until("it has started or is killed", || !is_alive(daemon.pid()) || has_started(&daemon));
    // A controller that stops writes a snapshot, whose steps count too. A worker just exits.
    let is_worker = program.get_program() == "xce-worker";
    daemon.signal(if is_worker { Signal::HUP } else { Signal::TERM });
    let status = daemon.wait();
    let is_killed = std::os::unix::process::ExitStatusExt::signal(&status) == Some(libc::SIGKILL);
    assert!(is_killed || status.success(), "step {step}: {status}");
    is_killed
}

fn interrupt_controller(name: &str) {
    for_each_step(&mut Archive::open(name), "state", |archive, step| {
        let mut xced = archive.command("xced");
        xced.args(["-c", "controller.conf"]);
        let is_killed = is_killed_at(archive, step, xced, |it| it.log().contains("ready on"));
        archive.cluster.start_controller();
        archive.assert_same_listings();
        archive.cluster.stop_controller(Signal::KILL);
        is_killed
    });
}

#[test]
fn a_controller_that_is_killed_while_it_opens_a_clean_state_loses_nothing() {
    interrupt_controller("stopped");
}

#[test]
fn a_controller_that_is_killed_while_it_opens_a_long_log_loses_nothing() {
    interrupt_controller("killed");
}

#[test]
fn a_worker_that_is_killed_while_it_opens_its_journal_loses_nothing() {
    let mut archive = Archive::open("killed");
    let stored_lines = prepare_to_run(&archive);
    let [call, running] =
        ["small-function", "small-running"].map(|name| archive.jobs_named(name)[0]["id"].clone());
    for_each_step(&mut archive, "state workers", |archive, step| {
        archive.cluster.start_controller();
        let has_reported = |_: &Daemon| archive.job(&call)["state"] == "done";
        let is_killed = is_killed_at(archive, step, archive.worker_command("small"), has_reported);
        let worker = archive.start_worker("small");
        assert_result_arrives(archive, stored_lines, "small-function", 0);
        assert_result_arrives(archive, stored_lines, "small-failure", 3);
        let lost = archive.ended(&running);
        assert!(lost["reason"]["code"] == "host_lost" && lost["attempt"] == 1, "{lost:#}");
        drop(worker);
        archive.cluster.stop_controller(Signal::KILL);
        is_killed
    });
}
