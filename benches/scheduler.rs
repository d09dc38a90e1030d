//! The pure scheduler: how fast it reacts on a large, full cluster, and how well it schedules the
//! Standard Workload Format trace that `XCE_TRACE` names.

mod common;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use common::{is_wanted, percentile, spread};
use xce_model::account::{AccountConf, Amounts, Measure};
use xce_model::cluster::{ClusterConf, Policy, QueueConf};
use xce_model::gpu::Gpu;
use xce_model::host::{HostState, Offer};
use xce_model::resources::{ResourceRequest, Resources};
use xce_model::scheduler_interface::{Allocation, Change, Decision, Demand, DemandId, UserUsage};
use xce_model::shape::Shape;
use xce_model::units::{Gpus, Size};
use xce_model::{AttemptId, JobId, Timestamp};
use xce_scheduler::replay::{Trace, replay, summarise};
use xce_scheduler::{Scheduler, usage};

const HOSTS: u64 = 10_000;
const SHAPES: u64 = 1000;
const USERS: u64 = 5000;
const ROUNDS: usize = 5;
const EVENTS_PER_ROUND: usize = 4000;

/// A fixed stand-in for a random number.
fn scatter(number: u64) -> u64 {
    number
        .wrapping_add(1)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .rotate_left(23)
        .wrapping_mul(0xbf58_476d_1ce4_e5b9)
        >> 20
}

/// Each job that starts is replaced, so the number that wait stays the same.
struct Site {
    scheduler: Scheduler,
    shapes: Vec<Arc<Shape>>,
    submitted: u64,
    ends: BinaryHeap<Reverse<(Timestamp, JobId)>>,
    running: HashMap<JobId, Allocation>,
    usages: HashMap<String, UserUsage>,
    now: Timestamp,
}

impl Site {
    fn new(conf: ClusterConf, pending: u64, has_gpus: bool) -> Self {
        let has_accounts = !conf.accounts.is_empty();
        let mut scheduler = Scheduler::default();
        scheduler.handle(&Change::Conf(Arc::new(conf)));
        for number in 0..HOSTS {
            let (cpus, mem) = [(16, 64), (32, 128), (32, 256), (64, 256)][number as usize % 4];
            let devices = 0..if has_gpus { cpus / 8 } else { 0 };
            let gpus = devices.map(|id| Gpu::named(id.to_string())).collect();
            let offer = Arc::new(Offer { cpus, mem: Size(mem << 30), gpus, ..Offer::default() });
            scheduler.handle(&Change::Host {
                name: format!("n{number}"),
                offer,
                state: HostState::Ok,
                connected: true,
            });
        }
        // There are 8 sizes and 5 amounts of memory. Each user has all 40 shapes, or 4 of them with accounts.
        let shape = |number: u64| {
            let user = number / if has_accounts { 4 } else { 40 };
            let cpus = [1, 2, 3, 4, 8, 12, 16, 32][number as usize % 8];
            let share = [0, 250, 470, 810, 1000, 1000, 2000, 4000][number as usize % 8];
            let per_task = Resources {
                cpus,
                gpus: Gpus(if has_gpus { share } else { 0 }),
                mem: Size((u64::from(cpus) * (2 + number / 8 % 5)) << 30),
                ..Resources::default()
            };
            let time_limit = Some(Duration::from_secs(1800 * (1 + scatter(number) % 48)));
            Arc::new(Shape {
                user: format!("u{user}"),
                account: has_accounts.then(|| format!("a{}", user / 10).into()),
                requeueable: true,
                queue: "q".into(),
                request: ResourceRequest { per_task, ..ResourceRequest::default() },
                time_limit,
                ..Shape::default()
            })
        };
        let shapes = (0..if has_accounts { 4 * USERS } else { SHAPES }).map(shape).collect();
        let mut site = Self {
            scheduler,
            shapes,
            submitted: 0,
            ends: BinaryHeap::new(),
            running: HashMap::new(),
            usages: HashMap::new(),
            now: Timestamp(0),
        };
        (0..pending).for_each(|_| site.submit());
        while let started @ 1.. = site.react() {
            (0..started).for_each(|_| site.submit());
        }
        site
    }

    fn shape(&self, job: JobId) -> Arc<Shape> {
        self.shapes[(scatter(job.0) % self.shapes.len() as u64) as usize].clone()
    }

    fn submit(&mut self) {
        self.submitted += 1;
        let id = DemandId { job: JobId(self.submitted), variant: 0 };
        let demand = Demand {
            id,
            shape: self.shape(id.job),
            count: 1,
            submitted_at: self.now,
            run_time_estimate: None,
        };
        self.scheduler.handle(&Change::Demand(demand));
    }

    /// One pass, and the changes that its decisions cause. Returns how many jobs started.
    fn react(&mut self) -> usize {
        let decisions = self.scheduler.pass(self.now);
        for decision in &decisions {
            let (demand, host) = match decision {
                Decision::Start { demand, host, .. } => (demand, host),
                Decision::Reclaim { attempt, .. } => {
                    self.end(attempt.job);
                    continue;
                }
                _ => panic!("unexpected {decision:?}"),
            };
            let (shape, allocations) = (self.shape(demand.job), self.scheduler.allocations());
            let grant =
                allocations.admit_element(&shape, allocations.id(host).unwrap(), self.now).unwrap();
            let run = shape
                .time_limit
                .unwrap()
                .mul_f64((1 + scatter(!demand.job.0) % 10_000) as f64 / 10_000.0);
            self.ends.push(Reverse((self.now + run, demand.job)));
            let (attempt, host) =
                (AttemptId { job: demand.job, index: 0, number: 1, member: 0 }, host.clone());
            let allocation = Allocation::started(attempt, host, shape, grant, self.now);
            self.scheduler.handle(&Change::DemandRemoved(*demand));
            self.scheduler.handle(&Change::Allocated(allocation.clone()));
            self.running.insert(demand.job, allocation);
        }
        decisions.len()
    }

