//! Running the site's programs with input and a time limit, and reporting why one failed.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::Context;
use bstr::ByteSlice;
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use xce_model::text::printable;
use xce_model::units::{Size, Span};

const OUTPUT_BYTES: u64 = 1 << 20;
const STDERR_TAIL_BYTES: u64 = 512;
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The folder of XCE's programs.
pub fn program_folder() -> anyhow::Result<PathBuf> {
    let program = std::env::current_exe().context("cannot find xced's own path")?;
    Ok(program.parent().unwrap_or(&program).into())
}

/// `PATH` with the folder of XCE's programs put first.
pub fn search_path() -> anyhow::Result<OsString> {
    let inherited = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    Ok(std::env::join_paths(
        [program_folder()?].into_iter().chain(std::env::split_paths(&inherited)),
    )?)
}

#[derive(Debug, Clone, PartialEq)]
pub struct ProgramFailure {
    /// What happened to the program, in words that follow its name: "did not end within 10s".
    pub summary: String,
    /// The program ended by itself, with a code other than 0.
    pub has_exited: bool,
    /// The end of the program's standard error, on one line.
    pub stderr_tail: String,
}

impl ProgramFailure {
    /// The whole message, with `what` as the program's name.
    pub fn of(&self, what: &str) -> String {
        match self.stderr_tail.as_str() {
            "" => format!("{what} {}", self.summary),
            stderr_tail => format!("{what} {}: {stderr_tail}", self.summary),
        }
    }
}

pub fn shell(line: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    command.arg("-c").arg(line);
    command
}

/// Runs a program and returns its standard output. At the time limit, its whole process group is
/// killed.
pub fn run(
    command: &mut Command,
    input: &[u8],
    limit: Duration,
) -> Result<Vec<u8>, ProgramFailure> {
    // The streams are files because pipes must be read as they fill, and a daemon that the program
    // starts could keep a pipe open.
    let mut attempt = || {
        let [mut stdin, stdout, stderr] =
            [tempfile::tempfile()?, tempfile::tempfile()?, tempfile::tempfile()?];
        stdin.write_all(input)?;
        io::Seek::rewind(&mut stdin)?;
        command.stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        let status = run_within(command, limit)?;
        let has_exited = status.and_then(|status| status.code()).is_some_and(|code| code != 0);
        let summary = match status {
            None => format!("did not end within {}", Span(limit)),
            Some(status) if !status.success() => format!("failed ({status})"),
            Some(_) if stdout.metadata()?.len() > OUTPUT_BYTES => {
                format!("printed more than {}", Size(OUTPUT_BYTES))
            }
            Some(_) => return Ok(Ok(tail(&stdout, OUTPUT_BYTES)?)),
        };
        io::Result::Ok(Err(ProgramFailure {
            summary,
            has_exited,
            stderr_tail: one_line(&tail(&stderr, STDERR_TAIL_BYTES)?),
        }))
    };
    attempt().unwrap_or_else(|error| {
        Err(ProgramFailure {
            summary: format!("cannot be run ({error})"),
            has_exited: false,
            stderr_tail: String::new(),
        })
    })
}

fn run_within(command: &mut Command, limit: Duration) -> io::Result<Option<ExitStatus>> {
    let mut child = command.process_group(0).spawn()?;
    let pid = Pid::from_child(&child);
    let ended = ends_within(pid, limit);
    if !matches!(ended, Ok(true)) {
        let _ = rustix::process::kill_process_group(pid, Signal::KILL);
    }
    let status = child.wait()?;
    Ok(ended?.then_some(status))
}

/// Waits for a child to end, and leaves it unreaped.
fn ends_within(pid: Pid, limit: Duration) -> io::Result<bool> {
    let started = Instant::now();
    // Kernels before 5.3 and some sandboxes have no pidfd, and the child is then polled.
    let process = rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok();
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    while rustix::process::waitid(WaitId::Pid(pid), options)?.is_none() {
        let Some(left) = limit.checked_sub(started.elapsed()) else { return Ok(false) };
        let Some(process) = &process else {
            std::thread::sleep(left.min(POLL_INTERVAL));
            continue;
        };
        let mut polled = [PollFd::new(process, PollFlags::IN)];
        match rustix::event::poll(&mut polled, left.try_into().ok().as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(true)
}

fn tail(file: &File, most: u64) -> io::Result<Vec<u8>> {
    let length = file.metadata()?.len();
    let mut bytes = vec![0; length.min(most) as usize];
    file.read_exact_at(&mut bytes, length.saturating_sub(most))?;
    Ok(bytes)
}

pub fn one_line(text: &[u8]) -> String {
    let lines = text.lines().map(|line| line.trim_ascii()).filter(|line| !line.is_empty());
    lines.map(printable).collect::<Vec<_>>().join("; ")
}
