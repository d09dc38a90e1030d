//! Submitting a new job like an ended one. The copy then takes the path of any submission.

use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{Array, Environment, JobOption, JobSpec, JobState};
use xce_model::{IndexSet, JobRef, invalid};
use xce_protocol::message::{JobSub, Resubmit};

use super::{Context, Handled};
use crate::state::Job;

impl Context<'_> {
    pub(super) fn resubmit(&self, request: Resubmit) -> Handled {
        let Resubmit { key, job: target, only_states, revision, environment, dry_run } = request;
        let job = self.find(target)?.job;
        // The copy would run the owner's command, with the owner's secrets, as whoever asked.
        if self.actor()?.user != *job.user {
            return Err(FaultKind::Denied.because(format!(
                "job {target} belongs to {}, who alone may submit it again",
                job.user
            )));
        }
        let earlier = ended_part(&job, target, &only_states)?;
        let spec = earlier.revised(revision).map_err(|why| invalid!("job {target}: {why}"))?;
        let environment = environment.map_or_else(|| self.environment_of(&job), Ok)?;
        self.submit(JobSub { key, environment, jobs: vec![spec], dry_run })
    }

    fn environment_of(&self, job: &Job) -> Result<Environment, Fault> {
        let in_memory = self.shared.live.read().state.jobs().environment(job.environment).cloned();
        let kept = match in_memory {
            None => self.shared.read_history(|history| history.environment(job.environment))?,
            found => found,
        };
        kept.map(|environment| Environment::clone(&environment)).ok_or_else(|| {
            FaultKind::Conflict.because(format!(
                "the variables of job {}, with those of its --env, are no longer kept; --fresh-env gives it new ones",
                job.id
            ))
        })
    }
}

/// The request of the elements that are meant, which must all have ended. A single element has the
/// options with which it last ran.
fn ended_part(job: &Job, target: JobRef, only_states: &[JobState]) -> Result<JobSpec, Fault> {
    let refuse = |why: &str| Err(FaultKind::Conflict.because(format!("job {target} {why}")));
    let mut indexes = job.results.shown_as(only_states);
    if let Some(index) = target.index {
        indexes &= IndexSet::from([index]);
    }
    let Some(first) = indexes.min() else { return refuse("has nothing in that state") };
    let ended = Vec::from_iter(JobState::ALL.into_iter().filter(|state| state.has_ended()));
    if !indexes.is_subset(&job.results.shown_as(&ended)) {
        return refuse("has not ended; change it with `xcectl update`, or cancel it first");
    }
    let mut options = job.options_of(if indexes.len() == 1 { job.variant_of(first) } else { 0 });
    if let Some(throttle) = options.array().map(|array| array.throttle) {
        options.set(JobOption::Array(Box::new(Array { indexes, throttle })));
    }
    Ok(JobSpec { options, ..JobSpec::clone(&job.spec) })
}
