//! Accepting jobs: all of a submission, or none of it.

use std::collections::BTreeMap;
use std::sync::Arc;

use xce_model::cluster::QueueConf;
use xce_model::event::EventKind;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{FlowId, JobOption, JobSpec, Layout, Options, require_runtime};
use xce_model::schedule::{Demand, DemandId};
use xce_model::text::printable;
use xce_model::units::{Gpus, Span};
use xce_model::{BString, JobId, Timestamp};
use xce_protocol::codec;
use xce_protocol::message::RequestKey;

use super::{Digest, Job, Receipt, State, Submit};

/// A submission that has passed every check.
#[derive(Default)]
struct Accepted {
    /// One for each job in the request. A known `--key` gives an old id.
    ids: Vec<JobId>,
    jobs: Vec<Job>,
    keys: BTreeMap<BString, (JobId, Digest)>,
}

/// What would become of a submission of one job.
pub enum Preview {
    /// It has been made before, and would change nothing.
    Repeat,
    /// It would wait for something other than resources.
    Waits(Box<Job>),
    Demands(Demand),
}

impl State {
    pub(super) fn submit(&mut self, submit: Submit) -> Result<Receipt, Fault> {
        let (user, now) = (&submit.user, self.stored.now);
        if let Some(receipt) = self.stored.keys.receipt(user, submit.key)? {
            return Ok(receipt);
        }
        let accepted = self.accept(&submit, now)?;
        let mut starts_now = None;
        if let Some(job) = accepted.jobs.first().filter(|_| !submit.placements.is_empty()) {
            starts_now = self.can_place(job, &submit.placements).then_some(job.id);
        }
        let must_start = accepted.jobs.iter().any(|job| job.spec.options.has(JobOption::Now));
        if must_start && starts_now.is_none() {
            return Err(FaultKind::Again.because("the cluster has just changed"));
        }

        for (key, (job, request)) in accepted.keys {
            self.stored.keys.name(user, key, job, request);
        }
        for mut job in accepted.jobs {
            self.likeness.share(&mut job);
            let (id, queue) = (job.id, job.queue().into());
            self.stored.last_job = id;
            self.event(EventKind::Submitted { job: id.into(), user: user.clone(), queue });
            self.insert(Arc::new(job), &submit.environment);
            self.review_waits(id, &submit.recalled);
        }
        if let Some(job) = starts_now {
            self.edit(job).unblock(now);
            // It has been checked, and would otherwise only wait like any other job.
            let demand = DemandId { job, variant: 0 };
            if self.stored.jobs[&job].is_parallel() {
                let _ = self.start_parallel(demand, &submit.placements);
            } else {
                for (host, count) in &submit.placements {
                    let _ = self.start(demand, host, *count);
                }
            }
        }
        let receipt = Receipt::Submitted(accepted.ids);
        self.stored.keys.remember(user, submit.key, &receipt, now);
        Ok(receipt)
    }

    pub fn has_answered(&self, user: &str, key: RequestKey) -> bool {
        !matches!(self.stored.keys.receipt(user, key), Ok(None))
    }

    pub fn preview(&self, submit: &Submit, now: Timestamp) -> Result<Preview, Fault> {
        if self.stored.keys.receipt(&submit.user, submit.key)?.is_some() {
            return Ok(Preview::Repeat);
        }
        let Some(mut job) = self.accept(submit, now)?.jobs.pop() else {
            return Ok(Preview::Repeat);
        };
        job.waits.retain(|wait| !self.is_met(wait, &submit.recalled));
        job.unblock(now);
        Ok(self
            .stored
            .demand(&job, 0)
            .map_or_else(|| Preview::Waits(Box::new(job)), Preview::Demands))
    }

    fn accept(&self, submit: &Submit, now: Timestamp) -> Result<Accepted, Fault> {
        let mut accepted = Accepted::default();
        let flow =
            FlowId { first: JobId(self.stored.last_job.0 + 1), steps: submit.jobs.len() as u32 };
        let is_known = self.stored.environments.contains_key(&submit.environment_id);
        let mut new_bytes = if is_known { 0 } else { submit.environment.variables.byte_len() };
        for (spec, position) in submit.jobs.iter().zip(0..) {
            let id = JobId(self.stored.last_job.0 + accepted.jobs.len() as u64 + 1);
            if let Some(key) = spec.options.key() {
                let unamended = submit.unamended.get(&position).copied();
                let request = unamended.unwrap_or_else(|| request_digest(spec));
                let earlier = accepted.keys.get(key).copied();
                match earlier.or_else(|| self.stored.keys.job_named(&submit.user, key)) {
                    Some((job, same)) if same == request => {
                        accepted.ids.push(job);
                        continue;
                    }
                    Some((job, _)) => {
                        let key = printable(key);
                        let text = format!(
                            "the key \"{key}\" belongs to job {job}, which was another request"
                        );
                        return Err(FaultKind::Conflict.because(text));
                    }
                    None => accepted.keys.insert(key.clone(), (id, request)),
                };
            }
            let spec = self.complete(spec, &submit.user, now)?;
            let mut job = Job::new(id, &submit.user, spec, submit.environment_id, now);
            job.waits = self.waits_for(&job, &job.results.shown_as(&[]), &submit.recalled)?.into();
            job.join_flow(flow);
            job.bytes = (codec::encode(&job.spec).len() + std::mem::take(&mut new_bytes)) as u32;
            accepted.ids.push(id);
            accepted.jobs.push(job);
        }
        self.stored.keys.check_room(&submit.user, self.stored.conf.users.max_pending_size)?;
        self.loads.check(&accepted.jobs, &self.stored.conf.users)?;
        Ok(accepted)
    }

