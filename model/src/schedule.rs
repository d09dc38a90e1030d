//! What a scheduler is told, and what it may decide. The built-in one and an external one get the
//! same stream of [`Change`]s, and their [`Decision`]s pass the same checks.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cluster::{ClusterConf, Preempt, Reservation};
use crate::host::{HostState, Offer};
use crate::job::{Layout, Placements, Requirement};
use crate::units::{Gpus, Size};
use crate::{AttemptId, JobId, Timestamp};

/// Amounts of resources, for one task.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Resources {
    pub cpus: u32,
    /// Zero if the job did not ask.
    pub mem: Size,
    pub disk: Size,
    pub gpus: Gpus,
    /// Counted resources, of the host or shared, by name.
    pub resources: Vec<(String, u64)>,
}

/// All that placement depends on. Elements of one shape can stand in for each other.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Shape {
    pub user: String,
    pub queue: String,
    pub priority: i32,
    pub need: Resources,
    /// Its CPUs, memory and GPUs are then what the type costs on each host.
    pub task_type: Option<String>,
    pub requirements: Vec<Requirement>,
    pub exclusive: bool,
    pub time_limit: Option<Duration>,
    /// A host on which it has just failed, to be used only if no other could ever take it.
    pub avoid: Option<String>,
    /// It may be ended and run again.
    pub requeueable: bool,
    /// Only for a parallel job. Its members all have this shape, and hold a multiple of its need.
    pub layout: Option<Layout>,
}

/// A job has one demand for each shape among its elements, which is nearly always one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DemandId {
    pub job: JobId,
    pub variant: u32,
}

/// Elements that wait for nothing but resources.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Demand {
    pub id: DemandId,
    pub shape: Arc<Shape>,
    /// How many may start now, which a throttle can make fewer than are waiting.
    pub count: u32,
    pub submitted_at: Timestamp,
    /// How long elements like these have been seen to take, if [`Decision::Prefetch`] is allowed.
    pub pace: Option<Duration>,
}

/// What one attempt holds on a host.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub need: Resources,
    /// The ids of its GPUs.
    pub devices: Vec<String>,
}

impl Grant {
    /// In all. A member whose tasks each have a share of a GPU has only that share as its need.
    pub fn gpus(&self) -> Gpus {
        Gpus(self.need.gpus.share().saturating_mul(self.devices.len() as u32))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allocation {
    pub attempt: AttemptId,
    pub host: String,
    pub shape: Arc<Shape>,
    pub grant: Grant,
    /// When it started, moved on by the time that it has been suspended.
    pub since: Timestamp,
    pub activity: Activity,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activity {
    Running,
    /// By its user. It keeps all that it holds.
    Suspended,
    /// By [`Decision::Preempt`]. It has lent its CPUs until [`Decision::Resume`].
    Preempted,
    /// It has been told to end, and soon will.
    Stopping,
}

/// The elements that wait on a worker for a slot of their own shape.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrefetchQueue {
    pub shape: Arc<Shape>,
    pub count: u32,
    /// The job of the first of them.
    pub first: JobId,
    pub recalled: bool,
}

/// How a running elastic job may change, in members.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ElasticBounds {
    pub shape: Arc<Shape>,
    /// It takes no fewer newcomers than this at once, as it is below its least size.
    pub missing: u32,
    /// It lost them, and is soon requeued unless it gets them back.
    pub is_owed: bool,
    /// The most newcomers that it takes.
    pub room: u32,
    /// How many it can do without.
    pub surplus: u32,
}

/// What is remembered of a user's ended attempts.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// CPU seconds held, decayed up to `at`.
    pub cpu_seconds: f64,
    pub at: Timestamp,
    /// The latest run times, newest last.
    pub recent_runs: Vec<Duration>,
}

/// Each states a new value in full, and replaces the last for the same thing.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Change {
    Conf(Arc<ClusterConf>),
    InactiveQueues(Vec<String>),
    Reservations(Vec<Reservation>),
    /// A host takes work if it is `ok` and `connected`.
    Host {
        name: String,
        offer: Arc<Offer>,
        state: HostState,
        connected: bool,
    },
    /// It holds no allocation by then.
    HostRemoved(String),
    Demand(Demand),
    DemandRemoved(DemandId),
    Allocated(Allocation),
    Released {
        host: String,
        attempt: AttemptId,
    },
    PrefetchQueue {
        host: String,
        backlog: Option<PrefetchQueue>,
    },
    Usage {
        user: String,
        usage: Usage,
    },
    /// `None` once the attempt is over.
    ElasticBounds {
        attempt: AttemptId,
        bounds: Option<ElasticBounds>,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Decision {
    /// Starts the demand's first `count` elements.
    Start {
        demand: DemandId,
        host: String,
        count: u32,
    },
    /// Adds them to the host's [`PrefetchQueue`], so that no slot there waits for a round trip.
    Prefetch {
        demand: DemandId,
        host: String,
        count: u32,
    },
    /// Asks for the backlog back. Its elements wait again once the worker has given them up.
    RevokePrefetch {
        host: String,
    },
    Preempt {
        attempt: AttemptId,
        how: Preempt,
    },
    Resume {
        attempt: AttemptId,
    },
    /// Starts the first element of a demand that has a layout: on all of these hosts, or on none.
    StartParallel {
        demand: DemandId,
        placements: Placements,
    },
    /// Adds members to an elastic job, within its [`ElasticBounds`].
    Grow {
        attempt: AttemptId,
        placements: Placements,
    },
    /// Tells a member that its job can do without to leave.
    Shrink {
        member: AttemptId,
    },
}
