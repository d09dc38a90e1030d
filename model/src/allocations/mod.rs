//! Who holds what, and the hard rules on what may start where.
//!
//! The controller keeps books of its own from the same changes, and checks every logged decision
//! against them. So these rules are part of what a log means: policy belongs elsewhere.

mod limits;
mod members;
mod pool;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::cluster::{ClusterConf, Preempt, Reservation};
use crate::host::{HostState, Offer};
use crate::job::Requirement;
use crate::schedule::{Activity, Allocation, Change, Grant, PrefetchQueue, Resources, Shape};
use crate::{AttemptId, JobId, Timestamp};

pub use limits::{Limit, Scope};
pub use pool::{Shortage, Used};

/// A position in [`Allocations::hosts`]. It stays with a name, even after the host is removed.
pub type HostId = usize;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Allocations {
    pub conf: Arc<ClusterConf>,
    pub inactive_queues: Vec<String>,
    pub reservations: Vec<Reservation>,
    pub hosts: Vec<Host>,
    ids: BTreeMap<String, HostId>,
    /// In the order of `conf.resources`.
    pub shared_used: Vec<u64>,
    running: limits::Running,
    /// The number of members that each parallel job has.
    gangs: BTreeMap<AttemptId, u32>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Host {
    pub name: String,
    pub offer: Arc<Offer>,
    pub state: HostState,
    pub connected: bool,
    pub used: Used,
    pub allocations: BTreeMap<AttemptId, Allocation>,
    pub backlog: Option<PrefetchQueue>,
}

/// Why a host could never take a shape, however idle it were, in the order of the checks.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mismatch<'a> {
    /// The queue does not use it.
    Queue,
    /// Its worker runs another user's jobs only.
    User,
    /// It does not serve the shape's type, or serves nothing but types.
    Type,
    Label(&'a Requirement),
}

/// Why an element cannot start on a host now.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the host takes no work")]
    HostNotOpen,
    #[error("the job's queue is inactive")]
    QueueInactive,
    #[error("a running limit of the job's queue is reached")]
    RunningLimit,
    #[error("the host is not one that the job may use")]
    Mismatch,
    #[error("the host is reserved before the job would end")]
    Reserved,
    #[error("the host has too little free")]
    NoRoom,
    #[error("a shared resource is used up")]
    SharedResource,
    #[error("the job is parallel, and its tasks must be placed together")]
    Parallel,
    #[error("the job allows no more tasks on one host")]
    TooManyTasks,
    #[error("the host leaves before the job would end")]
    Leaves,
}

fn require(holds: bool, otherwise: Refusal) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(otherwise) }
}

impl Host {
    pub fn takes_work(&self) -> bool {
        self.state == HostState::Ok && self.connected
    }

    /// When it leaves, if an element that starts at `start` would reach its time limit later. One
    /// with no limit takes its chance.
    pub fn leaves_before_end(&self, shape: &Shape, start: Timestamp) -> Option<Timestamp> {
        let end = start + shape.time_limit?;
        self.offer.leaves_at.filter(|&leaves_at| leaves_at < end)
    }

    pub fn free_cpus(&self) -> u32 {
        self.offer.cpus.saturating_sub(self.used.cpus)
    }
}

impl Allocations {
    pub fn handle(&mut self, change: &Change) {
        match change {
            Change::Conf(conf) => self.configure(conf),
            Change::InactiveQueues(names) => self.inactive_queues.clone_from(names),
            Change::Reservations(all) => self.reservations.clone_from(all),
            Change::Host { name, offer, state, connected } => {
                let id = self.id(name).unwrap_or_else(|| self.add_host(name));
                let host = &mut self.hosts[id];
                (host.offer, host.state, host.connected) = (offer.clone(), *state, *connected);
            }
            Change::HostRemoved(name) => {
                if let Some(id) = self.id(name) {
                    (self.hosts[id].state, self.hosts[id].connected) = (HostState::Gone, false);
                }
            }
            Change::Allocated(allocation) => {
                if let Some(id) = self.id(&allocation.host) {
                    self.allocate(id, allocation.clone());
                }
            }
            Change::Released { host, attempt } => {
                if let Some(id) = self.id(host) {
                    self.release(id, *attempt);
                }
            }
            Change::PrefetchQueue { host, backlog } => {
                if let Some(id) = self.id(host) {
                    self.hosts[id].backlog.clone_from(backlog);
                }
            }
            Change::Demand(_)
            | Change::DemandRemoved(_)
            | Change::Usage { .. }
            | Change::ElasticBounds { .. } => {}
        }
    }

