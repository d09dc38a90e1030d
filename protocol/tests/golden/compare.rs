//! Comparing bytes with a committed file. The controller's stored formats use it too.

use std::fmt::{Debug, Write};
use std::path::Path;

/// One line of a golden file: the start of the value's debug form, then its bytes.
pub fn line(value: &impl Debug, bytes: &[u8]) -> String {
    let label: String =
        format!("{value:?}").chars().take_while(|c| c.is_alphanumeric() || *c == '(').collect();
    bytes.iter().fold(label.trim_end_matches('(').replace('(', ".") + " ", |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}

/// A line that changes is a broken format. With `XCE_BLESS=1` the file is written instead, which
/// is for adding lines.
pub fn compare(path: &Path, lines: &[String]) {
    if std::env::var_os("XCE_BLESS").is_some() {
        std::fs::write(path, lines.join("\n") + "\n").unwrap();
    }
    let golden = std::fs::read_to_string(path).unwrap();
    for (expected, actual) in golden.lines().zip(lines) {
        assert_eq!(actual, expected, "{} no longer matches", path.display());
    }
    assert_eq!(golden.lines().count(), lines.len());
}
