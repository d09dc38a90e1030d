//! Waiting for a host's view of the shared folder to catch up with another host's.
//!
//! A network file system answers from its cache for a while, also that a file does not exist. So
//! whoever has seen or made a file passes on what it saw, and the next host waits to see the same.

use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use xce_model::Timestamp;
use xce_model::job::Version;

use crate::tree::{self, Node};
use crate::{Store, digest_of, short};

/// How long a view may lag. NFS caches attributes for at most 60 seconds unless told otherwise.
pub const LAG_LIMIT: Duration = Duration::from_secs(90);
const PAUSES: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(250));

/// Polls `look` until it gives something, or `must_stop` says so, or the deadline has passed.
pub fn wait_for_view<T>(
    deadline: Instant,
    must_stop: &mut dyn FnMut() -> bool,
    mut look: impl FnMut(&mut dyn FnMut() -> bool) -> Option<T>,
) -> Option<T> {
    let (mut pause, longest) = PAUSES;
    loop {
        match look(must_stop) {
            None if Instant::now() < deadline && !must_stop() => std::thread::sleep(pause),
            found => return found,
        }
        pause = longest.min(pause * 2);
    }
}

/// The metadata of a file or a folder, summed up. No file is read for it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Survey {
    pub version: Version,
    /// A hash of the inodes, which tells a file from one that has replaced it on this host.
    inodes: u64,
    /// The latest change of any kind.
    pub changed_at: Timestamp,
    /// The latest write to a file. A modification time in the future counts as the time of its
    /// setting.
    pub written_at: Timestamp,
    /// Likewise for the folders, which are written when an entry comes or goes.
    pub listed_at: Timestamp,
}

impl Survey {
    pub fn of(nodes: &[Node]) -> Self {
        let (mut survey, mut stamps, mut inodes) = (Self::default(), Vec::new(), Vec::new());
        let mut trees = vec![nodes];
        while let Some(tree) = trees.pop() {
            for Node { name, found, linked, .. } in tree {
                let modified_at = time(found.mtime(), found.mtime_nsec());
                survey.changed_at = survey.changed_at.max(changed_at(found));
                let latest =
                    if found.is_dir() { &mut survey.listed_at } else { &mut survey.written_at };
                *latest = modified_at.min(changed_at(found)).max(*latest);
                stamps.push((name, (!found.is_dir()).then_some((found.len(), modified_at))));
                if found.is_file() {
                    inodes.push(found.ino());
                }
                trees.push(linked);
            }
        }
        let [version, inodes] = [digest_of(&stamps), digest_of(&inodes)].map(|it| short(&it));
        Self { version: version.max(1), inodes, ..survey }
    }

    pub fn is_missing(&self) -> bool {
        self.version == 0
    }

    /// Whether nothing has been written, added, removed or replaced between the two surveys.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.version, self.inodes) == (other.version, other.inodes)
    }
}

fn time(seconds: i64, nanoseconds: i64) -> Timestamp {
    let micros = seconds.saturating_mul(1_000_000).saturating_add(nanoseconds / 1000);
    Timestamp(micros.try_into().unwrap_or(0))
}

pub(crate) fn changed_at(found: &Metadata) -> Timestamp {
    time(found.ctime(), found.ctime_nsec())
}

/// The version that some host saw at a path, and when, by the file system's clock.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sighting {
    pub version: Version,
    pub at: Timestamp,
}

impl Store {
    /// A path that cannot be read counts as missing.
    pub(crate) fn survey(&self, path: &Path) -> Survey {
        tree::list(path, self.root()).map_or_else(|_| Survey::default(), |it| Survey::of(&it))
    }

    pub fn version(&self, path: &Path) -> Version {
        self.survey(path).version
    }

    /// Whether this host sees at the path what was seen there, or something later.
    pub fn shows(&self, path: &Path, seen: Sighting) -> bool {
        let survey = self.survey(path);
        if survey.is_missing() && is_phantom(path) {
            return false;
        }
        if survey.version == seen.version || survey.changed_at >= seen.at {
            return true;
        }
        match path.symlink_metadata() {
            Ok(found) if found.is_symlink() && changed_at(&found) >= seen.at => true,
            // The path is there, and cannot be read.
            Ok(_) => survey.is_missing(),
            Err(error) if error.kind() == ErrorKind::NotFound => was_removed(path, seen.at),
            Err(_) => true,
        }
    }

    /// Waits until this host shows all of the sightings, but no longer than a view may lag.
    pub fn catch_up<P: AsRef<Path>>(
        &self,
        sightings: impl IntoIterator<Item = (P, Sighting)>,
        deadline: Instant,
        must_stop: &mut dyn FnMut() -> bool,
    ) {
        for (path, seen) in sightings {
            wait_for_view(deadline, must_stop, |_| self.shows(path.as_ref(), seen).then_some(()));
        }
    }
}

/// Whether this host still remembers a path, or the folder that it would be in, which another host
/// has removed. Nothing can be made there until the host has forgotten.
fn is_phantom(path: &Path) -> bool {
    let flags = libc::O_PATH | libc::O_NOFOLLOW;
    let is_remembered =
        |it: &&Path| fs::File::options().read(true).custom_flags(flags).open(it).is_ok();
    let Some(nearest) = path.ancestors().find(is_remembered) else { return false };
    let opened = nearest.symlink_metadata().and_then(|found| match found {
        found if found.is_symlink() => fs::read_link(nearest).map(drop),
        found if found.is_file() || found.is_dir() => tree::open(nearest).map(drop),
        _ => Ok(()),
    });
    opened.is_err_and(|it| {
        matches!(it.kind(), ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle)
    })
}

/// Makes a folder and those above it, even if this host remembers that one of them is missing which
/// another host has just made.
pub(crate) fn make_folder(path: &Path, must_stop: &mut dyn FnMut() -> bool) -> std::io::Result<()> {
    let is_hidden = |made: &std::io::Result<()>| {
        let is_obstacle = |it: &Path| it.symlink_metadata().is_ok() && !it.is_dir();
        made.as_ref().is_err_and(|it| it.kind() == ErrorKind::AlreadyExists)
            && !path.ancestors().any(is_obstacle)
    };
    let attempt =
        |_: &mut dyn FnMut() -> bool| Some(fs::create_dir_all(path)).filter(|it| !is_hidden(it));
    wait_for_view(Instant::now() + LAG_LIMIT, must_stop, attempt)
        .unwrap_or(Err(ErrorKind::TimedOut.into()))
}

/// Whether a missing path is missing from a listing too, in a folder that has changed since then.
fn was_removed(path: &Path, since: Timestamp) -> bool {
    let mut missing = path;
    while let Some(folder) = missing.parent() {
        if let Ok(listing) = fs::read_dir(folder) {
            let is_listed =
                listing.flatten().any(|it| Some(&*it.file_name()) == missing.file_name());
            return !is_listed && folder.metadata().is_ok_and(|it| changed_at(&it) >= since);
        }
        missing = folder;
    }
    true
}

/// Opens a path's folder, which makes NFS forget that the path did not exist.
pub(crate) fn refresh_folder_of(path: &Path) {
    let _ = path.ancestors().skip(1).find_map(|folder| fs::read_dir(folder).ok());
}
