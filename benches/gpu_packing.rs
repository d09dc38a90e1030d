//! How much of a cluster's GPUs the scheduler fills, on the Alibaba trace in the folder that
//! `XCE_GPU_TRACE` names. `docs/performance.md` has the method.

mod common;

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use common::alibaba::{self, Node, Pod};
use common::percentile;
use xce_model::cluster::{ClusterConf, QueueConf};
use xce_model::gpu::Gpu;
use xce_model::host::{HostState, Offer};
use xce_model::resources::{ResourceRequest, Resources};
use xce_model::scheduler_interface::{Allocation, Change, Decision, Demand, DemandId};
use xce_model::shape::Shape;
use xce_model::units::{Gpus, Size};
use xce_model::{AttemptId, JobId, Timestamp};
use xce_scheduler::Scheduler;

const SEEDS: u64 = 10;
/// Requests are drawn until they ask for this share of the GPUs.
const OVERLOAD: f64 = 1.3;

fn empty_cluster(nodes: &[&Node]) -> Scheduler {
    let mut scheduler = Scheduler::default();
    let conf = ClusterConf { queues: vec![QueueConf::named("q")], ..ClusterConf::default() };
    scheduler.handle(&Change::Conf(Arc::new(conf)));
    for (number, node) in nodes.iter().enumerate() {
        let offer = Arc::new(Offer {
            cpus: node.cpu_milli / 1000,
            mem: Size(node.memory_mib << 20),
            gpus: (0..node.gpu).map(|id| Gpu::named(id.to_string())).collect(),
            ..Offer::default()
        });
        let name = format!("n{number}");
        scheduler.handle(&Change::Host { name, offer, state: HostState::Ok, connected: true });
    }
    scheduler
}

/// Offers the pod once, and says whether it has started.
fn offer(scheduler: &mut Scheduler, job: JobId, pod: &Pod) -> bool {
    let per_task = Resources {
        cpus: pod.cpu_milli.div_ceil(1000).max(1),
        mem: Size(pod.memory_mib << 20),
        gpus: Gpus(pod.num_gpu * pod.gpu_milli),
        ..Resources::default()
    };
    let request = ResourceRequest { per_task, ..ResourceRequest::default() };
    let shape = Arc::new(Shape { queue: "q".into(), request, ..Shape::default() });
    let (id, now) = (DemandId { job, variant: 0 }, Timestamp(0));
    let demand =
        Demand { id, shape: shape.clone(), count: 1, submitted_at: now, run_time_estimate: None };
    scheduler.handle(&Change::Demand(demand));
    let decision = scheduler.pass(now).pop();
    scheduler.handle(&Change::DemandRemoved(id));
    let Some(Decision::Start { host, .. }) = decision else { return false };
    let allocations = scheduler.allocations();
    let grant = allocations.admit_element(&shape, allocations.id(&host).unwrap(), now).unwrap();
    let attempt = AttemptId { job, index: 0, number: 1, member: 0 };
    scheduler.handle(&Change::Allocated(Allocation::started(attempt, host, shape, grant, now)));
    true
}

/// The percentage of the GPUs that ends up held on a sample of `hosts` nodes. Adds the microseconds
/// of each offer to `times`.
fn fill(nodes: &[Node], hosts: usize, pods: &[Pod], seed: u64, times: &mut Vec<f64>) -> f64 {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut sample = Vec::from_iter(nodes.iter().cycle().take(hosts.max(nodes.len())));
    random.shuffle(&mut sample);
    sample.truncate(hosts);
    let capacity = f64::from(sample.iter().map(|node| node.gpu * Gpus::DEVICE).sum::<u32>());
    let mut scheduler = empty_cluster(&sample);
    let (mut asked, mut held, mut job) = (0.0, 0.0, 0);
    while asked < OVERLOAD * capacity {
        let pod = &pods[random.usize(..pods.len())];
        let gpus = f64::from(pod.num_gpu * pod.gpu_milli);
        (asked, job) = (asked + gpus, job + 1);
        let clock = Instant::now();
        if offer(&mut scheduler, JobId(job), pod) {
            held += gpus;
        }
        times.push(clock.elapsed().as_secs_f64() * 1e6);
    }
    100.0 * held / capacity
}

fn main() {
    let Ok(folder) = std::env::var("XCE_GPU_TRACE") else {
        return println!("No GPUs are packed, as XCE_GPU_TRACE is not set");
    };
    let (nodes, pods) = (alibaba::nodes(Path::new(&folder)), alibaba::pods(Path::new(&folder)));
    println!("GPUs held once requests have asked for 130% of them");
    for (hosts, seeds) in [(nodes.len(), SEEDS), (60, SEEDS), (10_000, 1)] {
        let mut times = Vec::new();
        let held =
            Vec::from_iter((0..seeds).map(|seed| fill(&nodes, hosts, &pods, seed, &mut times)));
        let mean = held.iter().sum::<f64>() / held.len() as f64;
        let [least, most] = [0.0, 1.0].map(|rank| percentile(&held, rank));
        let [median, tail] = [0.5, 0.99].map(|rank| percentile(&times, rank));
        println!(
            "  {hosts:>6} hosts, {seeds:>2} seeds: {mean:.2}% ({least:.2} to {most:.2}); \
             one offer takes {median:.0} µs, and {tail:.0} at p99"
        );
    }
}
