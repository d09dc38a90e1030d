//! Sample sheets: CSV and TSV files, as people and spreadsheets save them.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::rc::Rc;

use xce_model::limits::STEPS_PER_FLOW;
use xce_model::{Invalid, invalid};

use super::placeholders::Value;

const SEPARATORS: [u8; 4] = *b"\t,;|";
/// What a spreadsheet saves for a formula that has failed.
const ERRORS: [&str; 7] = ["#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"];
/// How many rows may stand above the header.
const HEADER_SEARCH: usize = 100;
/// A line that is added to the text. It is a row of its own unless a quote is still open.
const END_MARK: &str = "\0";

pub struct Sheet {
    /// The names of the first column and of those that the workflow uses.
    pub columns: Vec<Rc<str>>,
    /// The names of the other columns.
    pub unused: Vec<String>,
    pub rows: Vec<Row>,
}

pub struct Row {
    pub line: u64,
    pub cells: Vec<Value>,
}

type Cells = (u64, Vec<String>);

impl Sheet {
    /// `wanted` are the names that the workflow uses. They tell the header from a title above it,
    /// and the separator from other punctuation.
    pub fn parse(name: &str, bytes: &[u8], wanted: &BTreeSet<String>) -> Result<Self, Invalid> {
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        if text.contains('\0') {
            return Err(invalid!("{name} is not a text file; save the sheet as CSV"));
        }
        let text = text.replace("\r\n", "\n").replace('\r', "\n") + "\n" + END_MARK;
        let (separator, header_at) =
            find_header(&text, wanted).ok_or_else(|| invalid!("{name} is empty"))?;
        let mut records = records(&text, separator).skip(header_at);
        let (mut last_line, header) = records.next().unwrap_or_default();
        let header = Vec::from_iter(header.iter().map(|cell| column_name(cell)));
        let width = header.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        let first = header.iter().position(|name| !name.is_empty());
        let (kept, unused): (Vec<_>, Vec<_>) =
            (0..width).partition(|&at| Some(at) == first || wanted.contains(&header[at]));
        let mut seen = BTreeSet::new();
        if let Some(&twice) = kept.iter().find(|&&at| !seen.insert(&header[at])) {
            return Err(invalid!("{name} has two columns named {}", header[twice]));
        }

        let (mut rows, mut is_closed) = (Vec::new(), false);
        for (line, cells) in records {
            let mut filled = cells.iter().filter(|cell| !cell.is_empty());
            let (lead, is_alone) = (filled.next().map_or("", |it| it), filled.next().is_none());
            // A sequencer's sheet has further sections, such as [Settings].
            is_closed = lead == END_MARK || (is_alone && width > 1 && is_section(lead));
            if is_closed {
                break;
            }
            last_line = line;
            let is_header = || {
                kept.iter().all(|&at| cells.get(at).is_some_and(|it| column_name(it) == header[at]))
            };
            let comment = cells[0].strip_prefix('#').filter(|_| !ERRORS.contains(&&*cells[0]));
            if comment.is_some_and(|it| it.starts_with(|it: char| it.is_ascii_digit())) {
                return Err(invalid!(
                    "{name}:{line}: {} may be a name or a comment; drop the #, or put a blank after it",
                    cells[0]
                ));
            }
            if lead.is_empty() || comment.is_some() || (kept.len() > 1 && is_header()) {
                continue;
            }
            if cells.iter().skip(header.len()).any(|cell| !cell.is_empty()) {
                return Err(invalid!(
                    "{name}:{line}: this row has more cells than the header; put a value that holds `{}` in quotes",
                    char::from(separator).escape_default()
                ));
            }
            if rows.len() == STEPS_PER_FLOW {
                return Err(invalid!("{name} may have at most {STEPS_PER_FLOW} rows"));
            }
            let value = |&at: &usize| match cells.get(at).map(String::as_str) {
                None => {
                    Value::Unusable(format!("{name}:{line} has fewer cells than the header").into())
                }
                Some(cell) if cell.contains(char::REPLACEMENT_CHARACTER) => Value::Unusable(
                    format!("{name}:{line} is not UTF-8; save the sheet as CSV UTF-8").into(),
                ),
                Some(cell) if ERRORS.contains(&cell) => {
                    Value::Unusable(format!("{name}:{line} has the error {cell}").into())
                }
                Some(cell) => Value::Text(cell.into()),
            };
            rows.push(Row { line, cells: kept.iter().map(value).collect() });
        }
        if !is_closed {
            return Err(invalid!("{name}:{last_line}: a quote is never closed"));
        }
        if rows.is_empty() {
            return Err(invalid!("{name} has no rows below its header"));
        }
        Ok(Self {
            columns: kept.iter().map(|&at| header[at].as_str().into()).collect(),
            unused: unused.into_iter().map(|at| header[at].clone()).collect(),
            rows,
        })
    }
}

fn is_section(cell: &str) -> bool {
    cell.starts_with('[') && cell.ends_with(']')
}

