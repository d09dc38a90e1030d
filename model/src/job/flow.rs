//! Jobs that are submitted together as a graph, and the files by which their results are cached.

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::{JobOption, JobSpec};
use crate::limits::{FLOW_EDGES, JOBS_PER_LIST, JOBS_PER_SUBMISSION, STEPS_PER_FLOW};
use crate::{Invalid, JobId, Timestamp, invalid};

/// Makes a job one step of a workflow's run. Either every job of a submission is a step, or none
/// is.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowStep {
    pub flow_name: BString,
    /// The steps that must be done first, by position in the submission. All are earlier, so there
    /// is no cycle. The controller turns them into `--after-ok`.
    pub after: Vec<u32>,
    /// Unless this is set, the step's failure cancels every step that has not started.
    pub keep_going: bool,
    /// The submission that the step belongs to, which the controller fills in.
    pub flow: FlowId,
    /// The step submits the next stage of its run, once the steps in `after` have ended in any way.
    pub is_planner: bool,
    /// The planner that submitted this step, unless the step is in its run's first stage.
    pub planned_by: Option<JobId>,
    /// The run's stages, if it has several. The controller adds each new stage to the steps that
    /// have not ended.
    pub stages: Vec<FlowId>,
}

impl FlowStep {
    /// The stages of the step's run, as far as the step knows them.
    pub fn known_stages(&self) -> &[FlowId] {
        if self.stages.is_empty() { std::slice::from_ref(&self.flow) } else { &self.stages }
    }
}

/// One *stage* of a workflow's run: the steps of one submission, which have consecutive ids. The
/// first id of the first stage names the run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowId {
    pub first: JobId,
    pub steps: u32,
}

impl FlowId {
    pub fn jobs(self) -> impl Iterator<Item = JobId> {
        (0..self.steps).map(move |position| self.job(position))
    }

    pub fn job(self, position: u32) -> JobId {
        JobId(self.first.0.saturating_add(position.into()))
    }

    pub fn position(self, job: JobId) -> Option<usize> {
        let position = job.0.checked_sub(self.first.0)?;
        (position < self.steps.into()).then_some(position as usize)
    }
}

/// A step's place in its run, as listings show it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowStepInfo {
    pub flow: FlowId,
    pub flow_name: BString,
    /// The steps of the same run that this step waits or waited for.
    pub after: Vec<JobId>,
    /// See [`FlowStep::stages`].
    pub stages: Vec<FlowId>,
    pub is_planner: bool,
}

impl FlowStepInfo {
    /// The id of the step's run.
    pub fn run(&self) -> JobId {
        self.stages.first().unwrap_or(&self.flow).first
    }
}

/// A BLAKE3 hash.
pub type Digest = [u8; 32];

/// What a step reads and writes. Paths are relative to the job's folder, unless absolute.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Files {
    /// The folder of cached results, as an absolute path.
    pub cache: String,
    /// Identifies the step from one run to the next, however the step is edited.
    pub identity: Digest,
    pub definition: Definition,
    pub inputs: Vec<String>,
    pub outputs: Vec<FlowOutput>,
    pub reuse: Reuse,
    /// Intermediate files that nothing needs once this step is done.
    pub spent: Vec<FlowOutput>,
    /// How many of the first inputs are passed to a function as its input bytes.
    pub fed: u32,
    /// The name of the cache's folder for the receipts of the step's run.
    pub run: String,
    /// When the step was planned, by the clock of the cache's file system.
    pub planned_at: Timestamp,
    /// What the step must find in its inputs before it starts.
    pub expected: Vec<Expected>,
    /// The version that each output had when the step was planned.
    pub output_versions: Vec<Version>,
    pub named: Vec<NamedFile>,
    /// A short hash of each variable in the key, to say which one has changed.
    pub variables: Vec<(String, u32)>,
    /// The steps that read the files in `spent`, and may have made links to them.
    pub spent_by: Vec<StepRef>,
}

/// A hash of the names, sizes and times of a file or of all that is in a folder, which is the same
/// on every host. It is 0 for a path that does not exist.
pub type Version = u64;

