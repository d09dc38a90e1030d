//! Function tasks: warm helpers, results, and that one call's trouble stays its own.

use std::path::Path;

use rustix::process::Signal;
use xce_model::host::Offer;
use xce_model::job::{Calls, Ending, Exit, JobOption, JobSpec, Outcome, parse_option};
use xce_model::{AttemptId, JobId, Timestamp};
use xce_protocol::codec::level::LEVEL;
use xce_protocol::message::{Order, Report, Request};

use crate::harness::{Cluster, Ran, RawLink, assert_has, is_alive, needs_root, until};
use crate::scenario::client;

/// Enough for most calls to be followers of others.
const MANY: u32 = 20_000;

/// Makes `./libf.so` in the cluster's folder.
pub fn build_library(cluster: &Cluster, source: &str) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut cc = cluster.command("cc");
    cc.args("-std=c99 -Wall -Wextra -Werror -pedantic -shared -fPIC -o libf.so -I".split(' '));
    Ran::of(cc.args([root.join("include"), root.join(source)])).ok();
}

pub fn with_library(cluster: Cluster) -> Cluster {
    build_library(&cluster, "tests/cluster/c/functions.c");
    cluster
}

pub fn call(cluster: &Cluster, symbol: &str, options: &str) -> u64 {
    cluster.ok(&format!("submit --function ./libf.so:{symbol} {options}")).trim().parse().unwrap()
}

#[track_caller]
fn result(cluster: &Cluster, symbol: &str, options: &str) -> String {
    cluster.ok(&format!("results {}", call(cluster, symbol, &format!("--wait {options}"))))
}

fn numbers(text: &str) -> Vec<u32> {
    text.lines().map(|line| line.parse().unwrap()).collect()
}

#[track_caller]
fn assert_each_ran_once(cluster: &Cluster) {
    let mut ran = numbers(&cluster.read("ran"));
    ran.sort_unstable();
    assert!(ran.iter().copied().eq(1..=MANY), "{} calls", ran.len());
}

/// Starts an array in which one call hangs, and waits for all of the others.
fn with_one_hanging(cluster: &Cluster, hanging: u32) -> u64 {
    let id = call(cluster, "tally", &format!("--array 1-{MANY} --input 'hang={hanging};'"));
    until("the others are done", || cluster.job(id)["counts"]["done"] == MANY - 1);
    cluster.wait_for_state(format!("{id}_{hanging}"), "running");
    id
}

#[test]
fn any_bytes_go_in_and_come_out() {
    let cluster = with_library(Cluster::with_cpus(1, ""));
    let bytes: Vec<u8> = (0..=255).cycle().take(65_536).collect();
    cluster.write("bytes", &bytes);
    let output = cluster.xcectl("run --function libf.so:echo --input-file bytes").output().unwrap();
    assert!(output.status.success() && output.stdout == bytes, "{:?}", output.status);
    assert_eq!(cluster.rows("results 1")[0]["hex"].as_str().unwrap()[..6], *"000102");

    // More than one frame holds, both on the way to the controller and back.
    let id = call(&cluster, "echo", "--wait --array 1-300 --input-file bytes");
    let output = cluster.xcectl(&format!("results {id}")).output().unwrap();
    assert!(output.stdout == [&bytes[..], b"\n"].concat().repeat(300));
}

#[test]
fn a_helper_serves_one_job_or_array() {
    let cluster = with_library(Cluster::with_cpus(1, ""));
    for _ in 0..2 {
        assert_eq!(result(&cluster, "meddle", ""), "0 0 0 0");
        let of_array = result(&cluster, "meddle", "--array 1-100");
        assert!(of_array.starts_with("0 0 0 0\n") && of_array.contains(" 1 1 1\n"), "{of_array}");
    }
    let id = call(&cluster, "whoami", "--wait");
    assert_eq!(cluster.ok(&format!("logs {id}")), format!("printed by job {id}\n"));
    let said = cluster.ok(&format!("results {id}"));
    assert!(said.ends_with(&format!(" {id} -1 1")));
    assert!(!is_alive(said.split(' ').next().unwrap().parse().unwrap()));

    build_library(&cluster, "examples/functions/collatz.c");
    assert_eq!(result(&cluster, "collatz", "--input 27"), "111\n");
    assert_eq!(cluster.ok("run -- echo a command too"), "a command too\n");
}

