//! Showing users' bytes safely, and checking the names that they choose.

use std::fmt::Write;

use crate::limits::{LABEL_BYTES, NAME_BYTES};
use crate::{Invalid, invalid};

/// Text that can do nothing to a terminal: control characters, marks that reorder text, and bytes
/// that are not UTF-8 become visible escapes.
pub fn printable(bytes: impl AsRef<[u8]>) -> String {
    let mut text = String::new();
    for chunk in bytes.as_ref().utf8_chunks() {
        for character in chunk.valid().chars() {
            match is_active(character) {
                true => text.extend(character.escape_default()),
                false => text.push(character),
            }
        }
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

/// Cuts a text that came from a worker to the limit for labels.
pub fn clip(text: &str) -> String {
    text[..text.floor_char_boundary(LABEL_BYTES)].into()
}

/// Whether a terminal would act on this character instead of showing it.
pub fn is_active(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Checks the name of a user, host, queue, group, resource or the like; `kind` says which.
pub fn check_name(kind: &str, name: &str) -> Result<(), Invalid> {
    let allowed = |character: char| character.is_alphanumeric() || "-_.@$+\\".contains(character);
    if name.is_empty() || name.len() > NAME_BYTES {
        Err(invalid!("the name of a {kind} must have 1 to {NAME_BYTES} bytes"))
    } else if name.starts_with(['-', '.', '@']) || !name.chars().all(allowed) {
        Err(invalid!(
            "{name:?} cannot name a {kind}; use letters and digits, with - _ . between them"
        ))
    } else {
        Ok(())
    }
}

/// Splits a list at the commas that are outside brackets, and drops empty items.
pub fn split_list(text: &str) -> Vec<String> {
    let mut is_inside = false;
    let is_separator = |character| {
        is_inside = (is_inside || character == '[') && character != ']';
        character == ',' && !is_inside
    };
    text.split(is_separator)
        .map(str::trim)
        .filter(|item| !item.is_empty())
        .map(Into::into)
        .collect()
}

/// `"; did you mean X?"` for the known name nearest to a misspelt one, or nothing if none is near.
pub fn suggestion<'a>(wrong: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let wrong: String = wrong.to_lowercase().chars().take(NAME_BYTES).collect();
    known
        .into_iter()
        .map(|name| (strsim::jaro_winkler(&wrong, &name.to_lowercase()), name))
        .filter(|(similarity, _)| *similarity > 0.7)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| format!("; did you mean `{name}`?"))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_stray_bytes_become_visible() {
        assert_eq!(printable(b"caf\xc3\xa9 \x1b[2J\xff\n"), "café \\u{1b}[2J\\xff\\n");
        assert_eq!(printable("\u{9b}\u{202e}"), "\\u{9b}\\u{202e}");
    }

    #[test]
    fn a_name_is_safe_in_a_path_and_a_list() {
        assert_eq!(check_name("host", "node-01.example.org"), Ok(()));
        for name in ["", "..", "a/b", "a,b", "a b", "-a", "@group", "a\x1b"] {
            assert!(check_name("host", name).is_err(), "{name:?}");
        }
    }
}
