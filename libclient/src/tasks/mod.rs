//! Starting a step's tasks in a running job, and coordinating them until the last has ended.
//!
//! This client is the coordinator: it reads each member's reports, passes PMI's barriers on, and
//! decides when to stop. Every request is safe to repeat, and is repeated for as long as it takes,
//! so the tasks outlast any absence of the controller.

mod launch;
mod rendezvous;
mod spec;
mod tracker;

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use xce_model::fault::FaultKind;
use xce_model::job::{StepOutcome, Terminal};
use xce_model::limits::CHUNK_BYTES;
use xce_model::signal::Signal;
use xce_model::{Invalid, JobRef, invalid};
use xce_protocol::message::{
    NewStep, Reply, Request, RunTasks, StepId, StepPlacement, StepRequest, TaskInput,
};

pub use self::spec::{TASK_OPTIONS, TaskSpec};
pub use self::tracker::TaskEvent;
use self::tracker::TaskTracker;
use crate::pending_answer::expecting;
use crate::{Client, Error, Pending, Result, Waker};

/// How long to wait for the controller to hear that the slots are free. If the message is lost, the
/// controller soon finds that no client attends the step.
const FINISH_TIMEOUT: Duration = Duration::from_secs(2);

/// A request that is sent again until a controller answers it.
struct RetriedRequest {
    request: RunTasks,
    answer: Pending<Reply>,
}

/// The tasks of one member.
struct MemberTasks {
    member: u32,
    host: String,
    ranks: Range<u32>,
    /// How many of the member's reports have been received.
    reports_received: u64,
    /// The request for more reports, while any of the member's tasks runs.
    reading: Option<RetriedRequest>,
}

/// The running tasks of one step. Dropping this handle kills those that have not ended.
pub struct Tasks {
    sender: StepSender,
    id: StepId,
    parts: Vec<MemberTasks>,
    tracker: TaskTracker,
    /// An open request that tells the controller that this client is alive.
    attending: RetriedRequest,
    /// Signals, stops and barriers' releases that are on their way.
    commands: Vec<RetriedRequest>,
    has_sent_stop: bool,
    signals: u64,
    barriers: u32,
    input: TaskInput,
    input_sent: u64,
    writing: Vec<RetriedRequest>,
    /// When the step's time limit is reached, and when the tasks that outlast the first are killed.
    stop_at: Option<Instant>,
    kill_at: Option<Instant>,
    wait_after_first: Option<Duration>,
}

/// Sends a step's requests, and repeats those that no controller answered.
struct StepSender {
    client: Client,
    waker: Waker,
}

impl StepSender {
    fn send(&self, request: RunTasks) -> RetriedRequest {
        let answer = self.client.request(Request::RunTasks(request.clone()), Some);
        RetriedRequest { request, answer: answer.waking(&self.waker) }
    }