    /// Does nothing if the job has already had to give way.
    fn end(&mut self, job: JobId) {
        let Some(Allocation { attempt, host, shape, grant, since, .. }) = self.running.remove(&job)
        else {
            return;
        };
        let (allocations, usage) =
            (self.scheduler.allocations(), self.usages.entry(shape.user.clone()).or_default());
        let (account, weight) = (
            shape.account.as_ref().map(ToString::to_string),
            allocations.weight_of(&grant.resources.into()),
        );
        usage::record(
            usage,
            (account.as_deref(), weight),
            self.now.since(since),
            self.now,
            allocations.conf.fair_share.half_life.0,
        );
        self.scheduler.handle(&Change::Usage { user: shape.user.clone(), usage: usage.clone() });
        self.scheduler.handle(&Change::Released { host, attempt });
    }

    /// Microseconds from a job's end until a pass decides nothing more, and the jobs started.
    fn finish_one(&mut self) -> (f64, usize) {
        let Reverse((end, job)) = self.ends.pop().unwrap();
        self.now = end;
        let clock = Instant::now();
        self.end(job);
        let started =
            std::iter::repeat_with(|| self.react()).take_while(|&started| started > 0).sum();
        let micros = clock.elapsed().as_secs_f64() * 1e6;
        (0..started).for_each(|_| self.submit());
        (micros, started)
    }
}

fn with_queue(queue: QueueConf) -> ClusterConf {
    ClusterConf { queues: vec![queue], ..ClusterConf::default() }
}

/// Ten users to each of 500 accounts, in 20 departments. Every other account has limits that it often reaches, and
/// every tenth has a guarantee.
fn institute() -> ClusterConf {
    let mut conf = with_queue(QueueConf { fair_share: true, ..QueueConf::named("q") });
    let cpus = |count| Amounts(vec![(Measure::Cpus, count)]);
    for number in 0..USERS / 10 {
        let mut account = AccountConf::new(&format!("a{number}"), 1 + number as u32 % 5);
        account.parent = Some(format!("d{}", number % 20));
        if number % 2 == 0 {
            (account.max, account.max_per_user) = (cpus(700), cpus(80));
        }
        if number % 10 == 1 {
            account.guaranteed = cpus(64);
        }
        conf.accounts.push(account);
    }
    conf.accounts.extend((0..20).map(|number| AccountConf::new(&format!("d{number}"), 1)));
    conf
}

fn reaction(name: &str, conf: ClusterConf, has_gpus: bool) {
    let mut sites = [100_000, 1_000_000].map(|pending| Site::new(conf.clone(), pending, has_gpus));
    let (mut medians, mut tails, mut started) = ([vec![], vec![]], [vec![], vec![]], 0);
    for _ in 0..ROUNDS {
        for (size, site) in sites.iter_mut().enumerate() {
            let (times, starts): (Vec<_>, Vec<_>) =
                (0..EVENTS_PER_ROUND).map(|_| site.finish_one()).unzip();
            medians[size].push(percentile(&times, 0.5));
            tails[size].push(percentile(&times, 0.99));
            started += starts.iter().sum::<usize>();
        }
    }
    assert!(started > ROUNDS * EVENTS_PER_ROUND, "the freed room was not used");
    let ratios: Vec<_> =
        tails[1].iter().zip(&tails[0]).map(|(large, small)| large / small).collect();
    println!(
        "Reacting to one finished job, {} shapes on {HOSTS} hosts, {name}",
        sites[0].shapes.len()
    );
    for (size, label) in ["100,000", "1,000,000"].into_iter().enumerate() {
        println!(
            "  {label:>9} pending, µs   p50 {}, p99 {}",
            spread(&medians[size], 0),
            spread(&tails[size], 0)
        );
    }
    println!("  ratio at p99            {}", spread(&ratios, 2));
}

fn quality() {
    let Ok(path) = std::env::var("XCE_TRACE") else {
        return println!("No trace is replayed, as XCE_TRACE is not set");
    };
    let trace = Trace::parse(&path, &std::fs::read(&path).unwrap()).unwrap();
    let cpus = trace.cpus.expect("the trace's header gives MaxProcs");
    println!("Replaying {} jobs on {cpus} CPUs", trace.jobs.len());
    for policy in [Policy::Fifo, Policy::Backfill, Policy::Responsive] {
        let clock = Instant::now();
        let runs = replay(&trace, cpus, policy);
        let (took, summary) = (clock.elapsed(), summarise(&runs, cpus).unwrap());
        let (slowdown, mean, longest) =
            (summary.mean_slowdown, summary.mean_wait, summary.longest_wait);
        println!(
            "  {policy:?}: mean slowdown {slowdown:.1}, mean wait {mean:.0} s, longest {longest:.0} s, in {took:.2?}"
        );
    }
}

fn main() {
    if is_wanted("reaction") {
        reaction("backfill", with_queue(QueueConf::named("q")), false);
        reaction(
            "responsive with fair share",
            with_queue(QueueConf {
                policy: Policy::Responsive,
                fair_share: true,
                ..QueueConf::named("q")
            }),
            false,
        );
    }
    if is_wanted("gpus") {
        reaction("backfill with GPUs", with_queue(QueueConf::named("q")), true);
    }
    if is_wanted("accounts") {
        reaction("5,000 users in 500 accounts", institute(), false);
    }
    if is_wanted("trace") {
        quality();
    }
}
