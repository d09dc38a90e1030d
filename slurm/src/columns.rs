//! The fields of listings, and the formats that choose among them.

use anyhow::{Context, Result};
use xce_model::text::printable;

use crate::flags::Flags;

const WIDEST: usize = 4096;

pub enum Value<R> {
    Of(fn(&R) -> String),
    /// XCE has nothing of the kind, so the field reads as Slurm's does when it is unset.
    Always(&'static str),
}

pub struct Field<R> {
    /// The field's names, with blanks between them.
    pub names: &'static str,
    /// The field's letter in a format, or a blank.
    pub letter: char,
    pub heading: &'static str,
    /// The width when a format gives none. A negative width aligns to the left.
    pub width: isize,
    pub value: Value<R>,
}

/// Makes a table of fields. Each has names, a letter, a heading, a width, and a closure or a text.
macro_rules! fields {
    ($row:ty; $($names:literal $letter:literal $heading:literal $width:literal $(|$it:ident| $value:expr)? $(=> $text:expr)?;)*) => {
        &[$($crate::columns::Field::<$row> {
            names: $names,
            letter: $letter,
            heading: $heading,
            width: $width,
            value: $($crate::columns::Value::Of(|$it| $value.to_string()))? $($crate::columns::Value::Always($text))?,
        },)*]
    };
}
pub(crate) use fields;

impl<R> Field<R> {
    pub fn name(&self) -> &'static str {
        self.names.split(' ').next().unwrap_or_default()
    }

    pub fn of(&self, row: &R) -> String {
        match self.value {
            Value::Of(value) => value(row),
            Value::Always(text) => text.into(),
        }
    }
}

/// The field with this name in any letter case, or else the first whose name starts so.
pub fn named<'a, R>(fields: &'a [Field<R>], name: &str) -> Result<&'a Field<R>> {
    let find = |length: Option<usize>| {
        let is_it = |known: &str| {
            known
                .get(..length.unwrap_or(known.len()))
                .is_some_and(|it| it.eq_ignore_ascii_case(name))
        };
        fields.iter().find(|field| field.names.split(' ').any(is_it))
    };
    let found = find(None).or_else(|| find(Some(name.len().max(1))));
    found.with_context(|| format!("the field {name:?} is not supported by XCE"))
}

pub fn lettered<R>(fields: &[Field<R>], letter: char) -> Result<&Field<R>> {
    let field = fields.iter().find(|field| field.letter == letter && letter != ' ');
    field.with_context(|| format!("the field %{letter} is not supported by XCE"))
}

pub struct Column<R: 'static> {
    /// The text that comes before the column.
    prefix: String,
    pub field: &'static Field<R>,
    /// The width that a value is cut or padded to, or 0 for none.
    width: usize,
    is_right_aligned: bool,
}

pub struct Format<R: 'static> {
    pub columns: Vec<Column<R>>,
    suffix: String,
    /// As in the commands for accounting, dashes underline the headings, and a plus marks a cut value.
    is_report: bool,
}

/// The alignment and width at the start of `[.][WIDTH]…`, and the rest.
fn size(text: &str) -> (bool, Option<usize>, &str) {
    let sized = text.strip_prefix('.').unwrap_or(text);
    let rest = sized.trim_start_matches(|character: char| character.is_ascii_digit());
    let width =
        sized[..sized.len() - rest.len()].parse().ok().map(|width: usize| width.min(WIDEST));
    (text.starts_with('.'), width, rest)
}

impl<R> Format<R> {
    /// The format of `--Format` or `--format`, or else the default, which is one of letters.
    pub fn chosen(fields: &'static [Field<R>], flags: &Flags, default: &str) -> Result<Self> {
        match (flags.bytes("format"), flags.bytes("Format")) {
            (Some(letters), _) => Self::of_letters(fields, &letters.to_string()),
            (None, Some(names)) => Self::of_names(fields, &names.to_string()),
            (None, None) => Self::of_letters(fields, default),
        }
    }

