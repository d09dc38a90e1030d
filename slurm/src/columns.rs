//! Format strings, and the tables that they make.

use anyhow::{Context, Result};
use xce_model::text::printable;

const WIDEST: usize = 4096;

pub struct Field<R> {
    /// The field's names, with blanks between them.
    pub names: &'static str,
    pub letter: char,
    pub heading: &'static str,
    /// The width that the field has when a format names it without one.
    pub width: isize,
    pub value: fn(&R) -> String,
}

pub struct Column<'a, R> {
    /// The text that comes before the column.
    pub prefix: String,
    pub field: &'a Field<R>,
    /// The width that a value is cut or padded to, or 0 for none.
    pub width: usize,
    pub is_right_aligned: bool,
}

pub struct Format<'a, R> {
    pub columns: Vec<Column<'a, R>>,
    pub suffix: String,
}

/// The alignment and width at the start of `[.][WIDTH]…`, and the rest.
fn size(text: &str) -> (bool, Option<usize>, &str) {
    let sized = text.strip_prefix('.').unwrap_or(text);
    let rest = sized.trim_start_matches(|character: char| character.is_ascii_digit());
    let width =
        sized[..sized.len() - rest.len()].parse().ok().map(|width: usize| width.min(WIDEST));
    (text.starts_with('.'), width, rest)
}

pub fn named<'a, R>(fields: &'a [Field<R>], name: &str) -> Result<&'a Field<R>> {
    let has_name =
        |field: &&Field<R>| field.names.split(' ').any(|known| known.eq_ignore_ascii_case(name));
    fields
        .iter()
        .find(has_name)
        .with_context(|| format!("the field {name:?} is not supported by XCE"))
}

pub fn lettered<R>(fields: &[Field<R>], letter: char) -> Result<&Field<R>> {
    let field = fields.iter().find(|field| field.letter == letter && letter != ' ');
    field.with_context(|| format!("the field %{letter} is not supported by XCE"))
}

impl<'a, R> Format<'a, R> {
    /// Parses a format of letters, such as `%.18i %9P|%j`.
    pub fn of_letters(fields: &'a [Field<R>], mut text: &str) -> Result<Self> {
        let (mut columns, mut prefix) = (Vec::new(), String::new());
        while let Some((before, after)) = text.split_once('%') {
            prefix += before;
            let (is_right_aligned, width, rest) = size(after);
            let mut letters = rest.chars();
            match letters.next() {
                Some('%') | None => prefix.push('%'),
                Some(letter) => {
                    let (field, prefix) = (lettered(fields, letter)?, std::mem::take(&mut prefix));
                    columns.push(Column {
                        prefix,
                        field,
                        width: width.unwrap_or(0),
                        is_right_aligned,
                    });
                }
            }
            text = letters.as_str();
        }
        Ok(Self { columns, suffix: prefix + text })
    }

    /// Parses a format of names, such as `JobID:.10,Name:20|`. Text after a width is printed after
    /// the field.
    pub fn of_names(fields: &'a [Field<R>], text: &str) -> Result<Self> {
        let (mut columns, mut suffix) = (Vec::new(), "");
        for item in text.split(',').filter(|item| !item.is_empty()) {
            let (name, sizing) = item.split_once(':').unzip();
            let field = named(fields, name.unwrap_or(item).trim())?;
            let (is_right_aligned, width, rest) = size(sizing.unwrap_or(""));
            let width = sizing.map_or(field.width.unsigned_abs(), |_| width.unwrap_or(0));
            columns.push(Column { prefix: suffix.into(), field, width, is_right_aligned });
            suffix = rest;
        }
        Ok(Self { columns, suffix: suffix.into() })
    }

    /// One line of the table. `cell` gives each column's text, in which control characters are then
    /// made harmless.
    pub fn line(&self, cell: impl Fn(&Column<R>) -> String) -> String {
        let fit = |column: &Column<R>| {
            let (text, width) = (printable(cell(column)), column.width);
            match (width, column.is_right_aligned) {
                (0, _) => format!("{}{text}", column.prefix),
                (_, true) => format!("{}{text:>width$.width$}", column.prefix),
                (_, false) => format!("{}{text:<width$.width$}", column.prefix),
            }
        };
        self.columns.iter().map(fit).collect::<String>() + &self.suffix + "\n"
    }

    pub fn print(&self, rows: &[R], has_headings: bool) -> Result<()> {
        let headings = has_headings.then(|| self.line(|column| column.field.heading.into()));
        let lines = rows.iter().map(|row| self.line(|column| (column.field.value)(row)));
        xce_cli::print::bytes(headings.into_iter().chain(lines).collect::<String>())
    }
}
