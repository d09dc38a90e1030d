//! The steps that `runtasks` starts in an attempt. Their tasks are the shepherd's children like the
//! job itself, so they share the job's cgroup, end with the job, and outlive the daemon.

pub mod pmi;
mod pmix;
mod reports;
mod start;
mod step;
mod task;

use std::collections::{BTreeMap, HashSet};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use xce_model::fault::FaultKind;
use xce_model::job::Exit;
use xce_model::signal::Signal;
use xce_protocol::message::{Answer, StepRequest};

use crate::processes::{Pid, Process};
pub use start::LaunchContext;
use step::RunningStep;

/// How long tasks wait for a pre-exec command. Without a limit, a pre-exec command that starts
/// tasks would wait for ever.
const PRE_EXEC_TIMEOUT: Duration = Duration::from_secs(30);

/// What the attempt is doing, as far as new tasks are concerned.
#[derive(Clone, Copy)]
pub enum Readiness<'a> {
    /// The attempt has yet to begin, or is suspended, so new tasks wait.
    Later,
    PreExec,
    /// Tasks can start, in the job's cgroup if it has one.
    Ready(Option<BorrowedFd<'a>>),
    Over,
}

#[derive(Default)]
pub struct Steps<'a> {
    /// What tasks are started with. It is set just before the job begins.
    pub context: Option<LaunchContext<'a>>,
    by_number: BTreeMap<u32, RunningStep>,
    /// The unhandled requests, with their tickets and their steps' numbers, in the order of
    /// arrival.
    requests: Vec<(u64, u32, StepRequest)>,
    answers: Vec<(u64, Answer)>,
    refuse_at: Option<Instant>,
}

impl Steps<'_> {
    pub fn is_idle(&self) -> bool {
        self.by_number.is_empty() && self.requests.is_empty() && self.answers.is_empty()
    }

    pub fn handle_request(&mut self, ticket: u64, step: u32, request: StepRequest) {
        self.requests.push((ticket, step, request));
    }

    /// Of the steps numbered below `made`, only the `live` ones go on.
    pub fn handle_live_steps(&mut self, made: u32, live: &[u32]) {
        let is_over = |number: &u32| *number < made && !live.contains(number);
        for (_, step) in self.by_number.extract_if(.., |number, _| is_over(number)) {
            step.abandon(&mut self.answers);
        }
        let late = self.requests.extract_if(.., |(_, number, _)| is_over(number));
        self.answers.extend(late.map(|(ticket, ..)| (ticket, Err(step::given_up()))));
    }

    pub fn handle_exit(&mut self, pid: Pid, exit: Exit) {
        for step in self.by_number.values_mut() {
            if step.handle_exit(pid, exit) {
                break;
            }
        }
    }

    pub fn signal(&self, signal: Signal) {
        self.by_number.values().for_each(|step| step.signal(signal));
    }

    /// The whole attempt is about to get TERM, so no step needs another. Returns the processes in
    /// `tree` that have already had it from their step.
    pub fn handle_termination(&mut self, tree: &[Process]) -> HashSet<Pid> {
        let mut warned = HashSet::new();
        for step in self.by_number.values_mut() {
            if step.mark_stopped() {
                warned.extend(step.processes_in(tree).iter().map(|process| process.pid));
            }
        }
        warned
    }

    pub fn interests(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        self.by_number.values().flat_map(RunningStep::interests)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.by_number.values().filter_map(RunningStep::deadline).chain(self.refuse_at).min()
    }

    /// Does all that can be done without blocking, and returns the answers for the daemon.
    pub fn advance(&mut self, readiness: Readiness, kill_grace: Duration) -> Vec<(u64, Answer)> {
        let now = Instant::now();
        for (ticket, number, request) in std::mem::take(&mut self.requests) {
            if let StepRequest::Launch(launch) = &request
                && !self.by_number.contains_key(&number)
                && let (Readiness::Ready(cgroup), Some(context)) = (readiness, &self.context)
            {
                self.by_number.insert(number, RunningStep::launch(context, number, launch, cgroup));
            }
            let refusal = match (self.by_number.get_mut(&number), readiness) {
                (Some(step), _) => {
                    let answer = step.handle_request(ticket, request, now + kill_grace);
                    self.answers.extend(answer.map(|answer| (ticket, answer)));
                    continue;
                }
                (None, Readiness::PreExec) if self.refuse_at.is_some_and(|at| at <= now) => {
                    FaultKind::Conflict.because("the job's pre-exec command is still running")
                }
                (None, Readiness::Later | Readiness::PreExec) => {
                    self.refuse_at.get_or_insert(now + PRE_EXEC_TIMEOUT);
                    self.requests.push((ticket, number, request));
                    continue;
                }
                (None, Readiness::Ready(_)) => {
                    FaultKind::Again.because("the tasks have yet to start")
                }
                (None, Readiness::Over) => FaultKind::Conflict.because("the job is ending"),
            };
            self.answers.push((ticket, Err(refusal)));
        }
        if self.requests.is_empty() || !matches!(readiness, Readiness::PreExec) {
            self.refuse_at = None;
        }
        for step in self.by_number.values_mut() {
            if let Some(context) = &self.context {
                step.serve_pmix(context, readiness);
            }
            step.advance(now, &mut self.answers);
        }
        std::mem::take(&mut self.answers)
    }
}
