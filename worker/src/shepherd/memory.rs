//! Measuring a job's memory where no cgroup does it.

use std::time::{Duration, Instant};

use xce_model::units::Size;

use crate::account::privileged;
use crate::processes::{self, Process};

/// The shortest and the longest pause between samples. The pause grows with the job's age. Without
/// a memory limit, samples serve only to report the peak.
const WITH_LIMIT: (Duration, Duration) = (Duration::from_millis(50), Duration::from_millis(500));
const WITHOUT_LIMIT: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(10));
/// Sampling takes at most one part in this many of a CPU.
const DUTY: u32 = 50;

pub struct Sampler {
    limit: Option<Size>,
    since: Instant,
    pub due: Instant,
    pub peak: u64,
}

impl Sampler {
    pub fn new(limit: Option<Size>, now: Instant) -> Self {
        Self { limit, since: now, due: now + Self::pauses(limit).0, peak: 0 }
    }

    fn pauses(limit: Option<Size>) -> (Duration, Duration) {
        if limit.is_some() { WITH_LIMIT } else { WITHOUT_LIMIT }
    }

    /// Takes a sample, and says whether the job is over its limit.
    pub fn sample(&mut self, now: Instant) -> bool {
        let before = cpu_time();
        privileged(|| {
            let tree = processes::descendants().unwrap_or_default();
            let resident = tree.iter().map(|process| process.resident_bytes).sum();
            // The sum of resident sizes counts a shared page once for each process. The exact
            // figure takes a walk of their page tables, so it is fetched only when it could be a
            // new peak.
            let used = match tree.len() > 1 && resident > self.peak {
                true => tree.iter().map(proportional_bytes).sum(),
                false => resident,
            };
            self.peak = self.peak.max(used);
        });
        let (shortest, longest) = Self::pauses(self.limit);
        let pause = ((now - self.since) / 8).clamp(shortest, longest);
        self.due = now + pause.max((cpu_time() - before) * DUTY);
        self.limit.is_some_and(|limit| self.peak > limit.0)
    }
}

/// The CPU time of the descendants that are there, with the children that they have reaped, and
/// their memory.
pub fn present_use() -> (Duration, Size) {
    privileged(|| {
        let tree = processes::descendants().unwrap_or_default();
        let ticks: u64 = tree.iter().map(|process| process.cpu_ticks).sum();
        let millis = ticks * 1000 / rustix::param::clock_ticks_per_second();
        (Duration::from_millis(millis), Size(tree.iter().map(proportional_bytes).sum()))
    })
}

fn proportional_bytes(process: &Process) -> u64 {
    // Without a proportional size, the process is either hidden from the shepherd, or has just
    // exited and its pages are counted with others.
    process.proportional_bytes().unwrap_or_else(|| process.resident_bytes_now())
}

fn cpu_time() -> Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    Duration::try_from(time).unwrap_or_default()
}

/// A job's peak, from its samples and from the kernel's figure for its largest process. That figure
/// starts at the size of the shepherd, whose memory the process borrowed until it executed.
pub fn peak(sampled: u64, largest_process: u64) -> u64 {
    let own = || processes::kilobytes_field("/proc/self/status", "VmHWM:").unwrap_or(0);
    match sampled > 0 && largest_process <= own() {
        true => sampled,
        false => sampled.max(largest_process),
    }
}
