//! `xcectl backup`.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use xce_cli::{CommandResult, GlobalOptions, examples, print, status};
use xce_model::units::Size;
use xce_system::replace_file;

use crate::access;

/// The first bytes of a backup, which is an SQLite database.
const SQLITE: &[u8] = b"SQLite format 3";

#[derive(Args)]
#[command(after_help = examples!("backup monday.backup"))]
pub struct Backup {
    /// The file to write, which only its owner can read; `xced restore` takes it
    file: PathBuf,
}

impl Backup {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let (client, mut size) = (global.client()?, 0);
        access::check_replaceable(&self.file)?;
        let mut start = Vec::new();
        let _ = File::open(&self.file)
            .and_then(|old| old.take(SQLITE.len() as u64).read_to_end(&mut start));
        anyhow::ensure!(
            SQLITE.starts_with(&start),
            "{} exists, and is not a backup",
            self.file.display()
        );
        replace_file(&self.file, 0o600, |file| {
            size = client.backup(file).map_err(std::io::Error::other)?;
            Ok(())
        })
        .with_context(|| format!("cannot back up to {}", self.file.display()))?;
        print::note(format_args!("{} holds {}", self.file.display(), Size(size)));
        Ok(status::SUCCESS)
    }
}
