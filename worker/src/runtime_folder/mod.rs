//! The runtime folder, which holds the jobs' access file, their scripts and each one's `TMPDIR`.
//!
//! The folder belongs to the worker, and others can only pass through it, so no job can replace
//! what is directly inside. Whatever lies deeper is the job's, and is only ever touched as the
//! job's owner.

mod removal;

use std::cell::OnceCell;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{CWD, RawDir};
use rustix::io::Errno;

use crate::account::{Account, Owner, privileged};
use crate::shepherd_id::ShepherdId;
use removal::{empty, is_dots, open_folder};

const PRIVATE: u32 = 0o700;
const PASSABLE: u32 = 0o711;
const SPARE: &str = "spare";

pub fn access_file(runtime: &Path) -> PathBuf {
    runtime.join("access")
}

/// Whether the runtime folder is still ours. A cleaner of temporary files may have removed it, and
/// anybody may then have taken its name.
pub fn is_intact(runtime: &Path) -> bool {
    fs::symlink_metadata(runtime).is_ok_and(|found| {
        let is_ours = found.uid() == rustix::process::getuid().as_raw();
        found.is_dir() && is_ours && found.mode() & 0o777 == PASSABLE
    })
}

/// Returns an intact runtime folder in `parent`: the `last` one if that can be had, or else a new
/// one.
pub fn ensure_runtime(parent: &Path, last: Option<&Path>) -> io::Result<PathBuf> {
    let make = |path: &Path| {
        DirBuilder::new().mode(PRIVATE).create(path)?;
        fs::set_permissions(path, Permissions::from_mode(PASSABLE))?;
        if !is_intact(path) {
            fs::remove_dir(path)?;
            return Err(io::Error::other("the file system does not keep owners and permissions"));
        }
        Ok(())
    };
    let last = last.filter(|last| last.parent() == Some(parent));
    if let Some(last) = last.filter(|last| is_intact(last) || make(last).is_ok()) {
        return Ok(last.into());
    }
    fs::create_dir_all(parent)?;
    let path = parent.join(format!("xce-{:08x}", xce_system::random_id() as u32));
    make(&path).map(|()| path)
}

/// Removes the runtime folder, unless a job still has something in it.
pub fn remove_runtime(runtime: &Path) {
    let access = access_file(runtime);
    // Idle shepherds may not have removed their spare folders yet.
    let is_gone = |path: &Path| {
        path.extension().is_some_and(|kind| kind == SPARE)
            && (fs::remove_dir(path).is_ok() || !path.exists())
    };
    let is_unused = |entries: fs::ReadDir| {
        entries.flatten().map(|entry| entry.path()).all(|path| path == access || is_gone(&path))
    };
    if is_intact(runtime) && fs::read_dir(runtime).is_ok_and(is_unused) {
        let _ = fs::remove_file(&access);
        let _ = fs::remove_dir(runtime);
    }
}

/// Where a shepherd keeps an empty folder between jobs. Renaming one takes a quarter of the time
/// of making and removing one, which would be most of what a short job costs beyond its process.
pub struct Spare {
    path: PathBuf,
    /// What the shepherd's first folder was like before any job had it.
    pristine: OnceCell<Rc<Attributes>>,
}

impl Spare {
    pub fn new(runtime: &Path, shepherd: ShepherdId) -> Self {
        Self { path: runtime.join(format!("{shepherd}.{SPARE}")), pristine: OnceCell::new() }
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        let _ = privileged(|| fs::remove_dir(&self.path));
    }
}

/// All that a job can change about an empty folder, and that affects the files which are made in it.
#[derive(PartialEq)]
struct Attributes {
    mode: u32,
    owner: (u32, u32),
    /// On some file systems a folder that once had many entries stays large, and slow.
    size: u64,
    /// The flags of chattr(1).
    flags: Option<u32>,
    /// The extended attributes, which include the ACLs, with their values.
    extended: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Attributes {
    /// Returns `None` if any of the attributes cannot be read, or is unusually large.
    fn of(folder: impl AsFd) -> Option<Self> {
        let stat = rustix::fs::fstat(&folder).ok()?;
        let (mut names, mut value) = ([0_u8; 512], [0_u8; 512]);
        let length = match rustix::fs::flistxattr(&folder, &mut names) {
            Err(Errno::OPNOTSUPP) => 0,
            listed => listed.ok()?,
        };
        let mut extended = Vec::new();
        for name in names[..length].split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
            let length = rustix::fs::fgetxattr(&folder, name, &mut value).ok()?;
            extended.push((name.into(), value[..length].into()));
        }
        Some(Self {
            mode: stat.st_mode,
            owner: (stat.st_uid, stat.st_gid),
            size: stat.st_size as u64,
            flags: rustix::fs::ioctl_getflags(&folder).ok().map(|flags| flags.bits()),
            extended,
        })
    }
}

/// A job's `TMPDIR`, and beside it the job's script. Both are removed on drop.
pub struct Scratch {
    pub tmpdir: PathBuf,
    pub script: Option<PathBuf>,
    spare: PathBuf,
    pristine: Option<Rc<Attributes>>,
}

