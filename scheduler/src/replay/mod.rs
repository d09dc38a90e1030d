//! Replays a recorded workload through the real scheduler, on one host with all of the CPUs.
//!
//! The scheduler is told only what the controller would know: a job's true run time reaches it when
//! the job ends, and not before.

mod swf;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;
use std::time::Duration;

use xce_model::cluster::{ClusterConf, Policy, QueueConf};
use xce_model::host::{HostState, Offer};
use xce_model::resources::{ResourceRequest, Resources};
use xce_model::scheduler_interface::{Allocation, Change, Decision, Demand, DemandId, UserUsage};
use xce_model::shape::Shape;
use xce_model::{AttemptId, JobId, Timestamp};

pub use swf::{Trace, TraceJob};

use crate::{Scheduler, usage};

const HOST: &str = "machine";
/// Slowdown treats shorter jobs as this long, so that they do not swamp the mean.
const SHORTEST_RUN: Duration = Duration::from_secs(10);

/// When one job ran. Times are from the start of the trace.
#[derive(Debug, Clone, PartialEq)]
pub struct ReplayedJob {
    pub id: u64,
    pub submit: Duration,
    pub start: Duration,
    pub end: Duration,
    pub cpus: u32,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Summary {
    /// The mean wait in seconds, which is also the unit of the longest.
    pub mean_wait: f64,
    pub longest_wait: f64,
    /// The mean of max(1, (wait + run) / max(run, 10 s)).
    pub mean_slowdown: f64,
    /// The share of CPU time in use, from the first submission to the last end.
    pub utilisation: f64,
}

/// Replays the trace, and returns its jobs in the order of submission. Jobs that need more than
/// `cpus` are left out.
pub fn replay(trace: &Trace, cpus: u32, policy: Policy) -> Vec<ReplayedJob> {
    let mut jobs: Vec<_> = trace.jobs.iter().filter(|job| job.cpus <= cpus).collect();
    jobs.sort_by_key(|job| job.submit);
    let mut cluster = SimulatedCluster::new(jobs, cpus, policy);
    while let Some(now) = cluster.next_event() {
        cluster.end_jobs(now);
        cluster.submit_jobs(now);
        cluster.start_jobs(now);
    }
    let runs = cluster.jobs.iter().zip(cluster.starts).filter_map(|(job, start)| {
        let start = start?.since(Timestamp::default()).max(job.submit);
        Some(ReplayedJob {
            id: job.id,
            submit: job.submit,
            start,
            end: start + job.run,
            cpus: job.cpus,
        })
    });
    runs.collect()
}

/// Summarises a replay, or returns `None` if nothing ran.
pub fn summarise(runs: &[ReplayedJob], cpus: u32) -> Option<Summary> {
    let span = runs.iter().map(|run| run.end).max()? - runs.iter().map(|run| run.submit).min()?;
    let waits = || runs.iter().map(|run| (run.start - run.submit).as_secs_f64());
    let slowdown = |run: &ReplayedJob| {
        (run.end - run.submit).div_duration_f64((run.end - run.start).max(SHORTEST_RUN)).max(1.0)
    };
    let work: f64 =
        runs.iter().map(|run| f64::from(run.cpus) * (run.end - run.start).as_secs_f64()).sum();
    Some(Summary {
        mean_wait: waits().sum::<f64>() / runs.len() as f64,
        longest_wait: waits().fold(0.0, f64::max),
        mean_slowdown: runs.iter().map(slowdown).sum::<f64>() / runs.len() as f64,
        utilisation: work / (f64::from(cpus) * span.as_secs_f64()),
    })
}

/// Stands in for the controller and its worker. A job's id is its position in `jobs`.
struct SimulatedCluster<'a> {
    scheduler: Scheduler,
    jobs: Vec<&'a TraceJob>,
    /// The shapes of the jobs submitted so far.
    shapes: Vec<Arc<Shape>>,
    starts: Vec<Option<Timestamp>>,
    ends: BinaryHeap<Reverse<(Timestamp, usize)>>,
    users: BTreeMap<i64, UserUsage>,
}

