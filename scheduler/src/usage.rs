//! What is learnt from a user's ended attempts.

use std::time::Duration;

use xce_protocol::Timestamp;
use xce_protocol::schedule::Usage;

const RUNS_REMEMBERED: usize = 2;

/// Adds an attempt that held `cpus` for `ran`, and ended at `now`.
pub fn record(usage: &mut Usage, cpus: u32, ran: Duration, now: Timestamp, half_life: Duration) {
    usage.cpu_seconds = decayed(usage, now, half_life) + f64::from(cpus) * ran.as_secs_f64();
    usage.at = now;
    if usage.recent_runs.len() >= RUNS_REMEMBERED {
        usage.recent_runs.remove(0);
    }
    usage.recent_runs.push(ran);
}

pub fn decayed(usage: &Usage, now: Timestamp, half_life: Duration) -> f64 {
    usage.cpu_seconds * (-now.since(usage.at).div_duration_f64(half_life)).exp2()
}
