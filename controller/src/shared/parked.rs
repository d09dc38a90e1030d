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
    /// Never fires. The request only shows that the step's client is there.
    Attending(StepId),
    /// Never fires here, since the thread that makes the backup wakes its own caller.
    BackupMade,
    /// The request only waits to be sent again to the next leader.
    Never,
}

#[derive(Default)]
pub struct Parked(Mutex<Waiters>);

#[derive(Default)]
struct Waiters {
    /// The last log entry whose triggers have fired.
    applied: u64,
    waiting: BTreeMap<Trigger, BTreeMap<(EndpointId, u32), Arc<Peer>>>,
}

impl Parked {
    /// If an entry has been applied since `seen`, the request is rechecked at once instead, so no
    /// wake-up is lost between looking at the state and parking.
    pub fn park(&self, trigger: Trigger, seen: u64, peer: &Arc<Peer>, id: u32) {
        let mut waiters = self.0.lock();
        if waiters.applied > seen {
            return peer.deliver([Item::Recheck(id)]);
        }
        waiters.waiting.entry(trigger).or_default().insert((peer.id, id), peer.clone());
    }

    pub fn remove(&self, trigger: Trigger, peer: &Peer, id: u32) {
        let mut waiters = self.0.lock();
        if let Some(waiting) = waiters.waiting.get_mut(&trigger) {
            waiting.remove(&(peer.id, id));
            if waiting.is_empty() {
                waiters.waiting.remove(&trigger);
            }
        }
    }

    /// `jobs` are those that the entry at `index` changed, with whether each has ended.
    pub fn wake(&self, index: u64, jobs: &[(JobId, bool)]) {
        let mut waiters = self.0.lock();
        waiters.applied = index;
        let of_jobs = jobs.iter().flat_map(|&(job, ended)| {
            ended.then_some(Trigger::JobEnds(job)).into_iter().chain([Trigger::JobChanges(job)])
        });
        for trigger in of_jobs.chain([Trigger::Anything]) {
            for ((_, id), peer) in waiters.waiting.remove(&trigger).unwrap_or_default() {
                peer.deliver([Item::Recheck(id)]);
            }
        }
    }

    pub fn is_attended(&self, step: StepId) -> bool {
        self.0.lock().waiting.contains_key(&Trigger::Attending(step))
    }

    pub fn is_awaited(&self, job: JobId) -> bool {
        self.0.lock().waiting.contains_key(&Trigger::JobEnds(job))
    }
}
