//! Times, sizes and lists of hosts, as Slurm reads and writes them.

use std::collections::HashSet;
use std::sync::LazyLock;
use std::time::Duration;

use jiff::tz::TimeZone;
use jiff::{Span, Zoned, civil};
use xce_model::time::When;
use xce_model::units::Size;
use xce_model::{Invalid, Timestamp, hostlist, invalid};

use crate::flags::Flags;

pub const MIB: u64 = 1 << 20;

pub fn count(text: &str) -> Result<u32, Invalid> {
    text.parse().ok().filter(|&count| count > 0).ok_or_else(|| invalid!("{text:?} is not a count"))
}

/// Parses a time limit, rounded up to minutes. `None` is unlimited.
pub fn time_limit(text: &str) -> Result<Option<Duration>, Invalid> {
    if ["infinite", "unlimited", "-1"].contains(&&*text.to_ascii_lowercase()) {
        return Ok(None);
    }
    let parse = || {
        let number = |part: &str| part.parse::<u32>().ok().map(u64::from);
        let (days, clock) = text.split_once('-').map_or((None, text), |(d, rest)| (Some(d), rest));
        let parts: Vec<_> = clock.split(':').map(number).collect::<Option<_>>()?;
        let units: &[u64] = match (days, parts.len()) {
            (_, 4..) => return None,
            (None, 1 | 2) => &[60, 1],
            _ => &[3600, 60, 1],
        };
        let seconds: u64 = parts.iter().zip(units).map(|(part, unit)| part * unit).sum();
        Some(seconds + days.map_or(Some(0), number)? * 86_400)
    };
    let seconds = parse().ok_or_else(|| {
        invalid!("{text:?} is not a time; write minutes, HH:MM:SS or DAYS-HH:MM:SS")
    })?;
    Ok((seconds > 0).then(|| Duration::from_secs(seconds.div_ceil(60) * 60)))
}

/// Formats a duration as `[[D-]HH:]MM:SS`, as `squeue` does. With `is_padded`, the hours are always
/// there.
pub fn show_duration(duration: Duration, is_padded: bool) -> String {
    let total = duration.as_secs();
    let (days, hours, minutes, seconds) =
        (total / 86_400, total / 3600 % 24, total / 60 % 60, total % 60);
    match (days, hours, is_padded) {
        (0, _, true) => format!("{hours:02}:{minutes:02}:{seconds:02}"),
        (0, 0, _) => format!("{minutes}:{seconds:02}"),
        (0, ..) => format!("{hours}:{minutes:02}:{seconds:02}"),
        _ => format!("{days}-{hours:02}:{minutes:02}:{seconds:02}"),
    }
}

/// Parses a size into MiB, rounded up. A bare number is in MiB too.
pub fn mebibytes(text: &str) -> Result<u64, Invalid> {
    let is_bare = text.bytes().all(|byte| byte.is_ascii_digit());
    let size = if is_bare { format!("{text}M").parse::<Size>() } else { text.parse() };
    let size = size.map_err(|_| invalid!("{text:?} is not a size; write megabytes, 500M or 4G"))?;
    Ok(size.0.div_ceil(MIB))
}

/// Parses a point in time. A time of day alone is the next such time if `is_ahead`, and otherwise
/// today's.
pub fn moment(text: &str, is_ahead: bool) -> Result<When, Invalid> {
    let (now, lower) = (Zoned::now(), text.to_ascii_lowercase());
    let parse = || {
        if let Some(offset) = lower.strip_prefix("now") {
            return relative(offset);
        }
        let midnight = now.start_of_day().ok()?;
        let time: civil::Time = match &*lower {
            "today" => return Some(When::At(midnight.timestamp().into())),
            "tomorrow" => return Some(When::At(midnight.tomorrow().ok()?.timestamp().into())),
            "midnight" => civil::time(0, 0, 0, 0),
            "noon" => civil::time(12, 0, 0, 0),
            "fika" => civil::time(15, 0, 0, 0),
            "teatime" => civil::time(16, 0, 0, 0),
            _ if text.contains('/') => {
                let (date, time) = text.split_once('-').unwrap_or((text, "00:00"));
                let year = if date.matches('/').count() == 1 {
                    now.strftime("/%y").to_string()
                } else {
                    String::new()
                };
                let date = civil::Date::strptime("%m/%d/%y", date.to_owned() + &year).ok()?;
                let zoned = date.to_datetime(time.parse().ok()?).to_zoned(now.time_zone().clone());
                return Some(When::At(zoned.ok()?.timestamp().into()));
            }
            _ if text.contains('-') => {
                let zoned = text.parse::<civil::DateTime>().ok()?.to_zoned(now.time_zone().clone());
                return Some(When::At(zoned.ok()?.timestamp().into()));
            }
            _ => {
                let (hour, rest) = text.split_once(':')?;
                format!("{hour:0>2}:{rest}").parse().ok()?
            }
        };
        let today = now.with().time(time).build().ok()?;
        let days = i64::from(is_ahead && today < now);
        Some(When::At(today.checked_add(Span::new().days(days)).ok()?.timestamp().into()))
    };
    parse().ok_or_else(|| {
        invalid!("{text:?} is not a time; write now+1hour, 16:00 or 2030-01-31T16:00")
    })
}

