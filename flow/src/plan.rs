//! Working out which steps have to run, and why.
//!
//! A step is decided here only if all the steps before it are up to date. Any other step is
//! submitted, and its shepherd looks in the cache again once its inputs exist.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use xce_cache::{Content, ContentHasher, OutputClaim, Record, Store, digest_of};
use xce_cli::print;
use xce_model::job::{Definition, Digest, Files, FlowOutput, Reuse, Sink};
use xce_model::{Invalid, invalid};

use crate::step::{OutputRef, WorkflowStep};
use crate::workflow::Workflow;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum StepAction {
    UpToDate,
    /// The step is up to date once outputs have been copied from the cache. The text names the
    /// first.
    Restore(String),
    Run(String),
    /// The step is submitted, and runs unless its inputs turn out as they were.
    Check(String),
}

impl StepAction {
    pub fn is_submitted(&self) -> bool {
        matches!(self, Self::Run(_) | Self::Check(_))
    }

    /// What is to be done, and why.
    pub fn explained(&self) -> (&'static str, &str) {
        match self {
            Self::UpToDate => ("skip", "is up to date"),
            Self::Restore(why) => ("restore", why),
            Self::Run(why) => ("run", why),
            Self::Check(why) => ("check", why),
        }
    }
}

pub struct PlanOptions<'a> {
    pub force: &'a [String],
    pub drop_intermediates: bool,
    /// Changes no file. Without this, outputs are restored and dropped as the plan is made.
    pub dry_run: bool,
}

/// What to do with each step. The lists are indexed by the steps' positions in the workflow.
pub struct RunPlan {
    pub actions: Vec<StepAction>,
    pub files: Vec<Files>,
    /// The outputs that are to be dropped, with the steps that read each.
    pub intermediates: BTreeMap<OutputRef, Vec<usize>>,
}

struct Planner<'a> {
    workflow: &'a Workflow,
    store: &'a Store,
    hasher: ContentHasher<'a>,
    dry_run: bool,
    actions: Vec<StepAction>,
    /// The digest of what each path holds, or would hold if it has been dropped or is yet to be
    /// restored.
    digests: HashMap<&'a str, Digest>,
    dropped: BTreeSet<OutputRef>,
}

impl RunPlan {
    pub fn make(workflow: &Workflow, options: &PlanOptions) -> anyhow::Result<Self> {
        workflow.check_sources()?;
        let intermediates =
            if options.drop_intermediates { intermediates(workflow) } else { BTreeMap::new() };
        let mut files: Vec<_> =
            workflow.steps.iter().map(|step| files_of(workflow, step)).collect();
        for it in intermediates.keys() {
            files[it.step].outputs[it.output].is_intermediate = true;
        }
        let names = (!options.force.is_empty()).then(|| workflow.names());
        for (names, name) in names.iter().cycle().zip(options.force) {
            for &step in names.find(name).map_err(|why| invalid!("--force: {why}"))? {
                if files[step].reuse == Reuse::Allowed {
                    files[step].reuse = Reuse::Forced;
                }
            }
        }

        let open = if options.dry_run { Store::open } else { Store::create };
        let (store, mut never) = (open(workflow.cache.as_ref())?, || false);
        let mut planner = Planner {
            workflow,
            store: &store,
            hasher: ContentHasher::new(&store, &mut never),
            dry_run: options.dry_run,
            actions: vec![StepAction::UpToDate; files.len()],
            digests: HashMap::new(),
            dropped: BTreeSet::new(),
        };
        for &position in &workflow.order {
            planner.actions[position] = planner.decide(position, &files[position])?;
        }
        planner.remake_dropped();
        let actions = planner.actions;
        for (origin, readers) in intermediates.iter().filter(|_| !options.dry_run) {
            if !readers.iter().any(|&reader| actions[reader].is_submitted()) {
                let output = &files[origin.step].outputs[origin.output];
                if let Some(notice) = store.remove_output(workflow.folder.path.as_ref(), output)? {
                    print::note(notice);
                }
            }
        }
        Ok(Self { actions, files, intermediates })
    }

    pub fn count(&self, like: fn(&StepAction) -> bool) -> usize {
        self.actions.iter().filter(|action| like(action)).count()
    }
}

