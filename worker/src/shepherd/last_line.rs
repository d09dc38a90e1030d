//! The lines at the end of a job's error stream that say what XCE has ended, and why.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use xce_model::job::{Ending, Exit, Options, StopCause};
use xce_model::units::Span;

use super::attempt::Attempt;
use super::error_log::{append_to_file, last_change};
use super::part::ExitSummary;
use super::process::streams::Streams;

/// How long after the lease's end a job may still have been writing.
const FREEZING_TIME: Duration = Duration::from_millis(100);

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
        let host = &self.setup.site.host;
        let text = match (why, summary.exit) {
            (Some(why), _) => format!("had its post-exec ended on {host}: {why}"),
            (None, None | Some(Exit::Code(0))) => return,
            (None, Some(exit)) => format!("had its post-exec fail on {host}: it {exit}"),
        };
        self.write_line(&text, streams, true);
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

    pub(super) fn explain_process_limit(&mut self, limit: u64, streams: &Streams) {
        let host = &self.setup.site.host;
        let text = format!("reached its limit of {limit} processes and threads on {host}");
        self.write_line(&text, streams, true);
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
            (Ending::GpuOffence(offence), _) => format!("it {offence}"),
            _ => return None,
        })
    }

    fn write_line(&mut self, text: &str, streams: &Streams, is_for_client: bool) {
        let element = self.prepared.element_name(self.launch.attempt);
        let line = format!("xce: job {element} {text}\n");
        if is_for_client {
            self.log.for_client += &line;
        }
        if let Some(errors) = streams.errors().filter(|&errors| !self.may_be_overtaken(errors)) {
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

fn explain_stop(cause: StopCause) -> &'static str {
    match cause {
        StopCause::Cancelled => "it was cancelled",
        StopCause::Requeued => "it was requeued",
        StopCause::Preempted => "it was preempted by a job of a higher queue",
        StopCause::Reclaimed => {
            "it had borrowed what another account is guaranteed, which wanted it back"
        }
        StopCause::OverBudget => "it has no time limit, and its account's budget is spent",
        StopCause::Drained => "the host is being drained",
        StopCause::WorkerStopped => "the worker was stopped",
        StopCause::Resized => "this member had to leave the job",
        StopCause::JobOver => "another of its members ended",
        StopCause::JobFailed => "another of its members failed",
        StopCause::Stalled => "it made no progress for its --stall-after",
        StopCause::GpuFailed => "one of its GPUs failed",
        StopCause::Superseded => "the controller had given this attempt up with its host",
    }
}

/// Whether an attached job may run again after this ending. `xcectl run` explains the last attempt's
/// end itself, and needs a line only for the others.
fn may_precede_a_retry(ending: &Ending, options: &Options) -> bool {
    let has_retries = options.retries().is_some_and(|retries| retries > 0);
    match ending {
        Ending::TimeLimit | Ending::GpuOffence(_) => has_retries,
        Ending::OutOfMemory => {
            has_retries || options.mem_growth().is_some() || options.mem_auto().is_some()
        }
        _ => false,
    }
}
