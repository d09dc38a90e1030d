//! Running elements again on request, whether they are running, have ended, or have left memory.

use xce_model::event::EventKind;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{Reason, StopCause};
use xce_model::{IndexSet, JobRef};

use super::State;
use super::control::ElementSelection;
use crate::state::cluster::Rule;
use crate::state::jobs::{Attempt, FromHistory, Status, bytes_of_waits, check_bytes_of_waits};

impl State {
    pub(super) fn requeue(
        &mut self,
        selection: &ElementSelection,
        from_history: &FromHistory,
    ) -> Result<u64, Fault> {
        let target = selection.target;
        let refuse = |why: &str| FaultKind::Conflict.because(format!("job {target} {why}"));
        let revived =
            from_history.revived.get(&target.job).filter(|_| self.job(target.job).is_none());
        let job = self.job(target.job).or(revived).cloned();
        let job =
            job.ok_or_else(|| refuse("ended too long ago to be requeued; submit it again"))?;
        let ended = job.results.with_any(Status::ENDED) & &selection.indexes;
        if job.spec.options.attach().is_some() {
            return Err(refuse("belongs to an `xcectl run`, and cannot run without it"));
        }
        if !job.spec.options.is_requeueable()
            && let Some(host) = self.hosts.with_stray(job.id, &ended)
        {
            return Err(refuse(&format!(
                "may still be running on {host}; wait until that host is back, or until an administrator has removed it"
            )));
        }
        let is_cancelled = |attempt: &Attempt| attempt.stop_cause() == Some(StopCause::Cancelled);
        let running = self.selected_attempts(selection, |a| !a.is_prefetched() && !is_cancelled(a));
        let all = &ended | IndexSet::from_iter(running.iter().map(|id| id.index));
        if all.is_empty() {
            return Ok(0);
        }
        if self.cluster.follows(Rule::DependenciesAreLimited) {
            check_bytes_of_waits(bytes_of_waits(&job, &all))?;
        }
        // The elements that never started have all their dependencies still before them.
        let unstarted = job.progress().map_or(ended.clone(), |progress| &ended - &progress.tried);
        let mut waits = match unstarted.is_empty() {
            true => Vec::new(),
            false => self.jobs.waits_for(&job, &unstarted, from_history)?,
        };
        if self.cluster.follows(Rule::RequeueWaitsForDependencies) {
            waits.extend(self.jobs.waits_for_rerun(&job, &(&all - unstarted)));
        }
        if !ended.is_empty() {
            self.cluster.settings.accepting_queue(Some(job.queue()), &job.user)?;
            if job.ended_at.is_some() {
                let limits = &self.cluster.conf().users;
                self.accounts.quotas.check(std::slice::from_ref(&job), limits)?;
            }
            if revived.is_some() {
                let environment = from_history.environments.get(&job.environment);
                self.jobs
                    .insert(job, environment.ok_or_else(|| refuse("has lost its environment"))?);
            }
            self.revive(target, &ended);
        }
        for &id in &running {
            self.stop(id, StopCause::Requeued);
        }
        let unsatisfiable = self.jobs.add_waits(target.job, waits, from_history);
        self.end_unsatisfiable(unsatisfiable);
        Ok(all.len())
    }

    pub(super) fn requeue_held(
        &mut self,
        selection: &ElementSelection,
        from_history: &FromHistory,
    ) -> Result<u64, Fault> {
        let affected = self.requeue(selection, from_history)?;
        if affected > 0 {
            self.hold(selection);
            for id in
                self.selected_attempts(selection, |it| it.stop_cause() == Some(StopCause::Requeued))
            {
                self.jobs.edit(id.job).progress_mut().held_when_back.insert(id.index);
            }
        }
        Ok(affected)
    }

    /// Makes ended elements wait again, with their retries restored.
    fn revive(&mut self, target: JobRef, indexes: &IndexSet) {
        let job = self.jobs.edit(target.job);
        job.results.set(indexes, Status::Blocked);
        job.results.forget_completions(indexes);
        let had_ended = job.ended_at.is_some();
        let progress = job.progress_mut();
        progress.frozen &= !had_ended;
        progress.delayed.remove_all(indexes);
        for (_, notes) in progress.notes.iter_mut().filter(|(index, _)| indexes.contains(**index)) {
            (notes.failures, notes.infrastructure_failures) = (0, 0);
        }
        self.out.event(EventKind::Requeued {
            job: target,
            reason: Reason::new("requeued", "was requeued"),
        });
    }
}
