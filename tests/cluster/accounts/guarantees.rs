//! Guarantees are lent while idle, and taken back.

use serde_json::json;

use crate::harness::{Cluster, Daemon, assert_has, gate, until};
use crate::probes::{FOR_EVER, assert_waits, failed_with, of_attempts, wait_for_attempt};
use crate::scenario::{finish, lasting, quick, running, script, seconds, waits, waits_because};

/// Four GPUs, of which `owner` is guaranteed so many. `queue` holds the settings of the only queue.
fn site(guaranteed: u32, queue: &str) -> (Cluster, Daemon) {
    let accounts = format!(
        "{{ name = 'owner', guaranteed = {{ gpus = {guaranteed} }} }}, {{ name = 'other' }}"
    );
    let cluster = Cluster::without_workers(&format!(
        "account = [{accounts}]\n[[queue]]\nname = 'q'\n{queue}"
    ));
    let worker = cluster.worker("a", "--cpus 8 --gpus 0-3");
    (cluster, worker)
}

#[test]
fn the_borrower_with_least_to_lose_checkpoints_gives_way_and_is_told_why() {
    let (cluster, _worker) = site(1, "");
    let large = running(&cluster, "--account other --gpus 3");
    let saves = format!(
        "trap 'echo > saved; xcectl checkpoint --done' USR1; echo > ready; {}",
        gate("end")
    );
    let small = script(&cluster, "--account other --gpus 1 --checkpoint-signal USR1", &saves);
    cluster.wait_for_lines("ready", 1);
    let waiting = quick(&cluster, "--account other --gpus 1");

    let owner = running(&cluster, "--account owner --gpus 1");
    assert!(cluster.path("saved").exists());
    let reason = cluster.job(small)["attempts"][0]["reason"].clone();
    assert_eq!(
        reason,
        json!({"code": "preempted", "text": "gave back what account owner is guaranteed"})
    );
    assert_has(&cluster.ok(&format!("logs {small}")), "another account is guaranteed");
    assert_waits(&cluster, waiting);

    let beyond = quick(&cluster, "--account owner --gpus 1");
    waits(&cluster, beyond, "resources");
    assert_eq!(cluster.job(large)["attempt"], 1);
    cluster.touch("end");
    finish(&cluster, owner);
    cluster.done(small);
}

#[test]
fn a_borrower_cannot_stretch_its_grace() {
    let (cluster, _worker) = site(4, "preempt_grace = '300ms'");
    let stubborn = "--account other --gpus 2 --time 9h --checkpoint-signal USR1 --checkpoint-before 1h --post-exec 'sleep 1000'";
    for _ in 0..2 {
        script(&cluster, stubborn, &format!("trap '' USR1 TERM; echo >> ready; {FOR_EVER}"));
    }
    cluster.wait_for_lines("ready", 2);
    // This one is already on its way out, in its own time.
    cluster.ok("requeue 1");
    running(&cluster, "--account owner --nodes 1 --gpus-per-node 4");
}

#[test]
fn a_borrower_has_its_least_run_time() {
    let (cluster, _worker) = site(4, "preempt_after = '1s'");
    let borrower = running(&cluster, "--account other --gpus 4");
    let owner = cluster.done(quick(&cluster, "--account owner --gpus 1"));
    let began = seconds(&cluster.job(borrower)["attempts"][0]["started_at"]);
    assert!(seconds(&owner["started_at"]) - began >= 1.0);
}

#[test]
fn a_job_that_cannot_be_requeued_borrows_only_if_it_accepts_being_ended() {
    let (cluster, _worker) = site(3, "");
    let unguaranteed = running(&cluster, "--account other --gpus 1 --no-requeue");
    let refused = quick(&cluster, "--account other --gpus 1 --no-requeue");
    assert_has(&waits_because(&cluster, refused, "cannot_borrow"), "--preemptible");
    let willing = running(&cluster, "--account other --gpus 3 --no-requeue --preemptible");
    let owner = running(&cluster, "--account owner --gpus 3 --no-requeue");
    failed_with(&cluster, willing, "preempted");
    finish(&cluster, unguaranteed);
    cluster.done(refused);
    finish(&cluster, owner);
}

