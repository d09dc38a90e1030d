//! Merging the output of many tasks, so that no line has another task's bytes in it.

use std::collections::BTreeMap;

use bstr::ByteSlice;

/// A longer line is passed on in pieces.
const LONGEST_LINE: usize = 64 * 1024;

/// Merges one stream, stdout or stderr, of all tasks.
pub struct LineMerger {
    /// The width of the rank that starts each line, if lines are labelled.
    label: Option<usize>,
    is_buffered: bool,
    /// The start of each task's next line.
    held: BTreeMap<u32, Vec<u8>>,
    /// The task whose line is unfinished in the merged stream.
    open_line: Option<u32>,
}

impl LineMerger {
    pub fn new(size: u32, label: bool, is_buffered: bool) -> Self {
        let label = label.then(|| size.saturating_sub(1).to_string().len());
        // A lone task is not buffered, so that its prompts and progress bars show at once.
        Self { label, is_buffered: is_buffered && size > 1, held: BTreeMap::new(), open_line: None }
    }

    pub fn handle_output(&mut self, rank: u32, bytes: &[u8], merged: &mut Vec<u8>) {
        let mut held = self.held.remove(&rank).unwrap_or_default();
        held.extend(bytes);
        let whole = held.rfind_byte(b'\n').map_or(0, |end| end + 1);
        let is_kept = self.is_buffered && held.len() - whole < LONGEST_LINE;
        let rest = held.split_off(if is_kept { whole } else { held.len() });
        self.write(rank, &held, merged);
        if !rest.is_empty() {
            self.held.insert(rank, rest);
        }
    }

    pub fn handle_end(&mut self, rank: u32, merged: &mut Vec<u8>) {
        if let Some(held) = self.held.remove(&rank) {
            self.write(rank, &held, merged);
        }
    }

    fn write(&mut self, rank: u32, bytes: &[u8], merged: &mut Vec<u8>) {
        let Some(width) = self.label else { return merged.extend(bytes) };
        for line in bytes.lines_with_terminator() {
            if self.open_line != Some(rank) {
                if self.open_line.is_some() {
                    merged.push(b'\n');
                }
                merged.extend(format!("{rank:width$}: ").bytes());
            }
            merged.extend(line);
            self.open_line = (!line.ends_with(b"\n")).then_some(rank);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merge(mut lines: LineMerger) -> String {
        let mut merged = Vec::new();
        for (rank, bytes) in [(0, "a"), (10, "b\nc"), (0, "d\n")] {
            lines.handle_output(rank, bytes.as_bytes(), &mut merged);
        }
        lines.handle_end(10, &mut merged);
        String::from_utf8(merged).unwrap()
    }

    #[test]
    fn lines_stay_whole_and_each_gets_its_own_label() {
        assert_eq!(merge(LineMerger::new(11, false, true)), "b\nad\nc");
        assert_eq!(merge(LineMerger::new(11, true, true)), "10: b\n 0: ad\n10: c");
        assert_eq!(merge(LineMerger::new(11, true, false)), " 0: a\n10: b\n10: c\n 0: d\n");
        assert_eq!(merge(LineMerger::new(11, false, false)), "ab\ncd\n");
    }
}
