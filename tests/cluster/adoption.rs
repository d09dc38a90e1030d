//! Jobs outlive their worker, and a worker outlives its shepherds.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cluster, assert_has, gate, is_alive, signal, until};
use crate::probes::{FOR_EVER, failed_with, hog, of_attempts, pid_in, wrapped_worker};

#[test]
fn a_restarted_worker_adopts_a_job_and_its_exit_code_arrives() {
    let cluster = Cluster::without_workers("");
    let mut worker = cluster.worker("a", "--cpus 1");
    let id = cluster.submit("", &format!("echo $$ >> pid; {}; echo late; exit 7", gate("go")));
    let pid = pid_in(&cluster, "pid");
    let next = cluster.submit("", "test -e go");
    for ending in [Signal::KILL, Signal::HUP, Signal::KILL] {
        worker.signal(ending);
        worker.wait();
        worker = cluster.worker("a", "--cpus 1");
        assert!(is_alive(pid));
    }
    cluster.touch("go");
    assert_eq!(of_attempts(&cluster.ended(id), "/exit_code"), json!([7]));
    assert_eq!(cluster.lines("pid").len(), 1);
    assert_eq!(cluster.ok(&format!("logs {id}")), "late\n");
    cluster.done(next);
}

#[test]
fn an_upgrade_replaces_the_program_under_running_jobs() {
    let cluster = Cluster::without_workers("");
    let mut old = wrapped_worker(&cluster, "", "a", "--cpus 2");
    std::fs::remove_file(cluster.path("a.worker")).unwrap();
    let id = cluster.submit("", &format!("echo $$ > pid; {}; exit 7", gate("go")));
    pid_in(&cluster, "pid");
    old.signal(Signal::HUP);
    assert!(old.wait().success());

    let _new = cluster.worker("a", "--cpus 2");
    cluster.touch("go");
    assert_eq!(of_attempts(&cluster.ended(id), "/exit_code"), json!([7]));
}

#[test]
fn an_adopted_job_still_obeys_verbs_and_limits() {
    let cluster = Cluster::without_workers("");
    let worker = cluster.worker("a", "--cpus 2");
    let paused = cluster.submit("", &format!("echo $$ > paused; {FOR_EVER}"));
    let script = format!("echo $$ > greedy; {}; {}", gate("go"), hog("64M"));
    let greedy = cluster.submit("--mem 32M", &script);
    let [pid, _] = ["paused", "greedy"].map(|file| pid_in(&cluster, file));
    cluster.ok(&format!("suspend {paused}"));
    cluster.wait_for_state(paused, "suspended");

    drop(worker);
    let _worker = cluster.worker("a", "--cpus 2");
    cluster.touch("go");
    failed_with(&cluster, greedy, "out_of_memory");
    assert_eq!(cluster.job(paused)["state"], "suspended");
    cluster.ok(&format!("resume {paused}"));
    cluster.wait_for_state(paused, "running");
    cluster.ok(&format!("cancel {paused}"));
    assert_eq!(cluster.ended(paused)["state"], "cancelled");
    assert!(!is_alive(pid));
}

#[test]
fn shepherds_that_nobody_adopts_exit_and_leave_their_results() {
    let cluster = Cluster::without_workers("");
    let worker = cluster.worker("a", "--cpus 2");
    let id = cluster.submit("", &format!("echo $PPID > busy; {}; exit 7", gate("go")));
    let busy = pid_in(&cluster, "busy");
    cluster.done(cluster.submit("", "echo $PPID > idle"));
    let idle = pid_in(&cluster, "idle");

    drop(worker);
    until("the idle shepherd has exited", || !is_alive(idle));
    assert!(is_alive(busy));
    cluster.touch("go");
    until("the busy shepherd has exited", || !is_alive(busy));
    let _worker = cluster.worker("a", "");
    assert_eq!(of_attempts(&cluster.ended(id), "/exit_code"), json!([7]));
}

