//! The cluster's time: the wall clock, without its steps.

use std::time::Duration;

use xce_model::Timestamp;

/// The cluster's time runs at most a tenth faster or slower than real time, until it agrees with
/// the wall clock again.
const SLEW_DIVISOR: u32 = 10;
/// A wall clock that differs from the cluster's time by this much, and for this long, is believed.
const LEAST_STEP: Duration = Duration::from_secs(10);
const STEP_DELAY: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy, Default)]
pub struct Clock {
    pub wall: Timestamp,
    /// A monotonic time, which all timeouts use.
    pub uptime: Duration,
}

impl Clock {
    /// Reads the machine's clock. The uptime goes on while the machine sleeps, so a lease runs out
    /// then too.
    pub fn read() -> Self {
        let boot = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
        Self { wall: Timestamp::now(), uptime: boot.try_into().unwrap_or_default() }
    }

    /// Moves the cluster's clock on to a new reading of the machine's clock, and never to before
    /// `floor`.
    pub fn advance(&mut self, machine: Self, floor: Timestamp) {
        let elapsed = machine.uptime.saturating_sub(self.uptime);
        let (steady, slack) = (self.wall + elapsed, elapsed / SLEW_DIVISOR);
        let wall = machine.wall.clamp(steady - slack, steady + slack);
        *self = Self { wall: wall.max(floor), uptime: machine.uptime };
    }

    /// What this reading would have become by that uptime.
    pub fn carried_to(self, uptime: Duration) -> Self {
        Self { wall: self.wall + uptime.saturating_sub(self.uptime), uptime }
    }
}

/// Tells a machine's clock that has been set from one that is wrong for a moment.
#[derive(Default)]
pub struct StepDetector {
    /// The reading from which on the machine's clock has kept to its new time.
    first_reading: Option<Clock>,
}

impl StepDetector {
    /// Whether the cluster's time should now step to the machine's.
    pub fn is_due(&mut self, cluster: Clock, machine: Clock) -> bool {
        let differs =
            |other: Timestamp| machine.wall.0.abs_diff(other.0) >= LEAST_STEP.as_micros() as u64;
        let is_steady = |first: &Clock| !differs(first.carried_to(machine.uptime).wall);
        let first = self.first_reading.filter(is_steady).unwrap_or(machine);
        let is_wrong = differs(cluster.wall);
        let is_due = is_wrong && machine.uptime >= first.uptime + STEP_DELAY;
        self.first_reading = (is_wrong && !is_due).then_some(first);
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn a_step_is_spread_over_ten_times_its_length() {
        let start = Clock { wall: Timestamp(1 << 50), uptime: HOUR };
        for stepped in [start.wall + HOUR, start.wall - HOUR] {
            let mut clock = start;
            for hours in 1..=10 {
                let before = clock.wall;
                let machine = Clock { wall: stepped + HOUR * hours, uptime: HOUR * (hours + 1) };
                clock.advance(machine, Timestamp(0));
                assert_eq!(clock.wall.since(before).abs_diff(HOUR), HOUR / 10);
                assert_eq!(clock.wall == machine.wall, hours == 10);
            }
        }
    }

    /// The seconds at which a step is due, given the machine's error in hours at each second.
    fn steps(error: impl Fn(u32) -> u32) -> Vec<u32> {
        let (mut detector, start) = (StepDetector::default(), Timestamp(1 << 50));
        let mut is_due = |second: u32| {
            let uptime = Duration::from_secs(second.into());
            let cluster = Clock { wall: start + uptime, uptime };
            detector.is_due(cluster, Clock { wall: cluster.wall + HOUR * error(second), uptime })
        };
        (0..=40).filter(|&second| is_due(second)).collect()
    }

    #[test]
    fn only_a_clock_that_keeps_to_its_new_time_is_believed() {
        assert_eq!(steps(|second| if second < 10 { 0 } else { 24 }), [40]);
        assert_eq!(steps(|second| if (5..8).contains(&second) { 24 } else { 0 }), [0; 0]);
        assert_eq!(steps(|second| 1 + second / 20), [0; 0]);
    }
}
