//! Reading a job's fields.

use std::ffi::{CString, c_char, c_int};

use xce_model::Timestamp;
use xce_model::job::{Exit, JobDetail, JobInfo, JobState};
use xce_model::json::own_exit_code;

use super::pointers::{XCE_WHOLE_JOB, c_index};
use super::status::guard_free;
use super::strings::{LazyJson, c_pointer, c_string};

/// Where a job is in its life. An array is live while any element is; then it is done if all are,
/// else failed if any is, else cancelled.
#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum xce_state {
    /// There is no job to tell of.
    XCE_STATE_NONE = 0,
    XCE_STATE_PENDING = 1,
    XCE_STATE_HELD = 2,
    XCE_STATE_RUNNING = 3,
    XCE_STATE_SUSPENDED = 4,
    XCE_STATE_DONE = 5,
    XCE_STATE_FAILED = 6,
    XCE_STATE_CANCELLED = 7,
}

impl From<JobState> for xce_state {
    fn from(state: JobState) -> Self {
        match state {
            JobState::Pending => Self::XCE_STATE_PENDING,
            JobState::Held => Self::XCE_STATE_HELD,
            JobState::Running => Self::XCE_STATE_RUNNING,
            JobState::Suspended => Self::XCE_STATE_SUSPENDED,
            JobState::Done => Self::XCE_STATE_DONE,
            JobState::Failed => Self::XCE_STATE_FAILED,
            JobState::Cancelled => Self::XCE_STATE_CANCELLED,
        }
    }
}

/// C can pass any number as an enum, so states come in as integers.
fn state_numbered(number: c_int) -> Option<JobState> {
    JobState::ALL.into_iter().find(|&state| xce_state::from(state) as c_int == number)
}

/// A job, a whole array or one element, as it was when it was fetched.
pub struct xce_job {
    info: JobInfo,
    detail: Option<Box<JobDetail>>,
    name: CString,
    user: CString,
    queue: CString,
    hosts: Vec<CString>,
    reason_code: Option<CString>,
    reason_text: Option<CString>,
    json: LazyJson,
}

impl From<JobInfo> for xce_job {
    fn from(info: JobInfo) -> Self {
        Self {
            name: c_string(&info.name),
            user: c_string(&info.user),
            queue: c_string(&info.queue),
            hosts: info.hosts.iter().map(c_string).collect(),
            reason_code: info.reason.as_ref().map(|reason| c_string(&reason.code)),
            reason_text: info.reason.as_ref().map(|reason| c_string(&reason.text)),
            json: LazyJson::default(),
            detail: None,
            info,
        }
    }
}

impl From<JobDetail> for xce_job {
    fn from(detail: JobDetail) -> Self {
        let row = detail.info.clone().into();
        Self { detail: Some(detail.into()), ..row }
    }
}

fn c_time(time: Option<Timestamp>) -> u64 {
    time.map_or(0, |time| time.0)
}

/// A state's name, such as "running", or "none".
#[unsafe(no_mangle)]
pub extern "C" fn xce_state_name(state: c_int) -> *const c_char {
    let names = [c"pending", c"held", c"running", c"suspended", c"done", c"failed", c"cancelled"];
    state_numbered(state).map_or(c"none", |state| names[state as usize]).as_ptr()
}

/// The job's id, which is never 0.
#[unsafe(no_mangle)]
pub extern "C" fn xce_job_id(job: Option<&xce_job>) -> u64 {
    job.map_or(0, |job| job.info.id.0)
}

/// An element's index, or XCE_WHOLE_JOB.
#[unsafe(no_mangle)]
pub extern "C" fn xce_job_index(job: Option<&xce_job>) -> i64 {
    job.map_or(XCE_WHOLE_JOB, |job| c_index(job.info.index))
}

/// The job's state. Only XCE_STATE_DONE is a success.
#[unsafe(no_mangle)]
pub extern "C" fn xce_job_state(job: Option<&xce_job>) -> xce_state {
    job.map_or(xce_state::XCE_STATE_NONE, |job| job.info.state.into())
}

