//! Whose turn it is: a descent through each queue's tree of fair share, and then a merge of the queues.
//!
//! A node's children are ranked when the descent first comes to it, so a pass that ends early ranks little.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use xce_model::JobId;
use xce_model::cluster::Policy;
use xce_model::scheduler_interface::DemandId;

use super::backfill_filter::Candidates;
use super::{Head, Pass};
use crate::fair_share::{NodeId, ROOT};
use crate::rank::{Rank, Ranking};
use crate::shape_classes::{Child, ClassId};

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
    heads: BTreeMap<ClassId, Head>,
    /// By class: it has had its turn, and has not been put back.
    is_done: Vec<bool>,
}

type Siblings = BinaryHeap<Reverse<(Rank, Child)>>;

#[derive(Default)]
struct QueueOrder {
    ranked: BTreeMap<NodeId, Siblings>,
    is_stopped: bool,
    is_backfilling: bool,
    /// The only classes that are worth a turn, if that is known.
    candidates: Option<Candidates>,
    /// A job has started since the candidates were chosen.
    has_less_room: bool,
}

impl Pass<'_> {
    fn oldest_demand(&self, queue: usize, child: Child) -> Option<DemandId> {
        let classes = &self.scheduler.classes;
        match child {
            Child::Class(class) => Some(classes.all[class].head.0),
            Child::Node(node) => {
                classes.children(queue, node).filter_map(|it| self.oldest_demand(queue, it)).min()
            }
        }
    }

    fn branch_rank(&self, queue: usize, node: NodeId) -> Rank {
        let used = self.scheduler.shares.use_per_share(node, self.now);
        // Only branches that have never run anything are likely to be equal.
        let oldest = if used == 0.0 { self.oldest_demand(queue, Child::Node(node)) } else { None };
        Rank::of_branch(used, oldest.unwrap_or(DemandId { job: JobId(0), variant: 0 }))
    }
}

impl WaitingOrder {
    pub fn new(pass: &Pass) -> Self {
        let queues = pass.scheduler.allocations.conf.queues.iter().map(|_| QueueOrder::default());
        let is_done = vec![false; pass.scheduler.classes.summaries.len()];
        Self { queues: queues.collect(), heads: BTreeMap::new(), is_done }
    }

    /// The class's next turn, unless it has had its last.
    pub fn turn_of(&self, pass: &Pass, class: ClassId) -> Option<Turn> {
        let own = Some(&pass.scheduler.classes.all[class]).filter(|_| !self.is_done[class])?;
        Some(Turn {
            class,
            queue: own.queue?,
            head: self.heads.get(&class).copied().unwrap_or(own.head),
        })
    }

    /// Takes the class's turn ahead of the order, which must not have been consulted yet.
    pub fn take_early(&mut self, pass: &Pass, class: ClassId) -> Option<Turn> {
        pass.scheduler.classes.summaries[class].listed_in?;
        let turn = self.turn_of(pass, class)?;
        self.is_done[class] = true;
        Some(turn)
    }

    fn rank(&self, pass: &Pass, Turn { class, queue, head }: Turn) -> Rank {
        let (scheduler, backfilling) = (&*pass.scheduler, self.queues[queue].is_backfilling);
        let queue = &scheduler.allocations.conf.queues[queue];
        Ranking { queue, scheduler, now: pass.now, backfilling }
            .rank(&scheduler.classes.all[class], head)
    }

    fn rank_children(&self, pass: &Pass, queue: usize, node: NodeId) -> Siblings {
        let candidates = self.queues[queue].candidates.as_ref();
        let children = pass.scheduler.classes.children(queue, node);
        let rank = |child| {
            let rank = match child {
                Child::Node(node) => pass.branch_rank(queue, node),
                Child::Class(class) => self.rank(pass, self.turn_of(pass, class)?),
            };
            Some(Reverse((rank, child)))
        };
        children
            .filter(|&child| candidates.is_none_or(|it| it.include(child)))
            .filter_map(rank)
            .collect()
    }

    /// The queue's first class, which is left at the top of its siblings.
    fn first(&mut self, pass: &Pass, queue: usize) -> Option<(Rank, ClassId, NodeId)> {
        let mut node = Some(ROOT).filter(|_| !self.queues[queue].is_stopped)?;
        loop {
            if !self.queues[queue].ranked.contains_key(&node) {
                let children = self.rank_children(pass, queue, node);
                self.queues[queue].ranked.insert(node, children);
            }
            let ranked = &mut self.queues[queue].ranked;
            match ranked[&node].peek().map(|top| top.0) {
                Some((rank, Child::Class(class))) => return Some((rank, class, node)),
                // The branch may have started jobs since it was ranked.
                Some((rank, Child::Node(child))) => match pass.branch_rank(queue, child) {
                    present if present == rank => node = child,
                    present => {
                        *ranked.get_mut(&node)?.peek_mut()? = Reverse((present, Child::Node(child)))
                    }
                },
                None if node == ROOT => return None,
                None => {
                    node = pass.scheduler.shares.parent(node);
                    ranked.get_mut(&node)?.pop();
                }
            }
        }
    }

    /// Queues of equal priority are merged by the priority and age of their first jobs.
    pub fn next(&mut self, pass: &Pass) -> Option<Turn> {
        let confs = &pass.scheduler.allocations.conf.queues;
        let firsts = (0..confs.len()).filter_map(|queue| {
            let (rank, class, parent) = self.first(pass, queue)?;
            Some((Reverse(confs[queue].priority), rank.priority, rank.demand, queue, class, parent))
        });
        let (.., queue, class, parent) = firsts.min()?;
        self.queues[queue].ranked.get_mut(&parent)?.pop();
        let turn = self.turn_of(pass, class);
        self.is_done[class] = true;
        turn
    }

    /// Puts a class back in its queue's order, with its next demand if this one is used up.
    pub fn put_back(&mut self, pass: &Pass, turn: Turn) {
        let Turn { class, queue, head } = turn;
        let classes = &pass.scheduler.classes;
        let next = || classes.all[class].waiting.after(head.0).next().copied();
        let head = Some(head).filter(|(_, entry)| entry.count > 0).or_else(next);
        (self.is_done[class], self.queues[queue].has_less_room) = (head.is_none(), true);
        let Some(head) = head else { return };
        self.heads.insert(class, head);
        let rank = self.rank(pass, Turn { head, ..turn });
        if let Some(siblings) =
            self.queues[queue].ranked.get_mut(&(classes.summaries[class].parent as NodeId))
        {
            siblings.push(Reverse((rank, Child::Class(class))));
        }
    }

    pub fn is_backfilling(&self, queue: usize) -> bool {
        self.queues[queue].is_backfilling
    }

    /// Whether choosing the candidates again would leave fewer.
    pub fn has_stale_candidates(&self, queue: usize) -> bool {
        self.queues[queue].candidates.is_some() && self.queues[queue].has_less_room
    }

    /// Keeps any further job of this queue from starting in this pass.
    pub fn stop(&mut self, queue: usize) {
        self.queues[queue].is_stopped = true;
    }

    pub fn backfill(&mut self, queue: usize, policy: Policy, candidates: Option<Candidates>) {
        let order = &mut self.queues[queue];
        if candidates.is_some() || policy == Policy::Responsive {
            order.ranked.clear();
        }
        (order.is_backfilling, order.candidates, order.has_less_room) = (true, candidates, false);
    }
}
