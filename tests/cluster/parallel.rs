//! Jobs that span hosts: how they are placed, and that whatever happens to one reaches every host.

use rustix::process::Signal;
use serde_json::{Value, json};
use xce_model::host::Offer;
use xce_model::job::{JobOption, JobSpec};
use xce_protocol::message::Order;

use crate::harness::{Cluster, Daemon, RawLink, assert_has, gate, is_alive, until};
use crate::probes::{
    FOR_EVER, assert_waits, failed_with, hog, of_attempts, pid_in, stat_field, wait_for_attempt,
    wait_until_unused,
};
use crate::scenario::*;

/// Hosts are given up, and jobs killed, as soon as a test can bear.
pub const HASTY: &str = "host_lost_after = '100ms'\nkill_grace = '2s'";

/// A cluster with a worker of two CPUs and two GPUs for each letter.
pub fn cluster_of(hosts: &str, settings: &str) -> (Cluster, Vec<Daemon>) {
    let cluster = Cluster::without_workers(settings);
    let workers = hosts.chars().map(|name| worker(&cluster, name)).collect();
    (cluster, workers)
}

pub fn worker(cluster: &Cluster, name: char) -> Daemon {
    cluster.worker(&name.to_string(), "--cpus 2 --mem 1G --gpus 0,1")
}

pub fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort();
    items
}

pub fn hosts_of(job: &Value) -> String {
    sorted(job["hosts"].as_array().unwrap().iter().map(|host| host.as_str().unwrap())).concat()
}

/// A job on `a` and `b` with a task on each, and the pids of those.
fn spanning(cluster: &Cluster, options: &str) -> (u64, [u32; 2]) {
    let task = format!("echo $$ > $XCE_JOB_ID.$XCE_HOST.$XCE_ATTEMPT; {FOR_EVER}");
    let id = script(
        cluster,
        &format!("--nodes 2 {options}"),
        &format!("xcectl tasks -- sh -c '{task}'"),
    );
    (id, ["a", "b"].map(|host| pid_in(cluster, &format!("{id}.{host}.1"))))
}

#[test]
fn the_command_runs_once_on_the_first_host_while_all_are_held() {
    let (cluster, _workers) = cluster_of("abc", "");
    let command =
        format!("echo $XCE_HOST $XCE_SIZE $XCE_HOSTS >> ran; {}", gate("finish-$XCE_JOB_ID"));
    let id = script(
        &cluster,
        "--nodes 2 --tasks-per-node 2 --gpus 1 --mem 64M --post-exec 'echo >> post'",
        &command,
    );
    let ran = cluster.wait_for_lines("ran", 1);

    let job = cluster.job(id);
    let [first, second] = [0, 1].map(|rank| job["hosts"][rank].as_str().unwrap());
    assert_eq!(ran, [format!("{first} 4 {first},{second}")]);
    assert_eq!([&job["cpus"], &job["gpus"], &job["mem"]], [4, 4, 256 << 20]);
    assert_eq!([first, second].map(|host| cluster.host(host)["cpus_used"].clone()), [2, 2]);
    assert_eq!(cluster.ok(&format!("members {id}")), format!("{first}:2\n{second}:2\n"));

    finish(&cluster, id);
    assert_eq!((cluster.lines("ran").len(), cluster.lines("post").len()), (1, 1));
    assert_eq!(cluster.job(id)["hosts"], job["hosts"]);
    ["a", "b", "c"].into_iter().for_each(|host| wait_until_unused(&cluster, host));
}

#[test]
fn tasks_are_spread_or_packed_as_asked_and_an_exclusive_job_takes_whole_hosts() {
    let (cluster, _workers) = cluster_of("abc", "");
    let slots = |options: &str| {
        let lines = cluster.ok(&format!("run {options} -- xcectl members"));
        lines.lines().map(|line| &line[2..]).collect::<String>()
    };
    assert_eq!(
        ["", "--tasks 2", "--tasks 5", "--nodes 2 --tasks 3", "--tasks 3 --tasks-per-node 1"]
            .map(slots),
        ["1", "2", "221", "21", "111"]
    );

    let small = running(&cluster, "");
    let whole = lasting(&cluster, "--nodes 3 --exclusive");
    assert_eq!(
        waits_because(&cluster, whole, "resources"),
        "needs 3 tasks on 3 hosts; there is room for only 2 now"
    );
    finish(&cluster, small);
    assert_eq!(cluster.wait_for_state(whole, "running")["cpus"], 6);
}

