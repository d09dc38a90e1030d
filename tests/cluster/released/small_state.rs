//! The state folder and backup in `state-1.tar.gz`. They are small, and open without root or
//! namespaces, so these tests run on machines that skip the others.

use serde_json::{Value, json};

use super::archive::unpack;
use super::{assert_no_differences, differences};
use crate::harness::{Cluster, Ran, assert_has, needs_root};
use crate::scenario::activate_queues;

const SETTINGS: &str = "[history]\nmax_age = '3650d'\n[[queue]]\nname = 'normal'\n[[queue]]\nname = 'shut'\n\
                        [[resource]]\nname = 'licence'\ncount = 1\n";
const NO_WORKER: &str = "[local_worker]\nenabled = false";
const LISTINGS: [&str; 4] = ["jobs --all --elements", "show 2", "queues", "resources"];

#[track_caller]
fn assert_keeps(now: &Value, then: &Value) {
    assert_no_differences(&differences(now, then, ""));
}

fn open_state(from_backup: bool) -> Cluster {
    let mut cluster = Cluster::unstarted(&format!("{SETTINGS}{NO_WORKER}"));
    unpack(&cluster, "state-1.tar.gz");
    // It holds the port of that day, which another test may be about to use.
    std::fs::remove_file(cluster.admin_access()).unwrap();
    let mut said = String::new();
    if from_backup {
        std::fs::remove_dir_all(cluster.path("state")).unwrap();
        said = Ran::of(cluster.command("xced").args([
            "restore",
            "all.backup",
            "--state-dir",
            "state",
        ]))
        .ok();
    }
    cluster.start_controller();
    activate_queues(&cluster, &said);
    let addresses_in = |name: &str| {
        cluster.lines(name).into_iter().find(|line| line.starts_with("controllers = ")).unwrap()
    };
    for name in ["kept.access", "revoked.access"] {
        let (old, new) = (addresses_in(name), addresses_in("state/admin.access"));
        cluster.write(name, cluster.read(name).replace(&old, &new));
    }
    assert_has(&cluster.fails("--access revoked.access jobs"), "was revoked");

    let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    let listings = LISTINGS.map(|it| cluster.json(&format!("--access kept.access {it}")));
    assert_keeps(&json!(listings), &parse(&cluster.read("listings.json")));
    let (now, then) = (cluster.ok("events --json --after 0"), cluster.lines("events.json"));
    assert!(now.lines().count() > then.len());
    now.lines().zip(then).for_each(|(now, then)| assert_keeps(&parse(now), &parse(&then)));
    assert!(cluster.submit("--hold", "true") > 4);
    cluster
}

#[test]
fn a_small_state_folder_and_its_backup_open() {
    open_state(false);
    open_state(true);
}

#[test]
fn the_jobs_of_a_small_state_folder_and_of_its_backup_run() {
    needs_root();
    for from_backup in [false, true] {
        let cluster = open_state(from_backup);
        let _worker = cluster.worker("n1", "--cpus 2");
        cluster.ok("release 3");
        cluster.done(4);
    }
}
