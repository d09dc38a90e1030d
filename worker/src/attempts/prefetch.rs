//! The prefetch queue: first attempts that the controller has sent before they have resources.

use std::collections::VecDeque;

use xce_model::job::SomeInputs;
use xce_model::{AttemptId, IndexSet, JobId};
use xce_protocol::message::Assignment;

use super::Work;

/// The inputs of a batch are copied to the helper even if its time runs out after one call.
const BATCH_INPUT_BYTES: usize = 512 * 1024;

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
    pub fn push(&mut self, work: Work, mut indexes: IndexSet) {
        let job = work.job_launch.job;
        if Some(job) <= self.newest {
            for (_, queued) in self.runs.iter().filter(|(work, _)| work.job_launch.job == job) {
                indexes -= queued;
            }
        }
        self.newest = self.newest.max(Some(job));
        if !indexes.is_empty() {
            self.runs.push_back((work, indexes));
        }
    }

    pub fn push_front(&mut self, work: Work, indexes: IndexSet) {
        self.runs.push_front((work, indexes));
    }

    /// Takes up to `most` elements from the head, as long as they have the job and the assignment
    /// of `work`. Returns them with their inputs.
    pub fn take_like(&mut self, work: &Work, most: u64) -> (IndexSet, SomeInputs) {
        let (mut taken, mut inputs, mut bytes) = (IndexSet::new(), SomeInputs::new(), 0);
        while let Some((head, indexes)) = self.runs.front_mut()
            && (head.job_launch.job, &head.assignment) == (work.job_launch.job, &work.assignment)
        {
            let mut some = IndexSet::new();
            for index in indexes.iter().take((most - taken.len()) as usize) {
                if let Some(input) = head.inputs.get(&index) {
                    bytes += input.len();
                    if bytes > BATCH_INPUT_BYTES {
                        break;
                    }
                    inputs.insert(index, input.clone());
                }
                some.insert(index);
            }
            *indexes -= &some;
            taken |= some;
            if self.runs.pop_front_if(|(_, indexes)| indexes.is_empty()).is_none() {
                break;
            }
        }
        (taken, inputs)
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
