//! Founding a group of controllers, and changing it while it runs.

use rustix::process::Signal;

use crate::harness::{Cluster, Group, Ran, TRIO, assert_has, free_address, gate, until};

fn add(group: &mut Group, name: &str) {
    group.ok(&format!("controller add {name} {} -o state/{name}.access --force", free_address()));
    group.launch(name);
}

#[test]
fn a_lone_controller_grows_to_three_and_then_leaves() {
    let mut group = Group::around(Cluster::without_workers(""));
    let first = group.leader();
    let mut worker = group.worker("n1", "--cpus 2");
    let old = group.submit("", "exit 3");
    group.ended(old);
    let running = group.submit(
        "",
        &format!("echo once >> runs; {}; xcectl run -- echo nested >> runs", gate("go")),
    );
    let mut waiter = group.daemon("xcectl", &format!("wait {running}"));
    group.wait_for_lines("runs", 1);
    assert_has(&group.fails(&format!("controller remove {first}")), "is the only controller");
    assert_has(&group.fails("controller add c2 head2.example:7460 -o x"), "cannot reach it");

    ["c2", "c3"].iter().for_each(|name| add(&mut group, name));
    group.wait_until_level(3);
    assert_has(&group.fails("controller add c2 127.0.0.1:9 -o x"), "c2 is a controller already");
    assert_has(
        &group.fails("controller add c4 127.0.0.1:9 -o missing/x"),
        "cannot write missing/x",
    );
    group.ok(&format!("controller remove {first}"));
    let removed = group.cluster.controller.as_mut().unwrap();
    assert!(removed.wait().success());
    assert_has(&removed.log(), "has been removed");
    group.wait_until_level(2);
    let mut again = group.daemon("xced", "-c controller.conf");
    assert!(again.wait().success() && again.log().contains("has been removed"));

    // The worker's file names only the controller that has gone.
    worker.signal(Signal::KILL);
    worker.wait();
    let _worker = group.worker("n1", "--cpus 2");
    group.touch("go");
    assert!(waiter.wait().success());
    assert_eq!(group.lines("runs"), ["once", "nested"]);
    assert_eq!(group.job(old)["attempts"][0]["exit_code"], 3);
    assert_eq!(group.events()[0]["sequence"], 1);
}

#[test]
fn a_controller_that_is_far_behind_catches_up_with_the_history() {
    let mut group = Group::start("");
    let _worker = group.worker("n1", "--cpus 2");
    group.stop("c3", Signal::KILL);
    let array = group.submit("--array 1-50 --stdout none", "exit $XCE_ARRAY_INDEX");
    group.ended(array);
    // More than the others keep of their log.
    group.write("large.sh", format!("true\n{}", "# padding\n".repeat(400_000)));
    (0..5).for_each(|_| drop(group.ok("submit --hold large.sh")));
    let (jobs, events) = (group.json("jobs --all --elements"), group.events());

    group.launch("c3");
    group.wait_until_level(3);
    assert_has(&group.running["c3"].log(), "fetching the state and the history");
    // What it has fetched must outlast a crash.
    group.stop("c3", Signal::KILL);
    group.launch("c3");
    until("c3 leads", || group.run("controller lead c3").code == Some(0));
    assert_eq!(group.json("jobs --all --elements"), jobs);
    assert_eq!(group.events()[..events.len()], events);
    assert_eq!(group.job(format!("{array}_17"))["attempts"][0]["exit_code"], 17);
}

#[test]
fn a_rolling_restart_drops_nothing() {
    let mut group = Group::start("");
    let _worker = group.worker("n1", "--cpus 2");
    let id = group.submit("--array 1-1200 --stdout none", "echo $XCE_ARRAY_INDEX >> runs");
    for (round, name) in TRIO.into_iter().enumerate() {
        group.wait_for_lines("runs", round * 200 + 1);
        until("it leads", || group.run(&format!("controller lead {name}")).code == Some(0));
        group.stop(name, Signal::TERM);
        group.launch(name);
    }
    assert_eq!(group.done(id)["attempt"], 1);
    let mut runs: Vec<u32> = group.lines("runs").iter().map(|line| line.parse().unwrap()).collect();
    runs.sort_unstable();
    assert_eq!(runs, Vec::from_iter(1..=1200));

    group.wait_until_level(3);
    group.ok("shutdown");
    assert!(group.running.values_mut().all(|controller| controller.wait().success()));
}

