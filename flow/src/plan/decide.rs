//! Deciding each step, by comparing it with the cache and with the files on disk.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;

use xce_cache::{ContentHasher, Dependencies, OutputClaim, Record, Store};
use xce_model::job::{Digest, Files, FlowOutput, NamedFile, Reuse};

use super::{Planner, StepAction};
use crate::paths::Kind;
use crate::step::{OutputRef, StepInput, WorkflowStep};
use crate::workflow::Workflow;

pub struct Decider<'a> {
    planner: &'a Planner<'a, 'a>,
    workflow: &'a Workflow<'a>,
    store: &'a Store,
    folder: &'a Path,
    hasher: ContentHasher<'a>,
    actions: Vec<StepAction>,
    /// The digest of what each path holds, or would hold if it has been dropped or is yet to be
    /// restored.
    digests: HashMap<String, Digest>,
    dropped: BTreeSet<OutputRef>,
    /// The steps whose outputs have been given new times.
    touched: HashSet<usize>,
}

impl<'a> Decider<'a> {
    pub fn new(planner: &'a Planner, workflow: &'a Workflow, hasher: ContentHasher<'a>) -> Self {
        Self {
            planner,
            workflow,
            store: planner.store,
            folder: workflow.folder.path.as_ref(),
            hasher,
            actions: vec![StepAction::Unwanted; workflow.steps.len()],
            digests: HashMap::new(),
            dropped: BTreeSet::new(),
            touched: HashSet::new(),
        }
    }

    /// The `unreliable` steps are submitted even if they seem up to date.
    pub fn decide_all(
        mut self,
        files: &[Files],
        is_wanted: &[bool],
        unreliable: &HashSet<String>,
    ) -> anyhow::Result<(Vec<StepAction>, HashMap<String, Digest>)> {
        for &position in self.workflow.order.iter().filter(|&&it| is_wanted[it]) {
            let is_unreliable = unreliable.contains(&self.workflow.steps[position].name);
            self.actions[position] = match self.decide(position, &files[position])? {
                action if action.is_settled() && is_unreliable => {
                    StepAction::Check("follows a dropped file that a later step needs".into())
                }
                action => action,
            };
        }
        self.remake_dropped();
        Ok((self.actions, self.digests))
    }

    fn decide(&mut self, position: usize, files: &Files) -> anyhow::Result<StepAction> {
        let step = &self.workflow.steps[position];
        if let Some((action, digests)) = self.planner.earlier.get(&step.name) {
            self.digests
                .extend(step.outputs.iter().map(|it| it.path.clone()).zip(digests.iter().copied()));
            return Ok(action.clone());
        }
        if let Some(action) = self.postponement(step) {
            return Ok(action);
        }
        if let Some(leftover) = self.set_leftovers_aside(step)? {
            return Ok(StepAction::Run(format!(
                "{leftover}, which no step makes any longer, is set aside"
            )));
        }
        // A dry run leaves outputs unrestored, and so cannot tell what a folder with them will hold.
        let is_unknown = |input: &StepInput, action: &StepAction| match action {
            StepAction::Restore(_) => self.planner.notify.is_none() && input.origin.is_none(),
            action => !action.is_settled(),
        };
        let unknown_maker = |input: &StepInput| {
            input.makers().map(|it| it.step).find(|&it| is_unknown(input, &self.actions[it]))
        };
        let (unknown, known): (Vec<_>, Vec<_>) =
            step.inputs.iter().map(|it| (it, unknown_maker(it))).partition(|it| it.1.is_some());
        let unsettled = step.needs.iter().copied().find(|&need| !self.actions[need].is_settled());
        let unsettled = unsettled.or(unknown.first().and_then(|it| it.1));
        let mut inputs = Vec::with_capacity(known.len());
        for (input, _) in known {
            inputs.push(self.input_digest(step, input)?);
        }
        match files.reuse {
            Reuse::Forced => return Ok(StepAction::Run("is forced".into())),
            Reuse::Never => return Ok(StepAction::Run("has cache = false".into())),
            Reuse::Allowed => {}
        }
        let dependencies = self.dependencies(files, inputs);
        if let Some(need) = unsettled {
            return Ok(self
                .change(files, &dependencies)
                .map_or_else(|| self.follows(need), StepAction::Run));
        }
        let cached = self.store.look_up(files, &dependencies);
        if self.planner.options.adopt
            && self.adopt(files, &dependencies, cached.as_ref().map(|it| &it.1))?
        {
            return Ok(StepAction::Adopt);
        }
        let Some((key, record)) = cached else {
            let why = self.change(files, &dependencies);
            return Ok(StepAction::Run(why.unwrap_or_else(|| "has no result in the cache".into())));
        };
        let action = self.decide_by_outputs(position, files, &record);
        if self.planner.notify.is_some() && action.is_settled() {
            self.store.mark_used(&files.identity, &key);
        }
        Ok(action)
    }

