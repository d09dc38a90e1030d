//! Room that is set aside for a blocked job, and what may still use that room meanwhile.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use xce_model::Timestamp;
use xce_model::allocations::{Allocations, Host, HostId, PoolId, PoolUse};
use xce_model::cluster::Policy;
use xce_model::resources::{Grant, ResourceRequest, Resources, Used};
use xce_model::scheduler_interface::{Activity, Allocation, DemandId};
use xce_model::shape::Shape;

/// The time by which an allocation is sure to be over, which may be in the past.
pub fn latest_end(allocation: &Allocation) -> Timestamp {
    match (allocation.activity, allocation.shape.time_limit) {
        (Activity::Stopping, _) => allocation.since,
        (Activity::Running, Some(limit)) => allocation.since + limit,
        _ => Timestamp::NEVER,
    }
}

/// The room kept for one blocked job on one host. A parallel job has one for each of its hosts.
#[derive(Debug, Clone)]
pub struct JobReservation {
    pub demand: DemandId,
    pub shape: Arc<Shape>,
    pub kind: ReservationKind,
    pub room: ReservedRoom,
}

/// The reservations of one pass, in the order in which they were made. A parallel job may have
/// thousands, so they are indexed by what they can keep another job from.
#[derive(Default)]
pub struct Reservations {
    all: Vec<JobReservation>,
    by_host: BTreeSet<(HostId, usize)>,
    /// The positions of those that draw on shared resources.
    drawing: Vec<usize>,
}

impl Reservations {
    pub fn iter(&self) -> std::slice::Iter<'_, JobReservation> {
        self.all.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn on(&self, host: HostId) -> impl Iterator<Item = &JobReservation> + Clone {
        self.by_host.range((host, 0)..(host + 1, 0)).map(|&(_, position)| &self.all[position])
    }

    pub fn drawing(&self) -> impl Iterator<Item = &JobReservation> {
        self.drawing.iter().map(|&position| &self.all[position])
    }

    /// The reservations that this grant on the host might delay.
    pub fn concerning(&self, host: HostId, grant: &Grant) -> impl Iterator<Item = &JobReservation> {
        let draws = !grant.resources.named.is_empty();
        self.on(host).chain(self.drawing().take_while(move |_| draws))
    }

    /// Whether these resources, held on the host until `end`, would empty a pool that a job counts on.
    pub fn are_drained_by(
        &self,
        allocations: &Allocations,
        host: &Host,
        resources: &Resources,
        end: Timestamp,
    ) -> bool {
        !resources.named.is_empty()
            && self.drawing().any(|it| it.room.is_drained_by(allocations, host, resources, end))
    }

    pub fn push(&mut self, reservation: JobReservation) {
        self.by_host.insert((reservation.room.host, self.all.len()));
        if !reservation.room.shared.is_empty() {
            self.drawing.push(self.all.len());
        }
        self.all.push(reservation);
    }

    /// Makes a reservation for room that victims are vacating, in place of any earlier one on its host.
    pub fn push_vacated(&mut self, reservation: JobReservation) {
        let host = reservation.room.host;
        let mut positions =
            self.by_host.range((host, 0)..(host + 1, 0)).map(|(_, position)| *position);
        let Some(earlier) = positions.find(|&it| self.all[it].kind == ReservationKind::Preemption)
        else {
            return self.push(reservation);
        };
        if !reservation.room.shared.is_empty() && !self.drawing.contains(&earlier) {
            self.drawing.push(earlier);
        }
        self.all[earlier] = reservation;
    }

    pub fn extract(&mut self, is_taken: impl Fn(&JobReservation) -> bool) -> Vec<JobReservation> {
        let (taken, kept): (Vec<_>, Vec<_>) =
            std::mem::take(self).all.into_iter().partition(is_taken);
        self.extend(kept);
        taken
    }

    /// Counts in a job that has been allowed to start, with what it draws on the pools.
    pub fn admit(&mut self, id: HostId, grant: &Grant, draws: &[(PoolId, u64)], end: Timestamp) {
        for &(_, position) in self.by_host.range((id, 0)..(id + 1, 0)) {
            let room = &mut self.all[position].room;
            if outlasts(end, room.start) {
                room.used.add(grant);
            }
        }
        for &(drawn, count) in draws {
            for &position in &self.drawing {
                let room = &mut self.all[position].room;
                for (pool, used) in &mut room.shared {
                    if *pool == drawn && outlasts(end, room.start) {
                        *used += count;
                    }
                }
            }
        }
    }
}

impl Extend<JobReservation> for Reservations {
    fn extend<T: IntoIterator<Item = JobReservation>>(&mut self, more: T) {
        for reservation in more {
            self.push(reservation);
        }
    }
}