#[test]
fn each_element_gets_its_own_line_however_the_file_was_saved() {
    let cluster = with_library(Cluster::with_cpus(2, ""));
    let clean: String = (0..MANY).map(|n| format!("line {n}\n")).collect();
    cluster.write("saved", format!("\u{feff}\r\n{}", clean.replace('\n', "\r\n \r\n")));
    assert!(result(&cluster, "echo", "--input-lines saved") == clean);

    cluster.write("three", "a\nb\nc");
    let id = call(&cluster, "both", "--wait --array 9,3,5 --input-lines three --input all");
    assert_eq!(cluster.ok(&format!("results {id}")), "all a\nall b\nall c\n");
    let again = cluster.ok(&format!("resubmit --wait {id}_9"));
    assert_eq!(cluster.ok(&format!("results {again}")), "all c\n");
    assert_has(&cluster.fails(&format!("resubmit {id} --array 1-9")), "none for element 1");
    let refused = cluster.fails("submit --function ./libf.so:echo --array 1-2 --input-lines three");
    assert_has(&refused, "3 inputs for 2 elements");
}

#[test]
fn the_jobs_of_a_pool_share_helpers_unless_they_differ() {
    let cluster = with_library(Cluster::with_cpus(1, ""));
    let helper =
        |options| result(&cluster, "whoami", options).split(' ').next().unwrap().to_owned();
    let first = helper("--pool a");
    assert_ne!(helper("--pool b"), first);
    assert_ne!(helper(""), first);
    assert_eq!(helper("--pool a"), first);
    assert_ne!(helper("--pool a --env A=1"), first);
}

#[test]
fn the_journal_drops_results_that_the_controller_has() {
    let cluster = with_library(Cluster::without_workers(""));
    let _worker = cluster.worker("a", "--cpus 1");
    cluster.write("bytes", [200; 65_536]);
    call(&cluster, "echo", "--wait --array 1-60 --input-file bytes");
    until("the journal is small", || {
        let used = Ran::of(cluster.command("du").args(["-sk", "a.state/journal"])).stdout;
        used.split('\t').next().unwrap().parse::<u32>().unwrap() < 3 << 10
    });
}

#[test]
fn it_runs_as_its_owner_and_nobody_else_sees_its_result() {
    needs_root();
    let cluster = with_library(Cluster::with_cpus(1, ""));
    let said = result(&cluster, "whoami", &cluster.as_user("nobody"));
    assert_eq!(said.split(' ').nth(1), Some("65534"));
    assert_has(
        &cluster.fails(&format!("results 1 {}", cluster.as_user("other"))),
        "belongs to nobody",
    );
}

#[test]
fn each_element_runs_once_and_has_its_own_record() {
    let cluster = with_library(Cluster::with_cpus(2, ""));
    let _second = cluster.worker("second", "--cpus 2");
    let id = call(&cluster, "tally", &format!("--wait --array 1-{MANY}"));
    assert_each_ran_once(&cluster);
    assert!(numbers(&cluster.ok(&format!("results {id}"))).into_iter().eq(1..=MANY));
    let rows = cluster.rows(&format!("jobs --elements {id}"));
    let is_whole =
        |row: &&serde_json::Value| row["started_at"].is_string() && row["hosts"][0].is_string();
    assert_eq!(rows.iter().filter(is_whole).count(), MANY as usize);
    // Calls that were reported in bulk have no events.
    let events = cluster.ok("--json events");
    let newest: serde_json::Value = serde_json::from_str(events.lines().last().unwrap()).unwrap();
    assert!(newest["sequence"].as_u64().unwrap() < MANY.into(), "{newest}");

    cluster.ok(&format!("requeue {id}_12345"));
    let again = cluster.done(format!("{id}_12345"));
    let attempts = again["attempts"].as_array().unwrap();
    assert_eq!(Vec::from_iter(attempts.iter().map(|it| it["attempt"].as_u64().unwrap())), [1, 2]);
    assert_eq!(cluster.ok(&format!("results {id}_12345")), "12345\n");
}

