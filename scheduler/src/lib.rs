//! XCE's placement policy: changes go in, decisions and pending reasons come out. It opens no
//! socket or file, reads no clock and draws no randomness, so the controller, `xce-scheduler` and
//! trace replay all run this one code.
//!
//! Feed a [`Scheduler`] every [`Change`] with [`Scheduler::handle`], then call [`Scheduler::pass`].
//! Before the next pass, feed it the changes that its decisions caused.
//!
//! The cost of a pass depends on what has changed. Waiting jobs are grouped by shape, and a shape
//! that fitted nowhere is tried again only on the hosts that have had something freed since. An index
//! of the shapes finds those that may fit there.

mod dense_map;
mod distribution;
mod explain;
mod explain_gang;
mod fair_share;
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
mod unschedulable;
pub mod usage;

use std::collections::{BTreeMap, BTreeSet};

use xce_model::scheduler_interface::{
    Allocation, Change, Decision, Demand, ElasticBounds, RestartClaim,
};
use xce_model::{AttemptId, Timestamp};

use fair_share::ShareTree;
use host_index::HostIndex;
use pass::Pass;
pub use reason::{PendingDiagnosis, PendingReason, ResourceAmount};
use reservation::{Reservations, latest_end};
use shape_classes::{Classes, LimitKey, LimitReservation};
use stranding::Workload;
pub use unschedulable::unschedulable_reason;
use usage::Users;
use xce_model::account::{AccountId, AccountInfo};
use xce_model::allocations::{Allocations, Allocator, Holder, HostId};
use xce_model::shape::Shape;

#[derive(Default)]
pub struct Scheduler {
    allocations: Allocations,
    index: HostIndex,
    classes: Classes,
    users: Users,
    shares: ShareTree,
    workload: Workload,
    /// The room that the last pass reserved for blocked jobs.
    reservations: Reservations,
    /// Attempts that have lent their CPUs.
    preempted: BTreeSet<(HostId, AttemptId)>,
    /// The elastic jobs that run.
    elastic_jobs: BTreeMap<AttemptId, ElasticBounds>,
    /// The parallel jobs that are ending after a fault.
    restarting: BTreeMap<AttemptId, RestartClaim>,
    /// The hosts whose prefetch queues are not empty.
    prefetching_hosts: BTreeSet<HostId>,
    /// The hosts that have joined or changed since the last pass.
    changed_hosts: BTreeSet<HostId>,
    /// The host index's stamp when the last pass began.
    last_pass: u64,
    changed: bool,
    /// When a pass is due even if nothing changes.
    wakeup: Option<Timestamp>,
    /// When each allocation that is promised a least run time will have had it.
    least_runs: BTreeSet<(Timestamp, HostId, AttemptId)>,
    /// The time from which a guarantee may search all hosts for borrowers again.
    next_full_search: Timestamp,
    /// The shared resources that the last pass kept for guarantees.
    withheld: Vec<LimitReservation>,
    /// The limits that were reached in the last pass by counting jobs which had yet to start.
    limits_to_recheck: Vec<LimitKey>,
}

