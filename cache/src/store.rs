//! The cache's folder.
//!
//! | Path | Holds |
//! |---|---|
//! | `results/KEY` | A [`crate::Record`] |
//! | `objects/HASH` | A copy of a file |
//! | `latest/STEP` | A link whose text is the key of the step's latest result |
//! | `hashes/PATH` | A link whose text is a large file's version and its hash |
//! | `changed/STEP` | The files that a step's command named and changed |
//! | `made/PATH` | A hash of the name, size and time of each file that a step left at an output. It is never trimmed |
//! | `declared/WORKFLOW` | The outputs that a workflow has had |
//! | `aside/` | Files that were in a step's way, and what failed steps left. It is never trimmed |
//! | `live/RUN` | The files that a run reads and writes, until the run is seen to have ended |
//! | `runs/RUN/` | The receipts of a run's steps, and the requests for its planners |
//! | `logs/` | The steps' standard streams, and their notices for the client |
//! | `tmp/` | What is being written. It enters the others by a rename |
//! | `lock` | No data. A step locks one byte for each of its outputs |

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tempfile::NamedTempFile;
use xce_model::JobId;
use xce_model::job::Digest;

use crate::{Result, cannot, digest_of, from_hex, hex};

/// The bytes of a key that count; the rest are zeros. A link with a longer text would take a disk
/// block of its own.
pub(crate) const KEY_BYTES: usize = 28;
/// A record's time says when it was last used, to within this.
const USE_PRECISION: Duration = Duration::from_secs(600);

pub(crate) const RESULTS: &str = "results";
pub(crate) const OBJECTS: &str = "objects";
pub(crate) const LATEST: &str = "latest";
pub(crate) const HASHES: &str = "hashes";
pub(crate) const MADE: &str = "made";
pub(crate) const CHANGED: &str = "changed";
const DECLARED: &str = "declared";
const LIVE: &str = "live";
pub(crate) const RUNS: &str = "runs";
pub(crate) const ASIDE: &str = "aside";
pub(crate) const LOGS: &str = "logs";
pub(crate) const TEMPORARY: &str = "tmp";
/// The file that marks a cache. Backup programs skip such a folder, and trimming refuses any other.
const TAG: (&str, &str) =
    ("CACHEDIR.TAG", "Signature: 8a477f597d28d172789f06886806bc55\n# XCE's workflow cache\n");

pub(crate) fn linked_key(link: &Path) -> Option<Digest> {
    from_hex(format!("{:0<64}", fs::read_link(link).ok()?.to_str()?))
}

fn with_checksum(body: &[u8]) -> Vec<u8> {
    [blake3::hash(body).as_bytes(), body].concat()
}

pub struct Store {
    root: PathBuf,
}

impl Store {
    /// Opens a cache, and makes its folder if that is not there.
    pub fn create(root: &Path) -> Result<Self> {
        let mut private = DirBuilder::new();
        private.mode(0o700).recursive(true);
        if let Some(parent) = root.parent() {
            fs::create_dir_all(parent).map_err(cannot("make the cache", root))?;
        }
        private.create(root).map_err(cannot("make the cache", root))?;
        let store = Self::open(root)?;
        if !store.exists() {
            fs::write(root.join(TAG.0), TAG.1).map_err(cannot("write in", root))?;
            fs::write(root.join(".gitignore"), "*\n").map_err(cannot("write in", root))?;
        }
        for part in [RESULTS, OBJECTS, LATEST, HASHES, LOGS, TEMPORARY] {
            private.create(root.join(part)).map_err(cannot("write in", root))?;
        }
        Ok(store)
    }

