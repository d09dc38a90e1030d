//! `xcectl flow run`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::Args;
use rustix::fs::{Access, access};
use serde_json::json;
use xce_cli::format::counted;
use xce_cli::table::Table;
use xce_cli::{CommandResult, GlobalOptions, examples, print, replies, status};
use xce_model::job::FlowId;
use xce_model::{Invalid, invalid};
use xceclient::Flow;

use crate::display::report_end;
use crate::plan::{PlanOptions, RunPlan, StepAction};
use crate::summary::RunSummary;
use crate::workflow::Workflow;
use crate::{follow, job_graph};

#[derive(Args)]
#[command(after_help = examples!(
    "flow run pipeline.toml",
    "flow run pipeline.toml --dry-run",
    "flow run pipeline.toml --force align --report run.html",
    "flow run pipeline.toml --keep-going --detach",
))]
pub struct RunCommand {
    /// The workflow
    file: PathBuf,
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
    /// Writes a timeline of the run to this HTML file
    #[arg(long, value_name = "FILE", conflicts_with = "detach")]
    report: Option<PathBuf>,
    /// The folder of cached results [default: .xce-cache beside the workflow]
    #[arg(long, value_name = "DIR")]
    cache: Option<PathBuf>,
}

impl RunCommand {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let workflow = Workflow::load(&self.file, self.cache.as_deref())?;
        if let Some(report) = &self.report {
            check_report(report, &workflow)?;
        }
        let Self { ref force, drop_intermediates, dry_run, .. } = self;
        let plan = RunPlan::make(&workflow, &PlanOptions { force, drop_intermediates, dry_run })?;
        if dry_run {
            return print_plan(&workflow, &plan, global);
        }
        let graph = job_graph::build(&workflow, &plan, self.keep_going)?;
        let summary = |flow| RunSummary {
            flow,
            up_to_date: plan.count(|action| *action == StepAction::UpToDate),
            restored: plan.count(|action| matches!(action, StepAction::Restore(_))),
        };
        if graph.steps.is_empty() {
            let nothing = Flow { id: FlowId::default(), name: graph.name, steps: Vec::new() };
            return report_end(&summary(nothing), self.report.as_deref(), global);
        }

        let interrupted = Arc::new(AtomicBool::new(false));
        if !self.detach {
            signal_hook::flag::register_conditional_default(libc::SIGINT, interrupted.clone())?;
            signal_hook::flag::register(libc::SIGINT, interrupted.clone())?;
        }
        let (client, steps) = (global.client()?, graph.steps.len());
        let submitted = client.submit_graph(graph).wait()?;
        let id = replies::submitted_id(&submitted)?;
        if self.detach {
            if global.json { print::object(&submitted) } else { print::line(id) }?;
            return Ok(status::SUCCESS);
        }
        print::note(format_args!(
            "{} is run {id}, with {}",
            workflow.name,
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

fn print_plan(workflow: &Workflow, plan: &RunPlan, global: &GlobalOptions) -> CommandResult {
    let steps = workflow.order.iter().map(|&it| (&workflow.steps[it].name, &plan.actions[it]));
    if global.json {
        let row = |(name, action): (_, &StepAction)| {
            let (action, reason) = action.explained();
            json!({ "step": name, "action": action, "reason": reason })
        };
        print::array(&steps.map(row).collect::<Vec<_>>())?;
        return Ok(status::SUCCESS);
    }
    let up_to_date = plan.count(|action| *action == StepAction::UpToDate);
    let mut table = Table::new(["STEP", "ACTION", "WHY"]);
    for (name, action) in steps.filter(|(_, action)| **action != StepAction::UpToDate) {
        let (action, reason) = action.explained();
        table.push([name.clone(), action.into(), reason.into()]);
    }
    if up_to_date < plan.actions.len() {
        table.print()?;
    }
    print::note(format_args!("{up_to_date} of {} steps are up to date", plan.actions.len()));
    Ok(status::SUCCESS)
}
