//! Starting and stopping `xced`, and its settings.

use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;

use crate::harness::{Cluster, Daemon, Ran, assert_has, gate, is_alive, programs, skip, until};

fn xced(cluster: &Cluster, arguments: &[&str]) -> Ran {
    Ran::of(cluster.command("xced").env_remove("XCE_ACCESS").args(arguments))
}

#[test]
fn a_first_start_makes_xcectl_work_in_a_second_terminal() {
    let cluster = Cluster::unstarted("");
    let jobs = || Ran::of(cluster.xcectl("jobs --json").env_remove("XCE_ACCESS"));
    assert_has(&jobs().failed(), "Start one with `xced`");

    let start = |folder| {
        let mut command = cluster.command("xced");
        command.env_remove("XCE_ACCESS").args(["-c", "controller.conf", "--state-dir", folder]);
        let mut daemon = Daemon::spawn(&mut command, &cluster.path(""));
        daemon.wait_for_log("ready on");
        daemon
    };
    let _first = start("state");
    assert_eq!(jobs().ok().trim(), "[]");
    assert_eq!(cluster.rows("hosts")[0]["state"], "ok");
    for entry in std::fs::read_dir(cluster.path("state")).unwrap().map(Result::unwrap) {
        assert_eq!(entry.metadata().unwrap().permissions().mode() & 0o077, 0, "{entry:?}");
    }

    // A default that works is left alone.
    assert_has(&start("other").log(), "export XCE_ACCESS=");
    assert_eq!(cluster.path(".config/xce/access").canonicalize().unwrap(), cluster.admin_access());
}

#[test]
fn a_throw_away_cluster_passes_on_its_commands_code_and_leaves_nothing() {
    let cluster = Cluster::unstarted("");
    let script = "xcectl submit --stdout none -- sh -c 'echo $$ > pid; exec sleep 600' > /dev/null
                  until [ -s pid ]; do sleep 0.02; done
                  xcectl jobs --json | grep -c running; exit 42";
    let ran = xced(&cluster, &["--", "sh", "-c", script]);
    assert_eq!((ran.code, ran.stdout.as_str(), ran.stderr.as_str()), (Some(42), "1\n", ""));
    assert!(!is_alive(cluster.read("pid").trim().parse().unwrap()));
    until("its processes are gone", || cluster.processes().is_empty());
    assert_eq!(std::fs::read_dir(cluster.path("tmp")).unwrap().count(), 0);
    assert!(!cluster.path(".config").exists());
    assert_has(
        &xced(&cluster, &["--", "no-such-program"]).failed(),
        "cannot run \"no-such-program\"",
    );
}

#[test]
fn every_way_of_stopping_leaves_jobs_running_for_the_next_start() {
    let mut cluster = Cluster::with_cpus(1, "");
    let id = cluster.submit("", &format!("echo $$ >> runs; {}; exit 3", gate("go")));
    cluster.wait_for_lines("runs", 1);
    for signal in [Some(Signal::INT), Some(Signal::TERM), None] {
        let mut daemon = cluster.controller.take().unwrap();
        match signal {
            Some(signal) => daemon.signal(signal),
            None => drop(cluster.ok("shutdown")),
        }
        assert!(daemon.wait().success());
        assert_has(&daemon.log(), "running jobs go on (1 now)");
        assert_has(&cluster.fails("jobs"), "no controller answers");
        cluster.start_controller();
    }
    cluster.touch("go");
    assert_eq!(cluster.ended(id)["exit_code"], 3);
    assert_eq!(cluster.lines("runs").len(), 1);
}

#[test]
fn a_state_folder_has_one_controller() {
    let cluster = Cluster::without_workers("");
    let refusal = xced(&cluster, &["-c", "controller.conf"]).failed();
    assert_has(&refusal, &format!("is in use by process {}", cluster.controller().pid()));
    assert_eq!(cluster.json("cluster")["candidates"].as_array().unwrap().len(), 1);
}

#[test]
fn a_port_in_use_is_named() {
    let cluster = Cluster::unstarted("");
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    cluster.write("controller.conf", format!("state_dir = 'state'\nlisten = '{address}'"));
    let refusal = xced(&cluster, &["-c", "controller.conf"]).failed();
    assert_has(&refusal, &format!("cannot listen on {address}: the port is in use"));
}

