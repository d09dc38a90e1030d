//! The order of the jobs in one queue.

use std::cmp::Reverse;
use std::time::Duration;

use xce_model::Timestamp;
use xce_model::account::Holding;
use xce_model::cluster::{Policy, QueueConf};
use xce_model::scheduler_interface::DemandId;
use xce_model::shape::Shape;

use crate::Scheduler;
use crate::shape_classes::{Bounds, Class, Family, WaitingDemand};
use crate::usage::UserId;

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
    /// The part of a demand's rank that depends on neither the time nor what has run.
    pub fn fixed(queue: &QueueConf, shape: &Shape, demand: DemandId) -> Self {
        let mut size = [0; 3];
        if queue.largest_first && queue.policy != Policy::Responsive {
            let task = shape.request.total(1, 1);
            size = [task.gpus.0.into(), task.cpus.into(), task.mem.0].map(|n| u64::MAX - n);
        }
        Self { priority: Reverse(shape.priority), size, demand }
    }

    pub fn of_demand(self, demand: DemandId) -> Self {
        Self { demand, ..self }
    }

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
        let mut rank = class.fixed_rank.of_demand(demand);
        if self.queue.policy == Policy::Responsive {
            let weight = || self.scheduler.allocations.weight_of(&class.least);
            rank.size[0] = self.responsive_key(
                (class.user, class.shape.time_limit),
                entry.submitted_at,
                weight,
            );
        }
        rank
    }

    /// A rank that no class within these bounds comes before.
    pub fn first_within(&self, family: &Family, bounds: &Bounds) -> Rank {
        if self.queue.policy != Policy::Responsive {
            return bounds.rank;
        }
        let limit = family.shape.time_limit.and(Some(bounds.least.time_limit));
        let least = || Holding::least_of(&bounds.least.put_into(&family.shape));
        let weight = || self.scheduler.allocations.weight_of(&least());
        let key = self.responsive_key((family.user, limit), bounds.submitted_at, weight);
        Rank { size: [key, 0, 0], ..bounds.rank.of_demand(bounds.oldest) }
    }

    /// The sort key of the responsive policy. Jobs with little predicted work go first, and
    /// backfilling takes the shortest jobs. A job that has waited too long goes before all others,
    /// by age, so that it gets the next reservation.
    fn responsive_key(
        &self,
        (user, time_limit): (UserId, Option<Duration>),
        submitted_at: Timestamp,
        weight: impl FnOnce() -> f64,
    ) -> u64 {
        let max_wait = self.queue.max_wait.map_or(DEFAULT_MAX_WAIT, |wait| wait.0);
        let predicted = self.scheduler.users.predict(user, time_limit).unwrap_or(UNKNOWN_RUN);
        let millis = predicted.as_millis() as u64 + 1;
        match self.backfilling {
            true => millis,
            false if submitted_at + max_wait <= self.now => 0,
            false => ((millis as f64 * weight()) as u64).max(1),
        }
    }
}
