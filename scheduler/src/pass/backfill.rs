//! Which subtrees of a family a backfilling queue must open. The least needs of a subtree make a shape
//! of their own, and where that shape cannot start, none of the subtree's classes can.

use std::cell::LazyCell;

use xce_model::allocations::HostId;
use xce_model::job::Layout;
use xce_model::scheduler_interface::{Activity, Allocation};
use xce_model::shape::Shape;

use super::Pass;
use crate::Scheduler;
use crate::distribution::Distributor;
use crate::reservation::ReservationKind;
use crate::shape_classes::{Bounds, Family, Needs};

/// Whether hosts with room for these numbers of tasks are enough for a job.
fn is_enough(rooms: impl Iterator<Item = u32>, least: &Needs) -> bool {
    let (mut tasks, mut hosts) = (0u32, 0);
    rooms.filter(|&room| room >= least.tasks_per_host).any(|room| {
        (tasks, hosts) = (tasks.saturating_add(room), hosts + 1);
        tasks >= least.tasks && hosts >= least.hosts
    })
}

impl Pass<'_> {
    /// Returns false only if a turn would do nothing for any class within these bounds.
    pub(super) fn is_worth_a_turn(&self, family: &Family, bounds: &Bounds) -> bool {
        let may_start = || match self.may_displace(family, bounds) {
            true => self.may_make_room(family, bounds),
            false => self.may_find_room(family, &bounds.least),
        };
        self.may_overtake_prefetch(family, bounds)
            || (!self.scheduler.allocations.is_used_up(&family.shape.request)
                && (bounds.has_unchecked || may_start()))
    }

    fn may_find_room(&self, family: &Family, least: &Needs) -> bool {
        let index = &self.scheduler.index;
        let shape = LazyCell::new(|| least.put_into(&family.shape));
        let room = |id| match index.has_free(id, least.cpus, least.mem.0) {
            true => self.any_layout(&shape).room_now(id, &self.reservations, self.now),
            false => 0,
        };
        // A parallel job also needs a host that has gained room, or it would have started before.
        index.fresh_with_cpus(family.checked).any(|id| room(id) >= least.tasks_per_host)
            && (least.tasks == 1 || is_enough(index.fresh_with_cpus(0).map(room), least))
    }

    /// A distributor that lets one host take all of the shape's tasks.
    fn any_layout<'s>(&'s self, shape: &'s Shape) -> Distributor<'s> {
        let layout = Layout::Packed { tasks: shape.tasks().least_tasks() };
        Distributor { allocations: &self.scheduler.allocations, shape, layout }
    }

    pub(super) fn urgency_within(&self, family: &Family, bounds: &Bounds) -> (i32, i32) {
        (self.scheduler.allocations.conf.queues[family.queue].priority, bounds.rank.priority.0)
    }

    fn may_displace(&self, family: &Family, bounds: &Bounds) -> bool {
        self.scheduler.allocations.conf.queues[family.queue].preempt.is_some()
            || self.least_elastic_urgency.is_some_and(|it| it < self.urgency_within(family, bounds))
    }

    /// Whether there would be room if every job that might give way had gone.
    fn may_make_room(&self, family: &Family, bounds: &Bounds) -> bool {
        let Scheduler { allocations, index, elastic_jobs, .. } = &*self.scheduler;
        let (shape, urgency) =
            (bounds.least.put_into(&family.shape), self.urgency_within(family, bounds));
        let (distributor, preempts) =
            (self.any_layout(&shape), allocations.conf.queues[family.queue].preempt.is_some());
        let may_give_way = |other: &&Allocation| {
            let theirs = allocations.urgency(&other.shape);
            other.activity != Activity::Running
                || other.is_leaving()
                || (preempts && theirs.0 < urgency.0)
                || (theirs < urgency && elastic_jobs.contains_key(&other.attempt.whole()))
        };
        let room = |id: HostId| {
            let host = &allocations.hosts[id];
            let mut victims = host.allocations.values().filter(may_give_way).peekable();
            let is_contested =
                self.reservations.on(id).any(|it| it.kind != ReservationKind::Preemption);
            if is_contested || victims.peek().is_none() {
                return distributor.room_now(id, &self.reservations, self.now);
            }
            let mut used = host.used.clone();
            for victim in victims {
                used.remove_allocation(victim);
            }
            distributor.room_with(id, &used)
        };
        // A parallel job looks for its victims on all hosts.
        let since = if shape.layout.is_some() { 0 } else { family.checked };
        is_enough(index.fresh(since).map(room), &bounds.least)
    }
}
