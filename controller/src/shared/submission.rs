//! Preparing submissions and requeues for the log, with what they need to know from history. The
//! state machine cannot read history, so that is looked up here and logged with the command.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use xce_model::JobId;
use xce_model::fault::Fault;
use xce_model::job::JobOption;
use xce_protocol::message::JobSub;

use super::Shared;
use crate::commit::{Probe, Proposal};
use crate::state::{Affiliation, Command, Digest, EvictedJob, FromHistory, Job, SubmitCommand};

impl Shared {
    /// Turns a submission that has been checked into a proposal.
    pub fn prepare_submission(
        &self,
        (user, affiliation): (&str, Affiliation),
        JobSub { key, environment, jobs, dry_run }: JobSub,
        unamended: BTreeMap<u32, Digest>,
    ) -> Result<Proposal, Fault> {
        let starts_now = jobs.iter().any(|job| job.options.has(JobOption::Now));
        let mut from_history = FromHistory::default();
        let dependencies = jobs.iter().flat_map(|job| job.options.dependencies());
        self.look_up_evicted(dependencies.map(|(_, on)| on.job).collect(), &mut from_history)?;
        let submit = SubmitCommand {
            user: user.into(),
            key,
            environment_id: Digest::of(&environment),
            environment: Arc::new(environment),
            jobs: jobs.into_iter().map(Arc::new).collect(),
            from_history,
            placements: Vec::new(),
            unamended,
            affiliation,
        };
        Ok(match dry_run || starts_now {
            true => Proposal::Probe(Probe { submit, dry_run }),
            false => Proposal::Command(Command::Submit(submit)),
        })
    }

    /// Looks up in history those of the jobs that have left memory, and returns them.
    pub fn look_up_evicted(
        &self,
        mut ids: BTreeSet<JobId>,
        from_history: &mut FromHistory,
    ) -> Result<Vec<Arc<Job>>, Fault> {
        if !ids.is_empty() {
            let state = &self.live.read().state;
            ids.retain(|&id| state.job(id).is_none() && id <= state.jobs().table().last_id());
        }
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        self.read_history(|history| {
            let mut found = Vec::new();
            for id in ids {
                let job = history.job(id)?;
                let evicted = |job: &Arc<Job>| EvictedJob {
                    user: job.user.to_string(),
                    results: job.results.clone(),
                };
                from_history.jobs.insert(id, job.as_ref().map(evicted));
                found.extend(job);
            }
            Ok(found)
        })
    }

    /// A requeue needs the evicted jobs whole, and how the dependencies of all of them ended.
    pub fn look_up_for_requeue(
        &self,
        ids: &BTreeSet<JobId>,
        evicted: Vec<Arc<Job>>,
        from_history: &mut FromHistory,
    ) -> Result<(), Fault> {
        let live = self.live.read();
        let jobs = ids.iter().filter_map(|&id| live.state.job(id)).chain(&evicted);
        let dependencies =
            jobs.flat_map(|job| job.spec.options.dependencies()).map(|(_, on)| on.job).collect();
        drop(live);
        self.look_up_evicted(dependencies, from_history)?;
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
