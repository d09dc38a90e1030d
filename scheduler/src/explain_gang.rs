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
            let reserved = books.hosts.iter().filter(|host| books.need_on(shape, host).is_ok());
            let reserved = reserved
                .filter_map(|host| Some((books.reservation_against(shape, host, now)?, host)));
            return match reserved.min_by_key(|(reserved, _)| reserved.end) {
                Some((reserved, host))
                    if self.holds.iter().all(|hold| hold.demand != demand.id) =>
                {
                    let (reservation, host) = (reserved.name.clone(), host.name.clone());
                    PendingReason::Reserved {
                        reservation,
                        host,
                        from: reserved.start,
                        until: reserved.end,
                    }
                }
                _ => PendingReason::TooFewFree { layout: dealer.layout, fit: unhindered.tasks() },
            };
        }
        let others: Vec<_> =
            self.holds.iter().filter(|hold| hold.demand != demand.id).cloned().collect();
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
