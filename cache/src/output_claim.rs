//! One step's turn at its outputs: reusing a result, or making way for a new one and storing it.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use xce_model::JobId;
use xce_model::job::{Files, FlowId, FlowOutput, Reuse};
use xce_model::text::printable;

use crate::aside::{Moved, UNRECOVERABLE};
use crate::inputs::{Inputs, Spoilt};
use crate::lag::{Survey, changed_at, make_folder};
use crate::lock::Locks;
use crate::record::{Details, OutputDetails};
use crate::{
    Content, ContentHasher, Dependencies, Error, Receipt, Record, Result, Sighting, Store, cannot,
    hex, link_targets, shown, tree,
};

/// A lock on a step's outputs. While it is held no other run writes them, so no run can store what
/// another has half written.
///
/// A shepherd calls [`Self::reuse`]. If that finds nothing it calls [`Self::clear`], runs the step,
/// and calls [`Self::commit`] if the step succeeded, or else [`Self::discard`]. Last of all it
/// calls [`Self::leave_receipt`].
pub struct OutputClaim<'a> {
    files: &'a Files,
    folder: &'a Path,
    _locks: Locks,
    inputs: Option<Inputs<'a>>,
    /// The earlier outputs of a step that is never cached. They go once there are new ones.
    superseded: Vec<Moved>,
    /// What the outputs hold, once they hold a result.
    contents: Option<Vec<Content>>,
    /// Messages for the user about the files that were set aside.
    pub notices: Vec<String>,
}

/// What became of the outputs of a step that has succeeded.
#[derive(Debug, PartialEq, Eq)]
pub enum Commit {
    Done,
    /// The outputs are good, but were not cached, for this reason.
    NotCached(String),
}

impl<'a> OutputClaim<'a> {
    /// Locks the outputs, or else says which of them another run has.
    pub fn take(
        store: &Store,
        files: &'a Files,
        folder: &'a Path,
    ) -> Result<std::result::Result<Self, String>> {
        let mut names = Vec::from_iter(files.outputs.iter().map(|it| folder.join(&it.path)));
        if names.is_empty() {
            names.push(hex(&files.identity).into());
        }
        Ok(match Locks::take(store, names.iter().map(PathBuf::as_path))? {
            Err(_) if files.outputs.is_empty() => Err("another run is running the step".into()),
            Err(name) => Err(format!("another run is making {}", shown(name))),
            Ok(locks) => Ok(Self {
                files,
                folder,
                _locks: locks,
                inputs: None,
                superseded: Vec::new(),
                contents: None,
                notices: Vec::new(),
            }),
        })
    }

    /// Reads the inputs, restores their cached result, and returns whether the outputs now hold it.
    pub fn reuse(&mut self, hasher: &mut ContentHasher, stage: FlowId) -> Result<bool> {
        let (files, store) = (self.files, hasher.store);
        let inputs = self.inputs.insert(Inputs::read(hasher, files, self.folder, stage)?);
        if files.reuse != Reuse::Allowed {
            return Ok(false);
        }
        let Some((key, record)) = store.look_up(files, &inputs.before_run(store)) else {
            return Ok(false);
        };
        if !self.restore(hasher, &record, 0..files.outputs.len()) {
            return Ok(false);
        }
        self.keep_newer_than_inputs(store);
        store.mark_used(&files.identity, &key);
        self.contents = Some(record.outputs.into_iter().map(|(_, content)| content).collect());
        Ok(true)
    }

    /// Returns whether these outputs hold the result, after restoring those that did not.
    pub fn restore(
        &mut self,
        hasher: &mut ContentHasher,
        record: &Record,
        outputs: impl IntoIterator<Item = usize>,
    ) -> bool {
        let (files, folder, store) = (self.files, self.folder, hasher.store);
        let is_in_place = |hasher: &mut ContentHasher, output: usize| {
            let found = hasher.hash_path(&folder.join(&files.outputs[output].path));
            found.is_ok_and(|found| found.digest() == record.outputs[output].1.digest())
        };
        let wrong = Vec::from_iter(outputs.into_iter().filter(|&it| !is_in_place(hasher, it)));
        if !wrong.iter().all(|&output| store.can_restore(record, output, folder)) {
            return false;
        }
        for &position in &wrong {
            let output = &files.outputs[position];
            let path = folder.join(&output.path);
            if self.make_way(hasher, output).is_err()
                || hasher.restore(record, position, &path).is_err()
            {
                return false;
            }
            store.take_inventory(&path);
        }
        // What a link leads to is not the cache's to restore, and may have changed.
        let has_links = |&it: &usize| record.link(it).is_some() || record.outputs[it].1.has_links();
        wrong.into_iter().filter(has_links).all(|output| is_in_place(hasher, output))
    }

