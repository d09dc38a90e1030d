//! What a file or a folder holds, as hashes.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::BString;
use serde::{Deserialize, Serialize};
use xce_model::job::Digest;

use crate::digest_of;

/// A file, or a folder and all that is in it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Content {
    /// The entries by relative path, in the order of `Path`. The first is the file or folder
    /// itself, and has an empty path.
    pub(crate) entries: Vec<(BString, Entry)>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Entry {
    File {
        digest: Digest,
        mode: u32,
    },
    Folder,
    /// A symbolic link within a folder. It has the digest of what it leads to, unless that is
    /// missing or counts already.
    Link {
        target: BString,
        digest: Option<Digest>,
    },
}

impl Content {
    /// The digest of the whole content, in which times and permissions play no part.
    pub fn digest(&self) -> Digest {
        let without_mode = |entry: &Entry| match entry {
            Entry::File { digest, .. } => Entry::File { digest: *digest, mode: 0 },
            other => other.clone(),
        };
        let entries = self.entries.iter().map(|(name, entry)| (name, without_mode(entry)));
        digest_of(&entries.collect::<Vec<_>>())
    }

    /// The content of a path within this folder, which is `Some(None)` if there is no such path.
    /// Returns `None` if links are in the way, as a link's digest depends on where the walk began.
    pub(crate) fn part(&self, name: &str) -> Option<Option<Self>> {
        let name = Path::new(name);
        let start = self.entries.partition_point(|(path, _)| as_path(path) < name);
        let (before, rest) = self.entries.split_at(start);
        // A link has no entries below it, so a link on the way to `name` is the last one before.
        if let Some((link, Entry::Link { .. })) = before.last()
            && name.starts_with(as_path(link))
        {
            return None;
        }
        let mut entries = Vec::new();
        for (path, entry) in rest {
            let Ok(below) = as_path(path).strip_prefix(name) else { break };
            if matches!(entry, Entry::Link { .. }) {
                return None;
            }
            entries.push((below.as_os_str().as_bytes().into(), entry.clone()));
        }
        Some((!entries.is_empty()).then_some(Self { entries }))
    }

    pub(crate) fn has_links(&self) -> bool {
        self.entries.iter().any(|(_, entry)| matches!(entry, Entry::Link { .. }))
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &Digest> {
        self.entries.iter().filter_map(|(_, entry)| match entry {
            Entry::File { digest, .. } => Some(digest),
            _ => None,
        })
    }
}

/// Where an entry of the file or folder at `root` lies.
pub(crate) fn locate(root: &Path, name: &[u8]) -> PathBuf {
    if name.is_empty() { root.into() } else { root.join(as_path(name)) }
}

fn as_path(name: &[u8]) -> &Path {
    Path::new(std::ffi::OsStr::from_bytes(name))
}