fn relative(offset: &str) -> Option<When> {
    if offset.is_empty() {
        return Some(When::In(Duration::ZERO));
    }
    let amount = offset.strip_prefix(['+', '-'])?;
    let unit = amount.trim_start_matches(|character: char| character.is_ascii_digit());
    let units =
        [("seconds", 1), ("minutes", 60), ("hours", 3600), ("days", 86_400), ("weeks", 604_800)];
    let (_, seconds) = units.into_iter().find(|(name, _)| name.starts_with(unit))?;
    let number: u32 = amount[..amount.len() - unit.len()].parse().ok()?;
    let length = Duration::from_secs(seconds * u64::from(number));
    Some(if offset.starts_with('+') {
        When::In(length)
    } else {
        When::At(Timestamp::now() - length)
    })
}

pub fn show_moment(time: Option<Timestamp>, otherwise: &str) -> String {
    static FORMAT: LazyLock<String> = LazyLock::new(|| {
        let chosen = crate::variable("SLURM_TIME_FORMAT").filter(|format| format.contains('%'));
        chosen.unwrap_or("%Y-%m-%dT%H:%M:%S".into())
    });
    static ZONE: LazyLock<TimeZone> = LazyLock::new(TimeZone::system);
    let local = time.map(|time| time.to_jiff().to_zoned(ZONE.clone()));
    local
        .and_then(|local| jiff::fmt::strtime::format(&*FORMAT, &local).ok())
        .unwrap_or_else(|| otherwise.into())
}

/// The line that `--long` prints above a table.
pub fn date_line() -> String {
    Zoned::now().strftime("%a %b %d %H:%M:%S %Y").to_string()
}

/// Parses `N` or `MIN-MAX`.
pub fn node_range(text: &str) -> Result<(u32, u32), Invalid> {
    let (least, most) = text.split_once('-').unwrap_or((text, text));
    let (least, most) = (count(least)?, count(most)?);
    if least <= most { Ok((least, most)) } else { Err(invalid!("the smaller number comes first")) }
}

/// Expands a list of hosts, or the lists in a file if the text has a slash.
pub fn hosts(text: &str) -> Result<Vec<String>, Invalid> {
    match text.contains('/') {
        true => hosts_in_file(text),
        false => Ok(without_repeats(hostlist::expand(text)?)),
    }
}

pub fn hosts_in_file(path: &str) -> Result<Vec<String>, Invalid> {
    let text =
        std::fs::read_to_string(path).map_err(|error| invalid!("cannot read {path}: {error}"))?;
    let lines =
        text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.split('#').next());
    Ok(without_repeats(hostlist::expand(&Vec::from_iter(lines).join(" "))?))
}

fn without_repeats(mut hosts: Vec<String>) -> Vec<String> {
    let mut seen = HashSet::new();
    hosts.retain(|host| seen.insert(host.clone()));
    hosts
}

/// How sizes are printed.
#[derive(Clone, Copy, Default)]
pub enum Units {
    /// In the largest unit in which the size is whole.
    #[default]
    Converted,
    Unconverted,
    /// In this power of 1,024.
    Fixed(u32),
}

impl Units {
    const LETTERS: [&str; 6] = ["", "K", "M", "G", "T", "P"];

    pub fn of(flags: &Flags) -> anyhow::Result<Self> {
        let power = |text: &str| {
            let power = Self::LETTERS.iter().position(|letter| letter.eq_ignore_ascii_case(text));
            power.ok_or_else(|| invalid!("write K, M, G, T or P"))
        };
        Ok(match flags.read("units", power)? {
            Some(power) => Self::Fixed(power as u32),
            None if flags.has("noconvert") => Self::Unconverted,
            None => Self::Converted,
        })
    }

    /// A size that was asked for, which Slurm keeps in MiB.
    pub fn requested(self, size: Size) -> String {
        self.show(size.0.div_ceil(MIB).saturating_mul(MIB), 2)
    }

    /// A size that was measured.
    pub fn measured(self, size: Size) -> String {
        self.show(size.0 >> 10 << 10, 0)
    }

    fn show(self, bytes: u64, own_power: u32) -> String {
        let power = match self {
            _ if bytes == 0 => return "0".into(),
            Self::Converted => (bytes.trailing_zeros() / 10).min(5),
            Self::Unconverted => own_power,
            Self::Fixed(power) => power,
        };
        let (unit, letter) = (1 << (10 * power), Self::LETTERS[power as usize]);
        match bytes.is_multiple_of(unit) {
            true => format!("{}{letter}", bytes / unit),
            false => format!("{:.2}{letter}", bytes as f64 / unit as f64),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moments_are_read() {
        for text in ["now+3600", "now+1hour", "NOW+60minutes", "now+1hours"] {
            assert_eq!(moment(text, true), Ok(When::In(Duration::from_secs(3600))), "{text}");
        }
        let at = |text, is_ahead| moment(text, is_ahead).unwrap().resolve(Timestamp::now());
        assert!(at("0:00", false) <= Timestamp::now() && Timestamp::now() < at("midnight", true));
        assert_eq!(at("2030-01-31", true), at("2030-01-31T00:00", true));
        assert_eq!(at("9:30:00", false), at("09:30", false));
        assert!(
            ["", "soon", "now+", "now+1year", "25:00"]
                .iter()
                .all(|text| moment(text, true).is_err())
        );
    }
}
