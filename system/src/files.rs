//! Replacing files atomically, and locking a state folder.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::FlockOperation;
use rustix::io::Errno;
use rustix::process::{Flock, FlockType, Pid};

/// The start of the name of a file that is still being written.
const UNFINISHED: &str = ".tmp";

/// Replaces a file, so that readers and a crash leave either the old bytes or the new.
pub fn write_atomically(path: &Path, mode: u32, bytes: &[u8]) -> io::Result<()> {
    replace_file(path, mode, |file| file.write_all(bytes))
}

/// Like [`write_atomically`], for contents that are written in pieces. If `fill` fails, the old
/// file stays.
pub fn replace_file(
    path: &Path,
    mode: u32,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().unwrap_or(&path);
    let mut file = tempfile::NamedTempFile::with_prefix_in(UNFINISHED, folder)?;
    fill(file.as_file_mut())?;
    file.as_file().set_permissions(PermissionsExt::from_mode(mode))?;
    file.as_file().sync_all()?;
    file.persist(&path)?;
    File::open(folder)?.sync_all()
}

/// Removes what a killed process has left of [`replace_file`] in a folder that it had locked.
pub fn remove_unfinished_files(folder: &Path) {
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(UNFINISHED.as_bytes()) {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}

/// A state folder that this process alone uses. The kernel drops the lock when the process ends,
/// however it ends, and children never inherit it.
#[derive(Debug)]
pub struct FolderLock {
    _file: File,
}

#[derive(Debug, thiserror::Error)]
pub enum LockError {
    #[error("the state folder {} is in use by {}", folder.display(), describe(*holder))]
    Held { folder: PathBuf, holder: Option<Pid> },
    #[error("cannot use the state folder {}: {cause}", folder.display())]
    Io { folder: PathBuf, cause: io::Error },
}

fn describe(holder: Option<Pid>) -> String {
    holder.map_or("another process".into(), |pid| format!("process {}", pid.as_raw_nonzero()))
}

impl FolderLock {
    /// Makes the folder, for its owner alone, if it is missing, and locks it.
    pub fn acquire(folder: &Path) -> Result<Self, LockError> {
        let failed = |cause| LockError::Io { folder: folder.into(), cause };
        DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(failed)?;
        let mut options = OpenOptions::new();
        let file = options.create(true).write(true).mode(0o600).open(folder.join("lock"));
        let file = file.map_err(failed)?;
        match rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => Ok(Self { _file: file }),
            Err(Errno::AGAIN | Errno::ACCESS) => {
                let held = rustix::process::fcntl_getlk(&file, &Flock::from(FlockType::WriteLock));
                let holder = held.ok().flatten().and_then(|lock| lock.pid);
                Err(LockError::Held { folder: folder.into(), holder })
            }
            Err(errno) => Err(failed(errno.into())),
        }
    }
}
