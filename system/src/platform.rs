//! The releases of what a daemon runs on, and the kinds of file system that need care.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::Command;

use xce_model::host::Platform;

/// A file system that other machines write to as well.
#[derive(Clone, Copy)]
pub struct NetworkFileSystem {
    pub name: &'static str,
    /// Whether two machines that append to one file keep each other's bytes.
    pub appends_atomically: bool,
}

impl NetworkFileSystem {
    pub fn of(file: impl AsFd) -> Option<Self> {
        // The numbers are those of statfs(2).
        let (name, appends_atomically) = match rustix::fs::fstatfs(file).ok()?.f_type as u32 {
            0x6969 => ("NFS", false),
            0x517b | 0xfe53_4d42 | 0xff53_4d42 => ("SMB", false),
            0x00c3_6400 => ("CephFS", false),
            0x1983_0326 => ("BeeGFS", false),
            0x5346_414f | 0x6b41_4653 => ("AFS", false),
            0x0bd0_0bd0 => ("Lustre", true),
            0x4750_4653 => ("GPFS", true),
            _ => return None,
        };
        Some(Self { name, appends_atomically })
    }
}

/// All but the release of systemd, for which a program must be run.
pub fn platform(state_dir: &Path) -> Platform {
    let remote = File::open(state_dir).ok().and_then(NetworkFileSystem::of);
    Platform {
        kernel: rustix::system::uname().release().to_string_lossy().into(),
        glibc: glibc_release(),
        systemd: None,
        remote_state: remote.map(|found| found.name.into()),
    }
}

#[cfg(target_env = "gnu")]
fn glibc_release() -> Option<String> {
    // SAFETY: the function returns a static C string.
    let release = unsafe { std::ffi::CStr::from_ptr(libc::gnu_get_libc_version()) };
    Some(release.to_string_lossy().into())
}

#[cfg(not(target_env = "gnu"))]
fn glibc_release() -> Option<String> {
    None
}

/// The release of systemd, if that runs this machine.
pub fn systemd_release() -> Option<String> {
    if !Path::new("/run/systemd/system").is_dir() {
        return None;
    }
    let output = Command::new("systemctl").arg("--version").env_remove("NOTIFY_SOCKET").output();
    String::from_utf8_lossy(&output.ok()?.stdout).split_whitespace().nth(1).map(Into::into)
}
