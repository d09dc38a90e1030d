//! The time of day for decisions that cannot be undone, which a wrong clock must not bring forward.

use std::time::{Duration, SystemTime};

use crate::lease::uptime;

#[derive(Clone, Copy)]
pub struct SteadyClock {
    started_at: SystemTime,
    uptime_at_start: Duration,
}

impl SteadyClock {
    pub fn new() -> Self {
        Self { started_at: SystemTime::now(), uptime_at_start: uptime() }
    }

    /// The time that has really passed since the start.
    pub fn elapsed(&self) -> Duration {
        uptime().saturating_sub(self.uptime_at_start)
    }

    /// The host's time, without any jump ahead that it has made since the start.
    pub fn now(&self) -> SystemTime {
        SystemTime::now().min(self.started_at + self.elapsed())
    }
}