impl<'a> Planner<'a> {
    fn decide(&mut self, position: usize, files: &Files) -> Result<StepAction, Invalid> {
        let step = &self.workflow.steps[position];
        match files.reuse {
            Reuse::Forced => return Ok(StepAction::Run("is forced".into())),
            Reuse::Never => return Ok(StepAction::Run("has cache = false".into())),
            Reuse::Allowed => {}
        }
        // A dry run leaves outputs unrestored, and so cannot tell what a folder with them will hold.
        let reads_folders = || {
            step.inputs.iter().any(|it| {
                it.origin.is_none() && !self.workflow.folder.join(&it.path.text).is_file()
            })
        };
        let is_unsettled = |&&need: &&usize| match &self.actions[need] {
            StepAction::Restore(_) => self.dry_run && reads_folders(),
            action => action.is_submitted(),
        };
        if let Some(&need) = step.needs.iter().find(is_unsettled) {
            return Ok(self.change(files, &[]).map_or_else(|| self.follows(need), StepAction::Run));
        }
        let digests = self.input_digests(step)?;
        let key = xce_cache::key(files, &digests);
        let Some(record) = self.store.record(&key) else {
            let why = self.change(files, &digests);
            return Ok(StepAction::Run(why.unwrap_or_else(|| "has no result in the cache".into())));
        };
        let action = self.decide_by_outputs(position, files, &record);
        if !self.dry_run && !action.is_submitted() {
            self.store.mark_used(&files.identity, &key);
        }
        Ok(action)
    }

    fn follows(&self, need: usize) -> StepAction {
        StepAction::Check(format!(
            "follows {}, and runs if its inputs change",
            self.workflow.steps[need].name
        ))
    }

    fn input_digests(&mut self, step: &'a WorkflowStep) -> Result<Vec<Digest>, Invalid> {
        let mut digests = Vec::with_capacity(step.inputs.len());
        for path in step.inputs.iter().map(|input| &input.path) {
            if !self.digests.contains_key(&*path.text) {
                let content = self.hasher.hash_path(&self.workflow.folder.join(&path.text));
                let content = content.map_err(|why| self.workflow.error(step, path.at, why))?;
                self.digests.insert(&path.text, content.digest());
            }
            digests.push(self.digests[&*path.text]);
        }
        Ok(digests)
    }

    /// How the step differs from when it last succeeded, going by as many digests as are known.
    fn change(&self, files: &Files, digests: &[Digest]) -> Option<String> {
        let Some(last) = self.store.latest(&files.identity).and_then(|key| self.store.record(&key))
        else {
            return Some("has no result yet".into());
        };
        let (old, new) = (&last.definition, &files.definition);
        let changed = last.inputs.iter().zip(digests).find(|((_, old), new)| old != *new);
        let what = match changed {
            _ if !last.inputs.iter().map(|(path, _)| path).eq(&files.inputs) => {
                "its list of inputs".into()
            }
            _ if !last
                .outputs
                .iter()
                .map(|(path, _)| path)
                .eq(files.outputs.iter().map(|it| &it.path)) =>
            {
                "its list of outputs".into()
            }
            _ if old.command != new.command => "its command".into(),
            _ if old.variables != new.variables => "one of its variables".into(),
            _ if old.image != new.image => "its image".into(),
            changed => format!("its input {}", changed?.0.0),
        };
        Some(format!("{what} has changed"))
    }

    fn decide_by_outputs(&mut self, position: usize, files: &Files, record: &Record) -> StepAction {
        let mut action = StepAction::UpToDate;
        let declared = self.workflow.steps[position].outputs.iter().zip(&files.outputs);
        for (output, ((declared, product), (_, content))) in
            declared.zip(&record.outputs).enumerate()
        {
            let digest = content.digest();
            self.digests.insert(&declared.path, digest);
            let fault = match self.hasher.hash_path(&self.workflow.folder.join(&product.path)) {
                Ok(found) if found.digest() == digest => continue,
                Ok(_) => format!("its output {} was altered", product.path),
                Err(_) => format!("its output {} is missing", product.path),
            };
            if product.is_intermediate {
                self.dropped.insert(OutputRef { step: position, output });
            } else if !self.restore(files, product, content) {
                return StepAction::Run(fault);
            } else if action == StepAction::UpToDate {
                action = StepAction::Restore(fault);
            }
        }
        action
    }

