//! `xcectl run` and `xcectl logs`: a job's streams, through the controller.

use std::io::{Read, Write};
use std::process::Stdio;

use rustix::process::Signal;

use crate::harness::{Cluster, Daemon, assert_has, gate, memory_kib, until};

#[test]
fn run_passes_all_three_streams_and_the_code_and_leaves_no_file() {
    let cluster = Cluster::with_cpus(1, "");
    let input: Vec<u8> =
        (0..3_000_000u32).map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    std::fs::create_dir(cluster.path("empty")).unwrap();
    cluster.write("input", &input);
    let mut run = cluster.xcectl("run -- sh -c 'cat; echo problem > /dev/stderr; exit 9'");
    let output = run
        .current_dir(cluster.path("empty"))
        .stdin(std::fs::File::open(cluster.path("input")).unwrap())
        .output()
        .unwrap();
    assert!(output.stdout == input, "{} bytes came back", output.stdout.len());
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(9), &b"problem\n"[..]));
    assert_eq!(std::fs::read_dir(cluster.path("empty")).unwrap().count(), 0);

    assert_eq!(cluster.run("run -- sh -c 'kill -TERM $$'").code, Some(128 + 15));
    assert_eq!(cluster.run("run -- no-such-program").code, Some(125));
}

#[test]
fn ctrl_c_reaches_a_running_job_and_cancels_a_waiting_one() {
    let cluster = Cluster::with_cpus(1, "");
    let mut running = cluster.daemon(
        "xcectl",
        "run -- sh -c 'trap \"echo caught; exit 4\" INT; echo ready; while :; do sleep 0.05; done'",
    );
    running.wait_for_log("ready");
    let mut waiting = cluster.daemon("xcectl", "run -- true");
    waiting.wait_for_log("none is free");
    waiting.signal(Signal::INT);
    assert_eq!(waiting.wait().code(), Some(130));
    assert_eq!(cluster.job(2)["state"], "cancelled");

    running.signal(Signal::INT);
    assert_eq!(running.wait().code(), Some(4));
    assert_has(&running.log(), "caught");
}

#[test]
fn the_job_of_a_run_that_dies_or_loses_its_reader_is_cancelled() {
    let cluster =
        Cluster::with_cpus(2, "heartbeat_interval = '300ms'\ninactive_heartbeat_count = 2");
    let mut killed = cluster.daemon("xcectl", "run -- sh -c 'echo ready; sleep 600'");
    killed.wait_for_log("ready");
    killed.signal(Signal::KILL);
    let piped = crate::harness::Ran::of(
        cluster.command("sh").args(["-c", "xcectl run -- yes | head -n 1"]),
    );
    assert_eq!((piped.stdout.as_str(), piped.stderr.as_str()), ("y\n", ""));
    // Not by `wait`, which would take the dead client's place.
    [1, 2].into_iter().for_each(|id| drop(cluster.wait_for_state(id, "cancelled")));
}

