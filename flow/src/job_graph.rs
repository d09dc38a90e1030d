//! The graph of jobs that carries out one stage of a plan.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;

use xce_cache::{Store, digest_of};
use xce_model::job::{
    Condition, Dependency, Expected, ExpectedContent, Files, FlowOutput, JobOption, JobSpec, Reuse,
    Sink, StepRef,
};
use xce_model::limits::{FRAME_BYTES, JOBS_PER_LIST, STEPS_PER_FLOW};
use xce_model::{Invalid, JobRef, Timestamp, invalid};
use xce_protocol::codec;
use xceclient::Graph;

use crate::plan::{RunPlan, StepAction};
use crate::shell::{Interpreter, strict};
use crate::step::{OutputRef, WorkflowStep};

/// How much of a frame a stage's jobs may fill. The steps that do not fit go in the next stage.
const STAGE_BYTES: usize = FRAME_BYTES / 8 * 5;

pub struct GraphBuilder<'a> {
    plan: &'a RunPlan<'a>,
    store: &'a Store,
    run: &'a str,
    planned_at: Timestamp,
    graph: Graph,
    bytes: usize,
    /// The job of each step that this stage or an earlier one has submitted.
    jobs: Vec<Option<StepRef>>,
    /// The step on whose hosts XCE's own jobs run, since those hosts share the workflow's folder. It
    /// is one that needs no GPU, if there is any.
    placed_like: Option<&'a WorkflowStep>,
}

impl<'a> GraphBuilder<'a> {
    /// `graph` has no steps yet.
    pub fn new(
        plan: &'a RunPlan,
        store: &'a Store,
        run: &'a str,
        planned_at: Timestamp,
        graph: Graph,
    ) -> Self {
        let earlier = |action: &StepAction| match action {
            StepAction::Live(job) | StepAction::Done(job) => Some(StepRef::Job(*job)),
            _ => None,
        };
        let steps = &plan.workflow.steps;
        let needs_no_gpu =
            |step: &&WorkflowStep| step.job.options.resource_request().gpu_share().0 == 0;
        Self {
            plan,
            store,
            run,
            planned_at,
            graph,
            bytes: 0,
            jobs: plan.actions.iter().map(earlier).collect(),
            placed_like: steps.iter().find(needs_no_gpu).or(steps.first()),
        }
    }

    pub fn finish(self) -> Graph {
        self.graph
    }

    /// Adds the steps that are to be submitted. If the run needs a further stage, returns the jobs
    /// that its planner must wait for.
    pub fn add_steps(&mut self) -> Result<Option<BTreeSet<StepRef>>, Invalid> {
        let (RunPlan { workflow, actions, .. }, may_use_sh) =
            (self.plan, strict::is_bash_uncustomised());
        let submitted =
            Vec::from_iter(workflow.order.iter().copied().filter(|&it| actions[it].is_submitted()));
        let mut drops = BTreeMap::<&[usize], Vec<_>>::new();
        for (origin, readers) in &self.plan.drops {
            drops.entry(readers).or_default().push(*origin);
        }
        let spent = |outputs: Vec<OutputRef>| {
            Vec::from_iter(
                outputs.into_iter().map(|it| self.plan.files[it.step].outputs[it.output].clone()),
            )
        };
        let drops = Vec::from_iter(
            drops.into_iter().map(|(readers, outputs)| (readers, outputs[0].step, spent(outputs))),
        );
        let (own, shared): (Vec<_>, Vec<_>) = drops
            .into_iter()
            .partition(|(readers, ..)| matches!(readers, [only] if actions[*only].is_submitted()));
        let mut own =
            BTreeMap::from_iter(own.into_iter().map(|(readers, _, spent)| (readers[0], spent)));

        for position in submitted {
            if self.is_full() {
                return Ok(Some(BTreeSet::new()));
            }
            let step = &workflow.steps[position];
            let (mut job, mut files) = (step.job.clone(), self.files(position));
            if step.interpreter == Some(Interpreter::Strict) {
                strict::harden(&mut job, may_use_sh)?;
            }
            let place = StepRef::Position(self.graph.steps.len() as u32);
            if let Some(spent) = own.remove(&position) {
                (files.spent, files.spent_by) = (spent, vec![place]);
            }
            let needs = step.needs.iter().filter(|&&it| !actions[it].is_settled());
            self.push(
                job,
                files,
                Condition::Ok,
                Vec::from_iter(needs.filter_map(|&it| self.jobs[it])),
            );
            self.jobs[position] = Some(place);
        }
        for (readers, maker, spent) in shared {
            if self.is_full() {
                return Ok(Some(BTreeSet::new()));
            }
            self.add_cleanup(&workflow.steps[maker], spent, readers)?;
        }
        self.awaited()
    }

