//! The items that an entry fans out over: from lists, ranges, globs and sample sheets, their
//! products, and the groups of `by`.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use xce_cli::format::joined;
use xce_model::limits::{NAME_BYTES, STEPS_PER_FLOW};
use xce_model::text::suggestion;
use xce_model::{Invalid, indexes, invalid};

use super::{Expansion, checked, literally, too_many_steps};
use crate::language::document::{OneOrList, StepEntry};
use crate::language::glob::{Captures, Glob};
use crate::language::placeholders::{
    Globals, Segment, Value, Values, names_in, normal_name, spelt,
};
use crate::language::sheet::{Row, Sheet};
use crate::paths::overlapping;

type Name = Rc<str>;

#[derive(Debug, Clone, Default)]
pub struct Item {
    pub values: Values,
    /// The names whose values tell the item from the others.
    pub keys: Vec<Name>,
    /// What stands in the brackets of the step's name.
    pub label: Vec<String>,
    /// The matched files, which are the step's first inputs.
    pub files: Vec<String>,
    /// The sheet and the line that the item comes from.
    row: Option<String>,
    /// The steps whose results may add items like this one.
    pub awaits: Vec<usize>,
    pub awaits_after: bool,
}

impl Item {
    fn of(name: &Name, value: Value) -> Self {
        let values = Values { named: vec![(name.clone(), value)], is_open: false };
        Self { values, ..Self::default() }.keyed_by(vec![name.clone()])
    }

    fn keyed_by(self, keys: Vec<Name>) -> Self {
        let text = |key: &Name| self.values.get(key).and_then(Value::text).unwrap_or("*").into();
        Self { label: keys.iter().map(text).collect(), keys, ..self }
    }

    /// Whether the item only stands for items that are not yet known.
    pub fn is_pending(&self) -> bool {
        self.keys.iter().any(|key| self.values.get(key) == Some(&Value::Pending))
    }

    /// Adds the sheet's line to an error about the item.
    pub fn locate(&self, why: Invalid) -> Invalid {
        match &self.row {
            Some(row) => invalid!("{why} (the row is {row})"),
            None => why,
        }
    }

    fn times(&self, other: &Self) -> Result<Self, Invalid> {
        let mut both = self.clone();
        for (name, value) in &other.values.named {
            match both.values.named.iter_mut().find(|(own, _)| own == name) {
                None => both.values.named.push((name.clone(), value.clone())),
                Some((_, own)) => match (self.keys.contains(name), other.keys.contains(name)) {
                    (true, true) => {
                        return Err(invalid!("two lists of `each` give the name {name}"));
                    }
                    (true, false) => {}
                    (false, true) => *own = value.clone(),
                    (false, false) => {
                        *own = Value::Unusable("two lists of `each` give this name".into())
                    }
                },
            }
        }
        both.values.is_open |= other.values.is_open;
        both.keys.extend(other.keys.iter().cloned());
        both.label.extend(other.label.iter().cloned());
        both.row = both.row.or(other.row.clone());
        both.absorb(other);
        Ok(both)
    }

    fn absorb(&mut self, other: &Self) {
        self.files.extend(other.files.iter().cloned());
        self.awaits.extend(&other.awaits);
        self.awaits_after |= other.awaits_after;
    }

    fn bytes(&self) -> usize {
        let texts = self.label.iter().chain(&self.files).map(|text| text.len() + 24);
        texts.sum::<usize>() + 40 * self.values.named.len() + 8 * self.awaits.len()
    }
}

/// One item for each combination of these names' values. Another name stays usable if no group has
/// two values for it.
fn grouped(items: &[Item], keys: &[Name], globals: &Globals) -> Result<Vec<Item>, Invalid> {
    let (mut groups, mut positions) = (Vec::<Item>::new(), HashMap::new());
    let mut varying = HashSet::new();
    for item in items {
        let key = Vec::from_iter(keys.iter().map(|key| item.values.get(key)));
        let Some(&position) = positions.get(&key) else {
            positions.insert(key, groups.len());
            groups.push(item.clone().keyed_by(keys.into()));
            continue;
        };
        let group = &mut groups[position];
        for (name, own) in &mut group.values.named {
            match item.values.get(name) {
                Some(Value::Pending) => *own = Value::Pending,
                Some(other) if other != own && *own != Value::Pending => {
                    varying.insert(name.clone());
                }
                _ => {}
            }
        }
        group.absorb(item);
    }
    // An item whose key is not yet known may turn out to belong to any group.
    let unknown =
        Vec::from_iter(groups.iter().filter(|it| it.is_pending()).flat_map(|it| it.awaits.clone()));
    globals.check_room(size_of_val(&unknown[..]).saturating_mul(groups.len()))?;
    let why =
        Value::Unusable(format!("it has several values for one {}", joined(keys, " and ")).into());
    for group in &mut groups {
        group.awaits.extend(&unknown);
        for (_, value) in group.values.named.iter_mut().filter(|(name, _)| varying.contains(name)) {
            *value = why.clone();
        }
    }
    Ok(groups)
}

