//! Pre-exec and post-exec commands, a job's own and its queue's.

use serde_json::json;

use crate::harness::{Cluster, assert_has, gate, until};
use crate::probes::{
    FOR_EVER, Unprivileged, assert_waits, failed_with, of_attempts, pid_in, stat_field,
};

#[test]
fn the_queues_commands_surround_the_jobs_own_and_all_run_as_its_owner() {
    let queue = "[[queue]]\nname = 'normal'
        pre_exec = 'echo queue-pre $(id -un)'\npost_exec = 'echo queue-post $(id -un)'";
    let cluster = Cluster::with_cpus(1, queue);
    let options = Unprivileged::new(&cluster, "nobody").access
        + " --pre-exec 'echo kept > $TMPDIR/file; echo pre $(id -un)'"
        + " --post-exec 'echo post $XCE_EXIT_CODE $(cat $TMPDIR/file)'";
    let id = cluster.submit(&options, "echo job; exit 3");
    let job = failed_with(&cluster, id, "exit");
    let user = job["user"].as_str().unwrap();
    assert_eq!(
        cluster.ok(&format!("logs {id}")),
        format!("queue-pre {user}\npre {user}\njob\npost 3 kept\nqueue-post {user}\n")
    );
}

#[test]
fn a_failed_pre_exec_returns_the_job_to_pending() {
    let cluster = Cluster::with_cpus(1, "");
    let options =
        "--retry-delay 1ms --pre-exec 'test $XCE_ATTEMPT = 3' --post-exec 'echo post >> ran'";
    let job = cluster.done(cluster.submit(options, "echo job >> ran"));
    assert_eq!(
        of_attempts(&job, "/reason/code"),
        json!(["launch_failed", "launch_failed", "exit"])
    );
    assert_eq!(cluster.lines("ran"), ["job", "post"]);
}

#[test]
fn a_pre_exec_that_always_fails_ends_the_job_and_closes_no_host() {
    let queues = "[[queue]]\nname = 'normal'\n[[queue]]\nname = 'broken'\npre_exec = 'exit 6'";
    let cluster = Cluster::with_cpus(1, queues);
    for (options, cause) in [
        ("--pre-exec 'exit 5'", "the pre-exec command exited with code 5"),
        ("--queue broken", "the queue's pre-exec command exited with code 6"),
    ] {
        let id = cluster.submit(&format!("--retry-delay 1ms {options}"), "touch ran");
        let job = failed_with(&cluster, id, "launch_failed");
        assert_eq!(job["attempt"], 5);
        assert_has(job["reason"]["text"].as_str().unwrap(), cause);
    }
    assert!(!cluster.path("ran").exists());
    assert_eq!(cluster.host("local")["state"], "ok");
}

#[test]
fn the_post_exec_has_its_own_result_and_holds_the_slot() {
    let cluster = Cluster::with_cpus(1, "");
    let id = cluster.submit(&format!("--post-exec 'echo > post; {}; exit 4'", gate("go")), "true");
    cluster.wait_for_lines("post", 1);
    let next = cluster.submit("", "test -e go");
    assert_waits(&cluster, next);
    assert_eq!(cluster.host("local")["cpus_used"], 1);

    cluster.touch("go");
    let job = cluster.done(id);
    assert_eq!(json!([job["exit_code"], job["post_exec"]["exit_code"]]), json!([0, 4]));
    assert_has(&cluster.ok(&format!("show {id}")), "post-exec exited with code 4");
    cluster.done(next);
}

#[test]
fn the_post_exec_runs_after_a_cancel_and_after_a_time_limit() {
    let cluster = Cluster::with_cpus(1, "");
    let post_exec = "--post-exec 'echo $XCE_EXIT_CODE >> codes'";
    let id = cluster.submit(post_exec, "echo > ready; exec sleep 1000");
    cluster.wait_for_lines("ready", 1);
    cluster.ok(&format!("cancel {id}"));
    let late = cluster.submit(&format!("{post_exec} --time 100ms"), "exec sleep 1000");
    assert_eq!(failed_with(&cluster, late, "time_limit")["post_exec"]["exit_code"], 0);
    assert_eq!(cluster.lines("codes"), ["143", "143"]);
}

#[test]
fn a_cancel_ends_a_command_that_hangs() {
    let cluster = Cluster::with_cpus(1, "");
    for (hook, state) in [("pre-exec", "cancelled"), ("post-exec", "done")] {
        let id = cluster.submit(&format!("--{hook} 'echo > {hook}; {FOR_EVER}'"), "true");
        cluster.wait_for_lines(hook, 1);
        cluster.ok(&format!("cancel {id}"));
        assert_eq!(cluster.ended(id)["state"], state);
    }
}

#[test]
fn a_post_exec_has_only_the_rest_of_the_time_limit() {
    let cluster = Cluster::with_cpus(1, "kill_grace = '300ms'");
    let id = cluster.submit("--stdout log --time 1s --post-exec 'exec sleep 1000'", "true");
    assert_eq!(cluster.done(id)["post_exec"]["signal"], 15);
    assert_eq!(
        cluster.read("log"),
        "xce: job 1 had its post-exec ended on local: its time was up\n"
    );
}

#[test]
fn a_post_exec_can_be_suspended() {
    let cluster = Cluster::with_cpus(1, "");
    let id = cluster.submit("--post-exec 'echo $$ > pid; exec sleep 1000'", "true");
    let pid = pid_in(&cluster, "pid");
    cluster.wait_for_state(id, "running");
    for (verb, state) in [("suspend", "T"), ("resume", "S")] {
        cluster.ok(&format!("{verb} {id}"));
        until(&format!("the post-exec has felt the {verb}"), || stat_field(pid, 3) == state);
    }
}

#[test]
fn a_signal_that_nobody_would_get_is_refused() {
    let cluster = Cluster::with_cpus(2, "");
    let hook = |name| format!("--{name} 'echo >> {name}; {}'", gate(&format!("{name}.end")));
    let options = format!("--checkpoint-signal USR1 {} {}", hook("pre-exec"), hook("post-exec"));
    let id =
        cluster.submit(&options, &format!("trap 'echo > got' USR1; echo > job; {}", gate("got")));
    cluster.wait_for_lines("pre-exec", 1);
    cluster.wait_for_state(id, "running");
    assert_has(&cluster.fails("checkpoint 1"), "its pre-exec is still running");
    cluster.touch("pre-exec.end");
    cluster.wait_for_lines("job", 1);
    assert_has(&cluster.fails("signal --tasks USR1 1"), "job 1 has no tasks to signal");
    cluster.ok("checkpoint 1");
    cluster.wait_for_lines("post-exec", 1);
    assert_has(&cluster.fails("checkpoint 1"), "its command has ended");
}
