//! What function calls were given, and what they returned.

use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{CallEnd, CallResult, EndedCall};
use xce_model::{IndexSet, JobId, JobRef, invalid};
use xce_protocol::message::Reply;

use super::attempts::Attempts;
use super::query::Found;
use super::{Action, Context, Handled};
use crate::shared::{RESULT_PAGE_BYTES, Trigger, call_end};
use crate::state::{Job, Status};

/// A page of results ends after this many elements.
const PAGE_ELEMENTS: usize = 16_384;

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
        if let Some(page) = self.shared.just_ended_calls(job, ended) {
            return Ok(page);
        }
        self.shared.read_history(|history| {
            let _snapshot = history.begin()?;
            let (mut attempts, mut page, mut bytes) = (Attempts::new(history), Vec::new(), 0);
            for index in ended.iter().take(PAGE_ELEMENTS) {
                let end = call_end(job, index, attempts.latest(job, index)?);
                bytes += match &end {
                    CallEnd::Returned { bytes, .. } => bytes.len(),
                    CallEnd::NoResult(reason) => reason.text.len(),
                };
                page.push(EndedCall { index, end });
                if bytes >= RESULT_PAGE_BYTES {
                    break;
                }
            }
            Ok(page)
        })
    }
}
