//! Measuring a job's memory by sampling its processes.
//!
//! Only anonymous and shared memory counts, with the files that exist only in memory. The kernel can
//! take any other file's pages back at any time.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use xce_model::units::Size;

use super::memory_files::MemoryFiles;
use super::part::ExitSummary;
use super::periodic::{Periodic, cpu_time};
use crate::account::privileged;
use crate::processes::{self, FileId, Process};

/// The shortest and the longest pause between samples. The pause grows with the job's age.
const WITH_LIMIT: (Duration, Duration) = (Duration::from_millis(50), Duration::from_millis(500));
const WITHOUT_LIMIT: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(1));
/// A job without a limit may use this much even on a host whose memory is all claimed.
const NEGLIGIBLE_BYTES: u64 = 32 << 20;
/// How often a figure that could end the job is measured again. The processes are read one after
/// another, so pages count twice if one of their users exits meanwhile.
const CONFIRMATIONS: usize = 2;

pub struct Sampler {
    pub limit: Option<Size>,
    pub samples: Periodic,
    files: MemoryFiles,
    pub peak: u64,
    /// The most that any one process has held of files' pages.
    pub file_pages: u64,
    /// The latest sample of a job without a limit, or zero if that is negligible.
    pub unclaimed: u64,
}

impl Sampler {
    pub fn new(limit: Option<Size>, now: Instant) -> Self {
        let samples = Periodic::new(if limit.is_some() { WITH_LIMIT } else { WITHOUT_LIMIT }, now);
        Self { limit, samples, files: MemoryFiles::new(), peak: 0, file_pages: 0, unclaimed: 0 }
    }

    /// Takes a sample, and says whether the job is over its limit.
    pub fn sample(&mut self, now: Instant) -> bool {
        let before = cpu_time();
        let harmless = self.limit.map_or(NEGLIGIBLE_BYTES, |limit| limit.0);
        let mut used = self.measure(self.peak.min(harmless));
        for _ in 0..CONFIRMATIONS {
            if used > self.peak.max(harmless) {
                used = used.min(self.measure(harmless));
            }
        }
        if self.limit.is_none() {
            self.unclaimed = if used > harmless { used } else { 0 };
        }
        self.peak = self.peak.max(used);
        self.samples.restart(now, before);
        self.limit.is_some_and(|limit| used > limit.0)
    }

    /// The job's memory. The sum of resident sizes counts a shared page once for each process. The
    /// exact figure takes a walk of their page tables, so it is fetched only above `exact_above`.
    fn measure(&mut self, exact_above: u64) -> u64 {
        privileged(|| {
            let owners = memory_owners(&processes::descendants().unwrap_or_default());
            let files = self.files.measure(&owners);
            let mut sum = files.values().sum();
            for resident in owners.iter().map(Process::resident) {
                sum += resident.own;
                self.file_pages = self.file_pages.max(resident.of_files);
            }
            let may_count_twice = owners.len() > 1 || !files.is_empty();
            match may_count_twice && sum > exact_above {
                true => exact_bytes(&owners, &files),
                false => sum,
            }
        })
    }
}

/// The memory of the processes and of their files in memory, with each page counted once.
fn exact_bytes(owners: &[Process], files: &HashMap<FileId, u64>) -> u64 {
    let mut unmapped: u64 = files.values().sum();
    for process in owners {
        if unmapped > 0 {
            unmapped -= unmapped.min(process.mapped_bytes(|file| files.contains_key(&file)));
        }
    }
    unmapped + owners.iter().map(proportional_bytes).sum::<u64>()
}

/// The processes' memory, with the pages that they share divided among them.
pub fn proportional_use(processes: &[Process]) -> Size {
    Size(memory_owners(processes).iter().map(proportional_bytes).sum())
}

/// The processes with an address space of their own. A child of `vfork` has none until it executes.
fn memory_owners(tree: &[Process]) -> Vec<Process> {
    let by_pid: HashMap<_, _> = tree.iter().map(|process| (process.pid, process)).collect();
    let borrows = |child: &Process| {
        by_pid.get(&child.parent).is_some_and(|parent| child.shares_address_space_with(parent))
    };
    tree.iter().filter(|process| !borrows(process)).copied().collect()
}

/// The CPU time of the descendants that are picked, with the children that they have reaped, and
/// their memory.
pub fn present_use(pick: impl FnOnce(&[Process]) -> Vec<Process>) -> (Duration, Size) {
    privileged(|| {
        let tree = pick(&processes::descendants().unwrap_or_default());
        let ticks: u64 = tree.iter().map(|process| process.cpu_ticks).sum();
        let millis = ticks * 1000 / rustix::param::clock_ticks_per_second();
        let owners = memory_owners(&tree);
        let used = exact_bytes(&owners, &MemoryFiles::new().measure(&owners));
        (Duration::from_millis(millis), Size(used))
    })
}

fn proportional_bytes(process: &Process) -> u64 {
    // Without a proportional size, the process is either hidden from the shepherd, or has just
    // exited and its pages are counted with others.
    process.proportional_bytes().unwrap_or_else(|| process.resident().own)
}

/// A job's peak, from its samples and from the kernel's figures for its largest process.
///
/// The kernel's peak starts at the size of the shepherd, whose memory the process borrowed until it
/// executed. For a smaller process, the count of page faults is the best figure that is left.
pub fn peak(summary: &ExitSummary) -> u64 {
    let ExitSummary { largest_process, most_touched, sampled_peak, sampled_file_pages, .. } =
        *summary;
    let largest = if most_touched > 0 && could_be_shepherds(largest_process) {
        if sampled_peak > 0 { 0 } else { most_touched.min(largest_process) }
    } else if sampled_file_pages > NEGLIGIBLE_BYTES {
        largest_process.saturating_sub(sampled_file_pages)
    } else {
        largest_process
    };
    sampled_peak.max(largest)
}

/// Whether the shepherd itself has been about this large. Its peak only grows, so it is read again
/// only for a figure above the last reading.
fn could_be_shepherds(bytes: u64) -> bool {
    static OWN_PEAK: AtomicU64 = AtomicU64::new(0);
    // The kernel's counters are approximate.
    let is_within = |own: u64| bytes <= own + own / 4;
    if !is_within(OWN_PEAK.load(Relaxed)) {
        let own = processes::kilobytes_field("/proc/self/status", "VmHWM:");
        OWN_PEAK.fetch_max(own.unwrap_or(0), Relaxed);
    }
    is_within(OWN_PEAK.load(Relaxed))
}
