//! `xcectl tasks`: starting tasks in a job, and seeing them through.

use std::io::Write;
use std::process::{Command, Stdio};

use rustix::process::Signal;

use crate::harness::{
    Cluster, Daemon, Group, Ran, assert_has, gate, is_alive, needs_root, signal, until,
};
use crate::parallel::{HASTY, cluster_of, sorted, worker};
use crate::probes::{FOR_EVER, pid_in};
use crate::scenario::*;

/// Job 1 has two slots, with a GPU each, on both `a` and `b`.
fn cluster_with_job(settings: &str) -> (Cluster, Vec<Daemon>) {
    let (cluster, workers) = cluster_of("ab", settings);
    running(&cluster, "--nodes 2 --tasks-per-node 2 --gpus 1");
    (cluster, workers)
}

fn tasks(cluster: &Cluster, options: &str, script: &str) -> Command {
    let mut command = cluster.xcectl(&format!("tasks --job 1 --host a,b {options} -- sh -c"));
    command.arg(script);
    command
}

fn lines_of(cluster: &Cluster, options: &str, script: &str) -> Vec<String> {
    sorted(Ran::of(&mut tasks(cluster, options, script)).ok().lines().map(Into::into))
}

/// Four tasks that run `script`, once each has written its pid.
fn in_background(
    cluster: &Cluster,
    options: &str,
    first: &str,
    script: &str,
) -> (Daemon, [u32; 4]) {
    let script = format!("{first}; echo $$ > pid$XCE_RANK; {script}");
    let client = Daemon::spawn(&mut tasks(cluster, options, &script), &cluster.path(""));
    (client, [0, 1, 2, 3].map(|rank| pid_in(cluster, &format!("pid{rank}"))))
}

#[test]
fn each_task_has_a_rank_its_own_gpu_and_the_callers_variables_and_folder() {
    let (cluster, _workers) = cluster_with_job("");
    let script = "echo $XCE_HOST $XCE_NODE_RANK $XCE_LOCAL_RANK/$XCE_LOCAL_SIZE $XCE_RANK/$XCE_SIZE $CUDA_VISIBLE_DEVICES $XCE_CPUS";
    let expected =
        ["0: a 0 0/2 0/4 0 1", "1: a 0 1/2 1/4 1 1", "2: b 1 0/2 2/4 0 1", "3: b 1 1/2 3/4 1 1"];
    assert_eq!(lines_of(&cluster, "--label", script), expected);
    assert_eq!(lines_of(&cluster, "--tasks 2", "echo $XCE_HOST $XCE_TASK_SET"), ["a 1", "b 1"]);

    let mut command = tasks(
        &cluster,
        "--tasks 1 --cwd tmp --env B=new",
        "echo $A $B $(basename $PWD) $XCE_JOB_ID",
    );
    assert_eq!(
        Ran::of(command.env("A", "kept").env("B", "old").env("XCE_JOB_ID", "9")).ok(),
        "kept new tmp 1\n"
    );
}

#[test]
fn an_ordinary_job_has_one_slot_and_tasks_may_share_a_gpu() {
    let (cluster, _workers) = cluster_of("a", "");
    assert_eq!(cluster.ok("run -- xcectl tasks -- printenv XCE_SIZE"), "1\n");
    assert_has(
        &cluster.fails("run -- xcectl tasks --tasks 2 -- true"),
        "has slots for 1 such task(s), not 2",
    );
    assert_eq!(
        cluster.ok("run -- xcectl tasks --tasks 3 --overlap -- printenv XCE_SIZE"),
        "3\n3\n3\n"
    );
    let shared = "run --tasks 2 --gpus 0.5 -- sh -c 'echo $CUDA_VISIBLE_DEVICES; xcectl tasks -- printenv CUDA_VISIBLE_DEVICES'";
    assert_eq!(cluster.ok(shared), "0\n0\n0\n");
}

