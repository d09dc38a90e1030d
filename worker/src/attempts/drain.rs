//! The steps by which a worker stops taking work, and leaves the cluster.

use xce_model::Timestamp;
use xce_model::job::{Ending, Outcome, StopCause};
use xce_protocol::message::Report;

use super::AttemptTable;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Drain {
    #[default]
    No,
    /// The worker drains on its own account. Work may arrive until the controller has heard of the
    /// drain.
    Announced,
    /// The controller has committed the worker's announcement.
    Acknowledged,
    /// The controller has ordered the drain.
    Ordered,
    /// The worker holds nothing, and has reported that it leaves.
    Leaving,
    /// The controller has committed that report, so the worker may exit.
    Left,
}

impl AttemptTable {
    /// The controller has ordered a drain, or has called one off.
    pub fn handle_drain_order(&mut self, drain: bool) {
        match (self.drain, drain) {
            (Drain::Leaving | Drain::Left, _) => {}
            (Drain::No, true) => {
                self.drain = Drain::Ordered;
                self.handle_revoke();
            }
            (_, false) if !self.is_stopping => self.drain = Drain::No,
            _ => {}
        }
    }

    /// Drains on the worker's own account.
    pub fn handle_drain(&mut self) {
        if matches!(self.drain, Drain::No | Drain::Ordered) {
            self.drain = Drain::Announced;
            self.outbox.push(Report::Draining);
            self.handle_revoke();
        }
    }

    /// Drains, and stops every attempt.
    pub fn handle_stop(&mut self, now: Timestamp) {
        self.is_stopping = true;
        self.handle_drain();
        for attempt in std::mem::take(&mut self.waiting) {
            self.end(attempt, Outcome::bare(Ending::NotStarted, now));
        }
        self.stop_all(StopCause::WorkerStopped, now);
    }

    /// Reports that the worker leaves, if it is draining and no more work can come.
    pub fn leave_if_drained(&mut self) {
        if matches!(self.drain, Drain::Acknowledged | Drain::Ordered) && self.holds_nothing() {
            self.drain = Drain::Leaving;
            self.outbox.push(Report::Leaving);
        }
    }

    pub fn is_draining(&self) -> bool {
        self.drain != Drain::No
    }

    pub fn is_draining_unasked(&self) -> bool {
        !matches!(self.drain, Drain::No | Drain::Ordered)
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping
    }

    pub fn has_left(&self) -> bool {
        self.drain == Drain::Left
    }
}
