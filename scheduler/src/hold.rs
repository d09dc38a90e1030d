//! Room that is set aside for a blocked job, and what may still use it meanwhile.

use std::sync::Arc;
use std::time::Duration;

use xce_model::Timestamp;
use xce_model::cluster::Policy;
use xce_model::schedule::{Activity, Allocation, DemandId, Grant, Resources, Shape};
use xce_model::units::Gpus;

use crate::deal::Dealer;
use xce_model::allocations::{Allocations, Host, HostId, Used, shared_draws};

/// When an allocation is sure to be over. It may be in the past.
pub fn latest_end(allocation: &Allocation) -> Timestamp {
    match (allocation.activity, allocation.shape.time_limit) {
        (Activity::Stopping, _) => allocation.since,
        (Activity::Running, Some(limit)) => allocation.since + limit,
        _ => Timestamp::NEVER,
    }
}

#[derive(Debug, Clone)]
pub struct Hold {
    pub demand: DemandId,
    pub shape: Arc<Shape>,
    pub kind: HoldKind,
    pub room: Room,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HoldKind {
    /// For a queue's first blocked job. If its start is unknown, the hold may look for a better
    /// host once it has stayed for `patience`.
    Reservation { since: Timestamp, patience: Duration },
    /// Jobs there are being ended for it.
    Promise,
    /// It lent its CPUs, and is first to get them back.
    Resumption,
}

/// One host and the shared resources, as they will be once the blocked job has started.
#[derive(Debug, Clone)]
pub struct Room {
    pub host: HostId,
    /// [`Timestamp::NEVER`] if that depends on a job without a time limit.
    pub start: Timestamp,
    pub used: Used,
    /// For the shared resources that the job needs: the position of each, and its use.
    pub shared: Vec<(usize, u64)>,
}

impl Room {
    /// The earliest that the shape is sure to fit on the host. `elsewhere` are the allocations on
    /// any host that hold a shared resource which it needs.
    pub fn earliest(
        allocations: &Allocations,
        shape: &Shape,
        id: HostId,
        elsewhere: &[&Allocation],
        now: Timestamp,
    ) -> Option<Self> {
        let host = &allocations.hosts[id];
        let need = allocations.could_take(shape, host, now)?;
        let others = elsewhere.iter().copied().filter(|other| other.host != host.name);
        let mut ending: Vec<_> =
            host.allocations.values().chain(others).map(|a| (latest_end(a).max(now), a)).collect();
        ending.sort_unstable_by_key(|(end, allocation)| (*end, allocation.attempt));

        let (mut used, mut shared_used, mut start) =
            (host.used.clone(), allocations.shared_used.clone(), now);
        for (end, allocation) in ending {
            let fits = || {
                allocations.shortage(&used, host, &need).is_none()
                    && allocations.shared_shortage(&shared_used, host, &need).is_none()
            };
            if end > start && fits() {
                break;
            }
            if end == Timestamp::NEVER {
                // Any of them may be the one that ends, so nothing that it needs is spare.
                return Some(Self::with(
                    allocations,
                    id,
                    need.into_owned(),
                    end,
                    host.used.clone(),
                    &allocations.shared_used,
                ));
            }
            start = end;
            if allocation.host == host.name {
                used.remove(allocation);
            }
            for (position, count) in
                shared_draws(&allocations.conf, &allocation.grant.need, &allocation.host)
            {
                shared_used[position] -= count;
            }
        }
        let clear = allocations.check_span(shape, host, start).is_ok();
        clear.then(|| Self::with(allocations, id, need.into_owned(), start, used, &shared_used))
    }

    /// `need` on top of what is in use, even where there is too little.
    pub fn with(
        allocations: &Allocations,
        id: HostId,
        need: Resources,
        start: Timestamp,
        mut used: Used,
        shared_used: &[u64],
    ) -> Self {
        let host = &allocations.hosts[id];
        let draws = shared_draws(&allocations.conf, &need, &host.name);
        let shared = draws
            .map(|(position, count)| (position, shared_used[position].saturating_add(count)))
            .collect();
        let grant = used.grant(&host.offer, need);
        used.take(&grant);
        if grant.devices.len() < grant.need.gpus.devices() as usize {
            used.gpus = host.offer.gpus.iter().map(|id| (id.clone(), Gpus::DEVICE)).collect();
        }
        Self { host: id, start, used, shared }
    }

