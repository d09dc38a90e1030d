//! Suspending and resuming jobs on request.

use std::time::Duration;

use xce_model::fault::{Fault, FaultKind};
use xce_model::units::Span;
use xce_model::{AttemptId, JobId};

use super::State;
use super::control::ElementSelection;
use crate::state::cluster::Rule;
use crate::state::command::Actor;
use crate::state::jobs::{Attempt, Pause};

impl State {
    pub(super) fn suspend(
        &mut self,
        selection: &ElementSelection,
        actor: &Actor,
    ) -> Result<u64, Fault> {
        let running = |a: &Attempt| !a.is_prefetched() && a.may_pause() && a.intent.is_none();
        let (ids, target) = (self.selected_attempts(selection, running), selection.target);
        if !self.selected_attempts(selection, |it| it.pause.is_none() && !it.may_pause()).is_empty()
        {
            return Err(FaultKind::Conflict
                .because(format!("job {target} is in the middle of lending its GPUs; try again")));
        }
        let allowance = |id| self.suspension_left(id).filter(|_| !actor.admin);
        let pauses = Vec::from_iter(ids.into_iter().map(|id| (id, allowance(id))));
        if let Some(most) = self.longest_suspension(target.job)
            && pauses.iter().any(|(_, left)| *left == Some(Duration::ZERO))
        {
            return Err(FaultKind::Conflict.because(format!(
                "job {target} has been suspended for {}, which is all that its queue allows",
                Span(most)
            )));
        }
        if !pauses.is_empty() && target.index.is_none() && self.jobs[target.job].results.is_array()
        {
            self.freeze_array(target.job);
        }
        for &(id, longest) in &pauses {
            self.pause(id, Pause::suspension(self.out.now, longest));
        }
        Ok(pauses.len() as u64)
    }

    /// Keeps further elements from starting. Short ones end before the order to suspend them
    /// arrives, and others would take their slots.
    fn freeze_array(&mut self, job: JobId) {
        self.jobs.edit(job).progress_mut().frozen = true;
        let prefetched = self.jobs[job].attempts().filter(|(_, attempt)| attempt.is_prefetched());
        for id in Vec::from_iter(prefetched.map(|(id, _)| id)) {
            self.revoke_queue_of(id);
        }
    }

    /// A suspended job keeps all that it holds while its clock stands still. Without this bound its
    /// owner could keep a host for ever, whatever the queue's time limit.
    fn longest_suspension(&self, job: JobId) -> Option<Duration> {
        let queue = self.conf().queue(self.job(job)?.queue())?;
        Some(queue.max_time?.0).filter(|_| self.cluster.follows(Rule::SuspensionIsLimited))
    }

    /// How much longer the attempt's owner may keep it suspended, if that is limited.
    pub(super) fn suspension_left(&self, id: AttemptId) -> Option<Duration> {
        Some(
            self.longest_suspension(id.job)?
                .saturating_sub(self.jobs.attempt(id)?.suspended_by_owner),
        )
    }

    pub(super) fn resume(&mut self, selection: &ElementSelection) -> Result<u64, Fault> {
        let target = selection.target;
        let paused = |preempted| {
            self.selected_attempts(selection, |a| {
                a.pause.is_some_and(|it| it.preempted == preempted)
            })
        };
        let ids = paused(false);
        let thaws = target.index.is_none() && self.jobs[target.job].is_frozen();
        if ids.is_empty() && !thaws && !paused(true).is_empty() {
            let text =
                format!("job {target} was preempted, and resumes by itself when there is room");
            return Err(FaultKind::Conflict.because(text));
        }
        if thaws {
            self.jobs.edit(target.job).progress_mut().frozen = false;
        }
        for &id in &ids {
            self.unpause(id);
        }
        Ok(ids.len().max(thaws.into()) as u64)
    }

    /// Resumes the job's attempts that have been suspended for as long as they may be.
    pub(super) fn resume_overdue(&mut self, job: JobId) {
        let is_due = |attempt: &Attempt| attempt.resumes_at().is_some_and(|at| at <= self.out.now);
        let due = self.jobs[job].attempts().filter(|(_, attempt)| is_due(attempt));
        for whole in Vec::from_iter(due.map(|(whole, _)| whole)) {
            self.unpause(whole);
        }
    }
}
