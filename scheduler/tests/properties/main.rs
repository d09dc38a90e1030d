//! What must hold for any workload. The seed is fixed, so a run can be repeated; set
//! `PROPTEST_CASES` for a longer one.

mod accounts;
mod forecast;
mod gangs;
mod site;

use std::collections::BTreeMap;
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use site::Site;
use xce_model::Timestamp;
use xce_model::cluster::{ClusterConf, Placement, Policy, Preempt, QueueConf, ResourceConf};
use xce_model::gpu::Gpu;
use xce_model::host::Offer;
use xce_model::job::{Layout, Requirement};
use xce_model::resources::{ResourceRequest, Resources};
use xce_model::shape::Shape;
use xce_model::units::{Gpus, Size, Span};
use xce_scheduler::PendingReason;

const LICENCE: &str = "licence";
const POLICIES: [Policy; 3] = [Policy::Fifo, Policy::Backfill, Policy::Responsive];

#[derive(Debug, Clone)]
struct Arrival {
    after: Duration,
    shape: Shape,
    count: u32,
    run: Duration,
}

fn seconds(range: std::ops::Range<u64>) -> impl Strategy<Value = Duration> {
    range.prop_map(Duration::from_secs)
}

/// Clusters of one host up to more hosts than a search ever tries directly.
fn hosts() -> impl Strategy<Value = Vec<Offer>> {
    let host = (1..9u32, 1..9u64, 0..3u32, any::<[bool; 2]>()).prop_map(
        |(cpus, mem, gpus, [fast, offloads_gpus])| Offer {
            offloads_gpus,
            cpus,
            mem: Size(mem << 30),
            gpus: (0..gpus).map(|id| Gpu::named(id.to_string())).collect(),
            labels: BTreeMap::from([("fast".into(), fast.to_string())]),
            ..Offer::default()
        },
    );
    prop_oneof![4 => prop::collection::vec(host.clone(), 1..5), 1 => prop::collection::vec(host, 18..24)]
}

fn request() -> impl Strategy<Value = ResourceRequest> {
    let gpus = [(300, 0), (500, 0), (1000, 0), (2000, 0), (0, 1000), (0, 2000)];
    let gpus = prop::option::weighted(0.5, select(gpus.to_vec()));
    let mem = prop_oneof![4 => (0..6u64, Just(0)), 1 => (Just(0), 1..7u64)];
    let licences =
        prop::option::weighted(0.5, select(vec![(1, 0), (2, 0), (3, 0), (0, 1), (0, 3)]));
    (1..7u32, mem, gpus, licences).prop_map(|(cpus, mem, gpus, counts)| {
        let (gpus, counts) = (gpus.unwrap_or_default(), counts.unwrap_or_default());
        let amounts = |mem: u64, gpus| Resources {
            mem: Size(mem << 30),
            gpus: Gpus(gpus),
            ..Resources::default()
        };
        ResourceRequest {
            per_task: Resources { cpus, named: licences_of(counts.0), ..amounts(mem.0, gpus.0) },
            per_host: amounts(mem.1, gpus.1),
            per_job: licences_of(counts.1),
            ..ResourceRequest::default()
        }
    })
}

fn licences_of(count: u64) -> Vec<(String, u64)> {
    Vec::from_iter((count > 0).then(|| (LICENCE.into(), count)))
}

fn layout() -> impl Strategy<Value = Option<Layout>> {
    let layout = (1..4u32, 0..4u32, 1..3u32).prop_flat_map(|(min, more, each)| {
        select(vec![
            Layout::Spread { hosts: min, tasks: min + more },
            Layout::Packed { tasks: min + more },
            Layout::ElasticHosts { min, max: min + more, tasks_each: each },
            Layout::ElasticTasks { min, max: min + more, per_host: each },
        ])
    });
    prop::option::weighted(0.3, layout)
}

