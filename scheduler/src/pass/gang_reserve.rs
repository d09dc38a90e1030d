//! The reservation of a parallel job: room on each of its hosts, all from the same moment.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use xce_model::Timestamp;
use xce_model::scheduler_interface::Allocation;

use super::Pass;
use super::order::Turn;
use super::reserve::FIRST_RESERVATION_TIMEOUT;
use crate::distribution::{Distribution, Distributor};
use crate::reservation::{JobReservation, ReservationKind, end_if_started, latest_end};
use xce_model::allocations::HostId;
use xce_model::resources::Used;

/// With more hosts than this, a reservation first looks only at its own hosts and at those that
/// have changed.
const ALWAYS_COMPARED: usize = 256;

/// One host, as it will be at some time.
struct HostProjection {
    used: Used,
    room: u32,
    /// When the jobs of other queues that have reservations on the host will be over.
    free_from: Timestamp,
}

struct GangProjection {
    start: Timestamp,
    distribution: Distribution,
    /// What is in use on each host at the start, if the start is known.
    projections: BTreeMap<HostId, HostProjection>,
}

impl Pass<'_> {
    /// Reserves room for a parallel job. Returns false if the hosts could not take the job however
    /// idle they were.
    pub(super) fn reserve_gang(&mut self, turn: Turn) -> bool {
        let (scheduler, now) = (&*self.scheduler, self.now);
        let (allocations, shape) =
            (&scheduler.allocations, scheduler.classes.all[turn.class].shape.clone());
        let distributor = Distributor::new(allocations, &shape);
        let earlier =
            scheduler.reservations.iter().filter(|reservation| reservation.shape == shape);
        let earlier = earlier
            .filter(|reservation| matches!(reservation.kind, ReservationKind::FirstBlocked { .. }));
        let (kind, mut kept): (_, BTreeSet<_>) = match earlier
            .clone()
            .next()
            .map(|reservation| (reservation.kind, reservation.room.start))
        {
            Some((ReservationKind::FirstBlocked { since, timeout }, Timestamp::NEVER))
                if since + timeout <= now =>
            {
                (
                    ReservationKind::FirstBlocked {
                        since: now,
                        timeout: timeout.saturating_mul(2),
                    },
                    BTreeSet::new(),
                )
            }
            Some((kind, _)) => (kind, earlier.map(|reservation| reservation.room.host).collect()),
            None => (
                ReservationKind::FirstBlocked { since: now, timeout: FIRST_RESERVATION_TIMEOUT },
                BTreeSet::new(),
            ),
        };
        kept.extend(self.host_ids(shape.former_hosts.iter().flatten()));

        let plan_among = |is_wanted: &dyn Fn(&HostId) -> bool| {
            let usable = |id: &HostId| {
                allocations.could_take(&shape, &allocations.hosts[*id], now).is_some()
            };
            let hosts: Vec<_> =
                (0..allocations.hosts.len()).filter(is_wanted).filter(usable).collect();
            self.by_time_limits(distributor, &hosts, &kept)
                .or_else(|| self.by_heuristic(distributor, hosts, &kept))
        };
        let near = |id: &HostId| kept.contains(id) || scheduler.index.is_fresh(*id, self.since);
        let is_large = allocations.hosts.len() > ALWAYS_COMPARED && !kept.is_empty();
        let plan = is_large.then(|| plan_among(&near)).flatten().or_else(|| plan_among(&|_| true));
        let Some(GangProjection { start, distribution, projections }) = plan else {
            self.scheduler.classes.set_unschedulable(turn.class, &self.scheduler.shares);
            return false;
        };
        for &(id, tasks) in &distribution.shares {
            let used = projections
                .get(&id)
                .map_or(&allocations.hosts[id].used, |projection| &projection.used);
            let room = distributor.room_for((id, tasks), start, used.clone(), &distribution);
            self.reservations.push(JobReservation {
                demand: turn.head.0,
                shape: shape.clone(),
                kind,
                room,
            });
        }
        true
    }

    /// The first moment at which time limits alone make room on enough of the hosts.
    fn by_time_limits(
        &self,
        distributor: Distributor,
        hosts: &[HostId],
        kept: &BTreeSet<HostId>,
    ) -> Option<GangProjection> {
        let (allocations, now, tasks) =
            (distributor.allocations, self.now, distributor.layout.least_tasks());
        let projection = |&id: &HostId| {
            let used = allocations.hosts[id].used.clone();
            (id, HostProjection { room: distributor.room_with(id, &used), used, free_from: now })
        };
        let mut projections: BTreeMap<_, _> = hosts.iter().map(projection).collect();
        let mut ends = BTreeMap::<Timestamp, Vec<&Allocation>>::from([(now, Vec::new())]);
        for reservation in self.reservations.iter() {
            if let Some(projection) = projections.get_mut(&reservation.room.host) {
                projection.free_from = projection
                    .free_from
                    .max(end_if_started(&reservation.shape, reservation.room.start));
                ends.entry(projection.free_from).or_default();
            }
        }
        let is_elsewhere = |other: &&Allocation| {
            allocations.id(&other.host).is_none_or(|id| !projections.contains_key(&id))
        };
        let elsewhere = self.holders_of_shared(distributor.shape).into_iter().filter(is_elsewhere);
        for allocation in
            hosts.iter().flat_map(|&id| allocations.hosts[id].allocations.values()).chain(elsewhere)
        {
            ends.entry(latest_end(allocation).max(now)).or_default().push(allocation);
        }

        let mut shared_used = allocations.shared_used.clone();
        let mut all_room: u64 =
            projections.values().map(|projection| u64::from(projection.room)).sum();
        for (start, ended) in ends.into_iter().take_while(|(end, _)| *end != Timestamp::NEVER) {
            for allocation in ended {
                for (position, count) in allocations.draws(allocation) {
                    shared_used[position] -= count;
                }
                let id = allocations.id(&allocation.host)?;
                if let Some(projection) = projections.get_mut(&id) {
                    projection.used.remove_allocation(allocation);
                    let room = distributor.room_with(id, &projection.used);
                    all_room += u64::from(room - std::mem::replace(&mut projection.room, room));
                }
            }
            if all_room < tasks.into() {
                continue;
            }
            let open = projections.iter().filter(|(id, projection)| {
                projection.free_from <= start
                    && allocations
                        .check_span(distributor.shape, &allocations.hosts[**id], start)
                        .is_ok()
            });
            let mut rooms: Vec<_> = open.map(|(id, projection)| (*id, projection.room)).collect();
            rooms.sort_by_key(|(id, _)| !kept.contains(id));
            let distribution =
                distributor.distribute_densely(tasks, rooms, shared_used.clone().into());
            if distributor.is_enough(&distribution) {
                return Some(GangProjection { start, distribution, projections });
            }
        }
        None
    }

    /// Chooses hosts when no start time is known. Hosts that are ready come first, then those of
    /// the last reservation, and then those with young jobs, since a job that has run for long
    /// tends to go on.
    fn by_heuristic(
        &self,
        distributor: Distributor,
        hosts: Vec<HostId>,
        kept: &BTreeSet<HostId>,
    ) -> Option<GangProjection> {
        let (allocations, tasks) = (distributor.allocations, distributor.layout.least_tasks());
        let mut rooms: Vec<_> =
            hosts.into_iter().map(|id| (id, distributor.room_with(id, &Used::default()))).collect();
        rooms.sort_by_cached_key(|&(id, room)| {
            let host = &allocations.hosts[id];
            let oldest = host.allocations.values().map(|allocation| allocation.since).min();
            (distributor.room_with(id, &host.used) < room, !kept.contains(&id), Reverse(oldest))
        });
        let preferred =
            Some(distributor.distribute(tasks, rooms.clone(), distributor.unused_pools()));
        let distribution = preferred.filter(|distribution| distributor.is_enough(distribution));
        let mut distribution = distribution.unwrap_or_else(|| {
            distributor.distribute_densely(tasks, rooms, distributor.unused_pools())
        });
        for (own, in_use) in distribution.shared_used.iter_mut().zip(&allocations.shared_used) {
            *own += in_use;
        }
        distributor.is_enough(&distribution).then_some(GangProjection {
            start: Timestamp::NEVER,
            distribution,
            projections: BTreeMap::new(),
        })
    }
}
