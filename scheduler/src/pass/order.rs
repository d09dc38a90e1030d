//! Whose turn it is: a merge of the classes in each queue, and then of the queues.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use xce_model::cluster::Policy;

use super::{Head, Pass};
use crate::rank::{Rank, Ranking};
use crate::shape_classes::ClassId;

/// The chance of a class's first remaining element to start.
#[derive(Clone, Copy)]
pub struct Turn {
    pub class: ClassId,
    /// The position of the class's queue in the settings.
    pub queue: usize,
    pub head: Head,
}

pub struct WaitingOrder {
    queues: Vec<QueueOrder>,
    /// What is left of each class's current demand, once the class has been put back in this pass.
    heads: Vec<Option<Head>>,
}

#[derive(Default)]
struct QueueOrder {
    heap: BinaryHeap<Reverse<(Rank, ClassId)>>,
    backfilling: bool,
}

impl Pass<'_> {
    fn rank(&self, queue: usize, class: ClassId, head: Head, backfilling: bool) -> Rank {
        let scheduler = &*self.scheduler;
        let (queue, users) = (&scheduler.allocations.conf.queues[queue], &scheduler.users);
        Ranking { queue, users, shares: &self.shares, now: self.now, backfilling }
            .rank(&scheduler.classes.all[class], head)
    }
}

impl WaitingOrder {
    pub fn new(pass: &Pass) -> Self {
        let scheduler = &*pass.scheduler;
        let mut ranked = vec![Vec::new(); scheduler.allocations.conf.queues.len()];
        for (id, class) in &scheduler.classes.all {
            if let Some(queue) = class.queue {
                ranked[queue].push(Reverse((pass.rank(queue, id, class.head, false), id)));
            }
        }
        let queues =
            ranked.into_iter().map(|ranked| QueueOrder { heap: ranked.into(), backfilling: false });
        Self { queues: queues.collect(), heads: Vec::new() }
    }

    fn head(&self, pass: &Pass, class: ClassId) -> Head {
        self.heads.get(class).copied().flatten().unwrap_or(pass.scheduler.classes.all[class].head)
    }

    /// Queues of equal priority are merged by the priority and age of their first jobs.
    pub fn next(&mut self, pass: &Pass) -> Option<Turn> {
        let confs = &pass.scheduler.allocations.conf.queues;
        loop {
            let firsts = self.queues.iter().enumerate().filter_map(|(queue, order)| {
                let Reverse((rank, _)) = order.heap.peek()?;
                Some((Reverse(confs[queue].priority), rank.priority, rank.demand, queue))
            });
            let (.., queue) = firsts.min()?;
            let Reverse((rank, class)) = self.queues[queue].heap.pop()?;
            let turn = Turn { class, queue, head: self.head(pass, class) };
            // The class's user may have started other jobs since the class was ranked.
            let backfilling = self.queues[queue].backfilling;
            if !confs[queue].fair_share || rank == pass.rank(queue, class, turn.head, backfilling) {
                return Some(turn);
            }
            self.put_back(pass, turn);
        }
    }

    /// Puts a class back in its queue's order, with its next demand if this one is used up.
    pub fn put_back(&mut self, pass: &Pass, Turn { class, queue, head }: Turn) {
        let next = || pass.scheduler.classes.all[class].waiting.after(head.0).next().copied();
        let remaining = Some(head).filter(|(_, entry)| entry.count > 0);
        let Some(head) = remaining.or_else(next) else {
            return;
        };
        if self.heads.len() <= class {
            self.heads.resize(class + 1, None);
        }
        self.heads[class] = Some(head);
        let order = &mut self.queues[queue];
        order.heap.push(Reverse((pass.rank(queue, class, head, order.backfilling), class)));
    }

    pub fn is_backfilling(&self, queue: usize) -> bool {
        self.queues[queue].backfilling
    }

    /// Keeps any further job of this queue from starting in this pass.
    pub fn stop(&mut self, queue: usize) {
        self.queues[queue].heap.clear();
    }

    pub fn retain(&mut self, queue: usize, mut keep: impl FnMut(ClassId) -> bool) {
        self.queues[queue].heap.retain(|Reverse((_, class))| keep(*class));
    }

    pub fn start_backfilling(&mut self, pass: &Pass, queue: usize) {
        self.queues[queue].backfilling = true;
        if pass.scheduler.allocations.conf.queues[queue].policy == Policy::Responsive {
            let classes = std::mem::take(&mut self.queues[queue].heap)
                .into_iter()
                .map(|Reverse((_, class))| class);
            let ranked = classes.map(|class| {
                Reverse((pass.rank(queue, class, self.head(pass, class), true), class))
            });
            self.queues[queue].heap = ranked.collect();
        }
    }
}
