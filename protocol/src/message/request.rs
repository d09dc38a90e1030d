//! The bodies of the requests that clients send.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use bstr::BString;
use serde::{Deserialize, Serialize};

use xce_model::identity::Role;

use crate::codec::level::LEVEL;
use xce_model::cluster::Candidate;
use xce_model::host::Offer;
use xce_model::job::{Environment, JobSpec, JobState, Options, Terminal};
use xce_model::signal::Signal;
use xce_model::time::When;
use xce_model::{Invalid, JobId, JobRef, invalid, limits};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    /// The newest level that the sender can read. Its answers hold nothing newer.
    pub level: u16,
    /// Needed with the job role's certificate, and ignored with any other.
    pub token: Option<Token>,
}

impl Hello {
    pub fn new(token: Option<Token>) -> Self {
        Self { level: LEVEL, token }
    }
}

/// Proves that its holder is a certain job.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Token {
    pub job: JobId,
    pub secret: u128,
}

impl Token {
    /// The value of `XCE_JOB_TOKEN`.
    pub fn expose(&self) -> String {
        format!("{}.{:032x}", self.job, self.secret)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Token(job {})", self.job)
    }
}

impl FromStr for Token {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parse = || {
            let (job, secret) = text.split_once('.')?;
            Some(Self {
                job: JobId(job.parse().ok()?),
                secret: u128::from_str_radix(secret, 16).ok()?,
            })
        };
        parse().ok_or_else(|| invalid!("XCE_JOB_TOKEN does not hold a job's token"))
    }
}

/// Makes a change safe to send again: a repeat gets the first answer, and changes nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestKey {
    /// Random, for each client.
    pub session: u128,
    pub sequence: u64,
    /// The lowest sequence number that the client may still send. Earlier answers are forgotten.
    pub oldest_open: u64,
}

/// All of the jobs are accepted, or none.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobSub {
    pub key: RequestKey,
    pub environment: Environment,
    #[serde(deserialize_with = "limits::at_most::<_, _, { limits::STEPS_PER_FLOW }>")]
    pub jobs: Vec<JobSpec>,
    /// Only asks whether the one job could start now. The answer is [`super::Reply::DryRun`].
    pub dry_run: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Query {
    /// At most `limit` rows, from after the row `after` in the filter's order.
    Jobs {
        filter: Filter,
        after: Option<JobRef>,
        limit: u32,
    },
    Job(JobRef),
    /// Answered with [`super::Reply::Ended`] once the job or element has ended. An attached job
    /// on which nobody waits is soon cancelled, as its client must have died.
    Wait(JobRef),
    Why(JobRef),
    /// One page, by name.
    Hosts {
        after: Option<String>,
    },
    Queues,
    Resources,
    Reservations,
    Cluster,
    /// The events after the one numbered `after`, or after the newest if that is `None`. With
    /// `wait`, and a number, the answer comes once there is at least one.
    Events {
        after: Option<u64>,
        wait: bool,
    },
    /// For the scheduler in charge: the changes that it has not had yet. On any other connection,
    /// which includes its own after a reconnect, the answer is a `Conflict`.
    Changes {
        wait: bool,
    },
    /// A running job's members. With `since`, the answer waits for that generation or a later one.
    Members {
        job: JobRef,
        since: Option<u32>,
    },
    /// One page of what a function's calls returned, from after the index `after`.
    Results {
        job: JobRef,
        after: Option<u32>,
    },
    /// What the token says that this request is forwarded with.
    Claims,
    Apiservers,
    Metrics,
    HostShare,
    Usage(xce_model::metrics::UsageQuery),
    /// What a running job has used so far, from its worker. `None` is a parallel job's first member.
    LiveUsage {
        job: JobRef,
        member: Option<u32>,
    },
}

/// An empty list, or `None`, lets everything through.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    /// Looked for in history too. An id that is unknown is an error.
    pub jobs: Vec<JobRef>,
    /// Adds all history to the live jobs and those just ended.
    pub all: bool,
    /// A live array matches if any of its elements does.
    pub states: Vec<JobState>,
    pub queue: Option<String>,
    pub user: Option<String>,
    pub name: Option<BString>,
    /// A row for each element instead of one for each array.
    pub elements: bool,
    /// Jobs by falling id. An array's elements still rise.
    pub newest_first: bool,
    /// Part of the name, in either case of ASCII.
    pub search: Option<BString>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Update {
    /// From a worker: its resources or labels have changed.
    Offer(Offer),
    /// From an administrator: a shared resource's count, until its count in the file changes.
    Resource { name: String, host_group: Option<String>, count: u64 },
}

