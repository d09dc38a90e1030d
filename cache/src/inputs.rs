//! A step's inputs as its shepherd finds them before the step runs, and what has become of them
//! afterwards.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Instant;

use walkdir::WalkDir;
use xce_model::JobId;
use xce_model::job::{Digest, Expected, ExpectedContent, Files, FlowId, NamedFile};
use xce_model::text::printable;
use xce_model::units::Span;

use crate::dependencies::{Changes, is_named_file};
use crate::lag::{Survey, refresh_folder_of};
use crate::{
    ContentHasher, Dependencies, Error, LAG_LIMIT, Receipt, Result, Sighting, Store, shown, tree,
    wait_for_view,
};

/// A file's digest, and its survey from just before it was read.
#[derive(Clone, Copy)]
struct Reading {
    survey: Survey,
    digest: Digest,
}

impl Reading {
    fn of(hasher: &mut ContentHasher, path: &Path) -> Result<Self> {
        let nodes = tree::list(path, hasher.store.root())?;
        Ok(Self { survey: Survey::of(&nodes), digest: hasher.hash_tree(&nodes, false)?.digest() })
    }
}

pub(crate) struct Inputs<'a> {
    files: &'a Files,
    folder: &'a Path,
    /// The readings of the inputs, and of the named files that exist, by absolute path.
    readings: HashMap<PathBuf, Reading>,
    /// The paths among `readings` that other steps made.
    made: Vec<PathBuf>,
    /// The files in each named folder that changed while the step last ran. They have readings too.
    within: HashMap<&'a str, Vec<String>>,
}

/// Why a result is not to be cached.
pub(crate) enum Spoilt {
    /// The result may be sound.
    Uncacheable(String),
    /// The step has read something other than what an earlier step made.
    Wrong(String),
}

impl<'a> Inputs<'a> {
    /// Reads the inputs, once this host shows them as the planner saw them or as the earlier steps
    /// of this `stage` made them.
    pub fn read(
        hasher: &mut ContentHasher,
        files: &'a Files,
        folder: &'a Path,
        stage: FlowId,
    ) -> Result<Self> {
        let mut inputs = Self {
            files,
            folder,
            readings: HashMap::new(),
            made: Vec::new(),
            within: HashMap::new(),
        };
        // A receipt lists a whole folder, of which a step may read thousands of files.
        let mut receipts = HashMap::new();
        for expected in &files.expected {
            inputs.await_input(hasher, expected, stage, &mut receipts)?;
        }
        let outputs = files.outputs.iter().map(|output| &output.path).zip(&files.output_versions);
        let named = files.named.iter().filter_map(|it| Some((&it.path, it.version.as_ref()?)));
        let sightings = outputs.chain(named).map(|(path, &version)| {
            (folder.join(path), Sighting { version, at: files.planned_at })
        });
        hasher.store.catch_up(sightings, Instant::now() + LAG_LIMIT, hasher.must_stop);

        for path in files.inputs.iter().map(|input| folder.join(input)) {
            if let Entry::Vacant(unread) = inputs.readings.entry(path) {
                let reading = Reading::of(hasher, unread.key())?;
                unread.insert(reading);
            }
        }
        for named in files.named.iter().filter(|named| is_named_file(named, folder)) {
            let path = folder.join(&named.path);
            if let Ok(reading) = Reading::of(hasher, &path) {
                inputs.readings.insert(path, reading);
            }
        }
        inputs.read_changed_folders(hasher);
        Ok(inputs)
    }

    fn read_changed_folders(&mut self, hasher: &mut ContentHasher) {
        let (files, folder, mut changes) = (self.files, self.folder, None);
        for named in files.named.iter().filter(|it| it.may_be_folder && !it.is_destination) {
            let top = folder.join(&named.path);
            if !self.readings.contains_key(&top)
                || !changes
                    .get_or_insert_with(|| hasher.store.changed_by(files))
                    .contains_key(&named.path)
            {
                continue;
            }
            let entries = WalkDir::new(top).min_depth(1).sort_by_file_name().into_iter();
            let entries = entries.filter_entry(|entry| entry.path() != Path::new(&files.cache));
            for entry in entries.flatten().filter(|entry| !entry.file_type().is_dir()) {
                let name = entry.path().strip_prefix(folder).ok().and_then(Path::to_str);
                if let Some((name, reading)) = name.zip(Reading::of(hasher, entry.path()).ok()) {
                    self.within.entry(&named.path).or_default().push(name.into());
                    self.readings.entry(entry.path().into()).or_insert(reading);
                }
            }
        }
    }