/// Jobs that are all in the queue `q0`, at one priority. `limited` is the share of them with a time
/// limit.
fn arrivals(limited: f64) -> impl Strategy<Value = Vec<Arrival>> {
    let limit = (prop::bool::weighted(limited), seconds(1..200))
        .prop_map(|(has, limit)| has.then_some(limit));
    let flags = (prop::bool::weighted(0.2), prop::bool::weighted(0.05), prop::bool::weighted(0.8));
    let shape = (request(), 0..3, limit, flags, layout()).prop_map(
        |(mut request, user, time_limit, (fast, exclusive, requeueable), layout)| {
            match layout {
                None => request.per_host.named = std::mem::take(&mut request.per_job),
                Some(Layout::ElasticTasks { .. }) => request.per_host = Resources::default(),
                Some(_) => {}
            }
            request.exclusive = exclusive && !matches!(layout, Some(Layout::ElasticTasks { .. }));
            let fast = fast.then(|| Requirement {
                label: "fast".into(),
                values: vec!["true".to_owned()].into(),
                negated: false,
            });
            let (user, queue, requirements) =
                (format!("u{user}"), "q0".into(), Vec::from_iter(fast));
            Shape {
                user,
                queue,
                request,
                requirements,
                time_limit,
                requeueable,
                layout,
                ..Shape::default()
            }
        },
    );
    let arrival = (seconds(0..15), shape, select(vec![1, 1, 1, 3, 12]), seconds(1..150));
    prop::collection::vec(
        arrival.prop_map(|(after, shape, count, run)| Arrival { after, shape, count, run }),
        1..60,
    )
}

fn any_queue() -> impl Strategy<Value = QueueConf> {
    let preempt = select(vec![None, Some(Preempt::Suspend), Some(Preempt::Requeue)]);
    (0..3, select(&POLICIES), any::<[bool; 3]>(), preempt, prop::option::weighted(0.2, 1..4u32))
        .prop_map(
            |(
                priority,
                policy,
                [spread, largest_first, fair_share],
                preempt,
                max_running_per_user,
            )| QueueConf {
                priority,
                policy,
                placement: if spread { Placement::Spread } else { Placement::Pack },
                largest_first,
                fair_share,
                preempt,
                max_running_per_user,
                ..QueueConf::default()
            },
        )
}

fn conf(mut queues: Vec<QueueConf>) -> ClusterConf {
    for (number, queue) in (0..).zip(&mut queues) {
        queue.name = format!("q{number}");
    }
    let resources = vec![ResourceConf { name: LICENCE.into(), count: 3, host_group: None }];
    ClusterConf { queues, resources, ..ClusterConf::default() }
}

