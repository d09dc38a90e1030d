//! XCE's placement policy: changes go in, decisions and pending reasons come out. It opens no
//! socket or file, reads no clock and draws no randomness, so the controller, `xce-scheduler` and
//! trace replay all run this one code.
//!
//! Feed a [`Scheduler`] every [`Change`] with [`Scheduler::handle`], then call [`Scheduler::pass`].
//! Before the next pass, feed it the changes that its decisions caused.
//!
//! The cost of a pass depends on what has changed. Waiting jobs are grouped by shape, and a shape
//! that fitted nowhere is tried again only on the hosts that have had something freed since.

mod dense_map;
mod distribution;
mod explain;
mod explain_gang;
pub mod forecast;
mod host_index;
mod pass;
mod rank;
mod reason;
pub mod replay;
mod reservation;
mod shape_classes;
mod stranding;
mod topology;
pub mod usage;

use std::collections::{BTreeMap, BTreeSet};

use xce_model::scheduler_interface::{Allocation, Change, Decision, Demand, ElasticBounds};
use xce_model::{AttemptId, Timestamp};

use host_index::HostIndex;
use pass::Pass;
pub use reason::{PendingDiagnosis, PendingReason, ResourceAmount};
use reservation::JobReservation;
use shape_classes::Classes;
use stranding::Workload;
use usage::Users;
use xce_model::allocations::{Allocations, Allocator, HostId};

#[derive(Default)]
pub struct Scheduler {
    allocations: Allocations,
    index: HostIndex,
    classes: Classes,
    users: Users,
    workload: Workload,
    /// The room that the last pass reserved for blocked jobs.
    reservations: Vec<JobReservation>,
    /// Attempts that have lent their CPUs.
    preempted: BTreeSet<(HostId, AttemptId)>,
    /// The elastic jobs that run.
    elastic_jobs: BTreeMap<AttemptId, ElasticBounds>,
    /// The hosts whose prefetch queues are not empty.
    prefetching_hosts: BTreeSet<HostId>,
    /// The host index's stamp when the last pass began.
    last_pass: u64,
    changed: bool,
}

impl Scheduler {
    pub fn handle(&mut self, change: &Change) {
        self.changed = true;
        match change {
            Change::Demand(demand) => self.classes.set(demand, &self.allocations, &mut self.users),
            Change::DemandRemoved(id) => self.classes.remove(*id),
            Change::Usage { user, usage } => self.users.set(user, usage),
            Change::ElasticBounds { attempt, bounds: None } => {
                self.elastic_jobs.remove(attempt);
            }
            Change::ElasticBounds { attempt, bounds: Some(bounds) } => {
                let old = self.elastic_jobs.insert(*attempt, bounds.clone());
                // The job can now spare a member on any of its hosts, although nothing has been
                // freed there.
                if bounds.surplus > old.map_or(0, |old| old.surplus) {
                    self.classes.reset(&self.allocations);
                }
            }
            Change::Allocated(allocation) => {
                let Some(host) = self.allocations.id(&allocation.host) else { return };
                let old = self.allocate(host, allocation.clone());
                if old.is_none() {
                    self.workload.note(&allocation.grant.resources);
                }
                // A start frees nothing, but a pause or a new limit may let others in.
                if old.is_some_and(|old| {
                    old.activity != allocation.activity || old.shape != allocation.shape
                }) {
                    self.index.refresh(host);
                }
            }
            Change::Released { host, attempt } => {
                let Some(host) = self.allocations.id(host) else { return };
                self.release(host, *attempt);
                self.index.refresh(host);
            }
            Change::Host { name, .. }
            | Change::HostRemoved(name)
            | Change::PrefetchQueue { host: name, .. } => {
                self.allocations.handle(change);
                let Some(host) = self.allocations.id(name) else { return };
                self.index.update(host, &self.allocations.hosts[host]);
                self.index.refresh(host);
                set_member(
                    &mut self.prefetching_hosts,
                    host,
                    self.allocations.hosts[host].prefetch.is_some(),
                );
            }
            Change::Conf(_) | Change::InactiveQueues(_) | Change::Reservations(_) => {
                self.allocations.handle(change);
                self.users.configure(&self.allocations.conf);
                self.reconsider();
            }
        }
    }

    /// Forgets the reservations, and which shapes are known not to fit. Call this when decisions
    /// were refused or not carried out.
    pub fn reconsider(&mut self) {
        self.classes.reset(&self.allocations);
        self.reservations.clear();
        self.changed = true;
    }

    /// Decides what to do about the changes since the last pass.
    pub fn pass(&mut self, now: Timestamp) -> Vec<Decision> {
        match std::mem::take(&mut self.changed) {
            true => Pass::new(self, now).run(),
            false => Vec::new(),
        }
    }

    /// Where all of a new demand would start at once, behind the jobs that already wait, or why it
    /// would not. Call it only after a pass that decided nothing.
    pub fn probe(
        &mut self,
        demand: &Demand,
        now: Timestamp,
    ) -> Result<Vec<(String, u32)>, PendingDiagnosis> {
        Pass::new(self, now).probe(demand)
    }

    /// Where the next pass would start a new demand, if nothing else has changed or waits.
    pub fn place_if_quiet(
        &mut self,
        demand: &Demand,
        now: Timestamp,
    ) -> Option<Vec<(String, u32)>> {
        let has_room = self.index.most_free_cpus() >= demand.shape.request.per_task.cpus;
        if self.is_quiet() && has_room { self.probe(demand, now).ok() } else { None }
    }

    /// Where to start the one element that waits for an attempt which is just ending on `host`, if
    /// nothing else has a claim. On a full cluster it takes that attempt's place.
    pub fn place_dependant(
        &mut self,
        demand: &Demand,
        host: &str,
        now: Timestamp,
    ) -> Option<String> {
        if let Some(mut placements) = self.place_if_quiet(demand, now) {
            return placements.pop().map(|(host, _)| host);
        }
        let is_unclaimed =
            self.is_quiet() && self.preempted.is_empty() && self.elastic_jobs.is_empty();
        let suits =
            self.allocations.could_take(&demand.shape, self.allocations.host(host)?, now).is_some();
        (is_unclaimed && suits).then(|| host.into())
    }

    fn is_quiet(&self) -> bool {
        !self.changed && self.classes.all.is_empty() && self.prefetching_hosts.is_empty()
    }

    pub fn allocations(&self) -> &Allocations {
        &self.allocations
    }
}

impl Allocator for Scheduler {
    fn allocate(&mut self, host: HostId, allocation: Allocation) -> Option<Allocation> {
        let preempted = allocation.activity.is_preempted();
        set_member(&mut self.preempted, (host, allocation.attempt), preempted);
        self.users.charge(&allocation, 1.0);
        let old = self.allocations.allocate(host, allocation);
        if let Some(old) = &old {
            self.users.charge(old, -1.0);
        }
        self.index.update(host, &self.allocations.hosts[host]);
        old
    }

    fn release(&mut self, host: HostId, attempt: AttemptId) -> Option<Allocation> {
        self.preempted.remove(&(host, attempt));
        let old = self.allocations.release(host, attempt);
        if let Some(old) = &old {
            self.users.charge(old, -1.0);
        }
        self.index.update(host, &self.allocations.hosts[host]);
        old
    }
}

fn set_member<T: Ord>(set: &mut BTreeSet<T>, value: T, member: bool) {
    if member {
        set.insert(value);
    } else {
        set.remove(&value);
    }
}
