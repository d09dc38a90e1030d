//! Making room for a job of a higher queue, and giving the room back.

use std::cmp::Reverse;
use std::sync::Arc;

use xce_model::cluster::Preempt;
use xce_model::resources::ResourceRequest;
use xce_model::scheduler_interface::{Activity, Allocation, Decision, DemandId};
use xce_model::shape::Shape;
use xce_model::{AttemptId, Timestamp};

use super::Pass;
use super::order::Turn;
use super::place::HostSearch;
use crate::reservation::{JobReservation, ReservationKind, ReservedRoom, end_if_started};
use xce_model::allocations::HostId;
use xce_model::resources::Used;

/// The most hosts that are compared in the search for the cheapest victims.
pub const HOSTS_COMPARED: usize = 32;

/// How a job can be made to fit on one host.
struct PreemptionPlan {
    host: HostId,
    request: ResourceRequest,
    victims: Vec<Allocation>,
    /// What is in use on the host once the victims have made way.
    used: Used,
}

/// An attempt that has lent its CPUs, with its queue's priority.
pub type PreemptedAttempt = (i32, Reverse<AttemptId>, HostId);

impl Pass<'_> {
    /// Preempts jobs on one host for a blocked element. Returns whether the element has started, or
    /// has a reservation for the room that is being freed.
    pub(super) fn preempt_for(&mut self, turn: Turn, how: Preempt, search: &HostSearch) -> bool {
        let shape = self.scheduler.classes.all[turn.class].shape.clone();
        let hosts = self.scheduler.index.fresh(search.since).filter(|&id| search.avoid != Some(id));
        let possible =
            hosts.filter_map(|id| self.plan_preemption(&shape, id, how)).take(HOSTS_COMPARED);
        let cost = |plan: &PreemptionPlan| {
            plan.victims.iter().map(|victim| victim.grant.resources.cpus).sum::<u32>()
        };
        let Some(PreemptionPlan { host, request, victims, used }) =
            possible.min_by_key(|c| (cost(c), c.host))
        else {
            return false;
        };
        let activity =
            if how == Preempt::Suspend { Activity::Preempted } else { Activity::Stopping };
        for victim in victims {
            self.decisions.push(Decision::Preempt { attempt: victim.attempt, how });
            self.note_victim(victim.attempt);
            self.allocate_on_trial(host, Allocation { activity, ..victim });
        }
        let allocations = &self.scheduler.allocations;
        match how {
            Preempt::Suspend => {
                let grant = used.next_grant(&*allocations.hosts[host].offer, &request, 1);
                self.start(turn.head.0, &shape, host, grant);
            }
            Preempt::Requeue => {
                let room = ReservedRoom::for_element(
                    allocations,
                    host,
                    &request,
                    self.now,
                    used,
                    allocations.shared_used.clone(),
                );
                self.reserve_vacated_room(turn.head.0, shape, room);
            }
        }
        true
    }

    /// Reserves the room that victims are vacating. This replaces any earlier such reservation on
    /// the host, so `room` must include that one.
    pub(super) fn reserve_vacated_room(
        &mut self,
        demand: DemandId,
        shape: Arc<Shape>,
        room: ReservedRoom,
    ) {
        self.reservations.retain(|reservation| {
            reservation.kind != ReservationKind::Preemption || reservation.room.host != room.host
        });
        self.reservations.push(JobReservation {
            demand,
            shape,
            kind: ReservationKind::Preemption,
            room,
        });
    }

    fn plan_preemption(&self, shape: &Shape, id: HostId, how: Preempt) -> Option<PreemptionPlan> {
        let allocations = &self.scheduler.allocations;
        let host = &allocations.hosts[id];
        let request = allocations.could_take(shape, host, self.now)?.into_owned();
        let mut reservations =
            self.reservations.iter().filter(|reservation| reservation.room.host == id);
        let earlier = reservations.clone().find(|reservation| {
            reservation.kind == ReservationKind::Preemption && how == Preempt::Requeue
        });
        let (wanted, end) = (request.total(1, 1), end_if_started(shape, self.now));
        // Make no room on a host where a job that is further ahead has a reservation.
        let contested = reservations.any(|reservation| {
            reservation.kind != ReservationKind::Preemption || earlier.is_none()
        }) || self
            .reservations
            .iter()
            .any(|reservation| reservation.room.is_drained_by(allocations, host, &wanted, end));
        let lacks_shared =
            allocations.shared_shortage(&allocations.shared_used, host, &request).is_some();
        // On a host that prefetches, a victim might have passed its slot on by the time that the
        // order arrives.
        let is_prefetching = host.prefetch.is_some();
        if contested
            || is_prefetching
            || lacks_shared
            || (how == Preempt::Suspend && shape.request.exclusive)
        {
            return None;
        }

        let mut used = earlier.map_or(&host.used, |earlier| &earlier.room.used).clone();
        if how == Preempt::Requeue && earlier.is_none() {
            let stopping =
                host.allocations.values().filter(|other| other.activity == Activity::Stopping);
            for other in stopping {
                used.remove_allocation(other);
            }
        }
        let may_yield = |other: &&Allocation| allocations.may_preempt(shape, how, other);
        let make_way = |used: &mut Used, victim: &Allocation| match how {
            Preempt::Suspend => used.resources.cpus -= victim.grant.resources.cpus,
            Preempt::Requeue => used.remove_allocation(victim),
        };
        let fits = |used: &Used| allocations.shortage(used, host, &request).is_none();

        // Start with all victims gone, and spare each one that leaves enough room. The most
        // important and the oldest are spared first, as they have most to lose.
        let mut victims: Vec<_> = host.allocations.values().filter(may_yield).collect();
        for victim in &victims {
            make_way(&mut used, victim);
        }
        if !fits(&used) {
            return None;
        }
        victims.sort_by_key(|victim| {
            (Reverse(allocations.queue_priority(&victim.shape)), victim.since, victim.attempt)
        });
        let mut needed = Vec::new();
        for victim in victims {
            match how {
                Preempt::Suspend => used.resources.cpus += victim.grant.resources.cpus,
                Preempt::Requeue => used.add_allocation(victim),
            }
            if !fits(&used) {
                make_way(&mut used, victim);
                needed.push(victim.clone());
            }
        }
        Some(PreemptionPlan { host: id, victims: needed, used, request })
    }

    /// The preempted attempts in rising order of priority, so that the most important is last.
    pub(super) fn preempted_by_priority(&self) -> Vec<PreemptedAttempt> {
        let allocations = &self.scheduler.allocations;
        let victim = |&(host, attempt): &(HostId, AttemptId)| {
            (
                allocations.queue_priority(&allocations.hosts[host].allocations[&attempt].shape),
                Reverse(attempt),
                host,
            )
        };
        let mut preempted: Vec<_> = self.scheduler.preempted.iter().map(victim).collect();
        preempted.sort_unstable();
        preempted
    }

    /// Resumes the preempted attempts of at least this priority, or reserves what they have lent if
    /// that is still in use.
    pub(super) fn resume_down_to(&mut self, preempted: &mut Vec<PreemptedAttempt>, priority: i32) {
        while let Some((_, Reverse(attempt), id)) = preempted.pop_if(|(own, ..)| *own >= priority) {
            let allocations = &self.scheduler.allocations;
            let (host, victim) =
                (&allocations.hosts[id], allocations.hosts[id].allocations[&attempt].clone());
            let lent = victim.lent();
            if allocations.has_room_for(&lent, host, &host.used) {
                for reservation in &mut self.reservations {
                    reservation.room.admit(id, &lent, &[], Timestamp::NEVER);
                }
                self.decisions.push(Decision::Resume { attempt });
                self.allocate_on_trial(id, Allocation { activity: Activity::Running, ..victim });
            } else {
                let mut used = host.used.clone();
                used.add(&lent);
                let room =
                    ReservedRoom { host: id, start: Timestamp::NEVER, used, shared: Vec::new() };
                let demand = DemandId { job: attempt.job, variant: 0 };
                self.reservations.push(JobReservation {
                    demand,
                    shape: victim.shape,
                    kind: ReservationKind::Resumption,
                    room,
                });
            }
        }
    }
}
