//! A workflow as a graph of steps, each with its own command and paths.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, HashSet};
use std::path::Path;

use xce_cli::format::joined;
use xce_model::Invalid;
use xce_model::job::FlowOutput;
use xce_model::limits::{FLOW_EDGES, JOBS_PER_LIST};
use xce_model::text::suggestion;

use crate::expand::{Expanded, expand};
use crate::language::source::Located;
use crate::paths::{WorkflowFolder, overlapping};
use crate::project::Project;
use crate::step::{OutputRef, StepInput, StepNames, WorkflowStep};

pub struct Workflow<'a> {
    pub project: &'a Project,
    pub folder: &'a WorkflowFolder,
    /// The steps, in the file's order.
    pub steps: Vec<WorkflowStep>,
    /// Positions in `steps`, each after all that it needs.
    pub order: Vec<usize>,
    pub names: StepNames,
    /// The outputs by absolute path, both as written and with links resolved.
    pub places: BTreeMap<String, OutputRef>,
    /// The leftovers that globs have passed over.
    pub passed_over: BTreeSet<String>,
}

impl<'a> Workflow<'a> {
    /// Makes and checks the steps, given the names of those that are settled. Every mistake in the
    /// file is found here, except for inputs that do not exist.
    pub fn new(project: &'a Project, settled: &HashSet<String>) -> Result<Self, Invalid> {
        let Expanded { steps, places, names, passed_over } = expand(project, settled)?;
        let (folder, order) = (&project.folder, Vec::new());
        let mut workflow = Self { project, folder, steps, order, names, places, passed_over };
        workflow.link()?;
        workflow.order = workflow.sort()?;
        if workflow.steps.iter().any(|step| !step.named.outputs.is_empty()) {
            workflow.link_named();
            workflow.check_needs()?;
            workflow.order = workflow.sort()?;
        }
        Ok(workflow)
    }

    pub fn output(&self, origin: OutputRef) -> &FlowOutput {
        &self.steps[origin.step].outputs[origin.output]
    }

