//! Prefetching: elements that wait on a worker for a slot, and taking them back.

use xce_model::fault::Fault;
use xce_model::job::StopCause;
use xce_model::scheduler_interface::DemandId;
use xce_model::{AttemptId, IndexSet};
use xce_protocol::message::Order;

use super::{State, stale};
use crate::state::jobs::view::cancelled;
use crate::state::jobs::{Attempt, Intent, Member, MemberPhase, Status};

/// The most elements that one host's prefetch queue may hold.
const QUEUE_LIMIT: usize = 1 << 16;

impl State {
    pub(super) fn prefetch(
        &mut self,
        demand: DemandId,
        name: &str,
        mut indexes: IndexSet,
    ) -> Result<(), Fault> {
        let allocated = &self.allocations().hosts[self.host_id(name)?];
        let (shape, ready) = self.demanded(demand)?;
        let (job, host) = (&self.jobs[demand.job], self.hosts.named(name)?);
        let same_shape = self.prefetched(name, false).is_none_or(|(_, first)| first.shape == shape);
        let allowed = job.allowance() == u64::MAX
            && self.allocations().allows_prefetch(&shape, allocated, self.out.now)
            && job.spec.options.other_queues().is_none();
        let request = self.allocations().request_on(&shape, allocated).ok();
        let Some(request) = request.filter(|_| allowed && same_shape && !host.is_revoked) else {
            return Err(stale(format!("job {} may not wait on {name}", demand.job)));
        };
        let grant = request.grant(1, &*allocated.offer, Vec::new());

        indexes &= ready;
        if let Some(progress) = job.progress() {
            indexes -= &progress.tried;
        }
        let room = QUEUE_LIMIT - host.prefetched.len();
        indexes.remove_biggest(indexes.len().saturating_sub(room as u64));
        indexes.optimize();
        let mut last = None;
        for index in &indexes {
            let id = self.add_attempt(demand.job, index, &shape, name.into());
            let phase = MemberPhase::Prefetched(self.hosts.enqueue(name, id));
            self.jobs.edit_attempt(id).add_member(
                (name.into(), 1),
                grant.clone(),
                phase,
                self.out.now,
            );
            last = Some(id);
        }
        let (attempt, member) = last
            .and_then(|id| self.jobs.member(id))
            .ok_or_else(|| stale("only first attempts may wait on a host"))?;
        let grant = attempt.assignment(member, 0);
        self.jobs.edit(demand.job).results.set(&indexes, Status::Prefetched);
        let (job_launch, inputs) =
            (self.launch_of(demand.job), self.inputs_of(demand.job, &indexes));
        self.out.order(name, Order::Prefetch { job_launch, assignment: grant, indexes, inputs });
        Ok(())
    }

    /// Revokes the prefetch queue that an attempt is in.
    pub(super) fn revoke_queue_of(&mut self, id: AttemptId) {
        if let Some(attempt) = self.jobs.attempt(id) {
            self.hosts.revoke_prefetch(&attempt.host, &mut self.out);
        }
    }

    /// Takes an element that never started out of a prefetch queue. Its attempt does not count.
    pub(super) fn take_back(&mut self, id: AttemptId) {
        self.leave_prefetch_queue(id);
        let job = self.jobs.edit(id.job);
        match job.take_attempt(id.index).and_then(|attempt| attempt.intent) {
            Some(Intent::Stop(StopCause::Cancelled)) => {
                self.end_waiting(id.job, &IndexSet::from([id.index]), cancelled());
            }
            Some(Intent::Hold) => job.results.set_one(id.index, Status::Held),
            _ => job.results.set_one(id.index, Status::Blocked),
        }
    }

    pub(super) fn leave_prefetch_queue(&mut self, id: AttemptId) {
        if let Some((_, Member { phase: MemberPhase::Prefetched(ticket), host, .. })) =
            self.jobs.member(id)
        {
            self.hosts.dequeue(host, [*ticket]);
        }
    }

    /// Checks a host's prefetch queue after a change. A worker only passes a slot from one element
    /// to the next, so the controller must fill a slot that fell idle before the elements arrived.
    pub(super) fn settle_prefetch_queue(&mut self, name: &str) {
        let Ok(host_id) = self.host_id(name) else { return };
        let running = || self.allocations().hosts[host_id].allocations.values();
        // A worker that is working through its queue would take the first element before the order
        // came, again and again, and the slot would stay idle. In that case the last element is
        // started instead.
        let is_under_way = (self.prefetched(name, false))
            .is_some_and(|(_, first)| running().any(|slot| slot.shape == first.shape));
        while let Some((id, next)) = self.prefetched(name, is_under_way)
            && self.hosts.get(name).is_some_and(|host| !host.is_revoked)
        {
            let allocations = self.allocations();
            if !allocations.allows_prefetch(&next.shape, &allocations.hosts[host_id], self.out.now)
            {
                self.hosts.revoke_prefetch(name, &mut self.out);
            } else if next.intent.is_none()
                && allocations.admit_element(&next.shape, host_id, self.out.now).is_ok()
            {
                self.promote_prefetched(id);
                self.order_starts(&[id]);
            } else {
                break;
            }
        }
        self.hosts.end_revocation_if_empty(name);
        if let Some(host) = self.hosts.get(name) {
            self.out.change(host.prefetch_change(name, self.jobs.table()));
        }
    }

    /// The first attempt in the host's prefetch queue, or the last.
    fn prefetched(&self, name: &str, last: bool) -> Option<(AttemptId, &Attempt)> {
        let mut ids = self.hosts.get(name)?.prefetched.values();
        let id = *if last { ids.next_back() } else { ids.next() }?;
        Some((id, self.jobs.attempt(id)?))
    }
}
