//! Reading function calls back from history, where many share a row.

use std::collections::{BTreeMap, HashMap};

use xce_model::fault::Fault;
use xce_model::job::{AttemptInfo, CallResult, Exit};
use xce_model::{IndexSet, JobId, JobRef, invalid};
use xce_protocol::message::Reply;

use super::Context;
use crate::state::{CALL_BLOCK, Job, Status};
use crate::store::HistoryReader;

/// A page of results ends after this many elements, or this many bytes.
const PAGE_ELEMENTS: usize = 16_384;
const PAGE_BYTES: usize = 4 << 20;

/// Finds the attempts of elements. The last block of rows is cached, so ask in the order of the
/// indexes.
pub(super) struct Attempts<'a> {
    history: HistoryReader<'a>,
    block: Option<(JobId, u32)>,
    /// The cached block's attempts, by index and number.
    unpacked: BTreeMap<(u32, u32), AttemptInfo>,
    read_ahead: HashMap<JobId, AttemptInfo>,
}

impl<'a> Attempts<'a> {
    pub fn new(history: HistoryReader<'a>) -> Self {
        Self { history, block: None, unpacked: BTreeMap::new(), read_ahead: HashMap::new() }
    }

    /// Reads the first attempts of these jobs in one query, which is cheaper than one for each.
    pub fn read_ahead(&mut self, jobs: std::ops::RangeInclusive<JobId>) -> anyhow::Result<()> {
        self.read_ahead = self.history.first_attempts(jobs)?;
        Ok(())
    }

    /// The element's latest attempt, if that has ended.
    pub fn latest(&mut self, job: &Job, index: u32) -> anyhow::Result<Option<AttemptInfo>> {
        let number = job.attempts_made(index);
        if (index, number) == (0, 1)
            && let Some(attempt) = self.read_ahead.remove(&job.id)
        {
            return Ok(Some(attempt));
        }
        if !has_shared_rows(job) {
            return self.history.attempt(job.id, index, number);
        }
        Ok(self.block_of(job.id, index)?.get(&(index, number)).cloned())
    }

    /// The element's newest `limit` attempts that have ended, oldest first, without their results.
    pub fn all(&mut self, job: &Job, index: u32, limit: u32) -> anyhow::Result<Vec<AttemptInfo>> {
        let mut attempts = self.history.attempts(job.id, index, limit)?;
        let lacks_first = attempts.first().is_none_or(|oldest| oldest.number == 2);
        if has_shared_rows(job) && lacks_first {
            attempts.splice(..0, self.block_of(job.id, index)?.get(&(index, 1)).cloned());
        }
        for outcome in attempts.iter_mut().filter_map(|attempt| attempt.outcome.as_mut()) {
            outcome.calls = None;
        }
        Ok(attempts)
    }

    fn block_of(
        &mut self,
        job: JobId,
        index: u32,
    ) -> anyhow::Result<&BTreeMap<(u32, u32), AttemptInfo>> {
        let first = index / CALL_BLOCK * CALL_BLOCK;
        if self.block != Some((job, first)) {
            let rows = self.history.attempts_in(job, first..=first + (CALL_BLOCK - 1))?;
            let attempts = rows.into_iter().flat_map(unpack);
            self.unpacked = attempts.map(|it| ((it.index.unwrap_or(0), it.number), it)).collect();
            self.block = Some((job, first));
        }
        Ok(&self.unpacked)
    }
}

fn has_shared_rows(job: &Job) -> bool {
    job.results.is_array() && job.spec.options.function().is_some()
}

/// A row's own attempt, and those of the other calls in its batch.
pub(super) fn unpack(mut row: AttemptInfo) -> Vec<AttemptInfo> {
    let Some(outcome) = &mut row.outcome else { return vec![row] };
    let peak_mem = outcome.peak_mem;
    let followers = outcome.calls.as_mut().map(|calls| std::mem::take(&mut calls.followers));
    let like = AttemptInfo { outcome: None, ..row.clone() };
    let followers = followers.into_iter().flatten().map(|call| AttemptInfo {
        index: Some(call.index),
        started_at: call.ended_at - call.run_time,
        outcome: Some(call.into_outcome(peak_mem)),
        ..like.clone()
    });
    followers.chain([row]).collect()
}

impl Context<'_> {
    /// One page of what a function's calls returned, by index.
    pub(super) fn results(&self, target: JobRef, after: Option<u32>) -> Result<Reply, Fault> {
        let job = self.find_own(target)?.job;
        if job.spec.options.function().is_none() {
            return Err(
                invalid!("job {target} runs a command, so it has logs and no result").into()
            );
        }
        let mut wanted = job.results.with_any([Status::Done, Status::Failed]);
        if let Some(index) = target.index {
            wanted &= IndexSet::from([index]);
        }
        if let Some(last) = after {
            wanted.remove_range(..=last);
        }

        self.shared.read_history(|history| {
            let (mut attempts, mut rows, mut bytes) = (Attempts::new(history), Vec::new(), 0);
            for (seen, index) in (1..).zip(&wanted) {
                let outcome = attempts.latest(&job, index)?.and_then(|attempt| attempt.outcome);
                if let Some((Some(Exit::Code(code)), Some(calls))) =
                    outcome.map(|outcome| (outcome.exit, outcome.calls))
                {
                    bytes += calls.result.len();
                    let index = job.reference(index).index;
                    rows.push(CallResult { index, code, bytes: calls.result });
                }
                if seen == PAGE_ELEMENTS || bytes >= PAGE_BYTES {
                    return Ok(Reply::Results { rows, next: Some(index) });
                }
            }
            Ok(Reply::Results { rows, next: None })
        })
    }
}
