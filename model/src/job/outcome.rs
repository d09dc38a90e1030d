//! How an attempt ended.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Timestamp;
use crate::gpu::{GpuOffence, GpuUse};
use crate::signal::Signal;
use crate::units::Size;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub ending: Ending,
    /// How the job's first process ended, if it ever ran.
    pub exit: Option<Exit>,
    pub ended_at: Timestamp,
    /// The run time by the monotonic clock, without the time for which the attempt was suspended.
    pub run_time: Duration,
    pub cpu_time: Duration,
    pub peak_mem: Size,
    /// The exit of the first post-exec command that failed, or else of the last.
    pub post_exec: Option<Exit>,
    /// Bytes of stdout and stderr spooled for an attached client.
    pub spooled: [u64; 2],
    /// The results, if the job is a function and its call returned.
    pub calls: Option<Box<super::Calls>>,
    /// What the attempt did with its GPUs, if they were measured.
    pub gpu_use: Option<Box<GpuUse>>,
    /// The part of `cpu_time` that was spent in the kernel. It is not measured for functions.
    #[serde(default)]
    pub system_time: Duration,
    /// The first task of the member's latest step that failed before it was told to stop.
    pub failed_task: Option<Box<TaskFailure>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskFailure {
    pub step: u32,
    pub rank: u32,
    pub exit: Exit,
    pub at: Timestamp,
}

/// The failure that a parallel job's other failures have followed from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FirstFailure {
    pub host: String,
    pub text: String,
}

impl Outcome {
    /// The outcome of an attempt of which nothing was measured.
    pub fn bare(ending: Ending, ended_at: Timestamp) -> Self {
        Self {
            ending,
            exit: None,
            ended_at,
            run_time: Duration::ZERO,
            cpu_time: Duration::ZERO,
            peak_mem: Size(0),
            post_exec: None,
            spooled: [0; 2],
            calls: None,
            gpu_use: None,
            system_time: Duration::ZERO,
            failed_task: None,
        }
    }

    /// Whether the attempt is known to have ended before any command of its owner's ran.
    pub fn is_unstarted(&self) -> bool {
        let may_come_early = matches!(
            self.ending,
            Ending::NotStarted
                | Ending::HostFault(_)
                | Ending::LaunchFailed(_)
                | Ending::PreExecFailed(_)
                | Ending::Postponed(_)
                | Ending::Stopped(_)
        );
        may_come_early && self.exit.is_none() && self.run_time.is_zero()
    }

    /// Whether something broke, as against a success, a limit of time, or somebody's decision.
    pub fn is_fault(&self) -> bool {
        match self.ending {
            Ending::Finished => !self.is_success(),
            Ending::OutOfMemory | Ending::ShepherdDied => true,
            _ => self.ending.is_host_failure(),
        }
    }

    /// A job that XCE ended is never a success, whatever it exited with.
    pub fn is_success(&self) -> bool {
        matches!(self.ending, Ending::Finished | Ending::Cached) && self.exit == Some(Exit::Code(0))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// The job ended by itself.
    Finished,
    Stopped(StopCause),
    TimeLimit,
    OutOfMemory,
    /// The job cannot start, for a cause of its own such as a missing program or folder.
    LaunchFailed(String),
    /// A pre-exec command failed, or the prolog did for this job and not for others.
    PreExecFailed(String),
    /// The job never started, for a cause that lies with the host. The host is closed.
    HostFault(String),
    /// The job never started, because its worker was leaving or had a fault that may pass.
    NotStarted,
    /// The attempt's shepherd died, so the result is unknown. The job's processes were killed.
    ShepherdDied,
    /// The controller gave the attempt up with its host.
    HostLost,
    /// A step did not have to run, as the cache had its result.
    Cached,
    /// The job ended by itself, but a workflow's step left out an output or a function returned too
    /// much.
    BadOutput(String),
    /// A workflow's step never started, because another run holds its outputs. It waits in the
    /// queue, and tries again.
    Postponed(String),
    GpuOffence(GpuOffence),
}

impl Ending {
    /// Whether the host is the cause, and not the job.
    pub fn is_host_failure(&self) -> bool {
        use StopCause::{GpuFailed, Superseded, WorkerStopped};
        matches!(self, Self::HostLost | Self::HostFault(_) | Self::NotStarted)
            || matches!(self, Self::Stopped(GpuFailed | Superseded | WorkerStopped))
    }
}

/// Why XCE ended an attempt.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum StopCause {
    Cancelled,
    Requeued,
    Preempted,
    /// The attempt's host drains, and the job is elastic or asked to checkpoint and move.
    Drained,
    WorkerStopped,
    /// The controller has given the attempt up, so it gets no grace period and no post-exec.
    Superseded,
    /// The member's elastic job goes on without it, or has too few members to go on.
    Resized,
    /// The end of another member has ended the job.
    JobOver,
    /// One of the attempt's GPUs has failed.
    GpuFailed,
    /// An account wants back what the attempt has borrowed of its guarantee.
    Reclaimed,
    /// The attempt has no time limit, and its account's budget is spent.
    OverBudget,
    /// Like `JobOver`, after the failure of another member.
    JobFailed,
    /// No member has shown progress for the job's `--stall-after`.
    Stalled,
}

impl StopCause {
    /// Whether a job that can checkpoint gets to do so first.
    pub fn allows_checkpoint(self) -> bool {
        self.is_preemption() || matches!(self, Self::Drained | Self::WorkerStopped)
    }

    /// Whether the attempt makes way for others.
    pub fn is_preemption(self) -> bool {
        matches!(self, Self::Preempted | Self::Resized | Self::Reclaimed | Self::OverBudget)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(u8),
    Signal(Signal),
}

impl Exit {
    pub fn code(self) -> Option<u8> {
        if let Self::Code(code) = self { Some(code) } else { None }
    }

    pub fn signal(self) -> Option<Signal> {
        if let Self::Signal(signal) = self { Some(signal) } else { None }
    }

    /// The status as a shell reports it: the code, or 128 plus the signal.
    pub fn shell_status(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => signal.0.saturating_add(128),
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Code(code) => write!(f, "exited with code {code}"),
            Self::Signal(signal) => write!(f, "was killed by {signal}"),
        }
    }
}
