//! A filter that is given but empty, as from a script's unset variable, matches no job.

use serde_json::json;

use crate::harness::{Cluster, Ran, WITH_API, assert_has};

fn look_alike(cluster: &Cluster, program: &str, arguments: &[&str]) -> Ran {
    Ran::of(cluster.command(cluster.path("slurm").join(program)).args(arguments))
}

fn pending_jobs(cluster: &Cluster) -> usize {
    cluster.rows("jobs --state pending").len()
}

#[test]
fn slurm_s_commands_neither_cancel_nor_list_anything() {
    let cluster = Cluster::without_workers("");
    cluster.ok("compat slurm");
    cluster.submit("--name sweep --account lab", "true");
    let other = cluster.submit("--name other", "true").to_string();
    for empty in ["", " ", ",", " , ,"] {
        for filter in ["--name", "--user", "--partition", "--account", "--nodelist", "--state"] {
            look_alike(&cluster, "scancel", &[filter, empty]).ok();
            look_alike(&cluster, "scancel", &["--me", filter, empty]).ok();
            look_alike(&cluster, "scancel", &[filter, empty, &other]).ok();
            assert_eq!(pending_jobs(&cluster), 2, "scancel {filter} {empty:?}");
            for lister in ["squeue", "sacct"] {
                let listed = look_alike(&cluster, lister, &["--noheader", filter, empty]).ok();
                assert_eq!(listed, "", "{lister} {filter} {empty:?}");
            }
        }
        look_alike(&cluster, "scancel", &["--me", empty]).ok();
        assert_has(&look_alike(&cluster, "scontrol", &["hold", empty]).stderr, "name a job");
        assert_eq!(pending_jobs(&cluster), 2, "the id {empty:?}");
        assert_eq!(look_alike(&cluster, "squeue", &["--noheader", "--jobs", empty]).ok(), "");
    }
    look_alike(&cluster, "scancel", &["--name", "sweep,"]).ok();
    assert_eq!(look_alike(&cluster, "squeue", &["--noheader", "--format=%j"]).ok(), "other\n");
}

#[test]
fn xcectl_s_verbs_fail_and_change_nothing() {
    let cluster = Cluster::without_workers("");
    cluster.submit("", "true");
    for arguments in ["--name ''", "--user ''", "--queue ''", "--state ''", "--state ,", "''"] {
        assert_ne!(cluster.run(&format!("cancel {arguments}")).code, Some(0), "{arguments}");
    }
    assert_has(&cluster.run("update --where-name '' --priority 1").stderr, "no job matches");
    assert_eq!(pending_jobs(&cluster), 1);
}

#[test]
fn the_api_refuses_an_empty_list_of_states() {
    let cluster = Cluster::without_workers(WITH_API);
    let id = cluster.submit("--array 1-3", "true");
    let refusal =
        cluster.api().post(&format!("/v1/jobs/{id}/cancel"), json!({ "state": [] }), &[]).json(422);
    assert_eq!(refusal["field"], "state");
    assert_eq!(pending_jobs(&cluster), 1);
}