    /// Opens a cache, which reads as empty if it does not exist. Whoever could write there could
    /// choose what a step seems to have made, so the folder must be this user's alone.
    pub fn open(root: &Path) -> Result<Self> {
        let store = Self { root: root.into() };
        let found = match fs::metadata(root) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(store),
            found => found.map_err(cannot("use the cache", root))?,
        };
        let is_empty = || fs::read_dir(root).is_ok_and(|mut entries| entries.next().is_none());
        let why = if found.uid() != rustix::process::geteuid().as_raw() {
            "it belongs to another user; choose one of your own with --cache"
        } else if !store.exists() && !is_empty() && !store.exists() {
            // The tag is looked for twice, as another run may just be making the cache.
            "it holds other files; name a new or an empty folder"
        } else if found.mode() & 0o077 != 0 {
            "other users have access to it; run chmod 700 on it"
        } else {
            return Ok(store);
        };
        Err(cannot("use the cache", root)(io::Error::other(why)))
    }

    /// Whether the folder has been made a cache yet.
    pub fn exists(&self) -> bool {
        // The tag is empty for a moment while it is written.
        fs::read(self.root.join(TAG.0)).is_ok_and(|tag| TAG.1.as_bytes().starts_with(&tag))
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub(crate) fn path(&self, part: &str, name: &Digest) -> PathBuf {
        self.root.join(part).join(hex(name))
    }

    pub fn run_folder(&self, run: &str) -> PathBuf {
        self.root.join(RUNS).join(run)
    }

    /// The folder with a file for each run that may not have ended.
    pub fn live_folder(&self) -> PathBuf {
        self.root.join(LIVE)
    }

    /// The file that lists the outputs which a workflow has had.
    pub fn declared_outputs(&self, workflow: &Digest) -> PathBuf {
        self.path(DECLARED, workflow)
    }

    /// Reads a file that has a checksum. A damaged file counts as none.
    pub fn read_checked(&self, path: &Path) -> Option<Vec<u8>> {
        let bytes = fs::read(path).ok()?;
        let (checksum, body) = bytes.split_first_chunk::<32>()?;
        (blake3::hash(body) == *checksum).then(|| body.into())
    }

    /// Replaces a file atomically with one that has a checksum.
    pub fn write_checked(&self, path: &Path, body: &[u8]) -> Result<()> {
        self.write_with(path, || {
            let mut file = self.temporary()?;
            file.write_all(&with_checksum(body))?;
            file.persist(path).map(drop).map_err(io::Error::from)
        })
    }

    /// Like [`Self::write_checked`], but faster, for a file whose readers wait until it is whole.
    pub(crate) fn overwrite_checked(&self, path: &Path, body: &[u8]) -> Result<()> {
        self.write_with(path, || fs::write(path, with_checksum(body)))
    }

    /// Writes a file, and makes its folder if need be.
    pub(crate) fn write_with(&self, path: &Path, write: impl Fn() -> io::Result<()>) -> Result<()> {
        let written = match (write(), path.parent()) {
            (Err(error), Some(folder)) if error.kind() == ErrorKind::NotFound => {
                DirBuilder::new().mode(0o700).recursive(true).create(folder).and_then(|()| write())
            }
            (written, _) => written,
        };
        written.map_err(cannot("write in", &self.root))
    }

    /// The key of the result that the step with this identity last made or used.
    pub fn latest(&self, identity: &Digest) -> Option<Digest> {
        linked_key(&self.path(LATEST, identity))
    }

    /// Records that a result was used, for `flow gc` and for saying what has changed since. Neither
    /// is worth failing for, so errors are ignored.
    pub fn mark_used(&self, identity: &Digest, key: &Digest) {
        if self.latest(identity) != Some(*key) {
            self.set_link(&self.path(LATEST, identity), &hex(key)[..2 * KEY_BYTES]);
        }
        let path = self.path(RESULTS, key);
        let age = fs::metadata(&path).ok().and_then(|found| found.modified().ok()?.elapsed().ok());
        if age > Some(USE_PRECISION) {
            let _ = File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
        }
    }

    /// The file in which a step's shepherd leaves lines for whoever follows the run.
    pub fn notices(&self, job: JobId) -> PathBuf {
        self.root.join(LOGS).join(format!("{job}.notices"))
    }

    pub(crate) fn temporary(&self) -> io::Result<NamedTempFile> {
        NamedTempFile::new_in(self.root.join(TEMPORARY))
    }

    pub(crate) fn add_object(&self, copy: NamedTempFile, digest: &Digest) -> io::Result<()> {
        // Renaming over a file makes ext4 write the new one out at once.
        match copy.persist_noclobber(self.path(OBJECTS, digest)) {
            Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
            _ => Ok(()),
        }
    }

    fn hash_note(&self, path: &Path) -> PathBuf {
        self.path(HASHES, &digest_of(&path.as_os_str().as_bytes()))
    }

    pub(crate) fn recall_hash(&self, path: &Path, version: &Digest) -> Option<Digest> {
        let note = fs::read_link(self.hash_note(path)).ok()?;
        from_hex(note.to_str()?.strip_prefix(&hex(version))?)
    }

    pub(crate) fn remember_hash(&self, path: &Path, version: &Digest, digest: &Digest) {
        self.set_link(&self.hash_note(path), &(hex(version) + &hex(digest)));
    }

    /// Stores a short text as a symbolic link, which is written whole, and read, in one system
    /// call.
    fn set_link(&self, link: &Path, text: &str) {
        if symlink(text, link).is_err() {
            let _ = fs::remove_file(link).and_then(|()| symlink(text, link));
        }
    }
}
