//! Locks on single bytes of the cache's `lock` file, each of which stands for a name.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::SystemTime;

use xce_model::Timestamp;

use crate::lag::changed_at;
use crate::{Result, Store, cannot, digest_of, short};

/// An open file description's locks last as long as the file is open, and work over NFS.
pub(crate) struct Locks {
    file: File,
}

impl Locks {
    /// Takes all of the locks, or else gives the name that someone else holds.
    pub fn take<'a>(
        store: &Store,
        names: impl IntoIterator<Item = &'a Path>,
    ) -> Result<std::result::Result<Self, &'a Path>> {
        let path = store.root().join("lock");
        let file = File::options().append(true).create(true).open(&path);
        let locks = Self { file: file.map_err(cannot("open", &path))? };
        for name in names {
            if !locks.try_lock(name).map_err(cannot("lock", &path))? {
                return Ok(Err(name));
            }
        }
        Ok(Ok(locks))
    }

    fn try_lock(&self, name: &Path) -> io::Result<bool> {
        let range = libc::flock {
            l_type: libc::F_WRLCK as _,
            l_whence: libc::SEEK_SET as _,
            l_start: (short(&digest_of(&name.as_os_str().as_bytes())) >> 8) as libc::off_t,
            l_len: 1,
            l_pid: 0,
        };
        // SAFETY: the descriptor is open, and the call only reads `range`.
        if unsafe { libc::fcntl(self.file.as_raw_fd(), libc::F_OFD_SETLK, &range) } == 0 {
            return Ok(true);
        }
        match io::Error::last_os_error() {
            error if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => Ok(false),
            error => Err(error),
        }
    }
}

/// One run's turn at planning in a folder, which lasts until the run is submitted and registered.
pub struct PlanningLock {
    _locks: Locks,
    /// When the turn began, by the clock of the cache's file system.
    pub taken_at: Timestamp,
}

impl PlanningLock {
    /// Returns `None` while another run plans.
    pub fn take(store: &Store, folder: &Path) -> Result<Option<Self>> {
        // No output has this name, as an output's path is in its normal form.
        let Ok(locks) = Locks::take(store, [&*folder.join(".")])? else { return Ok(None) };
        let found = locks.file.set_modified(SystemTime::now()).and_then(|()| locks.file.metadata());
        let taken_at = changed_at(&found.map_err(cannot("write in", store.root()))?);
        Ok(Some(Self { _locks: locks, taken_at }))
    }
}
