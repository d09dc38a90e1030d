//! Moves an attached job's output into spool files, and its client's input into the job.
//!
//! When a spool has no room, the pump offers the daemon one chunk at a time from memory, and leaves
//! a hole in the spool for each chunk that the client has read that way.

use std::collections::VecDeque;
use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::termios::SpecialCodeIndex;
use xce_model::job::Attach;
use xce_protocol::message::InputData;

use super::terminal;
use crate::account::privileged;
use crate::channel::Notice;

/// With this much of a spool unread, the job blocks.
const UNREAD_BYTES: u64 = 2 << 30;
const READ_BYTES: usize = 64 * 1024;
const FULL_DISK_RETRY: Duration = Duration::from_secs(1);
/// How many reads empty the largest pipe. The count is limited, since a process outside the job may
/// have been handed the pipe, and never stop writing.
const LAST_READS: usize = 1024;

pub struct Pump {
    /// The master side, if the job has a terminal.
    terminal: Option<OwnedFd>,
    input: Input,
    outputs: [Option<Output>; 2],
}

#[derive(Default)]
struct Input {
    /// Where the job's input is written. It is `None` once it is closed.
    sink: Option<OwnedFd>,
    pending: VecDeque<u8>,
    /// The offset in the client's stream just after the last byte that was accepted.
    accepted: u64,
    is_mid_line: bool,
    has_ended: bool,
    /// The tickets of the writes to answer once nothing is pending.
    tickets: Vec<u64>,
}

#[derive(Default)]
struct Output {
    /// Where the job's output is read. It is `None` once the output has ended.
    source: Option<OwnedFd>,
    path: PathBuf,
    /// The spool is made with the first byte, as many jobs write none.
    spool: Option<File>,
    /// Bytes that were read from the job, and are not yet in the spool.
    pending: Vec<u8>,
    /// The offset of `pending` in the stream.
    spooled: u64,
    consumed: u64,
    /// The end of the pending bytes that were last offered to the daemon, and when that was.
    offered: Option<(u64, Instant)>,
    /// How many more reads there may be, once the job has ended.
    reads_left: Option<usize>,
    is_mid_line: bool,
}

