//! Carrying `xcectl` into a container, so that a job can start tasks and report checkpoints there.
//!
//! The image may have an older C library than the host, or none. So the host's libraries are mounted
//! too, and a script at the host's path of `xcectl` runs it through the host's dynamic loader.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use bstr::ByteSlice;
use xce_system::CONTAINER_FOLDER;

use super::Mount;
use crate::account::privileged;

/// The folder that is added to the container's `PATH`.
pub fn programs() -> String {
    format!("{CONTAINER_FOLDER}/bin")
}

/// A folder with the script and the links to it, which is removed on drop.
pub struct ClientFiles {
    folder: PathBuf,
    pub mounts: Vec<Mount>,
}

impl ClientFiles {
    /// Makes the folder, whose name must start with the shepherd's id. There are no mounts if the
    /// job's owner cannot read an `xcectl` beside the worker's program.
    pub fn create(folder: PathBuf) -> io::Result<Self> {
        let mut files = Self { folder, mounts: Vec::new() };
        let xcectl = privileged(std::env::current_exe)?.with_file_name("xcectl");
        if File::open(&xcectl).is_err() {
            return Ok(files);
        }
        let (inside, libraries) = (format!("{CONTAINER_FOLDER}/lib"), libraries_of(&xcectl)?);
        let mut names = libraries.iter().filter_map(|path| path.file_name()?.to_str());
        let command = match names.find(|name| name.starts_with("ld-") || name.starts_with("ld64")) {
            Some(loader) => {
                format!("{inside}/{loader} --library-path {inside} --argv0 \"$0\" {inside}/xcectl")
            }
            None => format!("{inside}/xcectl"),
        };
        let script = files.folder.join("script");
        privileged(|| {
            fs::create_dir(&files.folder)?;
            fs::write(&script, format!("#!/bin/sh\nexec {command} \"$@\"\n"))?;
            fs::set_permissions(&script, Permissions::from_mode(0o755))?;
            ["xcectl", "srun"].iter().try_for_each(|name| symlink(&xcectl, files.folder.join(name)))
        })?;

        for source in libraries.into_iter().chain([xcectl.clone()]) {
            let target = Path::new(&inside).join(source.file_name().unwrap_or_default());
            files.mounts.push(Mount { source, target });
        }
        files.mounts.push(Mount { source: files.folder.clone(), target: programs().into() });
        files.mounts.push(Mount { source: script, target: xcectl });
        Ok(files)
    }
}

impl Drop for ClientFiles {
    fn drop(&mut self) {
        let _ = privileged(|| fs::remove_dir_all(&self.folder));
    }
}

/// The dynamic loader and the libraries of `xcectl`, as that loader lists them.
fn libraries_of(xcectl: &Path) -> io::Result<Vec<PathBuf>> {
    let mut list = Command::new(xcectl);
    list.arg("--version").env("LD_TRACE_LOADED_OBJECTS", "1");
    // The loader lists nothing for a process whose effective group is not its real one.
    list.gid(rustix::process::getgid().as_raw());
    let listed = privileged(|| list.output())?.stdout;
    let paths = listed.lines().filter_map(|line| {
        let (path, _address) = line[line.find_byte(b'/')?..].rsplit_once_str(" (0x")?;
        Some(OsStr::from_bytes(path).into())
    });
    Ok(paths.collect())
}
