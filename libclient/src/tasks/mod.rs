//! Starting tasks in a running job, and leading them until the last has ended.
//!
//! The leader is this client: it reads each member's news, passes PMI's barriers on, and decides
//! when to stop. Every request is safe to repeat, and is repeated for as long as it takes, so the
//! tasks outlast any absence of the controller.

mod launch;
mod spec;
mod tally;

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use xce_model::fault::FaultKind;
use xce_model::limits::CHUNK_BYTES;
use xce_model::signal::Signal;
use xce_model::{JobRef, invalid};
use xce_protocol::message::{NewStep, Reply, Request, RunTasks, StepId, StepRequest, TaskInput};

pub use self::spec::{TASK_OPTIONS, TaskSpec};
use self::tally::Tally;
pub use self::tally::TaskEvent;
use crate::pending::expecting;
use crate::{Bell, Client, Error, Pending, Result};

/// How long to wait for the controller to hear that the slots are free. If it does not, it soon
/// finds that nobody attends them.
const FAREWELL_LIMIT: Duration = Duration::from_secs(2);

/// A request that is sent again until a controller answers it.
struct Insistence {
    request: RunTasks,
    answer: Pending<Reply>,
}

/// The tasks of one member.
struct Part {
    member: u32,
    host: String,
    ranks: Range<u32>,
    /// The news that has been had, and the request for more while any of its tasks runs.
    heard: u64,
    reading: Option<Insistence>,
}

/// A running set of tasks. Dropping it kills those that have not ended.
pub struct Tasks {
    line: Line,
    id: StepId,
    parts: Vec<Part>,
    tally: Tally,
    attending: Insistence,
    /// Signals, stops and barriers' releases that are on their way.
    telling: Vec<Insistence>,
    has_told_to_stop: bool,
    signals: u64,
    barriers: u32,
    input: TaskInput,
    input_sent: u64,
    writing: Vec<Insistence>,
}

struct Line {
    client: Client,
    bell: Bell,
}

impl Line {
    fn send(&self, request: RunTasks) -> Insistence {
        let answer = self.client.request(Request::RunTasks(request.clone()), Some);
        Insistence { request, answer: answer.ringing(&self.bell) }
    }

    fn take(&self, open: &mut Insistence) -> Option<Result<Reply>> {
        match open.answer.try_take()? {
            Err(error) if matches!(error, Error::Unreachable(_)) || error.is(FaultKind::Again) => {
                *open = self.send(open.request.clone());
                None
            }
            answer => Some(answer),
        }
    }
}

impl Client {
    /// Waits for the slots, and has the tasks started with this process's variables. Only the job's
    /// owner may. The tasks need [`Tasks::poll_event`] or [`Tasks::next_event`] to be called.
    pub fn run_tasks(&self, job: JobRef, spec: &TaskSpec) -> Result<Tasks> {
        let (program, line) =
            (Arc::new(spec.program()?), Line { client: self.clone(), bell: Bell::new()? });
        let request = RunTasks::Reserve(NewStep {
            job,
            key: xce_system::random_id(),
            shape: spec.shape.clone(),
        });
        let plan = self
            .request(Request::RunTasks(request), expecting!(Reply::TaskSet(plan) => plan))
            .wait()?;

        let size = plan.shares.iter().map(|share| share.tasks.len() as u32).sum();
        let mut tasks = Tasks {
            attending: line.send(RunTasks::Attend(plan.id)),
            line,
            id: plan.id,
            parts: Vec::new(),
            tally: Tally::new(size, spec.keep_going),
            telling: Vec::new(),
            has_told_to_stop: false,
            signals: 0,
            barriers: 0,
            input: spec.input,
            input_sent: 0,
            writing: Vec::new(),
        };
        if let TaskInput::Rank(rank) = spec.input
            && rank >= size
        {
            return Err(invalid!("--stdin: there is no rank {rank} among {size} task(s)").into());
        }
        for (launch, share) in launch::launches(&plan.shares, &program, spec.shape.sharing)
            .into_iter()
            .zip(plan.shares)
        {
            let ranks = launch.first_rank..launch.first_rank + share.tasks.len() as u32;
            let reading = Some(tasks.errand(share.member, StepRequest::Launch(launch.into())));
            tasks.parts.push(Part {
                member: share.member,
                host: share.host,
                ranks,
                heard: 0,
                reading,
            });
        }
        Ok(tasks)
    }
}

impl Tasks {
    pub fn id(&self) -> StepId {
        self.id
    }

    pub fn size(&self) -> u32 {
        self.parts.last().map_or(0, |part| part.ranks.end)
    }

    pub fn host_of(&self, rank: u32) -> Option<&str> {
        let part = self.parts.get(self.parts.partition_point(|part| part.ranks.end <= rank))?;
        Some(&part.host)
    }

    /// It becomes readable when [`Self::poll_event`] has more to do.
    pub fn bell(&self) -> &Bell {
        &self.line.bell
    }

    /// Every task has ended, and every event has been taken.
    pub fn is_over(&self) -> bool {
        self.tally.is_over() && self.tally.events.is_empty()
    }

