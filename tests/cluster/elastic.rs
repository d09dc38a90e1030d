//! Jobs that grow and shrink while they run.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Cluster, assert_has, gate, is_alive, until, until_some};
use crate::parallel::{HASTY, cluster_of, hosts_of, sorted, worker};
use crate::probes::{failed_with, of_attempts, pid_in, wait_for_attempt, wait_until_unused};
use crate::scenario::*;

/// Each member notes its pid and its members file. It exits with the code in `exit.MEMBER`, or
/// with 0 once there is an `exit`. `first` comes before all that.
fn elastic(cluster: &Cluster, options: &str, first: &str) -> u64 {
    let notes = "echo began $XCE_RANK/$XCE_SIZE; echo $XCE_MEMBERS_FILE > file.$XCE_MEMBER; echo $$ > pid.$XCE_MEMBER";
    let wait = "until [ -e exit ] || [ -s exit.$XCE_MEMBER ]; do sleep 0.02; done";
    script(
        cluster,
        options,
        &format!("{first}\n{notes}; {wait}; exit $(cat exit.$XCE_MEMBER 2>/dev/null || echo 0)"),
    )
}

fn pid_of(cluster: &Cluster, member: u64) -> u32 {
    pid_in(cluster, &format!("pid.{member}"))
}

/// What a member's own file says.
fn view_of(cluster: &Cluster, member: u64) -> Value {
    let path = cluster.wait_for_lines(&format!("file.{member}"), 1).remove(0);
    serde_json::from_str(&cluster.read(&path)).unwrap()
}

fn ids_in(roster: &Value) -> Vec<u64> {
    roster["members"]
        .as_array()
        .unwrap()
        .iter()
        .map(|member| member["member"].as_u64().unwrap())
        .collect()
}

/// Waits until the job has that many members, which all run and all agree with the controller.
#[track_caller]
fn settled(cluster: &Cluster, id: u64, size: usize) -> Value {
    cluster.wait_for_state(id, "running");
    until_some(&format!("job {id} has {size} members that agree"), || {
        let roster =
            Some(cluster.json(&format!("members {id}"))).filter(|it| it["size"] == size)?;
        let agrees = |(rank, member): (usize, u64)| {
            pid_of(cluster, member);
            let mut expected = roster.clone();
            expected["rank"] = rank.into();
            view_of(cluster, member) == expected
        };
        ids_in(&roster).into_iter().enumerate().all(agrees).then_some(roster)
    })
}

fn host_of_rank(roster: &Value, rank: usize) -> &str {
    roster["members"][rank]["host"].as_str().unwrap()
}

#[test]
fn it_starts_when_its_least_fits_grows_into_new_hosts_and_is_done_when_all_are() {
    let (cluster, _first) = cluster_of("a", "");
    let id = elastic(&cluster, "--nodes 2:3", "");
    waits(&cluster, id, "too_large");
    let mut watcher = cluster.daemon("xcectl", &format!("members {id} --watch"));
    let _second = worker(&cluster, 'b');
    let before = settled(&cluster, id, 2);
    watcher.wait_for_log("0 ");
    let _third = cluster.worker("c", "--label address=10.0.0.3");
    let _fourth = worker(&cluster, 'd');

    let roster = settled(&cluster, id, 3);
    assert_eq!((&roster["generation"], ids_in(&roster)), (&json!(1), vec![1, 2, 3]));
    assert_eq!(roster["members"][2]["address"], "10.0.0.3");
    watcher.wait_for_log(&format!(
        "1 {}:1 {}:1 c:1\n",
        host_of_rank(&before, 0),
        host_of_rank(&before, 1)
    ));

    cluster.write("exit.2", "0");
    assert_eq!(ids_in(&settled(&cluster, id, 2)), [1, 3]);
    cluster.touch("exit");
    assert_eq!(cluster.done(id)["attempts"][0]["members"].as_array().unwrap().len(), 3);
    assert!(watcher.wait().success());
    let logs =
        ["r0.g0", "r1.g0", "r2.g1"].map(|name| cluster.read(&format!("xce-{id}.{name}.out")));
    assert_eq!(logs, ["began 0/2\n", "began 1/2\n", "began 2/3\n"]);
    assert_eq!(cluster.ok(&format!("logs {id}")), logs.concat());
    assert_eq!(cluster.ok(&format!("logs {id} --rank 2")), logs[2]);
}

