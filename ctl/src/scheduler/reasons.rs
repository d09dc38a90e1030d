//! Telling the controller why the oldest jobs wait. The controller works out the other jobs'
//! reasons by itself.
//!
//! Placing jobs comes first, so this runs in short slices between looks at the feed, and never
//! waits for an answer.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use xce_model::job::Explanation;
use xce_model::scheduler_interface::{Change, Demand, DemandId};
use xce_model::{JobId, Timestamp};
use xce_scheduler::Scheduler;
use xceclient::{Pending, SchedulerRole};

const DEMANDS_EXPLAINED: usize = 256;
const REVIEW_INTERVAL: Duration = Duration::from_millis(100);
const SLICE: Duration = Duration::from_micros(200);

#[derive(Default)]
pub struct Reasons {
    demands: BTreeMap<DemandId, Demand>,
    published: BTreeMap<JobId, Explanation>,
    /// The jobs that the review in progress has yet to look at.
    unreviewed: BTreeSet<JobId>,
    last_review: Option<Instant>,
    changed_since_review: bool,
    /// Requests that are kept until they are answered, because dropping one could withdraw it.
    unanswered: Vec<Pending<()>>,
}

impl Reasons {
    pub fn handle(&mut self, change: &Change) {
        self.changed_since_review = true;
        match change {
            Change::Demand(demand) => {
                self.demands.insert(demand.id, demand.clone());
            }
            Change::DemandRemoved(id) => {
                self.demands.remove(id);
            }
            _ => {}
        }
    }

    /// Does one slice of the work. Returns when to do the next, if nothing changes before then.
    pub fn publish(&mut self, scheduler: &Scheduler, role: &SchedulerRole) -> Option<Duration> {
        // Errors are ignored: one means that this scheduler has lost charge, and its reasons no
        // longer count.
        self.unanswered.retain_mut(|request| request.try_take().is_none());
        if self.unreviewed.is_empty() && self.next_review()?.is_zero() {
            self.begin_review();
        }
        let (started, now) = (Instant::now(), Timestamp::now());
        let (mut set, mut cleared) = (Vec::new(), Vec::new());
        while started.elapsed() < SLICE
            && let Some(job) = self.unreviewed.pop_first()
        {
            match self.only_demand(job).map(|demand| scheduler.explain(demand, now).into()) {
                Some(reason) if self.published.get(&job) == Some(&reason) => {}
                Some(reason) => {
                    self.published.insert(job, reason.clone());
                    set.push((job, reason));
                }
                None => {
                    if self.published.remove(&job).is_some() {
                        cleared.push(job);
                    }
                }
            }
        }
        if !set.is_empty() {
            self.unanswered.push(role.set_reasons(set));
        }
        if !cleared.is_empty() {
            self.unanswered.push(role.clear_reasons(cleared));
        }
        if self.unreviewed.is_empty() { self.next_review() } else { Some(Duration::ZERO) }
    }

    fn next_review(&self) -> Option<Duration> {
        let since_last = self.last_review.map_or(Duration::MAX, |last| last.elapsed());
        self.changed_since_review.then(|| REVIEW_INTERVAL.saturating_sub(since_last))
    }

    /// Picks the jobs to review: all whose reasons are published, and the oldest others that there
    /// is room for.
    fn begin_review(&mut self) {
        (self.last_review, self.changed_since_review) = (Some(Instant::now()), false);
        let oldest = self.demands.keys().take(DEMANDS_EXPLAINED).map(|id| id.job);
        let new = oldest.filter(|job| !self.published.contains_key(job));
        let waiting = self.published.keys().filter(|&&job| self.only_demand(job).is_some());
        let room = DEMANDS_EXPLAINED.saturating_sub(waiting.count());
        self.unreviewed = self.published.keys().copied().chain(new.take(room)).collect();
    }

    /// The job's demand, if it has exactly one. A reason covers a whole job, so a job whose
    /// elements differ in shape gets none.
    fn only_demand(&self, job: JobId) -> Option<&Demand> {
        let variants = DemandId { job, variant: 0 }..=DemandId { job, variant: u32::MAX };
        let mut demands = self.demands.range(variants).map(|(_, demand)| demand);
        demands.next().filter(|_| demands.next().is_none())
    }
}
