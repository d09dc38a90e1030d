//! The hours that an account may use in each period.

use std::ops::{AddAssign, Range, SubAssign};
use std::time::Duration;

use jiff::ToSpan;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use crate::Timestamp;
use crate::resources::Resources;
use crate::units::{Gpus, Hours};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Budget {
    #[serde(default)]
    pub cpu_hours: Option<Hours>,
    #[serde(default)]
    pub gpu_hours: Option<Hours>,
    pub period: Period,
}

/// A period of the calendar in UTC, on which all controllers agree.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Period {
    Day,
    Week,
    Month,
    Quarter,
    Year,
}

impl Period {
    /// The period that this time lies in.
    pub fn around(self, time: Timestamp) -> Range<Timestamp> {
        let date = time.to_jiff().to_zoned(TimeZone::UTC).date();
        let (first, length) = match self {
            Self::Day => (date, 1.day()),
            Self::Week => {
                (date.saturating_sub(date.weekday().to_monday_zero_offset().days()), 1.week())
            }
            Self::Month => (date.first_of_month(), 1.month()),
            Self::Quarter => (
                date.first_of_month().saturating_sub(((date.month() - 1) % 3).months()),
                3.months(),
            ),
            Self::Year => (date.first_of_year(), 1.year()),
        };
        let midnight = |date: jiff::civil::Date| {
            let micros =
                date.to_zoned(TimeZone::UTC).map(|zoned| zoned.timestamp().as_microsecond());
            micros.map_or(Timestamp::NEVER, |micros| Timestamp(micros.max(0) as u64))
        };
        midnight(first)..midnight(first.saturating_add(length))
    }
}

/// CPUs and GPUs, each multiplied by the time for which they are held. Arithmetic saturates.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResourceTime {
    pub cpus: Duration,
    pub gpus: Duration,
}

impl ResourceTime {
    pub fn of(resources: &Resources, time: Duration) -> Self {
        Self {
            cpus: time.saturating_mul(resources.cpus),
            gpus: (time / Gpus::DEVICE).saturating_mul(resources.gpus.0),
        }
    }
}

impl AddAssign for ResourceTime {
    fn add_assign(&mut self, more: Self) {
        *self = Self {
            cpus: self.cpus.saturating_add(more.cpus),
            gpus: self.gpus.saturating_add(more.gpus),
        };
    }
}

impl SubAssign for ResourceTime {
    fn sub_assign(&mut self, less: Self) {
        *self = Self {
            cpus: self.cpus.saturating_sub(less.cpus),
            gpus: self.gpus.saturating_sub(less.gpus),
        };
    }
}

/// What the ended attempts of an account have used of its budget for the present period.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spent {
    pub account: String,
    pub since: Timestamp,
    pub until: Timestamp,
    pub time: ResourceTime,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periods_follow_the_calendar() {
        let time = "2028-02-29T23:59:59Z".parse::<jiff::Timestamp>().unwrap();
        for (period, first, next) in [
            (Period::Day, "2028-02-29", "2028-03-01"),
            (Period::Week, "2028-02-28", "2028-03-06"),
            (Period::Month, "2028-02-01", "2028-03-01"),
            (Period::Quarter, "2028-01-01", "2028-04-01"),
            (Period::Year, "2028-01-01", "2029-01-01"),
        ] {
            let Range { start, end } = period.around(Timestamp(time.as_microsecond() as u64));
            let expected = [first, next].map(|date| format!("{date}T00:00:00Z"));
            assert_eq!([start, end].map(|time| format!("{time:.0}")), expected);
        }
    }
}
