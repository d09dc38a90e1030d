//! Reading what function tasks returned.

use std::ffi::{c_char, c_int};

use bstr::BString;
use xce_model::job::CallResult;

use super::client::{client_of, xce_client};
use super::pointers::{Out, c_index, job_ref, required};
use super::status::{guard, guard_free, xce_status};
use crate::ResultPages;

/// What one call of a function returned. Later releases may add fields at the end.
#[repr(C)]
pub struct xce_result {
    /// An element's index, or XCE_WHOLE_JOB.
    pub index: i64,
    /// What the function returned.
    pub exit_code: c_int,
    /// The bytes that the function gave back. A NUL follows them, which `length` does not count.
    pub bytes: *const c_char,
    pub length: usize,
}

/// A function task's results, fetched a page at a time as they are read.
pub struct xce_results {
    pages: ResultPages,
    rows: std::vec::IntoIter<CallResult>,
    /// The last result that was given out, and the bytes that it points to.
    current: Option<(xce_result, BString)>,
}

/// Opens the results of a job, a whole array or one element. Only a call that has returned has one,
/// so wait for the job first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_results_open(
    client: Option<&xce_client>,
    id: u64,
    index: i64,
    out: *mut *mut xce_results,
) -> xce_status {
    // SAFETY: the header asks for a valid pointer or NULL.
    let out = unsafe { Out::handle(out) };
    guard(|| {
        let (client, out) = (client_of(client)?, out.required("out")?);
        let mut pages = client.results(job_ref(id, index)?);
        let rows = pages.next().transpose()?.unwrap_or_default().into_iter();
        out.give(Some(xce_results { pages, rows, current: None }));
        Ok(())
    })
}

/// Gives the next result by rising index, or NULL after the last. The result lasts until the next
/// call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_results_next(
    results: Option<&mut xce_results>,
    out: *mut *const xce_result,
) -> xce_status {
    // SAFETY: the header asks for a valid pointer or NULL.
    let out = unsafe { Out::new(out) };
    out.set(std::ptr::null());
    guard(|| {
        let (results, out) = (required(results, "results")?, out.required("out")?);
        if results.rows.len() == 0 {
            results.rows = results.pages.next().transpose()?.unwrap_or_default().into_iter();
        }
        if let Some(CallResult { index, code, mut bytes }) = results.rows.next() {
            let (index, exit_code, length) = (c_index(index), code.into(), bytes.len());
            bytes.push(0);
            let result = xce_result { index, exit_code, bytes: bytes.as_ptr().cast(), length };
            out.set(&results.current.insert((result, bytes)).0);
        }
        Ok(())
    })
}

/// Frees the handle, whether or not it was read to its end.
#[unsafe(no_mangle)]
pub extern "C" fn xce_results_free(results: Option<Box<xce_results>>) {
    guard_free(results);
}