impl Expansion<'_> {
    /// An entry's items, and the globs and sheets that they came from.
    pub(super) fn items(&self, entry: &StepEntry) -> Result<(Vec<Item>, Vec<Glob>), Invalid> {
        let error_at = |at| self.error_at(&entry.name.text, at);
        if let Some(first) = entry.by.first() {
            return Ok((self.groups(entry).map_err(error_at(first.at))?, Vec::new()));
        }
        let (mut product, mut sources, mut done) =
            (vec![Item::default()], Vec::new(), HashSet::new());
        for (_, list) in &entry.each {
            // The keys that name the same sheet or glob choose their values together.
            let is_same = |other: &OneOrList| match (list, other) {
                (OneOrList::One(a), OneOrList::One(b)) => a.text == b.text,
                _ => std::ptr::eq(list, other),
            };
            let keys = entry.each.iter().filter(|(_, other)| is_same(other));
            let mut keys =
                Vec::from_iter(keys.filter_map(|(key, _)| key.as_deref().map(Name::from)));
            keys.retain(|key| !done.contains(key));
            if keys.is_empty() && !done.is_empty() {
                continue;
            }
            let mut multiply = || {
                let items = self.list(entry, list, &keys, &mut sources)?;
                done.extend(
                    items
                        .iter()
                        .take(1)
                        .flat_map(|item| &item.keys)
                        .filter(|it| keys.contains(it))
                        .cloned(),
                );
                if product.len() * items.len() > STEPS_PER_FLOW {
                    return Err(too_many_steps());
                }
                let pairs = product
                    .iter()
                    .flat_map(|left| items.iter().map(move |right| left.times(right)));
                pairs
                    .map(|item| item.and_then(|it| self.globals.charge(it.bytes()).map(|()| it)))
                    .collect()
            };
            product = multiply().map_err(error_at(list.values()[0].at))?;
        }
        Ok((product, sources))
    }

    /// The items of one list. `keys` are the names that a table gives it, of which a plain list
    /// takes only the first.
    fn list(
        &self,
        entry: &StepEntry,
        list: &OneOrList,
        keys: &[Name],
        sources: &mut Vec<Glob>,
    ) -> Result<Vec<Item>, Invalid> {
        let no_values = Values::default();
        let (scope, name) =
            (self.scope(&no_values), keys.first().cloned().unwrap_or("item".into()));
        let item = |text: &str| Item::of(&name, Value::Text(text.into()));
        let text = match list {
            OneOrList::One(only) => &only.text,
            OneOrList::List(all) => {
                let is_param = |name: String| self.globals.params.contains_key(&name);
                let fill = |text| {
                    if names_in(text).any(is_param) {
                        scope.text(text, str::to_owned)
                    } else {
                        Ok(text.into())
                    }
                };
                return all.iter().map(|it| Ok(item(&fill(&it.text)?))).collect();
            }
        };
        match scope.as_list(text) {
            Some([]) => return Err(invalid!("`each` has no items, as {text} is empty")),
            Some(all) => return Ok(all.iter().map(|it| item(it)).collect()),
            None => {}
        }
        let segments = checked(scope.segments(text, true)?)?;
        let (items, source) = match spelt(&segments).filter(|_| !Glob::is_one(&segments)) {
            None => {
                let glob = self.folder.glob(&segments)?;
                (self.files(entry, &glob, text, &name)?, glob)
            }
            Some(text)
                if text.starts_with(|it: char| it.is_ascii_digit())
                    && !text.contains(char::is_alphabetic) =>
            {
                return Ok(range(&text)?.iter().map(|it| item(it)).collect());
            }
            Some(path) => {
                let path = self.folder.normal(&path);
                (
                    self.rows(entry, &path, keys)?,
                    self.folder.glob(&literally(vec![Segment::Written(path)]))?,
                )
            }
        };
        let is_part =
            |key: &Name| source.capture_names().contains(&&**key) || !Glob::is_one(&segments);
        let chosen = Vec::from_iter(keys.iter().filter(|key| is_part(key)).cloned());
        let items = if keys.first().is_some_and(is_part) {
            grouped(&items, &chosen, &self.globals)?
        } else {
            items
        };
        sources.push(source);
        Ok(items)
    }

    /// An item for each file that matches, which has the file's path under `name`.
    fn files(
        &self,
        entry: &StepEntry,
        glob: &Glob,
        text: &str,
        name: &Name,
    ) -> Result<Vec<Item>, Invalid> {
        let captured = Vec::from_iter(glob.capture_names().into_iter().map(Name::from));
        let path_name = if captured.contains(name) { "item".into() } else { name.clone() };
        let item = |path: Option<String>, captures: &Captures| {
            let value = |name: &Name| match captures.iter().find(|(own, _)| **own == **name) {
                Some((_, text)) => (name.clone(), Value::Text(text.as_str().into())),
                None => (name.clone(), Value::Pending),
            };
            let mut item = Item::of(
                &path_name,
                path.as_deref().map_or(Value::Pending, |it| Value::Path(it.into())),
            );
            item.values.named.extend(captured.iter().filter(|it| **it != path_name).map(value));
            let keys = [&item.keys[..], &captured].concat();
            if glob.captures_everything() {
                item = item.keyed_by(captured.clone());
            }
            Item { keys, files: Vec::from_iter(path), ..item }
        };
        let unknown = || item(None, &Vec::new());
        let (awaits, awaits_after) =
            (self.undeclared_makers(entry, &Values::default(), glob), self.awaits_after(entry));
        if awaits_after || !awaits.is_empty() {
            return Ok(vec![Item { awaits, awaits_after, ..unknown() }]);
        }
        let matches = self.matches(glob, self.instances.len())?;
        if matches.paths.is_empty() && matches.awaits.is_empty() {
            return Err(invalid!("{text} matches no file, and no output of a step above"));
        }
        self.passed_over.borrow_mut().extend(matches.leftovers);
        let known = matches.paths.into_iter().map(|path| {
            let captures = glob.captures(&path[glob.base.len()..]).unwrap_or_default();
            item(Some(path), &captures)
        });
        let pending = matches
            .awaits
            .iter()
            .map(|(step, captures)| Item { awaits: vec![*step], ..item(None, captures) });
        Ok(known.take(STEPS_PER_FLOW + 1).chain(pending).collect())
    }

    /// Whether a step in `after` has yet to run, and so may yet make files that the entry fans out over.
    fn awaits_after(&self, entry: &StepEntry) -> bool {
        let mut plain = entry.after.iter().filter(|step| names_in(&step.text).next().is_none());
        plain.any(|step| !self.settled.contains(&step.text))
    }

    /// An item for each row of a sample sheet, which must have the columns in `required`.
    fn rows(&self, entry: &StepEntry, path: &str, required: &[Name]) -> Result<Vec<Item>, Invalid> {
        let place = self.folder.real_path(path);
        let maker = overlapping(&self.places, &place).next().map(|(_, origin)| origin.step);
        let awaits =
            Vec::from_iter(maker.filter(|&it| !self.settled.contains(&self.instances[it].name)));
        let exists = self.folder.join(path).exists();
        let awaits_after = maker.is_none() && !exists && self.awaits_after(entry);
        if awaits_after || !awaits.is_empty() {
            let values = Values { named: Vec::new(), is_open: true };
            return Ok(vec![
                Item { values, awaits, awaits_after, ..Item::default() }
                    .keyed_by(vec!["row".into()]),
            ]);
        }
        if !exists && !self.project.sheets.borrow().contains_key(path) {
            return Err(invalid!(
                "{path} is not a range, a glob or a sample sheet that exists; write a list in brackets"
            ));
        }
        let sheet =
            Sheet::parse(path, &self.project.sheet(path, maker.is_some())?, &self.used_names)?;
        let all_columns =
            || sheet.columns.iter().map(|it| &**it).chain(sheet.unused.iter().map(String::as_str));
        let in_paths =
            entry.inputs.iter().chain(&entry.outputs).flat_map(|it| names_in(&it.value.text));
        let in_paths = in_paths
            .filter(|name| entry.each.len() == 1 && !self.globals.params.contains_key(name));
        for name in required.iter().map(|it| it.to_string()).chain(in_paths) {
            if !sheet.columns.iter().any(|column| **column == *name) {
                let (near, all) =
                    (suggestion(&name, all_columns()), joined(all_columns().take(20), ", "));
                return Err(invalid!("{path} has no column {name}, but {all}{near}"));
            }
        }
        let keys = row_keys(entry, &sheet);
        let item = |row: &Row| {
            let named = sheet.columns.iter().cloned().zip(row.cells.iter().cloned()).collect();
            let (values, row) =
                (Values { named, is_open: false }, Some(format!("{path}:{}", row.line)));
            let item = Item { values, row, ..Item::default() }.keyed_by(keys.clone());
            self.globals.charge(item.bytes()).map(|()| item)
        };
        sheet.rows.iter().map(item).collect()
    }

    /// An item for each combination of the `by` names among the gathered steps.
    fn groups(&self, entry: &StepEntry) -> Result<Vec<Item>, Invalid> {
        let keys = Vec::from_iter(entry.by.iter().map(|name| Name::from(normal_name(&name.text))));
        let (mut members, mut names) = (Vec::new(), BTreeSet::new());
        for gathered in entry.gather.iter().filter(|it| names_in(&it.value.text).next().is_none()) {
            let (steps, _) = self
                .gathered(&gathered.value.text)
                .map_err(|why| invalid!("{why} (`by` sees only the steps above)"))?;
            for (&step, item) in steps.iter().map(|step| (step, &self.instances[*step].item)) {
                names.extend(item.values.named.iter().map(|(name, _)| &**name));
                let is_usable =
                    |key: &Name| !matches!(item.values.get(key), None | Some(Value::Unusable(_)));
                if keys.iter().all(is_usable) {
                    let awaits = Vec::from_iter(item.is_pending().then_some(step));
                    let mut values = item.values.clone();
                    // A group has no one matched file.
                    values.named.retain(|(name, _)| &**name != "item" || keys.contains(name));
                    members.push(Item { values, awaits, ..Item::default() });
                    self.globals.charge(item.bytes())?;
                }
            }
        }
        match members.is_empty() {
            true => Err(invalid!(
                "no gathered step has a value for {}{}",
                joined(&keys, " and "),
                suggestion(&keys[0], names)
            )),
            false => grouped(&members, &keys, &self.globals),
        }
    }
}

