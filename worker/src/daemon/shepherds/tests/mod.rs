//! Real jobs under real shepherds.

mod harness;

use std::fs;
use std::time::Duration;

use xce_model::job::{Attach, Ending, Exit, JobOption, JobSpec, StopCause, Terminal};
use xce_model::units::Size;
use xce_protocol::message::{Action, InputData};

use super::pool::PoolEvent;
use crate::account::Account;
use crate::channel::Command;
use crate::processes;
use crate::sweep::{self, SweepResult};
use harness::{Harness, are_gone, wait_until};

/// Leaves three processes that ignore TERM, and prints their pids.
const UNRULY: &str = "trap '' TERM; sleep 100 & echo $!; setsid sleep 100 & echo $!; \
                      (env -i sleep 100 & echo $!)";
const UNTIL_GO: &str = "until [ -e go ]; do sleep 0.01; done";

#[test]
fn a_job_gets_its_variables_and_nothing_else_of_ours() {
    let mut harness = Harness::new();
    let script = "echo $XCE_JOB_ID $XCE_ATTEMPT $XCE_HOST ${XCE_ARRAY_INDEX-none} \
                  \"<${CUDA_VISIBLE_DEVICES-unset}>\" $A; ls -m /proc/self/fd; \
                  grep -E 'Sig(Blk|Ign)' /proc/self/status | tr -d '0\t\n'; touch $TMPDIR/x; exit 7";
    harness.shell(script, &[("env", "A=b")]);
    let outcome = harness.outcome();
    assert_eq!((outcome.ending, outcome.exit), (Ending::Finished, Some(Exit::Code(7))));
    assert_eq!(harness.output(), "1 1 h1 none <> b\n0, 1, 2, 3\nSigBlk:SigIgn:");
    assert_eq!(harness.scratch_entries(), 0);
}

#[test]
fn a_script_runs_under_its_interpreter_with_its_arguments() {
    let mut harness = Harness::new();
    let script = Some("#!/bin/sh -e\necho $1\nfalse\necho never".into());
    harness.launch(JobSpec { script, ..harness.spec(&["name.sh", "first"], &[]) });
    assert_eq!(harness.outcome().exit, Some(Exit::Code(1)));
    assert_eq!((harness.output(), harness.scratch_entries()), ("first\n".into(), 0));
}

#[test]
fn what_a_user_gets_wrong_is_never_the_hosts_fault() {
    let mut harness = Harness::new();
    let missing = harness.path("missing");
    for (program, option, cause) in [
        ("no-such-program", ("name", "a"), "cannot run no-such-program: No such file"),
        ("/etc/passwd", ("name", "a"), "cannot run /etc/passwd: Permission denied"),
        ("true", ("cwd", missing.to_str().unwrap()), "cannot enter the folder /"),
        ("true", ("stdout", "/dev/null/x"), "cannot write /dev/null/x: Not a directory"),
    ] {
        harness.launch(harness.spec(&[program], &[option]));
        let ending = harness.outcome().ending;
        assert!(
            matches!(&ending, Ending::LaunchFailed(why) if why.starts_with(cause)),
            "{ending:?}"
        );
    }
}

#[test]
fn nothing_survives_the_end_of_a_job() {
    let mut harness = Harness::new();
    harness.shell(UNRULY, &[]);
    assert!(harness.outcome().is_success());
    assert!(harness.pids().len() == 3 && are_gone(&harness.pids()));
}

#[test]
fn a_job_that_is_ended_is_no_success_whatever_it_exits_with() {
    let mut harness = Harness::new();
    harness.site.kill_grace = Duration::from_secs(60);
    harness.shell(&format!("trap 'exit 0' TERM; echo; {UNTIL_GO}"), &[]);
    harness.await_lines(1);
    harness.act(Action::Stop(StopCause::Cancelled));
    let outcome = harness.outcome();
    assert_eq!(outcome.ending, Ending::Stopped(StopCause::Cancelled));
    assert_eq!(outcome.exit, Some(Exit::Code(0)));
}

