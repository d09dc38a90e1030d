//! Workflows: jobs of one submission that wait for each other, and stop together.

use std::sync::Arc;

use xce_model::job::{Condition, Dependency, FlowId, FlowStep, FlowStepInfo, JobOption, Reason};
use xce_model::text::printable;
use xce_model::{JobId, JobRef};

use super::job::Wait;
use super::{Job, State, Status};

impl Job {
    /// Turns a new step's positions into dependencies like any other.
    pub(super) fn join_flow(&mut self, flow: FlowId) {
        let Some(mut step) = self.spec.options.step().cloned() else { return };
        let after = std::mem::take(&mut step.after).into_iter();
        let jobs: Vec<_> = after.map(|position| JobRef::from(flow.job(position))).collect();
        let (condition, elements) = (Condition::Ok, self.results.shown_as(&[]));
        self.waits.extend(jobs.iter().map(|&on| Wait {
            condition,
            on,
            elements: elements.clone(),
        }));

        let options = &mut Arc::make_mut(&mut self.spec).options;
        options.set(JobOption::FlowStep(Box::new(FlowStep { flow, ..step })));
        if !jobs.is_empty() {
            options.set(JobOption::After(Box::new(Dependency { condition, jobs })));
        }
    }

    pub(super) fn step_info(&self) -> Option<FlowStepInfo> {
        let FlowStep { flow, flow_name, .. } = self.spec.options.step()?;
        let dependencies = self.spec.options.dependencies().map(|(_, on)| on.job);
        let after = dependencies.filter(|&job| flow.position(job).is_some()).collect();
        Some(FlowStepInfo { flow: *flow, flow_name: flow_name.clone(), after })
    }
}

impl State {
    /// After a step has failed, nothing more of its run starts. What is running may finish, as its
    /// result will be of use to the next run.
    pub(super) fn stop_flow_of(&mut self, failed: &Job) {
        let Some(step) = failed.spec.options.step().filter(|step| !step.keep_going) else { return };
        let text = format!("step {} (job {}) failed", printable(failed.spec.name()), failed.id);
        let run = self.stored.jobs.range(step.flow.first..step.flow.job(step.flow.steps));
        let live: Vec<JobId> =
            run.filter(|(_, job)| job.ended_at.is_none()).map(|(&id, _)| id).collect();
        for id in live {
            let waiting = self.stored.jobs[&id].results.with_any(Status::WAITING);
            self.end_waiting(id, &waiting, Reason::new("dependency_failed", &text));
        }
    }
}
