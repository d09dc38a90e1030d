//! The API server before outside judges: schemathesis, promtool and Chromium. `make test` installs
//! them.

use std::fs::File;
use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Api, Cluster, Group, Ran, WITH_API, assert_has, gate, programs};

fn checker(name: &str) -> PathBuf {
    let path = programs().join("../api-checkers/bin").join(name);
    assert!(path.exists(), "{name} is missing; `make test` installs it");
    path
}

fn beside_the_page_s_test(name: &str) -> String {
    format!("{}/tests/web/{name}", env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn the_server_keeps_to_its_openapi_document() {
    let cluster =
        Cluster::without_workers(&format!("{WITH_API}[[resource]]\nname = 'licence'\ncount = 2"));
    let worker = cluster.worker("n1", "--cpus 2");
    cluster.ended(cluster.submit("--tasks 1:2 --mem 50M --time 1m --account a", "echo hi; exit 3"));
    cluster.done(cluster.submit("--array 1-2", "true"));
    cluster.write("flow.toml", "[[step]]\nname = 'a'\nrun = 'true'");
    cluster.ok("flow run flow.toml");
    // It submits random commands, none of which may run.
    drop(worker);
    let api = cluster.api();
    let mut schemathesis = cluster.command(checker("schemathesis"));
    schemathesis.args(["--config-file", &beside_the_page_s_test("schemathesis.toml"), "run"]);
    schemathesis.args([
        format!("{}/openapi.json", api.url),
        format!("-HAuthorization: Bearer {}", api.token),
    ]);
    let options = "--checks all --exclude-tag streams --max-examples 5 --seed 1 --no-color";
    let ran = Ran::of(schemathesis.args(options.split(' ')).env("LC_ALL", "C.UTF-8"));
    assert!(ran.code == Some(0), "{}\n{}", ran.stdout, ran.stderr);
    assert!(cluster.rows("jobs --all").len() > 3, "it submitted nothing");
}

fn checked_metrics(api: &Api) -> String {
    let text = api.request("/metrics", &["-H", "Authorization:"]).body;
    api.cluster.write("metrics.txt", &text);
    let file = File::open(api.cluster.path("metrics.txt")).unwrap();
    Ran::of(api.cluster.command(checker("promtool")).args(["check", "metrics"]).stdin(file)).ok();
    text
}

#[test]
fn metrics_count_what_happened_and_say_when_the_controller_is_away() {
    let cluster = Cluster::with_cpus(2, "[[queue]]\nname = 'a\\b'");
    let (_server, api) = cluster.apiserver("--listen 127.0.0.1:0");
    cluster.ended(cluster.submit("--array 0-2", "exit $XCE_ARRAY_INDEX"));
    cluster.wait_for_state(cluster.submit("--cpus 2", &gate("end")), "running");
    cluster.submit("--array 1-5 --hold", "true");
    let text = checked_metrics(&api);
    let value = |name: &str| {
        let found = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        found.unwrap_or_else(|| panic!("no {name} in:\n{text}")).parse::<f64>().unwrap()
    };
    assert_eq!(value(r#"xce_jobs{queue="a\\b",state="held"}"#), 5.0);
    assert_eq!(value(r#"xce_jobs_ended_total{queue="a\\b",state="failed"}"#), 2.0);
    assert_eq!(value(r#"xce_job_wait_seconds_count{queue="a\\b"}"#), 4.0);
    assert_eq!((value(r#"xce_hosts{state="ok"}"#), value("xce_cpus_used")), (1.0, 2.0));
    for part in ["commit", "scheduling", "event_loop"] {
        assert!(value(&format!("xce_{part}_latency_seconds_count")) >= 3.0, "{part}");
        assert!(value(&format!("xce_{part}_latency_seconds_sum")) > 0.0, "{part}");
    }
    assert_eq!(api.request("/healthz", &[]).status, 200);

    let mut overview = api.follow("/v1/overview", &[]);
    overview.wait_for_log("event: tick");
    cluster.controller().signal(Signal::STOP);
    assert_has(&checked_metrics(&api), "\nxce_controller_up 0\n");
    assert_eq!(api.request("/healthz", &[]).status, 503);
    overview.wait_for_log("event: outage");
}

/// Runs `tests/web/NAME.test.js` in the cluster's folder.
pub fn run_in_chromium(cluster: &Cluster, name: &str) {
    let mut node = cluster.command("node");
    node.env("PATH", format!("{}:{}", programs().display(), std::env::var("PATH").unwrap()));
    for name in ["CHROMIUM", "SCREENSHOTS", "PAGE_FROM_DISK", "PAGE_PATIENCE"] {
        node.envs(std::env::var_os(name).map(|value| (name, value)));
    }
    let ran = Ran::of(node.arg(beside_the_page_s_test(&format!("{name}.test.js"))));
    assert!(ran.code == Some(0), "{}\n{}", ran.stdout, ran.stderr);
}

#[test]
fn the_page_s_views_and_buttons_work() {
    run_in_chromium(&Cluster::with_cpus(4, WITH_API), "views");
}

#[test]
fn the_page_shows_only_what_is_so() {
    run_in_chromium(&Cluster::with_cpus(4, WITH_API), "freshness");
}

#[test]
fn the_page_acts_as_the_user_that_it_names() {
    run_in_chromium(&Cluster::without_workers(WITH_API), "session");
}

#[test]
fn the_page_keeps_lists_whole_and_the_user_s_place() {
    run_in_chromium(&Cluster::with_cpus(4, WITH_API), "lists");
}

#[test]
fn the_page_submits_jobs() {
    let settings = format!("{WITH_API}[[queue]]\nname = 'normal'\nmax_time = '2h'");
    run_in_chromium(&Cluster::with_cpus(4, &settings), "forms");
}

#[test]
fn the_page_works_behind_tls_and_through_a_failover() {
    let group = Group::start("");
    let _worker = group.worker("n1", "--cpus 2");
    group.make_api_certificate();
    let _server = group.apiserver("--listen 127.0.0.1:0 --tls-cert cert.pem --tls-key key.pem");
    let pids = group.running.iter().map(|(name, daemon)| (name.clone(), daemon.pid().into()));
    group.write("controllers.json", Value::Object(pids.collect()).to_string());
    run_in_chromium(&group, "failover");
}
