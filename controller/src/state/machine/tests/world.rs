//! A state machine, a scheduler and model workers, joined by links that the test drives step by
//! step.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use std::collections::BTreeMap;
use xce_model::account::AccountConf;
use xce_model::cluster::{Candidate, ClusterConf, Preempt, QueueConf, ResourceConf};
use xce_model::fault::Fault;
use xce_model::gpu::Gpu;
use xce_model::host::Offer;
use xce_model::job::{Ending, parse_option};
use xce_model::scheduler_interface::Decision;
use xce_model::scheduler_interface::{Change, DemandId};
use xce_model::shape::Shape;
use xce_model::units::Size;
use xce_model::{JobRef, Timestamp};
use xce_protocol::codec;
use xce_protocol::codec::level::LEVEL;
use xce_protocol::message::{Incarnation, JobVerb, Report, Resize, WorkerJoin};
use xce_scheduler::Scheduler;

use super::gangs::Generations;
use super::worker::{CPUS, Worker};
use crate::state::{Command, LogRecord, Receipt, Snapshot, State};
use crate::tokens::TokenMint;

pub const HOSTS: usize = 2;

pub fn tokens() -> TokenMint {
    TokenMint::new(b"test")
}

pub fn founding() -> Snapshot {
    Snapshot::founded_by([Candidate::at("a", "a:1").unwrap()], LEVEL)
}

/// One random event of the test. Its arrays of bytes choose the details.
#[derive(Debug, Clone)]
pub enum Move {
    Submit([u8; 7]),
    Resize([u8; 3]),
    /// Starts a step, or finishes one.
    Tasks([u8; 3]),
    Control([u8; 3]),
    /// Logs the decisions of the last pass, which may be stale by now, or else makes a pass.
    Decide,
    Deliver(usize),
    Finish(usize, [u8; 2]),
    Notify(usize),
    Join(usize),
    Cut {
        host: usize,
        lost: bool,
    },
    Upkeep(u8),
}

pub struct World {
    pub state: State,
    pub log: Vec<Vec<u8>>,
    scheduler: Scheduler,
    decisions: Vec<Decision>,
    workers: [Worker; HOSTS],
    now: Timestamp,
    generations: Generations,
    /// The demands as the changes so far have left them.
    demands: Demands,
}

type Demands = BTreeMap<DemandId, (Arc<Shape>, u32)>;

fn follow(demands: &mut Demands, change: &Change) {
    match change {
        Change::Demand(demand) => demands.insert(demand.id, (demand.shape.clone(), demand.count)),
        Change::DemandRemoved(id) => demands.remove(id),
        _ => None,
    };
}

fn name(host: usize) -> String {
    format!("n{host}")
}

pub fn pick<T: Clone>(choices: &[T], die: u8) -> T {
    choices[usize::from(die) % choices.len()].clone()
}

impl World {
    pub fn new() -> Self {
        Self::with_accounts(Vec::new())
    }

    pub fn with_accounts(accounts: Vec<AccountConf>) -> Self {
        let (log, scheduler, decisions, workers, now, generations) = Default::default();
        let mut world = Self {
            state: State::new(founding(), tokens()),
            log,
            scheduler,
            decisions,
            workers,
            now,
            generations,
            demands: Demands::new(),
        };
        let higher = |name, priority, how| QueueConf {
            priority,
            preempt: Some(how),
            ..QueueConf::named(name)
        };
        let queues = vec![
            QueueConf::named("low"),
            higher("mid", 1, Preempt::Suspend),
            higher("top", 2, Preempt::Requeue),
        ];
        let resources = vec![ResourceConf { name: "licence".into(), count: 2, host_group: None }];
        world
            .apply(Command::Configure(Box::new(ClusterConf {
                queues,
                resources,
                accounts,
                ..ClusterConf::default()
            })))
            .unwrap();
        world
    }

    pub(super) fn apply(&mut self, command: Command) -> Result<Receipt, Fault> {
        self.now = self.now + Duration::from_millis(20);
        let record = LogRecord { at: self.now, command };
        self.log.push(codec::encode(&record));
        let (receipt, effects) = self.state.apply(record);
        self.now = self.state.now();
        self.generations.audit(&self.state);
        super::accounts::audit(&self.state);
        for change in &effects.changes {
            self.scheduler.handle(change);
            follow(&mut self.demands, change);
        }
        let mut afresh = Demands::new();
        for change in self.state.snapshot().all_changes() {
            follow(&mut afresh, &change);
        }
        assert_eq!(self.demands, afresh, "a demand has changed in silence");
        for (host, order) in effects.orders {
            let worker = (0..HOSTS)
                .find(|&number| name(number) == host)
                .map(|number| &mut self.workers[number]);
            worker.unwrap().orders.push_back(order);
        }
        receipt
    }