    /// Parses a format of letters, such as `%.18i %9P|%j`.
    fn of_letters(fields: &'static [Field<R>], mut text: &str) -> Result<Self> {
        if text.eq_ignore_ascii_case("%all") {
            let letters =
                ('a'..='z').chain('A'..='Z').filter(|&letter| lettered(fields, letter).is_ok());
            return Self::of_letters(
                fields,
                &Vec::from_iter(letters.map(|letter| format!("%{letter}"))).join("|"),
            );
        }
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
        Ok(Self { columns, suffix: prefix + text, is_report: false })
    }

    /// Parses a format of names, such as `JobID:.10,Name:20|`. Text after a width is printed after
    /// the field.
    fn of_names(fields: &'static [Field<R>], text: &str) -> Result<Self> {
        if text.eq_ignore_ascii_case("all") {
            return Self::of_letters(fields, "%all");
        }
        let (mut columns, mut suffix) = (Vec::new(), "");
        for item in text.split(',').filter(|item| !item.is_empty()) {
            let (name, sizing) = item.split_once(':').unzip();
            let field = named(fields, name.unwrap_or(item).trim())?;
            let (is_right_aligned, width, rest) = size(sizing.unwrap_or(""));
            let width = sizing.map_or(field.width.unsigned_abs(), |_| width.unwrap_or(0));
            columns.push(Column { prefix: suffix.into(), field, width, is_right_aligned });
            suffix = rest;
        }
        Ok(Self { columns, suffix: suffix.into(), is_report: false })
    }

    /// Parses a list such as `JobID,State%20`, for a command that has `--parsable` and `--parsable2`.
    pub fn report(fields: &'static [Field<R>], flags: &Flags, list: &str) -> Result<Self> {
        let is_parsable = flags.has_any(&["parsable", "parsable2"]);
        let delimiter = flags.bytes("delimiter").map_or("|".into(), ToString::to_string);
        let separator = if is_parsable { delimiter } else { " ".into() };
        let mut columns = Vec::new();
        for item in list.split([',', ' ']).filter(|item| !item.is_empty()) {
            let (name, width) = item.split_once('%').unwrap_or((item, ""));
            let is_all = name.eq_ignore_ascii_case("all");
            for field in if is_all { fields } else { std::slice::from_ref(named(fields, name)?) } {
                let width = width.parse::<i16>().map_or(field.width, isize::from);
                let prefix = if columns.is_empty() { String::new() } else { separator.clone() };
                let (is_right_aligned, width) =
                    (width > 0, if is_parsable { 0 } else { width.unsigned_abs() });
                columns.push(Column { prefix, field, width, is_right_aligned });
            }
        }
        let suffix = if flags.has("parsable2") { String::new() } else { separator };
        Ok(Self { columns, suffix, is_report: !is_parsable })
    }

    /// Adds one line. `cell` gives each column's text, in which control characters are made harmless.
    fn add_line(&self, text: &mut String, marks_cuts: bool, cell: impl Fn(&Column<R>) -> String) {
        for column in &self.columns {
            let (mut value, width) = (printable(cell(column)), column.width);
            if let Some((end, _)) = value.char_indices().nth(width).filter(|_| width > 0) {
                value.truncate(end);
                if marks_cuts {
                    value.pop();
                    value.push('+');
                }
            }
            let padding = std::iter::repeat_n(' ', width.saturating_sub(value.chars().count()));
            text.push_str(&column.prefix);
            match column.is_right_aligned {
                true => text.extend(padding.chain(value.chars())),
                false => text.extend(value.chars().chain(padding)),
            }
        }
        text.push_str(&self.suffix);
        text.push('\n');
    }

    pub fn print_headings(&self, flags: &Flags) -> Result<()> {
        let mut text = String::new();
        if !flags.has("noheader") {
            self.add_line(&mut text, false, |column| column.field.heading.into());
            if self.is_report {
                self.add_line(&mut text, false, |column| format!("{:-<1$}", "", column.width));
            }
        }
        xce_cli::print::bytes(text)
    }

    pub fn print_rows(&self, rows: &[R]) -> Result<()> {
        let mut text = String::new();
        for row in rows {
            self.add_line(&mut text, self.is_report, |column| column.field.of(row));
        }
        xce_cli::print::bytes(text)
    }

    pub fn print(&self, flags: &Flags, rows: &[R]) -> Result<()> {
        self.print_headings(flags)?;
        self.print_rows(rows)
    }
}
