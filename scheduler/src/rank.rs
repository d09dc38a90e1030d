//! The order of the jobs in one queue.

use std::cmp::Reverse;
use std::time::Duration;

use xce_model::Timestamp;
use xce_model::cluster::{Policy, QueueConf};
use xce_model::scheduler_interface::DemandId;

use crate::Scheduler;
use crate::shape_classes::{Class, WaitingDemand};

const DEFAULT_MAX_WAIT: Duration = Duration::from_secs(2 * 86_400);
/// The predicted run time of a job with no time limit, whose user has no history.
const UNKNOWN_RUN: Duration = Duration::from_secs(3600);

/// The place of a demand, or of a branch of fair share, among its siblings. A lower rank goes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub priority: Reverse<i32>,
    size: [u64; 3],
    pub demand: DemandId,
}

impl Rank {
    /// Of the branches that have used equally much, the one with the `oldest` demand goes first.
    pub fn of_branch(use_per_share: f64, oldest: DemandId) -> Self {
        // The bits of non-negative floats are in the order of their values.
        Self { priority: Reverse(0), size: [use_per_share.to_bits(), 0, 0], demand: oldest }
    }
}

/// Whether only priority and age count, so that a job's place is known from its shape and id.
pub fn is_by_age(queue: &QueueConf) -> bool {
    !queue.fair_share && !queue.largest_first && queue.policy != Policy::Responsive
}

pub struct Ranking<'a> {
    pub queue: &'a QueueConf,
    pub scheduler: &'a Scheduler,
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
        Rank { priority: Reverse(class.shape.priority), size, demand }
    }

    /// The sort key of the responsive policy. Jobs with little predicted work go first, and
    /// backfilling takes the shortest jobs. A job that has waited too long goes before all others,
    /// by age, so that it gets the next reservation.
    fn responsive_key(&self, class: &Class, entry: WaitingDemand) -> u64 {
        let Scheduler { users, allocations, .. } = self.scheduler;
        let max_wait = self.queue.max_wait.map_or(DEFAULT_MAX_WAIT, |wait| wait.0);
        let predicted = users.predict(class.user, class.shape.time_limit).unwrap_or(UNKNOWN_RUN);
        let millis = predicted.as_millis() as u64 + 1;
        match self.backfilling {
            true => millis,
            false if entry.submitted_at + max_wait <= self.now => 0,
            false => ((millis as f64 * allocations.weight_of(&class.least)) as u64).max(1),
        }
    }
}