#[test]
fn limits_on_time_and_memory_hold() {
    let mut harness = Harness::new();
    harness.shell("sleep 100", &[("time", "50ms")]);
    assert_eq!(harness.outcome().ending, Ending::TimeLimit);
    harness.shell("(head -c 64M /dev/zero; sleep 100) | tail", &[("mem", "32M")]);
    let outcome = harness.outcome();
    assert!(outcome.ending == Ending::OutOfMemory && outcome.peak_mem > Size(32 << 20));
}

#[test]
fn a_suspended_job_stands_still_and_can_be_resumed() {
    let mut harness = Harness::new();
    harness.shell(&format!("echo $$; {UNTIL_GO}"), &[]);
    harness.await_lines(1);
    harness.act(Action::Suspend);
    // A shell that was stopped in the middle of a `vfork` shows as waiting for its child.
    let status = format!("/proc/{}/status", harness.pids()[0]);
    let is_in = |state| fs::read_to_string(&status).unwrap().contains(state);
    wait_until(|| is_in("T (stopped)") || is_in("D (disk sleep)"));
    fs::write(harness.path("go"), "").unwrap();
    harness.act(Action::Resume);
    assert!(harness.outcome().is_success());
}

#[test]
fn a_preempted_job_gets_to_checkpoint_first() {
    let mut harness = Harness::new();
    let script = format!("trap 'ls -d $XCE_CHECKPOINT_DIR' USR1; echo; {UNTIL_GO}");
    harness.shell(&script, &[("checkpoint-signal", "USR1"), ("checkpoint-before", "1h")]);
    harness.await_lines(1);
    harness.act(Action::Stop(StopCause::Preempted));
    harness.await_lines(2);
    harness.act(Action::CheckpointDone);
    assert_eq!(harness.outcome().ending, Ending::Stopped(StopCause::Preempted));
    assert!(
        harness.output().starts_with(&format!("\n{}", harness.path("xce-1.checkpoint").display()))
    );
}

#[test]
fn the_parts_of_an_attempt_run_in_order_and_are_judged_apart() {
    let mut harness = Harness::new();
    harness.site.epilog = Some("echo saw $XCE_EXIT_CODE >&2; exit 1".into());
    let hooks = [("pre-exec", "echo pre"), ("post-exec", "echo post $XCE_EXIT_CODE; exit 4")];
    harness.shell("echo job; exit 3", &hooks);
    let (outcome, fault) = harness.end();
    let line = "xce: job 1 had its post-exec fail on h1: it exited with code 4";
    assert_eq!(harness.output(), format!("pre\njob\npost 3\n{line}\n"));
    assert_eq!((outcome.exit, outcome.post_exec), (Some(Exit::Code(3)), Some(Exit::Code(4))));
    assert_eq!(fault.unwrap(), "the epilog exited with code 1: saw 3");

    harness.shell("echo job", &[("pre-exec", "exit 2")]);
    let why = "the pre-exec command exited with code 2";
    assert_eq!(
        (harness.outcome().ending, harness.output()),
        (Ending::PreExecFailed(why.into()), format!("xce: job 1 could not start on h1: {why}\n"))
    );
}

#[test]
fn a_failed_prolog_is_the_hosts_fault() {
    let mut harness = Harness::new();
    harness.site.prolog = Some("echo $XCE_JOB_USER ${A-unset} >&2; false".into());
    harness.shell("echo job", &[("env", "A=b")]);
    let why = "the prolog exited with code 1: ann unset";
    let (outcome, fault) = harness.end();
    assert_eq!(
        (outcome.ending, fault, harness.output()),
        (Ending::NotStarted, Some(why.into()), "".into())
    );
}

#[test]
fn an_untouched_scratch_folder_is_kept_only_for_a_moment() {
    let mut harness = Harness::new();
    harness.expects_next = true;
    harness.shell("true", &[]);
    assert!(harness.outcome().is_success());
    wait_until(|| harness.scratch_entries() == 0);
}

