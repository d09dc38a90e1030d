//! More workers than one machine has sockets for. The controller runs in this process, and the workers'
//! frames go straight to its vcpus. They send no heartbeats, which only the event loop would see.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use xce_controller::{EmbeddedController, InProcessTransport};
use xce_model::host::Offer;
use xce_model::job::JobState;

use crate::common::harness::{Cluster, memory_kib};
use crate::common::load::cpu_ms_by_thread;
use crate::common::seconds;
use crate::crowd::worker_access;
use crate::worker::{Shared, Worker};
use crate::{count, report_threads, shapes, small_requests_during};

const SLOTS: u32 = 10;
/// How many workers may be waiting for their welcome. Real ones are paced by their handshakes.
const JOINING: usize = 256;
const POLL: Duration = Duration::from_millis(5);

struct Fleet {
    workers: Vec<Worker>,
    shared: Shared,
    timers: BTreeSet<(Instant, usize)>,
}

impl Fleet {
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
                worker.handle_frame(&frame, shared, Instant::now()).unwrap()
            });
        }
        let now = Instant::now();
        while let Some(&(at, number)) = self.timers.first()
            && at <= now
        {
            self.serve(number, transport, |_, _| {});
        }
    }

    fn join(&mut self, cluster: &Cluster, transport: &mut InProcessTransport) {
        let (credential, mut dialled) = (worker_access(cluster).credential().unwrap(), 0);
        while let joined = self.shared.joined.load(Relaxed) as usize
            && joined < self.workers.len()
        {
            while dialled < self.workers.len().min(joined + JOINING) {
                transport.connect(dialled, credential.clone());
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

pub fn run(hosts: u32) {
    let (cluster, tasks) = (Cluster::unstarted(""), u64::from(hosts * SLOTS));
    let start = || EmbeddedController::start(&cluster.path("controller.conf")).unwrap();
    let offer = Offer { cpus: SLOTS, ..Offer::default() };
    let mut fleet = Fleet {
        workers: (0..hosts as usize).map(|number| Worker::new(number, offer.clone())).collect(),
        // Each second, about one task in a thousand ends.
        shared: Shared {
            claimed_seconds: 60.into(),
            longest_micros: 1_000_000_000.into(),
            ..Shared::default()
        },
        timers: BTreeSet::new(),
    };
    println!("{hosts} workers in the controller's process, with small requests' p99 in ms");
    let controller = start();
    let mut transport = controller.transport().unwrap();
    measure(&cluster, "while they join", hosts.into(), || fleet.join(&cluster, &mut transport));
    measure(&cluster, &format!("while {tasks} tasks start"), tasks, || {
        // Starting `xcectl` would fork this process, and so stop the controller in it.
        shapes::submit(
            &cluster,
            (0..2 * tasks / 10_000).map(|_| "array=1-10000 stdout=none".into()),
        );
        while fleet.shared.started.load(Relaxed) < tasks {
            fleet.turn(&mut transport);
        }
    });
    let turnover = tasks / 100;
    measure(&cluster, &format!("while {turnover} tasks are replaced"), turnover, || {
        let ended = fleet.shared.ended.load(Relaxed);
        while fleet.shared.ended.load(Relaxed) < ended + turnover {
            fleet.turn(&mut transport);
        }
    });
    println!("  resident, with the workers: {} MiB", memory_kib(std::process::id(), "VmRSS") >> 10);

    drop((controller, transport));
    for worker in &mut fleet.workers {
        worker.handle_disconnect(&fleet.shared);
    }
    fleet.timers.clear();
    let mut controller = None;
    println!("  reading the state again: {:.1} s", seconds(|| controller = Some(start())));
    let mut transport = controller.as_ref().unwrap().transport().unwrap();
    measure(&cluster, "while they join a new leader", hosts.into(), || {
        fleet.join(&cluster, &mut transport)
    });
    assert!(count(&cluster, JobState::Running) > tasks * 9 / 10);
    let info = cluster.json("cluster");
    assert_eq!((&info["hosts_ok"], count(&cluster, JobState::Failed)), (&hosts.into(), 0));
    assert!(fleet.shared.stopped.load(Relaxed) == 0, "an attempt was given up");
}
