//! The JSON form of everything that a client can ask for. `docs/xcectl.md` lists the fields.
//!
//! Sizes are bytes, durations are seconds, and times are RFC 3339 in UTC. Bytes that are not UTF-8
//! become U+FFFD.

mod cluster;
mod flow;
mod job;
mod options;
pub mod schema;

use std::fmt::Write;
use std::time::Duration;

use crate::Timestamp;
use crate::text::is_active;
use crate::units::{Gpus, Size, Span};
pub use serde_json::Value;
use serde_json::json;

pub use self::cluster::token;
pub use self::job::{Submission, Why, dry_run, own_exit_code, why};
pub use self::options::{parse_options, plain, whole};

pub trait ToJson {
    fn to_json(&self) -> Value;

    /// The JSON Schema of what [`Self::to_json`] gives.
    fn schema() -> Value {
        json!({})
    }
}

/// On one line.
pub fn compact(value: &Value) -> String {
    escape_active(value.to_string())
}

pub fn pretty(value: &Value) -> String {
    escape_active(format!("{value:#}"))
}

/// JSON lets a string hold C1 controls and direction marks as they are, but a terminal would act
/// on them. The only raw line ends are those between values.
fn escape_active(json: String) -> String {
    let needs_escape = |character| character != '\n' && is_active(character);
    if !json.contains(needs_escape) {
        return json;
    }
    json.chars().fold(String::new(), |mut printable, character| {
        match needs_escape(character) {
            true => drop(write!(printable, "\\u{:04x}", u32::from(character))),
            false => printable.push(character),
        }
        printable
    })
}

/// Builds an object, in the order given, from values that are [`ToJson`].
macro_rules! object {
    ($($name:literal: $value:expr),* $(,)?) => {
        Value::Object([$(($name.to_owned(), $value.to_json())),*].into_iter().collect())
    };
}
use object;

/// The fields of both objects.
pub fn merged(mut first: Value, second: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut first, second) {
        fields.extend(more);
    }
    first
}

/// Whole numbers get no fraction, as shell scripts compare the text.
fn number(value: f64) -> Value {
    if value.fract() == 0.0 { (value as u64).into() } else { value.into() }
}

macro_rules! conversions {
    ($($type:ty as $schema:tt: |$value:ident| $json:expr;)*) => {
        $(impl ToJson for $type {
            fn to_json(&self) -> Value {
                let $value = self;
                Value::from($json)
            }

            fn schema() -> Value {
                json!($schema)
            }
        })*
    };
}

conversions! {
    Value as {}: |value| value.clone();
    bool as { "type": "boolean" }: |value| *value;
    u8 as { "type": "integer" }: |value| *value;
    u32 as { "type": "integer" }: |value| *value;
    u64 as { "type": "integer" }: |value| *value;
    i32 as { "type": "integer" }: |value| *value;
    f64 as { "type": "number" }: |value| *value;
    str as { "type": "string" }: |text| text;
    String as { "type": "string" }: |text| text.as_str();
    bstr::BStr as { "type": "string" }: |bytes| String::from_utf8_lossy(bytes);
    bstr::BString as { "type": "string" }: |bytes| String::from_utf8_lossy(bytes);
    Size as { "type": "integer", "description": "Bytes" }: |size| size.0;
    Gpus as { "type": "number" }: |gpus| number(gpus.as_f64());
    Duration as { "type": "number", "description": "Seconds" }: |duration| number(duration.as_secs_f64());
    Span as { "type": "number", "description": "Seconds" }: |span| span.0.to_json();
    Timestamp as { "type": "string", "format": "date-time" }: |time| format!("{:.6}", time.to_jiff());
    crate::JobId as { "type": "integer" }: |id| id.0;
}

impl<T: ToJson + ?Sized> ToJson for &T {
    fn to_json(&self) -> Value {
        T::to_json(self)
    }

    fn schema() -> Value {
        T::schema()
    }
}

impl<T: ToJson> ToJson for Option<T> {
    fn to_json(&self) -> Value {
        self.as_ref().map_or(Value::Null, T::to_json)
    }

    fn schema() -> Value {
        schema::nullable(T::schema())
    }
}

impl<T: ToJson> ToJson for Vec<T> {
    fn to_json(&self) -> Value {
        self.iter().map(T::to_json).collect()
    }

    fn schema() -> Value {
        json!({ "type": "array", "items": T::schema() })
    }
}

impl<T: ToJson> ToJson for std::collections::BTreeMap<String, T> {
    fn to_json(&self) -> Value {
        self.iter().map(|(name, value)| (name.as_str(), value.to_json())).collect()
    }

    fn schema() -> Value {
        json!({ "type": "object", "additionalProperties": T::schema() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hostile_bytes_give_valid_and_inert_text() {
        let name = bstr::BString::from(&b"\x1b[2J\x7f\xc2\x9b\xe2\x80\xae\n\xff"[..]);
        let value = object! { "name": name };
        for text in [compact(&value), pretty(&value)] {
            assert!(!text.replace('\n', "").contains(is_active), "{text:?}");
            let read: Value = serde_json::from_str(&text).unwrap();
            assert_eq!(read["name"], "\x1b[2J\x7f\u{9b}\u{202e}\n\u{fffd}");
        }
    }

    #[test]
    fn amounts_are_plain_numbers_and_times_sort_as_text() {
        let value = object! {
            "mem": Size(1024),
            "gpus": vec![Gpus(500), Gpus(2000)],
            "time": Duration::from_secs(90),
            "at": Timestamp(1_000_000),
        };
        let text = r#"{"mem":1024,"gpus":[0.5,2],"time":90,"at":"1970-01-01T00:00:01.000000Z"}"#;
        assert_eq!(compact(&value), text);
    }
}