    fn is_full(&self) -> bool {
        self.bytes > STAGE_BYTES || self.graph.steps.len() + 1 >= STEPS_PER_FLOW
    }

    /// The jobs whose ends let more of the workflow be planned, or `None` if nothing is left.
    fn awaited(&self) -> Result<Option<BTreeSet<StepRef>>, Invalid> {
        let RunPlan { workflow, actions, .. } = self.plan;
        let is_later = |&step: &usize| matches!(actions[step], StepAction::Later(_));
        let later = Vec::from_iter((0..actions.len()).filter(is_later));
        let Some(&first) = later.first() else { return Ok(None) };
        let awaits = later
            .iter()
            .filter_map(|&it| workflow.steps[it].unresolved.as_ref())
            .map(|it| &it.awaits);
        let next = awaits.filter(|awaits| !awaits.iter().any(is_later)).flatten();
        let jobs = BTreeSet::from_iter(
            next.filter(|&&it| !actions[it].is_settled()).filter_map(|&it| self.jobs[it]),
        );
        match jobs.is_empty() {
            true => Err(invalid!(
                "step {} cannot be planned, as the files that it depends on keep changing",
                workflow.steps[first].name
            )),
            false => Ok(Some(jobs)),
        }
    }

    /// A step's files, with all that its shepherd must wait to see.
    fn files(&self, position: usize) -> Files {
        let RunPlan { workflow, digests, .. } = self.plan;
        let mut files = self.plan.files[position].clone();
        for (input, it) in (0..).zip(&workflow.steps[position].inputs) {
            let pending = |origin: OutputRef| {
                Some(ExpectedContent::Pending(self.jobs[origin.step]?, origin.output as u32))
            };
            let mut contents = Vec::from_iter(it.makers().filter_map(pending));
            if contents.is_empty() {
                contents.extend(match it.origin {
                    Some(origin) => digests
                        .get(&workflow.output(origin).path)
                        .copied()
                        .map(ExpectedContent::Made),
                    None => digests.get(&it.path.text).copied().map(ExpectedContent::Source),
                });
            }
            files.expected.extend(contents.into_iter().map(|content| Expected { input, content }));
        }
        let version = |path: &str| self.store.version(&workflow.folder.join(path));
        files.output_versions = files.outputs.iter().map(|output| version(&output.path)).collect();
        // Outside the workflow's file system, each host may have a file of its own.
        let device =
            |path: &str| workflow.folder.join(path).metadata().ok().map(|found| found.dev());
        for named in &mut files.named {
            let is_shared = !named.path.starts_with('/') || device(&named.path) == device(".");
            let counts = named.may_be_folder || !workflow.folder.join(&named.path).is_dir();
            named.version = (is_shared && counts).then(|| version(&named.path));
        }
        files
    }