    pub fn id(&self, name: &str) -> Option<HostId> {
        self.ids.get(name).copied()
    }

    pub fn host(&self, name: &str) -> Option<&Host> {
        self.id(name).map(|id| &self.hosts[id])
    }

    fn add_host(&mut self, name: &str) -> HostId {
        self.ids.insert(name.into(), self.hosts.len());
        self.hosts.push(Host {
            name: name.into(),
            offer: Arc::default(),
            state: HostState::Gone,
            connected: false,
            used: Used::default(),
            allocations: BTreeMap::new(),
            backlog: None,
        });
        self.hosts.len() - 1
    }

    /// Host groups may have changed, and with them the count that each holder draws on.
    fn configure(&mut self, conf: &Arc<ClusterConf>) {
        self.conf = conf.clone();
        self.shared_used = vec![0; conf.resources.len()];
        for host in &self.hosts {
            for (name, count) in &host.used.resources {
                if let Some(position) = conf.shared_resource(name, &host.name) {
                    self.shared_used[position] += count;
                }
            }
        }
    }

    /// Returns the allocation of the same attempt that this one replaces.
    pub fn allocate(&mut self, id: HostId, allocation: Allocation) -> Option<Allocation> {
        let replaced = self.release(id, allocation.attempt);
        let host = &mut self.hosts[id];
        for (position, count) in shared_draws(&self.conf, &allocation.grant.need, &host.name) {
            self.shared_used[position] += count;
        }
        host.used.add(&allocation);
        self.count(&allocation, 1);
        self.hosts[id].allocations.insert(allocation.attempt, allocation);
        replaced
    }

    pub fn release(&mut self, id: HostId, attempt: AttemptId) -> Option<Allocation> {
        let host = &mut self.hosts[id];
        let allocation = host.allocations.remove(&attempt)?;
        for (position, count) in shared_draws(&self.conf, &allocation.grant.need, &host.name) {
            self.shared_used[position] -= count;
        }
        host.used.remove(&allocation);
        self.count(&allocation, -1);
        Some(allocation)
    }

    /// A parallel job runs from when its first member is booked until its last is released.
    fn count(&mut self, allocation: &Allocation, change: i32) {
        if allocation.attempt.is_member() {
            let members = self.gangs.entry(allocation.attempt.whole()).or_default();
            let before = std::mem::replace(members, members.saturating_add_signed(change));
            if *members == 0 {
                self.gangs.remove(&allocation.attempt.whole());
            } else if before > 0 {
                return;
            }
        }
        self.running.count(&allocation.shape, change);
    }

    /// What one element would hold if it started on the host now, by all of the hard rules.
    pub fn admit(&self, shape: &Shape, id: HostId, now: Timestamp) -> Result<Grant, Refusal> {
        let host = &self.hosts[id];
        require(shape.layout.is_none(), Refusal::Parallel)?;
        require(host.takes_work(), Refusal::HostNotOpen)?;
        require(self.is_active(&shape.queue), Refusal::QueueInactive)?;
        require(self.reached_limit(shape).is_none(), Refusal::RunningLimit)?;
        let need = self.need_on(shape, host).map_err(|_| Refusal::Mismatch)?;
        self.check_span(shape, host, now)?;
        let alone = !shape.exclusive || host.allocations.is_empty();
        require(alone && self.shortage(&host.used, host, &need).is_none(), Refusal::NoRoom)?;
        let lacking = self.shared_shortage(&self.shared_used, host, &need);
        require(lacking.is_none(), Refusal::SharedResource)?;
        Ok(host.used.grant(&host.offer, need.into_owned()))
    }

