//! Which running jobs can be made to give way, and how much that would harm them.

use std::cmp::Reverse;

use xce_model::AttemptId;
use xce_model::account::{AccountId, Holding};
use xce_model::allocations::{HostId, Losses};
use xce_model::cluster::Preempt;
use xce_model::scheduler_interface::{Activity, Allocation, Claim, Decision};
use xce_model::shape::Shape;

use super::Pass;

/// By what right a waiting job takes the place of others.
#[derive(Clone, Copy, PartialEq)]
pub enum Right {
    /// It is in a higher queue, which preempts in this way.
    Queue(Preempt),
    /// It is within this account's guarantee.
    Guarantee(AccountId),
}

impl Right {
    /// Whether the victims only lend their CPUs, which the job then has at once.
    pub fn lends(self) -> bool {
        self == Self::Queue(Preempt::Suspend)
    }
}

/// What giving way costs a job, with the gravest part first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Harm {
    /// The jobs that end for good.
    ended: u32,
    /// The urgency of a job that must run again. An elastic job that only shrinks has none.
    urgency: Option<(i32, i32)>,
    /// The work that is lost, in weighted milliseconds.
    work: u64,
}

impl Harm {
    pub fn and(self, other: Self) -> Self {
        Self {
            ended: self.ended + other.ended,
            urgency: self.urgency.max(other.urgency),
            work: self.work.saturating_add(other.work),
        }
    }
}

