//! The JSON that `xcectl`, the API server, the C library and the hooks give to users.
//! `docs/xcectl.md` lists the fields.
//!
//! Sizes are bytes, durations are seconds, and times are RFC 3339 in UTC. Bytes that are not UTF-8
//! become U+FFFD. A view's fields are written in the order of their declaration, and its doc
//! comments appear in the OpenAPI document.

mod account;
mod attempt;
mod cluster;
mod event;
mod gpu;
mod job;
mod load;
mod options;
mod replies;
mod request;
mod view;

pub use serde_json::Value;

pub use self::cluster::IssuedTokenView;
pub use self::job::{CountsView, JobView, StateName, own_exit_code};
pub use self::options::{parse_options, plain, whole};
pub use self::replies::{DryRunView, GenerationView, WhyView};
pub use self::request::SubmissionView;
pub use self::view::{Time, ToJson};
use crate::text::is_active;

/// The value's JSON on one line, safe to print on a terminal.
pub fn compact(value: &impl ToJson) -> String {
    escape_active(serde_json::to_string(&value.view()).expect("a view's keys are strings"))
}

/// The value's JSON with indentation, safe to print on a terminal.
pub fn pretty(value: &impl ToJson) -> String {
    escape_active(serde_json::to_string_pretty(&value.view()).expect("a view's keys are strings"))
}

/// JSON lets a string hold C1 controls and direction marks as they are, but a terminal would act
/// on them. The only raw line ends are those between values, which stay.
fn escape_active(json: String) -> String {
    let needs_escape = |character| character != '\n' && is_active(character);
    // serde_json has escaped every ASCII control but DEL, so ASCII needs no slow search.
    let is_plain_ascii = json.is_ascii() && !json.contains('\x7f');
    if is_plain_ascii || !json.contains(needs_escape) {
        return json;
    }
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        match needs_escape(character) {
            true => escaped += &format!("\\u{:04x}", u32::from(character)),
            false => escaped.push(character),
        }
    }
    escaped
}

/// An object with the fields of `first`, followed by those of `second`.
pub fn merged(mut first: Value, second: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut first, second) {
        fields.extend(more);
    }
    first
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::Timestamp;
    use crate::units::{Gpus, Size};

    #[test]
    fn hostile_bytes_give_valid_and_inert_text() {
        let name = bstr::BString::from(&b"\x1b[2J\x7f\xc2\x9b\xe2\x80\xae\n\xff"[..]);
        for text in [compact(&name), pretty(&name)] {
            assert!(!text.contains(is_active), "{text:?}");
            let read: Value = serde_json::from_str(&text).unwrap();
            assert_eq!(read, "\x1b[2J\x7f\u{9b}\u{202e}\n\u{fffd}");
        }
        assert_eq!(compact(&Value::from("\x1b\x7f")), r#""\u001b\u007f""#);
    }

    #[test]
    fn amounts_are_plain_numbers_and_times_sort_as_text() {
        assert_eq!(compact(&Size(1024)), "1024");
        assert_eq!(compact(&vec![Gpus(500), Gpus(2000)]), "[0.5,2]");
        assert_eq!(compact(&Duration::from_secs(90)), "90");
        assert_eq!(compact(&Timestamp(1_000_000)), r#""1970-01-01T00:00:01.000000Z""#);
    }
}
