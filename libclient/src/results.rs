//! What function tasks returned.

use xce_model::job::{CallResult, EndedCall, Inputs};
use xce_model::{IndexSet, JobId, JobRef};
use xce_protocol::message::{Query, Reply};

use crate::pending_answer::expecting;
use crate::{Client, Pending, Result};

impl Client {
    /// The results after the index `after`, and the index that the next page starts after.
    pub fn result_page(
        &self,
        job: JobRef,
        after: Option<u32>,
    ) -> Pending<(Vec<CallResult>, Option<u32>)> {
        self.query(
            Query::Results { job, after },
            expecting!(Reply::Results { rows, next } => (rows, next)),
        )
    }

    /// Some of these elements of a function's job that have ended. The answer waits for the first.
    pub fn ended_calls(&self, job: JobId, among: IndexSet) -> Pending<Vec<EndedCall>> {
        self.query(Query::EndedCalls { job, among }, expecting!(Reply::EndedCalls(calls) => calls))
    }

    /// The inputs that the elements of a function's array were submitted with.
    pub fn inputs(&self, job: JobId) -> Pending<Inputs> {
        self.query(Query::Inputs(job), expecting!(Reply::Inputs(inputs) => inputs))
    }

    /// The results of a job or an element by index, a page at a time. An element that has not
    /// ended has none, and nor has one whose function never returned.
    pub fn results(&self, job: JobRef) -> ResultPages {
        ResultPages { client: self.clone(), job, after: Some(None) }
    }
}

/// The pages of a job's results, each fetched when it is asked for. The iterator yields no empty
/// page, and ends after an error.
pub struct ResultPages {
    client: Client,
    job: JobRef,
    /// The next page's cursor, until the last has been read.
    after: Option<Option<u32>>,
}

impl Iterator for ResultPages {
    type Item = Result<Vec<CallResult>>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let page = self.client.result_page(self.job, self.after.take()?);
            let page = page.wait().map(|(rows, next)| {
                self.after = next.map(Some);
                rows
            });
            if !page.as_ref().is_ok_and(Vec::is_empty) {
                return Some(page);
            }
        }
    }
}
