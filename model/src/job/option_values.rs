//! The values of the job options that are more than a number or a text.

use std::time::Duration;

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::{JobOption, Options};
use crate::signal::Signal;
use crate::units::Size;
use crate::{IndexSet, JobRef, indexes};

/// A signal that tells a job that it will soon be ended, at its time limit or by a preemption.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    pub signal: Signal,
    pub before: Duration,
    /// The signal goes to the tasks of the job's steps, and not to its first process.
    pub is_for_tasks: bool,
}

/// A queue, and the options that a job has there once the queue's defaults are filled in.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueChoice {
    pub name: String,
    pub time: Option<Duration>,
    pub mem: Option<Size>,
    pub host_lost_after: Option<Duration>,
}

impl QueueChoice {
    pub fn of(options: &Options) -> Self {
        Self {
            name: options.queue().unwrap_or_default().into(),
            time: options.time(),
            mem: options.mem(),
            host_lost_after: options.host_lost_after(),
        }
    }

    /// Makes this the job's only queue.
    pub fn apply(&self, options: &mut Options) {
        use JobOption::*;
        options.retain(|option| {
            !matches!(option, Queue(_) | OtherQueues(_) | Time(_) | Mem(_) | HostLostAfter(_))
        });
        options.extend(
            [
                Some(Queue(self.name.clone())),
                self.time.map(Time),
                self.mem.map(Mem),
                self.host_lost_after.map(HostLostAfter),
            ]
            .into_iter()
            .flatten(),
        );
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Array {
    pub indexes: IndexSet,
    /// The most elements that may run at once.
    pub throttle: Option<u32>,
}

impl Array {
    /// Writes the array as `--array` takes it, with at most this many ranges.
    pub fn format(&self, ranges: usize) -> String {
        let throttle = self.throttle.map(|most| format!("%{most}"));
        indexes::format(&self.indexes, ranges) + &throttle.unwrap_or_default()
    }
}

/// Every one of `jobs` must meet the condition.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dependency {
    pub condition: Condition,
    pub jobs: Vec<JobRef>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Condition {
    /// The other job is done.
    Ok,
    /// The other job has ended in any way.
    Any,
    /// The other job has failed or was cancelled.
    Fail,
    /// The other job's element with the same index is done.
    Each,
    /// The other job is done, and its post-exec commands succeeded.
    Post,
    /// The other job has started, or has ended without.
    Start,
}

impl Condition {
    pub fn option_name(self) -> &'static str {
        match self {
            Self::Ok => "after-ok",
            Self::Any => "after-any",
            Self::Fail => "after-fail",
            Self::Each => "after-each",
            Self::Post => "after-post",
            Self::Start => "after-start",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sink {
    Discard,
    /// A pattern for [`super::paths`].
    File(BString),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Attach {
    Pipes,
    Pty(Terminal),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terminal {
    pub rows: u16,
    pub columns: u16,
}
