//! The real programs under load, while controllers and workers are killed, frozen and cut off. The
//! verdict rests on what the jobs themselves wrote.
//!
//! `XCE_CHAOS_ROUNDS=N` makes it longer, and `XCE_CHAOS_SEED=N` picks other victims.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::Signal;

use crate::harness::{Daemon, Group, Network, TRIO, skip, until};

const WORKERS: [&str; 3] = ["n1", "n2", "n3"];
const ELEMENTS: u32 = 8;
const SCRIPT: &str = "me=\"$XCE_JOB_ID $XCE_ARRAY_INDEX\"
    echo $me $XCE_ATTEMPT >> started; sleep 0.0$XCE_ARRAY_INDEX; echo $me >> ended";

#[derive(Debug, Clone, Copy)]
enum Blow {
    Kill,
    Freeze,
    /// From everyone.
    Isolate,
    /// It hears nothing from the controllers, but they hear it, and it still has its clients.
    Deafen,
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

fn spawn(group: &Group, name: &str) -> Daemon {
    let worker = format!("--access workers.access --name {name} --state-dir {name}.state --cpus 2");
    match TRIO.contains(&name) {
        true => group.spawn_controller(name, "group.conf"),
        false => group.spawn_on(name, "xce-worker", &worker),
    }
}

/// Each blow lasts until the cluster has taken, run and recorded jobs in spite of it.
fn strike(group: &Group, daemons: &mut BTreeMap<String, Daemon>, blow: Blow, victim: &str) {
    let network = || group.network.as_ref().unwrap();
    match blow {
        Blow::Kill => drop(daemons.remove(victim)),
        Blow::Freeze => daemons[victim].signal(Signal::STOP),
        Blow::Isolate => network().deafen(victim, &[]),
        Blow::Deafen => network().deafen(victim, &TRIO),
    }
    if WORKERS.contains(&victim) {
        group.wait_for_host(victim, "unavail");
    }
    let ended = group.lines("ended").len();
    group.done(group.submit("--stdout none --priority 1", "true"));
    until("jobs go on", || group.lines("ended").len() > ended + 20);
    match blow {
        Blow::Kill => drop(daemons.insert(victim.into(), spawn(group, victim))),
        Blow::Freeze => daemons[victim].signal(Signal::CONT),
        Blow::Isolate | Blow::Deafen => network().mend(victim),
    }
    match WORKERS.contains(&victim) {
        true => drop(group.wait_for_host(victim, "ok")),
        false => until("it is back", || {
            group.candidates().iter().all(|row| row["role"] != "unreachable")
        }),
    }
}

fn run(network: Option<Network>) {
    let blows = &[Blow::Kill, Blow::Freeze, Blow::Isolate, Blow::Deafen]
        [..if network.is_some() { 4 } else { 2 }];
    let mut group = Group::start_on(network, "heartbeat_interval = '700ms'");
    group.ok("access issue --role worker -o workers.access");
    let mut daemons = std::mem::take(&mut group.running);
    daemons.extend(WORKERS.map(|name| (name.into(), spawn(&group, name))));
    WORKERS.iter().for_each(|name| drop(group.wait_for_host(name, "ok")));

    let (group, is_over) = (&group, AtomicBool::new(false));
    let acknowledged = std::thread::scope(|scope| {
        let submitter = scope.spawn(|| {
            let mut ids = Vec::new();
            while !is_over.load(Ordering::Relaxed) {
                ids.push(group.submit(&format!("--array 1-{ELEMENTS} --stdout none"), SCRIPT));
                let is_short = || ids.len() * ELEMENTS as usize <= group.lines("ended").len() + 100;
                until("the queue has room", || is_short() || is_over.load(Ordering::Relaxed));
            }
            ids
        });
        let mut rng = fastrand::Rng::with_seed(setting("XCE_CHAOS_SEED", 1));
        let struck = catch_unwind(AssertUnwindSafe(|| {
            for &blow in (0..setting("XCE_CHAOS_ROUNDS", 1)).flat_map(|_| blows) {
                strike(group, &mut daemons, blow, &group.leader());
                strike(group, &mut daemons, blow, rng.choice(WORKERS).unwrap());
                strike(group, &mut daemons, blow, rng.choice(TRIO).unwrap());
            }
        }));
        is_over.store(true, Ordering::Relaxed);
        struck.unwrap_or_else(|panic| resume_unwind(panic));
        submitter.join().unwrap()
    });

    let ids: Vec<_> = acknowledged.iter().map(u64::to_string).collect();
    group.ok(&format!("wait --timeout 90s {}", ids.join(" ")));
    let sorted = |mut lines: Vec<String>| {
        lines.sort();
        lines
    };
    let expected = |suffix: &str| {
        let each = ids
            .iter()
            .flat_map(|id| (1..=ELEMENTS).map(move |index| format!("{id} {index}{suffix}")));
        sorted(each.collect())
    };
    assert_eq!(sorted(group.lines("started")), expected(" 1"));
    assert_eq!(sorted(group.lines("ended")), expected(""));
    group.wait_until_level(3);
    assert_eq!(group.json("cluster")["cpus_used"], 0);
}

#[test]
fn every_acknowledged_task_runs_exactly_once_through_kills_and_freezes() {
    run(None);
}

#[test]
fn every_acknowledged_task_runs_exactly_once_through_partitions_too() {
    Network::with(&[TRIO, WORKERS].concat(), |network| match network {
        Some(_) => run(network),
        None => skip("needs network namespaces"),
    });
}
