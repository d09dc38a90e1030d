//! The verbs of job control, on jobs, arrays, elements and filters.

use std::time::{Duration, Instant};

use serde_json::json;
use xce_model::job::{JobSpec, parse_option};

use crate::harness::{Cluster, assert_has, gate, is_alive, until};
use crate::probes::{
    FOR_EVER, assert_waits, failed_with, of_attempts, pid_in, stat_field, wait_for_attempt,
};
use crate::scenario::client;

/// Waits until the array's elements are in these states, in order.
#[track_caller]
fn wait_for_elements(cluster: &Cluster, id: u64, states: &str) {
    until(&format!("the elements are {states}"), || {
        let elements = cluster.rows(&format!("jobs {id} --elements"));
        elements.iter().map(|element| element["state"].as_str().unwrap()).eq(states.split(' '))
    });
}

#[test]
fn hold_and_release_take_jobs_arrays_elements_and_filters() {
    let cluster = Cluster::without_workers("");
    let (job, array) =
        (cluster.submit("--name one", "true"), cluster.submit("--array 1-3", "true"));
    cluster.ok("hold --name one");
    cluster.ok(&format!("hold {array}_2"));
    wait_for_elements(&cluster, array, "pending held pending");
    cluster.ok(&format!("hold {array}"));
    cluster.ok(&format!("release {array}_3"));

    let _worker = cluster.worker("a", "--cpus 4");
    wait_for_elements(&cluster, array, "held held done");
    assert_eq!(cluster.job(job)["state"], "held");
    cluster.ok(&format!("release {job}"));
    cluster.done(job);
    cluster.ok("release --state held");
    cluster.done(array);
}

#[test]
fn cancel_takes_jobs_arrays_elements_and_filters() {
    let cluster = Cluster::with_cpus(3, "");
    let kept = cluster.submit("--name kept", "exec sleep 1000");
    let array = cluster.submit("--name many --array 1-4", "exec sleep 1000");
    wait_for_elements(&cluster, array, "running running pending pending");
    cluster.ok(&format!("cancel {array}_3 {array}_1"));
    wait_for_elements(&cluster, array, "cancelled running cancelled running");
    let waiting = cluster.submit("--name many", "true");
    cluster.ok("cancel --name many --state pending");
    assert_eq!(cluster.ended(waiting)["state"], "cancelled");
    wait_for_elements(&cluster, array, "cancelled running cancelled running");
    cluster.ok("cancel --name many");
    assert_eq!(cluster.ended(array)["counts"]["cancelled"], 4);
    assert_eq!(cluster.job(kept)["state"], "running");
    cluster.fails("cancel --name none");
}

#[test]
fn a_filter_cancels_and_requeues_chains_that_span_pages() {
    let cluster = Cluster::without_workers("");
    let client = client(&cluster, "state/admin.access");
    for page in 0..3u64 {
        let job = |position: u64| {
            let mut spec = JobSpec::command(["true"]).unwrap();
            let earlier = page.checked_sub(1).map(|page| (page * 1000 + position).to_string());
            spec.options
                .extend(earlier.map(|id| parse_option("after-ok", Some(id.as_bytes())).unwrap()));
            spec
        };
        client.submit((1..=1000).map(job).collect()).wait().unwrap();
    }
    cluster.ok("cancel --name true");
    assert_eq!(cluster.json("cluster")["counts"]["pending"], 0);
    cluster.ok("requeue --name true --state cancelled");
    assert_eq!(cluster.json("cluster")["counts"]["pending"], 3000);
}

#[test]
fn holding_or_cancelling_a_fast_array_stops_it() {
    let cluster = Cluster::with_cpus(2, "");
    let id = cluster.submit("--array 1-100000 --stdout none", "echo >> ran");
    for (verb, state) in [("hold", "held"), ("cancel", "cancelled")] {
        cluster.wait_for_lines("ran", cluster.lines("ran").len() + 100);
        cluster.ok(&format!("{verb} {id}"));
        until("nothing waits or runs", || {
            let counts = &cluster.job(id)["counts"];
            counts["pending"] == 0 && counts["running"] == 0
        });
        let job = cluster.job(id);
        assert_eq!(job["state"], state);
        if verb == "hold" {
            assert_eq!(job["counts"]["done"], cluster.lines("ran").len());
            cluster.ok(&format!("release {id}"));
        }
    }
}

