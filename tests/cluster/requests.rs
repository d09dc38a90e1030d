//! Requests for each host or for the whole job, and what steps take out of a job's grant.

use serde_json::json;

use crate::harness::{Cluster, Ran, assert_has, gate, until};
use crate::parallel::{cluster_of, sorted};
use crate::probes::{configured_worker, failed_with, hog};
use crate::scenario::*;

const LICENCES: &str = "[[resource]]\nname = 'licence'\ncount = 2";

fn task_lines(cluster: &Cluster, options: &str, script: &str) -> Vec<String> {
    let mut command = cluster.xcectl(&format!("tasks --job 1 {options} -- sh -c"));
    sorted(Ran::of(command.arg(script)).ok().lines().map(Into::into))
}

#[test]
fn gpus_per_node_are_whole_whatever_the_tasks() {
    let cluster = Cluster::without_workers("");
    let _worker = cluster.worker("a", "--cpus 4 --gpus 0,1,2");
    let id = running(&cluster, "--tasks 3 --gpus-per-node 2");
    assert_eq!(task_lines(&cluster, "", "echo $CUDA_VISIBLE_DEVICES"), ["0,1"; 3]);
    assert_eq!((&cluster.job(id)["gpus"], &cluster.host("a")["gpus_used"]), (&json!(2), &json!(2)));
    assert_eq!(cluster.ok("run --gpus 0.5 -- printenv CUDA_VISIBLE_DEVICES"), "2\n");
    let second = quick(&cluster, "--gpus-per-node 2");
    waits(&cluster, second, "resources");
    finish(&cluster, id);
    assert_eq!(cluster.done(second)["attempts"][0]["gpus"], json!(["0", "1"]));
}

#[test]
fn memory_per_node_is_held_once_on_each_host_and_is_the_limit() {
    let (cluster, _workers) = cluster_of("ab", "");
    let id = running(&cluster, "--nodes 2 --tasks 3 --mem-per-node 600M");
    for host in ["a", "b"] {
        assert_eq!(cluster.host(host)["mem_used"], 600 << 20);
    }
    assert_eq!(cluster.job(id)["mem"], 1200 << 20);
    assert_has(&cluster.ok(&format!("show {id}")), "--mem-per-node 600M");
    let whole = lasting(&cluster, "--mem-per-node all");
    waits(&cluster, whole, "resources");
    finish(&cluster, id);
    assert_eq!(cluster.wait_for_state(whole, "running")["mem"], 1 << 30);
    finish(&cluster, whole);

    let greedy = script(&cluster, "--nodes 2 --mem-per-node 30M", &hog("50M"));
    let failed = failed_with(&cluster, greedy, "out_of_memory");
    assert_has(&failed["reason"].to_string(), "used more than its 30M");
}

#[test]
fn a_parallel_job_takes_a_licence_once() {
    let (cluster, _workers) = cluster_of("ab", LICENCES);
    let used = || cluster.rows("resources")[0]["used"].clone();
    let wide = running(&cluster, "--nodes 2 --resource-per-job licence=1");
    assert_eq!(used(), 1);
    assert_eq!(cluster.job(wide)["resources"], json!({"licence": 1}));
    let both = quick(&cluster, "--resource-per-job licence=2");
    waits(&cluster, both, "shared_resource");
    let parallel = quick(&cluster, "--nodes 2 --resource licence=1");
    let why = waits_because(&cluster, parallel, "shared_resource");
    assert_has(&why, &format!("waits for 2 of 2 licence, held by job {wide}"));
    let too_many = quick(&cluster, "--tasks 3 --resource licence=1");
    assert_has(&waits_because(&cluster, too_many, "too_few_shared"), "needs 3 licence");
    finish(&cluster, wide);
    cluster.done(both);
    cluster.done(parallel);
    assert_eq!(used(), 0);
}

#[test]
fn an_elastic_job_keeps_its_licence_when_its_first_member_leaves() {
    let (cluster, _workers) = cluster_of("ab", LICENCES);
    let id = running(&cluster, "--nodes 1:2 --resource-per-job licence=2");
    cluster.ok(&format!("resize {id} --remove 0"));
    until("one member is left", || cluster.json("cluster")["cpus_used"] == 1);
    assert_eq!(cluster.rows("resources")[0]["used"], 2);
    finish(&cluster, id);
    assert_eq!(cluster.rows("resources")[0]["used"], 0);
}

#[test]
fn two_ways_of_asking_for_one_thing_are_refused_and_an_update_replaces_one_by_the_other() {
    let cluster = Cluster::without_workers(LICENCES);
    for options in [
        "--gpus 1 --gpus-per-node 1",
        "--mem 1G --mem-per-node 1G",
        "--resource licence=1 --resource-per-job licence=1",
    ] {
        assert_has(&cluster.fails(&format!("submit {options} -- true")), "give one of them");
    }
    let id = quick(&cluster, "--tasks 2 --mem 1G");
    cluster.ok(&format!("update {id} --mem-per-node 3G"));
    let options = cluster.job(id)["options"].to_string();
    assert!(options.contains("--mem-per-node=3G") && !options.contains("--mem="), "{options}");
}