fn at(offset: Duration) -> Timestamp {
    Timestamp::default() + offset
}

fn attempt(position: usize) -> AttemptId {
    AttemptId { job: JobId(position as u64), index: 0, number: 1, member: 0 }
}

impl<'a> SimulatedCluster<'a> {
    fn new(jobs: Vec<&'a TraceJob>, cpus: u32, policy: Policy) -> Self {
        let mut scheduler = Scheduler::default();
        let queue = QueueConf { policy, ..QueueConf::named(QueueConf::DEFAULT_NAME) };
        scheduler.handle(&Change::Conf(Arc::new(ClusterConf {
            queues: vec![queue],
            ..ClusterConf::default()
        })));
        let offer = Arc::new(Offer { cpus, ..Offer::default() });
        scheduler.handle(&Change::Host {
            name: HOST.into(),
            offer,
            state: HostState::Ok,
            connected: true,
        });
        let (shapes, ends, users) = Default::default();
        Self { scheduler, starts: vec![None; jobs.len()], jobs, shapes, ends, users }
    }

    fn next_event(&self) -> Option<Timestamp> {
        let submit = self.jobs.get(self.shapes.len()).map(|job| at(job.submit));
        submit.into_iter().chain(self.ends.peek().map(|Reverse((end, _))| *end)).min()
    }

    fn end_jobs(&mut self, now: Timestamp) {
        while let Some(&Reverse((_, position))) =
            self.ends.peek().filter(|Reverse((end, _))| *end <= now)
        {
            self.ends.pop();
            let job = self.jobs[position];
            let (usage, half_life) = (
                self.users.entry(job.user).or_default(),
                self.scheduler.allocations.conf.fair_share.half_life,
            );
            usage::record(usage, (None, job.cpus.into()), job.run, now, half_life.0);
            self.scheduler.handle(&Change::Usage {
                user: self.shapes[position].user.clone(),
                usage: usage.clone(),
            });
            self.scheduler
                .handle(&Change::Released { host: HOST.into(), attempt: attempt(position) });
        }
    }

    fn submit_jobs(&mut self, now: Timestamp) {
        while let Some(job) = self.jobs.get(self.shapes.len()).filter(|job| at(job.submit) <= now) {
            let id = DemandId { job: attempt(self.shapes.len()).job, variant: 0 };
            let shape = Arc::new(Shape {
                user: job.user.to_string(),
                queue: QueueConf::DEFAULT_NAME.into(),
                request: ResourceRequest {
                    per_task: Resources { cpus: job.cpus, ..Resources::default() },
                    ..ResourceRequest::default()
                },
                time_limit: job.limit,
                ..Shape::default()
            });
            self.shapes.push(shape.clone());
            self.scheduler.handle(&Change::Demand(Demand {
                id,
                shape,
                count: 1,
                submitted_at: now,
                run_time_estimate: None,
            }));
        }
    }

    /// Passes go on until one decides nothing, as they do in the controller.
    fn start_jobs(&mut self, now: Timestamp) {
        while let decisions @ [_, ..] = &self.scheduler.pass(now)[..] {
            for decision in decisions {
                let &Decision::Start { demand, .. } = decision else { continue };
                let position = demand.job.0 as usize;
                let shape = self.shapes[position].clone();
                let grant = self
                    .scheduler
                    .allocations
                    .admit_element(&shape, 0, now)
                    .expect("the scheduler decides only what fits");
                let (attempt, host) = (attempt(position), HOST.into());
                self.scheduler.handle(&Change::DemandRemoved(demand));
                self.scheduler.handle(&Change::Allocated(Allocation::started(
                    attempt, host, shape, grant, now,
                )));
                self.starts[position] = Some(now);
                self.ends.push(Reverse((now + self.jobs[position].run, position)));
            }
        }
    }
}
