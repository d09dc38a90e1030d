//! Timing how long a client that should be there has been away.

use std::collections::BTreeMap;
use std::time::Duration;

/// The jobs or steps that have no client, each with the uptime since which it has had none.
pub struct Absences<T>(BTreeMap<T, Duration>);

impl<T> Default for Absences<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Ord + Copy> Absences<T> {
    /// Takes everything that has no client now, and returns what has had none for `timeout`.
    pub fn take_overdue(
        &mut self,
        unattended: impl Iterator<Item = T>,
        timeout: Duration,
        uptime: Duration,
    ) -> Vec<T> {
        self.0 = unattended.map(|it| (it, self.0.get(&it).copied().unwrap_or(uptime))).collect();
        self.0.extract_if(.., |_, since| *since + timeout <= uptime).map(|(it, _)| it).collect()
    }
}
