//! What a scheduler is told, and what it may decide. The built-in one and an external one get the
//! same stream of [`Change`]s, and their [`Decision`]s pass the same checks.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::account::Spent;
use crate::cluster::{ClusterConf, Preempt, Reservation};
use crate::host::{HostState, Offer};
use crate::job::Placements;
use crate::resources::Grant;
use crate::shape::Shape;
use crate::units::Size;
use crate::{AttemptId, JobId, Timestamp};

/// A job has one demand for each shape among its elements, which is nearly always one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DemandId {
    pub job: JobId,
    /// The elements' variant in the low bits. For a job that has named several queues, the high bits hold the
    /// position of this demand's queue among them.
    pub variant: u32,
}

impl DemandId {
    const QUEUE_SHIFT: u32 = 28;

    pub fn in_queue(self, choice: usize) -> Self {
        Self { variant: Self::split(self.variant).1 | (choice as u32) << Self::QUEUE_SHIFT, ..self }
    }

    /// The position of the queue, and the variant of the elements.
    pub fn split(variant: u32) -> (usize, u32) {
        ((variant >> Self::QUEUE_SHIFT) as usize, variant % (1 << Self::QUEUE_SHIFT))
    }

    pub fn queue_choice(self) -> usize {
        Self::split(self.variant).0
    }
}

/// Elements that wait for nothing but resources.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Demand {
    pub id: DemandId,
    pub shape: Arc<Shape>,
    /// How many elements may start now. An array's throttle can make this fewer than are waiting.
    pub count: u32,
    pub submitted_at: Timestamp,
    /// How long elements like these have been seen to take, if [`Decision::Prefetch`] is allowed.
    pub run_time_estimate: Option<Duration>,
}

/// What one member of a job holds on its host. An ordinary job is its own single member.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allocation {
    pub attempt: AttemptId,
    pub host: String,
    pub shape: Arc<Shape>,
    pub grant: Grant,
    /// When the member started, plus the time for which it has been suspended.
    pub since: Timestamp,
    pub activity: Activity,
    /// The host memory that the member has besides its grant, for the contents of its GPUs.
    pub offloaded: Size,
    /// [`Decision::Offload`] has been tried on the member, and has failed.
    pub keeps_gpus: bool,
    /// The member has been told to end within its queue's grace time.
    pub has_deadline: bool,
}

impl Allocation {
    /// A member that is running from `since`.
    pub fn started(
        attempt: AttemptId,
        host: String,
        shape: Arc<Shape>,
        grant: Grant,
        since: Timestamp,
    ) -> Self {
        Self {
            attempt,
            host,
            shape,
            grant,
            since,
            activity: Activity::Running,
            offloaded: Size(0),
            keeps_gpus: false,
            has_deadline: false,
        }
    }

    /// Whether the member has been told to end. One that has lent its CPUs keeps that activity meanwhile.
    pub fn is_leaving(&self) -> bool {
        self.activity == Activity::Stopping || self.has_deadline
    }

    /// What the member holds at present, which is its grant without what it has lent.
    pub fn held(&self) -> Cow<'_, Grant> {
        let mut held = Cow::Borrowed(&self.grant);
        if self.offloaded.0 > 0 {
            held.to_mut().resources.mem.0 += self.offloaded.0;
        }
        if self.activity.is_preempted() {
            held.to_mut().resources.cpus = 0;
        }
        if self.activity == Activity::Offloaded {
            let held = held.to_mut();
            (held.resources.gpus, held.gpus) = Default::default();
        }
        held
    }

    /// What the member must get back before it can resume.
    pub fn lent(&self) -> Grant {
        let mut lent = Grant::of_cpus(self.grant.resources.cpus);
        if self.activity == Activity::Offloaded {
            (lent.resources.gpus, lent.gpus) = (self.grant.resources.gpus, self.grant.gpus.clone());
        }
        lent
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activity {
    Running,
    /// The job was suspended by its user, and keeps all that it holds.
    Suspended,
    /// The job was suspended by [`Decision::Preempt`], and has lent its CPUs until
    /// [`Decision::Resume`].
    Preempted,
    /// The member has been told to end, and soon will.
    Stopping,
    /// The contents of the job's GPUs are on their way to the host, after [`Decision::Offload`].
    Offloading,
    /// Like `Preempted`, and the job has lent its GPUs too.
    Offloaded,
}

impl Activity {
    /// Whether the job waits for [`Decision::Resume`].
    pub fn is_preempted(self) -> bool {
        matches!(self, Self::Preempted | Self::Offloaded)
    }
}

/// The elements that wait on a worker for a slot of their own shape.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrefetchQueue {
    pub shape: Arc<Shape>,
    pub count: u32,
    /// The job of the first element in the queue.
    pub first: JobId,
    /// The worker has been asked to give the elements back.
    pub is_revoked: bool,
}

