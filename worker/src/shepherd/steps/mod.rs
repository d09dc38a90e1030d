//! The steps that `runtasks` starts in an attempt. Their tasks are the shepherd's children like the
//! job itself, so they share the job's cgroup, end with the job, and outlive the daemon.

mod binding;
pub mod pmi;
mod pmix;
pub mod rendezvous;
mod reports;
mod start;
mod step;
mod task;

use std::collections::{BTreeMap, HashSet};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use xce_model::fault::FaultKind;
use xce_model::job::{Exit, TaskFailure, variables};
use xce_model::signal::Signal;
use xce_protocol::message::{Answer, StepRequest};

use super::stall_watch::RankTicks;
use crate::account::privileged;
use crate::processes::{self, Pid, Process};
use binding::CpuBinder;
pub use start::LaunchContext;
use step::RunningStep;

/// How long tasks wait for a pre-exec command. Without a limit, a pre-exec command that starts
/// tasks would wait for ever.
const PRE_EXEC_TIMEOUT: Duration = Duration::from_secs(30);

/// How long the processes of sessions have between HUP and KILL. It is short, so that they are gone
/// before they could pass for processes that the job has left behind.
const HANG_UP_GRACE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Default, PartialEq)]
enum Sessions {
    /// The attempt has had no session, or their processes have been killed.
    #[default]
    None,
    Open,
    HungUp {
        kill_at: Instant,
    },
}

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
    sessions: Sessions,
    /// See [`xce_model::job::Outcome::failed_task`].
    pub failed_task: Option<TaskFailure>,
}

impl Steps<'_> {
    pub fn is_idle(&self) -> bool {
        self.by_number.is_empty()
            && self.requests.is_empty()
            && self.answers.is_empty()
            && self.sessions == Sessions::None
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

    pub fn handle_exit(&mut self, pid: Pid, exit: Exit, usage: &libc::rusage) {
        for step in self.by_number.values_mut() {
            if step.handle_exit(pid, exit, usage) {
                let failures = self.failed_task.into_iter().chain(step.first_failure);
                self.failed_task = failures.max_by_key(|failure| failure.step);
                break;
            }
        }
    }

    pub fn signal(&self, signal: Signal) {
        for step in self.by_number.values().filter(|step| !step.is_session) {
            step.signal(signal);
        }
    }

    pub fn signal_one(&self, number: u32, signal: Signal) {
        match self.by_number.get(&number) {
            Some(step) if signal == Signal::KILL => step.kill(),
            Some(step) => step.signal(signal),
            None => {}
        }
    }

    /// See [`RunningStep::output_bytes`]. A user who looks into a job makes no progress for it.
    pub fn output_bytes(&self) -> u64 {
        let steps = self.by_number.values().filter(|step| !step.is_session);
        steps.map(RunningStep::output_bytes).fold(0, u64::wrapping_add)
    }

    pub fn rank_ticks(&self, tree: &[Process]) -> RankTicks {
        let steps = self.by_number.values().filter(|step| !step.is_session);
        steps.flat_map(|step| step.rank_ticks(tree)).collect()
    }

    /// The processes in `tree` that belong to sessions, or that sessions have left behind.
    pub fn session_processes(&self, tree: &[Process]) -> HashSet<Pid> {
        if self.sessions == Sessions::None {
            return HashSet::new();
        }
        let mut found = processes::trees(tree, |it| it.variable(variables::SESSION).is_some());
        for step in self.by_number.values().filter(|step| step.is_session) {
            found.extend(step.processes_in(tree));
        }
        found.iter().map(|process| process.pid).collect()
    }

    fn signal_sessions(&self, signal: libc::c_int) {
        privileged(|| {
            for pid in self.session_processes(&processes::descendants().unwrap_or_default()) {
                processes::signal(pid, signal);
            }
        });
    }

    /// Ends the sessions of a job that is ending. An interactive shell ignores TERM, and would hold
    /// the job's resources for the whole grace period.
    fn end_sessions(&mut self, now: Instant) {
        match self.sessions {
            Sessions::Open => {
                for step in self.by_number.values_mut().filter(|step| step.is_session) {
                    step.announce_end_of_job();
                }
                self.signal_sessions(libc::SIGHUP);
                self.sessions = Sessions::HungUp { kill_at: now + HANG_UP_GRACE };
            }
            Sessions::HungUp { kill_at } if kill_at <= now => {
                self.signal_sessions(libc::SIGKILL);
                self.sessions = Sessions::None;
            }
            Sessions::HungUp { .. } | Sessions::None => {}
        }
    }

    /// The whole attempt is about to get TERM, so no step needs another. Returns the processes in
    /// `tree` that have already had it from their step, and those of sessions, which get HUP.
    pub fn handle_termination(&mut self, tree: &[Process]) -> HashSet<Pid> {
        let mut warned = self.session_processes(tree);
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
        let steps = self.by_number.values().filter_map(RunningStep::deadline);
        let kill_at =
            if let Sessions::HungUp { kill_at } = self.sessions { Some(kill_at) } else { None };
        steps.chain(self.refuse_at).chain(kill_at).min()
    }

    /// Does all that can be done without blocking, and returns the answers for the daemon.
    pub fn advance(&mut self, readiness: Readiness, kill_grace: Duration) -> Vec<(u64, Answer)> {
        let now = Instant::now();
        if let Readiness::Over = readiness {
            self.end_sessions(now);
        }
        for (ticket, number, request) in std::mem::take(&mut self.requests) {
            if let StepRequest::Launch(launch) = &request
                && !self.by_number.contains_key(&number)
                && let (Readiness::Ready(cgroup), Some(context)) = (readiness, &self.context)
            {
                let bound = self.by_number.values().flat_map(RunningStep::bound_cpus);
                let is_binding = launch.program.binds_cpus && !context.launch.cpus.is_empty();
                let binder = is_binding.then(|| CpuBinder::new(bound)).flatten();
                self.by_number
                    .insert(number, RunningStep::launch(context, number, launch, cgroup, binder));
                if launch.program.session.is_some() {
                    self.sessions = Sessions::Open;
                }
            }
            let refusal = match (self.by_number.get_mut(&number), readiness) {
                (Some(step), _) => {
                    let answer = step.handle_request(ticket, request, now + kill_grace);
                    self.answers.extend(answer.map(|answer| (ticket, answer)));
                    continue;
                }
                (None, _) if request == StepRequest::MeasureStep => {
                    FaultKind::NotFound.because("the task set has no tasks here")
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
