//! The stored parts of the state, as of one log entry.

use serde::{Deserialize, Serialize};
use xce_model::Timestamp;
use xce_model::cluster::Candidate;
use xce_model::scheduler_interface::Change;

use super::cluster::Cluster;
use super::hosts::Hosts;
use super::jobs::JobTable;
use super::user_records::Accounts;

/// When a cluster is founded anew, this many event numbers are skipped for each skipped job id.
const EVENTS_PER_ID: u64 = 10;

/// A copy of the stored state. The large maps share their nodes with the live state, so taking a
/// snapshot is cheap.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// The latest time that any record carried.
    pub now: Timestamp,
    pub last_event: u64,
    pub cluster: Cluster,
    pub hosts: Hosts,
    pub accounts: Accounts,
    pub jobs: JobTable,
}

impl Snapshot {
    /// The state that every founder of a cluster starts from. The founders' ids count from 1.
    pub fn founded_by(founders: impl IntoIterator<Item = Candidate>, level: u16) -> Self {
        Self { cluster: Cluster::founded_by(founders, level), ..Self::default() }
    }

    /// Makes one member the whole cluster. The cluster that it replaces may have gone further than
    /// this state knows, so job ids and event numbers skip ahead.
    pub fn refound(&mut self, survivor: u64, skipped_ids: u64, now: Timestamp) {
        self.cluster.refound(survivor, now);
        self.jobs.skip_ids(skipped_ids);
        self.last_event += skipped_ids * EVENTS_PER_ID;
    }

    /// The changes that bring a new scheduler up to date.
    pub fn all_changes(&self) -> impl Iterator<Item = Change> {
        let live = self.jobs.by_id().values().filter(|job| job.ended_at.is_none());
        let demands = live.flat_map(|job| {
            job.demand_ids().filter_map(|id| self.accounts.demand(job, id.variant))
        });
        self.changes_but_demands().into_iter().chain(demands.map(Change::Demand))
    }

    pub(super) fn changes_but_demands(&self) -> Vec<Change> {
        let mut changes = Vec::from(self.cluster.changes());
        let spent = self.accounts.spent(&self.cluster.conf().accounts, self.now);
        changes.extend((!spent.is_empty()).then_some(Change::Spent(spent)));
        for (name, host) in self.hosts.by_name() {
            changes.extend([host.as_change(name), host.prefetch_change(name, &self.jobs)]);
        }
        let attempts = self.jobs.by_id().values().flat_map(|job| job.attempts());
        for (whole, attempt) in attempts.filter(|(_, attempt)| !attempt.is_prefetched()) {
            let allocations = attempt.members.iter().map(|it| attempt.allocation(whole, it));
            changes.extend(allocations.map(Change::Allocated));
            if let claim @ Some(_) = attempt.restart_claim() {
                changes.push(Change::Restarting { attempt: whole, claim });
            }
            if let Some(bounds) = attempt.elastic_bounds() {
                changes.push(Change::ElasticBounds { attempt: whole, bounds: Some(bounds) });
            }
        }
        changes.extend(self.accounts.usage_changes());
        changes
    }
}
