//! `xcectl flow`: workflows that rerun only what has changed.
//!
//! A file in the workflow [`language`] and its parameters make a [`project`], which is [`expand`]ed
//! into a [`workflow`]. The [`plan`] compares the workflow with the cache, and the steps that are
//! left become the [`job_graph`] of a [`stage`], which the controller drives. This process can then
//! [`follow`] the run, or leave.

mod display;
mod dot;
mod expand;
mod failure;
mod follow;
mod job_graph;
mod language;
mod other_runs;
mod paths;
mod plan;
mod project;
mod report;
mod run;
mod shell;
mod stage;
mod step;
mod summary;
mod workflow;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use clap::{Args, Subcommand};
use serde_json::json;
use xce_cache::{Retention, Store};
use xce_cli::{CommandResult, GlobalOptions, examples, format, print, status};
use xce_model::JobRef;
use xce_model::units::{Size, Span};

use self::display::{print_status, report_end, write_report};
use self::language::source::SourceFile;
use self::paths::WorkflowFolder;
use self::project::{Project, locate_cache};
use self::workflow::Workflow;

/// Runs workflows, and reruns only the steps whose command or inputs have changed
#[derive(Subcommand)]
#[command(after_help = examples!("flow run pipeline.toml", "flow status 12", "flow gc"))]
pub enum FlowCommand {
    /// Runs the steps that are not up to date; Ctrl-C cancels the run
    Run(run::RunCommand),
    /// Prints the steps and their dependencies in Graphviz's DOT language
    #[command(after_help = examples!("flow graph pipeline.toml"))]
    Graph {
        file: PathBuf,
        /// Gives a parameter a value; may be repeated
        #[arg(long, value_name = "NAME=VALUE")]
        set: Vec<String>,
    },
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
    /// Submits the next stage of the run whose planner this is
    #[command(hide = true, after_help = examples!("flow continue CACHE REQUEST"))]
    Continue { cache: PathBuf, request: PathBuf },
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
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let fetch = |run: &RunId| anyhow::Ok(global.client()?.flow(run.id.job)?);
        match self {
            Self::Run(run) => return run.execute(global),
            Self::Graph { file, set } => {
                let project = Project::new(SourceFile::read(&file)?, None, &set)?;
                print::bytes(dot::render(&Workflow::new(&project, &HashSet::new())?))?;
            }
            Self::Continue { cache, request } => stage::continue_run(&cache, &request, global)?,
            Self::Status(run) => print_status(&fetch(&run)?.into(), global)?,
            Self::Wait(run) => {
                let flow = follow::follow(&global.client()?, run.id.job, &AtomicBool::new(false))?;
                return report_end(&flow.into(), None, global);
            }
            Self::Cancel(run) => {
                let cancelled = follow::cancel(&global.client()?, run.id.job)?;
                print::note(format_args!("cancelled {}", format::counted(cancelled, "step")));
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
    fn execute(self, global: &GlobalOptions) -> anyhow::Result<()> {
        let document =
            self.file.as_deref().map(|file| SourceFile::read(file)?.parse()).transpose()?;
        let folder = WorkflowFolder::of(self.file.as_deref().unwrap_or(Path::new("")))?;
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
            [trimmed.results_removed, trimmed.results_kept].map(|it| format::counted(it, "result"));
        let verb = if dry_run { "would remove" } else { "removed" };
        print::line(format_args!(
            "{verb} {removed} and {}, which leaves {kept} and {}",
            trimmed.freed, trimmed.kept
        ))
    }
}
