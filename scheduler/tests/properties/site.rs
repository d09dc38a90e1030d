//! A simulated site around the scheduler. It keeps accounts of its own, so that it can tell when
//! the scheduler's are wrong.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use xce_model::account::Measure;
use xce_model::cluster::{ClusterConf, Preempt};
use xce_model::host::{HostState, Offer};
use xce_model::resources::Resources;
use xce_model::scheduler_interface::{
    Activity, Allocation, Change, Decision, Demand, DemandId, UserUsage,
};
use xce_model::shape::Shape;
use xce_model::units::Size;
use xce_model::{AttemptId, JobId, Timestamp};
use xce_scheduler::{Scheduler, usage};

/// How long a job takes to end once it has been told to.
pub const STOP_TIME: Duration = Duration::from_secs(3);

pub struct Running {
    pub allocation: Allocation,
    slots: u32,
    /// When the job ends, or `None` while it is suspended.
    pub end: Option<Timestamp>,
    left: Duration,
    /// When the worker answers the order to lend the job's GPUs.
    answer: Option<Timestamp>,
}

impl Running {
    fn suspend(&mut self, activity: Activity, now: Timestamp) {
        self.left = self.end.take().unwrap().since(now);
        self.allocation.activity = activity;
    }

    /// The driver fails on every third job.
    fn answer_offload(&mut self, now: Timestamp) {
        self.answer = None;
        if self.allocation.activity != Activity::Offloading {
            return;
        }
        if self.allocation.attempt.index.is_multiple_of(3) {
            let allocation = &mut self.allocation;
            (allocation.activity, allocation.offloaded, allocation.keeps_gpus) =
                (Activity::Running, Size(0), true);
        } else {
            self.allocation.offloaded.0 /= 2;
            self.suspend(Activity::Offloaded, now);
        }
    }
}

pub struct Site {
    pub scheduler: Scheduler,
    pub now: Timestamp,
    conf: Arc<ClusterConf>,
    hosts: BTreeMap<String, Arc<Offer>>,
    /// Each job's demand and the run time of its elements, by job id.
    pub jobs: Vec<(Demand, Duration)>,
    pub running: Vec<Running>,
    pub first_starts: BTreeMap<JobId, Timestamp>,
    pub attempts: u32,
    /// When each parallel attempt ends by itself, and those that are to run again instead.
    pub gangs: BTreeMap<AttemptId, Timestamp>,
    pub requeued: BTreeSet<AttemptId>,
    usages: BTreeMap<String, UserUsage>,
}

impl Site {
    pub fn new(conf: ClusterConf, offers: &[Offer]) -> Self {
        let (mut scheduler, conf) = (Scheduler::default(), Arc::new(conf));
        scheduler.handle(&Change::Conf(conf.clone()));
        let hosts: BTreeMap<_, _> = (0..)
            .zip(offers)
            .map(|(n, offer)| (format!("n{n}"), Arc::new(offer.clone())))
            .collect();
        for (name, offer) in hosts.clone() {
            scheduler.handle(&Change::Host { name, offer, state: HostState::Ok, connected: true });
        }
        let (jobs, running, first_starts, gangs, requeued) = Default::default();
        Self {
            scheduler,
            now: Timestamp(0),
            conf,
            hosts,
            jobs,
            running,
            first_starts,
            attempts: 0,
            gangs,
            requeued,
            usages: BTreeMap::new(),
        }
    }

    pub fn submit(&mut self, shape: Shape, count: u32, run: Duration) -> JobId {
        let id = DemandId { job: JobId(self.jobs.len() as u64), variant: 0 };
        let run = shape.time_limit.map_or(run, |limit| run.min(limit));
        self.jobs.push((
            Demand {
                id,
                shape: Arc::new(shape),
                count: 0,
                submitted_at: self.now,
                run_time_estimate: None,
            },
            run,
        ));
        self.add_waiting(id.job, count as i32);
        id.job
    }

    pub fn waiting(&self) -> impl Iterator<Item = &Demand> {
        self.jobs.iter().map(|(demand, _)| demand).filter(|demand| demand.count > 0)
    }

    pub fn next_end(&self) -> Option<Timestamp> {
        self.running
            .iter()
            .flat_map(|running| [running.end, running.answer])
            .chain([self.scheduler.wakeup()])
            .flatten()
            .min()
            .map(|time| time.max(self.now))
    }

    /// Moves the clock, which must not pass [`Site::next_end`], and ends what is due.
    pub fn advance(&mut self, now: Timestamp) {
        self.now = now;
        let ended: Vec<_> = self
            .running
            .extract_if(.., |running| running.end.is_some_and(|end| end <= now))
            .collect();
        for Running { allocation, .. } in ended {
            self.charge(&allocation);
            self.scheduler.handle(&Change::Released {
                host: allocation.host.clone(),
                attempt: allocation.attempt,
            });
            if allocation.attempt.is_member() {
                self.member_ended(allocation.attempt.whole());
            } else if allocation.is_leaving() {
                self.add_waiting(allocation.attempt.job, 1);
            }
        }
        let answered = self.running.iter().filter(|it| it.answer.is_some_and(|at| at <= now));
        for attempt in Vec::from_iter(answered.map(|running| running.allocation.attempt)) {
            self.edit(attempt, |running| running.answer_offload(now));
            self.audit();
        }
    }

