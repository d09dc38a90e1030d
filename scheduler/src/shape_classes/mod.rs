//! Waiting demands, grouped by shape into *classes*. If the first demand of a class cannot start,
//! no other demand of that class can.

mod families;
mod limited;
mod tree;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;
use xce_model::Timestamp;
use xce_model::account::{AccountId, Holding};
use xce_model::allocations::Allocations;
use xce_model::scheduler_interface::{Demand, DemandId};
use xce_model::shape::Shape;

pub use families::{Child, Family, FamilyId};
pub use limited::{LimitKey, LimitObstacle, LimitReservation};
pub use tree::{Bounds, Content, Needs, Subtree};

use crate::dense_map::DenseMap;
use crate::fair_share::ShareTree;
use crate::rank::Rank;
use crate::usage::{UserId, Users};

pub type ClassId = usize;

#[derive(Default)]
pub struct Classes {
    pub all: Slab<Class>,
    by_shape: BTreeMap<Arc<Shape>, ClassId>,
    by_demand: DenseMap<DemandId, ClassId>,
    pub families: Slab<Family>,
    by_family_shape: BTreeMap<Arc<Shape>, FamilyId>,
    /// By queue.
    branches: Vec<families::Branches>,
    unschedulable: BTreeSet<ClassId>,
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
    /// No host could take the shape even if idle, so the class gets no reservation and blocks no other.
    pub is_unschedulable: bool,
    /// A class has a family if its queue is active.
    pub family: Option<FamilyId>,
    /// The class is in its family's tree. It is not while it is unschedulable or waits for a limit.
    pub is_listed: bool,
    pub key: tree::Key,
    pub fixed_rank: Rank,
    /// What the class's own turns have found. [`Classes::checked`] adds what its family knows.
    pub checked: u64,
    follows_family: bool,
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
            is_unschedulable: false,
            family: None,
            is_listed: false,
            key: tree::Key::default(),
            fixed_rank: Rank::of_branch(0.0, demand.id),
            checked: 0,
            follows_family: false,
        }
    }

    /// Copies the first waiting demand to `head`. Returns false if no demand is left.
    fn update_head(&mut self) -> bool {
        let Some(first) = self.waiting.iter().next() else { return false };
        self.head = *first;
        true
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
        if demand.id <= class.head.0
            && std::mem::replace(&mut class.head, (demand.id, entry)).0 != demand.id
        {
            self.update_bounds(id);
        }
    }

    pub fn remove(&mut self, demand: DemandId, allocations: &Allocations, shares: &ShareTree) {
        let Some(id) = self.by_demand.remove(&demand) else { return };
        self.further_choices -= usize::from(demand.queue_choice() > 0);
        self.all[id].waiting.remove(&demand);
        if self.all[id].head.0 != demand {
            return;
        }
        if self.all[id].update_head() {
            return self.update_bounds(id);
        }
        // Others may have been waiting behind this class.
        if let Some((key, _)) = self.all[id].limited {
            self.wake(key, shares);
        }
        self.leave_family(id, shares);
        let class = self.all.remove(id);
        self.unschedulable.remove(&id);
        self.by_shape.remove(&class.shape);
        self.restarts.remove(&id);
        for account in allocations.accounts_of(&class.shape) {
            if let Some(classes) = self.by_guarantor.get_mut(&account) {
                classes.remove(&id);
            }
        }
    }

    fn index(&mut self, id: ClassId, allocations: &Allocations, shares: &mut ShareTree) {
        let (class, conf) = (&mut self.all[id], &allocations.conf);
        let shape = &class.shape;
        class.key = Needs::of(shape).key(id);
        if let Some(queue) = class.queue {
            class.fixed_rank = Rank::fixed(&conf.queues[queue], shape, class.head.0);
        }
        for account in allocations
            .accounts_of(shape)
            .filter(|&account| !conf.accounts[account].guaranteed.is_empty())
        {
            self.by_guarantor.entry(account).or_default().insert(id);
            self.unmet_guarantees.insert(account);
        }
        self.join_family(id, allocations, shares);
        self.list(id, shares);
    }

    /// Takes a class that no host could take out of its queue's order.
    pub fn set_unschedulable(&mut self, id: ClassId, shares: &ShareTree) {
        self.unlist(id, shares);
        self.all[id].is_unschedulable = true;
        self.unschedulable.insert(id);
    }

    /// Lists again those unschedulable classes for whose shapes there `is_hope`.
    pub fn review_unschedulable(&mut self, is_hope: impl Fn(&Shape) -> bool, shares: &ShareTree) {
        for id in
            Vec::from_iter(self.unschedulable.extract_if(.., |&id| is_hope(&self.all[id].shape)))
        {
            self.all[id].is_unschedulable = false;
            self.list(id, shares);
        }
    }

    /// Forgets what the classes were found not to fit.
    pub fn reset(&mut self, shares: &ShareTree) {
        while let Some((&key, _)) = self.limited.first_key_value() {
            self.wake(key, shares);
        }
        self.review_unschedulable(|_| true, shares);
        for (_, class) in &mut self.all {
            class.checked = 0;
        }
        for (_, family) in &mut self.families {
            family.checked = 0;
        }
        self.unmet_guarantees.extend(self.by_guarantor.keys());
    }

    /// Follows new settings, under which every queue, account and node may have another position.
    pub fn reindex(&mut self, allocations: &Allocations, shares: &mut ShareTree) {
        self.branches = vec![BTreeMap::new(); allocations.conf.queues.len()];
        (self.by_guarantor, self.unmet_guarantees, self.limited) = Default::default();
        (self.families, self.by_family_shape, self.unschedulable) = Default::default();
        for id in Vec::from_iter(self.all.iter().map(|(id, _)| id)) {
            let class = &mut self.all[id];
            (class.queue, class.limited) = (active_queue(allocations, &class.shape), None);
            (class.family, class.is_listed, class.is_unschedulable) = (None, false, false);
            self.index(id, allocations, shares);
        }
    }
}