#[test]
fn only_a_running_jobs_owner_starts_tasks_and_only_on_its_hosts() {
    let (cluster, _workers) = cluster_with_job("");
    let _other = worker(&cluster, 'c');
    let outside = cluster.run("tasks -- true");
    assert_eq!(outside.code, Some(2));
    assert_has(&outside.stderr, "this is not inside a job");
    let stranger = cluster.as_user("someone-else");
    let theirs = cluster.ok(&format!("{stranger} submit --hold -- true"));
    for (arguments, error) in [
        (format!("{stranger} tasks --job 1"), "who alone may start tasks in it"),
        (format!("tasks --job {theirs}"), "belongs to someone-else"),
        (format!("{stranger} tasks --job {theirs}"), "is not running"),
        ("tasks --job 1 --host c".into(), "has no host \"c\""),
        ("tasks --job 1 --nodes 3".into(), "has 2 host(s)"),
        ("tasks --job 1 --stdin 4".into(), "no rank 4 among 4"),
        ("tasks --job 1 --generation 1".into(), "is in generation 0, not 1"),
        ("tasks --job 1 --overlap --tasks 100000".into(), "at most 65536"),
        ("tasks --job 9".into(), "there is no job 9"),
    ] {
        assert_has(&cluster.fails(&format!("{arguments} -- touch ran")), error);
    }
    finish(&cluster, 1);
    assert_has(&cluster.fails("tasks --job 1 -- touch ran"), "job 1 has ended");
    assert_has(
        &cluster.fails("run --require host=a -- xcectl rsh b touch ran"),
        "has no host \"b\"",
    );
    assert!(!cluster.path("ran").exists());
}

#[test]
fn tasks_run_as_the_jobs_owner_who_cannot_change_the_host_files() {
    needs_root();
    let (cluster, _workers) = cluster_of("ab", "");
    let user = cluster.as_user("nobody");
    let id = running(&cluster, &format!("{user} --nodes 2"));
    let script = "id -un; wc -l < $XCE_HOSTFILE; rm -f $XCE_HOSTFILE 2> /dev/null || echo kept";
    let printed = cluster.ok(&format!("{user} tasks --job {id} -- sh -c '{script}'"));
    assert_eq!(sorted(printed.lines()), ["2", "2", "kept", "kept", "nobody", "nobody"]);
}

#[test]
fn one_failure_ends_the_rest_unless_told_otherwise_and_the_worst_code_comes_back() {
    let (cluster, _workers) = cluster_with_job(HASTY);
    let script = format!("[ $XCE_RANK = 2 ] && {{ {}; exit 3; }}; {FOR_EVER}", gate("fail"));
    let (mut client, pids) =
        in_background(&cluster, "", "[ $XCE_RANK = 0 ] && trap '' TERM", &script);
    cluster.touch("fail");
    assert_eq!(client.wait().code(), Some(3));
    assert_has(&client.log(), "task 2 on b exited with code 3");
    assert!(!pids.into_iter().any(is_alive));

    let chain = "[ $XCE_RANK = 0 ] || while [ ! -s last ] || kill -0 $(cat last) 2>/dev/null; do sleep 0.02; done";
    let script =
        format!("{chain}; [ $XCE_RANK = 0 ] && echo $$ > last; exit $((XCE_RANK == 2 ? 9 : 1))");
    let ran = Ran::of(&mut tasks(&cluster, "--keep-going --verbose", &script));
    assert_eq!((ran.code, ran.stderr.matches("exited with").count()), (Some(9), 4), "{ran:#?}");
    assert_eq!(ran.stderr.matches("started as process").count(), 4);

    let missing = cluster.run("tasks --job 1 -- no-such-program");
    assert_eq!(missing.code, Some(127));
    assert_has(&missing.stderr, "could not start: cannot run no-such-program");
}

#[test]
fn signals_reach_the_tasks_from_their_client_or_by_the_jobs_id() {
    let (cluster, _workers) = cluster_with_job("");
    let traps = "trap 'echo $XCE_RANK >> usr1' USR1; trap 'echo $XCE_RANK >> usr2' USR2";
    let (mut client, _) = in_background(&cluster, "", traps, FOR_EVER);
    client.signal(Signal::USR1);
    assert_eq!(sorted(cluster.wait_for_lines("usr1", 4)), ["0", "1", "2", "3"]);
    cluster.ok("signal --tasks USR2 1");
    cluster.wait_for_lines("usr2", 4);
    client.signal(Signal::TERM);
    assert_eq!(client.wait().code(), Some(143));
    // Its command has no trap, and would not have survived.
    finish(&cluster, 1);
}

