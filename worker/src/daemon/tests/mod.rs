//! Real jobs under real shepherds.

mod rig;

use std::fs;
use std::time::Duration;

use xce_model::job::{Attach, Ending, Exit, JobOption, JobSpec, StopCause, Terminal};
use xce_model::units::Size;
use xce_protocol::message::{Action, InputData};

use super::pool::Tidings;
use crate::account::Account;
use crate::channel::Command;
use crate::processes;
use crate::sweep::{self, Fate};
use rig::{Rig, are_gone, wait_until};

/// Leaves three processes that ignore TERM, and prints their pids.
const UNRULY: &str = "trap '' TERM; sleep 100 & echo $!; setsid sleep 100 & echo $!; \
                      (env -i sleep 100 & echo $!)";
const UNTIL_GO: &str = "until [ -e go ]; do sleep 0.01; done";

#[test]
fn a_job_gets_its_variables_and_nothing_else_of_ours() {
    let mut rig = Rig::new();
    let script = "echo $XCE_JOB_ID $XCE_ATTEMPT $XCE_HOST ${XCE_ARRAY_INDEX-none} \
                  \"<${CUDA_VISIBLE_DEVICES-unset}>\" $A; ls -m /proc/self/fd; \
                  grep -E 'Sig(Blk|Ign)' /proc/self/status | tr -d '0\t\n'; touch $TMPDIR/x; exit 7";
    rig.shell(script, &[("env", "A=b")]);
    let outcome = rig.outcome();
    assert_eq!((outcome.ending, outcome.exit), (Ending::Finished, Some(Exit::Code(7))));
    assert_eq!(rig.output(), "1 1 h1 none <> b\n0, 1, 2, 3\nSigBlk:SigIgn:");
    assert_eq!(rig.scratch_entries(), 0);
}

#[test]
fn a_script_runs_under_its_interpreter_with_its_arguments() {
    let mut rig = Rig::new();
    let script = Some("#!/bin/sh -e\necho $1\nfalse\necho never".into());
    rig.launch(JobSpec { script, ..rig.spec(&["name.sh", "first"], &[]) });
    assert_eq!(rig.outcome().exit, Some(Exit::Code(1)));
    assert_eq!((rig.output(), rig.scratch_entries()), ("first\n".into(), 0));
}

#[test]
fn what_a_user_gets_wrong_is_never_the_hosts_fault() {
    let mut rig = Rig::new();
    let missing = rig.path("missing");
    for (program, option, cause) in [
        ("no-such-program", ("name", "a"), "cannot run no-such-program: No such file"),
        ("/etc/passwd", ("name", "a"), "cannot run /etc/passwd: Permission denied"),
        ("true", ("cwd", missing.to_str().unwrap()), "cannot enter the folder /"),
        ("true", ("stdout", "/dev/null/x"), "cannot write /dev/null/x: Not a directory"),
    ] {
        rig.launch(rig.spec(&[program], &[option]));
        let ending = rig.outcome().ending;
        assert!(
            matches!(&ending, Ending::LaunchFailed(why) if why.starts_with(cause)),
            "{ending:?}"
        );
    }
}

#[test]
fn nothing_survives_the_end_of_a_job() {
    let mut rig = Rig::new();
    rig.shell(UNRULY, &[]);
    assert!(rig.outcome().is_success());
    assert!(rig.pids().len() == 3 && are_gone(&rig.pids()));
}

#[test]
fn a_job_that_is_ended_is_no_success_whatever_it_exits_with() {
    let mut rig = Rig::new();
    rig.site.kill_grace = Duration::from_secs(60);
    rig.shell(&format!("trap 'exit 0' TERM; echo; {UNTIL_GO}"), &[]);
    rig.await_lines(1);
    rig.act(Action::Stop(StopCause::Cancelled));
    let outcome = rig.outcome();
    assert_eq!(outcome.ending, Ending::Stopped(StopCause::Cancelled));
    assert_eq!(outcome.exit, Some(Exit::Code(0)));
}

#[test]
fn limits_on_time_and_memory_hold() {
    let mut rig = Rig::new();
    rig.shell("sleep 100", &[("time", "50ms")]);
    assert_eq!(rig.outcome().ending, Ending::TimeLimit);
    rig.shell("(head -c 64M /dev/zero; sleep 100) | tail", &[("mem", "32M")]);
    let outcome = rig.outcome();
    assert!(outcome.ending == Ending::OutOfMemory && outcome.peak_mem > Size(32 << 20));
}

#[test]
fn a_suspended_job_stands_still_and_can_be_resumed() {
    let mut rig = Rig::new();
    rig.shell(&format!("echo $$; {UNTIL_GO}"), &[]);
    rig.await_lines(1);
    rig.act(Action::Suspend);
    // A shell that was stopped in the middle of a `vfork` shows as waiting for its child.
    let status = format!("/proc/{}/status", rig.pids()[0]);
    let is_in = |state| fs::read_to_string(&status).unwrap().contains(state);
    wait_until(|| is_in("T (stopped)") || is_in("D (disk sleep)"));
    fs::write(rig.path("go"), "").unwrap();
    rig.act(Action::Resume);
    assert!(rig.outcome().is_success());
}

