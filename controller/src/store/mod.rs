//! What the controller keeps on disk: the Raft log, a snapshot, and the history of ended jobs.

mod backup;
mod history;
mod log;
pub mod snapshot;

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use xce_protocol::codec;

pub use backup::Backup;
pub use history::{History, HistoryReader};
pub use log::{Loaded, Log, Position, Write, entry_of, read_record, record_in};

use crate::state::FORMAT;

/// A stored value: the format's version, then the value.
pub fn seal(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = vec![FORMAT];
    codec::encode_into(value, &mut bytes);
    bytes
}

pub fn unseal<T: DeserializeOwned>(bytes: &[u8]) -> anyhow::Result<T> {
    match bytes {
        [FORMAT, value @ ..] => codec::decode_trusted(value).context("it is of an unknown kind"),
        [other, ..] => bail!("it has format version {other}, and this release reads {FORMAT}"),
        [] => bail!("it is empty"),
    }
}

/// Whether a write failed for lack of room, so that trying again may help.
pub fn is_full(error: &anyhow::Error) -> bool {
    use std::io::ErrorKind::{QuotaExceeded, StorageFull};
    let in_sqlite = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
    let in_system = error.downcast_ref().map(std::io::Error::kind);
    in_sqlite == Some(rusqlite::ErrorCode::DiskFull)
        || matches!(in_system, Some(StorageFull | QuotaExceeded))
}

/// Opens a database in WAL mode, making it and its tables if it is new.
fn open_database(path: &Path, tables: &str) -> anyhow::Result<rusqlite::Connection> {
    // SQLite would make the file readable by all, and gives its WAL the same mode.
    OpenOptions::new().create(true).append(true).mode(0o600).open(path)?;
    let database = rusqlite::Connection::open(path)?;
    // Closing must leave a damaged WAL as it is, for whoever repairs it.
    database.set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    database.execute_batch("PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 8388608;")?;
    match database.query_row("PRAGMA user_version", [], |row| row.get::<_, i64>(0))? {
        0 => database
            .execute_batch(&format!("BEGIN; {tables} PRAGMA user_version = {FORMAT}; COMMIT;"))?,
        known if known == i64::from(FORMAT) => {}
        other => bail!("it has format version {other}, and this release reads {FORMAT}"),
    }
    Ok(database)
}
