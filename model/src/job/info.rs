//! Jobs as queries show them.

use std::str::FromStr;
use std::time::Duration;

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::paths::Destination;
use super::{Exit, JobSpec, MemberInfo, Outcome};
use crate::fault::Fault;
use crate::units::{Gpus, Size};
use crate::{Invalid, JobId, JobRef, Timestamp, invalid};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobState {
    Pending,
    Held,
    Running,
    Suspended,
    Done,
    Failed,
    Cancelled,
}

impl JobState {
    pub const ALL: [Self; 7] = [
        Self::Pending,
        Self::Held,
        Self::Running,
        Self::Suspended,
        Self::Done,
        Self::Failed,
        Self::Cancelled,
    ];

    pub fn name(self) -> &'static str {
        ["pending", "held", "running", "suspended", "done", "failed", "cancelled"][self as usize]
    }

    pub fn has_ended(self) -> bool {
        matches!(self, Self::Done | Self::Failed | Self::Cancelled)
    }
}

impl FromStr for JobState {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let name = text.trim().to_ascii_lowercase().replace("canceled", "cancelled");
        Self::ALL.into_iter().find(|state| state.name() == name).ok_or_else(|| {
            invalid!("{text:?} is not a state; they are {}", Self::ALL.map(Self::name).join(", "))
        })
    }
}

impl std::fmt::Display for JobState {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(self.name())
    }
}

/// The number of elements in each state.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts([u64; 7]);

impl std::ops::Index<JobState> for Counts {
    type Output = u64;

    fn index(&self, state: JobState) -> &u64 {
        &self.0[state as usize]
    }
}

impl std::ops::IndexMut<JobState> for Counts {
    fn index_mut(&mut self, state: JobState) -> &mut u64 {
        &mut self.0[state as usize]
    }
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, more: Self) {
        for state in JobState::ALL {
            self[state] += more[state];
        }
    }
}

/// Shows the states that occur, as in `2 running, 98 pending`.
impl std::fmt::Display for Counts {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let present = JobState::ALL.into_iter().filter(|&state| self[state] > 0);
        f.write_str(
            &Vec::from_iter(present.map(|state| format!("{} {state}", self[state]))).join(", "),
        )
    }
}

impl Counts {
    pub fn total(&self) -> u64 {
        self.0.iter().sum()
    }

    pub fn ended(&self) -> u64 {
        self[JobState::Done] + self[JobState::Failed] + self[JobState::Cancelled]
    }

    /// The state of a job with these elements.
    pub fn overall(&self) -> JobState {
        use JobState::{Cancelled, Done, Failed, Held, Pending, Running, Suspended};
        let by_weight = [Running, Suspended, Pending, Held, Failed, Cancelled];
        by_weight.into_iter().find(|&state| self[state] > 0).unwrap_or(Done)
    }
}

/// Why a job waits, or why it ended. The code is text so that old clients can show new reasons.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reason {
    pub code: String,
    /// The text may quote users' bytes, so show it through [`crate::text::printable`].
    pub text: String,
}

impl Reason {
    pub fn new(code: &str, text: impl Into<String>) -> Self {
        Self { code: code.into(), text: text.into() }
    }
}

/// A row of `xcectl jobs`: a job, a whole array, or one element.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobInfo {
    pub id: JobId,
    pub index: Option<u32>,
    pub name: BString,
    pub user: String,
    pub queue: String,
    pub state: JobState,
    /// The exit of a job that has ended. For an array, the highest exit of any element.
    pub exit: Option<Exit>,
    pub reason: Option<Reason>,
    /// The number of the latest attempt, or 0 before the first. For an array, the highest of any
    /// element.
    pub attempt: u32,
    /// The hosts on which the job runs, or last ran.
    pub hosts: Vec<String>,
    pub submitted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    /// The elements in each state, if the row is for a whole array.
    pub counts: Option<Counts>,
    pub cpus: u32,
    pub mem: Option<Size>,
    pub gpus: Gpus,
    pub time_limit: Option<Duration>,
    pub priority: i32,
    /// How the latest attempt's post-exec ended.
    pub post_exec: Option<Exit>,
    /// Bytes of stdout and stderr that all attempts spooled for an attached client.
    pub spooled: u64,
    /// The job's place in its workflow, if the job is a workflow's step.
    pub step: Option<super::FlowStepInfo>,
}

