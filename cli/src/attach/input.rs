//! Passing standard input and the terminal's size on to an attached job.

use std::io::IsTerminal;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags};
use rustix::stdio::stdin;
use xce_model::fault::FaultKind;
use xce_protocol::message::InputData;
use xceclient::{HOST_AWAY_PAUSE, Pending};

use super::job::AttachedJob;
use crate::stdio::{is_ready, read_some};
use crate::terminal::{self, BACKGROUND_PAUSE, RawMode};

enum InputPhase {
    /// A job with a terminal has yet to start. Until it does, Ctrl-C must still cancel it.
    Starting(Pending<()>),
    Reading,
    Sending(InputData, Pending<()>),
    /// Waiting until the time, and then sending the data again if there is any.
    Pausing(Instant, Option<InputData>),
    Over,
}

pub struct InputRelay<'a> {
    job: &'a AttachedJob,
    phase: InputPhase,
    bytes_read: u64,
    resizing: Option<Pending<()>>,
    raw_mode: Option<RawMode>,
}

impl<'a> InputRelay<'a> {
    pub fn new(job: &'a AttachedJob, has_pty: bool) -> Self {
        let mut input =
            Self { job, phase: InputPhase::Reading, bytes_read: 0, resizing: None, raw_mode: None };
        if has_pty && stdin().is_terminal() {
            // The controller answers any input only once the job has started, so this detects the
            // start.
            input.phase = InputPhase::Starting(input.request(InputData::Resize(terminal::size())));
        }
        input
    }

    pub fn resize(&mut self) {
        self.resizing = Some(self.request(InputData::Resize(terminal::size())));
    }

    /// Whether the job was sent input that nobody can type again.
    pub fn has_sent_data(&self) -> bool {
        self.bytes_read > 0 && !stdin().is_terminal()
    }

    pub fn stop(&mut self) {
        self.phase = InputPhase::Over;
    }

    pub fn interest(&self) -> Option<PollFd<'static>> {
        matches!(self.phase, InputPhase::Reading).then(more_input)
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let InputPhase::Pausing(until, _) = self.phase { Some(until) } else { None }
    }

    pub fn advance(&mut self) -> anyhow::Result<()> {
        self.phase = match std::mem::replace(&mut self.phase, InputPhase::Over) {
            InputPhase::Starting(mut started) => match started.try_take() {
                None => InputPhase::Starting(started),
                Some(_) => {
                    self.raw_mode = RawMode::enter();
                    InputPhase::Reading
                }
            },
            InputPhase::Reading if is_ready(more_input()) => self.read()?,
            InputPhase::Sending(data, mut taken) => match taken.try_take() {
                None => InputPhase::Sending(data, taken),
                Some(Ok(())) if data != InputData::End => InputPhase::Reading,
                // What an attempt did not take, and the end of input, are for the next one.
                Some(Err(error)) if error.is(FaultKind::HostAway) || error.is(FaultKind::Again) => {
                    InputPhase::Pausing(Instant::now() + HOST_AWAY_PAUSE, Some(data))
                }
                // The job takes no more input. The report of its end will say why.
                Some(_) => InputPhase::Over,
            },
            InputPhase::Pausing(until, unsent) if until <= Instant::now() => {
                unsent.map_or(InputPhase::Reading, |data| self.send(data))
            }
            unchanged => unchanged,
        };
        Ok(())
    }

    fn read(&mut self) -> anyhow::Result<InputPhase> {
        if terminal::is_in_background() {
            return Ok(InputPhase::Pausing(Instant::now() + BACKGROUND_PAUSE, None));
        }
        Ok(match read_some()? {
            None => self.send(InputData::End),
            Some(bytes) if bytes.is_empty() => InputPhase::Reading,
            Some(bytes) => {
                let offset = self.bytes_read;
                self.bytes_read += bytes.len() as u64;
                self.send(InputData::Bytes { offset, bytes: bytes.into() })
            }
        })
    }

    fn send(&self, data: InputData) -> InputPhase {
        InputPhase::Sending(data.clone(), self.request(data))
    }

    fn request(&self, data: InputData) -> Pending<()> {
        self.job.client.input(self.job.id, data).waking(&self.job.waker)
    }
}

fn more_input() -> PollFd<'static> {
    PollFd::from_borrowed_fd(stdin(), PollFlags::IN)
}