#[test]
fn input_goes_to_one_task_or_all_and_output_to_whole_lines_or_files() {
    let (cluster, _workers) = cluster_with_job("");
    let counts = |options: &str| {
        let mut command = tasks(&cluster, &format!("--label {options}"), "wc -c");
        let mut client = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        client.stdin.take().unwrap().write_all(&[b'x'; 700_000]).unwrap();
        let output = String::from_utf8(client.wait_with_output().unwrap().stdout).unwrap();
        sorted(output.lines()).join(" ").replace("700000", "all")
    };
    assert_eq!(counts(""), "0: all 1: 0 2: 0 3: 0");
    assert_eq!(counts("--stdin 3"), "0: 0 1: 0 2: 0 3: all");
    assert_eq!(counts("--stdin all"), "0: all 1: all 2: all 3: all");

    let flood =
        Ran::of(&mut tasks(&cluster, "", "yes task-$XCE_RANK-says-this | head -200000")).ok();
    for rank in 0..4 {
        assert_eq!(
            flood.lines().filter(|line| *line == format!("task-{rank}-says-this")).count(),
            200_000
        );
    }

    cluster.write("1.2.log", "before\n");
    let ran = Ran::of(&mut tasks(
        &cluster,
        "--stdout %j.%t.log --tasks 3",
        "echo out $XCE_RANK; echo err >&2",
    ));
    assert_eq!((&*ran.stdout, &*ran.stderr), ("", "err\nerr\nerr\n"));
    assert_eq!(cluster.read("1.2.log"), "before\nout 2\n");
}

#[test]
fn sets_take_turns_at_the_slots_unless_they_overlap() {
    let (cluster, _workers) = cluster_with_job("");
    let holder = |name: &str| {
        let script = format!("echo $XCE_HOST$CUDA_VISIBLE_DEVICES >> held; {}", gate(name));
        Daemon::spawn(&mut tasks(&cluster, "--tasks 2", &script), &cluster.path(""))
    };
    let [mut first, _second] = ["first", "second"].map(holder);
    assert_eq!(sorted(cluster.wait_for_lines("held", 4)), ["a0", "a1", "b0", "b1"]);
    let _third = holder("third");
    assert_has(
        &Ran::of(&mut tasks(&cluster, "--tasks 1 --now", "true")).failed(),
        "have the slots",
    );
    assert_eq!(lines_of(&cluster, "--overlap", "echo").len(), 4);
    assert_eq!(cluster.lines("held").len(), 4);
    cluster.touch("first");
    assert!(first.wait().success());
    cluster.wait_for_lines("held", 6);
}

#[test]
fn what_a_task_leaves_behind_ends_with_it_and_tasks_end_with_their_client() {
    let (cluster, _workers) = cluster_with_job("heartbeat_interval = '200ms'");
    lines_of(&cluster, "--tasks 1", "sleep 1000 & echo $! > left");
    until("the task's child has ended", || !is_alive(pid_in(&cluster, "left")));

    let (client, pids) = in_background(&cluster, "", "true", FOR_EVER);
    signal(client.pid(), Signal::KILL);
    assert_eq!(lines_of(&cluster, "", "echo").len(), 4);
    until("the orphans have ended", || !pids.into_iter().any(is_alive));
}

/// Speaks PMI as MPICH does: puts a value, waits for the others, and prints its neighbour's.
const PMI_RING: &str = r#"
ask() { echo "cmd=$*" >&$PMI_FD; read -r reply <&$PMI_FD; }
ask init pmi_version=1 pmi_subversion=1
ask put kvsname=k key=rank$PMI_RANK value=from$PMI_RANK
echo $$ > pid$PMI_RANK
[ $PMI_RANK = 3 ] && until [ -e go ]; do sleep 0.02; done
ask barrier_in
ask get kvsname=k key=rank$(((PMI_RANK + 2) % PMI_SIZE))
echo "$PMI_RANK ${reply##*=}"
exit $((PMI_RANK == 1 ? 7 : 0))
"#;

