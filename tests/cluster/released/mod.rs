//! Everything that the released XCE (commit b3eefb9) stored opens whole, and C programs that were
//! built against its header keep working.
//!
//! `tests/fixtures/released/generate.py` made the archives with the released programs. These tests
//! use only the programs and the C library, so that no change to XCE's types can change them.

mod archive;
mod c_library;
mod controllers;
mod credentials;
mod interrupted;
mod running_jobs;
mod small_state;
mod workers;
mod workflows;

use std::path::{Path, PathBuf};

use serde_json::{Number, Value};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// Lists where `now` lacks a value that `then` has. A later release may add fields, and may reword
/// the text of a reason.
fn differences(now: &Value, then: &Value, path: &str) -> Vec<String> {
    match (now, then) {
        (Value::Object(_), Value::Object(fields)) => {
            let compare = |(name, value): (&String, &Value)| match now.get(name) {
                Some(found) => differences(found, value, &format!("{path}.{name}")),
                None => vec![format!("{path}.{name} is missing")],
            };
            fields.iter().flat_map(compare).collect()
        }
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            let pairs = now.iter().zip(then).enumerate();
            pairs
                .flat_map(|(at, (now, then))| differences(now, then, &format!("{path}[{at}]")))
                .collect()
        }
        (Value::Array(now), Value::Array(then)) => {
            vec![format!("{path} has {} items, and had {}", now.len(), then.len())]
        }
        (Value::String(_), Value::String(_)) if path.ends_with(".reason.text") => Vec::new(),
        // The release gave a silent host no reason.
        (Value::String(text), Value::Null) if text.starts_with("has been silent") => Vec::new(),
        // Hours are summed in no fixed order, so their last digits vary.
        (Value::Number(a), Value::Number(b)) if b.is_f64() && is_close(a, b) => Vec::new(),
        _ if now == then => Vec::new(),
        _ => vec![format!("{path} is {now}, and was {then}")],
    }
}

fn is_close(a: &Number, b: &Number) -> bool {
    a.as_f64().zip(b.as_f64()).is_some_and(|(a, b)| (a - b).abs() <= b.abs() * 1e-9)
}

#[track_caller]
fn assert_no_differences(found: &[String]) {
    let shown = found[..found.len().min(40)].join("\n");
    assert!(found.is_empty(), "{} answers differ from the released ones:\n{shown}", found.len());
}
