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
    "usage --by user --since 2030-01-01 --until 2030-02-01 --csv",
))]
pub struct Usage {
    /// What a row is for: any of user, group, queue and account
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
        let until = self.until.map_or_else(Timestamp::now, |until| until.0);
        if since >= until {
            Err(invalid!("--since must be before the end of the period"))?;
        }
        if self.csv && global.json {
            Err(invalid!("--csv cannot go with --json"))?;
        }
        let rows = global.client()?.usage_by(&self.by, since, until)?;
        let by = Vec::from_iter(Dimension::ALL.into_iter().filter(|it| self.by.contains(it)));
        match by.len() {
            _ if self.csv => print::bytes(csv(&by, &rows)).map(|()| status::SUCCESS),
            1 => list::<8>(global, &by, &rows),
            2 => list::<9>(global, &by, &rows),
            3 => list::<10>(global, &by, &rows),
            _ => list::<11>(global, &by, &rows),
        }
    }
}

fn names<'a>(by: &'a [Dimension], row: &'a UsageRow) -> impl Iterator<Item = String> + 'a {
    by.iter().map(|&dimension| or_empty(row.names[dimension as usize].as_ref().map(printable)))
}

fn list<const COLUMNS: usize>(
    global: &GlobalOptions,
    by: &[Dimension],
    rows: &[UsageRow],
) -> CommandResult {
    fn cells<const COLUMNS: usize>(mut texts: impl Iterator<Item = String>) -> [String; COLUMNS] {
        std::array::from_fn(|_| texts.next().unwrap_or_default())
    }
    let figures = [
        "ATTEMPTS",
        "CPU_HOURS",
        "GPU_HOURS",
        "CPU_EFFICIENCY",
        "MEM_EFFICIENCY",
        "GPU_EFFICIENCY",
        "GPU_KWH",
    ];
    let headings =
        cells::<COLUMNS>(by.iter().map(|it| it.name()).chain(figures).map(str::to_uppercase));
    let percent = |share: Option<f64>| share.map_or("-".into(), |it| format!("{:.0}%", it * 100.0));
    // Less than an hour gets enough digits to tell a few seconds from nothing.
    let hours = |hours: f64| format!("{hours:.0$}", if hours > 0.0 && hours < 1.0 { 4 } else { 1 });
    table::list(global, rows, headings.each_ref().map(String::as_str), |row| {
        cells(names(by, row).chain([
            row.totals.attempts.to_string(),
            hours(row.cpu_hours()),
            hours(row.gpu_hours()),
            percent(row.cpu_efficiency()),
            percent(row.mem_efficiency()),
            percent(row.gpu_efficiency()),
            hours(row.gpu_kwh()),
        ]))
    })
}

fn csv(by: &[Dimension], rows: &[UsageRow]) -> String {
    let figures = [
        "attempts",
        "cpu_hours",
        "gpu_hours",
        "cpu_efficiency",
        "mem_efficiency",
        "gpu_efficiency",
        "gpu_kwh",
    ];
    let mut text = Vec::from_iter(by.iter().map(|it| it.name()).chain(figures)).join(",") + "\n";
    for row in rows {
        let figures = [
            Some(row.cpu_hours()),
            Some(row.gpu_hours()),
            row.cpu_efficiency(),
            row.mem_efficiency(),
            row.gpu_efficiency(),
            Some(row.gpu_kwh()),
        ];
        let figures = figures.map(|figure| or_empty(figure.map(|it| format!("{it:.6}"))));
        let cells =
            names(by, row).map(|name| text_cell(&name)).chain([row.totals.attempts.to_string()]);
        text += &(Vec::from_iter(cells.chain(figures)).join(",") + "\n");
    }
    text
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