    fn push(&mut self, mut job: JobSpec, files: Files, condition: Condition, after: Vec<StepRef>) {
        let logs = format!("{}/logs/%j", files.cache.replace('%', "%%"));
        let log = |extension| Sink::File(format!("{logs}.{extension}").into());
        let files = Files { run: self.run.into(), planned_at: self.planned_at, ..files };
        let defaults = [
            JobOption::Stdout(log("out")),
            JobOption::Stderr(log("err")),
            JobOption::Files(files.into()),
        ];
        job.options = defaults.into_iter().chain(job.options).collect();
        let (mut positions, mut jobs) = (Vec::new(), Vec::new());
        // Following the planner gives the stage its place on the critical path.
        jobs.extend(self.graph.planned_by.filter(|_| after.is_empty()).map(JobRef::from));
        for step in after {
            match step {
                StepRef::Position(position) => positions.push(position),
                StepRef::Job(job) => jobs.push(job.into()),
            }
        }
        if !jobs.is_empty() {
            job.options.set(JobOption::After(Box::new(Dependency { condition, jobs })));
        }
        self.bytes += codec::encode(&job).len() + self.graph.name.len() + 8 * positions.len();
        self.graph.steps.push((job, positions));
    }

    /// Adds a job that only removes intermediate outputs. It is needed when several steps read them,
    /// since any of those may end last.
    fn add_cleanup(
        &mut self,
        maker: &WorkflowStep,
        spent: Vec<FlowOutput>,
        readers: &[usize],
    ) -> Result<(), Invalid> {
        let readers = Vec::from_iter(readers.iter().filter_map(|&reader| self.jobs[reader]));
        let (mut job, files) =
            self.own_job(["/bin/sh", "-c", ":"], format!("drop[{}]", maker.name))?;
        job.options.set(JobOption::Stdout(Sink::Discard));
        self.push(job, Files { spent, spent_by: readers.clone(), ..files }, Condition::Ok, readers);
        Ok(())
    }

    /// Adds the job that submits the next stage, by the request in this file, once these jobs have
    /// ended. If there are too many, the planner plans another like itself.
    pub fn add_planner(
        &mut self,
        request: &str,
        after: impl IntoIterator<Item = StepRef>,
    ) -> Result<(), Invalid> {
        let (project, program) = (self.plan.workflow.project, own_program());
        let command = [&program, "flow", "continue", &project.cache, request];
        let (mut job, files) = self.own_job(command, format!("plan[{}]", project.name))?;
        // The steps may be given variables that a job does not inherit.
        let entries = project.document.steps.iter().flat_map(|entry| &entry.options.set);
        for (_, name) in
            entries.chain(&project.document.defaults).filter(|(syntax, _)| syntax.name == "env")
        {
            if let Some(value) = std::env::var_os(&name.text).filter(|_| !name.text.contains('=')) {
                job.options.set(JobOption::Env(
                    [name.text.as_bytes(), b"=", value.as_encoded_bytes()].concat().into(),
                ));
            }
        }
        self.push(job, files, Condition::Any, after.into_iter().take(JOBS_PER_LIST).collect());
        self.graph.ends_with_planner = true;
        Ok(())
    }

    /// A job of XCE's own: a planner or a cleanup.
    fn own_job<const N: usize>(
        &self,
        command: [&str; N],
        name: String,
    ) -> Result<(JobSpec, Files), Invalid> {
        let workflow = &self.plan.workflow;
        let placement =
            self.placed_like.into_iter().flat_map(|step| step.job.options.iter()).filter(
                |option| {
                    matches!(
                        option,
                        JobOption::Cwd(_)
                            | JobOption::Queue(_)
                            | JobOption::Account(_)
                            | JobOption::Require(_)
                    )
                },
            );
        let identity = digest_of(&(self.run, self.graph.planned_by, self.graph.steps.len()));
        let files = Files {
            cache: workflow.project.cache.clone(),
            identity,
            reuse: Reuse::Never,
            ..Files::default()
        };
        let mut job = JobSpec::command(command)?;
        job.options.extend(placement.cloned().chain([JobOption::Name(name.into())]));
        Ok((job, files))
    }
}

/// How a planner names this program. A name on the `PATH` also suits a host that has it elsewhere.
fn own_program() -> String {
    const NAME: &str = "xcectl";
    let (own, folders) =
        (xce_system::xcectl_path().ok(), std::env::var_os("PATH").unwrap_or_default());
    let on_path = std::env::split_paths(&folders).find_map(|it| it.join(NAME).canonicalize().ok());
    own.filter(|own| Some(own) != on_path.as_ref())
        .map_or(NAME.into(), |it| it.to_string_lossy().into())
}
