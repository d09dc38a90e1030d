//! What has happened in the cluster, in order.

use serde::{Deserialize, Serialize};

use crate::host::HostState;
use crate::job::{Exit, JobState, Reason};
use crate::{JobRef, Timestamp};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// Events are numbered from 1 with no gaps, and keep their numbers after a restart.
    pub sequence: u64,
    pub at: Timestamp,
    pub kind: EventKind,
}

/// An array's elements each start and end with an event of their own, and the whole array then
/// ends with one more. A verb that reaches many waiting elements makes one event for the array.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum EventKind {
    Submitted {
        job: JobRef,
        user: String,
        queue: String,
    },
    Started {
        job: JobRef,
        attempt: u32,
        host: String,
    },
    Ended {
        job: JobRef,
        state: JobState,
        exit: Option<Exit>,
        reason: Reason,
    },
    /// The job or element will run again.
    Requeued {
        job: JobRef,
        reason: Reason,
    },
    Held {
        job: JobRef,
    },
    Released {
        job: JobRef,
    },
    Suspended {
        job: JobRef,
    },
    Resumed {
        job: JobRef,
    },
    Updated {
        job: JobRef,
    },
    Checkpointed {
        job: JobRef,
    },
    Host {
        name: String,
        state: HostState,
        reason: Option<String>,
    },
    Queue {
        name: String,
        open: bool,
        active: bool,
    },
    /// The settings, a shared resource's count or a reservation changed.
    Configured,
    /// A controller has taken the lead.
    Leader {
        name: String,
    },
    /// An elastic job has a new generation of `size` members, of which `kept` were in the last.
    Resized {
        job: JobRef,
        generation: u32,
        size: u32,
        kept: u32,
    },
    /// Someone has used an administrator's rights, or has logged in. `action` is in words that
    /// follow the user's name.
    Administered {
        user: String,
        action: String,
    },
    /// The job has shown no progress for its `--stall-after`, and is about to be stopped.
    Stalled {
        job: JobRef,
    },
}

impl EventKind {
    /// The `kind` field in JSON.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Submitted { .. } => "submitted",
            Self::Started { .. } => "started",
            Self::Ended { .. } => "ended",
            Self::Requeued { .. } => "requeued",
            Self::Held { .. } => "held",
            Self::Released { .. } => "released",
            Self::Suspended { .. } => "suspended",
            Self::Resumed { .. } => "resumed",
            Self::Updated { .. } => "updated",
            Self::Checkpointed { .. } => "checkpointed",
            Self::Stalled { .. } => "stalled",
            Self::Host { .. } => "host",
            Self::Queue { .. } => "queue",
            Self::Configured => "configured",
            Self::Leader { .. } => "leader",
            Self::Resized { .. } => "resized",
            Self::Administered { .. } => "administered",
        }
    }

    pub fn job(&self) -> Option<JobRef> {
        match self {
            Self::Submitted { job, .. }
            | Self::Started { job, .. }
            | Self::Ended { job, .. }
            | Self::Requeued { job, .. }
            | Self::Held { job }
            | Self::Released { job }
            | Self::Suspended { job }
            | Self::Resumed { job }
            | Self::Updated { job }
            | Self::Resized { job, .. }
            | Self::Stalled { job }
            | Self::Checkpointed { job } => Some(*job),
            Self::Host { .. }
            | Self::Queue { .. }
            | Self::Configured
            | Self::Leader { .. }
            | Self::Administered { .. } => None,
        }
    }
}
