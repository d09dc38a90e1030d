//! Bringing an output back from the cache.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::time::SystemTime;

use crate::content::{Entry, locate};
use crate::store::OBJECTS;
use crate::{ContentHasher, Record, aside};

impl ContentHasher<'_> {
    /// Makes one output of a result at `root`, where there must be nothing. Its files get the times
    /// that they had, so that a file does not come back newer than its index. A failure leaves
    /// nothing behind.
    pub(crate) fn restore(
        &mut self,
        record: &Record,
        output: usize,
        root: &Path,
    ) -> io::Result<()> {
        if let Some(target) = record.link(output) {
            return symlink(OsStr::from_bytes(target), root);
        }
        let (details, now) = (record.details.outputs.get(output), SystemTime::now());
        for (position, (name, entry)) in record.outputs[output].1.entries.iter().enumerate() {
            let time = details.and_then(|details| details.time_of(position)).unwrap_or(now);
            match self.restore_entry(entry, &locate(root, name), time) {
                Ok(()) => {}
                // Whatever has appeared there is someone else's.
                Err(error) if error.kind() == ErrorKind::AlreadyExists => return Err(error),
                Err(error) => {
                    let _ = aside::remove(root);
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    fn restore_entry(&mut self, entry: &Entry, path: &Path, time: SystemTime) -> io::Result<()> {
        match entry {
            Entry::Folder => fs::create_dir(path),
            Entry::Link { target, .. } => symlink(OsStr::from_bytes(target), path),
            Entry::File { digest, mode } => {
                let object = self.store.path(OBJECTS, digest);
                let mut file = File::create_new(path)?;
                file.set_permissions(Permissions::from_mode(*mode))?;
                if self.copy(&File::open(&object)?, &mut file)? != *digest {
                    fs::remove_file(object)?;
                    return Err(ErrorKind::InvalidData.into());
                }
                file.set_modified(time)
            }
        }
    }
}
