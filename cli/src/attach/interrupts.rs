//! Turning the signals that this process gets into actions on the attached job.
//!
//! The first Ctrl-C goes to the job if it runs, and cancels it if it does not. A second, SIGTERM
//! or SIGHUP cancels it. A signal after that leaves without waiting for the end.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::Result;
use libc::{SIGHUP, SIGINT, SIGTERM, SIGWINCH};
use rustix::event::{PollFd, PollFlags};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;
use xce_model::job::{Controlled, JobState};
use xce_model::signal::Signal;
use xce_protocol::message::JobVerb;
use xceclient::Pending;

use super::job::AttachedJob;
use crate::terminal::is_ignored;

/// How long to wait for a last cancellation. If it does not get through, the controller cancels the
/// job when it finds nobody waiting.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(2);

pub enum SignalAction {
    Resized,
    Leave,
}

pub struct Interrupts<'a> {
    job: &'a AttachedJob,
    signals: SignalDelivery<UnixStream, SignalOnly>,
    /// Signals that have arrived and have not been acted on.
    arrived: Vec<i32>,
    forwarding: Option<Pending<Controlled>>,
    cancelling: Option<Pending<Controlled>>,
    cancelled_by: Option<i32>,
}

impl<'a> Interrupts<'a> {
    pub fn new(job: &'a AttachedJob, has_pty: bool) -> Result<Self> {
        let optional = [(!is_ignored(SIGHUP)).then_some(SIGHUP), has_pty.then_some(SIGWINCH)];
        let handled = [SIGINT, SIGTERM].into_iter().chain(optional.into_iter().flatten());
        let (read, write) = UnixStream::pair()?;
        let signals = SignalDelivery::with_pipe(read, write, SignalOnly, handled)?;
        let arrived = Vec::new();
        Ok(Self { job, signals, arrived, forwarding: None, cancelling: None, cancelled_by: None })
    }

    pub fn interest(&self) -> PollFd<'_> {
        PollFd::new(self.signals.get_read(), PollFlags::IN)
    }

    pub fn cancelled_by(&self) -> Option<i32> {
        self.cancelled_by
    }

    /// Acts on the signals that have arrived. Call it until it returns `None`.
    pub fn advance(&mut self, has_ended: bool) -> Result<Option<SignalAction>> {
        let forwarded = self.forwarding.as_mut().and_then(Pending::try_take).transpose()?;
        if forwarded.is_some_and(|answer| answer.affected == 0) && self.cancelled_by.is_none() {
            self.cancel(SIGINT);
        }
        self.arrived.extend(self.signals.pending());
        while let Some(signal) = self.arrived.pop() {
            if signal == SIGWINCH {
                return Ok(Some(SignalAction::Resized));
            } else if has_ended || self.cancelled_by.is_some() {
                self.cancelled_by.get_or_insert(signal);
                return Ok(Some(SignalAction::Leave));
            } else if signal == SIGINT && self.forwarding.is_none() {
                let verb = JobVerb::Signal { signal: Signal(SIGINT as u8), main_only: false };
                self.forwarding = Some(self.control(verb, vec![JobState::Running]));
            } else {
                self.cancel(signal);
            }
        }
        Ok(None)
    }

    /// Cancels the job because this process cannot go on, such as when nobody reads its output any
    /// more.
    pub fn cancel_and_leave(&mut self) {
        self.control(JobVerb::Cancel, Vec::new()).wait_timeout(CANCEL_TIMEOUT);
    }

    fn cancel(&mut self, signal: i32) {
        self.cancelled_by = Some(signal);
        self.cancelling = Some(self.control(JobVerb::Cancel, Vec::new()));
    }

    fn control(&self, verb: JobVerb, only_states: Vec<JobState>) -> Pending<Controlled> {
        self.job.client.control(verb, vec![self.job.id.into()], only_states).waking(&self.job.waker)
    }
}
