//! Limits, guarantees and fair share.

use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use xce_model::Timestamp;
use xce_model::account::{AccountConf, Amounts, Measure};
use xce_model::cluster::{ClusterConf, QueueConf};
use xce_model::gpu::Gpu;
use xce_model::host::Offer;
use xce_model::resources::{ResourceRequest, Resources};
use xce_model::shape::Shape;
use xce_model::units::{Gpus, Span};
use xce_scheduler::PendingReason;

use crate::site::{STOP_TIME, Site};
use crate::{POLICIES, any_queue, arrivals, conf, hosts, play, seconds};

fn amounts(measure: Measure, amount: Option<u64>) -> Amounts {
    Amounts(Vec::from_iter(amount.map(|amount| (measure, amount))))
}

/// The accounts `a0`, `a1` and so on with these shares, below `all`.
fn with_accounts(queues: Vec<QueueConf>, shares: &[u32]) -> ClusterConf {
    let mut accounts = vec![AccountConf::new("all", 1)];
    for (number, &share) in shares.iter().enumerate() {
        accounts.push(AccountConf::new(&format!("a{number}"), share));
        accounts[number + 1].parent = Some("all".into());
    }
    ClusterConf { accounts, ..conf(queues) }
}

fn gpu_hosts(count: usize) -> Vec<Offer> {
    vec![
        Offer { cpus: 16, gpus: ["0", "1", "2", "3"].map(Gpu::named).into(), ..Offer::default() };
        count
    ]
}

fn job(account: usize, user: &str, (cpus, gpus): (u32, u32)) -> Shape {
    let per_task = Resources { cpus, gpus: Gpus::whole(gpus), ..Resources::default() };
    let request = ResourceRequest { per_task, ..ResourceRequest::default() };
    let account = Some(format!("a{account}").into());
    Shape {
        user: user.into(),
        queue: "q0".into(),
        account,
        request,
        requeueable: true,
        ..Shape::default()
    }
}

