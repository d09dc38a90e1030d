//! A run's steps, sorted by what became of them.

use std::time::Duration;

use xce_cli::format::joined;
use xce_model::Timestamp;
use xce_model::job::{JobInfo, JobState};
use xce_model::units::Span;
use xceclient::Flow;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StepStatus {
    Ran,
    Cached,
    Failed,
    Cancelled,
    Running,
    Waiting,
}

impl StepStatus {
    pub const ALL: [Self; 6] =
        [Self::Ran, Self::Cached, Self::Failed, Self::Cancelled, Self::Running, Self::Waiting];

    pub fn of(step: &JobInfo) -> Self {
        match step.state {
            JobState::Done if step.reason.as_ref().is_some_and(|it| it.code == "cached") => {
                Self::Cached
            }
            JobState::Done => Self::Ran,
            JobState::Failed => Self::Failed,
            JobState::Cancelled => Self::Cancelled,
            JobState::Running | JobState::Suspended => Self::Running,
            JobState::Pending | JobState::Held => Self::Waiting,
        }
    }

    pub fn name(self) -> &'static str {
        ["ran", "cached", "failed", "cancelled", "running", "waiting"][self as usize]
    }
}

/// A run, and the steps that were left out of it.
pub struct RunSummary {
    /// The submitted run, which has no steps if there was nothing to run.
    pub flow: Flow,
    pub up_to_date: usize,
    pub restored: usize,
    pub adopted: usize,
}

impl From<Flow> for RunSummary {
    fn from(flow: Flow) -> Self {
        Self { flow, up_to_date: 0, restored: 0, adopted: 0 }
    }
}

impl RunSummary {
    fn count(&self, status: StepStatus) -> usize {
        // A planner that has done its work is no step of the user's.
        let is_done_planner = |step: &JobInfo| {
            step.state == JobState::Done && step.step.as_ref().is_some_and(|it| it.is_planner)
        };
        self.flow
            .steps
            .iter()
            .filter(|step| StepStatus::of(step) == status && !is_done_planner(step))
            .count()
    }

    /// The number of steps in each status that occurs, with the status's name.
    pub fn counts(&self) -> impl Iterator<Item = (usize, &'static str)> {
        let submitted = StepStatus::ALL.map(|status| (self.count(status), status.name()));
        let left_out = [
            (self.restored, "restored"),
            (self.adopted, "adopted"),
            (self.up_to_date, "up to date"),
        ];
        submitted.into_iter().chain(left_out).filter(|(count, _)| *count > 0)
    }

    /// The time from the run's submission to its end, or to now.
    pub fn length(&self) -> Duration {
        self.flow.ended_at().unwrap_or_else(Timestamp::now).since(self.flow.submitted_at())
    }
}

impl std::fmt::Display for RunSummary {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Flow { name, id, steps } = &self.flow;
        let counts = joined(self.counts().map(|(count, what)| format!("{count} {what}")), ", ");
        let counts = if counts.is_empty() { "nothing was left to run".into() } else { counts };
        let verb = match self.flow.counts().overall() {
            _ if steps.is_empty() => return write!(f, "{name} has nothing to run: {counts}"),
            JobState::Failed => "failed".into(),
            state => format!("is {state}"),
        };
        write!(f, "{name} (run {}) {verb} after {}: {counts}", id.first, Span(self.length()))
    }
}
