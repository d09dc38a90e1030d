//! The totals that a user, an account or a queue may hold.

use serde_json::json;

use super::{account, number};
use crate::harness::{Cluster, assert_has, until};
use crate::probes::{assert_waits, configured_worker};
use crate::scenario::{finish, lasting, own_user, quick, running, waits, waits_because};

#[test]
fn a_user_is_capped_at_two_gpus_and_told_so_with_the_numbers() {
    let cluster = Cluster::without_workers(
        "account = [{ name = 'lab', members = ['*'], max_per_user = { gpus = 2 } }]",
    );
    let _worker = cluster.worker("a", "--cpus 8 --gpus 0-7");
    for options in ["--gpus 3", "--tasks 3 --gpus 1", "--nodes 2 --gpus-per-node 2"] {
        assert_has(
            &cluster.fails(&format!("submit {options} -- true")),
            "may hold at most 2 in account lab",
        );
    }
    let [first, _second] = [running(&cluster, "--gpus 1"), running(&cluster, "--gpus 0.5")];
    let third = quick(&cluster, "--gpus 1");
    let why = waits(&cluster, third, "limit");
    assert_eq!(
        why["reason"]["text"],
        format!("needs 1 GPU, and user {} holds 1.5 of at most 2 in account lab", own_user())
    );
    assert_eq!((&why["facts"]["held"], &why["facts"]["limit"]), (&json!(1500), &json!(2000)));
    assert_has(&cluster.fails(&format!("update {third} --gpus 4")), "at most 2");
    cluster.done(quick(&cluster, ""));
    finish(&cluster, first);
    cluster.done(third);
}

#[test]
fn an_exclusive_job_counts_for_all_that_it_blocks() {
    let cluster = Cluster::without_workers("max_per_user = { gpus = 2 }");
    let _large = cluster.worker("large", "--cpus 2 --gpus 0-7");
    let id = lasting(&cluster, "--exclusive");
    assert_has(&waits_because(&cluster, id, "limit"), "needs 8 GPUs");
    cluster.done(quick(&cluster, ""));
    let _small = cluster.worker("small", "--cpus 2 --gpus 0,1");
    finish(&cluster, id);
    let row = cluster.rows("usage --by job").into_iter().find(|row| row["job"] == id).unwrap();
    assert_eq!(row["gpu_hours"], row["cpu_hours"]);
}

#[test]
fn a_limit_on_a_model_sends_jobs_to_the_other_models() {
    let cluster = Cluster::without_workers("queue = [{ name = 'q', max = { 'gpus:h100' = 1 } }]");
    let _workers = [("new", "NVIDIA H100 80GB HBM3", "0-3"), ("old", "Tesla V100", "0")].map(
        |(name, model, ids)| {
            configured_worker(
                &cluster,
                name,
                &format!("cpus = 4\ngpu = [{{ id = '{ids}', model = '{model}' }}]"),
            )
        },
    );
    let first = running(&cluster, "--gpu-model h100");
    assert_eq!(cluster.job(running(&cluster, "--gpus 1"))["hosts"], json!(["old"]));
    let third = quick(&cluster, "--gpus 1");
    assert_has(
        &waits_because(&cluster, third, "limit"),
        "needs 1 h100 GPU, and queue q holds 1 of at most 1",
    );
    assert_has(&cluster.fails("submit --gpus 2 --gpu-model H100 -- true"), "at most 1");
    finish(&cluster, first);
    cluster.done(third);
}

#[test]
fn a_parent_caps_its_children_together_and_no_update_gets_round_that() {
    let settings = "resource = [{ name = 'matlab', count = 9 }]\naccount = [\
        { name = 'top', max = { mem = '300M', matlab = 1, cpus = 5 } }, { name = 'a', parent = 'top' }, { name = 'b', parent = 'top' }]";
    let cluster = Cluster::with_cpus(8, settings);
    let first = running(&cluster, "--account a --mem 100M --resource matlab=1");
    assert_has(
        &waits_because(&cluster, quick(&cluster, "--account b --resource matlab=1"), "limit"),
        "account top holds 1",
    );
    running(&cluster, "--account b --mem 100M");
    assert_has(&cluster.fails(&format!("update {first} --mem 250M")), "holds 200M of at most 300M");
    cluster.ok(&format!("update {first} --mem 200M"));
    running(&cluster, "--account b --tasks 1:8");
    assert_eq!(
        account(&cluster, "top")["held"],
        json!({"jobs": 3, "cpus": 5, "mem": 300 << 20, "matlab": 1})
    );
}

#[test]
fn small_jobs_do_not_starve_a_large_one_under_a_limit() {
    let cluster = Cluster::with_cpus(8, "max_per_user = { cpus = 3 }");
    let first = running(&cluster, "");
    let large = quick(&cluster, "--cpus 3");
    waits(&cluster, large, "limit");
    let small = quick(&cluster, "");
    assert_has(&waits_because(&cluster, small, "behind"), &format!("job {large}"));
    assert_waits(&cluster, small);
    cluster.ok(&format!("cancel {large}"));
    cluster.done(small);
    finish(&cluster, first);
}

#[test]
fn short_tasks_are_sent_ahead_under_a_limit_and_keep_to_it_when_it_is_lowered() {
    let settings = |cpus| {
        format!("max_per_user = {{ cpus = {cpus} }}\nlocal_worker = {{ name = 'local', cpus = 8 }}")
    };
    let cluster = Cluster::start(&settings(2));

    let id = cluster.submit("--array 1-100000 --stdout none", "true");
    until("elements are sent ahead", || {
        let next = cluster.job(id)["counts"]["done"].as_u64().unwrap() + 10;
        cluster.json(&format!("why {id}_{next}"))["reason"]["code"] == "sent_ahead"
    });
    assert!(number(&cluster.host("local")["cpus_used"]) <= 2.0);
    cluster.configure(&settings(1));
    cluster.ok("reload");
    until("one element runs at a time", || cluster.host("local")["cpus_used"] == 1);
    let done = || number(&cluster.job(id)["counts"]["done"]);
    let before = done();
    until("the array goes on", || {
        assert!(number(&cluster.host("local")["cpus_used"]) <= 1.0);
        done() > before + 200.0
    });
    cluster.ok(&format!("cancel {id}"));
    cluster.ended(id);
}

#[test]
fn a_queue_can_demand_gpus() {
    let cluster = Cluster::without_workers("queue = [{ name = 'gpu', min_gpus = 1 }]");
    for options in ["", "--gpus 0.5"] {
        assert_has(&cluster.fails(&format!("submit {options} -- true")), "at least 1 GPU");
    }
    let id = quick(&cluster, "--tasks 2 --gpus 0.5");
    assert_has(&cluster.fails(&format!("update {id} --gpus 0")), "at least 1 GPU");
}
