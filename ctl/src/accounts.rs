//! `xcectl accounts`.

use xce_cli::{Columns, CommandResult, GlobalOptions};
use xce_model::account::{Amounts, BudgetLeft, Measure};

pub fn list(columns: &Columns, global: &GlobalOptions) -> CommandResult {
    let headings = [
        "ACCOUNT",
        "SHARE",
        "USED",
        "STANDING",
        "HELD",
        "GUARANTEED",
        "MAX",
        "MAX_PER_USER",
        "BUDGET_LEFT",
    ];
    columns.list(global, &global.client()?.accounts().wait()?, headings, |account| {
        let (conf, standing) = (&account.conf, account.standing);
        // The full names of models would make the row too wide.
        let held =
            account.held.0.iter().filter(|(measure, _)| !matches!(measure, Measure::GpuModel(_)));
        [
            format!("{}{}", "  ".repeat(account.depth as usize), conf.name),
            format!("{} ({:.0}%)", conf.share(), standing.share * 100.0),
            format!("{:.0}%", standing.usage * 100.0),
            format!("{:.2}", standing.ratio()),
            Amounts(held.cloned().collect()).to_string(),
            conf.guaranteed.to_string(),
            conf.max.to_string(),
            conf.max_per_user.to_string(),
            account.budget_left.map(hours_left).unwrap_or_default(),
        ]
    })
}

fn hours_left(left: BudgetLeft) -> String {
    let kinds = [("cpu_hours", left.cpu_hours), ("gpu_hours", left.gpu_hours)];
    Vec::from_iter(kinds.into_iter().filter_map(|(name, hours)| Some(format!("{name}={}", hours?))))
        .join(",")
}