    pub fn take(&mut self, step: Move) {
        match step {
            Move::Submit(dice) => self.submit(dice),
            Move::Control([job, verb, index]) => {
                let update = |option, value: &str| {
                    JobVerb::Update(
                        parse_option(option, Some(value.as_bytes())).into_iter().collect(),
                    )
                };
                use JobVerb::{Cancel, Hold, Release, Requeue, Resume, Suspend};
                let verb = pick(
                    &[
                        Cancel,
                        Hold,
                        Release,
                        Requeue,
                        Suspend,
                        Resume,
                        update("cpus", "2"),
                        update("time", "1h"),
                        update("mem", "3M"),
                        update("account", "b"),
                        update("queue", "top,low"),
                    ],
                    verb,
                );
                self.control(
                    verb,
                    JobRef {
                        job: self.some_job(job),
                        index: pick(&[None, None, Some(1), Some(4)], index),
                    },
                );
            }
            Move::Resize([job, size, remove]) => {
                let size = pick(&[None, Some(0), Some(1), Some(2), Some(3)], size);
                let remove = pick(&[vec![], vec![], vec![0], vec![0, 1]], remove);
                self.control(
                    JobVerb::Resize(Resize { size, remove, generation: None }),
                    self.some_running(job),
                );
            }
            Move::Tasks(dice) => self.tasks(dice),
            Move::Decide => self.decide(),
            Move::Deliver(host) => {
                let worker = &mut self.workers[host];
                for order in std::mem::take(&mut worker.orders) {
                    if worker.link.is_some() {
                        worker.obey(order, self.now);
                    }
                }
                self.assert_members_agree(host);
                let started: Vec<_> =
                    self.workers.iter().flat_map(|worker| &worker.started).collect();
                assert_eq!(
                    started.len(),
                    BTreeSet::from_iter(&started).len(),
                    "an attempt started on two hosts"
                );
            }
            Move::Finish(host, [which, how]) => {
                let worker = &mut self.workers[host];
                let awake: Vec<_> = worker
                    .running
                    .iter()
                    .filter(|(_, (_, grant))| {
                        grant.membership.as_ref().is_none_or(|membership| membership.runs_command)
                    })
                    .map(|(id, _)| *id)
                    .filter(|id| !worker.suspended.contains(id))
                    .collect();
                if !awake.is_empty() {
                    let (ending, code) = match how % 16 {
                        0 => (Ending::OutOfMemory, 1),
                        1 => (Ending::PreExecFailed("no".into()), 1),
                        other => (Ending::Finished, u8::from(other < 4)),
                    };
                    worker.end(pick(&awake, which), ending, code, self.now);
                }
            }
            Move::Notify(host) => {
                if let Some(from) = self.workers[host].link.clone() {
                    let reports = std::mem::take(&mut self.workers[host].reports);
                    self.apply(Command::Reports { from, reports }).unwrap();
                }
            }
            Move::Join(host) => self.join(host),
            Move::Cut { host, lost } => {
                if let Some(link) = self.workers[host].link.take() {
                    self.apply(Command::Disconnected(link.clone())).unwrap();
                    if lost {
                        self.apply(Command::Lost(link)).unwrap();
                    }
                }
            }
            Move::Upkeep(die) => {
                self.now = self.now + Duration::from_secs(die.into());
                let hour = Duration::from_secs(3600);
                let step = Command::SetClock(pick(&[self.now + hour, self.now - hour], die / 4));
                self.apply(pick(
                    &[Command::Tick, Command::Evict { count: 2 }, Command::Tick, step],
                    die,
                ))
                .unwrap();
            }
        }
    }

