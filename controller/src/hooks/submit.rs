//! The hook that may refuse or amend a job, when it is submitted and whenever it is updated.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use xce_model::cluster::ClusterConf;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{JobOption, JobSpec, Mutability, OptionSyntax, Options};
use xce_model::json::{ToJson, Value};
use xce_model::{Invalid, JobRef, invalid, json};
use xce_protocol::message::{JobSub, JobVerb, RequestKey};

use super::Runner;
use crate::commit::Proposal;
use crate::net::Call;
use crate::shared::Shared;
use crate::state::{Command, ControlCommand, HookReview, Job, request_digest};

/// A request that has passed the controller's own checks.
pub struct QueuedSubmission {
    pub request: HookRequest,
    pub call: Call,
    pub term: u64,
}

pub enum HookRequest {
    Submit(JobSub),
    /// A command whose verb is an update.
    Update(ControlCommand),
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
        while let Some(QueuedSubmission { request, call, term }) = self.next(user) {
            // The client will ask again, if it is still there.
            if call.peer().is_closed() {
                continue;
            }
            let proposal = match request {
                HookRequest::Submit(submission) => self.review_submission(user, submission),
                HookRequest::Update(control) => self.review_update(control),
            };
            match proposal {
                Ok(proposal) => self.shared.propose(proposal, Some(call), term),
                Err(fault) => call.answer(&Err(fault)),
            }
        }
    }

    /// A repeat gets the first request's answer, whatever the hook thinks of it now.
    fn is_repeat(&self, user: &str, key: RequestKey) -> bool {
        self.shared.live.read().state.has_answered(user, key)
    }

    fn review_submission(&self, user: &str, mut submission: JobSub) -> Result<Proposal, Fault> {
        let keyed = submission.jobs.iter().zip(0..).filter(|(job, _)| job.options.key().is_some());
        let unamended = keyed.map(|(job, position)| (position, request_digest(job))).collect();
        let (key, occasion) =
            (submission.key, Occasion { dry_run: submission.dry_run, update: None });
        let mut accepted = Ok(());
        if !self.is_repeat(user, key) {
            accepted =
                submission.jobs.iter_mut().try_for_each(|spec| self.run(user, spec, occasion));
        }
        if self.is_repeat(user, key) {
            (accepted, submission.jobs) = (Ok(()), Vec::new());
        }
        accepted?;
        self.shared.prepare_submission(user, submission, unamended)
    }

    fn review_update(&self, mut control: ControlCommand) -> Result<Proposal, Fault> {
        let is_repeat = control.key.is_some_and(|key| self.is_repeat(&control.actor.user, key));
        if let (JobVerb::Update(changes), false) = (&control.verb, is_repeat) {
            for &target in &control.jobs {
                let job = self.shared.live.read().state.job(target.job).cloned();
                // The state machine refuses the other jobs, in its own words.
                let job = job.filter(|it| it.ended_at.is_none() && control.actor.may_manage(it));
                if let Some(job) = job {
                    control.reviews.insert(target, self.review_job(&job, target, changes)?);
                }
            }
        }
        Ok(Proposal::Command(Command::Control(control)))
    }

    /// Shows the hook the job as the update would leave it.
    fn review_job(
        &self,
        job: &Job,
        target: JobRef,
        changes: &Options,
    ) -> Result<HookReview, Fault> {
        let amendments_to = |mut options: Options, changes: &Options| {
            options.retain(|option| *option != JobOption::Now);
            options.amend(changes);
            let mut spec = JobSpec { options: options.clone(), ..JobSpec::clone(&job.spec) };
            self.run(&job.user, &mut spec, Occasion { dry_run: false, update: Some(target) })?;
            // An option that cannot be updated stays as the hook left it at the submission.
            spec.options.retain(|new| {
                new.mutability() != Mutability::Fixed && options.iter().all(|old| old != new)
            });
            Ok::<_, Fault>(spec.options)
        };
        let variant = target.index.map_or(0, |index| job.variant_of(index));
        let amendments = amendments_to(job.options_of(variant), changes)?;
        let mut all_changes = changes.clone();
        all_changes.amend(&amendments);
        for own in job.element_options().filter(|_| target.index.is_none()) {
            if amendments_to(own, &all_changes)?.iter().any(JobOption::is_per_element) {
                return Err(FaultKind::Denied.because(format!(
                    "the site does not allow this beside the options of single elements of job {target}"
                )));
            }
        }
        Ok(HookReview { seen: job.options_digest(), amendments })
    }

    /// Runs the hook on one job, which it may amend.
    fn run(&self, user: &str, spec: &mut JobSpec, occasion: Occasion) -> Result<(), Fault> {
        let conf: Arc<ClusterConf> = self.shared.live.read().state.conf().clone();
        let Some(line) = &conf.hooks.on_submit else { return Ok(()) };
        let default_queue = conf.queues.first().map_or("", |queue| &queue.name);
        let job = json::SubmissionView::new(user, default_queue, spec).to_json();
        let Occasion { dry_run, update } = occasion;
        let facts = [("dry_run", dry_run.into()), ("update", update.to_json()), ("job", job)];
        let ran = self.runner.run(("on_submit", line), Value::from_iter(facts), conf.hooks.timeout);
        let cause = match ran.map(|output| amend(spec, &output)) {
            Ok(Ok(())) => return Ok(()),
            Err(failure) if failure.has_exited && !failure.stderr_tail.is_empty() => {
                let text = format!("the site refuses the job: {}", failure.stderr_tail);
                return Err(FaultKind::Denied.because(text));
            }
            Err(failure) => failure.of("the site's submit hook"),
            Ok(Err(cause)) => format!("the site's submit hook gave an unusable answer: {cause}"),
        };
        tracing::warn!("a job of {user} is refused, as {cause}");
        Err(FaultKind::Denied.because(format!("the job is refused, as {cause}")))
    }
}

/// Why the hook is run.
#[derive(Clone, Copy)]
struct Occasion {
    dry_run: bool,
    /// The job or element that is being updated, unless the job is new.
    update: Option<JobRef>,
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
