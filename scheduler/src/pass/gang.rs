//! Starting parallel jobs, and growing elastic ones into what nobody else has taken.
//!
//! A parallel job holds nothing while it waits, so two of them cannot deadlock.

use std::cmp::Reverse;
use std::sync::Arc;

use xce_protocol::AttemptId;
use xce_protocol::job::Placements;
use xce_protocol::schedule::{Decision, DemandId, Leeway, Shape};

use super::Pass;
use super::place::least_cpus;
use crate::books::HostId;
use crate::deal::{Dealer, Shares};

/// An elastic job that this pass has started at its least size.
pub struct Seedling {
    attempt: AttemptId,
    leeway: Leeway,
    /// The position of its start among the decisions.
    decision: usize,
}

impl Pass<'_> {
    /// The hosts with CPUs for a task, in the order that the shape's queue prefers.
    fn roomy_hosts(&self, shape: &Shape) -> impl Iterator<Item = HostId> {
        let placement = self.scheduler.books.conf.queue(&shape.queue).map(|queue| queue.placement);
        let cpus = least_cpus(shape);
        self.scheduler.index.with_room(cpus, placement.unwrap_or_default(), None).map(|(.., id)| id)
    }

    /// Says whether all of it has started.
    pub(super) fn try_gang(&mut self, demand: DemandId, shape: &Arc<Shape>) -> bool {
        let dealer = Dealer::new(&self.scheduler.books, shape);
        let deal = dealer.deal_now(self.roomy_hosts(shape), &self.holds, self.now);
        dealer.is_enough(&deal).then(|| self.start_gang(demand, shape, &deal.shares)).is_some()
    }

    pub(super) fn start_gang(&mut self, demand: DemandId, shape: &Arc<Shape>, shares: &Shares) {
        let attempt = self.trial_attempt(demand);
        let placements = self.book_members(attempt, shape, shares);
        if let Some((min, max)) = shape.layout.and_then(|layout| layout.range()) {
            let leeway = Leeway {
                shape: shape.clone(),
                missing: 0,
                is_owed: false,
                room: max - min,
                surplus: 0,
            };
            self.seedlings.push(Seedling { attempt, leeway, decision: self.decisions.len() });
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
                let (books, host) = (&self.scheduler.books, &self.scheduler.books.hosts[id]);
                let Ok(need) = books.need_on(shape, host) else { continue };
                let holding = host.member_holding(shape, &need, slots, &host.used);
                // Real members are numbered from the other end.
                let member = u32::MAX - self.undo.len() as u32;
                self.book_start(AttemptId { member, ..whole }, shape, id, holding);
            }
        }
        shares
            .iter()
            .map(|&(id, tasks)| (self.scheduler.books.hosts[id].name.clone(), tasks))
            .collect()
    }

    /// Before any waiting job, as the alternative is to requeue the members that are left.
    pub(super) fn make_up_losses(&mut self) {
        let owed = self.scheduler.leeways.iter().filter(|(_, leeway)| leeway.is_owed);
        for (attempt, leeway) in owed.map(|(id, it)| (*id, it.clone())).collect::<Vec<_>>() {
            let leeway = Leeway { room: leeway.room.min(leeway.missing), ..leeway };
            if let Some(placements) = self.grow(attempt, &leeway) {
                self.decisions.push(Decision::Grow { attempt, placements });
            }
        }
    }

    /// After all waiting jobs, the most urgent first.
    pub(super) fn grow_into_idle_hosts(&mut self) {
        let running = self.scheduler.leeways.iter().filter(|(attempt, leeway)| {
            leeway.room > 0 && !leeway.is_owed && !self.spared.contains_key(attempt)
        });
        let mut growing: Vec<_> = running.map(|(id, leeway)| (*id, leeway.clone(), None)).collect();
        growing
            .extend(self.seedlings.drain(..).map(|it| (it.attempt, it.leeway, Some(it.decision))));
        growing.sort_by_key(|(attempt, leeway, _)| {
            (Reverse(self.scheduler.books.urgency(&leeway.shape)), *attempt)
        });

        for (attempt, leeway, start) in growing {
            let Some(more) = self.grow(attempt, &leeway) else { continue };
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

    fn grow(&mut self, whole: AttemptId, leeway: &Leeway) -> Option<Placements> {
        let (books, shape) = (&self.scheduler.books, &leeway.shape);
        let dealer = Dealer::new(books, shape);
        let each = dealer
            .layout
            .member_tasks()
            .filter(|_| leeway.room > 0 && books.is_active(&shape.queue))?;
        let room = |id| {
            dealer.room_now(id, &self.holds, self.now).min(books.hosts[id].allowance(shape, whole))
        };
        let rooms = self.roomy_hosts(shape).map(|id| (id, room(id))).collect();
        let deal = dealer.deal_densely(
            leeway.room * each,
            rooms,
            dealer.shared_now(&self.holds, self.now),
        );
        (deal.tasks() >= leeway.missing.max(1) * each)
            .then(|| self.book_members(whole, shape, &deal.shares))
    }
}