#[test]
fn an_elastic_borrower_shrinks_first() {
    let (cluster, _worker) = site(1, "");
    let elastic = running(&cluster, "--account other --gpus 1 --tasks 1:3");
    let plain = running(&cluster, "--account other --gpus 1");
    running(&cluster, "--account owner --gpus 1");
    assert_eq!([elastic, plain].map(|id| cluster.job(id)["attempt"].clone()), [1, 1]);
    assert_eq!([elastic, plain].map(|id| cluster.job(id)["state"].clone()), ["running", "running"]);
}

#[test]
fn a_higher_queue_cannot_take_what_is_guaranteed() {
    let (cluster, _worker) =
        site(2, "[[queue]]\nname = 'urgent'\npriority = 1\npreempt = 'requeue'");
    let [older, newer] = [(); 2].map(|()| running(&cluster, "--account owner --gpus 2"));
    running(&cluster, "--account other --queue urgent --gpus 2");
    waits(&cluster, lasting(&cluster, "--account other --queue urgent --gpus 2"), "resources");
    assert_eq!([older, newer].map(|id| cluster.job(id)["state"].clone()), ["running", "pending"]);
}

#[test]
fn a_guarantee_holds_for_a_licence_and_under_a_shared_limit() {
    for (top, own, options) in
        [("", "matlab", "--resource matlab=1"), (", max = { cpus = 2 }", "cpus", "")]
    {
        let accounts = format!(
            "{{ name = 'top'{top} }}, {{ name = 'other', parent = 'top' }}, {{ name = 'owner', parent = 'top', guaranteed = {{ {own} = 2 }} }}"
        );
        let cluster = Cluster::with_cpus(
            8,
            &format!("resource = [{{ name = 'matlab', count = 2 }}]\naccount = [{accounts}]"),
        );
        let borrowers = lasting(&cluster, &format!("--account other --array 1-5 {options}"));
        until("two borrowers run", || cluster.job(borrowers)["counts"]["running"] == 2);
        cluster.done(quick(&cluster, &format!("--account owner --tasks 2 {options}")));
        finish(&cluster, borrowers);
    }
}

#[test]
fn short_tasks_that_were_sent_ahead_give_way_too() {
    let cluster = Cluster::with_cpus(
        2,
        "account = [{ name = 'owner', guaranteed = { cpus = 2 } }, { name = 'other', share = 1000000 }]",
    );
    cluster.done(quick(&cluster, "--account owner"));
    let short = cluster.submit("--account other --array 1-1000000 --stdout none", "true");
    until("the array is under way", || cluster.job(short)["counts"]["done"].as_u64() > Some(100));
    let owner = lasting(&cluster, "--account owner --cpus 2");
    assert_eq!(of_attempts(&wait_for_attempt(&cluster, owner, 1), "/cpus"), json!([2]));
}

#[test]
fn a_guarantee_of_cpus_holds_no_gpus_or_licences_against_their_owner() {
    for (guaranteed, options) in [("gpus = 1", "--gpus 1"), ("matlab = 1", "--resource matlab=1")] {
        let cluster = Cluster::without_workers(&format!(
            "resource = [{{ name = 'matlab', count = 1 }}]
             account = [{{ name = 'owner', guaranteed = {{ {guaranteed} }} }}, {{ name = 'other', guaranteed = {{ cpus = 4 }} }}]"
        ));
        let _worker = cluster.worker("a", "--cpus 8 --gpus 0");
        let borrower = running(&cluster, &format!("--account other {options}"));
        running(&cluster, &format!("--account owner {options}"));
        assert_eq!(cluster.job(borrower)["attempts"][0]["reason"]["code"], "preempted");
    }
}

#[test]
fn an_account_that_has_used_up_its_guaranteed_cpus_still_gets_its_gpus() {
    let cluster = Cluster::without_workers(
        "account = [{ name = 'owner', guaranteed = { gpus = 1, cpus = 2 } }, { name = 'other' }]",
    );
    let _worker = cluster.worker("a", "--cpus 8 --gpus 0");
    running(&cluster, "--account other --gpus 1");
    running(&cluster, "--account owner --cpus 2");
    running(&cluster, "--account owner --gpus 1");
}
