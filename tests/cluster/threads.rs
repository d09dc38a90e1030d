//! A controller with as many threads as a large server gives it.

use std::collections::BTreeSet;

use xce_model::host::Offer;
use xce_model::job::{JobInfo, JobSpec, parse_option};

use crate::harness::{Cluster, RawLink, until};
use crate::scenario::client;

#[test]
fn several_event_loops_serve_as_one() {
    let mut cluster = Cluster::without_workers("vcpus = 16");
    let names = std::fs::read_dir(format!("/proc/{}/task", cluster.controller().pid())).unwrap();
    let names = names.filter_map(|it| std::fs::read_to_string(it.ok()?.path().join("comm")).ok());
    assert_eq!(names.filter(|name| name.starts_with("event-loop")).count(), 4);

    let _workers = ["n1", "n2", "n3", "n4", "n5"].map(|name| cluster.worker(name, "--cpus 1"));
    let job = cluster.submit("--nodes 5", "xcectl tasks -- sh -c 'echo $XCE_HOST >> hosts'");
    cluster.done(job);
    assert_eq!(BTreeSet::from_iter(cluster.lines("hosts")).len(), 5);

    // Connections go to the loops in turn, so each loop has two of these.
    cluster.as_user("ann");
    let mut links = [(); 8].map(|()| RawLink::greeted(&cluster.path("ann.access")));
    cluster.ok("access revoke ann.access");
    for link in &mut links {
        assert!(link.answer().unwrap().is_err_and(|fault| fault.text.contains("revoked")));
    }

    cluster.crash_and_restart();
    cluster.done(cluster.submit("--nodes 5", "true"));
}

#[test]
fn a_pass_on_the_scheduler_s_thread_fills_every_slot_once() {
    let cluster = Cluster::without_workers("heartbeat_interval = '60s'\nhost_lost_after = '1h'");
    cluster.ok("access issue --role worker -o workers.access");
    let (access, offer) = (cluster.path("workers.access"), Offer { cpus: 8, ..Offer::default() });
    let join = |number| RawLink::joined_with(&access, &format!("n{number}"), offer.clone());
    let _hosts = Vec::from_iter((0..250).map(join));

    let job = cluster.submit("--array 1-2001", "true");
    until("every slot is full", || cluster.job(job)["counts"]["running"] == 2000);
    assert!(cluster.rows("hosts").iter().all(|host| host["jobs"] == 8));

    let unlike = |seconds: u64| {
        let mut spec = JobSpec::command(["true"]).unwrap();
        spec.options.set(parse_option("time", Some(format!("{seconds}s").as_bytes())).unwrap());
        spec
    };
    let client = client(&cluster, "state/admin.access");
    let ids = client.submit((1..=900).map(unlike).collect()).wait().unwrap().ids;
    let listed = client.job_page(Default::default(), None, 1000).wait().unwrap().rows;
    let is_unexamined =
        |row: &&JobInfo| row.reason.as_ref().is_some_and(|it| it.code == "unexamined");
    assert_eq!(listed.iter().filter(is_unexamined).count(), 900 - 200_000 / 250);
    assert_eq!(client.why(ids[899].into()).wait().unwrap().1.reason.code, "resources");
}
