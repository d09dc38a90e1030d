//! Idempotency keys, which make a repeated request get the first one's answer.

use std::collections::BTreeMap;

use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::Controlled;
use xce_model::units::Size;
use xce_model::{BString, IndexSet, JobId, JobRef, Timestamp, indexes};
use xce_protocol::codec;
use xce_protocol::message::{RequestKey, StepPlacement};

use crate::state::digest::Digest;
use crate::state::hosts::HostConnection;
use crate::state::jobs::Job;

/// The most keys that one command drops, which keeps that command short.
const EXPIRED_AT_ONCE: usize = 10_000;
/// About what a session, an answer or a key takes in the maps, apart from its contents.
const ENTRY_BYTES: u64 = 128;

/// What a command that succeeded gives back. A receipt with a key is kept, to answer a repeat.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Receipt {
    Done,
    Submitted(Vec<JobId>),
    Controlled(Controlled),
    Joined(HostConnection),
    Configured,
    /// The decisions that were refused, by position.
    Decided(Vec<(u32, Fault)>),
    Step(StepPlacement),
    /// A verb that has taken effect only once these workers have confirmed their orders.
    Delivering(Controlled, Vec<Delivery>),
}

/// What a verb has sent to one host about one job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Delivery {
    pub host: String,
    /// For a signal, which no later connection repeats, the connection over which it was sent.
    pub only_over: Option<u64>,
    pub target: JobRef,
    /// The elements on that host, if the job is an array.
    pub elements: Option<IndexSet>,
}

impl Delivery {
    /// The refusal for a worker that has not confirmed.
    pub fn doubt(&self) -> Fault {
        let (host, job) = (&self.host, self.target.job);
        let what = match &self.elements {
            Some(elements) => {
                format!("the elements {} of job {job}", indexes::format(elements, 20))
            }
            None => format!("job {job}"),
        };
        FaultKind::HostAway.because(match self.only_over {
            Some(_) => format!("the worker on {host} is not connected, so the signal may not have reached {what}"),
            None => format!(
                "the change is recorded, but the worker on {host} is not connected, and may run {what} until it hears of it"
            ),
        })
    }
}

