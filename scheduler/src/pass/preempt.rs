//! Making room for a job of a higher queue, and giving the room back.

use std::cmp::Reverse;
use std::sync::Arc;

use xce_model::account::Holding;
use xce_model::resources::ResourceRequest;
use xce_model::scheduler_interface::{Activity, Allocation, Decision, DemandId};
use xce_model::shape::Shape;
use xce_model::{AttemptId, Timestamp};

use super::Pass;
use super::order::Turn;
use super::place::HostSearch;
use super::victims::{Harm, Right};
use crate::reservation::{JobReservation, ReservationKind, ReservedRoom, end_if_started};
use xce_model::allocations::{HostId, Losses};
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
    /// What the job will count for against its limits.
    holding: Holding,
}

/// An attempt that has lent its CPUs, with its queue's priority.
pub type PreemptedAttempt = (i32, Reverse<AttemptId>, HostId);

impl Pass<'_> {
    /// Displaces jobs on one host for a blocked element. Returns whether the element has started, or
    /// has a reservation for the room that is being freed.
    pub(super) fn preempt_for(&mut self, turn: Turn, right: Right, search: &HostSearch) -> bool {
        let shape = self.scheduler.classes.all[turn.class].shape.clone();
        let hosts = self.scheduler.index.fresh(search.since).filter(|&id| search.avoid != Some(id));
        let possible =
            hosts.filter_map(|id| self.plan_preemption(&shape, id, right)).take(HOSTS_COMPARED);
        let cost = |PreemptionPlan { host, victims, .. }: &PreemptionPlan| {
            let harms = victims.iter().map(|victim| self.harm(*host, victim, right));
            let harm = matches!(right, Right::Guarantee(_))
                .then(|| harms.fold(Harm::default(), Harm::and));
            (harm, victims.iter().map(|victim| victim.grant.resources.cpus).sum::<u32>(), *host)
        };
        let Some(PreemptionPlan { host, request, victims, used, holding }) =
            possible.min_by_key(cost)
        else {
            return false;
        };
        for victim in victims {
            self.evict(host, victim, Some(right));
        }
        self.hurry_leavers(host, Some(right));
        if right.lends() {
            let grant =
                used.next_grant(&*self.scheduler.allocations.hosts[host].offer, &request, 1);
            self.start(turn.head.0, &shape, host, grant);
        } else {
            self.reserve_for_element((turn.head.0, &shape), host, &request, used);
            self.promise(shape, holding);
        }
        true
    }

    /// Reserves one element's room on a host where `used` will be in use once its victims have made way.
    pub(super) fn reserve_for_element(
        &mut self,
        (demand, shape): (DemandId, &Arc<Shape>),
        host: HostId,
        request: &ResourceRequest,
        used: Used,
    ) {
        let allocations = &self.scheduler.allocations;
        let shared_used = allocations.shared_used.clone();
        let room =
            ReservedRoom::for_element(allocations, host, request, self.now, used, shared_used);
        self.reserve_vacated_room(demand, shape.clone(), room);
    }

    /// Reserves the room that victims are vacating. This replaces any earlier such reservation on
    /// the host, so `room` must include that one.
    pub(super) fn reserve_vacated_room(
        &mut self,
        demand: DemandId,
        shape: Arc<Shape>,
        room: ReservedRoom,
    ) {
        self.reservations.push_vacated(JobReservation {
            demand,
            shape,
            kind: ReservationKind::Preemption,
            room,
        });
    }

    fn plan_preemption(&self, shape: &Shape, id: HostId, right: Right) -> Option<PreemptionPlan> {
        let allocations = &self.scheduler.allocations;
        let host = &allocations.hosts[id];
        let request = allocations.could_take(shape, host, self.now)?.into_owned();
        let mut reservations = self.reservations.on(id);
        let earlier = reservations
            .clone()
            .find(|reservation| reservation.kind == ReservationKind::Preemption && !right.lends());
        let (wanted, end) = (request.total(1, 1), end_if_started(shape, self.now));
        // Make no room on a host where a job that is further ahead has a reservation.
        let contested = reservations.any(|reservation| {
            reservation.kind != ReservationKind::Preemption || earlier.is_none()
        }) || self.reservations.are_drained_by(allocations, host, &wanted, end);
        let lacks_shared =
            allocations.shared_shortage(&allocations.shared_used, host, &request).is_some();
        // On a host that prefetches, a victim might have passed its slot on by the time that the
        // order arrives.
        let is_prefetching = host.prefetch.is_some();
        if contested || is_prefetching || lacks_shared || (right.lends() && shape.request.exclusive)
        {
            return None;
        }

        let mut used = earlier.map_or(&host.used, |earlier| &earlier.room.used).clone();
        if !right.lends() && earlier.is_none() {
            for other in host.allocations.values().filter(|other| other.is_leaving()) {
                used.remove_allocation(other);
            }
        }
        let make_way = |used: &mut Used, victim: &Allocation| match right.lends() {
            true => used.resources.cpus -= victim.grant.resources.cpus,
            false => used.remove_allocation(victim),
        };
        let fits = |used: &Used| allocations.shortage(used, host, &request).is_none();

        // Start with all victims gone, and spare each one that leaves enough room, the most harmed first.
        let victims = self.possible_victims(
            (shape, right),
            host.allocations.values().map(|it| (id, it)),
            &Losses::new(),
        );
        for (_, victim) in &victims {
            make_way(&mut used, victim);
        }
        if !fits(&used) {
            return None;
        }
        let holding = self.holding_by_right((shape, Some(right)), &[(id, 1)])?;
        let mut needed = Vec::new();
        for (_, victim) in victims.into_iter().rev() {
            match right.lends() {
                true => used.resources.cpus += victim.grant.resources.cpus,
                false => used.add_allocation(victim),
            }
            if !fits(&used) {
                make_way(&mut used, victim);
                needed.push(victim.clone());
            }
        }
        // Without anything to wait for, something other than room keeps the element from starting.
        let is_clearing =
            !needed.is_empty() || host.allocations.values().any(Allocation::is_leaving);
        (is_clearing || right.lends()).then_some(PreemptionPlan {
            host: id,
            victims: needed,
            used,
            request,
            holding,
        })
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
            if victim.has_deadline {
                continue;
            }
            let lent = victim.lent();
            if allocations.has_room_for(&lent, host, &host.used) {
                self.reservations.admit(id, &lent, &[], Timestamp::NEVER);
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
