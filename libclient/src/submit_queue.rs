//! Submitting many jobs one by one, without waiting for each answer.
//!
//! A thread sends the jobs that were pushed during one submission together in the next. It keeps
//! one submission open at a time, so the jobs get their ids in order.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use xce_model::JobId;
use xce_model::fault::FaultKind;
use xce_model::job::{Environment, JobSpec};

use crate::io::spawn_without_signals;
use crate::jobs::make_folder_absolute;
use crate::{Client, Error, Result};

/// A larger submission would keep other users' requests waiting for over 10 ms.
const MOST_PER_SUBMISSION: usize = 2000;
/// With this many jobs unsent, a push waits.
const MOST_UNSENT: usize = 4 * MOST_PER_SUBMISSION;

/// Dropping the queue waits until every job has been answered.
pub struct SubmitQueue {
    shared: Arc<Shared>,
    folder: std::io::Result<PathBuf>,
    sender: Option<JoinHandle<()>>,
    process: u32,
}

/// What [`SubmitQueue::next`] finds.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum NextAnswer {
    Ready(Result<JobId>),
    TimedOut,
    /// Every job that was pushed has had its answer taken.
    NoneLeft,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    has_work: Condvar,
    has_progressed: Condvar,
}

#[derive(Default)]
struct State {
    unsent: VecDeque<JobSpec>,
    answers: VecDeque<Result<JobId>>,
    /// The jobs that were pushed, less those whose answers were taken.
    untaken: usize,
    is_closing: bool,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Client {
    /// The queue's jobs get the variables, folder, umask and limits that this process has now.
    pub fn submit_queue(&self) -> Result<SubmitQueue> {
        let environment = xce_system::capture_environment();
        environment.check()?;
        let shared = Arc::<Shared>::default();
        let sender = Sender { client: self.clone(), environment, shared: shared.clone() };
        let sender = spawn_without_signals(move || sender.run())
            .map_err(|cause| Error::system("start a thread", cause))?;
        let (folder, process) = (std::env::current_dir(), std::process::id());
        Ok(SubmitQueue { shared, folder, sender: Some(sender), process })
    }
}

impl SubmitQueue {
    /// A job that is wrong in itself is refused here, and gets no answer.
    pub fn push(&self, mut job: JobSpec) -> Result<()> {
        self.check_process()?;
        make_folder_absolute(&mut job.options, &self.folder)?;
        job.check()?;
        let is_full = |state: &mut State| state.unsent.len() >= MOST_UNSENT;
        let waited = self.shared.has_progressed.wait_while(self.shared.lock(), is_full);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        state.unsent.push_back(job);
        state.untaken += 1;
        if state.unsent.len() == 1 {
            self.shared.has_work.notify_one();
        }
        Ok(())
    }

    /// The answer for the oldest job whose answer has not been taken.
    pub fn next(&self, timeout: Duration) -> Result<NextAnswer> {
        self.check_process()?;
        let must_wait = |state: &mut State| state.answers.is_empty() && state.untaken > 0;
        let waited =
            self.shared.has_progressed.wait_timeout_while(self.shared.lock(), timeout, must_wait);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        Ok(match state.answers.pop_front() {
            Some(answer) => {
                state.untaken -= 1;
                NextAnswer::Ready(answer)
            }
            None if state.untaken == 0 => NextAnswer::NoneLeft,
            None => NextAnswer::TimedOut,
        })
    }

    fn check_process(&self) -> Result<()> {
        match self.process == std::process::id() {
            true => Ok(()),
            false => Err(Error::System("a submit queue cannot be used across fork".into())),
        }
    }
}

impl Drop for SubmitQueue {
    fn drop(&mut self) {
        match self.sender.take() {
            Some(sender) if self.check_process().is_ok() => {
                self.shared.lock().is_closing = true;
                self.shared.has_work.notify_one();
                // The thread's panic would have been printed already.
                let _ = sender.join();
            }
            absent => std::mem::forget(absent),
        }
    }
}

struct Sender {
    client: Client,
    environment: Environment,
    shared: Arc<Shared>,
}

impl Sender {
    fn run(self) {
        loop {
            let is_idle = |state: &mut State| state.unsent.is_empty() && !state.is_closing;
            let waited = self.shared.has_work.wait_while(self.shared.lock(), is_idle);
            let mut state = waited.unwrap_or_else(PoisonError::into_inner);
            let count = state.unsent.len().min(MOST_PER_SUBMISSION);
            let jobs = Vec::from_iter(state.unsent.drain(..count));
            drop(state);
            if jobs.is_empty() {
                return;
            }
            self.send(&jobs);
        }
    }

    /// A submission is refused whole, so it is halved until each refusal is one job's own.
    fn send(&self, jobs: &[JobSpec]) {
        match self.client.submit_in(self.environment.clone(), jobs.into()).wait() {
            Err(error) if jobs.len() > 1 && may_concern_one_job(&error) => {
                let (first, second) = jobs.split_at(jobs.len() / 2);
                self.send(first);
                self.send(second);
            }
            Err(error) => self.answer(std::iter::repeat_n(Err(error), jobs.len())),
            Ok(submitted) => self.answer(submitted.ids.into_iter().map(Ok)),
        }
    }

    fn answer(&self, answers: impl Iterator<Item = Result<JobId>>) {
        self.shared.lock().answers.extend(answers);
        self.shared.has_progressed.notify_all();
    }
}

/// A busy controller or a full disk would refuse each half too, and the busy one only after another timeout.
fn may_concern_one_job(error: &Error) -> bool {
    match error {
        Error::Refused(fault) => !matches!(fault.kind, FaultKind::Again | FaultKind::NoSpace),
        Error::Invalid(_) => true,
        _ => false,
    }
}