#[test]
fn tasks_in_a_barrier_outlive_the_controller_and_a_worker() {
    let (mut cluster, mut workers) = cluster_of("ab", "");
    cluster.write("ring", PMI_RING);
    let command = "xcectl --connect-timeout 1ms tasks --keep-going --host a,b -- bash ring";
    let id = script(&cluster, "--nodes 2 --tasks-per-node 2 --stdout out --stderr none", command);
    (0..4).for_each(|rank| _ = pid_in(&cluster, &format!("pid{rank}")));

    cluster.crash_and_restart();
    drop(workers.pop());
    workers.push(worker(&cluster, 'b'));
    cluster.stop_controller(Signal::KILL);
    cluster.touch("go");
    cluster.start_controller();
    let job = cluster.ended(id);
    assert_eq!([&job["exit_code"], &job["attempt"]], [7, 1]);
    assert_eq!(sorted(cluster.lines("out")), ["0 from2", "1 from3", "2 from0", "3 from1"]);
}

#[test]
fn tasks_go_on_under_a_new_leader_and_keep_their_slots() {
    let mut group = Group::start("");
    let _workers = ['a', 'b'].map(|name| worker(&group, name));
    group.write("ring", PMI_RING);
    let id = script(
        &group,
        "--nodes 2 --tasks-per-node 2 --stdout out --stderr none",
        "xcectl tasks --keep-going -- bash ring",
    );
    (0..4).for_each(|rank| _ = pid_in(&group, &format!("pid{rank}")));
    group.kill_leader();
    assert_has(&group.fails(&format!("tasks --job {id} --now -- true")), "have the slots");
    group.touch("go");
    assert_eq!(group.ended(id)["exit_code"], 7);
    assert_eq!(sorted(group.lines("out")), ["0 from2", "1 from3", "2 from0", "3 from1"]);
}

#[test]
fn a_job_that_starts_tasks_while_no_controller_answers_waits_for_one() {
    let (mut cluster, _workers) = cluster_of("ab", "");
    let command =
        format!("echo > began; {}; xcectl tasks -- true & echo $! > client; wait $!", gate("go"));
    let id = script(&cluster, "--nodes 2", &command);
    cluster.wait_for_lines("began", 1);
    cluster.stop_controller(Signal::KILL);
    cluster.touch("go");
    let threads = format!("/proc/{}/task", pid_in(&cluster, "client"));
    until("it has tried to connect", || {
        std::fs::read_dir(&threads).map_or(true, |it| it.count() > 1)
    });
    cluster.start_controller();
    cluster.done(id);
}

#[test]
fn a_barrier_that_a_task_will_never_enter_fails_instead_of_hanging() {
    let (cluster, _workers) = cluster_with_job("");
    cluster.write("ring", PMI_RING.replace("until [ -e go ]; do sleep 0.02; done", "exit 0"));
    assert_has(
        &cluster.fails("tasks --job 1 -- bash ring"),
        "task 3 has ended while others wait for it in a barrier",
    );
}

#[test]
fn a_tasks_last_writers_finish_and_its_other_leftovers_are_reported() {
    let (cluster, _workers) = cluster_with_job("");
    // The writer goes on only once the task's first process is gone.
    let writer = "(while kill -0 $$ 2> /dev/null; do sleep 0.02; done; echo late) &";
    let written = Ran::of(&mut tasks(&cluster, "--tasks 2", writer));
    assert_eq!((written.stderr.clone(), written.ok()), ("".into(), "late\nlate\n".into()));
    let ended = Ran::of(&mut tasks(&cluster, "--tasks 2", "sleep 1000 &"));
    assert_has(&ended.stderr, "xce: task 1 had processes ended");
    ended.ok();
}
