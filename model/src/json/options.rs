//! Job options as JSON has them.

use serde_json::Value;

use crate::Invalid;
use crate::job::{JobOption, OptionSyntax, Options};

/// JSON does not tell 2 from 2.0.
pub fn whole(value: &Value) -> Option<u64> {
    let exact = |number: &f64| number.fract() == 0.0 && *number >= 0.0;
    value.as_u64().or_else(|| value.as_f64().filter(exact).map(|number| number as u64))
}

/// A string as it is, and a number as JSON writes it.
pub fn plain(value: &Value) -> String {
    match (value, whole(value)) {
        (Value::String(text), _) => text.clone(),
        (_, Some(number)) => number.to_string(),
        _ => value.to_string(),
    }
}

/// A list or an object gives a repeatable option several times, and `false` gives none. For any
/// other option, a list stands for its items with commas between them.
pub fn parse_options(syntax: &OptionSyntax, value: &Value) -> Result<Vec<JobOption>, Invalid> {
    let spellings = match (syntax.value_name, value) {
        (_, Value::Bool(false) | Value::Null) => Vec::new(),
        (_, Value::Array(items)) if items.is_empty() && syntax.is_repeatable() => Vec::new(),
        (name, Value::Array(items)) if name == Some("IDS") || !syntax.is_repeatable() => {
            vec![Vec::from_iter(items.iter().map(plain)).join(",")]
        }
        (_, Value::Array(items)) => items.iter().map(plain).collect(),
        (_, Value::Object(pairs)) => {
            pairs.iter().map(|(name, it)| format!("{name}={}", plain(it))).collect()
        }
        // A bare size is bytes and a bare time seconds, as in the answers.
        (Some("SIZE"), Value::Number(_)) => vec![plain(value) + "B"],
        (Some("TIME"), Value::Number(_)) => vec![plain(value) + "s"],
        _ => vec![plain(value)],
    };
    let mut options = Options::default();
    for text in spellings {
        options.add(syntax.parse(Some(text.as_bytes()))?)?;
    }
    Ok(Vec::from_iter(options))
}
