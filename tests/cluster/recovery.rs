//! Backups, and beginning again after a quorum is lost.

use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;

use crate::harness::{Cluster, Group, Ran, assert_has, gate, is_alive, until};
use crate::scenario::waits;

fn xced(cluster: &Cluster, arguments: &str) -> Ran {
    Ran::of(cluster.command("xced").args(arguments.split(' ')))
}

#[test]
fn a_backup_made_online_is_restored_under_running_workers() {
    let mut group = Group::start("[[queue]]\nname = 'kept'");
    let _worker = group.worker("n1", "--cpus 4");
    let ended = group.submit("", "exit 3");
    group.ended(ended);
    let running = group.submit("", &format!("echo once >> runs; {}", gate("go")));
    let held = group.submit("--hold", "true");
    group.wait_for_state(running, "running");
    group.ok("backup all.backup");
    assert_eq!(group.path("all.backup").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let later = group.submit("", "echo $$ > later; exec sleep 1000");
    let forgotten: u32 = group.wait_for_lines("later", 1)[0].parse().unwrap();
    group.running.clear();

    assert_has(
        &xced(&group, "restore all.backup --state-dir c2.state").failed(),
        "an empty folder",
    );
    std::fs::remove_dir_all(group.path("c2.state")).unwrap();
    let said = xced(&group, "restore all.backup --state-dir c2.state --name c2").ok();
    assert_has(&said, "c2 is now the only controller");
    group.launch("c2");
    group.wait_until_level(1);
    until("the job that the backup lacks is killed", || !is_alive(forgotten));
    assert_eq!(group.job(ended)["attempts"][0]["exit_code"], 3);
    assert_eq!(group.job(held)["queue"], "kept");
    assert_has(&group.fails(&format!("show {later}")), "there is no job");
    let next = group.submit("", "true");
    assert_eq!(next, held + 1_000_001);
    waits(&group, next, "queue_inactive");
    let in_doubt = group.lines("c2.state/jobs-in-doubt.txt");
    let ids = Vec::from_iter(in_doubt.iter().map(|row| row.split('\t').next().unwrap().parse()));
    assert_eq!(ids, [Ok(running), Ok(held)]);
    assert_has(&said, "xcectl queue activate kept");
    group.ok("queue activate kept");
    group.done(next);
    group.touch("go");
    assert_eq!((&group.done(running)["attempt"], group.lines("runs").len()), (&1.into(), 1));
}

#[test]
fn a_damaged_backup_is_refused() {
    let cluster = Cluster::without_workers("");
    cluster.submit("--name precious --hold", "true");
    (0..2).for_each(|_| drop(cluster.ok("backup whole.backup")));
    assert_has(&cluster.fails("backup controller.conf"), "is not a backup");
    let whole = std::fs::read(cluster.path("whole.backup")).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.windows(8).position(|window| window == b"precious").unwrap()] ^= 1;
    for (bytes, cause) in [
        (&flipped[..], "its checksum is wrong"),
        (&whole[..whole.len() / 2], "cannot read bad.backup"),
        (b"some text", "it is not a whole backup"),
    ] {
        cluster.write("bad.backup", bytes);
        assert_has(&xced(&cluster, "restore bad.backup --state-dir new").failed(), cause);
    }
    xced(&cluster, "restore whole.backup --state-dir new --skip-ids 10").ok();
}

#[test]
fn one_survivor_recovers_the_cluster_and_the_lost_ones_cannot_take_it_back() {
    let mut group = Group::start("");
    let mut worker = group.worker("n1", "--cpus 2");
    let running = group.submit("", &format!("echo once >> runs; {}", gate("go")));
    group.wait_for_state(running, "running");
    group.wait_until_level(3);
    assert_has(&xced(&group, "recover --state-dir c1.state").failed(), "is in use");
    group.running.clear();

    assert_has(
        &xced(&group, "recover --state-dir c1.state --skip-ids 100").ok(),
        "the next will be 102",
    );
    group.launch("c1");
    group.ok("queue activate normal");
    group.done(group.submit("", "true"));

    // They elect a leader between them, which is the only one that the worker can find.
    group.stop("c1", Signal::KILL);
    ["c2", "c3"].iter().for_each(|name| group.launch(name));
    worker.wait_for_log("a newer controller has taken its place");
    group.running.clear();

    group.launch("c1");
    for name in ["c2", "c3"] {
        std::fs::remove_dir_all(group.path(format!("{name}.state"))).unwrap();
        group.ok(&format!(
            "controller add {name} {} -o state/{name}.access --force",
            crate::harness::free_address()
        ));
        group.launch(name);
    }
    group.wait_until_level(3);
    group.touch("go");
    assert_eq!((&group.done(running)["attempt"], group.lines("runs").len()), (&1.into(), 1));
}

#[test]
fn an_entry_is_named_and_set_aside_offline() {
    let mut cluster = Cluster::without_workers("");
    for name in ["kept", "poison", "later"] {
        cluster.submit(&format!("--hold --name {name}"), "true");
    }
    cluster.stop_controller(Signal::KILL);

    let listed = xced(&cluster, "replay --state-dir state").ok();
    let line = listed.lines().find(|line| line.ends_with("submits poison")).unwrap();
    let entry = line.split('\t').next().unwrap();
    assert_has(
        &xced(&cluster, "recover --state-dir state --discard-from 999").failed(),
        "no entry 999",
    );
    xced(&cluster, &format!("recover --state-dir state --discard-from {entry}")).ok();
    for _ in 0..2 {
        cluster.start_controller();
        let names = Vec::from_iter(cluster.rows("jobs").into_iter().map(|job| job["name"].clone()));
        assert_eq!(names, ["kept"]);
        cluster.stop_controller(Signal::KILL);
    }
}