impl FromIterator<JobReservation> for Reservations {
    fn from_iter<T: IntoIterator<Item = JobReservation>>(all: T) -> Self {
        let mut reservations = Self::default();
        reservations.extend(all);
        reservations
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReservationKind {
    /// The reservation of a queue's first blocked job. If the job's start is unknown, the
    /// reservation may move to a better host once it has stayed for `timeout`.
    FirstBlocked { since: Timestamp, timeout: Duration },
    /// Jobs on the host are being ended to make room for this job.
    Preemption,
    /// The job has lent its CPUs, and is first to get them back.
    Resumption,
    /// A fault has interrupted the job, which keeps its healthy hosts.
    Restart,
}

/// One host and the shared resources, as they will be once the blocked job has started.
#[derive(Debug, Clone)]
pub struct ReservedRoom {
    pub host: HostId,
    /// When the blocked job starts, or [`Timestamp::NEVER`] if that depends on a job without a time
    /// limit.
    pub start: Timestamp,
    pub used: Used,
    /// Each pool that the job draws on, with that pool's use.
    pub shared: Vec<(PoolId, u64)>,
}

impl ReservedRoom {
    /// The earliest room in which the shape is sure to fit on the host. `elsewhere` are the
    /// allocations, on any host, that hold a shared resource which the shape needs.
    pub fn earliest(
        allocations: &Allocations,
        shape: &Shape,
        id: HostId,
        elsewhere: &[&Allocation],
        now: Timestamp,
    ) -> Option<Self> {
        let host = &allocations.hosts[id];
        let request = allocations.could_take(shape, host, now)?;
        let others = elsewhere.iter().copied().filter(|other| other.host != host.name);
        let mut ending: Vec<_> =
            host.allocations.values().chain(others).map(|a| (latest_end(a).max(now), a)).collect();
        ending.sort_unstable_by_key(|(end, allocation)| (*end, allocation.attempt));

        let (mut used, mut shared_used, mut start) =
            (host.used.clone(), allocations.shared_used.clone(), now);
        for (end, allocation) in ending {
            let fits = || {
                allocations.shortage(&used, host, &request).is_none()
                    && allocations.shared_shortage(&shared_used, host, &request).is_none()
            };
            if end > start && fits() {
                break;
            }
            if end == Timestamp::NEVER {
                // Any of these jobs may be the one that ends, so nothing that is needed is spare.
                let (used, shared_used) = (host.used.clone(), allocations.shared_used.clone());
                return Some(Self::for_element(allocations, id, &request, end, used, shared_used));
            }
            start = end;
            if allocation.host == host.name {
                used.remove_allocation(allocation);
            }
            for (pool, count) in allocations.draws(allocation) {
                shared_used[pool] -= count;
            }
        }
        allocations.check_span(shape, host, start).ok()?;
        Some(Self::for_element(allocations, id, &request, start, used, shared_used))
    }

    /// One task of the request on top of what is in use, even where there is too little.
    pub fn for_element(
        allocations: &Allocations,
        id: HostId,
        request: &ResourceRequest,
        start: Timestamp,
        used: Used,
        shared_used: Vec<u64>,
    ) -> Self {
        let mut pools = PoolUse::from(shared_used);
        allocations.draw(request, 1, &allocations.hosts[id], &mut pools);
        Self::for_tasks(allocations, (id, 1), request, start, used, &pools.used)
    }

    /// One host's tasks on top of what is in use there. `shared_after` includes all the job's tasks.
    pub fn for_tasks(
        allocations: &Allocations,
        (id, tasks): (HostId, u32),
        request: &ResourceRequest,
        start: Timestamp,
        mut used: Used,
        shared_after: &[u64],
    ) -> Self {
        let host = &allocations.hosts[id];
        let grant = used.next_grant(&*host.offer, request, tasks);
        used.add(&grant);
        if !grant.has_all_gpus() {
            used.fill_gpus(&*host.offer);
        }
        let draws = allocations.new_draws(request, tasks, host, &Default::default());
        let shared = draws.into_iter().map(|(pool, _)| (pool, shared_after[pool])).collect();
        Self { host: id, start, used, shared }
    }

    /// Whether a grant on the host `id`, held until `end`, would delay the blocked job there.
    pub fn is_crowded_by(
        &self,
        allocations: &Allocations,
        id: HostId,
        grant: &Grant,
        end: Timestamp,
    ) -> bool {
        id == self.host
            && outlasts(end, self.start)
            && !allocations.has_room_for(grant, &allocations.hosts[id], &self.used)
    }

    /// Whether resources held until `end` would delay the blocked job by emptying a pool.
    pub fn is_drained_by(
        &self,
        allocations: &Allocations,
        host: &Host,
        resources: &Resources,
        end: Timestamp,
    ) -> bool {
        outlasts(end, self.start)
            && allocations.pools_of(&resources.named, &host.name).any(|(drawn, count)| {
                let left = |used: u64| allocations.conf.resources[drawn].count.saturating_sub(used);
                self.shared.iter().any(|&(pool, used)| pool == drawn && count > left(used))
            })
    }
}

impl JobReservation {
    pub fn is_delayed_by(
        &self,
        allocations: &Allocations,
        id: HostId,
        grant: &Grant,
        end: Timestamp,
    ) -> bool {
        self.room.is_crowded_by(allocations, id, grant, end)
            || self.room.is_drained_by(allocations, &allocations.hosts[id], &grant.resources, end)
    }

    /// Whether the blocked job would keep its place before a new job of that shape.
    pub fn precedes(&self, allocations: &Allocations, shape: &Shape) -> bool {
        let fair = allocations.conf.queue(&self.shape.queue).is_some_and(|queue| queue.fair_share);
        allocations.urgency(&self.shape) >= allocations.urgency(shape)
            || (fair && self.shape.queue == shape.queue)
    }

    /// Whether the reservation is for the first blocked job of the shape's queue, and that queue is
    /// first-in, first-out.
    pub fn stops_queue_of(&self, allocations: &Allocations, shape: &Shape) -> bool {
        let queue = allocations.conf.queue(&shape.queue);
        matches!(self.kind, ReservationKind::FirstBlocked { .. })
            && self.shape.queue == shape.queue
            && queue.is_some_and(|queue| queue.policy == Policy::Fifo)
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
