//! Submitting jobs without waiting for each answer.

use std::ffi::c_int;
use std::time::Duration;

use super::client::{client_of, milliseconds, xce_client};
use super::pointers::{Out, required};
use super::spec::{spec_of, xce_job_spec};
use super::status::{CError, guard, guard_free, xce_status};
use crate::{NextAnswer, SubmitQueue};

/// Jobs on their way to the controller, and the answers that have come back. One thread may push
/// while another takes the answers.
pub struct xce_submit_queue(SubmitQueue);

/// Opens a queue, whose jobs get the variables, folder, umask and limits that this process has now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_submit_queue_open(
    client: Option<&xce_client>,
    out: *mut *mut xce_submit_queue,
) -> xce_status {
    // SAFETY: the header asks for a valid pointer or NULL.
    let out = unsafe { Out::handle(out) };
    guard(|| {
        let (client, out) = (client_of(client)?, out.required("out")?);
        out.give(Some(xce_submit_queue(client.submit_queue()?)));
        Ok(())
    })
}

/// Starts to submit a job, and waits only if thousands have yet to be sent. The job is not on the
/// controller's disk until xce_submit_queue_next() says so. A push that fails gets no answer.
#[unsafe(no_mangle)]
pub extern "C" fn xce_submit_queue_push(
    queue: Option<&xce_submit_queue>,
    spec: Option<&xce_job_spec>,
) -> xce_status {
    guard(|| Ok(required(queue, "queue")?.0.push(spec_of(spec)?)?))
}

/// Gives the answers in the order of the pushes, each as xce_submit() would have: one job's refusal
/// does not touch the others. `id` is 0, with XCE_OK, once all answers are taken. XCE_TIMEOUT takes
/// none. A `timeout_ms` of -1 waits for ever, and 0 only looks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_submit_queue_next(
    queue: Option<&xce_submit_queue>,
    timeout_ms: c_int,
    id: *mut u64,
) -> xce_status {
    // SAFETY: the header asks for a valid pointer or NULL.
    let id = unsafe { Out::new(id) };
    id.set(0);
    guard(|| {
        let (queue, id) = (required(queue, "queue")?, id.required("id")?);
        match queue.0.next(milliseconds(timeout_ms).unwrap_or(Duration::MAX))? {
            NextAnswer::Ready(answer) => id.set(answer?.0),
            NextAnswer::NoneLeft => {}
            NextAnswer::TimedOut => {
                return Err(CError(
                    xce_status::XCE_TIMEOUT,
                    "the next job has no answer yet".into(),
                ));
            }
        }
        Ok(())
    })
}

/// Waits until every job has been answered, and frees the queue with the answers that were not taken.
#[unsafe(no_mangle)]
pub extern "C" fn xce_submit_queue_free(queue: Option<Box<xce_submit_queue>>) {
    guard_free(queue);
}