#[test]
fn a_wrong_file_is_refused_by_line_and_key() {
    let cluster = Cluster::unstarted("");
    for (text, message) in [
        (
            "\nhearbeat_interval = '1s'",
            "x.conf:2: unknown key `hearbeat_interval`; did you mean `heartbeat_interval`?",
        ),
        ("kill_grace = 10", "x.conf:1: the time 10 has no unit"),
        ("[local_worker]\ncpu = 2", "x.conf:2: unknown key `cpu`; did you mean `cpus`?"),
        (
            "[[queue]]\nname = 'a'\npolicy = 'fifi'",
            "x.conf:3: unknown value `fifi`; did you mean `fifo`?",
        ),
        (
            "[[queue]]\nname = 'a'\n[[queue]]\nname = 'a'",
            "x.conf:4: there is already a queue named \"a\"",
        ),
        (
            "[[queue]]\nname = 'a'\nusers = ['@x']",
            "x.conf:3: there is no [[user_group]] named \"x\"",
        ),
        ("vcpus = 0", "x.conf:1: vcpus must be between"),
        ("listen = 'localhost'", "x.conf:1: write an address and a port"),
        ("listen = ", "x.conf:1: "),
    ] {
        cluster.write("x.conf", text);
        assert_has(&xced(&cluster, &["-c", "x.conf", "--check"]).failed(), message);
    }
    assert_has(&xced(&cluster, &["-c", "missing.conf"]).failed(), "cannot read missing.conf");
}

#[test]
fn the_shipped_files_are_valid_however_they_are_saved() {
    let cluster = Cluster::unstarted("");
    for text in [include_str!("../../conf/controller.conf"), include_str!("../../conf/site.conf")] {
        for saved in [text.into(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
            cluster.write("x.conf", saved);
            assert_eq!(xced(&cluster, &["-c", "x.conf", "--check"]).ok(), "x.conf is valid\n");
        }
    }
}

#[test]
fn a_silent_host_turns_unavail_and_comes_back_by_itself() {
    let cluster =
        Cluster::without_workers("heartbeat_interval = '200ms'\ninactive_heartbeat_count = 5");
    let worker = cluster.worker("n1", "--cpus 1");
    // Longer than the limit, and than the default interval's first half: it has the new settings.
    cluster.done(cluster.submit("", "sleep 2.5"));
    assert!(!cluster.ok("events").contains("unavail"));

    worker.signal(Signal::STOP);
    cluster.wait_for_host("n1", "unavail");
    assert_has(&cluster.controller().log(), "has been silent for 1s");
    let id = cluster.submit("", "true");
    assert_eq!(cluster.job(id)["reason"]["code"], "hosts_not_open");
    worker.signal(Signal::CONT);
    cluster.done(id);
    assert_eq!(cluster.host("n1")["state"], "ok");
}

#[test]
fn a_local_worker_that_crashes_is_started_again() {
    let cluster = Cluster::with_cpus(1, "");
    let id = cluster.submit("", &format!("echo >> runs; {}", gate("go")));
    cluster.wait_for_lines("runs", 1);
    let children =
        std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", cluster.controller().pid()));
    crate::harness::signal(children.unwrap().trim().parse().unwrap(), Signal::KILL);
    cluster.touch("go");
    assert_eq!(cluster.done(id)["attempt"], 1);
    assert_has(&cluster.controller().log(), "the local worker failed");
}

#[test]
fn an_interrupt_reaches_the_command_when_the_process_group_is_outside_the_pid_namespace() {
    let cluster = Cluster::unstarted("");
    let in_namespace = |words: &[&str]| {
        Ran::of(cluster.command("unshare").args(["--pid", "--fork", "--mount-proc"]).args(words))
    };
    if in_namespace(&["true"]).code != Some(0) {
        skip("a PID namespace cannot be made");
    }
    let script = "trap 'exit 7' INT; kill -INT $PPID; for _ in $(seq 600); do sleep 0.1; done";
    let xced = programs().join("xced");
    assert_eq!(in_namespace(&[xced.to_str().unwrap(), "--", "sh", "-c", script]).code, Some(7));
}