    /// What one element would take on the host, if it could start there now were the cluster idle.
    pub fn could_take<'a>(
        &self,
        shape: &'a Shape,
        host: &Host,
        now: Timestamp,
    ) -> Option<Cow<'a, Resources>> {
        let open = host.takes_work() && self.check_span(shape, host, now).is_ok();
        self.need_on(shape, host).ok().filter(|need| open && self.fits_when_idle(host, need))
    }

    pub fn fits_when_idle(&self, host: &Host, need: &Resources) -> bool {
        self.shortage(&Used::default(), host, need).is_none()
            && self.shared_shortage(&[], host, need).is_none()
    }

    /// Whether one of the shared resources is short for every host at once.
    pub fn is_used_up(&self, need: &Resources) -> bool {
        need.resources.iter().filter(|(name, _)| self.is_shared(name)).any(|(name, count)| {
            let mut pools = self
                .conf
                .resources
                .iter()
                .zip(&self.shared_used)
                .filter(|(pool, _)| pool.name == *name);
            pools.all(|(pool, &used)| *count > pool.count.saturating_sub(used))
        })
    }

    pub fn queue_priority(&self, shape: &Shape) -> i32 {
        self.conf.queue(&shape.queue).map_or(0, |queue| queue.priority)
    }

    /// Elastic jobs give up their spare members to whatever is higher in this.
    pub fn urgency(&self, shape: &Shape) -> (i32, i32) {
        (self.queue_priority(shape), shape.priority)
    }

    /// A parallel job never lends its CPUs, as it would need them back on all hosts at once.
    pub fn may_preempt(&self, shape: &Shape, how: Preempt, other: &Allocation) -> bool {
        let able = match how {
            Preempt::Suspend => other.activity == Activity::Running && !other.attempt.is_member(),
            Preempt::Requeue => {
                other.shape.requeueable
                    && matches!(other.activity, Activity::Running | Activity::Suspended)
            }
        };
        able && self.queue_priority(&other.shape) < self.queue_priority(shape)
    }

    pub fn is_active(&self, queue: &str) -> bool {
        !self.inactive_queues.iter().any(|inactive| inactive == queue)
    }

    pub fn limit(&self, shape: &Shape) -> Option<Limit<'_>> {
        self.running.tightest(&self.conf, shape)
    }

    pub fn reached_limit(&self, shape: &Shape) -> Option<Limit<'_>> {
        self.limit(shape).filter(|limit| limit.room() == 0)
    }

    /// What one element takes on this host: its type's cost there, or all CPUs if it is exclusive.
    /// For a parallel job, what one task takes.
    pub fn need_on<'a>(
        &self,
        shape: &'a Shape,
        host: &Host,
    ) -> Result<Cow<'a, Resources>, Mismatch<'a>> {
        let offer = &host.offer;
        let hosts = self.conf.queue(&shape.queue).map_or(&[][..], |queue| &queue.hosts);
        if !hosts.is_empty() && !self.conf.lists_host(hosts, &host.name) {
            return Err(Mismatch::Queue);
        }
        if offer.only_user.as_ref().is_some_and(|user| *user != shape.user) {
            return Err(Mismatch::User);
        }
        let mut need = Cow::Borrowed(&shape.need);
        match &shape.task_type {
            None if offer.types_only => return Err(Mismatch::Type),
            None => {}
            Some(name) => {
                let cost = offer.types.get(name).ok_or(Mismatch::Type)?;
                let mut resources = cost.resources.clone();
                for (name, count) in &shape.need.resources {
                    let total = resources.entry(name.clone()).or_default();
                    *total = total.saturating_add(*count);
                }
                let (cpus, mem, gpus, disk) = (cost.cpus, cost.mem, cost.gpus, shape.need.disk);
                need = Cow::Owned(Resources {
                    cpus,
                    mem,
                    disk,
                    gpus,
                    resources: Vec::from_iter(resources),
                });
            }
        }
        let label = |key: &str| match key {
            Requirement::HOST_LABEL => Some(host.name.as_str()),
            _ => offer.labels.get(key).map(String::as_str),
        };
        if let Some(unmet) = shape.requirements.iter().find(|r| !r.is_met_by(label(&r.label))) {
            return Err(Mismatch::Label(unmet));
        }
        if shape.exclusive && shape.layout.is_none() && need.cpus < offer.cpus {
            need.to_mut().cpus = offer.cpus;
        }
        Ok(need)
    }

    /// A name that the cluster's settings declare is shared, whatever a host says.
    pub fn is_shared(&self, resource: &str) -> bool {
        self.conf.resources.iter().any(|shared| shared.name == resource)
    }

    /// What the host would lack if `used` were in use there.
    pub fn shortage<'a>(
        &self,
        used: &Used,
        host: &Host,
        need: &'a Resources,
    ) -> Option<Shortage<'a>> {
        used.shortage(&host.offer, need, |name| !self.is_shared(name))
    }

    /// The first shared resource that a job on this host would lack if `used` were in use.
    pub fn shared_shortage<'a>(
        &self,
        used: &[u64],
        host: &Host,
        need: &'a Resources,
    ) -> Option<&'a (String, u64)> {
        need.resources.iter().filter(|(name, _)| self.is_shared(name)).find(|(name, count)| {
            self.conf.shared_resource(name, &host.name).is_none_or(|position| {
                *count
                    > self.conf.resources[position]
                        .count
                        .saturating_sub(used.get(position).copied().unwrap_or(0))
            })
        })
    }

    /// The oldest few jobs that hold the shared resource at this position in `conf.resources`.
    pub fn holders(&self, position: usize, most: usize) -> Vec<JobId> {
        let hosts = self.hosts.iter().filter(|host| !host.used.resources.is_empty());
        let grant = hosts.flat_map(|host| host.allocations.values()).filter(|allocation| {
            shared_draws(&self.conf, &allocation.grant.need, &allocation.host)
                .any(|(drawn, _)| drawn == position)
        });
        let jobs: BTreeSet<_> = grant.map(|allocation| allocation.attempt.job).collect();
        jobs.into_iter().take(most).collect()
    }

    /// Whether the host is there for an element that starts at `start`, until its time limit.
    pub fn check_span(&self, shape: &Shape, host: &Host, start: Timestamp) -> Result<(), Refusal> {
        match self.reservation_against(shape, host, start) {
            Some(_) => Err(Refusal::Reserved),
            None if host.leaves_before_end(shape, start).is_some() => Err(Refusal::Leaves),
            None => Ok(()),
        }
    }

    /// A reservation of the host for others that an element starting at `start` would run into.
    pub fn reservation_against(
        &self,
        shape: &Shape,
        host: &Host,
        start: Timestamp,
    ) -> Option<&Reservation> {
        let end = shape.time_limit.map_or(Timestamp::NEVER, |limit| start + limit);
        self.reservations.iter().find(|reserved| {
            reserved.start < end
                && start < reserved.end
                && self.conf.lists_host(&reserved.hosts, &host.name)
                && !self.conf.lists_user(&reserved.users, &shape.user)
        })
    }

    /// Whether elements may wait on the host to take over each other's slots. That goes unchecked
    /// at the time, so it is allowed only where no check could fail.
    pub fn allows_backlog(&self, shape: &Shape, host: &Host) -> bool {
        let Resources { disk, gpus, resources, .. } = &shape.need;
        let reserved = |reserved: &Reservation| self.conf.lists_host(&reserved.hosts, &host.name);
        (disk.0 == 0 && gpus.0 == 0 && resources.is_empty())
            && (shape.requeueable && !shape.exclusive && shape.task_type.is_none())
            && shape.layout.is_none()
            && host.takes_work()
            && self.is_active(&shape.queue)
            && self.limit(shape).is_none()
            && !self.reservations.iter().any(reserved)
            && (shape.time_limit.is_none() || host.offer.leaves_at.is_none())
            && host.allocations.values().all(|other| other.activity != Activity::Preempted)
            && self.need_on(shape, host).is_ok_and(|need| self.fits_when_idle(host, &need))
    }
}

/// The positions in `conf.resources` that a need draws on from this host, with the amounts.
pub fn shared_draws<'a>(
    conf: &'a ClusterConf,
    need: &'a Resources,
    host: &'a str,
) -> impl Iterator<Item = (usize, u64)> + 'a {
    need.resources
        .iter()
        .filter_map(|(name, count)| Some((conf.shared_resource(name, host)?, *count)))
}
