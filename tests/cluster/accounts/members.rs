//! Who may charge which account, and the settings that say so.

use serde_json::json;

use crate::harness::{Cluster, Ran, WITH_API, assert_has, until};
use crate::probes::{of_attempts, wait_for_attempt};
use crate::scenario::{finish, lasting, quick, running, waits_because};

const ACCOUNTS: &str = "
    user_group = [{ name = 'students', members = ['st-*'] }]
    account = [
        { name = 'institute' },
        { name = 'teaching', parent = 'institute', members = ['@students', 'ann'] },
        { name = 'vision', parent = 'institute', members = ['st-bob', 'ann'], share = 3 },
    ]
";

#[test]
fn a_user_has_a_default_account_and_can_use_only_their_own() {
    let cluster = Cluster::without_workers(&format!("{ACCOUNTS}{WITH_API}"));
    let [ann, bob, cy, zed] = ["ann", "st-bob", "st-cy", "zed"].map(|user| cluster.as_user(user));
    let account_of = |options: &str| cluster.job(quick(&cluster, options))["account"].clone();
    assert_eq!([&ann, &bob, &cy].map(|user| account_of(user)), ["teaching", "vision", "teaching"]);
    assert_eq!(account_of(&format!("{ann} --account vision")), "vision");
    assert!(account_of("").is_null());

    let id = quick(&cluster, &cy);
    for (command, refusal) in [
        (
            format!("{cy} submit --account vision -- true"),
            "not a member of account vision, but of teaching",
        ),
        (format!("{cy} submit --account institute -- true"), "not a member of account institute"),
        (format!("{cy} update {id} --account vision"), "not a member of account vision"),
        (format!("{ann} submit --account visoin -- true"), "did you mean"),
        (format!("{zed} submit -- true"), "zed is a member of no account"),
    ] {
        assert_has(&cluster.fails(&command), refusal);
    }
    cluster.ok(&format!("update {id} --account vision"));
    cluster.ok(&format!("cancel {id}"));
    assert_has(&cluster.fails(&format!("{cy} requeue {id}")), "not a member");

    assert_has(&cluster.ok("accounts"), "\n  vision ");
    let rows = cluster.api().get("/v1/accounts");
    assert_eq!(
        (&rows[2]["parent"], &rows[2]["share_fraction"]),
        (&json!("institute"), &json!(0.75))
    );
}

#[test]
fn what_has_ended_runs_again_only_in_an_account_of_its_user() {
    let cluster = Cluster::without_workers("");
    let cy = cluster.as_user("st-cy");
    let unlabelled = quick(&cluster, &cy);
    let array = quick(&cluster, &format!("{cy} --account vision --array 1-2"));
    cluster.ok(&format!("cancel {unlabelled} {array}_1"));
    cluster.configure(&format!("{ACCOUNTS}local_worker.enabled = false"));
    cluster.ok("reload");
    assert_has(&cluster.fails(&format!("{cy} requeue {unlabelled}")), "has no account");
    assert_has(&cluster.fails(&format!("{cy} requeue {array}")), "not a member of account vision");
}

#[test]
fn the_jobs_of_a_renamed_account_wait_until_they_are_moved() {
    let settings = |name| {
        format!(
            "local_worker.cpus = 4\naccount = [{{ name = '{name}', members = ['*'], max = {{ jobs = 1 }} }}]"
        )
    };
    let cluster = Cluster::start(&settings("old"));
    let first = running(&cluster, "");
    let second = lasting(&cluster, "");
    let short = quick(&cluster, "--array 1-20");
    cluster.configure(&settings("new"));
    cluster.ok("reload");
    finish(&cluster, first);
    for id in [second, short] {
        assert_has(
            &waits_because(&cluster, id, "unknown_account"),
            "account old, which does not exist",
        );
    }
    cluster.ok(&format!("update {second} {short} --account new"));
    until("a job of the account runs", || super::account(&cluster, "new")["held"]["jobs"] == 1);
    finish(&cluster, second);
    cluster.done(short);
}

#[test]
fn a_unix_group_can_be_a_member() {
    let mut cluster = Cluster::unstarted("");
    let group = Ran::of(cluster.command("id").args(["-gn", "daemon"])).ok();
    cluster.configure(&format!(
        "account = [{{ name = 'lab', members = ['%{}'] }}]\nlocal_worker.enabled = false",
        group.trim()
    ));
    cluster.start_controller();
    assert_eq!(cluster.job(quick(&cluster, &cluster.as_user("daemon")))["account"], "lab");
    assert_has(
        &cluster.fails(&format!("{} submit -- true", cluster.as_user("nobody"))),
        "no account",
    );
}

#[test]
fn an_attempts_account_is_fixed_once_it_starts() {
    let cluster = Cluster::with_cpus(
        1,
        "account = [{ name = 'a', members = ['*'] }, { name = 'b', members = ['*'] }]",
    );

    let id = running(&cluster, "");
    cluster.ok(&format!("update {id} --account b"));
    assert_eq!(super::account(&cluster, "a")["held"]["cpus"], 1);
    cluster.ok(&format!("requeue {id}"));
    wait_for_attempt(&cluster, id, 2);
    finish(&cluster, id);
    assert_eq!(of_attempts(&cluster.job(id), "/account"), json!(["a", "b"]));
    assert!(
        cluster.rows("usage --by account").iter().map(|row| &row["attempts"]).eq([1, 1].iter())
    );
}

#[test]
fn mistakes_in_the_settings_are_named() {
    for (accounts, complaint) in [
        ("{ name = 'a', parent = 'b' }", "no [[account]] named \"b\""),
        ("{ name = 'a', parent = 'b' }, { name = 'b', parent = 'a' }", "circle"),
        ("{ name = 'a' }, { name = 'a' }", "already"),
        ("{ name = 'a', members = ['@nobody'] }", "no [[user_group]]"),
        ("{ name = 'a', max = { gpu = 2 } }", "gpu is none of"),
        ("{ name = 'a', max = { mem = 2 } }", "no unit"),
        ("{ name = 'a', max = { gpus = 2 }, guaranteed = { GPUs = 4 } }", "guarantees more gpus"),
        ("{ name = 'a', budget = { period = 'month' } }", "cpu_hours or gpu_hours"),
    ] {
        let cluster = Cluster::unstarted(&format!("account = [{accounts}]"));
        assert_has(
            &Ran::of(cluster.command("xced").args(["-c", "controller.conf"])).failed(),
            complaint,
        );
    }
}
