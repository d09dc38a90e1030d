//! Rewrites a state folder or a backup of stored format 1 in the present format.
//!
//! Each step is atomic and skips what is already done, and the databases get their new version
//! last. So a migration that is interrupted anywhere can be run again.

mod format1;
mod log;
mod sbatch;

use std::path::Path;

use anyhow::{Context, ensure};
use rusqlite::functions::FunctionFlags;
use rusqlite::{Connection, OpenFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;
use xce_model::event::Event;
use xce_model::job::{AttemptInfo, Environment};
use xce_protocol::codec;

use crate::state::{Job, Snapshot};
use crate::store::{
    Backup, FORMAT, History, LEDGER_TABLES, Log, Position, format_of, seal, snapshot,
};
use format1::{JobV1, SnapshotV1};

const OLD_FORMAT: u8 = 1;

/// Migrates a state folder, which the caller must have locked. A folder that is new or already
/// migrated is left alone.
pub fn migrate_folder(folder: &Path) -> anyhow::Result<()> {
    let migrate = || {
        if is_old(&Log::path_in(folder)) {
            tracing::info!("migrating {} from format {OLD_FORMAT} to {FORMAT}", folder.display());
            migrate_log_and_snapshot(folder)?;
        }
        if is_old(&History::path_in(folder)) {
            // `xced restore` leaves a snapshot and no log.
            if let Some((position, state)) = old_snapshot(folder)? {
                snapshot::write(folder, position, &state)?;
            }
            migrate_history(&Connection::open(History::path_in(folder))?)?;
        }
        anyhow::Ok(())
    };
    migrate()
        .with_context(|| format!("cannot migrate {} from format {OLD_FORMAT}", folder.display()))
}

/// A migrated copy of the backup, in the state folder, if the backup is of the old format.
pub fn migrated_backup(path: &Path, folder: &Path) -> anyhow::Result<Option<NamedTempFile>> {
    if !is_old(path) {
        return Ok(None);
    }
    let migrate = || {
        let copy = Backup::scratch_file(folder)?;
        std::fs::copy(path, &copy)?;
        let backup = Backup::open_as(copy.path(), OLD_FORMAT, OpenFlags::default())?;
        let (position, state) = read_snapshot(&backup.file("snapshot")?)?;
        backup.replace_file("snapshot", &snapshot::encode(position, &state))?;
        migrate_history(&Connection::open(&copy)?)?;
        anyhow::Ok(Some(copy))
    };
    migrate().with_context(|| format!("cannot migrate {} from format {OLD_FORMAT}", path.display()))
}

/// A database that cannot be read is left for its own module to report.
fn is_old(database: &Path) -> bool {
    format_of(database).is_ok_and(|format| format == i64::from(OLD_FORMAT))
}

fn read_old<T: DeserializeOwned>(sealed: &[u8]) -> anyhow::Result<T> {
    let mut bytes = sealed.strip_prefix(&[OLD_FORMAT]).context("it is of another format")?;
    let value = codec::decode_next_untagged(&mut bytes)?;
    ensure!(bytes.is_empty(), "it has {} bytes left over", bytes.len());
    Ok(value)
}

fn read_snapshot(file: &[u8]) -> anyhow::Result<(Position, Snapshot)> {
    let (position, old): (Position, SnapshotV1) = read_old(snapshot::verified(file)?)?;
    Ok((position, old.convert()?))
}

/// The folder's snapshot, if it is of the old format.
fn old_snapshot(folder: &Path) -> anyhow::Result<Option<(Position, Snapshot)>> {
    let path = snapshot::path_in(folder);
    let read = || match snapshot::read_file(folder)? {
        Some(file) if snapshot::verified(&file)?.starts_with(&[OLD_FORMAT]) => {
            read_snapshot(&file).map(Some)
        }
        _ => Ok(None),
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// The log comes first, because its entries can be converted only from the old snapshot.
fn migrate_log_and_snapshot(folder: &Path) -> anyhow::Result<()> {
    let mut log = Log::open_as(folder, OLD_FORMAT)?;
    if let Some((position, state)) = old_snapshot(folder)? {
        log::convert(&mut log, position, state.clone())?;
        snapshot::write(folder, position, &state)?;
    }
    log.set_format(FORMAT)
}

fn migrate_history(database: &Connection) -> anyhow::Result<()> {
    // Old rows hold environments, which must not outlive their week in freed pages.
    database.execute_batch("PRAGMA secure_delete = ON; PRAGMA synchronous = FULL;")?;
    convert_rows::<JobV1, Job>(database, "jobs")?;
    convert_rows::<AttemptInfo, AttemptInfo>(database, "attempts")?;
    convert_rows::<Environment, Environment>(database, "environments")?;
    convert_rows::<Vec<Event>, Vec<Event>>(database, "events")?;
    if !database.column_exists(None, "jobs", "bytes")? {
        database.execute_batch("ALTER TABLE jobs ADD COLUMN bytes INTEGER")?;
    }
    database.execute_batch(
        "UPDATE jobs SET bytes = length(record);
         CREATE TABLE IF NOT EXISTS retention (clock INTEGER);
         CREATE TABLE IF NOT EXISTS audit (sequence INTEGER PRIMARY KEY, at INTEGER, record BLOB);
         CREATE TABLE IF NOT EXISTS kept_by_user
             (user TEXT PRIMARY KEY, elements INTEGER, bytes INTEGER);
         REPLACE INTO kept_by_user SELECT user, sum(elements), sum(bytes) FROM jobs GROUP BY user;
         DROP TABLE IF EXISTS kept;",
    )?;
    database.execute_batch(LEDGER_TABLES)?;
    database.execute_batch("CREATE TABLE IF NOT EXISTS unbilled (unused)")?;
    database.pragma_update(None, "user_version", FORMAT)?;
    Ok(database.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?)
}

/// A damaged row stays as it is, and fails only the queries that meet it, as it did before.
fn convert_rows<Old: DeserializeOwned + Into<New>, New: Serialize>(
    database: &Connection,
    table: &'static str,
) -> rusqlite::Result<()> {
    database.create_scalar_function("convert", 1, FunctionFlags::SQLITE_UTF8, move |call| {
        let record: Vec<u8> = call.get(0)?;
        match read_old::<Old>(&record) {
            Ok(old) => Ok(seal::<New>(&old.into())),
            Err(error) => {
                tracing::warn!("a row in the history's {table} is damaged: {error}");
                Ok(record)
            }
        }
    })?;
    let is_old = format!("substr(record, 1, 1) = x'{OLD_FORMAT:02x}'");
    database.execute_batch(&format!("UPDATE {table} SET record = convert(record) WHERE {is_old}"))
}