#[test]
fn a_file_that_differs_gets_a_warning_and_only_reload_applies_it() {
    let mut group = Group::start("[[queue]]\nname = 'agreed'");
    group.write(
        "odd.conf",
        group.read("group.conf").replace("agreed", "odd").replace("'c3'", "'c9'"),
    );
    group.stop("c2", Signal::TERM);
    let mut odd = group.spawn_controller("c2", "odd.conf");
    odd.wait_for_log("file differs from the cluster's settings");
    odd.wait_for_log("file lists c9");
    let queue = || group.rows("queues")[0]["name"].clone();
    until("c2 leads", || group.run("controller lead c2").code == Some(0));
    assert_eq!(queue(), "agreed");
    until("its file is applied", || {
        group.run("controller lead c2");
        group.ok("reload");
        queue() == "odd"
    });
    drop(odd);
    assert_eq!(queue(), "odd");
    group.running.get_mut("c1").unwrap().wait_for_log("file differs");
}

#[test]
fn a_controller_that_has_lost_its_folder_is_refused_until_it_is_replaced() {
    let mut group = Group::start("");
    let id = group.submit("--hold", "true");
    group.stop("c1", Signal::KILL);
    std::fs::remove_dir_all(group.path("c1.state")).unwrap();
    let mut amnesiac = group.spawn_controller("c1", "group.conf");
    assert_eq!(amnesiac.wait().code(), Some(1));
    assert_has(&amnesiac.log(), "`xcectl controller remove NAME`, then `xcectl controller add`");

    let address = group.candidates()[0]["address"].clone();
    (0..2).for_each(|_| drop(group.ok("controller remove c1")));
    assert_has(&group.fails("controller remove c22"), "there is no controller \"c22\"");
    std::fs::rename(group.path("state/c1.access"), group.path("old.access")).unwrap();
    group.ok(&format!("controller add c1 {address} -o state/c1.access --force"));
    assert_has(&group.fails("controller add c1 127.0.0.1:9 -o x"), "controller c1 is at 127.");
    let mut old = group.daemon("xced", "--access old.access --state-dir old.state");
    until("the old one is told", || {
        ["has been removed", "expects a newer"].iter().any(|it| old.log().contains(it))
    });
    old.signal(Signal::KILL);
    old.wait();
    let mut stale = group.spawn_controller("c1", "group.conf");
    assert_eq!(stale.wait().code(), Some(1));
    assert_has(&stale.log(), "start it with an empty folder");
    std::fs::remove_dir_all(group.path("c1.state")).unwrap();
    group.launch("c1");
    group.wait_until_level(3);
    until("c1 leads", || group.run("controller lead c1").code == Some(0));
    assert_eq!(group.job(id)["state"], "held");
}

#[test]
fn mistakes_in_founding_a_group_are_named() {
    let cluster = Cluster::unstarted("");
    let xced = |arguments: &str| Ran::of(cluster.command("xced").args(arguments.split(' ')));
    let example = include_str!("../../conf/three.conf");
    cluster.write("three.conf", format!("\u{feff}{}", example.replace('\n', "\r\n")));
    assert_has(&xced("-c three.conf --state-dir s").failed(), "`xced init -c FILE --out DIR`");
    assert_has(&xced("init -c controller.conf --out keys").failed(), "has no [[candidate]]");
    assert_eq!(xced("init -c three.conf --out keys").ok().lines().count(), 4);
    assert_has(&xced("init -c three.conf --out keys").failed(), "admin.access exists");
    let wrong = xced("-c three.conf --state-dir s --access keys/admin.access").failed();
    assert_has(&wrong, "is not a controller's access file");
    for (right, wrong, message) in [
        ("7462", "7461", "another candidate has this host and port"),
        ("7462", "0", "needs a fixed port"),
        ("\"c2\"", "\"c1\"", "there is already a candidate named"),
        ("\"c2\"", "\"../c2\"", "cannot name a candidate"),
        ("\"127.0.0.1\"", "\"0.0.0.0\"", "cannot reach a controller at 0.0.0.0"),
        ("\"127.0.0.1\"", "\"head1\"", "where c1 on head1 cannot reach it"),
    ] {
        cluster.write("wrong.conf", example.replacen(right, wrong, 1));
        assert_has(&xced("-c wrong.conf --check").failed(), message);
    }
}
