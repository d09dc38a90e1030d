//! Pinning the shepherd, and moving a job that is already running to other CPUs.

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::account::privileged;
use crate::processes;

/// How often the threads are listed. Each round catches those that were started during the last.
const MOST_ROUNDS: usize = 8;

/// Pins this process. A CPU may have gone offline, and a job can run without being pinned, so a
/// failure is ignored.
pub fn pin(cpus: &[usize]) {
    let mut set = CpuSet::new();
    for &cpu in cpus {
        set.set(cpu);
    }
    let _ = sched_setaffinity(None, &set);
}

/// Moves this process and every thread that descends from it. Each CPU that the job loses is
/// replaced by one that it gains, so threads that the job has bound to single CPUs stay apart.
pub fn move_descendants(from: &[usize], to: &[usize]) {
    pin(to);
    let lost = from.iter().copied().filter(|cpu| !to.contains(cpu));
    let gained = to.iter().copied().filter(|cpu| !from.contains(cpu));
    let moves: Vec<_> = lost.zip(gained).collect();
    privileged(|| {
        for _ in 0..MOST_ROUNDS {
            let tree = processes::descendants().unwrap_or_default();
            let threads = tree.iter().flat_map(|process| process.threads());
            let mut has_moved_any = false;
            for thread in threads.filter_map(Pid::from_raw) {
                has_moved_any |= move_thread(thread, &moves);
            }
            if !has_moved_any {
                break;
            }
        }
    });
}

/// Says whether the thread was moved. A thread that may already run on a new CPU is left to it.
fn move_thread(thread: Pid, moves: &[(usize, usize)]) -> bool {
    let Ok(old) = sched_getaffinity(Some(thread)) else { return false };
    let mut new = old;
    for &(lost, gained) in moves {
        if old.is_set(lost) && !old.is_set(gained) {
            new.unset(lost);
            new.set(gained);
        }
    }
    new != old && sched_setaffinity(Some(thread), &new).is_ok()
}
