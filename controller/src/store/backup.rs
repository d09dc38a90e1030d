//! A backup: one SQLite file with the history, the snapshot and a controller's access file, all as
//! of one log entry. A controller that is too far behind catches up from the same thing.

use std::path::Path;

use anyhow::{Context, ensure};
use rusqlite::{Connection, OpenFlags, params};
use tempfile::NamedTempFile;

use super::{FORMAT, Position, snapshot};
use crate::state::Snapshot;

/// Files are stored in parts of this size, because SQLite holds no value of more than a gigabyte.
const PART_BYTES: usize = 16 << 20;
/// The folder, inside the state folder, where backups are made and received.
const SCRATCH: &str = "transfers";

pub struct Backup(pub(super) Connection);

impl Backup {
    pub fn scratch_file(folder: &Path) -> anyhow::Result<NamedTempFile> {
        let scratch = folder.join(SCRATCH);
        (std::fs::create_dir_all(&scratch).and_then(|()| NamedTempFile::new_in(&scratch)))
            .with_context(|| format!("cannot write in {}", scratch.display()))
    }

    /// Removes the scratch files that a crash has left.
    pub fn clear_scratch(folder: &Path) {
        let _ = std::fs::remove_dir_all(folder.join(SCRATCH));
    }

    /// Turns a copy of history into a backup, by adding the snapshot and the access file.
    pub fn add(&self, position: Position, state: &Snapshot, access: &str) -> anyhow::Result<()> {
        self.0.execute_batch("CREATE TABLE files (name TEXT, part BLOB)")?;
        self.replace_file("snapshot", &snapshot::encode(position, state))?;
        self.replace_file("access", access.as_bytes())
    }

    pub fn replace_file(&self, name: &str, bytes: &[u8]) -> anyhow::Result<()> {
        self.0.execute("DELETE FROM files WHERE name = ?", [name])?;
        for part in bytes.chunks(PART_BYTES) {
            self.0.execute("INSERT INTO files VALUES (?, ?)", params![name, part])?;
        }
        Ok(())
    }

    pub fn open(path: &Path) -> anyhow::Result<Self> {
        Self::open_as(path, FORMAT, OpenFlags::SQLITE_OPEN_READ_ONLY)
    }

    pub fn open_as(path: &Path, expected: u8, flags: OpenFlags) -> anyhow::Result<Self> {
        let open = || {
            std::fs::metadata(path)?;
            let database = Connection::open_with_flags(path, flags)?;
            database.prepare("SELECT name, part FROM files").context("it is not a whole backup")?;
            let format: u8 = database.query_row("PRAGMA user_version", [], |row| row.get(0))?;
            ensure!(
                format == expected,
                "it has format version {format}, and this release reads {expected}"
            );
            let report: String = database.query_row("PRAGMA quick_check", [], |row| row.get(0))?;
            ensure!(report == "ok", "it is damaged: {report}");
            Ok(Self(database))
        };
        open().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn file(&self, name: &str) -> rusqlite::Result<Vec<u8>> {
        let mut parts = self.0.prepare("SELECT part FROM files WHERE name = ? ORDER BY rowid")?;
        let parts: Result<Vec<Vec<u8>>, _> = parts.query_map([name], |row| row.get(0))?.collect();
        Ok(parts?.concat())
    }

    pub fn state(&self) -> anyhow::Result<(Position, Snapshot)> {
        snapshot::decode(&self.file("snapshot")?).context("cannot read the backup's snapshot")
    }

    pub fn access(&self) -> anyhow::Result<Vec<u8>> {
        Ok(self.file("access")?)
    }
}
