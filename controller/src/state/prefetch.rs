//! Elements that wait on a worker for a slot: sending them ahead, and taking them back.

use xce_model::fault::Fault;
use xce_model::job::StopCause;
use xce_model::schedule::{DemandId, Grant};
use xce_model::{AttemptId, IndexSet};
use xce_protocol::message::Order;

use super::dispatch::stale;
use super::job::Intent;
use super::view::cancelled;
use super::{Attempt, Phase, State, Status};

/// The most elements that one host's backlog may hold.
const BACKLOG_LIMIT: usize = 1 << 16;

impl State {
    pub(super) fn send_ahead(
        &mut self,
        demand: DemandId,
        name: &str,
        count: u32,
    ) -> Result<(), Fault> {
        let book = &self.allocations.hosts[self.host_id(name)?];
        let (job, shape, ready) = self.wanted(demand)?;
        let host = &self.stored.hosts[name];
        let same_shape =
            self.stored.first_in_backlog(name).is_none_or(|(_, first)| first.shape == shape);
        let allowed = job.allowance() == u64::MAX && self.allocations.allows_backlog(&shape, book);
        if host.recalled || !same_shape || !allowed {
            return Err(stale(format!("job {} may not wait on {name}", demand.job)));
        }
        let most = (count as usize).min(BACKLOG_LIMIT - host.backlog.len());
        let first_attempts = ready.into_iter().take_while(|&index| job.attempts_made(index) == 0);
        let mut indexes: IndexSet = first_attempts.take(most).collect();
        indexes.optimize();
        let mut last = None;
        for index in &indexes {
            self.stored.tickets += 1;
            let (ticket, grant) =
                (self.stored.tickets, Grant { need: shape.need.clone(), devices: Vec::new() });
            let id = self.place(demand.job, index, name, &shape, grant, Phase::Prefetch(ticket));
            self.stored.hosts[name].backlog.insert(ticket, id);
            last = Some(id);
        }
        let grant = last.and_then(|id| self.attempt(id)).map(Attempt::grant);
        let grant = grant.ok_or_else(|| stale("only first attempts may wait on a host"))?;
        self.edit(demand.job).results.set(&indexes, Status::Prefetch);
        self.unsettled_hosts.insert(name.into());
        self.order(name, Order::Prefetch { plan: self.plan(demand.job), grant, indexes });
        Ok(())
    }

    pub(super) fn recall(&mut self, name: &str) {
        if let Some(host) = self.stored.hosts.get_mut(name)
            && !host.backlog.is_empty()
            && !std::mem::replace(&mut host.recalled, true)
        {
            self.unsettled_hosts.insert(name.into());
            self.order(name, Order::RevokePrefetch);
        }
    }

    /// Recalls the backlog that an attempt is in.
    pub(super) fn recall_with(&mut self, id: AttemptId) {
        if let Some(host) = self.attempt(id).map(|attempt| attempt.host.clone()) {
            self.recall(&host);
        }
    }

    /// Takes an element that never started out of a backlog. It keeps its attempt's number.
    pub(super) fn take_back(&mut self, id: AttemptId) {
        self.leave_backlog(id);
        let job = self.edit(id.job);
        match job.progress_mut().attempts.remove(&id.index).and_then(|attempt| attempt.intent) {
            Some(Intent::Stop(StopCause::Cancelled)) => {
                self.end_waiting(id.job, &IndexSet::from([id.index]), cancelled());
            }
            Some(Intent::Hold) => job.results.set_one(id.index, Status::Held),
            _ => job.results.set_one(id.index, Status::Blocked),
        }
    }

    pub(super) fn leave_backlog(&mut self, id: AttemptId) {
        if let Some(Attempt { phase: Phase::Prefetch(ticket), host, .. }) = self.attempt(id) {
            let (ticket, host) = (*ticket, host.clone());
            self.stored.hosts[&host].backlog.remove(&ticket);
            self.unsettled_hosts.insert(host);
        }
    }

    /// A worker only hands a slot on from one element to the next. If its backlog arrived just
    /// after a slot fell idle, that slot has to be filled from here.
    pub(super) fn settle_backlog(&mut self, name: &str) {
        let Ok(host_id) = self.host_id(name) else { return };
        let running = || self.allocations.hosts[host_id].allocations.values();
        // A worker that is going through its backlog would take the head before the order came, and
        // then the next head, and the slot would stay idle for as long as there is work.
        let is_under_way = (self.stored.first_in_backlog(name))
            .is_some_and(|(_, first)| running().any(|slot| slot.shape == first.shape));
        while let Some((id, next)) = self.end_of_backlog(name, is_under_way)
            && !self.stored.hosts[name].recalled
        {
            if !self.allocations.allows_backlog(&next.shape, &self.allocations.hosts[host_id]) {
                self.recall(name);
            } else if next.intent.is_none()
                && self.allocations.admit(&next.shape, host_id, self.stored.now).is_ok()
            {
                self.occupy(id);
                self.order_start(name, &[id]);
            } else {
                break;
            }
        }
        let host = &mut self.stored.hosts[name];
        host.recalled &= !host.backlog.is_empty();
        self.publish(self.stored.backlog_change(name));
    }

    fn end_of_backlog(&self, name: &str, is_tail: bool) -> Option<(AttemptId, &Attempt)> {
        let mut ids = self.stored.hosts.get(name)?.backlog.values();
        let id = *if is_tail { ids.next_back() } else { ids.next() }?;
        Some((id, self.attempt(id)?))
    }

    /// After a change to the rules, each backlog must be judged again.
    pub(super) fn review_backlogs(&mut self) {
        let hosts = self.stored.hosts.iter().filter(|(_, host)| !host.backlog.is_empty());
        self.unsettled_hosts.extend(hosts.map(|(name, _)| name.clone()));
    }
}
