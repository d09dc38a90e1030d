//! One step's turn at its outputs: reusing a result, or making way for a new one and storing it.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use xce_model::job::{Digest, Files, FlowOutput, Reuse};
use xce_model::text::printable;

use crate::content::{Entry, locate};
use crate::foreign_files::remove;
use crate::hasher::stamps;
use crate::store::OBJECTS;
use crate::{Content, ContentHasher, Error, Record, Result, Store, cannot, digest_of, key};

/// A lock on a step's outputs. While it is held no other run writes them, so no run can store what
/// another has half written.
///
/// Call [`Self::reuse`]. If that finds nothing call [`Self::clear`], run the step, and then call
/// [`Self::verify`] and [`Self::commit`] if it succeeded, or else [`Self::discard`].
pub struct OutputClaim<'a> {
    files: &'a Files,
    folder: &'a Path,
    _locks: File,
    /// The inputs' digests, and their stamps from before they were read.
    inputs: Option<(Vec<Digest>, Digest)>,
    /// Messages for the user about the files that were set aside.
    pub notices: Vec<String>,
}

impl<'a> OutputClaim<'a> {
    /// Locks the outputs. Returns `None` while another run has any of them.
    pub fn take(store: &Store, files: &'a Files, folder: &'a Path) -> Result<Option<Self>> {
        let path = store.root().join("lock");
        let locks = File::options().append(true).create(true).open(&path);
        let locks = locks.map_err(cannot("open", &path))?;
        let outputs = files.outputs.iter().map(|output| folder.join(&output.path));
        let names = outputs.map(|path| digest_of(&path.as_os_str().as_bytes()));
        for name in names.chain(files.outputs.is_empty().then_some(files.identity)) {
            if !lock_byte(&locks, &name).map_err(cannot("lock", &path))? {
                return Ok(None);
            }
        }
        Ok(Some(Self { files, folder, _locks: locks, inputs: None, notices: Vec::new() }))
    }

    /// Restores the cached result for the present inputs, and returns whether the outputs now hold
    /// it.
    pub fn reuse(&mut self, hasher: &mut ContentHasher) -> Result<bool> {
        if self.files.reuse == Reuse::Never {
            return Ok(false);
        }
        let stamps = stamps(self.input_paths(), hasher.store)?;
        let digests = self.input_paths().map(|path| Ok(hasher.hash_path(&path)?.digest()));
        let digests = digests.collect::<Result<Vec<_>>>()?;
        let key = key(self.files, &digests);
        self.inputs = Some((digests, stamps));
        let record = hasher.store.record(&key).filter(|_| self.files.reuse == Reuse::Allowed);
        let Some(record) = record else { return Ok(false) };
        for (output, (_, content)) in self.files.outputs.iter().zip(&record.outputs) {
            if !self.ensure_restored(hasher, output, content) {
                return Ok(false);
            }
        }
        hasher.store.mark_used(&self.files.identity, &key);
        Ok(true)
    }

    /// Returns whether the output has this content, after restoring it if need be.
    pub fn ensure_restored(
        &mut self,
        hasher: &mut ContentHasher,
        output: &FlowOutput,
        content: &Content,
    ) -> bool {
        let path = self.folder.join(&output.path);
        if hasher.hash_path(&path).is_ok_and(|found| found.digest() == content.digest()) {
            return true;
        }
        if !hasher.store.can_restore(content) || self.prepare_output(hasher.store, output).is_err()
        {
            return false;
        }
        let restored = restore(hasher, content, &path);
        match restored {
            Ok(()) => hasher.store.take_inventory(self.folder, output),
            Err(_) => {
                let _ = remove(self.folder, output);
            }
        }
        restored.is_ok()
    }

    /// Removes the files and empties the folders, so that nothing old can pass for the step's work.
    pub fn clear(&mut self, store: &Store) -> Result<()> {
        for output in &self.files.outputs {
            self.prepare_output(store, output)?;
            if output.is_folder {
                let path = self.folder.join(&output.path);
                fs::create_dir(&path).map_err(cannot("make", &path))?;
            }
        }
        Ok(())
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

    /// Stores the result. After an error the outputs are still good, and only not cached.
    pub fn commit(&self, hasher: &mut ContentHasher) -> Result<()> {
        let (files, store) = (self.files, hasher.store);
        for output in files.outputs.iter() {
            store.take_inventory(self.folder, output);
        }
        let Some((digests, before)) = &self.inputs else { return Ok(()) };
        if stamps(self.input_paths(), store).as_ref() != Ok(before) {
            return Err(Error("an input changed while the step ran".into()));
        }
        let mut outputs = Vec::new();
        for output in &files.outputs {
            let read = if output.is_intermediate {
                ContentHasher::hash_path
            } else {
                ContentHasher::hash_and_store
            };
            outputs.push((output.path.clone(), read(hasher, &self.folder.join(&output.path))?));
        }
        let inputs = files.inputs.iter().cloned().zip(digests.iter().copied()).collect();
        let key = key(files, digests);
        store
            .add_record(&key, &Record { definition: files.definition.clone(), inputs, outputs })?;
        store.mark_used(&files.identity, &key);
        Ok(())
    }

    /// Removes what a step that did not succeed has left.
    pub fn discard(&self) {
        for output in &self.files.outputs {
            let _ = remove(self.folder, output);
        }
    }

    fn input_paths(&self) -> impl Iterator<Item = PathBuf> {
        self.files.inputs.iter().map(|input| self.folder.join(input))
    }

    fn prepare_output(&mut self, store: &Store, output: &FlowOutput) -> Result<()> {
        self.notices.extend(store.remove_output(self.folder, output)?);
        let path = self.folder.join(&output.path);
        let parent = path.parent().filter(|parent| !parent.is_dir());
        parent.map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(cannot("make", parent)))
    }
}

fn restore(hasher: &mut ContentHasher, content: &Content, root: &Path) -> io::Result<()> {
    for (name, entry) in &content.entries {
        let path = locate(root, name);
        match entry {
            Entry::Folder => fs::create_dir(path)?,
            Entry::Link { target, .. } => symlink(OsStr::from_bytes(target), path)?,
            Entry::File { digest, mode } => {
                let object = hasher.store.path(OBJECTS, digest);
                let mut file = File::create_new(path)?;
                file.set_permissions(Permissions::from_mode(*mode))?;
                if hasher.copy(&File::open(&object)?, &mut file)? != *digest {
                    fs::remove_file(object)?;
                    return Err(ErrorKind::InvalidData.into());
                }
            }
        }
    }
    Ok(())
}

/// Tries to lock the byte that stands for `name`, and returns whether it did. An open file
/// description's lock lasts as long as the file is open, and works over NFS.
fn lock_byte(file: &File, name: &Digest) -> io::Result<bool> {
    let offset = name.iter().take(7).fold(0, |offset, &byte| offset << 8 | libc::off_t::from(byte));
    let range = libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: offset,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: the descriptor is open, and the call only reads `range`.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &range) } {
        0 => Ok(true),
        _ => match io::Error::last_os_error() {
            error if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => Ok(false),
            error => Err(error),
        },
    }
}
