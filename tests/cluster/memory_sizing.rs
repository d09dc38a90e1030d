//! Memory that changes after submission: `--mem auto`, growth, and more for a running job.

use serde_json::Value;

use crate::harness::{Cluster, assert_has, gate, until};
use crate::probes::failed_with;

const MIB: u64 = 1 << 20;

/// Holds this much for long enough to be sampled, and then succeeds.
fn uses(size: &str) -> String {
    format!(
        "dd if=/dev/zero bs={size} count=1 2>/dev/null | (head -c 1; sleep 0.7; cat) > /dev/null"
    )
}

fn limits_in_mib(job: &Value) -> Vec<u64> {
    let attempts = job["attempts"].as_array().unwrap().iter();
    attempts.map(|attempt| attempt["mem"].as_u64().unwrap_or(0) / MIB).collect()
}

#[test]
fn auto_asks_for_what_the_users_earlier_jobs_of_that_name_needed() {
    let cluster = Cluster::without_workers("");
    let _worker = cluster.worker("a", "--cpus 1 --mem 2G");
    let script = format!("echo $XCE_MEM >> limits; {}", uses("20M"));
    // The second job is sized while it waits, and not once at its submission.
    let ids = [(); 2].map(|()| cluster.submit("--name sort --mem auto:1500M", &script));
    let [first, second] = ids.map(|id| limits_in_mib(&cluster.done(id)));
    assert_eq!(first, [1500]);
    assert!(matches!(second[..], [100..140]), "{second:?}");
    assert_eq!(cluster.lines("limits"), [first[0], second[0]].map(|it| (it * MIB).to_string()));

    let other_name = cluster.submit("--name other --mem auto", "true");
    assert_eq!(limits_in_mib(&cluster.done(other_name)), [1024]);
    let too_much = cluster.submit("--name large --mem AUTO:1T", "true");
    assert_eq!(limits_in_mib(&cluster.done(too_much)), [2048]);
    let ann = cluster.as_user("ann");
    let id = cluster.ok(&format!("{ann} submit --hold --name sort --mem auto:1500M -- true"));
    assert_eq!(cluster.job(id.trim())["mem"], 1500 * MIB);
}

#[test]
fn what_was_learnt_outlasts_a_crash_and_too_little_costs_no_retry() {
    let mut cluster = Cluster::without_workers("");
    let _worker = cluster.worker("a", "--cpus 1 --mem 2G");
    cluster.done(cluster.submit("--name sort", "true"));
    cluster.crash_and_restart();
    let limits =
        limits_in_mib(&cluster.done(cluster.submit("--name sort --mem auto:1G", &uses("100M"))));
    assert!(matches!(limits[..], [60..90, 1024]), "{limits:?}");

    cluster.done(cluster.submit("--name index", "true"));
    let limits =
        limits_in_mib(&cluster.done(cluster.submit("--name index --mem auto", &uses("100M"))));
    assert_eq!(limits, [limits[0], 2 * limits[0]]);
    let capped = cluster.submit("--name cut --mem auto:50M", &uses("100M"));
    assert_eq!(limits_in_mib(&failed_with(&cluster, capped, "out_of_memory")), [50]);
}

#[test]
fn auto_stays_within_the_queues_limit() {
    let cluster =
        Cluster::with_cpus(1, "[[queue]]\nname = 'q'\nmax_mem = '80M'\ndefault_mem = '30M'");
    assert_has(&cluster.fails("submit --mem auto:1G -- true"), "more than queue q allows");
    assert_has(&cluster.fails("submit --mem auto:lots -- true"), "--mem");
    let id = cluster.submit("--mem auto", &uses("100M"));
    assert_eq!(limits_in_mib(&failed_with(&cluster, id, "out_of_memory")), [30, 60, 80]);
}

#[test]
fn a_number_is_never_lowered_but_show_suggests_a_better_one() {
    let cluster = Cluster::without_workers("");
    let _worker = cluster.worker("a", "--cpus 1 --mem 2G");
    cluster.done(cluster.submit("--name sort --mem 1G", "true"));
    let id = cluster.submit("--name sort --mem 1G", "true");
    let job = cluster.done(id);
    assert_eq!(limits_in_mib(&job), [1024]);
    let suggested = job["suggested_mem"].as_u64().unwrap() / MIB;
    assert!((64..100).contains(&suggested), "{suggested}");
    assert_has(&cluster.ok(&format!("show {id}")), &format!("--mem {suggested}M"));
    assert_eq!(
        cluster.done(cluster.submit("--name sort --mem 70M", "true"))["suggested_mem"],
        Value::Null
    );
}

#[test]
fn a_running_job_gets_more_memory_if_that_is_free() {
    let cluster = Cluster::without_workers("");
    let worker = cluster.worker("a", "--cpus 2 --mem 500M");
    let ask = "xcectl update $XCE_JOB_ID --mem 200M && echo >> raised";
    let id = cluster.submit("--mem 60M", &format!("{ask}; {}; {}", gate("go"), uses("100M")));
    cluster.wait_for_lines("raised", 1);
    assert_eq!(cluster.host("a")["mem_used"], 200 * MIB);

    let neighbour = cluster.submit("--mem 250M", &gate("go"));
    cluster.wait_for_state(neighbour, "running");
    assert_has(
        &cluster.fails(&format!("update {id} --mem 300M")),
        "100M more on a, which has 50M free",
    );
    assert_has(&cluster.fails(&format!("update {id} --mem 100M")), "cannot be lowered");
    drop(worker);
    let _worker = cluster.worker("a", "--cpus 2 --mem 500M");
    cluster.touch("go");
    assert_eq!(limits_in_mib(&cluster.done(id)), [200]);
}

#[test]
fn a_job_without_a_request_that_gave_way_runs_again_once_there_is_room() {
    let cluster = Cluster::without_workers("");
    let _worker = cluster.worker("a", "--cpus 2 --mem 300M");
    let owner = cluster.submit("--mem 300M", &gate("go"));
    cluster.wait_for_state(owner, "running");
    let until_go = format!(
        "dd if=/dev/zero bs=60M count=1 2>/dev/null | (head -c 1; {}; cat) > /dev/null",
        gate("go")
    );
    let id = cluster.submit("", &until_go);
    until("the job waits for memory", || cluster.job(id)["reason"]["code"] == "resources");
    cluster.touch("go");
    assert_eq!(limits_in_mib(&cluster.done(id)), [0, 300]);
    assert_eq!(cluster.done(owner)["attempt"], 1);
}

#[test]
fn growth_stops_where_the_submit_hook_would_refuse_the_job() {
    let mut cluster = Cluster::unstarted("[hooks]\non_submit = 'sh policy'");
    let mem = r#"sed -E 's/.*"mem":([0-9]+).*/\1/'"#;
    cluster.write(
        "policy",
        format!("[ $({mem}) -le {} ] || {{ echo too much >&2; exit 1; }}", 70 * MIB),
    );
    cluster.start_controller();
    let id = cluster.submit("--mem 20M --mem-growth 1.5", &uses("100M"));
    assert_eq!(limits_in_mib(&failed_with(&cluster, id, "out_of_memory")), [20, 30, 45, 67]);
    assert_has(&cluster.fails("submit --mem auto -- true"), "too much");
    cluster.done(cluster.submit("--mem auto:70M", "true"));
}
