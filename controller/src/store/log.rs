//! The Raft log, in SQLite.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use raft::eraftpb::{Entry, EntryType, HardState};
use rusqlite::{Connection, OptionalExtension, params};

use super::{Log, Position, open_database};

const TABLES: &str = "
    CREATE TABLE entries (
        position INTEGER PRIMARY KEY, term INTEGER, kind INTEGER, checksum INTEGER, data BLOB
    );
    CREATE TABLE vote (id INTEGER PRIMARY KEY, term INTEGER, candidate INTEGER);";

/// Released entries that one append deletes, so that no commit is long.
const DELETED_AT_ONCE: u64 = 512;

pub struct SqliteLog {
    path: PathBuf,
    database: Connection,
    /// Holds the index up to which the log was durable before the latest write. SQLite takes
    /// damage anywhere in its WAL for a torn end, and silently drops all that follows; this is
    /// how the two are told apart. It is never synced, so a power cut can only make it lower.
    mark: File,
    first: u64,
    last: u64,
    released: u64,
    vote: (u64, u64),
}

impl SqliteLog {
    pub fn open(folder: &Path) -> anyhow::Result<Self> {
        let path = folder.join("log.db");
        let open = || -> anyhow::Result<_> {
            let database = open_database(&path, TABLES)?;
            database
                .execute_batch("PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = FULL;")?;
            // Syncing a WAL that is being reused costs a third of syncing one that still grows.
            database.pragma_update(None, "wal_autocheckpoint", 200)?;
            let mut options = OpenOptions::new();
            let mark = options
                .create(true)
                .read(true)
                .write(true)
                .mode(0o600)
                .open(folder.join("log.mark"))?;
            Ok((database, mark))
        };
        let (database, mark) = open().with_context(|| format!("cannot open {}", path.display()))?;
        Ok(Self { path, database, mark, first: 1, last: 0, released: 0, vote: (0, 0) })
    }

    fn read(&mut self, snapshot: Position) -> anyhow::Result<Vec<Entry>> {
        let vote =
            self.database.query_row("SELECT term, candidate FROM vote", [], |row| row.try_into());
        self.vote = vote.optional()?.unwrap_or_default();
        let first =
            self.database.query_row("SELECT min(position) FROM entries", [], |row| row.get(0));
        self.first = first.map(|first: Option<u64>| first.unwrap_or(snapshot.index + 1))?;
        (self.last, self.released) = (snapshot.index, snapshot.index);

        let sql = "SELECT position, term, kind, checksum, data FROM entries WHERE position > ?";
        let mut statement = self.database.prepare(sql)?;
        let mut entries = Vec::new();
        for row in statement.query_map([snapshot.index], |row| row.try_into())? {
            let expected = self.last + 1;
            let (index, term, kind, stored, data): (u64, u64, u8, u32, Vec<u8>) =
                row.with_context(|| format!("entry {expected} is damaged"))?;
            ensure!(index == expected, "entry {expected} is missing, and no snapshot covers it");
            ensure!(
                stored == checksum(index, term, kind, &data),
                "entry {index} is damaged: its checksum is wrong"
            );
            ensure!(
                kind == EntryType::EntryNormal as u8,
                "entry {index} is of the unknown kind {kind}"
            );
            entries.push(Entry { index, term, data: data.into(), ..Entry::default() });
            self.last = index;
        }

        let mut mark = [0; 8];
        let durable =
            self.mark.read_exact_at(&mut mark, 0).map_or(0, |()| u64::from_le_bytes(mark));
        if self.last < durable {
            let (first_lost, wal) = (self.last + 1, self.path.with_extension("db-wal"));
            bail!(
                "entries {first_lost} to {durable} are missing: {} is damaged at entry {first_lost}",
                wal.display()
            );
        }
        Ok(entries)
    }

    fn write(&mut self, entries: &[Entry], state: &HardState) -> anyhow::Result<()> {
        let kept = entries.first().map_or(self.last, |first| first.index - 1);
        self.mark.write_all_at(&kept.to_le_bytes(), 0)?;
        let first = self.first.max((self.first + DELETED_AT_ONCE).min(self.released + 1));

        let transaction = self.database.transaction()?;
        if kept < self.last {
            transaction.execute("DELETE FROM entries WHERE position > ?", [kept])?;
        }
        if first > self.first {
            transaction.execute("DELETE FROM entries WHERE position < ?", [first])?;
        }
        if self.vote != (state.term, state.vote) {
            transaction.execute("REPLACE INTO vote VALUES (1, ?, ?)", [state.term, state.vote])?;
        }
        for entry in entries {
            let (index, term, kind, data) =
                (entry.index, entry.term, entry.entry_type as u8, &entry.data[..]);
            let mut insert =
                transaction.prepare_cached("INSERT INTO entries VALUES (?, ?, ?, ?, ?)")?;
            insert.execute(params![index, term, kind, checksum(index, term, kind, data), data])?;
        }
        transaction.commit()?;
        (self.first, self.last) = (first, kept + entries.len() as u64);
        self.vote = (state.term, state.vote);
        Ok(())
    }
}

fn checksum(index: u64, term: u64, kind: u8, data: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    for part in [&index.to_le_bytes()[..], &term.to_le_bytes(), &[kind], data] {
        hasher.update(part);
    }
    hasher.finalize()
}

impl Log for SqliteLog {
    fn load(&mut self, snapshot: Position) -> anyhow::Result<(HardState, Vec<Entry>)> {
        let entries =
            self.read(snapshot).with_context(|| format!("cannot read {}", self.name()))?;
        let (term, vote) = self.vote;
        Ok((HardState { term: term.max(snapshot.term), vote, ..HardState::default() }, entries))
    }

    fn append(&mut self, entries: &[Entry], state: &HardState) -> anyhow::Result<()> {
        self.write(entries, state).with_context(|| format!("cannot write to {}", self.name()))
    }

    fn release(&mut self, index: u64) {
        self.released = index;
    }

    fn name(&self) -> String {
        self.path.display().to_string()
    }
}
