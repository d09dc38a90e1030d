//! What changes once a cluster, or one job, has over a thousand hosts.

use std::net::TcpStream;
use std::time::Duration;

use rustix::process::{Resource, Rlimit};
use xce_model::host::Offer;
use xce_model::limits::LISTED_MEMBERS;
use xce_protocol::codec::level::LEVEL;
use xce_protocol::message::{Reply, Request};
use xce_protocol::net::AccessFile;

use crate::harness::{Cluster, RawLink, assert_has};

/// A join mostly waits, so several threads make the joins.
const THREADS: u32 = 16;

fn raise_descriptor_limit() {
    let limit = rustix::process::getrlimit(Resource::Nofile);
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })
        .unwrap();
}

#[test]
fn a_resting_worker_stays_available_until_it_ignores_a_job() {
    raise_descriptor_limit();
    let cluster =
        Cluster::without_workers("heartbeat_interval = '400ms'\ninactive_heartbeat_count = 4");
    let _worker = cluster.worker("real", "--cpus 1");
    let address = AccessFile::read(&cluster.admin_access()).unwrap().resolve().unwrap()[0];
    let _others = Vec::from_iter((0..2000).map(|_| TcpStream::connect(address).unwrap()));
    let mut mute = RawLink::joined(&cluster, "mute", Offer { cpus: 2, ..Offer::default() });
    // The orders that follow a join keep a worker from resting for one silence limit.
    let length =
        crate::harness::until_some("it may rest", || match mute.call(&Request::Rest(())) {
            Ok(Reply::Rest(length)) => Some(length).filter(|length| !length.is_zero()),
            other => panic!("{other:?}"),
        });
    assert!(length > Duration::from_secs(3), "{length:?}");
    std::thread::sleep(Duration::from_millis(2500));
    assert!(cluster.events().iter().all(|event| event["state"] != "unavail"));

    cluster.submit("--cpus 2", "true");
    cluster.wait_for_host("mute", "unavail");
    cluster.done(cluster.submit("--cpus 1", "true"));
    assert_eq!(cluster.events().iter().filter(|event| event["state"] == "unavail").count(), 1);
}

#[test]
fn only_the_first_host_of_a_very_large_job_gets_the_list_of_hosts() {
    raise_descriptor_limit();
    let cluster = Cluster::without_workers("heartbeat_interval = '5m'");
    // The fullest host comes first.
    let _workers = [cluster.worker("first", "--cpus 1"), cluster.worker("other", "--cpus 2")];
    cluster.ok("access issue --role worker -o many.access");
    let offer = Offer { cpus: 3, level: LEVEL, ..Offer::default() };
    let join = |number| {
        RawLink::joined_with(&cluster.path("many.access"), &format!("n{number}"), offer.clone())
    };
    let share =
        &|first: u32| Vec::from_iter((first..LISTED_MEMBERS).step_by(THREADS as usize).map(&join));
    let _rest = std::thread::scope(|scope| {
        let spawn = |first| scope.spawn(move || share(first));
        let threads = Vec::from_iter((1..=THREADS).map(spawn));
        Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
    });

    let hosts = LISTED_MEMBERS + 1;
    let script = r#"echo "$XCE_HOST $XCE_SIZE ${XCE_HOSTS-none} $(wc -l < $XCE_HOSTFILE)" >> seen
        xcectl tasks --host other -- sh -c 'echo "$XCE_HOST ${XCE_HOSTS-none} ${XCE_HOSTFILE-none} $(xcectl members | wc -l)"' >> seen"#;
    cluster.submit(&format!("--nodes {hosts}"), script);
    assert_eq!(
        cluster.wait_for_lines("seen", 2),
        [format!("first {hosts} none {hosts}"), format!("other none none {hosts}")]
    );
    assert_has(&cluster.fails("submit --nodes 16385 -- true"), "at most 16384 hosts");
    assert_has(&cluster.fails("submit --nodes 2:1025 -- true"), "at most 1024 members");
}
