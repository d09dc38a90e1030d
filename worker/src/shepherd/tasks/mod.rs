//! The tasks that `runtasks` starts in an attempt. They are the shepherd's children like the job
//! itself, so they share its cgroup and its fate, and outlive the daemon.

mod news;
pub mod pmi;
mod set;
mod start;
mod task;

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use xce_model::fault::FaultKind;
use xce_model::job::Exit;
use xce_model::signal::Signal;
use xce_protocol::message::{Answer, StepRequest};

use crate::processes::Pid;
use set::TaskSet;
pub use start::Workshop;

/// How long tasks wait for a pre-exec command. That would be for ever if it is the one that asks.
const PRE_EXEC_PATIENCE: Duration = Duration::from_secs(30);

/// What the attempt is doing, as far as new tasks are concerned.
#[derive(Clone, Copy)]
pub enum Readiness<'a> {
    /// It has yet to begin, or is suspended. They wait.
    Later,
    PreExec,
    /// With the job's cgroup.
    Ready(Option<BorrowedFd<'a>>),
    Over,
}

#[derive(Default)]
pub struct Crew<'a> {
    /// There from just before the job begins.
    pub workshop: Option<Workshop<'a>>,
    sets: BTreeMap<u32, TaskSet>,
    /// With their tickets and their sets' numbers, in the order of arrival.
    errands: Vec<(u64, u32, StepRequest)>,
    answers: Vec<(u64, Answer)>,
    refuse_at: Option<Instant>,
}

impl Crew<'_> {
    pub fn is_idle(&self) -> bool {
        self.sets.is_empty() && self.errands.is_empty() && self.answers.is_empty()
    }

    pub fn handle_errand(&mut self, ticket: u64, set: u32, errand: StepRequest) {
        self.errands.push((ticket, set, errand));
    }

    /// Of the sets numbered below `made`, only the `live` ones go on.
    pub fn handle_sets(&mut self, made: u32, live: &[u32]) {
        let is_over = |number: &u32| *number < made && !live.contains(number);
        for (_, set) in self.sets.extract_if(.., |number, _| is_over(number)) {
            set.dissolve(&mut self.answers);
        }
        let late = self.errands.extract_if(.., |(_, number, _)| is_over(number));
        self.answers.extend(late.map(|(ticket, ..)| (ticket, Err(set::given_up()))));
    }

    pub fn handle_exit(&mut self, pid: Pid, exit: Exit) {
        self.sets.values_mut().any(|set| set.handle_exit(pid, exit));
    }

    pub fn signal(&self, signal: Signal) {
        self.sets.values().for_each(|set| set.signal(signal));
    }

    pub fn interests(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        self.sets.values().flat_map(TaskSet::interests)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.sets.values().filter_map(TaskSet::deadline).chain(self.refuse_at).min()
    }

    /// Does all that can be done without blocking, and returns the answers for the daemon.
    pub fn advance(&mut self, readiness: Readiness, kill_grace: Duration) -> Vec<(u64, Answer)> {
        let now = Instant::now();
        for (ticket, number, errand) in std::mem::take(&mut self.errands) {
            if let StepRequest::Launch(launch) = &errand
                && !self.sets.contains_key(&number)
                && let (Readiness::Ready(cgroup), Some(workshop)) = (readiness, &self.workshop)
            {
                self.sets.insert(number, TaskSet::launch(workshop, number, launch, cgroup));
            }
            let refusal = match (self.sets.get_mut(&number), readiness) {
                (Some(set), _) => {
                    let answer = set.handle_errand(ticket, errand, now + kill_grace);
                    self.answers.extend(answer.map(|answer| (ticket, answer)));
                    continue;
                }
                (None, Readiness::PreExec)
                    if *self.refuse_at.get_or_insert(now + PRE_EXEC_PATIENCE) <= now =>
                {
                    FaultKind::Conflict.because("the job's pre-exec command is still running")
                }
                (None, Readiness::Later | Readiness::PreExec) => {
                    self.errands.push((ticket, number, errand));
                    continue;
                }
                (None, Readiness::Ready(_)) => {
                    FaultKind::Again.because("the tasks have yet to start")
                }
                (None, Readiness::Over) => FaultKind::Conflict.because("the job is ending"),
            };
            self.answers.push((ticket, Err(refusal)));
        }
        self.refuse_at
            .take_if(|_| self.errands.is_empty() || !matches!(readiness, Readiness::PreExec));
        self.sets.values_mut().for_each(|set| set.advance(now, &mut self.answers));
        std::mem::take(&mut self.answers)
    }
}
