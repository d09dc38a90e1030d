//! From the file's entries to steps: fanning out, filling in placeholders, and matching globs.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use xce_model::job::{FlowOutput, ImageKind, JobOption, JobScript, JobSpec, Layout, Options};
use xce_model::limits::{NAME_BYTES, STEPS_PER_FLOW};
use xce_model::{Invalid, indexes, invalid};

use crate::file::{Each, Located, OptionSetting, SourceFile, StepEntry};
use crate::paths::{Glob, WorkflowFolder, overlapping};
use crate::placeholders::Placeholders;
use crate::step::{OutputRef, StepInput, StepNames, WorkflowStep};

/// A longer command becomes a script, as Linux limits the size of one argument.
const LONGEST_ARGUMENT: usize = 100_000;
/// The limit on the inputs of all steps together, which globs and `gather` can multiply.
const MOST_INPUTS: usize = 1_000_000;

pub struct Expansion<'a> {
    source: &'a SourceFile,
    folder: &'a mut WorkflowFolder,
    /// The absolute paths that no output may contain or lie within, each with its description.
    protected: Vec<(&'static str, String)>,
    instances: Vec<StepInstance<'a>>,
    outputs: BTreeMap<String, OutputRef>,
    /// The outputs by absolute path, both as written and with links resolved.
    places: BTreeMap<String, OutputRef>,
}

/// A step whose outputs are known. Its inputs may depend on those of any other.
struct StepInstance<'a> {
    entry: &'a StepEntry,
    name: String,
    item: Option<Item>,
    outputs: Vec<FlowOutput>,
}

struct Item {
    text: String,
    is_path: bool,
}

impl StepInstance<'_> {
    fn values(&self) -> Placeholders<'_> {
        let item = self.item.as_ref();
        Placeholders {
            item: item.map(|it| &*it.text),
            is_path: item.is_some_and(|it| it.is_path),
            files: None,
        }
    }
}

impl<'a> Expansion<'a> {
    /// Returns the steps, and their outputs by absolute paths.
    pub fn run(
        source: &'a SourceFile,
        folder: &'a mut WorkflowFolder,
        cache: &str,
        entries: &'a [StepEntry],
    ) -> Result<(Vec<WorkflowStep>, BTreeMap<String, OutputRef>), Invalid> {
        let file = folder.absolute(&source.path.file_name().unwrap_or_default().to_string_lossy());
        let protected = [("the workflow file", &*file), ("the cache", cache)].into_iter();
        let protected = protected
            .flat_map(|(what, path)| folder.read_paths(path).map(move |it| (what, it)))
            .collect();
        let (outputs, places) = Default::default();
        let mut expansion =
            Self { source, folder, protected, instances: Vec::new(), outputs, places };
        let mut globs = Vec::new();
        for entry in entries {
            let glob = expansion.fan_out(entry)?;
            globs.extend(glob.map(|glob| (glob, entry, expansion.instances.len())));
        }
        expansion.check_names()?;
        globs
            .iter()
            .try_for_each(|(glob, entry, later)| expansion.check_glob(glob, entry, *later))?;

        let instances = std::mem::take(&mut expansion.instances);
        let names = StepNames::new(instances.iter().map(|it| (&*it.name, &*it.entry.name.text)));
        let (mut steps, mut input_count) = (Vec::new(), 0);
        for (position, instance) in instances.iter().enumerate() {
            let inputs = expansion.inputs(position, &instances, &names)?;
            input_count += inputs.len();
            if input_count > MOST_INPUTS {
                let why =
                    format!("a workflow's steps may have at most {MOST_INPUTS} inputs in all");
                return Err(source.error(instance.entry.name.at, why));
            }
            steps.push(expansion.step(instance, inputs)?);
        }
        Ok((steps, expansion.places))
    }

    /// Turns an error about a value into one that names the step and the line.
    fn error_at(&self, name: &str, at: usize) -> impl Fn(Invalid) -> Invalid {
        move |cause| self.source.error(at, format_args!("step {name}: {cause}"))
    }

