//! Why a parallel job waits, when each of its tasks would fit somewhere.

use xce_model::Timestamp;
use xce_model::cluster::ResourceConf;
use xce_model::scheduler_interface::Demand;

use crate::distribution::Distributor;
use crate::explain::HOLDERS_NAMED;
use crate::reservation::Reservations;
use crate::reservation::{JobReservation, end_if_started, outlasts};
use crate::{PendingReason, Scheduler};

impl Scheduler {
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
