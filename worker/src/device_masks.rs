//! Hiding devices from a job, by mounting `/dev/null` over their files in a mount namespace.
//!
//! The namespace is the shepherd's own, so everything that the shepherd starts is in it. A job cannot
//! undo a mount that it inherits, even in a user namespace of its own.

use std::io;
use std::path::PathBuf;

use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_bind, mount_change, unmount};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::account::privileged;

/// Moves this thread to a mount namespace of its own. The host's later mounts still reach it.
fn enter_namespace() -> io::Result<()> {
    // SAFETY: the table of descriptors stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS)? };
    Ok(mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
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
    hidden: Vec<PathBuf>,
}

impl DeviceMasks {
    /// Hides these files, and no others.
    pub fn hide_only(&mut self, files: &[PathBuf]) -> io::Result<()> {
        if self.hidden == files {
            return Ok(());
        }
        privileged(|| {
            if !self.has_namespace {
                enter_namespace()?;
                self.has_namespace = true;
            }
            while let Some(file) = self.hidden.pop() {
                // The mount has gone with its file if the driver was loaded anew.
                let _ = unmount(&file, UnmountFlags::DETACH);
            }
            for file in files.iter().filter(|file| file.exists()) {
                mount_bind("/dev/null", file)?;
                self.hidden.push(file.clone());
            }
            Ok(())
        })
    }
}