    /// Touches the output files if one is older than an input, since tools distrust an index that
    /// is older than its file. Returns whether it touched them.
    pub fn keep_newer_than_inputs(&self, store: &Store) -> bool {
        let modified = |path: &String| self.folder.join(path).metadata().ok()?.modified().ok();
        let now = SystemTime::now();
        let newest = self.files.inputs.iter().filter_map(modified).filter(|&at| at <= now).max();
        let is_plain = |output: &&FlowOutput| {
            self.folder.join(&output.path).symlink_metadata().is_ok_and(|found| found.is_file())
        };
        let outputs = Vec::from_iter(self.files.outputs.iter().filter(is_plain));
        if outputs.iter().all(|output| modified(&output.path) >= newest) {
            return false;
        }
        for output in outputs {
            let path = self.folder.join(&output.path);
            // The times are a courtesy, and a file whose time cannot be set is still right.
            let _ = tree::open(&path).and_then(|file| file.set_modified(now));
            store.take_inventory(&path);
        }
        true
    }

    /// Removes the files and empties the folders, so that nothing old can pass for the step's work.
    pub fn clear(&mut self, hasher: &mut ContentHasher) -> Result<()> {
        for output in &self.files.outputs {
            self.make_way(hasher, output)?;
            if output.is_folder {
                let path = self.folder.join(&output.path);
                fs::create_dir(&path).map_err(cannot("make", &path))?;
            }
        }
        Ok(())
    }

    fn make_way(&mut self, hasher: &mut ContentHasher, output: &FlowOutput) -> Result<()> {
        let cleared = hasher.clear_output(self.folder, output)?;
        self.notices.extend(cleared.notice);
        match cleared.uncopied {
            // A step that is never cached would otherwise fill `aside/` with each of its runs.
            Some(moved) if self.files.reuse == Reuse::Never => self.superseded.push(moved),
            Some(moved) => self.notices.push(moved.keep(UNRECOVERABLE)),
            None => {}
        }
        let path = self.folder.join(&output.path);
        let parent = path.parent().filter(|parent| !parent.is_dir());
        parent.map_or(Ok(()), |parent| {
            make_folder(parent, hasher.must_stop).map_err(cannot("make", parent))
        })
    }

    /// Fails unless the step has made every output.
    pub fn verify(&self) -> Result<()> {
        for FlowOutput { path, is_folder, .. } in &self.files.outputs {
            let found = fs::metadata(self.folder.join(path));
            let path = printable(path);
            return Err(Error(match (found, is_folder) {
                (Ok(found), true) if found.is_dir() => continue,
                (Ok(found), false) if found.is_file() => continue,
                (Ok(found), false) if found.is_dir() => {
                    format!("made {path} a folder; declare it as \"{path}/\"")
                }
                (Ok(_), true) => format!("did not make its output {path} a folder"),
                (Ok(_), false) => format!("did not make its output {path} a plain file"),
                (Err(_), _) => format!("did not make its output {path}"),
            }));
        }
        Ok(())
    }

    /// Stores the result of a step whose commands have succeeded. An error means that the step has
    /// failed after all.
    pub fn commit(&mut self, hasher: &mut ContentHasher) -> Result<Commit> {
        self.verify()?;
        let stored = match self.inputs.as_ref().map(|inputs| inputs.after_run(hasher)) {
            Some(Err(Spoilt::Wrong(why))) => return Err(Error(why)),
            _ if self.files.reuse == Reuse::Never => Err(Commit::Done),
            Some(Ok(dependencies)) => {
                self.store(hasher, dependencies, false).map_err(|why| Commit::NotCached(why.0))
            }
            Some(Err(Spoilt::Uncacheable(why))) => Err(Commit::NotCached(why)),
            None => Err(Commit::Done),
        };
        let Err(commit) = stored else { return Ok(Commit::Done) };
        let mut contents = Vec::new();
        for path in self.files.outputs.iter().map(|output| self.folder.join(&output.path)) {
            contents.push(hasher.hash_path(&path)?);
            hasher.store.take_inventory(&path);
        }
        self.contents = Some(contents);
        Ok(commit)
    }