#[test]
fn a_waiting_job_holds_nothing_and_only_what_ends_in_time_passes_it() {
    let (cluster, _workers) = cluster_of("abc", "");
    let first = running(&cluster, "--nodes 2 --cpus 2 --time 1h");
    let rivals = [(); 2].map(|()| quick(&cluster, "--nodes 3 --cpus 2"));
    assert!(!waits(&cluster, rivals[0], "resources")["expected_start"].is_null());
    assert_eq!(cluster.json("cluster")["cpus_used"], 4);

    let [long, long_and_parallel] =
        ["--time 2h", "--tasks 2 --time 2h"].map(|it| quick(&cluster, it));
    cluster.done(quick(&cluster, "--tasks 2 --time 10m"));
    waits(&cluster, long, "would_delay");
    waits(&cluster, long_and_parallel, "would_delay");
    finish(&cluster, first);
    let in_order = [rivals[0], rivals[1], long];
    assert_eq!(start_order(&cluster, &in_order), in_order);
}

#[test]
fn an_array_of_parallel_jobs_counts_each_once_against_a_limit() {
    let (cluster, _workers) = cluster_of("ab", "[[queue]]\nname = 'normal'\nmax_running = 1");
    let command = "mkdir alone && xcectl tasks -- sh -c 'echo $XCE_ARRAY_INDEX$XCE_HOST >> ran' && rmdir alone";
    cluster.done(cluster.submit("--array 1-3 --nodes 2", command));
    assert_eq!(sorted(cluster.lines("ran")), ["1a", "1b", "2a", "2b", "3a", "3b"]);
}

#[test]
fn impossible_shapes_are_refused_or_say_what_they_lack() {
    let (cluster, _workers) = cluster_of("ab", "[[queue]]\nname = 'normal'\nmax_cpus = 8");
    for (options, error) in [
        ("--nodes 0", "--nodes: must be at least 1"),
        ("--nodes 3:2", "as in 2:3"),
        ("--nodes 3 --tasks 2", "--tasks 2 is too few for --nodes 3"),
        ("--nodes 2 --replace 1", "for elastic jobs"),
        ("--nodes 3 --cpus 3", "3 tasks take 9 CPUs, and queue normal allows 8"),
        ("--nodes 3 --now", "needs 3 tasks on 3 hosts; the open hosts could take only 2"),
    ] {
        assert_has(&cluster.fails(&format!("submit {options} -- true")), error);
    }
    assert_has(&cluster.fails("run --nodes 1:2 -- true"), "use `submit` for an elastic job");
    let submitted = cluster.run("submit --nodes 3 -- true");
    assert_has(&submitted.stderr, "warning: job 1 will wait: it needs 3 tasks on 3 hosts");

    cluster.done(quick(&cluster, "--nodes 2 --now"));
    assert_waits(&cluster, 1);
    let _third = worker(&cluster, 'c');
    assert_eq!(hosts_of(&cluster.done(1)), "abc");
}

#[test]
fn suspending_cancelling_and_a_time_limit_reach_every_host() {
    let (cluster, _workers) = cluster_of("ab", "");
    let (id, tasks) = spanning(&cluster, "");
    cluster.ok(&format!("suspend {id}"));
    // Under cgroups a frozen process does not show as stopped, so the workers are asked too.
    let is_stopped = |pid: &u32| stat_field(*pid, 3) == "T";
    let has_cgroups = cluster.host("a")["containment"] == "cgroup";
    until("both tasks are stopped", || has_cgroups || tasks.iter().all(is_stopped));
    cluster.wait_for_state(id, "suspended");
    cluster.ok(&format!("resume {id}"));
    until("both tasks go on", || !tasks.iter().any(is_stopped));
    cluster.ok(&format!("cancel {id}"));
    assert_eq!(cluster.ended(id)["state"], "cancelled");
    assert!(!tasks.into_iter().any(is_alive));

    let (id, tasks) = spanning(&cluster, "--time 1h");
    cluster.ok(&format!("update {id} --time 1ms"));
    failed_with(&cluster, id, "time_limit");
    assert!(!tasks.into_iter().any(is_alive));
}

