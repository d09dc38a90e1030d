//! The outputs that `--drop-intermediates` removes.

use std::collections::BTreeMap;
use std::path::Path;

use xce_cache::link_targets;

use super::targets::Selection;
use crate::paths::overlapping;
use crate::step::OutputRef;
use crate::workflow::Workflow;

/// The extensions of indexes, which are of no use without their file.
const INDEXES: [&str; 22] = [
    "bai", "csi", "crai", "tbi", "fai", "gzi", "pbi", "sbi", "bgi", "idx", "index", "ix", "dict",
    "amb", "ann", "bwt", "pac", "sa", "md5", "sha256", "sig", "asc",
];

/// The outputs that other steps name as inputs, each with those steps.
///
/// An output is kept if it is a target, if it has an index, or if a step outside the run reads it.
/// So is one that is read in part or as part of a folder, since no record could stand in for it.
pub fn find(workflow: &Workflow, selection: &Selection) -> BTreeMap<OutputRef, Vec<usize>> {
    let mut readers = BTreeMap::<_, Vec<_>>::new();
    for (position, step) in workflow.steps.iter().enumerate() {
        for origin in step.inputs.iter().filter_map(|input| input.origin) {
            readers.entry(origin).or_default().push(position);
        }
    }
    for step in &workflow.steps {
        let within =
            step.named.outputs.iter().filter(|(_, is_within)| *is_within).map(|(it, _)| it);
        for origin in step.inputs.iter().flat_map(|input| &input.overlaps).chain(within) {
            readers.remove(origin);
        }
    }
    for sheet in workflow.project.made_sheets.borrow().iter() {
        for (_, origin) in overlapping(&workflow.places, &workflow.folder.real_path(sheet)) {
            readers.remove(origin);
        }
    }
    let is_result =
        |origin: OutputRef| !readers.contains_key(&origin) || selection.outputs.contains(&origin);
    let is_kept = |&(&origin, steps): &(&OutputRef, &Vec<usize>)| {
        let file = &workflow.output(origin).path;
        let indexes_it = |&step: &usize| {
            let mut outputs = workflow.steps[step].outputs.iter().enumerate();
            outputs.any(|(output, it)| {
                is_index_of(&it.path, file) && is_result(OutputRef { step, output })
            })
        };
        is_result(origin)
            || steps.iter().any(|step| !selection.is_wanted[*step] || indexes_it(step))
    };
    readers
        .iter()
        .filter(|entry| !is_kept(entry))
        .map(|(&origin, steps)| (origin, steps.clone()))
        .collect()
}

/// Whether a path is the likes of `a.bam.bai` or `a.bai` to `a.bam`.
fn is_index_of(index: &str, file: &str) -> bool {
    index.rsplit_once('.').is_some_and(|(rest, extension)| {
        INDEXES.contains(&extension)
            && (rest == file || Path::new(file).with_extension("") == Path::new(rest))
    })
}

/// Whether a link among the outputs that these steps now have on disk depends on an intermediate.
pub fn is_linked_from(
    workflow: &Workflow,
    intermediate: OutputRef,
    steps: Vec<usize>,
    memo: &mut BTreeMap<usize, BTreeMap<String, ()>>,
) -> bool {
    let path = workflow.folder.real_path(&workflow.output(intermediate).path);
    let targets_of = |step: usize| {
        let targets = workflow.steps[step]
            .outputs
            .iter()
            .flat_map(|it| link_targets(&workflow.folder.join(&it.path)));
        targets.map(|target| (target.to_string_lossy().into_owned(), ())).collect()
    };
    steps.into_iter().any(|step| {
        overlapping(memo.entry(step).or_insert_with(|| targets_of(step)), &path).next().is_some()
    })
}