#[test]
fn a_crash_a_hang_or_a_failure_is_that_calls_alone() {
    let cluster = with_library(Cluster::with_cpus(2, ""));
    let mischief = "crash=1;crash=7001;crash=7002;hang=9003;fail=11004;";
    let id = call(&cluster, "tally", &format!("--array 1-{MANY} --time 3s --input '{mischief}'"));
    assert_eq!(cluster.ended(id)["counts"]["done"], MANY - 5);
    assert_each_ran_once(&cluster);
    let failed = cluster.rows(&format!("jobs --elements --state failed {id}"));
    let causes = failed
        .iter()
        .map(|row| (row["index"].as_u64().unwrap(), row["reason"]["code"].as_str().unwrap()));
    let expected =
        [(1, "signal"), (7001, "signal"), (7002, "signal"), (9003, "time_limit"), (11004, "exit")];
    assert_eq!(Vec::from_iter(causes), expected);
    let refused = cluster.run(&format!("results {id}_11004"));
    assert_eq!((refused.code, &*refused.stdout), (Some(1), "11004\n"));
}

#[test]
fn a_call_that_hangs_holds_no_other_back_and_can_be_cancelled() {
    // The third element is likely to have followers, and the other to be one.
    for hanging in [3, 15_000] {
        let cluster = with_library(Cluster::with_cpus(2, ""));
        let id = with_one_hanging(&cluster, hanging);
        cluster.ok(&format!("cancel {id}_{hanging}"));
        assert_eq!(cluster.ended(id)["counts"]["cancelled"], 1);
        assert_each_ran_once(&cluster);
    }
}

#[test]
fn a_call_that_is_under_way_outlives_its_worker_and_its_controller() {
    let mut cluster = with_library(Cluster::without_workers(""));
    let mut worker = cluster.worker("w", "--cpus 2");
    let id = with_one_hanging(&cluster, 15_000);
    worker.signal(Signal::KILL);
    worker.wait();
    cluster.crash_and_restart();
    let _worker = cluster.worker("w", "--cpus 2");
    cluster.touch("go");
    cluster.done(id);
    assert_each_ran_once(&cluster);
    assert!(numbers(&cluster.ok(&format!("results {id}"))).into_iter().eq(1..=MANY));
}

#[test]
fn no_call_is_lost_or_repeated_when_workers_are_killed_at_full_speed() {
    let cluster = with_library(Cluster::without_workers(""));
    let id = call(&cluster, "tally", &format!("--array 1-{MANY}"));
    for share in 1..5 {
        let mut worker = cluster.spawn_worker("w", "--cpus 2");
        until("more have run", || cluster.lines("ran").len() as u32 > MANY / 5 * share);
        worker.signal(Signal::KILL);
        worker.wait();
    }
    let _worker = cluster.worker("w", "--cpus 2");
    cluster.done(id);
    assert_each_ran_once(&cluster);
}

#[test]
fn a_huge_array_can_be_cancelled() {
    let cluster = with_library(Cluster::with_cpus(2, ""));
    let id = call(&cluster, "tally", "--array 1-10000000");
    cluster.wait_for_lines("ran", 5000);
    cluster.ok(&format!("cancel {id}"));
    let job = cluster.ended(id);
    // One in each slot may have been stopped after it had written.
    let uncounted = cluster.lines("ran").len() as u64 - job["counts"]["done"].as_u64().unwrap();
    assert!(job["state"] == "cancelled" && uncounted <= 2, "{uncounted} {job:#}");
}

#[test]
fn what_goes_wrong_is_named() {
    let cluster = with_library(Cluster::with_cpus(1, ""));
    for (function, options, code, cause) in [
        ("nosuch", "", "launch_failed", "undefined symbol: nosuch"),
        ("overflow", "", "bad_output", "65537 bytes; the limit is 65536"),
        ("leave", "--input 0", "bad_output", "without returning"),
        ("leave", "--input 4", "exit", "code 4"),
        ("hog", "--mem 50M", "out_of_memory", "50M"),
    ] {
        let job = cluster.ended(call(&cluster, function, options));
        assert_eq!(job["reason"]["code"], code, "{job:#}");
        assert_has(job["reason"]["text"].as_str().unwrap(), cause);
    }
    assert_has(&cluster.fails("run --function ./no.so:f"), "No such file");
    assert_has(&cluster.fails("submit --function libf.so"), "LIBRARY:SYMBOL");
    assert_has(
        &cluster.fails("submit --function libf.so:echo -- true"),
        "takes the place of a command",
    );
    assert_has(
        &cluster.fails("submit --function libf.so:echo --input-file /dev/zero"),
        "limit of 4M",
    );
    assert_has(
        &cluster.fails(&format!("results {}", cluster.submit("", "true"))),
        "runs a command",
    );
}