    /// Fills in the queue and its defaults, and holds the job to the queue's limits.
    fn complete(&self, spec: &JobSpec, user: &str, now: Timestamp) -> Result<Arc<JobSpec>, Fault> {
        let queue = self.accepting_queue(spec.options.queue(), user)?;
        let mut spec = spec.clone();
        spec.options.set(JobOption::Queue(queue.name.clone()));
        fit_to_queue(&mut spec.options, queue)?;
        require_runtime(&mut spec.options, &self.stored.conf.containers)?;
        pin_begin(&mut spec.options, now);
        Ok(Arc::new(spec))
    }
}

/// Environments differ from shell to shell, so they are left out; so is the order of options.
pub fn request_digest(spec: &JobSpec) -> Digest {
    let mut options: Vec<_> = spec.options.iter().map(codec::encode).collect();
    options.sort();
    Digest::of(&(&spec.command, &spec.script, options))
}

/// Turns a delay into the time at which it ends.
pub(super) fn pin_begin(options: &mut Options, now: Timestamp) {
    if let Some(when) = options.begin() {
        options.set(JobOption::Begin(xce_model::time::When::At(when.resolve(now))));
    }
}

/// A job that asks for no time or memory gets the queue's default, or else its maximum.
pub(super) fn fit_to_queue(options: &mut Options, queue: &QueueConf) -> Result<(), Fault> {
    if let (None, Some(time)) = (options.time(), queue.default_time.or(queue.max_time)) {
        options.set(JobOption::Time(time.0));
    }
    if let (None, None, Some(mem)) =
        (options.mem(), options.task_type(), queue.default_mem.or(queue.max_mem))
    {
        options.set(JobOption::Mem(mem));
    }
    if options.mem_growth().is_some() && options.mem().is_none() {
        return Err(FaultKind::Invalid.because("--mem-growth needs --mem, the amount to grow from"));
    }
    if let Some(most) = queue.max_cpus.filter(|_| options.has(JobOption::Exclusive)) {
        let text = format!(
            "--exclusive takes all of a host's CPUs, and queue {} allows {most}",
            queue.name
        );
        return Err(FaultKind::Invalid.because(text));
    }
    at_most(queue, "time", options.time().map(Span), queue.max_time)?;
    at_most(queue, "mem", options.mem(), queue.max_mem)?;
    at_most(queue, "cpus", options.cpus(), queue.max_cpus)?;
    at_most(queue, "gpus", options.gpus(), queue.max_gpus)?;
    Layout::of(options)?
        .map_or(Ok(()), |layout| at_most_in_all(queue, options, layout.most_tasks()))
}

/// A queue's limits on CPUs and GPUs are for the whole of a parallel job.
fn at_most_in_all(queue: &QueueConf, options: &Options, tasks: u32) -> Result<(), Fault> {
    let cpus = options.cpus().unwrap_or(1).saturating_mul(tasks);
    let gpus = Gpus(options.gpus().unwrap_or_default().0.saturating_mul(tasks));
    let excess = (queue
        .max_cpus
        .filter(|&most| cpus > most)
        .map(|most| format!("{cpus} CPUs, and queue {} allows {most}", queue.name)))
    .or(queue
        .max_gpus
        .filter(|&most| gpus > most)
        .map(|most| format!("{gpus} GPUs, and queue {} allows {most}", queue.name)));
    excess.map_or(Ok(()), |excess| {
        Err(FaultKind::Invalid.because(format!("{tasks} tasks take {excess}")))
    })
}

fn at_most<T: PartialOrd + std::fmt::Display>(
    queue: &QueueConf,
    option: &str,
    asked: Option<T>,
    most: Option<T>,
) -> Result<(), Fault> {
    match (asked, most) {
        (Some(asked), Some(most)) if asked > most => Err(FaultKind::Invalid.because(format!(
            "--{option} {asked} is more than queue {} allows, which is {most}",
            queue.name
        ))),
        _ => Ok(()),
    }
}
