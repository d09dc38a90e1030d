//! A scheduler outside the controller: through the Rust client, and as `xce-scheduler`.

use std::time::Duration;

use rustix::process::Signal;
use xce_model::JobId;
use xce_model::fault::FaultKind;
use xce_model::job::Reason;
use xce_model::scheduler_interface::{Change, Decision, DemandId};
use xceclient::{SchedulerRole, SchedulerUpdate};

use crate::harness::{Cluster, Daemon, Ran, assert_has, until};
use crate::scenario::*;

/// For a scheduler that the test drives, which is silent while the test does other things.
const LENIENT: &str = "heartbeat_interval = '10m'";
const STRICT: &str = "heartbeat_interval = '500ms'";

/// With a worker that has joined, and `scheduler.access`.
pub fn cluster_for_scheduler(cpus: u32, settings: &str) -> Cluster {
    let cluster = Cluster::with_cpus(cpus, settings);
    cluster.wait_for_host("local", "ok");
    cluster.ok("access issue --role scheduler -o scheduler.access");
    cluster
}

/// `None` is the built-in one.
#[track_caller]
pub fn wait_for_charge(cluster: &Cluster, name: Option<&str>) {
    until(&format!("{name:?} is in charge"), || {
        cluster.json("cluster")["scheduler"].as_str() == name
    });
}

fn role(cluster: &Cluster, name: &str) -> SchedulerRole {
    client(cluster, "scheduler.access").scheduler(name)
}

#[track_caller]
fn join(role: &mut SchedulerRole) -> Vec<Change> {
    match role.next(None).unwrap() {
        SchedulerUpdate::Whole(changes) => changes,
        other => panic!("expected the whole state, and got {other:?}"),
    }
}

fn demanding(changes: &[Change]) -> Vec<u64> {
    let job = |change: &Change| match change {
        Change::Demand(demand) => Some(demand.id.job.0),
        _ => None,
    };
    changes.iter().filter_map(job).collect()
}

fn start(job: u64, host: &str) -> Decision {
    Decision::Start {
        demand: DemandId { job: JobId(job), variant: 0 },
        host: host.into(),
        count: 1,
    }
}

fn spawn(cluster: &Cluster, name: &str) -> Daemon {
    cluster.daemon("xce-scheduler", &format!("--access scheduler.access --name {name}"))
}

#[test]
fn it_gets_the_state_and_its_changes_and_its_decisions_are_checked() {
    let cluster = cluster_for_scheduler(2, LENIENT);
    let too_large = quick(&cluster, "--cpus 3");
    let mut role = role(&cluster, "test");
    assert_eq!(demanding(&join(&mut role)), [too_large]);

    let [cancelled, passed_over, chosen] = [(); 3].map(|()| lasting(&cluster, "--cpus 2"));
    let labelled = quick(&cluster, "--require rack=7");
    let Ok(SchedulerUpdate::Changes(changes)) = role.next(None) else { panic!("it lost charge") };
    assert_eq!(demanding(&changes), [cancelled, passed_over, chosen, labelled]);
    cluster.ok(&format!("cancel {cancelled}"));

    let cases = [
        (start(cancelled, "local"), Some("nothing that waits")),
        (start(999, "local"), Some("nothing that waits")),
        (start(too_large, "local"), Some("too little free")),
        (start(labelled, "local"), Some("not one that the job may use")),
        (start(chosen, "elsewhere"), Some("no host")),
        (start(chosen, "local"), None),
        (start(chosen, "local"), Some("nothing that waits")),
        (start(passed_over, "local"), Some("too little free")),
    ];
    let refused = role.dispatch(&cases.clone().map(|(decision, _)| decision)).unwrap();
    assert_eq!(refused.len(), cases.len() - 1);
    refused.iter().for_each(|(at, fault)| assert_has(&fault.text, cases[*at].1.unwrap()));
    let Ok(SchedulerUpdate::Changes(changes)) = role.next(Some(Duration::ZERO)) else {
        panic!("no feed")
    };
    assert!(changes.iter().any(|change| matches!(change, Change::Allocated(_))));

    finish(&cluster, chosen);
    waits(&cluster, passed_over, "placing");
    drop(role);
    finish(&cluster, passed_over);
}

