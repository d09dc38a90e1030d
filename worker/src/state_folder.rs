//! The layout of the worker's state folder.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use xce_model::AttemptId;
use xce_protocol::message::Fence;
use xce_protocol::net::AccessFile;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StateFolder {
    root: PathBuf,
    pub boot: u128,
}

/// What a state folder remembers from one worker to the next.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub folder: u128,
    /// The host whose attempts are in the journal.
    pub name: Option<String>,
    /// The fence of the newest controller that was obeyed.
    pub fence: Option<Fence>,
    /// The runtime folder, which jobs that outlive a worker go on using.
    pub runtime: Option<PathBuf>,
    #[serde(default)]
    pub controllers: Controllers,
}

/// The cluster's own list of its controllers, which may have changed since the access file was made.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Controllers {
    pub learned: Vec<String>,
    /// The access file's list when `learned` was saved. Once someone has changed the file's list,
    /// that list is the newer one.
    pub in_file: Vec<String>,
}

impl Controllers {
    pub fn beside(&self, access: &AccessFile) -> &[String] {
        if self.in_file == access.controllers { &self.learned } else { &[] }
    }
}

impl StateFolder {
    /// Makes what is missing, and removes the journals of earlier boots, which were never synced.
    pub fn prepare(root: &Path) -> io::Result<Self> {
        let folder = Self { root: root.into(), boot: boot_id()? };
        for path in [folder.journal(), folder.sockets(), folder.spools()] {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        }
        for entry in fs::read_dir(root.join("journal"))? {
            let path = entry?.path();
            if path.file_stem() == folder.journal().file_stem() {
                continue;
            }
            if path.is_dir() { fs::remove_dir_all(path)? } else { fs::remove_file(path)? }
        }
        Ok(folder)
    }

    pub fn journal(&self) -> PathBuf {
        self.root.join(format!("journal/{:032x}", self.boot))
    }

    /// The lease is in uptimes, so each boot has its own, which goes with that boot's journal.
    pub fn lease(&self) -> PathBuf {
        self.journal().with_extension("lease")
    }

    /// A reboot resets the GPUs, so their faults go with the boot's journal too.
    pub fn gpu_faults(&self) -> PathBuf {
        self.journal().with_extension("gpus")
    }

    pub fn sockets(&self) -> PathBuf {
        self.root.join("shepherds")
    }

    pub fn spools(&self) -> PathBuf {
        self.root.join("spools")
    }

    pub fn spool(&self, attempt: AttemptId, stream: usize) -> PathBuf {
        self.spools().join(format!("{attempt}.{}", if stream == 0 { "out" } else { "err" }))
    }

    pub fn identity(&self) -> anyhow::Result<Identity> {
        let path = self.identity_path();
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Identity {
                folder: xce_system::random_id(),
                name: None,
                fence: None,
                runtime: None,
                controllers: Controllers::default(),
            }),
            read => (read.and_then(|text| Ok(serde_json::from_slice(&text)?)))
                .with_context(|| format!("cannot read {}", path.display())),
        }
    }

    pub fn save(&self, identity: &Identity) -> anyhow::Result<()> {
        let path = self.identity_path();
        xce_system::write_atomically(&path, 0o600, &serde_json::to_vec(identity)?)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    fn identity_path(&self) -> PathBuf {
        self.root.join("identity.json")
    }
}

fn boot_id() -> io::Result<u128> {
    let text = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    u128::from_str_radix(&text.trim().replace('-', ""), 16).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_identity_lasts_and_an_earlier_boots_journal_does_not() {
        let root = tempfile::tempdir().unwrap();
        let earlier = root.path().join("journal/1234");
        fs::create_dir_all(&earlier).unwrap();
        let folder = StateFolder::prepare(root.path()).unwrap();
        assert!(!earlier.exists());

        let fence = Some(Fence { cluster: u128::MAX, epoch: 1, term: 2 });
        let identity = Identity { fence, ..folder.identity().unwrap() };
        folder.save(&identity).unwrap();
        assert_eq!(folder.identity().unwrap(), identity);
    }
}
