//! A whole cluster in one thread, over a simulated clock, network and disk.
//!
//! The commit core with its Raft driver, the state machine, the scheduler and the workers' attempt
//! tables are the production code. All else is drawn from a seed, so a seed replays its run exactly:
//!
//! ```text
//! XCE_SEEDS=0..10000 cargo test --profile simulation -p xce-controller every_seed
//! XCE_SEEDS=17 XCE_SHOW=1 cargo test -p xce-controller every_seed -- --nocapture
//! ```

mod checks;
mod client;
mod controller;
mod disk;
mod faults;
mod io;
mod network;
mod tests;
mod worker;

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use xce_model::{AttemptId, Timestamp};

use crate::replica::Envelope;
use checks::Checks;
use client::Client;
use controller::{Controller, ControllerEvent};
use faults::Fault;
use network::{End, LinkId, Network};
use worker::Worker;

/// The true time at which every run begins.
const START: Timestamp = Timestamp(1_800_000_000_000_000);
/// How long the cluster gets to finish everything once the faults have stopped.
const CALM_LIMIT: Duration = Duration::from_secs(900);

/// A defect to build in, which shows that the checks can fail.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Defect {
    AcknowledgeBeforeSync,
    IgnoreFence,
    IgnoreLease,
    NeverFreeze,
    IgnoreOwnLease,
    ForgetKeys,
}

impl Defect {
    /// Faults under which the defect soon shows. Any set that includes them would do, after more
    /// seeds.
    fn exposing_faults(self) -> Vec<Fault> {
        match self {
            Self::AcknowledgeBeforeSync => vec![Fault::Blackout],
            Self::IgnoreFence => vec![Fault::Recovery, Fault::BrokenLink],
            Self::IgnoreLease => vec![Fault::Freeze, Fault::Partition],
            Self::NeverFreeze | Self::IgnoreOwnLease => vec![Fault::Partition, Fault::WorkerCrash],
            Self::ForgetKeys => vec![Fault::BrokenLink, Fault::Crash, Fault::Delay],
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Node {
    Controller(usize),
    Worker(usize),
    Client(usize),
}

#[derive(Debug)]
enum Event {
    /// An event for the controller's process that has this `life`, which is lost if that process
    /// dies.
    Controller {
        number: usize,
        life: u32,
        event: ControllerEvent,
    },
    Envelope {
        from: usize,
        to: usize,
        envelope: Box<Envelope>,
    },
    HangUp(usize),
    Carry(LinkId, End),
    Timeouts,
    Wake(Node),
    Start(Node),
    Exit {
        worker: usize,
        attempt: AttemptId,
    },
    RenewLease(usize),
    Fault,
    Mend(Node, Node),
    Calm,
}

struct Simulation {
    rng: Rng,
    now: Duration,
    events: BTreeMap<(Duration, u64), Event>,
    scheduled: u64,
    defect: Option<Defect>,
    /// The kinds of fault that this run has. Leaving some out lets the others reach further.
    faults: Vec<Fault>,
    is_calm: bool,
    /// The epoch of the cluster that counts. A recovery leaves the old cluster running beside it.
    epoch: u64,
    network: Network,
    controllers: Vec<Controller>,
    workers: Vec<Worker>,
    clients: Vec<Client>,
    checks: Checks,
}

/// What a run came to, which two runs of one seed must agree on.
#[derive(Debug, Default, PartialEq)]
struct Summary {
    fingerprint: u32,
    counts: BTreeMap<&'static str, u64>,
}

impl Simulation {
    fn new(seed: u64, defect: Option<Defect>) -> Self {
        let mut rng = Rng::with_seed(seed);
        let faults = defect.map_or_else(|| Fault::choose(&mut rng), Defect::exposing_faults);
        let mut simulation = Self {
            rng,
            now: Duration::ZERO,
            events: BTreeMap::new(),
            scheduled: 0,
            defect,
            faults,
            is_calm: false,
            epoch: 0,
            network: Network::default(),
            controllers: Vec::new(),
            workers: Vec::new(),
            clients: Vec::new(),
            checks: Checks::default(),
        };
        let founders = simulation.pick(&[1, 3, 3, 3, 5]);
        simulation.found(founders);
        for _ in 0..simulation.rng.usize(1..=3) {
            simulation.add_worker();
        }
        for _ in 0..3 {
            simulation.add_client();
        }
        let storm = simulation.span(5000, 25_000);
        simulation.after(storm, Event::Calm);
        simulation.after(Duration::from_secs(1), Event::Fault);
        simulation.after(Duration::ZERO, Event::Timeouts);
        simulation
    }

    /// Fails with the first promise that was broken.
    fn run(mut self) -> Result<Summary, String> {
        let (mut fingerprint, show) = (crc32fast::Hasher::new(), std::env::var("XCE_SHOW").is_ok());
        while let Some(((at, number), event)) = self.events.pop_first() {
            self.now = at;
            fingerprint.update(&[at.as_micros() as u64, number].map(u64::to_le_bytes).concat());
            if show {
                println!("{at:.4?} {event:?}");
            }
            let may_be_over = self.is_calm && matches!(event, Event::Timeouts);
            self.handle(event);
            let unfinished = may_be_over.then(|| self.unfinished());
            match &unfinished {
                Some(None) => self.check_the_end(),
                Some(Some(what)) if at > CALM_LIMIT => self.checks.fail(format!("stuck: {what}")),
                _ => {}
            }
            if let Some(violation) = self.checks.violation {
                return Err(format!("{violation}, at {at:.3?} with {:?}", self.faults));
            }
            if unfinished == Some(None) {
                break;
            }
        }
        Ok(Summary { fingerprint: fingerprint.finalize(), counts: self.checks.counts })
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Controller { number, life, event } => {
                self.handle_controller_event(number, life, event)
            }
            Event::Envelope { from, to, envelope } => self.deliver_envelope(from, to, envelope),
            Event::HangUp(to) => self.take_from_peer(to, crate::commit::Input::HungUp),
            Event::Carry(link, end) => self.carry(link, end),
            Event::Timeouts => self.time_out_links(),
            Event::Start(Node::Controller(number)) => self.start_controller(number),
            Event::Start(Node::Worker(number)) => self.start_worker(number),
            Event::Wake(Node::Worker(number)) => self.wake_worker(number),
            Event::Wake(Node::Client(number)) => self.wake_client(number),
            Event::Start(Node::Client(_)) | Event::Wake(Node::Controller(_)) => unreachable!(),
            Event::Exit { worker, attempt } => self.exit(worker, attempt),
            Event::RenewLease(number) => self.drive(number),
            Event::Fault => self.strike(),
            Event::Mend(from, to) => self.network.mend(from, to),
            Event::Calm => self.calm(),
        }
    }

    fn after(&mut self, delay: Duration, event: Event) {
        self.scheduled += 1;
        self.events.insert((self.now + delay, self.scheduled), event);
    }

    /// A random time between these many milliseconds.
    fn span(&mut self, least: u64, most: u64) -> Duration {
        Duration::from_micros(self.rng.u64(least * 1000..=most * 1000))
    }

    /// Mostly up to `usual` milliseconds, and while `slow` is among the faults, now and then `worst`.
    fn latency(&mut self, usual: u64, worst: u64, slow: Fault) -> Duration {
        let is_slow = !self.is_calm && self.faults.contains(&slow) && self.one_in(50);
        self.span(0, if is_slow { worst } else { usual })
    }

    fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }
}
