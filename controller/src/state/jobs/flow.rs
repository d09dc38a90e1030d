//! Workflows: jobs that wait for each other, submitted in one stage or in several.

use std::sync::Arc;

use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{Condition, Dependency, FlowId, FlowStep, FlowStepInfo, JobOption, JobSpec};
use xce_model::{JobId, JobRef};

use super::Jobs;
use super::job::{Job, UnmetDependency};

impl Job {
    /// Turns the positions that a new workflow step waits for into ordinary dependencies.
    pub fn join_flow(&mut self, flow: FlowId, stages: &[FlowId]) {
        let Some(mut step) = self.spec.options.step().cloned() else { return };
        let after = std::mem::take(&mut step.after).into_iter();
        let jobs: Vec<_> = after.map(|position| JobRef::from(flow.job(position))).collect();
        let condition = if step.is_planner { Condition::Any } else { Condition::Ok };
        let elements = self.results.shown_as(&[]);
        self.waits.extend(jobs.iter().map(|&on| UnmetDependency {
            condition,
            on,
            elements: elements.clone(),
        }));

        self.set_step(FlowStep { flow, stages: stages.into(), ..step });
        if !jobs.is_empty() {
            let dependency = JobOption::After(Box::new(Dependency { condition, jobs }));
            Arc::make_mut(&mut self.spec).options.set(dependency);
        }
    }

    fn set_step(&mut self, step: FlowStep) {
        Arc::make_mut(&mut self.spec).options.set(JobOption::FlowStep(Box::new(step)));
    }

    pub(super) fn step_info(&self) -> Option<FlowStepInfo> {
        let step @ FlowStep { flow, flow_name, stages, .. } = self.spec.options.step()?;
        let dependencies = self.spec.options.dependencies().map(|(_, on)| on.job);
        let is_in_run = |&job: &_| step.known_stages().iter().any(|it| it.position(job).is_some());
        Some(FlowStepInfo {
            flow: *flow,
            flow_name: flow_name.clone(),
            after: dependencies.filter(is_in_run).collect(),
            stages: stages.clone(),
            is_planner: step.is_planner,
        })
    }
}

impl Jobs {
    /// The stages that a run has once a planner's submission has joined it. There are none for any
    /// other submission. A planner adds one stage, and only while it is meant to be running, so a
    /// run neither forks nor outlives its cancellation.
    pub fn stages_with(
        &self,
        new: FlowId,
        specs: &[Arc<JobSpec>],
        user: &str,
    ) -> Result<Vec<FlowId>, Fault> {
        const MOST_STAGES: usize = 256;
        let Some(id) = specs.first().and_then(|spec| spec.options.step()?.planned_by) else {
            return Ok(Vec::new());
        };
        let refuse = |why: &str| Err(FaultKind::Conflict.because(format!("job {id} {why}")));
        let is_running = |job: &Job| {
            let mut attempts = job.progress().into_iter().flat_map(|it| it.attempts.values());
            attempts.any(|attempt| attempt.stop_cause().is_none())
        };
        let planner = self.get(id).filter(|job| *job.user == user && is_running(job));
        let step = planner.and_then(|job| job.spec.options.step()).filter(|step| step.is_planner);
        let Some(step) = step else { return refuse("is not a running planner of yours") };
        match step.known_stages() {
            [.., last] if *last != step.flow => refuse("has submitted its stage already"),
            stages if stages.len() >= MOST_STAGES => {
                refuse(&format!("is in a run that has the most stages, {MOST_STAGES}"))
            }
            stages => Ok([stages, &[new]].concat()),
        }
    }

    /// Tells the live steps of a run's earlier stages of the stage that this job has opened.
    pub fn announce_stage(&mut self, first: JobId) {
        let step = self[first].spec.options.step();
        let stages = step.map(|step| step.stages.clone()).unwrap_or_default();
        let Some((_, earlier)) = stages.split_last() else { return };
        for id in self.live_steps(earlier) {
            if let Some(step) = self[id].spec.options.step().cloned() {
                self.edit(id).set_step(FlowStep { stages: stages.clone(), ..step });
            }
        }
    }

    /// Later steps mostly end later, so the search begins with the last.
    pub fn has_live_steps(&self, stages: &[FlowId]) -> bool {
        let table = self.table().by_id();
        let mut steps =
            stages.iter().rev().flat_map(|it| table.range(it.first..it.job(it.steps)).rev());
        steps.any(|(_, job)| job.ended_at.is_none())
    }

    /// The steps of these stages that have not ended.
    fn live_steps(&self, stages: &[FlowId]) -> Vec<JobId> {
        let table = self.table().by_id();
        let steps = stages.iter().flat_map(|it| table.range(it.first..it.job(it.steps)));
        steps.filter(|(_, job)| job.ended_at.is_none()).map(|(&id, _)| id).collect()
    }
}

#[cfg(test)]
mod tests {
    use xce_model::Timestamp;

    use super::*;
    use crate::state::digest::Digest;
    use crate::state::jobs::{JobTable, Status};

    #[test]
    fn a_failure_looks_only_at_the_steps_that_may_wait() {
        let (flow, now) = (FlowId { first: JobId(1), steps: 3 }, Timestamp(1));
        let mut jobs = Jobs::new(JobTable::default(), now);
        for (id, status) in [(1, Status::Running), (2, Status::Ready), (3, Status::Running)] {
            let spec = Arc::new(JobSpec::command(["true"]).unwrap());
            let mut job = Job::new(JobId(id), "ann", spec, Digest([0; 16]), now);
            job.set_step(FlowStep { flow, ..FlowStep::default() });
            job.results.set_one(0, status);
            jobs.add(job, &Arc::default());
            jobs.settle(JobId(id));
        }
        assert_eq!(jobs.take_waiting_steps(&[flow]), [JobId(2)]);
        assert!(jobs.take_waiting_steps(&[flow]).is_empty());

        jobs.edit(JobId(3)).results.set_one(0, Status::Blocked);
        assert_eq!(jobs.take_waiting_steps(&[flow]), [JobId(3)]);
    }
}