    /// The action for a step that this stage cannot submit.
    fn postponement(&self, step: &WorkflowStep) -> Option<StepAction> {
        let need = |like: fn(&StepAction) -> bool| {
            step.needs.iter().copied().find(|&it| like(&self.actions[it]))
        };
        if need(|action| *action == StepAction::Failed).is_some() {
            return Some(StepAction::Failed);
        }
        let awaited = step
            .unresolved
            .as_ref()
            .map(|it| it.awaits.iter().copied().min_by_key(|&it| self.actions[it].is_settled()));
        let awaited =
            awaited.flatten().or_else(|| need(|action| matches!(action, StepAction::Later(_))))?;
        Some(StepAction::Later(format!(
            "is planned once {} is done",
            self.workflow.steps[awaited].name
        )))
    }

    /// Moves the leftovers that a step would read out of its way. A dry run only returns the first.
    fn set_leftovers_aside(&self, step: &'a WorkflowStep) -> anyhow::Result<Option<&'a String>> {
        let Some(notify) = self.planner.notify else { return Ok(step.named.leftovers.first()) };
        for path in &step.named.leftovers {
            let output = FlowOutput { path: path.clone(), is_folder: true, is_intermediate: false };
            if let Some(notice) =
                self.store.set_aside(self.folder, &output, "no step makes any longer")?
            {
                notify(notice);
            }
            // Only the folders that are now empty can be removed.
            let folders = Path::new(path).ancestors().skip(1).filter(|it| *it != Path::new(""));
            for folder in folders.take_while(|folder| {
                !step.inputs.iter().any(|it| Path::new(&it.path.text) == *folder)
            }) {
                let _ = std::fs::remove_dir(self.folder.join(folder));
            }
        }
        Ok(None)
    }

    fn follows(&self, need: usize) -> StepAction {
        StepAction::Check(format!(
            "follows {}, and runs if its inputs change",
            self.workflow.steps[need].name
        ))
    }

    fn digest(&mut self, path: &str) -> xce_cache::Result<Digest> {
        if let Some(&digest) = self.digests.get(path) {
            return Ok(digest);
        }
        let digest = self.hasher.hash_path(&self.folder.join(path))?.digest();
        self.digests.insert(path.into(), digest);
        Ok(digest)
    }

    fn input_digest(&mut self, step: &WorkflowStep, input: &StepInput) -> anyhow::Result<Digest> {
        let path =
            input.origin.map_or(&input.path.text, |origin| &self.workflow.output(origin).path);
        Ok(self.digest(path).map_err(|why| self.workflow.error(step, input.path.at, why))?)
    }

    fn dependencies(&mut self, files: &Files, inputs: Vec<Digest>) -> Dependencies {
        let (store, folder) = (self.store, self.workflow.folder);
        let exists = |named: &NamedFile| match folder.kind(&named.path) {
            Kind::Folder => named.may_be_folder,
            kind => kind == Kind::File,
        };
        Dependencies::new(store, files, inputs, |path| self.digest(path).ok(), exists)
    }

    fn latest(&self, files: &Files) -> Option<Record> {
        self.store.record(&self.store.latest(&files.identity)?)
    }

    /// How the step differs from when it last succeeded, going by as many digests as are known.
    fn change(&self, files: &Files, dependencies: &Dependencies) -> Option<String> {
        let Some(last) = self.latest(files) else { return Some("has no result yet".into()) };
        let is_input = |path: &str| files.inputs.iter().any(|input| input == path);
        let input =
            || last.changed_input(|path| self.digests.get(path).copied()).filter(|it| is_input(it));
        let what = last.change_of_step(files).or_else(|| Some(format!("its input {}", input()?)));
        let named = || {
            Some(format!(
                "{}, which its command names,",
                last.changed_named_file(&dependencies.named)?
            ))
        };
        Some(format!("{} has changed", what.or_else(named)?))
    }

    /// Adopts the step's outputs if they all exist and are not its cached result, unless the step is
    /// known to have made them from other files. Returns whether it did.
    fn adopt(
        &mut self,
        files: &Files,
        dependencies: &Dependencies,
        cached: Option<&Record>,
    ) -> anyhow::Result<bool> {
        let found = files.outputs.iter().map(|output| {
            let path = self.folder.join(&output.path);
            (path.is_dir() == output.is_folder)
                .then(|| Some(self.hasher.hash_path(&path).ok()?.digest()))?
        });
        let Some(found) = found.collect::<Option<Vec<_>>>().filter(|it| !it.is_empty()) else {
            return Ok(false);
        };
        let is_in_place = |record: &Record| {
            record.outputs.iter().map(|(_, it)| it.digest()).eq(found.iter().copied())
        };
        let is_outdated = |last: Record| {
            is_in_place(&last)
                && (cached.is_some()
                    || last.changed_input(|path| self.digests.get(path).copied()).is_some())
        };
        // What has just run may have made other files than those that the outputs came from.
        if !self.planner.earlier.is_empty()
            || cached.is_some_and(is_in_place)
            || self.latest(files).is_some_and(is_outdated)
        {
            return Ok(false);
        }
        if self.planner.notify.is_some() {
            let Ok(mut claim) = OutputClaim::take(self.store, files, self.folder)? else {
                return Ok(false);
            };
            claim.adopt(&mut self.hasher, dependencies.clone())?;
        }
        self.digests.extend(files.outputs.iter().map(|output| output.path.clone()).zip(found));
        Ok(true)
    }

    fn decide_by_outputs(&mut self, position: usize, files: &Files, record: &Record) -> StepAction {
        let (mut wrong, mut fault) = (Vec::new(), None);
        for (at, (output, (_, content))) in files.outputs.iter().zip(&record.outputs).enumerate() {
            let how = match self.hasher.hash_path(&self.folder.join(&output.path)) {
                Ok(found) if found.digest() == content.digest() => continue,
                Ok(_) => "was altered",
                Err(_) if output.is_intermediate => {
                    self.dropped.insert(OutputRef { step: position, output: at });
                    continue;
                }
                Err(_) => "is missing",
            };
            wrong.push(at);
            fault.get_or_insert_with(|| format!("its output {} {how}", output.path));
        }
        let follows_touched =
            self.workflow.steps[position].needs.iter().any(|it| self.touched.contains(it));
        if (fault.is_some() || follows_touched)
            && !self.restore(position, files, record, wrong)
            && let Some(fault) = fault
        {
            return StepAction::Run(fault);
        }
        self.digests
            .extend(record.outputs.iter().map(|(path, content)| (path.clone(), content.digest())));
        fault.map_or(StepAction::UpToDate, StepAction::Restore)
    }

    /// Returns whether the outputs were restored. They are not if another run has claimed them, and
    /// the step's shepherd then waits for that run.
    fn restore(
        &mut self,
        position: usize,
        files: &Files,
        record: &Record,
        outputs: Vec<usize>,
    ) -> bool {
        let Some(notify) = self.planner.notify else {
            return outputs
                .into_iter()
                .all(|output| self.store.can_restore(record, output, self.folder));
        };
        let Ok(Ok(mut claim)) = OutputClaim::take(self.store, files, self.folder) else {
            return false;
        };
        let has_restored = !outputs.is_empty();
        let is_restored = claim.restore(&mut self.hasher, record, outputs);
        if is_restored && (claim.keep_newer_than_inputs(self.store) || has_restored) {
            self.touched.insert(position);
        }
        for notice in std::mem::take(&mut claim.notices) {
            notify(notice);
        }
        is_restored
    }

    /// Reruns the makers of dropped outputs that a submitted step reads. A remade output may
    /// differ, so every step after its maker is submitted too.
    fn remake_dropped(&mut self) {
        if self.dropped.is_empty() {
            return;
        }
        let (steps, dependants) = (&self.workflow.steps, self.workflow.dependants());
        let is_open =
            |action: &StepAction| action.is_settled() && !matches!(action, StepAction::Done(_));
        let mut unvisited =
            Vec::from_iter((0..steps.len()).filter(|&it| self.actions[it].is_submitted()));
        while let Some(position) = unvisited.pop() {
            let step = &steps[position];
            for input in &step.inputs {
                let dropped = input.origin.filter(|origin| self.dropped.contains(origin));
                if let Some(maker) =
                    dropped.map(|it| it.step).filter(|&it| is_open(&self.actions[it]))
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
                if is_open(&self.actions[dependant]) {
                    self.actions[dependant] = self.follows(position);
                    unvisited.push(dependant);
                }
            }
        }
    }
}
