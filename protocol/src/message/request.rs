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
use xce_model::gpu::GpuReading;
use xce_model::host::Offer;
use xce_model::job::{Environment, JobSpec, JobState, Options, Revision, Terminal};
use xce_model::signal::Signal;
use xce_model::time::When;
use xce_model::{IndexSet, Invalid, JobId, JobRef, Timestamp, invalid, limits};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    /// The newest level that the sender can read. Answers to the sender hold nothing newer.
    pub level: u16,
    /// A job's token, which the job role's certificate needs and any other ignores.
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
    /// A random number that identifies the client.
    pub session: u128,
    pub sequence: u64,
    /// The lowest sequence number that the client may still send. Earlier answers are forgotten.
    pub oldest_open: u64,
}

/// A submission. All of its jobs are accepted, or none.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobSub {
    pub key: RequestKey,
    pub environment: Environment,
    #[serde(deserialize_with = "limits::at_most::<_, _, { limits::STEPS_PER_FLOW }>")]
    pub jobs: Vec<JobSpec>,
    /// Only asks whether the one job could start now. The answer is [`super::Reply::DryRun`].
    pub dry_run: bool,
}

/// Submits a new job like an ended one. The controller makes the copy, because no client may read
/// a job's variables. The answers are those of a [`JobSub`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Resubmit {
    pub key: RequestKey,
    pub job: JobRef,
    /// Takes only an array's elements in these states. Empty means no such limit.
    pub only_states: Vec<JobState>,
    pub revision: Revision,
    /// Takes the place of what the earlier job inherited from its submitter.
    pub environment: Option<Environment>,
    pub dry_run: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Query {
    /// Lists at most `limit` jobs, from after the row `after` in the filter's order.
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
    /// Lists one page of hosts, in the order of their names.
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
    /// The changes that the scheduler in charge has not had yet. Any other connection gets a
    /// `Conflict`, and so does the same scheduler after a reconnect.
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
    /// The claims of the token with which this request is forwarded.
    Claims,
    Apiservers,
    Metrics,
    HostShare,
    Usage(xce_model::metrics::UsageQuery),
    /// What a running job has used so far, as its worker measures it. Without `member`, a parallel
    /// job's first member is meant.
    LiveUsage {
        job: JobRef,
        member: Option<u32>,
        /// Only the tasks of this step are measured.
        step: Option<u32>,
    },
    Accounts,
    /// The cluster's load over a period, in at most about a thousand steps.
    Load {
        since: Timestamp,
        until: Timestamp,
    },
    /// Some of these elements of a function's job that have ended. The answer waits for the first.
    EndedCalls {
        job: JobId,
        among: IndexSet,
    },
    /// The inputs of a job's elements, which only its owner may read.
    Inputs(JobId),
    /// Like [`Self::Jobs`] for a whole page, but answered with ids alone.
    JobIds {
        filter: Filter,
        after: Option<JobRef>,
    },
}

/// Selects the jobs of a listing. A field that is empty or `None` lets every job through.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    /// The jobs to list, which are looked for in history too. An unknown id is an error.
    pub jobs: Vec<JobRef>,
    /// Lists all of history as well as the live jobs and those that have just ended.
    pub all: bool,
    /// The states to list. A live array matches if any of its elements does.
    pub states: Vec<JobState>,
    pub queue: Option<String>,
    pub user: Option<String>,
    pub name: Option<BString>,
    /// Gives a row for each element instead of one for each array.
    pub elements: bool,
    /// Lists jobs by falling id. An array's elements are still listed by rising index.
    pub newest_first: bool,
    /// Text that the job's name must contain, ignoring the case of ASCII letters.
    pub search: Option<BString>,
    /// Leaves out the jobs that ended before this time.
    pub since: Option<Timestamp>,
    /// Adds a [`xce_model::job::RowDetail`] to each row, with at most this many attempts.
    pub details: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum UpdateRequest {
    /// From a worker: its resources or labels have changed.
    Offer(Offer),
    /// From an administrator: a shared resource's count, until its count in the file changes.
    Resource { name: String, host_group: Option<String>, count: u64 },
    /// From a worker: what its GPUs are doing. Only the leader keeps this, and does not log it.
    GpuReadings(Vec<GpuReading>),
}

