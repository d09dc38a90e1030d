//! Moves an attached job's output into spool files, and its client's input into the job.

use std::collections::VecDeque;
use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::pty::OpenptFlags;
use rustix::termios::{SpecialCodeIndex, Winsize};
use xce_model::job::{Attach, Terminal};
use xce_protocol::message::InputData;

use crate::account::privileged;
use crate::channel::Notice;

/// With this much of a spool unread, the job blocks.
const UNREAD_BYTES: u64 = 2 << 30;
const READ_BYTES: usize = 64 * 1024;
const FULL_DISK_RETRY: Duration = Duration::from_secs(1);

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
    has_ended: bool,
    /// The tickets of the writes to answer once nothing is pending.
    tickets: Vec<u64>,
}

struct Output {
    /// Where the job's output is read. It is `None` once the output has ended.
    source: Option<OwnedFd>,
    path: PathBuf,
    /// The spool is made with the first byte, as many jobs write none.
    spool: Option<File>,
    /// Bytes that were read from the job, and are not yet in the spool.
    pending: Vec<u8>,
    spooled: u64,
    consumed: u64,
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
                let (master, slave) = open_terminal(size)?;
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
        let (source, pending) = (Some(ours), Vec::new());
        self.outputs[stream] =
            Some(Output { source, path, spool: None, pending, spooled: 0, consumed: 0 });
        Ok(theirs)
    }

    /// Takes the client's input, and returns a notice if the input is dealt with already.
    pub fn handle_input(&mut self, ticket: u64, data: InputData) -> Option<Notice> {
        let input = &mut self.input;
        match data {
            InputData::Bytes { offset, bytes } => {
                let repeated = input.accepted.saturating_sub(offset).min(bytes.len() as u64);
                input.pending.extend(&bytes[repeated as usize..]);
                input.accepted = input.accepted.max(offset.saturating_add(bytes.len() as u64));
            }
            InputData::End => {
                // A terminal stays open, and its reader sees the end as if it had been typed.
                let modes = self.terminal.as_ref().filter(|_| !input.has_ended);
                let modes = modes.and_then(|master| rustix::termios::tcgetattr(master).ok());
                input
                    .pending
                    .extend(modes.map(|modes| modes.special_codes[SpecialCodeIndex::VEOF]));
                input.has_ended = true;
            }
            InputData::Resize(size) => {
                if let Some(master) = &self.terminal {
                    let _ = resize(master, size);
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

    /// When to advance even if no descriptor is ready.
    pub fn retry_at(&self) -> Option<Instant> {
        if !self.input.tickets.is_empty()
            && (self.input.pending.is_empty() || self.input.sink.is_none())
        {
            return Some(Instant::now());
        }
        let is_stalled = self.outputs.iter().flatten().any(|output| !output.pending.is_empty());
        is_stalled.then(|| Instant::now() + FULL_DISK_RETRY)
    }

    /// Moves a little in each direction, and returns what the daemon should hear.
    pub fn advance(&mut self) -> Vec<Notice> {
        let mut notices = self.input.advance();
        let mut has_grown = false;
        for output in self.outputs.iter_mut().flatten() {
            has_grown |= output.advance(output.has_room());
        }
        notices.extend(has_grown.then_some(Notice::Output));
        notices
    }

    /// Spools what the job left in its pipes, and returns the size of each spool.
    pub fn finish(self) -> [u64; 2] {
        // A process outside the job may have been handed the pipe, and never stop writing.
        const LARGEST_PIPE_READS: usize = 1024;
        self.outputs.map(|output| {
            output.map_or(0, |mut output| {
                for _ in 0..LARGEST_PIPE_READS {
                    if !output.advance(true) {
                        break;
                    }
                }
                output.spooled
            })
        })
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
    fn has_room(&self) -> bool {
        self.pending.is_empty() && self.spooled.saturating_sub(self.consumed) < UNREAD_BYTES
    }

    /// Moves a little output to the spool, and says whether the spool grew.
    fn advance(&mut self, may_read: bool) -> bool {
        if let Some(source) = self.source.as_ref().filter(|_| may_read) {
            self.pending.reserve(READ_BYTES);
            match rustix::io::read(source, rustix::buffer::spare_capacity(&mut self.pending)) {
                Ok(1..) | Err(Errno::AGAIN | Errno::INTR) => {}
                Ok(0) | Err(_) => self.source = None,
            }
        }
        let written = if self.pending.is_empty() { 0 } else { self.write().unwrap_or(0) };
        self.pending.drain(..written);
        self.spooled += written as u64;
        written > 0
    }

    fn write(&mut self) -> io::Result<usize> {
        let create = || OpenOptions::new().append(true).create(true).mode(0o600).open(&self.path);
        let spool = self.spool.take().map_or_else(|| privileged(create), Ok)?;
        self.spool.insert(spool).write(&self.pending)
    }
}

fn open_terminal(size: Terminal) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    // Users can use up all terminals, which counts as a shortage to wait out.
    let master = rustix::pty::openpt(flags)
        .map_err(|errno| if errno == Errno::NOSPC { Errno::AGAIN } else { errno })?;
    rustix::pty::unlockpt(&master)?;
    resize(&master, size)?;
    let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    Ok((master, slave))
}

fn resize(master: &OwnedFd, size: Terminal) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(rustix::termios::tcsetwinsize(master, size)?)
}

#[cfg(test)]
mod tests {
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
}
