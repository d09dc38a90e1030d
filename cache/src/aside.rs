//! Clearing an output's place without destroying anything that the cache could not bring back.

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use walkdir::WalkDir;
use xce_model::job::{Digest, FlowOutput};

use crate::store::{ASIDE, MADE};
use crate::{ContentHasher, Result, Store, cannot, digest_of, shown};

pub(crate) const UNRECOVERABLE: &str = "the cache could not have brought back";

type Found = (PathBuf, Metadata);

/// Files that have been moved into the cache. They are deleted with this value, unless it is kept.
pub(crate) struct Moved {
    place: TempDir,
    /// The first file's name, and how many others there are.
    files: String,
}

impl Moved {
    /// Keeps the files for good, and returns a notice that says what they are and where.
    pub fn keep(self, which: &str) -> String {
        format!("moved {}, which {which}, to {}", self.files, shown(&self.place.keep()))
    }
}

/// What was in an output's place, other than files of which the cache has copies.
#[derive(Default)]
pub(crate) struct Cleared {
    /// The notice for the files that were not as a step had left them.
    pub notice: Option<String>,
    /// The files that a step had left.
    pub uncopied: Option<Moved>,
}

impl ContentHasher<'_> {
    /// Removes an intermediate output. Returns a notice if any files were set aside instead.
    pub fn drop_output(&mut self, folder: &Path, output: &FlowOutput) -> Result<Option<String>> {
        Ok(self.clear_output(folder, output)?.notice)
    }

    pub(crate) fn clear_output(&mut self, folder: &Path, output: &FlowOutput) -> Result<Cleared> {
        let path = folder.join(&output.path);
        let files = contents(&path, output.is_folder)?;
        let made = if files.is_empty() { HashSet::new() } else { self.store.inventory(&path) };
        let (mut foreign, mut own) = (Vec::new(), Vec::new());
        for (file, found) in files {
            let is_own = made.contains(&stamp(&file, &found));
            if is_own && (output.is_intermediate || found.is_symlink()) {
                continue;
            }
            // In a folder a file's name is worth keeping too, even if its content is in the cache.
            if found.is_file() && (is_own || file == path) && self.has_copy(&file, &found) {
                continue;
            }
            if is_own {
                own.push((file, found));
            } else {
                foreign.push((file, found));
            }
        }
        let foreign = self.store.move_aside(folder, &foreign)?;
        let notice = foreign.map(|moved| moved.keep(UNRECOVERABLE));
        let uncopied = self.store.move_aside(folder, &own)?;
        remove(&path).map(|()| Cleared { notice, uncopied })
    }

    /// Whether a file or a folder is wholly as some step left it.
    pub fn is_as_made(&mut self, path: &Path) -> bool {
        let made = self.store.inventory(path);
        let is_made = |(file, found): &Found| {
            // No inventory fits a folder that has been moved or copied.
            made.contains(&stamp(file, found)) || (found.is_file() && self.has_copy(file, found))
        };
        contents(path, true).is_ok_and(|files| files.iter().all(is_made))
    }
}

impl Store {
    /// Moves all that is at an output's place into the cache, and returns a notice that describes
    /// it with `which`. An empty file is only removed.
    pub fn set_aside(
        &self,
        folder: &Path,
        output: &FlowOutput,
        which: &str,
    ) -> Result<Option<String>> {
        let path = folder.join(&output.path);
        let mut files = contents(&path, output.is_folder)?;
        files.retain(|(file, found)| *file != path || found.len() > 0);
        let notice = self.move_aside(folder, &files)?.map(|moved| moved.keep(which));
        remove(&path).map(|()| notice)
    }

    /// Records that everything now at a path is its step's work. If recording fails, the files are
    /// only set aside needlessly later.
    pub(crate) fn take_inventory(&self, path: &Path) {
        let Ok(files) = contents(path, true) else { return };
        let stamps = Vec::from_iter(files.iter().flat_map(|(file, found)| stamp(file, found)));
        let inventory = self.inventory_path(path);
        let _ = self.write_with(&inventory, || fs::write(&inventory, &stamps));
    }

    fn inventory(&self, path: &Path) -> HashSet<Digest> {
        let stamps = fs::read(self.inventory_path(path)).unwrap_or_default();
        stamps.as_chunks().0.iter().copied().collect()
    }

    fn inventory_path(&self, path: &Path) -> PathBuf {
        self.path(MADE, &digest_of(&path.as_os_str().as_bytes()))
    }

    /// Moves the files into a new folder in the cache, where they keep their paths.
    fn move_aside(&self, folder: &Path, files: &[Found]) -> Result<Option<Moved>> {
        let [(first, _), others @ ..] = files else { return Ok(None) };
        let aside = self.root().join(ASIDE);
        let place = fs::create_dir_all(&aside)
            .and_then(|()| tempfile::Builder::new().prefix("").tempdir_in(&aside));
        let mut place = place.map_err(cannot("write in", &aside))?;
        // After an error, the files that have been moved so far must stay.
        place.disable_cleanup(true);
        for (file, found) in files {
            let name = file.strip_prefix(folder).or_else(|_| file.strip_prefix("/"));
            let verb = format!("move to {} the file", shown(place.path()));
            let to = place.path().join(name.unwrap_or(file));
            move_file(file, found, &to).map_err(cannot(&verb, file))?;
        }
        place.disable_cleanup(false);
        let first = shown(first.strip_prefix(folder).unwrap_or(first));
        let files = match others.len() {
            0 => first,
            count => format!("{first} and {count} more"),
        };
        Ok(Some(Moved { place, files }))
    }
}

/// Renames a file, or copies it to another file system and leaves the original to be removed.
fn move_file(from: &Path, found: &Metadata, to: &Path) -> io::Result<()> {
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    match fs::rename(from, to) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices && found.is_file() => {
            fs::copy(from, to).map(drop)
        }
        Err(error) if error.kind() == ErrorKind::CrossesDevices && found.is_symlink() => {
            symlink(fs::read_link(from)?, to)
        }
        renamed => renamed,
    }
}

/// Everything at or below `root` except the folders. No link is followed.
fn contents(root: &Path, may_be_folder: bool) -> Result<Vec<Found>> {
    let refuse = |why: &str| Err(cannot("replace", root)(io::Error::other(why)));
    match root.symlink_metadata() {
        Err(_) => return Ok(Vec::new()),
        Ok(found) if found.is_file() || found.is_symlink() => {
            return Ok(vec![(root.into(), found)]);
        }
        Ok(found) if !found.is_dir() => return refuse("it is a device, a pipe or a socket"),
        Ok(_) if !may_be_folder => {
            return refuse("it is a folder, and an output that is one must end in /");
        }
        Ok(_) => {}
    }
    let mut files = Vec::new();
    for entry in WalkDir::new(root).sort_by_file_name() {
        let entry = entry.map_err(cannot("read", root))?;
        if !entry.file_type().is_dir() {
            files.push((entry.path().into(), entry.metadata().map_err(cannot("read", root))?));
        }
    }
    Ok(files)
}

fn stamp(file: &Path, found: &Metadata) -> Digest {
    digest_of(&(file.as_os_str().as_bytes(), found.len(), found.mtime(), found.mtime_nsec()))
}

/// Removes whatever is at a path.
pub(crate) fn remove(path: &Path) -> Result<()> {
    let removed = match path.symlink_metadata() {
        Err(_) => Ok(()),
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
    };
    match removed {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(cannot("replace", path)(error)),
        _ => Ok(()),
    }
}