/// A verb for several jobs, each of which succeeds or is refused by itself. The answer is
/// [`super::Reply::Controlled`].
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
    /// Runs the job again from the start, whether it is running or has ended.
    Requeue,
    /// Signals all of the job's processes, or with `main_only` its first process alone.
    Signal {
        signal: Signal,
        main_only: bool,
    },
    /// Sends the job its checkpoint signal.
    Checkpoint,
    /// The job itself reports that its checkpoint is complete.
    CheckpointDone,
    Update(Options),
    Resize(Resize),
    /// Signals the tasks of the job's steps, and not the job's command.
    SignalTasks(Signal),
    SignalStep {
        step: u32,
        signal: Signal,
    },
    /// Like `Requeue`, but the job is held once it waits again.
    RequeueHeld,
}

impl JobVerb {
    /// The verb of this name, if it takes no argument.
    pub fn named(name: &str) -> Result<Self, xce_model::Invalid> {
        Ok(match name {
            "cancel" => Self::Cancel,
            "hold" => Self::Hold,
            "release" => Self::Release,
            "suspend" => Self::Suspend,
            "resume" => Self::Resume,
            "requeue" => Self::Requeue,
            "checkpoint" => Self::Checkpoint,
            _ => return Err(xce_model::invalid!("there is no verb {name:?}")),
        })
    }

    pub fn is_requeue(&self) -> bool {
        matches!(self, Self::Requeue | Self::RequeueHeld)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resize {
    /// The number of members that the job should have, as room allows. The default is the number
    /// that stay.
    pub size: Option<u32>,
    /// The ranks that must leave. If `size` makes more members leave, the youngest go.
    pub remove: Vec<u32>,
    /// The resize is refused unless the job is in this generation.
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
    /// The administrator's word that the host is dead. It is closed, and its jobs are given up.
    Down {
        reason: Option<String>,
    },
}

/// A change to the set of controllers. Each is safe to repeat.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ControllerControl {
    /// Adds a controller, which gets its vote once it has started and caught up.
    Add(Candidate),
    Remove {
        name: String,
    },
    /// Hands the lead to the named controller, which answers once it leads.
    Lead {
        name: String,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Conf {
    Read,
    /// Makes the controller apply its file again. As for `Read`, the answer is
    /// [`super::Reply::Conf`].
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
    /// The attempt to read. `None` is the latest, or the first if none has started.
    pub attempt: Option<u32>,
    /// The member of an elastic job whose output to read. `None` is the first member.
    pub member: Option<u32>,
    pub cursor: OutputCursor,
    /// Waits for the attempt to start, and then for new bytes or its end.
    pub wait: bool,
    /// Another host to read the file on, if the attempt's own worker is not connected.
    pub through: Option<String>,
    /// Skips what lies further than this many bytes before the end of a file.
    pub tail: Option<u32>,
}

/// Input for an attached job. The request waits for the job to start, and is answered with
/// [`super::Reply::Done`] once the job has taken the input or has ended. Send one at a time.
/// [`InputData::End`] is answered only when the attempt ends, so that each rerun gets it too.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobInput {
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
    /// A new size for the terminal, which may be sent while bytes are still waiting.
    Resize(Terminal),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    /// An administrator asks for a new credential. The answer is [`super::Reply::AccessFile`].
    Issue {
        role: Role,
        /// A client's Unix user, or the one host that a worker may be.
        name: Option<String>,
        admin: bool,
        /// Binds a worker to one user's jobs.
        user: Option<String>,
        /// Lets a worker send [`Access::Login`].
        login: bool,
        /// The credential expires after this long, instead of being renewed.
        life: Option<Duration>,
    },
    /// Asks for a bearer token for the sender or, if the sender is an administrator, for the user
    /// `name`.
    Token {
        name: Option<String>,
        admin: bool,
        life: Duration,
    },
    /// A worker asks for a credential for a user whom its kernel has identified. The answer is that
    /// of [`Access::Issue`].
    Login {
        user: String,
    },
    Revoke(xce_model::user_policy::Revocation),
    /// Like `Revoke`, but the access files that those credentials have issued go on working.
    RevokeKeepingIssued(xce_model::user_policy::Revocation),
    /// Makes a new CA, which certifies again the peers that connect until the old one is retired.
    ReplaceCa,
    /// Ends all trust in the old CA. Without `force`, every host must have moved to the new one.
    RetireCa {
        force: bool,
    },
}
