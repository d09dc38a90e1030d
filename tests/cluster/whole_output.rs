//! A job's output is whole and is its own, says why XCE ended the job, and takes up no room once
//! nobody can read it.

use std::io::{Read, Write};
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cluster, Ran, WITH_API, assert_has, gate, until};
use crate::probes::{configured_worker, cramped_worker, hog, of_attempts};

fn numbers_up_to(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

fn spools(cluster: &Cluster) -> usize {
    std::fs::read_dir(cluster.path("a.state/spools")).unwrap().count()
}

#[test]
fn a_slow_reader_gets_every_byte_from_a_nearly_full_state_folder() {
    let cluster = Cluster::without_workers("");
    let (_worker, state) = cramped_worker(&cluster, "a", ("a.state", "512k"), "");
    let mut run = cluster.xcectl("run -- seq 500000").stdout(Stdio::piped()).spawn().unwrap();
    until("the folder is full", || rustix::fs::statvfs(&state).unwrap().f_bavail == 0);
    let mut output = String::new();
    run.stdout.take().unwrap().read_to_string(&mut output).unwrap();
    assert!(run.wait().unwrap().success());
    assert!(output == numbers_up_to(500_000), "{} bytes came back", output.len());
}

#[test]
fn both_streams_arrive_although_the_state_folder_has_no_room_at_all() {
    let cluster = Cluster::without_workers("");
    let (_worker, state) = cramped_worker(&cluster, "a", ("a.state", "512k"), "");
    let script = format!("echo > started; {}; seq 50000; echo problem >&2", gate("go"));
    let mut run = cluster.xcectl("run -- sh -c");
    let run = run.arg(script).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    cluster.wait_for_lines("started", 1);
    let mut filler = std::fs::File::create(state.join("filler")).unwrap();
    assert!(filler.write_all(&vec![1; 1 << 20]).is_err());
    cluster.touch("go");
    let output = run.wait_with_output().unwrap();
    assert!(output.status.success() && output.stdout == numbers_up_to(50_000).as_bytes());
    assert!(output.stderr.ends_with(b"problem\n"));
}

#[test]
fn run_fails_if_its_spool_has_been_removed() {
    let cluster = Cluster::without_workers("");
    let _worker = cluster.worker("a", "");
    let mut run = cluster.xcectl("run -- seq 500000");
    let run = run.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    until("the job is there", || cluster.run("show 1").code == Some(0));
    cluster.wait_for_state(1, "done");
    for spool in std::fs::read_dir(cluster.path("a.state/spools")).unwrap() {
        std::fs::remove_file(spool.unwrap().path()).unwrap();
    }
    let output = run.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(125));
    assert_has(&String::from_utf8_lossy(&output.stderr), "output is lost");
}

#[test]
fn the_spool_of_a_run_whose_reader_leaves_is_freed() {
    let cluster = Cluster::without_workers("");
    let _worker = cluster.worker("a", "");
    for (id, rest) in [(1, "true"), (2, "sleep 1000")] {
        let script = format!(
            "xcectl run -- sh -c 'seq 500000; echo >> written; {rest}' | ({}; head -n 1)",
            gate(&format!("go.{id}"))
        );
        let mut pipeline = cluster.command("sh");
        let pipeline = pipeline.args(["-c", &script]).stdout(Stdio::piped()).spawn().unwrap();
        cluster.wait_for_lines("written", id);
        cluster.wait_for_state(id, ["done", "running"][id - 1]);
        assert_eq!(spools(&cluster), 1);
        cluster.touch(&format!("go.{id}"));
        assert_eq!(pipeline.wait_with_output().unwrap().stdout, b"1\n");
        until("the spool is gone", || spools(&cluster) == 0);
    }
}

