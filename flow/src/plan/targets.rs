//! The steps that a run's targets need.

use std::collections::BTreeSet;
use std::path::Path;

use xce_model::text::{printable, suggestion};
use xce_model::{Invalid, invalid};

use crate::language::glob::{Component, overlap};
use crate::paths::overlapping;
use crate::step::OutputRef;
use crate::workflow::{Workflow, reachable};

pub struct Selection {
    /// Whether the run is for each step, by position.
    pub is_wanted: Vec<bool>,
    /// The outputs that were asked for, and so are no intermediates.
    pub outputs: BTreeSet<OutputRef>,
}

impl Selection {
    /// A target is a step's name, or a path from `cwd` or else from the workflow's folder. With no
    /// targets, every step is wanted.
    pub fn of(workflow: &Workflow, targets: &[String], cwd: &str) -> Result<Self, Invalid> {
        let (mut steps, mut outputs) = (Vec::new(), BTreeSet::new());
        for target in targets {
            if let Some(named) = workflow.names.get(target) {
                steps.extend(named);
                for &step in named {
                    outputs.extend(
                        (0..workflow.steps[step].outputs.len())
                            .map(|output| OutputRef { step, output }),
                    );
                }
                continue;
            }
            let before = steps.len();
            for path in [&Path::new(cwd).join(target).to_string_lossy(), target.as_str()] {
                if steps.len() == before {
                    let path = workflow.folder.real_path(path);
                    let made =
                        Vec::from_iter(overlapping(&workflow.places, &path).map(|(_, it)| *it));
                    steps.extend(
                        made.iter()
                            .map(|origin| origin.step)
                            .chain(pending_makers(workflow, &path)),
                    );
                    outputs.extend(made);
                }
            }
            if steps.len() == before {
                let paths =
                    workflow.steps.iter().flat_map(|step| &step.outputs).map(|it| &*it.path);
                let near = suggestion(
                    target,
                    paths.chain(workflow.steps.iter().map(|it| &*it.family.text)),
                );
                return Err(invalid!(
                    "the target {} is neither a step nor an output{near}",
                    printable(target)
                ));
            }
        }
        let needed = reachable(steps, |step| &workflow.steps[step].needs);
        let is_wanted =
            (0..workflow.steps.len()).map(|step| targets.is_empty() || needed.contains(&step));
        Ok(Self { is_wanted: is_wanted.collect(), outputs })
    }
}

/// The fan-outs whose items are not yet known, and that may make this real path.
fn pending_makers(workflow: &Workflow, path: &str) -> Vec<usize> {
    let path = Vec::from_iter(Component::of_path(path));
    let may_make = |&step: &usize| {
        workflow.steps[step].pending_outputs().unwrap_or_default().iter().any(|glob| {
            let found = overlap(&path, &glob.absolute(&workflow.folder.real_base(glob)));
            found.is_some_and(|found| !found.is_below || glob.wants_folders)
        })
    };
    (0..workflow.steps.len()).filter(may_make).collect()
}
