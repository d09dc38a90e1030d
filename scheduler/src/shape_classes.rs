//! Waiting demands, grouped by shape into *classes*. If the first demand of a class cannot start,
//! no other demand of that class can.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;
use xce_model::Timestamp;
use xce_model::scheduler_interface::{Demand, DemandId};
use xce_model::shape::Shape;

use crate::dense_map::DenseMap;
use crate::usage::{UserId, Users};
use xce_model::allocations::Allocations;

pub type ClassId = usize;

#[derive(Default)]
pub struct Classes {
    pub all: Slab<Class>,
    by_shape: BTreeMap<Arc<Shape>, ClassId>,
    by_demand: DenseMap<DemandId, ClassId>,
}

pub struct Class {
    pub shape: Arc<Shape>,
    pub user: UserId,
    /// The position of the class's queue in the settings, if that queue is active.
    pub queue: Option<usize>,
    /// The class's demands, oldest first. There is always at least one.
    pub waiting: DenseMap<DemandId, WaitingDemand>,
    /// A copy of the first waiting demand, which every pass reads.
    pub head: (DemandId, WaitingDemand),
    /// The shape is known to fit on no host whose stamp is this or lower. See
    /// [`crate::host_index`].
    pub checked: u64,
    /// None of the checked hosts could take the shape even if idle, so the class gets no
    /// reservation and blocks no other.
    pub is_unschedulable: bool,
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
            user: users.id(&demand.shape.user),
            queue: active_queue(allocations, &demand.shape),
            waiting,
            head,
            checked: 0,
            is_unschedulable: false,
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
    pub fn set(&mut self, demand: &Demand, allocations: &Allocations, users: &mut Users) {
        let known = self.by_shape.get(&demand.shape).copied();
        let before = self.by_demand.get(&demand.id).copied();
        if before.is_some() && (before != known || demand.count == 0) {
            self.remove(demand.id);
        }
        if demand.count == 0 {
            return;
        }
        let id = known.unwrap_or_else(|| {
            let id = self.all.insert(Class::new(demand, allocations, users));
            self.by_shape.insert(demand.shape.clone(), id);
            id
        });
        self.by_demand.insert(demand.id, id);
        let (class, entry) = (&mut self.all[id], WaitingDemand::of(demand));
        class.waiting.insert(demand.id, entry);
        if demand.id <= class.head.0 {
            class.head = (demand.id, entry);
        }
    }

    pub fn remove(&mut self, demand: DemandId) {
        let Some(id) = self.by_demand.remove(&demand) else { return };
        self.all[id].waiting.remove(&demand);
        if !self.all[id].update_head() {
            self.by_shape.remove(&self.all.remove(id).shape);
        }
    }

    pub fn reset(&mut self, allocations: &Allocations) {
        for (_, class) in &mut self.all {
            (class.checked, class.is_unschedulable) = (0, false);
            class.queue = active_queue(allocations, &class.shape);
        }
    }
}