impl Scheduler {
    pub fn handle(&mut self, change: &Change) {
        self.changed = true;
        match change {
            Change::Demand(demand) => {
                self.classes.set(demand, &self.allocations, &mut self.users, &mut self.shares)
            }
            Change::DemandRemoved(id) => self.classes.remove(*id, &self.allocations, &self.shares),
            Change::Usage { user, usage } => {
                let old = self.users.set(user, usage);
                self.shares.count_past(&self.allocations, (user, &old), -1.0);
                self.shares.count_past(&self.allocations, (user, usage), 1.0);
            }
            Change::Spent(all) => {
                self.allocations.handle(change);
                for account in all
                    .iter()
                    .filter_map(|spent| self.allocations.accounts.id(spent.account.as_str().into()))
                {
                    self.classes.wake(LimitKey::new(Holder::Budget(account), 0), &self.shares);
                }
            }
            Change::ElasticBounds { attempt, bounds: None } => {
                self.elastic_jobs.remove(attempt);
            }
            Change::ElasticBounds { attempt, bounds: Some(bounds) } => {
                let old = self.elastic_jobs.insert(*attempt, bounds.clone());
                // The job can now spare a member on any of its hosts, although nothing has been
                // freed there.
                if bounds.surplus > old.map_or(0, |old| old.surplus) {
                    self.classes.reset(&self.shares);
                }
            }
            Change::Restarting { attempt, claim: None } => {
                self.restarting.remove(attempt);
            }
            Change::Restarting { attempt, claim: Some(claim) } => {
                self.restarting.insert(*attempt, claim.clone());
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
                    self.handle_release(host, &allocation.shape);
                }
            }
            Change::Released { host, attempt } => {
                let Some(host) = self.allocations.id(host) else { return };
                match self.release(host, *attempt) {
                    Some(old) => self.handle_release(host, &old.shape),
                    None => self.index.refresh(host),
                }
            }
            Change::Host { name, .. }
            | Change::HostRemoved(name)
            | Change::PrefetchQueue { host: name, .. } => {
                self.allocations.handle(change);
                let Some(host) = self.allocations.id(name) else { return };
                self.index.update(host, &self.allocations.hosts[host]);
                self.index.refresh(host);
                if matches!(change, Change::Host { .. }) {
                    self.changed_hosts.insert(host);
                    self.classes.wake(LimitKey::new(Holder::Unguaranteed, 0), &self.shares);
                }
                set_member(
                    &mut self.prefetching_hosts,
                    host,
                    self.allocations.hosts[host].prefetch.is_some(),
                );
            }
            Change::Conf(_) | Change::InactiveQueues(_) | Change::Reservations(_) => {
                self.allocations.handle(change);
                if let Change::Conf(_) = change {
                    self.shares = ShareTree::new(&self.allocations, &self.users);
                    let ends = self.allocations.all().filter_map(|(host, it)| {
                        Some((self.allocations.preemptible_from(it)?, host, it.attempt))
                    });
                    self.least_runs = ends.collect();
                }
                self.classes.reindex(&self.allocations, &mut self.shares);
                self.reconsider();
            }
        }
    }

    /// A job of this shape holds less on the host than it did, or holds it in another way.
    fn handle_release(&mut self, host: HostId, shape: &Shape) {
        self.index.refresh(host);
        if self.allocations.has_limits() {
            let user = self.users.id(&shape.user);
            self.classes.handle_release(&self.allocations, (shape, user), &self.shares);
        }
    }

    /// Forgets the reservations, and which shapes are known not to fit. Call this when decisions
    /// were refused or not carried out.
    pub fn reconsider(&mut self) {
        self.classes.reset(&self.shares);
        self.reservations = Reservations::default();
        self.changed = true;
    }

    /// Decides what to do about the changes since the last pass.
    pub fn pass(&mut self, now: Timestamp) -> Vec<Decision> {
        let is_due = self.wakeup().is_some_and(|time| time <= now);
        if !std::mem::take(&mut self.changed) && !is_due {
            return Vec::new();
        }
        self.wakeup = None;
        while let Some(&(time, host, _)) = self.least_runs.first()
            && time <= now
        {
            self.least_runs.pop_first();
            self.index.refresh(host);
        }
        for key in std::mem::take(&mut self.limits_to_recheck) {
            self.classes.wake(key, &self.shares);
        }
        let changed = std::mem::take(&mut self.changed_hosts);
        if !changed.is_empty() {
            let allocations = &self.allocations;
            let is_hope = |shape: &Shape| {
                changed
                    .iter()
                    .any(|&id| allocations.could_take(shape, &allocations.hosts[id], now).is_some())
            };
            self.classes.review_unschedulable(is_hope, &self.shares);
        }
        Pass::new(self, now).run()
    }

    /// When time alone will give a pass something to decide.
    pub fn wakeup(&self) -> Option<Timestamp> {
        self.wakeup.into_iter().chain(self.least_runs.first().map(|(time, ..)| *time)).min()
    }

    fn wake_at(&mut self, time: Timestamp) {
        self.wakeup = Some(self.wakeup.map_or(time, |earlier| earlier.min(time)));
    }

    /// The accounts, each before those below it.
    pub fn accounts(&self, now: Timestamp) -> Vec<AccountInfo> {
        let (allocations, confs) = (&self.allocations, &self.allocations.conf.accounts);
        let standings = self.shares.standings(confs.len(), now);
        let mut paths = Vec::from_iter(
            (0..confs.len()).map(|id| Vec::from_iter(allocations.accounts.path(Some(id)))),
        );
        paths.sort_by(|one, other| one.iter().rev().cmp(other.iter().rev()));
        let row = |path: Vec<AccountId>| AccountInfo {
            conf: confs[path[0]].clone(),
            depth: path.len() as u32 - 1,
            held: allocations.held_by_account(path[0]).amounts(),
            budget_left: allocations.budget_left(path[0], now),
            standing: standings[path[0]],
        };
        paths.into_iter().map(row).collect()
    }

    /// Where all of a new demand would start at once, behind the jobs that already wait, or why it
    /// would not. Call it only after a pass that decided nothing.
    pub fn probe(
        &mut self,
        demand: &Demand,
        now: Timestamp,
    ) -> Result<Vec<(String, u32)>, Box<PendingDiagnosis>> {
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

    fn least_run(
        &self,
        host: HostId,
        allocation: &Allocation,
    ) -> Option<(Timestamp, HostId, AttemptId)> {
        Some((self.allocations.preemptible_from(allocation)?, host, allocation.attempt))
    }

    fn is_quiet(&self) -> bool {
        !self.changed
            && self.classes.all.is_empty()
            && self.restarting.is_empty()
            && self.prefetching_hosts.is_empty()
    }

    pub fn allocations(&self) -> &Allocations {
        &self.allocations
    }
}

impl Allocator for Scheduler {
    fn allocate(&mut self, host: HostId, allocation: Allocation) -> Option<Allocation> {
        let preempted = allocation.activity.is_preempted();
        set_member(&mut self.preempted, (host, allocation.attempt), preempted);
        self.shares.allocate(&self.allocations, host, &allocation);
        let least_run = self.least_run(host, &allocation);
        let end = latest_end(&allocation);
        let old = self.allocations.allocate(host, allocation);
        let earlier = old.as_ref().and_then(|old| self.least_run(host, old));
        // An end that has passed must not come back with every trial.
        if least_run != earlier {
            if let Some(earlier) = earlier {
                self.least_runs.remove(&earlier);
            }
            self.least_runs.extend(least_run);
        }
        self.index.reallocate(
            host,
            &self.allocations.hosts[host],
            old.as_ref().map(latest_end),
            Some(end),
        );
        old
    }

    fn release(&mut self, host: HostId, attempt: AttemptId) -> Option<Allocation> {
        self.preempted.remove(&(host, attempt));
        let old = self.allocations.release(host, attempt);
        self.shares.release(attempt);
        if let Some(least_run) = old.as_ref().and_then(|old| self.least_run(host, old)) {
            self.least_runs.remove(&least_run);
        }
        self.index.reallocate(
            host,
            &self.allocations.hosts[host],
            old.as_ref().map(latest_end),
            None,
        );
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
