//! `xced replay`, which finds the log entry that makes a controller crash.

use std::path::Path;

use anyhow::ensure;
use xce_model::text::printable;
use xce_protocol::net::AccessFile;

use super::founding::lock_own;
use crate::authority::Authority;
use crate::commit::LiveState;
use crate::keyring::CONTROLLER_FILE;
use crate::state::Command;
use crate::store::{Log, snapshot};

/// Applies the log in memory. Each entry is printed first, since a process that runs out of memory
/// gets no chance to say why.
pub fn replay(folder: &Path) -> anyhow::Result<()> {
    let path = folder.join(CONTROLLER_FILE);
    ensure!(path.exists(), "{} holds no controller's state", folder.display());
    let _lock = lock_own(folder)?;
    let mint = Authority::from_access(&AccessFile::read(&path)?, &path)?.token_mint();
    crate::migration::migrate_folder(folder)?;
    let (position, stored) = snapshot::read(folder)?;
    let log = Log::open(folder)?.load(position)?;
    let mut live = LiveState::load(stored, mint, position);
    log.replay(position, |index, record| {
        println!("{index}\t{:.0}\t{}", record.at, printable(describe(&record.command)));
        for change in &live.state.apply(record).1.changes {
            live.scheduler.write().handle(change);
        }
    })?;
    println!("Every entry was applied.");
    Ok(())
}

fn describe(command: &Command) -> String {
    match command {
        Command::Submit(submit) => {
            let name = submit.jobs.first().map(|job| printable(job.name()).to_string());
            format!("{} submits {}", submit.user, name.unwrap_or_default())
        }
        Command::Control(control) => format!("{} changes jobs", control.actor.user),
        Command::Audited(audited) => format!("{}: {}", audited.by, audited.action),
        Command::Join(join) => format!("{} joins", join.name),
        Command::Reports { from, .. } | Command::Offer { from, .. } => {
            format!("{} reports", from.host)
        }
        Command::Dispatch(_) => "the scheduler places jobs".into(),
        _ => "the controller's own upkeep".into(),
    }
}
