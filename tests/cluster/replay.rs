//! `xcectl replay`, on traces small enough to work out by hand.

use crate::harness::{Cluster, assert_has};

/// A job is its submit time, run time, CPUs, requested time and user. Ids count from 1.
fn trace(jobs: &[[i64; 5]]) -> String {
    let line = |(id, [submit, run, cpus, limit, user]): (u32, &[i64; 5])| {
        format!("{id} {submit} -1 {run} {cpus} -1 -1 {cpus} {limit} -1 1 {user} 1 -1 -1 -1 -1 -1\n")
    };
    (1..).zip(jobs).map(line).collect()
}

/// No controller runs, and there is no access file.
fn folder_with(trace: &str) -> Cluster {
    let folder = Cluster::unstarted("");
    folder.write("t.swf", trace);
    folder
}

#[track_caller]
fn starts(jobs: &[[i64; 5]], options: &str) -> Vec<u32> {
    let folder = folder_with(&trace(jobs));
    folder.ok(&format!("replay t.swf --csv runs.csv {options}"));
    let start = |row: &String| row.split(',').nth(2).unwrap().parse().unwrap();
    folder.lines("runs.csv")[1..].iter().map(start).collect()
}

const A_GAP: [[i64; 5]; 3] = [[0, 100, 1, 100, 1], [10, 100, 2, 100, 1], [20, 50, 1, 60, 1]];

#[test]
fn it_reports_wait_slowdown_and_utilisation() {
    let odd_ones = [[30, -1, 1, 60, 1], [40, 10, 3, 60, 1]];
    let folder =
        folder_with(&format!("; MaxProcs: 2\n{}", trace(&[&A_GAP[..], &odd_ones].concat())));
    let report = folder.json("replay t.swf --csv runs.csv");
    assert_eq!(
        folder.lines("runs.csv"),
        ["id,submit,start,end,cpus", "1,0,0,100,1", "2,10,100,200,2", "3,20,20,70,1"]
    );
    assert_eq!(report["policy"], "backfill");
    for (field, expected) in [
        ("cpus", 2.0),
        ("jobs", 3.0),
        ("skipped", 1.0),
        ("too_large", 1.0),
        ("mean_wait", 30.0),
        ("longest_wait", 90.0),
        ("mean_slowdown", 1.3),
        ("utilisation", 0.875),
    ] {
        assert!((report[field].as_f64().unwrap() - expected).abs() < 1e-9, "{field}: {report}");
    }
    let sheet = folder.ok("replay t.swf");
    ["1m30s", "1.30", "87.5%"].iter().for_each(|figure| assert_has(&sheet, figure));
}

#[test]
fn the_policy_and_the_size_decide_the_starts() {
    assert_eq!(starts(&A_GAP, "--cpus 2 --policy fifo"), [0, 100, 200]);
    assert_eq!(starts(&A_GAP, "--cpus 2 --policy backfill"), [0, 100, 20]);
    assert_eq!(starts(&A_GAP, "--cpus 4 --policy fifo"), [0, 10, 20]);
}

#[test]
fn a_policy_knows_run_times_only_from_jobs_that_have_ended() {
    // The last would fit the gap, but only its requested time is known.
    let hidden = [A_GAP[0], A_GAP[1], [20, 5, 1, 500, 1]];
    assert_eq!(starts(&hidden, "--cpus 2"), [0, 100, 200]);

    // User 2's history is of short jobs, so theirs goes first, though it turns out the longer.
    let history = [[0, 500, 1, 900, 1], [0, 10, 1, 900, 2], [600, 100, 1, 900, 3]];
    let rivals = [[610, 20, 1, 900, 1], [620, 800, 1, 900, 2]];
    let jobs = [&history[..], &rivals].concat();
    assert_eq!(starts(&jobs, "--cpus 1 --policy responsive")[3..], [1500, 700]);
}

#[test]
fn bad_input_is_named() {
    let folder = folder_with(&trace(&A_GAP));
    folder.write("bad.swf", trace(&A_GAP) + "4 30 soon\n");
    folder.write("empty.swf", "; nothing\n");
    std::fs::File::create(folder.path("huge.swf")).unwrap().set_len(2 << 30).unwrap();
    for (arguments, code, complaint) in [
        ("bad.swf --cpus 2", 1, "bad.swf:4: a job has 18 fields"),
        ("empty.swf --cpus 2", 1, "empty.swf has no job"),
        ("huge.swf --cpus 2", 1, "at most 1G"),
        ("missing.swf --cpus 2", 1, "cannot read missing.swf"),
        ("t.swf --cpus 2 --csv missing/runs.csv", 1, "cannot write missing/runs.csv"),
        ("t.swf", 2, "give --cpus"),
        ("t.swf --cpus 0", 2, "--cpus"),
        ("t.swf --cpus 2 --policy random", 2, "fifo, backfill, responsive"),
    ] {
        let ran = folder.run(&format!("replay {arguments}"));
        assert_eq!(ran.code, Some(code), "{ran:#?}");
        assert_has(&ran.stderr, complaint);
    }
}
