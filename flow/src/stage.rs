//! Planning and submitting one stage of a run.
//!
//! `xcectl flow run` submits the first stage. If some steps cannot be known yet, the stage ends with
//! a *planner*: a job that runs `xcectl flow continue`, and so submits the next stage. The run
//! therefore needs no client, and nothing holds a CPU while it waits.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use bstr::BString;
use serde::{Deserialize, Serialize};
use xce_cache::{LAG_LIMIT, PlanningLock, Sighting, Store, wait_for_view};
use xce_cli::format::counted;
use xce_cli::{GlobalOptions, print, replies};
use xce_model::job::{Files, JobState, StepRef, Submitted};
use xce_model::text::printable;
use xce_model::{JobId, Timestamp, invalid};
use xce_protocol::codec;
use xceclient::{Client, Flow, Graph};

use crate::job_graph::GraphBuilder;
use crate::language::source::SourceFile;
use crate::other_runs::{self, Footprint, LiveRun};
use crate::plan::{EarlierSteps, Planner, RunOptions, RunPlan, Selection, StepAction};
use crate::project::Project;
use crate::workflow::Workflow;

const LOCK_RETRY: Duration = Duration::from_millis(10);
/// After this long a wait for another run's planning is explained.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

/// All that a planner needs to go on with the run as it was started, whatever is edited meanwhile.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Request {
    /// The name of the run's folder in the cache.
    run: String,
    file: BString,
    text: String,
    sheets: BTreeMap<String, BString>,
    settings: Vec<String>,
    options: RunOptions,
    /// What the last stage's host saw of the workflow's files.
    sightings: Vec<(String, Sighting)>,
    /// The other runs that the planner waits for, each by its folder's name and its id.
    rivals: Vec<(String, JobId)>,
}

pub struct Stage<'a> {
    project: &'a Project,
    store: Store,
    request: Request,
    global: &'a GlobalOptions,
    client: OnceCell<Client>,
    /// The planner that this process is, and its run so far.
    continued: Option<(JobId, Flow)>,
}

/// What a stage has done.
pub struct Planned<'a> {
    pub plan: RunPlan<'a>,
    /// The number of jobs and the controller's answer, unless there was nothing to submit.
    pub submitted: Option<(usize, Submitted)>,
    /// The plan will be made again once another run has ended.
    pub is_provisional: bool,
}

impl<'a> Stage<'a> {
    pub fn first(
        project: &'a Project,
        settings: &[String],
        options: RunOptions,
        global: &'a GlobalOptions,
    ) -> anyhow::Result<Self> {
        if !Store::open(project.cache.as_ref())?.exists() {
            // A file with a mistake leaves no cache behind.
            let workflow = Workflow::new(project, &HashSet::new())?;
            workflow.check_sources(
                &Selection::of(&workflow, &options.targets, &options.cwd)?.is_wanted,
            )?;
        }
        let name = project.source.path.file_name().unwrap_or_default();
        let request = Request {
            run: format!("{:016x}", xce_system::random_id() as u64),
            file: Path::new(&project.folder.path).join(name).as_os_str().as_bytes().into(),
            text: project.source.text.clone(),
            settings: settings.into(),
            options,
            ..Request::default()
        };
        let store = Store::create(project.cache.as_ref())?;
        Ok(Self { project, store, request, global, client: OnceCell::new(), continued: None })
    }

    pub fn client(&self) -> xceclient::Result<Client> {
        if let Some(client) = self.client.get() {
            return Ok(client.clone());
        }
        let client = self.global.client()?;
        Ok(self.client.get_or_init(|| client).clone())
    }

