//! What an attempt was given, and what it used.

use std::ffi::{CString, c_char};
use std::time::Duration;

use xce_model::fault::FaultKind;
use xce_model::gpu::GpuUse;
use xce_model::invalid;
use xce_model::job::{AttemptInfo, Outcome};

use super::client::{client_of, xce_client};
use super::pointers::{Out, job_ref};
use super::status::{guard, guard_free, xce_status};
use super::strings::{c_pointer, c_string};
use crate::Error;

/// One run of a job or an element, as it was when it was fetched. What it used is 0 until it has
/// ended.
pub struct xce_attempt {
    info: AttemptInfo,
    host: CString,
    gpus: Vec<CString>,
    reason_code: Option<CString>,
}

fn outcome(attempt: Option<&xce_attempt>) -> Option<&Outcome> {
    attempt?.info.outcome.as_ref()
}

fn gpu_use(attempt: Option<&xce_attempt>) -> Option<&GpuUse> {
    outcome(attempt)?.gpu_use.as_deref()
}

fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

/// Fetches one of the last 100 attempts of a job or an element. `number` counts from 1, and 0 is
/// the latest. Returns XCE_NOT_FOUND if there is no such attempt.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_attempt_get(
    client: Option<&xce_client>,
    id: u64,
    index: i64,
    number: u32,
    out: *mut *mut xce_attempt,
) -> xce_status {
    // SAFETY: the header asks for a valid pointer or NULL.
    let out = unsafe { Out::handle(out) };
    guard(|| {
        let (client, out, target) = (client_of(client)?, out.required("out")?, job_ref(id, index)?);
        let job = client.job(target).wait()?;
        if job.info.counts.is_some() {
            return Err(invalid!("job {target} is an array; give an element's index").into());
        }
        let found = job.attempts.into_iter().rfind(|it| number == 0 || it.number == number);
        let missing = FaultKind::NotFound.because(format!("job {target} has no such attempt"));
        let info = found.ok_or(Error::Refused(missing))?;
        out.give(Some(xce_attempt {
            host: c_string(&info.host),
            gpus: info.gpus.iter().map(c_string).collect(),
            reason_code: info.reason.as_ref().map(|reason| c_string(&reason.code)),
            info,
        }));
        Ok(())
    })
}

/// The attempt's number, from 1.
#[unsafe(no_mangle)]
pub extern "C" fn xce_attempt_number(attempt: Option<&xce_attempt>) -> u32 {
    attempt.map_or(0, |attempt| attempt.info.number)
}

/// The attempt's host, or the first of a parallel job's.
#[unsafe(no_mangle)]
pub extern "C" fn xce_attempt_host(attempt: Option<&xce_attempt>) -> *const c_char {
    c_pointer(attempt.map(|attempt| &attempt.host))
}

/// When the attempt started, in microseconds since the Unix epoch.
#[unsafe(no_mangle)]
pub extern "C" fn xce_attempt_started_at(attempt: Option<&xce_attempt>) -> u64 {
    attempt.map_or(0, |attempt| attempt.info.started_at.0)
}

/// When the attempt ended, in microseconds since the Unix epoch, or 0 if it has not.
#[unsafe(no_mangle)]
pub extern "C" fn xce_attempt_ended_at(attempt: Option<&xce_attempt>) -> u64 {
    outcome(attempt).map_or(0, |outcome| outcome.ended_at.0)
}

/// Why the attempt ended, as a code of xce_job_reason_code(), or NULL.
#[unsafe(no_mangle)]
pub extern "C" fn xce_attempt_reason_code(attempt: Option<&xce_attempt>) -> *const c_char {
    c_pointer(attempt.and_then(|attempt| attempt.reason_code.as_ref()))
}

/// The CPUs that the attempt was given.
#[unsafe(no_mangle)]
pub extern "C" fn xce_attempt_cpus(attempt: Option<&xce_attempt>) -> u32 {
    attempt.map_or(0, |attempt| attempt.info.cpus)
}

/// The bytes of memory that the attempt was given, or 0 if it had no limit.
#[unsafe(no_mangle)]
pub extern "C" fn xce_attempt_mem(attempt: Option<&xce_attempt>) -> u64 {
    attempt.and_then(|attempt| attempt.info.mem).map_or(0, |size| size.0)
}

/// The id of the GPU at `position`, from 0, among those that the attempt was given. NULL after the
/// last.
#[unsafe(no_mangle)]
pub extern "C" fn xce_attempt_gpu(attempt: Option<&xce_attempt>, position: usize) -> *const c_char {
    c_pointer(attempt.and_then(|attempt| attempt.gpus.get(position)))
}

/// The microseconds for which the attempt ran, without those for which it was suspended.
#[unsafe(no_mangle)]
pub extern "C" fn xce_attempt_run_time(attempt: Option<&xce_attempt>) -> u64 {
    outcome(attempt).map_or(0, |outcome| micros(outcome.run_time))
}

/// The microseconds of CPU time that all of the attempt's processes used.
#[unsafe(no_mangle)]
pub extern "C" fn xce_attempt_cpu_time(attempt: Option<&xce_attempt>) -> u64 {
    outcome(attempt).map_or(0, |outcome| micros(outcome.cpu_time))
}

/// The most bytes of memory that the attempt used at once.
#[unsafe(no_mangle)]
pub extern "C" fn xce_attempt_peak_mem(attempt: Option<&xce_attempt>) -> u64 {
    outcome(attempt).map_or(0, |outcome| outcome.peak_mem.0)
}

/// The share of the time in which the attempt's GPUs were busy, from 0 to 1, or -1 if that was not
/// measured.
#[unsafe(no_mangle)]
pub extern "C" fn xce_attempt_gpu_utilisation(attempt: Option<&xce_attempt>) -> f64 {
    gpu_use(attempt).and_then(GpuUse::utilisation).unwrap_or(-1.0)
}

/// The most bytes that the attempt held on any one GPU, or 0 if that was not measured.
#[unsafe(no_mangle)]
pub extern "C" fn xce_attempt_gpu_peak_mem(attempt: Option<&xce_attempt>) -> u64 {
    gpu_use(attempt).map_or(0, |used| used.peak_mem.0)
}

/// The joules that the attempt's GPUs took, or 0 if that was not measured.
#[unsafe(no_mangle)]
pub extern "C" fn xce_attempt_gpu_energy(attempt: Option<&xce_attempt>) -> f64 {
    gpu_use(attempt).map_or(0.0, GpuUse::joules)
}

/// Frees the handle.
#[unsafe(no_mangle)]
pub extern "C" fn xce_attempt_free(attempt: Option<Box<xce_attempt>>) {
    guard_free(attempt);
}
