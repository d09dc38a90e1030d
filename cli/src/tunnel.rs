//! Carrying one connection to a job through a session, for `xcectl forward` and for `ssh`.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;

use anyhow::{Result, bail, ensure};
use bstr::ByteSlice;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::Shutdown;
use xce_model::limits::CHUNK_BYTES;
use xce_protocol::message::Stream;
use xceclient::{TaskEvent, Tasks};

/// The most of the far end's error messages that is kept.
const ERROR_BYTES: usize = 4096;

struct Tunnel<'a> {
    session: Tasks,
    /// This is `None` once the local end has no more to send.
    input: Option<BorrowedFd<'a>>,
    output: BorrowedFd<'a>,
    to_job: Vec<u8>,
    has_ended_input: bool,
    from_job: VecDeque<u8>,
    errors: Vec<u8>,
}

/// Copies both ways until the session ends or the local end has gone, and fails with the far end's
/// messages if it had any. Each direction waits for its own reader only. The descriptors become
/// non-blocking, so no other process may be using them.
pub fn relay(session: Tasks, input: BorrowedFd, output: BorrowedFd) -> Result<()> {
    rustix::io::ioctl_fionbio(input, true)?;
    rustix::io::ioctl_fionbio(output, true)?;
    let mut tunnel = Tunnel {
        session,
        input: Some(input),
        output,
        to_job: Vec::with_capacity(CHUNK_BYTES),
        has_ended_input: false,
        from_job: VecDeque::new(),
        errors: Vec::new(),
    };
    while tunnel.receive()? {
        tunnel.send();
        tunnel.sleep();
    }
    // The caller puts its own name before the messages.
    let lines = tunnel.errors.trim_ascii().lines();
    let messages = bstr::join("; ", lines.map(|line| line.strip_prefix(b"xce: ").unwrap_or(line)));
    ensure!(messages.is_empty(), "{}", messages.as_bstr());
    Ok(())
}

impl Tunnel<'_> {
    /// Passes on what the job has sent, and says whether the tunnel goes on.
    fn receive(&mut self) -> Result<bool> {
        loop {
            while !self.from_job.is_empty() {
                match rustix::io::write(self.output, self.from_job.as_slices().0) {
                    Ok(written) => {
                        self.from_job.drain(..written);
                    }
                    Err(Errno::AGAIN | Errno::INTR) => {
                        self.session.poll_requests()?;
                        return Ok(true);
                    }
                    Err(_) => return Ok(false),
                }
            }
            match self.session.poll_event()? {
                None => return Ok(!self.session.is_over()),
                Some(TaskEvent::Output { stream: Stream::Stderr, bytes, .. }) => {
                    self.errors.extend_from_slice(&bytes);
                    self.errors.truncate(ERROR_BYTES);
                }
                Some(TaskEvent::Output { bytes, .. }) if bytes.is_empty() => {
                    // This fails only if the local end has gone, which reading from it shows.
                    let _ = rustix::net::shutdown(self.output, Shutdown::Write);
                }
                Some(TaskEvent::Output { bytes, .. }) => self.from_job = Vec::from(bytes).into(),
                Some(TaskEvent::Failed { cause, .. } | TaskEvent::Lost { cause, .. }) => {
                    bail!(cause)
                }
                Some(_) => {}
            }
        }
    }

    /// Gathers input while the last is on its way, so that each round trip carries a whole chunk.
    fn send(&mut self) {
        while let Some(input) = self.input.filter(|_| self.to_job.len() < CHUNK_BYTES) {
            match rustix::io::read(input, rustix::buffer::spare_capacity(&mut self.to_job)) {
                Ok(1..) => {}
                Err(Errno::AGAIN | Errno::INTR) => break,
                Ok(0) | Err(_) => self.input = None,
            }
        }
        self.to_job.drain(..self.session.write_input(&self.to_job));
        if self.input.is_none() && self.to_job.is_empty() && !self.has_ended_input {
            self.has_ended_input = self.session.end_input();
        }
    }

    fn sleep(&self) {
        let mut watched = vec![PollFd::new(self.session.waker(), PollFlags::IN)];
        if let Some(input) = self.input.filter(|_| self.to_job.len() < CHUNK_BYTES) {
            watched.push(PollFd::from_borrowed_fd(input, PollFlags::IN));
        }
        if !self.from_job.is_empty() {
            watched.push(PollFd::from_borrowed_fd(self.output, PollFlags::OUT));
        }
        // A handled signal makes `poll` fail, which is a wake-up like any other.
        let _ = rustix::event::poll(&mut watched, None);
    }
}