impl Scratch {
    /// Makes the folder and writes the script. `name` must start with the shepherd's id, by which a
    /// sweep finds them.
    pub fn create(
        spare: &Spare,
        name: &str,
        owner: &Owner,
        script: Option<&[u8]>,
    ) -> io::Result<Self> {
        let mut scratch = Self {
            pristine: None,
            spare: spare.path.clone(),
            tmpdir: spare.path.with_file_name(name),
            script: script.map(|_| spare.path.with_file_name(format!("{name}.script"))),
        };
        let hand_over = |file: &File| {
            file.set_permissions(Permissions::from_mode(PRIVATE))?;
            owner.as_ref().map_or(Ok(()), |owner| fchown(file, Some(owner.uid), Some(owner.gid)))
        };
        privileged(|| {
            if fs::rename(&scratch.spare, &scratch.tmpdir).is_err() {
                DirBuilder::new().mode(PRIVATE).create(&scratch.tmpdir)?;
                let folder = File::open(&scratch.tmpdir)?;
                hand_over(&folder)?;
                if spare.pristine.get().is_none()
                    && let Some(attributes) = Attributes::of(&folder)
                {
                    spare.pristine.get_or_init(|| attributes.into());
                }
            }
            let Some((path, text)) = scratch.script.as_ref().zip(script) else { return Ok(()) };
            let mut file =
                OpenOptions::new().write(true).create_new(true).mode(PRIVATE).open(path)?;
            file.write_all(text)?;
            hand_over(&file)
        })?;
        scratch.pristine = spare.pristine.get().cloned();
        Ok(scratch)
    }

    /// Whether the folder is as good as new, so that the next job can take it over.
    pub fn is_untouched(&self) -> bool {
        let Ok(folder) = open_folder(CWD, &self.tmpdir) else { return false };
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut entries = RawDir::new(&folder, &mut buffer);
        while let Some(entry) = entries.next() {
            if !entry.is_ok_and(|entry| is_dots(entry.file_name())) {
                return false;
            }
        }
        self.pristine.as_deref().is_some_and(|new| Attributes::of(&folder).as_ref() == Some(new))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let remove = || privileged(|| fs::remove_dir(&self.tmpdir));
        let is_kept =
            self.is_untouched() && privileged(|| fs::rename(&self.tmpdir, &self.spare)).is_ok();
        if !is_kept && remove().is_err() {
            let _ = empty(&self.tmpdir).and_then(|()| remove());
        }
        if let Some(script) = &self.script {
            let _ = privileged(|| fs::remove_file(script));
        }
    }
}

/// Removes what a dead shepherd had made.
pub fn remove_leftovers(runtime: &Path, shepherd: ShepherdId) -> io::Result<()> {
    if !is_intact(runtime) {
        return Ok(());
    }
    let prefix = shepherd.to_string();
    for entry in fs::read_dir(runtime)? {
        let entry = entry?;
        if !entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()) {
            continue;
        }
        let (path, found) = (entry.path(), entry.metadata()?);
        if !found.is_dir() {
            fs::remove_file(path)?;
            continue;
        }
        as_owner_of(&found, || empty(&path))?;
        fs::remove_dir(path)?;
    }
    Ok(())
}

/// What a folder holds.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub bytes: u64,
    pub files: u64,
}

/// Measures the `TMPDIR` of each shepherd's job, as far as the job's owner can read it.
pub fn usage_by_shepherd(runtime: &Path) -> Vec<(ShepherdId, Usage)> {
    let measure = |entry: fs::DirEntry| {
        let shepherd = ShepherdId::parse(entry.file_name().to_str()?.split_once('.')?.0)?;
        let found = entry.metadata().ok().filter(fs::Metadata::is_dir)?;
        Some((shepherd, as_owner_of(&found, || Ok(usage_of(entry.path()))).ok()?))
    };
    let entries = fs::read_dir(runtime).ok().filter(|_| is_intact(runtime));
    entries.into_iter().flatten().flatten().filter_map(measure).collect()
}

fn usage_of(folder: PathBuf) -> Usage {
    /// The walk stops here, which is enough to tell the largest folder.
    const MOST_FILES: u64 = 1_000_000;
    let (mut usage, mut unvisited) = (Usage::default(), vec![folder]);
    while let Some(folder) = unvisited.pop().filter(|_| usage.files < MOST_FILES) {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let Ok(found) = entry.metadata() else { continue };
            usage.bytes += found.blocks() * 512;
            usage.files += 1;
            if found.is_dir() {
                unvisited.push(entry.path());
            }
        }
    }
    usage
}

fn as_owner_of<T>(folder: &fs::Metadata, action: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let owner = Account { uid: folder.uid(), gid: folder.gid(), groups: Vec::new() };
    match owner.uid == rustix::process::geteuid().as_raw() {
        true => action(),
        false => owner.act(action),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_scratch_folder_goes_whatever_the_job_did_to_it() {
        let parent = tempfile::tempdir().unwrap();
        let precious = parent.path().join("precious/file");
        fs::create_dir_all(&precious).unwrap();
        let runtime = ensure_runtime(parent.path(), None).unwrap();
        let spare = Spare::new(&runtime, ShepherdId(1));
        let scratch = Scratch::create(&spare, "a", &None, Some(b"true")).unwrap();
        assert!(scratch.is_untouched());

        let locked = scratch.tmpdir.join("x/locked");
        fs::create_dir_all(locked.join("y/z")).unwrap();
        symlink(precious.parent().unwrap(), locked.join("link")).unwrap();
        fs::set_permissions(&locked, Permissions::from_mode(0o0)).unwrap();
        assert!(!scratch.is_untouched());
        remove_runtime(&runtime);
        assert!(runtime.exists());

        drop(scratch);
        remove_runtime(&runtime);
        assert!(!runtime.exists() && precious.exists());
    }

    #[test]
    fn a_removed_folder_is_made_again_unless_its_name_was_taken() {
        let parent = tempfile::tempdir().unwrap();
        let first = ensure_runtime(parent.path(), None).unwrap();
        fs::remove_dir(&first).unwrap();
        assert_eq!(ensure_runtime(parent.path(), Some(&first)).unwrap(), first);

        fs::remove_dir(&first).unwrap();
        symlink(parent.path(), &first).unwrap();
        let second = ensure_runtime(parent.path(), Some(&first)).unwrap();
        assert!(second != first && is_intact(&second));
    }
}
