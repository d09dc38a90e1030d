//! Emptying a folder that a job has had, and may have made hard to remove.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags};
use rustix::io::Errno;

use super::PRIVATE;

/// Empties a folder, whatever permissions its owner has put on what is in it. It follows no link,
/// lists each folder once, and keeps one folder open at a time, so no depth is too great.
pub fn empty(path: &Path) -> io::Result<()> {
    let private = Mode::from_raw_mode(PRIVATE);
    rustix::fs::chmod(path, private)?;
    let mut folder = open_folder(CWD, path)?;
    let mut occupied = remove_simple_entries(&folder)?;
    // Each folder above this one, with the name that leads down and the names that are left there.
    let mut descent = Vec::new();
    loop {
        if let Some(name) = occupied.pop() {
            rustix::fs::chmodat(&folder, &name, private, AtFlags::empty())?;
            let (parent, child) = (identify(&folder)?, open_folder(&folder, &name)?);
            descent.push((parent, name, occupied));
            occupied = remove_simple_entries(&child)?;
            folder = child;
        } else if let Some((parent, name, siblings)) = descent.pop() {
            folder = open_folder(&folder, "..")?;
            if identify(&folder)? != parent {
                return Err(io::Error::other("a folder was moved while it was being removed"));
            }
            rustix::fs::unlinkat(&folder, &name, AtFlags::REMOVEDIR)?;
            occupied = siblings;
        } else {
            return Ok(());
        }
    }
}

/// Removes all that needs no descent, and returns the names of the folders that do.
fn remove_simple_entries(folder: &OwnedFd) -> io::Result<Vec<CString>> {
    let mut occupied = Vec::new();
    for entry in Dir::read_from(folder)? {
        let name = entry?.file_name().to_owned();
        if !is_dots(&name) && !remove_if_simple(folder, &name)? {
            occupied.push(name);
        }
    }
    Ok(occupied)
}

/// Removes anything but a folder that has something in it.
fn remove_if_simple(folder: &OwnedFd, name: &CStr) -> io::Result<bool> {
    let removed = match rustix::fs::unlinkat(folder, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => rustix::fs::unlinkat(folder, name, AtFlags::REMOVEDIR),
        other => other,
    };
    match removed {
        Ok(()) | Err(Errno::NOENT) => Ok(true),
        Err(Errno::NOTEMPTY | Errno::EXIST) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}

pub fn open_folder(base: impl AsFd, path: impl rustix::path::Arg) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(base, path, flags, Mode::empty())?)
}

fn identify(folder: &OwnedFd) -> io::Result<(u64, u64)> {
    let stat = rustix::fs::fstat(folder)?;
    Ok((stat.st_dev, stat.st_ino))
}

pub fn is_dots(name: &CStr) -> bool {
    name == c"." || name == c".."
}
