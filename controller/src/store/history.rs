//! Ended jobs, their attempts, and events, in a second SQLite file.
//!
//! It is written off the path of acknowledgements, and not synced until a snapshot needs it: after
//! a crash the log supplies whatever is missing.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension, Params, named_params, params};
use serde::de::DeserializeOwned;
use xce_protocol::job::{AttemptInfo, Environment};
use xce_protocol::message::{Event, Filter};
use xce_protocol::{JobId, Timestamp};

use super::{open_database, seal, unseal};
use crate::state::{Archived, Digest, Job};

const TABLES: &str = "
    CREATE TABLE applied (position INTEGER);
    INSERT INTO applied VALUES (0);
    CREATE TABLE jobs (
        id INTEGER PRIMARY KEY, user TEXT, queue TEXT, name BLOB, state INTEGER, ended_at INTEGER,
        record BLOB
    );
    CREATE TABLE attempts (
        job INTEGER, element INTEGER, number INTEGER, record BLOB, PRIMARY KEY (job, element, number)
    ) WITHOUT ROWID;
    CREATE TABLE environments (digest BLOB PRIMARY KEY, used_at INTEGER, record BLOB);
    CREATE INDEX environments_by_use ON environments (used_at);
    CREATE TABLE events (last INTEGER PRIMARY KEY, record BLOB);";

/// How long after its end a job can be requeued. Then its environment, which holds secrets, goes.
const ENVIRONMENT_LIFE: Duration = Duration::from_secs(7 * 86_400);
/// Events in one row.
const EVENT_CHUNK: usize = 256;

pub struct History {
    path: PathBuf,
    pending: Mutex<Pending>,
    writer: Mutex<Connection>,
    idle_readers: Mutex<Vec<Connection>>,
}

#[derive(Default)]
struct Pending {
    records: Vec<Archived>,
    /// The log entry that made the last of them.
    applied: u64,
}

impl History {
    pub fn open(folder: &Path) -> anyhow::Result<Self> {
        let path = folder.join("history.db");
        let open = || -> anyhow::Result<_> {
            let writer = open_database(&path, TABLES)?;
            writer.execute_batch("PRAGMA synchronous = NORMAL; PRAGMA secure_delete = FAST;")?;
            let applied = writer.query_row("SELECT position FROM applied", [], |row| row.get(0))?;
            Ok((writer, applied))
        };
        let (writer, applied) =
            open().with_context(|| format!("cannot open {}", path.display()))?;
        let pending = Mutex::new(Pending { records: Vec::new(), applied });
        Ok(Self { path, pending, writer: Mutex::new(writer), idle_readers: Mutex::default() })
    }

    /// Takes what the log entry at `index` made, unless a replay has brought it round again.
    /// Returns how many records wait to be written.
    pub fn add(&self, index: u64, records: Vec<Archived>) -> usize {
        let mut pending = self.pending.lock();
        if index > pending.applied {
            pending.records.extend(records);
            pending.applied = index;
        }
        pending.records.len()
    }

    /// Says that the replay ended at `index`, which is earlier than expected if the log was torn.
    pub fn resume_at(&self, index: u64) {
        self.pending.lock().applied = index;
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
        let mut pending = self.pending.lock();
        let (mut records, applied) = (std::mem::take(&mut pending.records), pending.applied);
        drop(pending);
        if records.is_empty() && !durably {
            return Ok(());
        }
        write(&mut writer, &records, applied, durably).map_err(|error| {
            let mut pending = self.pending.lock();
            records.append(&mut pending.records);
            pending.records = records;
            anyhow::Error::from(error).context(format!("cannot write to {}", self.path.display()))
        })
    }

    pub fn drop_old_environments(&self, now: Timestamp) -> anyhow::Result<()> {
        let before = (now - ENVIRONMENT_LIFE).0;
        self.writer.lock().execute("DELETE FROM environments WHERE used_at < ?", [before])?;
        Ok(())
    }

    /// Reads history, which by then has all that the state has dropped.
    pub fn read<T>(
        &self,
        read: impl FnOnce(HistoryReader) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        self.flush()?;
        let idle = self.idle_readers.lock().pop();
        let connection = idle.map_or_else(|| Connection::open(&self.path), Ok)?;
        let result = read(HistoryReader(&connection));
        self.idle_readers.lock().push(connection);
        result.with_context(|| format!("cannot read {}", self.path.display()))
    }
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
    let mut events = Vec::new();
    let mut environments = BTreeMap::new();
    for record in records {
        match record {
            Archived::Event(event) => events.push(event),
            Archived::Attempt(id, attempt) => {
                let values = params![id.job.0, id.index, id.number, seal(attempt)];
                execute("REPLACE INTO attempts VALUES (?, ?, ?, ?)", values)?;
            }
            Archived::Job(job, environment) => {
                let (name, state) =
                    (job.spec.name().to_vec(), job.results.counts().overall() as u8);
                let ended_at = job.ended_at.unwrap_or_default().0;
                let values =
                    params![job.id.0, job.user, job.queue(), name, state, ended_at, seal(job)];
                execute("REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?)", values)?;
                environments.insert(job.environment, (ended_at, environment));
            }
        }
    }
    for (digest, (used_at, environment)) in environments {
        let values = params![digest.0, used_at, seal(environment)];
        execute(
            "INSERT INTO environments VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET used_at = ?2",
            values,
        )?;
    }
    for chunk in events.chunks(EVENT_CHUNK) {
        let last = chunk.last().map(|event| event.sequence);
        execute("REPLACE INTO events VALUES (?, ?)", params![last, seal(&chunk)])?;
    }
    // Deleted and inserted, as SQLite skips an update that changes nothing, and the sync with it.
    execute("DELETE FROM applied", &[])?;
    execute("INSERT INTO applied VALUES (?)", params![applied])?;
    transaction.commit()
}

