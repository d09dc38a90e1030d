//! An external scheduler: its feed of changes, its decisions, and its own pending reasons. None of
//! this is replicated. It lasts as long as its connection, and then the built-in one takes over.

use std::collections::{BTreeMap, VecDeque};

use parking_lot::Mutex;
use xce_model::fault::{Fault, FaultKind};
use xce_model::identity::Role;
use xce_model::job::Explanation;
use xce_model::limits::{ELEMENTS_PER_DISPATCH, JOBS_PER_LIST, LABEL_BYTES};
use xce_model::schedule::{Change, Decision};
use xce_model::text::check_name;
use xce_model::{JobId, invalid};
use xce_protocol::codec;
use xce_protocol::message::Reply;

use super::parked::Trigger;
use super::{Context, Handled, Step};
use crate::commit::Proposal;
use crate::net::{EndpointId, Peer};

/// Enough for a reason that quotes a label in its text and again in its facts.
const REASON_BYTES: usize = 3 * LABEL_BYTES;
const CHANGES_PER_PAGE: usize = 2000;
/// A scheduler that falls this much further behind than it was when it joined is dropped.
const MOST_UNREAD: usize = 1 << 20;

#[derive(Default)]
pub struct External(Mutex<Option<InCharge>>);

struct InCharge {
    endpoint: EndpointId,
    name: String,
    unread: VecDeque<Change>,
    most_unread: usize,
    reasons: BTreeMap<JobId, Explanation>,
}

impl External {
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
    pub fn feed(&self, changes: Vec<Change>, jobs: &[(JobId, bool)]) {
        let mut slot = self.0.lock();
        let Some(scheduler) = slot.as_mut() else { return };
        scheduler.unread.extend(changes);
        for (job, _) in jobs.iter().filter(|(_, ended)| *ended) {
            scheduler.reasons.remove(job);
        }
        if scheduler.unread.len() > scheduler.most_unread {
            tracing::warn!("the scheduler {} is too far behind, and is replaced", scheduler.name);
            *slot = None;
        }
    }

    /// Returns the name of the scheduler that this peer was.
    pub(super) fn detach(&self, peer: &Peer) -> Option<String> {
        self.0
            .lock()
            .take_if(|scheduler| scheduler.endpoint == peer.id)
            .map(|scheduler| scheduler.name)
    }
}

impl Context<'_> {
    pub(super) fn join_as_scheduler(&self, name: String) -> Handled {
        let identity = &self.peer.identity;
        if identity.role != Role::Scheduler {
            return Err(FaultKind::Denied
                .because(format!("the {} role cannot join as a scheduler", identity.role)));
        }
        let name = identity.name.clone().unwrap_or(name);
        check_name("scheduler", &name)?;

        // The feed begins under the state's lock, so that it follows on exactly from the copy.
        let world = self.shared.world.read();
        let mut slot = self.shared.external.0.lock();
        if let Some(other) = slot.as_ref().filter(|other| other.endpoint != self.peer.id) {
            return Err(
                FaultKind::Conflict.because(format!("the scheduler {} is in charge", other.name))
            );
        }
        tracing::info!("the scheduler {name} has taken charge from {}", self.peer.address);
        let (endpoint, unread, reasons) = (self.peer.id, VecDeque::new(), BTreeMap::new());
        *slot = Some(InCharge { endpoint, name, unread, most_unread: MOST_UNREAD, reasons });
        let copy = world.state.snapshot();
        drop((slot, world));

        let mut all: VecDeque<_> = copy.all_changes().collect();
        self.in_charge(|scheduler| {
            scheduler.most_unread += all.len();
            all.append(&mut scheduler.unread);
            scheduler.unread = all;
        })?;
        Ok(Step::Reply(Reply::Done))
    }

    fn in_charge<T>(&self, with: impl FnOnce(&mut InCharge) -> T) -> Result<T, Fault> {
        let mut slot = self.shared.external.0.lock();
        let own = slot.as_mut().filter(|scheduler| scheduler.endpoint == self.peer.id);
        own.map(with).ok_or_else(|| {
            FaultKind::Conflict.because("this connection is not the scheduler in charge")
        })
    }

    pub(super) fn changes(&self, wait: bool) -> Handled {
        // Held throughout, or a page could end in the middle of a batch and claim to be the last.
        let world = self.shared.world.read();
        self.in_charge(|InCharge { unread, .. }| {
            if unread.is_empty() && wait {
                return Step::Park { trigger: Trigger::Anything, seen: world.applied.index };
            }
            let changes = unread.drain(..unread.len().min(CHANGES_PER_PAGE)).collect();
            Step::Reply(Reply::Changes { changes, more: !unread.is_empty() })
        })
    }

    pub(super) fn dispatch(&self, decisions: Vec<Decision>) -> Handled {
        self.in_charge(|_| ())?;
        let elements = decisions.iter().map(|decision| match decision {
            Decision::Start { count, .. } | Decision::Prefetch { count, .. } => {
                u64::from(*count).max(1)
            }
            Decision::StartParallel { placements, .. } | Decision::Grow { placements, .. } => {
                placements.len().max(1) as u64
            }
            _ => 1,
        });
        if elements.sum::<u64>() > ELEMENTS_PER_DISPATCH {
            return Err(invalid!(
                "one jobdispatch may place at most {ELEMENTS_PER_DISPATCH} elements"
            )
            .into());
        }
        Ok(Step::Propose(Proposal::Decisions(decisions)))
    }

    pub(super) fn set_reasons(&self, mut reasons: Vec<(JobId, Explanation)>) -> Handled {
        let too_long = |(_, why): &(_, Explanation)| codec::encode(why).len() > REASON_BYTES;
        if reasons.len() > JOBS_PER_LIST || reasons.iter().any(too_long) {
            return Err(invalid!(
                "one request takes {JOBS_PER_LIST} reasons of {REASON_BYTES} bytes each"
            )
            .into());
        }
        reasons.iter().try_for_each(|(_, why)| check_name("reason", &why.reason.code))?;
        let world = self.shared.world.read();
        reasons.retain(|(id, _)| world.state.job(*id).is_some_and(|job| job.ended_at.is_none()));
        self.in_charge(|scheduler| scheduler.reasons.extend(reasons))?;
        Ok(Step::Reply(Reply::Done))
    }

    pub(super) fn clear_reasons(&self, jobs: &[JobId]) -> Handled {
        self.in_charge(|scheduler| {
            jobs.iter().for_each(|job| drop(scheduler.reasons.remove(job)))
        })?;
        Ok(Step::Reply(Reply::Done))
    }
}
