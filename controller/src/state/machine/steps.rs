//! Starting and finishing the steps of a running job.

use xce_model::AttemptId;
use xce_model::fault::{Fault, FaultKind};
use xce_protocol::message::{StepId, StepPlacement};

use super::State;
use crate::state::command::StartStep;

impl State {
    pub(super) fn start_step(&mut self, start: StartStep) -> Result<StepPlacement, Fault> {
        let StartStep { attempt: AttemptId { job, index, .. }, generation, step } = start;
        let overtaken = || FaultKind::Again.because("the job has just changed");
        let attempt = self.jobs.attempt(start.attempt).ok_or_else(overtaken)?;
        if let Some(placement) = self.jobs[job].step_with_key(index, step.key) {
            return Ok(placement);
        }
        if attempt.generation() != generation || !self.jobs[job].has_room_for_step(index, &step) {
            return Err(overtaken());
        }
        let progress = self.jobs.edit(job).progress_mut();
        let made = &mut progress.notes.entry(index).or_default().steps;
        let number = std::mem::replace(made, made.saturating_add(1));
        let placement = step.placement(StepId { job, index, number });
        progress.steps.insert((index, number), step);
        Ok(placement)
    }

    pub(super) fn finish_step(&mut self, id: StepId) {
        let Some(job) = self.job(id.job).filter(|job| job.step(id).is_some()) else { return };
        let Some(number) = job.attempt(id.index).map(|attempt| attempt.number) else { return };
        let step = self.jobs.edit(id.job).progress_mut().steps.remove(&(id.index, id.number));
        for (tasks, _) in step.into_iter().flat_map(|step| step.members) {
            self.order_steps(AttemptId {
                job: id.job,
                index: id.index,
                number,
                member: tasks.member,
            });
        }
    }
}
