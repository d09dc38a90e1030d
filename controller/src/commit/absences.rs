//! Timing how long a client that should be there has been away.

use std::collections::BTreeMap;
use std::time::Duration;

/// What has no client, and since which uptime.
pub struct Absences<T>(BTreeMap<T, Duration>);

impl<T> Default for Absences<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Ord + Copy> Absences<T> {
    /// Takes all that has no client now, and returns what has had none for `patience`.
    pub fn take_overdue(
        &mut self,
        unattended: impl Iterator<Item = T>,
        patience: Duration,
        uptime: Duration,
    ) -> Vec<T> {
        self.0 = unattended.map(|it| (it, self.0.get(&it).copied().unwrap_or(uptime))).collect();
        self.0.extract_if(.., |_, since| *since + patience <= uptime).map(|(it, _)| it).collect()
    }
}