    /// Plans the stage, and submits it. `before_submission` is called just before that.
    pub fn submit(
        &self,
        before_submission: impl FnOnce() -> std::io::Result<()>,
    ) -> anyhow::Result<Planned<'a>> {
        let lock = self.await_turn()?;
        let (earlier, caller) = (self.earlier_steps()?, self.calling_step());
        let notify = |notice: String| self.notify(&notice);
        let planner = Planner {
            project: self.project,
            store: &self.store,
            options: &self.request.options,
            earlier: &earlier,
            notify: None,
        };
        // A step's own run is waiting for the step, so a run within a step must wait for none.
        let provisional = if caller.is_none() { self.rivals(&planner)? } else { None };
        let (plan, rivals) = match provisional {
            Some(provisional) => provisional,
            None => (Planner { notify: Some(&notify), ..planner }.plan()?, Vec::new()),
        };
        let is_provisional = !rivals.is_empty();
        if let Some(caller) = &caller {
            self.check_nesting(&plan, caller)?;
        }
        let graph = self.graph(&plan, &rivals, lock.taken_at)?;
        if !is_provisional {
            self.report_leftovers(&plan);
            if let Some((job, _)) = self.continued {
                other_runs::leave_sightings(
                    &self.store,
                    &self.request.run,
                    job,
                    &plan,
                    lock.taken_at,
                )?;
            }
            self.project.remember_outputs(
                &self.store,
                plan.workflow.steps.iter().flat_map(|it| &it.outputs).map(|it| &it.path),
            )?;
        }
        if graph.steps.is_empty() {
            return Ok(Planned { plan, submitted: None, is_provisional });
        }
        let (client, count) = (self.client()?, graph.steps.len());
        let footprint = Footprint::of(&plan, is_provisional);
        std::fs::create_dir_all(self.store.run_folder(&self.request.run))
            .context("cannot write in the cache")?;
        before_submission()?;
        let submitted = client.submit_graph(graph).wait()?;
        let first = replies::submitted_id(&submitted)?;
        let id = self.continued.as_ref().map_or(first, |(_, flow)| flow.id.first);
        footprint
            .register(&self.store, &self.request.run, id)
            .with_context(|| format!("run {id} goes on"))?;
        Ok(Planned { plan, submitted: Some((count, submitted)), is_provisional })
    }

    fn await_turn(&self) -> anyhow::Result<PlanningLock> {
        let mut explain_at = Some(Instant::now() + LOCK_PATIENCE);
        loop {
            if let Some(lock) = PlanningLock::take(&self.store, self.project.folder.path.as_ref())?
            {
                return Ok(lock);
            }
            if explain_at.take_if(|at| *at <= Instant::now()).is_some() {
                print::note("waiting for another `flow run` in this folder to make its plan");
            }
            std::thread::sleep(LOCK_RETRY);
        }
    }

    /// A planner's notices wait in the cache for whoever follows the run.
    fn notify(&self, notice: &str) {
        print::note(notice);
        if let Some((job, _)) = &self.continued {
            let file =
                std::fs::File::options().append(true).create(true).open(self.store.notices(*job));
            let _ = file.and_then(|mut file| writeln!(file, "{notice}"));
        }
    }

    fn earlier_steps(&self) -> anyhow::Result<EarlierSteps> {
        let mut earlier = EarlierSteps::new();
        let steps = self.continued.iter().flat_map(|(_, flow)| &flow.steps);
        for step in steps.filter(|step| step.step.as_ref().is_some_and(|it| !it.is_planner)) {
            let known = match step.state {
                JobState::Done => {
                    let receipt = self.store.receipt(&self.request.run, step.id);
                    let receipt = receipt
                        .with_context(|| format!("cannot find the receipt of job {}", step.id))?;
                    (StepAction::Done(step.id), receipt.digests().collect())
                }
                state if state.has_ended() => (StepAction::Failed, Vec::new()),
                _ => (StepAction::Live(step.id), Vec::new()),
            };
            earlier.insert(step.name.to_string(), known);
        }
        Ok(earlier)
    }

    /// The live runs that came first and use the same files, with a provisional plan, if there are any.
    fn rivals<'p>(
        &self,
        dry: &Planner<'p, '_>,
    ) -> anyhow::Result<Option<(RunPlan<'p>, Vec<LiveRun>)>> {
        let mut runs = other_runs::live_runs(&self.store, &self.request.run, &|| self.client())?;
        if let Some((_, own)) = &self.continued {
            runs.retain(|run| run.flow.id.first < own.id.first);
        }
        if runs.is_empty() {
            return Ok(None);
        }
        let plan = dry.plan()?;
        let footprint = Footprint::of(&plan, false);
        runs.retain(|run| footprint.clashes_with(&run.footprint));
        Ok((!runs.is_empty()).then_some((plan, runs)))
    }

    /// The id, folder and files of the workflow step that has started this process, if one has.
    fn calling_step(&self) -> Option<(JobId, BString, Files)> {
        let job = xceclient::calling_job().ok().filter(|_| self.continued.is_none())?;
        let options = self.client().ok()?.job(job).wait().ok()?.spec?.options;
        Some((job.job, options.cwd()?.clone(), options.files()?.clone()))
    }

    /// Refuses to wait for outputs that are locked by the step which is waiting for this run.
    fn check_nesting(
        &self,
        plan: &RunPlan,
        (job, folder, files): &(JobId, BString, Files),
    ) -> anyhow::Result<()> {
        if self.project.folder.follow(&files.cache)
            != self.project.folder.follow(&self.project.cache)
        {
            return Ok(());
        }
        let folder = Path::new(OsStr::from_bytes(folder));
        let held =
            HashSet::<_>::from_iter(files.outputs.iter().map(|output| folder.join(&output.path)));
        for (own, _) in plan.files.iter().zip(&plan.actions).filter(|(_, it)| it.is_submitted()) {
            let output =
                own.outputs.iter().find(|it| held.contains(&self.project.folder.join(&it.path)));
            if output.is_some() || own.identity == files.identity {
                let what = output.map_or("the same step".into(), |it| printable(&it.path));
                bail!(invalid!(
                    "this run is within job {job}, which holds {what} until the run ends; give the inner run a --cache of its own"
                ));
            }
        }
        Ok(())
    }

    fn graph(
        &self,
        plan: &RunPlan,
        rivals: &[LiveRun],
        planned_at: Timestamp,
    ) -> anyhow::Result<Graph> {
        let graph = Graph {
            name: self.project.name.as_str().into(),
            keep_going: self.request.options.keep_going,
            planned_by: self.continued.as_ref().map(|(job, _)| *job),
            ..Graph::default()
        };
        let mut builder =
            GraphBuilder::new(plan, &self.store, &self.request.run, planned_at, graph);
        for run in rivals.iter().filter(|_| self.continued.is_none()) {
            print::note(format_args!(
                "waiting for run {}, which uses the same files",
                run.flow.id.first
            ));
        }
        let awaited = if rivals.is_empty() {
            builder.add_steps()?
        } else {
            let steps = rivals
                .iter()
                .flat_map(|run| &run.flow.steps)
                .filter(|step| !step.state.has_ended());
            Some(steps.map(|step| StepRef::Job(step.id)).collect())
        };
        if let Some(awaited) = awaited {
            builder.add_planner(
                &self.save_request(plan, rivals, planned_at)?,
                awaited.into_iter().rev(),
            )?;
        }
        let mut graph = builder.finish();
        for (job, _) in &mut graph.steps {
            job.options.extend(self.request.options.job_options.iter().cloned());
        }
        Ok(graph)
    }

    /// Writes the request for the next planner, and returns its path.
    fn save_request(
        &self,
        plan: &RunPlan,
        rivals: &[LiveRun],
        at: Timestamp,
    ) -> anyhow::Result<String> {
        let mut paths = BTreeSet::from_iter(self.project.former_outputs.keys());
        for step in &plan.workflow.steps {
            paths.extend(
                step.inputs
                    .iter()
                    .map(|it| &it.path.text)
                    .chain(step.outputs.iter().map(|it| &it.path)),
            );
            paths.extend(
                step.named.files.iter().map(|it| &it.path).filter(|path| !path.starts_with('/')),
            );
        }
        // A file elsewhere may be each host's own.
        paths.retain(|path| !path.starts_with('/'));
        let sighting = |path: &String| {
            (
                path.clone(),
                Sighting { version: self.store.version(&self.project.folder.join(path)), at },
            )
        };
        let request = Request {
            sheets: self.project.sheets.borrow().clone(),
            sightings: paths.into_iter().map(sighting).collect(),
            rivals: rivals.iter().map(|it| (it.run.clone(), it.flow.id.first)).collect(),
            ..self.request.clone()
        };
        let path = self
            .store
            .run_folder(&request.run)
            .join(format!("request-{:08x}", xce_system::random_id() as u32));
        self.store.write_checked(&path, &codec::encode(&request))?;
        Ok(path.to_string_lossy().into())
    }

    fn report_leftovers(&self, plan: &RunPlan) {
        let leftovers = &plan.workflow.passed_over;
        if let Some(first) = leftovers.first() {
            let count = counted(leftovers.len() as u64, "file");
            self.notify(&format!(
                "globs pass over {count} that no step makes any longer, such as {}",
                printable(first)
            ));
        }
    }
}

