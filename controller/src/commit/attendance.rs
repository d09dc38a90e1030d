//! Finishing the task sets whose clients have died, so that their tasks and slots do not stay.

use std::collections::BTreeMap;
use std::time::Duration;

use xce_protocol::message::SetId;

use super::Clock;
use super::duties::orphan_patience;
use crate::state::{Command, State};

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Attendance {
    /// The task sets that have no client, and since when.
    missing: BTreeMap<SetId, Duration>,
    next_look: Duration,
}

impl Attendance {
    pub fn take_due(
        &mut self,
        state: &State,
        clock: Clock,
        is_attended: impl Fn(SetId) -> bool,
    ) -> Option<Command> {
        if clock.uptime < self.next_look {
            return None;
        }
        self.next_look = clock.uptime + INTERVAL;
        let unattended = state.attended_sets().filter(|&set| !is_attended(set));
        let since = |set| (set, self.missing.get(&set).copied().unwrap_or(clock.uptime));
        self.missing = unattended.map(since).collect();
        let patience = orphan_patience(state);
        let overdue = self.missing.extract_if(.., |_, since| *since + patience <= clock.uptime);
        let sets: Vec<_> = overdue.map(|(set, _)| set).collect();
        (!sets.is_empty()).then_some(Command::FinishSets(sets))
    }
}
