//! What an attempt used beside what it was given, in words. Each is `None` until the attempt has ended.

use std::time::Duration;

use super::{AttemptInfo, Ending, Outcome};
use crate::units::Span;

impl AttemptInfo {
    /// Nothing is measured of an attempt whose host was lost.
    fn measured(&self) -> Option<&Outcome> {
        self.outcome.as_ref().filter(|it| it.ending != Ending::HostLost || !it.run_time.is_zero())
    }

    /// How long the attempt ran, or else how long it held its resources.
    pub fn run_time(&self) -> Option<Duration> {
        let held = self.outcome.as_ref()?.ended_at.since(self.started_at);
        Some(self.measured().map_or(held, |outcome| outcome.run_time))
    }

    pub fn time_used(&self, limit: Option<Duration>) -> Option<String> {
        Some(out_of(Span(self.run_time()?), limit.map(Span)))
    }

    pub fn cpus_used(&self) -> Option<String> {
        let outcome = self.measured()?;
        Some(cpu_use(outcome.cpu_time, outcome.run_time, self.cpus))
    }

    pub fn mem_used(&self) -> Option<String> {
        Some(out_of(self.measured()?.peak_mem, self.mem))
    }

    /// The attempt's GPUs, with their use if it was measured.
    pub fn gpus_used(&self) -> String {
        match self.outcome.as_ref().and_then(|outcome| outcome.gpu_use.as_ref()) {
            Some(used) if self.gpus.is_empty() => used.to_string(),
            Some(used) => format!("{} ({used})", self.gpus.join(",")),
            None => self.gpus.join(","),
        }
    }
}

fn out_of<T: std::fmt::Display>(used: T, limit: Option<T>) -> String {
    limit.map_or_else(|| used.to_string(), |limit| format!("{used} of {limit}"))
}

fn cpu_use(cpu_time: Duration, run_time: Duration, cpus: u32) -> String {
    let noun = if cpus == 1 { "CPU" } else { "CPUs" };
    match 100.0 * cpu_time.div_duration_f64(run_time) / f64::from(cpus) {
        percent if percent.is_finite() => {
            format!("{} ({percent:.0}% of {cpus} {noun})", Span(cpu_time))
        }
        _ => Span(cpu_time).to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_time_is_compared_with_what_was_held() {
        let seconds = Duration::from_secs;
        assert_eq!(cpu_use(seconds(60), seconds(60), 4), "1m (25% of 4 CPUs)");
        assert_eq!(cpu_use(seconds(0), seconds(0), 1), "0s");
    }
}
