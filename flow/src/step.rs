//! One step of a workflow, after fan-outs and placeholders have been expanded.

use std::collections::HashMap;

use xce_model::job::{FlowOutput, JobSpec};
use xce_model::text::suggestion;

use crate::file::Located;

pub struct Step {
    /// Such as `count`, or `count[a.txt]` for one of a fan-out.
    pub name: String,
    /// The `name` of its `[[step]]`.
    pub family: Located,
    pub job: JobSpec,
    /// The declared ones, and then its library or its image.
    pub inputs: Vec<Input>,
    pub declared_inputs: usize,
    pub outputs: Vec<FlowOutput>,
    pub after: Vec<Located>,
    pub is_cached: bool,
    /// The steps that come before it, for any reason.
    pub needs: Vec<usize>,
}

pub struct Input {
    pub path: Located,
    /// The output that it is, if it is one exactly.
    pub origin: Option<Origin>,
}

/// One step's output, by positions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin {
    pub step: usize,
    pub output: usize,
}

/// The steps that a name in `after`, `gather` or `--force` stands for.
pub struct Names(HashMap<String, Vec<usize>>);

impl Names {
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