#[test]
fn a_preempted_job_gets_to_checkpoint_first() {
    let mut rig = Rig::new();
    let script = format!("trap 'ls -d $XCE_CHECKPOINT_DIR' USR1; echo; {UNTIL_GO}");
    rig.shell(&script, &[("checkpoint-signal", "USR1"), ("checkpoint-before", "1h")]);
    rig.await_lines(1);
    rig.act(Action::Stop(StopCause::Preempted));
    rig.await_lines(2);
    rig.act(Action::CheckpointDone);
    assert_eq!(rig.outcome().ending, Ending::Stopped(StopCause::Preempted));
    assert!(rig.output().starts_with(&format!("\n{}", rig.path("xce-1.checkpoint").display())));
}

#[test]
fn the_parts_of_an_attempt_run_in_order_and_are_judged_apart() {
    let mut rig = Rig::new();
    rig.site.epilog = Some("echo saw $XCE_EXIT_CODE >&2; exit 1".into());
    let hooks = [("pre-exec", "echo pre"), ("post-exec", "echo post $XCE_EXIT_CODE; exit 4")];
    rig.shell("echo job; exit 3", &hooks);
    let (outcome, fault) = rig.end();
    assert_eq!(rig.output(), "pre\njob\npost 3\n");
    assert_eq!((outcome.exit, outcome.post_exec), (Some(Exit::Code(3)), Some(Exit::Code(4))));
    assert_eq!(fault.unwrap(), "the epilog exited with code 1: saw 3");

    rig.shell("echo job", &[("pre-exec", "exit 2")]);
    let why = "the pre-exec command exited with code 2";
    assert_eq!(
        (rig.outcome().ending, rig.output()),
        (Ending::PreExecFailed(why.into()), "".into())
    );
}

#[test]
fn a_failed_prolog_is_the_hosts_fault() {
    let mut rig = Rig::new();
    rig.site.prolog = Some("echo $XCE_JOB_USER ${A-unset} >&2; false".into());
    rig.shell("echo job", &[("env", "A=b")]);
    let why = "the prolog exited with code 1: ann unset";
    assert_eq!((rig.outcome().ending, rig.output()), (Ending::HostFault(why.into()), "".into()));
}

#[test]
fn an_untouched_scratch_folder_is_kept_only_for_a_moment() {
    let mut rig = Rig::new();
    rig.followed = true;
    rig.shell("true", &[]);
    assert!(rig.outcome().is_success());
    wait_until(|| rig.scratch_entries() == 0);
}

#[test]
fn a_job_runs_as_its_owner_and_cannot_signal_its_shepherd() {
    xce_test_runner::needs_root();
    let mut rig = Rig::new();
    rig.owner = Some(Account { uid: 61001, gid: 61002, groups: vec![61003] });
    rig.site.prolog = Some("[ $(id -u) = 0 ] && ! id -G | grep 6100".into());
    let script = "echo $(id -ru) $(id -G) $(stat -c %u out $TMPDIR); \
                  mkdir -p $TMPDIR/a/b; chmod 0 $TMPDIR/a $TMPDIR; ! kill -0 $PPID 2>/dev/null";
    rig.shell(script, &[]);
    assert!(rig.outcome().is_success());
    assert_eq!(
        (rig.output(), rig.scratch_entries()),
        ("61001 61002 61003 61001 61001\n".into(), 0)
    );
}

#[test]
fn a_launch_that_was_on_its_way_is_adopted_and_its_exit_code_arrives() {
    let mut rig = Rig::new();
    rig.shell(&format!("{UNTIL_GO}; exit 7"), &[]);
    assert_eq!(rig.restart()[&rig.attempt].outcome, None);
    fs::write(rig.path("go"), "").unwrap();
    assert_eq!(rig.outcome().exit, Some(Exit::Code(7)));
}

#[test]
fn a_shepherd_that_nobody_adopts_leaves_its_result_and_exits() {
    let mut rig = Rig::new();
    rig.shell("echo $PPID; exit 7", &[]);
    rig.abandon();
    rig.await_lines(1);
    wait_until(|| are_gone(&rig.pids()));
    assert_eq!(rig.entries()[&rig.attempt].outcome.as_ref().unwrap().exit, Some(Exit::Code(7)));
}

#[test]
fn the_job_of_a_killed_shepherd_is_swept_up() {
    let mut rig = Rig::new();
    rig.shell(&format!("echo $PPID $$; {UNRULY}; wait"), &[]);
    rig.await_lines(4);
    wait_until(|| rig.entries()[&rig.attempt].process.is_some());
    processes::signal(rig.pids()[0], libc::SIGKILL);
    let Tidings::Orphaned(orphan) = rig.hear() else { panic!("the shepherd did not die") };
    let Fate::Ended { outcome, .. } = sweep::sweep(&rig.site, orphan) else { panic!("it ran") };
    assert_eq!((outcome.ending, rig.scratch_entries()), (Ending::ShepherdDied, 0));
    assert!(are_gone(&rig.pids()[1..]));
}

fn run_attached(attach: Attach, script: &str) -> [String; 2] {
    let mut rig = Rig::new();
    let mut spec = rig.spec(&["sh", "-c", script], &[]);
    spec.options.set(JobOption::Attach(attach));
    rig.launch(spec);
    for data in [InputData::Bytes { offset: 0, bytes: "in\n".into() }, InputData::End] {
        rig.pool.send(rig.attempt, Command::Input { ticket: 0, data });
    }
    let outcome = rig.outcome();
    let spools = [0, 1].map(|stream| rig.site.state.spool(rig.attempt, stream));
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
