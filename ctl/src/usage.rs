//! `xcectl usage`.

use clap::Args;
use xce_cli::{CommandResult, GlobalOptions, examples, print, status, table};
use xce_model::{Timestamp, invalid};
use xceclient::{Dimension, PastTime, UsageTable};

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
        let report = UsageTable::new(&self.by);
        if self.csv {
            return print::bytes(report.csv(&rows)).map(|()| status::SUCCESS);
        }
        let headings = Vec::from_iter(report.headings().map(str::to_uppercase));
        table::list(global, &rows, headings.iter().map(String::as_str), |row| report.cells(row))
    }
}
