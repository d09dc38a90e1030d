//! What the controller answers.

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::{StepPlacement, Stream, TaskReport, Welcome};
use xce_model::JobRef;
use xce_model::cluster::{ClusterConf, ClusterInfo, QueueInfo, Reservation, ResourceInfo, Timing};
use xce_model::event::Event;
use xce_model::fault::Fault;
use xce_model::host::HostInfo;
use xce_model::identity::{Bearer, Claims, Role};
use xce_model::job::{Controlled, Explanation, JobDetail, JobInfo, JobState, Roster, Submitted};
use xce_model::metrics::{HostShare, Metrics, UsageKey, UsageTotals};
use xce_model::scheduler_interface::Change;

pub type Answer = Result<Reply, Fault>;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Hello(Greeting),
    Welcome(Welcome),
    Submitted(Submitted),
    /// The hosts on which the job would start now, or why it would wait.
    DryRun(Result<Vec<String>, Explanation>),
    /// One page of jobs. A short or empty page need not be the last: `next` is the cursor to go on
    /// from.
    Jobs {
        rows: Vec<JobInfo>,
        next: Option<JobRef>,
        /// One for each row, if the filter asks for them.
        details: Vec<xce_model::job::RowDetail>,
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
    /// One page of events. The next page starts after `cursor`, and `newest` is the number of the
    /// newest event that exists.
    Events {
        events: Vec<Event>,
        cursor: u64,
        newest: u64,
    },
    Controlled(Controlled),
    Conf(Box<ClusterConf>),
    /// A chunk of output, or `None` if there is no such attempt. If the request waited, there never
    /// will be.
    Output(Option<OutputChunk>),
    /// The text of an access file.
    AccessFile(String),
    /// One page of a scheduler's changes. The scheduler should decide only after a page without
    /// `more`.
    Changes {
        changes: Vec<Change>,
        more: bool,
    },
    /// The decisions that were refused, by position. The effects of the others arrive as changes.
    Decided(Vec<(u32, Fault)>),
    /// A running job's members, or `None` if the job has ended.
    Members(Option<Roster>),
    Step(StepPlacement),
    /// At least one report from a step's tasks.
    Tasks(Vec<TaskReport>),
    /// One page of a function's results. `next` is the index to go on after, if there may be more.
    Results {
        rows: Vec<xce_model::job::CallResult>,
        next: Option<u32>,
    },
    /// The addresses of all the cluster's controllers, sent unasked under the id 0.
    Controllers(Vec<String>),
    /// Sent in answer to a hello, or unasked under the id 0. The connection then closes.
    Redirect(Redirect),
    /// One part of a backup. `size` is the size of the whole backup.
    Backup {
        bytes: BString,
        size: u64,
    },
    Token(Bearer, Claims),
    Claims(Claims),
    /// The URLs of the API servers.
    Apiservers(Vec<String>),
    Metrics(Box<Metrics>),
    HostShare(Vec<HostShare>),
    /// One page of usage. The same key may come again on a later page, which starts at `next_day` or at `next`.
    Usage {
        rows: Vec<(UsageKey, UsageTotals)>,
        next: Option<JobRef>,
        next_day: Option<u32>,
    },
    /// A certificate in PEM for the same key with a later expiry, sent unasked under the id 0.
    Renewed(String),
    ControllerStatus(ControllerStatus),
    LiveUsage(xce_model::metrics::LiveUsage),
    /// The worker may run jobs for this long, counted from when it sent its request.
    Lease(std::time::Duration),
    Accounts(Vec<xce_model::account::AccountInfo>),
    /// The CA is being replaced. This is sent unasked under the id 0.
    Recertified(Recertified),
    Load(xce_model::load::LoadHistory),
    /// Like `Lease`, for a host where some attempts have leases of their own, of at least `shortest`.
    OwnLeases {
        length: std::time::Duration,
        shortest: std::time::Duration,
    },
    /// A host's address, and two of its TCP ports that were free a moment ago.
    Rendezvous {
        address: String,
        ports: [u16; 2],
    },
    EndedCalls(Vec<xce_model::job::EndedCall>),
    Inputs(xce_model::job::Inputs),
    /// The worker need send no heartbeat for this long, unless it is sent an order or an unasked answer.
    /// Any such reply also shows that the controller knows [`super::Request::Rest`].
    Rest(std::time::Duration),
    JobIds {
        ids: Vec<JobRef>,
        next: Option<JobRef>,
    },
}

/// A new CA's certificate, and one that it has issued for the peer's key, both in PEM.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recertified {
    pub ca: String,
    pub certificate: String,
}

/// How one controller is doing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ControllerStatus {
    pub release: String,
    pub name: String,
    /// The time by the controller's own machine, which may differ from the cluster's clock.
    pub now: xce_model::Timestamp,
    /// The free space in the controller's state folder.
    pub free_disk: xce_model::units::Size,
    /// Whether that space is enough to take jobs.
    pub has_room: bool,
    /// `Ok` if the controller leads, and otherwise why it does not.
    pub leader: Result<(), String>,
    /// The addresses of the other controllers.
    pub others: Vec<String>,
    pub platform: Option<Box<xce_model::host::Platform>>,
}

/// The answer of a controller that does not lead.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Redirect {
    /// The leader's address, if this controller knows of a leader.
    pub leader: Option<String>,
    pub why: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Greeting {
    pub role: Role,
    /// The user that a client or a job acts as.
    pub name: String,
    pub admin: bool,
    pub timing: Timing,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutputChunk {
    pub attempt: u32,
    pub stream: Stream,
    /// The offset of `bytes` in the stream. It is 0 again if the file has become shorter than the
    /// cursor.
    pub offset: u64,
    /// The new output, which is empty when there is none.
    pub bytes: BString,
    /// The attempt has ended, and there is nothing at the cursor. Then `bytes` is empty.
    pub end: bool,
}