    /// Adds an entry's instances, and returns its glob if it has one.
    fn fan_out(&mut self, entry: &'a StepEntry) -> Result<Option<Glob>, Invalid> {
        let (items, glob) = match &entry.each {
            None => (vec![None], None),
            Some(each) => self.items(entry, each)?,
        };
        if self.instances.len() + items.len() > STEPS_PER_FLOW {
            let why = format!("a workflow may have at most {STEPS_PER_FLOW} steps");
            return Err(self.source.error(entry.name.at, why));
        }
        let instance = |text: Option<String>| {
            self.instance(entry, text.map(|text| Item { text, is_path: glob.is_some() }))
        };
        let mut instances = items.into_iter().map(instance).collect::<Result<Vec<_>, _>>()?;
        if glob.is_some() {
            // The step's own outputs from an earlier run must not become its items now.
            let others =
                instances.iter().flat_map(|it| it.outputs.iter().map(move |output| (it, output)));
            let made = others.filter(|(it, output)| it.values().item != Some(&output.path));
            let made: HashSet<_> = made.map(|(_, output)| output.path.clone()).collect();
            instances.retain(|it| it.values().item.is_some_and(|item| !made.contains(item)));
        }
        instances.into_iter().try_for_each(|instance| self.add(instance))?;
        Ok(glob)
    }

    fn items(
        &mut self,
        entry: &StepEntry,
        each: &Each,
    ) -> Result<(Vec<Option<String>>, Option<Glob>), Invalid> {
        let Located { text, at } = match each {
            Each::List(items) => {
                return Ok((items.iter().map(|it| Some(it.text.clone())).collect(), None));
            }
            Each::Pattern(pattern) => pattern,
        };
        let mut find = || {
            if !Glob::is_one(text) {
                let wrong =
                    |_| invalid!("{text} is neither a glob nor a range; write a list in brackets");
                let numbers =
                    indexes::parse(text).map_err(wrong)?.into_iter().take(STEPS_PER_FLOW + 1);
                let bounds = text
                    .split(',')
                    .flat_map(|range| range.split(':').take(1))
                    .flat_map(|range| range.split('-'));
                let padded = bounds.map(str::trim).filter(|bound| bound.starts_with('0'));
                let width = padded.map(str::len).max().unwrap_or(0).min(NAME_BYTES);
                return Ok((
                    numbers.map(|number| Some(format!("{number:0width$}"))).collect(),
                    None,
                ));
            }
            let glob = Glob::new(&checked(text.clone())?, self.folder)?;
            match self.folder.matches(&glob, &self.outputs)? {
                none if none.is_empty() => {
                    Err(invalid!("{text} matches no file, and no output of a step above"))
                }
                found => Ok((found.into_iter().map(Some).collect(), Some(glob))),
            }
        };
        find().map_err(self.error_at(&entry.name.text, *at))
    }

