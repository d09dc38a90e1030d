//! What the daemon knows of attached jobs' spools: the output that did not fit into them, and when
//! they can go although no client has read to their end.
//!
//! A client that is still there repeats its read every few seconds once its job has ended. But it may
//! also be stopped or cut off, so the unread output of a job that ended by itself is kept for a day.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use bstr::BString;
use xce_model::AttemptId;
use xce_model::job::{Ending, Outcome, StopCause};
use xce_model::limits::CHUNK_BYTES;
use xce_protocol::message::{OutputChunk, Stream};

use super::output::{Read, SPOOL_LIFE};

/// How long a cancelled job's spools outlast the last read. Such a job has mostly lost its client.
const CANCELLED_LIFE: Duration = Duration::from_secs(10);
/// How long spools that have been sent in full are kept, in case their last chunk was lost.
const SENT_LIFE: Duration = Duration::from_secs(60);
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Spools {
    by_attempt: HashMap<AttemptId, Spool>,
    next_check: Option<Instant>,
}

/// Both streams of an attempt.
struct Spool {
    /// How far each stream has been sent.
    sent: [u64; 2],
    /// For each stream, the latest bytes that its file had no room for, with their offset.
    unspooled: [Option<(u64, BString)>; 2],
    /// The streams' lengths, once the attempt has ended.
    lengths: Option<[u64; 2]>,
    is_cancelled: bool,
    used_at: Instant,
}

impl Spool {
    /// How long the spool is kept without a read, or `None` while its attempt runs.
    fn life(&self) -> Option<Duration> {
        Some(match self.lengths? {
            _ if self.is_cancelled => CANCELLED_LIFE,
            lengths if lengths == self.sent => SENT_LIFE,
            _ => SPOOL_LIFE,
        })
    }
}

impl Spools {
    fn touch(&mut self, attempt: AttemptId, now: Instant) -> &mut Spool {
        self.next_check.get_or_insert(now + CHECK_INTERVAL);
        let spool = self.by_attempt.entry(attempt).or_insert(Spool {
            sent: [0; 2],
            unspooled: [None, None],
            lengths: None,
            is_cancelled: false,
            used_at: now,
        });
        spool.used_at = now;
        spool
    }

    pub fn handle_unspooled(
        &mut self,
        attempt: AttemptId,
        stream: usize,
        chunk: (u64, BString),
        now: Instant,
    ) {
        if let Some(unspooled) = self.touch(attempt, now).unspooled.get_mut(stream) {
            *unspooled = Some(chunk);
        }
    }

    /// The answer to a read whose cursor is at output that is not in the spool.
    pub fn read_unspooled(&self, read: &Read) -> Option<OutputChunk> {
        let attempt = read.source.attempt;
        let spool = self.by_attempt.get(&attempt)?;
        read.streams().find_map(|(stream, _, cursor)| {
            let (offset, bytes) = spool.unspooled[stream].as_ref()?;
            let skipped = usize::try_from(cursor.checked_sub(*offset)?).ok()?;
            let rest = bytes.get(skipped..).filter(|rest| !rest.is_empty())?;
            Some(OutputChunk {
                attempt: attempt.number,
                stream: [Stream::Stdout, Stream::Stderr][stream],
                offset: cursor,
                bytes: rest[..rest.len().min(CHUNK_BYTES)].into(),
                end: false,
            })
        })
    }

    /// A read of the attempt's spools has been answered. The read that finds their end removes them.
    pub fn handle_sent(&mut self, attempt: AttemptId, chunk: &OutputChunk, now: Instant) {
        if chunk.end {
            self.by_attempt.remove(&attempt);
        } else if !chunk.bytes.is_empty() {
            let sent = &mut self.touch(attempt, now).sent[chunk.stream as usize];
            *sent = (*sent).max(chunk.offset + chunk.bytes.len() as u64);
        }
    }

    pub fn handle_ended(&mut self, attempt: AttemptId, outcome: &Outcome, now: Instant) {
        let spool = self.touch(attempt, now);
        spool.lengths = Some(outcome.spooled);
        spool.is_cancelled = outcome.ending == Ending::Stopped(StopCause::Cancelled);
    }

    /// The attempts whose spools can be removed now. No client can read while the worker has no
    /// controller, so that time does not count.
    pub fn poll_expired(&mut self, is_joined: bool, now: Instant) -> Vec<AttemptId> {
        if self.next_check.take_if(|due| *due <= now).is_none() {
            return Vec::new();
        }
        let mut expired = Vec::new();
        self.by_attempt.retain(|&attempt, spool| {
            if !is_joined {
                spool.used_at = now;
            }
            let is_kept = now - spool.used_at < spool.life().unwrap_or(SPOOL_LIFE);
            if !is_kept && spool.lengths.is_some() {
                expired.push(attempt);
            }
            is_kept
        });
        if !self.by_attempt.is_empty() {
            self.next_check = Some(now + CHECK_INTERVAL);
        }
        expired
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_check
    }
}

#[cfg(test)]
mod tests {
    use xce_model::{JobId, Timestamp};

    use super::*;

    #[test]
    fn only_output_that_a_client_may_still_want_is_kept() {
        let attempt = |job| AttemptId { job: JobId(job), index: 0, number: 1, member: 0 };
        let (mut spools, now) = (Spools::default(), Instant::now());
        let cancelled = Ending::Stopped(StopCause::Cancelled);
        for (job, ending) in [(1, cancelled), (2, Ending::Finished), (3, Ending::Finished)] {
            let outcome = Outcome { spooled: [2, 0], ..Outcome::bare(ending, Timestamp(0)) };
            spools.handle_ended(attempt(job), &outcome, now);
        }
        let (stream, bytes) = (Stream::Stdout, "ab".into());
        let all = OutputChunk { attempt: 1, stream, offset: 0, bytes, end: false };
        spools.handle_sent(attempt(2), &all, now);

        assert_eq!(spools.poll_expired(false, now + SENT_LIFE), []);
        let now = now + SENT_LIFE;
        assert_eq!(spools.poll_expired(true, now + CANCELLED_LIFE), [attempt(1)]);
        assert_eq!(spools.poll_expired(true, now + SENT_LIFE), [attempt(2)]);
        assert_eq!(spools.poll_expired(true, now + SPOOL_LIFE), [attempt(3)]);
    }
}
