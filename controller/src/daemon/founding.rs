//! The commands that begin a cluster, or begin it again: `init`, `restore` and `recover`.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use xce_model::Timestamp;
use xce_model::cluster::Candidate;
use xce_model::text::printable;
use xce_protocol::codec::level::LEVEL;
use xce_protocol::net::{AccessFile, Candidacy};
use xce_system::{FolderLock, write_atomically};

use super::credentials::{ADMIN_FILE, administrator, controller_named, write};
use crate::authority::Authority;
use crate::keyring::CONTROLLER_FILE;
use crate::migration;
use crate::state::{Snapshot, State};
use crate::store::{Backup, History, Log, Position, snapshot};

/// Writes an access file for each candidate, and one for the administrator.
pub fn init(founders: &[Candidate], out: &Path) -> anyhow::Result<()> {
    ensure!(!founders.is_empty(), "the file has no [[candidate]]; a lone controller needs no init");
    let authority = Authority::generate()?;
    let addresses: Vec<_> = founders.iter().map(Candidate::address).collect();
    let mut files =
        vec![(out.join(ADMIN_FILE), authority.issue(&administrator(), addresses.clone())?)];
    for (id, founder) in (1..).zip(founders) {
        let mut access = authority.issue(&controller_named(&founder.name), addresses.clone())?;
        let (candidate, founders) = (Some(founder.clone()), founders.to_vec());
        access.candidacy = Some(Candidacy {
            epoch: 0,
            id,
            candidate,
            founders,
            level: Some(LEVEL),
            ca_changes: 0,
        });
        files.push((out.join(format!("{}.access", founder.name)), access));
    }
    if let Some((path, _)) = files.iter().find(|(path, _)| path.exists()) {
        bail!("{} exists, and may be a running cluster's; name another --out", path.display());
    }
    std::fs::create_dir_all(out).with_context(|| format!("cannot make {}", out.display()))?;
    for (path, access) in files {
        write(&access, &path)?;
        println!("{}", path.display());
    }
    Ok(())
}

/// Fills an empty state folder from a backup, for the controller `name` or the one that made it.
pub fn restore(
    file: &Path,
    folder: &Path,
    name: Option<&str>,
    skipped_ids: u64,
) -> anyhow::Result<()> {
    std::fs::metadata(file).with_context(|| format!("cannot read {}", file.display()))?;
    let _lock = lock_own(folder)?;
    let is_used = folder.join(CONTROLLER_FILE).exists() || Log::path_in(folder).exists();
    ensure!(
        !is_used,
        "{} holds a controller's state; restore into an empty folder",
        folder.display()
    );
    let migrated = migration::migrated_backup(file, folder)?;
    let backup = Backup::open(migrated.as_ref().map_or(file, |copy| copy.path()))?;
    let (position, stored) = backup.state()?;
    let mut access: AccessFile = toml::from_slice(&backup.access()?)
        .map_err(|_| anyhow::anyhow!("the access file in {} is damaged", file.display()))?;
    if let Some((name, candidacy)) = name.zip(access.candidacy.as_mut()) {
        let (id, member) = stored.cluster.members().named(name)?;
        (candidacy.id, candidacy.candidate) = (id, Some(member.candidate.clone()));
    }
    let history = History::open(folder)?;
    history.replace_by(&backup)?;
    history.sync()?;
    refound(folder, access, (position, stored), skipped_ids)
}