    fn instance(
        &self,
        entry: &'a StepEntry,
        item: Option<Item>,
    ) -> Result<StepInstance<'a>, Invalid> {
        let family = &entry.name.text;
        let name =
            item.as_ref().map_or_else(|| family.clone(), |it| format!("{family}[{}]", it.text));
        let mut instance = StepInstance { entry, name, item, outputs: Vec::new() };
        for Located { text, at } in &entry.outputs {
            let output =
                self.output(text, instance.values()).map_err(self.error_at(&instance.name, *at))?;
            instance.outputs.push(output);
        }
        Ok(instance)
    }

    fn output(&self, template: &str, values: Placeholders) -> Result<FlowOutput, Invalid> {
        if template.contains('*') {
            return Err(invalid!(
                "an output cannot be a glob; name each, or their folder with a / at its end"
            ));
        }
        let path = checked(values.path(template, str::to_owned)?)?;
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
                is_folder: template.ends_with('/'),
                is_intermediate: false,
            }),
        }
    }

    fn add(&mut self, instance: StepInstance<'a>) -> Result<(), Invalid> {
        let step = self.instances.len();
        self.instances.push(instance);
        let StepInstance { name, entry, outputs, .. } = &self.instances[step];
        for (output, FlowOutput { path, .. }) in outputs.iter().enumerate() {
            let spellings = self.folder.spellings(path);
            if let Some((_, origin)) =
                spellings.iter().find_map(|it| overlapping(&self.places, it).next())
            {
                let rival = &self.instances[origin.step];
                let other = &rival.outputs[origin.output].path;
                let line = self.source.line(rival.entry.outputs[origin.output].at);
                let relation = if other == path {
                    "is also an".into()
                } else {
                    format!("overlaps {other}, an")
                };
                let why = invalid!(
                    "the output {path} {relation} output of step {} (line {line})",
                    rival.name
                );
                return Err(self.error_at(name, entry.outputs[output].at)(why));
            }
            self.outputs.insert(path.clone(), OutputRef { step, output });
            self.places.extend(spellings.map(|it| (it, OutputRef { step, output })));
        }
        Ok(())
    }

    fn check_names(&self) -> Result<(), Invalid> {
        let mut seen = HashMap::new();
        for StepInstance { name, entry, item, .. } in &self.instances {
            let (family, at) = (&entry.name.text, entry.name.at);
            let same_family =
                item.as_ref().and_then(|_| seen.insert(family, at)).filter(|&first| first != at);
            let rival = same_family
                .map(|first| (family, first))
                .or_else(|| Some((name, seen.insert(name, at)?)));
            if let Some((name, first)) = rival {
                let line = self.source.line(first);
                return Err(self
                    .source
                    .error(at, format!("there is already a step {name} (line {line})")));
            }
        }
        Ok(())
    }

    /// Refuses a glob that matches a later step's output, since the second run would then have more
    /// items than the first.
    fn check_glob(
        &self,
        glob: &Glob,
        entry: &StepEntry,
        first_later: usize,
    ) -> Result<(), Invalid> {
        let Some((path, origin)) =
            glob.among(&self.outputs).find(|(_, origin)| origin.step >= first_later)
        else {
            return Ok(());
        };
        let maker = &self.instances[origin.step].name;
        let why = invalid!(
            "`each` matches {path}, an output of the later step {maker}; move that step up, or narrow the glob"
        );
        Err(self.error_at(&entry.name.text, entry.name.at)(why))
    }

    /// A step's inputs: its item if that is a file, its `inputs`, and the outputs that it gathers.
    fn inputs(
        &mut self,
        position: usize,
        all: &[StepInstance],
        names: &StepNames,
    ) -> Result<Vec<Located>, Invalid> {
        let instance @ StepInstance { entry, name, .. } = &all[position];
        let (mut inputs, values) = (Vec::new(), instance.values());
        for Located { text, at } in &entry.inputs {
            let paths = self.resolve(text, values, position).map_err(self.error_at(name, *at))?;
            inputs.extend(paths.into_iter().map(|text| Located { text, at: *at }));
        }
        for Located { text, at } in &entry.gather {
            let found = values
                .text(text, str::to_owned)
                .and_then(|text| names.find(&text).map_err(Invalid));
            let outputs = found
                .map_err(self.error_at(name, *at))?
                .iter()
                .flat_map(|&step| &all[step].outputs);
            let before = inputs.len();
            inputs.extend(outputs.map(|output| Located { text: output.path.clone(), at: *at }));
            if inputs.len() == before {
                return Err(self.error_at(name, *at)(invalid!(
                    "step {text} has no outputs to gather; use `after`"
                )));
            }
        }
        let item =
            values.item.filter(|&item| values.is_path && inputs.iter().all(|it| it.text != item));
        inputs.splice(..0, item.map(|item| Located { text: item.into(), at: entry.name.at }));
        let mut seen = HashSet::new();
        inputs.retain(|input| seen.insert(input.text.clone()));
        Ok(inputs)
    }

    /// The paths that one entry of `inputs` stands for. Brackets are common in names, so a path
    /// that exists with them is no glob.
    fn resolve(
        &mut self,
        template: &str,
        values: Placeholders,
        step: usize,
    ) -> Result<Vec<String>, Invalid> {
        let path = self.folder.normal(&checked(values.path(template, str::to_owned)?)?);
        let exists = || self.outputs.contains_key(&path) || self.folder.join(&path).exists();
        if !Glob::is_one(template) || (!template.contains(['*', '?']) && exists()) {
            return Ok(vec![path]);
        }
        let glob = Glob::new(&values.path(template, glob::Pattern::escape)?, self.folder)?;
        let mut found = self.folder.matches(&glob, &self.outputs)?;
        found.retain(|path| self.outputs.get(path).is_none_or(|origin| origin.step != step));
        match found.is_empty() {
            true => Err(invalid!("the input {path} matches no file, and no step's output")),
            false => Ok(found),
        }
    }

    fn step(
        &self,
        instance: &StepInstance,
        mut inputs: Vec<Located>,
    ) -> Result<WorkflowStep, Invalid> {
        let StepInstance { entry, name, outputs, .. } = instance;
        let read: Vec<_> = inputs.iter().map(|input| &*input.text).collect();
        let written: Vec<_> = outputs.iter().map(|output| &*output.path).collect();
        let values = Placeholders { files: Some([&read, &written]), ..instance.values() };
        let mut job = match &entry.run {
            Some(run) => shell_job(&run.text, values).map_err(self.error_at(name, run.at))?,
            None => JobSpec::default(),
        };
        let (mut implied, mut own_options) = (Vec::new(), Options::default());
        for (position, setting @ (_, Located { at, .. })) in entry.options.iter().enumerate() {
            let Some(option) = job_option(setting, values).map_err(self.error_at(name, *at))?
            else {
                continue;
            };
            let file = match &option {
                JobOption::Function(function) => str::from_utf8(&function.library).ok(),
                JobOption::Image(image) => str::from_utf8(image).ok().and_then(ImageKind::path),
                _ => None,
            };
            if matches!(option, JobOption::Function(_) | JobOption::Image(_)) {
                implied = Vec::from_iter(
                    file.map(|path| Located { text: self.folder.normal(path), at: *at }),
                );
            }
            match position < entry.default_count {
                true => job.options.set(option),
                false => own_options.set(option),
            }
        }
        job.options.amend(&own_options);
        job.options.extend([
            JobOption::Name(name.as_str().into()),
            JobOption::Cwd(self.folder.path.as_str().into()),
        ]);
        check_job(&job).map_err(self.error_at(name, entry.name.at))?;

        let after = entry.after.iter().map(|Located { text, at }| {
            let text = values.text(text, str::to_owned).map_err(self.error_at(name, *at))?;
            Ok(Located { text, at: *at })
        });
        let (after, declared_inputs) = (after.collect::<Result<_, Invalid>>()?, inputs.len());
        inputs.append(&mut implied);
        Ok(WorkflowStep {
            name: name.clone(),
            family: entry.name.clone(),
            job,
            inputs: inputs.into_iter().map(|path| StepInput { path, origin: None }).collect(),
            declared_inputs,
            outputs: outputs.clone(),
            after,
            is_cached: entry.is_cached,
            needs: Vec::new(),
        })
    }
}

