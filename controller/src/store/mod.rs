//! What the controller keeps on disk: the Raft log, a snapshot, and the history of ended jobs.

mod backup;
mod history;
mod log;
pub mod snapshot;

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use xce_model::Timestamp;
use xce_protocol::codec;
use xce_protocol::codec::level::{Addition, LEVEL};

pub use backup::Backup;
pub use history::{History, HistoryReader, LEDGER_TABLES, RetentionClock};
#[cfg(test)]
pub use history::{LedgerEntry, MeanLoad};
pub use log::{Loaded, Log, Position, Write, entry_of, read_record, record_in};

use crate::state::LogRecord;

/// The version of the databases. It is also the first byte of each log record, snapshot and history
/// row. Within one version, records grow by levels.
pub const FORMAT: u8 = 2;

/// Encodes a value for storage: the format's version, and then the value.
pub fn seal<T: Serialize>(value: &T) -> Vec<u8> {
    // Most jobs and attempts fit this, and would otherwise be copied several times as they grow.
    let mut bytes = Vec::with_capacity(256);
    bytes.push(FORMAT);
    codec::encode_into(value, &mut bytes);
    bytes
}

/// Encodes a log record for a cluster of this level. The error is the addition that needs a higher
/// level.
pub fn seal_record(record: &LogRecord, level: u16) -> Result<Vec<u8>, Addition> {
    let mut bytes = vec![FORMAT];
    if level >= LEVEL || record.command.is_measurement() {
        codec::encode_for(level, record, &mut bytes)?;
    } else if let Some(newest) = codec::encode_noting_level(record, &mut bytes)
        && newest.level > level
    {
        return Err(newest);
    }
    Ok(bytes)
}

/// Like [`seal_record`] at the newest level, for a command that is encoded already.
pub fn seal_encoded(at: Timestamp, command: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(command.len() + 32);
    bytes.push(FORMAT);
    codec::encode_record_of(&[&codec::encode(&at), command], &mut bytes);
    bytes
}

/// With less free space than this no job is taken, so that running ones can still be recorded.
pub const LEAST_ROOM_BYTES: u64 = 32 << 20;

pub fn free_room(folder: &Path) -> u64 {
    rustix::fs::statvfs(folder).map_or(0, |disk| disk.f_bavail * disk.f_frsize)
}

fn unsealed(bytes: &[u8]) -> anyhow::Result<&[u8]> {
    match bytes {
        [FORMAT, value @ ..] => Ok(value),
        [other, ..] => bail!("it has format version {other}, and this release reads {FORMAT}"),
        [] => bail!("it is empty"),
    }
}

pub fn unseal<T: DeserializeOwned>(bytes: &[u8]) -> anyhow::Result<T> {
    codec::decode_strict(unsealed(bytes)?).context("it is of an unknown kind")
}

/// Fails if the cluster has moved on to a level that this controller cannot read.
pub fn check_level(cluster: u16, own: u16) -> anyhow::Result<()> {
    ensure!(
        cluster <= own,
        "the cluster is at level {cluster}, and this release reads up to level {own}; run the \
         release that the other controllers run, or a newer one"
    );
    Ok(())
}

/// Whether a write failed for lack of room, so that trying again may help.
pub fn is_full(error: &anyhow::Error) -> bool {
    use std::io::ErrorKind::{QuotaExceeded, StorageFull};
    let in_sqlite = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
    let in_system = error.downcast_ref().map(std::io::Error::kind);
    in_sqlite == Some(rusqlite::ErrorCode::DiskFull)
        || matches!(in_system, Some(StorageFull | QuotaExceeded))
}

/// SQLite calls an exceeded quota a "disk I/O error". This gives the system's own error instead.
fn explain_io_error(database: &Connection, error: anyhow::Error) -> anyhow::Error {
    let code =
        error.downcast_ref().and_then(rusqlite::Error::sqlite_error).map(|it| it.extended_code);
    if code != Some(rusqlite::ffi::SQLITE_IOERR_WRITE) {
        return error;
    }
    // SAFETY: the handle is that of an open connection, and the call only reads from it.
    match unsafe { rusqlite::ffi::sqlite3_system_errno(database.handle()) } {
        0 => error,
        errno => std::io::Error::from_raw_os_error(errno).into(),
    }
}

/// Opens a database that exists.
fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let database =
        Connection::open_with_flags(path, OpenFlags::default() - OpenFlags::SQLITE_OPEN_CREATE)?;
    // Closing must leave a damaged WAL as it is, for whoever repairs it.
    database.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    Ok(database)
}

fn format_in(database: &Connection) -> rusqlite::Result<i64> {
    database.query_row("PRAGMA user_version", [], |row| row.get(0))
}

pub fn format_of(database: &Path) -> rusqlite::Result<i64> {
    format_in(&connect(database)?)
}

/// Opens a database of this format in WAL mode, making it and its tables if it is new.
fn open_database(path: &Path, tables: &str, format: u8) -> anyhow::Result<Connection> {
    // SQLite would make the file readable by all, and gives its WAL the same mode.
    OpenOptions::new().create(true).append(true).mode(0o600).open(path)?;
    let database = connect(path)?;
    database.execute_batch("PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 8388608;")?;
    match format_in(&database)? {
        0 => database
            .execute_batch(&format!("BEGIN; {tables} PRAGMA user_version = {format}; COMMIT;"))?,
        known if known == i64::from(format) => {}
        other => bail!("it has format version {other}, and this release reads {format}"),
    }
    Ok(database)
}