/// Makes a stopped controller the whole cluster, with all that its log holds, committed or not.
///
/// Entries are discarded only at the log's end, since a later entry may rest on any earlier one.
pub fn recover(folder: &Path, skipped_ids: u64, discard_from: Option<u64>) -> anyhow::Result<()> {
    let path = folder.join(CONTROLLER_FILE);
    ensure!(path.exists(), "{} holds no controller's state", folder.display());
    let _lock = lock_own(folder)?;
    let access = AccessFile::read(&path)?;
    migration::migrate_folder(folder)?;
    let (position, stored) = snapshot::read(folder)?;
    let mut log = Log::open(folder)?.load(position)?;
    if let Some(first) = discard_from {
        let kept = log.entries.iter().position(|entry| entry.index == first);
        let missing = || format!("the log has no entry {first}; `xced replay` lists its entries");
        log.entries.truncate(kept.with_context(missing)?);
    }
    let history = History::open(folder)?;
    let mut state = State::new(stored, Authority::from_access(&access, &path)?.token_mint());
    let position =
        log.replay(position, |index, record| history.add(index, state.apply(record).1.archive))?;
    history.rewind_to(position.index);
    history.sync()?;
    refound(folder, access, (position, state.snapshot()), skipped_ids)
}

/// Locks a folder of this user's own. The controller could not read the files that another user,
/// such as root, wrote into its folder.
pub(super) fn lock_own(folder: &Path) -> anyhow::Result<FolderLock> {
    let owner = folder.metadata().map(|found| std::os::unix::fs::MetadataExt::uid(&found));
    if let Some(owner) = owner.ok().filter(|&uid| uid != rustix::process::geteuid().as_raw()) {
        anyhow::bail!("{} belongs to uid {owner}; run this as that user", folder.display());
    }
    Ok(FolderLock::acquire(folder)?)
}

/// The access file comes last: a controller refuses to start while its epoch is not the state's.
fn refound(
    folder: &Path,
    mut access: AccessFile,
    (last, mut stored): (Position, Snapshot),
    skipped_ids: u64,
) -> anyhow::Result<()> {
    let candidacy = access.candidacy.as_mut().context("its access file is not a controller's")?;
    let member = stored
        .cluster
        .members()
        .by_id
        .get(&candidacy.id)
        .context("it was not part of the cluster")?;
    let Candidate { name, .. } = &member.candidate;
    let summary = format!(
        "{name} is now the only controller, at {}, with the state as of {}; the last job that it \
         knows is {}, and the next will be {}",
        member.candidate.address(),
        stored.now,
        stored.jobs.last_id(),
        stored.jobs.last_id().0 + skipped_ids + 1
    );
    let doubts = hold_back_jobs_in_doubt(folder, &mut stored)?;
    stored.refound(candidacy.id, skipped_ids, Timestamp::now());
    (candidacy.epoch, candidacy.founders) = (stored.cluster.epoch(), Vec::new());
    snapshot::write(folder, Position { index: last.index + 1, term: last.term + 1 }, &stored)?;
    write(&access, &folder.join(CONTROLLER_FILE))?;
    println!("{summary}\nStart it with: xced --state-dir {} -c FILE{doubts}", folder.display());
    Ok(())
}

/// A job that was live in this state may have ended or been cancelled since, and running it again
/// would overwrite its output. So nothing starts until an administrator has looked. Returns what to
/// tell the administrator.
fn hold_back_jobs_in_doubt(folder: &Path, state: &mut Snapshot) -> anyhow::Result<String> {
    let live = state.jobs.by_id().values().filter(|job| job.ended_at.is_none());
    let rows = Vec::from_iter(live.map(|job| {
        let (state, name) = (job.results.counts().overall(), printable(job.spec.name()));
        format!("{}\t{}\t{state}\t{name}\n", job.id, job.user)
    }));
    if rows.is_empty() {
        return Ok(String::new());
    }
    let path = folder.join("jobs-in-doubt.txt");
    write_atomically(&path, 0o600, rows.concat().as_bytes())
        .with_context(|| format!("cannot write {}", path.display()))?;
    let queues = state.cluster.settings.inactivate_queues();
    let commands =
        String::from_iter(queues.iter().map(|it| format!("\n  xcectl queue activate {it}")));
    Ok(format!(
        "\n{} job(s) had not ended in this state, and may have ended or been cancelled since. {} \
         lists them.\nNo queue starts jobs for now. Cancel those that must not run again, and then \
         run:{commands}",
        rows.len(),
        path.display()
    ))
}
