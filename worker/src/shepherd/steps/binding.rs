//! Binding a step's tasks to CPUs of their own, among those of their job.

use std::collections::BTreeMap;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use xce_protocol::message::TaskGrant;

use crate::shepherd::affinity;
use crate::topology::core_of;

/// A task inherits its binding from the shepherd, so that none of its threads ever runs without it.
/// Dropping the binder gives the shepherd all of the job's CPUs back.
pub struct CpuBinder {
    all: CpuSet,
    /// How many tasks are bound to each CPU, by the first CPU of its core and then by its own id.
    loads: BTreeMap<(usize, usize), u32>,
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

    /// Pins the shepherd to the next task's CPUs, and returns them. They are the least used ones,
    /// unless the task names its own.
    pub fn bind_next(&mut self, task: &TaskGrant) -> Result<Vec<usize>, String> {
        let mut chosen = Vec::from_iter(&mut self.loads);
        if task.cpu_ids.is_empty() {
            chosen.sort_by_key(|(_, load)| **load);
            chosen.truncate(task.cpus as usize);
        } else {
            chosen.retain(|((_, cpu), _)| task.cpu_ids.contains(&(*cpu as u32)));
            let is_held = |id: u32| chosen.iter().any(|((_, cpu), _)| *cpu as u32 == id);
            if let Some(id) = task.cpu_ids.iter().find(|&&id| !is_held(id)) {
                return Err(format!("it is bound to CPU {id}, which is not one of the job's"));
            }
        }
        let mut cpus = Vec::new();
        for ((_, cpu), load) in chosen {
            *load += 1;
            cpus.push(*cpu);
        }
        affinity::pin(&cpus);
        Ok(cpus)
    }
}

impl Drop for CpuBinder {
    fn drop(&mut self) {
        let _ = sched_setaffinity(None, &self.all);
    }
}
