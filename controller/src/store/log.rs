//! The Raft log, in SQLite.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use raft::eraftpb::{Entry, EntryType, HardState};
use rusqlite::{Connection, OptionalExtension, params};

use serde::{Deserialize, Serialize};
use xce_system::random_id;

use super::{FORMAT, open_database, unseal};
use crate::state::LogRecord;

const TABLES: &str = "
    CREATE TABLE entries (
        position INTEGER PRIMARY KEY, term INTEGER, kind INTEGER, checksum INTEGER, data BLOB
    );
    CREATE TABLE vote (id INTEGER PRIMARY KEY, term INTEGER, candidate INTEGER, committed INTEGER);
    CREATE TABLE identity (id INTEGER PRIMARY KEY, folder BLOB);";

/// The most released entries that one write deletes, so that no commit takes long.
const DELETED_AT_ONCE: u64 = 512;

/// An entry's place in the log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub index: u64,
    pub term: u64,
}

impl Position {
    /// Every founder of a cluster starts with the same snapshot, at this place.
    pub const FOUNDING: Self = Self { index: 1, term: 1 };

    pub fn of(entry: &Entry) -> Self {
        Self { index: entry.index, term: entry.term }
    }
}

/// Wraps a record in a Raft entry. Raft would parse the data of an entry that changes the members,
/// so such an entry holds the record as its context.
pub fn entry_of(
    Position { index, term }: Position,
    changes_members: bool,
    record: Vec<u8>,
) -> Entry {
    let entry = Entry { index, term, ..Entry::default() };
    match changes_members {
        true => Entry { entry_type: EntryType::EntryConfChange, context: record.into(), ..entry },
        false => Entry { data: record.into(), ..entry },
    }
}

pub fn record_in(entry: &Entry) -> &[u8] {
    if entry.entry_type == EntryType::EntryNormal { &entry.data } else { &entry.context }
}

/// Decodes an entry's record, or returns `None` for the empty entry with which Raft opens each
/// term.
pub fn read_record(entry: &Entry) -> anyhow::Result<Option<LogRecord>> {
    let bytes = Some(record_in(entry)).filter(|bytes| !bytes.is_empty());
    bytes
        .map(unseal)
        .transpose()
        .with_context(|| format!("cannot read entry {} of the log", entry.index))
}

/// What a log holds after a snapshot.
pub struct Loaded {
    pub state: HardState,
    pub entries: Vec<Entry>,
}

impl Loaded {
    /// Applies every entry, committed or not, on top of the snapshot at `from`. Returns the last
    /// index, with the highest term that the log has seen.
    pub fn replay(
        &self,
        from: Position,
        mut apply: impl FnMut(u64, LogRecord),
    ) -> anyhow::Result<Position> {
        for entry in &self.entries {
            if let Some(record) = read_record(entry)? {
                apply(entry.index, record);
            }
        }
        let last = self.entries.last().map_or(from, Position::of);
        Ok(Position { term: last.term.max(self.state.term), ..last })
    }
}

/// One atomic change to the log.
#[derive(Default)]
pub struct Write {
    /// The position of a fetched snapshot, which replaces the whole log.
    pub restarts_at: Option<Position>,
    /// The new entries, which replace everything from the first of them on.
    pub entries: Vec<Entry>,
    pub state: HardState,
    /// The entries up to this index may be dropped, as a durable snapshot covers them.
    pub released: u64,
}

pub struct Log {
    path: PathBuf,
    database: Connection,
    /// A file with the index up to which the log was durable before the latest write. SQLite takes
    /// damage anywhere in its WAL for a torn end and silently drops all that follows, and the mark
    /// tells the two apart. The mark is never synced, so a power cut can only make it lower.
    mark: File,
    first: u64,
    last: u64,
    state: HardState,
}

impl Log {
    pub fn path_in(folder: &Path) -> PathBuf {
        folder.join("log.db")
    }

    pub fn open(folder: &Path) -> anyhow::Result<Self> {
        Self::open_as(folder, FORMAT)
    }

