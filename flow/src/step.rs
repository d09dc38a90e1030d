//! One step of a workflow, after fan-outs and placeholders have been expanded.

use std::collections::HashMap;

use xce_model::job::{FlowOutput, JobSpec};
use xce_model::text::suggestion;

use crate::file::Located;

pub struct WorkflowStep {
    /// The step's name, such as `count`, or `count[a.txt]` for one step of a fan-out.
    pub name: String,
    /// The `name` of its `[[step]]`.
    pub family: Located,
    pub job: JobSpec,
    /// The declared inputs, followed by the step's library or image.
    pub inputs: Vec<StepInput>,
    pub declared_inputs: usize,
    pub outputs: Vec<FlowOutput>,
    pub after: Vec<Located>,
    pub is_cached: bool,
    /// The positions of the steps that this one waits for, for any reason.
    pub needs: Vec<usize>,
}

pub struct StepInput {
    pub path: Located,
    /// The step's output that has exactly this path, if there is one.
    pub origin: Option<OutputRef>,
}

/// One output of one step, by their positions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct OutputRef {
    pub step: usize,
    pub output: usize,
}

/// The steps that a name in `after`, `gather` or `--force` stands for.
pub struct StepNames(HashMap<String, Vec<usize>>);

impl StepNames {
    pub fn new<'a>(steps: impl Iterator<Item = (&'a str, &'a str)>) -> Self {
        let mut names = HashMap::<_, Vec<_>>::new();
        for (position, (name, family)) in steps.enumerate() {
            for name in [name].into_iter().chain((family != name).then_some(family)) {
                names.entry(name.into()).or_default().push(position);
            }
        }
        Self(names)
    }

    pub fn find(&self, name: &str) -> Result<&[usize], String> {
        let near = || suggestion(name, self.0.keys().map(String::as_str));
        self.0
            .get(name)
            .map(Vec::as_slice)
            .ok_or_else(|| format!("there is no step {name}{}", near()))
    }
}
