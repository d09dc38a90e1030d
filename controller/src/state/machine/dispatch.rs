//! Carrying out a scheduler's decisions. Each is checked here, since the state may have moved on
//! and an external scheduler may be wrong.

use xce_model::AttemptId;
use xce_model::allocations::HostId;
use xce_model::cluster::Preempt;
use xce_model::fault::Fault;
use xce_model::job::{Ending, Outcome, StopCause};

use super::{State, stale};
use crate::state::command::Dispatch;
use crate::state::jobs::Pause;
use crate::state::user_records::Receipt;

impl State {
    pub(super) fn dispatch(&mut self, dispatches: Vec<Dispatch>) -> Receipt {
        let mut refused = Vec::new();
        for (position, dispatch) in (0..).zip(dispatches) {
            if let Err(fault) = self.dispatch_one(dispatch) {
                refused.push((position, fault));
            }
        }
        Receipt::Decided(refused)
    }

    fn dispatch_one(&mut self, dispatch: Dispatch) -> Result<(), Fault> {
        match dispatch {
            Dispatch::Start { demand, placements, falls_short } => {
                self.start(demand, placements)?;
                match falls_short {
                    true => Err(stale(format!("job {} has fewer elements ready", demand.job))),
                    false => Ok(()),
                }
            }
            Dispatch::Prefetch { demand, host, indexes } => self.prefetch(demand, &host, indexes),
            Dispatch::RevokePrefetch { host } => {
                self.host_id(&host)?;
                self.hosts.revoke_prefetch(&host, &mut self.out);
                Ok(())
            }
            Dispatch::Preempt { attempt, how } => self.preempt(attempt, how),
            Dispatch::Offload { attempt, room } => self.offload(attempt, room),
            Dispatch::Resume { attempt } => self.end_preemption(attempt),
            Dispatch::Grow { attempt, members } => self.grow(attempt, members),
            Dispatch::Shrink { member } => self.shrink(member),
            Dispatch::Refused(fault) => Err(fault),
        }
    }

    pub(super) fn host_id(&self, name: &str) -> Result<HostId, Fault> {
        let id = self.allocations().id(name).filter(|_| self.hosts.get(name).is_some());
        id.ok_or_else(|| stale(format!("there is no host {name:?}")))
    }

    /// Preempts one member. The whole job is preempted with it, unless the job can spare that
    /// member.
    fn preempt(&mut self, id: AttemptId, how: Preempt) -> Result<(), Fault> {
        let not_running = || stale(format!("attempt {id} is not running"));
        let attempt = self.jobs.attempt(id).filter(|it| !it.is_prefetched());
        let attempt = attempt.ok_or_else(not_running)?;
        if id.is_member() && attempt.is_ending() {
            // Preempting one member stops the others, which the same decisions may name too.
            return Ok(());
        }
        if attempt.gang.is_some() && !id.is_member() {
            return Err(stale(format!("attempt {id} is parallel; preempt one of its members")));
        }
        let member = attempt.member(id.member).filter(|member| member.stop_cause.is_none());
        let host = member.ok_or_else(not_running)?.host.clone();
        if self.hosts.get(&host).is_some_and(|host| !host.prefetched.is_empty()) {
            return Err(stale(format!("the prefetch queue of {host} must be revoked first")));
        }
        match how {
            Preempt::Suspend if attempt.may_pause() && !id.is_member() => {
                self.pause(id, Pause::preemption(self.out.now))
            }
            Preempt::Requeue if attempt.shape.requeueable && self.is_spare(id) => {
                self.dismiss(id.whole(), &[id.member], StopCause::Resized);
            }
            Preempt::Requeue if attempt.shape.requeueable => {
                if attempt.elastic().is_some() {
                    let ending = Ending::Stopped(StopCause::Preempted);
                    self.jobs.edit_attempt(id).decide(host, Outcome::bare(ending, self.out.now));
                }
                self.stop(id.whole(), StopCause::Preempted);
            }
            _ => return Err(stale(format!("attempt {id} cannot be preempted that way"))),
        }
        Ok(())
    }

    fn end_preemption(&mut self, id: AttemptId) -> Result<(), Fault> {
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
