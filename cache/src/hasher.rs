//! Reading users' files and folders, to hash them and to copy them.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use walkdir::WalkDir;
use xce_model::Timestamp;
use xce_model::job::Digest;

use crate::content::Entry;
use crate::{Content, Result, Store, cannot, digest_of};

/// The size from which a file's hash is remembered. Hashing a smaller file takes no longer than
/// looking its hash up.
const REMEMBER_FROM_BYTES: u64 = 16 * 1024;
/// The age from which a file's hash is remembered. A younger file could change again and keep its
/// times, which are coarse.
const REMEMBER_FROM_AGE: Duration = Duration::from_secs(2);
/// The bytes that are read between two checks for an interruption.
const STRIDE: u64 = 32 << 20;

/// Hashes and copies users' files.
pub struct ContentHasher<'a> {
    pub(crate) store: &'a Store,
    /// Called now and then during a long read, which ends if it returns true.
    must_stop: &'a mut dyn FnMut() -> bool,
}

impl<'a> ContentHasher<'a> {
    pub fn new(store: &'a Store, must_stop: &'a mut dyn FnMut() -> bool) -> Self {
        Self { store, must_stop }
    }

    pub fn hash_path(&mut self, root: &Path) -> Result<Content> {
        self.hash_path_with(root, Self::digest)
    }

    /// Hashes a file or a folder, and keeps a copy of each file in the cache.
    pub(crate) fn hash_and_store(&mut self, root: &Path) -> Result<Content> {
        self.hash_path_with(root, |hasher, path, _| {
            let mut copy = hasher.store.temporary()?;
            let digest = hasher.copy(&open(path)?, copy.as_file_mut())?;
            hasher.store.add_object(copy, &digest).map(|()| digest)
        })
    }

    fn hash_path_with(
        &mut self,
        root: &Path,
        digest: impl Fn(&mut Self, &Path, &Metadata) -> io::Result<Digest>,
    ) -> Result<Content> {
        let mut entries = Vec::new();
        walk(root, self.store.root(), |path, found| {
            let entry = if found.is_file() {
                Entry::File { digest: digest(self, path, found)?, mode: found.mode() & 0o777 }
            } else if found.is_symlink() {
                let file = fs::metadata(path).ok().filter(Metadata::is_file);
                let digest = file.and_then(|file| self.digest(path, &file).ok());
                Entry::Link { target: fs::read_link(path)?.as_os_str().as_bytes().into(), digest }
            } else {
                Entry::Folder
            };
            let name = path.strip_prefix(root).unwrap_or(path);
            entries.push((name.as_os_str().as_bytes().into(), entry));
            Ok(())
        })?;
        Ok(Content { entries })
    }

    fn digest(&mut self, path: &Path, found: &Metadata) -> io::Result<Digest> {
        if found.len() < REMEMBER_FROM_BYTES {
            return self.hash(&open(path)?, found.len());
        }
        // The change time is included because, unlike the modification time, it cannot be set back.
        let version = digest_of(&(stamp(found), found.ctime(), found.ctime_nsec()));
        if let Some(digest) = self.store.recall_hash(path, &version) {
            return Ok(digest);
        }
        let changed_at = Timestamp((found.ctime() as u64).saturating_mul(1_000_000));
        let is_settled = Timestamp::now().since(changed_at) > REMEMBER_FROM_AGE;
        let digest = self.hash(&open(path)?, found.len())?;
        if is_settled {
            self.store.remember_hash(path, &version, &digest);
        }
        Ok(digest)
    }

    fn hash(&mut self, file: &File, length: u64) -> io::Result<Digest> {
        let mut hasher = blake3::Hasher::new();
        let mut buffer =
            io::BufReader::with_capacity(length.min(1 << 16) as usize, file.take(length));
        self.copy_in_strides(&mut buffer, &mut hasher)?;
        Ok(hasher.finalize().into())
    }

    /// Copies a file, and returns the hash of the copy, which stays true even if the original is
    /// changing.
    pub(crate) fn copy(&mut self, mut from: &File, to: &mut File) -> io::Result<Digest> {
        // A copy from file to file clones the blocks where the file system can.
        let length = self.copy_in_strides(&mut from, to)?;
        to.rewind()?;
        self.hash(to, length)
    }

    fn copy_in_strides(
        &mut self,
        from: &mut impl Read,
        to: &mut impl io::Write,
    ) -> io::Result<u64> {
        let mut total = 0;
        loop {
            let copied = io::copy(&mut from.take(STRIDE), to)?;
            total += copied;
            if copied < STRIDE {
                return Ok(total);
            }
            if (self.must_stop)() {
                return Err(io::Error::other("the step was stopped"));
            }
        }
    }
}

/// Opens a file without blocking, in case a FIFO has taken its place.
fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
}

fn stamp(found: &Metadata) -> (u64, u64, i64, i64) {
    (found.ino(), found.len(), found.mtime(), found.mtime_nsec())
}

/// A digest of the files' metadata, which changes whenever any of them is written to or replaced.
/// No file is read.
pub(crate) fn stamps(paths: impl Iterator<Item = PathBuf>, store: &Store) -> Result<Digest> {
    let mut all = Vec::new();
    for root in paths {
        walk(&root, store.root(), |_, found| {
            if !found.is_dir() {
                all.push(stamp(found));
            }
            Ok(())
        })?;
    }
    Ok(digest_of(&all))
}

/// Visits `root` and the files, folders and links below it, in order. Only `root` is followed.
fn walk(
    root: &Path,
    cache: &Path,
    mut visit: impl FnMut(&Path, &Metadata) -> io::Result<()>,
) -> Result<()> {
    let top = fs::metadata(root).map_err(cannot("read", root))?;
    if !top.is_file() && !top.is_dir() {
        return Err(cannot("read", root)(io::Error::other("it is neither a file nor a folder")));
    }
    visit(root, &top).map_err(cannot("read", root))?;
    if top.is_file() {
        return Ok(());
    }
    let tree = WalkDir::new(root).min_depth(1).sort_by_file_name().into_iter();
    for entry in tree.filter_entry(|entry| entry.path() != cache) {
        let entry = entry.map_err(cannot("read", root))?;
        let (path, found) = (entry.path(), entry.metadata().map_err(cannot("read", root))?);
        if found.is_file() || found.is_dir() || found.is_symlink() {
            visit(path, &found).map_err(cannot("read", path))?;
        }
    }
    Ok(())
}
