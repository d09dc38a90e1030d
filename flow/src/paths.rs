//! The paths in a workflow: one spelling for each, and what is on disk.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::ErrorKind;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use xce_model::text::printable;
use xce_model::{Invalid, invalid};

use crate::language::glob::{Component, Glob};
use crate::language::placeholders::Segment;

/// The cache's default folder, beside the workflow file.
pub const CACHE_NAME: &str = ".xce-cache";

/// What is at a path, with links followed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    File,
    Folder,
    /// A link that leads nowhere.
    Dangling,
    /// Nothing, or something such as a device.
    Other,
    NotUtf8,
}

type Listing = Rc<BTreeMap<String, Kind>>;

/// The workflow's folder, with a memo of what has been looked up on disk.
pub struct WorkflowFolder {
    /// The folder's absolute path, with links resolved.
    pub path: String,
    listings: RefCell<HashMap<String, Listing>>,
    kinds: RefCell<HashMap<String, Kind>>,
    /// Absolute paths and what they resolve to.
    followed: RefCell<HashMap<String, String>>,
}

impl WorkflowFolder {
    pub fn of(file: &Path) -> Result<Self, Invalid> {
        let parent =
            file.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
        let found =
            parent.canonicalize().map_err(|error| invalid!("cannot find {parent:?}: {error}"))?;
        let path = found.into_os_string().into_string();
        let path = path.map_err(|path| invalid!("the workflow's folder {path:?} is not UTF-8"))?;
        let (listings, kinds, followed) = Default::default();
        Ok(Self { path, listings, kinds, followed })
    }

    /// Forgets what has been looked up, after files have been restored or made.
    pub fn forget(&self) {
        self.listings.take();
        self.kinds.take();
        self.followed.take();
    }

    pub fn join(&self, path: &str) -> PathBuf {
        Path::new(&self.path).join(path)
    }

    /// The absolute form of a path, without `.`, `..` or doubled slashes.
    pub fn absolute(&self, path: &str) -> String {
        let mut parts = Vec::new();
        let base = if path.starts_with('/') { "" } else { &self.path };
        for part in base.split('/').chain(path.split('/')) {
            match part {
                "" | "." => {}
                ".." => {
                    parts.pop();
                }
                _ => parts.push(part),
            }
        }
        format!("/{}", parts.join("/"))
    }

    /// The one spelling of a path: relative if it is within the folder, and otherwise absolute.
    pub fn normal(&self, path: &str) -> String {
        if path.split('/').all(|name| !["", ".", ".."].contains(&name)) {
            return path.into();
        }
        let absolute = self.absolute(path);
        match Path::new(&absolute).strip_prefix(&self.path).ok().and_then(Path::to_str) {
            Some("") => ".".into(),
            Some(within) => within.into(),
            None => absolute,
        }
    }

    /// What removing a path would remove: an absolute path with no link among its folders.
    pub fn real_path(&self, path: &str) -> String {
        let absolute = self.absolute(path);
        match absolute.rsplit_once('/') {
            Some(("", _)) | None => absolute,
            Some((parent, name)) => format!("{}/{name}", self.follow(parent).trim_end_matches('/')),
        }
    }

    /// The absolute paths that an output goes by: as it is written, and with its folders' links
    /// resolved.
    pub fn spellings(&self, path: &str) -> [String; 2] {
        [self.absolute(path), self.real_path(path)]
    }

    /// The absolute paths that reading a path depends on: as it is written, with its folders' links
    /// resolved, and what that leads to if it is a link.
    pub fn read_paths(&self, path: &str) -> impl Iterator<Item = String> {
        let place = self.real_path(path);
        let target = Path::new(&place).is_symlink().then(|| self.follow(&place));
        [self.absolute(path), place].into_iter().chain(target)
    }

    /// Follows the links in an absolute path, whose end need not exist.
    pub fn follow(&self, path: &str) -> String {
        if let Some(known) = self.followed.borrow().get(path) {
            return known.clone();
        }
        let real = resolve_links(Path::new(path));
        let real = real.map_or_else(|| path.into(), |real| self.absolute(&real.to_string_lossy()));
        self.followed.borrow_mut().insert(path.into(), real.clone());
        real
    }

    pub fn kind(&self, path: &str) -> Kind {
        if let Some(&kind) = self.kinds.borrow().get(path) {
            return kind;
        }
        let kind = kind_of(&self.join(path));
        self.kinds.borrow_mut().insert(path.into(), kind);
        kind
    }

    pub fn glob(&self, segments: &[Segment]) -> Result<Glob, Invalid> {
        Glob::new(segments, |base| self.normal(base))
    }

    /// The real path of a glob's base, with a slash at its end.
    pub fn real_base(&self, glob: &Glob) -> String {
        self.follow(&self.absolute(&glob.base)).trim_end_matches('/').to_owned() + "/"
    }

