//! Nothing that was acknowledged is lost, and nothing runs twice, whatever befalls the controller.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use rustix::process::Signal;
use xce_model::JobId;
use xce_model::job::{Environment, JobOption, JobSpec};
use xce_protocol::message::{JobSub, Reply, Request, RequestKey};

use crate::harness::{Cluster, Ran, RawLink, assert_has, gate, until};

fn all_ids(cluster: &Cluster) -> Vec<u64> {
    cluster.rows("jobs --all").iter().map(|job| job["id"].as_u64().unwrap()).collect()
}

#[test]
fn every_id_that_was_returned_survives_kill_9_and_none_is_used_again() {
    let mut cluster = Cluster::without_workers("");
    let (stop, count) = (AtomicBool::new(false), AtomicUsize::new(0));
    let submitters: Vec<_> =
        (0..3).map(|_| cluster.xcectl("submit --connect-timeout 60s -- true")).collect();
    let mut returned: Vec<u64> = std::thread::scope(|scope| {
        let submit_on = |mut command| {
            let mut ids = Vec::<u64>::new();
            while !stop.load(Ordering::Relaxed) {
                ids.push(Ran::of(&mut command).ok().trim().parse().unwrap());
                count.fetch_add(1, Ordering::Relaxed);
            }
            ids
        };
        let threads: Vec<_> =
            submitters.into_iter().map(|command| scope.spawn(move || submit_on(command))).collect();
        for _ in 0..6 {
            let goal = count.load(Ordering::Relaxed) + 20;
            until("more jobs are in", || count.load(Ordering::Relaxed) >= goal);
            cluster.crash_and_restart();
        }
        stop.store(true, Ordering::Relaxed);
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    returned.sort_unstable();
    // Equal lists also show that no submit which was cut off and sent again made two jobs.
    assert_eq!(all_ids(&cluster), returned);
}

#[test]
fn ten_racing_retries_of_a_lost_reply_make_one_job() {
    let mut cluster = Cluster::without_workers("");
    let mut job = JobSpec::command(["true"]).unwrap();
    job.options.set(JobOption::Cwd("/".into()));
    let key = RequestKey { session: 7, sequence: 1, oldest_open: 1 };
    let request = Request::JobSub(JobSub {
        key,
        environment: Environment::default(),
        jobs: vec![job],
        dry_run: false,
    });

    RawLink::greeted(&cluster.admin_access()).send(&request);
    for _ in 0..2 {
        let mut retries: Vec<_> =
            (0..10).map(|_| RawLink::greeted(&cluster.admin_access())).collect();
        retries.iter_mut().for_each(|link| link.send(&request));
        for mut link in retries {
            let Ok(Ok(Reply::Submitted(submitted))) = link.answer() else {
                panic!("the retry was refused")
            };
            assert_eq!(submitted.ids, [JobId(1)]);
        }
        cluster.crash_and_restart();
    }
    assert_eq!(all_ids(&cluster), [1]);
}

#[test]
fn a_key_names_one_request_of_one_user() {
    let mut cluster = Cluster::with_cpus(1, "");
    let ids: BTreeSet<_> = std::thread::scope(|scope| {
        let racers: Vec<_> =
            (0..10).map(|_| scope.spawn(|| cluster.submit("--key k", "echo >> runs"))).collect();
        racers.into_iter().map(|racer| racer.join().unwrap()).collect()
    });
    assert_eq!(ids, BTreeSet::from([1]));
    cluster.done(1);
    cluster.crash_and_restart();
    assert_eq!(cluster.submit("--key k", "echo >> runs"), 1);
    assert_has(
        &cluster.fails("submit --key k -- false"),
        "belongs to job 1, which was another request",
    );
    assert_eq!(cluster.submit(&format!("{} --key k --hold", cluster.as_user("ann")), "false"), 2);
    assert_eq!(cluster.lines("runs").len(), 1);
}

#[test]
fn a_job_that_ends_while_the_controller_is_long_away_is_recorded_once() {
    let mut cluster =
        Cluster::without_workers("heartbeat_interval = '500ms'\nhost_lost_after = '1s'");
    let _worker = cluster.worker("n1", "");
    let id = cluster.submit("", "echo started >> runs; sleep 5; echo ended >> runs; exit 7");
    cluster.wait_for_lines("runs", 1);
    let mut waiter = cluster.daemon("xcectl", &format!("wait --connect-timeout 90s {id}"));
    cluster.stop_controller(Signal::TERM);
    cluster.wait_for_lines("runs", 2);
    cluster.start_controller();

    let job = cluster.ended(id);
    assert_eq!((&job["exit_code"], &job["attempt"]), (&7.into(), &1.into()), "{job:#}");
    assert_eq!(waiter.wait().code(), Some(1));
    assert_eq!(cluster.lines("runs"), ["started", "ended"]);
}

#[test]
fn an_array_on_two_workers_runs_each_element_once_through_crashes() {
    let mut cluster = Cluster::with_cpus(2, "");
    let _second = cluster.worker("n2", "--cpus 2");
    let follower = cluster.daemon("xcectl", "events -f --after 0 --json");
    let id = cluster.submit("--array 1-3000 --stdout none", "echo $XCE_ARRAY_INDEX >> runs");
    for progress in [300, 900, 1500, 2100] {
        cluster.wait_for_lines("runs", progress);
        cluster.crash_and_restart();
    }
    let job = cluster.done(id);
    let mut runs: Vec<u32> =
        cluster.lines("runs").iter().map(|line| line.parse().unwrap()).collect();
    runs.sort_unstable();
    assert_eq!(runs, Vec::from_iter(1..=3000));
    assert_eq!(
        (job["hosts"].as_array().unwrap().len(), &job["attempt"]),
        (2, &1.into()),
        "{job:#}"
    );

    // The follower has had every event once, in order.
    until("the follower has caught up", || follower.log().contains("all 3000 elements"));
    let log = follower.log();
    let events =
        log.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    let numbers: Vec<_> = events.map(|event| event["sequence"].as_u64().unwrap()).collect();
    assert!(numbers.len() > 6000 && numbers.iter().copied().eq(1..=numbers.len() as u64));
}

#[test]
fn a_restart_loads_the_snapshot_and_then_the_log() {
    let mut cluster = Cluster::with_cpus(1, "");
    let finished = cluster.submit("", "exit 5");
    cluster.ended(finished);
    let running = cluster.submit("", &gate("go"));
    // Large enough to bring on a snapshot, and so to let the log drop its beginning.
    cluster.write("large.sh", format!("true\n{}", "# padding\n".repeat(300_000)));
    (0..2).for_each(|_| drop(cluster.ok("submit --hold large.sh")));
    until("a snapshot is written", || {
        cluster.path("state/snapshot").metadata().unwrap().len() > 1 << 20
    });
    let last = cluster.submit("--array 1-1000000 --hold", "true");
    cluster.wait_for_state(running, "running");
    let before = cluster.json("jobs --all");

    cluster.crash_and_restart();
    let summary = |jobs: &serde_json::Value| {
        let fields = |job: &serde_json::Value| {
            ["id", "state", "exit_code", "counts", "submitted_at"].map(|f| job[f].clone())
        };
        jobs.as_array().unwrap().iter().map(fields).collect::<Vec<_>>()
    };
    assert_eq!(summary(&cluster.json("jobs --all")), summary(&before));
    assert_eq!(cluster.submit("--hold", "true"), last + 1);
    cluster.touch("go");
    assert_eq!(cluster.done(running)["attempt"], 1);
}

/// A killed controller with twenty jobs, named `job-01` and so on, that only its log knows.
fn crashed_with_a_log() -> Cluster {
    let mut cluster = Cluster::without_workers("");
    for number in 1..=20 {
        cluster.submit(&format!("--name job-{number:02}"), "true");
    }
    cluster.stop_controller(Signal::KILL);
    cluster
}

fn refusal(cluster: &Cluster) -> String {
    Ran::of(cluster.command("xced").args(["-c", "controller.conf", "--", "true"])).failed()
}

fn edit_file(cluster: &Cluster, name: &str, edit: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = std::fs::read(cluster.path(name)).unwrap();
    edit(&mut bytes);
    cluster.write(name, bytes);
}

fn position(bytes: &[u8], text: &str) -> usize {
    bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap()
}

/// Changes the entry that holds `job-10`, under a correct checksum or not. Returns its index.
fn rewrite_entry(cluster: &Cluster, fix_checksum: bool, edit: impl FnOnce(&mut Vec<u8>)) -> u64 {
    let log = rusqlite::Connection::open(cluster.path("state/log.db")).unwrap();
    let sql = "SELECT position, term, checksum, data FROM entries WHERE instr(data, CAST('job-10' AS BLOB))";
    let (index, term, mut checksum, mut data): (u64, u64, u32, Vec<u8>) =
        log.query_row(sql, [], |row| row.try_into()).unwrap();
    edit(&mut data);
    if fix_checksum {
        checksum =
            crc32fast::hash(&[&index.to_le_bytes()[..], &term.to_le_bytes(), &[0], &data].concat());
    }
    log.execute(
        "UPDATE entries SET checksum = ?, data = ? WHERE position = ?",
        (checksum, data, index),
    )
    .unwrap();
    index
}

#[test]
fn a_torn_tail_is_dropped_and_the_rest_recovered() {
    let mut cluster = crashed_with_a_log();
    edit_file(&cluster, "state/log.db-wal", |bytes| bytes.truncate(position(bytes, "job-20")));
    cluster.start_controller();
    assert_eq!(all_ids(&cluster), Vec::from_iter(1..=19));

    cluster.stop_controller(Signal::KILL);
    edit_file(&cluster, "state/log.db-wal", |bytes| bytes.extend([0x5a; 5000]));
    cluster.start_controller();
    assert_eq!(all_ids(&cluster).len(), 19);
}

#[test]
fn damage_in_the_middle_of_the_wal_is_refused_and_left_for_repair() {
    let mut cluster = crashed_with_a_log();
    let flip = |bytes: &mut Vec<u8>, at: usize| bytes[at] ^= 1;
    let at = position(&std::fs::read(cluster.path("state/log.db-wal")).unwrap(), "job-10");
    edit_file(&cluster, "state/log.db-wal", |bytes| flip(bytes, at));
    for _ in 0..2 {
        assert_has(&refusal(&cluster), "log.db-wal is damaged at entry 15");
    }
    edit_file(&cluster, "state/log.db-wal", |bytes| flip(bytes, at));
    cluster.start_controller();
    assert_eq!(all_ids(&cluster).len(), 20);
}

#[test]
fn a_damaged_entry_is_refused_by_its_index() {
    let cluster = crashed_with_a_log();
    let index = rewrite_entry(&cluster, false, |data| *data.last_mut().unwrap() ^= 1);
    assert_has(&refusal(&cluster), &format!("log.db: entry {index} is damaged"));
}

#[test]
fn an_entry_of_an_unknown_kind_or_version_is_refused() {
    // The format's version comes first, then the time in eleven bytes, the command's tag and
    // length, and the command's kind.
    for (at, cause) in [
        (0, "it has format version 200, and this release reads 2"),
        (14, "it is of an unknown kind"),
    ] {
        let cluster = crashed_with_a_log();
        let index = rewrite_entry(&cluster, true, |data| data[at] = 200);
        let message = refusal(&cluster);
        assert_has(&message, &format!("cannot read entry {index} of "));
        assert_has(&message, cause);
    }
}

#[test]
fn a_damaged_snapshot_is_refused() {
    let mut cluster = Cluster::without_workers("");
    cluster.submit("--name precious", "true");
    cluster.stop_controller(Signal::TERM);
    edit_file(&cluster, "state/snapshot", |bytes| {
        let at = position(bytes, "precious");
        bytes[at] ^= 1;
    });
    assert_has(&refusal(&cluster), "snapshot: it is damaged");
}