#[test]
fn hooks_surround_each_call_and_no_process_is_left() {
    let cluster = with_library(Cluster::with_cpus(1, ""));
    let hooks = "--pre-exec 'echo before >> ran' --post-exec 'echo after >> ran'";
    call(&cluster, "tally", &format!("--wait --array 1-2 {hooks}"));
    assert_eq!(cluster.lines("ran"), ["before", "1", "after", "before", "2", "after"]);
    assert!(!is_alive(result(&cluster, "daemonise", "").parse().unwrap()));
}

#[test]
fn a_step_can_be_a_function_that_another_step_builds() {
    let cluster = with_library(Cluster::with_cpus(1, ""));
    let steps = "[[step]]\nname = 'call'\nfunction = 'built.so:echo'\ninputs = ['a', 'b']\noutputs = ['ab']\n\
                 [[step]]\nname = 'build'\nrun = 'cp libf.so built.so'\ninputs = ['libf.so']\noutputs = ['built.so']";
    [("f.toml", steps), ("a", "1"), ("b", "2")]
        .into_iter()
        .for_each(|(name, text)| cluster.write(name, text));
    cluster.ok("flow run f.toml");
    assert_eq!(cluster.read("ab"), "12");
    assert_has(&cluster.run("flow run f.toml").stderr, "nothing to run");
    build_library(&cluster, "examples/functions/collatz.c");
    assert_has(&cluster.fails("flow run f.toml"), "undefined symbol: echo");
}

#[test]
fn a_step_that_fails_shows_what_its_function_gave_back() {
    let cluster = with_library(Cluster::with_cpus(1, ""));
    let step = "[[step]]\nname = 'call'\nfunction = './libf.so:complain'\ninputs = ['libf.so']";
    cluster.write("f.toml", format!("{step}\ninput = 'no <model>'"));
    assert_has(&cluster.fails("flow run f.toml --report r.html"), "result:  no <model>\n");
    assert_has(&cluster.read("r.html"), "<pre>no &lt;model&gt;</pre>");
}

#[test]
fn a_result_goes_only_with_the_launch_of_its_own_user_s_dependant() {
    let cluster = Cluster::without_workers("heartbeat_interval = '60s'\nhost_lost_after = '1h'");
    let offer = Offer { cpus: 4, level: LEVEL, ..Offer::default() };
    let mut worker = RawLink::joined(&cluster, "n1", offer);
    let submit = |user: &str, after: Option<&str>| {
        cluster.as_user(user);

        let mut spec = JobSpec::command(["helper"]).unwrap();
        spec.options.extend([
            JobOption::OwnHelper,
            parse_option("function", Some(b"module:name")).unwrap(),
        ]);
        spec.options
            .extend(after.map(|on| parse_option("after-any", Some(on.as_bytes())).unwrap()));
        client(&cluster, &format!("{user}.access")).submit(vec![spec]).wait().unwrap();
    };
    let finish = |worker: &mut RawLink, job| {
        let calls = Some(Calls { result: "secret".into(), ..Calls::default() }.into());
        let outcome = Outcome {
            exit: Some(Exit::Code(0)),
            calls,
            ..Outcome::bare(Ending::Finished, Timestamp::now())
        };
        let attempt = AttemptId { job: JobId(job), index: 0, number: 1, member: 0 };
        worker.send(&Request::Notify(vec![Report::Ended { attempt, outcome }]));
    };
    // History may be written between an end and the launch, which then goes without the result.
    let mut has_seen_result = false;
    for first in (1..30).step_by(3) {
        submit("ann", None);
        submit("bob", Some(&first.to_string()));
        submit("ann", Some(&first.to_string()));
        finish(&mut worker, first);
        for _ in 0..2 {
            worker.order_that(|order| {
                let Order::Start { job_launch, .. } = order else { return false };
                let has_result = !job_launch.dependency_results.is_empty();
                assert!(!has_result || job_launch.user == "ann");
                has_seen_result |= has_result;
                job_launch.job.0 > first
            });
        }
        finish(&mut worker, first + 1);
        finish(&mut worker, first + 2);
    }
    assert!(has_seen_result);
}
