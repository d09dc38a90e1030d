//! Workflows: jobs of one submission that wait for each other.

use std::sync::Arc;

use xce_model::JobRef;
use xce_model::job::{Condition, Dependency, FlowId, FlowStep, FlowStepInfo, JobOption};

use super::job::{Job, UnmetDependency};

impl Job {
    /// Turns the positions that a new workflow step waits for into ordinary dependencies.
    pub fn join_flow(&mut self, flow: FlowId) {
        let Some(mut step) = self.spec.options.step().cloned() else { return };
        let after = std::mem::take(&mut step.after).into_iter();
        let jobs: Vec<_> = after.map(|position| JobRef::from(flow.job(position))).collect();
        let (condition, elements) = (Condition::Ok, self.results.shown_as(&[]));
        self.waits.extend(jobs.iter().map(|&on| UnmetDependency {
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
