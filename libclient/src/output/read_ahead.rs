//! Reading a large file with several requests in flight, so that a chunk costs no round trip.

use std::collections::VecDeque;

use xce_model::fault::FaultKind;
use xce_model::limits::CHUNK_BYTES;
use xce_protocol::message::{OutputChunk, ReadOutput};

use super::{OutputPosition, OutputProgress};
use crate::{Client, Pending, Result};

const READS_IN_FLIGHT: u64 = 4;

/// Takes the place of [`Client::read_output`] and [`OutputPosition::advance`] for a reader that goes
/// on to the end. Hand the answer of each [`Self::read`] to [`Self::advance`].
///
/// After a full chunk of a file, the following chunks are asked for early. A spool is never read
/// early, since a read frees what lies before its cursor.
#[derive(Default)]
pub struct ReadAhead {
    /// The early reads that have not been handed out, in the order of their offsets.
    early: VecDeque<(ReadOutput, Pending<Option<OutputChunk>>)>,
    /// The offset that follows the last answer, if that answer was a full chunk of a file.
    after_full_chunk: Option<u64>,
}

impl ReadAhead {
    /// The request for the next chunk.
    pub fn read(
        &mut self,
        client: &Client,
        position: &OutputPosition,
    ) -> Pending<Option<OutputChunk>> {
        self.read_with(position, |position| client.read_output(position))
    }

    fn read_with(
        &mut self,
        position: &OutputPosition,
        mut send: impl FnMut(&OutputPosition) -> Pending<Option<OutputChunk>>,
    ) -> Pending<Option<OutputChunk>> {
        let Some(offset) = self.after_full_chunk else { return send(position) };
        // An early read never waits, because the file may end before its offset.
        let chunk_at =
            |number: u64| position.at(offset.saturating_add(number * CHUNK_BYTES as u64), false);
        let first = match self.early.pop_front() {
            Some((asked, pending)) if asked == chunk_at(0).next => pending,
            _ => {
                self.early.clear();
                send(&chunk_at(0))
            }
        };
        for number in self.early.len() as u64 + 1..READS_IN_FLIGHT {
            let later = chunk_at(number);
            let pending = send(&later);
            self.early.push_back((later.next, pending));
        }
        first
    }

    /// Moves the position past an answer. An early read counts only if it has the very bytes that
    /// the position wants, since one from beyond the file's end is answered from the file's start.
    /// Otherwise the result is [`OutputProgress::More`], and the next read is a plain one.
    pub fn advance(
        &mut self,
        position: &mut OutputPosition,
        answer: Result<Option<OutputChunk>>,
    ) -> Result<OutputProgress> {
        let is_usable = self.after_full_chunk.take().is_none()
            || match &answer {
                Ok(chunk) => chunk.as_ref().is_some_and(|chunk| position.continues_with(chunk)),
                // The caller's own wait was interrupted.
                Err(error) => error.is(FaultKind::Withdrawn),
            };
        match &answer {
            Ok(Some(chunk))
                if is_usable && chunk.bytes.len() == CHUNK_BYTES && !position.is_spool =>
            {
                self.after_full_chunk = chunk.offset.checked_add(CHUNK_BYTES as u64);
            }
            _ => self.early.clear(),
        }
        if is_usable { Ok(position.advance(answer?)) } else { Ok(OutputProgress::More) }
    }
}

impl OutputPosition {
    fn continues_with(&self, chunk: &OutputChunk) -> bool {
        self.next.attempt == Some(chunk.attempt)
            && self.next.cursor[chunk.stream as usize] == Some(chunk.offset)
            && !chunk.bytes.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use xce_model::{JobId, JobRef};
    use xce_protocol::message::{Reply, Stream};

    use super::*;
    use crate::pending_answer::expecting;

    const JOB: JobRef = JobRef { job: JobId(1), index: None };

    fn contents(length: usize) -> Vec<u8> {
        (0..length).map(|offset| (offset % 251) as u8).collect()
    }

    /// Answers a read as a worker does.
    fn answer(file: &[u8], cursor: u64) -> Pending<Option<OutputChunk>> {
        let offset = if cursor > file.len() as u64 { 0 } else { cursor };
        let rest = &file[offset as usize..];
        let bytes = rest[..rest.len().min(CHUNK_BYTES)].into();
        let chunk = OutputChunk { attempt: 1, stream: Stream::Stdout, offset, bytes, end: false };
        let (pending, responder) = Pending::new(expecting!(Reply::Output(read) => read));
        responder.answer(Ok(Reply::Output(Some(chunk))));
        pending
    }

    /// Reads to the end. `serve` is given the number of each request, and its cursor.
    fn read_all(
        mut position: OutputPosition,
        serve: impl Fn(usize, u64) -> Pending<Option<OutputChunk>>,
    ) -> (Vec<u8>, Vec<u64>) {
        let (mut ahead, mut read, mut cursors) = (ReadAhead::default(), Vec::new(), Vec::new());
        loop {
            let pending = ahead.read_with(&position, |asked| {
                let cursor = asked.next.cursor[0].unwrap();
                cursors.push(cursor);
                serve(cursors.len(), cursor)
            });
            match ahead.advance(&mut position, pending.wait()).unwrap() {
                OutputProgress::Bytes(_, bytes) => read.extend_from_slice(&bytes),
                OutputProgress::More => {}
                OutputProgress::End => return (read, cursors),
            }
        }
    }

    fn start() -> OutputPosition {
        OutputPosition::in_file(JOB, Stream::Stdout, false)
    }

    #[test]
    fn a_file_of_any_length_is_read_once_with_few_wasted_requests() {
        for length in [0, 9, CHUNK_BYTES, CHUNK_BYTES + 9, 7 * CHUNK_BYTES, 7 * CHUNK_BYTES + 9] {
            let file = contents(length);
            let (read, cursors) = read_all(start(), |_, cursor| answer(&file, cursor));
            assert!(read == file, "{length}");
            let wasted = if length < CHUNK_BYTES { 0 } else { READS_IN_FLIGHT as usize };
            assert!(cursors.len() <= length.div_ceil(CHUNK_BYTES) + 1 + wasted, "{cursors:?}");
        }
    }

    #[test]
    fn early_reads_that_failed_or_came_before_the_bytes_are_made_again() {
        let file = contents(9 * CHUNK_BYTES);
        let (read, _) = read_all(start(), |number, cursor| match number {
            ..=5 => answer(&file[..2 * CHUNK_BYTES], cursor),
            9 => Pending::failed(FaultKind::HostAway.because("the worker is restarting")),
            _ => answer(&file, cursor),
        });
        assert!(read == file);
    }

    #[test]
    fn a_spool_is_not_read_early() {
        let (file, chunk) = (contents(2 * CHUNK_BYTES), CHUNK_BYTES as u64);
        let spool = OutputPosition::in_spool(JOB, [true, false]).at(0, false);
        let (_, cursors) = read_all(spool, |_, cursor| answer(&file, cursor));
        assert_eq!(cursors, [0, chunk, 2 * chunk]);
    }
}
