//! The reservation of a queue's first blocked job, which no later job may delay.

use std::time::Duration;

use xce_model::Timestamp;
use xce_model::schedule::{Allocation, Grant, Shape};

use super::Pass;
use super::line::Turn;
use super::place::Search;
use crate::hold::{Hold, HoldKind, Room, end_if_started};
use xce_model::allocations::HostId;

/// Hosts compared for one reservation. On a larger cluster it is good rather than best.
const HOSTS_COMPARED: usize = 24;
/// How long a reservation with no known start first stays on a host. It doubles with each move, so
/// it comes to outlast any jobs that end at all, and still escapes one that never does.
pub const FIRST_PATIENCE: Duration = Duration::from_secs(60);

impl Pass<'_> {
    /// Returns false if no host could take the class, which is then known to be hopeless.
    pub(super) fn reserve(&mut self, turn: Turn, search: &Search) -> bool {
        let shape = self.scheduler.classes.all[turn.class].shape.clone();
        if shape.layout.is_some() {
            return self.reserve_gang(turn);
        }
        let Some((room, kind)) = self.find_room(&shape, search) else {
            let (allocations, class) =
                (&self.scheduler.allocations, &mut self.scheduler.classes.all[turn.class]);
            // It may have been only a coming reservation of hosts that was in the way.
            class.hopeless = allocations
                .hosts
                .iter()
                .all(|host| allocations.could_take(&shape, host, self.now).is_none());
            return false;
        };
        self.holds.push(Hold { demand: turn.head.0, shape, kind, room });
        true
    }

    fn find_room(&self, shape: &Shape, search: &Search) -> Option<(Room, HoldKind)> {
        let (scheduler, now) = (&*self.scheduler, self.now);
        let elsewhere = self.holders_of_shared(shape);
        let room_on =
            |id| self.room_after_holds(shape, id, &elsewhere).filter(|_| search.avoid != Some(id));
        let fresh = HoldKind::Reservation { since: now, patience: FIRST_PATIENCE };
        let kept = scheduler.holds.iter().find_map(|hold| match hold.kind {
            HoldKind::Reservation { since, patience } if *hold.shape == *shape => {
                Some((room_on(hold.room.host)?, since, patience))
            }
            _ => None,
        });
        match kept {
            None => Some((self.best_room(room_on)?, fresh)),
            Some((room, since, patience))
                if room.start == Timestamp::NEVER && since + patience <= now =>
            {
                let patience = patience.saturating_mul(2);
                Some((
                    self.best_room(room_on).unwrap_or(room),
                    HoldKind::Reservation { since: now, patience },
                ))
            }
            Some((room, since, patience)) => {
                let changed = scheduler
                    .index
                    .fresh(search.since)
                    .take(HOSTS_COMPARED)
                    .filter(|&id| id != room.host);
                let sooner = changed
                    .filter_map(room_on)
                    .filter(|other| other.start < room.start)
                    .min_by_key(|other| other.start);
                Some((sooner.unwrap_or(room), HoldKind::Reservation { since, patience }))
            }
        }
    }

    /// The earliest room on a host that is not in the way of what other queues have reserved.
    fn room_after_holds(
        &self,
        shape: &Shape,
        id: HostId,
        elsewhere: &[&Allocation],
    ) -> Option<Room> {
        let allocations = &self.scheduler.allocations;
        let mut room = Room::earliest(allocations, shape, id, elsewhere, self.now)?;
        for hold in &self.holds {
            let need = allocations.need_on(shape, &allocations.hosts[id]).ok()?.into_owned();
            let grant = Grant { need, devices: Vec::new() };
            let over = end_if_started(&hold.shape, hold.room.start);
            if room.start < over
                && hold.is_delayed_by(allocations, id, &grant, end_if_started(shape, room.start))
            {
                room = Room::earliest(allocations, shape, id, elsewhere, over)?;
            }
        }
        Some(room)
    }

    /// The earliest start. Where none is known, the host whose oldest job is youngest, since a job
    /// that has run for long tends to go on.
    fn best_room(&self, room_on: impl Fn(HostId) -> Option<Room>) -> Option<Room> {
        let key = |room: &Room| {
            let allocations = self.scheduler.allocations.hosts[room.host].allocations.values();
            (room.start, std::cmp::Reverse(allocations.map(|allocation| allocation.since).min()))
        };
        let mut best: Option<Room> = None;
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
        let shared: Vec<_> = shape
            .need
            .resources
            .iter()
            .map(|(name, _)| name)
            .filter(|name| allocations.is_shared(name))
            .collect();
        if shared.is_empty() {
            return Vec::new();
        }
        let hosts = allocations.hosts.iter().filter(|host| !host.used.resources.is_empty());
        let holds_one = |allocation: &&Allocation| {
            allocation.grant.need.resources.iter().any(|(name, _)| shared.contains(&name))
        };
        hosts.flat_map(|host| host.allocations.values()).filter(holds_one).collect()
    }
}
