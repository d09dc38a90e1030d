//! Why an element is not running, for every cause but a lack of resources, which a scheduler
//! explains.

use xce_model::Timestamp;
use xce_model::job::{Explanation, Fact, Reason};
use xce_model::units::Span;

use super::elements::Status;
use super::job::Job;

/// The most jobs that the reason of a blocked job lists.
const JOBS_LISTED: usize = 16;

impl Job {
    /// The element that best says why a job is not running: the one that is nearest to starting.
    pub fn nearest_to_starting(&self) -> Option<u32> {
        let order = [
            Status::Ready,
            Status::Prefetched,
            Status::Blocked,
            Status::Held,
            Status::Suspended,
            Status::Running,
        ];
        order.into_iter().find_map(|status| self.results.with(status).min())
    }

    /// Why an element is not running, unless it waits for resources, which a scheduler explains.
    pub fn obstacle(&self, index: u32, now: Timestamp) -> Option<Explanation> {
        let attempt = self.attempt(index);
        let host = attempt.map_or("", |attempt| &attempt.host);
        let plain = |code, text: String| Some(Reason::new(code, text).into());
        match self.results.status(index)? {
            Status::Held => plain("held", "is held until it is released".into()),
            Status::Prefetched => {
                plain("sent_ahead", format!("is in line for the next free slot on {host}"))
            }
            Status::Suspended if attempt?.pause.is_some_and(|pause| pause.preempted) => plain(
                "preempted",
                format!("has lent its place on {host} to a job of a higher queue"),
            ),
            Status::Suspended => plain("suspended", "is suspended until it is resumed".into()),
            Status::Blocked => Some(self.explain_blocked(index, now)),
            Status::Running if attempt?.members.is_empty() => {
                plain("no_members", "has no members now; `xcectl resize` gives it some".into())
            }
            Status::Running => {
                attempt?.stop_cause()?;
                plain(
                    "stopping",
                    format!("is being stopped, and its processes on {host} have yet to end"),
                )
            }
            Status::Ready if self.is_frozen() => {
                plain("suspended", "is in an array that is suspended".into())
            }
            Status::Ready if self.allowance() == 0 => {
                let most = self.spec.options.array()?.throttle?;
                let reason = Reason::new(
                    "throttle",
                    format!("is in an array that may run only {most} at a time"),
                );
                let facts = vec![("limit".into(), Fact::Number(most.into()))];
                Some(Explanation { facts, ..reason.into() })
            }
            _ => None,
        }
    }

    fn explain_blocked(&self, index: u32, now: Timestamp) -> Explanation {
        let waits: Vec<_> =
            self.waits.iter().filter(|wait| wait.elements.contains(index)).collect();
        if let Some(first) = waits.first() {
            let more = if waits.len() > 1 {
                format!(", and {} more", waits.len() - 1)
            } else {
                String::new()
            };
            let text =
                format!("waits for job {} (--{}){more}", first.on, first.condition.option_name());
            let jobs = waits.iter().take(JOBS_LISTED).map(|wait| wait.on.job).collect();
            let facts = vec![("jobs".into(), Fact::Jobs(jobs))];
            return Explanation { facts, ..Reason::new("dependency", text).into() };
        }
        let has_failed =
            self.notes(index).is_some_and(|it| it.failures > 0 || it.infrastructure_failures > 0);
        let (code, what, until) = match self.progress().and_then(|it| it.delayed.end_of(index)) {
            Some(until) if !has_failed => {
                ("retry_delay", "waits for another run's outputs, and tries again", until)
            }
            Some(until) => ("retry_delay", "failed, and runs again", until),
            None if self.paused_until().is_some_and(|until| until > now) => (
                "retry_delay",
                "could not be launched, and is tried again",
                self.begin().unwrap_or(now),
            ),
            None => ("begin", "begins", self.begin().unwrap_or(now)),
        };
        let left = Span(std::time::Duration::from_secs(until.since(now).as_secs() + 1));
        let facts = vec![("until".into(), Fact::Time(until))];
        Explanation {
            reason: Reason::new(code, format!("{what} in {left}")),
            facts,
            expected_start: Some(until),
        }
    }
}
