//! Making the cache smaller. It is safe while workflows run: at worst a step runs once more.

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use xce_model::job::Digest;
use xce_model::units::Size;

use crate::store::{CHANGED, HASHES, LATEST, LOGS, OBJECTS, RESULTS, RUNS, TEMPORARY, linked_key};
use crate::{Result, Store, cannot, from_hex};

/// How long a temporary file is kept. A younger one may belong to a step that is running.
const TEMPORARY_LIFE: Duration = Duration::from_secs(86_400);
const LOG_LIFE: Duration = Duration::from_secs(7 * 86_400);

/// What to keep. Results that are no step's latest always go.
#[derive(Debug, Clone, Copy, Default)]
pub struct Retention {
    /// Results and logs that have not been used for this long go too.
    pub unused_for: Option<Duration>,
    /// The least recently used results lose their copies until the others fit.
    pub max_size: Option<Size>,
    /// Counts what would be removed, and removes nothing.
    pub dry_run: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Trimmed {
    pub results_removed: u64,
    pub results_kept: u64,
    pub freed: Size,
    /// The size of the copies of outputs that remain.
    pub kept: Size,
}

struct CacheFile {
    path: PathBuf,
    found: Metadata,
}

impl CacheFile {
    fn name(&self) -> Option<Digest> {
        from_hex(self.path.file_name()?.as_bytes())
    }

    fn age(&self) -> Duration {
        self.found.modified().ok().and_then(|at| at.elapsed().ok()).unwrap_or_default()
    }

    fn target(&self) -> Option<Digest> {
        linked_key(&self.path)
    }
}

impl Store {
    pub fn trim(&self, retention: Retention) -> Result<Trimmed> {
        let is_expired =
            |item: &CacheFile| retention.unused_for.is_some_and(|life| item.age() >= life);
        // The folders are listed in the order in which a step writes them, so that the record or
        // link that refers to a listed item is listed too.
        let (objects, mut results) = (self.list(OBJECTS)?, self.list(RESULTS)?);
        let links = self.list(LATEST)?;
        let latest: HashSet<_> = links.iter().filter_map(CacheFile::target).collect();
        results.sort_by_cached_key(CacheFile::age);

        let mut trimmed = Trimmed::default();
        let (mut garbage, mut kept_keys, mut kept_objects) =
            (Vec::new(), HashSet::new(), HashSet::new());
        for item in results {
            let key = item.name().filter(|key| latest.contains(key) && !is_expired(&item));
            let Some((key, record)) = key.and_then(|key| Some((key, self.record(&key)?))) else {
                trimmed.results_removed += 1;
                garbage.push(item);
                continue;
            };
            trimmed.results_kept += 1;
            kept_keys.insert(key);
            let files = (0..record.outputs.len()).flat_map(|output| record.copies(output).copied());
            let new: HashSet<_> = files.filter(|file| !kept_objects.contains(file)).collect();
            let size = |file| self.path(OBJECTS, file).metadata().map_or(0, |found| found.len());
            let total = Size(trimmed.kept.0 + new.iter().map(size).sum::<u64>());
            if retention.max_size.is_none_or(|most| total <= most) {
                trimmed.kept = total;
                kept_objects.extend(new);
            }
        }
        let is_in =
            |name: Option<Digest>, kept: &HashSet<_>| name.is_some_and(|it| kept.contains(&it));
        garbage.extend(objects.into_iter().filter(|item| !is_in(item.name(), &kept_objects)));
        garbage.extend(links.into_iter().filter(|item| !is_in(item.target(), &kept_keys)));
        garbage.extend(self.list(HASHES)?.into_iter().filter(is_expired));
        garbage.extend(self.list(TEMPORARY)?.into_iter().filter(|it| it.age() >= TEMPORARY_LIFE));
        let log_life = retention.unused_for.unwrap_or(LOG_LIFE);
        garbage.extend(self.list(LOGS)?.into_iter().filter(|item| item.age() >= log_life));
        garbage.extend(self.list(CHANGED)?.into_iter().filter(is_expired));
        let is_over = |run: &CacheFile| {
            run.path.file_name().is_some_and(|name| !self.live_folder().join(name).exists())
        };
        let runs = self.list_all(RUNS)?.into_iter();
        garbage.extend(runs.filter(|run| run.age() >= log_life && is_over(run)));

        for CacheFile { path, found } in garbage {
            trimmed.freed.0 += if found.is_dir() { bytes_below(&path) } else { found.len() };
            let remove = if found.is_dir() { fs::remove_dir_all } else { fs::remove_file };
            match if retention.dry_run { Ok(()) } else { remove(&path) } {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                removed => removed.map_err(cannot("remove", &path))?,
            }
        }
        Ok(trimmed)
    }

    fn list(&self, part: &str) -> Result<Vec<CacheFile>> {
        Ok(self.list_all(part)?.into_iter().filter(|item| !item.found.is_dir()).collect())
    }

    fn list_all(&self, part: &str) -> Result<Vec<CacheFile>> {
        let folder = self.root().join(part);
        let entries = match fs::read_dir(&folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.map_err(cannot("read", &folder))?,
        };
        let item = |entry: fs::DirEntry| {
            Some(CacheFile { path: entry.path(), found: entry.metadata().ok()? })
        };
        Ok(entries.flatten().filter_map(item).collect())
    }
}

fn bytes_below(folder: &Path) -> u64 {
    let entries = walkdir::WalkDir::new(folder).into_iter().flatten();
    entries.filter_map(|entry| entry.metadata().ok()).map(|found| found.len()).sum()
}
