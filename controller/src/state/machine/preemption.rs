//! Making running jobs give way: to a higher queue, to a guarantee, or because their budget is spent.

use xce_model::AttemptId;
use xce_model::cluster::{Preempt, QueueConf};
use xce_model::fault::Fault;
use xce_model::job::{Ending, Outcome, StopCause};
use xce_model::scheduler_interface::Claim;
use xce_protocol::message::Action;

use super::submit::encoded_size;
use super::{State, stale};
use crate::state::jobs::{Attempt, Pause};

fn not_running(id: AttemptId) -> Fault {
    stale(format!("attempt {id} is not running"))
}

impl State {
    /// The attempt of a member that a scheduler has named as a victim.
    fn victim(&self, id: AttemptId) -> Result<&Attempt, Fault> {
        let attempt = self
            .jobs
            .attempt(id)
            .filter(|it| !it.is_prefetched())
            .ok_or_else(|| not_running(id))?;
        match attempt.gang.is_some() && !id.is_member() {
            true => Err(stale(format!("attempt {id} is parallel; preempt one of its members"))),
            false => Ok(attempt),
        }
    }

    /// Preempts one member. The whole job is preempted with it, unless the job can spare that
    /// member.
    pub(super) fn preempt(&mut self, id: AttemptId, how: Preempt) -> Result<(), Fault> {
        let attempt = self.victim(id)?;
        if id.is_member() && attempt.is_ending() {
            // Preempting one member stops the others, which the same decisions may name too.
            return Ok(());
        }
        let member = attempt.member(id.member).filter(|member| member.stop_cause.is_none());
        let host = &member.ok_or_else(|| not_running(id))?.host;
        if self.hosts.get(host).is_some_and(|host| !host.prefetched.is_empty()) {
            return Err(stale(format!("the prefetch queue of {host} must be revoked first")));
        }
        match how {
            Preempt::Suspend if attempt.may_pause() && !id.is_member() => {
                self.pause(id, Pause::preemption(self.out.now))
            }
            Preempt::Requeue if attempt.shape.may_be_ended() => {
                self.displace(id, StopCause::Preempted)
            }
            _ => return Err(stale(format!("attempt {id} cannot be preempted that way"))),
        }
        Ok(())
    }

    pub(super) fn shrink(&mut self, id: AttemptId) -> Result<(), Fault> {
        if !self.is_spare(id) {
            return Err(stale(format!("member {id} cannot be spared")));
        }
        self.displace(id, StopCause::Preempted);
        Ok(())
    }

    pub(super) fn reclaim(&mut self, id: AttemptId, claim: Claim) -> Result<(), Fault> {
        let attempt = self.victim(id)?;
        let member = attempt.member(id.member).ok_or_else(|| not_running(id))?;
        let (cause, account) = match claim {
            Claim::Guarantee(account) => (StopCause::Reclaimed, account),
            Claim::Budget(account) => (StopCause::OverBudget, account),
        };
        if attempt.is_ending() || member.stop_cause.is_some() {
            self.set_deadline(id, cause);
            self.publish_member(id);
        } else if attempt.shape.may_be_ended()
            || cause == StopCause::OverBudget
            || self.is_spare(id)
        {
            let is_understood =
                attempt.members.iter().all(|it| self.understands(&it.host, Action::Stop(cause)));
            self.jobs.edit_attempt(id).claimed_by = Some(account);
            self.displace(id, if is_understood { cause } else { StopCause::Preempted });
        } else {
            return Err(stale(format!("attempt {id} has not accepted to be ended")));
        }
        Ok(())
    }

    /// Ends the member alone if its job can spare it, and otherwise the job.
    fn displace(&mut self, id: AttemptId, cause: StopCause) {
        if self.is_spare(id) {
            self.set_deadline(id, cause);
            return self.dismiss(id.whole(), &[id.member], StopCause::Resized);
        }
        let (attempt, now) = (self.jobs.edit_attempt(id), self.out.now);
        if let Some(member) = attempt.member(id.member).filter(|_| attempt.elastic().is_some()) {
            attempt.decide(member.host.clone(), Outcome::bare(Ending::Stopped(cause), now));
        }
        for member in attempt.member_ids(id.whole()) {
            self.set_deadline(member, cause);
        }
        self.stop(id.whole(), cause);
    }

    /// Has the member end within its queue's grace time. A higher queue waits as long as it takes if none is set.
    fn set_deadline(&mut self, id: AttemptId, cause: StopCause) {
        let Some((attempt, _)) = self.jobs.member(id) else { return };
        let own = self.conf().queue(&attempt.shape.queue).and_then(|queue| queue.preempt_grace);
        let default = (cause != StopCause::Preempted).then_some(QueueConf::DEFAULT_GRACE);
        let Some(grace) = own.map(|span| span.0).or(default) else { return };
        let deadline = self.out.now + grace;
        if let Some(member) = self.jobs.edit_attempt(id).member_mut(id.member) {
            member.deadline.get_or_insert(deadline);
        }
        self.order_deadline(id);
    }

    pub(super) fn order_deadline(&mut self, id: AttemptId) {
        let Some((_, member)) = self.jobs.member(id) else { return };
        let action =
            member.deadline.map(|deadline| Action::EndWithin(deadline.since(self.out.now)));
        if let Some(action) = action.filter(|&action| self.understands(&member.host, action)) {
            self.out.act(&member.host, id, action);
        }
    }

    pub(super) fn understands(&self, host: &str, action: Action) -> bool {
        self.allocations()
            .host(host)
            .is_some_and(|host| host.offer.level >= encoded_size(&action).1)
    }

    pub(super) fn end_preemption(&mut self, id: AttemptId) -> Result<(), Fault> {
        let lender = self.jobs.member(id).filter(|(it, _)| it.pause.is_some_and(|p| p.preempted));
        let (attempt, member) =
            lender.ok_or_else(|| stale(format!("attempt {id} is not preempted")))?;
        let host = &self.allocations().hosts[self.host_id(&member.host)?];
        let lent = attempt.allocation(id, member).lent();
        if !self.allocations().has_room_for(&lent, host, &host.used) {
            return Err(stale(format!("what attempt {id} has lent is still in use")));
        }
        self.unpause(id);
        Ok(())
    }
}
