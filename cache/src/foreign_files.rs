//! Removing a step's outputs without destroying the files in them that the step did not make.

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;
use xce_model::job::{Digest, FlowOutput};
use xce_model::text::printable;

use crate::store::{ASIDE, MADE};
use crate::{Result, Store, cannot, digest_of};

impl Store {
    /// Removes an output. Files in a folder that are not as its step left them are moved into the
    /// cache instead, and the returned message says where.
    pub fn remove_output(&self, folder: &Path, output: &FlowOutput) -> Result<Option<String>> {
        let path = folder.join(&output.path);
        let mut notice = None;
        if output.is_folder && path.symlink_metadata().is_ok() {
            let made = fs::read(self.inventory(&path)).unwrap_or_default();
            let made: HashSet<_> = made.chunks(size_of::<Digest>()).collect();
            let mut foreign = contents(&path).map_err(cannot("read", &path))?;
            foreign.retain(|(file, found)| !made.contains(&version(file, found)[..]));
            if let [(first, _), others @ ..] = &foreign[..] {
                let shown = |path: &Path| printable(path.as_os_str().as_bytes());
                let place = shown(&self.set_aside(path.parent().unwrap_or(&path), &foreign)?);
                let first = shown(first.strip_prefix(folder).unwrap_or(first));
                let more = match others.len() {
                    0 => String::new(),
                    count => format!(" and {count} more"),
                };
                notice = Some(format!(
                    "moved {first}{more}, which no finished run of the step made, to {place}"
                ));
            }
        }
        remove(folder, output).map(|()| notice)
    }

    /// Records that everything now in an output folder is its step's work. If recording fails, the
    /// files are only set aside needlessly later.
    pub(crate) fn take_inventory(&self, folder: &Path, output: &FlowOutput) {
        let path = folder.join(&output.path);
        let Some(Ok(files)) = output.is_folder.then(|| contents(&path)) else { return };
        let versions = Vec::from_iter(files.iter().flat_map(|(file, found)| version(file, found)));
        let _ = fs::create_dir_all(self.root().join(MADE))
            .and_then(|()| fs::write(self.inventory(&path), versions));
    }

    fn inventory(&self, path: &Path) -> PathBuf {
        self.path(MADE, &digest_of(&path.as_os_str().as_bytes()))
    }

    /// Moves the files into a new folder in the cache, keeping their paths from `base`, and returns
    /// that folder.
    fn set_aside(&self, base: &Path, files: &[(PathBuf, Metadata)]) -> Result<PathBuf> {
        let aside = self.root().join(ASIDE);
        let place = fs::create_dir_all(&aside)
            .and_then(|()| tempfile::Builder::new().prefix("").tempdir_in(&aside));
        let place = place.map_err(cannot("write in", &aside))?.keep();
        for (file, found) in files {
            let to = place.join(file.strip_prefix(base).unwrap_or(file));
            let moved = to.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| {
                match fs::rename(file, &to) {
                    Err(error) if error.kind() == ErrorKind::CrossesDevices && found.is_file() => {
                        fs::copy(file, &to).map(drop)
                    }
                    renamed => renamed,
                }
            });
            let verb = format!("move to {} the file", printable(place.as_os_str().as_bytes()));
            moved.map_err(cannot(&verb, file))?;
        }
        Ok(place)
    }
}

/// Everything below `root` except the folders. No link is followed.
fn contents(root: &Path) -> io::Result<Vec<(PathBuf, Metadata)>> {
    let mut files = Vec::new();
    for entry in WalkDir::new(root).follow_root_links(false).sort_by_file_name() {
        let entry = entry?;
        if !entry.file_type().is_dir() {
            files.push((entry.path().into(), entry.metadata()?));
        }
    }
    Ok(files)
}

fn version(file: &Path, found: &Metadata) -> Digest {
    digest_of(&(file.as_os_str().as_bytes(), found.len(), found.mtime(), found.mtime_nsec()))
}

/// Removes an output if it is there. A folder goes only if it was declared as one.
pub(crate) fn remove(folder: &Path, output: &FlowOutput) -> Result<()> {
    let path = folder.join(&output.path);
    let removed = match fs::symlink_metadata(&path) {
        Err(_) => Ok(()),
        Ok(found) if found.is_dir() && output.is_folder => fs::remove_dir_all(&path),
        Ok(found) if found.is_dir() => {
            Err(io::Error::other("it is a folder, and an output that is one must end in /"))
        }
        Ok(found) if found.is_file() || found.is_symlink() => fs::remove_file(&path),
        Ok(_) => Err(io::Error::other("it is a device, a pipe or a socket")),
    };
    match removed {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(cannot("replace", &path)(error)),
        _ => Ok(()),
    }
}
