//! What a glob matches: the files on disk, the outputs of steps, and files that have yet to be made.

use std::collections::BTreeMap;

use walkdir::WalkDir;
use xce_cache::{ContentHasher, Store};
use xce_model::text::printable;
use xce_model::{Invalid, invalid};

use super::Expansion;
use crate::language::document::StepEntry;
use crate::language::glob::{Captures, Component, Glob, overlap};
use crate::language::placeholders::{Values, spelt};
use crate::language::source::Located;
use crate::paths::{Kind, WorkflowFolder, overlapping, starting_with};
use crate::step::OutputRef;

/// The outputs of the fan-outs whose items are not yet known, by the text that they start with.
#[derive(Default)]
pub struct PendingOutputs(BTreeMap<String, Vec<PendingOutput>>);

struct PendingOutput {
    components: Vec<Component>,
    is_folder: bool,
    step: usize,
}

impl PendingOutputs {
    pub fn add(&mut self, pattern: &Glob, step: usize, folder: &WorkflowFolder) {
        let base = folder.real_base(pattern);
        let output = PendingOutput {
            components: pattern.absolute(&base),
            is_folder: pattern.wants_folders,
            step,
        };
        self.0.entry(base + pattern.prefix()).or_default().push(output);
    }

    /// The steps that may make something which matches these components, which start with `prefix`.
    fn makers(&self, prefix: &str, components: &[Component]) -> Vec<(usize, Captures)> {
        let shorter = prefix.char_indices().filter_map(|(at, _)| self.0.get(&prefix[..at]));
        let outputs = shorter.chain(starting_with(&self.0, prefix).map(|(_, it)| it)).flatten();
        let matching = |output: &PendingOutput| {
            let found = overlap(components, &output.components)?;
            let is_recursive = components.iter().any(Component::is_recursive);
            (!found.is_below || output.is_folder || is_recursive)
                .then_some((output.step, found.captures))
        };
        outputs.filter_map(matching).collect()
    }

    /// The steps that may make, or make something in, this path.
    pub fn makers_of(&self, path: &str, folder: &WorkflowFolder) -> Vec<usize> {
        if self.0.is_empty() {
            return Vec::new();
        }
        let path = folder.real_path(path);
        let makers = self.makers(&path, &Vec::from_iter(Component::of_path(&path)));
        makers.into_iter().map(|(step, _)| step).collect()
    }
}

#[derive(Default)]
pub struct Matches {
    /// The paths that are known to match, in order.
    pub paths: Vec<String>,
    /// The steps that may make further matches, each with the captures that those would have.
    pub awaits: Vec<(usize, Captures)>,
    /// The files that match, but that only steps which are no longer in the workflow have made.
    pub leftovers: Vec<String>,
}