/// Submits everything and runs until nothing more happens, calling `check` whenever it is at rest.
fn play(site: &mut Site, arrivals: Vec<Arrival>, mut check: impl FnMut(&Site)) {
    let mut run_until = |site: &mut Site, limit: Timestamp| loop {
        site.settle();
        check(site);
        match site.next_end().filter(|&end| end <= limit) {
            Some(end) => site.advance(end),
            None => return,
        }
    };
    for Arrival { after, shape, count, run } in arrivals {
        let due = site.now + after;
        run_until(site, due);
        site.advance(due);
        site.submit(shape, count, run);
    }
    run_until(site, Timestamp::NEVER);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// The site audits each decision for over-commitment. A job with nothing in its way would be
    /// one that a pass overlooked.
    #[test]
    fn nothing_is_over_committed_every_wait_has_a_reason_and_all_that_fits_runs(
        hosts in hosts(),
        queues in prop::collection::vec(any_queue(), 1..4),
        mut arrivals in arrivals(0.6),
    ) {
        for (position, arrival) in arrivals.iter_mut().enumerate() {
            arrival.shape.queue = format!("q{}", position % queues.len());
            arrival.shape.priority = (position % 7 / 5) as i32;
        }
        let mut site = Site::new(conf(queues), &hosts);
        play(&mut site, arrivals, |site| {
            for demand in site.waiting() {
                assert_ne!(site.scheduler.explain(demand, site.now).reason, PendingReason::Placing, "{demand:?}");
            }
            if site.waiting().next().is_none() && site.running.iter().all(|it| it.end.is_some()) {
                assert_eq!(site.able_to_grow().next(), None, "an elastic job leaves a host idle");
            }
        });
        prop_assert!(site.running.is_empty(), "a preempted job was never resumed");
        for demand in site.waiting() {
            prop_assert!(xce_scheduler::unschedulable_reason(site.scheduler.allocations(), &demand.shape).is_some(), "{demand:?} never ran");
        }
    }

    #[test]
    fn nothing_delays_a_reservation(hosts in hosts(), mut arrivals in arrivals(0.9), spread: bool) {
        for arrival in &mut arrivals {
            arrival.count = 1;
        }
        let placement = if spread { Placement::Spread } else { Placement::Pack };
        let mut site = Site::new(conf(vec![QueueConf { placement, ..QueueConf::default() }]), &hosts);
        let mut promises = Vec::new();
        play(&mut site, arrivals, |site| {
            let expected = |demand| site.scheduler.explain(demand, site.now).expected_start;
            promises.extend(site.waiting().filter_map(|demand| Some((demand.id.job, expected(demand)?))));
        });
        for (job, promised) in promises {
            prop_assert!(site.first_starts[&job] <= promised, "job {job} was promised {promised:?}");
        }
    }

    /// Small jobs never run out, and one host may have a job that never ends.
    #[test]
    fn a_job_that_needs_whole_hosts_is_not_starved(
        hosts in 1..4usize,
        policy in select(&POLICIES),
        fair_share: bool,
        limited: bool,
        eternal: bool,
        parallel: bool,
        needs in prop::collection::vec((1..4u32, select(vec![0, 0, 300]), 0..2u64, seconds(5..400)), 1..5),
    ) {
        let offer = Offer { cpus: 8, gpus: vec![Gpu::named("0")], ..Offer::default() };
        let queue = QueueConf { policy, fair_share, max_wait: Some(Span(Duration::from_secs(1000))), ..QueueConf::default() };
        let mut site = Site::new(conf(vec![queue]), &vec![offer; hosts]);
        let shape = |user: &str, cpus, gpus, licences, time_limit| {
            let per_task = Resources { cpus, gpus: Gpus(gpus), named: licences_of(licences), ..Resources::default() };
            let request = ResourceRequest { per_task, ..ResourceRequest::default() };
            Shape { user: user.into(), queue: "q0".into(), request, time_limit, ..Shape::default() }
        };
        if eternal && hosts > 1 {
            site.submit(shape("idle", 1, 0, 0, None), 1, Duration::from_secs(1 << 30));
        }
        let mut small = needs.iter().cycle();
        let mut big = None;
        while big.is_none_or(|big| !site.first_starts.contains_key(&big)) {
            prop_assert!(site.now < Timestamp(0) + Duration::from_secs(20_000), "it is still waiting");
            while site.waiting().filter(|demand| Some(demand.id.job) != big).count() < 6 {
                let &(cpus, gpus, licences, run) = small.next().unwrap();
                site.submit(shape("small", cpus, gpus, licences, limited.then_some(run * 2)), 1, run);
                site.settle();
            }
            if big.is_none() && site.now > Timestamp(0) + Duration::from_secs(500) {
                let spanned = (hosts - usize::from(eternal && hosts > 1)) as u32;
                let layout = parallel.then_some(Layout::Spread { hosts: spanned, tasks: spanned });
                let licences = if parallel { 3 / u64::from(spanned) } else { 3 };
                big = Some(site.submit(Shape { layout, ..shape("big", 8, 1000, licences, None) }, 1, Duration::from_secs(1)));
            }
            site.settle();
            site.advance(site.next_end().unwrap());
            site.settle();
        }
    }
}