/// How a running elastic job may change, in members.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ElasticBounds {
    pub shape: Arc<Shape>,
    /// How many members the job lacks to reach its least size. It grows by at least this many at
    /// once.
    pub missing: u32,
    /// The job lost the missing members, and is soon requeued unless they are replaced.
    pub is_owed: bool,
    /// The most members that the job can add.
    pub room: u32,
    /// How many members the job can do without.
    pub surplus: u32,
}

/// The room that is kept for a job's next attempt, while the last one's members end.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RestartClaim {
    pub shape: Arc<Shape>,
    pub hosts: Vec<String>,
}

/// What is remembered of a user's ended attempts.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct UserUsage {
    /// The seconds for which the jobs without an account have run, each times its weight, decayed up to `at`.
    pub cpu_seconds: f64,
    pub at: Timestamp,
    /// The latest run times, newest last.
    pub recent_runs: Vec<Duration>,
    /// Like `cpu_seconds`, for the jobs of each account.
    pub by_account: BTreeMap<String, f64>,
}

/// A change to what a scheduler knows. Each states a new value in full, which replaces the last
/// value for the same thing.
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
    /// The host has been removed, after all of its allocations were released.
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
        queue: Option<PrefetchQueue>,
    },
    Usage {
        user: String,
        usage: UserUsage,
    },
    /// An elastic job's new bounds, which are `None` once the attempt is over.
    ElasticBounds {
        attempt: AttemptId,
        bounds: Option<ElasticBounds>,
    },
    /// What some of the accounts that have a budget have spent of it.
    Spent(Vec<Spent>),
    /// A parallel job's attempt is ending after a fault, and the job may run again. The claim is
    /// `None` once the attempt is over.
    Restarting {
        attempt: AttemptId,
        claim: Option<RestartClaim>,
    },
}

impl Change {
    /// The shape that the change carries, if it has one.
    pub fn shape(&self) -> Option<&Shape> {
        match self {
            Self::Demand(Demand { shape, .. })
            | Self::Allocated(Allocation { shape, .. })
            | Self::PrefetchQueue { queue: Some(PrefetchQueue { shape, .. }), .. }
            | Self::ElasticBounds { bounds: Some(ElasticBounds { shape, .. }), .. }
            | Self::Restarting { claim: Some(RestartClaim { shape, .. }), .. } => Some(shape),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Decision {
    /// Starts the demand's first `count` elements.
    Start {
        demand: DemandId,
        host: String,
        count: u32,
    },
    /// Adds the demand's first `count` elements to the host's [`PrefetchQueue`], so that no slot
    /// there waits for a round trip.
    Prefetch {
        demand: DemandId,
        host: String,
        count: u32,
    },
    /// Asks for the prefetch queue back. Its elements wait again once the worker has given them up.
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
    /// Stops a member that its elastic job can do without.
    Shrink {
        member: AttemptId,
    },
    /// Suspends a job so that it lends its GPUs too, if their contents fit into this much of the host's
    /// memory. The job goes on running if they cannot be moved.
    Offload {
        attempt: AttemptId,
        room: Size,
    },
    /// Ends a job within its queue's grace time, or only this member if the job can spare it.
    Reclaim {
        attempt: AttemptId,
        claim: Claim,
    },
}

/// Why a job must give up what it holds.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Claim {
    /// This account wants back what it is guaranteed.
    Guarantee(String),
    /// This account's budget is spent.
    Budget(String),
}