    fn charge(&mut self, allocation: &Allocation) {
        let (allocations, shape) = (self.scheduler.allocations(), &allocation.shape);
        let weight = allocations.weight_of(&allocation.grant.resources.clone().into());
        let account = shape.account.as_ref().map(ToString::to_string);
        let (usage, ran) =
            (self.usages.entry(shape.user.clone()).or_default(), self.now.since(allocation.since));
        usage::record(
            usage,
            (account.as_deref(), weight),
            ran,
            self.now,
            self.conf.fair_share.half_life.0,
        );
        self.scheduler.handle(&Change::Usage { user: shape.user.clone(), usage: usage.clone() });
    }

    /// Carries out passes until one decides nothing.
    pub fn settle(&mut self) {
        for _ in 0..1000 {
            let decisions = self.scheduler.pass(self.now);
            if decisions.is_empty() {
                return;
            }
            for decision in decisions {
                self.carry_out(decision);
                self.audit();
            }
        }
        panic!("the scheduler does not come to rest");
    }

    fn carry_out(&mut self, decision: Decision) {
        let now = self.now;
        match decision {
            Decision::Start { demand, host, count } => {
                for _ in 0..count {
                    self.start(demand.job, &host);
                }
            }
            Decision::StartParallel { demand, placements } => {
                self.start_parallel(demand.job, &placements)
            }
            Decision::Grow { attempt, placements } => self.grow(attempt, &placements),
            Decision::Shrink { member } => self.remove_member(member, false),
            Decision::Preempt { attempt, how } if attempt.is_member() => {
                assert!(
                    how == Preempt::Requeue
                        && self.jobs[attempt.job.0 as usize].0.shape.requeueable
                );
                self.remove_member(attempt, true);
            }
            Decision::Preempt { attempt, how: Preempt::Requeue } => self.edit(attempt, |running| {
                assert!(running.allocation.shape.requeueable);
                (running.allocation.activity, running.end) =
                    (Activity::Stopping, Some(now + STOP_TIME));
            }),
            Decision::Preempt { attempt, how: Preempt::Suspend } => {
                self.edit(attempt, |running| running.suspend(Activity::Preempted, now))
            }
            Decision::Offload { attempt, room } => self.edit(attempt, |running| {
                let allocation = &mut running.allocation;
                assert!(allocation.activity == Activity::Running && !allocation.keeps_gpus);
                (allocation.activity, allocation.offloaded) = (Activity::Offloading, room);
                running.answer = Some(now + STOP_TIME);
            }),
            Decision::Reclaim { attempt, .. } => {
                let victim = &self
                    .running
                    .iter()
                    .find(|it| it.allocation.attempt == attempt)
                    .unwrap()
                    .allocation;
                assert!(!victim.has_deadline && (victim.shape.requeueable || attempt.is_member()));
                if attempt.is_member() && !victim.is_leaving() {
                    self.remove_member(attempt, true);
                }
                self.edit(attempt, |running| {
                    let allocation = &mut running.allocation;
                    if !allocation.activity.is_preempted() {
                        allocation.activity = Activity::Stopping;
                    }
                    (allocation.has_deadline, running.end) = (true, Some(now + STOP_TIME));
                });
            }
            Decision::Resume { attempt } => {
                let run = self.jobs[attempt.job.0 as usize].1;
                self.edit(attempt, |running| {
                    running.end = Some(now + running.left);
                    running.allocation.offloaded = Size(0);
                    (running.allocation.activity, running.allocation.since) =
                        (Activity::Running, now - (run - running.left));
                });
            }

            Decision::Prefetch { .. } | Decision::RevokePrefetch { .. } => {
                panic!("no job here is short")
            }
        }
    }

    fn start(&mut self, job: JobId, host: &str) {
        let (Demand { shape, .. }, run) = self.jobs[job.0 as usize].clone();
        let allocations = self.scheduler.allocations();
        let grant = allocations
            .admit_element(&shape, allocations.id(host).unwrap(), self.now)
            .expect("the controller would refuse this");
        let attempt = self.begin(job);
        let allocation = Allocation::started(attempt, host.into(), shape, grant, self.now);
        self.add_running(allocation, 1, self.now + run);
    }

    /// Takes one of the job's waiting elements.
    pub fn begin(&mut self, job: JobId) -> AttemptId {
        self.attempts += 1;
        self.first_starts.entry(job).or_insert(self.now);
        self.add_waiting(job, -1);
        AttemptId { job, index: self.attempts, number: 1, member: 0 }
    }

    pub fn add_running(&mut self, allocation: Allocation, slots: u32, end: Timestamp) {
        self.scheduler.handle(&Change::Allocated(allocation.clone()));
        self.running.push(Running {
            allocation,
            slots,
            end: Some(end),
            left: end.since(self.now),
            answer: None,
        });
    }

