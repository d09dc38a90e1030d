//! Reading function calls back from history, where many share a row.

use std::collections::{BTreeMap, HashMap};

use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{AttemptInfo, CallEnd, CallResult, EndedCall, Exit, Outcome, Reason};
use xce_model::limits::FUNCTION_RESULT_BYTES;
use xce_model::{AttemptId, IndexSet, JobId, JobRef, invalid};
use xce_protocol::message::Reply;

use super::query::Found;
use super::{Action, Context, Handled};
use crate::shared::Trigger;
use crate::state::{CALL_BLOCK, Job, Status};
use crate::store::HistoryReader;

/// A page of results ends after this many elements, or this many bytes.
const PAGE_ELEMENTS: usize = 16_384;
const PAGE_BYTES: usize = 4 << 20;
/// So few results cannot fill a page.
const FEW_CALLS: u64 = (PAGE_BYTES / FUNCTION_RESULT_BYTES) as u64;

/// Finds the attempts of elements. The last block of rows is cached, so ask in the order of the
/// indexes.
pub(super) struct Attempts<'a> {
    history: HistoryReader<'a>,
    block: Option<(JobId, u32)>,
    /// The cached block's attempts, by index and number.
    unpacked: BTreeMap<(u32, u32), AttemptInfo>,
    /// The attempts of the last row that was read by itself.
    last_row: BTreeMap<(JobId, u32, u32), AttemptInfo>,
    read_ahead: HashMap<(JobId, u32), AttemptInfo>,
}

impl<'a> Attempts<'a> {
    pub fn new(history: HistoryReader<'a>) -> Self {
        Self {
            history,
            block: None,
            unpacked: BTreeMap::new(),
            last_row: BTreeMap::new(),
            read_ahead: HashMap::new(),
        }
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
        self.read_ahead = self.history.attempts_with_ids(&Vec::from_iter(ids), PAGE_BYTES)?;
        Ok(())
    }

    /// The element's latest attempt, if that has ended.
    pub fn latest(&mut self, job: &Job, index: u32) -> anyhow::Result<Option<AttemptInfo>> {
        let number = job.attempts_made(index);
        if let Some(attempt) = self.read_ahead.remove(&(job.id, index)) {
            return Ok(Some(attempt));
        }
        if !has_shared_rows(job) {
            return self.history.attempt(job.id, index, number);
        }
        // A reader that keeps up with the calls wants only the newest row of a block, which the
        // first call of a batch has to itself.
        let block = (job.id, index / CALL_BLOCK * CALL_BLOCK);
        if self.block != Some(block)
            && !self.last_row.contains_key(&(job.id, index, number))
            && let Some(row) = self.history.attempt(job.id, index, number)?
        {
            let key = |it: &AttemptInfo| (job.id, it.index.unwrap_or(0), it.number);
            self.last_row = unpack(row).into_iter().map(|it| (key(&it), it)).collect();
        }
        match self.last_row.remove(&(job.id, index, number)) {
            Some(attempt) => Ok(Some(attempt)),
            None => Ok(self.block_of(job.id, index)?.get(&(index, number)).cloned()),
        }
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
        let job = self.find_function(target)?.job;
        let mut wanted = job.results.with_any([Status::Done, Status::Failed]);
        if let Some(index) = target.index {
            wanted &= IndexSet::from([index]);
        }
        if let Some(last) = after {
            wanted.remove_range(..=last);
        }
        let page = self.page_of_calls(&job, &wanted)?;
        let next = page.last().map(|call| call.index).filter(|&last| Some(last) != wanted.max());
        let rows = page.into_iter().filter_map(|call| {
            let CallEnd::Returned { code, bytes } = call.end else { return None };
            Some(CallResult { index: job.reference(call.index).index, code, bytes })
        });
        Ok(Reply::Results { rows: rows.collect(), next })
    }

    pub(super) fn await_calls(&self, id: JobId, among: &IndexSet) -> Handled {
        let Found { job, seen } = self.find_function(id.into())?;
        let ended = job.results.with_any([Status::Done, Status::Failed, Status::Cancelled]) & among;
        if !ended.is_empty() {
            return Ok(Action::Reply(Reply::EndedCalls(self.page_of_calls(&job, &ended)?)));
        }
        match job.ended_at {
            None => Ok(Action::Park { trigger: Trigger::JobChanges(id), seen }),
            Some(_) => Err(FaultKind::NotFound.because(format!("job {id} has no such element"))),
        }
    }

    pub(super) fn inputs(&self, id: JobId) -> Result<Reply, Fault> {
        let job = self.find_own(id.into())?.job;
        Ok(Reply::Inputs(job.spec.options.inputs().cloned().unwrap_or_default()))
    }

    fn find_function(&self, target: JobRef) -> Result<Found, Fault> {
        let found = self.find_own(target)?;
        match found.job.spec.options.function() {
            Some(_) => Ok(found),
            None => {
                Err(invalid!("job {target} runs a command, so it has logs and no result").into())
            }
        }
    }

    /// The first of these elements, which have all ended.
    fn page_of_calls(&self, job: &Job, ended: &IndexSet) -> Result<Vec<EndedCall>, Fault> {
        if let Some(page) = self.just_ended_calls(job, ended) {
            return Ok(page);
        }
        self.shared.read_history(|history| {
            let _snapshot = history.begin()?;
            let (mut attempts, mut page, mut bytes) = (Attempts::new(history), Vec::new(), 0);
            for index in ended.iter().take(PAGE_ELEMENTS) {
                let end = end_of(job, index, attempts.latest(job, index)?);
                bytes += match &end {
                    CallEnd::Returned { bytes, .. } => bytes.len(),
                    CallEnd::NoResult(reason) => reason.text.len(),
                };
                page.push(EndedCall { index, end });
                if bytes >= PAGE_BYTES {
                    break;
                }
            }
            Ok(page)
        })
    }

    /// These elements, if they are few and have all ended a moment ago.
    fn just_ended_calls(&self, job: &Job, ended: &IndexSet) -> Option<Vec<EndedCall>> {
        if ended.len() > FEW_CALLS {
            return None;
        }
        let rows = self.shared.history.newest_attempts(job.id);
        let mut attempts = Vec::from_iter(rows.into_iter().flat_map(unpack));
        let call = |index| {
            let latest = (index, job.attempts_made(index));
            let at = attempts.iter().position(|it| (it.index.unwrap_or(0), it.number) == latest)?;
            Some(EndedCall { index, end: end_of(job, index, Some(attempts.swap_remove(at))) })
        };
        ended.iter().map(call).collect()
    }
}

fn end_of(job: &Job, index: u32, last: Option<AttemptInfo>) -> CallEnd {
    let status = job.results.status(index);
    match last {
        // An element that is cancelled while it waits for a retry has an earlier attempt's result.
        Some(AttemptInfo {
            outcome: Some(Outcome { exit: Some(Exit::Code(code)), calls: Some(calls), .. }),
            ..
        }) if status != Some(Status::Cancelled) => CallEnd::Returned { code, bytes: calls.result },
        _ => {
            let reason = job.element_info(index, last.as_ref()).reason;
            let gone = || Reason::new("forgotten", "its result is no longer in history");
            CallEnd::NoResult(reason.filter(|_| status != Some(Status::Done)).unwrap_or_else(gone))
        }
    }
}
