//! Showing a run that has been fetched: as a closing message, a table, JSON or an HTML report.

use std::path::Path;

use anyhow::Context;
use xce_cli::table::Table;
use xce_cli::{CommandResult, GlobalOptions, format, print, status};
use xce_model::JobId;
use xce_model::job::{JobInfo, JobState};
use xce_model::json::ToJson;
use xce_model::text::printable;

use crate::failure::StepFailure;
use crate::summary::{RunSummary, StepStatus};
use crate::{follow, report};

/// Says how a run ended, and returns the exit status.
pub fn report_end(
    summary: &RunSummary,
    report: Option<&Path>,
    global: &GlobalOptions,
) -> CommandResult {
    print::note(summary);
    if global.json {
        let mut object = summary.flow.to_json();
        object["up_to_date"] = summary.up_to_date.into();
        object["restored"] = summary.restored.into();
        object["adopted"] = summary.adopted.into();
        if summary.flow.steps.is_empty() {
            for absent in ["id", "submitted_at", "ended_at"] {
                object[absent].take();
            }
        }
        print::object(&object)?;
    }
    if report.is_some() {
        write_report(summary, report, global)?;
    }
    Ok(status::of(summary.flow.counts().overall() == JobState::Done))
}

pub fn write_report(
    summary: &RunSummary,
    path: Option<&Path>,
    global: &GlobalOptions,
) -> anyhow::Result<()> {
    let failed = summary.flow.steps.iter().filter(|step| step.state == JobState::Failed);
    let failed: Vec<JobId> = failed.take(follow::FAILURES_IN_FULL).map(|step| step.id).collect();
    let mut failures = Vec::new();
    if !failed.is_empty() {
        let client = global.client()?;
        failures = failed
            .into_iter()
            .map(|id| StepFailure::fetch(&client, id))
            .collect::<Result<_, _>>()?;
    }
    let page = report::render(summary, &failures);
    match path {
        Some(path) => {
            std::fs::write(path, page).with_context(|| format!("cannot write {}", path.display()))
        }
        None => print::bytes(page),
    }
}

pub fn print_status(summary: &RunSummary, global: &GlobalOptions) -> anyhow::Result<()> {
    if global.json {
        return print::object(&summary.flow);
    }
    let cells = |step: &JobInfo| {
        let (status, time) = (StepStatus::of(step).name(), format::or_empty(format::elapsed(step)));
        [
            step.id.to_string(),
            printable(&step.name),
            status.into(),
            time,
            step.hosts.join(","),
            format::remarks(step),
        ]
    };
    let mut table = Table::new(["ID", "STEP", "STATE", "TIME", "HOST", "REMARKS"]);
    for step in summary.flow.steps.iter() {
        table.push(cells(step));
    }
    table.print()?;
    print::note(summary);
    Ok(())
}