/// The job's exit code, or -1 unless the job exited by itself. For an array, the highest of its
/// elements' codes.
#[unsafe(no_mangle)]
pub extern "C" fn xce_job_exit_code(job: Option<&xce_job>) -> c_int {
    let code = job.and_then(|job| own_exit_code(job.info.exit, job.info.reason.as_ref()));
    code.map_or(-1, c_int::from)
}

/// The signal that killed the job, or 0.
#[unsafe(no_mangle)]
pub extern "C" fn xce_job_signal(job: Option<&xce_job>) -> c_int {
    job.and_then(|job| job.info.exit).and_then(Exit::signal).map_or(0, |signal| signal.0.into())
}

/// The job's name, as the bytes that were given.
#[unsafe(no_mangle)]
pub extern "C" fn xce_job_name(job: Option<&xce_job>) -> *const c_char {
    c_pointer(job.map(|job| &job.name))
}

/// The user who owns the job.
#[unsafe(no_mangle)]
pub extern "C" fn xce_job_user(job: Option<&xce_job>) -> *const c_char {
    c_pointer(job.map(|job| &job.user))
}

/// The job's queue.
#[unsafe(no_mangle)]
pub extern "C" fn xce_job_queue(job: Option<&xce_job>) -> *const c_char {
    c_pointer(job.map(|job| &job.queue))
}

/// The host at `position`, from 0, among those where the job runs or last ran. NULL after the last.
#[unsafe(no_mangle)]
pub extern "C" fn xce_job_host(job: Option<&xce_job>, position: usize) -> *const c_char {
    c_pointer(job.and_then(|job| job.hosts.get(position)))
}

/// Why the job waits or why it ended, as one word for programs, or NULL. The manual lists the
/// codes for an end, such as "exit", "time_limit" and "out_of_memory". More may be added.
#[unsafe(no_mangle)]
pub extern "C" fn xce_job_reason_code(job: Option<&xce_job>) -> *const c_char {
    c_pointer(job.and_then(|job| job.reason_code.as_ref()))
}

/// Why the job waits or why it ended, in words, or NULL.
#[unsafe(no_mangle)]
pub extern "C" fn xce_job_reason(job: Option<&xce_job>) -> *const c_char {
    c_pointer(job.and_then(|job| job.reason_text.as_ref()))
}

/// The number of the job's latest attempt, or 0 before the first.
#[unsafe(no_mangle)]
pub extern "C" fn xce_job_attempt(job: Option<&xce_job>) -> u32 {
    job.map_or(0, |job| job.info.attempt)
}

/// How many of the job's elements are in an xce_state. A job that is not an array has one element.
#[unsafe(no_mangle)]
pub extern "C" fn xce_job_count(job: Option<&xce_job>, state: c_int) -> u64 {
    job.zip(state_numbered(state)).map_or(0, |(job, state)| match job.info.counts {
        Some(counts) => counts[state],
        None => (job.info.state == state).into(),
    })
}

/// When the job was submitted, in microseconds since the Unix epoch.
#[unsafe(no_mangle)]
pub extern "C" fn xce_job_submitted_at(job: Option<&xce_job>) -> u64 {
    c_time(job.map(|job| job.info.submitted_at))
}

/// When the job started, in microseconds since the Unix epoch, or 0 if it has not.
#[unsafe(no_mangle)]
pub extern "C" fn xce_job_started_at(job: Option<&xce_job>) -> u64 {
    c_time(job.and_then(|job| job.info.started_at))
}

/// When the job ended, in microseconds since the Unix epoch, or 0 if it has not.
#[unsafe(no_mangle)]
pub extern "C" fn xce_job_ended_at(job: Option<&xce_job>) -> u64 {
    c_time(job.and_then(|job| job.info.ended_at))
}

/// All of the job's fields, as `xcectl jobs --json` prints them or, for a job from xce_job_get(),
/// as `xcectl show --json` does.
#[unsafe(no_mangle)]
pub extern "C" fn xce_job_json(job: Option<&xce_job>) -> *const c_char {
    c_pointer(job.map(|job| match &job.detail {
        Some(detail) => job.json.of(&**detail),
        None => job.json.of(&job.info),
    }))
}

/// Frees the handle. The job itself is unaffected.
#[unsafe(no_mangle)]
pub extern "C" fn xce_job_free(job: Option<Box<xce_job>>) {
    guard_free(job);
}