impl JobInfo {
    pub fn reference(&self) -> JobRef {
        JobRef { job: self.id, index: self.index }
    }
}

/// What `xcectl show` shows.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobDetail {
    pub info: JobInfo,
    /// The request without `--env` and `--input`. Only the owner and administrators get it, or the
    /// paths below.
    pub spec: Option<JobSpec>,
    /// Where standard output and standard error go, or `None` for a whole array.
    pub output: Option<[Destination; 2]>,
    pub checkpoint_dir: Option<BString>,
    pub checkpoints: Option<Checkpoints>,
    /// The attempts, oldest first. A whole array lists some of the attempts that run or did not
    /// succeed.
    pub attempts: Vec<AttemptInfo>,
    /// A better `--mem` than the job's, by its user's jobs of the same name.
    pub suggested_mem: Option<Size>,
    pub goodput: Option<super::Goodput>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoints {
    pub count: u32,
    pub last_at: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttemptInfo {
    /// The element's index, if the job is an array.
    pub index: Option<u32>,
    pub number: u32,
    pub host: String,
    /// The CPUs that the attempt was granted. `mem` and `gpus` are also as granted.
    pub cpus: u32,
    pub mem: Option<Size>,
    pub gpus: Vec<String>,
    pub started_at: Timestamp,
    /// The outcome and the reason are set once the attempt has ended.
    pub outcome: Option<Outcome>,
    pub reason: Option<Reason>,
    /// The members of a parallel job, in the order in which they joined.
    pub members: Vec<MemberInfo>,
    /// What each task had of a GPU, if that was less than all of it.
    pub gpu_share: Option<Gpus>,
    /// The queue and the account that the attempt is charged to. The queue is empty in the rows of format 1.
    pub queue: String,
    pub account: Option<BString>,
    /// The GPUs of each host that an exclusive attempt kept others from.
    pub blocked_gpus: Vec<(String, u32)>,
    /// The attempt's latest steps, oldest first.
    pub steps: Vec<super::StepInfo>,
    /// How the time went since the element's last attempt, once this one has ended.
    pub goodput: Option<Box<super::Goodput>>,
    pub first_failure: Option<Box<super::FirstFailure>>,
}

/// What a listing adds to a row if its filter asks for that.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RowDetail {
    /// The request without its script and variables, in each job's first row of a page. Only the owner
    /// and administrators get more of it than the resources and the dependencies.
    pub request: Option<JobSpec>,
    /// The latest attempts of a job that is no array, or of an element, oldest first.
    pub attempts: Vec<AttemptInfo>,
}

/// What `xcectl why` shows, and the answer to a dry run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Explanation {
    pub reason: Reason,
    /// The numbers and names in the reason's text, for programs.
    pub facts: Vec<(String, Fact)>,
    pub expected_start: Option<Timestamp>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fact {
    Number(u64),
    Text(String),
    Jobs(Vec<JobId>),
    Time(Timestamp),
}

impl From<Reason> for Explanation {
    fn from(reason: Reason) -> Self {
        Self { reason, facts: Vec::new(), expected_start: None }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Submitted {
    /// The jobs' ids, in the order of the request.
    pub ids: Vec<JobId>,
    /// Warnings for the user, such as that a job fits no host today.
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Controlled {
    /// The number of elements that the verb acted on.
    pub affected: u64,
    /// The jobs in which the verb could act on no element, and why.
    pub refused: Vec<(JobRef, Fault)>,
}
