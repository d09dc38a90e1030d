//! Placing parallel jobs by the racks of their hosts.

use std::collections::BTreeSet;

use crate::harness::{Cluster, Daemon, assert_has};
use crate::scenario::{finish, lasting, quick, running, waits, waits_because};

/// Hosts of one CPU, each named after its rack and then its number.
fn site(names: &str) -> (Cluster, Vec<Daemon>) {
    let cluster = Cluster::without_workers("topology = ['rack']");
    let start = |name: &str| cluster.worker(name, &format!("--cpus 1 --label rack={}", &name[1..]));
    let workers = names.split(' ').map(start).collect();
    (cluster, workers)
}

fn racks_of(cluster: &Cluster, id: u64) -> String {
    let hosts = cluster.wait_for_state(id, "running")["hosts"].clone();
    let racks = hosts.as_array().unwrap().iter().map(|host| &host.as_str().unwrap()[1..]);
    String::from_iter(BTreeSet::from_iter(racks))
}

#[test]
fn a_job_spans_as_few_racks_as_it_can() {
    let (cluster, _workers) = site("1a 2b 3c 4b 5c 6c");
    for (options, racks) in
        [("--nodes 2", "b"), ("--nodes 3", "c"), ("--tasks 3", "c"), ("--nodes 5", "bc")]
    {
        let id = lasting(&cluster, options);
        assert_eq!(racks_of(&cluster, id), racks, "{options}");
        finish(&cluster, id);
    }
}

#[test]
fn within_waits_for_one_rack_reserves_it_and_says_why() {
    let (cluster, _workers) = site("1a 2a 3b 4b");
    let first = running(&cluster, "--require rack=a --time 9h");
    let second = running(&cluster, "--require rack=b --time 1h");
    let id = lasting(&cluster, "--nodes 2 --within rack");
    assert_has(&waits_because(&cluster, id, "resources"), "rack");
    cluster.done(quick(&cluster, "--require rack=a --time 5h"));
    waits(&cluster, quick(&cluster, "--require rack=b --time 5h"), "would_delay");
    finish(&cluster, second);
    assert_eq!(racks_of(&cluster, id), "b");
    finish(&cluster, first);
}

#[test]
fn within_is_refused_for_an_unknown_level_and_explained_if_no_rack_is_large_enough() {
    let (cluster, _workers) = site("1a 2b");
    assert_has(&cluster.fails("submit --nodes 2 --within zone -- true"), "rack");
    let id = quick(&cluster, "--nodes 2 --within rack");
    assert_has(cluster.json(&format!("why {id}"))["reason"]["text"].as_str().unwrap(), "rack");
}