impl Pump {
    /// Makes a pump, and returns it with the job's standard input.
    pub fn new(attach: Attach) -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs, terminal) = match attach {
            Attach::Pipes => {
                let (reader, writer) = io::pipe()?;
                (writer.into(), reader.into(), None)
            }
            Attach::Pty(size) => {
                let (master, slave) = terminal::open(size)?;
                (master.try_clone()?, slave, Some(master))
            }
        };
        rustix::io::ioctl_fionbio(&ours, true)?;
        let input = Input { sink: Some(ours), ..Input::default() };
        Ok((Self { terminal, input, outputs: [None, None] }, theirs))
    }

    /// Adds an output stream, and returns the job's end of it. With a terminal, that is the same as
    /// the job's `input`.
    pub fn add_output(
        &mut self,
        stream: usize,
        path: PathBuf,
        input: &OwnedFd,
    ) -> io::Result<OwnedFd> {
        let (ours, theirs) = match &self.terminal {
            Some(master) => (master.try_clone()?, input.try_clone()?),
            None => io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))?,
        };
        rustix::io::ioctl_fionbio(&ours, true)?;
        self.outputs[stream] = Some(Output { source: Some(ours), path, ..Output::default() });
        Ok(theirs)
    }

    /// Takes the client's input, and returns a notice if the input is dealt with already.
    pub fn handle_input(&mut self, ticket: u64, data: InputData) -> Option<Notice> {
        let input = &mut self.input;
        match data {
            InputData::Bytes { offset, bytes } => {
                let repeated = input.accepted.saturating_sub(offset).min(bytes.len() as u64);
                let fresh = &bytes[repeated as usize..];
                input.pending.extend(fresh);
                if let Some(&last) = fresh.last() {
                    input.is_mid_line = last != b'\n';
                }
                input.accepted = input.accepted.max(offset.saturating_add(bytes.len() as u64));
            }
            InputData::End => {
                // A terminal stays open, and its reader sees the end as if it had been typed.
                let modes = self.terminal.as_ref().filter(|_| !input.has_ended);
                let modes = modes.and_then(|master| rustix::termios::tcgetattr(master).ok());
                if let Some(modes) = modes {
                    // In the middle of a line, the first such key only hands the line over.
                    let keys = if input.is_mid_line { 2 } else { 1 };
                    let key = modes.special_codes[SpecialCodeIndex::VEOF];
                    input.pending.extend(std::iter::repeat_n(key, keys));
                }
                input.has_ended = true;
            }
            InputData::Resize(size) => {
                if let Some(master) = &self.terminal {
                    let _ = terminal::resize(master, size);
                }
                return Some(Notice::Taken(ticket));
            }
        }
        input.tickets.push(ticket);
        None
    }

    pub fn handle_consumed(&mut self, stream: usize, offset: u64) {
        if let Some(Some(output)) = self.outputs.get_mut(stream) {
            output.consumed = offset;
        }
    }

    pub fn interests(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        let sink = self.input.sink.as_ref().filter(|_| !self.input.pending.is_empty());
        let sources = self.outputs.iter().flatten().filter(|output| output.has_room());
        let sources = sources.filter_map(|output| output.source.as_ref());
        let sink = sink.map(|sink| (sink.as_fd(), PollFlags::OUT));
        sources.map(|source| (source.as_fd(), PollFlags::IN)).chain(sink)
    }

    /// How much the job has written to both streams so far.
    pub fn output_bytes(&self) -> u64 {
        self.outputs.iter().flatten().map(|output| output.end()).sum()
    }

    /// When to advance even if no descriptor is ready.
    pub fn retry_at(&self) -> Option<Instant> {
        if !self.input.tickets.is_empty()
            && (self.input.pending.is_empty() || self.input.sink.is_none())
        {
            return Some(Instant::now());
        }
        self.outputs.iter().flatten().filter_map(Output::retry_at).min()
    }

    /// Moves a little in each direction, and returns what the daemon should hear.
    pub fn advance(&mut self) -> Vec<Notice> {
        let mut notices = self.input.advance();
        let mut has_grown = false;
        for (stream, output) in self.outputs.iter_mut().enumerate() {
            let Some(output) = output else { continue };
            has_grown |= output.advance();
            notices.extend(output.offer(stream));
        }
        notices.extend(has_grown.then_some(Notice::Output));
        notices
    }

    /// Moves on what the ended job has left in its pipes, and says whether that is done.
    pub fn drain(&mut self) -> bool {
        let mut is_done = true;
        for output in self.outputs.iter_mut().flatten() {
            output.reads_left.get_or_insert(LAST_READS);
            while output.advance() {}
            is_done &= output.source.is_none() && output.pending.is_empty();
        }
        is_done
    }

    /// Adds lines of XCE's own to the drained error stream, if the client gets that stream apart
    /// from the job's other output.
    pub fn add_last_lines(&mut self, lines: &str) {
        if let Some(errors) = &mut self.outputs[1] {
            errors.pending.extend(errors.is_mid_line.then_some(b'\n'));
            errors.pending.extend(lines.bytes());
        }
    }

    /// The length of each stream. Bytes that are still pending count, so that the client misses
    /// them.
    pub fn finish(self) -> [u64; 2] {
        self.outputs.map(|output| output.map_or(0, |output| output.end()))
    }
}

impl Input {
    fn advance(&mut self) -> Vec<Notice> {
        if let Some(sink) = self.sink.as_ref().filter(|_| !self.pending.is_empty()) {
            match rustix::io::write(sink, self.pending.as_slices().0) {
                Ok(written) => {
                    self.pending.drain(..written);
                }
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(_) => self.sink = None,
            }
        }
        if self.sink.is_some() && !self.pending.is_empty() {
            return Vec::new();
        }
        self.pending.clear();
        if self.has_ended {
            self.sink = None;
        }
        self.tickets.drain(..).map(Notice::Taken).collect()
    }
}

impl Output {
    fn end(&self) -> u64 {
        self.spooled + self.pending.len() as u64
    }

    fn has_room(&self) -> bool {
        let is_far_ahead = self.spooled.saturating_sub(self.consumed) >= UNREAD_BYTES;
        self.pending.is_empty() && (!is_far_ahead || self.reads_left.is_some())
    }

