//! `xcectl usage` and `xcectl top`.

use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::harness::{Cluster, assert_has, gate, until};

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[track_caller]
fn assert_near(found: &Value, expected: f64) {
    assert!((number(found) / expected - 1.0).abs() < 1e-3, "{found} is not {expected}");
}

#[test]
fn usage_adds_up_the_attempts_within_a_period() {
    let groups = "[[user_group]]\nname = 'all'\nmembers = ['*']\n[[queue]]\nname = 'a'\n[[queue]]\nname = 'b'";
    let cluster = Cluster::without_workers(groups);
    let _worker = cluster.worker("n1", "--cpus 4 --gpus 0");
    let options = "--queue a --cpus 2 --gpus 0.5 --mem 100M --retries 1 --retry-delay 1ms";
    let retried = cluster.ended(cluster.submit(options, "seq 100000 > /dev/null; exit 1"));
    let elastic =
        cluster.done(cluster.submit("--queue b --tasks 3:3 --account '=1+1,\"x'", "true"));
    let sum = |list: &Value, field: &str| {
        list.as_array().unwrap().iter().map(|it| number(&it[field])).sum::<f64>()
    };
    let (attempts, members) = (&retried["attempts"], &elastic["attempts"][0]["members"]);

    let rows = cluster.rows("usage --by queue,group");
    let [a, b] = ["a", "b"].map(|queue| rows.iter().find(|row| row["queue"] == queue).unwrap());
    assert_eq!((&a["attempts"], &a["group"], &a["user"]), (&json!(2), &json!("all"), &Value::Null));
    assert_near(&a["cpu_hours"], 2.0 * sum(attempts, "run_time") / 3600.0);
    assert_near(&a["gpu_hours"], 0.5 * sum(attempts, "run_time") / 3600.0);
    assert_near(
        &a["cpu_efficiency"],
        sum(attempts, "cpu_time") / (2.0 * sum(attempts, "run_time")),
    );
    assert_near(&b["cpu_hours"], sum(members, "run_time") / 3600.0);
    assert_has(&cluster.ok("usage"), "CPU_HOURS");

    let split = elastic["submitted_at"].as_str().unwrap();
    for (period, queue) in [("--until", "a"), ("--since", "b")] {
        let rows = cluster.rows(&format!("usage --by queue {period} {split}"));
        assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["queue"])), [queue]);
    }
    assert_has(&cluster.fails("usage --since 1h --until 2h"), "must be before");
    assert_has(&cluster.ok("usage --by account --csv"), "\n\"'=1+1,\"\"x\",1,");
    assert!(!cluster.ok(&format!("{} usage --by account", cluster.as_user("ann"))).contains("1+1"));
}

#[test]
fn usage_counts_what_still_runs_and_goes_through_many_pages() {
    let cluster = Cluster::with_cpus(4, "");
    cluster.wait_for_state(cluster.submit("", &gate("end")), "running");
    let running = &cluster.rows("usage")[0];
    assert!(number(&running["cpu_hours"]) > 0.0 && running["cpu_efficiency"].is_null());
    // One more than a page has.
    let steps = (0..1001)
        .map(|step| format!("[[step]]\nname = 's{step}'\nrun = 'true'\nstdout = 'none'\n"));
    cluster.write("many.toml", String::from_iter(steps));
    cluster.ok("flow run many.toml");
    assert_eq!(cluster.rows("usage")[0]["attempts"], 1002);
}

#[test]
fn top_follows_the_cluster_in_a_terminal_and_prints_once_into_a_pipe() {
    let cluster = Cluster::with_cpus(2, "");
    let id = cluster.submit("--name 'a\x1b]0;title\x07'", &gate("end"));
    cluster.wait_for_state(id, "running");
    let once = cluster.ok("top");
    assert!(!once.contains('\x1b'));
    for part in ["1 of 1 host ok", "1/2", "local", "a\\u{1b}]0;title"] {
        assert_has(&once, part);
    }

    let mut script = cluster.command("script");
    script.args(["-qefc", "stty rows 30 cols 120; xcectl top --interval 100ms", "screen"]);
    let mut top = script.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let mut keyboard = top.stdin.take().unwrap();
    // Only the cells that change are sent, so the text has to be read off an emulated terminal.
    let visible = || {
        let mut terminal = vt100::Parser::new(30, 120, 0);
        terminal.process(&std::fs::read(cluster.path("screen")).unwrap_or_default());
        terminal.screen().contents()
    };
    let shows = |text: &str| until(&format!("top shows {text}"), || visible().contains(text));
    shows("q quit");
    cluster.submit("--name newcomer --cpus 2", "true");
    shows("newcomer");
    for (keys, text) in [("\x1b[B\r", "Job 2 newcomer"), ("\t", "SLOTS")] {
        keyboard.write_all(keys.as_bytes()).unwrap();
        shows(text);
    }
    cluster.controller().signal(rustix::process::Signal::STOP);
    shows("No controller answers");
    keyboard.write_all(b"q").unwrap();
    assert!(top.wait().unwrap().success());
    let screen = cluster.read("screen");
    assert!(screen.contains("\x1b[?1049l") && !screen.contains("\x1b]0;"));
}
