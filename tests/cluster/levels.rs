//! What the controller does with a worker of an older level, for which a bare connection stands in.

use xce_model::host::Offer;
use xce_protocol::codec::level::FIRST_LEVEL;
use xce_protocol::message::{Order, RefusedOrder, Reply, Request};

use crate::harness::{Cluster, RawLink, assert_has};
use crate::scenario::*;

fn cluster_with_old_worker() -> (Cluster, RawLink) {
    let cluster = Cluster::without_workers("heartbeat_interval = '1m'");
    let offer =
        Offer { cpus: 8, mem: "8G".parse().unwrap(), level: FIRST_LEVEL, ..Offer::default() };
    let link = RawLink::joined(&cluster, "old", offer);
    (cluster, link)
}

#[test]
fn a_job_with_a_newer_option_waits_for_a_newer_worker() {
    let (cluster, _link) = cluster_with_old_worker();
    let id = quick(&cluster, "--mem-per-node 64M");
    assert_has(&waits_because(&cluster, id, "no_host_with_level"), "upgrade a worker");
    let _worker = cluster.worker("new", "--cpus 1");
    assert_eq!(host_of(&cluster.done(id)), "new");
}

#[test]
fn a_refused_order_closes_the_host_and_its_job_runs_elsewhere() {
    let (cluster, mut link) = cluster_with_old_worker();
    let id = quick(&cluster, "");
    let order = link.order_that(|order| matches!(order, Order::Start { .. }));
    let refusal = RefusedOrder { order: order.into(), cause: "it is too new".into() };
    assert_eq!(link.call(&Request::Refuse(refusal)), Ok(Reply::Done));
    assert_eq!(link.call(&Request::Nop(())), Ok(Reply::Rest(std::time::Duration::ZERO)));
    assert_has(cluster.host("old")["reason"].as_str().unwrap(), "needs an upgrade: it is too new");
    let _worker = cluster.worker("new", "--cpus 1");
    assert_eq!(host_of(&cluster.done(id)), "new");
}
