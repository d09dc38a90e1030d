//! Sizes, durations and shares of a GPU, as users write and read them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{Invalid, invalid};

/// Bytes. Reads `512M`, `4G`, `4GB`, `4GiB` and `1.5g`, all in powers of 1024.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size(pub u64);

/// A duration that a settings file can hold as text, and that displays as `2h30m`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span(pub Duration);

/// GPUs in thousandths: a share of one device, or a whole number of devices.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gpus(pub u32);

/// A duration that is written as a number of hours, as a budget is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hours(pub Duration);

impl Hours {
    pub fn as_f64(self) -> f64 {
        self.0.as_secs_f64() / 3600.0
    }
}

impl FromStr for Hours {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let time = text
            .trim()
            .parse()
            .ok()
            .and_then(|hours: f64| Duration::try_from_secs_f64(hours * 3600.0).ok());
        time.map(Self).ok_or_else(|| invalid!("{text:?} is not a number of hours"))
    }
}

/// Less than an hour gets enough digits to tell a second from nothing.
impl fmt::Display for Hours {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let steps = if self.as_f64() < 1.0 { 1e4 } else { 10.0 };
        ((self.as_f64() * steps).round() / steps).fmt(f)
    }
}

impl FromStr for Size {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        if is_bare_number(text) {
            return Err(invalid!("the size {text} has no unit; write {text}M or {text}G"));
        }
        parse_size::Config::new()
            .with_binary()
            .parse_size(text)
            .map(Self)
            .map_err(|_| invalid!("{text:?} is not a size; write 512M or 4G"))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let power = self.0.checked_ilog(1024).unwrap_or(0);
        let tenths = (self.0 as f64 * 10.0 / 1024f64.powi(power as i32)).round();
        let unit = ["B", "K", "M", "G", "T", "P", "E"][power as usize];
        f.pad(&format!("{}{unit}", tenths / 10.0))
    }
}

/// Whether the text is a positive number without a unit. Zero needs no unit.
fn is_bare_number(text: &str) -> bool {
    text.parse::<f64>().is_ok_and(|number| number.is_finite() && number > 0.0)
}

/// The longest duration accepted, which keeps all clock arithmetic far from overflow.
pub const LONGEST_DURATION: Duration = Duration::from_secs(10 * 365 * 86_400);

/// Reads `90s`, `2h30m`, `1.5h`, `1:30:00` or `2-12:00:00`.
pub fn parse_duration(text: &str) -> Result<Duration, Invalid> {
    let text = text.trim();
    if is_bare_number(text) {
        return Err(invalid!("the time {text} has no unit; write {text}s, {text}m or {text}h"));
    }
    let duration = match text.split(':').collect::<Vec<_>>()[..] {
        // Lower case first, or 30M would be thirty months.
        [_] => humantime::parse_duration(&text.to_ascii_lowercase()).ok(),
        [first, second] if parse_clock("0", first, second).is_some() => {
            return Err(invalid!(
                "the time {text} is ambiguous; write {first}h{second}m or {first}m{second}s"
            ));
        }
        [hours, minutes, seconds] => parse_clock(hours, minutes, seconds),
        _ => None,
    };
    match duration {
        Some(duration) if duration <= LONGEST_DURATION => Ok(duration),
        Some(_) => Err(invalid!("the time {text} is longer than ten years")),
        None => Err(invalid!("{text:?} is not a length of time; write 90s, 2h30m or 1:30:00")),
    }
}

fn parse_clock(hours: &str, minutes: &str, seconds: &str) -> Option<Duration> {
    let (days, hours) = hours.split_once('-').unwrap_or(("0", hours));
    let parts = [(days, 86_400), (hours, 3600), (minutes, 60), (seconds, 1)];
    let seconds = parts.map(|(part, unit)| Some(u64::from(part.parse::<u32>().ok()?) * unit));
    seconds.into_iter().sum::<Option<u64>>().map(Duration::from_secs)
}

impl FromStr for Span {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        parse_duration(text).map(Self)
    }
}

impl fmt::Display for Span {
    /// Shows milliseconds below ten seconds, and whole seconds from there on.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (millis, seconds) = (self.0.as_millis(), self.0.as_secs());
        f.pad(&match millis {
            1..1000 => format!("{millis}ms"),
            0 | 1000..10_000 => format!("{}s", millis as f64 / 1000.0),
            _ => [
                (seconds / 86_400, 'd'),
                (seconds / 3600 % 24, 'h'),
                (seconds / 60 % 60, 'm'),
                (seconds % 60, 's'),
            ]
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, unit)| format!("{count}{unit}"))
            .collect(),
        })
    }
}

