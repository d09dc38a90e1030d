//! Whose turn it is: a descent through each queue's tree of fair share and its families' trees of
//! classes, and then a merge of the queues.
//!
//! A node's children are ranked when the descent first comes to it, and a subtree is opened only when it
//! may hold the first class. So a pass ranks little more than the classes that get a turn.

use std::cmp::{Ordering, Reverse};
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use xce_model::JobId;
use xce_model::scheduler_interface::DemandId;

use super::{Head, Pass};
use crate::fair_share::{NodeId, ROOT};
use crate::rank::{Rank, Ranking};
use crate::shape_classes::{Child, ClassId, Content, Family, FamilyId, Subtree};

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
    /// The classes that have had a turn, each with what is left of its current demand if it has been put back.
    heads: BTreeMap<ClassId, Option<Head>>,
}

#[derive(Default)]
struct QueueOrder {
    /// What is left below each node of fair share that the descent has come to.
    ranked: BTreeMap<NodeId, BinaryHeap<Ranked>>,
    is_stopped: bool,
    is_backfilling: bool,
}

enum Candidate {
    Node(NodeId),
    /// No class of the subtree ranks before the subtree itself.
    Subtree(FamilyId, Arc<Subtree>),
    Class(FamilyId, ClassId),
}

struct Ranked(Rank, Candidate);

impl Ranked {
    /// Only nodes can have equal ranks.
    fn key(&self) -> Reverse<(Rank, NodeId)> {
        Reverse((self.0, if let Candidate::Node(node) = self.1 { node } else { ROOT }))
    }
}

impl Ord for Ranked {
    fn cmp(&self, other: &Self) -> Ordering {
        self.key().cmp(&other.key())
    }
}

impl PartialOrd for Ranked {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Ranked {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Ranked {}

impl Pass<'_> {
    fn oldest_demand(&self, queue: usize, child: Child) -> Option<DemandId> {
        let classes = &self.scheduler.classes;
        match child {
            Child::Family(family) => Some(classes.families[family].tree.root()?.bounds.oldest),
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
        Self { queues: queues.collect(), heads: BTreeMap::new() }
    }

    /// The class's next turn, unless it has had its last.
    pub fn turn_of(&self, pass: &Pass, class: ClassId) -> Option<Turn> {
        let own = &pass.scheduler.classes.all[class];
        let head = self.heads.get(&class).copied().unwrap_or(Some(own.head))?;
        Some(Turn { class, queue: own.queue?, head })
    }

    /// Takes the class's turn ahead of the order, which must not have been consulted yet.
    pub fn take_early(&mut self, pass: &Pass, class: ClassId) -> Option<Turn> {
        let turn =
            self.turn_of(pass, class).filter(|_| pass.scheduler.classes.all[class].is_listed)?;
        self.heads.insert(class, None);
        Some(turn)
    }

    fn ranking<'p>(&self, pass: &'p Pass, queue: usize) -> Ranking<'p> {
        let (scheduler, backfilling) = (&*pass.scheduler, self.queues[queue].is_backfilling);
        let queue = &scheduler.allocations.conf.queues[queue];
        Ranking { queue, scheduler, now: pass.now, backfilling }
    }

    fn rank_class(&self, pass: &Pass, id: ClassId) -> Option<Ranked> {
        let (turn, class) = (self.turn_of(pass, id)?, &pass.scheduler.classes.all[id]);
        let rank = self.ranking(pass, turn.queue).rank(class, turn.head);
        Some(Ranked(rank, Candidate::Class(class.family?, id)))
    }

    /// Until a queue has met its first blocked job, every class has a turn, since any may be that job.
    fn is_wanted(&self, pass: &Pass, family: &Family, subtree: &Subtree) -> bool {
        family.is_listed
            && (!self.queues[family.queue].is_backfilling
                || pass.is_worth_a_turn(family, &subtree.bounds))
    }

    fn rank_subtree(&self, pass: &Pass, id: FamilyId, subtree: &Arc<Subtree>) -> Option<Ranked> {
        let family = &pass.scheduler.classes.families[id];
        match subtree.content {
            _ if !self.is_wanted(pass, family, subtree) => None,
            Content::Class(class) => self.rank_class(pass, class),
            Content::Halves(_) => {
                let rank = self.ranking(pass, family.queue).first_within(family, &subtree.bounds);
                Some(Ranked(rank, Candidate::Subtree(id, subtree.clone())))
            }
        }
    }

