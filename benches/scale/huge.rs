//! More workers than one machine has sockets for. The controller runs in this process, and the workers'
//! frames go straight to its vcpus. They send no heartbeats, which only the event loop would see.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use xce_controller::{EmbeddedController, InProcessTransport};
use xce_model::host::Offer;
use xce_model::job::JobState;
use xce_protocol::net::Credential;

use crate::common::harness::{Cluster, Group, TRIO, memory_kib, until_some};
use crate::common::load::cpu_ms_by_thread;
use crate::crowd::worker_access;
use crate::worker::{Shared, Worker};
use crate::{count, report_threads, shapes, small_requests_during};

const SLOTS: u32 = 10;
/// How many workers may be waiting for their welcome. Real ones are paced by their handshakes.
const JOINING: usize = 256;
const POLL: Duration = Duration::from_millis(5);

struct Fleet {
    workers: Vec<Worker>,
    credential: Credential,
    shared: Shared,
    timers: BTreeSet<(Instant, usize)>,
}

impl Fleet {
    fn new(cluster: &Cluster, hosts: u32) -> Self {
        let offer = Offer { cpus: SLOTS, ..Offer::default() };
        Self {
            workers: (0..hosts as usize).map(|number| Worker::new(number, offer.clone())).collect(),
            credential: worker_access(cluster).credential().unwrap(),
            // Each second, about one task in a thousand ends.
            shared: Shared {
                claimed_seconds: 60.into(),
                longest_micros: 1_000_000_000.into(),
                ..Shared::default()
            },
            timers: BTreeSet::new(),
        }
    }

    fn serve(
        &mut self,
        number: usize,
        transport: &InProcessTransport,
        edit: impl FnOnce(&mut Worker, &Shared),
    ) {
        let worker = &mut self.workers[number];
        if let Some(at) = worker.deadline() {
            self.timers.remove(&(at, number));
        }
        edit(worker, &self.shared);
        worker.advance(&self.shared, Instant::now());
        for frame in worker.outgoing.drain(..) {
            transport.send(number, &frame);
        }
        self.timers.extend(worker.deadline().map(|at| (at, number)));
    }

    fn turn(&mut self, transport: &mut InProcessTransport) {
        for (number, frame) in transport.receive(POLL) {
            let frame = frame.expect("the controller has dropped a worker");
            self.serve(number, transport, |worker, shared| {
                let handled = worker.handle_frame(&frame, shared, Instant::now());
                assert!(handled.is_ok(), "a worker was turned away: {:?}", frame.answer());
            });
        }
        let now = Instant::now();
        while let Some(&(at, number)) = self.timers.first()
            && at <= now
        {
            self.serve(number, transport, |_, _| {});
        }
    }

    fn join(&mut self, transport: &mut InProcessTransport) {
        let mut dialled = 0;
        while let joined = self.shared.joined.load(Relaxed) as usize
            && joined < self.workers.len()
        {
            while dialled < self.workers.len().min(joined + JOINING) {
                transport.connect(dialled, self.credential.clone());
                self.serve(dialled, transport, |worker, _| worker.join(Instant::now()));
                dialled += 1;
            }
            self.turn(transport);
        }
    }
}

/// Runs `work` beside small requests, and prints each busy thread's µs for each of `units`.
fn measure(cluster: &Cluster, what: &str, units: u64, work: impl FnOnce()) {
    let before = cpu_ms_by_thread(std::process::id());
    small_requests_during(cluster, what, work);
    report_threads(std::process::id(), &before, units);
}

/// Joins the fleet to the leader, fills every slot, and lets a hundredth of the tasks be replaced.
fn fill(cluster: &Cluster, fleet: &mut Fleet, leader: &EmbeddedController) {
    let hosts = fleet.workers.len() as u64;
    let (mut transport, tasks) = (leader.transport().unwrap(), hosts * u64::from(SLOTS));
    measure(cluster, "while they join", hosts, || fleet.join(&mut transport));
    measure(cluster, &format!("while {tasks} tasks start"), tasks, || {
        // Starting `xcectl` would fork this process, and so stop the controller in it.
        shapes::submit(
            cluster,
            (0..2 * tasks / 10_000).map(|_| "array=1-10000 stdout=none".into()),
        );
        while fleet.shared.started.load(Relaxed) < tasks {
            fleet.turn(&mut transport);
        }
    });
    let turnover = tasks / 100;
    measure(cluster, &format!("while {turnover} tasks are replaced"), turnover, || {
        let ended = fleet.shared.ended.load(Relaxed);
        while fleet.shared.ended.load(Relaxed) < ended + turnover {
            fleet.turn(&mut transport);
        }
    });
    println!("  resident, with the workers: {} MiB", memory_kib(std::process::id(), "VmRSS") >> 10);
}

/// Joins the fleet to a new leader, and checks that nothing was given up.
fn rejoin(cluster: &Cluster, fleet: &mut Fleet, leader: &EmbeddedController) {
    for worker in &mut fleet.workers {
        worker.handle_disconnect(&fleet.shared);
    }
    fleet.timers.clear();
    let (mut transport, hosts) = (leader.transport().unwrap(), fleet.workers.len() as u64);
    measure(cluster, "while they join the new leader", hosts, || fleet.join(&mut transport));
    println!("  renewals that had to be repeated: {}", fleet.shared.refused_renewals.load(Relaxed));
    assert!(count(cluster, JobState::Running) > hosts * u64::from(SLOTS) * 9 / 10);
    let info = cluster.json("cluster");
    assert_eq!((&info["hosts_ok"], count(cluster, JobState::Failed)), (&hosts.into(), 0));
    assert!(fleet.shared.stopped.load(Relaxed) == 0, "an attempt was given up");
}

/// Waits for one of the controllers to lead, and takes it out of the list.
fn take_leader(all: &mut Vec<EmbeddedController>) -> EmbeddedController {
    let position = until_some("one leads", || all.iter().position(|it| it.leads().unwrap()));
    all.remove(position)
}

/// One controller, which is restarted.
pub fn alone(hosts: u32) {
    println!("{hosts} workers in one controller's process, with small requests' p99 in ms");
    let cluster = Cluster::unstarted("");
    let (settings, folder) = (cluster.path("controller.conf"), cluster.path("state"));
    let start =
        || take_leader(&mut vec![EmbeddedController::start(&settings, &folder, None).unwrap()]);
    let first = start();
    let mut fleet = Fleet::new(&cluster, hosts);
    fill(&cluster, &mut fleet, &first);
    drop(first);
    let (stopped_at, second) = (Instant::now(), start());
    println!("  reading the state again: {:.1} s", stopped_at.elapsed().as_secs_f64());
    rejoin(&cluster, &mut fleet, &second);
}

/// Three controllers, whose leader crashes.
pub fn failover(hosts: u32) {
    println!("{hosts} workers in the process of three controllers, with small requests' p99 in ms");
    let group = Group::unstarted(None, "");
    let start = |name| {
        let [settings, folder, access] =
            ["group.conf", &format!("{name}.state"), &format!("state/{name}.access")]
                .map(|it| group.path(it));
        EmbeddedController::start(&settings, &folder, Some(&access)).unwrap()
    };
    let mut followers = Vec::from(TRIO.map(start));
    let first = take_leader(&mut followers);
    let mut fleet = Fleet::new(&group, hosts);
    fill(&group, &mut fleet, &first);
    let crashed_at = Instant::now();
    first.crash();
    let second = take_leader(&mut followers);
    println!("  from the crash until another leads: {:.1} s", crashed_at.elapsed().as_secs_f64());
    rejoin(&group, &mut fleet, &second);
}
