//! Who goes first.

use super::{account, number};
use crate::harness::{Cluster, assert_has, until};
use crate::scenario::{finish, lasting, quick, running, start_order};

const ACCOUNTS: &str = "account = [{ name = 'cpu' }, { name = 'gpu' }]\n";

/// One job takes three of eight CPUs, and the other one CPU and the only GPU. Gives the fraction of the use that is
/// the second one's.
fn gpu_fraction(weights: &str) -> f64 {
    let cluster =
        Cluster::without_workers(&format!("{ACCOUNTS}fair_share.weights = {{ {weights} }}"));
    let _worker = cluster.worker("a", "--cpus 8 --gpus 0");
    cluster.ok("queue inactivate normal");
    let jobs = ["--account cpu --cpus 3", "--account gpu --gpus 1"]
        .map(|options| lasting(&cluster, options));
    cluster.ok("queue activate normal");
    jobs.iter().for_each(|id| drop(cluster.wait_for_state(id, "running")));
    number(&account(&cluster, "gpu")["usage_fraction"])
}

#[test]
fn a_job_counts_for_its_largest_fraction_of_the_cluster_or_by_the_weights() {
    assert!(gpu_fraction("") > 0.6);
    assert!(gpu_fraction("cpus = 1, gpus = 0.5") < 0.45);
}

#[test]
fn the_account_that_has_used_less_goes_first_and_why_says_so() {
    let cluster = Cluster::with_cpus(1, ACCOUNTS);
    let first = running(&cluster, "--account cpu");
    let [earlier, later] = ["cpu", "gpu"].map(|name| quick(&cluster, &format!("--account {name}")));
    until("the reason names the job that is ahead", || {
        cluster.json(&format!("why {earlier}"))["facts"]["first"][0] == later
    });
    assert_has(
        &cluster.ok(&format!("why {earlier}")),
        &format!("job {later} goes first, as account gpu has used 0 hours"),
    );
    assert_eq!(account(&cluster, "cpu")["standing"], 2.0);
    finish(&cluster, first);
    assert_eq!(start_order(&cluster, &[earlier, later]), [later, earlier]);
}

#[test]
fn a_queue_can_keep_to_the_order_of_age() {
    let cluster = Cluster::without_workers(&format!(
        "{ACCOUNTS}queue = [{{ name = 'a' }}, {{ name = 'b', fair_share = false }}]"
    ));
    assert!(
        cluster.rows("queues").iter().map(|queue| &queue["fair_share"]).eq([true, false].iter())
    );
}
