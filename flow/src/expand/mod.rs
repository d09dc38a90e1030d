//! From the file's entries to steps.
//!
//! The first pass fans each entry out into [`items`] and fills in its outputs. The second finds the
//! [`inputs`], which may be any step's outputs, builds the [`job`], and looks for the files that the
//! command has [`named`].
//!
//! A glob or a sheet is read only once the steps that make its files are *settled*, which means up
//! to date or done. Until then its step is [`Unresolved`], and is left to a later stage of the run.

mod inputs;
mod items;
mod job;
mod named;
mod search;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::Path;

use xce_model::job::FlowOutput;
use xce_model::limits::STEPS_PER_FLOW;
use xce_model::{Invalid, invalid};

use self::inputs::GatherIndexes;
use self::items::Item;
use self::job::Commands;
use self::search::PendingOutputs;
use crate::language::document::{Labelled, StepEntry};
use crate::language::glob::Glob;
use crate::language::placeholders::{
    Globals, PathList, Scope, Segment, Value, Values, names_in, spelt,
};
use crate::language::source::Located;
use crate::paths::{WorkflowFolder, overlapping};
use crate::project::Project;
use crate::step::{OutputRef, StepInput, StepNames, Unresolved, WorkflowStep};

/// The limit on the inputs of all steps together, which globs and `gather` can multiply.
const MOST_INPUTS: usize = 1_000_000;

pub struct Expanded {
    pub steps: Vec<WorkflowStep>,
    /// The outputs by absolute path, both as written and with links resolved.
    pub places: BTreeMap<String, OutputRef>,
    pub names: StepNames,
    /// The leftovers that globs have passed over.
    pub passed_over: BTreeSet<String>,
}

struct Expansion<'a> {
    project: &'a Project,
    folder: &'a WorkflowFolder,
    globals: Globals,
    /// Every name in braces in the file. A sheet's other columns are of no interest.
    used_names: BTreeSet<String>,
    /// The names of the settled steps, and of the fan-outs whose steps are all settled.
    settled: &'a HashSet<String>,
    /// The absolute paths that no output may contain or lie within, each with its description.
    protected: Vec<(&'static str, String)>,
    instances: Vec<StepInstance<'a>>,
    names: StepNames,
    places: BTreeMap<String, OutputRef>,
    pending: PendingOutputs,
    passed_over: RefCell<BTreeSet<String>>,
}

/// A step whose outputs are known. Its inputs may depend on those of any other.
struct StepInstance<'a> {
    entry: &'a StepEntry,
    name: String,
    item: Item,
    outputs: Vec<FlowOutput>,
    /// For each output, the position of its template in the entry.
    templates: Vec<usize>,
    /// What takes the place of `outputs` while the item has pending values.
    patterns: Vec<Glob>,
}

pub fn expand(project: &Project, settled: &HashSet<String>) -> Result<Expanded, Invalid> {
    let mut expansion = Expansion::new(project, settled);
    let mut sources = Vec::new();
    for entry in &project.document.steps {
        let read = expansion.fan_out(entry)?;
        sources.push((entry, read, expansion.instances.len()));
    }
    expansion.check_names()?;
    for (entry, read, first_later) in &sources {
        expansion.check_order(entry, read, *first_later)?;
    }

    let (mut steps, mut input_count) = (Vec::new(), 0);
    for family in expansion.instances.chunk_by(|a, b| std::ptr::eq(a.entry, b.entry)) {
        let entry = family[0].entry;
        let (commands, mut indexes) = (Commands::of(entry, project), GatherIndexes::default());
        for _ in family {
            let step = expansion.step(steps.len(), &commands, &mut indexes)?;
            input_count += step.inputs.len() + step.named.outputs.len();
            if input_count > MOST_INPUTS {
                let why =
                    format!("a workflow's steps may have at most {MOST_INPUTS} inputs in all");
                return Err(project.source.error(entry.name.at, why));
            }
            steps.push(step);
        }
    }
    let Expansion { places, names, passed_over, .. } = expansion;
    Ok(Expanded { steps, places, names, passed_over: passed_over.into_inner() })
}

