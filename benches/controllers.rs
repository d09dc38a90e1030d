//! Three real controllers at their default settings: how soon a lost leader is replaced, whether a
//! busy one is kept, and what a long history costs.

mod common;

use std::time::{Duration, Instant};

use common::harness::{Cluster, Group, free_address, memory_kib, until};
use common::load::under_load;
use common::{is_wanted, percentile, seconds, spread};
use rustix::process::Signal;
use xce_model::job::{JobOption, JobSpec};
use xce_protocol::message::{Filter, JobVerb};
use xceclient::Client;

const KILLS: usize = 30;
const SATURATED_FOR: Duration = Duration::from_secs(120);
const ROUND: usize = 100_000;
const BATCH: usize = 2000;

fn term(cluster: &Cluster) -> u64 {
    cluster.json("cluster")["term"].as_u64().unwrap()
}

/// SIGSTOP stands for a machine that dies, and so closes no connection.
fn failover(signal: Signal, what: &str) {
    let mut group = Group::start("");
    let _worker = group.worker("n1", "--cpus 2");
    let mut running = std::mem::take(&mut group.running);
    let submit = || group.submit("--stdout none", "echo $XCE_JOB_ID >> runs");
    let (mut ids, mut times) = (Vec::new(), Vec::new());
    let paced = || {
        std::thread::sleep(Duration::from_millis(20));
        submit()
    };
    let (more, ()) = under_load(paced, || {
        for _ in 0..KILLS {
            // At any point between two heartbeats.
            std::thread::sleep(Duration::from_millis(fastrand::u64(200..400)));
            let leader = group.leader();
            times.push(seconds(|| {
                running[&leader].signal(signal);
                ids.push(submit());
            }));
            drop(running.remove(&leader));
            running.insert(leader.clone(), group.spawn_controller(&leader, "group.conf"));
            group.wait_until_level(3);
        }
    });
    ids.extend(more);
    ids.sort_unstable();
    until("all jobs have ended", || group.rows("jobs --state pending,running").is_empty());
    let mut runs: Vec<u64> = group.lines("runs").iter().map(|line| line.parse().unwrap()).collect();
    runs.sort_unstable();
    assert_eq!(runs, ids);
    println!(
        "{what} of the leader to the next acknowledged submit, {KILLS} times: {} s; {} jobs, each run once",
        spread(&times, 2),
        ids.len()
    );
}

fn saturation() {
    let group = Group::start("");
    let cores = std::thread::available_parallelism().unwrap().get();
    let _worker = group.worker("n1", &format!("--cpus {}", cores * 3));
    group.submit(&format!("--array 1-{} --stdout none", cores * 2), "while :; do :; done");
    let (first, started, mut tasks) = (term(&group), Instant::now(), 0);
    while started.elapsed() < SATURATED_FOR {
        group.ok("submit --wait --array 1-500 --stdout none -- /bin/true");
        tasks += 500;
    }
    let elections = term(&group) - first;
    println!(
        "{elections} elections in {SATURATED_FOR:?} of two busy loops a core, and {tasks} tasks"
    );
}

fn submit_held(client: &Client, count: usize, name: &str) -> Vec<xce_model::JobRef> {
    let mut spec = JobSpec::command(["/bin/true"]).unwrap();
    spec.options.extend([JobOption::Hold, JobOption::Name(name.into())]);
    let batch = |_| client.submit(vec![spec.clone(); BATCH]).wait().unwrap().ids;
    (0..count / BATCH).flat_map(batch).map(Into::into).collect()
}

fn kept_jobs(cluster: &Cluster) -> usize {
    let history = rusqlite::Connection::open(cluster.path("state/history.db")).unwrap();
    history.query_row("SELECT sum(elements) FROM kept_by_user", [], |row| row.get(0)).unwrap()
}

fn rounds(cluster: &mut Cluster, client: &Client) {
    for round in 1..=10 {
        for jobs in submit_held(client, ROUND, &format!("round-{round}")).chunks(BATCH) {
            client.control(JobVerb::Cancel, jobs.into(), Vec::new()).wait().unwrap();
        }
        until("ended jobs have left memory", || cluster.rows("jobs --limit 10001").len() <= 10_000);
        let memory = memory_kib(cluster.controller().pid(), "VmRSS") >> 10;
        assert!(!cluster.controller().log().contains("disconnected"), "a heartbeat was missed");
        let [log, history] = ["state/log.db", "state/history.db"]
            .map(|name| cluster.path(name).metadata().unwrap().len() >> 20);
        cluster.stop_controller(Signal::KILL);
        let restart = seconds(|| cluster.start_controller());
        println!(
            "round {round}: {memory} MiB resident, log {log} MiB, history {history} MiB, restart {restart:.2} s"
        );
    }
}

fn history() {
    let mut cluster = Cluster::without_workers("");
    let _worker = cluster.worker("n1", "--cpus 1");
    let client = common::client(&cluster);
    rounds(&mut cluster, &client);
    for filter in [
        "",
        "--name round-1",
        "--user nobody",
        "--state failed",
        "--state cancelled --queue normal",
    ] {
        let page =
            |_| 1000.0 * seconds(|| drop(cluster.ok(&format!("jobs --all --limit 1000 {filter}"))));
        println!(
            "xcectl jobs --all --limit 1000 {filter}: {} ms",
            spread(&Vec::from_iter((0..5).map(page)), 0)
        );
    }

    let group = Group::around(cluster);
    let (first, mut running) = (term(&group), Vec::new());
    let report = |what: &str, work: &mut dyn FnMut()| {
        let probe = || {
            std::thread::sleep(Duration::from_millis(20));
            1000.0
                * seconds(|| {
                    client
                        .control_queue("normal".into(), xce_protocol::message::QueueVerb::Open)
                        .wait()
                        .unwrap()
                })
        };
        let (waits, time) = under_load(probe, || seconds(work));
        let [usual, worst] = [0.5, 1.0].map(|share| percentile(&waits, share));
        println!(
            "{what}: {time:.1} s; a change meanwhile took {usual:.0} ms, and at worst {worst:.0} ms"
        );
    };
    report("two new controllers catch up with a million", &mut || {
        for name in ["c2", "c3"] {
            group.ok(&format!(
                "controller add {name} {} -o state/{name}.access --force",
                free_address()
            ));
            running.push(group.spawn_controller(name, "group.conf"));
        }
        until("they vote", || {
            group.candidates().iter().filter(|row| row["role"] == "follower").count() == 2
        });
    });
    report("listing a million", &mut || {
        let pages = client.jobs(Filter { all: true, ..Filter::default() });
        assert_eq!(pages.map(|page| page.unwrap().len()).sum::<usize>(), 10 * ROUND);
    });
    report("submitting a million", &mut || drop(submit_held(&client, 10 * ROUND, "last")));
    report("cancelling a million", &mut || drop(group.ok("cancel --name last")));
    report("purging two million", &mut || {
        group.configure("[history]\nmax_jobs = 1000");
        group.ok("reload");
        while kept_jobs(&group) > 1000 {
            std::thread::sleep(Duration::from_millis(100));
        }
    });
    let missed = group.controller().log().matches("disconnected").count();
    println!("meanwhile: {} elections, {missed} missed heartbeats", term(&group) - first);
}

fn main() {
    if is_wanted("failover") {
        failover(Signal::KILL, "kill -9");
        failover(Signal::STOP, "SIGSTOP");
    }
    if is_wanted("history") {
        history();
    }
    if is_wanted("saturation") {
        saturation();
    }
}