    pub fn error(
        &self,
        step: &WorkflowStep,
        at: usize,
        message: impl std::fmt::Display,
    ) -> Invalid {
        self.project.source.error(at, format_args!("step {}: {message}", step.name))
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

    /// Fails if an input of a wanted step is neither there nor any step's output.
    pub fn check_sources(&self, is_wanted: &[bool]) -> Result<(), Invalid> {
        let mut checked = HashSet::new();
        for (step, _) in self.steps.iter().zip(is_wanted).filter(|(_, is_wanted)| **is_wanted) {
            for StepInput { path, .. } in step.inputs.iter().filter(|input| input.origin.is_none())
            {
                if !checked.insert(&path.text) {
                    continue;
                }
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
                    _ if self.folder.join(&path.text).is_symlink() => {
                        "is a link that leads nowhere".into()
                    }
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

    fn link(&mut self) -> Result<(), Invalid> {
        let mut edges = 0;
        for position in 0..self.steps.len() {
            let mut inputs = std::mem::take(&mut self.steps[position].inputs);
            let step = &self.steps[position];
            for input in &mut inputs {
                input.origin = self.places.get(&self.folder.absolute(&input.path.text)).copied();
                // An input that is exactly an output needs no search: outputs never overlap, and
                // whatever is at that path now will be replaced.
                if input.origin.is_none() {
                    for path in self.folder.read_paths(&input.path.text) {
                        input.overlaps.extend(overlapping(&self.places, &path).map(|(_, it)| *it));
                    }
                    input.overlaps.sort_unstable();
                    input.overlaps.dedup();
                }
                if let Some(own) = input.makers().find(|origin| origin.step == position) {
                    let (input, output) = (&input.path, &self.output(own).path);
                    let why = format!(
                        "its input {} overlaps its output {output}, which is a cycle",
                        input.text
                    );
                    return Err(self.error(step, input.at, why));
                }
            }
            let mut after = BTreeSet::new();
            for name in
                BTreeMap::from_iter(step.after.iter().map(|name| (&name.text, name))).into_values()
            {
                after.extend(
                    self.names.find(&name.text).map_err(|why| self.error(step, name.at, why))?,
                );
            }
            let step = &mut self.steps[position];
            let mut needs = after.clone();
            needs.extend(inputs.iter().flat_map(StepInput::makers).map(|origin| origin.step));
            if let Some(unresolved) = &mut step.unresolved {
                unresolved.awaits.extend(after.iter().filter(|_| unresolved.awaits_after));
                needs.extend(&unresolved.awaits);
            }
            (step.inputs, step.needs) = (inputs, Vec::from_iter(needs));
            edges += step.needs.len().max(step.inputs.iter().map(|it| it.overlaps.len()).sum());
            // Stopping here bounds the memory that a workflow beyond the limit takes.
            if edges > 2 * FLOW_EDGES {
                return Err(self.too_many_needs(position));
            }
        }
        self.check_needs()
    }

    fn check_needs(&self) -> Result<(), Invalid> {
        let mut edges = 0;
        for (position, step) in self.steps.iter().enumerate() {
            edges += step.needs.len();
            if step.needs.len() > JOBS_PER_LIST || edges > FLOW_EDGES {
                return Err(self.too_many_needs(position));
            }
        }
        Ok(())
    }

    fn too_many_needs(&self, position: usize) -> Invalid {
        let why = format!(
            "a step may wait for at most {JOBS_PER_LIST} others, and a workflow may have {FLOW_EDGES} such dependencies"
        );
        self.error(&self.steps[position], self.steps[position].family.at, why)
    }

    /// Makes inputs of the other steps' outputs that commands name. A word that would close a cycle
    /// cannot be meant as an input, and is passed over.
    fn link_named(&mut self) {
        let mut ranks = vec![0; self.steps.len()];
        for (rank, &position) in self.order.iter().enumerate() {
            ranks[position] = rank;
        }
        let named = self
            .steps
            .iter()
            .enumerate()
            .flat_map(|(at, it)| it.named.outputs.iter().map(move |named| (at, *named)));
        // Those that agree with the present order come first, as they cannot close a cycle.
        let (forward, backward): (Vec<_>, Vec<_>) =
            named.partition(|(reader, (origin, _))| ranks[origin.step] < ranks[*reader]);
        let mut downstream = (usize::MAX, HashSet::new());
        let (safe, mut dependants) = (forward.len(), self.dependants());
        for (count, (reader, (origin, is_within))) in
            forward.into_iter().chain(backward).enumerate()
        {
            if count >= safe {
                if downstream.0 != reader {
                    downstream = (reader, reachable([reader], |step| &dependants[step]));
                }
                if downstream.1.contains(&origin.step) {
                    continue;
                }
            }
            dependants[origin.step].push(reader);
            let path = Located {
                text: self.output(origin).path.clone(),
                at: self.steps[reader].family.at,
            };
            let step = &mut self.steps[reader];
            step.needs.push(origin.step);
            if !is_within {
                step.inputs.push(StepInput { origin: Some(origin), ..StepInput::new(path) });
            }
        }
        for step in &mut self.steps {
            step.needs.sort_unstable();
            step.needs.dedup();
        }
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
            step => format!("{} (line {})", step.name, self.project.source.line(step.family.at)),
        });
        let WorkflowStep { name, family, .. } = &self.steps[first];
        let chain = joined(others.chain([name.clone()]), ", which needs ");
        self.project.source.error(family.at, format!("there is a cycle: step {name} needs {chain}"))
    }
}

/// The steps that can be reached from these, which are included.
pub fn reachable<'a>(
    from: impl IntoIterator<Item = usize>,
    next: impl Fn(usize) -> &'a [usize],
) -> HashSet<usize> {
    let (mut unvisited, mut seen) = (Vec::from_iter(from), HashSet::new());
    while let Some(step) = unvisited.pop() {
        if seen.insert(step) {
            unvisited.extend(next(step));
        }
    }
    seen
}
