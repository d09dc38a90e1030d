//! The hook that may refuse or amend a job.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use xce_model::cluster::ClusterConf;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{JobOption, JobSpec, OptionSyntax, Options};
use xce_model::json::{ToJson, Value};
use xce_model::{Invalid, invalid, json};
use xce_protocol::message::JobSub;

use super::Runner;
use crate::net::Call;
use crate::shared::Shared;
use crate::state::request_digest;

/// A submission that has passed the controller's own checks.
pub struct QueuedSubmission {
    pub submission: JobSub,
    pub call: Call,
    pub term: u64,
}

/// Each user who has submissions waiting has a thread, which keeps them in order, so a slow hook
/// delays nobody else. A waiting submission counts against its connection's limits.
pub struct SubmitHook {
    shared: Arc<Shared>,
    runner: Runner,
    queues: Mutex<BTreeMap<String, VecDeque<QueuedSubmission>>>,
}

impl SubmitHook {
    pub fn new(shared: Arc<Shared>, runner: Runner) -> Arc<Self> {
        Arc::new(Self { shared, runner, queues: Mutex::default() })
    }

    pub fn enqueue(self: &Arc<Self>, user: String, queued: QueuedSubmission) {
        match self.queues.lock().entry(user.clone()) {
            Entry::Occupied(mut queue) => queue.get_mut().push_back(queued),
            Entry::Vacant(queue) => {
                let hook = self.clone();
                match crate::spawn("submit-hook", move || hook.drain(&user)) {
                    Ok(_) => {
                        queue.insert([queued].into());
                    }
                    Err(error) => queued.call.answer(&Err(FaultKind::Again.because(error))),
                }
            }
        }
    }

    /// An empty queue is removed, so that the user's next submission starts a new thread.
    fn next(&self, user: &str) -> Option<QueuedSubmission> {
        let mut queues = self.queues.lock();
        let next = queues.get_mut(user)?.pop_front();
        if next.is_none() {
            queues.remove(user);
        }
        next
    }

    fn drain(&self, user: &str) {
        let shared = &self.shared;
        while let Some(QueuedSubmission { mut submission, call, term }) = self.next(user) {
            // The client will ask again, if it is still there.
            if call.peer().is_closed() {
                continue;
            }
            let keyed =
                submission.jobs.iter().zip(0..).filter(|(job, _)| job.options.key().is_some());
            let unamended = keyed.map(|(job, position)| (position, request_digest(job))).collect();
            let is_repeat = |key| shared.live.read().state.has_answered(user, key);
            let mut accepted = if is_repeat(submission.key) {
                Ok(())
            } else {
                self.run_hook(user, &mut submission)
            };
            // A repeat gets the answer of the first submission, whatever the hook thinks of it now.
            if is_repeat(submission.key) {
                (accepted, submission.jobs) = (Ok(()), Vec::new());
            }
            match accepted.and_then(|()| shared.prepare_submission(user, submission, unamended)) {
                Ok(proposal) => shared.propose(proposal, Some(call), term),
                Err(fault) => call.answer(&Err(fault)),
            }
        }
    }

    fn run_hook(&self, user: &str, submission: &mut JobSub) -> Result<(), Fault> {
        let conf: Arc<ClusterConf> = self.shared.live.read().state.conf().clone();
        let Some(line) = &conf.hooks.on_submit else { return Ok(()) };
        let default_queue = conf.queues.first().map_or("", |queue| &queue.name);
        for spec in &mut submission.jobs {
            let job = json::SubmissionView::new(user, default_queue, spec).to_json();
            let facts = Value::from_iter([("dry_run", submission.dry_run.into()), ("job", job)]);
            let ran = self.runner.run(("on_submit", line), facts, conf.hooks.timeout);
            let cause = match ran.map(|output| amend(spec, &output)) {
                Ok(Ok(())) => continue,
                Err(failure) if failure.has_exited && !failure.stderr_tail.is_empty() => {
                    let text = format!("the site refuses the job: {}", failure.stderr_tail);
                    return Err(FaultKind::Denied.because(text));
                }
                Err(failure) => failure.of("the site's submit hook"),
                Ok(Err(cause)) => {
                    format!("the site's submit hook gave an unusable answer: {cause}")
                }
            };
            tracing::warn!("a job of {user} is refused, as {cause}");
            return Err(FaultKind::Denied.because(format!("the job is refused, as {cause}")));
        }
        Ok(())
    }
}

/// Sets the options that the hook has printed as one object.
fn amend(spec: &mut JobSpec, output: &[u8]) -> Result<(), Invalid> {
    if output.trim_ascii().is_empty() {
        return Ok(());
    }
    let options: serde_json::Map<String, Value> = serde_json::from_slice(output)
        .map_err(|error| invalid!("it is not a JSON object ({error})"))?;
    let mut changes = Options::default();
    for (name, value) in &options {
        for option in json::parse_options(OptionSyntax::find(name)?, value)? {
            if matches!(option, JobOption::Key(_) | JobOption::Now | JobOption::Array(_)) {
                return Err(invalid!("--{name} is the submitter's alone to set"));
            }
            changes.set(option);
        }
    }
    spec.options.amend(&changes);
    spec.check()
}
