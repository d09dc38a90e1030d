//! Queues: their limits, who and what they serve, their switches, and changing them while running.

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Cluster, assert_has, needs_root, until};
use crate::scenario::*;

const LOCAL_WORKER: &str = "[local_worker]\nname = 'local'\ncpus = 4\n";

/// Null if there is no such queue.
fn queue(cluster: &Cluster, name: &str) -> Value {
    cluster.rows("queues").into_iter().find(|queue| queue["name"] == name).unwrap_or_default()
}

#[test]
fn a_higher_queue_goes_first_and_then_a_higher_priority() {
    let cluster =
        Cluster::with_cpus(1, "[[queue]]\nname = 'low'\n[[queue]]\nname = 'high'\npriority = 5");
    let blocker = running(&cluster, "");
    let [plain, eager, high] = ["", "--priority 99", "--queue high"].map(|o| quick(&cluster, o));
    finish(&cluster, blocker);
    assert_eq!(start_order(&cluster, &[plain, eager, high]), [high, eager, plain]);
}

#[test]
fn defaults_are_filled_in_and_maximums_refused_by_name() {
    let cluster = Cluster::without_workers(
        "[[queue]]\nname = 'short'\ndefault_time = '10m'\nmax_time = '1h'\n\
         default_mem = '1G'\nmax_mem = '4G'\nmax_cpus = 2\nmax_gpus = 1",
    );
    let id = quick(&cluster, "");
    let job = cluster.job(id);
    assert_eq!((job["time_limit"].as_f64(), job["mem"].as_u64()), (Some(600.0), Some(1 << 30)));
    quick(&cluster, "--time 1h --mem 4G --cpus 2 --gpus 1");
    for (option, most) in
        [("--time 2h", "1h"), ("--mem 5G", "4G"), ("--cpus 3", "2"), ("--gpus 2", "1")]
    {
        let refusal = format!("{option} is more than queue short allows, which is {most}");
        assert_has(&cluster.fails(&format!("submit {option} -- true")), &refusal);
        assert_has(&cluster.fails(&format!("update {id} {option}")), &refusal);
    }
    assert_has(&cluster.fails("submit --queue shrot -- true"), "did you mean `short`");
    assert_eq!(cluster.rows("jobs --all").len(), 2);
}

#[test]
fn a_queue_takes_only_its_users_and_groups() {
    let cluster = Cluster::without_workers(
        "[[queue]]\nname = 'open'\n[[queue]]\nname = 'staff'\nusers = ['ann', '@ops']\n\
         [[user_group]]\nname = 'ops'\nmembers = ['ops-*']",
    );
    for user in ["ann", "ops-bob"] {
        quick(&cluster, &format!("{} --queue staff", cluster.as_user(user)));
    }
    let eve = cluster.as_user("eve");
    let refusal = "queue staff does not take jobs from eve";
    assert_has(&cluster.fails(&format!("submit {eve} --queue staff -- true")), refusal);
    let elsewhere = quick(&cluster, &eve);
    assert_has(&cluster.fails(&format!("update {eve} {elsewhere} --queue staff")), refusal);
    assert_has(&cluster.fails(&format!("queue {eve} close open")), "only an administrator");
}

#[test]
fn a_queue_uses_only_its_hosts_and_groups() {
    let cluster = Cluster::without_workers(
        "[[queue]]\nname = 'gpu'\nhosts = ['@gpu']\n[[host_group]]\nname = 'gpu'\nmembers = ['g*']",
    );
    let _plain = cluster.worker("n1", "--cpus 4");
    let id = quick(&cluster, "");
    assert_has(&waits_because(&cluster, id, "no_host_in_queue"), "queue gpu");
    let _member = cluster.worker("g1", "--cpus 1");
    assert_eq!(host_of(&cluster.done(id)), "g1");
}

#[test]
fn a_host_group_that_leaves_the_file_still_keeps_jobs_off_its_hosts() {
    let settings = |name: &str| {
        format!(
            "[local_worker]\nenabled = false\n[[host_group]]\nname = '{name}'\nmembers = ['b*']"
        )
    };
    let cluster = Cluster::start(&settings("bad"));
    let _bad = cluster.worker("b1", "--cpus 1");
    let excluding = quick(&cluster, "--require host!=@bad --require host!=other");
    cluster.configure(&settings("flaky"));
    cluster.ok("reload");
    assert_eq!(host_of(&cluster.done(quick(&cluster, ""))), "b1");
    assert_eq!(cluster.job(excluding)["state"], "pending");
    cluster.ok(&format!("cancel {excluding}"));

    cluster.ok("host reserve @flaky --time 1h");
    cluster.configure(&settings("worn"));
    cluster.ok("reload");
    assert_has(&cluster.fails("submit --now --time 1m -- true"), "reserv");
    assert_has(&cluster.fails("submit --require host!=@bad -- true"), "bad");
}

#[test]
fn running_limits_hold_for_a_queue_a_user_and_a_group() {
    let me = own_user();
    let cluster = Cluster::with_cpus(
        8,
        &format!(
            "[[queue]]\nname = 'queue'\nmax_running = 2\n\
             [[queue]]\nname = 'user'\nmax_running_per_user = 2\n\
             [[queue]]\nname = 'group'\nmax_running_per_group = 2\n\
             [[user_group]]\nname = 'lab'\nmembers = ['{me}']"
        ),
    );
    for (scope, name) in [("queue", "queue"), ("user", me.as_str()), ("group", "lab")] {
        let options = format!("--queue {scope}");
        let [first, _] = [(); 2].map(|()| running(&cluster, &options));
        let third = quick(&cluster, &options);
        let facts = &waits(&cluster, third, "running_limit")["facts"];
        assert!(facts["scope"] == scope && facts["name"] == name && facts["limit"] == 2, "{facts}");
        finish(&cluster, first);
        cluster.done(third);
    }
}

