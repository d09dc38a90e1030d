//! The cluster's time: the wall clock, without its steps.

use std::time::Duration;

use xce_model::Timestamp;

/// The cluster's time runs at most a tenth faster or slower than real time, until it agrees with
/// the wall clock again.
const SLEW_DIVISOR: u32 = 10;
/// A wall clock that is this far ahead was wrong before, and is believed at once.
const LEAP: Duration = Duration::from_secs(6 * 3600);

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
        let wall = match machine.wall.since(steady) >= LEAP {
            true => machine.wall,
            false => machine.wall.clamp(steady - slack, steady + slack),
        };
        *self = Self { wall: wall.max(floor), uptime: machine.uptime };
    }

    /// What this reading would have become by that uptime.
    pub fn carried_to(self, uptime: Duration) -> Self {
        Self { wall: self.wall + uptime.saturating_sub(self.uptime), uptime }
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

    #[test]
    fn a_clock_that_was_years_behind_is_set_at_once() {
        let (mut clock, step) =
            (Clock::default(), Clock { wall: Timestamp(1 << 50), uptime: HOUR });
        clock.advance(step, Timestamp(0));
        assert_eq!(clock.wall, step.wall);
    }
}
