//! The hook that may refuse or amend a job, when it is submitted and whenever it is updated.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use xce_model::cluster::ClusterConf;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{JobOption, JobSpec, Mutability, OptionSyntax, Options};
use xce_model::json::{SubmissionView, ToJson, Value};
use xce_model::units::Size;
use xce_model::{Invalid, JobRef, invalid, json};
use xce_protocol::message::{JobSub, JobVerb, RequestKey};

use super::Runner;
use crate::commit::Proposal;
use crate::net::Call;
use crate::shared::Shared;
use crate::state::{Affiliation, Command, ControlCommand, HookReview, Job, request_digest};

/// A request that has passed the controller's own checks.
pub struct QueuedSubmission {
    pub request: HookRequest,
    pub call: Call,
    pub term: u64,
}

pub enum HookRequest {
    Submit(JobSub, Affiliation),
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
                HookRequest::Submit(submission, affiliation) => {
                    self.review_submission(user, affiliation, submission)
                }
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

    fn review_submission(
        &self,
        user: &str,
        affiliation: Affiliation,
        mut submission: JobSub,
    ) -> Result<Proposal, Fault> {
        let keyed = submission.jobs.iter().zip(0..).filter(|(job, _)| job.options.key().is_some());
        let unamended = keyed.map(|(job, position)| (position, request_digest(job))).collect();
        let (key, occasion) =
            (submission.key, Occasion { dry_run: submission.dry_run, update: None });
        let mut accepted = Ok(());
        if !self.is_repeat(user, key) {
            accepted =
                submission.jobs.iter_mut().try_for_each(|spec| self.review(user, spec, occasion));
        }
        if self.is_repeat(user, key) {
            (accepted, submission.jobs) = (Ok(()), Vec::new());
        }
        accepted?;
        self.shared.prepare_submission((user, affiliation), submission, unamended)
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
            self.review(&job.user, &mut spec, Occasion { dry_run: false, update: Some(target) })?;
            self.check_fixed_options(job, target, &spec.options)?;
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

    /// Refuses an update to which the hook answers with an option that no update can set, such as a
    /// queue's pre-exec. An option that the hook sets anew at every sight, such as a time stamp, is no
    /// answer to the update.
    fn check_fixed_options(
        &self,
        job: &Job,
        target: JobRef,
        amended: &Options,
    ) -> Result<(), Fault> {
        let is_new = |option: &&JobOption| {
            option.mutability() == Mutability::Fixed
                && job.spec.options.iter().all(|old| old != *option)
        };
        let added = Vec::from_iter(amended.iter().filter(is_new));
        if added.is_empty() {
            return Ok(());
        }
        let mut unchanged = JobSpec::clone(&job.spec);
        self.run(&job.user, &mut unchanged, Occasion { dry_run: true, update: Some(target) })?;
        let is_set_anyway = |option: &JobOption| {
            unchanged.options.iter().filter(is_new).any(|it| it.replaces(option))
        };
        let Some(needed) = added.into_iter().find(|option| !is_set_anyway(option)) else {
            return Ok(());
        };
        let name = needed.spelling().map_or("env", |(name, _)| name);
        Err(FaultKind::Denied.because(format!("the site would then set --{name}, which an update cannot change; submit job {target} again")))
    }

    /// The hook sees a job with several queues once for each. The job keeps the first that the hook accepts, and the
    /// others for which the hook wants the same options.
    fn review(&self, user: &str, spec: &mut JobSpec, occasion: Occasion) -> Result<(), Fault> {
        let names = Vec::from_iter(spec.options.queue_names().map(String::from));
        if names.len() < 2 {
            return self.review_in_one_queue(user, spec, occasion);
        }
        let (mut first, mut kept, mut refusal) = (None::<JobSpec>, Vec::new(), Ok(()));
        for name in &names {
            let mut own = spec.clone();
            own.options.set(JobOption::Queue(name.clone()));
            if let Err(fault) = self.review_in_one_queue(user, &mut own, occasion) {
                refusal = refusal.and(Err(fault));
                continue;
            }
            let queue = own.options.queue().unwrap_or(name).to_owned();
            own.options.set(JobOption::Queue(spec.options.queue().unwrap_or(name).into()));
            if first.as_ref().is_none_or(|first| *first == own) {
                kept.push(queue);
                first = Some(own);
            }
        }
        let Some(first) = first else { return refusal };
        *spec = first;
        if kept != names {
            spec.options.set(JobOption::Queue(kept.join(",")));
        }
        Ok(())
    }

    /// Runs the hook on one job, and holds the job's `--mem-growth` to what the hook would allow.
    fn review_in_one_queue(
        &self,
        user: &str,
        spec: &mut JobSpec,
        occasion: Occasion,
    ) -> Result<(), Fault> {
        self.run(user, spec, occasion)?;
        if let Some(ceiling) = self.mem_ceiling(user, spec, occasion.update) {
            spec.options.set(JobOption::MemCeiling(ceiling));
        }
        Ok(())
    }

    /// The most memory with which the hook accepts a job that can grow, found by dry runs.
    fn mem_ceiling(&self, user: &str, spec: &JobSpec, update: Option<JobRef>) -> Option<Size> {
        let options = &spec.options;
        let growth = u64::from(options.mem_growth().filter(|_| options.mem_auto().is_none())?);
        let per_host = options.mem_per_node().flatten();
        let start = per_host.or(options.mem()).or_else(|| {
            let conf = self.shared.live.read().state.conf().clone();
            let queue = options.queue().map_or(conf.queues.first(), |name| conf.queue(name))?;
            queue.default_mem.or(queue.max_mem)
        })?;
        let allowed_of = |size| {
            let mut larger = spec.clone();
            larger.options.set(if per_host.is_some() {
                JobOption::MemPerNode(Some(size))
            } else {
                JobOption::Mem(size)
            });
            self.run(user, &mut larger, Occasion { dry_run: true, update }).ok()?;
            larger.options.mem().or(larger.options.mem_per_node().flatten())
        };
        let most = SubmissionView::ALL_MEMORY;
        if let Some(allowed) = allowed_of(most) {
            return Some(allowed);
        }
        let grow = |size: &Size| {
            Some(Size(size.0.checked_mul(growth)? / 100)).filter(|next| next > size && *next < most)
        };
        let sizes = Vec::from_iter(std::iter::successors(Some(start), grow));
        let allowed_steps = sizes[1..].partition_point(|&size| allowed_of(size) == Some(size));
        Some(sizes[allowed_steps])
    }

    /// Runs the hook on one job, which it may amend.
    fn run(&self, user: &str, spec: &mut JobSpec, occasion: Occasion) -> Result<(), Fault> {
        let conf: Arc<ClusterConf> = self.shared.live.read().state.conf().clone();
        let Some(line) = &conf.hooks.on_submit else { return Ok(()) };
        let default_queue = conf.queues.first().map_or("", |queue| &queue.name);
        let job = SubmissionView::new(user, default_queue, spec).to_json();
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