#[test]
fn a_request_per_node_overrides_a_script_s_or_a_workflow_s_request_per_task() {
    let cluster = Cluster::start("");
    cluster.write("job.sh", "#!/bin/sh\n#XCE --mem 100M\necho $XCE_MEM > mem\n");
    cluster.ok("submit --wait --mem-per-node 200M job.sh");
    assert_eq!(cluster.lines("mem"), [(200 << 20).to_string()]);
    let step = "name = 'a'\nrun = 'echo $XCE_MEM > mem'\nmem-per-node = '300M'";
    cluster.write("flow.toml", format!("[defaults]\nmem = '100M'\n[[step]]\n{step}"));
    cluster.ok("flow run flow.toml");
    assert_eq!(cluster.lines("mem"), [(300 << 20).to_string()]);
}

#[test]
fn a_queue_and_a_hook_limit_requests_per_node_too() {
    let settings = "[[queue]]\nname = 'q'\nmax_gpus = 2\nmax_mem = '2G'\ndefault_mem = '1G'\n\
                    [hooks]\non_submit = 'cat > seen; cat answer'";
    let cluster = Cluster::without_workers(settings);
    cluster.touch("answer");
    assert_has(&cluster.fails("submit --nodes 2 --gpus-per-node 2 -- true"), "GPUs");
    assert_has(&cluster.fails("submit --mem-per-node 3G -- true"), "2G");
    assert_has(&cluster.fails("submit --mem-per-node all -- true"), "2G");
    assert_has(&cluster.read("seen"), "1125899906842624");

    cluster.write("answer", r#"{"mem": "5M"}"#);
    let id = quick(&cluster, "--gpus-per-node 2 --mem-per-node 2G");
    let seen: serde_json::Value = serde_json::from_str(&cluster.read("seen")).unwrap();
    assert_eq!((&seen["job"]["gpus"], &seen["job"]["mem"]), (&json!(2), &json!(2u64 << 30)));
    assert_eq!(cluster.job(id)["mem"], 5 << 20);
}

#[test]
fn steps_share_out_the_grant_and_wait_for_what_others_have() {
    let cluster = Cluster::without_workers("");
    let _worker = cluster.worker("a", "--cpus 4 --gpus 0,1,2");
    running(&cluster, "--cpus 4 --gpus-per-node 3");
    let show = "echo $XCE_CPUS $CUDA_VISIBLE_DEVICES";
    assert_eq!(task_lines(&cluster, "", show), ["4 0,1,2"]);
    assert_eq!(task_lines(&cluster, "--tasks 3 --cpus 1 --gpus 1", show), ["1 0", "1 1", "1 2"]);

    let first =
        format!("tasks --job 1 --cpus 1 --gpus 2 -- sh -c '{show} > first; {}'", gate("go"));
    let mut first = cluster.daemon("xcectl", &first);
    assert_eq!(cluster.wait_for_lines("first", 1), ["1 0,1"]);
    assert_eq!(task_lines(&cluster, "--cpus 3 --gpus 1", show), ["3 2"]);
    cluster.fails("tasks --job 1 --now --cpus 1 --gpus 2 -- true");
    assert_has(&cluster.fails("tasks --job 1 --gpus 4 -- true"), "too few CPUs or GPUs");
    cluster.touch("go");
    assert!(first.wait().success());
    assert_eq!(task_lines(&cluster, "--cpus 1 --gpus 2", show), ["1 0,1"]);
}

#[test]
fn a_declared_gpu_has_its_model_and_memory() {
    let cluster = Cluster::without_workers("");
    let settings = "[[gpu]]\nid = 0\nmodel = 'H100'\nmem = '80G'\n[[gpu]]\nid = 'GPU-b'";
    let _worker = configured_worker(&cluster, "a", settings);
    let expected = json!([
        {"id": "0", "model": "H100", "mem": 80u64 << 30},
        {"id": "GPU-b", "model": null, "mem": null},
    ]);
    let host = cluster.host("a");
    let brief = |gpu: &serde_json::Value| json!({"id": gpu["id"], "model": gpu["model"], "mem": gpu["mem"]});
    assert_eq!(
        serde_json::Value::from_iter(host["gpu_devices"].as_array().unwrap().iter().map(brief)),
        expected
    );
}

#[test]
fn directives_are_not_ignored_when_their_script_is_given_as_a_command() {
    let cluster = Cluster::with_cpus(2, "");
    cluster.write("job", "#!/bin/sh\n#XCE --cpus 2\necho $XCE_CPUS\n");
    for verb in ["submit", "run"] {
        assert_has(&cluster.fails(&format!("{verb} -- ./job")), "./job:2: a command's #XCE lines");
    }
    assert_eq!(cluster.ok("run -- sh job"), "1\n");
}
