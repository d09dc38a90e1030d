//! A workflow's cache.

use super::archive::unpack;
use crate::harness::Cluster;

const STEPS: u64 = 5;

fn unpacked() -> Cluster {
    let cluster = Cluster::with_cpus(1, "");
    unpack(&cluster, "released/workflow.tar.xz");
    cluster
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
