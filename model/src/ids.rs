//! How jobs, array elements and attempts are named.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Invalid, invalid};

/// A job's id. Ids count up from 1, and none is used twice.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct JobId(pub u64);

/// A whole job, or one element of an array: `12` or `12_3`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobRef {
    pub job: JobId,
    pub index: Option<u32>,
}

/// One run of one element. A job that is not an array has the single element 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AttemptId {
    pub job: JobId,
    pub index: u32,
    /// An element's attempts are numbered from 1.
    pub number: u32,
    /// A parallel job's members are numbered from 1, and 0 names the whole attempt. An ordinary job
    /// always has 0.
    pub member: u32,
}

impl AttemptId {
    /// The attempt that this is, or is a member of.
    pub fn whole(self) -> Self {
        Self { member: 0, ..self }
    }

    pub fn is_member(self) -> bool {
        self.member > 0
    }
}

impl JobRef {
    pub fn element(job: JobId, index: u32) -> Self {
        Self { job, index: Some(index) }
    }
}

impl From<JobId> for JobRef {
    fn from(job: JobId) -> Self {
        Self { job, index: None }
    }
}

impl FromStr for JobRef {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parse = |text: &str| {
            Some(match text.split_once('_') {
                Some((job, index)) => Self::element(JobId(job.parse().ok()?), index.parse().ok()?),
                None => JobId(text.parse().ok()?).into(),
            })
        };
        parse(text.trim()).ok_or_else(|| {
            invalid!("{text:?} is not a job id; write 12, or 12_3 for an array element")
        })
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for JobRef {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.index {
            Some(index) => write!(f, "{}_{index}", self.job),
            None => self.job.fmt(f),
        }
    }
}

impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}_{}.{}", self.job, self.index, self.number)?;
        if self.is_member() { write!(f, "+{}", self.member) } else { Ok(()) }
    }
}
