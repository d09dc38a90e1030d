//! `xcectl flow run`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::Args;
use rustix::fs::{Access, access};
use serde_json::json;
use xce_cache::Store;
use xce_cli::format::counted;
use xce_cli::table::Table;
use xce_cli::{CommandResult, GlobalOptions, examples, print, status};
use xce_model::job::{FlowId, Options, parse_option};
use xce_model::{Invalid, invalid};
use xceclient::Flow;

use crate::display::report_end;
use crate::follow;
use crate::language::source::SourceFile;
use crate::plan::{EarlierSteps, Planner, RunOptions, RunPlan, StepAction};
use crate::project::Project;
use crate::stage::{Planned, Stage};
use crate::summary::RunSummary;
use crate::workflow::Workflow;

#[derive(Args)]
#[command(after_help = examples!(
    "flow run pipeline.toml",
    "flow run pipeline.toml --dry-run",
    "flow run pipeline.toml bam/a.bam --set samples=pilot.csv",
    "flow run pipeline.toml --force align --report run.html",
    "flow run pipeline.toml --keep-going --detach",
))]
pub struct RunCommand {
    /// The workflow
    file: PathBuf,
    /// Runs only what these steps or files need [default: everything]
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    /// Gives a parameter a value; may be repeated
    #[arg(long, value_name = "NAME=VALUE")]
    set: Vec<String>,
    /// Takes outputs that exist already for their steps' results, instead of running the steps
    #[arg(long)]
    adopt: bool,
    /// Runs nothing; says what would run, and why
    #[arg(short = 'n', long, conflicts_with_all = ["detach", "report"])]
    dry_run: bool,
    /// After a failure, goes on with the steps that do not depend on it
    #[arg(short, long)]
    keep_going: bool,
    /// Runs this step even if it is up to date; may be repeated
    #[arg(long, value_name = "STEP")]
    force: Vec<String>,
    /// Prints the run's id and leaves; the run goes on
    #[arg(long)]
    detach: bool,
    /// Removes each output that other steps read once they are done, and caches no copy of it
    #[arg(long)]
    drop_intermediates: bool,
    /// Sends one message about the whole run at these of start, end and fail
    #[arg(long, value_name = "EVENTS")]
    notify: Option<String>,
    /// Who gets the mail; alone, it means --notify end [default: you]
    #[arg(long, value_name = "ADDRESSES")]
    notify_to: Option<String>,
    /// Writes a timeline of the run to this HTML file
    #[arg(long, value_name = "FILE", conflicts_with = "detach")]
    report: Option<PathBuf>,
    /// The folder of cached results [default: .xce-cache beside the workflow]
    #[arg(long, value_name = "DIR")]
    cache: Option<PathBuf>,
}

impl RunCommand {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let project =
            Project::new(SourceFile::read(&self.file)?, self.cache.as_deref(), &self.set)?;
        if let Some(report) = &self.report {
            check_report(report, &Workflow::new(&project, &Default::default())?)?;
        }
        let mut job_options = Options::default();
        for (name, value) in [("notify", &self.notify), ("notify-to", &self.notify_to)] {
            if let Some(value) = value {
                job_options.set(parse_option(name, Some(value.as_bytes()))?);
            }
        }
        let Self { targets, force, keep_going, drop_intermediates, adopt, .. } = self;
        let cwd = std::env::current_dir().unwrap_or_default().to_string_lossy().into();
        let options =
            RunOptions { targets, cwd, force, keep_going, drop_intermediates, adopt, job_options };
        if self.dry_run {
            let (store, earlier) = (&Store::open(project.cache.as_ref())?, &EarlierSteps::new());
            let planner =
                Planner { project: &project, store, options: &options, earlier, notify: None };
            return print_plan(&planner.plan()?, global);
        }

