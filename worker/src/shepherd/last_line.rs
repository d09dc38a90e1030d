//! The line at the end of a job's error stream that says why XCE ended the job.

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::fs::FileType;
use xce_model::job::{Ending, Options, StopCause};
use xce_model::units::Span;

use super::attempt::Attempt;

impl Attempt<'_> {
    /// The line for this ending, unless the job ended by itself or never ran.
    pub(super) fn last_line(&self, ending: &Ending) -> Option<String> {
        let host = &self.setup.site.host;
        let why = match (ending, self.runner.control.mem_limit) {
            (Ending::TimeLimit, _) => {
                let limit = self.runner.control.time_limit.unwrap_or(Duration::ZERO);
                format!("it reached its time limit of {}", Span(limit))
            }
            (Ending::OutOfMemory, Some(limit)) => {
                format!("it used more than its {limit} of memory")
            }
            (Ending::OutOfMemory, None) => {
                "the host ran out of unclaimed memory; claim some with --mem".into()
            }
            (Ending::Stopped(cause), _) => explain_stop(*cause)?.into(),
            _ => return None,
        };
        // A later attempt may already be writing to the same file.
        if self.runner.control.stop == Some(StopCause::Superseded) {
            return None;
        }
        let attempt = self.launch.attempt;
        let is_array = self.prepared.job_launch.spec.options.array().is_some();
        let index = if is_array { format!("_{}", attempt.index) } else { String::new() };
        Some(format!("xce: job {}{index} was ended on {host}: {why}\n", attempt.job))
    }
}

fn explain_stop(cause: StopCause) -> Option<&'static str> {
    Some(match cause {
        StopCause::Cancelled => "it was cancelled",
        StopCause::Requeued => "it was requeued",
        StopCause::Preempted => "it was preempted by a job of a higher queue",
        StopCause::Drained => "the host is being drained",
        StopCause::WorkerStopped => "the worker was stopped",
        StopCause::Resized => "this member had to leave the job",
        StopCause::JobOver => "another of its members ended",
        StopCause::Superseded => return None,
    })
}

/// Whether an attached job may run again after this ending. `xcectl run` explains the last attempt's
/// end itself, and needs a line only for the others.
pub fn may_precede_a_retry(ending: &Ending, options: &Options) -> bool {
    let has_retries = options.retries().is_some_and(|retries| retries > 0);
    match ending {
        Ending::TimeLimit => has_retries,
        Ending::OutOfMemory => {
            has_retries || options.mem_growth().is_some() || options.mem_auto().is_some()
        }
        _ => false,
    }
}

/// Appends the line to the stream if that is a regular file. Anything else could block, or be a
/// terminal or a pipe whose reader expects only the job's own bytes.
pub fn append_to_file(errors: BorrowedFd, line: &str) {
    let Ok(stat) = rustix::fs::fstat(errors) else { return };
    if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile {
        return;
    }
    let mut last = [b'\n'];
    if stat.st_size > 0
        && let Ok(file) = File::open(format!("/proc/self/fd/{}", errors.as_raw_fd()))
    {
        let _ = file.read_at(&mut last, stat.st_size as u64 - 1);
    }
    let lead = if last == [b'\n'] { "" } else { "\n" };
    // On a full disk the reason is still in the job's record.
    let _ = rustix::io::write(errors, format!("{lead}{line}").as_bytes());
}
