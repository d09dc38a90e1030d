//! The lines at the end of a job's error stream that say what XCE has ended, and why.

use std::fs::{File, OpenOptions};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use rustix::fs::FileType;
use xce_model::job::{Ending, Options, StopCause, variables};
use xce_model::units::Span;

use super::attempt::Attempt;
use super::part::ExitSummary;
use super::process::streams::Streams;

/// How long after the lease's end a job may still have been writing.
const FREEZING_TIME: Duration = Duration::from_millis(100);

/// Where the lines go if the error stream that the shepherd has opened is not a file.
#[derive(Default)]
pub struct ErrorLog {
    /// The lines for an attached client, which gets them after the job's own output.
    pub for_client: String,
    /// The file that the job has opened in place of its discarded error stream.
    linked: Option<File>,
}

impl ErrorLog {
    /// Opens the file that the job has named with [`variables::ERRORS_LINK`], if it has.
    pub fn follow_link(&mut self, tmpdir: &Path) {
        let link = tmpdir.join(variables::ERRORS_LINK);
        if link.is_file() {
            let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
            self.linked = OpenOptions::new().append(true).custom_flags(flags).open(link).ok();
        }
    }
}

impl Attempt<'_> {
    /// Says why the attempt is over, unless the job has ended by itself.
    pub(super) fn explain_ending(&mut self, ending: &Ending, streams: &Streams) {
        let host = &self.setup.site.host;
        let text = match ending {
            Ending::LaunchFailed(why) | Ending::PreExecFailed(why) => {
                format!("could not start on {host}: {why}")
            }
            _ => match self.cause(ending) {
                Some(why) => format!("was ended on {host}: {why}"),
                None => return,
            },
        };
        let options = &self.prepared.job_launch.spec.options;
        self.write_line(&text, streams, may_precede_a_retry(ending, options));
    }

    pub(super) fn explain_post_exec(&mut self, summary: &ExitSummary, streams: &Streams) {
        self.explain_leftovers(summary, "post-exec", streams);
        let why = match &summary.cut_short {
            Some(Ending::TimeLimit) => Some("its time was up".into()),
            ending => ending.as_ref().and_then(|ending| self.cause(ending)),
        };
        if let Some(why) = why {
            let text = format!("had its post-exec ended on {}: {why}", self.setup.site.host);
            self.write_line(&text, streams, true);
        }
    }

    pub(super) fn explain_leftovers(
        &mut self,
        summary: &ExitSummary,
        part: &str,
        streams: &Streams,
    ) {
        if summary.had_leftovers {
            let host = &self.setup.site.host;
            let text = format!(
                "had processes ended on {host}: its {part} exited without waiting for them"
            );
            self.write_line(&text, streams, true);
        }
    }

    /// Why XCE has ended a process, if the ending is of that kind.
    fn cause(&self, ending: &Ending) -> Option<String> {
        Some(match (ending, self.runner.control.mem_limit) {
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
            (Ending::HostLost, _) => {
                "the worker had no lease, and the job did not stay frozen".into()
            }
            (Ending::Stopped(cause), _) => explain_stop(*cause).into(),
            _ => return None,
        })
    }

    fn write_line(&mut self, text: &str, streams: &Streams, is_for_client: bool) {
        let attempt = self.launch.attempt;
        let is_array = self.prepared.job_launch.spec.options.array().is_some();
        let index = if is_array { format!("_{}", attempt.index) } else { String::new() };
        let line = format!("xce: job {}{index} {text}\n", attempt.job);
        if is_for_client {
            self.log.for_client += &line;
        }
        let errors = streams.errors().or(self.log.linked.as_ref().map(AsFd::as_fd));
        if let Some(errors) = errors.filter(|&errors| !self.may_be_overtaken(errors)) {
            append_to_file(errors, &line);
        }
    }

    /// Whether a later attempt may have written to the file, so that a line would land in its output.
    fn may_be_overtaken(&self, errors: BorrowedFd) -> bool {
        let control = &self.runner.control;
        if control.stop != Some(StopCause::Superseded) || !control.may_rerun {
            return false;
        }
        let times = last_change(errors).zip(control.lease.ended_at);
        times.is_none_or(|(changed_at, frozen_at)| changed_at > frozen_at + FREEZING_TIME)
    }
}

fn last_change(file: BorrowedFd) -> Option<SystemTime> {
    File::from(file.try_clone_to_owned().ok()?).metadata().ok()?.modified().ok()
}

fn explain_stop(cause: StopCause) -> &'static str {
    match cause {
        StopCause::Cancelled => "it was cancelled",
        StopCause::Requeued => "it was requeued",
        StopCause::Preempted => "it was preempted by a job of a higher queue",
        StopCause::Drained => "the host is being drained",
        StopCause::WorkerStopped => "the worker was stopped",
        StopCause::Resized => "this member had to leave the job",
        StopCause::JobOver => "another of its members ended",
        StopCause::Superseded => "the controller had given this attempt up with its host",
    }
}

/// Whether an attached job may run again after this ending. `xcectl run` explains the last attempt's
/// end itself, and needs a line only for the others.
fn may_precede_a_retry(ending: &Ending, options: &Options) -> bool {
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
fn append_to_file(errors: BorrowedFd, line: &str) {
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
