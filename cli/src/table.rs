//! Columns of text, without borders, so that `grep` and `awk` can read them too.

use anyhow::Result;
use comfy_table::{ColumnConstraint, Width, presets};
use xce_model::json::ToJson;
use xce_model::text::printable;

use crate::{CommandResult, GlobalOptions, print, status};

/// A table that can be printed a page at a time. Its columns then widen as needed, and never
/// narrow.
pub struct Table<const COLUMNS: usize> {
    rows: Vec<[String; COLUMNS]>,
    widths: [u16; COLUMNS],
}

impl<const COLUMNS: usize> Table<COLUMNS> {
    const GAP: u16 = 2;

    pub fn new(headings: [&str; COLUMNS]) -> Self {
        Self { rows: vec![headings.map(String::from)], widths: [0; COLUMNS] }
    }

    pub fn without_headings() -> Self {
        Self { rows: Vec::new(), widths: [0; COLUMNS] }
    }

    /// Adds a row. An empty cell shows a dash, unless it is the row's last.
    pub fn push(&mut self, mut row: [String; COLUMNS]) {
        for cell in row[..COLUMNS - 1].iter_mut().filter(|cell| cell.is_empty()) {
            cell.push('-');
        }
        self.rows.push(row.map(printable));
    }

    /// Prints the rows that were added since the last time.
    pub fn print(&mut self) -> Result<()> {
        print::bytes(self.render())
    }

    fn render(&mut self) -> String {
        if self.rows.is_empty() {
            return String::new();
        }
        let mut table = comfy_table::Table::new();
        // The last column is never padded, so one long cell there costs the others nothing.
        let mut last_cells = Vec::new();
        for mut row in self.rows.drain(..) {
            last_cells.push(std::mem::take(&mut row[COLUMNS - 1]));
            table.add_row(&row[..COLUMNS - 1]);
        }
        let needed = table.load_preset(presets::NOTHING).column_max_content_widths();
        for ((column, width), needed) in table.column_iter_mut().zip(&mut self.widths).zip(needed) {
            *width = needed.saturating_add(Self::GAP).max(*width);
            column.set_padding((0, Self::GAP));
            column.set_constraint(ColumnConstraint::LowerBoundary(Width::Fixed(*width)));
        }
        let lines = table.lines().zip(last_cells).map(|(line, last)| line + &last);
        lines.map(|line| line.trim_end().to_owned() + "\n").collect()
    }
}

/// Labelled values, one to a line.
pub type FieldList = Table<2>;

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
pub fn list<T: ToJson, const COLUMNS: usize>(
    global: &GlobalOptions,
    rows: &[T],
    headings: [&str; COLUMNS],
    cells: impl Fn(&T) -> [String; COLUMNS],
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
