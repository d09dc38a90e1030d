//! Reporting the replies that several commands get.

use anyhow::Context;
use xce_model::job::{CallResult, Submitted};
use xce_model::{JobId, JobRef};
use xceclient::Client;

use crate::print;

/// Passes the controller's warnings on, and returns the one job's id.
pub fn submitted_id(submitted: &Submitted) -> anyhow::Result<JobId> {
    for warning in submitted.warnings.iter() {
        print::note(format_args!("warning: {warning}"));
    }
    submitted.ids.first().copied().context("the controller accepted the job but gave no id")
}

/// Prints what a function returned. `as_lines` ends each element's bytes with a newline.
pub fn print_results(client: &Client, job: JobRef, as_lines: bool) -> anyhow::Result<()> {
    for page in client.results(job) {
        let mut text = Vec::new();
        for CallResult { bytes, .. } in page? {
            text.extend_from_slice(&bytes);
            if as_lines && !bytes.ends_with(b"\n") {
                text.push(b'\n');
            }
        }
        print::bytes(text)?;
    }
    Ok(())
}
