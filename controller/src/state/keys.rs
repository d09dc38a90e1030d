//! Idempotency keys, which make a repeated request get the first one's answer.

use std::collections::BTreeMap;

use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};
use xce_protocol::message::{Fault, FaultKind, RequestKey};
use xce_protocol::{BString, JobId, Timestamp};

use super::{Digest, Job, Receipt};

/// Keys dropped by one command, which keeps it short.
const EXPIRED_AT_ONCE: usize = 10_000;

/// All keys are per user.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Keys {
    /// The automatic ones, by client.
    sessions: OrdMap<(String, u128), Session>,
    /// Those given with `--key`.
    named: OrdMap<(String, BString), Named>,
    sessions_by_use: OrdSet<(Timestamp, (String, u128))>,
    named_by_end: OrdSet<(Timestamp, (String, BString))>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct Session {
    used_at: Timestamp,
    oldest_open: u64,
    receipts: BTreeMap<u64, Receipt>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Named {
    job: JobId,
    request: Digest,
    ended_at: Option<Timestamp>,
}

impl Keys {
    /// The answer that this request has already had.
    pub fn receipt(&self, user: &str, key: RequestKey) -> Result<Option<Receipt>, Fault> {
        match self.sessions.get(&(user.into(), key.session)) {
            // A copy from a dead connection, which arrived after the client had moved on.
            Some(session) if key.sequence < session.oldest_open => {
                Err(FaultKind::Withdrawn
                    .because("the client has already had this request's answer"))
            }
            session => Ok(session.and_then(|session| session.receipts.get(&key.sequence)).cloned()),
        }
    }

    pub fn remember(&mut self, user: &str, key: RequestKey, receipt: &Receipt, now: Timestamp) {
        let id = (user.to_owned(), key.session);
        let session = self.sessions.entry(id.clone()).or_default();
        self.sessions_by_use.remove(&(session.used_at, id.clone()));
        self.sessions_by_use.insert((now, id));
        session.used_at = now;
        session.oldest_open = session.oldest_open.max(key.oldest_open);
        session.receipts = session.receipts.split_off(&session.oldest_open);
        session.receipts.insert(key.sequence, receipt.clone());
    }

    /// The job that has this key, and the digest of the request that made it.
    pub fn job_named(&self, user: &str, key: &BString) -> Option<(JobId, Digest)> {
        self.named.get(&(user.into(), key.clone())).map(|named| (named.job, named.request))
    }

    pub fn name(&mut self, user: &str, key: BString, job: JobId, request: Digest) {
        self.named.insert((user.into(), key), Named { job, request, ended_at: None });
    }

    /// Starts the clock on a job's key when the job ends, and stops it if the job is requeued.
    pub fn mark_end(&mut self, job: &Job) {
        let Some(key) = job.spec.options.key() else { return };
        let id = (job.user.clone(), key.clone());
        let Some(named) = self.named.get_mut(&id).filter(|named| named.job == job.id) else {
            return;
        };
        if let Some(at) = std::mem::replace(&mut named.ended_at, job.ended_at) {
            self.named_by_end.remove(&(at, id.clone()));
        }
        self.named_by_end.extend(job.ended_at.map(|at| (at, id)));
    }

    pub fn has_older(&self, sessions_before: Timestamp, named_before: Timestamp) -> bool {
        self.sessions_by_use.get_min().is_some_and(|(at, _)| *at < sessions_before)
            || self.named_by_end.get_min().is_some_and(|(at, _)| *at < named_before)
    }

    pub fn expire(&mut self, sessions_before: Timestamp, named_before: Timestamp) {
        expire(&mut self.sessions, &mut self.sessions_by_use, sessions_before);
        expire(&mut self.named, &mut self.named_by_end, named_before);
    }
}

fn expire<K: Ord + Clone, V: Clone>(
    entries: &mut OrdMap<K, V>,
    by_time: &mut OrdSet<(Timestamp, K)>,
    before: Timestamp,
) {
    let old = by_time.iter().take_while(|(at, _)| *at < before).take(EXPIRED_AT_ONCE);
    for entry in old.cloned().collect::<Vec<_>>() {
        entries.remove(&entry.1);
        by_time.remove(&entry);
    }
}
