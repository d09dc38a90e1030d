//! Staying attached to a job, so that it behaves like a local command: `xcectl run` and `srun`.
//!
//! One thread polls for answers, signals, input and room for output, so that none of them can
//! hold up another.

mod input;
mod interrupts;
mod job;
mod output;

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rustix::event::{PollFd, PollFlags, Timespec};
use xce_model::JobId;
use xce_model::job::paths::{Destination, ElementPaths};
use xce_model::job::{Attach, Ending, Exit, Explanation, JobInfo, JobOption, JobSpec, JobState};
use xceclient::{Client, Pending, Waker};

use self::input::InputRelay;
use self::interrupts::{Interrupts, SignalAction};
use self::job::AttachedJob;
use self::output::OutputRelay;
use crate::print::{self, ClosedPipe};
use crate::{CommandResult, format, replies, status, terminal};

/// How long a job may wait before its reason is shown.
pub(crate) const EXPLAIN_AFTER: Duration = Duration::from_millis(1500);

/// Submits the job, relays its input, output and signals until it ends, and returns its exit
/// status.
pub fn run(client: Client, mut spec: JobSpec, pty: bool) -> CommandResult {
    let attach = if pty { Attach::Pty(terminal::size()) } else { Attach::Pipes };
    spec.options.set(JobOption::Attach(attach));
    let paths = ElementPaths { spec: &spec, user: "", job: JobId(0), index: 0, host: "" };
    let spooled = [paths.stdout(), paths.stderr()].map(|to| to == Destination::Client);

    let is_function = spec.options.function().is_some();
    let waker = Waker::new()?;
    let id = replies::submitted_id(&client.submit(vec![spec]).wait()?)?;
    // Exiting closes the connection sooner than waiting for its thread to.
    let job = std::mem::ManuallyDrop::new(AttachedJob { client, waker, id });
    // Until there is an id a signal just ends this process, and the controller cancels the
    // job when it finds that nobody waits for it.
    let session = Session {
        end: job.client.ended(id.into()).waking(&job.waker),
        output: OutputRelay::new(&job, spooled),
        input: InputRelay::new(&job, pty),
        interrupts: Interrupts::new(&job, pty)?,
        explain_at: Some(Instant::now() + EXPLAIN_AFTER),
        explanation: None,
    };
    let status = session.run(&job)?;
    if is_function {
        replies::print_results(&job.client, id.into(), false)?;
    }
    Ok(status)
}

struct Session<'a> {
    /// The wait for the job's end. It stays open throughout, which tells the controller that this
    /// client is alive.
    end: Pending<JobInfo>,
    output: OutputRelay<'a>,
    input: InputRelay<'a>,
    interrupts: Interrupts<'a>,
    explain_at: Option<Instant>,
    explanation: Option<Pending<(JobState, Explanation)>>,
}