#[derive(Clone, Copy)]
pub struct HistoryReader<'a>(&'a Connection);

/// SQLite's integers are signed, and no real id comes near the limit.
fn signed(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

impl HistoryReader<'_> {
    fn one<T: DeserializeOwned>(self, sql: &str, values: impl Params) -> anyhow::Result<Option<T>> {
        let record = self.0.prepare_cached(sql)?.query_row(values, |row| row.get::<_, Vec<u8>>(0));
        record.optional()?.map(|record| unseal(&record)).transpose()
    }

    fn many<T: DeserializeOwned>(self, sql: &str, values: impl Params) -> anyhow::Result<Vec<T>> {
        let mut statement = self.0.prepare_cached(sql)?;
        let rows = statement.query_and_then(values, |row| unseal(row.get_ref(0)?.as_blob()?))?;
        rows.collect()
    }

    pub fn job(self, id: JobId) -> anyhow::Result<Option<Arc<Job>>> {
        self.one("SELECT record FROM jobs WHERE id = ?", [signed(id.0)])
    }

    pub fn environment(self, digest: Digest) -> anyhow::Result<Option<Arc<Environment>>> {
        self.one("SELECT record FROM environments WHERE digest = ?", [digest.0])
    }

    /// The first `limit` jobs with these ids that pass the filter, in its order. With
    /// `filter.elements` the states are left for the caller to check.
    pub fn jobs(
        self,
        filter: &Filter,
        ids: RangeInclusive<JobId>,
        limit: usize,
    ) -> anyhow::Result<Vec<Arc<Job>>> {
        let states = filter.states.iter().fold(0, |bits, &state| bits | 1 << state as u8);
        let sql = format!(
            "SELECT record FROM jobs WHERE id BETWEEN :first AND :last
                AND (:user IS NULL OR user = :user) AND (:queue IS NULL OR queue = :queue)
                AND (:name IS NULL OR name = :name) AND (:states = 0 OR :states >> state & 1)
             ORDER BY id {} LIMIT :limit",
            if filter.newest_first { "DESC" } else { "ASC" }
        );
        self.many(
            &sql,
            named_params! {
                ":first": signed(ids.start().0),
                ":last": signed(ids.end().0),
                ":user": filter.user,
                ":queue": filter.queue,
                ":name": filter.name.as_ref().map(|name| name.as_slice()),
                ":states": if filter.elements { 0 } else { states },
                ":limit": limit,
            },
        )
    }

    /// An element's newest `limit` attempts that have ended, oldest first.
    pub fn attempts(self, job: JobId, index: u32, limit: u32) -> anyhow::Result<Vec<AttemptInfo>> {
        let sql = "SELECT record FROM attempts WHERE job = ? AND element = ? ORDER BY number DESC LIMIT ?";
        let mut attempts = self.many(sql, params![signed(job.0), index, limit])?;
        attempts.reverse();
        Ok(attempts)
    }

    pub fn attempt(
        self,
        job: JobId,
        index: u32,
        number: u32,
    ) -> anyhow::Result<Option<AttemptInfo>> {
        let sql = "SELECT record FROM attempts WHERE job = ? AND element = ? AND number = ?";
        self.one(sql, params![signed(job.0), index, number])
    }

    /// About `limit` events that follow the one numbered `after`.
    pub fn events(self, after: u64, limit: usize) -> anyhow::Result<Vec<Event>> {
        let mut statement =
            self.0.prepare_cached("SELECT record FROM events WHERE last > ? ORDER BY last")?;
        let mut rows = statement.query([signed(after)])?;
        let mut events: Vec<Event> = Vec::new();
        while events.len() < limit
            && let Some(row) = rows.next()?
        {
            let seen = events.last().map_or(after, |event| event.sequence);
            let chunk: Vec<Event> = unseal(row.get_ref(0)?.as_blob()?)?;
            events.extend(chunk.into_iter().filter(|event| event.sequence > seen));
        }
        Ok(events)
    }
}
