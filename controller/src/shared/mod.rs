//! What the controller's threads share: the live state, the history, the queues between the
//! threads, and the tables of connected peers.

mod apiservers;
mod calls;
mod external_scheduler;
mod parked;
mod submission;
mod unix_groups;
mod workers;

use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crossbeam_channel::Sender;
use parking_lot::RwLock;
use xce_model::fault::{Fault, FaultKind};
use xce_model::identity::CredentialId;
use xce_model::{JobId, Timestamp};

pub use apiservers::Apiservers;
pub use calls::{RESULT_PAGE_BYTES, call_end, unpack};
pub use external_scheduler::ExternalScheduler;
pub use parked::{Parked, Trigger};
pub use unix_groups::UnixGroups;
pub use workers::Workers;

use crate::commit::{Ending, LiveState, Proposal};
use crate::config::Reloader;
use crate::keyring::{CONTROLLER_FILE, Keyring};
use crate::metrics::Recorder;
use crate::net::{Call, EventLoops, PeerClient, UserQuotas};
use crate::state::{Job, Trust};
use crate::store::{History, HistoryReader};

/// An input for the commit core of a real controller.
pub type Input = crate::commit::Input<Call>;

/// What the main thread waits for.
pub enum Event {
    Signal(i32),
    Shutdown,
    Failed(anyhow::Error),
    /// The commit thread is over.
    Ended(Ending),
    /// The list of controllers, this controller's role, or the revoked credentials have changed.
    ClusterChanged,
    WorkerExited(ExitStatus),
    ApiserverExited(ExitStatus),
    CommandExited(ExitStatus),
}

pub struct Shared {
    pub folder: PathBuf,
    pub keyring: Arc<RwLock<Arc<Keyring>>>,
    pub live: Arc<RwLock<LiveState>>,
    pub history: History,
    /// A write to the log waits for room, which under a quota the free space does not show.
    pub is_log_full: AtomicBool,
    pub reloader: Reloader,
    pub parked: Parked,
    pub workers: Workers,
    pub unix_groups: UnixGroups,
    pub external: ExternalScheduler,
    pub apiservers: Apiservers,
    pub quotas: UserQuotas,
    pub metrics: Recorder,
    pub proposals: Sender<Input>,
    pub worker_proposals: Sender<Input>,
    /// The commit thread's queue for the controller's own threads.
    pub reports: Sender<anyhow::Result<Input>>,
    pub event_loops: EventLoops,
    /// The main thread's queue.
    pub daemon: Sender<Event>,
}

impl Shared {
    pub fn keyring(&self) -> Arc<Keyring> {
        self.keyring.read().clone()
    }

    pub fn peer_client(&self) -> PeerClient {
        PeerClient(self.keyring.clone())
    }

    /// Takes up a CA that the state has replaced or retired, and says whether there was one. The
    /// keys never go back, since a restart applies the log again.
    pub fn follow_ca(&self, trust: &Trust) -> bool {
        if trust.ca_changes() <= self.keyring.read().ca_changes() {
            return false;
        }
        let path = self.folder.join(CONTROLLER_FILE);
        let keyring = match self.keyring().following(trust, &path) {
            Ok(keyring) => Arc::new(keyring),
            Err(error) => {
                let _ = self.daemon.send(Event::Failed(error.context("cannot take up the new CA")));
                return false;
            }
        };
        if let Err(error) = keyring.access.write(&path) {
            tracing::warn!(
                "cannot write {}, which the next start will do: {error}",
                path.display()
            );
        }
        *self.keyring.write() = keyring.clone();
        self.event_loops.use_keys(&keyring);
        true
    }

    /// Waits if the commit thread's queue is full, which is what slows a sender down.
    pub fn propose(&self, proposal: Proposal, caller: Option<Call>, term: u64) {
        let _ = self.proposals.send(Input::proposing(proposal, caller, term));
    }

    /// Like [`Self::propose`], through a queue that users' proposals may overtake.
    pub fn propose_for_worker(&self, proposal: Proposal, caller: Option<Call>, term: u64) {
        let _ = self.worker_proposals.send(Input::proposing(proposal, caller, term));
    }

    /// An id for a credential or a token that is issued now.
    pub fn new_id(&self) -> CredentialId {
        let issued_at = self.live.read().state.cluster().trust.after_revocations(Timestamp::now());
        crate::authority::new_credential_id(issued_at)
    }

    /// A job from memory, or else from history.
    pub fn job(&self, id: JobId) -> Option<Arc<Job>> {
        let in_memory = self.live.read().state.job(id).cloned();
        in_memory.or_else(|| self.history.read(|history| history.job(id)).ok()?)
    }

    pub fn read_history<T>(
        &self,
        read: impl FnOnce(HistoryReader) -> anyhow::Result<T>,
    ) -> Result<T, Fault> {
        self.history.read(read).map_err(internal)
    }
}

/// Logs a failure of the controller itself, and makes it an answer.
pub fn internal(error: anyhow::Error) -> Fault {
    tracing::error!("{error:#}");
    FaultKind::Internal.because(format!("{error:#}"))
}