    pub fn open_as(folder: &Path, format: u8) -> anyhow::Result<Self> {
        let path = Self::path_in(folder);
        let open = || -> anyhow::Result<_> {
            let database = open_database(&path, TABLES, format)?;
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
        Ok(Self { path, database, mark, first: 1, last: 0, state: HardState::default() })
    }

    pub fn set_format(&self, format: u8) -> anyhow::Result<()> {
        Ok(self.database.pragma_update(None, "user_version", format)?)
    }

    /// The log's random identity, which is made on first use.
    pub fn identity(&self) -> anyhow::Result<u128> {
        let fresh = random_id().to_le_bytes();
        self.database.execute("INSERT OR IGNORE INTO identity VALUES (1, ?)", [fresh])?;
        let kept = self.database.query_row("SELECT folder FROM identity", [], |row| row.get(0))?;
        Ok(u128::from_le_bytes(kept))
    }

    /// Reads the entries after the snapshot. A gap or a damaged entry is an error that names the
    /// place.
    pub fn load(&mut self, snapshot: Position) -> anyhow::Result<Loaded> {
        let entries = self.read(snapshot);
        let entries = entries.with_context(|| format!("cannot read {}", self.path.display()))?;
        Ok(Loaded { state: self.state.clone(), entries })
    }

    /// Writes durably. After a failure, the same write can be tried again.
    pub fn write(&mut self, write: &Write) -> anyhow::Result<()> {
        let written =
            self.try_write(write).map_err(|error| super::explain_io_error(&self.database, error));
        written.with_context(|| format!("cannot write to {}", self.path.display()))
    }

    fn read(&mut self, snapshot: Position) -> anyhow::Result<Vec<Entry>> {
        let sql = "SELECT term, candidate, committed FROM vote";
        let vote = self.database.query_row(sql, [], |row| row.try_into());
        (self.state.term, self.state.vote, self.state.commit) =
            vote.optional()?.unwrap_or_default();
        let first =
            self.database.query_row("SELECT min(position) FROM entries", [], |row| row.get(0));
        self.first = first.map(|first: Option<u64>| first.unwrap_or(snapshot.index + 1))?;
        self.last = snapshot.index;

        let sql = "SELECT term FROM entries WHERE position = ?";
        let term = self.database.query_row(sql, [snapshot.index], |row| row.get(0)).optional()?;
        if term.is_some_and(|term: u64| term != snapshot.term) {
            // A crash came between fetching the snapshot and dropping the entries that it overrules.
            let state = self.state.clone();
            self.try_write(&Write { restarts_at: Some(snapshot), state, ..Write::default() })?;
        }

        let sql = "SELECT position, term, kind, checksum, data FROM entries WHERE position > ?";
        let mut statement = self.database.prepare(sql)?;
        let mut entries = Vec::new();
        for row in statement.query_map([snapshot.index], |row| row.try_into())? {
            let expected = self.last + 1;
            let (index, term, kind, stored_checksum, data): (u64, u64, u8, u32, Vec<u8>) =
                row.with_context(|| format!("entry {expected} is damaged"))?;
            ensure!(index == expected, "entry {expected} is missing, and no snapshot covers it");
            ensure!(
                stored_checksum == checksum(index, term, kind, &data),
                "entry {index} is damaged: its checksum is wrong"
            );
            ensure!(kind <= 1, "entry {index} is of the unknown kind {kind}");
            entries.push(entry_of(Position { index, term }, kind == 1, data));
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

    fn try_write(&mut self, write: &Write) -> anyhow::Result<()> {
        let Write { restarts_at, entries, state, released } = write;
        let end = restarts_at.map_or(self.last, |snapshot| snapshot.index);
        let kept = entries.first().map_or(end, |first| first.index - 1);
        self.mark.write_all_at(&kept.to_le_bytes(), 0)?;
        let first = self.first.max((self.first + DELETED_AT_ONCE).min(released + 1));

        let transaction = self.database.transaction()?;
        if let Some(snapshot) = restarts_at {
            transaction.execute("DELETE FROM entries WHERE position >= ?", [snapshot.index])?;
        } else if kept < self.last {
            transaction.execute("DELETE FROM entries WHERE position > ?", [kept])?;
        }
        if first > self.first {
            transaction.execute("DELETE FROM entries WHERE position < ?", [first])?;
        }
        if self.state != *state {
            let values = [state.term, state.vote, state.commit];
            transaction.execute("REPLACE INTO vote VALUES (1, ?, ?, ?)", values)?;
        }
        for entry in entries {
            let (index, term, kind, data) =
                (entry.index, entry.term, entry.entry_type as u8, record_in(entry));
            let mut insert =
                transaction.prepare_cached("INSERT INTO entries VALUES (?, ?, ?, ?, ?)")?;
            insert.execute(params![index, term, kind, checksum(index, term, kind, data), data])?;
        }
        transaction.commit()?;
        (self.first, self.last) = (first, kept + entries.len() as u64);
        self.state = state.clone();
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
