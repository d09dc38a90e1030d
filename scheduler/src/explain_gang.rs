//! Why a parallel job waits, when each of its tasks would fit somewhere.

use xce_model::Timestamp;
use xce_model::schedule::Demand;
use xce_model::shape::Shape;

use crate::distribution::Distributor;
use crate::reservation::{JobReservation, end_if_started, outlasts};
use crate::{PendingReason, Scheduler};

impl Scheduler {
    /// Why all of the open hosts together could not run the job, even if they were idle.
    pub(crate) fn gang_unschedulable_reason(&self, shape: &Shape) -> Option<PendingReason> {
        let (layout, distributor) = (shape.layout?, Distributor::new(&self.allocations, shape));
        let distribution = distributor.distribute_when_idle();
        (!distributor.is_enough(&distribution))
            .then(|| PendingReason::ClusterTooSmall { layout, fit: distribution.tasks() })
    }

    pub(crate) fn gang_obstacle(&self, demand: &Demand, now: Timestamp) -> PendingReason {
        let (allocations, shape) = (&self.allocations, &*demand.shape);
        let (distributor, hosts) =
            (Distributor::new(allocations, shape), 0..allocations.hosts.len());
        let unhindered = distributor.distribute_now(hosts.clone(), &[], now);
        if !distributor.is_enough(&unhindered) {
            let suitable =
                allocations.hosts.iter().filter(|host| allocations.request_on(shape, host).is_ok());
            let has_no_reservation =
                self.reservations.iter().all(|reservation| reservation.demand != demand.id);
            let reserved = self.reserved(shape, suitable, now).filter(|_| has_no_reservation);
            let (layout, fit) = (distributor.layout, unhindered.tasks());
            return reserved.unwrap_or(PendingReason::TooFewFree { layout, fit });
        }
        let others: Vec<_> = self.reservations_of_others(demand).cloned().collect();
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
