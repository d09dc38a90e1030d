//! What the controller and a worker say to each other.

use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::{Answer, InputData, OutputCursor, StepRequest, Token};
use xce_model::cluster::Timing;
use xce_model::host::Offer;
use xce_model::job::paths::Destination;
use xce_model::job::{Environment, JobSpec, Outcome, Roster, StopCause};
use xce_model::signal::Signal;
use xce_model::units::Size;
use xce_model::{AttemptId, IndexSet, JobId, Timestamp};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[allow(clippy::large_enum_variant, reason = "there is one for each connection")]
pub enum Join {
    /// Answered with [`super::Reply::Welcome`], which comes before any order. A `Conflict` fault
    /// means that another live worker has the name.
    Worker(WorkerJoin),
    /// Takes charge of placement for as long as the connection lasts, unless another scheduler has
    /// (a `Conflict`). Its [`super::Query::Changes`] then start with the whole state.
    Scheduler { name: String },
    /// Says where it serves. It stays unanswered, so that it is sent again to each new leader.
    Apiserver { url: String },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerJoin {
    pub name: String,
    /// Random for each worker process, which tells a reconnect from a restart.
    pub session: u128,
    pub incarnation: Incarnation,
    pub offer: Offer,
    /// Every attempt that it has queued, is running, or whose end is not yet acknowledged.
    pub attempts: Vec<AttemptId>,
    /// It is draining or stopping on its own account, and wants no work.
    pub draining: bool,
    /// Why its health check fails, so that it is never given work in between.
    pub unhealthy: Option<String>,
    pub release: String,
}

/// While this stays the same the worker's journal is whole, so an attempt that the worker does not
/// list has never started.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incarnation {
    /// Random for each state folder.
    pub folder: u128,
    /// The kernel's boot id.
    pub boot: u128,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Welcome {
    pub fence: Fence,
    /// The job role's certificate and key, as PEM, for the access file that jobs get.
    pub job_certificate: String,
    pub job_key: String,
}

/// A worker obeys no controller whose (epoch, term) is lower than one that it has seen.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fence {
    pub cluster: u128,
    pub epoch: u64,
    pub term: u64,
}

impl Fence {
    /// Whether a controller with this fence has been replaced by the one that had `obeyed`.
    pub fn is_behind(self, obeyed: Self) -> bool {
        self.cluster == obeyed.cluster && (self.epoch, self.term) < (obeyed.epoch, obeyed.term)
    }
}

/// All that a worker needs to run any element of a job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobLaunch {
    pub job: JobId,
    pub user: String,
    pub queue: String,
    pub spec: Arc<JobSpec>,
    pub environment: Arc<Environment>,
    pub token: Token,
    /// The queue's pre-exec runs before the job's own, and its post-exec after the job's own.
    pub queue_pre_exec: Option<String>,
    pub queue_post_exec: Option<String>,
}

/// What one attempt is given. This counts, not the job's options.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub cpus: u32,
    pub mem: Option<Size>,
    /// Device ids from the host's offer, each once.
    pub gpus: Vec<String>,
    pub time_limit: Option<Duration>,
    /// Only for a member of a parallel job. The amounts are then for all of its slots, in order.
    pub membership: Option<Box<Membership>>,
}

