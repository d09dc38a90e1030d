//! Keeping a job stopped with signals, where no cgroup does it. Anybody with the owner's rights can
//! send CONT, and so can a timer of the job's own.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::periodic::{Periodic, cpu_time};
use crate::account::privileged;
use crate::processes::{self, Pid, Process};

const CHECK_PAUSES: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(250));
const MOST_ROUNDS: usize = 16;

pub struct Freezer {
    pub checks: Periodic,
    checked_at: Instant,
    /// The processes that the last check found stopped.
    stopped: HashSet<Pid>,
}

/// What a check has found of processes that should stand still.
pub struct Activity {
    /// For how long some of them may have been running.
    pub time: Duration,
    /// A process has been continued, and is not merely slow to stop.
    pub was_continued: bool,
}

impl Freezer {
    /// Stops every descendant.
    pub fn freeze() -> Self {
        // Each round catches what was forked during the last.
        let mut signalled = HashSet::new();
        for _ in 0..MOST_ROUNDS {
            let before = signalled.len();
            signalled.extend(stop_all().iter().map(|process| process.pid));
            if signalled.len() == before {
                break;
            }
        }
        let now = Instant::now();
        Self { checks: Periodic::new(CHECK_PAUSES, now), checked_at: now, stopped: HashSet::new() }
    }

    /// Stops again whatever runs, and reports it.
    pub fn check(&mut self, now: Instant) -> Option<Activity> {
        let (began, tree) = (cpu_time(), stop_all());
        let has_left_its_stop =
            |it: &Process| self.stopped.contains(&it.pid) && !it.is_stopped() && !it.is_dead;
        let was_continued = tree.iter().any(has_left_its_stop);
        let is_active = was_continued || tree.iter().any(Process::can_take_signals);
        self.stopped = tree.iter().filter(|it| it.is_stopped()).map(|it| it.pid).collect();
        self.checks.restart(now, began);
        let time = now.saturating_duration_since(std::mem::replace(&mut self.checked_at, now));
        is_active.then_some(Activity { time, was_continued })
    }

    /// Children go first, or a shell would see its jobs stopped and put them in the background.
    pub fn thaw(self) {
        privileged(|| {
            for process in processes::descendants().unwrap_or_default().iter().rev() {
                processes::signal(process.pid, libc::SIGCONT);
            }
        });
    }
}

/// Stops every descendant, and returns them as they were just before.
fn stop_all() -> Vec<Process> {
    privileged(|| {
        let tree = processes::descendants().unwrap_or_default();
        for process in tree.iter().filter(|process| !process.is_stopped()) {
            processes::signal(process.pid, libc::SIGSTOP);
        }
        tree
    })
}