    /// The paths on disk that match, each with its kind. A link that leads nowhere is listed even if
    /// a match could only lie behind it, since that may be a sample's missing folder.
    pub fn matches(&self, glob: &Glob) -> Result<BTreeMap<String, Kind>, Invalid> {
        let mut search = Search { folder: self, found: BTreeMap::new(), links: BTreeSet::new() };
        search.enter(&glob.base, &glob.components)?;
        search.found.retain(|path, kind| match kind {
            Kind::Dangling => true,
            Kind::File if glob.wants_folders => false,
            _ => glob.captures(&path[glob.base.len()..]).is_some(),
        });
        Ok(search.found)
    }

    fn listing(&self, folder: &str) -> Result<Listing, Invalid> {
        if let Some(listing) = self.listings.borrow().get(folder) {
            return Ok(listing.clone());
        }
        let describe = |entry: std::io::Result<std::fs::DirEntry>| {
            let entry = entry?;
            let kind = match entry.file_type()? {
                _ if entry.file_name().to_str().is_none() => Kind::NotUtf8,
                kind if kind.is_file() => Kind::File,
                _ => kind_of(&entry.path()),
            };
            Ok((entry.file_name().to_string_lossy().into_owned(), kind))
        };
        let listing = match self.join(folder).read_dir().and_then(|all| all.map(describe).collect())
        {
            Ok(listing) => Rc::new(listing),
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                Rc::default()
            }
            Err(error) => {
                return Err(invalid!("cannot list the folder {}: {error}", printable(folder)));
            }
        };
        self.listings.borrow_mut().insert(folder.into(), Listing::clone(&listing));
        Ok(listing)
    }
}

/// A link that leads nowhere is followed too, since a step may have yet to make its target.
fn resolve_links(path: &Path) -> Option<PathBuf> {
    const MOST_LINKS: usize = 40;
    let mut path = path.to_owned();
    for _ in 0..MOST_LINKS {
        let start = path.ancestors().find(|start| start.symlink_metadata().is_ok())?;
        let rest = path.strip_prefix(start).ok()?;
        if let Ok(real) = start.canonicalize() {
            return Some(real.join(rest));
        }
        let target = start.parent()?.join(start.read_link().ok()?).join(rest);
        // A slash at the end would hide that the target is itself a link that leads nowhere.
        path = target.components().collect();
    }
    None
}

fn kind_of(path: &Path) -> Kind {
    match path.metadata() {
        Ok(found) if found.is_file() => Kind::File,
        Ok(found) if found.is_dir() => Kind::Folder,
        Err(_) if path.is_symlink() => Kind::Dangling,
        _ => Kind::Other,
    }
}

/// One walk of the folders that a glob reaches.
struct Search<'a> {
    folder: &'a WorkflowFolder,
    found: BTreeMap<String, Kind>,
    /// The real paths of the folders that `**` is within, to notice a link that leads back.
    links: BTreeSet<String>,
}

impl Search<'_> {
    fn enter(&mut self, folder: &str, components: &[Component]) -> Result<(), Invalid> {
        let Some((component, later)) = components.split_first() else { return Ok(()) };
        let listing = self.folder.listing(folder)?;
        if component.is_recursive() {
            let real = self.folder.follow(&self.folder.absolute(folder));
            if !self.links.insert(real.clone()) {
                return Ok(());
            }
            self.enter(folder, later)?;
            for (name, &kind) in listing.iter().filter(|(name, _)| !name.starts_with('.')) {
                if kind == Kind::Folder {
                    self.enter(&format!("{folder}{name}/"), components)?;
                } else if kind == Kind::Dangling && !name.contains('.') {
                    self.found.insert(format!("{folder}{name}"), kind);
                }
            }
            self.links.remove(&real);
            return Ok(());
        }
        for (name, &kind) in starting_with(&listing, component.prefix()) {
            // Nothing within a cache is anybody's input.
            if name == CACHE_NAME || !component.matches(name) {
                continue;
            }
            if later.is_empty() || kind == Kind::Dangling {
                self.found.insert(format!("{folder}{name}"), kind);
            } else if kind == Kind::Folder {
                self.enter(&format!("{folder}{name}/"), later)?;
            }
        }
        Ok(())
    }
}

pub fn starting_with<'a, T>(
    paths: &'a BTreeMap<String, T>,
    prefix: &str,
) -> impl Iterator<Item = (&'a String, &'a T)> + use<'a, T> {
    let from = paths.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
    let prefix = prefix.to_owned();
    from.take_while(move |(path, _)| path.starts_with(&prefix))
}

/// The entries that are this absolute path, lie within it, or hold it.
pub fn overlapping<'a, T>(
    paths: &'a BTreeMap<String, T>,
    path: &'a str,
) -> impl Iterator<Item = (&'a String, &'a T)> {
    let holders = path.match_indices('/').map(|(slash, _)| &path[..slash]).chain([path]);
    let below = starting_with(paths, &format!("{}/", path.trim_end_matches('/')));
    holders.filter_map(|holder| paths.get_key_value(holder)).chain(below)
}
