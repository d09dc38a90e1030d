//! Points in wall-clock time.

use std::fmt;
use std::ops::{Add, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::units::parse_duration;
use crate::{Invalid, invalid};

/// Microseconds since the Unix epoch. Arithmetic saturates. It displays as RFC 3339, in UTC.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Timestamp(pub u64);

impl Timestamp {
    const DAY: u64 = 86_400_000_000;

    /// The number of the day in UTC, counted from the epoch.
    pub fn day(self) -> u32 {
        (self.0 / Self::DAY) as u32
    }

    pub fn start_of_day(day: u32) -> Self {
        Self(u64::from(day).saturating_mul(Self::DAY))
    }

    pub const NEVER: Self = Self(u64::MAX);

    pub fn now() -> Self {
        jiff::Timestamp::now().into()
    }

    /// The time since `earlier`, or zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }

    pub fn to_jiff(self) -> jiff::Timestamp {
        i64::try_from(self.0)
            .ok()
            .and_then(|micros| jiff::Timestamp::from_microsecond(micros).ok())
            .unwrap_or(jiff::Timestamp::MAX)
    }
}

fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

impl From<jiff::Timestamp> for Timestamp {
    fn from(time: jiff::Timestamp) -> Self {
        Self(time.as_microsecond().try_into().unwrap_or(0))
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(micros(duration)))
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(micros(duration)))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.to_jiff().fmt(f)
    }
}

/// A time as a user gives it. A delay stays a delay until the controller accepts it, so that a
/// repeated request is the same request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum When {
    At(Timestamp),
    In(Duration),
}

impl When {
    pub fn resolve(self, now: Timestamp) -> Timestamp {
        match self {
            Self::At(time) => time,
            Self::In(delay) => now + delay,
        }
    }
}

impl std::str::FromStr for When {
    type Err = Invalid;

    /// Reads `now`, `+10m`, `now+10m`, `10m`, `22:00` (the next such time), a local date and time,
    /// or RFC 3339.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let lower = text.trim().to_ascii_lowercase();
        let relative = lower.strip_prefix("now").unwrap_or(&lower).trim_start();
        if relative.is_empty() && !lower.is_empty() {
            return Ok(Self::In(Duration::ZERO));
        }
        if let Some(delay) = relative.strip_prefix('+') {
            return parse_duration(delay).map(Self::In);
        }
        match lower.contains(':') || lower.contains('-') {
            true => parse_absolute(text.trim()).map(|time| Self::At(time.into())),
            false => parse_duration(&lower).ok().map(Self::In),
        }
        .ok_or_else(|| invalid!("{text:?} is not a time; write +10m, 22:00 or 2030-01-31T22:00"))
    }
}

fn parse_absolute(text: &str) -> Option<jiff::Timestamp> {
    if let Ok(exact) = text.parse() {
        return Some(exact);
    }
    let now = jiff::Zoned::now();
    if let Ok(local) = text.parse::<jiff::civil::DateTime>() {
        return Some(local.to_zoned(now.time_zone().clone()).ok()?.timestamp());
    }
    let (hour, rest) = text.split_once(':')?;
    let today = now.with().time(format!("{hour:0>2}:{rest}").parse().ok()?).build().ok()?;
    Some(if today > now { today } else { today.tomorrow().ok()? }.timestamp())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_and_dates_are_read() {
        for text in ["+10m", "now+10m", "NOW + 10m", "10m", "+0:10:00"] {
            assert_eq!(text.parse(), Ok(When::In(Duration::from_secs(600))), "{text}");
        }
        assert_eq!("1970-01-01T01:00:01+01:00".parse(), Ok(When::At(Timestamp(1_000_000))));
        for text in ["", "10", "soon", "25:00", "2030-13-01"] {
            assert!(text.parse::<When>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_time_of_day_is_the_next_one() {
        for text in ["0:00", "9:30", "9:30:00", "23:59:59"] {
            let now = Timestamp::now();
            let time = text.parse::<When>().unwrap().resolve(now);
            assert!(time > now && time.since(now) <= Duration::from_secs(25 * 3600), "{text}");
        }
    }
}