impl Gpus {
    /// Thousandths in one device.
    pub const DEVICE: u32 = 1000;

    pub fn whole(devices: u32) -> Self {
        Self(devices.saturating_mul(Self::DEVICE))
    }

    pub fn as_f64(self) -> f64 {
        f64::from(self.0) / f64::from(Self::DEVICE)
    }

    /// How many devices this amount touches.
    pub fn devices(self) -> u32 {
        self.0.div_ceil(Self::DEVICE)
    }

    /// The thousandths that this amount takes of each of its devices.
    pub fn share(self) -> u32 {
        self.0.min(Self::DEVICE)
    }

    pub fn is_valid(self) -> bool {
        self.0 < Self::DEVICE || self.0.is_multiple_of(Self::DEVICE)
    }
}

impl FromStr for Gpus {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let count = text.trim().parse::<f64>().ok();
        count
            .filter(|&count| count == 0.0 || (0.001..=1e6).contains(&count))
            .map(|count| Self((count * f64::from(Self::DEVICE)).round() as u32))
            .filter(|gpus| gpus.is_valid())
            .ok_or_else(|| {
                invalid!(
                    "{text:?} is neither a whole number of GPUs nor a share of one, such as 0.5"
                )
            })
    }
}

impl fmt::Display for Gpus {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.as_f64().fmt(f)
    }
}

/// Takes a string or a number, so that a bare number gets the parser's own advice.
struct TextVisitor<T>(std::marker::PhantomData<T>);

impl<T: FromStr<Err = Invalid>> de::Visitor<'_> for TextVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an amount, such as \"4G\" or \"90s\"")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

/// Serialises a unit as exact text in formats that people read, and as a plain number otherwise.
macro_rules! serde_as_text_or_number {
    ($unit:ident, $exact_text:expr) => {
        impl Serialize for $unit {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                match serializer.is_human_readable() {
                    true => serializer.serialize_str(&$exact_text(self)),
                    false => self.0.serialize(serializer),
                }
            }
        }

        impl<'de> Deserialize<'de> for $unit {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                match deserializer.is_human_readable() {
                    true => deserializer.deserialize_any(TextVisitor(std::marker::PhantomData)),
                    false => Deserialize::deserialize(deserializer).map(Self),
                }
            }
        }
    };
}

serde_as_text_or_number!(Size, |size: &Size| format!("{}B", size.0));
serde_as_text_or_number!(Span, |span: &Span| format!("{}ns", span.0.as_nanos()));
serde_as_text_or_number!(Gpus, Gpus::to_string);
serde_as_text_or_number!(Hours, |hours: &Hours| hours.as_f64().to_string());

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_size_is_binary() {
        for text in ["4G", "4g", "4GB", "4GiB", "4 gib", " 4096M ", "4.0G"] {
            assert_eq!(text.parse(), Ok(Size(4 << 30)), "{text}");
        }
        assert!("4096".parse::<Size>().unwrap_err().0.contains("no unit"));
        assert!("-1G".parse::<Size>().is_err());
        assert_eq!(Size(3 << 29).to_string(), "1.5G");
        assert_eq!(Size(0).to_string(), "0B");
    }

    #[test]
    fn every_spelling_of_a_duration_agrees() {
        for text in ["5400s", "90m", "90M", "90 min", "1h30m", "1.5h", "1:30:00", "0-1:30:00"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(5400)), "{text}");
        }
        assert!(parse_duration("90").unwrap_err().0.contains("no unit"));
        assert!(parse_duration("1:30").unwrap_err().0.contains("1h30m or 1m30s"));
        assert!(parse_duration("99y").unwrap_err().0.contains("ten years"));
        assert_eq!(Span(Duration::from_secs(9000)).to_string(), "2h30m");
        assert_eq!(Span(Duration::from_millis(1500)).to_string(), "1.5s");
    }

    #[test]
    fn gpus_are_whole_or_a_share_of_one() {
        assert_eq!("0.5".parse(), Ok(Gpus(500)));
        assert_eq!("2".parse(), Ok(Gpus(2000)));
        for text in ["1.5", "-1", "nan", "0.00001"] {
            assert!(text.parse::<Gpus>().is_err(), "{text}");
        }
    }
}
