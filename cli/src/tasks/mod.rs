//! Running tasks inside a job, for `xcectl tasks` and `srun`: printing their output, and passing
//! this process's input and signals on to them.

mod lines;

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::Result;
use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::stdio::stdin;
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use xce_model::JobRef;
use xce_model::job::{Exit, StepOutcome};
use xce_model::signal::{Broadcast, Signal};
use xce_model::text::printable;
use xce_protocol::message::{Stream, TaskInput};
use xceclient::{Client, TaskEvent, TaskSpec, Tasks, runs_in};

use self::lines::LineMerger;
use crate::stdio::{is_ready, read_some, room_in, write_some};
use crate::terminal::{self, BACKGROUND_PAUSE, RawMode, is_ignored, is_in_background};
use crate::{CommandResult, print, status};

const FORWARDED: [i32; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];
/// A second Ctrl-C this soon kills the tasks.
const SECOND_INTERRUPT_WINDOW: Duration = Duration::from_secs(1);

/// How the tasks' output and ends are shown.
#[derive(Default, Clone, Copy)]
pub struct TaskDisplay {
    pub label: bool,
    pub unbuffered: bool,
    pub verbose: bool,
}

struct TaskMonitor {
    tasks: Tasks,
    display: TaskDisplay,
    /// This and `unprinted` have one entry for stdout and one for stderr.
    lines: [LineMerger; 2],
    unprinted: [Vec<u8>; 2],
    signals: SignalDelivery<UnixStream, WithRawSiginfo>,
    /// This process belongs to the tasks' job, so a signal for the whole job reaches both.
    is_in_job: bool,
    interrupted_at: Option<Instant>,
    has_input: bool,
    has_terminal: bool,
    /// The local terminal is raw only once the task has started. Until then Ctrl-C must work here.
    raw_mode: Option<RawMode>,
    is_session: bool,
    is_stopping: bool,
    /// The last cause that was reported for a lost or unstarted task. Other tasks mostly share it,
    /// and it is not repeated.
    last_failure: String,
}

/// Runs the tasks, and returns their worst status.
pub fn follow(
    client: &Client,
    job: JobRef,
    spec: &TaskSpec,
    display: TaskDisplay,
) -> CommandResult {
    // No handler is set yet, so a signal during the wait for slots just ends this process.
    Ok(monitor(client.run_tasks(job, spec)?, job, spec, display)?.0)
}

/// Follows tasks that have been started. Returns their worst status, and their outcome.
pub fn monitor(
    tasks: Tasks,
    job: JobRef,
    spec: &TaskSpec,
    display: TaskDisplay,
) -> Result<(u8, StepOutcome)> {
    let (read, write) = UnixStream::pair()?;
    let forwarded = FORWARDED.into_iter().filter(|&signal| signal != SIGHUP || !is_ignored(signal));
    let handled = forwarded.chain(spec.terminal.map(|_| SIGWINCH));
    let mut monitor = TaskMonitor {
        lines: [(); 2].map(|()| LineMerger::new(tasks.size(), display.label, !display.unbuffered)),
        tasks,
        display,
        unprinted: Default::default(),
        signals: SignalDelivery::with_pipe(read, write, WithRawSiginfo, handled)?,
        has_terminal: spec.terminal.is_some(),
        raw_mode: None,
        is_session: spec.session.is_some(),
        is_in_job: runs_in(job),
        interrupted_at: None,
        has_input: spec.input != TaskInput::None,
        is_stopping: false,
        last_failure: String::new(),
    };
    let status = monitor.run()?;
    let outcome = monitor.tasks.outcome();
    drop(monitor);
    match outcome.has_timed_out {
        true => {
            print::note("the tasks were ended at their time limit");
            Ok((status.max(status::FAILURE), outcome))
        }
        false => Ok((status, outcome)),
    }
}

fn broadcast_of(info: &libc::siginfo_t) -> Option<Broadcast> {
    // SAFETY: a signal that was queued has a value.
    let value = (info.si_code == libc::SI_QUEUE).then(|| unsafe { info.si_value() })?;
    Broadcast::from_value(value.sival_ptr.addr())
}

impl TaskMonitor {
    fn run(&mut self) -> CommandResult {
        loop {
            if let Some(status) = self.forward_signals() {
                return Ok(status);
            }
            // No event is fetched while earlier output is unprinted, which makes the tasks wait for
            // a slow reader.
            while self.print()? {
                match self.tasks.poll_event()? {
                    Some(event) => self.show(event),
                    None if self.tasks.is_over() => return Ok(self.tasks.exit_status()),
                    None => break,
                }
            }
            self.pass_input()?;
            self.sleep();
        }
    }