    /// Takes the outputs as they are for the result of these dependencies.
    pub fn adopt(&mut self, hasher: &mut ContentHasher, dependencies: Dependencies) -> Result<()> {
        self.verify()?;
        // No step has made these files, so even an intermediate needs its copy.
        self.store(hasher, dependencies, true)
    }

    fn store(
        &mut self,
        hasher: &mut ContentHasher,
        dependencies: Dependencies,
        copy_all: bool,
    ) -> Result<()> {
        let (files, store) = (self.files, hasher.store);
        let (mut contents, mut output_details) = (Vec::new(), Vec::new());
        for output in &files.outputs {
            let path = self.folder.join(&output.path);
            let link = fs::read_link(&path).ok().map(|link| link.as_os_str().as_bytes().into());
            let keep_copies = link.is_none() && (copy_all || !output.is_intermediate);
            let nodes = tree::list(&path, store.root())?;
            contents.push(hasher.hash_tree(&nodes, keep_copies)?);
            store.take_inventory(&path);
            let times = nodes.iter().map(|node| {
                let modified = node.found.modified().unwrap_or(SystemTime::UNIX_EPOCH);
                modified.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
            });
            output_details.push(OutputDetails { link, times: times.collect() });
        }
        let key = dependencies.key(files);
        let paths = files.outputs.iter().map(|output| output.path.clone());
        let record = Record {
            definition: files.definition.clone(),
            inputs: files.inputs.iter().cloned().zip(dependencies.inputs).collect(),
            outputs: paths.zip(contents.iter().cloned()).collect(),
            details: Details {
                folder: self.folder.to_string_lossy().into(),
                variables: files.variables.clone(),
                named: dependencies.named,
                changed: dependencies.changed,
                outputs: output_details,
            },
        };
        store.add_record(&key, &record)?;
        store.mark_used(&files.identity, &key);
        self.contents = Some(contents);
        Ok(())
    }

    /// Sets aside what a step that did not succeed has left, which may be all that remains of an
    /// input that the step used up.
    pub fn discard(&mut self, store: &Store) {
        self.contents = None;
        if let Some(inputs) = &self.inputs {
            let _ = inputs.review_named_files(&mut ContentHasher::new(store, &mut || true));
        }
        for moved in std::mem::take(&mut self.superseded) {
            self.notices.push(moved.keep("the step's last successful run made"));
        }
        for output in &self.files.outputs {
            // The step may have made a folder where a file was declared.
            let output = FlowOutput { is_folder: true, ..output.clone() };
            match store.set_aside(self.folder, &output, "the step left unfinished") {
                Ok(notice) => self.notices.extend(notice),
                Err(error) => self.notices.push(error.0),
            }
        }
    }

    /// Tells the hosts that come after the step what it has left at its outputs.
    pub fn leave_receipt(&self, store: &Store, job: JobId) -> Result<()> {
        let mut receipt = Receipt { contents: self.contents.clone(), ..Receipt::default() };
        for output in &self.files.outputs {
            let path = self.folder.join(&output.path);
            let Survey { version, changed_at: mut at, .. } = store.survey(&path);
            if version == 0 {
                let folder = path.ancestors().skip(1).find_map(|folder| folder.metadata().ok());
                at = folder.as_ref().map(changed_at).unwrap_or_default();
            }
            receipt.sightings.push((path.to_string_lossy().into(), Sighting { version, at }));
            if output.is_folder || path.is_symlink() {
                let targets = link_targets(&path).into_iter();
                receipt.link_targets.extend(targets.map(|it| it.as_os_str().as_bytes().into()));
            }
        }
        store.add_receipt(&self.files.run, job, &receipt)
    }
}
