//! When the watched processes are due to be warned, asked for a checkpoint, and ended.

use std::time::{Duration, Instant};

use xce_model::job::Exit;

use super::{LEFTOVER_WAIT, Watch};
use crate::shepherd::part::Part;

impl Watch<'_, '_> {
    /// When all of the owner's processes must be gone. The order to stop comes right after the deadline.
    pub(super) fn grace_end(&self) -> Option<Instant> {
        self.control.deadline.filter(|_| {
            self.control.stop.is_some() && !matches!(self.part, Part::SiteScript { .. })
        })
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match self.part {
            Part::SiteScript { deadline } => Some(deadline),
            _ => self.control.clock.when(self.time_limit()?),
        }
    }

    /// The attempt's run time at which the process must end.
    pub(super) fn time_limit(&self) -> Option<Duration> {
        let Part::PostExec { least, most, .. } = self.part else { return self.control.time_limit };
        let limit =
            self.control.time_limit.map(|limit| limit.max(self.began.saturating_add(least)));
        limit.into_iter().chain(most.map(|most| self.began.saturating_add(most))).min()
    }

    pub(super) fn leftovers_end(&self, now: Instant) -> Option<Instant> {
        let (_, exited_at) = self.exit?;
        match self.part {
            Part::SiteScript { .. } => Some(now),
            _ if self.awaits_leftovers() => None,
            _ => self.control.clock.when(exited_at + LEFTOVER_WAIT),
        }
    }

    /// Whether a workflow step's command has succeeded, but its other processes may still be
    /// writing the outputs. They are part of the step, however long they take.
    pub(super) fn awaits_leftovers(&self) -> bool {
        self.options()
            .is_some_and(|options| options.files().is_some() && options.function().is_none())
            && self.exit.is_some_and(|(exit, _)| exit == Exit::Code(0))
    }

    pub(super) fn next_checkpoint(&self) -> Option<Instant> {
        let options = self.options()?;
        let periodic = options.checkpoint_every().map(|period| self.last_checkpoint + period);
        let last = options.checkpoint_before().and_then(|lead| self.before_the_limit(lead));
        let last = last.filter(|&at| at > self.last_checkpoint);
        self.control.clock.when(periodic.into_iter().chain(last).min()?)
    }

    pub(super) fn next_warning(&self) -> Option<Instant> {
        let at = self.before_the_limit(self.options()?.warning()?.before)?;
        self.control.clock.when(Some(at).filter(|&at| at > self.last_warning)?)
    }

    /// The run time at which to send a signal this long before the time limit. A job needs time to
    /// install its handler, however early it asked to be warned.
    fn before_the_limit(&self, lead: Duration) -> Option<Duration> {
        let limit = self.control.time_limit?;
        let halfway = self.began + limit.saturating_sub(self.began) / 2;
        Some(limit.checked_sub(lead).filter(|&at| at > self.began).unwrap_or(halfway))
    }
}