#[test]
fn a_user_s_limit_spares_other_users_and_a_group_s_does_not() {
    needs_root();
    let cluster = Cluster::with_cpus(
        8,
        "[[queue]]\nname = 'normal'\nmax_running_per_user = 1\nmax_running_per_group = 1\n\
         [[user_group]]\nname = 'lab'\nmembers = ['root', 'daemon']",
    );
    running(&cluster, "");
    let colleague = quick(&cluster, &cluster.as_user("daemon"));
    cluster.done(quick(&cluster, &cluster.as_user("nobody")));
    assert_has(&waits_because(&cluster, colleague, "running_limit"), "for group lab");
}

#[test]
fn closed_stops_accepting_inactive_stops_starting_and_both_survive_a_restart() {
    let mut cluster = Cluster::with_cpus(2, "");
    cluster.ok("queue inactivate normal");
    let id = quick(&cluster, "");
    cluster.ok("queue close normal");
    for signal in [Signal::KILL, Signal::TERM] {
        cluster.stop_controller(signal);
        cluster.start_controller();
        cluster.wait_for_host("local", "ok");
        assert_has(&cluster.fails("submit -- true"), "queue normal is closed");
        assert_has(&waits_because(&cluster, id, "queue_inactive"), "normal, which is inactive");
    }
    cluster.ok("queue activate normal");
    cluster.done(id);
    assert_eq!(queue(&cluster, "normal")["open"], false);
    cluster.ok("queue open normal");
    cluster.done(quick(&cluster, ""));
}

#[test]
fn reload_and_sighup_apply_a_changed_file_to_running_work() {
    let limited =
        |most| format!("[[queue]]\nname = 'normal'\nmax_running = {most}\n{LOCAL_WORKER}");
    let cluster = Cluster::start(&limited(1));
    let first = running(&cluster, "");
    let [second, third] = [(); 2].map(|()| lasting(&cluster, ""));
    cluster.ok("queue close normal");

    cluster.configure(&limited(2));
    cluster.ok("reload");
    cluster.wait_for_state(second, "running");
    assert_eq!(waits(&cluster, third, "running_limit")["facts"]["limit"], 2);

    cluster.configure(&limited(3));
    cluster.controller().signal(Signal::HUP);
    cluster.wait_for_state(third, "running");
    assert_eq!(queue(&cluster, "normal")["open"], false);
    assert_eq!(cluster.job(first)["attempt"], 1);
}

#[test]
fn a_bad_file_changes_nothing_and_says_why() {
    let cluster = Cluster::start(LOCAL_WORKER);
    let before = cluster.json("queues");
    for (settings, complaint) in [
        ("[[queue]]\nname = 'new'\npriorty = 1", "controller.conf:5"),
        ("[[queue]]\nname = 'new'\nusers = ['@nobody']", "nobody"),
        ("[[queue]]\nname = 'twin'\n[[queue]]\nname = 'twin'", "twin"),
        ("[[queue]]\nname = 'new'\npolicy = 'random'", "random"),
    ] {
        cluster.configure(&format!("{settings}\n{LOCAL_WORKER}"));
        assert_has(&cluster.fails("reload"), complaint);
        let logged = || cluster.controller().log().matches(complaint).count();
        let so_far = logged();
        cluster.controller().signal(Signal::HUP);
        until("the log has the complaint", || logged() > so_far);
        assert_eq!(cluster.json("queues"), before);
    }
    cluster.done(quick(&cluster, ""));
}

#[test]
fn a_queue_that_leaves_the_file_finishes_its_jobs_and_takes_no_more() {
    let cluster = Cluster::start(&format!("[[queue]]\nname = 'old'\n{LOCAL_WORKER}"));
    let held = quick(&cluster, "--hold");
    cluster.configure(&format!("[[queue]]\nname = 'new'\n{LOCAL_WORKER}"));
    cluster.ok("reload");
    assert_has(&cluster.fails("submit --queue old -- true"), "queue old is closed");
    cluster.ok(&format!("release {held}"));
    cluster.done(held);
    assert_eq!(queue(&cluster, "old"), Value::Null);
    assert_eq!(cluster.done(quick(&cluster, ""))["queue"], "new");
}

#[test]
fn an_elements_own_options_cannot_be_carried_past_another_queues_limits() {
    let settings = "[[queue]]\nname = 'long'\n[[queue]]\nname = 'express'\nmax_time = '1m'";
    let cluster = Cluster::without_workers(settings);
    let id = quick(&cluster, "--hold --array 1-2");
    cluster.ok(&format!("update {id}_1 --time 10h"));
    assert_has(&cluster.fails(&format!("update {id} --queue express")), "--time 10h is more than");
    cluster.ok(&format!("update {id} --queue express --time 1m"));
}

#[test]
fn an_owner_can_keep_a_job_suspended_only_for_the_queues_max_time() {
    let cluster = Cluster::with_cpus(1, "[[queue]]\nname = 'short'\nmax_time = '3s'");
    // A job acts as its owner, without an administrator's rights.
    let script = "xcectl suspend $XCE_JOB_ID; xcectl suspend $XCE_JOB_ID 2> refusal";
    let id = cluster.submit("", script);
    cluster.ended(id);
    assert_has(
        &cluster.read("refusal"),
        "has been suspended for 3s, which is all that its queue allows",
    );
}
