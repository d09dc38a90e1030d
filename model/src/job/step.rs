//! The record of a step: what it held, how it ended, and what it used.

use std::time::Duration;

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::Exit;
use crate::Timestamp;
use crate::resources::Resources;
use crate::units::Size;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepInfo {
    pub number: u32,
    pub name: BString,
    /// The step's hosts as [`crate::hostlist::compress`] writes them, and their number.
    pub hosts: String,
    pub host_count: u32,
    pub tasks: u32,
    /// What the step has of its job's resources, on all hosts together.
    pub resources: Resources,
    pub started_at: Timestamp,
    /// A step that was running when its attempt ended has no end of its own.
    pub ended_at: Option<Timestamp>,
    /// The outcome is what the step's client has reported, if it lived to do so.
    pub outcome: Option<StepOutcome>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepOutcome {
    /// The worst exit of any task.
    pub exit: Option<Exit>,
    pub has_timed_out: bool,
    /// The sums over all tasks.
    pub used: ProcessUse,
    /// The highest peak of memory of any task, with that task's rank and host.
    pub largest_task: (Size, u32, String),
}

/// What a process has used, with the children that it has waited for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessUse {
    pub cpu_time: Duration,
    /// The part of `cpu_time` that was spent in the kernel.
    pub system_time: Duration,
    pub peak_mem: Size,
}

impl std::ops::AddAssign for ProcessUse {
    fn add_assign(&mut self, more: Self) {
        self.cpu_time = self.cpu_time.saturating_add(more.cpu_time);
        self.system_time = self.system_time.saturating_add(more.system_time);
        self.peak_mem.0 = self.peak_mem.0.saturating_add(more.peak_mem.0);
    }
}
