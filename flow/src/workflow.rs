//! A workflow as a graph of steps, each with its own command and paths.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::path::Path;

use xce_cli::format::joined;
use xce_model::job::FlowOutput;
use xce_model::limits::{FLOW_EDGES, JOBS_PER_LIST};
use xce_model::text::suggestion;
use xce_model::{Invalid, invalid};

use crate::expand::Expansion;
use crate::file::{SourceFile, WorkflowDocument};
use crate::paths::{CACHE_NAME, WorkflowFolder, overlapping};
use crate::step::{OutputRef, StepInput, StepNames, WorkflowStep};

pub struct Workflow {
    pub source: SourceFile,
    pub name: String,
    pub folder: WorkflowFolder,
    /// The cache's absolute path.
    pub cache: String,
    /// The steps, in the file's order.
    pub steps: Vec<WorkflowStep>,
    /// Positions in `steps`, each after all that it needs.
    pub order: Vec<usize>,
}

impl Workflow {
    /// Reads and checks a workflow. Every mistake in the file is found here, except for inputs that
    /// do not exist.
    pub fn load(file: &Path, cache: Option<&Path>) -> Result<Self, Invalid> {
        let source = SourceFile::read(file)?;
        let (document, mut folder) = (source.parse()?, WorkflowFolder::of(file)?);
        let cache = locate_cache(cache, &document, &folder)?;
        let (steps, outputs) = Expansion::run(&source, &mut folder, &cache, &document.steps)?;
        let stem = || file.file_stem().unwrap_or_default().to_string_lossy().into();
        let name = document.name.unwrap_or_else(stem);
        let mut workflow = Self { source, name, folder, cache, steps, order: Vec::new() };
        workflow.link(&outputs)?;
        workflow.order = workflow.sort()?;
        Ok(workflow)
    }

    pub fn names(&self) -> StepNames {
        StepNames::new(self.steps.iter().map(|step| (&*step.name, &*step.family.text)))
    }

    pub fn error(
        &self,
        step: &WorkflowStep,
        at: usize,
        message: impl std::fmt::Display,
    ) -> Invalid {
        self.source.error(at, format_args!("step {}: {message}", step.name))
    }

    /// For each step, the positions of the steps that need it.
    pub fn dependants(&self) -> Vec<Vec<usize>> {
        let mut dependants = vec![Vec::new(); self.steps.len()];
        for (position, step) in self.steps.iter().enumerate() {
            for &need in step.needs.iter() {
                dependants[need].push(position);
            }
        }
        dependants
    }

    /// Fails if an input is neither there nor any step's output.
    pub fn check_sources(&self) -> Result<(), Invalid> {
        for step in &self.steps {
            for StepInput { path, .. } in step.inputs.iter().filter(|input| input.origin.is_none())
            {
                let Err(error) = self.folder.join(&path.text).metadata() else { continue };
                let is_made = |output: &FlowOutput| {
                    let [made, wanted] =
                        [&output.path, &path.text].map(|it| self.folder.real_path(it));
                    let (made, wanted) = (Path::new(&made), Path::new(&wanted));
                    made.starts_with(wanted) || (output.is_folder && wanted.starts_with(made))
                };
                if step.needs.iter().flat_map(|&need| &self.steps[need].outputs).any(is_made) {
                    continue;
                }
                let outputs = self.steps.iter().flat_map(|step| &step.outputs);
                let near = suggestion(
                    &path.text,
                    outputs
                        .map(|output| &*output.path)
                        .filter(|it| strsim::levenshtein(it, &path.text) <= 2),
                );
                let why = match error.kind() {
                    std::io::ErrorKind::NotFound => "does not exist, and no step makes it".into(),
                    _ => format!("cannot be read: {error}"),
                };
                return Err(self.error(
                    step,
                    path.at,
                    format!("the input {} {why}{near}", path.text),
                ));
            }
        }
        Ok(())
    }

