//! The order of the jobs in one queue.

use std::cmp::Reverse;
use std::time::Duration;

use xce_model::Timestamp;
use xce_model::cluster::{Policy, QueueConf};
use xce_model::scheduler_interface::DemandId;

use crate::shape_classes::{Class, WaitingDemand};
use crate::usage::{FairShareRank, FairShareUsage, Users};

const DEFAULT_MAX_WAIT: Duration = Duration::from_secs(2 * 86_400);
/// The predicted run time of a job with no time limit, whose user has no history.
const UNKNOWN_RUN: Duration = Duration::from_secs(3600);

/// A demand's place in its queue. A lower rank goes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    fair_share_rank: FairShareRank,
    pub priority: Reverse<i32>,
    size: [u64; 3],
    pub demand: DemandId,
}

/// Whether only priority and age count, so that a job's place is known from its shape and id.
pub fn is_by_age(queue: &QueueConf) -> bool {
    !queue.fair_share && !queue.largest_first && queue.policy != Policy::Responsive
}

pub struct Ranking<'a> {
    pub queue: &'a QueueConf,
    pub users: &'a Users,
    pub shares: &'a FairShareUsage,
    pub now: Timestamp,
    /// The queue's first blocked job has been found, and the rest can only fill gaps.
    pub backfilling: bool,
}

impl Ranking<'_> {
    pub fn rank(&self, class: &Class, (demand, entry): (DemandId, WaitingDemand)) -> Rank {
        let size = match self.queue.policy {
            Policy::Responsive => [self.responsive_key(class, entry), 0, 0],
            _ if self.queue.largest_first => {
                let task = class.shape.request.total(1, 1);
                [task.gpus.0.into(), task.cpus.into(), task.mem.0].map(|n| u64::MAX - n)
            }
            _ => [0; 3],
        };
        let fair_share_rank = if self.queue.fair_share {
            self.users.fair_share_rank(self.shares, class.user)
        } else {
            [0; 2]
        };
        Rank { fair_share_rank, priority: Reverse(class.shape.priority), size, demand }
    }

    /// The sort key of the responsive policy. Jobs with little predicted work go first, and
    /// backfilling takes the shortest jobs. A job that has waited too long goes before all others,
    /// by age, so that it gets the next reservation.
    fn responsive_key(&self, class: &Class, entry: WaitingDemand) -> u64 {
        let max_wait = self.queue.max_wait.map_or(DEFAULT_MAX_WAIT, |wait| wait.0);
        let predicted =
            self.users.predict(class.user, class.shape.time_limit).unwrap_or(UNKNOWN_RUN);
        let millis = predicted.as_millis() as u64 + 1;
        match self.backfilling {
            true => millis,
            false if entry.submitted_at + max_wait <= self.now => 0,
            false => millis.saturating_mul(class.shape.request.per_task.cpus.into()),
        }
    }
}
