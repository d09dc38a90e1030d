//! The helper process in which function tasks run, and what it says to its shepherd.
//!
//! A shepherd starts the process as it would a job, with a socket as standard input. For each *run*
//! of calls the shepherd sends one byte with five descriptors, and gets one byte back when the run
//! is over:
//!
//! - The three standard streams.
//! - The *call file*, which is in memory. It starts with a [`CallRequest`], and the process adds a
//!   [`CallAnswer`] after each call. So a crash loses no earlier result, and shows whose crash it is.
//! - The *tickets*, a socket with a byte for each call but the first. The process takes one before
//!   it calls. By taking the rest, the shepherd ends the run and learns exactly how far it got.
//!
//! The byte is [`NEW_JOB`] if the last run was of another job. A job may bring a helper of its own,
//! which can be of another release than the worker, so these messages may only grow.

mod server;
mod shared_object;

use std::time::Duration;

use bstr::BString;
use serde::{Deserialize, Serialize};
use xce_model::JobId;
use xce_model::job::{FinishedCall, Function, SomeInputs};
use xce_protocol::codec;

pub use server::{Call, Callee, Server};
pub use shared_object::main;

/// The `argv[0]` that selects this mode, and the process's name in `ps`.
pub const NAME: &str = "xce-function";

pub const NEW_JOB: u8 = 1;

/// A run starts no further call after this long, or after this many bytes of answers.
pub const RUN_TIME: Duration = Duration::from_millis(10);
pub const RUN_BYTES: usize = 512 * 1024;

pub fn is_requested() -> bool {
    std::env::args_os().next().is_some_and(|name| name == NAME)
}

#[derive(Serialize, Deserialize)]
pub struct CallRequest {
    pub function: Function,
    pub input: BString,
    pub job: JobId,
    pub is_array: bool,
    /// The attempt number of the first call. The other calls are first attempts.
    pub attempt: u32,
    pub indexes: Vec<u32>,
    /// XCE's own variables, which differ from job to job, each as `NAME=value`.
    pub variables: Vec<BString>,
    /// The inputs of the elements that have their own.
    pub inputs: SomeInputs,
    /// Some of the calls that the job has waited for.
    pub dependency_results: Vec<(JobId, xce_model::job::EndedCall)>,
}

#[derive(Serialize, Deserialize)]
pub enum CallAnswer {
    Returned {
        call: FinishedCall,
        peak_mem: u64,
    },
    /// The function claims to have written this many bytes. This ends the run, as `CannotLoad`
    /// does.
    Overflowed(usize),
    CannotLoad(String),
}

impl CallAnswer {
    /// Encodes the answer after its length.
    fn to_bytes(&self) -> Vec<u8> {
        let body = codec::encode(self);
        [&(body.len() as u32).to_le_bytes()[..], &body].concat()
    }

    /// Decodes as many answers as are whole. A function can write over anything, so no length is
    /// trusted.
    pub fn read_all(mut bytes: &[u8]) -> Vec<Self> {
        let next = || {
            let (length, rest) = bytes.split_first_chunk()?;
            let body;
            (body, bytes) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
            codec::decode(body).ok()
        };
        std::iter::from_fn(next).collect()
    }
}
