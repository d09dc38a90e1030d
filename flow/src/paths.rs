//! The paths in a workflow: one spelling for each, and globs.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::path::Path;

use glob::{MatchOptions, Pattern};
use walkdir::WalkDir;
use xce_model::text::printable;
use xce_model::{Invalid, invalid};

/// The cache's default folder, beside the workflow file.
pub const CACHE_NAME: &str = ".xce-cache";

/// Globs match as they do in a shell.
const MATCHING: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: true,
};
const WILDCARDS: [char; 3] = ['*', '?', '['];

/// The workflow's folder.
pub struct WorkflowFolder {
    /// The folder's absolute path, with links resolved.
    pub path: String,
    /// The names found below a path, by that path and the depth searched. A name's flag says
    /// whether it is valid UTF-8.
    listings: HashMap<(String, usize), BTreeMap<String, bool>>,
    /// A memo of absolute paths and what they resolve to.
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
        Ok(Self { path, listings: HashMap::new(), followed: RefCell::default() })
    }

    pub fn join(&self, path: &str) -> std::path::PathBuf {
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

    /// Follows the links in as much of an absolute path as exists.
    fn follow(&self, path: &str) -> String {
        if let Some(known) = self.followed.borrow().get(path) {
            return known.clone();
        }
        let real = Path::new(path).ancestors().find_map(|start| {
            Some(start.canonicalize().ok()?.join(Path::new(path).strip_prefix(start).ok()?))
        });
        let real = real.map_or_else(|| path.into(), |real| self.absolute(&real.to_string_lossy()));
        self.followed.borrow_mut().insert(path.into(), real.clone());
        real
    }

    /// The paths on disk and among `declared` that match, in order.
    pub fn matches<T>(
        &mut self,
        glob: &Glob,
        declared: &BTreeMap<String, T>,
    ) -> Result<Vec<String>, Invalid> {
        let base = &glob.prefix[..glob.prefix.rfind('/').map_or(0, |slash| slash + 1)];
        let rest = &glob.pattern.as_str()[Pattern::escape(base).len()..];
        let depth = if rest.contains("**") { usize::MAX } else { rest.split('/').count() };
        let root = self.join(base);
        let listing = self.listings.entry((base.into(), depth)).or_insert_with(|| {
            let walk = WalkDir::new(&root).min_depth(1).max_depth(depth).follow_links(true);
            // Nothing within a cache is anybody's input.
            let entries = walk.into_iter().filter_entry(|it| it.file_name() != CACHE_NAME);
            let name = |entry: walkdir::DirEntry| {
                let below = entry.path().strip_prefix(&root).ok()?;
                Some((format!("{base}{}", below.to_string_lossy()), below.to_str().is_some()))
            };
            entries.flatten().filter_map(name).collect()
        });
        let mut found = Vec::new();
        for (path, is_utf8) in glob.among(listing) {
            if !is_utf8 {
                return Err(invalid!("the name of {} is not UTF-8", printable(path)));
            }
            found.push(path.clone());
        }
        found.extend(glob.among(declared).map(|(path, _)| path.clone()));
        found.sort();
        found.dedup();
        Ok(found)
    }
}

pub struct Glob {
    pattern: Pattern,
    /// What every match starts with.
    prefix: String,
}

impl Glob {
    pub fn is_one(text: &str) -> bool {
        text.contains(WILDCARDS)
    }

    pub fn new(text: &str, folder: &WorkflowFolder) -> Result<Self, Invalid> {
        // The folder's own name is no pattern, and may have brackets in it.
        let literal = text.find(WILDCARDS).unwrap_or(text.len());
        let (base, rest) = text.split_at(text[..literal].rfind('/').map_or(0, |slash| slash + 1));
        let base = match folder.normal(base) {
            here if here == "." => String::new(),
            other => other.trim_end_matches('/').to_owned() + "/",
        };
        let pattern = Pattern::new(&(Pattern::escape(&base) + rest.trim_end_matches('/')))
            .map_err(|error| invalid!("{text} is not a glob: {}", error.msg))?;
        Ok(Self { pattern, prefix: base + rest.split(WILDCARDS).next().unwrap_or_default() })
    }

    pub fn among<'a, T>(
        &'a self,
        paths: &'a BTreeMap<String, T>,
    ) -> impl Iterator<Item = (&'a String, &'a T)> {
        starting_with(paths, &self.prefix)
            .filter(|(path, _)| self.pattern.matches_with(path, MATCHING))
    }
}

fn starting_with<'a, T>(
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
