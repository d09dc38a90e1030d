//! The prefetch queue: first attempts that the controller has sent before they have resources.

use std::collections::VecDeque;
use std::sync::Arc;

use xce_model::{AttemptId, IndexSet, JobId};
use xce_protocol::message::{Assignment, JobLaunch};

use super::Work;

#[derive(Debug, Default)]
pub struct PrefetchQueue {
    /// Runs of elements of one job each. No run is empty, and no element is in two runs.
    runs: VecDeque<(Work, IndexSet)>,
    /// The highest job that was ever queued. Jobs mostly come in order, so a higher one needs no
    /// search for repeats.
    newest: Option<JobId>,
}

pub fn first_attempt(job: JobId, index: u32) -> AttemptId {
    AttemptId { job, index, number: 1, member: 0 }
}

impl PrefetchQueue {
    pub fn push(
        &mut self,
        job_launch: Arc<JobLaunch>,
        assignment: Assignment,
        mut indexes: IndexSet,
    ) {
        if Some(job_launch.job) <= self.newest {
            for (_, queued) in
                self.runs.iter().filter(|(work, _)| work.job_launch.job == job_launch.job)
            {
                indexes -= queued;
            }
        }
        self.newest = self.newest.max(Some(job_launch.job));
        if !indexes.is_empty() {
            self.runs.push_back((Work { job_launch, assignment }, indexes));
        }
    }

    pub fn push_front(&mut self, work: Work, indexes: IndexSet) {
        self.runs.push_front((work, indexes));
    }

    /// Takes up to `most` elements from the head, as long as they have the job and the assignment
    /// of `work`.
    pub fn take_like(&mut self, work: &Work, most: usize) -> IndexSet {
        let mut taken = IndexSet::new();
        while let Some((head, indexes)) = self.runs.front_mut()
            && (head.job_launch.job, &head.assignment) == (work.job_launch.job, &work.assignment)
            && taken.len() < most as u64
        {
            let some: IndexSet = indexes.iter().take(most - taken.len() as usize).collect();
            *indexes -= &some;
            taken |= some;
            self.runs.pop_front_if(|(_, indexes)| indexes.is_empty());
        }
        taken
    }

    pub fn len(&self) -> u64 {
        self.runs.iter().map(|(_, indexes)| indexes.len()).sum()
    }

    /// Whether the queue has more than `count` elements. It stops counting early, since separate
    /// jobs are a run each.
    pub fn is_longer_than(&self, count: u64) -> bool {
        let mut seen = 0;
        self.runs.len() as u64 > count
            || self.runs.iter().any(|(_, indexes)| {
                seen += indexes.len();
                seen > count
            })
    }

    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    pub fn attempts(&self) -> impl Iterator<Item = AttemptId> {
        let runs = self.runs.iter();
        runs.flat_map(|(work, indexes)| {
            indexes.iter().map(|i| first_attempt(work.job_launch.job, i))
        })
    }

    pub fn contains(&self, attempt: AttemptId) -> bool {
        self.runs.iter().any(|(work, indexes)| {
            attempt == first_attempt(work.job_launch.job, attempt.index)
                && indexes.contains(attempt.index)
        })
    }

    /// Removes an attempt, and says whether it was queued.
    pub fn remove(&mut self, attempt: AttemptId) -> bool {
        let mut found = false;
        self.runs.retain_mut(|(work, indexes)| {
            found |= attempt == first_attempt(work.job_launch.job, attempt.index)
                && indexes.remove(attempt.index);
            !indexes.is_empty()
        });
        found
    }

    /// Takes the first element, if it can use exactly the resources that `ended` has freed, and counts against
    /// the same limits.
    pub fn pop_successor(&mut self, ended: &Work) -> Option<(AttemptId, Work)> {
        let (work, indexes) = self.runs.front_mut()?;
        let freed = Assignment { unstarted_attempts: 0, ..ended.assignment.clone() };
        let fits = work.assignment == freed
            && work.job_launch.user == ended.job_launch.user
            && work.job_launch.queue == ended.job_launch.queue
            && work.job_launch.spec.options.account() == ended.job_launch.spec.options.account();
        let attempt = first_attempt(work.job_launch.job, indexes.min().filter(|_| fits)?);
        let work = work.clone();
        indexes.remove(attempt.index);
        self.runs.pop_front_if(|(_, indexes)| indexes.is_empty());
        Some((attempt, work))
    }

    pub fn drain(&mut self) -> impl Iterator<Item = (JobId, IndexSet)> {
        self.runs.drain(..).map(|(work, indexes)| (work.job_launch.job, indexes))
    }
}
