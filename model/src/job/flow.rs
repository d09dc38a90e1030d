//! Jobs that are submitted together as a graph, and the files by which their results are cached.

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::{JobOption, JobSpec};
use crate::limits::{FLOW_EDGES, JOBS_PER_LIST, JOBS_PER_SUBMISSION, STEPS_PER_FLOW};
use crate::{Invalid, JobId, invalid};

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
    /// The run that the step belongs to, which the controller fills in.
    pub flow: FlowId,
}

/// One run of a workflow. The run's steps have consecutive ids, and the first id names the run.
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
    for (position, (job, step)) in (0..).zip(jobs.iter().zip(steps)) {
        let refuse = |why: String| Err(invalid!("the step at position {position} {why}"));
        if let Some(later) = step.after.iter().find(|&&other| other >= position) {
            return refuse(format!("waits for position {later}, which is not an earlier one"));
        }
        if step.after.len() + job.options.dependencies().count() > JOBS_PER_LIST {
            return refuse(format!("may depend on at most {JOBS_PER_LIST} others"));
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
