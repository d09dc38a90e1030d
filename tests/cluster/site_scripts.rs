//! The prolog, the epilog and the health check, and what does and does not close a host.

use rustix::process::Signal;

use crate::harness::{Cluster, Ran, assert_has, gate, is_alive, until};
use crate::probes::{
    Unprivileged, assert_waits, configured_worker, failed_with, pid_in, wrapped_worker,
};

/// A setting whose command runs in the cluster's folder, which is the worker's home.
fn script(key: &str, command: &str) -> String {
    format!("{key} = '''cd; {command}'''\n")
}

#[track_caller]
fn assert_closed(cluster: &Cluster, name: &str, cause: &str) {
    assert_has(cluster.wait_for_host(name, "closed")["reason"].as_str().unwrap(), cause);
}

#[test]
fn the_prolog_and_epilog_surround_a_job_and_run_as_the_workers_user() {
    let cluster = Cluster::without_workers("");
    let note = "$(id -u) $XCE_JOB_ID $XCE_JOB_USER $XCE_QUEUE $XCE_EXIT_CODE $SECRET >> order";
    let settings = script("prolog", &format!("umask 0; echo prolog {note}"))
        + &script("epilog", &format!("echo epilog {note}"));
    let _worker = configured_worker(&cluster, "a", &settings);
    let options = Unprivileged::new(&cluster, "nobody").access + " --env SECRET=1";
    let id = cluster.submit(&options, "echo job >> order; exit 3");
    let job = failed_with(&cluster, id, "exit");
    let (uid, user) = (rustix::process::geteuid().as_raw(), job["user"].as_str().unwrap());
    let known = format!("{uid} {id} {user} normal");
    assert_eq!(cluster.read("order"), format!("prolog {known}\njob\nepilog {known} 3\n"));
}

#[test]
fn a_failed_prolog_closes_the_host_and_the_job_moves_on() {
    let cluster = Cluster::without_workers("");
    let _bad = configured_worker(&cluster, "bad", &script("prolog", "echo no mount >&2; exit 4"));
    let id = cluster.submit("--no-requeue", "echo $XCE_HOST >> ran");
    assert_closed(&cluster, "bad", "the prolog exited with code 4: no mount");
    let _good = cluster.worker("good", "");
    cluster.done(id);
    assert_eq!(cluster.lines("ran"), ["good"]);
}

#[test]
fn a_host_whose_prolog_has_failed_opens_again_by_itself() {
    let cluster = Cluster::without_workers("");
    let _worker = configured_worker(&cluster, "a", &script("prolog", "test -e mounted"));
    let id = cluster.submit("--no-requeue", "true");
    assert_closed(&cluster, "a", "the prolog exited with code 1");
    cluster.touch("mounted");
    cluster.done(id);
}

#[test]
fn a_job_that_always_fails_the_prolog_lets_others_run_and_then_fails() {
    let cluster = Cluster::without_workers("");
    let prolog = script("prolog", "[ $XCE_JOB_ID != 1 ] || { echo no quota >&2; false; }");
    let _worker = configured_worker(&cluster, "a", &(prolog + "cpus = 1"));
    let doomed = cluster.submit("--array 1-20 --retry-delay 1ms", "true");
    cluster.done(cluster.submit("", "true"));
    let job = failed_with(&cluster, doomed, "launch_failed");
    assert_has(job["reason"]["text"].as_str().unwrap(), "the prolog exited with code 1: no quota");
    let closes = |event: &&serde_json::Value| event["host"] == "a" && event["state"] == "closed";
    let closures = cluster.events().iter().filter(closes).count();
    assert!((3..10).contains(&closures), "the host closed {closures} times");
}

#[test]
fn a_prolog_that_hangs_closes_the_host() {
    let cluster = Cluster::without_workers("");
    let _worker =
        configured_worker(&cluster, "a", "prolog = 'sleep 1000'\nscript_timeout = '200ms'");
    cluster.submit("", "true");
    assert_closed(&cluster, "a", "the prolog did not end within 200ms");
}

#[test]
fn a_failed_epilog_closes_the_host_until_it_passes_and_leaves_the_result_alone() {
    let cluster = Cluster::without_workers("");
    let settings =
        script("epilog", "echo $XCE_JOB_ID $XCE_EXIT_CODE >> epilogs; test -e mended") + "cpus = 1";
    let _worker = configured_worker(&cluster, "a", &settings);
    let (first, second) = (cluster.submit("", &gate("go")), cluster.submit("", "true"));
    cluster.touch("go");
    assert_eq!(cluster.done(first)["attempt"], 1);
    assert_closed(&cluster, "a", "the epilog exited with code 1");
    assert_waits(&cluster, second);
    // The failed epilog is run again, and no job is risked to find out whether the fault has passed.
    assert_eq!(
        cluster.wait_for_lines("epilogs", 2)[..2],
        [format!("{first} 0"), format!("{first} 0")]
    );
    assert_waits(&cluster, second);
    cluster.touch("mended");
    cluster.done(second);
}

