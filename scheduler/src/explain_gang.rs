//! Why a parallel job waits, when each of its tasks would fit somewhere.

use xce_model::Timestamp;
use xce_model::cluster::ResourceConf;
use xce_model::scheduler_interface::Demand;
use xce_model::shape::Shape;

use crate::distribution::Distributor;
use crate::explain::HOLDERS_NAMED;
use crate::reservation::Reservations;
use crate::reservation::{JobReservation, end_if_started, outlasts};
use crate::{PendingReason, Scheduler};

impl Scheduler {
    /// Why all of the open hosts together could not run the job, even if they were idle.
    pub(crate) fn gang_unschedulable_reason(&self, shape: &Shape) -> Option<PendingReason> {
        let (layout, distributor) = (shape.layout?, Distributor::new(&self.allocations, shape));
        let distribution = distributor.distribute_when_idle();
        if distributor.is_enough(&distribution) {
            return None;
        }
        let too_small = PendingReason::ClusterTooSmall {
            layout,
            within: shape.within.clone(),
            fit: distribution.tasks(),
        };
        Some(self.too_few_shared(shape).unwrap_or(too_small))
    }

    /// A shared resource of which the job's tasks together need more than all of its pools have.
    fn too_few_shared(&self, shape: &Shape) -> Option<PendingReason> {
        let needed = shape.request.per_task.times(shape.tasks().least_tasks()).named;
        needed.into_iter().find_map(|(name, needs)| {
            let pools = self.allocations.conf.resources.iter().filter(|pool| pool.name == name);
            let count = pools.map(|pool| pool.count).reduce(u64::saturating_add)?;
            (needs > count).then_some(PendingReason::TooFewShared { name, needs, count })
        })
    }

    /// The shared resource that the job waits for, if the hosts have room for the job now.
    fn shared_in_use(&self, distributor: Distributor, now: Timestamp) -> Option<PendingReason> {
        let (allocations, tasks) = (&self.allocations, distributor.layout.least_tasks());
        let rooms = (0..allocations.hosts.len())
            .map(|id| (id, distributor.room_now(id, &Reservations::default(), now)));
        let alone =
            distributor.distribute_densely(tasks, rooms.collect(), distributor.unused_pools());
        if !distributor.is_enough(&alone) {
            return None;
        }
        alone.shared_used.into_iter().enumerate().find_map(|(pool, needs)| {
            let ResourceConf { name, count, .. } = allocations.conf.resources[pool].clone();
            (needs > count.saturating_sub(allocations.shared_used[pool])).then(|| {
                let holders = allocations.holders(pool, HOLDERS_NAMED);
                PendingReason::SharedInUse { name, needs, count, holders }
            })
        })
    }

    pub(crate) fn gang_obstacle(&self, demand: &Demand, now: Timestamp) -> PendingReason {
        let (allocations, shape) = (&self.allocations, &*demand.shape);
        let (distributor, hosts) =
            (Distributor::new(allocations, shape), 0..allocations.hosts.len());
        let unhindered = distributor.distribute_now(hosts.clone(), &Reservations::default(), now);
        if !distributor.is_enough(&unhindered) {
            if let Some(reason) = self.shared_in_use(distributor, now) {
                return reason;
            }
            let suitable =
                allocations.hosts.iter().filter(|host| allocations.request_on(shape, host).is_ok());
            let has_no_reservation =
                self.reservations.iter().all(|reservation| reservation.demand != demand.id);
            let reserved = self.reserved(shape, suitable, now).filter(|_| has_no_reservation);
            let (layout, fit) = (distributor.layout, unhindered.tasks());
            return reserved.unwrap_or(PendingReason::TooFewFree {
                layout,
                within: shape.within.clone(),
                fit,
            });
        }
        let others: Reservations = self.reservations_of_others(demand).cloned().collect();
        if distributor.is_enough(&distributor.distribute_now(hosts, &others, now)) {
            return PendingReason::Placing;
        }
        let binding = || {
            others
                .iter()
                .filter(|reservation| outlasts(end_if_started(shape, now), reservation.room.start))
        };
        let is_in_the_way = |reservation: &&JobReservation| {
            unhindered.shares.iter().any(|(id, _)| *id == reservation.room.host)
        };
        let reservation = binding().find(is_in_the_way).or_else(|| binding().next());
        reservation.map_or(PendingReason::Placing, |reservation| PendingReason::WouldDelay {
            job: reservation.demand.job,
            host: allocations.hosts[reservation.room.host].name.clone(),
        })
    }
}