        let (stage, interrupted) =
            (Stage::first(&project, &self.set, options, global)?, Arc::new(AtomicBool::new(false)));
        let Planned { plan, submitted, is_provisional } = stage.submit(|| {
            if !self.detach {
                signal_hook::flag::register_conditional_default(libc::SIGINT, interrupted.clone())?;
                signal_hook::flag::register(libc::SIGINT, interrupted.clone())?;
            }
            Ok(())
        })?;
        let count = |like| if is_provisional { 0 } else { plan.count(like) };
        let summary = |flow| RunSummary {
            flow,
            up_to_date: count(|action| *action == StepAction::UpToDate),
            restored: count(|action| matches!(action, StepAction::Restore(_))),
            adopted: count(|action| *action == StepAction::Adopt),
        };
        let Some((steps, submitted)) = submitted else {
            let nothing = Flow {
                id: FlowId::default(),
                name: project.name.as_str().into(),
                steps: Vec::new(),
            };
            return report_end(&summary(nothing), self.report.as_deref(), global);
        };
        let (client, id) = (stage.client()?, submitted.ids[0]);
        if self.detach {
            if global.json { print::object(&submitted) } else { print::line(id) }?;
            return Ok(status::SUCCESS);
        }
        print::note(format_args!(
            "{} is run {id}, with {}",
            project.name,
            counted(steps as u64, "step")
        ));
        let flow = follow::follow(&client, id, &interrupted)
            .map_err(|error| error.context(format!("run {id} goes on, but cannot be followed")))?;
        match report_end(&summary(flow), self.report.as_deref(), global)? {
            status::FAILURE if interrupted.load(Ordering::Relaxed) => {
                Ok(status::for_signal(libc::SIGINT))
            }
            status => Ok(status),
        }
    }
}

/// Fails now if the report could not be written after the run, which may make its folder.
fn check_report(report: &Path, workflow: &Workflow) -> Result<(), Invalid> {
    let refuse =
        |why: std::io::Error| invalid!("--report: cannot write {}: {why}", report.display());
    let path = std::path::absolute(report).map_err(refuse)?;
    let folder = path.parent().unwrap_or(&path);
    let mut outputs = workflow.steps.iter().flat_map(|step| &step.outputs);
    let allowed = match path.metadata() {
        Ok(found) if found.is_dir() => Err(rustix::io::Errno::ISDIR),
        Ok(_) => access(&path, Access::WRITE_OK),
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => return Err(refuse(error)),
        Err(_)
            if !folder.exists()
                && outputs.any(|it| workflow.folder.join(&it.path).starts_with(folder)) =>
        {
            Ok(())
        }
        Err(_) => access(folder, Access::WRITE_OK),
    };
    allowed.map_err(|errno| refuse(errno.into()))
}

fn print_plan(plan: &RunPlan, global: &GlobalOptions) -> CommandResult {
    let workflow = &plan.workflow;
    let explained = |&step: &usize| {
        let (action, reason) = plan.actions[step].explained()?;
        Some([workflow.steps[step].name.clone(), action.into(), reason.into()])
    };
    let mut rows = Vec::from_iter(workflow.order.iter().filter_map(explained));
    let steps = rows.len();
    for (&origin, readers) in &plan.drops {
        let when = if readers.is_empty() {
            ""
        } else {
            " once it has been read, unless a result links to it"
        };
        let reason = format!("its output {} is removed{when}", workflow.output(origin).path);
        rows.push([workflow.steps[origin.step].name.clone(), "drop".into(), reason]);
    }
    if global.json {
        let row = |[step, action, reason]: [String; 3]| json!({ "step": step, "action": action, "reason": reason });
        print::array(&Vec::from_iter(rows.into_iter().map(row)))?;
        return Ok(status::SUCCESS);
    }
    rows.retain(|[_, action, _]| action != "skip");
    if !rows.is_empty() {
        let mut table = Table::new(["STEP", "ACTION", "WHY"]);
        for row in rows {
            table.push(row);
        }
        table.print()?;
    }
    let up_to_date = plan.count(|action| *action == StepAction::UpToDate);
    print::note(format_args!("{up_to_date} of {steps} steps are up to date"));
    Ok(status::SUCCESS)
}
