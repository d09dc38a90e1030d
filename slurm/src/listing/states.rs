//! Slurm's states and reasons.

use xce_model::job::{AttemptInfo, JobInfo, JobState};
use xce_model::{Invalid, invalid};

/// A state's name, and its code.
pub type State = (&'static str, &'static str);

pub const PENDING: State = ("PENDING", "PD");
pub const RUNNING: State = ("RUNNING", "R");
pub const SUSPENDED: State = ("SUSPENDED", "S");
pub const COMPLETED: State = ("COMPLETED", "CD");
pub const CANCELLED: State = ("CANCELLED", "CA");
pub const FAILED: State = ("FAILED", "F");
pub const TIMEOUT: State = ("TIMEOUT", "TO");
pub const OUT_OF_MEMORY: State = ("OUT_OF_MEMORY", "OOM");
pub const NODE_FAIL: State = ("NODE_FAIL", "NF");
const PREEMPTED: State = ("PREEMPTED", "PR");
const REQUEUED: State = ("REQUEUED", "RQ");

pub const LIVE: [State; 3] = [PENDING, RUNNING, SUSPENDED];
pub const FAILURES: [State; 5] = [FAILED, TIMEOUT, OUT_OF_MEMORY, NODE_FAIL, PREEMPTED];
pub const OCCURRING: [State; 11] = [
    PENDING,
    RUNNING,
    SUSPENDED,
    COMPLETED,
    CANCELLED,
    FAILED,
    TIMEOUT,
    OUT_OF_MEMORY,
    NODE_FAIL,
    PREEMPTED,
    REQUEUED,
];
/// The states that no job of XCE's is ever in, but that a filter may name.
#[rustfmt::skip]
pub const OTHERS: [State; 13] = [
    ("BOOT_FAIL", "BF"), ("COMPLETING", "CG"), ("CONFIGURING", "CF"), ("DEADLINE", "DL"), ("REQUEUE_FED", "RF"),
    ("REQUEUE_HOLD", "RH"), ("RESIZING", "RS"), ("RESV_DEL_HOLD", "RD"), ("REVOKED", "RV"), ("SIGNALING", "SI"),
    ("SPECIAL_EXIT", "SE"), ("STAGE_OUT", "SO"), ("STOPPED", "ST"),
];

pub fn named(text: &str) -> Result<State, Invalid> {
    let is_it =
        |(name, code): &State| text.eq_ignore_ascii_case(name) || text.eq_ignore_ascii_case(code);
    OCCURRING
        .into_iter()
        .chain(OTHERS)
        .find(is_it)
        .ok_or_else(|| invalid!("Invalid job state specified: {text}"))
}

fn code(job: &JobInfo) -> &str {
    job.reason.as_ref().map_or("", |reason| &reason.code)
}

fn of_failure(code: &str) -> State {
    match code {
        "time_limit" => TIMEOUT,
        "out_of_memory" => OUT_OF_MEMORY,
        "host_lost" | "gpu_failed" => NODE_FAIL,
        "preempted" | "reclaimed" => PREEMPTED,
        _ => FAILED,
    }
}

pub fn of_job(job: &JobInfo) -> State {
    match job.state {
        JobState::Pending | JobState::Held => PENDING,
        JobState::Running => RUNNING,
        JobState::Suspended => SUSPENDED,
        JobState::Done => COMPLETED,
        JobState::Cancelled => CANCELLED,
        JobState::Failed => of_failure(code(job)),
    }
}

/// The state of an attempt after which its job has waited again.
pub fn of_earlier_attempt(attempt: &AttemptInfo) -> State {
    match attempt.reason.as_ref().map_or("", |reason| &reason.code) {
        _ if attempt.outcome.as_ref().is_some_and(|outcome| outcome.is_success()) => COMPLETED,
        "requeued" | "drained" => REQUEUED,
        "cancelled" => CANCELLED,
        other => of_failure(other),
    }
}

/// The nearest of Slurm's reasons. No other word is used, since some programs refuse unknown ones.
pub fn reason(job: &JobInfo) -> &'static str {
    match (job.state, code(job)) {
        (JobState::Held, _) => "JobHeldUser",
        (JobState::Pending, "dependency") => "Dependency",
        (JobState::Pending, "begin" | "retry_delay") => "BeginTime",
        (JobState::Pending, "throttle") => "JobArrayTaskLimit",
        (JobState::Pending, "queue_inactive") => "PartitionInactive",
        (JobState::Pending, "behind" | "would_delay") => "Priority",
        (JobState::Pending, "reserved") => "Reservation",
        (JobState::Pending, "shared_resource" | "too_few_shared") => "Licenses",
        (JobState::Pending, "running_limit") => "QOSJobLimit",
        (JobState::Pending, "limit" | "cannot_borrow") => "AssociationResourceLimit",
        (JobState::Pending, "budget") => "AssociationTimeLimit",
        (JobState::Pending, "unknown_account") => "InvalidAccount",
        (JobState::Pending, "hosts_not_open") => "ReqNodeNotAvail",
        (JobState::Pending, _) => "Resources",
        (JobState::Failed, "time_limit") => "TimeLimit",
        (JobState::Failed, "host_lost") => "NodeDown",
        (JobState::Failed, "launch_failed") => "JobLaunchFailure",
        (JobState::Failed, _) => "NonZeroExitCode",
        (JobState::Cancelled, "dependency_failed") => "DependencyNeverSatisfied",
        _ => "None",
    }
}