impl Expansion<'_> {
    /// What a glob of the step at this position matches, other than the step's own outputs.
    pub(super) fn matches(&self, glob: &Glob, position: usize) -> Result<Matches, Invalid> {
        let base = self.folder.real_base(glob);
        let (prefix, components) = (base.clone() + glob.prefix(), glob.absolute(&base));
        let mut matches =
            Matches { awaits: self.pending.makers(&prefix, &components), ..Matches::default() };
        matches.awaits.retain(|(step, _)| *step != position);

        let mut declared = self.declared_matches(glob);
        declared.retain(|(_, origin)| origin.step != position);
        let mut is_of_outputs = !declared.is_empty();
        let holders =
            overlapping(&self.places, &base).take_while(|(path, _)| path.len() < base.len());
        for (path, origin) in holders.chain(starting_with(&self.places, &prefix)) {
            let maker = &self.instances[origin.step];
            // A glob such as `*/reads.fq` does not wait for every folder that a later step makes.
            let is_meant =
                origin.step < position || (origin.step > position && !glob.base.is_empty());
            if maker.outputs[origin.output].is_folder && is_meant {
                let made = Vec::from_iter(Component::of_path(path));
                let Some(found) = overlap(&components, &made).filter(|it| it.is_below) else {
                    continue;
                };
                is_of_outputs = true;
                if !self.settled.contains(&maker.name) {
                    matches.awaits.push((origin.step, found.captures));
                }
            }
        }
        matches.awaits.sort();
        matches.awaits.dedup();

        for (path, kind) in self.folder.matches(glob)? {
            let real = self.folder.real_path(&path);
            let holder =
                overlapping(&self.places, &real).next().filter(|(it, _)| it.len() <= real.len());
            // What is in an output's place now says nothing about what will be there.
            let is_outdated = match holder {
                Some((_, origin)) if origin.step == position => true,
                Some((place, _)) if *place == real => true,
                Some((_, origin)) => {
                    matches.awaits.binary_search_by_key(&origin.step, |it| it.0).is_ok()
                }
                None => {
                    !matches.awaits.is_empty()
                        && !self.pending.makers_of(&path, self.folder).is_empty()
                }
            };
            match kind {
                _ if is_outdated => {}
                _ if is_of_outputs && self.is_leftover(&path) => matches.leftovers.push(path),
                Kind::NotUtf8 => {
                    return Err(invalid!("the name of {} is not UTF-8", printable(path)));
                }
                Kind::Dangling => {
                    let target = std::fs::read_link(self.folder.join(&path)).unwrap_or_default();
                    return Err(invalid!(
                        "{path} is a link to {}, which does not exist",
                        target.display()
                    ));
                }
                _ => matches.paths.push(path),
            }
        }
        matches.paths.extend(declared.into_iter().map(|(path, _)| path));
        matches.paths.sort();
        matches.paths.dedup();
        Ok(matches)
    }

    /// The outputs that match, and the folders above outputs that do, as the glob spells them.
    pub(super) fn declared_matches(&self, glob: &Glob) -> Vec<(String, OutputRef)> {
        let base = self.folder.real_base(glob);
        let mut found = Vec::new();
        for (place, &origin) in starting_with(&self.places, &(base.clone() + glob.prefix())) {
            let below = &place[base.len()..];
            let is_folder = self.instances[origin.step].outputs[origin.output].is_folder;
            let folders = below.match_indices('/').map(|(slash, _)| &below[..slash]);
            let candidates = folders.chain((is_folder || !glob.wants_folders).then_some(below));
            let matching = candidates.filter(|path| glob.captures(path).is_some());
            found.extend(matching.map(|path| (format!("{}{path}", glob.base), origin)));
        }
        found
    }

    /// Whether a path is a *leftover*: it has nothing but what steps made that the workflow no longer
    /// has. A run from scratch would not find it.
    pub(super) fn is_leftover(&self, path: &str) -> bool {
        let former =
            Vec::from_iter(overlapping(&self.project.former_outputs, path).map(|(it, ())| it));
        if former.is_empty()
            || overlapping(&self.places, &self.folder.absolute(path)).next().is_some()
            || !self.pending.makers_of(path, self.folder).is_empty()
        {
            return false;
        }
        let Ok(store) = Store::open(self.project.cache.as_ref()) else { return false };
        let mut never = || false;
        let mut hasher = ContentHasher::new(&store, &mut never);
        let former = Vec::from_iter(former.into_iter().map(|it| self.folder.join(it)));
        let entries =
            WalkDir::new(self.folder.join(path)).follow_root_links(false).into_iter().flatten();
        let mut files = entries.filter(|entry| !entry.file_type().is_dir());
        files.all(|file| former.iter().any(|output| file.path().starts_with(output)))
            && former.iter().all(|output| hasher.is_as_made(output))
    }

    /// The unsettled steps that may write where a glob looks without declaring it: those that make
    /// one of the entry's plain inputs, such as a `.done` file, and name the glob's folder.
    pub(super) fn undeclared_makers(
        &self,
        entry: &StepEntry,
        values: &Values,
        glob: &Glob,
    ) -> Vec<usize> {
        let folder = glob.base.trim_end_matches('/');
        let paths =
            entry.inputs.iter().filter_map(|it| self.paths(&it.value.text, values).ok()).flatten();
        let origins = paths
            .filter(|it| !Glob::is_one(it))
            .filter_map(|it| self.places.get(&self.folder.absolute(&spelt(&it)?)));
        let place = if folder.is_empty() { glob.prefix() } else { folder };
        let may_write = |&step: &usize| {
            let maker = &self.instances[step];
            let names_place = |run: &Located| {
                let filled = self.scope(&maker.item.values).text(&run.text, str::to_owned);
                !place.is_empty() && filled.as_ref().unwrap_or(&run.text).contains(place)
            };
            !self.settled.contains(&maker.name) && maker.entry.run.as_ref().is_some_and(names_place)
        };
        origins.map(|origin| origin.step).filter(may_write).collect()
    }
}
