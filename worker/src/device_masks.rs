//! Hiding devices from a job, by mounting something else over their files in a mount namespace.
//!
//! The namespace is the shepherd's own, so everything that the shepherd starts is in it. A job cannot
//! undo a mount that it inherits, even in a user namespace of its own.

use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind, mount_change, unmount,
};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::account::privileged;

/// Moves this thread to a mount namespace of its own. The host's later mounts still reach it.
fn enter_namespace() -> io::Result<()> {
    // SAFETY: the table of descriptors stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS)? };
    Ok(mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

/// Mounts a link that leads nowhere over the file, so that opening it fails with `ENOENT`.
fn make_absent(file: &Path) -> io::Result<()> {
    // The link is made in a file system that covers `/sys` for a moment, and leaves no trace.
    mount("tmpfs", "/sys", "tmpfs", MountFlags::empty(), None)?;
    let bound = rustix::fs::symlink("hidden-by-xce", "/sys/link").and_then(|()| {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let link = rustix::fs::open("/sys/link", flags, Mode::empty())?;
        mount_bind(format!("/proc/self/fd/{}", link.as_raw_fd()), file)
    });
    unmount("/sys", UnmountFlags::DETACH)?;
    Ok(bound?)
}

/// ROCm skips a render node that is absent. It takes one that opens for a GPU, and then fails to
/// start on any. CUDA's helper would try to make an absent file anew, and `/dev/null` serves there.
fn hide(file: &Path) -> io::Result<()> {
    match file.starts_with("/dev/dri") {
        true => make_absent(file),
        false => Ok(mount_bind("/dev/null", file)?),
    }
}

/// Whether this process has the privilege, as tried on a thread that then ends.
pub fn are_possible() -> bool {
    let try_one = || enter_namespace().is_ok() && mount_bind("/dev/null", "/dev/zero").is_ok();
    std::thread::Builder::new().spawn(try_one).is_ok_and(|thread| thread.join().unwrap_or(false))
}

/// The files that are hidden from this process, which must have only one thread.
#[derive(Default)]
pub struct DeviceMasks {
    has_namespace: bool,
    /// The files that were asked for, and the real paths of those that exist.
    hidden: Vec<PathBuf>,
    mounts: Vec<PathBuf>,
}

impl DeviceMasks {
    /// Hides these files, and no others.
    pub fn hide_only(&mut self, files: &[PathBuf]) -> io::Result<()> {
        if self.hidden == files && self.mounts.len() == files.len() {
            return Ok(());
        }
        privileged(|| {
            if !self.has_namespace {
                enter_namespace()?;
                self.has_namespace = true;
            }
            self.hidden.clear();
            while let Some(file) = self.mounts.pop() {
                // The mount has gone with its file if the driver was loaded anew.
                let _ = unmount(&file, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
            }
            for file in files.iter().filter_map(|file| file.canonicalize().ok()) {
                hide(&file)?;
                self.mounts.push(file);
            }
            self.hidden = files.to_vec();
            Ok(())
        })
    }
}
