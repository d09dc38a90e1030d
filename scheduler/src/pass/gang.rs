//! Starting parallel jobs, and growing elastic ones into what nobody else has taken.
//!
//! A parallel job holds nothing while it waits, so two of them cannot deadlock.

use std::cmp::Reverse;
use std::sync::Arc;

use xce_model::AttemptId;
use xce_model::job::Placements;
use xce_model::schedule::{Decision, DemandId, ElasticBounds, Shape};

use super::Pass;
use super::place::least_cpus;
use crate::deal::{Dealer, Shares};
use xce_model::allocations::HostId;

/// An elastic job that this pass has started at its least size.
pub struct Seedling {
    attempt: AttemptId,
    bounds: ElasticBounds,
    /// The position of its start among the decisions.
    decision: usize,
}

impl Pass<'_> {
    /// The hosts with CPUs for a task, in the order that the shape's queue prefers.
    fn roomy_hosts(&self, shape: &Shape) -> impl Iterator<Item = HostId> {
        let placement =
            self.scheduler.allocations.conf.queue(&shape.queue).map(|queue| queue.placement);
        let cpus = least_cpus(shape);
        self.scheduler.index.with_room(cpus, placement.unwrap_or_default(), None).map(|(.., id)| id)
    }

    /// Says whether all of it has started.
    pub(super) fn try_gang(&mut self, demand: DemandId, shape: &Arc<Shape>) -> bool {
        let dealer = Dealer::new(&self.scheduler.allocations, shape);
        let deal = dealer.deal_now(self.roomy_hosts(shape), &self.holds, self.now);
        dealer.is_enough(&deal).then(|| self.start_gang(demand, shape, &deal.shares)).is_some()
    }

    pub(super) fn start_gang(&mut self, demand: DemandId, shape: &Arc<Shape>, shares: &Shares) {
        let attempt = self.trial_attempt(demand);
        let placements = self.book_members(attempt, shape, shares);
        if let Some((min, max)) = shape.layout.and_then(|layout| layout.range()) {
            let bounds = ElasticBounds {
                shape: shape.clone(),
                missing: 0,
                is_owed: false,
                room: max - min,
                surplus: 0,
            };
            self.seedlings.push(Seedling { attempt, bounds, decision: self.decisions.len() });
        }
        self.decisions.push(Decision::StartParallel { demand, placements });
    }

    fn book_members(
        &mut self,
        whole: AttemptId,
        shape: &Arc<Shape>,
        shares: &Shares,
    ) -> Placements {
        for &(id, tasks) in shares {
            let slots = shape.layout.and_then(|layout| layout.member_tasks()).unwrap_or(tasks);
            for _ in 0..tasks / slots {
                let (allocations, host) =
                    (&self.scheduler.allocations, &self.scheduler.allocations.hosts[id]);
                let Ok(need) = allocations.need_on(shape, host) else { continue };
                let grant = host.member_holding(shape, &need, slots, &host.used);
                // Real members are numbered from the other end.
                let member = u32::MAX - self.undo.len() as u32;
                self.book_start(AttemptId { member, ..whole }, shape, id, grant);
            }
        }
        shares
            .iter()
            .map(|&(id, tasks)| (self.scheduler.allocations.hosts[id].name.clone(), tasks))
            .collect()
    }

    /// Before any waiting job, as the alternative is to requeue the members that are left.
    pub(super) fn make_up_losses(&mut self) {
        let owed = self.scheduler.elastic_jobs.iter().filter(|(_, bounds)| bounds.is_owed);
        for (attempt, bounds) in owed.map(|(id, it)| (*id, it.clone())).collect::<Vec<_>>() {
            let bounds = ElasticBounds { room: bounds.room.min(bounds.missing), ..bounds };
            if let Some(placements) = self.grow(attempt, &bounds) {
                self.decisions.push(Decision::Grow { attempt, placements });
            }
        }
    }

    /// After all waiting jobs, the most urgent first.
    pub(super) fn grow_into_idle_hosts(&mut self) {
        let running = self.scheduler.elastic_jobs.iter().filter(|(attempt, bounds)| {
            bounds.room > 0 && !bounds.is_owed && !self.spared.contains_key(attempt)
        });
        let mut growing: Vec<_> = running.map(|(id, bounds)| (*id, bounds.clone(), None)).collect();
        growing
            .extend(self.seedlings.drain(..).map(|it| (it.attempt, it.bounds, Some(it.decision))));
        growing.sort_by_key(|(attempt, bounds, _)| {
            (Reverse(self.scheduler.allocations.urgency(&bounds.shape)), *attempt)
        });

        for (attempt, bounds, start) in growing {
            let Some(more) = self.grow(attempt, &bounds) else { continue };
            let Some(Decision::StartParallel { placements, .. }) =
                start.map(|at| &mut self.decisions[at])
            else {
                self.decisions.push(Decision::Grow { attempt, placements: more });
                continue;
            };
            for (host, tasks) in more {
                match placements.iter_mut().find(|(same, _)| *same == host) {
                    Some((_, before)) => *before += tasks,
                    None => placements.push((host, tasks)),
                }
            }
        }
    }

    fn grow(&mut self, whole: AttemptId, bounds: &ElasticBounds) -> Option<Placements> {
        let (allocations, shape) = (&self.scheduler.allocations, &bounds.shape);
        let dealer = Dealer::new(allocations, shape);
        let each = dealer
            .layout
            .member_tasks()
            .filter(|_| bounds.room > 0 && allocations.is_active(&shape.queue))?;
        let room = |id| {
            dealer
                .room_now(id, &self.holds, self.now)
                .min(allocations.hosts[id].allowance(shape, whole))
        };
        let rooms = self.roomy_hosts(shape).map(|id| (id, room(id))).collect();
        let deal = dealer.deal_densely(
            bounds.room * each,
            rooms,
            dealer.shared_now(&self.holds, self.now),
        );
        (deal.tasks() >= bounds.missing.max(1) * each)
            .then(|| self.book_members(whole, shape, &deal.shares))
    }
}
