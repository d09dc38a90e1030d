//! Copying history out while it is written, and replacing it by a copy.

use std::path::Path;

use anyhow::{Context, ensure};
use rusqlite::Connection;
use rusqlite::backup::{self, StepResult};

use super::{History, applied_in};
use crate::store::Backup;

impl History {
    /// Copies history to an empty file, as of the moment at which `cut` calls the function that it
    /// is given. No log entry may be applied during that call.
    pub fn copy_to<T>(
        &self,
        path: &Path,
        cut: impl FnOnce(&mut dyn FnMut()) -> T,
    ) -> anyhow::Result<(Backup, T)> {
        let mut writer = self.writer.lock();
        let mut batch = None;
        let value = cut(&mut || batch = Some(self.take_pending()));
        self.write_batch(&mut writer, batch.context("history was not cut")?, false)?;
        let source = Connection::open(&self.path)?;
        // The first read fixes what the transaction sees, and writing can then go on.
        source.execute_batch("BEGIN")?;
        applied_in(&source)?;
        drop(writer);

        let mut copy = Connection::open(path)?;
        let unjournalled = "PRAGMA synchronous = OFF; PRAGMA journal_mode = OFF;";
        copy.execute_batch(unjournalled)?;
        copy_pages(&source, &mut copy)?;
        // The copied pages put the file in WAL mode like the original, so it is opened again to
        // undo that.
        drop(copy);
        let copy = Connection::open(path)?;
        copy.execute_batch(unjournalled)?;
        Ok((Backup(copy), value))
    }

    /// Replaces history with the backup's, unless history is already at least as new. The change is
    /// atomic, and durable after [`History::sync`].
    pub fn replace_by(&self, Backup(source): &Backup) -> anyhow::Result<()> {
        let (mut writer, applied) = (self.writer.lock(), applied_in(source)?);
        if applied_in(&writer)? >= applied {
            return Ok(());
        }
        (copy_pages(source, &mut writer))
            .and_then(|()| Ok(writer.execute_batch("DROP TABLE files")?))
            .with_context(|| format!("cannot write to {}", self.path.display()))?;
        let mut pending = self.pending.lock();
        if pending.applied <= applied {
            *pending = super::UnwrittenRecords { records: Vec::new(), applied };
        }
        Ok(())
    }
}

fn copy_pages(from: &Connection, to: &mut Connection) -> anyhow::Result<()> {
    ensure!(backup::Backup::new(from, to)?.step(-1)? == StepResult::Done, "it is in use");
    Ok(())
}