#[test]
fn its_reasons_are_shown_until_it_clears_them_or_leaves() {
    let cluster = cluster_for_scheduler(1, LENIENT);
    let mut role = role(&cluster, "test");
    join(&mut role);
    let ids = [(); 2].map(|()| quick(&cluster, "--cpus 2"));
    let reasons = ids.map(|id| (JobId(id), Reason::new("tide", "waits for the tide").into()));
    role.set_reasons(reasons.into()).wait().unwrap();
    assert_has(&cluster.ok(&format!("why {}", ids[0])), "waits for the tide");
    assert_has(&cluster.ok("jobs"), "waits for the tide");
    role.clear_reasons(vec![JobId(ids[0])]).wait().unwrap();
    waits(&cluster, ids[0], "too_large");
    waits(&cluster, ids[1], "tide");
    drop(role);
    waits(&cluster, ids[1], "too_large");
}

#[test]
fn waits_that_time_out_lose_no_change() {
    let cluster = cluster_for_scheduler(1, LENIENT);
    let mut role = role(&cluster, "test");
    join(&mut role);
    std::thread::scope(|scope| {
        let submitter = scope.spawn(|| [(); 40].map(|()| quick(&cluster, "")));
        let mut seen = Vec::new();
        loop {
            let is_last = submitter.is_finished();
            match role.next(Some(Duration::from_micros(50))).unwrap() {
                SchedulerUpdate::Changes(changes) => seen.extend(demanding(&changes)),
                other => panic!("it lost charge: {other:?}"),
            }
            if is_last {
                break assert_eq!(seen, submitter.join().unwrap());
            }
        }
    });
}

#[test]
fn after_a_restart_it_must_start_from_a_blank_state() {
    let mut cluster = cluster_for_scheduler(1, LENIENT);
    let (mut first, mut second) = (role(&cluster, "first"), role(&cluster, "second"));
    join(&mut first);
    let id = quick(&cluster, "--cpus 2");
    let Ok(SchedulerUpdate::Standby(fault)) = second.next(None) else {
        panic!("two are in charge")
    };
    assert_has(&fault.text, "first is in charge");
    assert!(second.dispatch(&[start(id, "local")]).unwrap_err().is(FaultKind::Conflict));

    cluster.crash_and_restart();
    assert!(first.dispatch(&[start(id, "local")]).unwrap_err().is(FaultKind::Conflict));
    assert_eq!(demanding(&join(&mut first)), [id]);
}

#[test]
fn one_that_stops_asking_is_replaced_though_its_process_lives() {
    let cluster = cluster_for_scheduler(1, STRICT);
    let mut role = role(&cluster, "test");
    join(&mut role);
    role.next(Some(Duration::from_millis(10))).unwrap();
    cluster.done(quick(&cluster, ""));
    join(&mut role);
}

#[test]
fn one_that_waits_for_changes_stays_in_charge() {
    let cluster =
        cluster_for_scheduler(1, "heartbeat_interval = '200ms'\ninactive_heartbeat_count = 15");
    let mut role = role(&cluster, "test");
    join(&mut role);
    let feed = role.next(Some(Duration::from_secs(4)));
    assert!(matches!(feed, Ok(SchedulerUpdate::Changes(_))), "{feed:?}");
    assert_eq!(cluster.json("cluster")["scheduler"], "test");
}