    /// The worst so far, as a shell reports it. What stopping did to the other tasks is left out.
    pub fn exit_status(&self) -> u8 {
        self.tally.status()
    }

    /// Never blocks. Call it until it gives `None`, before waiting for the bell.
    pub fn poll_event(&mut self) -> Result<Option<TaskEvent>> {
        if self.tally.events.is_empty() {
            self.advance()?;
        }
        Ok(self.tally.events.pop_front())
    }

    /// `None` once it [is over](Self::is_over), or when the time is up.
    pub fn next_event(&mut self, timeout: Option<Duration>) -> Result<Option<TaskEvent>> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        loop {
            let (event, left) = (
                self.poll_event()?,
                deadline.map(|at| at.saturating_duration_since(Instant::now())),
            );
            if event.is_some() || self.is_over() || left == Some(Duration::ZERO) {
                return Ok(event);
            }
            self.line.bell.wait(left);
        }
    }

    /// To each task's process group.
    pub fn signal(&mut self, signal: Signal) {
        self.signals += 1;
        self.tell_all(&StepRequest::Signal { serial: self.signals, signal });
    }

    /// TERM, and KILL after the grace period. Their ends still come as events.
    pub fn stop(&mut self) {
        self.tally.is_stopping = true;
        if !std::mem::replace(&mut self.has_told_to_stop, true) {
            self.tell_all(&StepRequest::Stop);
        }
    }

    /// Whether the tasks have taken all input so far. Polling for events is what finds that out.
    pub fn wants_input(&self) -> bool {
        self.writing.is_empty()
    }

    /// Returns how many of the bytes it takes, which is none unless it [wants](Self::wants_input)
    /// them. Input that no task reads is dropped.
    pub fn write_input(&mut self, bytes: &[u8]) -> usize {
        let bytes = &bytes[..if self.wants_input() { bytes.len().min(CHUNK_BYTES) } else { 0 }];
        if !bytes.is_empty() {
            self.tell_readers(&StepRequest::Input { offset: self.input_sent, bytes: bytes.into() });
            self.input_sent += bytes.len() as u64;
        }
        bytes.len()
    }

    /// Says whether it was done, which likewise must wait until input is wanted.
    pub fn end_input(&mut self) -> bool {
        self.wants_input().then(|| self.tell_readers(&StepRequest::EndInput)).is_some()
    }

    fn errand(&self, member: u32, errand: StepRequest) -> Insistence {
        self.line.send(RunTasks::Forward { set: self.id, member, errand })
    }

    fn to_running(&self, is_for: impl Fn(u32) -> bool, errand: &StepRequest) -> Vec<Insistence> {
        let parts =
            self.parts.iter().filter(|part| self.tally.running(part.ranks.clone()).any(&is_for));
        parts.map(|part| self.errand(part.member, errand.clone())).collect()
    }

    fn tell_all(&mut self, errand: &StepRequest) {
        self.telling.extend(self.to_running(|_| true, errand));
    }

    fn tell_readers(&mut self, errand: &StepRequest) {
        self.writing = self.to_running(|rank| self.input.reaches(rank), errand);
    }

    fn advance(&mut self) -> Result<()> {
        self.line.bell.clear();
        // Whatever refuses this refuses the reads too.
        self.line.take(&mut self.attending);
        for list in [&mut self.telling, &mut self.writing] {
            let mut failure = None;
            list.retain_mut(|open| match self.line.take(open) {
                None => true,
                // If the member is gone, its read says so.
                Some(Ok(_) | Err(Error::Refused(_))) => false,
                Some(Err(error)) => {
                    failure = Some(error);
                    false
                }
            });
            failure.map_or(Ok(()), Err)?;
        }
        (0..self.parts.len()).try_for_each(|position| self.hear(position))?;
        if let Some(puts) = self.tally.poll_release(self.parts.len()) {
            self.tell_all(&StepRequest::Release { round: self.barriers, puts: puts.into() });
            self.barriers += 1;
        }
        if self.tally.is_stopping {
            self.stop();
        }
        Ok(())
    }

    fn hear(&mut self, position: usize) -> Result<()> {
        let part = &mut self.parts[position];
        let Some(answer) = part.reading.as_mut().and_then(|open| self.line.take(open)) else {
            return Ok(());
        };
        part.reading = None;
        match answer {
            Ok(Reply::Tasks(news)) => {
                part.heard += news.len() as u64;
                news.into_iter().for_each(|news| self.tally.handle_news(news));
            }
            Err(Error::Refused(fault)) if fault.kind == FaultKind::Conflict => {
                for rank in Vec::from_iter(self.tally.running(part.ranks.clone())) {
                    self.tally.handle_loss(rank, &fault.text);
                }
            }
            Ok(_) => return Err(Error::unfitting_answer()),
            Err(error) => return Err(error),
        }
        if self.tally.running(part.ranks.clone()).next().is_some() {
            let (member, from) = (part.member, part.heard);
            self.parts[position].reading = Some(self.errand(member, StepRequest::Read { from }));
        }
        Ok(())
    }
}

impl Drop for Tasks {
    fn drop(&mut self) {
        self.line.send(RunTasks::Finish(self.id)).answer.wait_timeout(FAREWELL_LIMIT);
    }
}
