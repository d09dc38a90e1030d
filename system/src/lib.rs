//! What several of XCE's programs need from the operating system: names, random ids, atomic files,
//! folder locks and settings files.

mod environment;
mod files;
mod settings;

use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

pub use environment::{INHERITED_LIMITS, capture_environment};
pub use files::{FolderLock, LockError, remove_unfinished_files, replace_file, write_atomically};
pub use settings::SettingsFile;

/// The effective user's name, or its number where it has no name.
pub fn user_name() -> String {
    let uid = nix::unistd::geteuid();
    match nix::unistd::User::from_uid(uid) {
        Ok(Some(user)) => user.name,
        _ => uid.to_string(),
    }
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Whether this process is in the terminal's foreground, or `None` if that is not its terminal.
pub fn is_in_foreground(terminal: impl AsFd) -> Option<bool> {
    // A group's id is 0 under a bare init or in a PID namespace, which rustix cannot express.
    // SAFETY: neither call touches memory, and the descriptor is open.
    let (foreground, own) =
        unsafe { (libc::tcgetpgrp(terminal.as_fd().as_raw_fd()), libc::getpgrp()) };
    (foreground >= 0).then_some(foreground == own)
}

/// Where XCE keeps state when not told otherwise: `xce` in the user's XDG state folder.
pub fn default_state_dir() -> Option<PathBuf> {
    dirs::state_dir().map(|dir| dir.join("xce"))
}

pub fn random_id() -> u128 {
    let random = ring::rand::generate(&ring::rand::SystemRandom::new());
    u128::from_le_bytes(random.expect("the kernel supplies random bytes").expose())
}