    /// Returns whether the output was restored. It is not if another run has claimed it, and the
    /// step's shepherd then waits for that run.
    fn restore(&mut self, files: &Files, output: &FlowOutput, content: &Content) -> bool {
        if self.dry_run {
            return self.store.can_restore(content);
        }
        let claim = OutputClaim::take(self.store, files, self.workflow.folder.path.as_ref());
        let Ok(Some(mut claim)) = claim else { return false };
        let is_restored = claim.ensure_restored(&mut self.hasher, output, content);
        for notice in &claim.notices {
            print::note(notice);
        }
        is_restored
    }

    /// Reruns the makers of dropped outputs that a submitted step reads. A remade output may
    /// differ, so every step after its maker is submitted too.
    fn remake_dropped(&mut self) {
        let (steps, dependants) = (&self.workflow.steps, self.workflow.dependants());
        let mut unvisited: Vec<_> =
            (0..steps.len()).filter(|&it| self.actions[it].is_submitted()).collect();
        while let Some(position) = unvisited.pop() {
            let step = &steps[position];
            for input in &step.inputs {
                let dropped = input.origin.filter(|origin| self.dropped.contains(origin));
                if let Some(maker) =
                    dropped.map(|it| it.step).filter(|&it| !self.actions[it].is_submitted())
                {
                    let why = format!(
                        "its output {} was dropped, and {} needs it",
                        input.path.text, step.name
                    );
                    self.actions[maker] = StepAction::Run(why);
                    unvisited.push(maker);
                }
            }
            for &dependant in &dependants[position] {
                if !self.actions[dependant].is_submitted() {
                    self.actions[dependant] = self.follows(position);
                    unvisited.push(dependant);
                }
            }
        }
    }
}

/// The outputs that other steps name as inputs. One that is also read as part of a folder, or in
/// part, is kept, since no record could stand in for it.
fn intermediates(workflow: &Workflow) -> BTreeMap<OutputRef, Vec<usize>> {
    let (mut readers, mut others) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
    for (position, step) in workflow.steps.iter().enumerate() {
        for input in &step.inputs {
            match input.origin {
                Some(origin) => readers.entry(origin).or_default().push(position),
                None => {
                    others.extend(workflow.folder.read_paths(&input.path.text).map(|it| (it, ())))
                }
            }
        }
    }
    readers.retain(|origin, _| {
        let path = &workflow.steps[origin.step].outputs[origin.output].path;
        let spellings = workflow.folder.spellings(path);
        spellings.iter().all(|path| crate::paths::overlapping(&others, path).next().is_none())
    });
    readers
}

fn files_of(workflow: &Workflow, step: &WorkflowStep) -> Files {
    let (job, options) = (&step.job, &step.job.options);
    let identity = digest_of(&(&workflow.folder.path, &workflow.name, &step.name));
    let mut variables = Vec::from_iter(options.variables());
    variables.sort();
    // Where a stream goes matters only if that is an output.
    let captures = [options.stdout(), options.stderr()].map(|sink| match sink {
        Some(Sink::File(pattern)) => {
            let path = workflow.folder.normal(&pattern.to_string().replace("%%", "%"));
            step.outputs.iter().position(|output| output.path == path)
        }
        _ => None,
    });
    // A step without outputs works only by side effects, so no other step's result can stand in for
    // it.
    let owner = step.outputs.is_empty().then_some(identity);
    let action =
        (&job.command, &job.script, options.function(), options.input(), options.pre_exec());
    Files {
        cache: workflow.cache.clone(),
        identity,
        definition: Definition {
            command: digest_of(&(action, captures, owner)),
            variables: digest_of(&variables),
            image: digest_of(&options.image()),
        },
        inputs: step.inputs.iter().map(|input| input.path.text.clone()).collect(),
        outputs: step.outputs.clone(),
        reuse: if step.is_cached { Reuse::Allowed } else { Reuse::Never },
        spent: Vec::new(),
        fed: step.declared_inputs as u32,
    }
}