#[test]
fn a_host_is_closed_for_as_long_as_its_health_check_fails() {
    let cluster = Cluster::without_workers("");
    let check = script("health_check", "test -e well || { echo too hot >&2; exit 1; }");
    let id = cluster.submit("--no-requeue", &format!("echo >> ran; {}", gate("go")));
    let _worker = configured_worker(&cluster, "a", &(check + "health_check_interval = '50ms'"));
    assert_closed(&cluster, "a", "the health check exited with code 1: too hot");
    assert_has(&cluster.fails("host open a"), "opens by itself");
    cluster.wait_for_state(id, "pending");
    assert_eq!(cluster.read("ran"), "");

    cluster.touch("well");
    cluster.wait_for_lines("ran", 1);
    std::fs::remove_file(cluster.path("well")).unwrap();
    assert_closed(&cluster, "a", "too hot");
    cluster.touch("go");
    cluster.done(id);
    assert_eq!(cluster.lines("ran").len(), 1);
}

#[test]
fn one_host_of_three_that_cannot_launch_costs_200_jobs_nothing() {
    let cluster = Cluster::without_workers("");
    let _workers = [("a", "tmp"), ("b", "tmp"), ("broken", "scratch")]
        .map(|(name, scratch)| cluster.worker(name, &format!("--cpus 4 --scratch-dir {scratch}")));
    // The worker cannot make its folder for jobs again where a file is in the way.
    cluster.done(cluster.submit("--array 1-12 --stdout none", "true"));
    std::fs::rename(cluster.path("scratch"), cluster.path("unmounted")).unwrap();
    cluster.touch("scratch");

    // Without retries, a launch that counted as a failure would fail its job.
    let id = cluster.submit("--array 1-200 --stdout none", "echo $XCE_HOST >> ran");
    assert_eq!(cluster.done(id)["counts"]["done"], 200);
    assert_eq!(cluster.lines("ran").len(), 200);
    assert_closed(&cluster, "broken", "cannot make a folder for jobs");
    assert_eq!(["a", "b"].map(|name| cluster.host(name)["state"] == "ok"), [true; 2]);
}

#[test]
fn a_users_failing_jobs_never_close_a_host() {
    let cluster = Cluster::with_cpus(4, "");
    for job in [
        "--stdout none -- false",
        "--stdout none -- no-such-program",
        "--stdout none -- /dev/null",
        "--stdout none --cwd /no/such/folder -- true",
        "--stdout /dev/null/file -- true",
    ] {
        let id = cluster.ok(&format!("submit --array 1-200 {job}"));
        assert_eq!(cluster.ended(id.trim())["counts"]["failed"], 200, "{job}");
    }
    assert_eq!(cluster.host("local")["state"], "ok");
    cluster.done(cluster.submit("", "true"));
}

#[test]
fn a_users_umask_reaches_only_their_own_files() {
    let cluster = Cluster::without_workers("");
    let user = Unprivileged::new(&cluster, "nobody");
    let _worker = wrapped_worker(&cluster, &user.wrapper, "a", "");
    cluster.write("job.sh", "#!/bin/sh\ntouch $TMPDIR/file");
    let xcectl = format!("umask 777; xcectl {}", user.access);
    let script =
        format!("{xcectl} submit --wait --stdout out job.sh && {xcectl} run -- sh -c umask");
    assert_has(&Ran::of(cluster.command("sh").args(["-c", &script])).ok(), "0777\n");
    let mode = std::os::unix::fs::MetadataExt::mode(&cluster.path("out").metadata().unwrap());
    assert_eq!((mode & 0o777, &cluster.host("a")["state"]), (0, &"ok".into()));
}

#[test]
fn nothing_of_a_health_check_outlives_it_or_its_worker() {
    let stray = "(env -i setsid sleep 1000 & echo $! > pid)";
    for (rest, timeout, kills) in
        [("true", "1h", false), ("sleep 1000", "2s", false), ("sleep 1000", "1h", true)]
    {
        let cluster = Cluster::without_workers("");
        let check = script("health_check", &format!("{stray}; {rest}"));
        cluster.write("a.conf", format!("{check}script_timeout = '{timeout}'"));
        let worker = cluster.spawn_worker("a", "-c a.conf");
        let pid = pid_in(&cluster, "pid");
        if kills {
            worker.signal(Signal::KILL);
        }
        until("the check's child is dead", || !is_alive(pid));
    }
}

#[test]
fn a_kill_during_the_prolog_reaches_the_job() {
    let cluster = Cluster::without_workers("");
    let prolog = script("prolog", &format!("echo >> prologs; {}", gate("go$XCE_JOB_ID")));
    let _worker = configured_worker(&cluster, "a", &(prolog + "cpus = 1"));
    let id = cluster.submit("", "sleep 1000");
    cluster.wait_for_lines("prologs", 1);
    cluster.wait_for_state(id, "running");
    assert_has(&cluster.fails(&format!("signal USR1 {id}")), "has not started yet");
    cluster.ok(&format!("signal KILL {id}"));
    cluster.touch(&format!("go{id}"));
    assert_eq!(failed_with(&cluster, id, "signal")["signal"], 9);
}