#[test]
fn the_job_of_a_killed_shepherd_is_cleaned_up_and_reported() {
    for is_worker_away in [false, true] {
        let cluster = Cluster::without_workers("");
        let mut worker = Some(cluster.worker("a", "--cpus 2"));
        let bystander = cluster.submit("", &gate("go"));
        cluster.write("stay", "echo $$ >> pids; exec sleep 1000");
        let script = "echo $PPID > shepherd; echo $TMPDIR > tmpdir; touch $TMPDIR/file
            (setsid sh stay &); (env -i sh stay &); env -i setsid sh stay & . ./stay";
        let id = cluster.submit("", script);
        let pids = cluster.wait_for_lines("pids", 4);
        cluster.wait_for_state(bystander, "running");

        worker.take_if(|_| is_worker_away);
        let shepherd = pid_in(&cluster, "shepherd");
        signal(shepherd, Signal::KILL);
        until("the shepherd is dead", || !is_alive(shepherd));
        let _worker = worker.unwrap_or_else(|| cluster.worker("a", "--cpus 2"));
        assert_eq!(failed_with(&cluster, id, "host_lost")["attempt"], 1);
        assert!(!pids.iter().any(|pid| is_alive(pid.parse().unwrap())));
        assert!(!cluster.path(&cluster.lines("tmpdir")[0]).exists());

        cluster.done(cluster.submit("", "touch go"));
        cluster.done(bystander);
    }
}

#[test]
fn retries_cover_a_killed_shepherd() {
    let cluster = Cluster::with_cpus(1, "");
    let script = format!("[ $XCE_ATTEMPT = 2 ] && exit; echo $PPID > shepherd; {FOR_EVER}");
    let id = cluster.submit("--retries 1 --retry-delay 10ms", &script);
    signal(pid_in(&cluster, "shepherd"), Signal::KILL);
    assert_eq!(of_attempts(&cluster.done(id), "/reason/code"), json!(["host_lost", "exit"]));
}

#[test]
fn a_new_worker_waits_for_the_last_to_let_go_of_the_folder() {
    let cluster = Cluster::without_workers("");
    let mut worker = cluster.worker("a", "");
    for ending in [Signal::HUP, Signal::KILL, Signal::HUP] {
        let mut next = cluster.spawn_worker("a", "");
        worker.signal(ending);
        next.wait_for_log("joined");
        worker = next;
    }
}

#[test]
fn a_folder_with_jobs_is_refused_to_a_worker_of_another_name() {
    let cluster = Cluster::without_workers("");
    let worker = cluster.worker("a", "");
    let id = cluster.submit("", &format!("echo $$ > pid; {}", gate("go")));
    pid_in(&cluster, "pid");
    drop(worker);
    let renamed =
        || cluster.daemon("xce-worker", "--access workers.access --name b --state-dir a.state");
    let mut refused = renamed();
    assert!(!refused.wait().success());
    assert_has(&refused.log(), "has jobs of the worker a");

    let mut worker = cluster.worker("a", "");
    cluster.touch("go");
    assert_eq!(cluster.done(id)["attempt"], 1);
    worker.signal(Signal::USR1);
    worker.wait();
    renamed().wait_for_log("joined");
}

#[test]
fn a_worker_with_another_state_folder_ends_its_hosts_old_jobs_and_no_others() {
    let script = "[ $XCE_ATTEMPT = 2 ] && exec flock -n lock.$XCE_JOB_ID true
        echo $PPID $TMPDIR > $XCE_JOB_ID; exec flock lock.$XCE_JOB_ID sh -c 'echo $$ >> pids; exec sleep 1000'";
    let start = |cluster: &Cluster, name, count| {
        let worker = cluster.worker(name, "--cpus 2");
        let before = cluster.lines("pids").len();
        for _ in 0..count {
            cluster.submit("", script);
        }
        (worker, cluster.wait_for_lines("pids", before + count).split_off(before))
    };
    let all_live = |pids: &[String]| pids.iter().all(|pid| is_alive(pid.parse().unwrap()));
    let (cluster, elsewhere) = (Cluster::without_workers(""), Cluster::without_workers(""));
    let (old, old_jobs) = start(&cluster, "a", 2);
    // These jobs have no worker either, but belong to another host and to another cluster.
    let bystanders = [start(&cluster, "b", 1).1, start(&elsewhere, "a", 1).1].concat();
    let replace = || {
        cluster.daemon("xce-worker", "--access workers.access --name a --cpus 2 --state-dir new")
    };

    assert!(!replace().wait().success());
    assert!(all_live(&old_jobs));

    drop(old);
    let [first, second] = ["1", "2"].map(|id| cluster.lines(id).remove(0));
    signal(second.split_once(' ').unwrap().0.parse().unwrap(), Signal::KILL);
    cluster.wait_for_host("a", "unavail");
    let mut new = replace();
    new.wait_for_log("joined");
    assert!(!old_jobs.iter().any(|pid| is_alive(pid.parse().unwrap())));
    assert!(!cluster.path(first.split_once(' ').unwrap().1).exists());
    for id in [1, 2] {
        assert_eq!(of_attempts(&cluster.done(id), "/reason/code"), json!(["host_lost", "exit"]));
    }
    assert!(all_live(&bystanders));
}