#[test]
fn a_task_that_takes_too_much_memory_on_another_host_ends_the_job_for_that_reason() {
    let (cluster, _workers) = cluster_of("ab", "");
    let command = format!("xcectl tasks --host ${{XCE_HOSTS#*,}} -- sh -c '{}'", hog("128M"));
    failed_with(&cluster, cluster.submit("--nodes 2 --mem 64M", &command), "out_of_memory");
}

#[test]
fn losing_either_host_ends_the_job_on_both_and_requeues_it() {
    for rank in [0, 1] {
        let (cluster, mut workers) = cluster_of("ab", HASTY);
        let (id, tasks) = spanning(&cluster, "");
        let lost = usize::from(cluster.job(id)["hosts"][rank] == "b");
        drop(workers.remove(lost));
        until("the other host's task has ended", || !is_alive(tasks[1 - lost]));
        let job = cluster.wait_for_state(id, "pending");
        assert_has(
            job["attempts"][0]["reason"]["text"].as_str().unwrap(),
            &format!("{} was lost", ["a", "b"][lost]),
        );

        workers.push(worker(&cluster, ['a', 'b'][lost]));
        wait_for_attempt(&cluster, id, 2);
        until("the cut-off task has ended", || !is_alive(tasks[lost]));
    }
}

#[test]
fn a_worker_that_stops_requeues_the_job_though_its_command_fails_first() {
    let (cluster, workers) = cluster_of("ab", "");
    let (id, _) = spanning(&cluster, "");
    workers[usize::from(cluster.job(id)["hosts"][1] == "b")].signal(Signal::TERM);
    let job = cluster.wait_for_state(id, "pending");
    assert_eq!(of_attempts(&job, "/reason/code"), json!(["host_lost"]));
}

#[test]
fn a_parallel_job_preempts_and_is_preempted_whole() {
    let queues = "[[queue]]\nname = 'low'\n[[queue]]\nname = 'lend'\npriority = 1\npreempt = 'suspend'\n\
        [[queue]]\nname = 'top'\npriority = 2\npreempt = 'requeue'";
    let (cluster, _workers) = cluster_of("ab", queues);
    let singles = [(); 2].map(|()| running(&cluster, "--cpus 2"));
    let lent = running(&cluster, "--queue lend --nodes 2");
    singles.into_iter().for_each(|id| drop(cluster.wait_for_state(id, "suspended")));
    finish(&cluster, lent);

    cluster.done(quick(&cluster, "--queue top --nodes 2"));
    for id in singles {
        wait_for_attempt(&cluster, id, 2);
        finish(&cluster, id);
    }

    let (id, tasks) = spanning(&cluster, "--cpus 2");
    cluster.done(quick(&cluster, "--queue top"));
    assert_eq!(wait_for_attempt(&cluster, id, 2)["attempts"][0]["reason"]["code"], "preempted");
    assert!(!tasks.into_iter().any(is_alive));
}

#[test]
fn the_starts_of_the_largest_elastic_job_fit_their_frames() {
    let cluster = Cluster::without_workers("heartbeat_interval = '1m'");
    let offer = Offer { cpus: 1024, level: xce_protocol::codec::level::LEVEL, ..Offer::default() };
    let mut link = RawLink::joined(&cluster, "large", offer);
    quick(&cluster, "--tasks 1024:1024");
    let mut started = 0;
    while started < 1024 {
        link.order_that(|order| {
            let Order::Start { attempts, .. } = order else { return false };
            started += attempts.len();
            true
        });
    }
}

#[test]
fn a_job_whose_start_cannot_be_sent_fails_and_holds_nothing() {
    let long = "x".repeat(4 << 20);
    let cluster = Cluster::with_cpus(1, &format!("[[queue]]\nname = 'q'\npre_exec = ': {long}'"));
    let mut spec = JobSpec::command(["true"]).unwrap();
    let variable = |number| JobOption::Env(format!("V{number}={}", &long[..120_000]).into());
    spec.options.extend((0..110).map(variable));
    let id = client(&cluster, "state/admin.access").submit(vec![spec]).wait().unwrap().ids[0];
    assert_has(&failed_with(&cluster, id, "launch_failed").to_string(), "cannot be sent");
    assert_eq!(cluster.host("local")["cpus_used"], 0);
}
