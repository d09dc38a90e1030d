//! Reading elements' attempts from history, where the calls of a function's array share rows.

use std::collections::BTreeMap;

use xce_model::job::AttemptInfo;
use xce_model::{AttemptId, JobId};

use crate::shared::unpack;
use crate::state::{CALL_BLOCK, Job};
use crate::store::HistoryReader;

const READ_AHEAD_BYTES: usize = 4 << 20;

/// A row may hold the attempts of many elements, so ask in the order of the indexes.
pub(super) struct Attempts<'a> {
    history: HistoryReader<'a>,
    /// The attempts that have been read and not yet asked for, by job, index and number.
    unused: BTreeMap<(JobId, u32, u32), AttemptInfo>,
    /// The job and the first index of the block that was last read whole.
    block: Option<(JobId, u32)>,
}

impl<'a> Attempts<'a> {
    pub fn new(history: HistoryReader<'a>) -> Self {
        Self { history, unused: BTreeMap::new(), block: None }
    }

    /// Reads the latest attempts of these elements in one query, which is cheaper than one for each.
    pub fn read_ahead<'j>(
        &mut self,
        elements: impl Iterator<Item = (&'j Job, u32)>,
    ) -> anyhow::Result<()> {
        let latest = |(job, index): (&Job, u32)| AttemptId {
            job: job.id,
            index,
            number: job.attempts_made(index),
            member: 0,
        };
        let ids = elements
            .filter(|(job, _)| !has_shared_rows(job))
            .map(latest)
            .filter(|id| id.number > 0);
        for (job, attempt) in
            self.history.attempts_with_ids(&Vec::from_iter(ids), READ_AHEAD_BYTES)?
        {
            self.keep(job, attempt);
        }
        Ok(())
    }

    /// The element's latest attempt, if that has ended.
    pub fn latest(&mut self, job: &Job, index: u32) -> anyhow::Result<Option<AttemptInfo>> {
        let number = job.attempts_made(index);
        if number == 0 {
            return Ok(None);
        }
        let key = (job.id, index, number);
        if let Some(attempt) = self.unused.remove(&key) {
            return Ok(Some(attempt));
        }
        // A reader that keeps up with the calls wants only the newest row of a block, which the first
        // call of a batch has to itself.
        match self.history.attempt(job.id, index, number)? {
            row if !has_shared_rows(job) => return Ok(row),
            Some(row) => self.replace(job.id, vec![row]),
            None => self.read_block(job.id, index)?,
        }
        Ok(self.unused.remove(&key))
    }

    /// The element's newest `limit` attempts that have ended, oldest first, without their results.
    pub fn all(&mut self, job: &Job, index: u32, limit: u32) -> anyhow::Result<Vec<AttemptInfo>> {
        let mut attempts = self.history.attempts(job.id, index, limit)?;
        let lacks_first = attempts.first().is_none_or(|oldest| oldest.number == 2);
        if has_shared_rows(job) && lacks_first {
            self.read_block(job.id, index)?;
            attempts.splice(..0, self.unused.remove(&(job.id, index, 1)));
        }
        for outcome in attempts.iter_mut().filter_map(|attempt| attempt.outcome.as_mut()) {
            outcome.calls = None;
        }
        Ok(attempts)
    }

    fn read_block(&mut self, job: JobId, index: u32) -> anyhow::Result<()> {
        let first = index / CALL_BLOCK * CALL_BLOCK;
        if self.block != Some((job, first)) {
            let rows = self.history.attempts_in(job, first..=first + (CALL_BLOCK - 1))?;
            self.replace(job, rows);
            self.block = Some((job, first));
        }
        Ok(())
    }

    /// Forgets the job's earlier rows, whose results would otherwise pile up.
    fn replace(&mut self, job: JobId, rows: Vec<AttemptInfo>) {
        let earlier = (job, 0, 0)..=(job, u32::MAX, u32::MAX);
        self.unused.extract_if(earlier, |_, _| true).for_each(drop);
        self.block = None;
        for attempt in rows.into_iter().flat_map(unpack) {
            self.keep(job, attempt);
        }
    }

    fn keep(&mut self, job: JobId, attempt: AttemptInfo) {
        self.unused.insert((job, attempt.index.unwrap_or(0), attempt.number), attempt);
    }
}

fn has_shared_rows(job: &Job) -> bool {
    job.results.is_array() && job.spec.options.function().is_some()
}
