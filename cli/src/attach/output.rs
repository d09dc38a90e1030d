//! Printing an attached job's output, no faster than it is read here.

use std::time::{Duration, Instant};

use anyhow::Result;
use bstr::BString;
use rustix::event::PollFd;
use xce_model::fault::FaultKind;
use xce_model::job::JobDetail;
use xce_protocol::message::{self, Stream};
use xceclient::{HOST_AWAY_PAUSE, OutputPosition, OutputProgress, Pending};

use super::job::AttachedJob;
use crate::stdio::{room_in, write_some};

/// How long the last output of an ended job is waited for while its worker is not connected.
const LAST_OUTPUT_TIMEOUT: Duration = Duration::from_secs(30);
/// How often a client that waits for its own reader shows the worker that it still wants the spools
/// of an ended job.
const REMINDER_INTERVAL: Duration = Duration::from_secs(2);
/// How long a client that leaves early waits for the worker to free the spools.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(1);

enum OutputPhase {
    Reading(Pending<Option<message::OutputChunk>>),
    Printing {
        stream: Stream,
        bytes: BString,
        printed: usize,
    },
    /// The worker is away, so the job may have moved on to another attempt.
    Locating(Pending<JobDetail>),
    Pausing(Instant),
    Over,
}

pub struct OutputRelay<'a> {
    job: &'a AttachedJob,
    position: OutputPosition,
    phase: OutputPhase,
    printed: u64,
    /// The bytes that the job wrote in all, and when that became known, which is once the job has
    /// ended.
    total: Option<(u64, Instant)>,
    /// An earlier attempt may have been lost with its host. What was printed of that attempt is
    /// then missing from the total.
    has_run_again: bool,
    /// The last read that was sent early, as a sign of life, and when it was sent. Its answer is used
    /// next, since the worker counts that chunk as delivered.
    reminder: Option<(Pending<Option<message::OutputChunk>>, Instant)>,
}

impl<'a> OutputRelay<'a> {
    pub fn new(job: &'a AttachedJob, spooled: [bool; 2]) -> Self {
        let position = OutputPosition::in_spool(job.id.into(), spooled);
        let mut output = Self {
            job,
            position,
            phase: OutputPhase::Over,
            printed: 0,
            total: None,
            has_run_again: false,
            reminder: None,
        };
        if spooled.contains(&true) {
            output.phase = output.read();
        }
        output
    }

    pub fn expect(&mut self, total: u64, attempts: u32) {
        self.total = Some((total, Instant::now()));
        self.has_run_again = attempts > 1;
    }

    /// How many bytes the job is known to have written that its worker no longer had.
    pub fn missing(&self) -> u64 {
        let total = self.total.filter(|_| matches!(self.phase, OutputPhase::Over));
        total.map_or(0, |(total, _)| total.saturating_sub(self.printed))
    }

    /// Lets the worker free what has not been printed, by reading from beyond any end.
    pub fn discard_rest(&self) {
        if !self.is_complete() && self.has_begun() {
            let beyond = self.position.at(u64::MAX, false);
            self.job.client.read_output(&beyond).wait_timeout(DISCARD_TIMEOUT);
        }
    }

    pub fn has_begun(&self) -> bool {
        self.printed > 0
    }

    pub fn is_stalled(&self) -> bool {
        !matches!(self.phase, OutputPhase::Reading(_))
    }

    /// Whether all output has been printed. Comparing with the total spares the round trips that
    /// would find the end.
    pub fn is_complete(&self) -> bool {
        match self.phase {
            OutputPhase::Over => true,
            OutputPhase::Printing { .. } => false,
            _ => self.has_printed_total() && !self.has_run_again,
        }
    }

    fn has_printed_total(&self) -> bool {
        self.total.is_some_and(|(total, _)| self.printed >= total)
    }

    pub fn interest(&self) -> Option<PollFd<'static>> {
        let OutputPhase::Printing { stream, .. } = self.phase else { return None };
        Some(room_in(stream))
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let OutputPhase::Pausing(until) = self.phase { Some(until) } else { self.remind_at() }
    }

    fn remind_at(&self) -> Option<Instant> {
        let is_printing = matches!(self.phase, OutputPhase::Printing { .. });
        let (_, ended_at) = self.total.filter(|_| is_printing)?;
        Some(self.reminder.as_ref().map_or(ended_at, |(_, sent_at)| *sent_at) + REMINDER_INTERVAL)
    }

    /// Does all that can be done without blocking, up to asking for the next chunk.
    pub fn advance(&mut self) -> Result<()> {
        self.take_answer()?;
        if let OutputPhase::Printing { stream, bytes, printed } = &mut self.phase {
            let written = write_some(*stream, &bytes[*printed..])?;
            *printed += written;
            self.printed += written as u64;
            if *printed == bytes.len() {
                self.phase = match self.reminder.take() {
                    Some((read, _)) => OutputPhase::Reading(read.waking(&self.job.waker)),
                    None => self.read(),
                };
            }
        }
        if self.remind_at().is_some_and(|due| due <= Instant::now()) {
            self.reminder = Some((self.job.client.read_output(&self.position), Instant::now()));
        }
        Ok(())
    }

    fn take_answer(&mut self) -> Result<()> {
        self.phase = match &mut self.phase {
            OutputPhase::Reading(read) => match read.try_take() {
                None => return Ok(()),
                Some(Ok(answer)) => match self.position.advance(answer) {
                    OutputProgress::Bytes(stream, bytes) => {
                        OutputPhase::Printing { stream, bytes, printed: 0 }
                    }
                    OutputProgress::More => self.read(),
                    OutputProgress::End => OutputPhase::Over,
                },
                Some(Err(error)) if error.is(FaultKind::HostAway) && self.can_wait_for_host() => {
                    OutputPhase::Locating(
                        self.job.client.job(self.job.id.into()).waking(&self.job.waker),
                    )
                }
                Some(Err(error)) => return Err(anyhow::Error::new(error).context("output is lost")),
            },
            OutputPhase::Locating(job) => match job.try_take().transpose()? {
                None => return Ok(()),
                Some(job) if self.position.skip_to(job.info.attempt) => self.read(),
                Some(_) if self.has_printed_total() => OutputPhase::Over,
                Some(_) => OutputPhase::Pausing(Instant::now() + HOST_AWAY_PAUSE),
            },
            OutputPhase::Pausing(until) if *until <= Instant::now() => self.read(),
            _ => return Ok(()),
        };
        Ok(())
    }

    fn can_wait_for_host(&self) -> bool {
        self.total.is_none_or(|(_, ended_at)| ended_at.elapsed() < LAST_OUTPUT_TIMEOUT)
    }

    fn read(&self) -> OutputPhase {
        OutputPhase::Reading(self.job.client.read_output(&self.position).waking(&self.job.waker))
    }
}
