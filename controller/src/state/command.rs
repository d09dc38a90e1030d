//! What the log holds. A command leaves nothing to choose when it is applied, so a release that
//! chooses differently still reads an old log the same way.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xce_model::cluster::{ClusterConf, Preempt};
use xce_model::fault::Fault;
use xce_model::host::Offer;
use xce_model::job::{Environment, JobSpec, JobState, Options, StepOutcome};
use xce_model::scheduler_interface::DemandId;
use xce_model::units::Size;
use xce_model::{AttemptId, IndexSet, JobRef, Timestamp};
use xce_protocol::message::{
    HostControl, JobVerb, QueueControl, Report, RequestKey, StepId, WorkerJoin,
};

use super::cluster::{MemberChange, ProvisionChange, TrustChange};
use super::digest::Digest;
use super::hosts::HostConnection;
use super::jobs::{FromHistory, Job, StepAllocation};

/// One entry of the log.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LogRecord {
    /// The leader's clock, which is how time enters the state.
    pub at: Timestamp,
    pub command: Command,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Command {
    /// A controller has taken the lead, and no worker is connected to it yet.
    Lead {
        name: String,
    },
    Configure(Box<ClusterConf>),
    /// A timer is due: a start time, a retry, an elastic job's deadline, or the end of a
    /// reservation.
    Tick,
    /// Drops from memory the `count` jobs that ended first. History has them.
    Evict {
        count: u32,
    },
    /// Drops the idempotency keys that are older than clients may rely on.
    ExpireKeys {
        sessions_before: Timestamp,
        named_before: Timestamp,
    },
    Submit(SubmitCommand),
    Control(ControlCommand),
    Dispatch(Vec<Dispatch>),
    Join(WorkerJoin),
    Reports {
        from: HostConnection,
        reports: Vec<Report>,
    },
    Offer {
        from: HostConnection,
        offer: Offer,
    },
    /// The connection closed or fell silent, or the worker did not come back to a new leader.
    Disconnected(HostConnection),
    /// The host has been away for `host_lost_after`.
    Lost(HostConnection),
    Hosts(HostControl),
    Queue(QueueControl),
    SetResource {
        name: String,
        host_group: Option<String>,
        count: u64,
    },
    StartStep(StartStep),
    /// The clients of these steps are done with them, or have died.
    FinishSteps(Vec<StepId>),
    Member(MemberChange),
    Trust(TrustChange),
    Audited(Audited),
    Provision(ProvisionChange),
    /// The hooks have run for all events up to this one.
    Hooked {
        event: u64,
    },
    /// The leader's clock has been corrected. The cluster's time becomes this, even if it is earlier.
    SetClock(Timestamp),
    /// The controllers are being shut down, so the connected workers get leases without an end.
    ExtendLeases,
    /// The worker has said that its lease is no longer than the settings give.
    LeaseShortened(HostConnection),
    /// A user's messages have been sent, up to this one.
    Notified {
        user: String,
        number: u64,
    },
    EndStep {
        step: StepId,
        outcome: StepOutcome,
    },
    /// The worker has not renewed its lease for this long, and its connection can renew it no more.
    Unrenewed {
        from: HostConnection,
        time: std::time::Duration,
    },
    /// The fence command or an administrator has vouched that nothing runs on the host.
    Fenced(HostConnection),
}

impl Command {
    /// Whether the command only relays what a worker has measured. Fields that some controller
    /// could not read are left out of such a command, whereas any other command would be refused.
    pub fn is_measurement(&self) -> bool {
        matches!(self, Self::Join(_) | Self::Offer { .. } | Self::Reports { .. })
    }
}

/// On whose behalf a command runs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Actor {
    pub user: String,
    pub admin: bool,
}

impl Actor {
    pub fn may_manage(&self, job: &Job) -> bool {
        self.admin || self.user == *job.user
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SubmitCommand {
    pub user: String,
    pub key: RequestKey,
    pub environment_id: Digest,
    pub environment: Arc<Environment>,
    pub jobs: Vec<Arc<JobSpec>>,
    pub from_history: FromHistory,
    /// For a submission of one job, where its elements can start at once.
    pub placements: Vec<ElementPlacement>,
    /// The digests that jobs with a `--key` had before the submit hook changed them, by position.
    pub unamended: BTreeMap<u32, Digest>,
    pub affiliation: Affiliation,
}

/// What decides, besides the settings, which accounts a user may charge. It is looked up only if there are any.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Affiliation {
    pub is_admin: bool,
    /// Those of the user's Unix groups that are members of accounts.
    pub unix_groups: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ControlCommand {
    pub actor: Actor,
    /// The idempotency key, or `None` if the controller acts by itself.
    pub key: Option<RequestKey>,
    pub verb: JobVerb,
    pub jobs: Vec<JobRef>,
    pub only_states: Vec<JobState>,
    pub from_history: FromHistory,
    /// What the submit hook has made of an update, for each job that it names.
    pub reviews: BTreeMap<JobRef, HookReview>,
    pub affiliation: Affiliation,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HookReview {
    /// The job's options when the hook saw them. The review holds only while they are the same.
    pub seen: Digest,
    pub amendments: Options,
}

/// A scheduler's [`xce_model::scheduler_interface::Decision`], with its elements and GPUs named.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Dispatch {
    Start {
        demand: DemandId,
        placements: Vec<ElementPlacement>,
        /// The scheduler asked for more elements than were ready.
        falls_short: bool,
    },
    Prefetch {
        demand: DemandId,
        host: String,
        indexes: IndexSet,
    },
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
    Grow {
        attempt: AttemptId,
        members: Vec<MemberPlacement>,
    },
    Shrink {
        member: AttemptId,
    },
    /// The leader could not resolve the decision. The entry keeps its position, because the
    /// scheduler's answer lists refusals by position.
    Refused(Fault),
    Offload {
        attempt: AttemptId,
        room: Size,
    },
    Reclaim {
        attempt: AttemptId,
        claim: xce_model::scheduler_interface::Claim,
    },
}

/// Where one element starts.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ElementPlacement {
    pub index: u32,
    pub members: Vec<MemberPlacement>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MemberPlacement {
    pub host: String,
    pub tasks: u32,
    /// The ids of the member's GPUs, in the order of its tasks.
    pub gpus: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StartStep {
    /// The attempt, and its generation, that the step was placed in.
    pub attempt: AttemptId,
    pub generation: u32,
    pub step: StepAllocation,
}

/// An action that goes into the audit record with its user, if its command succeeds.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Audited {
    pub by: String,
    /// The action in words that follow the user's name, such as "closed the queue gpu".
    pub action: String,
    pub command: Option<Box<Command>>,
}
