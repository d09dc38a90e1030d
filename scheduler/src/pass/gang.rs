//! Starting parallel jobs, and growing elastic ones into what nobody else has taken.
//!
//! A parallel job holds nothing while it waits, so two of them cannot deadlock.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use xce_model::AttemptId;
use xce_model::cluster::Placement;
use xce_model::host::Offer;
use xce_model::job::Placements;
use xce_model::scheduler_interface::{Decision, DemandId, ElasticBounds};
use xce_model::shape::Shape;

use super::Pass;
use super::place::{HostSearch, least_cpus};
use crate::distribution::{Distributor, HostTasks};
use xce_model::allocations::HostId;

/// An elastic job that this pass has started at its least size.
pub struct NewElasticJob {
    attempt: AttemptId,
    bounds: ElasticBounds,
    /// The position of the job's start among the decisions.
    decision: usize,
}

impl Pass<'_> {
    /// The hosts that may have room for a task, in the order that the shape's queue prefers. Those with
    /// GPUs come apart, if the queue keeps other work off them.
    fn hosts_with_room(&self, shape: &Shape) -> (Vec<HostId>, Vec<HostId>) {
        let placement = self
            .scheduler
            .allocations
            .conf
            .queue(&shape.queue)
            .map(|queue| queue.placement)
            .unwrap_or_default();
        let by_cpus = self.scheduler.index.with_room(least_cpus(shape), placement, None);
        let mut with_gpus = Vec::new();
        if placement == Placement::Pack && self.scheduler.index.has_gpu_hosts() {
            let best_last = self.rank_gpu_hosts(shape, 0).into_sorted_vec();
            with_gpus.extend(best_last.into_iter().rev().map(|Reverse((.., id))| id));
        }
        (by_cpus.map(|(.., id)| id).collect(), with_gpus)
    }

    /// The hosts that may have room, in tiers of which each is used only if the earlier ones are not
    /// enough: the job's former hosts, those without GPUs, those with, and those to be avoided.
    fn tiers_of_hosts(&self, shape: &Shape) -> [Vec<HostId>; 4] {
        let former = self.host_ids(shape.former_hosts.iter().flatten());
        let (kept, mut avoided) = (BTreeSet::from_iter(former.iter().copied()), Vec::new());
        let (mut plain, mut with_gpus) = self.hosts_with_room(shape);
        for hosts in [&mut plain, &mut with_gpus] {
            hosts.retain(|id| !kept.contains(id));
            avoided.extend(hosts.extract_if(.., |id| self.is_avoided_by_gang(shape, *id)));
        }
        [former, plain, with_gpus, avoided]
    }

    fn is_avoided_by_gang(&self, shape: &Shape, id: HostId) -> bool {
        let host = &self.scheduler.allocations.hosts[id];
        shape.avoid.as_ref() == Some(&host.name)
            || host.offer.labels.contains_key(Offer::SUSPECT_LABEL)
    }

    /// Starts a parallel job if all of its tasks fit now, and returns whether it did.
    pub(super) fn try_gang(
        &mut self,
        demand: DemandId,
        shape: &Arc<Shape>,
        search: &mut HostSearch,
    ) -> bool {
        let distributor = Distributor::new(&self.scheduler.allocations, shape);
        let among = |hosts: &[HostId]| {
            distributor.distribute_now(hosts.iter().copied(), &self.reservations, self.now)
        };
        let mut hosts = Vec::new();
        let tiers = self.tiers_of_hosts(shape).into_iter().filter(|tier| !tier.is_empty());
        let mut distributions = tiers.map(|tier| {
            hosts.extend(tier);
            among(&hosts)
        });
        let Some(distribution) = distributions.find(|it| distributor.is_enough(it)) else {
            return false;
        };
        match (self.holding_within_limits(shape, &distribution.shares), search.guarantor) {
            (Err(breach), _) => {
                search.breaches.push(breach);
                return false;
            }
            (Ok(holding), Some(account))
                if !self.scheduler.allocations.guarantees(account, &holding) =>
            {
                return false;
            }
            (Ok(_), _) => {}
        }
        self.start_gang(demand, shape, &distribution.shares);
        true
    }

    pub(super) fn start_gang(&mut self, demand: DemandId, shape: &Arc<Shape>, shares: &HostTasks) {
        let attempt = self.trial.new_attempt(demand.job);
        let placements = self.allocate_members(attempt, shape, shares);
        if let Some((min, max)) = shape.layout.and_then(|layout| layout.range()) {
            let bounds = ElasticBounds {
                shape: shape.clone(),
                missing: 0,
                is_owed: false,
                room: max - min,
                surplus: 0,
            };
            self.new_elastic_jobs.push(NewElasticJob {
                attempt,
                bounds,
                decision: self.decisions.len(),
            });
        }
        self.decisions.push(Decision::StartParallel { demand, placements });
    }

    fn allocate_members(
        &mut self,
        whole: AttemptId,
        shape: &Arc<Shape>,
        shares: &HostTasks,
    ) -> Placements {
        for &(id, tasks) in shares {
            for tasks in shape.tasks().members(tasks) {
                let allocations = &self.scheduler.allocations;
                let host = &allocations.hosts[id];
                let Ok(request) = allocations.request_on(shape, host) else { continue };
                let grant = host.used.next_grant(&*host.offer, &request, tasks);
                self.allocate_start(self.trial.new_member(whole), shape, id, grant);
            }
        }
        shares
            .iter()
            .map(|&(id, tasks)| (self.scheduler.allocations.hosts[id].name.clone(), tasks))
            .collect()
    }

    /// Gives elastic jobs the members that they have lost. This comes before any waiting job,
    /// because otherwise the remaining members would be requeued.
    pub(super) fn replace_lost_members(&mut self) {
        let owed = self.scheduler.elastic_jobs.iter().filter(|(_, bounds)| bounds.is_owed);
        for (attempt, bounds) in owed.map(|(id, it)| (*id, it.clone())).collect::<Vec<_>>() {
            let bounds = ElasticBounds { room: bounds.room.min(bounds.missing), ..bounds };
            if let Some(placements) = self.grow(attempt, &bounds) {
                self.decisions.push(Decision::Grow { attempt, placements });
            }
        }
    }

    /// Grows elastic jobs, the most urgent first, into the room that no waiting job has taken.
    pub(super) fn grow_into_idle_hosts(&mut self) {
        let running = self.scheduler.elastic_jobs.iter().filter(|(attempt, bounds)| {
            bounds.room > 0 && !bounds.is_owed && !self.evicted_members.contains_key(attempt)
        });
        let mut growing: Vec<_> = running.map(|(id, bounds)| (*id, bounds.clone(), None)).collect();
        growing.extend(
            self.new_elastic_jobs.drain(..).map(|it| (it.attempt, it.bounds, Some(it.decision))),
        );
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
        let distributor = Distributor::new(allocations, shape);
        let each = distributor
            .layout
            .member_tasks()
            .filter(|_| bounds.room > 0 && allocations.is_active(&shape.queue))?;
        let room = |id| {
            distributor
                .room_now(id, &self.reservations, self.now)
                .min(allocations.hosts[id].tasks_allowed(shape, whole))
        };
        let (plain, with_gpus) = self.hosts_with_room(shape);
        let mut hosts = [plain, with_gpus].concat();
        distributor.keep_beside(whole, &mut hosts);
        let rooms = hosts.into_iter().map(|id| (id, room(id))).collect();
        let mut pools = distributor.pools_now(&self.reservations, self.now);
        pools.held = allocations.pools_held_by(whole);
        let distribution = distributor.distribute_densely(bounds.room * each, rooms, pools);
        let shares = self.growth_within_limits(
            (shape, allocations.members_of(whole) > 0),
            distribution.shares,
            each,
        );
        if shares.iter().map(|(_, tasks)| tasks).sum::<u32>() < bounds.missing.max(1) * each {
            return None;
        }
        Some(self.allocate_members(whole, shape, &shares))
    }
}