/// The columns that name a sheet's steps: those in the outputs, or else the first few that tell the
/// rows apart.
fn row_keys(entry: &StepEntry, sheet: &Sheet) -> Vec<Name> {
    let mut keys = Vec::new();
    for name in entry.outputs.iter().flat_map(|it| names_in(&it.value.text)).map(Name::from) {
        if sheet.columns.contains(&name) && !keys.contains(&name) {
            keys.push(name);
        }
    }
    let is_unique = |&count: &usize| {
        HashSet::<_>::from_iter(sheet.rows.iter().map(|row| &row.cells[..count])).len()
            == sheet.rows.len()
    };
    let most = sheet.columns.len().min(8);
    if keys.is_empty() {
        sheet.columns[..(1..most).find(is_unique).unwrap_or(most)].into()
    } else {
        keys
    }
}

/// The numbers of a range such as `001-100`, padded as its bounds are.
fn range(text: &str) -> Result<Vec<String>, Invalid> {
    let numbers = indexes::parse(text)
        .map_err(|_| invalid!("{text} is not a range; write a list in brackets"))?;
    let bounds = text
        .split(',')
        .flat_map(|range| range.split(':').take(1))
        .flat_map(|range| range.split('-'));
    let padded = bounds.map(str::trim).filter(|bound| bound.starts_with('0'));
    let width = padded.map(str::len).max().unwrap_or(0).min(NAME_BYTES);
    Ok(numbers
        .into_iter()
        .take(STEPS_PER_FLOW + 1)
        .map(|number| format!("{number:0width$}"))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_that_would_await_too_much_are_refused_before_they_are_filled() {
        let keys: [Name; 2] = ["s".into(), "c".into()];
        let folder = |step: usize| {
            let mut item = Item::of(&keys[0], Value::Text(step.to_string().into()));
            item.values.named.push((keys[1].clone(), Value::Pending));
            Item { awaits: vec![step], ..item }
        };
        let folders = Vec::from_iter((0..10_000).map(folder));
        let globals = Globals::new(Default::default(), Default::default());

        let refusal = grouped(&folders, &keys, &globals).unwrap_err();
        assert!(refusal.0.contains("may take at most 256M"), "{refusal}");
        let few = grouped(&folders[..3], &keys, &globals).unwrap();
        assert!((0..3).all(|step| few.iter().all(|group| group.awaits.contains(&step))));
    }
}