    pub fn edit(&mut self, attempt: AttemptId, edit: impl FnOnce(&mut Running)) {
        let running =
            self.running.iter_mut().find(|running| running.allocation.attempt == attempt).unwrap();
        edit(running);
        self.scheduler.handle(&Change::Allocated(running.allocation.clone()));
    }

    pub fn add_waiting(&mut self, job: JobId, change: i32) {
        let demand = &mut self.jobs[job.0 as usize].0;
        demand.count =
            demand.count.checked_add_signed(change).expect("more started than were waiting");
        let removed = Change::DemandRemoved(demand.id);
        self.scheduler.handle(&if demand.count > 0 {
            Change::Demand(demand.clone())
        } else {
            removed
        });
    }

    /// Asserts that nothing is over-committed, counting from the requests and not from the
    /// scheduler's sums.
    fn audit(&self) {
        // Each allocation comes once for each of its tasks.
        let all = || {
            self.running
                .iter()
                .flat_map(|it| std::iter::repeat_n(&it.allocation, it.slots as usize))
        };
        let distinct = || self.running.iter().map(|running| &running.allocation);
        for (name, offer) in &self.hosts {
            let here = || all().filter(|allocation| allocation.host == *name);
            let awake = |a: &&Allocation| a.host == *name && !a.activity.is_preempted();
            assert!(
                all().filter(awake).map(|a| a.shape.request.per_task.cpus).sum::<u32>()
                    <= offer.cpus,
                "CPUs on {name}"
            );
            let together = || distinct().filter(awake);
            assert!(
                together().count() < 2 || together().all(|a| !a.shape.request.exclusive),
                "{name} is shared"
            );
            let running_here = || self.running.iter().filter(|it| it.allocation.host == *name);
            let asked = |it: &Running, amount: fn(&Resources) -> u64| {
                let request = &it.allocation.shape.request;
                amount(&request.per_task) * u64::from(it.slots) + amount(&request.per_host)
            };
            let mem: u64 = running_here()
                .map(|it| asked(it, |each| each.mem.0) + it.allocation.offloaded.0)
                .sum();
            assert!(mem <= offer.mem.0, "memory on {name}");
            for running in running_here() {
                let Allocation { shape, grant, .. } = &running.allocation;
                let shares = || grant.gpus.iter().map(|gpu| u64::from(gpu.share.0));
                assert_eq!(shares().sum::<u64>(), asked(running, |each| each.gpus.0.into()));
                let is_fraction = (1..1000).contains(&shape.request.per_task.gpus.0);
                assert!(is_fraction || shares().all(|share| share == 1000), "a GPU is split");
            }
            for device in &offer.gpus {
                let holders =
                    running_here().filter(|it| it.allocation.activity != Activity::Offloaded);
                let shares = holders.flat_map(|it| &it.allocation.grant.gpus);
                let load: u32 = shares.filter(|it| it.id == device.id).map(|it| it.share.0).sum();
                assert!(load <= 1000, "GPU {} on {name}", device.id);
            }
            let label = |key: &str| offer.labels.get(key).map(String::as_str);
            assert!(
                here().all(|a| {
                    a.shape.requirements.iter().all(|wanted| wanted.is_met_among(label))
                })
            );
        }
        for shared in &self.conf.resources {
            let count = |counts: &[(String, u64)]| {
                counts.iter().filter(|(name, _)| *name == shared.name).map(|it| it.1).sum::<u64>()
            };
            let per_task: u64 = all().map(|a| count(&a.shape.request.per_task.named)).sum();
            let per_host: u64 = distinct().map(|a| count(&a.shape.request.per_host.named)).sum();
            let by_job = distinct().map(|a| (a.attempt.whole(), count(&a.shape.request.per_job)));
            let per_job: u64 = BTreeSet::from_iter(by_job).iter().map(|it| it.1).sum();
            assert!(per_task + per_host + per_job <= shared.count, "{}", shared.name);
        }
        for account in &self.conf.accounts {
            let is_own = |a: &&Allocation| {
                account.parent.is_none()
                    || a.shape.account.as_ref().is_some_and(|own| *own == account.name)
            };
            let cpus = |user: Option<&str>| {
                let own = distinct()
                    .filter(is_own)
                    .filter(|a| user.is_none_or(|user| a.shape.user == user));
                own.map(|a| u64::from(a.grant.resources.cpus)).sum::<u64>()
            };
            assert!(account.max.get(&Measure::Cpus).is_none_or(|most| cpus(None) <= most));
            let most = account.max_per_user.get(&Measure::Cpus).unwrap_or(u64::MAX);
            assert!(distinct().all(|a| cpus(Some(&a.shape.user)) <= most));
        }
        for queue in &self.conf.queues {
            let of = |user: &str| {
                let own =
                    distinct().filter(|a| a.shape.queue == queue.name && a.shape.user == user);
                own.map(|a| a.attempt.whole()).collect::<BTreeSet<_>>().len() as u32
            };
            assert!(
                all().all(|a| queue
                    .max_running_per_user
                    .is_none_or(|most| of(&a.shape.user) <= most))
            );
        }
    }
}
