//! How function calls have ended, as far as that is known without reading history's database.

use std::collections::BTreeMap;
use std::sync::Arc;

use xce_model::IndexSet;
use xce_model::job::{AttemptInfo, CallEnd, EndedCall, Exit, JobOption, Outcome, Reason};
use xce_model::limits::FUNCTION_RESULT_BYTES;
use xce_protocol::message::JobLaunch;

use super::Shared;
use crate::state::{Job, State, Status};

/// A page of results ends once it has this many bytes.
pub const RESULT_PAGE_BYTES: usize = 4 << 20;
/// So few results always fit in a page.
const FEW_CALLS: u64 = (RESULT_PAGE_BYTES / FUNCTION_RESULT_BYTES) as u64;
/// The most dependencies of a job whose results go with its launch.
const FEW_DEPENDENCIES: usize = 8;

impl Shared {
    /// These elements, if they are few and have all ended a moment ago.
    pub fn just_ended_calls(&self, job: &Job, ended: &IndexSet) -> Option<Vec<EndedCall>> {
        if ended.len() > FEW_CALLS {
            return None;
        }
        self.fresh_calls(job, ended.iter()).collect()
    }

    /// For each of these ended elements, its call if that has ended a moment ago.
    fn fresh_calls(
        &self,
        job: &Job,
        ended: impl Iterator<Item = u32>,
    ) -> impl Iterator<Item = Option<EndedCall>> {
        let rows = self.history.newest_attempts(job.id);
        let mut attempts = Vec::from_iter(rows.into_iter().flat_map(unpack));
        ended.map(move |index| {
            let latest = (index, job.attempts_made(index));
            let at = attempts.iter().position(|it| (it.index.unwrap_or(0), it.number) == latest)?;
            Some(EndedCall { index, end: call_end(job, index, Some(attempts.swap_remove(at))) })
        })
    }

    /// Gives a job with a helper of its own the results that its dependencies have just returned. A chain of
    /// Python's futures would otherwise pay for a new connection at each hop.
    pub fn add_dependency_results(&self, state: &State, launch: &mut Arc<JobLaunch>) {
        let options = &launch.spec.options;
        if !options.has(JobOption::OwnHelper)
            || options.dependencies().nth(FEW_DEPENDENCIES).is_some()
        {
            return;
        }
        let mut wanted = BTreeMap::<_, IndexSet>::new();
        for (_, on) in options.dependencies() {
            wanted.entry(on.job).or_default().insert(on.index.unwrap_or(0));
        }
        let mut results = Vec::new();
        for (id, indexes) in wanted {
            let is_readable =
                |job: &&Arc<Job>| *job.user == launch.user && job.spec.options.function().is_some();
            if let Some(job) = state.job(id).filter(is_readable) {
                let ended = indexes.iter().filter(|&it| job.results.completion(it).is_some());
                results.extend(self.fresh_calls(job, ended).flatten().map(|call| (id, call)));
            }
        }
        if !results.is_empty() {
            Arc::make_mut(launch).dependency_results = results;
        }
    }
}

/// How an element has ended, given its last attempt.
pub fn call_end(job: &Job, index: u32, last: Option<AttemptInfo>) -> CallEnd {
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

/// A row's own attempt, and those of the other calls in its batch.
pub fn unpack(mut row: AttemptInfo) -> Vec<AttemptInfo> {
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
