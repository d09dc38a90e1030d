//! The health check, which runs under a shepherd of its own so that nothing of it is left behind.
//! An epilog that has failed is run again in the same way.
//!
//! That shepherd's standard input is a socket, on which it sends one number: the check's wait
//! status, or the negated error that kept the check from starting. The shepherd kills the check
//! when the daemon's end closes, be it at the timeout or at the daemon's death.

use std::ffi::{CString, OsStr};
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use bstr::{BString, ByteSlice};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::WaitOptions;
use rustix::stdio::stdin;
use xce_model::job::variables;

use crate::processes;
use crate::shepherd_id::NAME;
use crate::site_script::{CapturedStderr, exit_of};

const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub fn check(script: &str, host: &str, timeout: Duration) -> io::Result<Result<(), String>> {
    run_script("health check", script, &[format!("{}={host}", variables::HOST).into()], timeout)
}

/// Runs a site script with these `NAME=value` beside the worker's own variables, and returns its
/// verdict. The error is for a script that could not start.
pub fn run_script(
    what: &str,
    script: &str,
    variables: &[BString],
    timeout: Duration,
) -> io::Result<Result<(), String>> {
    run_script_with(what, script, variables, timeout, |command| command.stdout(Stdio::null()))
}

/// Like [`run_script`], with the script's standard output left to `adjust`.
pub(super) fn run_script_with(
    what: &str,
    script: &str,
    variables: &[BString],
    timeout: Duration,
    adjust: impl FnOnce(&mut Command) -> &mut Command,
) -> io::Result<Result<(), String>> {
    let variables = variables.iter().filter_map(|entry| entry.split_once_str("="));
    let (stderr, (link, theirs)) = (CapturedStderr::new()?, UnixStream::pair()?);
    let mut command = Command::new("/proc/self/exe");
    let mut shepherd = adjust(&mut command)
        .arg0(NAME)
        .arg(script)
        .envs(variables.map(|(name, value)| (OsStr::from_bytes(name), OsStr::from_bytes(value))))
        .current_dir("/")
        .stdin(OwnedFd::from(theirs))
        .stderr(stderr.as_fd().try_clone_to_owned()?)
        .spawn()?;
    drop(command);
    let status = await_status(link, timeout);
    // A check that is stuck on a dead mount cannot be killed, and must still fail in time.
    let _ = std::thread::Builder::new().spawn(move || shepherd.wait());
    Ok(stderr.check_exit(what, status?.map(exit_of), timeout))
}

/// Waits for the check's exit status, and returns `None` at the timeout.
fn await_status(mut link: UnixStream, timeout: Duration) -> io::Result<Option<ExitStatus>> {
    let started = Instant::now();
    while !is_readable(&link, timeout.saturating_sub(started.elapsed())) {
        if started.elapsed() >= timeout {
            return Ok(None);
        }
    }
    let mut number = [0; 4];
    link.read_exact(&mut number).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => io::Error::other("its shepherd died"),
        _ => error,
    })?;
    match i32::from_ne_bytes(number) {
        status @ 0.. => Ok(Some(ExitStatus::from_raw(status))),
        error => Err(io::Error::from_raw_os_error(error.saturating_neg())),
    }
}

/// The shepherd's side: runs the check, reports its status, and kills whatever it leaves behind.
pub(super) fn supervise(script: &OsStr) -> io::Result<()> {
    rustix::process::setsid()?;
    rustix::thread::set_name(&CString::new(NAME)?)?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let number = match run(script) {
        Ok(status) => status.map(ExitStatus::into_raw),
        Err(error) => Some(-error.raw_os_error().unwrap_or(libc::EINVAL)),
    };
    if let Some(number) = number {
        // The daemon may be gone, and the check's leftovers must be killed all the same.
        let _ = rustix::io::write(stdin(), &number.to_ne_bytes());
    }
    for pause in pauses() {
        processes::kill_descendants();
        // As orphans become our children, having none means that there is no descendant.
        let mut reaped = std::iter::repeat_with(|| rustix::process::wait(WaitOptions::NOHANG));
        if let Some(Err(_)) = reaped.find(|reaped| !matches!(reaped, Ok(Some(_)))) {
            break;
        }
        std::thread::sleep(pause);
    }
    Ok(())
}

/// Runs the check and returns its status, or `None` if the daemon has stopped waiting.
fn run(script: &OsStr) -> io::Result<Option<ExitStatus>> {
    let mut shell = Command::new("/bin/sh");
    let mut shell = shell.arg("-c").arg(script).stdin(Stdio::null()).process_group(0).spawn()?;
    for pause in pauses() {
        if shell.try_wait()?.is_some() || is_readable(stdin(), pause) {
            break;
        }
    }
    shell.try_wait()
}

fn pauses() -> impl Iterator<Item = Duration> {
    let first = Duration::from_millis(1);
    std::iter::successors(Some(first), |&pause| Some(LONGEST_PAUSE.min(pause * 2)))
}

fn is_readable(link: impl AsFd, within: Duration) -> bool {
    let timeout = Timespec::try_from(within).ok();
    let polled = rustix::event::poll(&mut [PollFd::new(&link, PollFlags::IN)], timeout.as_ref());
    polled.is_ok_and(|ready| ready > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_check_gives_its_last_words() {
        let verdict = |script| check(script, "h1", Duration::from_secs(60)).unwrap();
        assert_eq!(verdict("echo fine >&2"), Ok(()));
        assert_eq!(
            verdict("echo $XCE_HOST >&2; echo no disk >&2; exit 3").unwrap_err(),
            "the health check exited with code 3: h1; no disk"
        );
    }

    #[test]
    fn a_check_that_hangs_fails() {
        let verdict = check("sleep 60", "h1", Duration::from_millis(20)).unwrap();
        assert_eq!(verdict.unwrap_err(), "the health check did not end within 20ms");
    }
}
