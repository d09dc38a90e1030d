//! Read-only access to the state, and the rows that queries show.

use std::sync::Arc;

use xce_model::allocations::Allocations;
use xce_model::cluster::{ClusterConf, QueueInfo, ResourceInfo};
use xce_model::host::HostInfo;
use xce_model::job::{Reason, Roster, RosterEntry};
use xce_model::{AttemptId, JobId, Timestamp};
use xce_protocol::codec::level::FIRST_LEVEL;

use super::State;
use crate::state::cluster::Cluster;
use crate::state::hosts::{HostRecord, Hosts, Presence};
use crate::state::jobs::{Attempt, Job, Jobs, Member};
use crate::state::user_records::Accounts;

/// The most holders that the row of a shared resource lists.
const HOLDERS_LISTED: usize = 16;

impl State {
    /// The latest time that any record carried.
    pub fn now(&self) -> Timestamp {
        self.out.now
    }

    pub fn last_event(&self) -> u64 {
        self.out.last_event()
    }

    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    pub fn conf(&self) -> &Arc<ClusterConf> {
        self.cluster.conf()
    }

    pub fn hosts(&self) -> &Hosts {
        &self.hosts
    }

    pub fn accounts(&self) -> &Accounts {
        &self.accounts
    }

    pub fn jobs(&self) -> &Jobs {
        &self.jobs
    }

    pub fn job(&self, id: JobId) -> Option<&Arc<Job>> {
        self.jobs.get(id)
    }

    pub fn allocations(&self) -> &Allocations {
        &self.out.allocations
    }

    /// When a [`crate::state::Command::Tick`] will next have something to do.
    pub fn next_tick(&self) -> Option<Timestamp> {
        self.cluster
            .settings
            .next_reservation_end()
            .into_iter()
            .chain(self.jobs.next_wakeup())
            .chain(self.allocations().next_renewal())
            .min()
    }

    /// Everything that the host's worker should have: running members, then its prefetch queue.
    pub fn members_on(&self, name: &str) -> Vec<AttemptId> {
        let running =
            self.allocations().host(name).into_iter().flat_map(|it| it.allocations.keys());
        let prefetched = self.hosts.get(name).into_iter().flat_map(|it| it.prefetched.values());
        running.chain(prefetched).copied().collect()
    }

    /// The members of a running attempt.
    pub fn roster(&self, attempt: &Attempt) -> Arc<Roster> {
        match &attempt.gang {
            Some(gang) => gang.roster.clone(),
            None => Arc::new(Roster { generation: 0, members: self.roster_entries(attempt) }),
        }
    }

    pub(super) fn roster_entries(&self, attempt: &Attempt) -> Vec<RosterEntry> {
        let is_new = |host| self.hosts.get(host).is_some_and(|it| it.offer.level > FIRST_LEVEL);
        let all_read_cpus = attempt.members.iter().all(|member| is_new(&member.host));
        let entry = |Member { id, host, tasks, grant, .. }: &Member| {
            let labels = self.allocations().host(host).map(|it| &it.offer.labels);
            let address = labels.and_then(|it| it.get(RosterEntry::ADDRESS_LABEL)).unwrap_or(host);
            RosterEntry {
                id: *id,
                host: host.clone(),
                address: address.clone(),
                slots: *tasks,
                cpus: if all_read_cpus { grant.resources.cpus } else { 0 },
            }
        };
        attempt.staying().map(entry).collect()
    }

    /// Why nothing is heard of an element that has been placed, if one of its hosts is silent.
    pub fn silence_of(&self, job: &Job, index: u32) -> Option<Reason> {
        let attempt = job.attempt(index)?;
        attempt.members.iter().find_map(|member| {
            let host = self.hosts.get(&member.host).filter(|it| it.presence == Presence::Silent)?;
            let silence = host.describe_silence(&self.conf().timing, attempt.shape.host_lost_after);
            Some(Reason::new("host_silent", format!("is on {}, which {silence}", member.host)))
        })
    }

    pub fn queue_rows(&self) -> Vec<QueueInfo> {
        self.cluster.settings.queue_rows(&self.jobs)
    }

    pub fn host_row(&self, name: &str, host: &HostRecord) -> Option<HostInfo> {
        let allocated = self.allocations().host(name)?;
        let used = &allocated.used.resources;
        let reservations = self.cluster.settings.reservations().iter();
        let reservations = reservations.filter(|it| self.conf().lists_host(&it.hosts, name));
        Some(HostInfo {
            name: name.into(),
            state: host.state(),
            reason: host.reason().or_else(|| {
                (host.presence == Presence::Silent)
                    .then(|| host.describe_silence(&self.conf().timing, None))
            }),
            since: host.since,
            offer: (*allocated.offer).clone(),
            cpus_used: used.cpus,
            mem_used: used.mem,
            disk_used: used.disk,
            gpus_used: used.gpus,
            resources_used: used.named.iter().cloned().collect(),
            jobs: allocated.allocations.len() as u32,
            version: host.release.clone(),
            reservations: reservations.map(|it| it.name.clone()).collect(),
            gpu_statuses: allocated
                .offer
                .gpus
                .iter()
                .map(|gpu| allocated.gpu_status(&gpu.id))
                .collect(),
        })
    }

    pub fn resource_rows(&self) -> Vec<ResourceInfo> {
        let allocations = self.allocations();
        let pools = self.conf().resources.iter().zip(&allocations.shared_used).enumerate();
        let rows = pools.map(|(pool, (conf, &used))| ResourceInfo {
            conf: conf.clone(),
            used,
            holders: allocations.holders(pool, HOLDERS_LISTED),
        });
        rows.collect()
    }
}