/// A member's place in its job.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    pub slots: u32,
    /// Otherwise it only holds its slots for tasks.
    pub runs_command: bool,
    /// These three are as they were when it joined, and the roster as it is now. The size is in
    /// members if the job is elastic, and otherwise in tasks.
    pub rank: u32,
    pub size: u32,
    pub generation: u32,
    pub roster: Arc<Roster>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// The controller has set resources aside for each of these. One that the worker holds from
    /// [`Order::Prefetch`] starts now; one that it has already started is left alone.
    Start { job_launch: Arc<JobLaunch>, attempts: Vec<(AttemptId, Assignment)> },
    /// First attempts that have no resources yet. They join the end of the worker's one queue.
    /// When an attempt ends, the head of the queue takes over its resources if both have the same
    /// user, queue and grant. Its `Started` then follows the `Ended` in the same `notify`.
    Prefetch { job_launch: Arc<JobLaunch>, assignment: Assignment, indexes: IndexSet },
    /// Empties that queue. The worker reports `Returned` for all that was in it.
    RevokePrefetch,
    /// Attempts that the worker does not hold are ignored. Stopping one in the queue returns it.
    Act { attempts: Vec<AttemptId>, action: Action },
    /// Whether to leave once nothing runs. `false` also undoes a drain of the worker's own.
    Drain(bool),
    /// The settings have changed.
    Timing(Timing),
    /// A client's [`super::ReadOutput`]. Answered with a [`Relay`].
    Read { relay: u64, source: OutputSource, cursor: OutputCursor, wait: bool },
    /// A client's [`super::Input`]. Answered with a [`Relay`].
    Write { relay: u64, attempt: AttemptId, data: InputData },
    /// The client no longer waits for this relay. All relays also end with their connection.
    Abandon { relay: u64 },
    /// A new generation, for these members. It is sent again after a reconnect.
    Roster { attempts: Vec<AttemptId>, roster: Arc<Roster> },
    /// A client's [`super::RunTasks::Forward`]. Answered with a [`Relay`].
    StepRequest { relay: u64, attempt: AttemptId, step: u32, request: StepRequest },
    /// Of the task sets numbered below `made`, only these go on. It is sent again after a reconnect.
    LiveSteps { attempt: AttemptId, made: u32, live: Vec<u32> },
    /// The cluster's level has risen, so the log can now hold more of the worker's offer.
    ResendOffer,
}

/// All but signals and `Checkpoint` are sent again after a reconnect, so must be safe to repeat.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    Stop(StopCause),
    Suspend,
    Resume,
    Signal {
        signal: Signal,
        main_only: bool,
    },
    Checkpoint,
    /// The job has said that its checkpoint is complete, so a stop that waits for it can go on.
    CheckpointDone,
    /// Counted from the attempt's start.
    SetTimeLimit(Duration),
    SignalTasks(Signal),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutputSource {
    /// If the worker does not hold this attempt, it has ended.
    pub attempt: AttemptId,
    /// Files are opened as this user.
    pub user: String,
    /// By [`super::Stream`]. The cursor names only streams that go to a file or to the client.
    pub streams: [Destination; 2],
}

/// An order that a worker cannot read, as it arrived. The controller that sent it can.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RefusedOrder {
    pub order: BString,
    pub cause: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Relay {
    pub relay: u64,
    /// For the client.
    pub result: Answer,
}

/// Kept until acknowledged, and sent again after a reconnect. The exception is `Returned`, which
/// is never sent twice: the attempt may have come back by then, and a join covers it anyway.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Report {
    Started {
        attempt: AttemptId,
        at: Timestamp,
    },
    /// Every process of the attempt is gone, and its post-exec and epilog are over. An attempt
    /// from [`Order::Start`] always ends this way, even if it never ran.
    Ended {
        attempt: AttemptId,
        outcome: Outcome,
    },
    /// Taken from the queue of [`Order::Prefetch`] without having started.
    Returned {
        job: JobId,
        indexes: IndexSet,
    },
    Suspended {
        attempt: AttemptId,
    },
    Resumed {
        attempt: AttemptId,
    },
    /// The epilog failed, or the like. The host is closed until an administrator opens it.
    Fault {
        cause: BString,
    },
    /// The health check's latest result, with the cause if it failed. The host is closed while it
    /// fails. Sent when it changes.
    Health {
        failure: Option<BString>,
    },
    /// It takes no more work: on SIGUSR1, SIGTERM or its idle timeout.
    Draining,
    /// Its last report. It holds nothing, and exits once this is acknowledged.
    Leaving,
}