#[test]
fn a_job_runs_as_its_owner_and_cannot_signal_its_shepherd() {
    xce_test_runner::needs_root();
    let mut harness = Harness::new();
    harness.owner = Some(Account { uid: 61001, gid: 61002, groups: vec![61003] });
    harness.site.prolog = Some("[ $(id -u) = 0 ] && ! id -G | grep 6100".into());
    let script = "echo $(id -ru) $(id -G) $(stat -c %u out $TMPDIR); \
                  mkdir -p $TMPDIR/a/b; chmod 0 $TMPDIR/a $TMPDIR; ! kill -0 $PPID 2>/dev/null";
    harness.shell(script, &[]);
    assert!(harness.outcome().is_success());
    assert_eq!(
        (harness.output(), harness.scratch_entries()),
        ("61001 61002 61003 61001 61001\n".into(), 0)
    );
}

#[test]
fn a_launch_that_was_on_its_way_is_adopted_and_its_exit_code_arrives() {
    let mut harness = Harness::new();
    harness.shell(&format!("{UNTIL_GO}; exit 7"), &[]);
    assert_eq!(harness.restart()[&harness.attempt].outcome, None);
    fs::write(harness.path("go"), "").unwrap();
    assert_eq!(harness.outcome().exit, Some(Exit::Code(7)));
}

#[test]
fn a_shepherd_that_nobody_adopts_leaves_its_result_and_exits() {
    let mut harness = Harness::new();
    harness.shell("echo $PPID; exit 7", &[]);
    harness.abandon();
    harness.await_lines(1);
    wait_until(|| are_gone(&harness.pids()));
    assert_eq!(
        harness.entries()[&harness.attempt].outcome.as_ref().unwrap().exit,
        Some(Exit::Code(7))
    );
}

#[test]
fn the_job_of_a_killed_shepherd_is_swept_up() {
    let mut harness = Harness::new();
    harness.shell(&format!("echo $PPID $$; {UNRULY}; wait"), &[]);
    harness.await_lines(4);
    wait_until(|| harness.entries()[&harness.attempt].process.is_some());
    processes::signal(harness.pids()[0], libc::SIGKILL);
    let orphan = loop {
        if let PoolEvent::Orphaned(orphan) = harness.next_event() {
            break orphan;
        }
    };
    let SweepResult::Ended { outcome, .. } = sweep::sweep(&harness.site, orphan) else {
        panic!("it ran")
    };
    assert_eq!((outcome.ending, harness.scratch_entries()), (Ending::ShepherdDied, 0));
    assert!(are_gone(&harness.pids()[1..]));
}

fn run_attached(attach: Attach, script: &str) -> [String; 2] {
    let mut harness = Harness::new();
    let mut spec = harness.spec(&["sh", "-c", script], &[]);
    spec.options.set(JobOption::Attach(attach));
    harness.launch(spec);
    for data in [InputData::Bytes { offset: 0, bytes: "in\n".into() }, InputData::End] {
        harness.pool.send(harness.attempt, Command::Input { ticket: 0, data });
    }
    let outcome = harness.outcome();
    let spools = [0, 1].map(|stream| harness.site.state.spool(harness.attempt, stream));
    let spools = spools.map(|path| fs::read_to_string(path).unwrap_or_default());
    assert_eq!(outcome.spooled, [0, 1].map(|stream| spools[stream].len() as u64));
    spools
}

#[test]
fn an_attached_job_has_pipes_or_a_terminal() {
    let [output, errors] = run_attached(Attach::Pipes, "cat >&2; head -c 1M /dev/zero");
    assert_eq!((output.len(), errors.as_str()), (1 << 20, "in\n"));
    let terminal = Attach::Pty(Terminal { rows: 11, columns: 99 });
    assert_eq!(run_attached(terminal, "cat; stty size </dev/tty"), ["in\r\nin\r\n11 99\r\n", ""]);
}