    fn rank_children(&self, pass: &Pass, queue: usize, node: NodeId) -> BinaryHeap<Ranked> {
        let classes = &pass.scheduler.classes;
        let rank = |child| match child {
            Child::Node(node) => Some(Ranked(pass.branch_rank(queue, node), Candidate::Node(node))),
            Child::Family(id) => self.rank_subtree(pass, id, classes.families[id].tree.root()?),
        };
        let is_wanted = |child: &Child| match *child {
            Child::Node(node) if self.queues[queue].is_backfilling => {
                self.has_wanted_below(pass, queue, node)
            }
            _ => true,
        };
        classes.children(queue, node).filter(is_wanted).filter_map(rank).collect()
    }

    /// This test costs far less than ranking the node and descending into it.
    fn has_wanted_below(&self, pass: &Pass, queue: usize, node: NodeId) -> bool {
        let classes = &pass.scheduler.classes;
        classes.children(queue, node).any(|child| match child {
            Child::Node(node) => self.has_wanted_below(pass, queue, node),
            Child::Family(id) => {
                let family = &classes.families[id];
                family.tree.root().is_some_and(|root| self.is_wanted(pass, family, root))
            }
        })
    }

    /// The queue's first class, which is left at the top of its siblings.
    fn first(&mut self, pass: &Pass, queue: usize) -> Option<(Rank, ClassId, NodeId)> {
        let mut node = Some(ROOT).filter(|_| !self.queues[queue].is_stopped)?;
        loop {
            if !self.queues[queue].ranked.contains_key(&node) {
                let children = self.rank_children(pass, queue, node);
                self.queues[queue].ranked.insert(node, children);
            }
            let in_its_place = match self.queues[queue].ranked[&node].peek() {
                Some(&Ranked(rank, Candidate::Class(family, class))) => {
                    if pass.scheduler.classes.families[family].is_listed {
                        return Some((rank, class, node));
                    }
                    [None, None]
                }
                Some(Ranked(_, Candidate::Subtree(family, subtree))) => match &subtree.content {
                    Content::Halves(halves) => {
                        halves.each_ref().map(|half| self.rank_subtree(pass, *family, half))
                    }
                    Content::Class(class) => [self.rank_class(pass, *class), None],
                },
                // The branch may have started jobs since it was ranked.
                Some(&Ranked(rank, Candidate::Node(child))) => match pass.branch_rank(queue, child)
                {
                    present if present == rank => {
                        node = child;
                        continue;
                    }
                    present => [Some(Ranked(present, Candidate::Node(child))), None],
                },
                None if node == ROOT => return None,
                None => {
                    node = pass.scheduler.shares.parent(node);
                    [None, None]
                }
            };
            let siblings = self.queues[queue].ranked.get_mut(&node)?;
            siblings.pop();
            siblings.extend(in_its_place.into_iter().flatten());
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
        self.heads.insert(class, None);
        turn
    }

    /// Puts a class back in its queue's order, with its next demand if this one is used up.
    pub fn put_back(&mut self, pass: &Pass, Turn { class, queue, head }: Turn) {
        let classes = &pass.scheduler.classes;
        let next = || classes.all[class].waiting.after(head.0).next().copied();
        self.heads.insert(class, Some(head).filter(|(_, entry)| entry.count > 0).or_else(next));
        if let Some(ranked @ Ranked(_, Candidate::Class(family, _))) = self.rank_class(pass, class)
            && let Some(siblings) =
                self.queues[queue].ranked.get_mut(&classes.families[family].parent)
        {
            siblings.push(ranked);
        }
    }

    pub fn is_backfilling(&self, queue: usize) -> bool {
        self.queues[queue].is_backfilling
    }

    /// Keeps any further job of this queue from starting in this pass.
    pub fn stop(&mut self, queue: usize) {
        self.queues[queue].is_stopped = true;
    }

    /// From now on the queue's jobs can only fill gaps, so most of what has been ranked is not wanted.
    pub fn backfill(&mut self, queue: usize) {
        self.queues[queue].ranked.clear();
        self.queues[queue].is_backfilling = true;
    }

    /// The classes that have had a turn, and for each queue whether it was stopped.
    pub fn into_outcome(self) -> (impl Iterator<Item = ClassId>, Vec<bool>) {
        (self.heads.into_keys(), self.queues.iter().map(|queue| queue.is_stopped).collect())
    }
}