    /// Moves a little output on, and says whether any was moved.
    fn advance(&mut self) -> bool {
        if self.has_room() {
            self.read();
        }
        if self.pending.is_empty() {
            return false;
        }
        let moved = match self.consumed.saturating_sub(self.spooled) {
            0 => self.write().unwrap_or(0),
            read_from_memory => read_from_memory.min(self.pending.len() as u64) as usize,
        };
        self.pending.drain(..moved);
        self.spooled += moved as u64;
        moved > 0
    }

    fn read(&mut self) {
        let Some(source) = &self.source else { return };
        self.pending.reserve(READ_BYTES);
        let read = rustix::io::read(source, rustix::buffer::spare_capacity(&mut self.pending));
        self.reads_left = self.reads_left.map(|left| left.saturating_sub(1));
        let may_have_more = match read {
            Ok(1..) => self.reads_left != Some(0),
            Err(Errno::AGAIN | Errno::INTR) => self.reads_left.is_none(),
            Ok(0) | Err(_) => false,
        };
        if !may_have_more {
            self.source = None;
        }
        if let Some(&last) = self.pending.last() {
            self.is_mid_line = last != b'\n';
        }
    }

    fn write(&mut self) -> io::Result<usize> {
        let mut options = OpenOptions::new();
        options.write(true).create(true).truncate(false).mode(0o600);
        let spool =
            self.spool.take().map_or_else(|| privileged(|| options.open(&self.path)), Ok)?;
        self.spool.insert(spool).write_at(&self.pending, self.spooled)
    }

    /// When to try again to move the pending bytes on, if there are any.
    fn retry_at(&self) -> Option<Instant> {
        match self.offered {
            _ if self.pending.is_empty() => None,
            Some((end, at)) if end == self.end() && self.consumed <= self.spooled => {
                Some(at + FULL_DISK_RETRY)
            }
            _ => Some(Instant::now()),
        }
    }

    /// The notice that offers the pending bytes to the daemon, if one is due.
    fn offer(&mut self, stream: usize) -> Option<Notice> {
        self.retry_at().filter(|&due| due <= Instant::now())?;
        self.offered = Some((self.end(), Instant::now()));
        Some(Notice::Unspooled { stream, offset: self.spooled, bytes: self.pending.clone().into() })
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn repeated_input_is_answered_and_dropped() {
        let (mut pump, input) = Pump::new(Attach::Pipes).unwrap();
        for (ticket, offset, bytes) in [(1, 0, "abc"), (2, 0, "abc"), (3, 2, "cde")] {
            pump.handle_input(ticket, InputData::Bytes { offset, bytes: bytes.into() });
        }
        pump.handle_input(4, InputData::End);
        assert_eq!(pump.advance(), [1, 2, 3, 4].map(Notice::Taken));
        assert_eq!(io::read_to_string(File::from(input)).unwrap(), "abcde");
    }

    #[test]
    fn a_spool_exists_only_once_there_is_output_and_an_unread_one_stops_growing() {
        let folder = tempfile::tempdir().unwrap();
        let paths = ["out", "err"].map(|name| folder.path().join(name));
        let (mut pump, input) = Pump::new(Attach::Pipes).unwrap();
        let ends = [0, 1].map(|stream| pump.add_output(stream, paths[stream].clone(), &input));
        let [output, _errors] = ends.map(|end| File::from(end.unwrap()));
        pump.outputs[0].as_mut().unwrap().spooled = UNREAD_BYTES;
        (&output).write_all(b"hello").unwrap();
        assert_eq!(pump.advance(), []);

        pump.handle_consumed(0, 1);
        assert_eq!(pump.advance(), [Notice::Output]);
        assert_eq!(pump.finish(), [UNREAD_BYTES + 5, 0]);
        assert_eq!(paths.map(|path| path.exists()), [true, false]);
    }

    #[test]
    fn output_that_cannot_be_spooled_is_offered_until_it_is_consumed() {
        let (mut pump, input) = Pump::new(Attach::Pipes).unwrap();
        let output = pump.add_output(0, "/dev/full".into(), &input).unwrap();
        File::from(output).write_all(b"hello").unwrap();
        assert!(!pump.drain());
        assert_eq!(
            pump.advance(),
            [Notice::Unspooled { stream: 0, offset: 0, bytes: "hello".into() }]
        );
        pump.handle_consumed(0, 5);
        assert!(pump.drain());
        assert_eq!(pump.finish(), [5, 0]);
    }
}