fn records(text: &str, separator: u8) -> impl Iterator<Item = Cells> {
    let mut reader = csv::ReaderBuilder::new();
    let reader = reader.has_headers(false).flexible(true).delimiter(separator);
    // Records of any length are allowed and the text is UTF-8, so reading cannot fail.
    reader.from_reader(text.as_bytes()).into_records().flatten().map(|record| {
        (record.position().map_or(0, csv::Position::line), record.iter().map(tidy).collect())
    })
}

/// A cell without the blanks around it, and without quotes that a blank hid from the reader.
fn tidy(cell: &str) -> String {
    let is_blank = |it: char| it.is_whitespace() || matches!(it, '\u{200b}' | '\u{feff}');
    let trimmed = cell.trim_matches(is_blank);
    let unquoted = trimmed.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    unquoted.filter(|_| cell.starts_with(is_blank)).unwrap_or(trimmed).into()
}

/// The separator and the row that give the most wanted names, and then the most cells.
fn find_header(text: &str, wanted: &BTreeSet<String>) -> Option<(u8, usize)> {
    let candidates = SEPARATORS.into_iter().enumerate().flat_map(|(rank, separator)| {
        records(text, separator).take(HEADER_SEARCH).enumerate().map(
            move |(position, (_, cells))| {
                let names =
                    cells.iter().map(|cell| column_name(cell)).filter(|name| !name.is_empty());
                let names = BTreeSet::from_iter(names);
                // Without a wanted name to go by, a wide row further down is more likely a mistake.
                let (matches, width) = (names.intersection(wanted).count(), names.len());
                let width = if matches == 0 { width.min(2) } else { width };
                (matches, width, Reverse(position), Reverse(rank), separator)
            },
        )
    });
    let (_, width, Reverse(position), _, separator) = candidates.max()?;
    (width > 0).then_some((separator, position))
}

/// The placeholder's name for a header such as `Sample ID`.
fn column_name(header: &str) -> String {
    let words =
        header.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|it| !it.is_empty());
    Vec::from_iter(words).join("_").to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: impl AsRef<[u8]>) -> Result<String, String> {
        let wanted = ["sample_id".into(), "reads".into()].into();
        let sheet = Sheet::parse("s.csv", bytes.as_ref(), &wanted).map_err(|why| why.0)?;
        let cell = |row: &Row, name: &str| match &row.cells
            [sheet.columns.iter().position(|it| **it == *name).unwrap()]
        {
            Value::Text(text) => Ok(text.to_string()),
            other => Err(format!("{other:?}")),
        };
        sheet
            .rows
            .iter()
            .map(|row| Ok(format!("{}={} ", cell(row, "sample_id")?, cell(row, "reads")?)))
            .collect()
    }

    #[test]
    fn a_sheet_reads_the_same_however_it_was_saved() {
        let clean = "sample_id,reads\n007,a.fq\nNA,b c.fq\n";
        let utf16 = "\u{feff}sample_id\treads\r\n007\ta.fq\r\nNA\tb c.fq".encode_utf16();
        let variants: [Vec<u8>; _] = [
            clean.into(),
            format!("\u{feff}{}", clean.replace('\n', "\r\n")).into(),
            clean.replace('\n', "\r").into(),
            format!("sep=;\n{}", clean.replace(',', ";")).into(),
            utf16.flat_map(u16::to_le_bytes).collect(),
            "Run 7, May, lab 2,,\n,,,\n,Sample ID,READS ,\n,\"007\",a.fq,\n,,,\n,NA\u{a0}, \"b c.fq\",\n\n".into(),
            "#Sample-ID\tnote\treads\n007\t\"x,\ny\"\ta.fq\n#old\t\tz.fq\nNA\t1;2;3;4\tb c.fq".into(),
            b"reads,sample_id,who\na.fq,007,Ren\xe9\nreads,sample_id,who\nb c.fq,NA".into(),
            format!("[Header]\nDate,1,2,3\n[Data]\n{clean}[Cloud],\nx,y\n").into(),
        ];
        for variant in variants {
            assert_eq!(
                read(&variant).as_deref(),
                Ok("007=a.fq NA=b c.fq "),
                "{}",
                variant.escape_ascii()
            );
        }
    }

    #[test]
    fn a_sheet_that_could_be_misread_is_refused() {
        for (text, message) in [
            (&b"sample_id,reads\na,\"x\nb,y\n"[..], "s.csv:2: a quote is never closed"),
            (b"sample_id,reads\na,x\nb,y,z\n", "s.csv:3: this row has more cells"),
            (b"sample_id,reads\na,x\nb\ty\n", "s.csv:3 has fewer cells"),
            (b"sample_id,reads\nRen\xe9,x\n", "s.csv:2 is not UTF-8"),
            (b"sample_id,reads,Reads\na,x,y\n", "two columns named reads"),
            (b"sample_id,reads\na,x\n#REF!,y\n", "s.csv:3 has the error #REF!"),
            (b"sample_id,reads\na,x\n#2,y\n", "s.csv:3: #2 may be a name or a comment"),
            (b"sample_id,reads\n,\n", "no rows"),
            (b"PK\x03\x04\x14\0", "save the sheet as CSV"),
            (b"\n", "is empty"),
        ] {
            let refusal = read(text).unwrap_err();
            assert!(refusal.contains(message), "{refusal}");
        }
    }
}