impl<'a> Expansion<'a> {
    fn new(project: &'a Project, settled: &'a HashSet<String>) -> Self {
        let Project { source, document, folder, cache, params, .. } = project;
        let file = folder.absolute(&source.path.file_name().unwrap_or_default().to_string_lossy());
        let protected = [("the workflow file", &*file), ("the cache", cache)].into_iter();
        let protected =
            protected.flat_map(|(what, path)| folder.read_paths(path).map(move |it| (what, it)));

        let entries = &document.steps;
        let paths = entries.iter().flat_map(StepEntry::path_templates).map(|it| it.text.as_str());
        let mut path_names = BTreeSet::from_iter(
            paths.chain(params.values().filter_map(Value::text)).flat_map(names_in),
        );
        for entry in entries {
            path_names.extend(entry.each.iter().filter_map(|(name, _)| name.clone()));
            path_names.extend(
                entry.by.iter().flat_map(|name| names_in(&format!("{{{}}}", name.text)).next()),
            );
        }
        let others = entries.iter().flat_map(StepEntry::other_templates);
        let others = others.chain(document.defaults.iter().map(|(_, value)| value));
        let mut used_names = BTreeSet::from_iter(others.flat_map(|it| names_in(&it.text)));
        used_names.extend(path_names.iter().cloned());
        Self {
            project,
            folder,
            globals: Globals::new(params.clone(), path_names),
            used_names,
            settled,
            protected: protected.collect(),
            instances: Vec::new(),
            names: StepNames::default(),
            places: BTreeMap::new(),
            pending: PendingOutputs::default(),
            passed_over: Default::default(),
        }
    }

    fn scope<'s>(&'s self, values: &'s Values) -> Scope<'s> {
        Scope { globals: &self.globals, values, files: None }
    }

    /// Turns an error about a value into one that names the step and the line.
    fn error_at<'s>(&'s self, name: &'s str, at: usize) -> impl Fn(Invalid) -> Invalid + 's {
        move |cause| self.project.source.error(at, format_args!("step {name}: {cause}"))
    }

    /// Adds an entry's instances, and returns the globs and sheets that its items came from.
    fn fan_out(&mut self, entry: &'a StepEntry) -> Result<Vec<Glob>, Invalid> {
        let (items, sources) = self.items(entry)?;
        if self.instances.len() + items.len() > STEPS_PER_FLOW {
            return Err(self.error_at(&entry.name.text, entry.name.at)(too_many_steps()));
        }
        let instances = items.into_iter().map(|item| self.instance(entry, item));
        let mut instances = instances.collect::<Result<Vec<_>, _>>()?;
        if !sources.is_empty() {
            // The step's own outputs from an earlier run must not become its items now.
            let outputs =
                instances.iter().flat_map(|it| it.outputs.iter().map(move |output| (it, output)));
            let made = outputs.filter(|(it, output)| !it.item.files.contains(&output.path));
            let made = BTreeMap::from_iter(
                made.map(|(_, output)| (output.path.clone(), output.is_folder)),
            );
            let is_made = |file: &String| {
                overlapping(&made, file).any(|(path, &is_folder)| {
                    path == file || (is_folder && path.len() < file.len())
                })
            };
            // Neither must the outputs of the items that it no longer has.
            let matches = |glob: &Glob, path: &str| {
                path.strip_prefix(&glob.base).is_some_and(|it| glob.captures(it).is_some())
            };
            let sees_outputs =
                sources.iter().any(|glob| made.keys().any(|path| matches(glob, path)));
            let is_own = |file: &String| is_made(file) || (sees_outputs && self.is_leftover(file));
            instances.retain(|it| !it.item.files.iter().any(is_own));
        }
        for instance in instances {
            self.add(instance)?;
        }
        Ok(sources)
    }

