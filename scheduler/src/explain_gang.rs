//! Why a parallel job waits, when each of its tasks would fit somewhere.

use xce_protocol::Timestamp;
use xce_protocol::schedule::{Demand, Shape};

use crate::deal::Dealer;
use crate::hold::{Hold, end_if_started, outlasts};
use crate::{PendingReason, Scheduler};

impl Scheduler {
    /// Why all of the open hosts together could not run it, even if they were idle.
    pub(crate) fn gang_misfit(&self, shape: &Shape) -> Option<PendingReason> {
        let (layout, dealer) = (shape.layout?, Dealer::new(&self.books, shape));
        let deal = dealer.deal_when_idle();
        (!dealer.is_enough(&deal))
            .then(|| PendingReason::ClusterTooSmall { layout, fit: deal.tasks() })
    }

    pub(crate) fn gang_obstacle(&self, demand: &Demand, now: Timestamp) -> PendingReason {
        let (books, shape) = (&self.books, &*demand.shape);
        let (dealer, hosts) = (Dealer::new(books, shape), 0..books.hosts.len());
        let unhindered = dealer.deal_now(hosts.clone(), &[], now);
        if !dealer.is_enough(&unhindered) {
            let suitable = books.hosts.iter().filter(|host| books.need_on(shape, host).is_ok());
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
            host: books.hosts[hold.room.host].name.clone(),
        })
    }
}
