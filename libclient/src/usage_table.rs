//! A report of usage as a table, for a terminal or as CSV.

use xce_model::text::printable;

use crate::{Dimension, UsageRow};

/// The columns of a report by certain dimensions.
pub struct UsageTable {
    by: Vec<Dimension>,
    figures: &'static [Column],
}

impl UsageTable {
    pub fn new(by: &[Dimension]) -> Self {
        let by_job = by.contains(&Dimension::Job);
        let has_user = by_job || by.is_empty();
        let is_shown = |it: &Dimension| by.contains(it) || (has_user && *it == Dimension::User);
        Self {
            by: Dimension::ALL.into_iter().filter(is_shown).collect(),
            figures: &FIGURES[..FIGURES.len() - if by_job { 0 } else { FIGURES_OF_WASTE }],
        }
    }

    pub fn headings(&self) -> impl Iterator<Item = &'static str> {
        self.by.iter().map(|it| it.name()).chain(self.figures.iter().map(|(name, _)| *name))
    }

    /// A row's cells, rounded for reading.
    pub fn cells(&self, row: &UsageRow) -> Vec<String> {
        self.names(row)
            .chain(self.figures.iter().map(|(_, figure)| figure(row).rounded()))
            .collect()
    }

    /// The whole report, in which no name can become a spreadsheet's formula.
    pub fn csv(&self, rows: &[UsageRow]) -> String {
        let mut text = Vec::from_iter(self.headings()).join(",") + "\n";
        for row in rows {
            let names = self.names(row).map(|name| text_cell(&name));
            let figures = self.figures.iter().map(|(_, figure)| figure(row).exact());
            text += &(Vec::from_iter(names.chain(figures)).join(",") + "\n");
        }
        text
    }

    fn names(&self, row: &UsageRow) -> impl Iterator<Item = String> {
        self.by.iter().map(|&it| row.names[it as usize].as_ref().map(printable).unwrap_or_default())
    }
}

enum Figure {
    Count(u64),
    Amount(f64),
    Fraction(Option<f64>),
}

type Column = (&'static str, fn(&UsageRow) -> Figure);

const FIGURES: [Column; 13] = [
    ("attempts", |row| Figure::Count(row.totals.attempts)),
    ("cpu_hours", |row| Figure::Amount(row.cpu_hours())),
    ("gpu_hours", |row| Figure::Amount(row.gpu_hours())),
    ("cpu_efficiency", |row| Figure::Fraction(row.cpu_efficiency())),
    ("mem_efficiency", |row| Figure::Fraction(row.mem_efficiency())),
    ("gpu_efficiency", |row| Figure::Fraction(row.gpu_efficiency())),
    ("gpu_kwh", |row| Figure::Amount(row.gpu_kwh())),
    ("goodput", |row| Figure::Fraction(row.goodput()[0])),
    ("idle_cpu_hours", |row| Figure::Amount(row.idle_cpu_hours())),
    ("idle_gpu_hours", |row| Figure::Amount(row.idle_gpu_hours())),
    ("waiting", |row| Figure::Fraction(row.goodput()[1])),
    ("restarting", |row| Figure::Fraction(row.goodput()[2])),
    ("lost_work", |row| Figure::Fraction(row.goodput()[3])),
];
/// The last few figures are shown only for jobs.
const FIGURES_OF_WASTE: usize = 5;

impl Figure {
    fn exact(self) -> String {
        match self {
            Self::Count(count) => count.to_string(),
            Self::Amount(number) | Self::Fraction(Some(number)) => format!("{number:.6}"),
            Self::Fraction(None) => String::new(),
        }
    }

    fn rounded(self) -> String {
        match self {
            Self::Count(count) => count.to_string(),
            // Less than an hour gets enough digits to tell a few seconds from nothing.
            Self::Amount(hours) => {
                format!("{hours:.0$}", if hours > 0.0 && hours < 1.0 { 4 } else { 1 })
            }
            Self::Fraction(share) => share.map_or("-".into(), |it| format!("{:.0}%", it * 100.0)),
        }
    }
}

/// Quotes a CSV cell and keeps it from being a formula, by an apostrophe in front. Some
/// spreadsheets split cells at semicolons and ignore quotes, so the text after a semicolon gets the
/// same care as the start.
fn text_cell(text: &str) -> String {
    let defuse = |part: &str| {
        let start = part.trim_start_matches(|it: char| it.is_whitespace() || it == '"');
        let is_formula = start.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
        format!("{}{part}", if is_formula { "'" } else { "" })
    };
    let text = Vec::from_iter(text.split(';').map(defuse)).join(";");
    match text.contains([',', ';', '"']) {
        true => format!("\"{}\"", text.replace('"', "\"\"")),
        false => text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_text_becomes_a_formula_or_leaves_its_cell() {
        for (text, cell) in [
            ("ann-b", "ann-b"),
            ("=1+1", "'=1+1"),
            (" @SUM(A1)", "' @SUM(A1)"),
            ("a;-2", "\"a;'-2\""),
            ("a\",=1", "\"a\"\",=1\""),
        ] {
            assert_eq!(text_cell(text), cell);
        }
    }
}