#[test]
fn followers_ride_out_a_crash_with_no_gap_and_no_repeat() {
    let mut cluster = Cluster::with_cpus(2, "");
    let script = format!("seq 1 1000; {}; seq 1001 2000", gate("go"));
    let id = cluster.submit("", &script);
    let mut logs = cluster.daemon("xcectl", &format!("logs -f {id}"));
    let mut run = cluster
        .xcectl(&format!("run -- sh -c '{script}; cat'"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut output = vec![0; 3893];
    run.stdout.as_mut().unwrap().read_exact(&mut output).unwrap();
    logs.wait_for_log("1000\n");

    cluster.stop_controller(Signal::KILL);
    run.stdin.take().unwrap().write_all(b"typed meanwhile\n").unwrap();
    cluster.touch("go");
    cluster.start_controller();

    let expected: String = (1..=2000).map(|number| format!("{number}\n")).collect();
    let rest = run.wait_with_output().unwrap();
    assert!(rest.status.success() && logs.wait().success());
    assert_eq!(
        String::from_utf8([output, rest.stdout].concat()).unwrap(),
        format!("{expected}typed meanwhile\n")
    );
    assert_eq!(logs.log(), expected);
}

#[test]
fn logs_come_through_the_worker_and_else_from_the_file() {
    let cluster = Cluster::without_workers("");
    let mut worker = cluster.worker("n1", "");
    let id = cluster.submit("--stderr err", "echo out; echo err >&2");
    cluster.done(id);
    assert_eq!([cluster.ok("logs 1"), cluster.ok("logs --stderr 1")], ["out\n", "err\n"]);

    worker.signal(Signal::TERM);
    worker.wait();
    assert_eq!(cluster.ok("logs 1"), "out\n");
    std::fs::remove_file(cluster.path("xce-1.out")).unwrap();
    let message = cluster.fails("logs 1");
    ["n1", "xce-1.out"].into_iter().for_each(|part| assert_has(&message, part));
}

#[test]
fn a_gigabyte_that_nobody_reads_stays_out_of_the_controller_and_none_is_lost() {
    const LINE: &[u8] = b"0123456789abcde\n";
    let cluster = Cluster::with_cpus(2, "");
    cluster.ok("run -- head -c 4000000 /dev/zero");
    let controller = cluster.controller().pid();
    let before = memory_kib(controller, "VmHWM");

    let write = "sh -c 'yes 0123456789abcde | head -c 1G'";
    for (id, command) in [(2, format!("run -- {write}")), (4, "logs -f 4".into())] {
        if id == 4 {
            cluster.ok(&format!("submit -- {write}"));
        }
        let mut follower = cluster.xcectl(&command).stdout(Stdio::piped()).spawn().unwrap();
        until("the job is there", || cluster.run(&format!("show {id}")).code == Some(0));
        cluster.done(id);
        // Others are served while the follower is stuck.
        assert_eq!(cluster.ok("run -- echo served"), "served\n");

        let expected = LINE.repeat(1 << 16);
        let (mut stdout, mut chunk) = (follower.stdout.take().unwrap(), vec![0; expected.len()]);
        for mebibyte in 0..1024 {
            stdout.read_exact(&mut chunk).unwrap();
            assert!(chunk == expected, "mebibyte {mebibyte} is wrong");
        }
        assert_eq!(stdout.read(&mut chunk).unwrap(), 0);
        assert!(follower.wait().unwrap().success());
    }
    // The kernel's counters are approximate, so a later peak can read lower than an earlier one.
    let peak = memory_kib(controller, "VmHWM");
    assert!(peak < before + 16 * 1024, "the controller's peak grew from {before} to {peak} KiB");
}

#[test]
fn every_attempt_gets_the_end_of_input() {
    let cluster = Cluster::with_cpus(1, "");
    cluster.write("input", "abc\n");
    let script = "cat; echo $XCE_ATTEMPT; exit 3";
    let mut run = cluster.xcectl(&format!("run --retries 2 --retry-delay 1ms -- sh -c '{script}'"));
    let mut run = run_with_input(&cluster, &mut run);
    assert_eq!((run.wait().code(), run.log().as_str()), (Some(3), "abc\n1\n2\n3\n"));
}

#[test]
fn run_fails_if_its_job_succeeds_only_without_the_input() {
    let cluster = Cluster::with_cpus(1, "");
    let command = "run --retries 1 --retry-delay 1ms -- sh -c 'wc -l; [ $XCE_ATTEMPT = 2 ]'";
    cluster.write("input", "abc\n");
    let mut run = run_with_input(&cluster, &mut cluster.xcectl(command));
    assert_eq!(run.wait().code(), Some(125));
    assert_has(&run.log(), "input is lost");
    cluster.write("input", "");
    assert!(run_with_input(&cluster, &mut cluster.xcectl(command)).wait().success());
}

#[test]
fn input_without_a_last_newline_ends_on_a_terminal_too() {
    let cluster = Cluster::with_cpus(1, "");
    cluster.write("input", "abc");
    let mut run = cluster.xcectl("run --pty -- sh -c 'cat > copy'");
    assert!(run_with_input(&cluster, &mut run).wait().success());
    assert_eq!(cluster.read("copy"), "abc");
}

#[test]
fn input_waits_out_a_prolog_and_an_attempt_whose_job_never_starts() {
    let cluster = Cluster::without_workers("");
    let _worker = crate::probes::configured_worker(&cluster, "a", "prolog = 'sleep 0.2'");
    cluster.write("input", "abc\n");
    let mut run = cluster.xcectl("run --pre-exec 'sleep 0.2; [ $XCE_ATTEMPT = 2 ]' -- cat");
    let mut run = run_with_input(&cluster, &mut run);
    assert!(run.wait().success());
    assert_has(&run.log(), "abc\n");
}

fn run_with_input(cluster: &Cluster, run: &mut std::process::Command) -> Daemon {
    let input = std::fs::File::open(cluster.path("input")).unwrap();
    Daemon::spawn(run.stdin(input), &cluster.path(""))
}
