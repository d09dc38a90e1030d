//! A cluster under load is upgraded, one program at a time, to the build of the next level.
//! `tests/next_level.py` makes that build, which has `--link-speed` and the host field `link_speed`.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::Signal;
use xce_protocol::codec::level::LEVEL;

use crate::harness::{Cluster, Daemon, Group, Ran, TRIO, assert_has, gate, until};

const WORKERS: [&str; 2] = ["a", "b"];

fn newer(program: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/next-level/quick").join(program);
    assert!(path.exists(), "`make test` builds the programs of the next level");
    path.display().to_string()
}

fn newer_client(cluster: &Cluster, arguments: &str) -> Ran {
    Ran::of(cluster.command(newer("xcectl")).args(shlex::split(arguments).unwrap()))
}

fn upgrade_controller(group: &mut BTreeMap<String, Daemon>, cluster: &Cluster, name: &str) {
    stop(group.remove(name).unwrap());
    let arguments = format!("-c group.conf --access state/{name}.access --state-dir {name}.state");
    let mut daemon = cluster.daemon(&newer("xced"), &arguments);
    daemon.wait_for_log("ready on");
    group.insert(name.into(), daemon);
    until("the controller is back with its new level", || {
        let mut rows =
            cluster.json("cluster")["candidates"].as_array().unwrap().clone().into_iter();
        rows.any(|row| row["name"] == name && row["level"] == LEVEL + 1)
    });
}

fn upgrade_worker(cluster: &Cluster, mut old: Daemon, name: &str, link_speed: u32) -> Daemon {
    // SIGHUP leaves the jobs running, for the next worker to adopt.
    old.signal(Signal::HUP);
    old.wait();
    cluster.write(&format!("{name}.conf"), format!("link_speed = {link_speed}"));
    let arguments = format!(
        "-c {name}.conf --access workers.access --name {name} --state-dir {name}.state --cpus 4"
    );
    let mut daemon = cluster.daemon(&newer("xce-worker"), &arguments);
    daemon.wait_for_log("joined");
    daemon
}

fn stop(mut daemon: Daemon) {
    daemon.signal(Signal::TERM);
    assert!(daemon.wait().success());
}

/// Submits small arrays with the older client, until told to stop. Returns their ids.
fn keep_busy(cluster: &Cluster, is_over: &AtomicBool) -> Vec<u64> {
    let mut ids = Vec::new();
    while !is_over.load(Ordering::Relaxed) {
        let script = "echo ${XCE_JOB_ID}_$XCE_ARRAY_INDEX >> starts";
        ids.push(cluster.submit("--array 1-8 --stdout none", script));
        if let [.., earlier, _, _] = ids[..] {
            cluster.done(earlier);
        }
    }
    ids
}

/// Ends the load even if the test fails, since the scope waits for its thread.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[test]
fn a_busy_cluster_is_upgraded_one_program_at_a_time() {
    let mut group = Group::start("");
    let (running, cluster) = (&mut group.running, &group.cluster);
    let [a, b] = WORKERS.map(|name| cluster.worker(name, "--cpus 4"));
    let long = WORKERS.map(|name| {
        let script = format!("echo $XCE_JOB_ID >> long-starts; {}", gate("over"));
        cluster.submit(&format!("--require host={name}"), &script)
    });
    cluster.wait_for_lines("long-starts", 2);
    let let_work_pass = || cluster.wait_for_lines("starts", cluster.lines("starts").len() + 16);
    let fast_job = "submit --link-speed 100 -- true";

    let is_over = AtomicBool::new(false);
    let (arrays, _workers) = std::thread::scope(|scope| {
        let (load, stopper) = (scope.spawn(|| keep_busy(cluster, &is_over)), SetOnDrop(&is_over));
        // This worker goes ahead of the controllers, so its new field means nothing to them yet.
        let a = upgrade_worker(cluster, a, "a", 10);
        for name in TRIO {
            assert_eq!(cluster.json("cluster")["level"], LEVEL);
            assert_has(&newer_client(cluster, fast_job).failed(), "level");
            upgrade_controller(running, cluster, name);
            let_work_pass();
        }
        assert_eq!(cluster.json("cluster")["level"], LEVEL + 1);
        let slow = newer_client(cluster, "run --link-speed 10 -- printenv XCE_HOST");
        assert_eq!(slow.ok(), "a\n");

        let fast: u64 = newer_client(cluster, fast_job).ok().trim().parse().unwrap();
        assert_eq!(cluster.job(fast)["state"], "pending");
        let on_b = newer_client(cluster, "submit --link-speed 1 --require host=b -- true").ok();
        assert_eq!(cluster.json(&format!("why {on_b}"))["reason"]["code"], "no_host_with_level");
        let b = upgrade_worker(cluster, b, "b", 100);
        assert_eq!(cluster.done(fast)["hosts"][0], "b");
        cluster.done(on_b.trim());
        let_work_pass();
        drop(stopper);
        (load.join().unwrap(), [a, b])
    });

    cluster.touch("over");
    for id in long {
        assert_eq!(cluster.done(id)["attempt"], 1);
    }
    assert_eq!(cluster.lines("long-starts").len(), 2);
    let mut expected = Vec::new();
    for id in arrays {
        cluster.done(id);
        expected.extend((1..=8).map(|index| format!("{id}_{index}")));
    }
    let mut starts = cluster.lines("starts");
    starts.sort();
    expected.sort();
    assert_eq!(starts, expected);

    // The older program can no longer read the log, and says so before it changes anything.
    stop(running.remove("c1").unwrap());
    let mut old = group.spawn_controller("c1", "group.conf");
    assert!(!old.wait().success());
    assert_has(&old.log(), &format!("the cluster is at level {}", LEVEL + 1));
}