    fn take(&self, open: &mut RetriedRequest) -> Option<Result<Reply>> {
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
    /// owner may do this. Keep calling [`Tasks::poll_event`] or [`Tasks::next_event`] while the
    /// tasks run.
    pub fn run_tasks(&self, job: JobRef, spec: &TaskSpec) -> Result<Tasks> {
        self.run_tasks_with(job, spec, |_| Ok(()))
    }

    /// Like [`Self::run_tasks`]. Once the tasks are placed, `amend` may give each variables of its own,
    /// and choose among the step's GPUs for it.
    pub fn run_tasks_with(
        &self,
        job: JobRef,
        spec: &TaskSpec,
        amend: impl FnOnce(&mut StepPlacement) -> Result<(), Invalid>,
    ) -> Result<Tasks> {
        let program = Arc::new(spec.program(crate::runs_in(job))?);
        let sender = StepSender { client: self.clone(), waker: Waker::new()? };
        let request = RunTasks::Reserve(NewStep {
            job,
            key: xce_system::random_id(),
            shape: spec.shape.clone(),
            name: spec.record_name(),
        });
        let mut plan = self
            .request(Request::RunTasks(request), expecting!(Reply::Step(plan) => plan))
            .wait()?;

        let size = plan.shares.iter().map(|share| share.tasks.len() as u32).sum();
        let mut tasks = Tasks {
            attending: sender.send(RunTasks::Attend(plan.id)),
            sender,
            id: plan.id,
            parts: Vec::new(),
            tracker: TaskTracker::new(size, spec.keep_going),
            commands: Vec::new(),
            has_sent_stop: false,
            signals: 0,
            barriers: 0,
            input: spec.input,
            input_sent: 0,
            writing: Vec::new(),
            stop_at: spec.time_limit.and_then(|limit| Instant::now().checked_add(limit)),
            kill_at: None,
            wait_after_first: spec.wait_after_first,
        };
        tasks.tracker.unstarted_status = spec.unstarted_status;
        amend(&mut plan)?;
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
            let reading = Some(tasks.send_to(share.member, StepRequest::Launch(launch.into())));
            tasks.parts.push(MemberTasks {
                member: share.member,
                host: share.host,
                ranks,
                reports_received: 0,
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

    /// A descriptor that becomes readable when [`Self::poll_event`] has more to do.
    pub fn waker(&self) -> &Waker {
        &self.sender.waker
    }

    /// Whether every task has ended, and every event has been taken.
    pub fn is_over(&self) -> bool {
        self.tracker.is_over() && self.tracker.events.is_empty()
    }

    /// The worst exit status so far, as a shell reports it. Tasks that were stopped because another
    /// failed do not count.
    pub fn exit_status(&self) -> u8 {
        self.tracker.status()
    }

    /// How the tasks have ended so far, and what they have used.
    pub fn outcome(&self) -> StepOutcome {
        let mut outcome = self.tracker.outcome.clone();
        outcome.largest_task.2 = self.host_of(outcome.largest_task.1).unwrap_or_default().into();
        outcome
    }

    /// When [`Self::poll_event`] has something to do even though the waker is not readable.
    pub fn deadline(&self) -> Option<Instant> {
        self.stop_at.into_iter().chain(self.kill_at).min()
    }

    /// The next event, without blocking. Call this until it gives `None`, before waiting for the
    /// waker.
    pub fn poll_event(&mut self) -> Result<Option<TaskEvent>> {
        if self.tracker.events.is_empty() {
            self.advance()?;
        }
        Ok(self.tracker.events.pop_front())
    }

    /// Waits for the next event. Returns `None` once the step [is over](Self::is_over), or when the
    /// time is up.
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
            let timer = self.deadline().map(|at| at.saturating_duration_since(Instant::now()));
            self.sender.waker.wait(left.into_iter().chain(timer).min());
        }
    }

    /// Sends a signal to each task's process group.
    pub fn signal(&mut self, signal: Signal) {
        self.signals += 1;
        self.send_to_all(&StepRequest::Signal { serial: self.signals, signal });
    }

    /// Ends the tasks with TERM, and KILL after the grace period. Their ends still come as events.
    pub fn stop(&mut self) {
        self.tracker.is_stopping = true;
        self.terminate();
    }

    /// Like [`Self::stop`], but the tasks' exits count towards the status. Tasks that are already
    /// being ended with their job get no second TERM.
    pub fn terminate(&mut self) {
        if !self.has_sent_stop {
            self.has_sent_stop = true;
            self.send_to_all(&StepRequest::Stop);
        }
    }

    /// Gives the tasks' terminal a new size.
    pub fn resize(&mut self, size: Terminal) {
        self.send_to_all(&StepRequest::Resize(size));
    }

    /// Whether the tasks have taken all input so far. Polling for events is what finds that out.
    pub fn wants_input(&self) -> bool {
        self.writing.is_empty()
    }

    /// Sends input, and returns how many of the bytes were taken, which is none unless input is
    /// [wanted](Self::wants_input). Input that no task reads is dropped.
    pub fn write_input(&mut self, bytes: &[u8]) -> usize {
        let bytes = &bytes[..if self.wants_input() { bytes.len().min(CHUNK_BYTES) } else { 0 }];
        if !bytes.is_empty() {
            self.send_to_readers(&StepRequest::Input {
                offset: self.input_sent,
                bytes: bytes.into(),
            });
            self.input_sent += bytes.len() as u64;
        }
        bytes.len()
    }

    /// Ends the tasks' input and returns true, unless earlier input is still on its way.
    pub fn end_input(&mut self) -> bool {
        let is_wanted = self.wants_input();
        if is_wanted {
            self.send_to_readers(&StepRequest::EndInput);
        }
        is_wanted
    }

    fn send_to(&self, member: u32, request: StepRequest) -> RetriedRequest {
        self.sender.send(RunTasks::Forward { step: self.id, member, request })
    }

    fn to_running(
        &self,
        is_for: impl Fn(u32) -> bool,
        request: &StepRequest,
    ) -> Vec<RetriedRequest> {
        let parts =
            self.parts.iter().filter(|part| self.tracker.running(part.ranks.clone()).any(&is_for));
        parts.map(|part| self.send_to(part.member, request.clone())).collect()
    }

    fn send_to_all(&mut self, request: &StepRequest) {
        self.commands.extend(self.to_running(|_| true, request));
    }

    fn send_to_readers(&mut self, request: &StepRequest) {
        self.writing = self.to_running(|rank| self.input.reaches(rank), request);
    }

    /// Takes the answers to input and signals, and no output. This is for a caller that cannot take
    /// events for now, and wants to go on sending.
    pub fn poll_requests(&mut self) -> Result<()> {
        self.sender.waker.clear();
        // A refusal of this request is ignored, because the members' reads are refused too and
        // report it.
        self.sender.take(&mut self.attending);
        for list in [&mut self.commands, &mut self.writing] {
            let mut failure = None;
            list.retain_mut(|open| match self.sender.take(open) {
                None => true,
                // A refusal means that the member is gone, which its read reports.
                Some(Ok(_) | Err(Error::Refused(_))) => false,
                Some(Err(error)) => {
                    failure = Some(error);
                    false
                }
            });
            if let Some(error) = failure {
                return Err(error);
            }
        }
        Ok(())
    }

    fn advance(&mut self) -> Result<()> {
        self.poll_requests()?;
        for position in 0..self.parts.len() {
            self.take_reports(position)?;
        }
        if let Some(puts) = self.tracker.poll_release(self.parts.len()) {
            self.send_to_all(&StepRequest::Release { round: self.barriers, puts: puts.into() });
            self.barriers += 1;
        }
        if self.tracker.is_stopping {
            self.stop();
        }
        self.run_timers(Instant::now());
        Ok(())
    }

    fn run_timers(&mut self, now: Instant) {
        if let Some(wait) = self.wait_after_first.take_if(|_| self.tracker.first_ended.is_some()) {
            self.kill_at = now.checked_add(wait);
        }
        if self.stop_at.take_if(|at| *at <= now).is_some() && !self.tracker.is_over() {
            self.tracker.outcome.has_timed_out = true;
            self.terminate();
        }
        if self.kill_at.take_if(|at| *at <= now).is_some() {
            self.signal(Signal::KILL);
        }
    }

    fn take_reports(&mut self, position: usize) -> Result<()> {
        let part = &mut self.parts[position];
        let Some(answer) = part.reading.as_mut().and_then(|open| self.sender.take(open)) else {
            return Ok(());
        };
        part.reading = None;
        match answer {
            Ok(Reply::Tasks(reports)) => {
                part.reports_received += reports.len() as u64;
                for report in reports {
                    self.tracker.handle_report(report);
                }
            }
            Err(Error::Refused(fault)) if fault.kind == FaultKind::Conflict => {
                for rank in Vec::from_iter(self.tracker.running(part.ranks.clone())) {
                    self.tracker.handle_loss(rank, &fault.text);
                }
            }
            Ok(_) => return Err(Error::unfitting_answer()),
            Err(error) => return Err(error),
        }
        if self.tracker.running(part.ranks.clone()).next().is_some() {
            let (member, from) = (part.member, part.reports_received);
            self.parts[position].reading = Some(self.send_to(member, StepRequest::Read { from }));
        }
        Ok(())
    }
}

impl Drop for Tasks {
    fn drop(&mut self) {
        let request = match self.tracker.is_over() && !self.parts.is_empty() {
            true => RunTasks::End { step: self.id, outcome: self.outcome() },
            false => RunTasks::Finish(self.id),
        };
        self.sender.send(request).answer.wait_timeout(FINISH_TIMEOUT);
    }
}