    fn await_input(
        &mut self,
        hasher: &mut ContentHasher,
        expected: &Expected,
        stage: FlowId,
        receipts: &mut HashMap<JobId, Option<Receipt>>,
    ) -> Result<()> {
        let (files, store, deadline) = (self.files, hasher.store, Instant::now() + LAG_LIMIT);
        let Some(name) = files.inputs.get(expected.input as usize) else { return Ok(()) };
        let input = self.folder.join(name);
        let (path, digest, since) = match expected.content {
            ExpectedContent::Source(digest) | ExpectedContent::Made(digest) => {
                (input, digest, files.planned_at)
            }
            ExpectedContent::Pending(step, output) => {
                let job = step.job(stage);
                let receipt = receipts.entry(job).or_insert_with(|| {
                    store.await_receipt(&files.run, job, deadline, hasher.must_stop)
                });
                let made = receipt.as_ref().and_then(|receipt| {
                    let content = receipt.contents.as_ref()?.get(output as usize)?;
                    Some((receipt.sightings.get(output as usize)?, content))
                });
                let ((output, seen), content) = made.ok_or_else(|| {
                    Error(format!(
                        "cannot find the receipt of job {job} in {}",
                        shown(store.root())
                    ))
                })?;
                // A step that reads one file of a large folder need not hash the others.
                let inner = input.strip_prefix(output).ok().and_then(Path::to_str);
                match inner.filter(|it| !it.is_empty()).and_then(|inner| content.part(inner)) {
                    Some(Some(part)) => (input, part.digest(), seen.at),
                    Some(None) => {
                        return Err(Error(format!("job {job} did not make {}", printable(name))));
                    }
                    // The whole output has been read for an earlier input.
                    None if self.readings.contains_key(Path::new(output)) => return Ok(()),
                    None => (output.into(), content.digest(), seen.at),
                }
            }
        };
        let is_source = matches!(expected.content, ExpectedContent::Source(_));
        let is_later = |survey: Survey| match is_source {
            true => survey.written_at.max(survey.listed_at) >= since,
            false => survey.written_at > since,
        };
        let mut last: Option<Reading> = None;
        let settled = wait_for_view(deadline, hasher.must_stop, |must_stop| {
            // A large file is not hashed over and over while nothing about it changes.
            if last.is_none_or(|last| last.survey != store.survey(&path)) {
                last = Reading::of(&mut ContentHasher::new(store, must_stop), &path).ok();
            }
            let settled = last.filter(|it| it.digest == digest || is_later(it.survey));
            if settled.is_none() {
                refresh_folder_of(&path);
            }
            settled
        });
        let name = shown(path.strip_prefix(self.folder).unwrap_or(&path));
        let why = match settled {
            Some(reading) if reading.digest == digest || is_source => {
                if !is_source {
                    self.made.push(path.clone());
                }
                self.readings.insert(path, reading);
                return Ok(());
            }
            Some(_) => "was changed after its step had made it".into(),
            None => format!(
                "is {} on this host, even after {}",
                if last.is_some() { "not as the run expects it" } else { "missing" },
                Span(LAG_LIMIT)
            ),
        };
        Err(Error(format!("the input {name} {why}")))
    }

    fn reading(&self, path: &str) -> Option<&Reading> {
        self.readings.get(&self.folder.join(path))
    }

    fn digests(&self) -> Vec<Digest> {
        self.files.inputs.iter().filter_map(|input| Some(self.reading(input)?.digest)).collect()
    }

    /// The dependencies by which to look for a result.
    pub fn before_run(&self, store: &Store) -> Dependencies {
        let digest = |path: &str| Some(self.reading(path)?.digest);
        let exists = |named: &NamedFile| self.reading(&named.path).is_some();
        Dependencies::new(store, self.files, self.digests(), digest, exists)
    }