fn check_job(job: &JobSpec) -> Result<(), Invalid> {
    job.check()?;
    match Layout::of(&job.options)?.is_some_and(Layout::is_elastic) {
        true => Err(invalid!("a step cannot be elastic, as each member would make its outputs")),
        false => Ok(()),
    }
}

fn checked(path: String) -> Result<String, Invalid> {
    if path == "~" || path.starts_with("~/") {
        return Err(invalid!("the ~ in {path} is not expanded; write the folder's full path"));
    }
    match path.is_empty() || path.contains('\0') {
        true => Err(invalid!("a path cannot be empty, or hold a NUL")),
        false => Ok(path),
    }
}

fn shell_job(template: &str, values: Placeholders) -> Result<JobSpec, Invalid> {
    match values.command(template)? {
        short if short.len() <= LONGEST_ARGUMENT => JobSpec::command(["/bin/sh", "-c", &short]),
        long => JobSpec::script(
            JobScript { text: format!("#!/bin/sh\n{long}").into(), options: Options::default() },
            ["sh"],
        ),
    }
}

/// Fills in and parses one job option. Returns `None` for a variable that is to be passed on but is
/// not set.
fn job_option(
    (syntax, Located { text, .. }): &OptionSetting,
    values: Placeholders,
) -> Result<Option<JobOption>, Invalid> {
    let value: Vec<u8> = match syntax.name {
        "pre-exec" | "post-exec" => values.command(text)?.into(),
        "stdout" | "stderr" | "checkpoint-dir" => {
            values.text(text, |it| it.replace('%', "%%"))?.into()
        }
        "env" if !text.contains('=') => match std::env::var_os(text) {
            Some(value) => [text.as_bytes(), b"=", value.as_encoded_bytes()].concat(),
            None => return Ok(None),
        },
        _ => values.text(text, str::to_owned)?.into(),
    };
    syntax
        .parse(Some(&value))
        .map(Some)
        .map_err(|why| invalid!("{}", why.0.trim_start_matches("--")))
}