    /// Returns the status to leave with, if the user will wait no longer.
    fn forward_signals(&mut self) -> Option<u8> {
        for info in self.signals.pending() {
            let signal = info.si_signo;
            if signal == SIGWINCH {
                self.tasks.resize(terminal::size());
                continue;
            }
            let last =
                if signal == SIGINT { self.interrupted_at.replace(Instant::now()) } else { None };
            if last.is_some_and(|at| at.elapsed() < SECOND_INTERRUPT_WINDOW) {
                return Some(status::for_signal(signal));
            }
            match broadcast_of(&info).filter(|_| self.is_in_job) {
                None => self.tasks.signal(Signal(signal as u8)),
                Some(Broadcast::ToJob) => {}
                Some(Broadcast::EndOfMember) => self.tasks.terminate(),
            }
        }
        None
    }

    /// Prints what fits, and returns whether nothing is left.
    fn print(&mut self) -> Result<bool> {
        for (stream, bytes) in [Stream::Stdout, Stream::Stderr].into_iter().zip(&mut self.unprinted)
        {
            bytes.drain(..write_some(stream, bytes)?);
        }
        Ok(self.unprinted.iter().all(Vec::is_empty))
    }

    fn show(&mut self, event: TaskEvent) {
        let verbose = self.display.verbose;
        if self.has_terminal
            && self.raw_mode.is_none()
            && matches!(event, TaskEvent::Started { .. })
        {
            self.raw_mode = RawMode::enter();
        }
        match event {
            TaskEvent::Output { rank, stream, bytes } => {
                self.lines[stream as usize].handle_output(
                    rank,
                    &bytes,
                    &mut self.unprinted[stream as usize],
                );
            }
            TaskEvent::Started { rank, pid } if verbose => {
                self.say(rank, format!("started as process {pid}"))
            }
            TaskEvent::Started { .. } => {}
            TaskEvent::Ended { rank, exit } => {
                self.flush(rank);
                // A lone task's exit code needs no message, as it becomes this process's own.
                let is_plain = self.is_session || (exit.code().is_some() && self.tasks.size() == 1);
                if verbose || !(exit == Exit::Code(0) || is_plain || self.is_stopping) {
                    self.say(rank, exit.to_string());
                }
            }
            TaskEvent::Failed { rank, cause } => {
                self.report_failure(rank, format!("could not start: {cause}"))
            }
            TaskEvent::Lost { rank, cause } => {
                self.report_failure(rank, format!("was lost: {cause}"))
            }
            TaskEvent::Stopping { rank, cause } => {
                self.is_stopping = true;
                self.note(format!("ending the other tasks, since task {rank} {cause}"));
            }
        }
    }

    fn flush(&mut self, rank: u32) {
        for (lines, merged) in self.lines.iter_mut().zip(&mut self.unprinted) {
            lines.handle_end(rank, merged);
        }
    }

    fn report_failure(&mut self, rank: u32, failure: String) {
        self.flush(rank);
        if self.display.verbose || failure != self.last_failure {
            self.last_failure.clone_from(&failure);
            self.say(rank, failure);
        }
    }

    fn say(&mut self, rank: u32, what: String) {
        let host = self.tasks.host_of(rank).unwrap_or_default();
        self.note(match self.is_session {
            true => format!("the session on {host} {what}"),
            false => format!("task {rank} on {host} {what}"),
        });
    }

    /// Queues a message behind the tasks' stderr, so that the two stay in order.
    fn note(&mut self, text: String) {
        let end = if self.raw_mode.is_some() { "\r\n" } else { "\n" };
        self.unprinted[Stream::Stderr as usize]
            .extend(format!("{}: {}{end}", print::program(), printable(text)).bytes());
    }

    fn input_interest(&self) -> Option<PollFd<'static>> {
        let is_wanted = self.has_input && self.tasks.wants_input() && !is_in_background();
        is_wanted.then(|| PollFd::from_borrowed_fd(stdin(), PollFlags::IN))
    }

    fn pass_input(&mut self) -> Result<()> {
        if self.input_interest().is_some_and(is_ready) {
            match read_some()? {
                None => self.has_input = !self.tasks.end_input(),
                Some(bytes) if bytes.is_empty() => {}
                Some(bytes) => {
                    self.tasks.write_input(&bytes);
                }
            }
        }
        Ok(())
    }

    fn sleep(&self) {
        let streams = [Stream::Stdout, Stream::Stderr].into_iter();
        let mut watched: Vec<_> =
            streams.filter(|&it| !self.unprinted[it as usize].is_empty()).map(room_in).collect();
        if watched.is_empty() {
            watched.push(PollFd::new(self.tasks.waker(), PollFlags::IN));
        }
        watched.push(PollFd::new(self.signals.get_read(), PollFlags::IN));
        watched.extend(self.input_interest());
        let pause = (self.has_input && is_in_background()).then_some(BACKGROUND_PAUSE);
        // The timers run only while events are fetched, so one that is due must not cause a busy loop.
        let timer = self.tasks.deadline().filter(|_| self.unprinted.iter().all(Vec::is_empty));
        let timer = timer.map(|at| at.saturating_duration_since(Instant::now()));
        let timeout =
            pause.into_iter().chain(timer).min().and_then(|it| Timespec::try_from(it).ok());
        // A handled signal makes `poll` fail, which is a wake-up like any other.
        let _ = rustix::event::poll(&mut watched, timeout.as_ref());
    }
}
