//! A workflow's cache.

use super::archive::unpack;
use crate::harness::Cluster;

const STEPS: u64 = 5;
const OLD_SHELL: &str = "\n[defaults]\nshell = 'sh'\n";

fn unpacked() -> Cluster {
    let cluster = Cluster::with_cpus(1, "");
    unpack(&cluster, "released/workflow.tar.xz");
    // The release ran every command under `sh`.
    cluster.write("workflow.toml", cluster.read("workflow.toml") + OLD_SHELL);
    cluster
}

#[test]
fn outputs_can_be_adopted_under_the_strict_shell() {
    let cluster = unpacked();
    cluster.write("workflow.toml", cluster.read("workflow.toml").replace(OLD_SHELL, ""));
    let run = cluster.json("flow run workflow.toml --adopt");
    // The function has no shell.
    assert!(run["id"].is_null() && run["adopted"] == STEPS - 1, "{run:#}");
    assert_eq!(cluster.json("flow run workflow.toml")["up_to_date"], STEPS);
}

#[test]
fn the_strict_shell_runs_the_steps_again_and_sets_nothing_aside() {
    let cluster = unpacked();
    cluster.write("workflow.toml", cluster.read("workflow.toml").replace(OLD_SHELL, ""));
    // Unpacking has given the folder's files other times than the cache remembers.
    assert_eq!(cluster.json("flow run workflow.toml total")["counts"]["done"], 3);
    assert_eq!(cluster.read("out/total.txt"), "5003\n");
    assert!(!cluster.path(".xce-cache/aside").exists());
}

#[test]
fn a_workflow_is_up_to_date() {
    let run = unpacked().json("flow run workflow.toml");
    assert!(run["id"].is_null() && run["up_to_date"] == STEPS, "{run:#}");
}

#[test]
fn outputs_are_restored_from_the_cache() {
    let cluster = unpacked();
    for folder in ["counts", "out"] {
        std::fs::remove_dir_all(cluster.path(folder)).unwrap();
    }
    let run = cluster.json("flow run workflow.toml");
    assert!(run["id"].is_null() && run["restored"] == STEPS, "{run:#}");
    assert_eq!(cluster.read("out/folder/total.txt"), "5003\n");
}
