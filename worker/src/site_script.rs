//! Checking how the site's own commands ended: the prolog, the epilog and the health check.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use bstr::ByteSlice;
use rustix::fs::MemfdFlags;
use xce_model::job::{Exit, variables};
use xce_model::signal::Signal;
use xce_model::text::printable;
use xce_model::units::Span;

const TAIL_BYTES: u64 = 512;

pub fn exit_of(status: ExitStatus) -> Exit {
    match status.signal() {
        Some(signal) => Exit::Signal(Signal(signal as u8)),
        None => Exit::Code(status.code().unwrap_or_default() as u8),
    }
}

/// The worker's own variables, which a prolog or an epilog gets too.
pub fn worker_variables() -> impl Iterator<Item = (OsString, OsString)> {
    std::env::vars_os().filter(|(name, _)| !variables::is_never_inherited(name.as_bytes()))
}

/// Collects a command's standard error, in memory, so that nobody has to read it as it comes.
pub struct CapturedStderr(File);

impl CapturedStderr {
    pub fn new() -> io::Result<Self> {
        Ok(Self(rustix::fs::memfd_create("stderr", MemfdFlags::CLOEXEC)?.into()))
    }

    /// Says why the command failed, if it did. A command has no `exit` if it was killed at its
    /// `timeout`.
    pub fn check_exit(
        &self,
        what: &str,
        exit: Option<Exit>,
        timeout: Duration,
    ) -> Result<(), String> {
        let verdict = match exit {
            Some(Exit::Code(0)) => return Ok(()),
            Some(exit) => format!("the {what} {exit}"),
            None => format!("the {what} did not end within {}", Span(timeout)),
        };
        match self.tail() {
            tail if tail.is_empty() => Err(verdict),
            tail => Err(format!("{verdict}: {tail}")),
        }
    }

    fn tail(&self) -> String {
        let length = self.0.metadata().map_or(0, |metadata| metadata.len());
        let mut tail = [0; TAIL_BYTES as usize];
        let read = self.0.read_at(&mut tail, length.saturating_sub(TAIL_BYTES)).unwrap_or(0);
        let lines = tail[..read].lines().map(|line| line.trim_ascii());
        lines.filter(|line| !line.is_empty()).map(printable).collect::<Vec<_>>().join("; ")
    }
}

impl AsFd for CapturedStderr {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
