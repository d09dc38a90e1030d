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
}

impl<'a> OutputRelay<'a> {
    pub fn new(job: &'a AttachedJob, spooled: [bool; 2]) -> Self {
        let position = OutputPosition::in_spool(job.id.into(), spooled);
        let mut output = Self { job, position, phase: OutputPhase::Over, printed: 0, total: None };
        if spooled.contains(&true) {
            output.phase = output.read();
        }
        output
    }

    pub fn expect(&mut self, total: u64) {
        self.total = Some((total, Instant::now()));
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
            _ => self.total.is_some_and(|(total, _)| self.printed >= total),
        }
    }

    pub fn interest(&self) -> Option<PollFd<'static>> {
        let OutputPhase::Printing { stream, .. } = self.phase else { return None };
        Some(room_in(stream))
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let OutputPhase::Pausing(until) = self.phase { Some(until) } else { None }
    }

    /// Does all that can be done without blocking, up to asking for the next chunk.
    pub fn advance(&mut self) -> Result<()> {
        self.take_answer()?;
        if let OutputPhase::Printing { stream, bytes, printed } = &mut self.phase {
            let written = write_some(*stream, &bytes[*printed..])?;
            *printed += written;
            self.printed += written as u64;
            if *printed == bytes.len() {
                self.phase = self.read();
            }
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