/// What one input holds. A host whose view of the file system lags waits until it sees the same.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Expected {
    /// A position in [`Files::inputs`].
    pub input: u32,
    pub content: ExpectedContent,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExpectedContent {
    /// The user's file has this digest, or has been written since the step was planned.
    Source(Digest),
    /// The output of a step that is up to date has this digest.
    Made(Digest),
    /// The input is, holds or lies in this output of that step, whose receipt has its digest.
    Pending(StepRef, u32),
}

/// Another step of the same run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum StepRef {
    /// A step of the same stage, by position.
    Position(u32),
    /// A step of an earlier stage.
    Job(JobId),
}

impl StepRef {
    pub fn job(self, stage: FlowId) -> JobId {
        match self {
            Self::Position(position) => stage.job(position),
            Self::Job(job) => job,
        }
    }
}

/// A word of a step's command that is no declared input. If the word names a file that the step does
/// not change, the file is part of the step's key.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamedFile {
    pub path: String,
    /// The command plainly only reads the file, so a change to the file is someone else's.
    pub is_only_read: bool,
    /// The file may be a folder.
    pub may_be_folder: bool,
    /// The file's version when the step was planned, unless each host may have a file of its own.
    pub version: Option<Version>,
    /// The word looks like a destination, as after `--log`, so a change to the file is the step's.
    pub is_destination: bool,
}

/// The parts of a step's cache key that need no file, kept apart to say which one changed.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Definition {
    pub command: Digest,
    pub variables: Digest,
    pub image: Digest,
}

/// A declared output.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowOutput {
    pub path: String,
    pub is_folder: bool,
    /// The cache keeps the output's hash, but no copy.
    pub is_intermediate: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reuse {
    #[default]
    Allowed,
    /// The step runs even if the cache has a result, and replaces that result.
    Forced,
    /// The step always runs, and nothing is stored.
    Never,
}

/// Checks what concerns the jobs of one submission together.
pub fn check_submission(jobs: &[JobSpec]) -> Result<(), Invalid> {
    let steps: Vec<_> = jobs.iter().filter_map(|job| job.options.step()).collect();
    if steps.is_empty() {
        return match (1..=JOBS_PER_SUBMISSION).contains(&jobs.len()) {
            true => Ok(()),
            false => Err(invalid!("a submission must have 1 to {JOBS_PER_SUBMISSION} jobs")),
        };
    }
    if steps.len() != jobs.len() {
        return Err(invalid!("either every job of a submission is a workflow's step, or none is"));
    }
    if steps.len() > STEPS_PER_FLOW {
        return Err(invalid!("a workflow may run at most {STEPS_PER_FLOW} steps"));
    }
    if steps.iter().map(|step| step.after.len()).sum::<usize>() > FLOW_EDGES {
        return Err(invalid!("a workflow may have at most {FLOW_EDGES} dependencies"));
    }
    let first_planner = steps[0].planned_by;
    for (position, (job, step)) in (0..).zip(jobs.iter().zip(steps)) {
        let refuse = |why: String| Err(invalid!("the step at position {position} {why}"));
        if let Some(later) = step.after.iter().find(|&&other| other >= position) {
            return refuse(format!("waits for position {later}, which is not an earlier one"));
        }
        if step.after.len() + job.options.dependencies().count() > JOBS_PER_LIST {
            return refuse(format!("may depend on at most {JOBS_PER_LIST} others"));
        }
        if step.planned_by != first_planner {
            return refuse("has another planner than the first step".into());
        }
        if job.options.key().is_some() || job.options.has(JobOption::Now) {
            return refuse("cannot have --key or --now".into());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(after: &[u32]) -> JobSpec {
        let step = FlowStep { after: after.into(), ..FlowStep::default() };
        JobSpec {
            options: [JobOption::FlowStep(step.into())].into_iter().collect(),
            ..JobSpec::default()
        }
    }

    #[test]
    fn a_step_waits_only_for_earlier_ones() {
        assert_eq!(check_submission(&[step(&[]), step(&[0]), step(&[0, 1])]), Ok(()));
        for wrong in [[step(&[1]), step(&[])], [step(&[]), step(&[1])]] {
            assert!(check_submission(&wrong).unwrap_err().0.contains("not an earlier one"));
        }
        assert!(check_submission(&[step(&[]), JobSpec::default()]).is_err());
    }
}
