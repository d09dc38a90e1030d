//! Waiting demands, grouped by shape. If the first of a class cannot start, none of it can.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;
use xce_protocol::Timestamp;
use xce_protocol::schedule::{Demand, DemandId, Shape};

use crate::books::Books;
use crate::usage::{UserId, Users};

pub type ClassId = usize;

#[derive(Default)]
pub struct Classes {
    pub all: Slab<Class>,
    by_shape: BTreeMap<Arc<Shape>, ClassId>,
    by_demand: BTreeMap<DemandId, ClassId>,
}

pub struct Class {
    pub shape: Arc<Shape>,
    pub user: UserId,
    /// The position of its queue in the settings, if that queue is active.
    pub queue: Option<usize>,
    /// Oldest first, and never empty.
    pub waiting: BTreeMap<DemandId, Entry>,
    /// A copy of the first of those, which every pass reads.
    pub head: (DemandId, Entry),
    /// It fits on no host whose stamp is this or lower.
    pub checked: u64,
    /// None of those hosts could take it even if it were idle, so it stands in nobody's way.
    pub hopeless: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct Entry {
    pub count: u32,
    pub submitted_at: Timestamp,
    pub pace: Option<Duration>,
}

fn active_queue(books: &Books, shape: &Shape) -> Option<usize> {
    let position = books.conf.queues.iter().position(|queue| queue.name == shape.queue);
    position.filter(|_| books.is_active(&shape.queue))
}

impl Class {
    pub fn new(demand: &Demand, books: &Books, users: &mut Users) -> Self {
        let head = (demand.id, Entry::of(demand));
        Self {
            shape: demand.shape.clone(),
            user: users.id(&demand.shape.user),
            queue: active_queue(books, &demand.shape),
            waiting: BTreeMap::from([head]),
            head,
            checked: 0,
            hopeless: false,
        }
    }

    /// Returns false if there is no head any more.
    fn update_head(&mut self) -> bool {
        self.waiting.first_key_value().map(|(id, entry)| self.head = (*id, *entry)).is_some()
    }
}

impl Entry {
    fn of(demand: &Demand) -> Self {
        Self { count: demand.count, submitted_at: demand.submitted_at, pace: demand.pace }
    }
}

impl Classes {
    pub fn set(&mut self, demand: &Demand, books: &Books, users: &mut Users) {
        let known = self.by_shape.get(&demand.shape).copied();
        if self.by_demand.get(&demand.id).copied() != known || demand.count == 0 {
            self.remove(demand.id);
        }
        if demand.count == 0 {
            return;
        }
        let id = known.unwrap_or_else(|| {
            let id = self.all.insert(Class::new(demand, books, users));
            self.by_shape.insert(demand.shape.clone(), id);
            id
        });
        self.by_demand.insert(demand.id, id);
        self.all[id].waiting.insert(demand.id, Entry::of(demand));
        self.all[id].update_head();
    }

    pub fn remove(&mut self, demand: DemandId) {
        let Some(id) = self.by_demand.remove(&demand) else { return };
        self.all[id].waiting.remove(&demand);
        if !self.all[id].update_head() {
            self.by_shape.remove(&self.all.remove(id).shape);
        }
    }

    pub fn reset(&mut self, books: &Books) {
        for (_, class) in &mut self.all {
            (class.checked, class.hopeless) = (0, false);
            class.queue = active_queue(books, &class.shape);
        }
    }
}