/// The idempotency keys of all users. One user's keys never match another's.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Keys {
    /// The keys that clients generate, by user and client session.
    sessions: OrdMap<(String, u128), ClientSession>,
    /// The keys that users give with `--key`.
    named: OrdMap<(String, BString), NamedKey>,
    sessions_by_use: OrdSet<(Timestamp, (String, u128))>,
    named_by_end: OrdSet<(Timestamp, (String, BString))>,
    /// The memory that each user's keys take. Clients choose their keys, so only this count can
    /// bound that memory.
    bytes: BTreeMap<String, u64>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct ClientSession {
    used_at: Timestamp,
    oldest_open: u64,
    receipts: BTreeMap<u64, Receipt>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct NamedKey {
    job: JobId,
    request: Digest,
    ended_at: Option<Timestamp>,
}

impl Keys {
    /// The answer that this request has already had.
    pub fn receipt(&self, user: &str, key: RequestKey) -> Result<Option<Receipt>, Fault> {
        match self.sessions.get(&(user.into(), key.session)) {
            // The request is a copy from a dead connection, and arrived after the client had moved
            // on.
            Some(session) if key.sequence < session.oldest_open => {
                Err(FaultKind::Withdrawn
                    .because("the client has already had this request's answer"))
            }
            session => Ok(session.and_then(|session| session.receipts.get(&key.sequence)).cloned()),
        }
    }

    /// Fails if the user has no room for another answer or key.
    pub fn check_room(&self, user: &str, most: Size) -> Result<(), Fault> {
        match self.bytes.get(user).is_some_and(|&bytes| bytes > most.0) {
            true => Err(FaultKind::Conflict.because(format!(
                "the answers kept for {user} to repeat requests take over max_pending_size, {most}; \
                 they are dropped after an hour, and those of --key after a day"
            ))),
            false => Ok(()),
        }
    }

    fn account(&mut self, user: &str, added: u64, freed: u64) {
        match self.bytes.get_mut(user) {
            Some(bytes) if *bytes + added > freed => *bytes = *bytes + added - freed,
            Some(_) => {
                self.bytes.remove(user);
            }
            None => {
                self.bytes.insert(user.into(), added);
            }
        }
    }

    pub fn remember(&mut self, user: &str, key: RequestKey, receipt: &Receipt, now: Timestamp) {
        let id = (user.to_owned(), key.session);
        let session = self.sessions.entry(id.clone()).or_default();
        self.sessions_by_use.remove(&(session.used_at, id.clone()));
        self.sessions_by_use.insert((now, id));
        let added =
            receipt_bytes(receipt) + if session.receipts.is_empty() { ENTRY_BYTES } else { 0 };
        session.used_at = now;
        session.oldest_open = session.oldest_open.max(key.oldest_open);
        let open = session.receipts.split_off(&session.oldest_open);
        let freed =
            std::mem::replace(&mut session.receipts, open).values().map(receipt_bytes).sum();
        session.receipts.insert(key.sequence, receipt.clone());
        self.account(user, added, freed);
    }

    /// The job that has this key, and the digest of the request that made it.
    pub fn job_named(&self, user: &str, key: &BString) -> Option<(JobId, Digest)> {
        self.named.get(&(user.into(), key.clone())).map(|named| (named.job, named.request))
    }

    pub fn name(&mut self, user: &str, key: BString, job: JobId, request: Digest) {
        self.account(user, ENTRY_BYTES + key.len() as u64, 0);
        self.named.insert((user.into(), key), NamedKey { job, request, ended_at: None });
    }

    /// Starts the clock on a job's key when the job ends, and stops it if the job is requeued.
    pub fn mark_end(&mut self, job: &Job) {
        let Some(key) = job.spec.options.key() else { return };
        let id = (job.user.to_string(), key.clone());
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
        for ((user, _), session) in
            expire(&mut self.sessions, &mut self.sessions_by_use, sessions_before)
        {
            self.account(
                &user,
                0,
                ENTRY_BYTES + session.receipts.values().map(receipt_bytes).sum::<u64>(),
            );
        }
        for ((user, key), _) in expire(&mut self.named, &mut self.named_by_end, named_before) {
            self.account(&user, 0, ENTRY_BYTES + key.len() as u64);
        }
    }
}

fn receipt_bytes(receipt: &Receipt) -> u64 {
    let refusal_bytes =
        |it: &Controlled| it.refused.iter().map(|(_, why)| 48 + why.text.len()).sum::<usize>();
    let contents = match receipt {
        Receipt::Submitted(ids) => size_of_val(&ids[..]),
        Receipt::Controlled(it) => refusal_bytes(it),
        Receipt::Delivering(it, deliveries) => refusal_bytes(it) + codec::encode(deliveries).len(),
        _ => 0,
    };
    ENTRY_BYTES + contents as u64
}

/// Drops the entries that are older than `before`, and returns them.
fn expire<K: Ord + Clone, V: Clone>(
    entries: &mut OrdMap<K, V>,
    by_time: &mut OrdSet<(Timestamp, K)>,
    before: Timestamp,
) -> Vec<(K, V)> {
    let old = by_time.iter().take_while(|(at, _)| *at < before).take(EXPIRED_AT_ONCE);
    let old: Vec<_> = old.cloned().collect();
    let mut dropped = Vec::new();
    for entry in &old {
        by_time.remove(entry);
        dropped.extend(entries.remove_with_key(&entry.1));
    }
    dropped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_answers_count_against_them_until_they_are_dropped() {
        let (mut keys, most) = (Keys::default(), Size(10_000));
        let receipt = Receipt::Submitted(vec![JobId(1); 100]);
        let mut send = |user, session, sequence, oldest_open| {
            keys.remember(
                user,
                RequestKey { session, sequence, oldest_open },
                &receipt,
                Timestamp(1),
            );
        };
        for number in 1..100 {
            send("tidy", 1, number, number);
            send("hoarder", 1, number, 0);
            send("nomad", number.into(), 1, 1);
        }
        let has_room =
            |keys: &Keys| ["tidy", "hoarder", "nomad"].map(|it| keys.check_room(it, most).is_ok());
        assert_eq!(has_room(&keys), [true, false, false]);
        keys.expire(Timestamp(2), Timestamp(2));
        assert_eq!(keys, Keys::default());
    }
}
