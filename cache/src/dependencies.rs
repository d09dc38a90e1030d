//! The files on which a step's result depends, and the key that they give it.
//!
//! Beside its inputs, a step depends on each file that its command names, unless the step itself
//! changes that file, as it does a log. Which files those are shows only when the step runs, so the
//! cache keeps a list of them for each step. In a folder that the step changes, as by writing an
//! index, the files that it leaves alone still count.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use xce_model::job::{Digest, Files, NamedFile};
use xce_protocol::codec;

use crate::store::{CHANGED, KEY_BYTES};
use crate::{Record, Store, digest_of};

/// Part of every key, so that a new format finds none of the old one's records.
const FORMAT: u8 = 1;

/// The named files that a step has changed. A folder comes with the files in it that still count.
pub(crate) type Changes = BTreeMap<String, Vec<String>>;

#[derive(Debug, Clone, Default)]
pub struct Dependencies {
    pub inputs: Vec<Digest>,
    /// The named files that exist and count.
    pub named: Vec<(String, Digest)>,
    /// The named files that exist and do not count, as the step changes them.
    pub changed: Vec<String>,
}

/// Whether a word of a command names a file that could count.
pub(crate) fn is_named_file(named: &NamedFile, folder: &Path) -> bool {
    let found = folder.join(&named.path).metadata();
    found.is_ok_and(|found| found.is_file() || (found.is_dir() && named.may_be_folder))
}

impl Dependencies {
    /// Sorts a step's named files by what the step did to them when it last ran. `digest` gives the
    /// digest of a file that exists.
    pub fn new(
        store: &Store,
        files: &Files,
        inputs: Vec<Digest>,
        mut digest: impl FnMut(&str) -> Option<Digest>,
        mut exists: impl FnMut(&NamedFile) -> bool,
    ) -> Self {
        let mut all = Self { inputs, ..Self::default() };
        let mut changed = None;
        for named in files.named.iter().filter(|named| exists(named)) {
            let counted =
                match changed.get_or_insert_with(|| store.changed_by(files)).get(&named.path) {
                    Some(within) => {
                        all.changed.push(named.path.clone());
                        within
                    }
                    None => std::slice::from_ref(&named.path),
                };
            all.named.extend(counted.iter().filter_map(|path| Some((path.clone(), digest(path)?))));
        }
        all
    }

    /// Names the result of a step with these dependencies.
    pub(crate) fn key(&self, files: &Files) -> Digest {
        let outputs: Vec<_> = files.outputs.iter().map(|it| (&it.path, it.is_folder)).collect();
        let mut key = digest_of(&(FORMAT, &files.definition, &files.inputs, &self.inputs, outputs));
        if !self.named.is_empty() {
            key = digest_of(&(key, &self.named));
        }
        key[KEY_BYTES..].fill(0);
        key
    }
}

impl Store {
    /// The result for these dependencies, and its key.
    pub fn look_up(&self, files: &Files, dependencies: &Dependencies) -> Option<(Digest, Record)> {
        let key = dependencies.key(files);
        let record = self.record(&key)?;
        // A file is left out of the key rightly only if the run that made this result changed it.
        let fits = dependencies.changed.iter().all(|path| record.details.changed.contains(path));
        fits.then_some((key, record))
    }

    /// The named files that changed while the step last ran.
    pub(crate) fn changed_by(&self, files: &Files) -> Changes {
        let list = self.read_checked(&self.path(CHANGED, &files.identity));
        list.and_then(|list| codec::decode(&list).ok()).unwrap_or_default()
    }

    /// Errors are ignored, as a wrong list costs only a rerun.
    pub(crate) fn set_changed_by(&self, files: &Files, changes: &Changes) {
        let list = self.path(CHANGED, &files.identity);
        if changes.is_empty() {
            let _ = fs::remove_file(list);
        } else {
            let _ = self.write_checked(&list, &codec::encode(changes));
        }
    }
}
