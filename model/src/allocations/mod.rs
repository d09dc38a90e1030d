//! Who holds what, and the hard rules on what may start where.
//!
//! The controller and each scheduler keep their own [`Allocations`] from the same changes. The
//! controller checks every logged decision against its copy, so these rules are part of what a log
//! means. Policy belongs in the scheduler.

mod admission;
mod budgets;
mod guarantees;
mod holdings;
mod host;
mod limits;
mod matching;
mod nearest;

mod shared;
mod trial;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

pub use admission::AdmissionRefusal;
pub use guarantees::Losses;
pub use holdings::{Holder, Sign};
pub use host::{Host, HostId};
pub use limits::Breach;
pub use matching::Mismatch;
pub use shared::{PoolId, PoolUse};
pub use trial::{Allocator, Trial};

use crate::account::{AccountId, AccountTree, Holding, Measure, Spent};
use crate::cluster::{ClusterConf, Preempt, Reservation};
use crate::host::HostState;
use crate::scheduler_interface::{Activity, Allocation, Change};
use crate::shape::Shape;
use crate::{AttemptId, Timestamp};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Allocations {
    pub conf: Arc<ClusterConf>,
    pub inactive_queues: Vec<String>,
    pub reservations: Vec<Reservation>,
    pub hosts: Vec<Host>,
    ids: HashMap<String, HostId>,
    /// The removed hosts. New hosts take over their ids, or provisioned hosts would pile up.
    removed: BTreeSet<HostId>,
    /// The use of each pool of a shared resource.
    pub shared_used: Vec<u64>,
    /// The members of each parallel job that hold its per-job resources from a pool together.
    pool_holders: BTreeMap<(AttemptId, PoolId), BTreeSet<u32>>,
    pub accounts: AccountTree,
    holdings: holdings::Holdings,
    /// What the hosts have that are not gone, and those of them that are open.
    installed: Holding,
    open: Holding,
    guaranteed_measures: BTreeSet<Measure>,
    deepest_accounts_first: Vec<AccountId>,
    /// By the name of each account that has a budget.
    spent: BTreeMap<String, Spent>,
}

impl Allocations {
    pub fn handle(&mut self, change: &Change) {
        match change {
            Change::Conf(conf) => {
                self.conf = conf.clone();
                self.accounts = AccountTree::new(&conf.accounts);
                let has_budget = |name: &String| {
                    self.accounts
                        .id(name.as_str().into())
                        .is_some_and(|id| conf.accounts[id].budget.is_some())
                };
                self.spent.retain(|name, _| has_budget(name));
                self.index_guarantees();
                self.recount_pools();
                self.recount_holdings();
            }
            Change::Spent(all) => {
                let mut has_new_period = false;
                for spent in all {
                    let old = self.spent.insert(spent.account.clone(), spent.clone());
                    has_new_period |= old.is_none_or(|old| old.since != spent.since);
                }
                if has_new_period {
                    self.recount_holdings();
                }
            }
            Change::InactiveQueues(names) => self.inactive_queues.clone_from(names),
            Change::Reservations(all) => self.reservations.clone_from(all),
            Change::Host { name, offer, state, connected } => {
                let id = self.id(name).unwrap_or_else(|| self.add_host(name));
                self.removed.remove(&id);
                self.count_host(id, Sign::Minus);
                let host = &mut self.hosts[id];
                (host.offer, host.state, host.connected) = (offer.clone(), *state, *connected);
                self.count_host(id, Sign::Plus);
            }
            Change::HostRemoved(name) => {
                if let Some(id) = self.id(name) {
                    self.count_host(id, Sign::Minus);
                    (self.hosts[id].state, self.hosts[id].connected) = (HostState::Gone, false);
                    self.count_host(id, Sign::Plus);
                    self.removed.insert(id);
                }
            }
            Change::Allocated(allocation) => {
                if let Some(id) = self.id(&allocation.host) {
                    self.allocate(id, allocation.clone());
                }
            }
            Change::Released { host, attempt } => {
                if let Some(id) = self.id(host) {
                    self.release(id, *attempt);
                }
            }
            Change::PrefetchQueue { host, queue } => {
                if let Some(id) = self.id(host) {
                    self.hosts[id].prefetch.clone_from(queue);
                }
            }
            Change::Demand(_)
            | Change::DemandRemoved(_)
            | Change::Usage { .. }
            | Change::Restarting { .. }
            | Change::ElasticBounds { .. } => {}
        }
    }

