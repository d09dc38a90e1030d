//! `xcectl usage`.

use clap::Args;
use xce_cli::format::or_empty;
use xce_cli::{CommandResult, GlobalOptions, examples, print, status, table};
use xce_model::text::printable;
use xce_model::{Timestamp, invalid};
use xceclient::{Dimension, PastTime, UsageRow};

#[derive(Args)]
#[command(after_help = examples!(
    "usage",
    "usage --by group,queue --since 7d",
    "usage --by job --since 1d",
    "usage --by user --since 2030-01-01 --until 2030-02-01 --csv",
))]
pub struct Usage {
    /// What a row is for: any of user, group, queue, account, day and job
    #[arg(long, value_name = "WHAT", value_delimiter = ',', default_value = "user")]
    by: Vec<Dimension>,
    /// The start of the period: a date, a time, or how long ago [default: 30d]
    #[arg(long, value_name = "WHEN")]
    since: Option<PastTime>,
    /// Its end, which is not part of it [default: now]
    #[arg(long, value_name = "WHEN")]
    until: Option<PastTime>,
    /// Prints CSV, in which no name can become a spreadsheet's formula
    #[arg(long)]
    csv: bool,
}

impl Usage {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let since = self.since.unwrap_or_else(PastTime::month_ago).0;
        let until = self.until.map(|until| until.0);
        if since >= until.unwrap_or_else(Timestamp::now) {
            Err(invalid!("--since must be before the end of the period"))?;
        }
        if self.csv && global.json {
            Err(invalid!("--csv cannot go with --json"))?;
        }
        let rows = global.client()?.usage_by(&self.by, since, until.unwrap_or(Timestamp::NEVER))?;
        let by_job = self.by.contains(&Dimension::Job);
        let is_shown = |it: &Dimension| self.by.contains(it) || (by_job && *it == Dimension::User);
        let by = Vec::from_iter(Dimension::ALL.into_iter().filter(is_shown));
        let figures = &FIGURES[..FIGURES.len() - if by_job { 0 } else { FIGURES_OF_WASTE }];
        let headings = by.iter().map(|it| it.name()).chain(figures.iter().map(|(name, _)| *name));
        let names = |row: &UsageRow| {
            Vec::from_iter(
                by.iter().map(|&it| or_empty(row.names[it as usize].as_ref().map(printable))),
            )
        };
        if self.csv {
            let mut text = Vec::from_iter(headings).join(",") + "\n";
            for row in &rows {
                let names = names(row).into_iter().map(|name| text_cell(&name));
                text += &(Vec::from_iter(
                    names.chain(figures.iter().map(|(_, figure)| figure(row).exact())),
                )
                .join(",")
                    + "\n");
            }
            return print::bytes(text).map(|()| status::SUCCESS);
        }
        let headings = Vec::from_iter(headings.map(str::to_uppercase));
        table::list(global, &rows, headings.iter().map(String::as_str), |row| {
            Vec::from_iter(
                names(row)
                    .into_iter()
                    .chain(figures.iter().map(|(_, figure)| figure(row).rounded())),
            )
        })
    }
}

enum Figure {
    Count(u64),
    Amount(f64),
    Fraction(Option<f64>),
}

type Column = (&'static str, fn(&UsageRow) -> Figure);

const FIGURES: [Column; 9] = [
    ("attempts", |row| Figure::Count(row.totals.attempts)),
    ("cpu_hours", |row| Figure::Amount(row.cpu_hours())),
    ("gpu_hours", |row| Figure::Amount(row.gpu_hours())),
    ("cpu_efficiency", |row| Figure::Fraction(row.cpu_efficiency())),
    ("mem_efficiency", |row| Figure::Fraction(row.mem_efficiency())),
    ("gpu_efficiency", |row| Figure::Fraction(row.gpu_efficiency())),
    ("gpu_kwh", |row| Figure::Amount(row.gpu_kwh())),
    ("idle_cpu_hours", |row| Figure::Amount(row.idle_cpu_hours())),
    ("idle_gpu_hours", |row| Figure::Amount(row.idle_gpu_hours())),
];
/// The last few figures are shown only for jobs.
const FIGURES_OF_WASTE: usize = 2;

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
