//! Function calls that are reported in bulk, with the attempt in whose slot they ran.
//!
//! A call that succeeded is never given resources, and has no event and no row of its own. History
//! gets a row for the first call of each *block* of indexes, and that row holds the others.

use std::sync::Arc;

use std::time::Duration;

use xce_model::job::{Exit, FinishedCall};
use xce_model::units::{LONGEST_DURATION, Size};
use xce_model::{AttemptId, IndexSet, JobId};

use super::State;
use crate::state::effects::Archived;
use crate::state::jobs::{Attempt, Completion, MemberPhase, Status};

/// A row in history holds calls of one block only, which bounds the search for an element.
pub const CALL_BLOCK: u32 = 256;

impl State {
    pub(super) fn take_calls(
        &mut self,
        job: JobId,
        host: &str,
        calls: Vec<FinishedCall>,
        peak_mem: Size,
    ) {
        let mut plain = Vec::with_capacity(calls.len());
        for call in calls {
            let id = AttemptId { job, index: call.index, number: 1, member: 0 };
            match self.jobs.member(id).filter(|(_, member)| member.host == host) {
                Some((it, _)) if it.is_prefetched() && it.intent.is_none() && call.code == 0 => {
                    plain.push(call);
                }
                Some(_) => self.ended(id, host, call.into_outcome(peak_mem)),
                None => {}
            }
        }
        plain.sort_by_key(|call| call.index);
        plain.dedup_by_key(|call| call.index);
        if let Some(attempt) = self.finish_in_bulk(job, host, &plain) {
            self.archive_calls(job, &attempt, plain, peak_mem);
        }
    }

    /// Marks the calls' elements as done. Returns the attempt of one of them, which stands for all.
    fn finish_in_bulk(
        &mut self,
        id: JobId,
        host: &str,
        calls: &[FinishedCall],
    ) -> Option<Arc<Attempt>> {
        if calls.is_empty() {
            return None;
        }
        let (mut done, mut tickets, mut sample) = (IndexSet::new(), Vec::new(), None);
        let job = self.jobs.edit(id);
        for call in calls {
            if let Some(attempt) = job.take_attempt(call.index)
                && let MemberPhase::Prefetched(ticket) = attempt.members[0].phase
            {
                job.count_attempt(call.index, 1);
                done.insert(call.index);
                tickets.push(ticket);
                sample = Some(attempt);
            }
        }
        job.results.set(&done, Status::Done);
        let success =
            Completion { reason: None, exit: Some(Exit::Code(0)), post_exec: None, at: None };
        *job.results.ended_with(&success) |= done;

        self.hosts.dequeue(host, tickets);
        let ran = calls.iter().fold(Duration::ZERO, |sum, call| sum.saturating_add(call.run_time));
        let like = sample.as_ref()?;
        self.charge(&like.shape, &like.members[0], ran.min(LONGEST_DURATION), true);
        sample
    }

    fn archive_calls(
        &mut self,
        job: JobId,
        like: &Attempt,
        calls: Vec<FinishedCall>,
        peak_mem: Size,
    ) {
        let now = self.out.now;
        let mut calls = (calls.into_iter())
            .map(|call| FinishedCall { ended_at: call.ended_at.min(now), ..call })
            .peekable();
        while let Some(first) = calls.next() {
            let id = AttemptId { job, index: first.index, number: 1, member: 0 };
            let in_block =
                || calls.next_if(|call| call.index / CALL_BLOCK == id.index / CALL_BLOCK);
            let mut outcome = first.into_outcome(peak_mem);
            outcome.calls.get_or_insert_default().followers =
                std::iter::from_fn(in_block).collect();
            let mut info = like.info(Some(id.index));
            info.started_at = outcome.ended_at - outcome.run_time;
            info.reason = Some(like.reason(&outcome));
            info.outcome = Some(outcome);
            let user = self.jobs[job].user.clone();
            self.out.effects.archive.push(Archived::Attempt { id, user, attempt: Box::new(info) });
        }
    }
}
