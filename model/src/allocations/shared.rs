//! Shared resources, such as floating licences. Each `[[resource]]` of the settings is a *pool*,
//! and a host draws a resource from the one pool of that name which serves it.

use std::collections::BTreeSet;

use super::{Allocations, Host};
use crate::resources::{Resource, ResourceRequest, tasks_fitting};
use crate::scheduler_interface::Allocation;
use crate::{AttemptId, JobId};

/// A position in the settings' list of resources.
pub type PoolId = usize;

/// The use of the pools, as seen by one job that is being placed.
#[derive(Debug, Clone, Default)]
pub struct PoolUse {
    /// The amount in use, by pool. A pool past the end of the list is unused.
    pub used: Vec<u64>,
    /// The pools from which the job already has its per-job resources.
    pub held: BTreeSet<PoolId>,
}

impl From<Vec<u64>> for PoolUse {
    fn from(used: Vec<u64>) -> Self {
        Self { used, held: BTreeSet::new() }
    }
}

impl Allocations {
    /// A name that the cluster's settings declare is shared, whatever a host says.
    pub fn is_shared(&self, resource: &str) -> bool {
        self.conf.resources.iter().any(|shared| shared.name == resource)
    }

    /// The pools that these counts draw on from this host, with the amounts.
    pub fn pools_of<'a>(
        &'a self,
        counts: &'a [(String, u64)],
        host: &'a str,
    ) -> impl Iterator<Item = (PoolId, u64)> + 'a {
        counts
            .iter()
            .filter_map(|(name, count)| Some((self.conf.shared_resource(name, host)?, *count)))
    }

    /// What an allocation draws on the pools. A job's per-job resources are counted with the
    /// oldest of the members that hold them.
    pub fn draws<'a>(
        &'a self,
        allocation: &'a Allocation,
    ) -> impl Iterator<Item = (PoolId, u64)> + 'a {
        let Allocation { attempt, host, shape, grant, .. } = allocation;
        let per_job = self.pools_of(&shape.request.per_job, host).filter(|(pool, _)| {
            let holders = self.pool_holders.get(&(attempt.whole(), *pool));
            holders.and_then(BTreeSet::first) == Some(&attempt.member)
        });
        self.pools_of(&grant.resources.named, host).chain(per_job)
    }

    /// What a new member of `tasks` tasks would draw, if its job already holds the pools in `held`.
    pub fn new_draws(
        &self,
        request: &ResourceRequest,
        tasks: u32,
        host: &Host,
        held: &BTreeSet<PoolId>,
    ) -> Vec<(PoolId, u64)> {
        if request.names().next().is_none() {
            return Vec::new();
        }
        let own = request.total(tasks, 1).named;
        let per_job = self.pools_of(&request.per_job, &host.name);
        let per_job = per_job.filter(|(pool, _)| !held.contains(pool));
        self.pools_of(&own, &host.name).chain(per_job).collect()
    }

    /// Adds a new member's draws to `pools`.
    pub fn draw(&self, request: &ResourceRequest, tasks: u32, host: &Host, pools: &mut PoolUse) {
        pools.used.resize(self.shared_used.len(), 0);
        for (pool, count) in self.new_draws(request, tasks, host, &pools.held) {
            pools.used[pool] = pools.used[pool].saturating_add(count);
        }
        pools.held.extend(self.pools_of(&request.per_job, &host.name).map(|(pool, _)| pool));
    }

    /// The pools from which a running attempt has its per-job resources.
    pub fn pools_held_by(&self, whole: AttemptId) -> BTreeSet<PoolId> {
        let holders = self.pool_holders.range((whole, 0)..=(whole, PoolId::MAX));
        holders.map(|((_, pool), _)| *pool).collect()
    }

    /// Each shared resource of the request, with the tasks that it has room for on this host.
    fn shared_rooms<'a>(
        &self,
        request: &'a ResourceRequest,
        host: &Host,
        (used, held): (&[u64], &BTreeSet<PoolId>),
    ) -> impl Iterator<Item = (&'a str, u32)> {
        let per_job = |name| request.per_job.iter().find(|(own, _)| own == name).map(|it| it.1);
        // A per-job resource has no source but a pool.
        let shared = request.names().filter(move |&it| self.is_shared(it) || per_job(it).is_some());
        shared.map(move |name| {
            let Some(pool) = self.conf.shared_resource(name, &host.name) else { return (name, 0) };
            let in_use = used.get(pool).copied().unwrap_or(0);
            let free = self.conf.resources[pool].count.saturating_sub(in_use);
            let once = per_job(name).filter(|_| !held.contains(&pool)).unwrap_or(0);
            let fixed = request.per_host.amount(Resource::Named(name)).saturating_add(once);
            (name, tasks_fitting(free, fixed, request.per_task.amount(Resource::Named(name))))
        })
    }

    /// How many tasks on the host the pools would allow.
    pub fn shared_room(
        &self,
        request: &ResourceRequest,
        host: &Host,
        used: &[u64],
        held: &BTreeSet<PoolId>,
    ) -> u32 {
        self.shared_rooms(request, host, (used, held))
            .map(|(_, room)| room)
            .fold(u32::MAX, u32::min)
    }

    /// The first shared resource that a new job on this host would lack if `used` were in use, and
    /// how much of it the job's first task needs.
    pub fn shared_shortage(
        &self,
        used: &[u64],
        host: &Host,
        request: &ResourceRequest,
    ) -> Option<(String, u64)> {
        let none_held = BTreeSet::new();
        let mut rooms = self.shared_rooms(request, host, (used, &none_held));
        let (name, _) = rooms.find(|(_, room)| *room == 0)?;
        Some((name.into(), least_needed(request, name)))
    }

    /// Whether one of the shared resources is short for every host at once.
    pub fn is_used_up(&self, request: &ResourceRequest) -> bool {
        request.names().filter(|name| self.is_shared(name)).any(|name| {
            let pools = self.conf.resources.iter().zip(&self.shared_used);
            pools
                .filter(|(pool, _)| pool.name == name)
                .all(|(pool, &used)| least_needed(request, name) > pool.count.saturating_sub(used))
        })
    }

    /// The allocations that draw on any of the pools for which `is_wanted` holds.
    pub fn drawing_on(&self, is_wanted: impl Fn(PoolId) -> bool) -> Vec<&Allocation> {
        let may_draw =
            |host: &&Host| !host.used.resources.named.is_empty() || !self.pool_holders.is_empty();
        let all = self.hosts.iter().filter(may_draw).flat_map(|host| host.allocations.values());
        all.filter(|allocation| self.draws(allocation).any(|(pool, _)| is_wanted(pool))).collect()
    }

    /// The oldest few jobs that draw on the pool.
    pub fn holders(&self, pool: PoolId, most: usize) -> Vec<JobId> {
        let drawing = self.drawing_on(|other| other == pool);
        let jobs = BTreeSet::from_iter(drawing.into_iter().map(|it| it.attempt.job));
        jobs.into_iter().take(most).collect()
    }

    pub(super) fn add_to_pools(&mut self, allocation: &Allocation) {
        let Allocation { attempt, host, shape, grant, .. } = allocation;
        let mut draws = Vec::from_iter(self.pools_of(&grant.resources.named, host));
        for (pool, count) in Vec::from_iter(self.pools_of(&shape.request.per_job, host)) {
            let holders = self.pool_holders.entry((attempt.whole(), pool)).or_default();
            if holders.is_empty() {
                draws.push((pool, count));
            }
            holders.insert(attempt.member);
        }
        for (pool, count) in draws {
            self.shared_used[pool] += count;
        }
    }

    pub(super) fn remove_from_pools(&mut self, allocation: &Allocation) {
        let Allocation { attempt, host, shape, grant, .. } = allocation;
        let mut draws = Vec::from_iter(self.pools_of(&grant.resources.named, host));
        for (pool, count) in Vec::from_iter(self.pools_of(&shape.request.per_job, host)) {
            let Some(holders) = self.pool_holders.get_mut(&(attempt.whole(), pool)) else {
                continue;
            };
            holders.remove(&attempt.member);
            if holders.is_empty() {
                self.pool_holders.remove(&(attempt.whole(), pool));
                draws.push((pool, count));
            }
        }
        for (pool, count) in draws {
            self.shared_used[pool] -= count;
        }
    }

    /// Counts the pools' use again, because new settings may have other pools or other host groups
    /// for them.
    pub(super) fn recount_pools(&mut self) {
        self.shared_used = vec![0; self.conf.resources.len()];
        self.pool_holders.clear();
        let hosts = std::mem::take(&mut self.hosts);
        for allocation in hosts.iter().flat_map(|host| host.allocations.values()) {
            self.add_to_pools(allocation);
        }
        self.hosts = hosts;
    }
}

/// How much of a counted resource a job needs for its first task.
fn least_needed(request: &ResourceRequest, name: &str) -> u64 {
    let all = request.per_task.named.iter().chain(&request.per_host.named).chain(&request.per_job);
    all.filter(|(own, _)| own == name).fold(0, |sum, (_, count)| sum.saturating_add(*count))
}
