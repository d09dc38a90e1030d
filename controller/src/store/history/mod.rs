//! Ended jobs, their attempts, events and the load, in a second SQLite file.
//!
//! No acknowledgement waits for history, which is not synced until a snapshot needs that. After a
//! crash the log supplies whatever is missing.

mod copy;
mod jobs;
mod ledger;
mod load;
mod read;
mod retention;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use parking_lot::{Condvar, Mutex};
use rusqlite::{Connection, params};
use xce_model::JobId;
use xce_model::event::Event;
use xce_model::job::AttemptInfo;

pub use ledger::LEDGER_TABLES;
#[cfg(test)]
pub use ledger::LedgerEntry;
#[cfg(test)]
pub use load::MeanLoad;
pub use read::HistoryReader;
pub use retention::RetentionClock;

use super::{FORMAT, explain_io_error, open_database, seal};
use crate::state::Archived;

const TABLES: &str = "
    CREATE TABLE applied (position INTEGER);
    INSERT INTO applied VALUES (0);
    CREATE TABLE jobs (
        id INTEGER PRIMARY KEY, user TEXT, queue TEXT, name BLOB, state INTEGER, ended_at INTEGER,
        elements INTEGER, has_variables INTEGER, record BLOB, bytes INTEGER
    );
    CREATE INDEX jobs_with_variables ON jobs (ended_at) WHERE has_variables;
    CREATE INDEX jobs_by_user ON jobs (user);
    CREATE INDEX jobs_by_queue ON jobs (queue);
    CREATE INDEX jobs_by_name ON jobs (name);
    CREATE INDEX jobs_by_state ON jobs (state);
    CREATE INDEX jobs_by_end ON jobs (ended_at);
    CREATE TABLE kept_by_user (user TEXT PRIMARY KEY, elements INTEGER, bytes INTEGER);
    CREATE TABLE retention (clock INTEGER);
    CREATE TABLE attempts (
        job INTEGER, element INTEGER, number INTEGER, record BLOB, PRIMARY KEY (job, element, number)
    ) WITHOUT ROWID;
    CREATE TABLE environments (digest BLOB PRIMARY KEY, used_at INTEGER, record BLOB);
    CREATE INDEX environments_by_use ON environments (used_at);
    CREATE TABLE events (last INTEGER PRIMARY KEY, at INTEGER, record BLOB);
    CREATE TABLE audit (sequence INTEGER PRIMARY KEY, at INTEGER, record BLOB);";

const SETTINGS: &str =
    "PRAGMA synchronous = NORMAL; PRAGMA secure_delete = FAST; PRAGMA temp_store = MEMORY;";

/// The most events that one row holds.
const EVENT_CHUNK: usize = 256;

pub struct History {
    path: PathBuf,
    pending: Mutex<UnwrittenRecords>,
    /// Is notified whenever the unwritten records have been taken.
    taken: Condvar,
    writer: Mutex<Connection>,
    idle_readers: Mutex<Vec<Connection>>,
}

#[derive(Default)]
struct UnwrittenRecords {
    records: Vec<Archived>,
    /// The index of the last log entry whose records have been added.
    applied: u64,
}

impl History {
    pub fn path_in(folder: &Path) -> PathBuf {
        folder.join("history.db")
    }

    pub fn open(folder: &Path) -> anyhow::Result<Self> {
        let path = Self::path_in(folder);
        let open = || -> anyhow::Result<_> {
            let writer = open_database(&path, &format!("{TABLES}{LEDGER_TABLES}"), FORMAT)?;
            writer.execute_batch(SETTINGS)?;
            writer.execute_batch(load::LOAD_TABLE)?;
            let applied = applied_in(&writer)?;
            Ok((writer, applied))
        };
        let (writer, applied) =
            open().with_context(|| format!("cannot open {}", path.display()))?;
        let pending = Mutex::new(UnwrittenRecords { records: Vec::new(), applied });
        Ok(Self {
            path,
            pending,
            taken: Condvar::new(),
            writer: Mutex::new(writer),
            idle_readers: Mutex::default(),
        })
    }

    /// Queues the records of the log entry at `index`, unless history has them and this is a
    /// replay.
    pub fn add(&self, index: u64, records: Vec<Archived>) {
        let mut pending = self.pending.lock();
        if index > pending.applied {
            pending.records.extend(records);
            pending.applied = index;
        }
    }

    /// How many records wait to be written.
    pub fn backlog(&self) -> usize {
        self.pending.lock().records.len()
    }

    /// Waits until no more than `most` records wait to be written, or for `timeout`.
    pub fn await_backlog(&self, most: usize, timeout: Duration) {
        self.taken.wait_while_for(&mut self.pending.lock(), |it| it.records.len() > most, timeout);
    }

    /// Says that the log ends at `index`, which is earlier than expected if its tail was torn.
    pub fn rewind_to(&self, index: u64) {
        let mut pending = self.pending.lock();
        pending.applied = pending.applied.min(index);
    }

    /// Makes all that was added visible to readers.
    pub fn flush(&self) -> anyhow::Result<()> {
        self.write_pending(false)
    }

    /// Makes all that was added durable.
    pub fn sync(&self) -> anyhow::Result<()> {
        self.write_pending(true)
    }

    fn write_pending(&self, durably: bool) -> anyhow::Result<()> {
        let mut writer = self.writer.lock();
        let batch = self.take_pending();
        if batch.records.is_empty() && !durably {
            return Ok(());
        }
        self.write_batch(&mut writer, batch, durably)
    }

