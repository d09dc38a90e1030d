//! Sampling the cluster's load for history.
//!
//! The state changes only with a record, so the samples that fall between two records can all be
//! taken when the second is applied. Every controller thus gets the same samples from the log, even
//! for the time when it was off, and an idle controller writes nothing.

use std::ops::Range;
use std::time::Duration;

use xce_model::Timestamp;
use xce_model::host::HostState;
use xce_model::job::JobState;
use xce_model::load::Load;

use super::State;

/// The samples of a time in which the load stayed the same.
#[derive(Debug, Clone, PartialEq)]
pub struct LoadSamples {
    /// Sample `n` is of the moment `n` intervals after the epoch.
    pub numbers: Range<u64>,
    pub load: Load,
}

impl LoadSamples {
    pub const INTERVAL: Duration = Duration::from_secs(10);

    /// The number of the last sample at or before this time.
    pub fn number_at(time: Timestamp) -> u64 {
        time.0 / Self::INTERVAL.as_micros() as u64
    }
}

impl State {
    /// The samples that have fallen due between the last record and `time`.
    pub fn load_samples_until(&self, time: Timestamp) -> Option<LoadSamples> {
        let numbers = LoadSamples::number_at(self.now()) + 1..LoadSamples::number_at(time) + 1;
        let has_begun = self.now() != Timestamp::default();
        (has_begun && !numbers.is_empty()).then(|| LoadSamples { numbers, load: self.load() })
    }

    fn load(&self) -> Load {
        let mut load = Load::default();
        let hosts = self.allocations().hosts.iter();
        for host in hosts.filter(|it| !matches!(it.state, HostState::Gone | HostState::Unavail)) {
            let (offer, used) = (&host.offer, &host.used.resources);
            load.cpus += f64::from(offer.cpus);
            load.cpus_used += f64::from(used.cpus);
            load.mem += offer.mem.0 as f64;
            load.mem_used += used.mem.0 as f64;
            load.gpus += offer.gpus_in_service().count() as f64;
            load.gpus_used += used.gpus.as_f64();
        }
        for counts in self.conf().queues.iter().map(|queue| self.jobs.counts(&queue.name)) {
            load.pending += counts[JobState::Pending] as f64;
            load.running += counts[JobState::Running] as f64;
        }
        load
    }
}