/// What a planner does: it submits the next stage of its run.
pub fn continue_run(cache: &Path, request: &Path, global: &GlobalOptions) -> anyhow::Result<()> {
    let (job, store, client) =
        (xceclient::calling_job()?.job, Store::open(cache)?, global.patient_client()?);
    let flow = client.flow(job)?;
    let has_continued = flow.steps.last().is_some_and(|last| last.id != job);
    let has_failed = flow.steps.iter().any(|step| step.state == JobState::Failed);
    let (deadline, never) = (Instant::now() + LAG_LIMIT, &mut || false);
    let bytes = wait_for_view(deadline, never, |_| store.read_checked(request));
    let request: Request =
        codec::decode(&bytes.with_context(|| format!("cannot read {}", request.display()))?)?;
    // An earlier attempt has submitted the stage, or a failure has stopped the run.
    if has_continued || (has_failed && !request.options.keep_going) {
        return Ok(());
    }
    let path = Path::new(OsStr::from_bytes(&request.file));
    let folder = path.parent().unwrap_or(path);
    store.catch_up(
        request.sightings.iter().map(|(path, seen)| (folder.join(path), *seen)),
        deadline,
        never,
    );
    for (run, id) in &request.rivals {
        other_runs::await_results(&store, run, &client.flow(*id)?);
    }
    other_runs::await_results(&store, &request.run, &flow);

    let source = SourceFile { path: path.into(), text: request.text.clone() };
    let project = Project::new(source, Some(cache), &request.settings)?;
    project.sheets.replace(request.sheets.clone());
    let stage = Stage {
        project: &project,
        store,
        request,
        global,
        client: client.into(),
        continued: Some((job, flow)),
    };
    stage.submit(|| Ok(())).map(drop)
}
