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
use xce_model::schedule::Change;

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
    TaskSet(StepPlacement),
    /// Never empty.
    Tasks(Vec<TaskReport>),
    /// `next` is the index to go on after, if there may be more.
    Results {
        rows: Vec<xce_model::job::CallResult>,
        next: Option<u32>,
    },
    /// Unasked, under the id 0: the addresses of all the cluster's controllers.
    Controllers(Vec<String>),
    /// To a hello, or unasked under the id 0. The connection then closes.
    Redirect(Redirect),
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
    HostShare(Vec<HostShare>),
    /// A spender may come again on a later page, which starts at `next`.
    Usage {
        rows: Vec<(UsageKey, UsageTotals)>,
        next: Option<JobRef>,
    },
    /// Unasked, under the id 0: a certificate with a later end, as PEM, for the same key.
    Renewed(String),
    ControllerStatus(ControllerStatus),
    LiveUsage(xce_model::metrics::LiveUsage),
}

/// How one controller is doing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ControllerStatus {
    pub release: String,
    pub name: String,
    /// By its machine's clock, and not the cluster's.
    pub now: xce_model::Timestamp,
    /// In its state folder, and whether that is enough to take jobs.
    pub free_disk: xce_model::units::Size,
    pub has_room: bool,
    /// Why it does not lead, unless it does.
    pub leader: Result<(), String>,
    /// The addresses of the other controllers.
    pub others: Vec<String>,
}

/// This controller does not lead.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Redirect {
    /// The address of the one that does, if it knows of one.
    pub leader: Option<String>,
    pub why: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Greeting {
    pub role: Role,
    /// For a client or a job, the user that it acts as.
    pub name: String,
    pub admin: bool,
    pub timing: Timing,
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
