//! The scheduler's thread, which makes the passes that would hold the commit thread up.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use xce_model::Timestamp;

use crate::commit::{PassOutcome, SharedScheduler};
use crate::shared::{Input, Shared};

/// A pass shorter than this costs the commit thread about as much as handing it over would.
const SHORT_PASS: Duration = Duration::from_micros(500);
const FEW_CHANGES: usize = 200;
/// With more hosts than this, one new array can make a pass long.
const FEW_HOSTS: usize = 100;

pub struct SchedulerThread {
    passes: Sender<(Arc<SharedScheduler>, Timestamp)>,
    timer: Arc<PassTimer>,
}

struct PassTimer {
    shared: Arc<Shared>,
    was_long: AtomicBool,
}

impl PassTimer {
    fn pass(&self, scheduler: &SharedScheduler, now: Timestamp) -> PassOutcome {
        let (started, outcome) = (Instant::now(), scheduler.pass(now));
        self.shared.metrics.scheduling.stop(started);
        self.was_long.store(started.elapsed() > SHORT_PASS, Ordering::Relaxed);
        outcome
    }
}

impl SchedulerThread {
    pub fn start(shared: Arc<Shared>) -> std::io::Result<Self> {
        let timer = Arc::new(PassTimer { shared, was_long: false.into() });
        let (passes, queue) = crossbeam_channel::unbounded();
        let thread = Self { passes, timer: timer.clone() };
        crate::spawn("scheduler", move || {
            for (scheduler, now) in queue {
                let outcome = timer.pass(&scheduler, now);
                let _ = timer.shared.reports.send(Ok(Input::Passed(outcome)));
            }
        })?;
        Ok(thread)
    }

    /// Makes a pass on the calling thread if it is likely to be short, and otherwise hands it over.
    pub fn pass(&self, scheduler: &Arc<SharedScheduler>, now: Timestamp) -> Option<PassOutcome> {
        let may_be_long = self.timer.was_long.load(Ordering::Relaxed)
            || scheduler.queued_changes() > FEW_CHANGES
            || scheduler.hosts_if_free().is_none_or(|hosts| hosts > FEW_HOSTS);
        if !may_be_long {
            return Some(self.timer.pass(scheduler, now));
        }
        let _ = self.passes.send((scheduler.clone(), now));
        None
    }
}
