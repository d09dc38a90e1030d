//! Starting and finishing the steps of a running job.

use xce_model::AttemptId;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{StepInfo, StepOutcome};
use xce_model::limits::STEP_RECORDS;
use xce_model::signal::Signal;
use xce_protocol::message::{Action, StepId, StepPlacement};

use super::State;
use super::control::ElementSelection;
use crate::state::command::StartStep;
use crate::state::jobs::lookup::one_element;

impl State {
    pub(super) fn start_step(&mut self, start: StartStep) -> Result<StepPlacement, Fault> {
        let StartStep { attempt: AttemptId { job, index, .. }, generation, mut step } = start;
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
        let record = step.record.take();
        progress.steps.insert((index, number), step);
        if let Some(record) = record {
            let records = &mut self.jobs.edit_attempt(start.attempt).steps;
            records.insert(number, StepInfo { number, started_at: self.out.now, ..*record });
            if records.len() > STEP_RECORDS {
                let ended =
                    records.values().find(|it| it.ended_at.is_some()).or(records.values().next());
                records.remove(&ended.map_or(number, |it| it.number));
            }
        }
        Ok(placement)
    }

    pub(super) fn signal_step(
        &mut self,
        selection: &ElementSelection,
        step: u32,
        signal: Signal,
    ) -> Result<u64, Fault> {
        let target = selection.target;
        let job = &self.jobs[target.job];
        let id = StepId { job: job.id, index: one_element(&job.results, target)?, number: step };
        if job.step(id).is_none() {
            return Err(FaultKind::NotFound.because(format!("{id} is not running")));
        }
        self.signal(selection, signal, Action::SignalStep { step, signal })
    }

    pub(super) fn finish_step(&mut self, id: StepId, outcome: Option<StepOutcome>) {
        let Some(job) = self.job(id.job).filter(|job| job.step(id).is_some()) else { return };
        let Some(number) = job.attempt(id.index).map(|attempt| attempt.number) else { return };
        let job = self.jobs.edit(id.job);
        let step = job.progress_mut().steps.remove(&(id.index, id.number));
        if let Some(record) = job.attempt_mut(id.index).and_then(|it| it.steps.get_mut(&id.number))
        {
            (record.ended_at, record.outcome) = (Some(self.out.now), outcome);
        }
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
