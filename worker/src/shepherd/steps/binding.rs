//! Binding a step's tasks to CPUs of their own, among those of their job.

use std::collections::BTreeMap;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::shepherd::affinity;

/// A task inherits its binding from the shepherd, so that none of its threads ever runs without it.
/// Dropping the binder gives the shepherd all of the job's CPUs back.
pub struct CpuBinder {
    all: CpuSet,
    /// How many tasks are bound to each CPU, by the first CPU of its core and then by its own id.
    loads: BTreeMap<(usize, usize), u32>,
}

fn core_of(cpu: usize) -> usize {
    let siblings = std::fs::read_to_string(format!(
        "/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
    ));
    siblings.ok().and_then(|list| list.trim().split([',', '-']).next()?.parse().ok()).unwrap_or(cpu)
}

impl CpuBinder {
    /// `bound` has the CPUs of the tasks that are already running.
    pub fn new(bound: impl Iterator<Item = usize>) -> Option<Self> {
        let all = sched_getaffinity(None).ok()?;
        let bound = Vec::from_iter(bound);
        let load =
            |cpu| ((core_of(cpu), cpu), bound.iter().filter(|&&it| it == cpu).count() as u32);
        Some(Self {
            loads: (0..CpuSet::MAX_CPU).filter(|&cpu| all.is_set(cpu)).map(load).collect(),
            all,
        })
    }

    /// Pins the shepherd to the least used CPUs, for the next task, and returns them.
    pub fn bind_next(&mut self, count: u32) -> Vec<usize> {
        let mut least_used = Vec::from_iter(&mut self.loads);
        least_used.sort_by_key(|(_, load)| **load);
        let mut cpus = Vec::new();
        for ((_, cpu), load) in least_used.into_iter().take(count as usize) {
            *load += 1;
            cpus.push(*cpu);
        }
        affinity::pin(&cpus);
        cpus
    }
}

impl Drop for CpuBinder {
    fn drop(&mut self) {
        let _ = sched_setaffinity(None, &self.all);
    }
}