    fn instance(&self, entry: &'a StepEntry, item: Item) -> Result<StepInstance<'a>, Invalid> {
        let name = match item.label.is_empty() {
            true => entry.name.text.clone(),
            false => format!("{}[{}]", entry.name.text, item.label.join(",")),
        };
        let (mut outputs, mut templates, mut patterns) = (Vec::new(), Vec::new(), Vec::new());
        for (position, Labelled { value, .. }) in entry.outputs.iter().enumerate() {
            let mut add = || {
                for segments in self.paths(&value.text, &item.values)? {
                    match spelt(&segments).filter(|_| !item.is_pending()) {
                        Some(path) => {
                            outputs.push(self.output(&segments, path)?);
                            templates.push(position);
                        }
                        None => patterns.push(self.folder.glob(&literally(segments))?),
                    }
                }
                Ok(())
            };
            add().map_err(|why| self.error_at(&name, value.at)(item.locate(why)))?;
        }
        Ok(StepInstance { entry, name, item, outputs, templates, patterns })
    }

    /// The paths that an entry of `inputs` or `outputs` stands for: one, or a list parameter's.
    fn paths(&self, template: &str, values: &Values) -> Result<Vec<Vec<Segment>>, Invalid> {
        let scope = self.scope(values);
        match scope.as_list(template) {
            Some(list) => list.iter().map(|it| checked(scope.segments(it, false)?)).collect(),
            None => Ok(vec![checked(scope.segments(template, false)?)?]),
        }
    }

    fn output(&self, segments: &[Segment], path: String) -> Result<FlowOutput, Invalid> {
        if segments.iter().any(|it| matches!(it, Segment::Written(text) if text.contains('*'))) {
            return Err(invalid!(
                "an output cannot be a glob; name each, or their folder with a / at its end"
            ));
        }
        // An output is removed before its step runs, so it must not overlap a protected path.
        let spellings = self.folder.spellings(&path);
        let overlaps = |other: &str| {
            let nest = |it| Path::new(other).starts_with(it) || Path::new(it).starts_with(other);
            spellings.iter().any(nest)
        };
        match self.protected.iter().find(|(_, other)| overlaps(other)) {
            Some((what, _)) => Err(invalid!("the output {path} would overwrite {what}")),
            None => Ok(FlowOutput {
                path: self.folder.normal(&path),
                is_folder: path.ends_with('/'),
                is_intermediate: false,
            }),
        }
    }

    fn add(&mut self, instance: StepInstance<'a>) -> Result<(), Invalid> {
        let step = self.instances.len();
        self.instances.push(instance);
        let instance @ StepInstance { name, entry, outputs, item, patterns, .. } =
            &self.instances[step];
        self.names.add(step, name, &entry.name.text, item.is_pending());
        for pattern in patterns {
            self.pending.add(pattern, step, self.folder);
        }
        for (output, FlowOutput { path, .. }) in outputs.iter().enumerate() {
            let spellings = self.folder.spellings(path);
            if let Some((_, origin)) =
                spellings.iter().find_map(|it| overlapping(&self.places, it).next())
            {
                let rival = &self.instances[origin.step];
                let other = &rival.outputs[origin.output].path;
                let line = self.project.source.line(rival.place_of(origin.output));
                let relation = if other == path {
                    "is also an".into()
                } else {
                    format!("overlaps {other}, an")
                };
                let why = invalid!(
                    "the output {path} {relation} output of step {} (line {line})",
                    rival.name
                );
                return Err(self.error_at(name, instance.place_of(output))(item.locate(why)));
            }
            self.places.extend(spellings.map(|it| (it, OutputRef { step, output })));
        }
        Ok(())
    }

    fn check_names(&self) -> Result<(), Invalid> {
        let mut seen = HashMap::new();
        for StepInstance { name, entry, item, .. } in &self.instances {
            let (family, at) = (&entry.name.text, entry.name.at);
            let mut rival = None;
            // A fan-out's steps share a family name, and its pending steps may share a full name.
            if name != family {
                let first = seen.insert(family, at);
                rival = first.filter(|&first| first != at).map(|first| (family, first));
            }
            if rival.is_none() {
                let first = seen.insert(name, at);
                rival = first
                    .filter(|&first| first != at || !item.is_pending())
                    .map(|first| (name, first));
            }
            if let Some((name, first)) = rival {
                let why = invalid!(
                    "there is already a step {name} (line {})",
                    self.project.source.line(first)
                );
                return Err(self.project.source.error(at, item.locate(why)));
            }
        }
        Ok(())
    }

    /// Refuses an `each` that reads a later step's output, since the second run would then have other
    /// items than the first.
    fn check_order(
        &self,
        entry: &StepEntry,
        sources: &[Glob],
        first_later: usize,
    ) -> Result<(), Invalid> {
        for glob in sources {
            let base = self.folder.real_base(glob);
            let holder =
                overlapping(&self.places, &base).filter(|(path, _)| path.len() < base.len());
            let declared = self.declared_matches(glob).into_iter().map(|(_, origin)| origin);
            let mut origins = holder.map(|(_, origin)| *origin).chain(declared);
            if let Some(origin) = origins.find(|origin| origin.step >= first_later) {
                let maker = &self.instances[origin.step];
                let why = invalid!(
                    "`each` reads {}, an output of the later step {}; move that step up, or narrow the glob",
                    maker.outputs[origin.output].path,
                    maker.name
                );
                return Err(self.error_at(&entry.name.text, entry.name.at)(why));
            }
        }
        Ok(())
    }

    fn step(
        &self,
        position: usize,
        commands: &Commands,
        indexes: &mut GatherIndexes,
    ) -> Result<WorkflowStep, Invalid> {
        let instance @ StepInstance { entry, name, item, outputs, .. } = &self.instances[position];
        let mut unresolved = Unresolved {
            awaits: item.awaits.clone(),
            awaits_after: item.awaits_after,
            outputs: item.is_pending().then(|| instance.patterns.clone()),
        };
        let mut after = Vec::new();
        for step in
            entry.after.iter().filter(|step| !self.scope(&item.values).has_pending(&step.text))
        {
            let text = self.scope(&item.values).text(&step.text, str::to_owned);
            after.push(Located { text: text.map_err(self.error_at(name, step.at))?, at: step.at });
        }
        let (mut inputs, read) = self.inputs(position, &after, indexes, &mut unresolved)?;
        let written = instance.written();
        let scope = Scope { files: Some([&read, &written]), ..self.scope(&item.values) };
        let (job, implied) = self.job(instance, commands, scope)?;
        let declared_inputs = inputs.len();
        inputs.extend(implied);
        let named = self.named(position, commands, scope, &job, &inputs, &mut unresolved);
        let is_unresolved = !unresolved.awaits.is_empty() || unresolved.awaits_after;
        Ok(WorkflowStep {
            name: name.clone(),
            family: entry.name.clone(),
            job,
            interpreter: commands.run.as_ref().map(|run| run.interpreter.clone()),
            inputs: inputs.into_iter().map(StepInput::new).collect(),
            declared_inputs,
            outputs: outputs.clone(),
            after,
            is_cached: !entry.is_uncached,
            named: named.map_err(self.error_at(name, entry.name.at))?,
            unresolved: is_unresolved.then_some(unresolved),
            needs: Vec::new(),
        })
    }
}

impl StepInstance<'_> {
    /// Where in the file an output is declared.
    fn place_of(&self, output: usize) -> usize {
        self.entry.outputs[self.templates[output]].value.at
    }

