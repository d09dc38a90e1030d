//! Holding a job's resources for a local command: `xcectl alloc` and `salloc`.
//!
//! The job is attached, so it ends if this process dies. Its own command only waits to be told the
//! local command's exit code.

use std::ffi::OsString;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Signal};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;
use xce_model::job::{
    Attach, JobInfo, JobOption, JobSpec, JobState, Layout, Options, Roster, Sink, variables,
};
use xce_model::{JobId, invalid};
use xce_protocol::message::{InputData, JobVerb};
use xceclient::{Client, Pending, Waker};

use crate::attach::EXPLAIN_AFTER;
use crate::terminal::is_ignored;
use crate::{CommandResult, format, print, replies, status, terminal};

const HOLDER: [&str; 3] = ["/bin/sh", "-c", r#"read -r code; exit "${code:-1}""#];
/// How long to wait for the job to end. If the controller is away, it ends the job later, when it
/// finds that nobody waits for it.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);

/// A job that has started, and is held until [`Allocation::run`] has run a command.
pub struct Allocation {
    client: Client,
    pub id: JobId,
    /// The wait for the job's end, which also tells the controller that this client is alive.
    end: Pending<JobInfo>,
    waker: Waker,
    signals: SignalDelivery<UnixStream, SignalOnly>,
}

/// The words as a command, or the user's shell if there are none.
pub fn command_or_shell(words: &[OsString]) -> Command {
    let shell = || std::env::var_os("SHELL").unwrap_or("/bin/sh".into());
    let mut command = Command::new(words.first().cloned().unwrap_or_else(shell));
    command.args(words.iter().skip(1));
    command
}

impl Allocation {
    pub fn submit(client: Client, options: Options) -> Result<Self> {
        if Layout::of(&options)?.is_some_and(Layout::is_elastic) {
            return Err(
                invalid!("an allocation has a fixed size; give a number, not a range").into()
            );
        }
        let mut spec = JobSpec::command(HOLDER)?;
        spec.options.extend([
            JobOption::Name("alloc".into()),
            JobOption::Stdout(Sink::Discard),
            JobOption::Stderr(Sink::Discard),
        ]);
        spec.options.extend(options);
        spec.options.set(JobOption::Attach(Attach::Pipes));
        let id = replies::submitted_id(&client.submit(vec![spec]).wait()?)?;

        let (waker, (read, write)) = (Waker::new()?, UnixStream::pair()?);
        let handled = [SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM].into_iter();
        let handled = handled.filter(|&signal| signal != SIGHUP || !is_ignored(signal));
        let signals = SignalDelivery::with_pipe(read, write, SignalOnly, handled)?;
        Ok(Self { end: client.ended(id.into()).waking(&waker), client, id, waker, signals })
    }

    /// Waits until the job runs, and returns its hosts. If the job ends or the user gives up first,
    /// the inner error is the status to leave with.
    pub fn await_start(&mut self, patience: Option<Duration>) -> Result<Result<Roster, u8>> {
        let give_up_at = patience.and_then(|patience| Instant::now().checked_add(patience));
        // The controller answers any input only once the job has started.
        let size = InputData::Resize(terminal::size());
        let mut started = self.client.input(self.id, size).waking(&self.waker);
        let mut explain_at = Some(Instant::now() + EXPLAIN_AFTER);
        while started.try_take().is_none() {
            let signal = self.signals.pending().find(|&signal| signal != SIGCHLD);
            if signal.is_some() || give_up_at.is_some_and(|at| at <= Instant::now()) {
                self.client
                    .control(JobVerb::Cancel, vec![self.id.into()], Vec::new())
                    .wait_timeout(RELEASE_TIMEOUT);
                return Ok(Err(status::for_signal(
                    signal.context("the resources are not free now")?,
                )));
            }
            if explain_at.take_if(|at| *at <= Instant::now()).is_some()
                && let (JobState::Pending | JobState::Held, why) =
                    self.client.why(self.id.into()).wait()?
            {
                print::note(format_args!(
                    "job {} is waiting: {}",
                    self.id,
                    format::explanation(&why)
                ));
            }
            self.sleep(explain_at.into_iter().chain(give_up_at).min());
        }
        let Some(roster) = self.client.members(self.id.into(), Some(0)).wait()? else {
            print::note(format::ending(&self.client.ended(self.id.into()).wait()?));
            return Ok(Err(status::OWN_FAILURE));
        };
        Ok(Ok(roster))
    }

    /// Runs the command here, ends the job with its exit code, and returns that code. If the job ends
    /// first, the command is hung up.
    pub fn run(mut self, mut command: Command, roster: &Roster) -> CommandResult {
        let hosts = format::joined(roster.hosts().into_iter().map(|(host, _)| host), ",");
        command.env(variables::JOB_ID, self.id.to_string()).env(variables::HOSTS, hosts);
        command.env_remove(variables::ARRAY_INDEX);
        let program = command.get_program().display().to_string();
        let child = command.spawn().with_context(|| format!("cannot run {program}"));
        let (code, has_lost_the_job) = match child {
            Ok(child) => self.watch(child)?,
            Err(error) => {
                print::note(format_args!("{error:#}"));
                (status::CANNOT_RUN, false)
            }
        };
        if has_lost_the_job {
            return Ok(if code == status::SUCCESS { status::OWN_FAILURE } else { code });
        }
        self.release(code);
        Ok(code)
    }

    /// Ends the job with this exit code, and returns how it has ended, which may have been earlier.
    pub fn release(self, code: u8) -> Option<JobInfo> {
        let line = InputData::Bytes { offset: 0, bytes: format!("{code}\n").into() };
        let _sending = self.client.input(self.id, line);
        self.client.ended(self.id.into()).wait_timeout(RELEASE_TIMEOUT)?.ok()
    }

    /// Keeps the job through any absence of the controller, for a caller that does not use [`Self::run`].
    pub fn keep_in_background(&self) -> std::io::Result<()> {
        let (client, id) = (self.client.clone(), self.id);
        let wait = move || {
            while let Err(xceclient::Error::Unreachable(_)) = client.ended(id.into()).wait() {}
        };
        std::thread::Builder::new().spawn(wait).map(drop)
    }

    /// Returns the command's status, and whether the job has ended before it.
    fn watch(&mut self, mut child: Child) -> Result<(u8, bool)> {
        let (pid, mut has_lost_the_job) = (Pid::from_child(&child), false);
        loop {
            if let Some(exit) = child.try_wait()? {
                let code =
                    exit.code().map(|code| code as u8).or(exit.signal().map(status::for_signal));
                return Ok((code.unwrap_or(status::OWN_FAILURE), has_lost_the_job));
            }
            // The terminal sends INT and QUIT to the command as well, and they are for it alone.
            let mut must_hang_up = false;
            for signal in self.signals.pending() {
                must_hang_up |= matches!(signal, SIGHUP | SIGTERM);
            }
            match self.end.try_take() {
                Some(Ok(job)) => {
                    print::note(format::ending(&job));
                    (has_lost_the_job, must_hang_up) = (true, true);
                }
                // The job outlasts an absence of the controller, and so must the user's shell.
                Some(Err(xceclient::Error::Unreachable(_))) => {
                    self.end = self.client.ended(self.id.into()).waking(&self.waker);
                }
                Some(Err(error)) => {
                    print::note(format_args!("job {}: {error}", self.id));
                    (has_lost_the_job, must_hang_up) = (true, true);
                }
                None => {}
            }
            if must_hang_up {
                let _ = rustix::process::kill_process(pid, Signal::HUP);
            }
            self.sleep(None);
        }
    }

    fn sleep(&self, until: Option<Instant>) {
        let left = until
            .and_then(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())).ok());
        let mut watched = [
            PollFd::new(&self.waker, PollFlags::IN),
            PollFd::new(self.signals.get_read(), PollFlags::IN),
        ];
        // A handled signal makes `poll` fail, which is a wake-up like any other.
        let _ = rustix::event::poll(&mut watched, left.as_ref());
        self.waker.clear();
    }
}