impl Pass<'_> {
    /// Whether the allocation is a member that its elastic job can do without.
    fn is_spare(&self, member: AttemptId) -> bool {
        let evicted = self.evicted_members.get(&member.whole()).copied().unwrap_or(0);
        self.scheduler
            .elastic_jobs
            .get(&member.whole())
            .is_some_and(|bounds| bounds.surplus > evicted)
    }

    /// How many members would end with this one.
    fn members_lost_with(&self, victim: AttemptId) -> u32 {
        if self.is_spare(victim) {
            1
        } else {
            self.scheduler.allocations.members_of(victim.whole()).max(1)
        }
    }

    pub(super) fn harm(&self, host: HostId, victim: &Allocation, right: Right) -> Harm {
        let (allocations, shape) = (&self.scheduler.allocations, &victim.shape);
        let (ended, millis) = (
            u32::from(!shape.requeueable && !right.lends()),
            self.now.since(victim.since).as_millis() as f64,
        );
        match right {
            Right::Queue(_) => {
                Harm { ended, urgency: Some(allocations.urgency(shape)), work: millis as u64 }
            }
            Right::Guarantee(_) if self.is_spare(victim.attempt) => Harm::default(),
            // A job's own priority says nothing about the jobs of other users.
            Right::Guarantee(_) => {
                let weight = allocations.weight_of(&allocations.holding_of(host, victim));
                let work = millis * weight * f64::from(self.members_lost_with(victim.attempt));
                Harm {
                    ended,
                    urgency: Some((allocations.queue_priority(shape), 0)),
                    work: work as u64,
                }
            }
        }
    }

    /// Whether the job has had its least run time, and has not been started in this very pass.
    pub(super) fn has_run_enough(&self, other: &Allocation) -> bool {
        other.attempt.number > 0
            && self
                .scheduler
                .allocations
                .preemptible_from(other)
                .is_none_or(|time| time <= self.now)
    }

    /// Those of the allocations that the job may displace all together, on top of `losses`. The least harmed
    /// come first.
    pub(super) fn possible_victims<'v>(
        &self,
        (shape, right): (&Shape, Right),
        among: impl Iterator<Item = (HostId, &'v Allocation)>,
        losses: &Losses,
    ) -> Vec<(HostId, &'v Allocation)> {
        let allocations = &self.scheduler.allocations;
        let is_subject = |other: &Allocation| match right {
            Right::Queue(how) => allocations.may_preempt(shape, how, other),
            Right::Guarantee(account) => {
                (other.shape.may_be_ended() || self.is_spare(other.attempt))
                    && allocations.accounts_of(&other.shape).all(|own| own != account)
            }
        };
        let mut victims = Vec::from_iter(
            among.filter(|(_, it)| !it.is_leaving() && is_subject(it) && self.has_run_enough(it)),
        );
        victims.sort_by_cached_key(|&(host, victim)| {
            (self.harm(host, victim, right), Reverse(victim.attempt))
        });
        let mut losses = losses.clone();
        victims.retain(|&(host, victim)| {
            self.take_unless_protected(shape, (host, victim), &mut losses)
        });
        victims
    }

    /// Adds the victim to `losses`, unless a guarantee protects it against the job.
    pub(super) fn take_unless_protected(
        &self,
        against: &Shape,
        (host, victim): (HostId, &Allocation),
        losses: &mut Losses,
    ) -> bool {
        let allocations = &self.scheduler.allocations;
        if allocations.accounts.is_empty() {
            return true;
        }
        let holding = allocations.holding_of(host, victim);
        if allocations.is_protected((&victim.shape, &holding), against, losses) {
            return false;
        }
        for account in allocations.accounts_of(&victim.shape) {
            let lost: &mut Holding = losses.entry(account).or_default();
            for _ in 0..self.members_lost_with(victim.attempt) {
                *lost += &holding;
            }
        }
        true
    }

    /// What a new element would count for on these hosts, if it may make room there by this right.
    pub(super) fn holding_by_right(
        &self,
        (shape, right): (&Shape, Option<Right>),
        shares: &[(HostId, u32)],
    ) -> Option<Holding> {
        let holding = self.holding_within_limits(shape, shares).ok()?;
        match right {
            Some(Right::Guarantee(account))
                if !self.scheduler.allocations.guarantees(account, &holding) =>
            {
                None
            }
            _ => Some(holding),
        }
    }

    /// Without a right, the victim is a spare member of a less urgent job.
    pub(super) fn evict(&mut self, host: HostId, victim: Allocation, right: Option<Right>) {
        let attempt = victim.attempt;
        let (decision, activity) = match right {
            Some(Right::Guarantee(account)) => {
                return self.reclaim(host, victim, self.claim_of(account));
            }
            Some(Right::Queue(how @ Preempt::Suspend)) => {
                (Decision::Preempt { attempt, how }, Activity::Preempted)
            }
            Some(Right::Queue(how)) => (Decision::Preempt { attempt, how }, Activity::Stopping),
            None => (Decision::Shrink { member: attempt }, Activity::Stopping),
        };
        self.decide_on_victim(host, decision, Allocation { activity, ..victim });
    }

    fn claim_of(&self, account: AccountId) -> Claim {
        Claim::Guarantee(self.scheduler.allocations.conf.accounts[account].name.clone())
    }

    pub(super) fn reclaim(&mut self, host: HostId, victim: Allocation, claim: Claim) {
        let decision = Decision::Reclaim { attempt: victim.attempt, claim };
        let activity =
            if victim.activity.is_preempted() { victim.activity } else { Activity::Stopping };
        self.decide_on_victim(
            host,
            decision,
            Allocation { activity, has_deadline: true, ..victim },
        );
    }

    /// A guarantee does not wait for a job that was ending anyway for longer than for its own victims.
    pub(super) fn hurry_leavers(&mut self, host: HostId, right: Option<Right>) {
        let Some(Right::Guarantee(account)) = right else { return };
        let all = self.scheduler.allocations.hosts[host].allocations.values();
        let slow = all.filter(|it| it.is_leaving() && !it.has_deadline && it.shape.may_be_ended());
        for leaver in Vec::from_iter(slow.cloned()) {
            self.reclaim(host, leaver, self.claim_of(account));
        }
    }

    /// The victim's job has one member less to spare, and must not grow in this pass.
    fn decide_on_victim(&mut self, host: HostId, decision: Decision, victim: Allocation) {
        self.decisions.push(decision);
        if victim.attempt.is_member() {
            *self.evicted_members.entry(victim.attempt.whole()).or_default() += 1;
        }
        self.allocate_on_trial(host, victim);
    }
}
