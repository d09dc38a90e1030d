//! A host with a fault that passes fails no job, and opens again by itself.

use serde_json::json;

use crate::harness::{Cluster, assert_has, gate, needs_root, until};
use crate::probes::{compile, cramped_worker, of_attempts, wrapped_worker};

fn reason(cluster: &Cluster) -> String {
    cluster.host("a")["reason"].as_str().unwrap_or_default().into()
}

#[test]
fn the_job_that_fills_the_scratch_folder_is_named_and_the_host_reopens() {
    let cluster = Cluster::without_workers("");
    let arguments = "--cpus 3 --scratch-dir scratch";
    let (_worker, _) = cramped_worker(&cluster, "a", ("scratch", "2m"), arguments);
    let modest = cluster.submit("", &format!("seq 9 > $TMPDIR/f; echo >> ready; {}", gate("go")));
    cluster.wait_for_lines("ready", 1);
    let fill = format!("mkdir $TMPDIR/d; yes > $TMPDIR/d/f; echo >> ready; {}", gate("go"));
    let greedy = cluster.submit("", &fill);
    cluster.wait_for_lines("ready", 2);

    cluster.write("script", "#!/bin/sh\necho ran");
    let waiting = cluster.ok("submit script");
    until("the job is named", || reason(&cluster).contains(&format!("job {greedy} has the most")));
    assert_eq!(cluster.host("a")["state"], "closed");
    assert_has(&reason(&cluster), "No space left");
    cluster.touch("go");
    assert_eq!(of_attempts(&cluster.done(waiting.trim()), "/exit_code"), json!([null, 0]));
    cluster.done(modest);
    assert_eq!(cluster.host("a")["state"], "ok");
}

#[test]
fn a_host_whose_state_folder_was_full_reopens() {
    let cluster = Cluster::without_workers("");
    let (_worker, state) = cramped_worker(&cluster, "a", ("a.state", "512k"), "");
    assert!(std::fs::write(state.join("filler"), vec![1; 1 << 20]).is_err());
    let id = cluster.submit("", "true");
    cluster.wait_for_host("a", "closed");
    assert_has(&reason(&cluster), "cannot write the worker's journal");
    std::fs::remove_file(state.join("filler")).unwrap();
    cluster.done(id);
}

#[test]
fn a_failed_look_up_of_a_user_is_the_hosts_fault() {
    needs_root();
    let cluster = Cluster::without_workers("");
    compile(&cluster, "failing_names", &["-shared", "-fPIC", "-ldl"]);
    let preload = format!("LD_PRELOAD={}", cluster.path("failing_names").display());
    let _worker = wrapped_worker(&cluster, &preload, "a", "--cpus 2");
    cluster.touch("outage");
    let options = format!("{} --array 1-20 --stdout none", cluster.as_user("nobody"));
    let id = cluster.submit(&options, "true");
    until("the host has closed", || reason(&cluster).contains("cannot look up the user nobody"));
    std::fs::remove_file(cluster.path("outage")).unwrap();
    cluster.done(id);
}

#[test]
fn a_clock_that_jumps_ahead_does_not_end_a_workers_lifetime() {
    let cluster = Cluster::without_workers("");
    compile(&cluster, "stepped_clock", &["-shared", "-fPIC"]);
    let [library, step] = ["stepped_clock", "step"].map(|name| cluster.path(name));
    let wrapper = format!("LD_PRELOAD={} STEP_FILE={}", library.display(), step.display());
    let _worker = wrapped_worker(&cluster, &wrapper, "a", "--cpus 2 --lifetime 1h");
    let long = cluster.submit("--time 10m --no-requeue", &gate("go"));
    cluster.wait_for_state(long, "running");
    std::fs::File::create(step).unwrap().set_len(3 * 86_400).unwrap();
    cluster.done(cluster.submit("--time 10m", "true"));
    cluster.touch("go");
    cluster.done(long);
}

#[test]
fn a_folder_that_is_missing_for_a_moment_fails_no_job() {
    let cluster = Cluster::with_cpus(1, "");
    for (folder, output) in [("a", "log"), ("b", "none")] {
        let id = cluster.submit(&format!("--cwd {folder} --stdout {output}"), "true");
        cluster.wait_for_state(id, "running");
        std::fs::create_dir(cluster.path(folder)).unwrap();
        assert_eq!(cluster.done(id)["attempt"], 1);
    }
}
