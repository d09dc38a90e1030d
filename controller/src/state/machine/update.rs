//! Changing the options of a live job, or of one of its elements.

use std::sync::Arc;
use std::time::Duration;

use xce_model::Timestamp;
use xce_model::event::EventKind;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{JobOption, JobSpec, Mutability, Options, Runtime};
use xce_model::time::When;
use xce_protocol::codec;

use super::State;
use super::control::ElementSelection;
use super::submit::encoded_size;
use crate::state::cluster::Rule;
use crate::state::command::Actor;
use crate::state::jobs::{Attempt, Job, Status};

impl State {
    pub(super) fn update(
        &mut self,
        selection: &ElementSelection,
        options: &Options,
        actor: &Actor,
    ) -> Result<u64, Fault> {
        let target = selection.target;
        let waiting = self.selected(
            selection,
            &[Status::Blocked, Status::Ready, Status::Held, Status::Prefetched],
        );
        let running = self.selected_attempts(selection, |attempt| !attempt.is_prefetched());
        let job = &self.jobs[target.job];
        check_mutability(job, selection, options, !waiting.is_empty())?;
        let options = &with_fixed_begin(options, self.out.now);
        let spec = self.updated_spec(job, job.spec.options.clone(), options)?;
        if self.cluster.follows(Rule::UpdateChecksElements) {
            let own_options = match target.index {
                Some(index) => vec![job.options_of(job.variant_of(index))],
                None => job.element_options().collect(),
            };
            for own in own_options {
                self.updated_spec(job, own, options)?;
            }
        }
        let longer = |limit: Duration| {
            let mut limits =
                running.iter().filter_map(|&id| self.jobs.attempt(id)?.shape.time_limit);
            limits.any(|old| limit > old)
        };
        if !actor.admin && options.time().is_some_and(longer) {
            let text = "only an administrator can give a running job more time, as other jobs count on its end";
            return Err(FaultKind::Denied.because(text));
        }
        if let Some(limit) = options.time() {
            self.check_hours_left(&running, limit)?;
        }

        let raised = match waiting.is_empty() && options.has_fixed_mem() {
            true => self.plan_raise(target, &running, options)?,
            false => Vec::new(),
        };
        let (growth, level) = encoded_size(options);
        if !actor.admin {
            self.accounts.quotas.check_size(
                &job.user,
                growth as u64,
                &self.cluster.conf().users,
            )?;
        }

        let (now, before) = (self.out.now, options_bytes(job));
        if target.index.is_none() {
            self.withdraw_further_demands(target.job);
        }
        let job = self.jobs.edit(target.job);
        job.level = job.level.max(level);
        match target.index {
            Some(index) => job.vary(index, options, None),
            None => replace_spec(job, spec, options),
        }
        if job.begin().is_some_and(|begin| begin > now) {
            let ready = job.results.with(Status::Ready).into_owned();
            job.results.set(&ready, Status::Blocked);
        }
        let bytes = job.bytes.saturating_add(options_bytes(job)).saturating_sub(before);
        let old_bytes = std::mem::replace(&mut job.bytes, bytes);
        self.accounts.quotas.recount(&self.jobs[target.job], old_bytes);
        for id in self.selected_attempts(selection, Attempt::is_prefetched) {
            self.revoke_queue_of(id);
        }
        if let Some(limit) = options.time() {
            for &id in &running {
                self.set_time_limit(id, limit);
            }
        }
        for (member, mem) in raised {
            self.raise_mem(member, mem, options);
        }
        self.out.event(EventKind::Updated { job: target });
        Ok(waiting.len() + running.len() as u64)
    }

    /// The job's spec with `options` set over `present`, if that is a job which its queue would accept.
    fn updated_spec(
        &self,
        job: &Job,
        mut present: Options,
        options: &Options,
    ) -> Result<JobSpec, Fault> {
        present.retain(|option| *option != JobOption::Now);
        let options = self.refit_to_queues(&present, options, &job.user)?;
        let spec = JobSpec { options, ..JobSpec::clone(&job.spec) };
        spec.check()?;
        Ok(spec)
    }
}

/// A delay counts from the submission, so one that an update gives becomes the time at which it ends.
fn with_fixed_begin(options: &Options, now: Timestamp) -> Options {
    let mut options = options.clone();
    if let Some(when) = options.begin() {
        options.set(JobOption::Begin(When::At(when.resolve(now))));
    }
    options
}

fn check_mutability(
    job: &Job,
    selection: &ElementSelection,
    options: &Options,
    any_waiting: bool,
) -> Result<(), Fault> {
    let target = selection.target;
    let own_indexes = job.spec.options.array().map(|array| &array.indexes);
    let refusal = if options.is_empty() {
        "the update names no option".into()
    } else if options.iter().any(|option| option.mutability() == Mutability::Fixed) {
        "an update can change a job's name, comment, account, queue, resources, limits, start time and retries; \
         for anything else, submit it again"
            .into()
    } else if options.array().is_some_and(|array| Some(&array.indexes) != own_indexes) {
        format!(
            "--array can change only the throttle of job {target}, so it must name the same indexes"
        )
    } else if target.index.is_some() && !options.iter().all(JobOption::is_per_element) {
        format!(
            "one element can get other resources, time or priority; the rest belongs to job {}",
            job.id
        )
    } else if job.spec.options.image().is_some()
        && options.requirements().any(|it| it.label == Runtime::LABEL)
    {
        format!("job {target} has an image, so its container runtime is settled")
    } else if !any_waiting
        && options.iter().any(|option| option.mutability() == Mutability::WhileWaiting)
    {
        format!(
            "job {target} is running, so its queue, resources and start time are settled; it can only get more --mem"
        )
    } else {
        return Ok(());
    };
    Err(FaultKind::Conflict.because(refusal))
}

/// Replaces the job's spec. An option that is set for the whole job also replaces the values of
/// single elements.
fn replace_spec(job: &mut Job, spec: JobSpec, changed: &Options) {
    job.spec = Arc::new(spec);
    if job.progress().is_some() {
        let is_kept =
            |old: &JobOption| changed.iter().all(|new| !new.replaces(old) && !new.excludes(old));
        job.progress_mut().variants.edit_overrides(|overrides| overrides.retain(is_kept));
    }
}

/// The encoded size of the job's options and its elements' overrides, which is all that an update
/// can change.
fn options_bytes(job: &Job) -> u32 {
    let overrides = job.progress().map_or(0, |progress| progress.variants.overrides_bytes());
    (codec::encode(&job.spec.options).len() + overrides).try_into().unwrap_or(u32::MAX)
}
