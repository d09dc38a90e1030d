//! Telling a parallel job's first failure from those that followed it, and holding its host to account.

use xce_model::AttemptId;
use xce_model::job::{Ending, FirstFailure, Outcome, StopCause, TaskFailure};

use super::State;
use crate::state::cluster::Rule;
use crate::state::hosts::Evidence;
use crate::state::jobs::Attempt;

impl State {
    pub(super) fn trace_first_failure(
        &mut self,
        id: AttemptId,
        attempt: &Attempt,
        outcome: &Outcome,
    ) -> Option<FirstFailure> {
        let gang =
            attempt.gang.as_ref().filter(|_| self.cluster.follows(Rule::FirstFailuresAreTraced))?;
        let (job, hosts) = (&self.jobs[id.job], attempt.roster_hosts());
        let user = job.user.to_string();
        if outcome.is_success() {
            self.hosts.forget_failed_tasks_of(&user, &hosts);
        }
        if !outcome.is_fault() || attempt.intent.is_some() {
            return None;
        }
        // The job has lived through the failures of its earlier steps.
        let steps = job.notes(id.index).map_or(0, |notes| notes.steps);
        let is_of_last_step = |task: &TaskFailure| Some(task.step) == steps.checked_sub(1);
        let tasks = || gang.failed_tasks.iter().filter(|(_, task)| is_of_last_step(task));
        let is_of_task = outcome.ending == Ending::Finished;
        let (failure, is_evidence) = if is_of_task {
            let (host, first) = tasks().min_by_key(|(_, task)| task.at)?;
            let text = format!("task {} {}", first.rank, first.exit);
            // What fails alike on two hosts is the program.
            let is_alone = tasks().all(|(other, task)| other == host || task.exit != first.exit);
            (FirstFailure { host: host.clone(), text }, is_alone)
        } else {
            let is_broken =
                matches!(outcome.ending, Ending::HostLost | Ending::Stopped(StopCause::GpuFailed));
            (
                FirstFailure { host: attempt.host.clone(), text: attempt.reason(outcome).text },
                is_broken,
            )
        };
        if is_evidence && hosts.iter().any(|host| *host != failure.host) {
            let (at, text) = (self.out.now, failure.text.clone());
            let evidence = Evidence { job: id.job, user, at, is_of_task, text };
            self.hosts.add_evidence(&failure.host, evidence, &mut self.out);
        }
        Some(failure)
    }
}
