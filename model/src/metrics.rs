//! What the cluster says about how it is doing, and about who has used it.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::time::Duration;

use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::gpu::GpuUse;
use crate::job::Counts;
use crate::units::{Gpus, Size};
use crate::{JobId, JobRef, Timestamp};

/// What the leader has measured since its process started.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Metrics {
    /// The time from taking up a change to answering it.
    pub commit: Histogram,
    /// The duration of each pass of the scheduler.
    pub scheduling: Histogram,
    /// The duration of each wake-up of the event loop.
    pub event_loop: Histogram,
    pub queues: BTreeMap<String, QueueMetrics>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueMetrics {
    /// The time from submission to the start of a first attempt.
    pub waits: Histogram,
    /// The elements of the jobs that have ended.
    pub ended: Counts,
    /// The GPU use of the attempts that have ended.
    pub gpu_use: GpuUse,
}

/// Durations, counted in buckets that each reach four times as far as the last.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Histogram {
    /// The count in each bucket. The last bucket has no upper bound.
    pub buckets: [u64; Self::BUCKETS],
    pub sum: Duration,
}

impl Histogram {
    pub const BUCKETS: usize = 20;

    /// The longest duration in a bucket: from 4 µs to three days.
    pub fn bound(bucket: usize) -> Option<Duration> {
        (bucket + 1 < Self::BUCKETS).then(|| Duration::from_micros(4 << (2 * bucket)))
    }

    pub fn record(&mut self, duration: Duration) {
        let fits = |&bucket: &usize| Self::bound(bucket).is_none_or(|bound| duration <= bound);
        self.buckets[(0..Self::BUCKETS).find(fits).unwrap_or_default()] += 1;
        self.sum = self.sum.saturating_add(duration);
    }

    pub fn count(&self) -> u64 {
        self.buckets.iter().sum()
    }
}

/// What one job holds on one host, with all its elements there together.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostShare {
    pub host: String,
    pub job: JobId,
    pub name: BString,
    pub user: String,
    pub cpus: u32,
    pub gpus: Gpus,
}

/// What the processes of a running attempt, or of one of its members, have used so far.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LiveUsage {
    pub run_time: Duration,
    pub cpu_time: Duration,
    /// The memory in use at this moment.
    pub mem: Size,
    pub gpu_use: Option<GpuUse>,
    /// For a step, the memory of its largest task here, and that task's rank.
    pub largest_task: (Size, u32),
}

/// Asks for a page of what was used in a period. An attempt counts only for its time within the
/// period.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct UsageQuery {
    pub since: Timestamp,
    pub until: Timestamp,
    /// The element at which the page starts. Without it the page is one of the daily totals, which come first.
    pub from: Option<JobRef>,
    /// The day at which a page of the daily totals starts.
    pub from_day: u32,
    /// The keys tell jobs apart, so all of the answer comes from the attempts that history still has.
    pub by_job: bool,
    pub by_day: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct UsageKey {
    pub user: String,
    pub queue: String,
    /// A label that is no account of the settings is seen only by the job's owner and administrators.
    pub account: Option<BString>,
    pub job: Option<JobId>,
    /// In days since the epoch. See [`Timestamp::day`].
    pub day: Option<u32>,
}

/// Every field but `attempts` and `gpu_joules` is an amount multiplied by seconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct UsageTotals {
    pub attempts: u64,
    pub cpus: f64,
    pub gpus: f64,
    /// The part of `cpus` whose use was measured, and how much of that was used.
    pub cpus_measured: f64,
    pub cpus_used: f64,
    /// The memory that measured attempts asked for, and their peaks.
    pub mem_measured: f64,
    pub mem_used: f64,
    /// The part of `gpus` whose utilisation was measured, and how much of that was busy.
    pub gpus_measured: f64,
    pub gpus_busy: f64,
    pub gpu_joules: f64,
    /// The CPUs of the attempts that have ended, times each part of their [`crate::job::Goodput`].
    pub goodput: [f64; 4],
}

impl UsageTotals {
    /// A fraction of the totals, in which all of the attempts have had a part.
    pub fn times(self, fraction: f64) -> Self {
        Self {
            attempts: self.attempts,
            cpus: self.cpus * fraction,
            gpus: self.gpus * fraction,
            cpus_measured: self.cpus_measured * fraction,
            cpus_used: self.cpus_used * fraction,
            mem_measured: self.mem_measured * fraction,
            mem_used: self.mem_used * fraction,
            gpus_measured: self.gpus_measured * fraction,
            gpus_busy: self.gpus_busy * fraction,
            gpu_joules: self.gpu_joules * fraction,
            goodput: self.goodput.map(|part| part * fraction),
        }
    }
}

impl AddAssign for UsageTotals {
    fn add_assign(&mut self, more: Self) {
        self.attempts += more.attempts;
        self.cpus += more.cpus;
        self.gpus += more.gpus;
        self.cpus_measured += more.cpus_measured;
        self.cpus_used += more.cpus_used;
        self.mem_measured += more.mem_measured;
        self.mem_used += more.mem_used;
        self.gpus_measured += more.gpus_measured;
        self.gpus_busy += more.gpus_busy;
        self.gpu_joules += more.gpu_joules;
        for (part, more) in self.goodput.iter_mut().zip(more.goodput) {
            *part += more;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_goes_into_the_first_bucket_that_reaches_it() {
        let mut histogram = Histogram::default();
        for micros in [0, 4, 5, 16, u64::MAX] {
            histogram.record(Duration::from_micros(micros));
        }
        let [first, second, .., last] = histogram.buckets;
        assert_eq!((first, second, last, histogram.count()), (2, 2, 1, 5));
    }
}
