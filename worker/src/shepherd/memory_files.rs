//! Measuring the files that a job keeps in memory. Their pages belong to no process unless they are
//! mapped.

use std::collections::{HashMap, HashSet};
use std::fs::{self, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::processes::{FileId, Process};

/// The job has started a moment before it is watched, and the kernel dates files by a coarse clock.
const CLOCK_LAG: Duration = Duration::from_millis(200);

pub struct MemoryFiles {
    since: SystemTime,
    /// The files in `/dev/shm` that the job has been seen to write, which outlast their descriptors.
    named: HashSet<PathBuf>,
}

impl MemoryFiles {
    /// For a job that has only just begun.
    pub fn new() -> Self {
        let since = SystemTime::now().checked_sub(CLOCK_LAG);
        Self { since: since.unwrap_or(SystemTime::UNIX_EPOCH), named: HashSet::new() }
    }

    /// The bytes in each memfd that the processes hold, and in each file that they have made in
    /// `/dev/shm`.
    pub fn measure(&mut self, processes: &[Process]) -> HashMap<FileId, u64> {
        let mut found = Vec::new();
        for descriptor in processes.iter().flat_map(Process::descriptors) {
            // The name is read first, since any other file may be on a dead mount.
            let Ok(target) = fs::read_link(&descriptor) else { continue };
            if target.as_os_str().as_bytes().starts_with(b"/memfd:") {
                found.extend(descriptor.metadata());
            } else if target.starts_with("/dev/shm")
                && is_open_for_writing(&descriptor)
                && let Some(file) = descriptor.metadata().ok().filter(|file| self.is_new(file))
            {
                if file.nlink() > 0 {
                    self.named.insert(target);
                }
                found.push(file);
            }
        }
        self.named.retain(|path| {
            let Ok(file) = path.symlink_metadata() else { return false };
            found.push(file);
            true
        });
        found.iter().map(|file| ((file.dev(), file.ino()), file.blocks() * 512)).collect()
    }

    /// An older file is someone else's, such as a data set that many jobs share.
    fn is_new(&self, file: &Metadata) -> bool {
        file.nlink() == 0 || file.created().is_ok_and(|at| at >= self.since)
    }
}

fn is_open_for_writing(descriptor: &Path) -> bool {
    descriptor.symlink_metadata().is_ok_and(|link| link.mode() & libc::S_IWUSR != 0)
}