#[test]
fn suspend_stops_every_process_and_resume_continues_them() {
    let cluster = Cluster::with_cpus(2, "");
    let script = "(setsid sh -c 'echo $$ > stray$XCE_ARRAY_INDEX; exec sleep 1000' &)
        echo $$ > main$XCE_ARRAY_INDEX; exec sleep 1000";
    let id = cluster.submit("--name pair --array 1-2", script);
    let pids = ["main1", "stray1", "main2", "stray2"].map(|file| pid_in(&cluster, file));
    let is_frozen = cluster.host("local")["containment"] == "cgroup";
    for (command, states, processes) in [
        (format!("suspend {id}_2"), "running suspended", "SSTT"),
        ("suspend --name pair".into(), "suspended suspended", "TTTT"),
        (format!("resume {id}_1"), "running suspended", "SSTT"),
        ("resume --state suspended".into(), "running running", "SSSS"),
        (format!("suspend {id}"), "suspended suspended", "TTTT"),
    ] {
        cluster.ok(&command);
        wait_for_elements(&cluster, id, states);
        until(processes, || is_frozen || pids.map(|pid| stat_field(pid, 3)).concat() == processes);
    }
    cluster.ok(&format!("cancel {id}"));
    assert_eq!(
        [1, 2].map(|index| cluster.ended(format!("{id}_{index}"))["signal"].clone()),
        [15, 15]
    );
    assert_eq!(pids.map(is_alive), [false; 4]);
}

#[test]
fn suspended_time_does_not_count_against_the_limit() {
    let cluster = Cluster::with_cpus(2, "");
    // It suspends itself, so that no delay of the test's uses its time up.
    let script = format!("xcectl suspend $XCE_JOB_ID; {}", gate("go"));
    let id = cluster.submit("--time 4s", &script);
    cluster.wait_for_state(id, "suspended");
    let since = Instant::now();
    failed_with(&cluster, cluster.submit("--time 4s", "exec sleep 1000"), "time_limit");
    assert!(since.elapsed() >= Duration::from_secs(4));

    cluster.touch("go");
    cluster.ok(&format!("resume {id}"));
    assert!(cluster.done(id)["attempts"][0]["run_time"].as_f64().unwrap() < 4.0);
}

#[test]
fn a_signal_reaches_all_of_a_job_or_only_its_first_process() {
    let cluster = Cluster::with_cpus(2, "");
    let listen = r#"for name in USR1 USR2 HUP; do
            trap "echo $name $1 $XCE_ARRAY_INDEX >> heard" $name
        done; echo >> ready"#;
    cluster.write("listen", format!("{listen}; {FOR_EVER}"));
    let id = cluster.submit("--name pair --array 1-2", "sh listen child & exec sh listen main");
    cluster.wait_for_lines("ready", 4);
    for (command, expected) in [
        (format!("signal USR1 {id}_2"), ["USR1 child 2", "USR1 main 2"]),
        (format!("signal --main SIGUSR2 {id}"), ["USR2 main 1", "USR2 main 2"]),
        ("signal --main 1 --name pair".into(), ["HUP main 1", "HUP main 2"]),
    ] {
        cluster.touch("heard");
        cluster.ok(&command);
        let mut heard = cluster.wait_for_lines("heard", 2);
        heard.sort();
        assert_eq!(heard, expected);
    }
    cluster.ok(&format!("signal KILL {id}_1"));
    assert_eq!(failed_with(&cluster, format!("{id}_1"), "signal")["signal"], 9);
}

#[test]
fn requeue_runs_a_running_or_ended_job_again() {
    let cluster = Cluster::with_cpus(1, "");
    let id =
        cluster.submit("--name again", &format!("echo $XCE_ATTEMPT; echo >> ran; {}", gate("go")));
    cluster.wait_for_lines("ran", 1);
    cluster.ok("requeue --name again");
    wait_for_attempt(&cluster, id, 2);
    cluster.touch("go");
    cluster.done(id);
    cluster.ok(&format!("requeue {id}"));
    assert_eq!(of_attempts(&cluster.done(id), "/reason/code"), json!(["requeued", "exit", "exit"]));
    let why = format!("xce: job {id} was ended on local: it was requeued");
    assert_eq!(cluster.ok(&format!("logs {id}")), format!("1\n{why}\n2\n3\n"));
}

