//! Making room on several hosts at once, or at the cost of an elastic job's spare members.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use xce_model::AttemptId;
use xce_model::cluster::Preempt;
use xce_model::host::HostState;
use xce_model::scheduler_interface::{Activity, Allocation};

use super::Pass;
use super::order::Turn;
use super::place::HostSearch;
use super::victims::Right;
use crate::distribution::{Distribution, Distributor, HostTasks};
use crate::reservation::ReservationKind;
use xce_model::allocations::{HostId, Losses, PoolUse};
use xce_model::resources::Used;

/// The less urgent elastic jobs, each with the members that it can still do without.
pub type Surpluses = BTreeMap<AttemptId, u32>;

struct Victim {
    allocation: Allocation,
    /// By what right the victim is displaced, or `None` for a spare member of a less urgent job.
    right: Option<Right>,
}

/// The allocations that must make way on one host.
struct HostEvictions {
    victims: Vec<Victim>,
    /// What is in use on the host once the victims have made way.
    used: Used,
}

#[derive(Clone)]
struct VictimSelector<'a> {
    pass: &'a Pass<'a>,
    distributor: Distributor<'a>,
    surpluses: Surpluses,
    right: Option<Right>,
    losses: Losses,
}

impl Pass<'_> {
    /// Makes room for a blocked element by shrinking or preempting less urgent jobs. Returns
    /// whether the element has started, or has a reservation for the room that is being freed.
    pub(super) fn make_room(
        &mut self,
        turn: Turn,
        preempt: Option<Preempt>,
        search: &HostSearch,
    ) -> bool {
        let (allocations, shape) =
            (&self.scheduler.allocations, &self.scheduler.classes.all[turn.class].shape);
        let lower = self
            .scheduler
            .elastic_jobs
            .iter()
            .filter(|(_, it)| allocations.urgency(&it.shape) < allocations.urgency(shape));
        let left = |id, surplus: u32| {
            surplus.saturating_sub(self.evicted_members.get(id).copied().unwrap_or(0))
        };
        let mut surpluses: Surpluses =
            lower.map(|(id, bounds)| (*id, left(id, bounds.surplus))).collect();
        if !surpluses.is_empty() {
            // A job cannot count on its members on a silent host to make up its least size.
            let silent = allocations.hosts.iter().filter(|host| host.state == HostState::Unavail);
            for member in silent
                .flat_map(|host| host.allocations.values())
                .filter(|it| it.activity != Activity::Stopping)
            {
                if let Some(left) = surpluses.get_mut(&member.attempt.whole()) {
                    *left = left.saturating_sub(1);
                }
            }
        }
        let is_parallel = shape.layout.is_some();
        if !surpluses.is_empty() && self.displace(turn, surpluses.clone(), None, search) {
            return true;
        }
        match preempt {
            None => false,
            Some(how) if !is_parallel => {
                self.preempt_for(turn, Right::Queue(how), search)
                    || (how == Preempt::Suspend && self.offload_for(turn, search))
            }
            Some(Preempt::Requeue) => {
                self.displace(turn, surpluses, preempt.map(Right::Queue), search)
            }
            // The job starts at once on lent CPUs, so it cannot wait for members to leave.
            Some(Preempt::Suspend) => {
                self.displace(turn, Surpluses::new(), preempt.map(Right::Queue), search)
            }
        }
    }

    pub(super) fn displace(
        &mut self,
        turn: Turn,
        surpluses: Surpluses,
        right: Option<Right>,
        search: &HostSearch,
    ) -> bool {
        let (allocations, shape) =
            (&self.scheduler.allocations, self.scheduler.classes.all[turn.class].shape.clone());
        let (distributor, lends) =
            (Distributor::new(allocations, &shape), right.is_some_and(Right::lends));
        if lends && shape.request.exclusive {
            return false;
        }
        let selector =
            VictimSelector { pass: self, distributor, surpluses, right, losses: Losses::new() };
        let since = if shape.layout.is_some() { 0 } else { search.since };
        let hosts = self
            .scheduler
            .index
            .fresh(since)
            .filter(|&id| shape.layout.is_some() || search.avoid != Some(id));
        let mut hosts: Vec<_> =
            hosts.filter_map(|id| Some((id, selector.without_victims(id)?.1))).collect();
        // The youngest members go first, as the oldest are the ones that the others count on.
        let youngest =
            |id: HostId| allocations.hosts[id].allocations.keys().map(|other| other.member).max();
        hosts.sort_by_cached_key(|&(id, free)| (Reverse(free), Reverse(youngest(id)), id));

        let pools = distributor.pools_now(&self.reservations, self.now);
        let plan = |hosts: &HostTasks| selector.clone().clear_among(hosts, pools.clone());
        let domains = distributor.allowed_domains(&hosts);
        let plans = domains
            .iter()
            .map(plan)
            .filter(|(distribution, _)| distributor.is_enough(distribution));
        let victims = |all: &[HostEvictions]| all.iter().map(|it| it.victims.len()).sum::<usize>();
        let Some((distribution, all_evictions)) = plans.min_by_key(|(_, all)| victims(all)) else {
            return false;
        };
        let Some(holding) = self.holding_by_right((&shape, right), &distribution.shares) else {
            return false;
        };
        let is_clearing = all_evictions.iter().any(|evictions| !evictions.victims.is_empty())
            || distribution.shares.iter().any(|(id, _)| {
                !lends && allocations.hosts[*id].allocations.values().any(Allocation::is_leaving)
            });
        if !is_clearing {
            return false;
        }

        let room = |(&share, it): (_, &HostEvictions)| {
            distributor.room_for(share, self.now, it.used.clone(), &distribution)
        };
        let rooms: Vec<_> = distribution.shares.iter().zip(&all_evictions).map(room).collect();
        for (&(id, _), evictions) in distribution.shares.iter().zip(all_evictions) {
            for victim in evictions.victims {
                self.evict(id, victim.allocation, victim.right);
            }
            self.hurry_leavers(id, right);
        }
        if lends {
            self.start_gang(turn.head.0, &shape, &distribution.shares);
            return true;
        }
        for room in rooms {
            self.reserve_vacated_room(turn.head.0, shape.clone(), room);
        }
        self.promise(shape, holding);
        true
    }
}

