//! Waiting demands, grouped by shape into *classes*. If the first demand of a class cannot start,
//! no other demand of that class can.

mod limited;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;
use xce_model::Timestamp;
use xce_model::account::{AccountId, Holding};
use xce_model::allocations::Allocations;
use xce_model::scheduler_interface::{Demand, DemandId};
use xce_model::shape::Shape;

pub use limited::{LimitKey, LimitObstacle, LimitReservation};

use crate::dense_map::DenseMap;
use crate::fair_share::{NodeId, ROOT, ShareTree};
use crate::usage::{UserId, Users};

pub type ClassId = usize;

#[derive(Default)]
pub struct Classes {
    pub all: Slab<Class>,
    /// By class. Backfilling reads all of these in every pass, so they are small and lie together.
    pub summaries: Vec<Summary>,
    by_shape: BTreeMap<Arc<Shape>, ClassId>,
    by_demand: DenseMap<DemandId, ClassId>,
    /// For each queue, the part of the tree of fair share that leads to listed classes. Without fair share
    /// they all hang from the root.
    branches: Vec<BTreeMap<NodeId, BTreeSet<Child>>>,
    /// The classes in and below each account that has a guarantee.
    pub by_guarantor: BTreeMap<AccountId, BTreeSet<ClassId>>,
    /// The accounts whose guarantee may cover one of those classes.
    pub unmet_guarantees: BTreeSet<AccountId>,
    limited: BTreeMap<LimitKey, limited::Waiters>,
    /// How many demands are for another queue than their job's first.
    pub further_choices: usize,
    /// The classes of the jobs that a fault has interrupted.
    pub restarts: BTreeSet<ClassId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Child {
    Node(NodeId),
    Class(ClassId),
}

pub struct Class {
    pub shape: Arc<Shape>,
    pub least: Holding,
    pub user: UserId,
    /// The position of the class's queue in the settings, if that queue is active.
    pub queue: Option<usize>,
    /// The class's demands, oldest first. There is always at least one.
    pub waiting: DenseMap<DemandId, WaitingDemand>,
    /// A copy of the first waiting demand, which every pass reads.
    pub head: (DemandId, WaitingDemand),
    /// The limit that keeps the class from starting, on all hosts or on some.
    pub limited: Option<(LimitKey, LimitObstacle)>,
    /// Some of the checked hosts were ruled out only by a limit.
    has_passed_over_room: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Summary {
    /// The shape is known to fit on no host whose stamp is this or lower. See [`crate::host_index`].
    pub checked: u64,
    /// The least that must be free on a host.
    pub mem: u64,
    pub cpus: u32,
    pub gpus: u32,
    /// In microseconds, or the highest number if there is none.
    pub time_limit: u64,
    /// The node from which the class hangs.
    pub parent: u32,
    /// The queue in whose order the class is listed. It is in none while it waits for a limit.
    pub listed_in: Option<u16>,
    /// None of the checked hosts could take the shape even if idle, so the class gets no
    /// reservation and blocks no other.
    pub is_unschedulable: bool,
    /// What the class needs is known only at each host.
    pub has_type: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct WaitingDemand {
    pub count: u32,
    pub submitted_at: Timestamp,
    /// The estimated run time, or `u32::MAX` if it is unknown. An unknown time is treated as a long
    /// one.
    estimate_micros: u32,
}

fn active_queue(allocations: &Allocations, shape: &Shape) -> Option<usize> {
    let position = allocations.conf.queues.iter().position(|queue| queue.name == shape.queue);
    position.filter(|_| allocations.is_active(&shape.queue))
}

impl Class {
    pub fn new(demand: &Demand, allocations: &Allocations, users: &mut Users) -> Self {
        let (head, mut waiting) = ((demand.id, WaitingDemand::of(demand)), DenseMap::default());
        waiting.insert(head.0, head.1);
        Self {
            shape: demand.shape.clone(),
            least: Holding::least_of(&demand.shape),
            user: users.id(&demand.shape.user),
            queue: active_queue(allocations, &demand.shape),
            waiting,
            head,
            limited: None,
            has_passed_over_room: false,
        }
    }

    /// Copies the first waiting demand to `head`. Returns false if no demand is left.
    fn update_head(&mut self) -> bool {
        let Some(first) = self.waiting.iter().next() else { return false };
        self.head = *first;
        true
    }
}

impl Summary {
    fn of(shape: &Shape, parent: NodeId) -> Self {
        let request = &shape.request;
        Self {
            mem: request.per_task.mem.0,
            cpus: request.per_task.cpus,
            gpus: if request.has_unsized_share() {
                1
            } else {
                request.per_task.gpus.0 + request.per_host.gpus.0
            },
            time_limit: shape.time_limit.map_or(u64::MAX, |limit| limit.as_micros() as u64),
            parent: parent as u32,
            has_type: shape.task_type.is_some(),
            ..Self::default()
        }
    }
}

impl WaitingDemand {
    fn of(demand: &Demand) -> Self {
        let estimate_micros = demand
            .run_time_estimate
            .and_then(|run_time_estimate| run_time_estimate.as_micros().try_into().ok())
            .unwrap_or(u32::MAX);
        Self { count: demand.count, submitted_at: demand.submitted_at, estimate_micros }
    }

    pub fn run_time_estimate(&self) -> Duration {
        Duration::from_micros(self.estimate_micros.into())
    }
}

impl Classes {
    pub fn of_shape(&self, shape: &Shape) -> Option<&Class> {
        Some(&self.all[*self.by_shape.get(shape)?])
    }

    pub fn children(&self, queue: usize, node: NodeId) -> impl Iterator<Item = Child> {
        self.branches[queue].get(&node).into_iter().flatten().copied()
    }

    pub fn set(
        &mut self,
        demand: &Demand,
        allocations: &Allocations,
        users: &mut Users,
        shares: &mut ShareTree,
    ) {
        let known = self.by_shape.get(&demand.shape).copied();
        let before = self.by_demand.get(&demand.id).copied();
        let is_kept = before.is_some() && before == known && demand.count > 0;
        if before.is_some() && !is_kept {
            self.remove(demand.id, allocations, shares);
        }
        if demand.count == 0 {
            return;
        }
        let id = known.unwrap_or_else(|| {
            let id = self.all.insert(Class::new(demand, allocations, users));
            self.by_shape.insert(demand.shape.clone(), id);
            self.restarts.extend(demand.shape.former_hosts.as_ref().map(|_| id));
            self.index(id, allocations, shares);
            id
        });
        self.further_choices += usize::from(!is_kept && demand.id.queue_choice() > 0);
        self.by_demand.insert(demand.id, id);
        let (class, entry) = (&mut self.all[id], WaitingDemand::of(demand));
        class.waiting.insert(demand.id, entry);
        if demand.id <= class.head.0 {
            class.head = (demand.id, entry);
        }
    }

    pub fn remove(&mut self, demand: DemandId, allocations: &Allocations, shares: &ShareTree) {
        let Some(id) = self.by_demand.remove(&demand) else { return };
        self.further_choices -= usize::from(demand.queue_choice() > 0);
        self.all[id].waiting.remove(&demand);
        if self.all[id].update_head() {
            return;
        }
        // Others may have been waiting behind this class.
        if let Some((key, _)) = self.all[id].limited {
            self.wake(key, shares);
        }
        self.unlist(id, shares);
        let class = self.all.remove(id);
        self.by_shape.remove(&class.shape);
        self.restarts.remove(&id);
        for account in allocations.accounts_of(&class.shape) {
            if let Some(classes) = self.by_guarantor.get_mut(&account) {
                classes.remove(&id);
            }
        }
    }

    fn index(&mut self, id: ClassId, allocations: &Allocations, shares: &mut ShareTree) {
        let (Class { shape, queue, .. }, conf) = (&self.all[id], &allocations.conf);
        let parent = match queue.is_some_and(|queue| conf.queues[queue].fair_share) {
            true => shares.leaf(allocations, &shape.user, shape.account_in(&allocations.accounts)),
            false => ROOT,
        };
        if self.summaries.len() <= id {
            self.summaries.resize(id + 1, Summary::default());
        }
        self.summaries[id] = Summary::of(shape, parent);
        for account in allocations
            .accounts_of(shape)
            .filter(|&account| !conf.accounts[account].guaranteed.is_empty())
        {
            self.by_guarantor.entry(account).or_default().insert(id);
            self.unmet_guarantees.insert(account);
        }
        self.list(id, shares);
    }

    /// Enters the class in its queue's order.
    fn list(&mut self, id: ClassId, shares: &ShareTree) {
        let Some(queue) = self.all[id].queue else { return };
        self.summaries[id].listed_in = Some(queue as u16);
        let (mut child, mut node) = (Child::Class(id), self.summaries[id].parent as NodeId);
        while self.branches[queue].entry(node).or_default().insert(child) && node != ROOT {
            (child, node) = (Child::Node(node), shares.parent(node));
        }
    }

    fn unlist(&mut self, id: ClassId, shares: &ShareTree) {
        let Some(queue) = self.summaries[id].listed_in.take() else { return };
        let branches = &mut self.branches[usize::from(queue)];
        let (mut child, mut node) = (Child::Class(id), self.summaries[id].parent as NodeId);
        while let Some(children) = branches.get_mut(&node)
            && children.remove(&child)
            && children.is_empty()
            && node != ROOT
        {
            (child, node) = (Child::Node(node), shares.parent(node));
        }
    }

    /// Forgets what the classes were found not to fit.
    pub fn reset(&mut self, shares: &ShareTree) {
        while let Some((&key, _)) = self.limited.first_key_value() {
            self.wake(key, shares);
        }
        for summary in &mut self.summaries {
            (summary.checked, summary.is_unschedulable) = (0, false);
        }
        self.unmet_guarantees.extend(self.by_guarantor.keys());
    }

    /// Follows new settings, under which every queue, account and node may have another position.
    pub fn reindex(&mut self, allocations: &Allocations, shares: &mut ShareTree) {
        self.branches = vec![BTreeMap::new(); allocations.conf.queues.len()];
        (self.by_guarantor, self.unmet_guarantees, self.limited) = Default::default();
        for id in Vec::from_iter(self.all.iter().map(|(id, _)| id)) {
            let class = &mut self.all[id];
            (class.queue, class.limited) = (active_queue(allocations, &class.shape), None);
            self.index(id, allocations, shares);
        }
    }
}
