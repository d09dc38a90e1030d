//! Jobs that wait for other jobs, for a time, or for their own array.

use std::fmt::Display;

use xce_model::job::{JobOption, JobSpec};
use xce_protocol::message::JobVerb;

use crate::harness::{Cluster, assert_has, gate, until};
use crate::scenario::*;

#[track_caller]
fn assert_never_runs(cluster: &Cluster, id: impl Display) {
    let job = cluster.wait_for_state(id, "cancelled");
    assert!(job["reason"]["code"] == "dependency_failed" && job["attempt"] == 0, "{job:#}");
}

/// Checks what each kind of dependency makes of a job that succeeds and of one that fails.
fn check_conditions(cluster: &Cluster, [good, bad]: [u64; 2], meanwhile: impl FnOnce(&[u64])) {
    let cases = [
        ("ok", good, true),
        ("ok", bad, false),
        ("any", good, true),
        ("any", bad, true),
        ("fail", good, false),
        ("fail", bad, true),
    ];
    let ids = cases.map(|(kind, on, _)| quick(cluster, &format!("--after-{kind} {on}")));
    meanwhile(&ids);
    for (id, (.., runs)) in ids.into_iter().zip(cases) {
        if runs { drop(cluster.done(id)) } else { assert_never_runs(cluster, id) }
    }
}

#[test]
fn each_condition_waits_for_its_kind_of_end() {
    let cluster = Cluster::with_cpus(4, "");
    let parents = [0, 1].map(|code| script(&cluster, "", &format!("{}; exit {code}", gate("go"))));
    check_conditions(&cluster, parents, |ids| {
        ids.iter().for_each(|id| drop(waits(&cluster, id, "dependency")));
        let text = waits_because(&cluster, ids[0], "dependency");
        assert_eq!(text, format!("waits for job {} (--after-ok)", parents[0]));
        cluster.touch("go");
    });
}

#[test]
fn a_job_waits_for_all_that_it_names_across_a_restart() {
    let mut cluster = Cluster::with_cpus(4, "");
    let [first, second] = [(); 2].map(|()| running(&cluster, ""));
    let last = quick(&cluster, &format!("--after-ok {first},{second}"));
    finish(&cluster, first);
    cluster.crash_and_restart();
    assert_eq!(waits(&cluster, last, "dependency")["facts"]["jobs"], serde_json::json!([second]));
    finish(&cluster, second);
    cluster.done(last);
}

#[test]
fn a_failure_in_a_diamond_ends_its_descendants_with_that_cause() {
    let cluster = Cluster::with_cpus(4, "");
    let top = running(&cluster, "");
    let left = script(&cluster, &format!("--after-ok {top}"), "exit 3");
    let right = lasting(&cluster, &format!("--after-ok {top}"));
    let bottom = quick(&cluster, &format!("--after-ok {left},{right}"));
    let tail = quick(&cluster, &format!("--after-ok {bottom}"));
    let cleanup = quick(&cluster, &format!("--after-any {tail}"));
    finish(&cluster, top);
    for (id, cause) in [(bottom, left), (tail, bottom)] {
        assert_never_runs(&cluster, id);
        assert_has(&cluster.ok(&format!("why {id}")), &format!("--after-ok {cause}"));
    }
    cluster.done(cleanup);
    finish(&cluster, right);
}

#[test]
fn arrays_pair_off_element_by_element() {
    let cluster = Cluster::with_cpus(4, "");
    let by_index = format!("case $XCE_ARRAY_INDEX in 2) exit 1;; 3) {};; esac", gate("go"));
    let first = script(&cluster, "--array 1-3", &by_index);
    let second = quick(&cluster, &format!("--array 1-3 --after-each {first}"));
    cluster.done(format!("{second}_1"));
    assert_never_runs(&cluster, format!("{second}_2"));
    cluster.done(quick(&cluster, &format!("--after-ok {first}_1")));
    waits(&cluster, format!("{second}_3"), "dependency");
    cluster.touch("go");
    cluster.done(format!("{second}_3"));
    let unpaired = cluster.fails(&format!("submit --array 1-4 --after-each {first} -- true"));
    assert_has(&unpaired, "no element 4");
}

#[test]
fn after_post_needs_the_post_exec_to_succeed() {
    let cluster = Cluster::with_cpus(4, "");
    let slow = quick(&cluster, &format!("--post-exec 'echo >began; {}; echo >ended'", gate("go")));
    let after = script(&cluster, &format!("--after-post {slow}"), "test -e ended");
    cluster.wait_for_lines("began", 1);
    waits(&cluster, after, "dependency");
    cluster.touch("go");
    cluster.done(after);

    let spoilt = quick(&cluster, "--post-exec false");
    assert_never_runs(&cluster, quick(&cluster, &format!("--after-post {spoilt}")));
    cluster.done(quick(&cluster, &format!("--after-ok {spoilt}")));
}

#[test]
fn an_unknown_job_or_element_is_refused() {
    let cluster = Cluster::without_workers("");
    let array = quick(&cluster, "--array 1-3");
    for on in ["999".into(), (array + 1).to_string(), format!("{array}_4")] {
        assert_has(&cluster.fails(&format!("submit --after-any {on} -- true")), "no ");
    }
    assert_eq!(cluster.rows("jobs --all").len(), 1);
}

