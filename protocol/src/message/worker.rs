//! What the controller and a worker say to each other.

use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::{Answer, InputData, OutputCursor, StepRequest, Token};
use xce_model::cluster::Timing;
use xce_model::host::Offer;
use xce_model::job::paths::Destination;
use xce_model::job::{Environment, JobSpec, Outcome, Roster, SomeInputs, StopCause};
use xce_model::signal::Signal;
use xce_model::units::{Gpus, Size};
use xce_model::{AttemptId, IndexSet, JobId, Timestamp};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[allow(clippy::large_enum_variant, reason = "there is one for each connection")]
pub enum Join {
    /// A worker joins. The answer is [`super::Reply::Welcome`], which comes before any order. A
    /// `Conflict` fault means that another live worker has the name.
    Worker(WorkerJoin),
    /// An external scheduler takes charge of placement for as long as the connection lasts, unless
    /// another has (a `Conflict`). Its [`super::Query::Changes`] then start with the whole state.
    Scheduler { name: String },
    /// An API server says where it serves. The request stays unanswered, so that it is sent again
    /// to each new leader.
    Apiserver { url: String },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerJoin {
    pub name: String,
    /// A random id of the worker process, which tells a reconnect from a restart.
    pub session: u128,
    pub incarnation: Incarnation,
    pub offer: Offer,
    /// Every attempt that the worker has queued or is running, or whose end is not yet
    /// acknowledged.
    pub attempts: Vec<AttemptId>,
    /// The worker is draining or stopping on its own account, and wants no work.
    pub draining: bool,
    /// Why the host must stay closed, such as a failing health check. It comes with the join so
    /// that the host gets no work before the first report.
    pub unhealthy: Option<String>,
    pub release: String,
    /// Those of `attempts` whose shepherds speak another version of the worker's channel. The worker
    /// can only signal their processes, and gets an [`Order::Supervise`] for each.
    pub unadopted: Vec<AttemptId>,
    /// Rises with each join of this session, so that one that was long on its way can be told.
    pub sequence: u64,
}

/// A state folder during one boot. While the incarnation stays the same the worker's journal is
/// whole, so an attempt that the worker does not list has never started.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incarnation {
    /// The random id of the state folder.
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

/// The identity of a leader. A worker obeys no controller whose (epoch, term) is lower than one
/// that it has seen.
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
    pub gpu_idle_timeout: Option<Duration>,
    /// Some of the calls that the job has waited for, which its helper then need not fetch.
    pub dependency_results: Vec<(JobId, xce_model::job::EndedCall)>,
}

/// The resources that one attempt is given. The worker goes by these, and not by the job's options.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub cpus: u32,
    pub mem: Option<Size>,
    /// Device ids from the host's offer, each once.
    pub gpus: Vec<String>,
    pub time_limit: Option<Duration>,
    /// The attempt's place in a parallel job. For a member, the amounts above are for all of its
    /// slots together.
    pub membership: Option<Box<Membership>>,
    /// How many of the element's first attempts ended without starting. The attempt after those is
    /// the one that empties the output files.
    pub unstarted_attempts: u32,
    /// How much the attempt has of each of `gpus`. The list is empty if it has them all whole.
    pub gpu_shares: Vec<Gpus>,
    /// How long the attempt may run after each renewal of the lease, if that is not as for the others.
    pub lease: Option<Duration>,
}

/// A member's place in its job.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    pub slots: u32,
    /// Whether the member runs the job's command. Otherwise it only holds its slots for tasks.
    pub runs_command: bool,
    /// The rank, the size and the generation are as they were when the member joined, while the
    /// roster is the present one. The size is in members if the job is elastic, and otherwise in
    /// tasks.
    pub rank: u32,
    pub size: u32,
    pub generation: u32,
    pub roster: Arc<Roster>,
    /// The roster has only this member's own entry. In a job of over
    /// [`xce_model::limits::LISTED_MEMBERS`] hosts, that goes for all members but the first.
    pub is_abridged: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// The controller has set resources aside for these attempts. An attempt that the worker holds
    /// from [`Order::Prefetch`] starts now, and one that has already started is left alone.
    Start { job_launch: Arc<JobLaunch>, attempts: Vec<(AttemptId, Assignment)>, inputs: SomeInputs },
    /// First attempts that have no resources yet. They join the end of the worker's prefetch queue.
    /// When an attempt ends, the head of the queue takes over its resources if both have the same
    /// user, queue and assignment. The new attempt's `Started` then follows the `Ended` in the same
    /// `notify`.
    Prefetch {
        job_launch: Arc<JobLaunch>,
        assignment: Assignment,
        indexes: IndexSet,
        inputs: SomeInputs,
    },
    /// Empties the prefetch queue. The worker reports `Returned` for all that was in it.
    RevokePrefetch,
    /// Applies an action to attempts. Attempts that the worker does not hold are ignored, and
    /// stopping a prefetched attempt returns it.
    Act { attempts: Vec<AttemptId>, action: Action },
    /// Whether to leave once nothing runs. `false` also undoes a drain of the worker's own.
    Drain(bool),
    /// The cluster's timing settings have changed.
    Timing(Timing),
    /// A client's [`super::ReadOutput`]. Answered with a [`Relay`].
    Read { relay: u64, source: OutputSource, cursor: OutputCursor, wait: bool },
    /// A client's [`super::JobInput`]. Answered with a [`Relay`].
    Write { relay: u64, attempt: AttemptId, data: InputData },
    /// The client no longer waits for this relay. All relays also end with their connection.
    Abandon { relay: u64 },
    /// A new generation of a parallel job, for these members. The order is sent again after a
    /// reconnect.
    Roster { attempts: Vec<AttemptId>, roster: Arc<Roster> },
    /// A client's [`super::RunTasks::Forward`]. Answered with a [`Relay`].
    StepRequest { relay: u64, attempt: AttemptId, step: u32, request: StepRequest },
    /// Of the attempt's steps numbered below `made`, only the `live` ones go on. The order is sent
    /// again after a reconnect.
    LiveSteps { attempt: AttemptId, made: u32, live: Vec<u32> },
    /// The cluster's level has risen, so the log can now hold more of the worker's offer.
    ResendOffer,
    /// Answered with a [`Relay`] once all earlier orders have taken effect.
    Confirm { relay: u64 },
    /// Tells the worker what it must do in place of a shepherd that it cannot command. The order is
    /// sent after every join, and whenever the attempt is resumed.
    Supervise { attempt: AttemptId, supervision: Supervision },
    /// The controllers are being shut down. The lease has no end, until a later connection gets another.
    ExtendLease,
}

