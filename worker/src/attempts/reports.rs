//! What the table tells the controller, how soon, and what it forgets once the controller has heard.

use std::time::Duration;

use xce_model::AttemptId;
use xce_model::units::Size;
use xce_protocol::message::Report;

use super::drain::Drain;
use super::outbox::Outbox;
use super::{AttemptTable, prefetch};

/// How soon the unsent reports should go.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    Now,
    /// No slot is waiting for the controller, so reports may be gathered for this long to share one
    /// commit.
    Within(Duration),
}

impl Urgency {
    /// The urgency of starts alone, whose ends may be just behind them.
    const SOON: Self = Self::Within(Duration::from_millis(10));
    /// The urgency while the prefetch queue is well filled. A commit costs the controller as much
    /// as ten tasks do.
    pub(super) const RELAXED: Self = Self::Within(Duration::from_millis(40));
}

impl AttemptTable {
    pub fn handle_suspended(&mut self, attempt: AttemptId, suspended: bool) {
        self.outbox.push(match suspended {
            true => Report::Suspended { attempt },
            false => Report::Resumed { attempt },
        });
    }

    pub fn handle_quiet(&mut self, attempt: AttemptId, is_quiet: bool) {
        self.outbox.push(Report::Quiet { attempt, is_quiet });
    }

    pub fn handle_inspected(&mut self, attempt: AttemptId, idle_ranks: Vec<u32>) {
        self.outbox.push(Report::Inspected { attempt, idle_ranks });
    }

    pub fn handle_offloaded(&mut self, attempt: AttemptId, result: Result<Size, String>) {
        self.outbox.push(Report::Offloaded { attempt, result });
    }

    /// Starts over on a new connection, and returns the attempts to list in the join.
    pub fn handle_join(&mut self) -> Vec<AttemptId> {
        self.outbox.rewind();
        self.confirmations.clear();
        let queued = self.batched().chain(self.prefetched.attempts());
        self.live.keys().chain(&self.ended).copied().chain(queued).collect()
    }

    /// The controller has committed the reports that were sent as request `id`. Returns the
    /// attempts that can now be forgotten.
    pub fn handle_acknowledged(&mut self, id: u32) -> Vec<AttemptId> {
        let mut settled = Vec::new();
        for report in self.outbox.acknowledge(id) {
            match (report, self.drain) {
                (Report::Ended { attempt, outcome }, _) => {
                    for call in outcome.calls.iter().flat_map(|calls| &calls.followers) {
                        self.ended.remove(&prefetch::first_attempt(attempt.job, call.index));
                    }
                    self.ended.remove(&attempt);
                    self.unstarted.remove(&attempt);
                    settled.push(attempt);
                }
                (Report::Draining, Drain::Announced) => self.drain = Drain::Acknowledged,
                (Report::Leaving, _) => self.drain = Drain::Left,
                _ => {}
            }
        }
        settled
    }

    /// Drops every report, since no controller will ever want it. Returns the attempts that had
    /// ended.
    pub fn discard_reports(&mut self) -> Vec<AttemptId> {
        self.outbox = Outbox::default();
        if matches!(self.drain, Drain::Announced | Drain::Acknowledged | Drain::Leaving) {
            self.drain = Drain::Announced;
            self.outbox.push(Report::Draining);
        }
        self.unstarted.clear();
        std::mem::take(&mut self.ended).into_iter().collect()
    }

    /// How soon to send the unsent reports, or `None` if there are none.
    pub fn urgency(&self) -> Option<Urgency> {
        match self.outbox.unsent() as u64 {
            0 => None,
            // Each task makes two reports, so the reports go once a third of the prefetch queue is
            // used up.
            unsent if self.prefetched.is_longer_than(unsent) && !self.outbox.has_urgent() => {
                Some(Urgency::RELAXED)
            }
            _ if self.outbox.has_only_starts() => Some(Urgency::SOON),
            _ => Some(Urgency::Now),
        }
    }

    /// The next batch of reports, to be sent as the request `id`. Call it only after a join has
    /// been welcomed.
    pub fn poll_reports(&mut self, id: u32) -> Option<Vec<Report>> {
        (self.outbox.unsent() > 0).then(|| self.outbox.send(id))
    }
}