#[test]
fn leavers_are_told_and_have_returned_their_gpus_before_newcomers_start() {
    let (cluster, _workers) = cluster_of("ab", "kill_grace = '60s'");
    let leave =
        format!("cp $XCE_MEMBERS_FILE told.$XCE_MEMBER; {}; rmdir $GPU; exit 1", gate("leave"));
    let first =
        format!("GPU=$XCE_HOST$CUDA_VISIBLE_DEVICES; mkdir $GPU || exit; trap '{leave}' TERM");
    let id = elastic(&cluster, "--tasks 2:4 --gpus 1", &first);
    settled(&cluster, id, 4);
    let pids = [1, 2, 3, 4].map(|member| pid_of(&cluster, member));

    cluster.ok(&format!("resize {id} 4 --remove 1 --generation 0"));
    assert_eq!(ids_in(&settled(&cluster, id, 3)), [1, 3, 4]);
    let told: Value = serde_json::from_str(&cluster.wait_for_lines("told.2", 1)[0]).unwrap();
    assert_eq!((&told["generation"], &told["rank"]), (&json!(1), &Value::Null));
    assert_has(
        &cluster.fails(&format!("resize {id} --remove 1 --generation 0")),
        "is in generation 1, not 0",
    );
    assert!(pids.into_iter().all(is_alive) && cluster.job(id)["gpus"] == 4);

    cluster.touch("leave");
    let roster = settled(&cluster, id, 4);
    assert_eq!((&roster["generation"], ids_in(&roster)), (&json!(2), vec![1, 3, 4, 5]));
    cluster.ok(&format!("resize {id} 2"));
    assert_eq!(ids_in(&settled(&cluster, id, 2)), [1, 3]);
    until("the leavers have gone", || cluster.job(id)["gpus"] == 2);
    assert_eq!(pids.map(is_alive), [true, false, true, false]);
}

#[test]
fn a_resize_that_cannot_be_says_why_and_one_that_keeps_nobody_warns() {
    let (cluster, _workers) = cluster_of("ab", "");
    let (rigid, held) =
        (running(&cluster, "--nodes 2"), elastic(&cluster, "--nodes 1:2 --hold", ""));
    let id = elastic(&cluster, "--nodes 2:3", "");
    settled(&cluster, id, 2);
    for (arguments, error) in [
        (format!("{rigid} 1"), "is not elastic"),
        (format!("{held} 1"), "only a running job can be resized"),
        (format!("{id} 4"), "takes 2 to 3 members, not 4"),
        (format!("{id} --remove a"), "not 1; give a size too"),
        (format!("{id} 2 --remove 2"), "has no rank 2"),
        (format!("{id} 2 --remove z"), "has no member on \"z\""),
        (format!("{id} 2 {}", cluster.as_user("someone-else")), "belongs to"),
    ] {
        assert_has(&cluster.fails(&format!("resize {arguments}")), error);
    }
    assert_has(
        &cluster.run(&format!("resize {id} 2 --remove a,b")).stderr,
        "warning: no member of job 3 stays",
    );
    assert_eq!(ids_in(&settled(&cluster, id, 2)), [3, 4]);
    assert_has(&cluster.ok("events"), "with 2 member(s), and none of them was there before");
}

#[test]
fn resized_1_2_1_2_in_quick_succession_all_members_agree_on_one_generation() {
    let (mut cluster, _workers) = cluster_of("ab", "");
    let id = elastic(&cluster, "--nodes 1:2", "");
    settled(&cluster, id, 2);
    let (oldest, mut generation) = (pid_of(&cluster, 1), 0);
    for round in 0..5 {
        [1, 2, 1, 2].into_iter().for_each(|size| drop(cluster.ok(&format!("resize {id} {size}"))));
        if round == 2 {
            cluster.crash_and_restart();
        }
        let roster = settled(&cluster, id, 2);
        let later = roster["generation"].as_u64().unwrap();
        assert!(later >= generation + 2 && ids_in(&roster)[0] == 1 && is_alive(oldest), "{roster}");
        generation = later;
    }
    assert_eq!(cluster.json("cluster")["cpus_used"], 2);
}

#[test]
fn it_shrinks_for_more_urgent_work_only_and_grows_back() {
    let (cluster, _workers) = cluster_of("abc", "");
    let id = elastic(&cluster, "--nodes 1:3 --cpus 2", "");
    settled(&cluster, id, 3);
    let equal = quick(&cluster, "--cpus 2");
    waits(&cluster, equal, "resources");
    cluster.ok(&format!("cancel {equal}"));

    let urgent = running(&cluster, "--priority 1");
    assert_eq!(ids_in(&settled(&cluster, id, 2)), [1, 2]);
    let too_much = quick(&cluster, "--priority 1 --nodes 3 --cpus 2");
    waits(&cluster, too_much, "resources");
    cluster.ok(&format!("cancel {too_much}"));
    finish(&cluster, urgent);
    settled(&cluster, id, 3);

    let parallel = running(&cluster, "--priority 1 --nodes 2");
    assert_eq!(ids_in(&settled(&cluster, id, 1)), [1]);
    finish(&cluster, parallel);
    assert_eq!(ids_in(&settled(&cluster, id, 3))[0], 1);
}