/// What a worker needs to know of an attempt in [`WorkerJoin::unadopted`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Supervision {
    /// The attempt is a workflow's step, whose shepherd caches the outputs if the command exits with
    /// 0.
    pub is_flow_step: bool,
    /// The job's checkpoint options. A member that runs no command has no signal.
    pub checkpoint_signal: Option<Signal>,
    pub checkpoint_before: Option<Duration>,
    pub checkpoint_every: Option<Duration>,
    /// The attempt has been suspended and now runs again. Its shepherd may have heard only of the
    /// suspension and stopped its clock, so the worker keeps the attempt's timers.
    pub needs_timers: bool,
    /// What is left of the attempt's time limit.
    pub time_left: Option<Duration>,
}

/// Something to do to an attempt. All actions but signals and `Checkpoint` are sent again after a
/// reconnect, so they must be safe to repeat.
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
    /// Sets a new time limit, which counts from the attempt's start.
    SetTimeLimit(Duration),
    SignalTasks(Signal),
    /// Sets a new limit of memory, for all of the member's tasks together.
    SetMemory(Size),
    /// Moves the contents of the attempt's GPUs into this much host memory, and then suspends it.
    /// [`Report::Offloaded`] answers, and `Resume` moves them back.
    Offload(Size),
    /// Kills whatever is left of the attempt after this long. It comes before a `Stop`.
    EndWithin(Duration),
    SignalStep {
        step: u32,
        signal: Signal,
    },
    /// The job has stalled. Finds the idle ranks, and runs the site's command for stalls.
    /// [`Report::Inspected`] answers.
    Inspect,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutputSource {
    /// The attempt whose output is read. If the worker does not hold it, the attempt has ended.
    pub attempt: AttemptId,
    /// Files are opened as this user.
    pub user: String,
    /// The destination of each [`super::Stream`]. The cursor names only streams that go to a file
    /// or to the client.
    pub streams: [Destination; 2],
    /// See [`super::ReadOutput::tail`].
    pub tail: Option<u32>,
}

/// An order that a worker cannot read, as it arrived. The controller that sent the order can read
/// it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RefusedOrder {
    pub order: BString,
    pub cause: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Relay {
    pub relay: u64,
    /// The answer for the client.
    pub result: Answer,
}

/// What a worker tells the controller. A report is kept until it is acknowledged, and sent again
/// after a reconnect. The exception is `Returned`, which is never sent twice: the attempt may have
/// come back by then, and a join covers it anyway.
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
    /// These elements were taken from the prefetch queue without having started.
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
    /// The host has a fault, such as a failed epilog. The host is closed until an administrator
    /// opens it.
    Fault {
        cause: BString,
    },
    /// The host's health has changed. The host is closed for as long as there is a `failure`.
    Health {
        failure: Option<BString>,
    },
    /// The worker takes no more work, after SIGUSR1, SIGTERM or its idle timeout.
    Draining,
    /// The worker's last report. The worker holds nothing, and exits once this is acknowledged.
    Leaving,
    /// The host memory that the contents of the attempt's GPUs now take, or why it keeps them there.
    Offloaded {
        attempt: AttemptId,
        result: Result<Size, String>,
    },
    /// Whether the attempt has gone without progress for its `--stall-after`. After a reconnect it
    /// counts as making progress, and its time starts afresh.
    Quiet {
        attempt: AttemptId,
        is_quiet: bool,
    },
    Inspected {
        attempt: AttemptId,
        idle_ranks: Vec<u32>,
    },
}

impl Report {
    /// Whether this is the start or the end of an attempt.
    pub fn is_routine(&self) -> bool {
        matches!(self, Self::Started { .. } | Self::Ended { .. })
    }
}
