//! Replacing the cluster's CA while it runs.

use std::fs;

use rustix::process::Signal;
use xce_protocol::net::AccessFile;

use crate::harness::{Api, Cluster, Group, TRIO, WITH_API, assert_has, gate, until};

fn ca_of(cluster: &Cluster, file: &str) -> String {
    AccessFile::read(&cluster.path(file)).unwrap().ca
}

fn copy(cluster: &Cluster, from: &str, to: &str) {
    fs::copy(cluster.path(from), cluster.path(to)).unwrap();
}

fn retire(cluster: &Cluster) {
    until("every host has moved", || cluster.run("access retire-ca").code == Some(0));
}

/// A parallel job whose tasks run through the replacement, and which then starts more.
fn start_job(cluster: &Cluster, name: &str) -> u64 {
    let tasks = format!("xcectl tasks -- sh -c 'echo began; {}; echo ended'", gate(name));
    let script = format!("{tasks} && xcectl tasks -- echo again");
    let id = cluster.submit(&format!("--nodes 2 --no-requeue --stdout {name}.out"), &script);
    cluster.wait_for_lines(&format!("{name}.out"), 2);
    id
}

fn finish_job(cluster: &Cluster, name: &str, id: u64) {
    cluster.touch(name);
    cluster.done(id);
    assert_eq!(cluster.read(&format!("{name}.out")), "began\nbegan\nended\nended\nagain\nagain\n");
}

#[test]
fn jobs_and_connected_holders_outlast_two_replacements_and_the_old_key_gives_nothing() {
    let mut cluster = Cluster::with_cpus(2, "");
    let _worker = cluster.worker("w", "--cpus 2");
    let (ann, bob) = (cluster.as_user("ann"), cluster.as_user("bob"));
    let (id, job) = (cluster.json("cluster")["id"].take(), start_job(&cluster, "first"));
    copy(&cluster, "state/admin.access", "stolen.access");
    copy(&cluster, "ann.access", "old-ann.access");
    assert_has(&cluster.fails("access retire-ca"), "there is no old CA");
    assert_has(&cluster.fails(&format!("{ann} access replace-ca")), "only an administrator");

    cluster.ok("access replace-ca");
    for command in ["backup stolen.backup", "access issue --role client --admin -o more.access"] {
        let refusal = cluster.fails(&format!("--access stolen.access {command}"));
        assert_has(&refusal, "ended when the CA was replaced");
    }
    assert_has(&cluster.fails("access replace-ca"), "being replaced already");
    assert_has(&cluster.run("doctor").stdout, "xcectl access retire-ca");
    cluster.ok(&format!("{ann} jobs"));
    assert_eq!(ca_of(&cluster, "ann.access"), ca_of(&cluster, "state/admin.access"));
    cluster.crash_and_restart();
    retire(&cluster);

    cluster.ok(&format!("{ann} jobs"));
    for access in [&bob, "--access old-ann.access", "--access stolen.access"] {
        assert_has(&cluster.fails(&format!("{access} jobs")), "CA has been replaced");
    }
    // The holder of the old key need not be particular about the server.
    let mut stolen = AccessFile::read(&cluster.path("stolen.access")).unwrap();
    stolen.ca = ca_of(&cluster, "ann.access");
    stolen.write(&cluster.path("stolen.access")).unwrap();
    assert_has(&cluster.fails("--access stolen.access jobs"), "refused our certificate");
    let audit = cluster.ok("events --admin --after 0");
    assert_has(&audit, "for the user ann to the new CA");
    assert!(!audit.contains("for the user bob to the new CA"), "{audit}");

    let second = start_job(&cluster, "second");
    cluster.ok("access replace-ca");
    retire(&cluster);
    cluster.crash_and_restart();
    finish_job(&cluster, "first", job);
    finish_job(&cluster, "second", second);
    assert_eq!(cluster.json("cluster")["id"], id);
}

#[test]
fn a_host_that_is_away_holds_the_retirement_up_and_moves_when_it_returns() {
    let cluster = Cluster::without_workers("");
    let mut worker = cluster.worker("w", "--cpus 1");
    let id = cluster.submit("--no-requeue", &gate("go"));
    cluster.wait_for_state(id, "running");
    worker.signal(Signal::KILL);
    worker.wait();
    cluster.ok("access replace-ca");
    assert_has(&cluster.fails("access retire-ca"), "1 host(s) are not connected under the new CA");
    let _worker = cluster.worker("w", "--cpus 1");
    retire(&cluster);
    cluster.touch("go");
    cluster.done(id);
}

#[test]
fn tokens_end_with_their_ca() {
    let cluster = Cluster::without_workers(WITH_API);
    let status = |api: &Api| api.request("/v1/jobs", &[]).status;
    let admins = cluster.api();
    let anns = admins.with_token("--name ann");
    cluster.ok("access replace-ca");
    let new = admins.with_token("--name ann");
    assert_eq!([&admins, &anns, &new].map(status), [401, 200, 200]);
    until("the API server has moved", || {
        cluster.ok("events --admin --after 0").contains("apiserver")
    });
    retire(&cluster);
    until("the API server is back", || status(&new) == 200);
    assert_eq!(status(&anns), 401);
}

#[test]
fn three_controllers_take_up_the_new_ca_and_keep_it_through_restarts() {
    let mut group = Group::start("");
    let _workers = ["a", "b"].map(|name| group.worker(name, "--cpus 1"));
    let job = start_job(&group, "go");
    let follower = *TRIO.iter().find(|name| **name != group.leader()).unwrap();
    group.stop(follower, Signal::KILL);
    until("the follower is missed", || {
        group.candidates().iter().any(|it| it["role"] == "unreachable")
    });
    assert_has(&group.fails("access replace-ca"), "bring it back or remove it first");
    group.launch(follower);
    group.wait_until_level(3);

    assert_has(&group.run("access replace-ca").stderr, "has ended; each controller has a new");
    let old = ca_of(&group, "state/admin.access");
    let admin = format!("{follower}.state/admin.access");
    until("the follower has the new CA", || ca_of(&group, &admin) != old);
    copy(&group, &admin, "state/admin.access");
    let leader = group.kill_leader();
    group.launch(&leader);
    group.wait_until_level(3);
    retire(&group);
    for name in TRIO {
        group.stop(name, Signal::KILL);
        group.launch(name);
        group.wait_until_level(3);
    }
    finish_job(&group, "go", job);
}
