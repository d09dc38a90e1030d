//! Jobs that a fault has interrupted keep their healthy hosts, and go before every waiting job.
//!
//! The hosts are only reserved. An older restart may take those of a younger one, so two jobs that
//! have each lost a host cannot deadlock.

use std::collections::BTreeSet;
use std::sync::Arc;

use xce_model::AttemptId;
use xce_model::allocations::HostId;
use xce_model::resources::Used;
use xce_model::scheduler_interface::DemandId;
use xce_model::shape::Shape;

use super::order::WaitingOrder;
use super::{Pass, STARTS_PER_PASS};
use crate::distribution::Distributor;
use crate::reservation::{JobReservation, ReservationKind};
use crate::unschedulable::gang_unschedulable_reason;

impl Pass<'_> {
    pub(super) fn restart_interrupted_jobs(&mut self, order: &mut WaitingOrder) {
        for (attempt, claim) in self.scheduler.restarting.clone() {
            let mut hosts = self.host_ids(&claim.hosts);
            let own = BTreeSet::from_iter(hosts.iter().copied());
            // A replacement is set aside too, if one is free.
            hosts
                .extend((0..self.scheduler.allocations.hosts.len()).filter(|id| !own.contains(id)));
            let demand = DemandId { job: attempt.job, variant: 0 };
            self.keep_hosts((demand, &claim.shape), &hosts, Some(attempt));
        }
        let classes = &self.scheduler.classes;
        let mut restarts = Vec::from_iter(classes.restarts.iter().copied());
        restarts.sort_by_key(|&class| classes.all[class].head.0);
        for class in restarts {
            while self.trial.allocations_made() < STARTS_PER_PASS
                && let Some(turn) = order.take_early(self, class)
            {
                self.take_turn(turn, order);
                if self.blocked.last().is_some_and(|blocked| blocked.class == class) {
                    let shape = self.scheduler.classes.all[class].shape.clone();
                    let hosts = self.host_ids(shape.former_hosts.iter().flatten());
                    self.keep_hosts((turn.head.0, &shape), &hosts, None);
                }
            }
        }
    }

    pub(super) fn host_ids<'n>(&self, names: impl IntoIterator<Item = &'n String>) -> Vec<HostId> {
        names.into_iter().filter_map(|name| self.scheduler.allocations.id(name)).collect()
    }

    /// Reserves from now on as much of the job's room as `hosts` have, or will have once the `ending`
    /// attempt has gone. Nothing is reserved for a job that the open hosts could never hold.
    fn keep_hosts(
        &mut self,
        (demand, shape): (DemandId, &Arc<Shape>),
        hosts: &[HostId],
        ending: Option<AttemptId>,
    ) {
        if gang_unschedulable_reason(&self.scheduler.allocations, shape).is_some() {
            return;
        }
        let allocations = &self.scheduler.allocations;
        let distributor = Distributor::new(allocations, shape);
        let used_by_others = |id: HostId| -> Used {
            let host = &allocations.hosts[id];
            let mut used = host.used.clone();
            for own in host.allocations.values().filter(|it| Some(it.attempt.whole()) == ending) {
                used.remove_allocation(own);
            }
            used
        };
        let taken = BTreeSet::from_iter(self.reservations.iter().map(|it| it.room.host));
        let is_usable = |id: &&HostId| {
            let host = &allocations.hosts[**id];
            allocations.could_take(shape, host, self.now).is_some()
        };
        let usable = hosts.iter().filter(is_usable);
        let mut rooms =
            Vec::from_iter(usable.map(|&id| (id, distributor.room_with(id, &used_by_others(id)))));
        rooms.sort_by_key(|(id, _)| taken.contains(id));
        let tasks = distributor.layout.least_tasks();
        let mut distribution =
            distributor.distribute_densely(tasks, rooms, distributor.unused_pools());
        for (own, in_use) in distribution.shared_used.iter_mut().zip(&allocations.shared_used) {
            *own += in_use;
        }
        for &share in &distribution.shares {
            let room =
                distributor.room_for(share, self.now, used_by_others(share.0), &distribution);
            let (shape, kind) = (shape.clone(), ReservationKind::Restart);
            self.reservations.push(JobReservation { demand, shape, kind, room });
        }
    }
}