#[test]
fn it_never_shrinks_to_a_member_on_a_silent_host() {
    let (cluster, mut workers) = cluster_of("ab", "");
    let id = elastic(&cluster, "--nodes 1:2 --cpus 2", "");
    let before = settled(&cluster, id, 2);
    let oldest = host_of_rank(&before, 0);
    drop(workers.remove(usize::from(oldest == "b")));
    cluster.wait_for_host(oldest, "unavail");

    let urgent = quick(&cluster, "--priority 1");
    waits(&cluster, urgent, "resources");
    assert_eq!(cluster.json(&format!("members {id}"))["size"], 2);
    cluster.ok(&format!("resize {id} 1"));
    assert_eq!(ids_in(&settled(&cluster, id, 1)), ids_in(&before)[1..]);
    assert_has(&cluster.fails(&format!("logs --rank 7 {id}")), "no member has had rank 7");
}

#[test]
fn it_leaves_a_host_that_drains_or_is_lost_and_is_requeued_below_its_least() {
    let (cluster, mut workers) = cluster_of("abcd", HASTY);
    let id = elastic(&cluster, "--nodes 2:4", "");
    settled(&cluster, id, 4);
    cluster.ok("host drain d");
    workers.pop().unwrap().wait();
    assert_eq!(hosts_of(&cluster.job(id)), "abc");
    drop(workers.pop());
    let survivors = ids_in(&settled(&cluster, id, 2));
    assert_eq!(hosts_of(&cluster.job(id)), "ab");

    // At its least, a spare host takes the place of one that stops.
    cluster.ok(&format!("resize {id} 2"));
    let _spare = worker(&cluster, 'e');
    workers[1].signal(Signal::TERM);
    until("it is on the spare", || hosts_of(&cluster.job(id)) == "ae");
    let roster = settled(&cluster, id, 2);
    assert!(survivors.contains(&ids_in(&roster)[0]) && cluster.job(id)["attempt"] == 1);

    let last = pid_of(&cluster, ids_in(&roster)[1]);
    drop(workers.remove(0));
    assert_eq!(
        of_attempts(&cluster.wait_for_state(id, "pending"), "/reason/code"),
        json!(["host_lost"])
    );
    assert!(!is_alive(last));
    let _another = worker(&cluster, 'f');
    let job = wait_for_attempt(&cluster, id, 2);
    let log = format!(".r0.g{}.out", job["attempts"][1]["members"][0]["generation"]);
    assert_has(job["stdout"].as_str().unwrap(), &log);
    assert!(
        cluster.json(&format!("members {id}"))["generation"].as_u64()
            > roster["generation"].as_u64()
    );
}

#[test]
fn a_failing_member_is_replaced_as_often_as_asked_and_then_ends_the_job() {
    let (cluster, _workers) = cluster_of("ab", "");
    let id = elastic(&cluster, "--nodes 2:2 --replace 1", "");
    let before = settled(&cluster, id, 2);
    cluster.write("exit.1", "5");
    pid_of(&cluster, 3);
    let roster = settled(&cluster, id, 2);
    assert_eq!((&roster["generation"], ids_in(&roster)), (&json!(1), vec![2, 3]));
    assert_eq!(host_of_rank(&roster, 1), host_of_rank(&before, 0));

    cluster.write("exit.3", "6");
    assert_eq!(failed_with(&cluster, id, "exit")["exit_code"], 6);
    assert!(!is_alive(pid_of(&cluster, 2)));
    ["a", "b"].into_iter().for_each(|host| wait_until_unused(&cluster, host));
}

#[test]
fn a_job_that_is_kept_open_runs_again_when_resized_until_it_is_closed_or_out_of_time() {
    let (cluster, _workers) = cluster_of("ab", "");
    let id = cluster.submit("--tasks 1:3 --keep-open", "echo $XCE_MEMBER >> ran");
    waits(&cluster, id, "no_members");
    assert_eq!(cluster.json("cluster")["cpus_used"], 0);
    cluster.ok(&format!("resize {id} 2"));
    assert_eq!(sorted(cluster.wait_for_lines("ran", 5)), ["1", "2", "3", "4", "5"]);
    waits(&cluster, id, "no_members");
    cluster.ok(&format!("resize {id} 0"));
    cluster.done(id);

    for (verb, state) in [("cancel", "cancelled"), ("update --time 500ms", "failed")] {
        let id = quick(&cluster, "--tasks 1:3 --keep-open --time 1h");
        waits(&cluster, id, "no_members");
        cluster.ok(&format!("{verb} {id}"));
        assert_eq!(cluster.ended(id)["state"], state);
    }
}

#[test]
fn a_leaver_that_can_checkpoint_is_asked_to_first() {
    let (cluster, _workers) = cluster_of("ab", "kill_grace = '60s'");
    let first = "trap 'echo $XCE_MEMBER >> saved; xcectl checkpoint --done' USR1";
    let id = elastic(&cluster, "--nodes 1:2 --checkpoint-signal USR1", first);
    settled(&cluster, id, 2);
    cluster.ok(&format!("resize {id} 1"));
    until("the leaver has ended", || !is_alive(pid_of(&cluster, 2)));
    assert_eq!((cluster.lines("saved"), is_alive(pid_of(&cluster, 1))), (vec!["2".into()], true));
}