    /// Checks the rosters of a worker that has had all of its orders.
    fn assert_members_agree(&self, host: usize) {
        let worker = &self.workers[host];
        for (id, roster) in worker.rosters.iter().filter(|(id, _)| worker.running.contains_key(id))
        {
            assert!(self.generations.confirms(*id, roster));
            let whole = self.state.jobs().member(*id).map(|(attempt, _)| attempt);
            if let Some(whole) = whole.filter(|_| worker.link.is_some()) {
                assert_eq!(*roster, self.state.roster(whole), "{id} has missed a generation");
            }
        }
    }

    fn decide(&mut self) {
        if self.decisions.is_empty() {
            self.decisions = self.scheduler.pass(self.now);
            return;
        }
        let decisions = std::mem::take(&mut self.decisions);
        let dispatches = self.state.resolve(decisions);
        if self.apply(Command::Dispatch(dispatches)) != Ok(Receipt::Decided(Vec::new())) {
            self.scheduler.reconsider();
        }
    }

    fn join(&mut self, host: usize) {
        let worker = &mut self.workers[host];
        if worker.link.is_some() {
            return;
        }
        worker.orders.clear();
        worker.reports.retain(|report| !matches!(report, Report::Returned { .. }));
        let unacknowledged = worker.reports.iter().filter_map(|report| match report {
            Report::Ended { attempt, .. } => Some(attempt),
            _ => None,
        });
        let attempts = worker
            .running
            .keys()
            .chain(worker.prefetched.iter().map(|(id, _)| id))
            .chain(unacknowledged)
            .copied()
            .collect();
        let join = WorkerJoin {
            name: name(host),
            session: 1,
            incarnation: Incarnation { folder: host as u128, boot: 0 },
            offer: Offer {
                cpus: CPUS,
                mem: Size(8 << 20),
                gpus: ["0", "1"].map(Gpu::named).into(),
                level: LEVEL,
                ..Offer::default()
            },
            attempts,
            draining: false,
            unhealthy: None,
            release: String::new(),
            unadopted: Vec::new(),
            sequence: 0,
        };
        let Ok(Receipt::Joined(link)) = self.apply(Command::Join(join)) else {
            panic!("the join was refused")
        };
        self.workers[host].link = Some(link);
    }

    /// Ends the faults, lets go of what users are holding, and runs until all is quiet.
    pub fn run_out(&mut self) {
        for round in 0..2000 {
            let live: Vec<_> = self
                .state
                .jobs()
                .table()
                .by_id()
                .values()
                .filter(|job| job.ended_at.is_none())
                .map(|job| job.id)
                .collect();
            if live.is_empty() {
                return;
            }
            if round % 20 == 0 {
                let jobs =
                    self.state.jobs().table().by_id().values().filter(|job| job.is_parallel());
                let open =
                    jobs.flat_map(|job| job.attempts().map(|(id, _)| job.reference(id.index)));
                for job in open.collect::<Vec<_>>() {
                    self.control(
                        JobVerb::Resize(Resize { size: Some(0), ..Resize::default() }),
                        job,
                    );
                }
                self.take(Move::Upkeep(30));
                for (job, verb) in live
                    .into_iter()
                    .flat_map(|job| [(job, JobVerb::Release), (job, JobVerb::Resume)])
                {
                    self.control(verb, job.into());
                }
            }
            for host in 0..HOSTS {
                let finish = Move::Finish(host, [round as u8, 15]);
                let steps = [
                    Move::Join(host),
                    Move::Decide,
                    Move::Decide,
                    Move::Deliver(host),
                    finish.clone(),
                    finish,
                    Move::Notify(host),
                ];
                for step in steps {
                    self.take(step);
                }
            }
        }
    }
}

#[test]
fn a_slot_beside_a_prefetch_queue_is_filled_though_the_worker_outruns_its_orders() {
    use Move::{Decide, Deliver, Finish, Join, Notify};
    let (mut world, succeed) = (World::new(), || Finish(0, [0, 15]));
    let array = Move::Submit([1, 0, 0, 0, 0, 0, 6]);
    let start = [Join(0), array, Decide, Decide, Deliver(0), succeed(), Notify(0)];
    for step in start.into_iter().chain([Decide, Decide, Deliver(0)]) {
        world.take(step);
    }
    assert!(world.workers[0].prefetched.len() > 2);

    let hand_nothing_on = Finish(0, [0, 0]);
    for it in [hand_nothing_on, Notify(0), succeed(), Deliver(0)] {
        world.take(it);
    }
    assert_eq!(world.workers[0].running.len(), CPUS as usize);
}
