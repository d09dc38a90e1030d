//! One host's record.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use xce_model::cluster::Timing;
use xce_model::fault::{Fault, FaultKind};
use xce_model::host::{HostState, Offer};
use xce_model::scheduler_interface::{Change, PrefetchQueue};
use xce_model::{AttemptId, Timestamp};
use xce_protocol::message::{Incarnation, WorkerJoin};

use crate::state::jobs::JobTable;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HostRecord {
    /// The offer as the host's worker declared it, without the administrator's labels.
    pub offer: Offer,
    pub admin_labels: BTreeMap<String, String>,
    pub session: u128,
    pub incarnation: Incarnation,
    pub release: String,
    /// The number of the host's latest [`HostConnection`].
    pub connection: u64,
    pub presence: Presence,
    /// The reason why the host is closed, if it is.
    pub closed: Option<String>,
    /// The failure of the host's health check, if it fails.
    pub unhealthy: Option<String>,
    /// The reason why the host drains, if it does.
    pub draining: Option<String>,
    /// The drain is the worker's own, by a signal or for idleness, and ends with that process.
    pub drains_itself: bool,
    /// When the host's shown state last changed.
    pub since: Timestamp,
    /// The prefetched attempts, by ticket, which is their order on the worker.
    pub prefetched: BTreeMap<u64, AttemptId>,
    /// The worker has been asked to return its prefetch queue, which takes no more until it is
    /// empty.
    pub is_revoked: bool,
    /// How long the host must be away before it is given up, where a lease that its worker may still
    /// hold makes that longer than the settings say.
    pub lost_after: Duration,
    /// The [`WorkerJoin::sequence`] of the latest join.
    pub join_sequence: u64,
    /// Members that were given up with the host, and may be running still, since no lease binds them.
    pub strays: BTreeSet<AttemptId>,
    /// An administrator has declared the host dead since its worker last joined.
    pub is_down: bool,
    /// The latest times that the host was the first of a parallel job to fail.
    pub evidence: Vec<super::Evidence>,
    /// Why parallel jobs avoid the host, until it is opened.
    pub suspicion: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Presence {
    Connected,
    /// The worker was connected to the last leader, and has not yet had its time to find this one.
    Expected,
    Silent,
    /// The worker shut down cleanly.
    Gone,
}

/// A host's name and the number of one of its joins. A command from an earlier join changes
/// nothing.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HostConnection {
    pub host: String,
    pub number: u64,
}

impl HostRecord {
    /// A host as it is just before its first join.
    pub(super) fn unseen(join: &WorkerJoin) -> Self {
        Self {
            offer: Offer::default(),
            admin_labels: BTreeMap::new(),
            session: join.session,
            incarnation: join.incarnation,
            release: String::new(),
            connection: 0,
            presence: Presence::Gone,
            closed: None,
            unhealthy: None,
            draining: None,
            drains_itself: false,
            since: Timestamp::default(),
            prefetched: BTreeMap::new(),
            is_revoked: false,
            lost_after: Duration::ZERO,
            join_sequence: 0,
            strays: BTreeSet::new(),
            is_down: false,
            evidence: Vec::new(),
            suspicion: None,
        }
    }

    pub fn state(&self) -> HostState {
        match self.presence {
            Presence::Gone => HostState::Gone,
            Presence::Silent => HostState::Unavail,
            _ if self.draining.is_some() => HostState::Draining,
            _ if self.closed.is_some() || self.unhealthy.is_some() => HostState::Closed,
            _ => HostState::Ok,
        }
    }

    /// How long the host must be away before its lease has surely ended, or `None` for never.
    pub fn given_up_after(&self, timing: &Timing) -> Option<Duration> {
        Some(self.lost_after.max(timing.lost_after())).filter(|&time| time < Timing::NEVER)
    }

    /// What has become of a silent host, and what will become of its jobs.
    pub fn describe_silence(&self, timing: &Timing, own_wait: Option<Duration>) -> String {
        let own_wait = own_wait.filter(|_| self.lost_after < Timing::NEVER);
        let next = match own_wait.or(self.given_up_after(timing)) {
            Some(time) => format!("at about {:.0}", self.since + time),
            None => "only if it reboots, or by `xcectl host down`".into(),
        };
        format!("has been silent since {:.0}, and its jobs are given up {next}", self.since)
    }

    pub fn reason(&self) -> Option<String> {
        let reason = self.draining.as_ref().or(self.closed.as_ref()).or(self.unhealthy.as_ref());
        reason.filter(|reason| !reason.is_empty()).or(self.suspicion.as_ref()).cloned()
    }

    /// The host as schedulers see it.
    pub fn as_change(&self, name: &str) -> Change {
        let mut offer = self.offer.clone();
        offer.labels.extend(self.admin_labels.clone());
        offer
            .labels
            .extend(self.suspicion.as_ref().map(|_| (Offer::SUSPECT_LABEL.into(), "yes".into())));
        let connected = self.presence == Presence::Connected;
        Change::Host { name: name.into(), offer: Arc::new(offer), state: self.state(), connected }
    }

    /// The host's prefetch queue as schedulers see it.
    pub fn prefetch_change(&self, name: &str, jobs: &JobTable) -> Change {
        let first = self.prefetched.values().next().and_then(|&id| Some((id, jobs.attempt(id)?)));
        let queue = first.map(|(id, first)| PrefetchQueue {
            shape: first.shape.clone(),
            count: self.prefetched.len() as u32,
            first: id.job,
            is_revoked: self.is_revoked,
        });
        Change::PrefetchQueue { host: name.into(), queue }
    }

    /// Refuses a second live worker with this host's name, and lets the first one come back.
    pub fn check_duplicate_worker(&self, join: &WorkerJoin) -> Result<(), Fault> {
        let same_folder = self.incarnation.folder == join.incarnation.folder;
        let kind = match self.presence {
            // An overtaken join lacks the attempts that have started since, which would count as lost.
            _ if self.session == join.session && join.sequence < self.join_sequence => {
                return Err(FaultKind::Again.because("a later join of this worker has come first"));
            }
            _ if self.session == join.session => return Ok(()),
            Presence::Connected if !same_folder => FaultKind::Conflict,
            // The worker has restarted, and its old connection has not yet been seen to close.
            Presence::Connected => FaultKind::Again,
            // The host's own worker may be on its way back.
            Presence::Expected if !same_folder => FaultKind::Again,
            _ => return Ok(()),
        };
        Err(kind.because(format!("another worker is running under the name {}", join.name)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_join_that_a_later_one_has_overtaken_is_refused() {
        let join = |session, sequence| WorkerJoin {
            name: "n1".into(),
            session,
            incarnation: Incarnation { folder: 1, boot: 1 },
            offer: Offer::default(),
            attempts: Default::default(),
            draining: false,
            unhealthy: None,
            release: String::new(),
            unadopted: Vec::new(),
            sequence,
        };
        let host = HostRecord { join_sequence: 2, ..HostRecord::unseen(&join(7, 2)) };
        assert_eq!(host.check_duplicate_worker(&join(7, 1)).unwrap_err().kind, FaultKind::Again);
        assert_eq!(host.check_duplicate_worker(&join(7, 3)), Ok(()));
        // A restarted worker counts its joins afresh.
        assert_eq!(host.check_duplicate_worker(&join(8, 1)), Ok(()));
    }
}