impl VictimSelector<'_> {
    fn lends(&self) -> bool {
        self.right.is_some_and(Right::lends)
    }

    /// Whether a job that is further ahead has a reservation on the host, which rules out making
    /// room there.
    fn is_contested(&self, id: HostId) -> bool {
        self.pass
            .reservations
            .on(id)
            .any(|reservation| reservation.kind != ReservationKind::Preemption || self.lends())
    }

    /// What will be in use on the host if nothing more is done, and the tasks that will then fit.
    fn without_victims(&self, id: HostId) -> Option<(Used, u32)> {
        let (pass, distributor, host) =
            (self.pass, self.distributor, &self.distributor.allocations.hosts[id]);
        distributor.allocations.could_take(distributor.shape, host, pass.now)?;
        if self.is_contested(id) {
            return Some((
                host.used.clone(),
                distributor.room_now(id, &pass.reservations, pass.now),
            ));
        }
        let promised =
            pass.reservations.on(id).next().map(|reservation| reservation.room.used.clone());
        let used = promised.unwrap_or_else(|| {
            let mut used = host.used.clone();
            let stopping = host.allocations.values().filter(|other| other.is_leaving());
            if !self.lends() {
                for other in stopping {
                    used.remove_allocation(other);
                }
            }
            used
        });
        let room = distributor.room_with(id, &used);
        Some((used, room))
    }

    /// The allocations that could make way on the host, the cheapest first.
    fn candidates(&self, id: HostId) -> Vec<Victim> {
        let (allocations, host) =
            (self.distributor.allocations, &self.distributor.allocations.hosts[id]);
        // On a host that prefetches, a victim might have passed its slot on by the time that the
        // order arrives.
        if self.is_contested(id) || host.prefetch.is_some() {
            return Vec::new();
        }
        let (pass, shape) = (self.pass, self.distributor.shape);
        let (mut surpluses, mut losses) = (self.surpluses.clone(), self.losses.clone());
        let (mut victims, mut others) = (Vec::new(), Vec::new());
        for other in host.allocations.values().rev() {
            if let Some(left @ 1..) = surpluses.get_mut(&other.attempt.whole())
                && matches!(other.activity, Activity::Running | Activity::Suspended)
                && pass.has_run_enough(other)
                && pass.take_unless_protected(shape, (id, other), &mut losses)
            {
                *left -= 1;
                victims.push(Victim { allocation: other.clone(), right: None });
            } else {
                others.push((id, other));
            }
        }
        victims.sort_by_key(|Victim { allocation, .. }| {
            (
                allocations.urgency(&allocation.shape),
                Reverse((allocation.since, allocation.attempt)),
            )
        });
        if let Some(right) = self.right {
            let possible = pass.possible_victims((shape, right), others.into_iter(), &losses);
            victims.extend(
                possible
                    .into_iter()
                    .map(|(_, it)| Victim { allocation: it.clone(), right: Some(right) }),
            );
        }
        victims
    }

    /// Clears room for the job on these hosts, each of which comes with the tasks that fit there already.
    fn clear_among(
        mut self,
        hosts: &HostTasks,
        pools: PoolUse,
    ) -> (Distribution, Vec<HostEvictions>) {
        let (distributor, tasks) = (self.distributor, self.distributor.layout.least_tasks());
        let mut deficit = hosts.iter().fold(tasks, |left, (_, free)| left.saturating_sub(*free));
        let (free, mut all_evictions) = (BTreeMap::from_iter(hosts.iter().copied()), Vec::new());
        let claim = |id, least: u32, most: u32| {
            let (count, evictions) =
                self.clear(id, least, most.min(free[&id] + deficit).max(least))?;
            deficit = deficit.saturating_sub(count.saturating_sub(free[&id]));
            all_evictions.push(evictions);
            Some(count)
        };
        let distribution =
            distributor.distribute_by(tasks, hosts.iter().map(|(id, _)| *id), pools, claim);
        (distribution, all_evictions)
    }

    /// Clears room for `most` tasks on the host or, if that cannot be done, for at least `least`.
    fn clear(&mut self, id: HostId, least: u32, most: u32) -> Option<(u32, HostEvictions)> {
        let (mut used, free) = self.without_victims(id)?;
        let victims = if free < most { self.candidates(id) } else { Vec::new() };
        let lends = self.lends();
        let make_way = |used: &mut Used, victim: &Victim| match lends {
            true => used.resources.cpus -= victim.allocation.grant.resources.cpus,
            false => used.remove_allocation(&victim.allocation),
        };
        for victim in &victims {
            make_way(&mut used, victim);
        }
        let count =
            most.min(if victims.is_empty() { free } else { self.distributor.room_with(id, &used) });
        if count < least {
            return None;
        }
        // Start with all victims gone, and spare each one that leaves enough room, the dearest
        // first.
        let mut needed = Vec::new();
        for victim in victims.into_iter().rev() {
            match lends {
                true => used.resources.cpus += victim.allocation.grant.resources.cpus,
                false => used.add_allocation(&victim.allocation),
            }
            if self.distributor.room_with(id, &used) < count {
                make_way(&mut used, &victim);
                needed.push(victim);
            }
        }
        needed.reverse();
        for victim in &needed {
            self.pass.take_unless_protected(
                self.distributor.shape,
                (id, &victim.allocation),
                &mut self.losses,
            );
            if let Some(left) = self.surpluses.get_mut(&victim.allocation.attempt.whole()) {
                *left = left.saturating_sub(1);
            }
        }
        Some((count, HostEvictions { victims: needed, used }))
    }
}
