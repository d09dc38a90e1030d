//! Why a parallel job waits, when each of its tasks would fit somewhere.

use xce_model::Timestamp;
use xce_model::schedule::{Demand, Shape};

use crate::deal::Dealer;
use crate::hold::{Hold, end_if_started, outlasts};
use crate::{PendingReason, Scheduler};

impl Scheduler {
    /// Why all of the open hosts together could not run it, even if they were idle.
    pub(crate) fn gang_misfit(&self, shape: &Shape) -> Option<PendingReason> {
        let (layout, dealer) = (shape.layout?, Dealer::new(&self.allocations, shape));
        let deal = dealer.deal_when_idle();
        (!dealer.is_enough(&deal))
            .then(|| PendingReason::ClusterTooSmall { layout, fit: deal.tasks() })
    }

    pub(crate) fn gang_obstacle(&self, demand: &Demand, now: Timestamp) -> PendingReason {
        let (allocations, shape) = (&self.allocations, &*demand.shape);
        let (dealer, hosts) = (Dealer::new(allocations, shape), 0..allocations.hosts.len());
        let unhindered = dealer.deal_now(hosts.clone(), &[], now);
        if !dealer.is_enough(&unhindered) {
            let suitable =
                allocations.hosts.iter().filter(|host| allocations.need_on(shape, host).is_ok());
            let has_no_hold = self.holds.iter().all(|hold| hold.demand != demand.id);
            let reserved = self.reserved(shape, suitable, now).filter(|_| has_no_hold);
            let (layout, fit) = (dealer.layout, unhindered.tasks());
            return reserved.unwrap_or(PendingReason::TooFewFree { layout, fit });
        }
        let others: Vec<_> = self.holds_of_others(demand).cloned().collect();
        if dealer.is_enough(&dealer.deal_now(hosts, &others, now)) {
            return PendingReason::Placing;
        }
        let binding =
            || others.iter().filter(|hold| outlasts(end_if_started(shape, now), hold.room.start));
        let is_in_the_way =
            |hold: &&Hold| unhindered.shares.iter().any(|(id, _)| *id == hold.room.host);
        let hold = binding().find(is_in_the_way).or_else(|| binding().next());
        hold.map_or(PendingReason::Placing, |hold| PendingReason::WouldDelay {
            job: hold.demand.job,
            host: allocations.hosts[hold.room.host].name.clone(),
        })
    }
}