    /// The dependencies of what the step has just made.
    pub fn after_run(
        &self,
        hasher: &mut ContentHasher,
    ) -> std::result::Result<Dependencies, Spoilt> {
        let dependencies = self.review_named_files(hasher);
        let store = hasher.store;
        // A step may use an input up, as gzip does.
        let has_changed = |path: &Path| {
            path.exists()
                && self.readings.get(path).is_some_and(|it| !store.survey(path).is_like(&it.survey))
        };
        let mut changed = Vec::from_iter(
            self.files.inputs.iter().filter(|it| has_changed(&self.folder.join(it))),
        );
        if changed.is_empty() {
            return dependencies;
        }
        for path in self.made.iter().filter(|path| has_changed(path)) {
            if !hasher.hash_path(path).is_ok_and(|now| now.digest() == self.readings[path].digest) {
                let name = shown(path.strip_prefix(self.folder).unwrap_or(path));
                let why =
                    format!("its input {name}, which another step made, changed while it ran");
                return Err(Spoilt::Wrong(why));
            }
        }
        // What a step made has only been touched, or its times have only now reached this host. A
        // user's file may have been changed and changed back.
        let made = HashSet::<_>::from_iter(&self.made);
        changed.retain(|input| !made.contains(&self.folder.join(input)));
        match changed.first().map(printable) {
            Some(input) => {
                Err(Spoilt::Uncacheable(format!("an input changed while the step ran: {input}")))
            }
            None => dependencies,
        }
    }

    /// Works out which named files the step itself has changed, and records them for its next run.
    ///
    /// Someone else may have edited a file while the step ran. So a change is put down to the step
    /// only if the file is new, looks like a destination, or changed during the step's previous
    /// run too.
    pub fn review_named_files(
        &self,
        hasher: &mut ContentHasher,
    ) -> std::result::Result<Dependencies, Spoilt> {
        let (store, mut changes) = (hasher.store, Changes::new());
        let mut all = Dependencies { inputs: self.digests(), ..Dependencies::default() };
        let (mut earlier, mut unexplained) = (None, None);
        for named in &self.files.named {
            let before = self.reading(&named.path);
            if before.is_none() && !is_named_file(named, self.folder) {
                continue;
            }
            let earlier = earlier.get_or_insert_with(|| store.changed_by(self.files));
            let path = self.folder.join(&named.path);
            let now = store.survey(&path);
            let mut is_only_touched = |before: &Reading| {
                named.is_destination
                    && path.is_file()
                    && hasher.hash_path(&path).is_ok_and(|it| it.digest() == before.digest)
            };
            match before {
                Some(before) if now.is_like(&before.survey) || is_only_touched(before) => {
                    all.named.push((named.path.clone(), before.digest));
                }
                // The file was used up. If it comes back, it counts again.
                Some(_) if now.is_missing() => {}
                Some(_) if !named.is_destination && !earlier.contains_key(&named.path) => {
                    unexplained.get_or_insert(&named.path);
                    if !named.is_only_read {
                        changes.insert(named.path.clone(), Vec::new());
                    }
                }
                _ => {
                    let unchanged = self.unchanged_within(store, &named.path);
                    changes.insert(
                        named.path.clone(),
                        unchanged.iter().map(|(path, _)| path.clone()).collect(),
                    );
                    all.named.extend(unchanged);
                }
            }
        }
        all.changed = changes.keys().cloned().collect();
        if earlier.is_some_and(|earlier| earlier != changes) {
            store.set_changed_by(self.files, &changes);
        }
        match unexplained.map(printable) {
            Some(path) => Err(Spoilt::Uncacheable(format!("{path} changed while the step ran"))),
            None => Ok(all),
        }
    }

    /// The files in a named folder that are as they were before the step ran, with their digests.
    fn unchanged_within(&self, store: &Store, folder: &str) -> Vec<(String, Digest)> {
        let unchanged = |path: &String| {
            let before = self.reading(path)?;
            store
                .survey(&self.folder.join(path))
                .is_like(&before.survey)
                .then(|| (path.clone(), before.digest))
        };
        self.within.get(folder).into_iter().flatten().filter_map(unchanged).collect()
    }
}
