//! What the controller answers.

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::{Bearer, Claims, Event, Role, SetPlan, Stream, TaskNews, Welcome};
use crate::cluster::{ClusterConf, ClusterInfo, QueueInfo, Reservation, ResourceInfo, Timing};
use crate::gauges::{Metrics, Slots, Spender, Spent};
use crate::host::HostInfo;
use crate::job::{Explanation, JobDetail, JobInfo, JobState, Roster};
use crate::schedule::Change;
use crate::{Invalid, JobId, JobRef};

pub type Answer = Result<Reply, Fault>;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Hello(Greeting),
    Welcome(Welcome),
    Submitted(Submitted),
    /// The hosts that it would start on now, or why it would wait.
    DryRun(Result<Vec<String>, Explanation>),
    /// A page may be short or empty and still not be the last; `next` is the cursor to go on from.
    Jobs {
        rows: Vec<JobInfo>,
        next: Option<JobRef>,
    },
    Job(Box<JobDetail>),
    Ended(Box<JobInfo>),
    Why {
        state: JobState,
        explanation: Explanation,
    },
    Hosts {
        rows: Vec<HostInfo>,
        more: bool,
    },
    Queues(Vec<QueueInfo>),
    Resources(Vec<ResourceInfo>),
    Reservations(Vec<Reservation>),
    Cluster(Box<ClusterInfo>),
    /// Go on after `cursor`. `newest` is the number of the newest event that exists.
    Events {
        events: Vec<Event>,
        cursor: u64,
        newest: u64,
    },
    Controlled(Controlled),
    Conf(Box<ClusterConf>),
    /// `None`: there is no such attempt and, if the request waited, there never will be.
    Output(Option<Output>),
    /// The text of an access file.
    AccessFile(String),
    /// Decide only after a page without `more`.
    Changes {
        changes: Vec<Change>,
        more: bool,
    },
    /// The decisions that were refused, by position. All that the others changed is in the feed.
    Decided(Vec<(u32, Fault)>),
    /// `None` if the job has ended.
    Members(Option<Roster>),
    TaskSet(SetPlan),
    /// Never empty.
    Tasks(Vec<TaskNews>),
    /// `next` is the index to go on after, if there may be more.
    Results {
        rows: Vec<crate::job::CallResult>,
        next: Option<u32>,
    },
    /// Unasked, under the id 0: the addresses of all the cluster's controllers.
    Controllers(Vec<String>),
    /// To a hello, or unasked under the id 0. The connection then closes.
    Elsewhere(Elsewhere),
    /// `size` is that of the whole backup.
    Backup {
        bytes: BString,
        size: u64,
    },
    Token(Bearer, Claims),
    Claims(Claims),
    /// Their URLs.
    Apiservers(Vec<String>),
    Metrics(Box<Metrics>),
    Slots(Vec<Slots>),
    /// A spender may come again on a later page, which starts at `next`.
    Usage {
        rows: Vec<(Spender, Spent)>,
        next: Option<JobRef>,
    },
    /// Unasked, under the id 0: a certificate with a later end, as PEM, for the same key.
    Renewed(String),
    Vitals(Vitals),
    Reading(crate::gauges::Reading),
}

/// How one controller is doing. Its layout is the same in every protocol version.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vitals {
    pub oldest_version: u16,
    pub newest_version: u16,
    pub release: String,
    pub name: String,
    /// By its machine's clock, and not the cluster's.
    pub now: crate::Timestamp,
    /// In its state folder, and whether that is enough to take jobs.
    pub free_disk: crate::units::Size,
    pub has_room: bool,
    /// Why it does not lead, unless it does.
    pub leader: Result<(), String>,
    /// The addresses of the other controllers.
    pub others: Vec<String>,
}

/// This controller does not lead.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Elsewhere {
    /// The address of the one that does, if it knows of one.
    pub leader: Option<String>,
    pub why: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Greeting {
    /// The version of all further frames.
    pub version: u16,
    pub role: Role,
    /// For a client or a job, the user that it acts as.
    pub name: String,
    pub admin: bool,
    pub timing: Timing,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Submitted {
    /// In the order of the request.
    pub ids: Vec<JobId>,
    /// Such as that a job fits no host today.
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Controlled {
    /// Elements that the verb acted on.
    pub affected: u64,
    /// The jobs in which it could act on none, and why.
    pub refused: Vec<(JobRef, Fault)>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Output {
    pub attempt: u32,
    pub stream: Stream,
    /// Where `bytes` start. It is 0 again if the file has become shorter than the cursor.
    pub offset: u64,
    /// Empty when there is nothing new.
    pub bytes: BString,
    /// The attempt has ended, and there is nothing at the cursor. Then `bytes` is empty.
    pub end: bool,
}

/// A refusal. Its layout is the same in every protocol version.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{text}")]
pub struct Fault {
    pub kind: FaultKind,
    pub text: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum FaultKind {
    /// The request is malformed, or past a limit.
    Invalid,
    /// The sender has no right to it.
    Denied,
    NotFound,
    /// It does not fit the present state: of a job, a queue, a key or a host's name.
    Conflict,
    /// An unknown opcode, or no protocol version in common.
    Unsupported,
    /// Nothing was done, and the same request may succeed shortly. Clients send it again.
    Again,
    /// The worker that has the output is not connected.
    HostAway,
    /// A `--now` job cannot start at once.
    CannotStart,
    Withdrawn,
    /// The controller or the worker failed, such as at reading a file.
    Internal,
    /// The controller's disk is full.
    NoSpace,
}

impl FaultKind {
    pub fn because(self, text: impl ToString) -> Fault {
        Fault { kind: self, text: text.to_string() }
    }
}

impl From<Invalid> for Fault {
    fn from(invalid: Invalid) -> Self {
        Self { kind: FaultKind::Invalid, text: invalid.0 }
    }
}
