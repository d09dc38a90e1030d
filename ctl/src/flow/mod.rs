//! `xcectl flow`: workflows that rerun only what has changed.
//!
//! A [`file`] is [`expand`]ed into a [`workflow`]. The [`plan`] compares that with the cache, and
//! what is left becomes a graph of [`jobs`], which the controller drives. This process can then
//! [`follow`] the run, or leave.

mod dot;
mod expand;
mod failure;
mod file;
mod follow;
mod jobs;
mod paths;
mod placeholders;
mod plan;
mod report;
mod run;
mod summary;
mod workflow;

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use anyhow::Context;
use clap::{Args, Subcommand};
use serde_json::json;
use xce_cache::{Retention, Store};
use xce_model::job::{JobInfo, JobState};
use xce_model::text::printable;
use xce_model::units::{Size, Span};
use xce_model::{Invalid, JobId, JobRef, invalid};
use xceclient::json::ToJson;

use self::failure::Failure;
use self::file::{Document, Source};
use self::paths::Folder;
use self::summary::{Fate, Summary};
use self::workflow::Workflow;
use crate::cli::{Global, examples};
use crate::table::Table;
use crate::{Outcome, print, status, words};

const CACHE_NAME: &str = ".xce-cache";

/// Runs workflows, and reruns only the steps whose command or inputs have changed
#[derive(Subcommand)]
#[command(after_help = examples!("flow run pipeline.toml", "flow status 12", "flow gc"))]
pub enum FlowCommand {
    /// Runs the steps that are not up to date; Ctrl-C cancels the run
    Run(run::Run),
    /// Prints the steps and their dependencies in Graphviz's DOT language
    #[command(after_help = examples!("flow graph pipeline.toml"))]
    Graph { file: PathBuf },
    /// Lists the steps of a run
    #[command(after_help = examples!("flow status 12", "flow status 12 --json"))]
    Status(RunId),
    /// Follows a run to its end; exits 0 only if every step is done
    #[command(after_help = examples!("flow wait 12"))]
    Wait(RunId),
    /// Cancels the steps of a run that have not ended
    #[command(after_help = examples!("flow cancel 12"))]
    Cancel(RunId),
    /// Writes a run's timeline and critical path as one HTML page
    #[command(after_help = examples!("flow report 12 -o run.html"))]
    Report {
        #[command(flatten)]
        run: RunId,
        /// The file to write [default: stdout]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Removes the cached results that later ones have replaced
    Gc(Gc),
}

#[derive(Args)]
pub struct RunId {
    /// The run's id, or that of any of its steps
    id: JobRef,
}

#[derive(Args)]
#[command(after_help = examples!("flow gc pipeline.toml", "flow gc --cache /scratch/cache --older-than 30d --max-size 500G"))]
pub struct Gc {
    /// The workflow whose cache to trim [default: the cache in this folder]
    file: Option<PathBuf>,
    /// The folder of cached results
    #[arg(long, value_name = "DIR")]
    cache: Option<PathBuf>,
    /// Also removes the results and logs that have not been used for this long; 0s removes all
    #[arg(long, value_name = "TIME")]
    older_than: Option<Span>,
    /// Also removes the least recently used copies of outputs, until the rest fit
    #[arg(long, value_name = "SIZE")]
    max_size: Option<Size>,
    /// Only says what it would remove
    #[arg(short = 'n', long)]
    dry_run: bool,
}

impl FlowCommand {
    pub fn execute(self, global: &Global) -> Outcome {
        let fetch = |run: &RunId| anyhow::Ok(global.client()?.flow(run.id.job)?);
        match self {
            Self::Run(run) => return run.execute(global),
            Self::Graph { file } => print::bytes(dot::render(&Workflow::load(&file, None)?))?,
            Self::Status(run) => print_status(&fetch(&run)?.into(), global)?,
            Self::Wait(run) => {
                let flow = follow::follow(&global.client()?, run.id.job, &AtomicBool::new(false))?;
                return conclude(&flow.into(), None, global);
            }
            Self::Cancel(run) => {
                let cancelled = follow::cancel(&global.client()?, &fetch(&run)?)?;
                print::note(format_args!("cancelled {}", words::counted(cancelled, "step")));
            }
            Self::Report { run, output } => {
                write_report(&fetch(&run)?.into(), output.as_deref(), global)?
            }
            Self::Gc(gc) => gc.execute(global)?,
        }
        Ok(status::SUCCESS)
    }
}

impl Gc {
    fn execute(self, global: &Global) -> anyhow::Result<()> {
        let document = self.file.as_deref().map(|file| Source::read(file)?.parse()).transpose()?;
        let folder = Folder::of(self.file.as_deref().unwrap_or(Path::new("")))?;
        let root = locate_cache(self.cache.as_deref(), &document.unwrap_or_default(), &folder)?;
        let store = Store::open(root.as_ref())?;
        anyhow::ensure!(
            store.exists(),
            "there is no cache at {root}; name the workflow, or pass --cache"
        );
        let Self { max_size, dry_run, .. } = self;
        let trimmed = store.trim(Retention {
            unused_for: self.older_than.map(|it| it.0),
            max_size,
            dry_run,
        })?;
        if global.json {
            return print::object(&json!({
                "results_removed": trimmed.results_removed,
                "results_kept": trimmed.results_kept,
                "bytes_freed": trimmed.freed.0,
                "bytes_kept": trimmed.kept.0,
            }));
        }
        let [removed, kept] =
            [trimmed.results_removed, trimmed.results_kept].map(|it| words::counted(it, "result"));
        let verb = if dry_run { "would remove" } else { "removed" };
        print::line(format_args!(
            "{verb} {removed} and {}, which leaves {kept} and {}",
            trimmed.freed, trimmed.kept
        ))
    }
}

/// `--cache`, or the file's `cache`, or the default; as an absolute path.
fn locate_cache(
    given: Option<&Path>,
    document: &Document,
    folder: &Folder,
) -> Result<String, Invalid> {
    let path = match (given, document.cache.as_ref().map_or(CACHE_NAME, |cache| &cache.text)) {
        (Some(given), _) => {
            std::path::absolute(given).map_err(|error| invalid!("--cache: {error}"))?
        }
        (None, written) => match written.strip_prefix("~/").zip(std::env::home_dir()) {
            Some((rest, home)) => home.join(rest),
            None => written.into(),
        },
    };
    Ok(folder.absolute(path.to_str().ok_or_else(|| invalid!("the cache's path is not UTF-8"))?))
}

/// Says how a run ended, and returns the exit status.
fn conclude(summary: &Summary, report: Option<&Path>, global: &Global) -> Outcome {
    print::note(summary);
    if global.json {
        let mut object = summary.flow.to_json();
        (object["up_to_date"], object["restored"]) =
            (summary.up_to_date.into(), summary.restored.into());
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

fn write_report(summary: &Summary, path: Option<&Path>, global: &Global) -> anyhow::Result<()> {
    let failed = summary.flow.steps.iter().filter(|step| step.state == JobState::Failed);
    let failed: Vec<JobId> = failed.take(follow::FAILURES_IN_FULL).map(|step| step.id).collect();
    let mut failures = Vec::new();
    if !failed.is_empty() {
        let client = global.client()?;
        failures =
            failed.into_iter().map(|id| Failure::fetch(&client, id)).collect::<Result<_, _>>()?;
    }
    let page = report::render(summary, &failures);
    match path {
        Some(path) => {
            std::fs::write(path, page).with_context(|| format!("cannot write {}", path.display()))
        }
        None => print::bytes(page),
    }
}

fn print_status(summary: &Summary, global: &Global) -> anyhow::Result<()> {
    if global.json {
        return print::object(&summary.flow);
    }
    let cells = |step: &JobInfo| {
        let (fate, time) = (Fate::of(step).name(), words::or_empty(words::elapsed(step)));
        [
            step.id.to_string(),
            printable(&step.name),
            fate.into(),
            time,
            step.hosts.join(","),
            words::remarks(step),
        ]
    };
    let mut table = Table::new(["ID", "STEP", "STATE", "TIME", "HOST", "REMARKS"]);
    summary.flow.steps.iter().for_each(|step| table.push(cells(step)));
    table.print()?;
    print::note(summary);
    Ok(())
}
