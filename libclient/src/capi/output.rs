//! Reading a job's output.

use std::collections::VecDeque;
use std::ffi::{c_uint, c_void};

use xce_model::invalid;
use xce_protocol::message::Stream;

use super::client::{client_of, xce_client};
use super::pointers::{Out, job_ref, required};
use super::status::{guard, guard_free, xce_status};
use crate::JobLog;

/// Reads standard error instead of standard output. If the streams are merged, either choice gives
/// both.
pub const XCE_OUTPUT_STDERR: c_uint = 1;
/// Waits for more until the job has ended, instead of stopping at what there is.
pub const XCE_OUTPUT_FOLLOW: c_uint = 2;

/// A job's output, read through the controller, so that no shared file system is needed.
pub struct xce_output {
    log: JobLog,
    unread: VecDeque<u8>,
}

/// Opens the output of a job or an element at its start. `flags` is 0, or any of the XCE_OUTPUT_
/// flags together.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_output_open(
    client: Option<&xce_client>,
    id: u64,
    index: i64,
    flags: c_uint,
    out: *mut *mut xce_output,
) -> xce_status {
    // SAFETY: the header asks for a valid pointer or NULL.
    let out = unsafe { Out::handle(out) };
    guard(|| {
        let (client, out) = (client_of(client)?, out.required("out")?);
        if flags & !(XCE_OUTPUT_STDERR | XCE_OUTPUT_FOLLOW) != 0 {
            Err(invalid!("{flags:#x} holds a flag that this release does not know"))?;
        }
        let stream = if flags & XCE_OUTPUT_STDERR == 0 { Stream::Stdout } else { Stream::Stderr };
        let job = client.job(job_ref(id, index)?).wait()?;
        let log = client.log(&job, stream, flags & XCE_OUTPUT_FOLLOW != 0)?;
        out.give(Some(xce_output { log, unread: VecDeque::new() }));
        Ok(())
    })
}

/// Reads up to `capacity` bytes, and sets `length` to how many. A length of 0 is the end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xce_output_read(
    output: Option<&mut xce_output>,
    buffer: *mut c_void,
    capacity: usize,
    length: *mut usize,
) -> xce_status {
    // SAFETY: the header asks for `capacity` bytes of room and a valid pointer, or NULL.
    let (buffer, length) = unsafe { (Out::array(buffer.cast::<u8>(), capacity), Out::new(length)) };
    length.set(0);
    guard(|| {
        let output = required(output, "output")?;
        let (buffer, length) = (buffer.required("buffer")?, length.required("length")?);
        if capacity == 0 {
            Err(invalid!("the buffer has no room"))?;
        }
        if output.unread.is_empty() {
            output.unread = Vec::from(output.log.next_chunk()?.unwrap_or_default()).into();
        }
        let taken = capacity.min(output.unread.len());
        buffer.fill(output.unread.drain(..taken));
        length.set(taken);
        Ok(())
    })
}

/// Frees the handle, whether or not it was read to its end.
#[unsafe(no_mangle)]
pub extern "C" fn xce_output_free(output: Option<Box<xce_output>>) {
    guard_free(output);
}
