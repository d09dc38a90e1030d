//! Submitting jobs, and waiting for them.

use std::ffi::{c_char, c_int};

use xce_model::job::Revision;
use xce_model::units::Span;

use super::client::{client_of, milliseconds, xce_client};
use super::control::parse_settings;
use super::job::xce_job;
use super::pointers::{Out, handles, job_ref, required, strings};
use super::spec::{spec_of, xce_job_spec};
use super::status::{CError, guard, xce_status};
use crate::Resubmission;

/// Submits a job, with this process's variables, folder, umask and limits. On success the job is on
/// the controller's disk, and `id`, unless that is NULL, has its id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_submit(
    client: Option<&xce_client>,
    spec: Option<&xce_job_spec>,
    id: *mut u64,
) -> xce_status {
    // SAFETY: the header asks for a valid pointer or NULL.
    let id = unsafe { Out::new(id) };
    guard(|| {
        let submitted = client_of(client)?.submit(vec![spec_of(spec)?]).wait()?;
        id.fill(submitted.ids.iter().map(|id| id.0));
        Ok(())
    })
}

/// Submits up to 10,000 jobs in one step: all of them, or none. `ids`, unless it is NULL, has room
/// for `count` ids, and gets them in the order of `specs`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_submit_bulk(
    client: Option<&xce_client>,
    specs: *const *const xce_job_spec,
    count: usize,
    ids: *mut u64,
) -> xce_status {
    // SAFETY: the header asks for arrays of `count` entries, or NULL.
    let (specs, ids) = unsafe { (handles(specs, count), Out::array(ids, count)) };
    guard(|| {
        let client = client_of(client)?;
        if count > 0 {
            let jobs = required(specs, "specs")?.map(spec_of).collect::<Result<_, _>>()?;
            ids.fill(client.submit(jobs).wait()?.ids.iter().map(|id| id.0));
        }
        Ok(())
    })
}

/// Submits a new job like an ended job or element of yours, with the variables that it had.
/// `options` is NULL, or the changes as for xce_update(). `new_id`, unless it is NULL, gets the id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_resubmit(
    client: Option<&xce_client>,
    id: u64,
    index: i64,
    options: *const *const c_char,
    new_id: *mut u64,
) -> xce_status {
    // SAFETY: the header asks for a NULL-terminated list and a valid pointer, or NULL.
    let (options, new_id) = unsafe { (strings(options), Out::new(new_id)) };
    guard(|| {
        let (client, job) = (client_of(client)?, job_ref(id, index)?);
        let options = parse_settings(options.unwrap_or_default())?;
        let revision = Revision { options, ..Revision::default() };
        let mut copy = Resubmission { job, only_states: Vec::new(), revision, environment: None };
        copy.resolve_folder()?;
        new_id.fill(client.resubmit(copy).wait()?.ids.iter().map(|id| id.0));
        Ok(())
    })
}

/// Submits nothing. Returns XCE_OK if the job could start now, and XCE_CANNOT_START, with the
/// reason in xce_last_error(), if it would wait.
#[unsafe(no_mangle)]
pub extern "C" fn xce_dry_run(
    client: Option<&xce_client>,
    spec: Option<&xce_job_spec>,
) -> xce_status {
    guard(|| match client_of(client)?.dry_run(spec_of(spec)?).wait()? {
        Ok(_) => Ok(()),
        Err(why) => Err(CError(xce_status::XCE_CANNOT_START, why.reason.text)),
    })
}

/// Waits until a job or an element has ended, in whatever way, or returns XCE_TIMEOUT. A
/// `timeout_ms` of -1 waits for ever, and 0 only looks. `out`, unless it is NULL, gets the ended
/// job.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_wait(
    client: Option<&xce_client>,
    id: u64,
    index: i64,
    timeout_ms: c_int,
    out: *mut *mut xce_job,
) -> xce_status {
    // SAFETY: the header asks for a valid pointer or NULL.
    let out = unsafe { Out::handle(out) };
    guard(|| {
        let (client, job) = (client_of(client)?, job_ref(id, index)?);
        let mut end = client.ended(job);
        let ended = match milliseconds(timeout_ms) {
            None => end.wait()?,
            Some(timeout) => match end.wait_timeout(timeout) {
                Some(answer) => answer?,
                None => client.ended_already(job)?.ok_or_else(|| {
                    let text = format!("job {job} has not ended after {}", Span(timeout));
                    CError(xce_status::XCE_TIMEOUT, text)
                })?,
            },
        };
        out.give(Some(ended.into()));
        Ok(())
    })
}
