//! Holding accounts to their budgets.
//!
//! A job with a time limit has all of its hours set aside when it starts, so it can always finish. A job
//! without one uses hours as it runs, and is ended when none is left.

use std::collections::BTreeMap;
use std::time::Duration;

use super::holdings::Sign;
use super::{Allocations, Breach, Holder, HostId};
use crate::Timestamp;
use crate::account::{AccountId, BudgetLeft, Holding, Measure, ResourceTime};
use crate::resources::Resources;
use crate::scheduler_interface::Allocation;
use crate::shape::Shape;
use crate::units::{Gpus, Hours};

/// A job without a time limit starts only if the budget has at least this much for it.
const LEAST_RUN: Duration = Duration::from_secs(1);

/// What an account's running jobs take of its budget.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Commitments {
    set_aside: ResourceTime,
    /// What the jobs without a time limit hold, and the sum of each one's part times its start. Their use at
    /// any time follows from the two.
    open_ended: Resources,
    starts: ResourceTime,
}

fn since_epoch(time: Timestamp) -> Duration {
    time.since(Timestamp(0))
}

fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

impl Commitments {
    pub fn count(
        &mut self,
        allocation: &Allocation,
        held: &Resources,
        period_start: Timestamp,
        sign: Sign,
    ) {
        if let Some(limit) = allocation.shape.time_limit {
            return sign.apply(&mut self.set_aside, ResourceTime::of(held, limit));
        }
        sign.apply(&mut self.open_ended, held);
        sign.apply(
            &mut self.starts,
            ResourceTime::of(held, since_epoch(allocation.since.max(period_start))),
        );
    }
}

/// One of the two kinds of hours in a budget.
struct Allowance {
    measure: Measure,
    limit: Duration,
    used: Duration,
}

impl Allowance {
    fn left(&self) -> Duration {
        self.limit.saturating_sub(self.used)
    }

    /// The breach, if less than `needs` milliseconds are left.
    fn breach(self, account: AccountId, needs: u64) -> Option<Breach> {
        let (limit, held) = (millis(self.limit), millis(self.used));
        let breach =
            Breach { holder: Holder::Budget(account), measure: self.measure, limit, held, needs };
        (needs > 0 && breach.excess() > 0).then_some(breach)
    }

    /// How much of this kind a holding uses in each second.
    fn rate(&self, held: &Resources) -> f64 {
        if self.measure == Measure::Gpus { Gpus::as_f64(held.gpus) } else { held.cpus.into() }
    }
}

impl Allocations {
    fn allowances(&self, id: AccountId, now: Timestamp) -> impl Iterator<Item = Allowance> {
        let account = &self.conf.accounts[id];
        let of_budget = account.budget.map(|budget| {
            let running = &self.holdings.accounts[id].commitments;
            let mut used = ResourceTime::of(&running.open_ended, since_epoch(now));
            used -= running.starts;
            used += running.set_aside;
            used += self.spent.get(&account.name).map(|spent| spent.time).unwrap_or_default();
            [
                (Measure::Cpus, budget.cpu_hours, used.cpus),
                (Measure::Gpus, budget.gpu_hours, used.gpus),
            ]
        });
        let kinds = of_budget.into_iter().flatten();
        kinds
            .filter_map(|(measure, limit, used)| Some(Allowance { measure, limit: limit?.0, used }))
    }

    /// Each allowance above the shape, with the milliseconds of it that `more` needs in order to start.
    fn needs_of_budgets<'a>(
        &'a self,
        shape: &'a Shape,
        more: &'a Holding,
        now: Timestamp,
    ) -> impl Iterator<Item = (AccountId, Allowance, u64)> {
        let allowances = self
            .accounts_of(shape)
            .flat_map(move |id| self.allowances(id, now).map(move |it| (id, it)));
        allowances.map(move |(id, allowance)| {
            let rate = allowance.rate(&more.resources);
            let seconds = shape.time_limit.unwrap_or(LEAST_RUN).as_secs_f64() * rate;
            (id, allowance, ((seconds * 1e3).round() as u64).max((rate > 0.0).into()))
        })
    }

    pub(super) fn budget_breaches<'a>(
        &'a self,
        shape: &'a Shape,
        more: &'a Holding,
        now: Timestamp,
    ) -> impl Iterator<Item = Breach> {
        self.needs_of_budgets(shape, more, now)
            .filter_map(|(id, allowance, needs)| allowance.breach(id, needs))
    }

    /// How many elements that hold `each` could start on what is left of each budget.
    pub(super) fn rooms_within_budgets<'a>(
        &'a self,
        shape: &'a Shape,
        each: &'a Holding,
        now: Timestamp,
    ) -> impl Iterator<Item = u64> {
        self.needs_of_budgets(shape, each, now)
            .filter_map(|(_, allowance, needs)| millis(allowance.left()).checked_div(needs))
    }

    /// A budget that lacks the further hours which these running members would set aside with their new time limits.
    pub fn breach_by_more_time(
        &self,
        members: impl IntoIterator<Item = (HostId, Allocation, Duration)>,
        now: Timestamp,
    ) -> Option<Breach> {
        let mut more = BTreeMap::<AccountId, ResourceTime>::new();
        for (host, member, limit) in members {
            let counted = member.shape.time_limit.unwrap_or(now.since(member.since));
            let held = self.holding_of(host, &member).resources;
            for id in self.accounts_of(&member.shape) {
                *more.entry(id).or_default() +=
                    ResourceTime::of(&held, limit.saturating_sub(counted));
            }
        }
        more.into_iter().find_map(|(id, more)| {
            self.allowances(id, now).find_map(|allowance| {
                let needs = if allowance.measure == Measure::Gpus { more.gpus } else { more.cpus };
                allowance.breach(id, millis(needs))
            })
        })
    }

    /// When each kind of the account's hours runs out, at the rate at which jobs without a time limit use it.
    pub fn budget_ends(
        &self,
        id: AccountId,
        now: Timestamp,
    ) -> impl Iterator<Item = (Measure, Timestamp)> {
        let held = &self.holdings.accounts[id].commitments.open_ended;
        let allowances = (held.cpus > 0).then(|| self.allowances(id, now)).into_iter().flatten();
        allowances.filter_map(move |allowance| {
            let seconds = allowance.left().as_secs_f64() / allowance.rate(held);
            let lasts = Duration::try_from_secs_f64(seconds).ok()?;
            Some((allowance.measure, now + lasts))
        })
    }

    pub fn budget_left(&self, id: AccountId, now: Timestamp) -> Option<BudgetLeft> {
        let left = |measure| {
            self.allowances(id, now).find(|it| it.measure == measure).map(|it| Hours(it.left()))
        };
        let until = self.conf.accounts[id].budget?.period.around(now).end;
        Some(BudgetLeft { cpu_hours: left(Measure::Cpus), gpu_hours: left(Measure::Gpus), until })
    }
}
