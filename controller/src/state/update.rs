//! Changing the options of a live job, or of one of its elements.

use std::sync::Arc;
use std::time::Duration;

use xce_model::event::EventKind;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{JobOption, JobSpec, Options, Runtime};
use xce_protocol::codec;

use super::control::Selection;
use super::submit::{fit_to_queue, pin_begin};
use super::{Actor, Attempt, Job, State, Status};

/// How far an option can be changed after submission.
#[derive(PartialEq)]
enum Reach {
    /// At any time.
    Always,
    /// It counts for attempts that have not started.
    Waiting,
    Never,
}

fn reach(option: &JobOption) -> Reach {
    use JobOption::*;
    match option {
        Name(_) | Comment(_) | Account(_) | Priority(_) | Time(_) | Retries(_) | RetryDelay(_)
        | MemGrowth(_) | Array(_) => Reach::Always,
        Queue(_) | Cpus(_) | Mem(_) | Disk(_) | Gpus(_) | Resource(_) | Require(_) | Type(_)
        | Exclusive | Begin(_) | NoRequeue => Reach::Waiting,
        _ => Reach::Never,
    }
}

fn is_per_element(option: &JobOption) -> bool {
    use JobOption::*;
    matches!(
        option,
        Cpus(_)
            | Mem(_)
            | Disk(_)
            | Gpus(_)
            | Resource(_)
            | Require(_)
            | Exclusive
            | Time(_)
            | Priority(_)
    )
}

impl State {
    pub(super) fn update(
        &mut self,
        selection: &Selection,
        options: &Options,
        actor: &Actor,
    ) -> Result<u64, Fault> {
        let target = selection.target;
        let waiting = self
            .selected(selection, &[Status::Blocked, Status::Ready, Status::Held, Status::Prefetch]);
        let running = self.selected_attempts(selection, |attempt| !attempt.is_ahead());
        let job = &self.stored.jobs[&target.job];
        check_reach(job, selection, options, !waiting.is_empty())?;
        let spec = self.updated_spec(job, options)?;
        let longer = |limit: Duration| {
            let mut limits = running.iter().filter_map(|&id| self.attempt(id)?.shape.time_limit);
            limits.any(|old| limit > old)
        };
        if !actor.admin && options.time().is_some_and(longer) {
            let text = "only an administrator can give a running job more time, as other jobs count on its end";
            return Err(FaultKind::Denied.because(text));
        }

        if !actor.admin {
            let growth = codec::encode(options).len() as u64;
            self.loads.check_size(&job.user, growth, &self.stored.conf.users)?;
        }

        let (now, before) = (self.stored.now, options_bytes(job));
        let job = self.edit(target.job);
        match target.index {
            Some(index) => job.vary(index, options.iter().cloned(), None),
            None => replace_spec(job, spec, options),
        }
        if job.begin().is_some_and(|begin| begin > now) {
            let ready = job.results.with(Status::Ready).into_owned();
            job.results.set(&ready, Status::Blocked);
        }
        let bytes = job.bytes.saturating_add(options_bytes(job)).saturating_sub(before);
        let old_bytes = std::mem::replace(&mut job.bytes, bytes);
        self.loads.recount(&self.stored.jobs[&target.job], old_bytes);
        for id in self.selected_attempts(selection, Attempt::is_ahead) {
            self.recall_with(id);
        }
        for (&id, limit) in running.iter().zip(options.time().into_iter().cycle()) {
            self.set_time_limit(id, limit);
        }
        self.event(EventKind::Updated { job: target });
        Ok(waiting.len() + running.len() as u64)
    }

    /// The job's spec with the options set, if that is a job which its queue would accept.
    fn updated_spec(&self, job: &Job, options: &Options) -> Result<JobSpec, Fault> {
        let mut spec = JobSpec::clone(&job.spec);
        spec.options.retain(|option| *option != JobOption::Now);
        spec.options.extend(options.iter().cloned());
        pin_begin(&mut spec.options, self.stored.now);
        let queue = match options.queue() {
            Some(name) => Some(self.accepting_queue(Some(name), &job.user)?),
            None => self.stored.conf.queue(job.queue()),
        };
        queue.map_or(Ok(()), |queue| fit_to_queue(&mut spec.options, queue))?;
        spec.check()?;
        Ok(spec)
    }
}

fn check_reach(
    job: &Job,
    selection: &Selection,
    options: &Options,
    any_waiting: bool,
) -> Result<(), Fault> {
    let target = selection.target;
    let own_indexes = job.spec.options.array().map(|array| &array.indexes);
    let refusal = if options.is_empty() {
        "the update names no option".into()
    } else if options.iter().any(|option| reach(option) == Reach::Never) {
        "an update can change a job's name, comment, account, queue, resources, limits, start time and retries; \
         for anything else, submit it again"
            .into()
    } else if options.array().is_some_and(|array| Some(&array.indexes) != own_indexes) {
        format!(
            "--array can change only the throttle of job {target}, so it must name the same indexes"
        )
    } else if target.index.is_some() && !options.iter().all(is_per_element) {
        format!(
            "one element can get other resources, time or priority; the rest belongs to job {}",
            job.id
        )
    } else if job.spec.options.image().is_some()
        && options.requirements().any(|it| it.label == Runtime::LABEL)
    {
        format!("job {target} has an image, so its container runtime is settled")
    } else if !any_waiting && options.iter().any(|option| reach(option) == Reach::Waiting) {
        format!("job {target} is running, so its queue, resources and start time are settled")
    } else {
        return Ok(());
    };
    Err(FaultKind::Conflict.because(refusal))
}

/// What is set for the whole job also replaces what single elements had for the same option.
fn replace_spec(job: &mut Job, spec: JobSpec, changed: &Options) {
    job.spec = Arc::new(spec);
    if job.progress().is_some() {
        for variant in &mut job.progress_mut().variants {
            variant.overrides.retain(|old| changed.iter().all(|new| !new.replaces(old)));
        }
    }
}

/// Of all that an update can change.
fn options_bytes(job: &Job) -> u32 {
    let variants = job.progress().into_iter().flat_map(|progress| &progress.variants);
    let all = variants.map(|variant| &variant.overrides).chain([&job.spec.options]);
    all.map(|options| codec::encode(options).len()).sum::<usize>().try_into().unwrap_or(u32::MAX)
}