    fn link(&mut self, outputs: &BTreeMap<String, OutputRef>) -> Result<(), Invalid> {
        let (names, mut edges) = (self.names(), 0);
        for position in 0..self.steps.len() {
            let (step, mut needs) = (&self.steps[position], Vec::new());
            let mut origins = Vec::with_capacity(step.inputs.len());
            for StepInput { path, .. } in &step.inputs {
                let exact = outputs.get(&self.folder.absolute(&path.text)).copied();
                origins.push(exact);
                // An input that is exactly an output needs no search: outputs never overlap, and
                // whatever is at that path now will be replaced.
                let read_paths = Vec::from_iter(
                    exact
                        .is_none()
                        .then(|| self.folder.read_paths(&path.text))
                        .into_iter()
                        .flatten(),
                );
                let near =
                    read_paths.iter().flat_map(|it| overlapping(outputs, it)).map(|(_, it)| *it);
                for origin in near.chain(exact) {
                    if origin.step == position {
                        let why = format!(
                            "its input {} overlaps its output {}, which is a cycle",
                            path.text, step.outputs[origin.output].path
                        );
                        return Err(self.error(step, path.at, why));
                    }
                    needs.push(origin.step);
                }
            }
            for name in &step.after {
                needs.extend(names.find(&name.text).map_err(|why| self.error(step, name.at, why))?);
            }
            needs.sort_unstable();
            needs.dedup();
            edges += needs.len();
            if needs.len() > JOBS_PER_LIST || edges > FLOW_EDGES {
                let why = format!(
                    "a step may wait for at most {JOBS_PER_LIST} others, and a workflow may have {FLOW_EDGES} such dependencies"
                );
                return Err(self.error(step, step.family.at, why));
            }
            let step = &mut self.steps[position];
            for (input, origin) in step.inputs.iter_mut().zip(origins) {
                input.origin = origin;
            }
            step.needs = needs;
        }
        Ok(())
    }

    /// Sorts the steps topologically, as near to the file's order as the dependencies allow, since
    /// older jobs start first.
    fn sort(&self) -> Result<Vec<usize>, Invalid> {
        let dependants = self.dependants();
        let mut unmet: Vec<_> = self.steps.iter().map(|step| step.needs.len()).collect();
        let mut ready: BinaryHeap<_> =
            (0..unmet.len()).filter(|&it| unmet[it] == 0).map(Reverse).collect();
        let mut order = Vec::with_capacity(unmet.len());
        while let Some(Reverse(step)) = ready.pop() {
            order.push(step);
            for &dependant in &dependants[step] {
                unmet[dependant] -= 1;
                if unmet[dependant] == 0 {
                    ready.push(Reverse(dependant));
                }
            }
        }
        match unmet.iter().position(|&count| count > 0) {
            Some(stuck) => Err(self.cycle(stuck, &unmet)),
            None => Ok(order),
        }
    }

    /// Describes a cycle. Every unsorted step needs another unsorted step, so following those needs
    /// must come round.
    fn cycle(&self, stuck: usize, unmet: &[usize]) -> Invalid {
        const NAMED: usize = 12;
        let next = |&step: &usize| self.steps[step].needs.iter().copied().find(|&it| unmet[it] > 0);
        let walk = |from| std::iter::successors(Some(from), next);
        let inside = walk(stuck).nth(unmet.len()).unwrap_or(stuck);
        let first = walk(inside).take(unmet.len()).min().unwrap_or(inside);
        let others = walk(first).skip(1).take_while(|&step| step != first).enumerate();
        let others = others.take(NAMED + 1).map(|(count, step)| match &self.steps[step] {
            _ if count == NAMED => "further steps".into(),
            step => format!("{} (line {})", step.name, self.source.line(step.family.at)),
        });
        let WorkflowStep { name, family, .. } = &self.steps[first];
        let chain = joined(others.chain([name.clone()]), ", which needs ");
        self.source.error(family.at, format!("there is a cycle: step {name} needs {chain}"))
    }
}

/// The cache's absolute path: `--cache`, or else the file's `cache`, or else the default.
pub fn locate_cache(
    given: Option<&Path>,
    document: &WorkflowDocument,
    folder: &WorkflowFolder,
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
