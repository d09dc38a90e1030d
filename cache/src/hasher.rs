//! Reading users' files and folders, to hash them and to copy them.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use xce_model::Timestamp;
use xce_model::job::Digest;

use crate::content::Entry;
use crate::store::OBJECTS;
use crate::tree::{self, Node, open};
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
    pub(crate) must_stop: &'a mut dyn FnMut() -> bool,
}

impl<'a> ContentHasher<'a> {
    pub fn new(store: &'a Store, must_stop: &'a mut dyn FnMut() -> bool) -> Self {
        Self { store, must_stop }
    }

    pub fn hash_path(&mut self, root: &Path) -> Result<Content> {
        self.hash_tree(&tree::list(root, self.store.root())?, false)
    }

    /// Hashes a file or a folder. With `keep_copies`, each file that is not behind a link is copied
    /// into the cache.
    pub(crate) fn hash_tree(&mut self, nodes: &[Node], keep_copies: bool) -> Result<Content> {
        let mut entries = Vec::with_capacity(nodes.len());
        for Node { name, path, found, linked } in nodes {
            let entry = if found.is_file() {
                let digest = if keep_copies { self.keep(path) } else { self.digest(path, found) };
                let verb = if keep_copies { "copy" } else { "read" };
                let digest = digest.map_err(cannot(verb, path))?;
                Entry::File { digest, mode: found.mode() & 0o777 }
            } else if found.is_symlink() {
                let digest = match &linked[..] {
                    [] => None,
                    [file] if file.found.is_file() => self.digest(path, &file.found).ok(),
                    folder => Some(self.hash_tree(folder, false)?.digest()),
                };
                let target = fs::read_link(path).map_err(cannot("read", path))?;
                Entry::Link { target: target.as_os_str().as_bytes().into(), digest }
            } else {
                Entry::Folder
            };
            entries.push((name.clone(), entry));
        }
        Ok(Content { entries })
    }

    /// Whether the cache has a copy of this plain file.
    pub(crate) fn has_copy(&mut self, path: &Path, found: &Metadata) -> bool {
        let copy = self.digest(path, found).map(|digest| self.store.path(OBJECTS, &digest));
        copy.and_then(fs::metadata).is_ok_and(|copy| copy.len() == found.len())
    }

    fn keep(&mut self, path: &Path) -> io::Result<Digest> {
        let mut copy = self.store.temporary()?;
        let digest = self.copy(&open(path)?, copy.as_file_mut())?;
        self.store.add_object(copy, &digest).map(|()| digest)
    }

    fn digest(&mut self, path: &Path, found: &Metadata) -> io::Result<Digest> {
        if found.len() < REMEMBER_FROM_BYTES {
            return self.hash(&open(path)?, found.len());
        }
        let stamp = (found.ino(), found.len(), found.mtime(), found.mtime_nsec());
        // The change time is included because, unlike the modification time, it cannot be set back.
        let version = digest_of(&(stamp, found.ctime(), found.ctime_nsec()));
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
