//! Which peers wait for what. The requests themselves stay in their sessions.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use xce_model::JobId;
use xce_protocol::message::StepId;

use crate::net::{EndpointId, Item, Peer};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trigger {
    /// Any entry is applied.
    Anything,
    JobChanges(JobId),
    JobEnds(JobId),
    /// Never. The request only shows that the set's client is there.
    Attending(StepId),
    /// Never fired here: the thread that makes it knows whom to wake.
    BackupMade,
    /// The request only waits to be sent again to the next leader.
    Never,
}

#[derive(Default)]
pub struct Parked(Mutex<Lot>);

#[derive(Default)]
struct Lot {
    /// The last log entry whose triggers have fired.
    applied: u64,
    waiting: BTreeMap<Trigger, BTreeMap<(EndpointId, u32), Arc<Peer>>>,
}

impl Parked {
    /// If an entry has been applied since `seen`, the request is rechecked at once instead, so no
    /// wake-up is lost between looking at the state and parking.
    pub(super) fn park(&self, trigger: Trigger, seen: u64, peer: &Arc<Peer>, id: u32) {
        let mut lot = self.0.lock();
        if lot.applied > seen {
            return peer.deliver([Item::Recheck(id)]);
        }
        lot.waiting.entry(trigger).or_default().insert((peer.id, id), peer.clone());
    }

    pub(super) fn remove(&self, trigger: Trigger, peer: &Peer, id: u32) {
        let mut lot = self.0.lock();
        if let Some(waiting) = lot.waiting.get_mut(&trigger) {
            waiting.remove(&(peer.id, id));
            if waiting.is_empty() {
                lot.waiting.remove(&trigger);
            }
        }
    }

    /// `jobs` are those that the entry at `index` changed, with whether each has ended.
    pub fn wake(&self, index: u64, jobs: &[(JobId, bool)]) {
        let mut lot = self.0.lock();
        lot.applied = index;
        let of_jobs = jobs.iter().flat_map(|&(job, ended)| {
            ended.then_some(Trigger::JobEnds(job)).into_iter().chain([Trigger::JobChanges(job)])
        });
        for trigger in of_jobs.chain([Trigger::Anything]) {
            for ((_, id), peer) in lot.waiting.remove(&trigger).unwrap_or_default() {
                peer.deliver([Item::Recheck(id)]);
            }
        }
    }

    pub fn is_attended(&self, set: StepId) -> bool {
        self.0.lock().waiting.contains_key(&Trigger::Attending(set))
    }

    pub fn is_awaited(&self, job: JobId) -> bool {
        self.0.lock().waiting.contains_key(&Trigger::JobEnds(job))
    }
}
