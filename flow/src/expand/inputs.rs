//! A step's inputs: its matched files, its `inputs`, and the outputs that it gathers.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use xce_cli::format::joined;
use xce_model::{Invalid, invalid};

use super::items::Item;
use super::{Expansion, StepInstance};
use crate::language::document::Labelled;
use crate::language::glob::Glob;
use crate::language::placeholders::{PathList, Segment, Value, normal_name, spelt};
use crate::language::source::Located;
use crate::paths::Kind;
use crate::step::Unresolved;

/// For one entry, the steps of each fan-out that it gathers, by the values that they share with it.
pub type GatherIndexes = HashMap<String, GatherIndex>;

pub struct GatherIndex {
    shared: Vec<Rc<str>>,
    steps: HashMap<Vec<String>, Vec<usize>>,
    /// The steps that have a pending value for one of the shared names.
    uncertain: Vec<usize>,
}

impl Expansion<'_> {
    /// The inputs of the step at this position, with their places in the file and as its command sees
    /// them.
    pub(super) fn inputs(
        &self,
        position: usize,
        after: &[Located],
        indexes: &mut GatherIndexes,
        unresolved: &mut Unresolved,
    ) -> Result<(Vec<Located>, PathList), Invalid> {
        let StepInstance { entry, name, item, .. } = &self.instances[position];
        let (mut inputs, mut list) = (Vec::new(), PathList::default());
        let declared = entry.inputs.iter().map(|input| (input, false));
        for (Labelled { label, value }, is_gathered) in
            declared.chain(entry.gather.iter().map(|it| (it, true)))
        {
            let paths = match is_gathered {
                _ if self.scope(&item.values).has_pending(&value.text) => Ok(Vec::new()),
                true => self.gather(item, &value.text, indexes, unresolved),
                false => self.resolve(position, &value.text, after, unresolved),
            };
            let charged = |paths: Vec<String>| {
                paths.iter().try_for_each(|it| self.globals.charge(it.len())).map(|()| paths)
            };
            let paths = paths
                .and_then(charged)
                .map_err(|why| self.error_at(name, value.at)(item.locate(why)))?;
            if let Some(label) =
                label.clone().or(is_gathered.then(|| normal_name(&value.text).into()))
            {
                list.named.entry(label).or_default().extend(paths.iter().cloned());
            }
            inputs.extend(paths.into_iter().map(|text| Located { text, at: value.at }));
        }
        let mut seen = HashSet::<_>::from_iter(inputs.iter().map(|input| input.text.clone()));
        let matched = item.files.iter().filter(|file| !seen.contains(*file));
        inputs.splice(
            ..0,
            Vec::from_iter(matched.map(|file| Located { text: file.clone(), at: entry.name.at })),
        );
        seen.clear();
        inputs.retain(|input| seen.insert(input.text.clone()));
        list.all = inputs.iter().map(|input| input.text.clone()).collect();
        Ok((inputs, list))
    }

    /// The paths that one entry of `inputs` stands for.
    fn resolve(
        &self,
        position: usize,
        template: &str,
        after: &[Located],
        unresolved: &mut Unresolved,
    ) -> Result<Vec<String>, Invalid> {
        let StepInstance { entry, item, .. } = &self.instances[position];
        let mut all = Vec::new();
        for segments in self.paths(template, &item.values)? {
            let Some(path) = spelt(&segments).map(|path| self.folder.normal(&path)) else {
                continue;
            };
            let is_declared = || self.places.contains_key(&self.folder.absolute(&path));
            // Brackets are common in names, so a path that exists with them is no glob.
            let is_wild =
                |it: &Segment| matches!(it, Segment::Written(text) if text.contains(['*', '?']));
            if !Glob::is_one(&segments)
                || (!segments.iter().any(is_wild)
                    && (is_declared() || self.folder.join(&path).exists()))
            {
                let mut makers = self.pending.makers_of(&path, self.folder);
                makers.retain(|&maker| maker != position);
                let is_source = || {
                    self.folder.kind(&path) == Kind::File
                        && !self.project.former_outputs.contains_key(&path)
                };
                if makers.is_empty() || is_declared() || is_source() {
                    all.push(path);
                } else {
                    unresolved.awaits.extend(makers);
                }
                continue;
            }
            let glob = self.folder.glob(&segments)?;
            let makers = self.undeclared_makers(entry, &item.values, &glob);
            let awaits_after = after.iter().any(|step| !self.settled.contains(&step.text));
            if awaits_after || !makers.is_empty() {
                unresolved.awaits.extend(makers);
                unresolved.awaits_after |= awaits_after;
                continue;
            }
            let matches = self.matches(&glob, position)?;
            if matches.paths.is_empty() && matches.awaits.is_empty() {
                return Err(invalid!("the input {path} matches no file, and no step's output"));
            }
            if matches.awaits.is_empty() {
                self.passed_over.borrow_mut().extend(matches.leftovers);
            }
            self.globals.charge(8 * matches.awaits.len())?;
            unresolved.awaits.extend(matches.awaits.into_iter().map(|(step, _)| step));
            all.extend(matches.paths);
        }
        Ok(all)
    }

    /// The steps that an entry of `gather` names, and the name of the one output that it takes of
    /// each, as in `align.bam`.
    pub(super) fn gathered(&self, text: &str) -> Result<(&[usize], Option<String>), Invalid> {
        let with_output = text.rsplit_once('.').filter(|_| self.names.get(text).is_none());
        let Some((steps, output)) =
            with_output.and_then(|(step, output)| Some((self.names.get(step)?, output)))
        else {
            return Ok((self.names.find(text).map_err(Invalid)?, None));
        };
        let (maker, output) = (self.instances[steps[0]].entry, normal_name(output).into_owned());
        match maker.outputs.iter().any(|it| it.label.as_ref() == Some(&output)) {
            true => Ok((steps, Some(output))),
            false => Err(invalid!("step {} has no output named {output}", maker.name.text)),
        }
    }

    /// The outputs of the named steps that agree with the item.
    fn gather(
        &self,
        item: &Item,
        template: &str,
        indexes: &mut GatherIndexes,
        unresolved: &mut Unresolved,
    ) -> Result<Vec<String>, Invalid> {
        let text = self.scope(&item.values).text(template, str::to_owned)?;
        let (steps, label) = self.gathered(&text)?;
        if self.instances[steps[0]].entry.outputs.is_empty() {
            return Err(invalid!("step {text} has no outputs to gather; use `after`"));
        }
        // A step that is named with its item is taken whatever its values.
        let agreeing = match text.contains('[') {
            true => steps.into(),
            false if item.is_pending() => return Ok(Vec::new()),
            false => self.agreeing(
                item,
                indexes.entry(text.clone()).or_insert_with(|| self.index(item, steps)),
                &text,
            )?,
        };
        self.globals.charge(8 * agreeing.len())?;
        self.check_unnamed_item(item, &agreeing)?;
        let mut paths = Vec::new();
        for (step, maker) in agreeing.into_iter().map(|step| (step, &self.instances[step])) {
            unresolved.awaits.extend(maker.item.is_pending().then_some(step));
            let outputs = maker.outputs.iter().enumerate();
            let taken = outputs
                .filter(|&(at, _)| label.is_none() || maker.label_of(at) == label.as_deref());
            paths.extend(taken.map(|(_, output)| output.path.clone()));
        }
        Ok(paths)
    }

    /// Refuses to give a step for the item `liver` every sample's files, where it most likely wants
    /// those of the sample `liver`.
    fn check_unnamed_item(&self, item: &Item, gathered: &[usize]) -> Result<(), Invalid> {
        let Some(own) =
            item.values.get("item").and_then(Value::text).filter(|_| item.keys.len() == 1)
        else {
            return Ok(());
        };
        for other in gathered.iter().map(|&step| &self.instances[step].item) {
            let is_alike = |key: &&Rc<str>| {
                &***key != "item" && other.values.get(key).and_then(Value::text) == Some(own)
            };
            if let Some(key) = other.keys.iter().find(is_alike) {
                return Err(invalid!(
                    "this would gather every {key}; for one, write by = \"{key}\", and for all, give the list another name in a table"
                ));
            }
        }
        Ok(())
    }

    /// Two steps are matched by the names that tell either from its like, and that both have.
    fn index(&self, item: &Item, steps: &[usize]) -> GatherIndex {
        let items = || steps.iter().map(|&step| (step, &self.instances[step].item));
        let typical = items().map(|(_, it)| it).min_by_key(|it| it.is_pending()).unwrap_or(item);
        let has = |item: &Item, name: &str| {
            !matches!(item.values.get(name), None | Some(Value::Unusable(_)))
        };
        let mut shared = Vec::from_iter(item.keys.iter().chain(&typical.keys).cloned());
        shared.retain(|name| &**name != "item" && has(item, name) && has(typical, name));
        shared.sort();
        shared.dedup();
        let mut index = GatherIndex { shared, steps: HashMap::new(), uncertain: Vec::new() };
        for (step, other) in items() {
            match index.key(other) {
                Some(key) => index.steps.entry(key).or_default().push(step),
                None => index.uncertain.push(step),
            }
        }
        index
    }

    fn agreeing(
        &self,
        item: &Item,
        index: &GatherIndex,
        family: &str,
    ) -> Result<Vec<usize>, Invalid> {
        let may_agree = |&step: &usize| {
            let texts = |name: &Rc<str>| {
                [item, &self.instances[step].item]
                    .map(|it| it.values.get(name).and_then(Value::text))
            };
            index.shared.iter().all(|name| !matches!(texts(name), [Some(a), Some(b)] if a != b))
        };
        let mut steps: Vec<_> = match index.key(item) {
            Some(key) => index.steps.get(&key).cloned().unwrap_or_default(),
            None => index.steps.values().flatten().copied().filter(may_agree).collect(),
        };
        steps.extend(index.uncertain.iter().copied().filter(may_agree));
        steps.sort_unstable();
        if steps.is_empty() {
            let value = |name: &Rc<str>| {
                format!(
                    "{name} = {}",
                    item.values.get(name).and_then(Value::text).unwrap_or_default()
                )
            };
            return Err(invalid!(
                "no step of {family} has {}",
                joined(index.shared.iter().map(value), " and ")
            ));
        }
        Ok(steps)
    }
}

impl GatherIndex {
    fn key(&self, item: &Item) -> Option<Vec<String>> {
        self.shared.iter().map(|name| Some(item.values.get(name)?.text()?.into())).collect()
    }
}
