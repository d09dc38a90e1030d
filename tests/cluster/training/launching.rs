//! The variables by which a training program's ranks find each other.

use std::net::TcpListener;

use crate::harness::Cluster;
use crate::parallel::{cluster_of, sorted};

#[test]
fn each_task_learns_its_place_and_a_free_port_on_the_first_host() {
    let cluster = Cluster::without_workers("");
    let _workers = [("a", 2), ("b", 3)].map(|(name, last)| {
        cluster.worker(name, &format!("--cpus 2 --label address=127.0.0.{last}"))
    });
    let task = "echo $RANK $JAX_PROCESS_ID $WORLD_SIZE $JAX_NUM_PROCESSES $NODE_RANK $LOCAL_RANK \
                $LOCAL_WORLD_SIZE $MASTER_ADDR $MASTER_PORT $JAX_COORDINATOR_ADDRESS";
    let script = format!("xcectl tasks --host b,a -- sh -c '{task}' > out");
    cluster.done(cluster.submit("--nodes 2 --tasks-per-node 2", &script));

    let lines = sorted(cluster.lines("out"));
    let [.., port, coordinator] = Vec::from_iter(lines[0].split(' '))[..] else {
        panic!("{lines:?}")
    };
    let expected = [0, 1, 2, 3].map(|rank| {
        format!("{rank} {rank} 4 4 {} {} 2 127.0.0.3 {port} {coordinator}", rank / 2, rank % 2)
    });
    assert_eq!(lines, expected);
    assert!(coordinator.starts_with("127.0.0.3:"), "{coordinator}");
    let torch = TcpListener::bind(format!("127.0.0.3:{port}")).unwrap();
    assert_ne!(TcpListener::bind(coordinator).unwrap().local_addr().ok(), torch.local_addr().ok());
}

#[test]
fn the_users_own_values_stay() {
    let (cluster, _workers) = cluster_of("a", "");
    let script = "export MASTER_PORT=1234; \
                  xcectl tasks --env RANK=8 -- sh -c 'echo $MASTER_ADDR $MASTER_PORT $RANK $WORLD_SIZE' > out";
    cluster.done(cluster.submit("--tasks 2", script));
    assert_eq!(cluster.lines("out"), ["127.0.0.1 1234 8 2"; 2]);
}
