//! Handing out a backup. A thread of its own makes the file, which lasts as long as the connection.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crossbeam_channel::{Receiver, TryRecvError};
use xce_model::fault::FaultKind;
use xce_model::identity::Role;
use xce_protocol::message::Reply;

use super::{Action, Context, Handled};
use crate::net::Item;
use crate::shared::{Shared, Trigger, internal};
use crate::store::Backup;

const CHUNK_BYTES: u64 = 1 << 20;

pub enum Download {
    Preparing(Receiver<anyhow::Result<File>>),
    Ready(File),
}

impl Context<'_> {
    pub(super) fn backup(&mut self, offset: u64) -> Handled {
        self.check_ca()?;
        if self.peer.identity.role != Role::Controller {
            self.as_admin()?;
        }
        let download = match self.session.download.take() {
            None if offset > 0 => {
                let text = "the connection was lost in the middle of the backup; start it again";
                return Err(FaultKind::Conflict.because(text));
            }
            None => {
                if self.peer.identity.role != Role::Controller {
                    self.record_without_waiting("took a backup".into())?;
                }
                Download::Preparing(self.prepare().map_err(internal)?)
            }
            Some(Download::Preparing(made)) => match made.try_recv() {
                Err(TryRecvError::Empty) => Download::Preparing(made),
                made => {
                    Download::Ready(made.unwrap_or_else(|lost| Err(lost.into())).map_err(internal)?)
                }
            },
            Some(ready) => ready,
        };
        let Download::Ready(file) = self.session.download.insert(download) else {
            return Ok(Action::Park { trigger: Trigger::BackupMade, seen: u64::MAX });
        };
        let (bytes, size) = read_chunk(file, offset).map_err(|error| internal(error.into()))?;
        if offset.saturating_add(CHUNK_BYTES) >= size {
            self.session.download = None;
        }
        Ok(Action::Reply(Reply::Backup { bytes: bytes.into(), size }))
    }

    fn prepare(&self) -> anyhow::Result<Receiver<anyhow::Result<File>>> {
        let (sender, made) = crossbeam_channel::bounded(1);
        let (shared, peer, request) = (Arc::clone(self.shared), self.peer.clone(), self.request);
        crate::spawn("backup", move || {
            let _ = sender.send(make(&shared));
            peer.deliver([Item::Recheck(request)]);
        })?;
        Ok(made)
    }
}

/// The file has no name, so closing it frees its space.
fn make(shared: &Shared) -> anyhow::Result<File> {
    let file = Backup::scratch_file(&shared.folder)?;
    let (backup, (position, stored)) = shared.history.copy_to(file.path(), |cut| {
        let live = shared.live.read();
        cut();
        (live.applied, live.state.snapshot())
    })?;
    backup.add(position, &stored, &shared.keyring().access.to_text())?;
    drop(backup);
    Ok(file.into_file())
}

fn read_chunk(file: &File, offset: u64) -> std::io::Result<(Vec<u8>, u64)> {
    let size = file.metadata()?.len();
    let mut bytes = vec![0; size.saturating_sub(offset).min(CHUNK_BYTES) as usize];
    file.read_exact_at(&mut bytes, offset.min(size)).map(|()| (bytes, size))
}