    /// Takes the unwritten records. The caller must hold the writer's lock.
    fn take_pending(&self) -> UnwrittenRecords {
        let mut pending = self.pending.lock();
        self.taken.notify_all();
        // As many are likely to come again, and the commit thread would pay for each growth.
        let room = Vec::with_capacity(pending.records.len());
        UnwrittenRecords {
            records: std::mem::replace(&mut pending.records, room),
            applied: pending.applied,
        }
    }

    fn write_batch(
        &self,
        writer: &mut Connection,
        UnwrittenRecords { mut records, applied }: UnwrittenRecords,
        durably: bool,
    ) -> anyhow::Result<()> {
        let Err(error) = write(writer, &records, applied, durably) else { return Ok(()) };
        let mut pending = self.pending.lock();
        records.append(&mut pending.records);
        pending.records = records;
        Err(explain_io_error(writer, error.into()))
            .with_context(|| format!("cannot write to {}", self.path.display()))
    }

    /// About `limit` events that follow the one numbered `after`, written or not.
    pub fn events(&self, after: u64, limit: usize) -> anyhow::Result<Vec<Event>> {
        // While the writer's lock is held, each record is either in the database or still in the
        // queue.
        let writer = self.writer.lock();
        let written = HistoryReader(&writer).events(after, limit);
        let written = written.with_context(|| format!("cannot read {}", self.path.display()))?;
        if !written.is_empty() {
            return Ok(written);
        }
        let pending = self.pending.lock();
        let is_seen = |record: &_| matches!(record, Archived::Event(e) if e.sequence <= after);
        let start = pending.records.iter().rposition(is_seen).map_or(0, |seen| seen + 1);
        let unwritten = pending.records[start..].iter().filter_map(|record| match record {
            Archived::Event(event) => Some(event.clone()),
            _ => None,
        });
        Ok(unwritten.take(limit).collect())
    }

    /// A job's attempts among the newest unwritten records. Looking here spares a reader who keeps up
    /// with a job a write to the database.
    pub fn newest_attempts(&self, job: JobId) -> Vec<AttemptInfo> {
        const RECORDS_SEARCHED: usize = 64;
        let pending = self.pending.lock();
        let newest = pending.records.iter().rev().take(RECORDS_SEARCHED);
        let attempts = newest.filter_map(|record| match record {
            Archived::Attempt { id, attempt, .. } if id.job == job => Some((**attempt).clone()),
            _ => None,
        });
        attempts.collect()
    }

    /// Runs a query, after writing the queued records so that history has every evicted job.
    pub fn read<T>(
        &self,
        read: impl FnOnce(HistoryReader) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        // Reads go on while the disk is full, since no job leaves the state meanwhile.
        self.flush().or_else(|error| if super::is_full(&error) { Ok(()) } else { Err(error) })?;
        let idle = self.idle_readers.lock().pop();
        let connection = idle.map_or_else(|| Connection::open(&self.path), Ok)?;
        let result = read(HistoryReader(&connection));
        self.idle_readers.lock().push(connection);
        result.with_context(|| format!("cannot read {}", self.path.display()))
    }
}

fn applied_in(database: &Connection) -> rusqlite::Result<u64> {
    database.query_row("SELECT position FROM applied", [], |row| row.get(0))
}

fn write(
    database: &mut Connection,
    records: &[Archived],
    applied: u64,
    durably: bool,
) -> rusqlite::Result<()> {
    database.pragma_update(None, "synchronous", if durably { "FULL" } else { "NORMAL" })?;
    let transaction = database.transaction()?;
    let execute = |sql: &str, values: &[&dyn rusqlite::ToSql]| {
        transaction.prepare_cached(sql)?.execute(values)
    };
    let (mut events, mut jobs) = (Vec::new(), BTreeMap::new());
    let (mut environments, mut postings) = (BTreeMap::new(), ledger::Postings::default());

    for record in records {
        match record {
            Archived::Event(event) => events.push(event),
            Archived::Load(samples) => load::write(&transaction, samples)?,
            Archived::Attempt { id, user, attempt } => {
                let values = params![id.job.0, id.index, id.number, seal(attempt)];
                // An attempt comes twice if the log's tail was torn, and must be billed once.
                if execute("INSERT OR IGNORE INTO attempts VALUES (?, ?, ?, ?)", values)? == 0 {
                    execute("REPLACE INTO attempts VALUES (?, ?, ?, ?)", values)?;
                } else {
                    postings.add(user, id.job, attempt);
                }
            }
            Archived::Job(job, environment) => {
                jobs.insert(job.id, &**job);
                let (used_at, _) = environments.entry(job.environment).or_insert((0, environment));
                *used_at = job.ended_at.unwrap_or_default().0.max(*used_at);
            }
        }
    }
    jobs::write(&transaction, &Vec::from_iter(jobs.into_values()))?;
    postings.write(&transaction)?;
    for (digest, (used_at, environment)) in environments {
        let values = params![digest.0, used_at, seal(environment)];
        // A job's end may be reported after the later end of another job with this environment.
        execute(
            "INSERT INTO environments VALUES (?, ?, ?)
                ON CONFLICT DO UPDATE SET used_at = max(used_at, excluded.used_at)",
            values,
        )?;
    }
    for chunk in events.chunks(EVENT_CHUNK) {
        let (last, at) = chunk.last().map(|event| (event.sequence, event.at.0)).unzip();
        execute("REPLACE INTO events VALUES (?, ?, ?)", params![last, at, seal(&chunk)])?;
    }
    // The row is deleted and inserted, because SQLite skips an update that changes nothing and
    // would skip the sync too.
    execute("DELETE FROM applied", &[])?;
    execute("INSERT INTO applied VALUES (?)", params![applied])?;
    transaction.commit()
}