/// Each job is judged by itself. The answer is [`super::Reply::Controlled`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobControl {
    pub key: RequestKey,
    pub verb: JobVerb,
    pub jobs: Vec<JobRef>,
    /// Leaves alone the elements that are in none of these states. Empty means no such limit.
    pub only_states: Vec<JobState>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum JobVerb {
    Cancel,
    Hold,
    Release,
    Suspend,
    Resume,
    /// Runs it again from the start, whether it is running or has ended.
    Requeue,
    /// To all of its processes, or to the first alone.
    Signal {
        signal: Signal,
        main_only: bool,
    },
    /// Sends it its checkpoint signal.
    Checkpoint,
    /// From the job: its checkpoint is complete.
    CheckpointDone,
    Update(Options),
    Resize(Resize),
    /// To the tasks of its task sets, and not to its command.
    SignalTasks(Signal),
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resize {
    /// The members that it is to have, as room allows. By default, those that stay.
    pub size: Option<u32>,
    /// The ranks that must leave. If more must, they are the youngest.
    pub remove: Vec<u32>,
    /// It is refused unless the job is in this generation.
    pub generation: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueControl {
    pub queue: String,
    pub verb: QueueVerb,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum QueueVerb {
    Open,
    Close,
    Activate,
    Inactivate,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum HostControl {
    /// All of the hosts change, or none.
    Change {
        hosts: Vec<String>,
        verb: HostVerb,
    },
    /// Makes a reservation, or replaces the one of that name. See [`xce_model::cluster::Reservation`].
    Reserve {
        name: String,
        hosts: Vec<String>,
        users: Vec<String>,
        start: When,
        length: Duration,
    },
    Unreserve {
        name: String,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum HostVerb {
    /// Undoes closing or draining.
    Open,
    Close {
        reason: Option<String>,
    },
    Drain {
        reason: Option<String>,
    },
    /// Sets the administrator's labels, and takes away those given as `None`.
    Label(BTreeMap<String, Option<String>>),
    /// Forgets a host whose worker is not connected, and gives up its jobs at once.
    Remove,
}

/// Each is safe to repeat.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ControllerControl {
    /// It gets its vote once it has started and caught up.
    Add(Candidate),
    Remove {
        name: String,
    },
    /// Answered by that controller, once it leads.
    Lead {
        name: String,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Conf {
    Read,
    /// Makes the controller apply its file again. Both are answered with [`super::Reply::Conf`].
    Reload,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// How far each stream has been read, by [`Stream`]. `None` leaves a stream alone.
pub type OutputCursor = [Option<u64>; 2];

/// Asks for the next chunk of an element's output. The answer is [`super::Reply::Output`].
///
/// Later attempts append to a file, so offsets carry on from one to the next. A spool starts at 0
/// in each attempt, and what lies before the cursor is freed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReadOutput {
    pub job: JobRef,
    /// `None` is the latest, or the first if none has started.
    pub attempt: Option<u32>,
    /// In an elastic job, whose output. `None` is the first member's.
    pub member: Option<u32>,
    pub cursor: OutputCursor,
    /// Waits for the attempt to start, and then for new bytes or its end.
    pub wait: bool,
}

/// For an attached job. It waits for the job to start, and is answered with
/// [`super::Reply::Done`] once the job has taken it or has ended. Send one at a time.
/// [`InputData::End`] is answered only when the attempt ends, so that each rerun gets it too.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Input {
    pub job: JobId,
    pub data: InputData,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum InputData {
    /// `offset` counts the bytes sent before these, so that a repeat is dropped.
    Bytes {
        offset: u64,
        bytes: BString,
    },
    End,
    /// May be sent while bytes are still waiting.
    Resize(Terminal),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    /// For administrators. The answer is [`super::Reply::AccessFile`].
    Issue {
        role: Role,
        /// A client's Unix user, or the one host that a worker may be.
        name: Option<String>,
        admin: bool,
        /// Binds a worker to one user's jobs.
        user: Option<String>,
        /// Lets a worker send [`Access::Login`].
        login: bool,
        /// It ends after this long, instead of being renewed.
        life: Option<Duration>,
    },
    /// The sender's own bearer token or, for administrators, that of the user `name`.
    Token {
        name: Option<String>,
        admin: bool,
        life: Duration,
    },
    /// From a worker, whose kernel has said who is calling. Answered like [`Access::Issue`].
    Login {
        user: String,
    },
    Revoke(xce_model::users::Revocation),
}