#[test]
fn a_cancelled_jobs_spool_is_kept_only_while_its_client_lives() {
    let cluster = Cluster::without_workers("");
    let _worker = cluster.worker("a", "--cpus 2");
    let [patient, mut killed] = [1, 2].map(|id| {
        let mut run = cluster.xcectl("run -- sh -c 'seq 500000; echo >> written; sleep 1000'");
        let run = run.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        cluster.wait_for_lines("written", id);
        run
    });
    cluster.ok("cancel 1");
    cluster.wait_for_state(1, "cancelled");
    killed.kill().and_then(|()| killed.wait()).unwrap();
    cluster.ok("cancel 2");
    until("one spool is gone", || spools(&cluster) == 1);
    assert!(patient.wait_with_output().unwrap().stdout == numbers_up_to(500_000).as_bytes());
}

#[test]
fn elements_that_were_prefetched_on_a_lost_host_empty_their_files() {
    const LAST: u32 = 300;
    let cluster = Cluster::without_workers("host_lost_after = '1s'");
    let worker = cluster.worker("a", "--cpus 1");
    for index in 1..=LAST {
        cluster.write(&format!("out.{index}"), "old\n");
    }
    let stall = format!("[ $XCE_ARRAY_INDEX.$XCE_HOST != 50.a ] || {}", gate("never"));
    let id =
        cluster.submit(&format!("--array 1-{LAST} --stdout out.%a"), &format!("echo new; {stall}"));
    cluster.wait_for_state(format!("{id}_50"), "running");
    until("the stalled element has written", || cluster.read("out.50") == "new\n");
    drop(worker);
    let _other = cluster.worker("b", "--cpus 1");
    cluster.done(id);
    assert_eq!(cluster.job(format!("{id}_51"))["attempt"], 2);
    for index in 1..=LAST {
        let expected = if index == 50 { "new\nnew\n" } else { "new\n" };
        assert_eq!(cluster.read(&format!("out.{index}")), expected, "element {index}");
    }
}

#[test]
fn the_attempt_after_a_failed_prolog_empties_the_file_and_a_retry_does_not() {
    let cluster = Cluster::without_workers("");
    let _worker = configured_worker(&cluster, "a", "prolog = '[ $XCE_ATTEMPT != 1 ]'");
    cluster.write("out", "old\n");
    let script = "echo $XCE_ATTEMPT $XCE_UNSTARTED_ATTEMPTS; [ $XCE_ATTEMPT = 3 ]";
    let id = cluster.submit("--stdout out --retries 1 --retry-delay 1ms", script);
    assert_eq!(of_attempts(&cluster.done(id), "/exit_code"), json!([null, 1, 0]));
    assert_eq!(cluster.read("out"), "2 1\n3 1\n");
}

#[test]
fn the_last_line_of_the_error_stream_says_why_xce_ended_the_job() {
    let cluster = Cluster::without_workers("");
    let mut worker = cluster.worker("a", "--cpus 4");
    let submit = |name: &str, options: &str, script: &str| {
        let options = format!("--stdout {name}.out --stderr {name} {options}");
        cluster.submit(&options, &format!("echo data; echo >> started; {script}"))
    };
    let ids = [
        submit("time", "--time 1s --post-exec 'printf half >&2'", "exec sleep 1000"),
        submit("memory", "--mem 16M", &hog("64M")),
        submit("cancel", "", "exec sleep 1000"),
        submit("stop", "--no-requeue", "exec sleep 1000"),
    ];
    cluster.wait_for_lines("started", 4);
    cluster.ok(&format!("cancel {}", ids[2]));
    for id in &ids[..3] {
        cluster.ended(id);
    }
    worker.signal(Signal::TERM);
    worker.wait();
    let expected = [
        ("time", "half\n", "it reached its time limit of 1s"),
        ("memory", "", "it used more than its 16M of memory"),
        ("cancel", "", "it was cancelled"),
        ("stop", "", "the worker was stopped"),
    ];
    for (id, (name, before, why)) in ids.into_iter().zip(expected) {
        let (errors, end) =
            (cluster.read(name), format!("{before}xce: job {id} was ended on a: {why}\n"));
        assert!(errors.ends_with(&end) && errors.matches("xce:").count() == 1, "{errors:?}");
        assert_eq!(cluster.read(&format!("{name}.out")), "data\n");
    }
}

