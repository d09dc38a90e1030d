//! The site's own commands: the prolog, the epilog and the health check.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use bstr::ByteSlice;
use rustix::fs::MemfdFlags;
use xce_protocol::job::{Exit, variables};
use xce_protocol::signal::Signal;
use xce_protocol::text::inert;
use xce_protocol::units::Span;

use crate::processes::{self, Pid};

const TAIL_BYTES: u64 = 512;
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub fn exit_of(status: ExitStatus) -> Exit {
    match status.signal() {
        Some(signal) => Exit::Signal(Signal(signal as u8)),
        None => Exit::Code(status.code().unwrap_or_default() as u8),
    }
}

/// Collects a command's standard error, in memory, so that nobody has to read it as it comes.
pub struct Complaints(File);

impl Complaints {
    pub fn new() -> io::Result<Self> {
        Ok(Self(rustix::fs::memfd_create("stderr", MemfdFlags::CLOEXEC)?.into()))
    }

    /// Why the command failed, if it did. It has no `exit` if it was killed at its `timeout`.
    pub fn judge(&self, what: &str, exit: Option<Exit>, timeout: Duration) -> Result<(), String> {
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
        lines.filter(|line| !line.is_empty()).map(inert).collect::<Vec<_>>().join("; ")
    }
}

impl AsFd for Complaints {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Runs the health check, and returns its verdict. The error is for a check that could not start.
pub fn check_health(script: &str, host: &str, timeout: Duration) -> io::Result<Result<(), String>> {
    let complaints = Complaints::new()?;
    let mut command = Command::new("/bin/sh");
    command.args(["-c", script]).env(variables::HOST, host).current_dir("/").process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(complaints.0.try_clone()?);
    let mut child = command.spawn()?;
    let (deadline, mut pause) = (Instant::now() + timeout, Duration::from_millis(1));
    while child.try_wait()?.is_none() && Instant::now() < deadline {
        std::thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
    let exit = child.try_wait()?.map(exit_of);
    processes::signal(-(child.id() as Pid), libc::SIGKILL);
    if exit.is_none() {
        // A check that is stuck on a dead mount cannot be reaped, and must still fail in time.
        let _ = std::thread::Builder::new().spawn(move || child.wait());
    }
    Ok(complaints.judge("health check", exit, timeout))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_check_gives_its_last_words() {
        let check = |script| check_health(script, "h1", Duration::from_secs(60)).unwrap();
        assert_eq!(check("echo fine >&2"), Ok(()));
        assert_eq!(
            check("echo $XCE_HOST >&2; echo no disk >&2; exit 3").unwrap_err(),
            "the health check exited with code 3: h1; no disk"
        );
    }

    #[test]
    fn a_check_that_hangs_fails() {
        let verdict = check_health("sleep 60", "h1", Duration::from_millis(20)).unwrap();
        assert_eq!(verdict.unwrap_err(), "the health check did not end within 20ms");
    }
}
