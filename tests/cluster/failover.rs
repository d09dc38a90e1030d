//! Losing the leader of three controllers.

use std::io::Write;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::Signal;
use serde_json::Value;
use xce_model::fault::FaultKind;
use xce_protocol::message::{Query, Reply, Request};
use xce_protocol::net::AccessFile;

use crate::c_api::{C, build};
use crate::harness::{Daemon, Group, Ran, RawLink, TRIO, assert_has, gate, until};

/// Prints 1, 2, 3 and so on until the file `stop` is there, and then exits with 7.
const COUNTER: &str = "i=0; until [ -e stop ]; do echo $((i += 1)); sleep 0.01; done; exit 7";

fn assert_counts_up(text: &str) {
    let numbers: Vec<usize> = text.lines().filter_map(|line| line.parse().ok()).collect();
    assert!(numbers.len() > 3 && numbers.iter().copied().eq(1..=numbers.len()), "{text}");
}

#[test]
fn calls_in_flight_ride_through_failovers() {
    let mut group = Group::start("");
    let _worker = group.worker("n1", "--cpus 8");
    build(&group, C, "examples/c/submit.c");
    let id = group.submit("", COUNTER);
    let events = group.daemon("xcectl", "events -f --after 0 --json");
    let mut waiter = group.daemon("xcectl", &format!("wait {id}"));
    let mut readers = [
        (group.daemon("xcectl", &format!("logs -f {id}")), 0),
        (group.daemon("xcectl", &format!("run -- sh -c '{COUNTER}'")), 7),
        (group.daemon("./submit", &format!("sh -c '{COUNTER}'")), 7),
    ];
    let mut echo =
        group.xcectl("run -- cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();

    for (round, signal) in (1..).zip([Signal::KILL, Signal::TERM, Signal::KILL, Signal::KILL]) {
        for (reader, _) in &readers {
            let read = reader.log().len();
            until("a reader goes on", || reader.log().len() > read);
        }
        let leader = group.leader();
        writeln!(echo.stdin.as_mut().unwrap(), "{round}").unwrap();
        group.stop(&leader, signal);
        assert_ne!(group.leader(), leader);
        group.launch(&leader);
        group.wait_until_level(3);
    }

    group.touch("stop");
    assert_eq!(waiter.wait().code(), Some(1));
    for (reader, code) in &mut readers {
        assert_eq!(reader.wait().code(), Some(*code));
        assert_counts_up(&reader.log());
    }
    assert_eq!(echo.wait_with_output().unwrap().stdout, b"1\n2\n3\n4\n");
    let jobs = group.rows("jobs --all");
    assert!(jobs.len() == 4 && jobs.iter().all(|job| job["attempt"] == 1), "{jobs:#?}");
    let all = group.events();
    until("the follower has caught up", || events.log().matches('\n').count() >= all.len());
    let followed: Vec<Value> =
        events.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(followed[..all.len()], all);
}

#[test]
fn every_submit_makes_one_job_while_leaders_die() {
    let mut group = Group::start("");
    let (done, mut running) = (AtomicBool::new(false), std::mem::take(&mut group.running));
    let submit = || {
        std::iter::from_fn(|| {
            (!done.load(Ordering::Relaxed)).then(|| group.submit("--hold", "true"))
        })
    };
    let mut ids: Vec<u64> = std::thread::scope(|scope| {
        let submitters = [(); 3].map(|()| scope.spawn(|| submit().collect::<Vec<_>>()));
        let held = || group.json("cluster")["counts"]["held"].as_u64().unwrap();
        let killed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for _ in 0..5 {
                let before = held();
                until("jobs are being submitted", || held() > before + 10);
                let leader = group.leader();
                drop(running.remove(&leader));
                running.insert(leader.clone(), group.spawn_controller(&leader, "group.conf"));
            }
        }));
        done.store(true, Ordering::Relaxed);
        killed.unwrap();
        submitters.into_iter().flat_map(|submitter| submitter.join().unwrap()).collect()
    });
    ids.sort_unstable();
    let listed: Vec<_> = group.rows("jobs").iter().map(|job| job["id"].as_u64().unwrap()).collect();
    assert_eq!(listed, ids);
}

