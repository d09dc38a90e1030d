//! A shepherd's handle on the process that runs [functions](xce_function).

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::MemfdFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use xce_model::JobId;
use xce_model::job::Digest;
use xce_protocol::codec;

use super::async_io;
use crate::account::privileged;
use crate::processes::{self, Pid, UniquePid};
use xce_function::{CallAnswer, CallRequest, NEW_JOB, RUN_BYTES};

/// A running function process. Dropping the handle kills every descendant of the shepherd, so
/// nothing else may be running.
pub struct FunctionProcess {
    pub unique_pid: UniquePid,
    /// A digest of all that was settled when the process started.
    pub identity: Digest,
    /// A run with a call that has outlasted the attempt which began the run, and that call's
    /// position.
    pub unfinished: Option<(CallRun, usize)>,
    pub is_pooled: bool,
    last_job: Option<JobId>,
    link: UnixStream,
}

/// Calls that a function process has been given together.
pub struct CallRun {
    call_file: File,
    answers_at: u64,
    tickets: UnixStream,
    pub indexes: Vec<u32>,
    is_over: bool,
}

impl FunctionProcess {
    /// The shepherd's end of a new link, and the function process's end. Data on the shepherd's end
    /// raises SIGCHLD, so that a call that returns wakes the shepherd just as a process that ends
    /// does.
    pub fn link() -> io::Result<(UnixStream, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        async_io::set_owner(&ours, std::process::id() as Pid)?;
        async_io::enable(&ours, libc::SIGCHLD)?;
        Ok((ours, theirs))
    }

    pub fn new(unique_pid: UniquePid, identity: Digest, is_pooled: bool, link: UnixStream) -> Self {
        Self { unique_pid, identity, unfinished: None, is_pooled, last_job: None, link }
    }

    /// Whether the process lives, and has sent nothing unasked.
    pub fn is_listening(&self) -> bool {
        rustix::net::recv(&self.link, &mut [0], RecvFlags::PEEK) == Err(Errno::AGAIN)
    }

    /// Whether the calls have left no other process behind.
    pub fn is_alone(&self) -> bool {
        privileged(processes::descendants).is_ok_and(|tree| tree.len() == 1)
    }

    pub fn begin(&mut self, request: CallRequest, stdio: [BorrowedFd; 3]) -> io::Result<CallRun> {
        let mut call_file = File::from(rustix::fs::memfd_create("xce-calls", MemfdFlags::CLOEXEC)?);
        let bytes = codec::encode(&request);
        call_file.write_all(&bytes)?;
        let (mut issuer, tickets) = UnixStream::pair()?;
        issuer.write_all(&vec![0; request.indexes.len() - 1])?;

        let descriptors = [stdio[0], stdio[1], stdio[2], call_file.as_fd(), tickets.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(5))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        let byte =
            [if self.last_job.replace(request.job) == Some(request.job) { 0 } else { NEW_JOB }];
        let (message, flags) = ([IoSlice::new(&byte)], SendFlags::NOSIGNAL);
        match rustix::net::sendmsg(&self.link, &message, &mut control, flags) {
            // If the process has died, the shepherd sees that later, as it would a crash in the
            // call.
            Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => {}
            Err(errno) => return Err(errno.into()),
        }
        let answers_at = bytes.len() as u64;
        Ok(CallRun { call_file, answers_at, tickets, indexes: request.indexes, is_over: false })
    }

    /// Whether the run is over. It never waits.
    pub fn has_finished(&self, run: &mut CallRun) -> bool {
        run.is_over = run.is_over || rustix::io::read(&self.link, &mut [0]) == Ok(1);
        run.is_over
    }

    /// Lets the run go on for at most `time`, and returns how many of its calls were begun.
    pub fn cut_off(&self, run: &mut CallRun, time: Duration) -> usize {
        if run.indexes.len() == 1 {
            return 1;
        }
        let until = Instant::now() + time;
        let _ = rustix::io::retry_on_intr(|| {
            let left = Timespec::try_from(until.saturating_duration_since(Instant::now())).ok();
            rustix::event::poll(&mut [PollFd::new(&self.link, PollFlags::IN)], left.as_ref())
        });
        let mut unused = vec![0; run.indexes.len() - 1];
        let taken_back = rustix::net::recv(&run.tickets, &mut unused[..], RecvFlags::DONTWAIT);
        run.indexes.len() - taken_back.map_or(0, |(count, _)| count)
    }
}

impl CallRun {
    pub fn answers(&self) -> Vec<CallAnswer> {
        let length = self.call_file.metadata().map_or(0, |found| found.len());
        let mut bytes =
            vec![0; length.saturating_sub(self.answers_at).min(2 * RUN_BYTES as u64) as usize];
        let read = self.call_file.read_at(&mut bytes, self.answers_at).unwrap_or(0);
        CallAnswer::read_all(&bytes[..read])
    }
}

impl Drop for FunctionProcess {
    fn drop(&mut self) {
        loop {
            privileged(processes::kill_descendants);
            // SAFETY: the status may be null.
            if unsafe { libc::waitpid(-1, std::ptr::null_mut(), libc::__WALL) } == -1 {
                return;
            }
        }
    }
}