#[test]
fn run_says_why_an_attempt_is_repeated_but_a_terminal_gets_only_the_jobs_bytes() {
    let cluster = Cluster::with_cpus(1, "");
    let run = |option| {
        let job = "sh -c '[ $XCE_ATTEMPT = 2 ] && exit; printf half >&2; exec sleep 1000'";
        cluster.run(&format!("run {option} --time 1s --retries 1 --retry-delay 1ms -- {job}"))
    };
    let piped = run("");
    assert_has(
        &piped.stderr,
        "half\nxce: job 1 was ended on local: it reached its time limit of 1s\n",
    );
    assert_eq!(piped.ok(), "");
    assert_eq!(run("--pty").ok(), "half");
}

#[test]
fn output_through_a_process_substitution_is_whole() {
    let cluster = Cluster::with_cpus(1, "");
    cluster.write("job", "#!/bin/bash\nexec > >(sleep 0.1; cat > log)\nseq 1000\n");
    cluster.done(cluster.submit("", "exec bash job"));
    assert_eq!(cluster.lines("log").len(), 1000);
}

#[test]
fn the_log_says_why_a_job_could_not_start_and_keeps_nothing_old() {
    let cluster = Cluster::with_cpus(1, "");
    let log = cluster.path("log").display().to_string();
    for (job, why) in [
        ("-- /no/such", "cannot run /no/such"),
        ("--cwd /no/such -- true", "cannot enter the folder"),
    ] {
        cluster.write("log", "old\n");
        let id = cluster.ok(&format!("submit --stdout {log} {job}")).trim().to_owned();
        cluster.ended(&id);
        let text = cluster.read("log");
        assert!(
            text.starts_with(&format!("xce: job {id} could not start on local: {why}")),
            "{text}"
        );
        assert_has(&cluster.run(&format!("logs {id}")).stderr, why);
    }
}

#[test]
fn logs_shows_no_old_file_for_a_job_that_was_cancelled_during_the_prolog() {
    let cluster = Cluster::without_workers(WITH_API);
    let _worker = configured_worker(&cluster, "a", &format!("prolog = 'cd; {}'", gate("go")));
    cluster.write("log", "old\n");
    let id = cluster.submit("--stdout log", "true");
    cluster.wait_for_state(id, "running");
    let mut follower = cluster.daemon("xcectl", &format!("logs -f {id}"));
    assert_eq!(cluster.ok(&format!("logs {id}")), "");
    cluster.ok(&format!("cancel {id}"));
    // A signal's answer comes after the shepherd has had the earlier stop.
    cluster.fails(&format!("signal USR1 {id}"));
    cluster.touch("go");
    cluster.ended(id);
    let logs = cluster.run(&format!("logs {id}"));
    assert_has(&logs.stderr, "never started");
    assert_eq!(logs.ok(), "");
    assert!(follower.wait().success() && !follower.log().contains("old"));
    let served = cluster.api().request(&format!("/v1/jobs/{id}/logs"), &[]);
    assert_eq!((served.status, served.body.as_str()), (200, ""));
}

#[test]
fn a_log_that_is_followed_from_the_prolog_on_has_only_the_jobs_output() {
    let cluster = Cluster::without_workers("");
    let _worker = configured_worker(&cluster, "a", &format!("prolog = 'cd; {}'", gate("go")));
    cluster.write("log", "old\n");
    let id = cluster.submit("--stdout log", "echo the new output");
    cluster.wait_for_state(id, "running");
    let mut follower = cluster.daemon("xcectl", &format!("logs -f {id}"));
    assert_eq!(cluster.ok(&format!("logs {id}")), "");
    cluster.touch("go");
    assert!(follower.wait().success());
    assert_eq!(follower.log(), "the new output\n");
}

#[test]
fn logs_shows_the_first_attempts_output_when_the_second_never_started() {
    let cluster = Cluster::without_workers("");
    let _worker = configured_worker(&cluster, "a", "prolog = '[ $XCE_ATTEMPT = 1 ]'");
    let id = cluster.submit("--retries 1 --retry-delay 1ms", "echo first; false");
    cluster.wait_for_host("a", "closed");
    cluster.ok(&format!("cancel {id}"));
    cluster.ended(id);
    assert_eq!(cluster.ok(&format!("logs {id}")), "first\n");
}

