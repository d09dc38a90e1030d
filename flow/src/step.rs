//! One step of a workflow, after fan-outs and placeholders have been expanded.

use std::collections::HashMap;

use xce_model::job::{Digest, FlowOutput, JobSpec, NamedFile};
use xce_model::text::suggestion;

use crate::language::glob::Glob;
use crate::language::source::Located;
use crate::shell::Interpreter;

pub struct WorkflowStep {
    /// The step's name, such as `count`, or `count[a.txt]` for one step of a fan-out.
    pub name: String,
    /// The `name` of its `[[step]]`.
    pub family: Located,
    pub job: JobSpec,
    /// What runs the command. A function has nothing here.
    pub interpreter: Option<Interpreter>,
    /// The declared inputs, followed by the step's library or image, and by the outputs of other
    /// steps that its command names.
    pub inputs: Vec<StepInput>,
    pub declared_inputs: usize,
    pub outputs: Vec<FlowOutput>,
    pub after: Vec<Located>,
    pub is_cached: bool,
    pub named: Named,
    /// What keeps the step from being submitted, if it depends on files that have yet to be made.
    pub unresolved: Option<Unresolved>,
    /// The positions of the steps that this one waits for, for any reason.
    pub needs: Vec<usize>,
}

/// What a step's commands name without the step declaring it.
#[derive(Default)]
pub struct Named {
    /// The inherited variables, each with a hash of its value.
    pub variables: Vec<(String, Digest)>,
    pub files: Vec<NamedFile>,
    /// Other steps' outputs, and whether the command names only something within each.
    pub outputs: Vec<(OutputRef, bool)>,
    /// The leftovers that the step would read, in an input folder or through its shell's globs.
    pub leftovers: Vec<String>,
}

#[derive(Default)]
pub struct Unresolved {
    /// The steps whose results decide the step's items or inputs.
    pub awaits: Vec<usize>,
    /// The steps in `after` decide them too.
    pub awaits_after: bool,
    /// The step stands for an unknown number of steps, whose outputs match these globs.
    pub outputs: Option<Vec<Glob>>,
}

pub struct StepInput {
    pub path: Located,
    /// The step's output that has exactly this path, if there is one.
    pub origin: Option<OutputRef>,
    /// Otherwise, the outputs that the input holds, lies in or links to.
    pub overlaps: Vec<OutputRef>,
}

impl StepInput {
    pub fn new(path: Located) -> Self {
        Self { path, origin: None, overlaps: Vec::new() }
    }

    pub fn makers(&self) -> impl Iterator<Item = OutputRef> {
        self.origin.into_iter().chain(self.overlaps.iter().copied())
    }
}

impl WorkflowStep {
    /// The globs that stand for the outputs of a fan-out whose items are not yet known.
    pub fn pending_outputs(&self) -> Option<&[Glob]> {
        self.unresolved.as_ref()?.outputs.as_deref()
    }
}

/// One output of one step, by their positions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct OutputRef {
    pub step: usize,
    pub output: usize,
}

/// The steps that a name in `after`, `gather`, `--force` or a target stands for.
#[derive(Default)]
pub struct StepNames {
    known: HashMap<String, Vec<usize>>,
    /// By family, the steps that stand for items which are not yet known.
    pending: HashMap<String, Vec<usize>>,
}

impl StepNames {
    pub fn add(&mut self, position: usize, name: &str, family: &str, is_pending: bool) {
        for name in [name].into_iter().chain((family != name).then_some(family)) {
            self.known.entry(name.into()).or_default().push(position);
        }
        if is_pending {
            self.pending.entry(family.into()).or_default().push(position);
        }
    }

    pub fn get(&self, name: &str) -> Option<&[usize]> {
        let pending = || self.pending.get(name.strip_suffix(']')?.split_once('[')?.0);
        self.known.get(name).or_else(pending).map(Vec::as_slice)
    }

    pub fn find(&self, name: &str) -> Result<&[usize], String> {
        self.get(name).ok_or_else(|| format!("there is no step {name}{}", self.suggestion(name)))
    }

    pub fn suggestion(&self, name: &str) -> String {
        suggestion(name, self.known.keys().map(String::as_str))
    }
}
