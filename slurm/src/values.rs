//! Times, sizes and job ids, as Slurm reads and writes them.

use std::time::Duration;

use jiff::{Span, Zoned, civil};
use xce_model::time::When;
use xce_model::units::Size;
use xce_model::{Invalid, JobId, JobRef, Timestamp, indexes, invalid};

const MIB: u64 = 1 << 20;
/// Slurm gives each element of an array an id of its own. Here that is the array's id, followed by
/// the index in ten digits.
const ELEMENT_BASE: u64 = 10_000_000_000;
const MOST_NAMED_ELEMENTS: u64 = 1_000_000;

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

pub fn show_size(size: Size) -> String {
    match size.0.div_ceil(MIB) {
        0 => "0".into(),
        mebibytes if mebibytes % 1024 == 0 => format!("{}G", mebibytes / 1024),
        mebibytes => format!("{mebibytes}M"),
    }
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
    let local = time.map(|time| time.to_jiff().to_zoned(jiff::tz::TimeZone::system()));
    local.map_or(otherwise.into(), |local| local.strftime("%Y-%m-%dT%H:%M:%S").to_string())
}

/// A decimal number that no other job or element has.
pub fn raw_id(job: JobRef) -> String {
    job.index.map_or(job.job.to_string(), |index| format!("{}{index:010}", job.job))
}

/// Parses `12`, `12_3`, `12_[4-9]` or a [`raw_id`].
pub fn job_ids(text: &str) -> Result<Vec<JobRef>, Invalid> {
    let parse = || {
        let Some((job, elements)) = text.split_once('_') else {
            return Some(vec![match text.parse().ok()? {
                id @ ..ELEMENT_BASE => JobId(id).into(),
                id => {
                    JobRef::element(JobId(id / ELEMENT_BASE), (id % ELEMENT_BASE).try_into().ok()?)
                }
            }]);
        };
        let job = JobId(job.parse().ok()?);
        if elements == "*" {
            return Some(vec![job.into()]);
        }
        let ranges = elements.trim_matches(['[', ']']).split('%').next()?;
        let indexes = indexes::parse(ranges).ok().filter(|set| set.len() <= MOST_NAMED_ELEMENTS)?;
        Some(indexes.into_iter().map(|index| JobRef::element(job, index)).collect())
    };
    parse().ok_or_else(|| invalid!("Invalid job id: {text}"))
}

pub fn all_job_ids(items: &[String]) -> Result<Vec<JobRef>, Invalid> {
    Ok(items.iter().map(|item| job_ids(item)).collect::<Result<Vec<_>, _>>()?.concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_element_is_found_again_by_its_raw_id() {
        for job in
            [JobId(12).into(), JobRef::element(JobId(1), 0), JobRef::element(JobId(7), u32::MAX)]
        {
            assert_eq!(job_ids(&raw_id(job)), Ok(vec![job]));
        }
        assert_eq!(job_ids("3_[1-2,9%4]").unwrap().len(), 3);
        assert!(
            ["", "x", "1.0", "1_", "1_[0-4000000000]"].iter().all(|text| job_ids(text).is_err())
        );
    }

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
