//! Jobs that run on through the upgrade, under shepherds to which the new worker cannot speak.
//!
//! A shell stands in for the released shepherd. It greets the worker with the released bytes, runs
//! a job as its child, and appends the released records to the journal.

use std::io::{ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::Child;

use rustix::process::Signal;
use serde_json::json;

use crate::flows::{flow, step};
use crate::harness::{Cluster, Daemon, assert_has, gate, is_alive, signal, until, until_some};
use crate::probes::{FOR_EVER, failed_with, of_attempts, pid_in};

const SETTINGS: &str = "host_lost_after = '3s'\nkill_grace = '200ms'";
/// A job that writes each USR1 and TERM to the file `signals`, and exits with 0 after TERM.
const TRAPPING: &str = "sh -c 'trap \"echo USR1 >> signals\" USR1; \
                        trap \"echo TERM >> signals; exit 0\" TERM; \
                        echo $$ > job; while :; do sleep 0.01; done' < /dev/null";

/// Host `a`, whose worker waits for job 1.
struct Upgraded {
    stand_in: Child,
    /// A copy of the stand-in's socket, to see what the worker has sent.
    socket: Option<UnixStream>,
    worker: Daemon,
    cluster: Cluster,
}

fn only_entry(folder: PathBuf) -> PathBuf {
    let mut paths = Vec::from_iter(folder.read_dir().unwrap().map(|it| it.unwrap().path()));
    paths.retain(|path| path.extension().is_none_or(|it| it != "lease"));
    assert_eq!(paths.len(), 1, "{paths:?}");
    paths.remove(0)
}

impl Upgraded {
    /// The stand-in runs the shell command `job`, and records its exit status.
    fn running(job: &str) -> Self {
        Self::with_options("--retries 1 --retry-delay 10ms", job)
    }

    fn with_options(options: &str, job: &str) -> Self {
        Self::after(|cluster, script| assert_eq!(cluster.submit(options, script), 1), job)
    }

    /// `submit` starts job 1 with the script that it is given, before the upgrade.
    fn after(submit: impl FnOnce(&Cluster, &str), job: &str) -> Self {
        let mut cluster = Cluster::without_workers(SETTINGS);
        let worker = cluster.worker("a", "--cpus 2");
        submit(&cluster, &format!("echo $PPID > shepherd; echo $$ >> runs; {FOR_EVER}"));
        let replaced = ["shepherd", "runs"].map(|file| pid_in(&cluster, file));
        until("the job has started", || cluster.job(1)["state"] != "pending");
        let member = u32::from(cluster.job(1)["elastic"] == true);
        let attempt = format!(r#""attempt":{{"job":1,"index":0,"number":1,"member":{member}}}"#);
        cluster.stop_controller(Signal::TERM);
        drop(worker);
        for pid in replaced {
            signal(pid, Signal::KILL);
            until("the process that the stand-in replaces is dead", || !is_alive(pid));
        }

        let journal = only_entry(only_entry(cluster.path("a.state/journal")));
        let started = format!(r#"{{"started":{{{attempt},"at":1,"shepherd":7,"cpus":[0]}}}}"#);
        std::fs::write(&journal, format!("\n{started}\n")).unwrap();
        let listener = UnixListener::bind(cluster.path("a.state/shepherds/000000000007")).unwrap();
        listener.set_nonblocking(true).unwrap();
        let mut worker = cluster.spawn_worker("a", "--cpus 2");
        let (socket, _) = until_some("the worker has connected", || listener.accept().ok());

        let (time, spooled) = (r#"{"secs":1,"nanos":0}"#, "[0,0]");
        let outcome = format!(
            r#""ending":"Finished","exit":{{"Code":%d}},"ended_at":2,"run_time":{time},"cpu_time":{time},"peak_mem":0,"post_exec":null,"spooled":{spooled},"calls":null"#
        );
        let ended =
            format!(r#"\n{{"ended":{{{attempt},"outcome":{{{outcome}}},"fault":null}}}}\n"#);
        let script = format!(r#"printf '\2\0\0\0\0\1' >&0; {job}; printf '{ended}' $? >> "$0""#);
        let mut shell = cluster.command("sh");
        shell.args(["-c", &script]).arg(journal).stdin(OwnedFd::from(socket.try_clone().unwrap()));
        let stand_in = shell.spawn().unwrap();
        worker.wait_for_log("cannot be adopted: waiting for it to end");
        cluster.start_controller();
        worker.wait_for_log("joined");
        // The worker answers this after the orders that follow its join.
        cluster.ok("logs 1");
        Self { stand_in, socket: Some(socket), worker, cluster }
    }

    /// Waits for the stand-in to exit, and checks that the worker has never written to it.
    fn await_exit(&mut self) {
        until("the stand-in has exited", || self.stand_in.try_wait().unwrap().is_some());
        let mut socket = self.socket.take().unwrap();
        socket.set_nonblocking(true).unwrap();
        assert_eq!(socket.read(&mut [0]).map_err(|error| error.kind()), Err(ErrorKind::WouldBlock));
    }
}

#[test]
fn a_job_of_the_released_worker_is_waited_for_and_runs_once() {
    let mut upgraded = Upgraded::running(&format!("({}; exit 0) < /dev/null", gate("go")));
    let cluster = &upgraded.cluster;
    let host = cluster.wait_for_host("a", "closed");
    assert_has(&host["reason"].to_string(), "jobs that another release of XCE started: 1");

    // This job outlasts `host_lost_after`, and leaves a host on which job 1 could run again.
    let _other = cluster.worker("b", "--cpus 2");
    cluster.done(cluster.submit("", "[ $XCE_HOST = b ] && sleep 4"));
    assert_eq!(cluster.job(1)["state"], "running");

    cluster.touch("go");
    upgraded.await_exit();
    assert_eq!(of_attempts(&upgraded.cluster.done(1), "/exit_code"), json!([0]));
    assert_eq!(upgraded.cluster.lines("runs").len(), 1);
    upgraded.cluster.wait_for_host("a", "ok");
    upgraded.worker.wait_for_log("the last job that another release of XCE started has ended");
}

#[test]
fn a_job_of_the_released_worker_can_be_suspended_and_cancelled() {
    let job = "sh -c 'trap \"touch warned\" TERM; echo $$ > job; while :; do sleep 0.01; done'";
    let mut upgraded = Upgraded::running(&format!("{job} < /dev/null"));
    let (cluster, pid) = (&upgraded.cluster, pid_in(&upgraded.cluster, "job"));
    for (verb, state) in [("suspend", "suspended"), ("resume", "running")] {
        cluster.ok(&format!("{verb} 1"));
        cluster.wait_for_state(1, state);
    }
    cluster.ok("cancel 1");
    upgraded.await_exit();
    assert_eq!(upgraded.cluster.ended(1)["state"], "cancelled");
    assert!(upgraded.cluster.path("warned").exists() && !is_alive(pid));
}

#[test]
fn a_released_shepherd_that_only_holds_slots_ends_with_its_job() {
    // The shell waits without a child, for a command that never comes.
    let mut upgraded = Upgraded::running("read command");
    upgraded.cluster.ok("cancel 1");
    upgraded.await_exit();
    assert_eq!(upgraded.cluster.ended(1)["state"], "cancelled");
    upgraded.cluster.wait_for_host("a", "ok");
}

#[test]
fn a_released_shepherd_never_sees_the_end_of_a_workflow_step_that_is_stopped() {
    let submit = |cluster: &Cluster, script: &str| {
        flow(cluster, [step("a", script, "", "a.txt")]);
        cluster.ok("flow run f.toml --detach");
    };
    let mut upgraded = Upgraded::after(
        submit,
        &format!("XCE_MARKER=000000000007.1_0.1 {TRAPPING} && touch cached"),
    );
    let pid = pid_in(&upgraded.cluster, "job");
    upgraded.cluster.ok("cancel 1");
    upgraded.await_exit();
    assert_eq!(upgraded.cluster.ended(1)["state"], "cancelled");
    assert!(!upgraded.cluster.path("cached").exists() && !is_alive(pid));
}

#[test]
fn the_verbs_that_need_a_shepherd_are_refused_and_an_elastic_job_keeps_its_size() {
    let mut upgraded = Upgraded::with_options("--nodes 1:2 --time 1h", TRAPPING);
    let cluster = &upgraded.cluster;
    for verb in ["update 1 --time 10m", "suspend 1", "resize 1 2", "signal --tasks USR1 1"] {
        assert_has(&cluster.fails(verb), "another release of XCE started job 1, so its");
    }
    cluster.ok("update 1 --name renamed");
    let _other = cluster.worker("b", "--cpus 2");
    cluster.done(cluster.submit("", "true"));
    assert_eq!(cluster.job(1)["hosts"], json!(["a"]));
    cluster.ok("cancel 1");
    upgraded.await_exit();
}

#[test]
fn a_job_of_the_released_worker_gets_its_checkpoint_signal_on_request_and_before_a_drain() {
    let mut upgraded =
        Upgraded::with_options("--checkpoint-signal USR1 --checkpoint-before 1h", TRAPPING);
    let cluster = &upgraded.cluster;
    pid_in(cluster, "job");
    cluster.ok("checkpoint 1");
    assert_eq!(cluster.wait_for_lines("signals", 1), ["USR1"]);
    cluster.ok("host drain a");
    assert_eq!(cluster.wait_for_lines("signals", 2), ["USR1", "USR1"]);
    cluster.ok("checkpoint --done 1");
    upgraded.await_exit();
    assert_eq!(upgraded.cluster.lines("signals"), ["USR1", "USR1", "TERM"]);
    upgraded.cluster.wait_for_state(1, "pending");
}

#[test]
fn a_job_that_the_released_worker_suspended_keeps_its_time_limit() {
    let submit = |cluster: &Cluster, script: &str| {
        cluster.submit("--time 4s --checkpoint-signal USR1 --checkpoint-before 1s", script);
        pid_in(cluster, "runs");
        cluster.ok("suspend 1");
        cluster.wait_for_state(1, "suspended");
    };
    let mut upgraded = Upgraded::after(submit, TRAPPING);
    upgraded.cluster.ok("resume 1");
    upgraded.await_exit();
    failed_with(&upgraded.cluster, 1, "time_limit");
    assert_eq!(upgraded.cluster.lines("signals"), ["USR1", "TERM"]);
}