#[test]
fn xce_scheduler_backfills_preempts_and_gives_its_reasons() {
    let queues =
        "[[queue]]\nname = 'normal'\n[[queue]]\nname = 'urgent'\npriority = 1\npreempt = 'suspend'";
    let cluster = cluster_for_scheduler(2, &format!("{LENIENT}\n{queues}"));
    let _scheduler = spawn(&cluster, "outside");
    wait_for_charge(&cluster, Some("outside"));
    let first = running(&cluster, "--time 1h");
    let [wide, long] = ["--cpus 2", "--time 2h"].map(|options| quick(&cluster, options));
    cluster.done(quick(&cluster, "--time 5m"));
    // The controller makes no reservations meanwhile, so it could not know these itself.
    assert_has(&waits_because(&cluster, long, "would_delay"), &format!("delay job {wide}"));
    until("it has an expected start", || {
        !cluster.json(&format!("why {wide}"))["expected_start"].is_null()
    });
    assert_has(&cluster.fails("submit --now --cpus 2 -- true"), "needs 2 CPUs");

    let urgent = running(&cluster, "--queue urgent --cpus 2");
    cluster.wait_for_state(first, "suspended");
    finish(&cluster, urgent);
    finish(&cluster, first);
    assert_eq!(start_order(&cluster, &[wide, long]), [wide, long]);

    let array = script(&cluster, "--array 1-500 --stdout none", "echo $XCE_ARRAY_INDEX >>runs");
    cluster.done(array);
    assert_eq!(cluster.lines("runs").len(), 500);
    wait_for_charge(&cluster, Some("outside"));
}

#[test]
fn a_feed_of_jobs_with_long_host_lists_is_cut_into_pages() {
    let cluster = cluster_for_scheduler(80, LENIENT);
    let _scheduler = spawn(&cluster, "outside");
    wait_for_charge(&cluster, Some("outside"));
    cluster.done(quick(&cluster, "--array 1-80 --stdout none --require host!=gone[00001-25000]"));
    cluster.done(quick(&cluster, ""));
    assert!(!cluster.controller().log().contains("has left"));
}

#[test]
fn a_standby_follows_a_killed_scheduler_and_the_built_in_one_follows_that() {
    let cluster = cluster_for_scheduler(1, LENIENT);
    let first = spawn(&cluster, "first");
    wait_for_charge(&cluster, Some("first"));
    let mut second = spawn(&cluster, "second");
    second.wait_for_log("standing by: the scheduler first is in charge");
    for (killed, heir) in [(first, Some("second")), (second, None)] {
        let (blocker, waiting) = (running(&cluster, ""), quick(&cluster, ""));
        killed.signal(Signal::KILL);
        wait_for_charge(&cluster, heir);
        finish(&cluster, blocker);
        cluster.done(waiting);
    }
}

#[test]
fn a_stopped_scheduler_is_replaced_and_comes_back() {
    let cluster = cluster_for_scheduler(1, STRICT);
    let scheduler = spawn(&cluster, "outside");
    wait_for_charge(&cluster, Some("outside"));
    scheduler.signal(Signal::STOP);
    cluster.done(quick(&cluster, ""));
    wait_for_charge(&cluster, None);
    scheduler.signal(Signal::CONT);
    wait_for_charge(&cluster, Some("outside"));
    cluster.done(quick(&cluster, ""));
}

#[test]
fn xce_scheduler_rides_out_restarts() {
    let mut cluster = cluster_for_scheduler(1, "");
    let _scheduler = spawn(&cluster, "outside");
    for _ in 0..2 {
        wait_for_charge(&cluster, Some("outside"));
        let (blocker, waiting) = (running(&cluster, ""), quick(&cluster, ""));
        cluster.crash_and_restart();
        wait_for_charge(&cluster, Some("outside"));
        finish(&cluster, blocker);
        cluster.done(waiting);
    }
}

#[test]
fn another_role_s_access_file_is_refused_with_the_remedy() {
    let cluster = Cluster::without_workers("");
    let complaint = Ran::of(&mut cluster.command("xce-scheduler")).failed();
    assert_has(&complaint, "the client role may not send join");
    assert_has(&complaint, "access issue --role scheduler");
}
