//! What several of XCE's programs need from the operating system: names, random ids, atomic files,
//! folder locks and settings files.

mod environment;
mod files;
mod platform;
mod settings;
pub mod sockets;

use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};

pub use environment::{INHERITED_LIMITS, capture_environment};
pub use files::{FolderLock, LockError, remove_unfinished_files, replace_file, write_atomically};
pub use platform::{NetworkFileSystem, platform, systemd_release};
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

/// The user of the process at the other end of a Unix socket.
pub fn peer_user(socket: impl AsFd) -> std::io::Result<rustix::process::Uid> {
    // The pid of a peer in another PID namespace is 0, which rustix cannot express.
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let (socket, mut size) = (socket.as_fd().as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
    let value = (&raw mut peer).cast();
    // SAFETY: the value and its size are live, and belong together.
    match unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut size) }
    {
        0 => Ok(rustix::process::Uid::from_raw_unchecked(peer.uid)),
        _ => Err(std::io::Error::last_os_error()),
    }
}

/// The folder of XCE's own files in a job's container.
pub const CONTAINER_FOLDER: &str = "/.xce";

/// The path by which `xcectl` can be run again, here and on the cluster's hosts.
pub fn xcectl_path() -> std::io::Result<PathBuf> {
    // In a container, the process's program is the host's dynamic loader.
    match std::env::current_exe()? {
        loader if loader.starts_with(CONTAINER_FOLDER) => {
            Path::new(CONTAINER_FOLDER).join("bin/xcectl").read_link()
        }
        own => Ok(own),
    }
}

/// Where XCE keeps state when not told otherwise: `xce` in the user's XDG state folder.
pub fn default_state_dir() -> Option<PathBuf> {
    dirs::state_dir().map(|dir| dir.join("xce"))
}

/// The CPU time in a record of the kernel's, and its peak of resident bytes.
pub fn time_and_peak(usage: &libc::rusage) -> (std::time::Duration, u64) {
    let span = |time: libc::timeval| {
        std::time::Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000)
    };
    (span(usage.ru_utime) + span(usage.ru_stime), usage.ru_maxrss as u64 * 1024)
}

pub fn random_id() -> u128 {
    let random = ring::rand::generate(&ring::rand::SystemRandom::new());
    u128::from_le_bytes(random.expect("the kernel supplies random bytes").expose())
}
