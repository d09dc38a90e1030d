//! A year of real faults, replayed through the scheduler. This module stands in for the controller
//! and the workers: it gives hosts up, and starts and ends what the scheduler decides.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use xce_model::cluster::{ClusterConf, Preempt, QueueConf, Timing};
use xce_model::host::{HostState, Offer};
use xce_model::job::parse_option;
use xce_model::resources::Grant;
use xce_model::scheduler_interface::{Allocation, Change, Decision, Demand, DemandId};
use xce_model::shape::Shape;
use xce_model::{AttemptId, JobId, Timestamp};
use xce_scheduler::Scheduler;

const HOSTS: usize = 400;
const JOB_HOSTS: &str = "360";
const CHECKPOINT_EVERY: f64 = 600.0;
const LOAD_TIME: f64 = 60.0;
/// From giving a host up until new processes run. The part `restart` measures less.
const LAUNCH_TIME: Duration = Duration::from_secs(1);
const TRAINING: DemandId = DemandId { job: JobId(1), variant: 0 };
const SMALL: DemandId = DemandId { job: JobId(2), variant: 0 };

#[derive(Deserialize)]
struct Record {
    node_id: String,
    /// In days.
    event_time: f64,
    event_type: String,
}

#[derive(Clone, Copy)]
enum Event {
    Fault(usize),
    Repair(usize),
    /// The training job's attempt of this number is given up.
    GiveUp(u32),
    EndOfSmall(usize, AttemptId),
}

#[derive(Clone, Copy)]
struct Policy {
    /// From a fault until the job can run again, if there is room.
    delay: Duration,
    keeps_place: bool,
}

#[derive(Default)]
struct Totals {
    interruptions: u32,
    useful: f64,
    /// The seconds from each interruption to the next start.
    down: f64,
}

struct Replay {
    scheduler: Scheduler,
    policy: Policy,
    events: BTreeMap<(Timestamp, usize), Event>,
    scheduled: usize,
    rng: fastrand::Rng,
    /// The trace has overlapping faults of one host.
    open_faults: Vec<u32>,
    holders: Vec<Option<AttemptId>>,
    shapes: [Arc<Shape>; 2],
    attempt: u32,
    small_jobs: u32,
    started_at: Timestamp,
    interrupted_at: Option<Timestamp>,
    totals: Totals,
}

pub fn report(path: &str) {
    let records: Vec<Record> = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let policies = [
        ("instant restart", Duration::ZERO, true),
        ("--host-lost-after 5s", Duration::from_secs(5) + LAUNCH_TIME, true),
        ("the default of 20 s", Timing::QUICK_RESTART + LAUNCH_TIME, true),
        ("300 s and a plain requeue", Duration::from_secs(300) + LAUNCH_TIME, false),
    ];
    let span = records.last().unwrap().event_time * 86_400.0;
    for (title, preempt) in
        [("can be preempted", Some(Preempt::Requeue)), ("run to their ends", None)]
    {
        println!("small jobs {title}:");
        let all = policies.map(|(_, delay, keeps_place)| {
            Replay::new(&records, Policy { delay, keeps_place }, preempt).run(at(span))
        });
        let [limit, .., baseline] = &all;
        for ((name, ..), totals) in policies.iter().zip(&all) {
            let added = totals.down - limit.down;
            println!(
                "  {name}: goodput {:.2}%, {} interruptions, down for {:.1} h, of which {:.1} h are added ({:.3} of the baseline's)",
                100.0 * totals.useful / span,
                totals.interruptions,
                totals.down / 3600.0,
                added / 3600.0,
                added / (baseline.down - limit.down),
            );
        }
    }
}

fn at(seconds: f64) -> Timestamp {
    Timestamp::default() + Duration::from_secs_f64(seconds)
}

fn name(host: usize) -> String {
    format!("n{host}")
}

fn number(name: &str) -> usize {
    name[1..].parse().unwrap()
}

fn shape(options: [(&str, &str); 2]) -> Arc<Shape> {
    let parse = |(name, value): (_, &str)| parse_option(name, Some(value.as_bytes())).unwrap();
    Arc::new(Shape::of("user", &options.map(parse).into_iter().collect()))
}

impl Replay {
    fn new(records: &[Record], policy: Policy, preempt: Option<Preempt>) -> Self {
        let mut replay = Self {
            scheduler: Scheduler::default(),
            policy,
            events: BTreeMap::new(),
            scheduled: 0,
            rng: fastrand::Rng::with_seed(1),
            open_faults: vec![0; HOSTS],
            holders: vec![None; HOSTS],
            shapes: [
                shape([("queue", "training"), ("nodes", JOB_HOSTS)]),
                shape([("queue", "small"), ("time", "8h")]),
            ],
            attempt: 0,
            small_jobs: 0,
            started_at: at(0.0),
            interrupted_at: None,
            totals: Totals::default(),
        };
        let training = QueueConf { priority: 1, preempt, ..QueueConf::named("training") };
        let queues = vec![training, QueueConf::named("small")];
        replay
            .scheduler
            .handle(&Change::Conf(Arc::new(ClusterConf { queues, ..ClusterConf::default() })));
        // The trace leaves out the hosts that never failed, which must not all lie at one end.
        let mut unnamed = Vec::from_iter(0..HOSTS);
        replay.rng.shuffle(&mut unnamed);
        let mut hosts = BTreeMap::new();
        for record in records {
            let host = *hosts.entry(&record.node_id).or_insert_with(|| unnamed.pop().unwrap());
            let is_fault = record.event_type == "fault_start";
            let event = if is_fault { Event::Fault(host) } else { Event::Repair(host) };
            replay.schedule(at(record.event_time * 86_400.0), event);
        }
        for host in 0..HOSTS {
            replay.publish_host(host);
        }
        replay.demand(TRAINING, replay.shapes[0].clone(), 1);
        replay.demand(SMALL, replay.shapes[1].clone(), HOSTS as u32);
        replay
    }

