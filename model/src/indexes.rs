//! Sets of array indexes, and how users write them.

use std::fmt::Write;

use crate::limits::ARRAY_ELEMENTS;
use crate::{Invalid, invalid};

/// A compressed set, in which a million consecutive indexes take a few hundred bytes.
pub type IndexSet = roaring::RoaringBitmap;

/// Reads a list such as `1-100:2,7`.
pub fn parse(text: &str) -> Result<IndexSet, Invalid> {
    let mut set = IndexSet::new();
    let mut written = 0;
    for part in text.split(',') {
        let (first, last, step) = parse_range(part).ok_or_else(|| {
            invalid!("{part:?} is not an index or a range; write 7, 1-100 or 1-100:2")
        })?;
        if first > last {
            return Err(invalid!("the range {part} runs backwards"));
        }
        written += u64::from((last - first) / step) + 1;
        if written > ARRAY_ELEMENTS {
            return Err(invalid!("an array may have at most {ARRAY_ELEMENTS} elements"));
        }
        if step == 1 {
            set.insert_range(first..=last);
        } else {
            set.extend((first..=last).step_by(step as usize));
        }
    }
    set.optimize();
    Ok(set)
}

fn parse_range(text: &str) -> Option<(u32, u32, u32)> {
    let number = |text: &str| text.trim().parse::<u32>().ok();
    let Some((first, rest)) = text.split_once('-') else {
        return number(text).map(|only| (only, only, 1));
    };
    let (last, step) = rest.split_once(':').unwrap_or((rest, "1"));
    Some((number(first)?, number(last)?, number(step).filter(|&step| step > 0)?))
}

/// Writes a set as [`parse`] reads it, ending in `...` after `most_ranges` ranges.
pub fn format(set: &IndexSet, most_ranges: usize) -> String {
    let mut indexes = set.iter();
    let mut text = String::new();
    for (written, range) in std::iter::from_fn(|| indexes.next_range()).enumerate() {
        let separator = if written == 0 { "" } else { "," };
        let _ = match range.into_inner() {
            _ if written == most_ranges => return text + ",...",
            (first, last) if first == last => write!(text, "{separator}{first}"),
            (first, last) => write!(text, "{separator}{first}-{last}"),
        };
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_ranges_name_each_index_once() {
        assert_eq!(format(&parse("1-9:2, 7,8").unwrap(), 9), "1,3,5,7-9");
        assert_eq!(format(&parse("1-9:2").unwrap(), 2), "1,3,...");
    }

    #[test]
    fn mistakes_are_named() {
        for (text, cause) in [
            ("", "not an index"),
            ("5-1", "backwards"),
            ("1-9:0", "not an index"),
            ("-3", "not an index"),
            ("0-4294967295", "at most 10000000"),
        ] {
            assert!(parse(text).unwrap_err().0.contains(cause), "{text}");
        }
    }

    #[test]
    fn a_million_indexes_are_small() {
        assert!(parse("1-1000000").unwrap().serialized_size() < 400);
    }
}
