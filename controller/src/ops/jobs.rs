//! Submitting and controlling jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{JobOption, Options, check_submission};
use xce_model::limits::{JOBS_PER_LIST, MEMBERS};
use xce_model::{JobId, invalid};
use xce_protocol::message::{JobControl, JobSub, JobVerb};

use super::{Context, Handled, Shared, Step};
use crate::commit::{Probe, Proposal};
use crate::state::{Command, Control, Digest, FromHistory, Job, Remains, Submit};

const FEW_JOBS: usize = 100;

impl Context<'_> {
    pub(super) fn submit(&self, submission: JobSub) -> Handled {
        let JobSub { environment, jobs, dry_run, .. } = &submission;
        let user = self.actor()?.user.clone();
        check_submission(jobs)?;
        environment.check()?;
        for (position, job) in jobs.iter().enumerate() {
            job.check().map_err(|cause| match jobs.len() {
                1 => cause,
                count => invalid!("job {} of {count}: {cause}", position + 1),
            })?;
            self.check_priority(&job.options)?;
        }
        let starts_now = jobs.iter().any(|job| job.options.has(JobOption::Now));
        if (starts_now || *dry_run) && jobs.len() > 1 {
            return Err(invalid!("--now and a dry run take one job at a time").into());
        }
        if self.shared.world.read().state.conf().hooks.on_submit.is_some() {
            return Ok(Step::Screen(user, submission));
        }
        self.shared.prepare_submission(&user, submission, BTreeMap::new()).map(Step::Propose)
    }

    pub(super) fn control(&self, control: JobControl) -> Handled {
        let JobControl { key, verb, jobs, only_states } = control;
        let actor = self.actor()?.clone();
        if jobs.len() > JOBS_PER_LIST {
            return Err(invalid!("one request may name at most {JOBS_PER_LIST} jobs").into());
        }
        match &verb {
            JobVerb::Update(options) => {
                options.check()?;
                self.check_priority(options)?;
            }
            JobVerb::Resize(resize) if resize.remove.len() > MEMBERS as usize => {
                return Err(invalid!("a job has at most {MEMBERS} members to remove").into());
            }
            JobVerb::Signal { signal, .. } | JobVerb::SignalTasks(signal) if !signal.is_valid() => {
                return Err(invalid!("there is no {signal}").into());
            }
            _ => {}
        }
        // Whoever ends jobs in bulk waits for history, or everyone's commits soon would.
        if jobs.len() > FEW_JOBS {
            self.shared.read_history(|_| Ok(()))?;
        }
        let mut from_history = FromHistory::default();
        let ids: BTreeSet<_> = jobs.iter().map(|target| target.job).collect();
        let mut found = self.shared.recall(ids.clone(), &mut from_history)?;
        if verb == JobVerb::Requeue {
            found.retain(|job| actor.may_manage(job));
            self.shared.recall_for_requeue(&ids, found, &mut from_history)?;
        }
        Ok(Command::Control(Control {
            actor,
            key: Some(key),
            verb,
            jobs,
            only_states,
            from_history,
        })
        .into())
    }

    fn check_priority(&self, options: &Options) -> Result<(), Fault> {
        let most = self.session.limits.max_priority;
        match options.priority().is_some_and(|asked| asked > most) && !self.actor()?.admin {
            true => Err(FaultKind::Denied.because(format!(
                "only an administrator may set --priority above {most}; lower your other jobs' instead"
            ))),
            false => Ok(()),
        }
    }
}

impl Shared {
    /// For a submission that has been checked.
    pub fn prepare_submission(
        &self,
        user: &str,
        JobSub { key, environment, jobs, dry_run }: JobSub,
        unamended: BTreeMap<u32, Digest>,
    ) -> Result<Proposal, Fault> {
        let starts_now = jobs.iter().any(|job| job.options.has(JobOption::Now));
        let mut from_history = FromHistory::default();
        let dependencies = jobs.iter().flat_map(|job| job.options.dependencies());
        self.recall(dependencies.map(|(_, on)| on.job).collect(), &mut from_history)?;
        let submit = Submit {
            user: user.into(),
            key,
            environment_id: Digest::of(&environment),
            environment: Arc::new(environment),
            jobs: jobs.into_iter().map(Arc::new).collect(),
            from_history,
            placements: Vec::new(),
            unamended,
        };
        Ok(match dry_run || starts_now {
            true => Proposal::Probe(Probe { submit, dry_run }),
            false => Proposal::Command(Command::Submit(submit)),
        })
    }

    /// Looks up in history those of the jobs that have left memory, and returns them.
    fn recall(
        &self,
        mut ids: BTreeSet<JobId>,
        from_history: &mut FromHistory,
    ) -> Result<Vec<Arc<Job>>, Fault> {
        if !ids.is_empty() {
            let state = &self.world.read().state;
            ids.retain(|&id| state.job(id).is_none() && id <= state.jobs().table().last_id());
        }
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        self.read_history(|history| {
            let mut found = Vec::new();
            for id in ids {
                let job = history.job(id)?;
                let remains = |job: &Arc<Job>| Remains {
                    user: job.user.to_string(),
                    results: job.results.clone(),
                };
                from_history.jobs.insert(id, job.as_ref().map(remains));
                found.extend(job);
            }
            Ok(found)
        })
    }

    /// A requeue needs the evicted jobs whole, and how the dependencies of all of them ended.
    fn recall_for_requeue(
        &self,
        ids: &BTreeSet<JobId>,
        evicted: Vec<Arc<Job>>,
        from_history: &mut FromHistory,
    ) -> Result<(), Fault> {
        let world = self.world.read();
        let jobs = ids.iter().filter_map(|&id| world.state.job(id)).chain(&evicted);
        let dependencies =
            jobs.flat_map(|job| job.spec.options.dependencies()).map(|(_, on)| on.job).collect();
        drop(world);
        self.recall(dependencies, from_history)?;
        if evicted.is_empty() {
            return Ok(());
        }
        self.read_history(|history| {
            for job in evicted {
                if let Some(environment) = history.environment(job.environment)? {
                    from_history.environments.insert(job.environment, environment);
                    from_history.revived.insert(job.id, job);
                }
            }
            Ok(())
        })
    }
}