    fn run(mut self, end: Timestamp) -> Totals {
        self.start_jobs(at(0.0));
        while let Some(((now, _), event)) =
            self.events.pop_first().filter(|((time, _), _)| *time <= end)
        {
            self.handle(event, now);
            if self.events.first_key_value().is_none_or(|((next, _), _)| *next > now) {
                self.start_jobs(now);
            }
        }
        if self.interrupted_at.is_none() {
            self.count_saved_work(end);
        }
        self.totals
    }

    fn schedule(&mut self, time: Timestamp, event: Event) {
        self.scheduled += 1;
        self.events.insert((time, self.scheduled), event);
    }

    fn demand(&mut self, id: DemandId, shape: Arc<Shape>, count: u32) {
        let demand = Demand { id, shape, count, submitted_at: at(0.0), run_time_estimate: None };
        self.scheduler.handle(&Change::Demand(demand));
    }

    fn publish_host(&mut self, host: usize) {
        let connected = self.open_faults[host] == 0;
        let state = if connected { HostState::Ok } else { HostState::Unavail };
        let offer = Arc::new(Offer { cpus: 1, ..Offer::default() });
        self.scheduler.handle(&Change::Host { name: name(host), offer, state, connected });
    }

    fn count_saved_work(&mut self, now: Timestamp) {
        let worked = (now.since(self.started_at).as_secs_f64() - LOAD_TIME).max(0.0);
        self.totals.useful += (worked / CHECKPOINT_EVERY).floor() * CHECKPOINT_EVERY;
    }

    fn handle(&mut self, event: Event, now: Timestamp) {
        match event {
            Event::Fault(host) => {
                self.open_faults[host] += 1;
                self.publish_host(host);
                if self.holders[host].is_some_and(|id| id.job == TRAINING.job) {
                    self.interrupt(now);
                } else {
                    self.release(host);
                }
            }
            Event::Repair(host) => {
                self.open_faults[host] = self.open_faults[host].saturating_sub(1);
                self.publish_host(host);
            }
            Event::GiveUp(attempt) => self.give_up(attempt),
            Event::EndOfSmall(host, id) if self.holders[host] == Some(id) => self.release(host),
            Event::EndOfSmall(..) => {}
        }
    }

    /// A further fault before the job has been given up begins the wait anew.
    fn interrupt(&mut self, now: Timestamp) {
        if self.interrupted_at.is_none() {
            self.count_saved_work(now);
            self.totals.interruptions += 1;
            self.interrupted_at = Some(now);
        }
        self.events.retain(|_, event| !matches!(event, Event::GiveUp(_)));
        self.schedule(now + self.policy.delay, Event::GiveUp(self.attempt));
    }

    fn give_up(&mut self, attempt: u32) {
        let is_own = |id: AttemptId| id.job == TRAINING.job && id.number == attempt;
        let mut hosts =
            Vec::from_iter((0..HOSTS).filter(|&host| self.holders[host].is_some_and(is_own)));
        for &host in &hosts {
            self.release(host);
        }
        hosts.retain(|&host| self.open_faults[host] == 0);
        let former_hosts = self.policy.keeps_place.then(|| hosts.into_iter().map(name).collect());
        self.demand(TRAINING, Arc::new(Shape { former_hosts, ..Shape::clone(&self.shapes[0]) }), 1);
    }

    fn release(&mut self, host: usize) {
        if let Some(attempt) = self.holders[host].take() {
            self.scheduler.handle(&Change::Released { host: name(host), attempt });
        }
    }

    fn allocate(&mut self, host: String, id: AttemptId, now: Timestamp) {
        assert_eq!(self.holders[number(&host)].replace(id), None, "{host} was given away twice");
        let shape = self.shapes[usize::from(id.job == SMALL.job)].clone();
        self.scheduler.handle(&Change::Allocated(Allocation::started(
            id,
            host,
            shape,
            Grant::of_cpus(1),
            now,
        )));
    }

    fn start_jobs(&mut self, now: Timestamp) {
        while let decisions @ [_, ..] = &self.scheduler.pass(now)[..] {
            for decision in decisions {
                self.carry_out(decision.clone(), now);
            }
        }
    }

    fn carry_out(&mut self, decision: Decision, now: Timestamp) {
        match decision {
            Decision::StartParallel { placements, .. } => {
                self.scheduler.handle(&Change::DemandRemoved(TRAINING));
                (self.attempt, self.started_at) = (self.attempt + 1, now);
                self.totals.down +=
                    now.since(self.interrupted_at.take().unwrap_or(now)).as_secs_f64();
                for ((host, _), member) in placements.into_iter().zip(1..) {
                    self.allocate(
                        host,
                        AttemptId { job: TRAINING.job, index: 0, number: self.attempt, member },
                        now,
                    );
                }
            }
            Decision::Start { host, .. } => {
                self.small_jobs += 1;
                let id = AttemptId { job: SMALL.job, index: self.small_jobs, number: 1, member: 0 };
                let end = now + Duration::from_secs(self.rng.u64(600..8 * 3600));
                self.schedule(end, Event::EndOfSmall(number(&host), id));
                self.allocate(host, id, now);
            }
            Decision::Preempt { attempt, .. } => {
                let host = self.holders.iter().position(|holder| *holder == Some(attempt));
                self.release(host.unwrap());
            }
            other => unreachable!("nothing here calls for {other:?}"),
        }
    }
}