    pub fn id(&self, name: &str) -> Option<HostId> {
        self.ids.get(name).copied()
    }

    pub fn host(&self, name: &str) -> Option<&Host> {
        self.id(name).map(|id| &self.hosts[id])
    }

    /// Every allocation, with its host.
    pub fn all(&self) -> impl Iterator<Item = (HostId, &Allocation)> {
        self.hosts
            .iter()
            .enumerate()
            .flat_map(|(id, host)| host.allocations.values().map(move |it| (id, it)))
    }

    fn add_host(&mut self, name: &str) -> HostId {
        let host = Host::idle(name.into(), Arc::default());
        let is_unused = |id: &HostId| {
            self.hosts[*id].allocations.is_empty() && self.hosts[*id].prefetch.is_none()
        };
        let id = match self.removed.iter().copied().find(is_unused) {
            Some(id) => {
                let old = std::mem::replace(&mut self.hosts[id], host);
                self.ids.remove(&*old.name);
                id
            }
            None => {
                self.hosts.push(host);
                self.hosts.len() - 1
            }
        };
        self.ids.insert(name.into(), id);
        id
    }

    pub fn queue_priority(&self, shape: &Shape) -> i32 {
        self.conf.queue(&shape.queue).map_or(0, |queue| queue.priority)
    }

    /// Elastic jobs give up their spare members to any job of higher urgency.
    pub fn urgency(&self, shape: &Shape) -> (i32, i32) {
        (self.queue_priority(shape), shape.priority)
    }

    /// When the first budget's period ends.
    pub fn next_renewal(&self) -> Option<Timestamp> {
        self.spent.values().map(|spent| spent.until).min()
    }

    /// When the allocation will have had the least run time that its queue promises, if it promises one.
    pub fn preemptible_from(&self, allocation: &Allocation) -> Option<Timestamp> {
        Some(allocation.since + self.conf.queue(&allocation.shape.queue)?.preempt_after?.0)
    }

    /// Whether the shape's queue outranks the other's, which can make way in that manner. A parallel job never lends
    /// its CPUs, as it would need them back on all hosts at once.
    pub fn may_preempt(&self, shape: &Shape, how: Preempt, other: &Allocation) -> bool {
        let able = match how {
            Preempt::Suspend => other.activity == Activity::Running && !other.attempt.is_member(),
            Preempt::Requeue => {
                other.shape.may_be_ended()
                    && matches!(other.activity, Activity::Running | Activity::Suspended)
            }
        };
        able && self.queue_priority(&other.shape) < self.queue_priority(shape)
    }

    pub fn is_active(&self, queue: &str) -> bool {
        !self.inactive_queues.iter().any(|inactive| inactive == queue)
    }
}

impl Allocator for Allocations {
    fn allocate(&mut self, id: HostId, allocation: Allocation) -> Option<Allocation> {
        let replaced = self.release(id, allocation.attempt);
        self.add_to_pools(&allocation);
        self.count(id, &allocation, Sign::Plus);
        let host = &mut self.hosts[id];
        host.used.add_allocation(&allocation);
        host.allocations.insert(allocation.attempt, allocation);
        replaced
    }

    fn release(&mut self, id: HostId, attempt: AttemptId) -> Option<Allocation> {
        let host = &mut self.hosts[id];
        let allocation = host.allocations.remove(&attempt)?;
        host.used.remove_allocation(&allocation);
        self.remove_from_pools(&allocation);
        self.count(id, &allocation, Sign::Minus);
        Some(allocation)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_that_come_and_go_do_not_pile_up() {
        let mut allocations = Allocations::default();
        let joined = |name: &str| Change::Host {
            name: name.into(),
            offer: Arc::default(),
            state: HostState::Ok,
            connected: true,
        };
        allocations.handle(&joined("back"));
        allocations.handle(&Change::HostRemoved("back".into()));
        allocations.handle(&joined("back"));
        for name in (0..100).map(|number| format!("n{number}")) {
            allocations.handle(&joined(&name));
            allocations.handle(&Change::HostRemoved(name));
        }
        assert_eq!(allocations.hosts.len(), 2);
        assert_eq!((allocations.id("back"), allocations.id("n98")), (Some(0), None));
    }
}
