//! The reservation of a queue's first blocked job, which no later job may delay.

use std::time::Duration;

use xce_model::Timestamp;
use xce_model::scheduler_interface::Allocation;
use xce_model::shape::Shape;

use super::Pass;
use super::order::Turn;
use super::place::HostSearch;
use crate::Scheduler;
use crate::reservation::{JobReservation, ReservationKind, ReservedRoom, end_if_started};
use xce_model::allocations::HostId;

/// The most hosts that are compared for one reservation. On a larger cluster the choice is good
/// rather than best.
const HOSTS_COMPARED: usize = 24;
/// How long a reservation with no known start first stays on a host. The timeout doubles with each
/// move, so the reservation comes to outlast any job that ends at all, and still escapes a job that
/// never does.
pub const FIRST_RESERVATION_TIMEOUT: Duration = Duration::from_secs(60);

impl Pass<'_> {
    /// Reserves room for a queue's first blocked job. Returns false if no room was found.
    pub(super) fn reserve(&mut self, turn: Turn, search: &HostSearch) -> bool {
        let shape = self.scheduler.classes.all[turn.class].shape.clone();
        if shape.layout.is_some() {
            return self.reserve_gang(turn);
        }
        let Some((room, kind)) = self.find_room(&shape, search) else {
            let Scheduler { allocations, classes, shares, .. } = &mut *self.scheduler;
            // The class may still be schedulable, if only an administrator's coming reservation was
            // in the way.
            if allocations
                .hosts
                .iter()
                .all(|host| allocations.could_take(&shape, host, self.now).is_none())
            {
                classes.set_unschedulable(turn.class, shares);
            }
            return false;
        };
        self.reservations.push(JobReservation { demand: turn.head.0, shape, kind, room });
        true
    }

    fn find_room(
        &self,
        shape: &Shape,
        search: &HostSearch,
    ) -> Option<(ReservedRoom, ReservationKind)> {
        let (scheduler, now) = (&*self.scheduler, self.now);
        let elsewhere = self.holders_of_shared(shape);
        let room_on = |id| {
            let is_allowed =
                search.avoid != Some(id) && self.holding_within_limits(shape, &[(id, 1)]).is_ok();
            is_allowed.then(|| self.room_after_reservations(shape, id, &elsewhere))?
        };
        let fresh =
            ReservationKind::FirstBlocked { since: now, timeout: FIRST_RESERVATION_TIMEOUT };
        let kept = scheduler.reservations.iter().find_map(|reservation| match reservation.kind {
            ReservationKind::FirstBlocked { since, timeout } if *reservation.shape == *shape => {
                Some((room_on(reservation.room.host)?, since, timeout))
            }
            _ => None,
        });
        match kept {
            None => Some((self.best_room(room_on)?, fresh)),
            Some((room, since, timeout))
                if room.start == Timestamp::NEVER && since + timeout <= now =>
            {
                let timeout = timeout.saturating_mul(2);
                Some((
                    self.best_room(room_on).unwrap_or(room),
                    ReservationKind::FirstBlocked { since: now, timeout },
                ))
            }
            Some((room, since, timeout)) => {
                let changed = scheduler
                    .index
                    .fresh(search.since)
                    .take(HOSTS_COMPARED)
                    .filter(|&id| id != room.host);
                let sooner = changed
                    .filter_map(room_on)
                    .filter(|other| other.start < room.start)
                    .min_by_key(|other| other.start);
                Some((sooner.unwrap_or(room), ReservationKind::FirstBlocked { since, timeout }))
            }
        }
    }

    /// The earliest room on a host that is not in the way of what other queues have reserved.
    fn room_after_reservations(
        &self,
        shape: &Shape,
        id: HostId,
        elsewhere: &[&Allocation],
    ) -> Option<ReservedRoom> {
        let allocations = &self.scheduler.allocations;
        let mut room = ReservedRoom::earliest(allocations, shape, id, elsewhere, self.now)?;
        let host = &allocations.hosts[id];
        let elsewhere_drawing = self.reservations.drawing().filter(|it| it.room.host != id);
        for reservation in self.reservations.on(id).chain(elsewhere_drawing) {
            let request = allocations.request_on(shape, host).ok()?;
            let grant = reservation.room.used.next_grant(&*host.offer, &request, 1);
            let over = end_if_started(&reservation.shape, reservation.room.start);
            if room.start < over
                && reservation.is_delayed_by(
                    allocations,
                    id,
                    &grant,
                    end_if_started(shape, room.start),
                )
            {
                room = ReservedRoom::earliest(allocations, shape, id, elsewhere, over)?;
            }
        }
        Some(room)
    }

    /// The room with the earliest start. If no start is known, the host whose oldest job is
    /// youngest wins, since a job that has run for long tends to go on.
    fn best_room(&self, room_on: impl Fn(HostId) -> Option<ReservedRoom>) -> Option<ReservedRoom> {
        let key = |room: &ReservedRoom| {
            let allocations = self.scheduler.allocations.hosts[room.host].allocations.values();
            (room.start, std::cmp::Reverse(allocations.map(|allocation| allocation.since).min()))
        };
        let mut best: Option<ReservedRoom> = None;
        let mut compared = 0;
        for (next_end, id) in self.scheduler.index.by_next_end() {
            if compared == HOSTS_COMPARED || best.as_ref().is_some_and(|best| best.start < next_end)
            {
                break;
            }
            if let Some(room) = room_on(id) {
                compared += 1;
                best = best.into_iter().chain([room]).min_by_key(key);
            }
        }
        best
    }

    pub(super) fn holders_of_shared(&self, shape: &Shape) -> Vec<&Allocation> {
        let allocations = &self.scheduler.allocations;
        if !shape.request.names().any(|name| allocations.is_shared(name)) {
            return Vec::new();
        }
        let pools = &allocations.conf.resources;
        allocations.drawing_on(|pool| shape.request.names().any(|name| name == pools[pool].name))
    }
}
