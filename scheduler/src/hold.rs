//! Room that is set aside for a blocked job, and what may still use it meanwhile.

use std::sync::Arc;
use std::time::Duration;

use xce_protocol::Timestamp;
use xce_protocol::cluster::Policy;
use xce_protocol::schedule::{Activity, Allocation, DemandId, Holding, Need, Shape};
use xce_protocol::units::Gpus;

use crate::books::{Books, Host, HostId, Used, shared_draws};
use crate::deal::Dealer;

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
        books: &Books,
        shape: &Shape,
        id: HostId,
        elsewhere: &[&Allocation],
        now: Timestamp,
    ) -> Option<Self> {
        let host = &books.hosts[id];
        let need = books.could_take(shape, host, now)?;
        let others = elsewhere.iter().copied().filter(|other| other.host != host.name);
        let mut ending: Vec<_> =
            host.allocations.values().chain(others).map(|a| (latest_end(a).max(now), a)).collect();
        ending.sort_unstable_by_key(|(end, allocation)| (*end, allocation.attempt));

        let (mut used, mut shared_used, mut start) =
            (host.used.clone(), books.shared_used.clone(), now);
        for (end, allocation) in ending {
            let fits = || {
                books.shortage(&used, host, &need).is_none()
                    && books.shared_shortage(&shared_used, host, &need).is_none()
            };
            if end > start && fits() {
                break;
            }
            if end == Timestamp::NEVER {
                // Any of them may be the one that ends, so nothing that it needs is spare.
                return Some(Self::with(
                    books,
                    id,
                    need.into_owned(),
                    end,
                    host.used.clone(),
                    &books.shared_used,
                ));
            }
            start = end;
            if allocation.host == host.name {
                used.remove(allocation);
            }
            for (position, count) in
                shared_draws(&books.conf, &allocation.holding.need, &allocation.host)
            {
                shared_used[position] -= count;
            }
        }
        let clear = books.check_span(shape, host, start).is_ok();
        clear.then(|| Self::with(books, id, need.into_owned(), start, used, &shared_used))
    }

    /// `need` on top of what is in use, even where there is too little.
    pub fn with(
        books: &Books,
        id: HostId,
        need: Need,
        start: Timestamp,
        mut used: Used,
        shared_used: &[u64],
    ) -> Self {
        let host = &books.hosts[id];
        let draws = shared_draws(&books.conf, &need, &host.name);
        let shared = draws
            .map(|(position, count)| (position, shared_used[position].saturating_add(count)))
            .collect();
        let holding = used.holding(&host.offer, need);
        used.take(&holding);
        if holding.devices.len() < holding.need.gpus.devices() as usize {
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
        let (books, host) = (dealer.books, &dealer.books.hosts[id]);
        let need = books.need_on(dealer.shape, host).unwrap_or_default();
        let holding = host.member_holding(dealer.shape, &need, tasks, &used);
        used.take(&holding);
        if (holding.devices.len() as u64) < u64::from(need.gpus.devices()) * u64::from(tasks) {
            used.gpus = host.offer.gpus.iter().map(|id| (id.clone(), Gpus::DEVICE)).collect();
        }
        let draws = shared_draws(&books.conf, &need, &host.name);
        let shared = draws.map(|(position, _)| (position, shared_after[position])).collect();
        Self { host: id, start, used, shared }
    }

    /// Whether starting this on `id` would delay the blocked job on its host.
    pub fn is_crowded_by(
        &self,
        books: &Books,
        id: HostId,
        holding: &Holding,
        end: Timestamp,
    ) -> bool {
        let host = &books.hosts[id];
        let share = holding.need.gpus.share();
        let full = |device: &String| {
            self.used.gpus.get(device).is_some_and(|load| load + share > Gpus::DEVICE)
        };
        id == self.host
            && outlasts(end, self.start)
            && (books.shortage(&self.used, host, &holding.need).is_some()
                || holding.devices.iter().any(full))
    }

    /// Whether it would delay the blocked job by taking a shared resource.
    pub fn is_drained_by(&self, books: &Books, host: &Host, need: &Need, end: Timestamp) -> bool {
        outlasts(end, self.start)
            && shared_draws(&books.conf, need, &host.name).any(|(drawn, count)| {
                let left = |used: u64| books.conf.resources[drawn].count.saturating_sub(used);
                self.shared.iter().any(|&(position, used)| position == drawn && count > left(used))
            })
    }

    /// Counts in a job that has been allowed to start.
    pub fn admit(&mut self, books: &Books, id: HostId, holding: &Holding, end: Timestamp) {
        if !outlasts(end, self.start) {
            return;
        }
        if id == self.host {
            self.used.take(holding);
        }
        for (drawn, count) in shared_draws(&books.conf, &holding.need, &books.hosts[id].name) {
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
        books: &Books,
        id: HostId,
        holding: &Holding,
        end: Timestamp,
    ) -> bool {
        self.room.is_crowded_by(books, id, holding, end)
            || self.room.is_drained_by(books, &books.hosts[id], &holding.need, end)
    }

    /// Whether this would keep its place before a new job of that shape.
    pub fn precedes(&self, books: &Books, shape: &Shape) -> bool {
        let fair = books.conf.queue(&self.shape.queue).is_some_and(|queue| queue.fair_share);
        books.urgency(&self.shape) >= books.urgency(shape)
            || (fair && self.shape.queue == shape.queue)
    }

    /// Whether this is the first blocked job of the shape's queue, and that queue keeps its order.
    pub fn stops_queue_of(&self, books: &Books, shape: &Shape) -> bool {
        matches!(self.kind, HoldKind::Reservation { .. })
            && self.shape.queue == shape.queue
            && books.conf.queue(&shape.queue).is_some_and(|queue| queue.policy == Policy::Fifo)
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