fn step(site: &mut Site) {
    site.settle();
    site.advance(site.next_end().unwrap());
    site.settle();
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 128, ..ProptestConfig::default() })]

    /// The site audits each decision against the limits. If jobs displaced each other in a circle, it would never
    /// come to an end.
    #[test]
    fn no_limit_is_exceeded_every_wait_has_a_reason_and_all_that_may_run_does(
        hosts in hosts(),
        queues in prop::collection::vec(any_queue(), 1..3),
        mut arrivals in arrivals(0.6),
        limits in prop::array::uniform4(prop::array::uniform3(prop::option::weighted(0.4, 2..14u64))),
    ) {
        for (position, arrival) in arrivals.iter_mut().enumerate() {
            arrival.shape.queue = format!("q{}", position % queues.len());
            arrival.shape.account = Some(format!("a{}", position / 2 % 3).into());
        }
        let mut conf = with_accounts(queues, &[1, 2, 3]);
        for (account, [max, per_user, guaranteed]) in conf.accounts.iter_mut().zip(limits) {
            (account.max, account.max_per_user) = (amounts(Measure::Cpus, max), amounts(Measure::Cpus, per_user));
            account.guaranteed = amounts(Measure::Cpus, guaranteed.map(|cpus| cpus / 2));
        }
        let mut site = Site::new(conf, &hosts);
        play(&mut site, arrivals, |site| {
            assert!(site.attempts < 5000, "the jobs displace each other for ever");
            for demand in site.waiting() {
                assert_ne!(site.scheduler.explain(demand, site.now).reason, PendingReason::Placing, "{demand:?}");
            }
        });
        prop_assert!(site.running.is_empty(), "a preempted job was never resumed");
        for demand in site.waiting() {
            let is_limited = matches!(site.scheduler.explain(demand, site.now).reason, PendingReason::Limit(_));
            prop_assert!(is_limited || xce_scheduler::unschedulable_reason(site.scheduler.allocations(), &demand.shape).is_some(), "{demand:?} never ran");
        }
    }

    /// All of the GPUs are guaranteed, to `a0` and `a1`, and some CPUs may be to `a0` and `a2`. The others' jobs would run for a day.
    #[test]
    fn a_guarantee_is_met_within_the_grace_time(
        (hosts, own) in (1..6u32).prop_flat_map(|hosts| (Just(hosts), 1..=4 * hosts)),
        mut queue in any_queue(),
        least_run in select(vec![0, 0, 60]),
        cpus in prop::array::uniform2(prop::option::of(1..5u64)),
        others in prop::collection::vec((1..3usize, 1..5u32, prop::bool::weighted(0.8), seconds(0..30)), 1..30),
    ) {
        let least_run = Duration::from_secs(least_run);
        (queue.max_running_per_user, queue.preempt_after) = (None, Some(Span(least_run)));
        let mut conf = with_accounts(vec![queue], &[1, 9, 9]);
        for (id, gpus) in [(1, own), (2, 4 * hosts - own)] {
            conf.accounts[id].guaranteed = amounts(Measure::Gpus, Some(Gpus::whole(gpus).0.into()));
        }
        for (id, cpus) in [1, 3].into_iter().zip(cpus) {
            conf.accounts[id].guaranteed.0.extend(amounts(Measure::Cpus, cpus).0);
        }
        let mut site = Site::new(conf, &gpu_hosts(hosts as usize));
        for (account, gpus, requeueable, pause) in others {
            site.submit(Shape { requeueable, ..job(account, "other", (2 * gpus, gpus)) }, 1, Duration::from_secs(86_400));
            site.settle();
            site.advance(site.next_end().unwrap_or(Timestamp::NEVER).min(site.now + pause));
        }
        site.settle();
        // A search for victims that has failed is repeated a second later.
        let deadline = site.now + least_run + STOP_TIME + Duration::from_secs(1);
        let id = site.submit(job(0, "owner", (2, 1)), own, Duration::from_secs(86_400));
        site.settle();
        while site.running.iter().filter(|it| it.allocation.attempt.job == id).count() < own as usize {
            step(&mut site);
            prop_assert!(site.now <= deadline, "it is still waiting");
        }
    }

    /// Small jobs of the same account never run out, and the hosts always have room.
    #[test]
    fn a_job_that_needs_all_of_a_limit_is_not_starved(
        policy in select(&POLICIES),
        fair_share: bool,
        is_guaranteed: bool,
        small in prop::collection::vec((1..3u32, seconds(5..400)), 1..5),
    ) {
        let queue = QueueConf { policy, fair_share, max_wait: Some(Span(Duration::from_secs(1000))), ..QueueConf::default() };
        let mut conf = with_accounts(vec![queue], &[1]);
        conf.accounts[1].max = amounts(Measure::Gpus, Some(4000));
        conf.accounts[1].guaranteed = amounts(Measure::Gpus, is_guaranteed.then_some(3000));
        let (mut site, mut small, mut big) = (Site::new(conf, &gpu_hosts(3)), small.iter().cycle(), None);
        while big.is_none_or(|big| !site.first_starts.contains_key(&big)) {
            prop_assert!(site.now < Timestamp(0) + Duration::from_secs(20_000), "it is still waiting");
            while site.waiting().filter(|demand| Some(demand.id.job) != big).count() < 6 {
                let &(gpus, run) = small.next().unwrap();
                site.submit(job(0, "small", (1, gpus)), 1, run);
                site.settle();
            }
            if big.is_none() && site.now > Timestamp(0) + Duration::from_secs(500) {
                big = Some(site.submit(job(0, "big", (1, 4)), 1, Duration::from_secs(1)));
            }
            step(&mut site);
        }
    }
}

/// One account has five users and another has one, and their jobs differ in size and length.
#[test]
fn three_accounts_that_always_have_work_each_get_their_share() {
    let shares = [5, 3, 2];
    let queue = QueueConf { fair_share: true, ..QueueConf::default() };
    let mut site = Site::new(with_accounts(vec![queue], &shares), &gpu_hosts(5));
    for (account, users, gpus, minutes) in [(0, 1, 4, 170), (1, 2, 2, 43), (2, 5, 1, 19)] {
        for user in 0..users {
            let run = Duration::from_secs(60 * (minutes + user));
            let shape = Shape {
                time_limit: Some(2 * run),
                ..job(account, &format!("u{account}{user}"), (1, gpus))
            };
            site.submit(shape, 100_000, run);
        }
    }
    let mut used = [0.0; 3];
    while site.now < Timestamp(0) + Duration::from_secs(14 * 86_400) {
        site.settle();
        let next = site.next_end().unwrap();
        for running in &site.running {
            let (allocation, seconds) = (&running.allocation, next.since(site.now).as_secs_f64());
            let account = allocation.shape.account.as_ref().unwrap()[1] - b'0';
            used[usize::from(account)] += allocation.grant.resources.gpus.as_f64() * seconds;
        }
        site.advance(next);
    }
    let ratios =
        [0, 1, 2].map(|it| used[it] / used.iter().sum::<f64>() / (f64::from(shares[it]) / 10.0));
    println!("use for each share: {ratios:.3?}");
    assert!(ratios.iter().all(|ratio| (ratio - 1.0).abs() < 0.05), "{ratios:?}");
}
