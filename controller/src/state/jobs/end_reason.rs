//! Why an attempt or a member ended, in words for its user.

use std::time::Duration;

use xce_model::indexes;
use xce_model::job::{Ending, Exit, Outcome, Reason, StopCause};
use xce_model::text::clip;
use xce_model::units::{Size, Span};

use super::attempt::Attempt;
use super::member::Member;
use super::view::cancelled;

pub(super) const OUT_OF_MEMORY: &str = "out_of_memory";
const RANGES_OF_RANKS_SHOWN: usize = 20;

impl Attempt {
    pub fn reason(&self, outcome: &Outcome) -> Reason {
        match outcome.ending {
            Ending::Stopped(StopCause::Resized) => {
                Reason::new("resized", "fell below its least size")
            }
            // The limit that a parallel job hits is one member's, and not the sum that it holds.
            Ending::OutOfMemory if self.gang.is_some() => self
                .departed_member_reason(OUT_OF_MEMORY)
                .unwrap_or_else(|| Reason::new(OUT_OF_MEMORY, "ran out of memory")),
            _ => {
                self.explain(outcome, &self.host, self.shape.time_limit, self.granted.resources.mem)
            }
        }
    }

    /// The reason of the latest member that left the attempt's host with this code.
    fn departed_member_reason(&self, code: &str) -> Option<Reason> {
        let departed = self.gang.as_ref()?.departed.iter().rev().filter(|it| it.host == self.host);
        departed.filter_map(|it| it.reason.as_ref()).find(|reason| reason.code == code).cloned()
    }

    fn describe_stall(&self) -> String {
        let Some(stall) = &self.stall else { return "made no progress".into() };
        let ranks = indexes::format(&stall.idle_ranks, RANGES_OF_RANKS_SHOWN);
        let idle = match stall.idle_ranks.len() {
            0 => "no rank was idle".into(),
            1 => format!("rank {ranks} was idle"),
            _ => format!("ranks {ranks} were idle"),
        };
        format!("made no progress for {}, and {idle}", Span(stall.after))
    }

    pub fn member_reason(&self, member: &Member, outcome: &Outcome) -> Reason {
        self.explain(outcome, &member.host, self.time_limit_of(member), member.grant.resources.mem)
    }

    fn explain(
        &self,
        outcome: &Outcome,
        host: &str,
        time_limit: Option<Duration>,
        mem: Size,
    ) -> Reason {
        let account = self.claimed_by.as_deref().unwrap_or_default();
        let (code, text) = match (&outcome.ending, outcome.exit) {
            (Ending::Finished, Some(exit @ Exit::Code(_))) => ("exit", exit.to_string()),
            (Ending::Finished, Some(exit)) => ("signal", exit.to_string()),
            (Ending::Finished | Ending::ShepherdDied, _) => {
                ("host_lost", format!("its shepherd process on {host} died"))
            }
            (Ending::TimeLimit, _) => match time_limit {
                // The limit may have been raised while the attempt was already being stopped for the
                // old one.
                Some(limit) if limit <= outcome.run_time + Duration::from_secs(1) => {
                    ("time_limit", format!("reached its time limit of {}", Span(limit)))
                }
                _ => ("time_limit", "reached its time limit".into()),
            },
            (Ending::OutOfMemory, _) => match mem {
                Size(0) => (
                    OUT_OF_MEMORY,
                    format!("{host} ran out of unclaimed memory; claim some with --mem"),
                ),
                limit => (OUT_OF_MEMORY, format!("used more than its {limit} of memory")),
            },
            (Ending::LaunchFailed(cause) | Ending::PreExecFailed(cause), _) => {
                ("launch_failed", clip(cause))
            }
            (Ending::HostFault(cause), _) => {
                ("launch_failed", format!("{host} failed: {}", clip(cause)))
            }
            (Ending::Cached, _) => {
                ("cached", "did not have to run, as its result was cached".into())
            }
            (Ending::BadOutput(cause), _) => ("bad_output", clip(cause)),
            (Ending::Postponed(cause), _) => ("postponed", clip(cause)),
            (Ending::GpuOffence(offence), _) => (offence.code(), clip(&offence.to_string())),
            (Ending::Stopped(StopCause::GpuFailed), _) => {
                ("gpu_failed", format!("one of its GPUs on {host} failed"))
            }
            (Ending::NotStarted, _) => ("launch_failed", format!("did not get to start on {host}")),
            (Ending::HostLost | Ending::Stopped(StopCause::Superseded), _) => {
                ("host_lost", format!("its host {host} was lost"))
            }
            (Ending::Stopped(StopCause::WorkerStopped), _) => {
                ("host_lost", format!("the worker on {host} stopped"))
            }
            (Ending::Stopped(StopCause::Drained), _) => {
                ("drained", format!("left {host}, which drains"))
            }
            (Ending::Stopped(StopCause::Preempted), _) => {
                ("preempted", "made way for a higher queue".into())
            }
            (Ending::Stopped(StopCause::Reclaimed), _) => {
                ("preempted", format!("gave back what account {account} is guaranteed"))
            }
            (Ending::Stopped(StopCause::OverBudget), _) => (
                "over_budget",
                format!(
                    "has no time limit, and ran until the budget of account {account} was spent"
                ),
            ),
            (Ending::Stopped(StopCause::Resized), _) => ("resized", "was told to leave".into()),
            (Ending::Stopped(StopCause::JobOver | StopCause::JobFailed), _) => {
                ("job_over", "ended with its job".into())
            }
            (Ending::Stopped(StopCause::Stalled), _) => ("stalled", self.describe_stall()),
            (Ending::Stopped(StopCause::Requeued), _) => ("requeued", "was requeued".into()),
            (Ending::Stopped(StopCause::Cancelled), _) => return cancelled(),
        };
        Reason::new(code, text)
    }
}
