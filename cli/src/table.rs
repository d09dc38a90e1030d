//! Columns of text, without borders, so that `grep` and `awk` can read them too.

use anyhow::Result;
use unicode_width::UnicodeWidthStr;
use xce_model::json::ToJson;
use xce_model::text::printable;

use crate::{CommandResult, GlobalOptions, print, status};

/// A table that can be printed a page at a time. Its columns then widen as needed, and never
/// narrow.
#[derive(Default)]
pub struct Table {
    rows: Vec<Vec<String>>,
    widths: Vec<usize>,
}

impl Table {
    const GAP: usize = 2;

    pub fn new<'a>(headings: impl IntoIterator<Item = &'a str>) -> Self {
        Self { rows: vec![headings.into_iter().map(String::from).collect()], widths: Vec::new() }
    }

    pub fn without_headings() -> Self {
        Self::default()
    }

    /// Adds a row. An empty cell shows a dash, unless it is the row's last.
    pub fn push(&mut self, row: impl IntoIterator<Item = String>) {
        let mut row = Vec::from_iter(row.into_iter().map(printable));
        for cell in row.iter_mut().rev().skip(1).filter(|cell| cell.is_empty()) {
            cell.push('-');
        }
        self.rows.push(row);
    }

    /// Prints the rows that were added since the last time.
    pub fn print(&mut self) -> Result<()> {
        print::bytes(self.render())
    }

    fn render(&mut self) -> String {
        // The last column is never padded, so one long cell there costs the others nothing.
        for (_, padded) in self.rows.iter().filter_map(|row| row.split_last()) {
            self.widths.resize(self.widths.len().max(padded.len()), 0);
            for (width, cell) in self.widths.iter_mut().zip(padded) {
                *width = cell.width().max(*width);
            }
        }
        let mut text = String::new();
        for row in self.rows.drain(..) {
            let Some((last, padded)) = row.split_last() else { continue };
            for (width, cell) in self.widths.iter().zip(padded) {
                text += cell;
                text.extend(std::iter::repeat_n(' ', width + Self::GAP - cell.width()));
            }
            text += last;
            text.truncate(text.trim_end_matches(' ').len());
            text.push('\n');
        }
        text
    }
}

/// Labelled values, one to a line.
pub type FieldList = Table;

impl FieldList {
    /// Adds a labelled line, unless the value is empty.
    pub fn field(&mut self, label: &str, value: impl ToString) {
        let value = value.to_string();
        if !value.is_empty() {
            self.push([format!("{label}:"), value]);
        }
    }

    pub fn optional(&mut self, label: &str, value: Option<impl ToString>) {
        self.field(label, crate::format::or_empty(value));
    }
}

/// Prints a whole listing, as JSON or as a table.
pub fn list<'a, T: ToJson, Row: IntoIterator<Item = String>>(
    global: &GlobalOptions,
    rows: &[T],
    headings: impl IntoIterator<Item = &'a str>,
    cells: impl Fn(&T) -> Row,
) -> CommandResult {
    if global.json {
        print::array(rows)?;
    } else {
        let mut table = Table::new(headings);
        for row in rows.iter() {
            table.push(cells(row));
        }
        table.print()?;
    }
    Ok(status::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_line_up_and_cells_are_inert() {
        let mut table = Table::new(["ID", "NAME", "NOTE"]);
        table.push(["1", "日本語", "a\x1b\n"].map(String::from));
        assert_eq!(table.render(), "ID  NAME    NOTE\n1   日本語  a\\u{1b}\\n\n");
        table.push(["2", "", "b"].map(String::from));
        table.push(["3", "x", ""].map(String::from));
        assert_eq!(table.render(), "2   -       b\n3   x\n");
        assert_eq!(table.render(), "");
    }
}