    /// Likewise for one host's share of a job. `shared_after` includes all of its tasks.
    pub fn for_tasks(
        dealer: Dealer,
        (id, tasks): (HostId, u32),
        start: Timestamp,
        mut used: Used,
        shared_after: &[u64],
    ) -> Self {
        let (allocations, host) = (dealer.allocations, &dealer.allocations.hosts[id]);
        let need = allocations.need_on(dealer.shape, host).unwrap_or_default();
        let grant = host.member_holding(dealer.shape, &need, tasks, &used);
        used.take(&grant);
        if (grant.devices.len() as u64) < u64::from(need.gpus.devices()) * u64::from(tasks) {
            used.gpus = host.offer.gpus.iter().map(|id| (id.clone(), Gpus::DEVICE)).collect();
        }
        let draws = shared_draws(&allocations.conf, &need, &host.name);
        let shared = draws.map(|(position, _)| (position, shared_after[position])).collect();
        Self { host: id, start, used, shared }
    }

    /// Whether starting this on `id` would delay the blocked job on its host.
    pub fn is_crowded_by(
        &self,
        allocations: &Allocations,
        id: HostId,
        grant: &Grant,
        end: Timestamp,
    ) -> bool {
        let host = &allocations.hosts[id];
        let share = grant.need.gpus.share();
        let full = |device: &String| {
            self.used.gpus.get(device).is_some_and(|load| load + share > Gpus::DEVICE)
        };
        id == self.host
            && outlasts(end, self.start)
            && (allocations.shortage(&self.used, host, &grant.need).is_some()
                || grant.devices.iter().any(full))
    }

    /// Whether it would delay the blocked job by taking a shared resource.
    pub fn is_drained_by(
        &self,
        allocations: &Allocations,
        host: &Host,
        need: &Resources,
        end: Timestamp,
    ) -> bool {
        outlasts(end, self.start)
            && shared_draws(&allocations.conf, need, &host.name).any(|(drawn, count)| {
                let left = |used: u64| allocations.conf.resources[drawn].count.saturating_sub(used);
                self.shared.iter().any(|&(position, used)| position == drawn && count > left(used))
            })
    }

    /// Counts in a job that has been allowed to start.
    pub fn admit(&mut self, allocations: &Allocations, id: HostId, grant: &Grant, end: Timestamp) {
        if !outlasts(end, self.start) {
            return;
        }
        if id == self.host {
            self.used.take(grant);
        }
        for (drawn, count) in
            shared_draws(&allocations.conf, &grant.need, &allocations.hosts[id].name)
        {
            self.shared
                .iter_mut()
                .filter(|(position, _)| *position == drawn)
                .for_each(|(_, used)| *used += count);
        }
    }
}

impl Hold {
    pub fn is_delayed_by(
        &self,
        allocations: &Allocations,
        id: HostId,
        grant: &Grant,
        end: Timestamp,
    ) -> bool {
        self.room.is_crowded_by(allocations, id, grant, end)
            || self.room.is_drained_by(allocations, &allocations.hosts[id], &grant.need, end)
    }

    /// Whether this would keep its place before a new job of that shape.
    pub fn precedes(&self, allocations: &Allocations, shape: &Shape) -> bool {
        let fair = allocations.conf.queue(&self.shape.queue).is_some_and(|queue| queue.fair_share);
        allocations.urgency(&self.shape) >= allocations.urgency(shape)
            || (fair && self.shape.queue == shape.queue)
    }

    /// Whether this is the first blocked job of the shape's queue, and that queue keeps its order.
    pub fn stops_queue_of(&self, allocations: &Allocations, shape: &Shape) -> bool {
        matches!(self.kind, HoldKind::Reservation { .. })
            && self.shape.queue == shape.queue
            && allocations
                .conf
                .queue(&shape.queue)
                .is_some_and(|queue| queue.policy == Policy::Fifo)
    }
}

/// When an element of this shape is sure to be over, if it starts now.
pub fn end_if_started(shape: &Shape, now: Timestamp) -> Timestamp {
    shape.time_limit.map_or(Timestamp::NEVER, |limit| now + limit)
}

/// Whether a job that ends at `end` would still be there when a blocked one starts at `start`.
pub fn outlasts(end: Timestamp, start: Timestamp) -> bool {
    end > start || start == Timestamp::NEVER
}
