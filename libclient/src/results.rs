//! What function tasks returned.

use xce_model::JobRef;
use xce_model::job::CallResult;
use xce_protocol::message::{Query, Reply};

use crate::pending_answer::expecting;
use crate::{Client, Result};

impl Client {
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
            let query = Query::Results { job: self.job, after: self.after.take()? };
            let page =
                self.client.query(query, expecting!(Reply::Results { rows, next } => (rows, next)));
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