    fn label_of(&self, output: usize) -> Option<&str> {
        self.entry.outputs[self.templates[output]].label.as_deref()
    }

    fn written(&self) -> PathList {
        let labels = self.entry.outputs.iter().filter_map(|output| output.label.clone());
        let mut list =
            PathList { named: labels.map(|it| (it, Vec::new())).collect(), all: Vec::new() };
        for (position, FlowOutput { path, .. }) in self.outputs.iter().enumerate() {
            list.all.push(path.clone());
            if let Some(named) = self.label_of(position).and_then(|label| list.named.get_mut(label))
            {
                named.push(path.clone());
            }
        }
        list
    }
}

fn too_many_steps() -> Invalid {
    invalid!("a workflow may have at most {STEPS_PER_FLOW} steps")
}

/// The same path with no wildcards, but with its captures.
fn literally(segments: Vec<Segment>) -> Vec<Segment> {
    let literal = |segment| {
        if let Segment::Written(text) = segment { Segment::Literal(text) } else { segment }
    };
    segments.into_iter().map(literal).collect()
}

fn checked(segments: Vec<Segment>) -> Result<Vec<Segment>, Invalid> {
    match spelt(&segments) {
        Some(path) if path.is_empty() => Err(invalid!("a path cannot be empty")),
        Some(path) if path == "~" || path.starts_with("~/") => {
            Err(invalid!("the ~ in {path} is not expanded; write the folder's full path"))
        }
        _ => Ok(segments),
    }
}
