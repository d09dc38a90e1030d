//! The external scheduler that is in charge: its feed of changes, and its own pending reasons.
//!
//! None of this is replicated. The scheduler is in charge for as long as its connection lasts, and
//! then the built-in one takes over.

use std::collections::{BTreeMap, VecDeque};

use parking_lot::Mutex;
use xce_model::JobId;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{Explanation, Requirement};
use xce_model::limits::FRAME_BYTES;
use xce_model::scheduler_interface::Change;

use crate::net::{EndpointId, Peer};

/// A scheduler that falls this much further behind than it was when it joined is dropped.
const MOST_UNREAD: usize = 1 << 20;
const PAGE_CHANGES: usize = 2000;
/// Each change repeats its job's lists of hosts, so a page of few changes could outgrow a frame.
const PAGE_REQUIREMENT_BYTES: usize = FRAME_BYTES / 4;

#[derive(Default)]
pub struct ExternalScheduler(Mutex<Option<InCharge>>);

pub struct InCharge {
    endpoint: EndpointId,
    name: String,
    unread: VecDeque<Change>,
    most_unread: usize,
    pub reasons: BTreeMap<JobId, Explanation>,
}

impl ExternalScheduler {
    pub fn name(&self) -> Option<String> {
        self.0.lock().as_ref().map(|scheduler| scheduler.name.clone())
    }

    pub fn is_in_charge(&self) -> bool {
        self.0.lock().is_some()
    }

    pub fn reason(&self, job: JobId) -> Option<Explanation> {
        self.0.lock().as_ref()?.reasons.get(&job).cloned()
    }

    /// `jobs` are those that changed, with whether each has ended.
    pub fn feed(&self, changes: &[Change], jobs: &[(JobId, bool)]) {
        let mut slot = self.0.lock();
        let Some(scheduler) = slot.as_mut() else { return };
        scheduler.unread.extend(changes.iter().cloned());
        for (job, _) in jobs.iter().filter(|(_, ended)| *ended) {
            scheduler.reasons.remove(job);
        }
        if scheduler.unread.len() > scheduler.most_unread {
            tracing::warn!("the scheduler {} is too far behind, and is replaced", scheduler.name);
            *slot = None;
        }
    }

    /// Returns the name of the scheduler that this peer was.
    pub fn detach(&self, peer: &Peer) -> Option<String> {
        self.0
            .lock()
            .take_if(|scheduler| scheduler.endpoint == peer.id)
            .map(|scheduler| scheduler.name)
    }

    /// Puts the peer in charge, with a feed that is empty so far.
    pub fn attach(&self, peer: &Peer, name: String) -> Result<(), Fault> {
        let mut slot = self.0.lock();
        if let Some(other) = slot.as_ref().filter(|other| other.endpoint != peer.id) {
            let text = format!("the scheduler {} is in charge", other.name);
            return Err(FaultKind::Conflict.because(text));
        }
        tracing::info!("the scheduler {name} has taken charge from {}", peer.address);
        let (endpoint, unread, reasons) = (peer.id, VecDeque::new(), BTreeMap::new());
        *slot = Some(InCharge { endpoint, name, unread, most_unread: MOST_UNREAD, reasons });
        Ok(())
    }

    /// Fails unless the peer is the scheduler in charge.
    pub fn with<T>(&self, peer: &Peer, work: impl FnOnce(&mut InCharge) -> T) -> Result<T, Fault> {
        let mut slot = self.0.lock();
        match slot.as_mut().filter(|scheduler| scheduler.endpoint == peer.id) {
            Some(scheduler) => Ok(work(scheduler)),
            None => {
                Err(FaultKind::Conflict.because("this connection is not the scheduler in charge"))
            }
        }
    }
}

impl InCharge {
    /// Puts the changes that describe the whole state ahead of those that have come since.
    pub fn start_feed(&mut self, mut all: VecDeque<Change>) {
        self.most_unread += all.len();
        all.append(&mut self.unread);
        self.unread = all;
    }

    /// Returns a page of changes, and whether more are waiting.
    pub fn take_changes(&mut self) -> (Vec<Change>, bool) {
        let (mut page, mut bytes) = (Vec::new(), 0);
        while page.len() < PAGE_CHANGES
            && bytes < PAGE_REQUIREMENT_BYTES
            && let Some(change) = self.unread.pop_front()
        {
            let requirements = change.shape().map_or(&[][..], |shape| &shape.requirements);
            bytes += requirements.iter().map(Requirement::list_bytes).sum::<usize>();
            page.push(change);
        }
        (page, !self.unread.is_empty())
    }
}
