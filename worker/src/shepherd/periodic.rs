//! Timing the looks that a shepherd takes at its job's processes.

use std::time::{Duration, Instant};

/// One kind of look takes at most one part in this many of a CPU.
const DUTY: u32 = 50;

/// A timer whose pause grows with its age, and with the cost of the work that it times.
pub struct Periodic {
    /// The shortest and the longest pause.
    pauses: (Duration, Duration),
    since: Instant,
    pub due: Instant,
}

impl Periodic {
    pub fn new(pauses: (Duration, Duration), now: Instant) -> Self {
        Self { pauses, since: now, due: now + pauses.0 }
    }

    /// Sets the timer again, after work that began at the CPU time `began`.
    pub fn restart(&mut self, now: Instant, began: Duration) {
        let pause = ((now - self.since) / 8).clamp(self.pauses.0, self.pauses.1);
        self.due = now + pause.max((cpu_time() - began) * DUTY);
    }
}

pub fn cpu_time() -> Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    Duration::try_from(time).unwrap_or_default()
}