/// Ends so many jobs that all which ended earlier leave the controller's memory.
fn push_into_history(cluster: &Cluster, old_name: &str) {
    let client = client(cluster, "state/admin.access");
    let mut filler = JobSpec::command(["true"]).unwrap();
    filler.options.set(JobOption::Hold);
    let ids = client.submit(vec![filler; 10_000]).wait().unwrap().ids;
    let jobs = ids.into_iter().map(Into::into).collect();
    assert_eq!(client.control(JobVerb::Cancel, jobs, Vec::new()).wait().unwrap().affected, 10_000);
    until("the old jobs are evicted", || {
        cluster.rows(&format!("jobs --name {old_name}")).is_empty()
    });
}

#[test]
fn jobs_that_are_long_finished_can_be_depended_on_and_requeued() {
    let cluster = Cluster::with_cpus(4, "");
    let good = cluster.submit("--name old", "true");
    let bad = cluster.submit(
        &format!("--name old --env WORD=kept --after-ok {good}"),
        "echo $WORD >>runs; test $XCE_ATTEMPT = 2",
    );
    let array = cluster.submit("--name old --array 1-2", "test $XCE_ARRAY_INDEX = 1");
    [good, bad, array].iter().for_each(|id| drop(cluster.ended(id)));
    push_into_history(&cluster, "old");

    check_conditions(&cluster, [good, bad], |_| ());
    let paired = quick(&cluster, &format!("--array 1-2 --after-each {array}"));
    cluster.done(format!("{paired}_1"));
    assert_never_runs(&cluster, format!("{paired}_2"));

    cluster.ok(&format!("requeue {bad}"));
    assert_eq!(cluster.done(bad)["attempt"], 2);
    assert_eq!(cluster.lines("runs"), ["kept", "kept"]);
    cluster.done(quick(&cluster, &format!("--after-ok {bad}")));
}

#[test]
fn a_job_begins_no_sooner_than_it_asked() {
    let cluster = Cluster::with_cpus(2, "");
    let later = quick(&cluster, "--begin +1h");
    let soon = cluster.done(quick(&cluster, "--begin +1s"));
    assert!(seconds(&soon["started_at"]) - seconds(&soon["submitted_at"]) > 0.99, "{soon:#}");
    let expected = seconds(&waits(&cluster, later, "begin")["expected_start"]);
    let delay = expected - seconds(&cluster.job(later)["submitted_at"]);
    assert!((delay - 3600.0).abs() < 1.0, "{delay}");
}

#[test]
fn a_throttle_bounds_an_array_s_running_elements() {
    let cluster = Cluster::with_cpus(8, "");
    let id = script(&cluster, "--array 1-5%2", &gate("go$XCE_ARRAY_INDEX"));
    for first in 1..=3 {
        cluster.wait_for_state(format!("{id}_{}", first + 1), "running");
        assert_eq!(waits(&cluster, format!("{id}_5"), "throttle")["facts"]["limit"], 2);
        assert_eq!(cluster.job(id)["counts"]["running"], 2);
        cluster.touch(&format!("go{first}"));
    }
    ["go4", "go5"].iter().for_each(|name| cluster.touch(name));
    cluster.done(id);
}

#[test]
fn the_next_job_of_a_chain_jumps_no_queue_and_no_hold() {
    let cluster = Cluster::with_cpus(1, "");
    let first = cluster.submit("", &gate("first"));
    let second = cluster.submit(&format!("--after-ok {first}"), "echo second >> order");
    let held = cluster.submit(&format!("--after-ok {second} --hold"), "echo held >> order");
    let large = cluster.submit(&format!("--after-ok {held} --cpus 2"), "true");
    cluster.submit("--priority 1", "echo urgent >> order");
    cluster.touch("first");
    cluster.done(second);
    assert_eq!(cluster.job(held)["state"], "held");
    cluster.ok(&format!("release {held}"));
    cluster.done(held);
    assert_eq!(cluster.lines("order"), ["urgent", "second", "held"]);
    assert_eq!(cluster.json(&format!("why {large}"))["reason"]["code"], "too_large");
}

#[test]
fn a_job_that_is_requeued_with_its_dependency_waits_for_it_again() {
    let cluster = Cluster::with_cpus(2, "");
    let first = lasting(&cluster, "");
    let second = quick(&cluster, &format!("--after-ok {first}"));
    finish(&cluster, first);
    cluster.done(second);
    std::fs::remove_file(cluster.path(format!("finish-{first}"))).unwrap();
    cluster.ok(&format!("requeue {second} {first}"));
    waits(&cluster, second, "dependency");
    finish(&cluster, first);
    assert_eq!(cluster.done(second)["attempt"], 2);
    cluster.ok(&format!("requeue {second}"));
    assert_eq!(cluster.done(second)["attempt"], 3);
}

#[test]
fn dependencies_that_would_fill_the_controllers_memory_are_refused() {
    let cluster = Cluster::without_workers("");
    let array = quick(&cluster, "--array 1-2000");
    let ids = Vec::from_iter((1..=2000).map(|index| format!("{array}_{index}"))).join(",");
    let refusal = cluster.fails(&format!("submit --array 1-19999999:2 --after-ok {ids} -- true"));
    assert_has(&refusal, "and the limit is 64M");
    quick(&cluster, &format!("--array 1-10000000 --after-ok {ids}"));
}

#[test]
fn a_dependant_that_has_not_started_waits_again_for_a_requeued_dependency() {
    let cluster = Cluster::with_cpus(2, "");
    let first = lasting(&cluster, "");
    let second = quick(&cluster, &format!("--hold --after-ok {first}"));
    finish(&cluster, first);
    cluster.done(first);
    std::fs::remove_file(cluster.path(format!("finish-{first}"))).unwrap();
    cluster.ok(&format!("requeue {first}"));
    cluster.ok(&format!("release {second}"));
    waits(&cluster, second, "dependency");
    finish(&cluster, first);
    cluster.done(second);
}
