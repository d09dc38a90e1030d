//! What the log holds. These are stored types: variants only grow at the end.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xce_model::cluster::ClusterConf;
use xce_model::fault::Fault;
use xce_model::host::Offer;
use xce_model::job::{Controlled, Environment, JobSpec, JobState};
use xce_model::schedule::Decision;
use xce_model::{JobId, JobRef, Timestamp};
use xce_protocol::codec;
use xce_protocol::message::{
    HostControl, JobVerb, NewStep, QueueControl, Report, RequestKey, StepId, StepPlacement,
    WorkerJoin,
};

use super::{Deed, Job, MemberChange, ProvisionChange, Results, TrustChange};

/// The version of log records, snapshots and history rows. It is the first byte of each.
pub const FORMAT: u8 = 1;

/// One entry of the log.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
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
    /// Something was due: a start time, a retry, or the end of a reservation.
    Tick,
    /// Drops from memory the `count` jobs that ended first. History has them.
    Evict {
        count: u32,
    },
    /// Drops idempotency keys that are no longer promised.
    ExpireKeys {
        sessions_before: Timestamp,
        named_before: Timestamp,
    },
    Submit(Submit),
    Control(Control),
    Decide(Vec<Decision>),
    Join(WorkerJoin),
    Reports {
        from: Connection,
        reports: Vec<Report>,
    },
    Offer {
        from: Connection,
        offer: Offer,
    },
    /// The connection closed or fell silent, or the worker did not come back to a new leader.
    Disconnected(Connection),
    /// The host has been away for `host_lost_after`.
    Lost(Connection),
    Hosts(HostControl),
    Queue(QueueControl),
    SetResource {
        name: String,
        host_group: Option<String>,
        count: u64,
    },
    ReserveSet(NewStep),
    /// Their clients are done with them, or have died.
    FinishSets(Vec<StepId>),
    Member(MemberChange),
    Trust(TrustChange),
    Deed(Deed),
    Provision(ProvisionChange),
    /// The hooks have run for all events up to this one.
    Hooked {
        event: u64,
    },
}

/// A host, and which of its joins this is. What comes from an earlier one changes nothing.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Connection {
    pub host: String,
    pub number: u64,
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
pub struct Submit {
    pub user: String,
    pub key: RequestKey,
    pub environment_id: Digest,
    pub environment: Arc<Environment>,
    pub jobs: Vec<Arc<JobSpec>>,
    pub recalled: Recalled,
    /// Where its one job can start at once, and how many elements or tasks on each host.
    pub placements: Vec<(String, u32)>,
    /// By position, what the jobs with a `--key` were before the submit hook saw them.
    pub unamended: BTreeMap<u32, Digest>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Control {
    pub actor: Actor,
    /// None if the controller acts by itself.
    pub key: Option<RequestKey>,
    pub verb: JobVerb,
    pub jobs: Vec<JobRef>,
    pub only_states: Vec<JobState>,
    pub recalled: Recalled,
}

/// What the leader looked up in history for a command, since applying one never reads history.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Recalled {
    /// `None` for a job that history does not have either.
    pub jobs: BTreeMap<JobId, Option<Remains>>,
    /// Jobs to requeue.
    pub revived: BTreeMap<JobId, Arc<Job>>,
    pub environments: BTreeMap<Digest, Arc<Environment>>,
}

/// As much of an evicted job as a dependency or a refusal needs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Remains {
    pub user: String,
    pub results: Results,
}

/// What a command that succeeded gives back. Those with a key are kept, to answer a repeat.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Receipt {
    Done,
    Submitted(Vec<JobId>),
    Controlled(Controlled),
    Joined(Connection),
    Configured,
    /// The decisions that were refused, by position.
    Decided(Vec<(u32, Fault)>),
    TaskSet(StepPlacement),
}

/// The first half of a value's SHA-256.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Digest(pub [u8; 16]);

impl Digest {
    pub fn of(value: &impl Serialize) -> Self {
        let hash = ring::digest::digest(&ring::digest::SHA256, &codec::encode(value));
        Self(*hash.as_ref().first_chunk().expect("SHA-256 has 32 bytes"))
    }
}
