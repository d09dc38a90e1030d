//! Listing a user's file or folder, with all that its links lead to.

use std::collections::HashSet;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use bstr::BString;
use walkdir::WalkDir;

use crate::{Result, cannot};

/// Linux's limit on the links that one path may pass through.
const MOST_LINKS: usize = 40;

/// A file, a folder or a link.
pub(crate) struct Node {
    /// The path below the tree's root, which is empty for the root itself.
    pub name: BString,
    pub path: PathBuf,
    /// The node's own metadata. Only a root that is a link is followed.
    pub found: Metadata,
    /// The tree that a link leads to. It is empty if the link dangles, or leads to a folder that
    /// has been listed already or holds the root.
    pub linked: Vec<Node>,
}

/// Lists `root` and everything below it except the cache, in order.
pub(crate) fn list(root: &Path, cache: &Path) -> Result<Vec<Node>> {
    Lister { root, cache, real_root: None, listed: HashSet::new() }.list(root)
}

struct Lister<'a> {
    root: &'a Path,
    cache: &'a Path,
    /// The root's real path, once a link to a folder has been met.
    real_root: Option<PathBuf>,
    /// The real paths of the linked folders.
    listed: HashSet<PathBuf>,
}

impl Lister<'_> {
    fn list(&mut self, top: &Path) -> Result<Vec<Node>> {
        let found = fresh_metadata(top).map_err(cannot("read", top))?;
        let is_file = found.is_file();
        let mut nodes =
            vec![Node { name: BString::default(), path: top.into(), found, linked: Vec::new() }];
        if is_file {
            return Ok(nodes);
        }
        let (entries, cache) = (WalkDir::new(top).min_depth(1).sort_by_file_name(), self.cache);
        for entry in entries.into_iter().filter_entry(|entry| entry.path() != cache) {
            let entry = entry.map_err(cannot("read", top))?;
            let (path, found) = (entry.path(), entry.metadata().map_err(cannot("read", top))?);
            if found.is_file() || found.is_dir() || found.is_symlink() {
                let linked = if found.is_symlink() { self.follow(path)? } else { Vec::new() };
                let name = path.strip_prefix(top).unwrap_or(path).as_os_str().as_bytes().into();
                nodes.push(Node { name, path: path.into(), found, linked });
            }
        }
        Ok(nodes)
    }

    fn follow(&mut self, link: &Path) -> Result<Vec<Node>> {
        match fs::metadata(link) {
            Ok(found) if found.is_file() => return Ok(self.list(link).unwrap_or_default()),
            Ok(found) if found.is_dir() => {}
            _ => return Ok(Vec::new()),
        }
        let root = match &self.real_root {
            Some(root) => root,
            None => {
                self.real_root.insert(self.root.canonicalize().map_err(cannot("read", self.root))?)
            }
        };
        let target = link.canonicalize().map_err(cannot("read", link))?;
        let is_listed =
            target.ancestors().any(|folder| folder == root || self.listed.contains(folder));
        if is_listed || root.starts_with(&target) {
            return Ok(Vec::new());
        }
        self.listed.insert(target.clone());
        self.list(&target)
    }
}

/// The metadata of a file or a folder. It is read from an open file, since opening makes NFS ask
/// the server, and `stat` does not.
fn fresh_metadata(path: &Path) -> io::Result<Metadata> {
    match fs::metadata(path)? {
        found if found.is_file() || found.is_dir() => open(path)?.metadata(),
        _ => Err(io::Error::other("it is neither a file nor a folder")),
    }
}

/// Opens a file without blocking, in case a FIFO has taken its place.
pub(crate) fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
}

/// Every path that the links at or below `root` pass through, each without links among its folders.
pub fn link_targets(root: &Path) -> Vec<PathBuf> {
    let next = |link: &PathBuf| {
        let target = link.parent()?.join(fs::read_link(link).ok()?);
        match target.parent().zip(target.file_name()) {
            Some((parent, name)) => Some(parent.canonicalize().ok()?.join(name)),
            None => target.canonicalize().ok(),
        }
    };
    let entries = WalkDir::new(root).follow_root_links(false).into_iter().flatten();
    let links = entries.filter(|entry| entry.path_is_symlink()).map(|entry| entry.into_path());
    links.flat_map(|link| std::iter::successors(next(&link), next).take(MOST_LINKS)).collect()
}