#[test]
fn requeue_picks_among_an_arrays_elements() {
    let cluster = Cluster::with_cpus(1, "");
    let id = cluster.submit("--array 1-3", "test $XCE_ARRAY_INDEX$XCE_ATTEMPT != 21");
    let attempts =
        || [1, 2, 3].map(|index| cluster.job(format!("{id}_{index}"))["attempt"].clone());
    assert_eq!(cluster.ended(id)["state"], "failed");
    for (which, expected) in [(" --state failed", [1, 2, 1]), ("_3", [1, 2, 2]), ("", [2, 3, 3])] {
        cluster.ok(&format!("requeue {id}{which}"));
        cluster.done(id);
        assert_eq!(attempts(), expected);
    }
}

#[test]
fn update_changes_jobs_arrays_elements_and_filters() {
    let cluster = Cluster::with_cpus(3, "");
    cluster.wait_for_host("local", "ok");
    let job = cluster.submit("--name wide --cpus 9", "test $XCE_CPUS = 2");
    let array = cluster.submit("--array 1-2 --cpus 9", "echo $XCE_ARRAY_INDEX $XCE_CPUS >> ran");
    cluster.ok("update --where-name wide --cpus 2 --name narrow");
    assert_eq!(cluster.done(job)["name"], "narrow");
    cluster.ok(&format!("update {array}_2 --cpus 3"));
    cluster.done(format!("{array}_2"));
    assert_waits(&cluster, format!("{array}_1"));
    cluster.ok(&format!("update {array} --cpus 1"));
    cluster.done(array);
    assert_eq!(cluster.lines("ran"), ["2 3", "1 1"]);
}

#[test]
fn an_update_of_an_array_leaves_an_elements_other_requirements() {
    let cluster = Cluster::with_cpus(2, "");
    let array = cluster.submit("--array 1-2 --hold", "true");
    cluster.ok(&format!("update {array}_1 --require rack=absent"));
    cluster.ok(&format!("update {array} --require room!=absent"));
    cluster.ok(&format!("release {array}"));
    cluster.done(format!("{array}_2"));
    assert_has(&cluster.ok(&format!("why {array}_1")), "rack=absent");
}

#[test]
fn a_running_job_can_be_given_more_time() {
    let cluster = Cluster::with_cpus(2, "");
    let id = cluster.submit("--time 3s", &gate("go"));
    cluster.wait_for_state(id, "running");
    cluster.ok(&format!("update {id} --time 1h"));
    failed_with(&cluster, cluster.submit("--time 3s", "exec sleep 1000"), "time_limit");
    cluster.touch("go");
    assert_eq!(cluster.done(id)["time_limit"], 3600);
}

#[test]
fn a_verb_that_does_not_fit_says_why_and_changes_nothing() {
    let cluster = Cluster::with_cpus(2, "");
    let done = cluster.submit("", "true");
    cluster.done(done);
    let [running, suspended] = [(); 2].map(|()| cluster.submit("", "exec sleep 1000"));
    cluster.wait_for_state(running, "running");
    cluster.wait_for_state(suspended, "running");
    cluster.ok(&format!("suspend {suspended}"));
    cluster.wait_for_state(suspended, "suspended");
    let (held, pending) = (cluster.submit("--hold", "true"), cluster.submit("--cpus 9", "true"));

    let apart_from_time = |id| {
        let mut job = cluster.job(id);
        job["goodput"].take();
        job
    };
    let all = || [done, running, suspended, held, pending].map(apart_from_time);
    let before = all();
    for (id, state, verbs) in [
        (pending, "pending", "release,suspend,resume,requeue,signal HUP"),
        (held, "held", "hold,suspend,resume,requeue,signal HUP"),
        (running, "running", "hold,release,resume,update --name new --cpus 2"),
        (suspended, "suspended", "hold,release,suspend"),
        (
            done,
            "done",
            "cancel,hold,release,suspend,resume,checkpoint,signal HUP,update --name new",
        ),
    ] {
        for verb in verbs.split(',') {
            assert_has(&cluster.fails(&format!("{verb} {id}")), &format!("job {id} is {state}, "));
        }
    }
    assert_has(&cluster.fails(&format!("checkpoint {running}")), "no --checkpoint-signal");
    assert_has(&cluster.fails(&format!("update {pending} --cwd /")), "submit it again");
    assert_has(&cluster.fails(&format!("cancel {running}_1")), "there is no job");
    assert_has(&cluster.fails("cancel 999"), "999");
    assert_eq!(all(), before);
}