#[test]
fn the_log_and_run_say_that_a_post_exec_has_failed() {
    let cluster = Cluster::with_cpus(1, "");
    let line = "had its post-exec fail on local: it exited with code 3\n";
    cluster.done(cluster.submit("--stdout log --post-exec 'exit 3'", "true"));
    assert_eq!(cluster.read("log"), format!("xce: job 1 {line}"));
    assert_has(&cluster.run("run --post-exec 'exit 3' -- true").stderr, line);
}

#[test]
fn the_log_and_run_say_that_leftover_processes_were_ended() {
    let cluster = Cluster::with_cpus(1, "");
    let line = "had processes ended on local: its command exited without waiting for them\n";
    cluster.done(cluster.submit("--stdout log", "sleep 1000 &"));
    assert_eq!(cluster.read("log"), format!("xce: job 1 {line}"));
    assert_has(&cluster.run("run -- sh -c 'sleep 1000 &'").stderr, line);
}

#[test]
fn an_attempt_that_was_given_up_says_so_unless_its_rerun_has_written() {
    let cluster = Cluster::without_workers("heartbeat_interval = '500ms'\nhost_lost_after = '3s'");
    let stalled = cluster.worker("a", "--cpus 3");
    let script =
        |rerun| format!("[ $XCE_HOST = b ] && exec {rerun}; echo $$ >> pids; exec sleep 1000");
    let ids = [
        cluster.submit("--stdout 1 --no-requeue", &script("true")),
        cluster.submit("--stdout 2", &script("true")),
        cluster.submit("--stdout 3", &script("echo result")),
    ];
    cluster.wait_for_lines("pids", 3);
    let _other = cluster.worker("b", "");
    stalled.signal(Signal::STOP);
    for id in ids {
        cluster.ended(id);
    }
    stalled.signal(Signal::CONT);
    cluster.done(cluster.submit("--require host=a --cpus 3", "true"));
    for name in ["1", "2"] {
        assert_has(&cluster.read(name), "was ended on a: the controller had given this attempt up");
    }
    assert_eq!(cluster.read("3"), "result\n");
}

#[test]
fn an_array_of_one_element_empties_its_file() {
    let cluster = Cluster::with_cpus(1, "");
    cluster.write("log", "old\n");
    cluster.done(cluster.submit("--array 1-1 --stdout log", "echo new"));
    assert_eq!(cluster.read("log"), "new\n");
}

#[test]
fn a_file_that_sbatchs_helper_has_opened_gets_the_last_line() {
    let cluster = Cluster::with_cpus(1, "");
    cluster.ok("compat slurm");
    let mut sbatch = cluster.command(cluster.path("slurm/sbatch"));
    Ran::of(sbatch.args(["-o", "log.%N", "--wrap", "echo ready; exec sleep 1000"])).ok();
    cluster.wait_for_lines("log.local", 1);
    cluster.ok("cancel 1");
    cluster.ended(1);
    assert_eq!(
        cluster.lines("log.local"),
        ["ready", "xce: job 1 was ended on local: it was cancelled"]
    );
}

#[test]
fn input_that_cannot_be_read_is_not_taken_for_its_end() {
    let cluster = Cluster::with_cpus(1, "");
    let shell = |script| Ran::of(cluster.command("sh").args(["-c", script]));
    let ran = shell("xcectl run -- wc -c < /");
    assert_has(&ran.stderr, "cannot read standard input");
    assert_eq!((ran.code, ran.stdout.as_str()), (Some(125), ""));
    let tasks = shell("xcectl run -- sh -c 'xcectl tasks -- wc -c < /' < /dev/null");
    assert_has(&tasks.failed(), "cannot read standard input");
    // This is the input that `nohup` gives a command.
    assert_eq!(shell("xcectl run -- wc -c 0> /dev/null").ok(), "0\n");
}