#[test]
fn a_new_leader_gives_up_no_live_host_and_reruns_nothing() {
    let mut group = Group::start("host_lost_after = '300ms'");
    let _workers: Vec<Daemon> =
        (0..16).map(|number| group.worker(&format!("n{number}"), "--cpus 1")).collect();
    Ran::of(group.command("mkfifo").arg("fifo")).ok();
    let id =
        group.submit("--array 1-16", "exec 3<> fifo; echo $XCE_ARRAY_INDEX >> runs; read line <&3");
    group.wait_for_lines("runs", 16);
    for _ in 0..2 {
        let dead = group.kill_leader();
        // Its output comes from its host, so that host has rejoined.
        (1..=16).for_each(|index| drop(group.ok(&format!("logs {id}_{index}"))));
        group.launch(&dead);
    }
    group.write("fifo", "\n".repeat(16));
    assert_eq!(group.done(id)["attempt"], 1);
    assert_eq!(group.lines("runs").len(), 16);
    let events = group.events();
    assert!(
        events.iter().all(|event| event["state"] != "unavail" && event["kind"] != "requeued"),
        "{events:#?}"
    );
}

#[test]
fn a_frozen_leader_is_replaced_and_then_answers_nothing_stale() {
    let group = Group::start("heartbeat_interval = '500ms'");
    let _worker = group.worker("n1", "--cpus 2");
    let running = group.submit("", &format!("echo once >> runs; {}", gate("go")));
    let mut waiter = group.daemon("xcectl", &format!("wait {running}"));
    group.wait_for_lines("runs", 1);
    let leader = group.candidates().into_iter().find(|row| row["role"] == "leader").unwrap();
    let controllers = vec![leader["address"].as_str().unwrap().into()];
    let access = AccessFile { controllers, ..AccessFile::read(&group.admin_access()).unwrap() };
    let mut link = RawLink::dial(&access);
    link.send(&Request::Hello(xce_protocol::message::Hello::new(None)));
    assert!(matches!(link.answer().unwrap(), Ok(Reply::Controllers(all)) if all.len() == 3));
    link.answer().unwrap().unwrap();

    let frozen = &group.running[leader["name"].as_str().unwrap()];
    frozen.signal(Signal::STOP);
    let later = group.submit("", "true");
    group.done(later);
    group.touch("go");
    assert!(waiter.wait().success());
    link.send(&Request::Get(Query::Job(xce_model::JobId(later).into())));
    frozen.signal(Signal::CONT);
    match link.answer() {
        Ok(Err(fault)) => assert_eq!(fault.kind, FaultKind::Again, "{fault}"),
        Ok(Ok(reply)) => assert!(matches!(reply, Reply::Redirect(_)), "{reply:?}"),
        Err(_closed) => {}
    }
    group.wait_until_level(3);
    assert_eq!(group.lines("runs"), ["once"]);
}

#[test]
fn without_a_quorum_writes_are_refused_and_jobs_go_on() {
    let mut group = Group::start("host_lost_after = '300ms'");
    let _worker = group.worker("n1", "--cpus 1");
    let id = group.submit(
        "--no-requeue",
        &format!("echo started >> runs; {}; echo ended >> runs; exit 7", gate("go")),
    );
    group.wait_for_lines("runs", 1);
    let leader = group.leader();
    let others: Vec<_> = TRIO.into_iter().filter(|name| *name != leader).collect();
    others.iter().for_each(|name| group.stop(name, Signal::KILL));
    group.running.get_mut(&leader).unwrap().wait_for_log("no longer leads");
    let said =
        format!("there is no quorum, as {leader} cannot reach {} or {}", others[0], others[1]);
    until("the refusal names the cause", || {
        group.fails("--connect-timeout 1s submit -- true").contains(&said)
    });
    group.touch("go");
    group.wait_for_lines("runs", 2);

    group.launch(others[0]);
    let job = group.ended(id);
    assert_eq!((&job["exit_code"], &job["attempt"]), (&7.into(), &1.into()), "{job:#}");
    assert_eq!(group.rows("jobs --all").len(), 1);
    let away = group.candidates().into_iter().find(|row| row["name"] == others[1]).unwrap();
    assert!(away["role"] == "unreachable" && away["lag"].as_u64() > Some(0), "{away:#}");
    assert_has(&group.fails(&format!("controller lead {}", others[1])), "cannot lead");
    assert_has(&group.fails(&format!("controller remove {}", others[0])), "too few controllers");
}