impl Session<'_> {
    fn run(mut self, job: &AttachedJob) -> CommandResult {
        let followed = self.follow(job);
        if followed.as_ref().is_err_and(|error| !error.is::<xceclient::Error>()) {
            self.interrupts.cancel_and_leave();
        }
        if !followed.as_ref().is_err_and(|error| error.is::<xceclient::Error>()) {
            self.output.discard_rest();
        }
        let (cancelled_by, missing) = (self.interrupts.cancelled_by(), self.output.missing());
        let had_input = self.input.has_sent_data();
        // The terminal must be back to normal before anything is said.
        drop(self);
        let ended = match followed {
            Ok(Some(ended)) => ended,
            Ok(None) => return Ok(cancelled_by.map_or(status::OWN_FAILURE, status::for_signal)),
            Err(error) if error.is::<ClosedPipe>() => return Err(error),
            Err(error) => return Err(error.context(format!("job {}", job.id))),
        };
        if !needs_no_message(&ended) {
            print::note(format::ending(&ended));
        }
        if missing > 0 && cancelled_by.is_none() {
            bail!("job {}: output is lost: at least {missing} bytes never arrived", job.id);
        }
        if had_input && ended.state == JobState::Done && has_run_twice(job, &ended)? {
            bail!(
                "job {}: input is lost: the job ran again without what an earlier attempt had taken; let the command open its input itself",
                job.id
            );
        }
        Ok(exit_status(ended.state, ended.exit, cancelled_by))
    }

    /// Runs until the job has ended and its output is printed. Returns `None` if the user would not
    /// wait.
    fn follow(&mut self, job: &AttachedJob) -> Result<Option<JobInfo>> {
        let mut ended = None;
        loop {
            if let Some(answer) = self.end.try_take() {
                let info = ended.insert(answer?);
                self.output.expect(info.spooled, info.attempt);
                self.input.stop();
            }
            while let Some(action) = self.interrupts.advance(ended.is_some())? {
                match action {
                    SignalAction::Resized => self.input.resize(),
                    SignalAction::Leave => return Ok(None),
                }
            }
            self.output.advance()?;
            let should_leave = self.interrupts.cancelled_by().is_some() && self.output.is_stalled();
            if ended.is_some() && (self.output.is_complete() || should_leave) {
                return Ok(ended);
            }
            self.input.advance()?;
            self.explain(job);
            self.sleep(job);
        }
    }

    fn explain(&mut self, job: &AttachedJob) {
        if self.explain_at.take_if(|at| *at <= Instant::now()).is_some() && !self.output.has_begun()
        {
            self.explanation = Some(job.client.why(job.id.into()).waking(&job.waker));
        }
        if let Some(Ok((JobState::Pending | JobState::Held, why))) =
            self.explanation.as_mut().and_then(Pending::try_take)
        {
            print::note(format_args!("job {} is waiting: {}", job.id, format::explanation(&why)));
        }
    }

    fn sleep(&mut self, job: &AttachedJob) {
        let deadlines = [self.explain_at, self.output.deadline(), self.input.deadline()];
        let timeout =
            deadlines.into_iter().flatten().min().and_then(|at| {
                Timespec::try_from(at.saturating_duration_since(Instant::now())).ok()
            });
        let always = [PollFd::new(&job.waker, PollFlags::IN), self.interrupts.interest()];
        let mut watched = Vec::from(always);
        watched.extend(self.output.interest().into_iter().chain(self.input.interest()));
        // A handled signal makes `poll` fail, which is a wake-up like any other.
        let _ = rustix::event::poll(&mut watched, timeout.as_ref());
        job.waker.clear();
    }
}

/// Whether the job's command, and not only its pre-exec, ran in an attempt before the last.
fn has_run_twice(job: &AttachedJob, ended: &JobInfo) -> Result<bool> {
    if ended.attempt <= 1 {
        return Ok(false);
    }
    let attempts = job.client.job(job.id.into()).wait()?.attempts;
    let earlier = attempts.iter().filter(|attempt| attempt.number < ended.attempt);
    let mut outcomes = earlier.filter_map(|attempt| attempt.outcome.as_ref());
    Ok(outcomes.any(|outcome| outcome.exit.is_some() || outcome.ending == Ending::ShepherdDied))
}

/// Whether the job ended in a way that a shell would not remark on either: with an exit code, or on
/// Ctrl-C.
fn needs_no_message(job: &JobInfo) -> bool {
    let by_ctrl_c =
        job.exit.and_then(Exit::signal).is_some_and(|by| i32::from(by.0) == libc::SIGINT);
    match job.reason.as_ref().map(|reason| reason.code.as_str()) {
        Some("exit") => true,
        Some("signal") => by_ctrl_c,
        _ => job.state == JobState::Done,
    }
}

fn exit_status(state: JobState, exit: Option<Exit>, cancelled_by: Option<i32>) -> u8 {
    match (state, cancelled_by) {
        (JobState::Done, _) => status::SUCCESS,
        (JobState::Cancelled, Some(signal)) => status::for_signal(signal),
        _ => exit.map(Exit::shell_status).filter(|&code| code != 0).unwrap_or(status::OWN_FAILURE),
    }
}

#[cfg(test)]
mod tests {
    use xce_model::signal::Signal;

    use super::*;

    #[test]
    fn only_a_job_that_is_done_exits_0() {
        use JobState::{Cancelled, Done, Failed};
        for (state, exit, cancelled_by, status) in [
            (Done, Some(Exit::Code(0)), Some(libc::SIGTERM), 0),
            (Failed, Some(Exit::Code(7)), None, 7),
            (Failed, Some(Exit::Signal(Signal(9))), None, 137),
            (Failed, Some(Exit::Code(0)), None, 125),
            (Failed, None, None, 125),
            (Cancelled, Some(Exit::Code(0)), None, 125),
            (Cancelled, None, Some(libc::SIGINT), 130),
        ] {
            assert_eq!(exit_status(state, exit, cancelled_by), status, "{state} {exit:?}");
        }
    }
}
