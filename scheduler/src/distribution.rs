//! Distributing a job's tasks among hosts.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use xce_model::Timestamp;
use xce_model::allocations::{Allocations, HostId, PoolUse};
use xce_model::host::HostState;
use xce_model::job::Layout;
use xce_model::limits::MEMBERS;
use xce_model::resources::Used;
use xce_model::shape::Shape;

use crate::reservation::{JobReservation, Reservations, ReservedRoom, end_if_started, outlasts};

/// Hosts, each with a number of tasks.
pub type HostTasks = Vec<(HostId, u32)>;

pub struct Distribution {
    pub shares: HostTasks,
    /// The use of the shared resources with those tasks added.
    pub shared_used: Vec<u64>,
}

impl Distribution {
    pub fn tasks(&self) -> u32 {
        self.shares.iter().map(|(_, tasks)| tasks).sum()
    }
}

#[derive(Clone, Copy)]
pub struct Distributor<'a> {
    pub allocations: &'a Allocations,
    pub shape: &'a Shape,
    pub layout: Layout,
}

impl<'a> Distributor<'a> {
    pub fn new(allocations: &'a Allocations, shape: &'a Shape) -> Self {
        Self { allocations, shape, layout: shape.tasks() }
    }

    /// Distributes as many of `tasks` as possible. For each host in turn, `claim` gets the least
    /// and the most tasks that the host may take, and returns how many it takes.
    pub fn distribute_by(
        self,
        tasks: u32,
        hosts: impl Iterator<Item = HostId> + Clone,
        mut pools: PoolUse,
        mut claim: impl FnMut(HostId, u32, u32) -> Option<u32>,
    ) -> Distribution {
        let (mut shares, mut taken) = (HostTasks::new(), BTreeSet::new());
        for portion in self.layout.portions(tasks) {
            let mut left = portion.tasks;
            for id in hosts.clone() {
                if left == 0 || shares.len() == MEMBERS as usize {
                    break;
                }
                let host = &self.allocations.hosts[id];
                let Ok(request) = self.allocations.request_on(self.shape, host) else { continue };
                let shared = self.allocations.shared_room(&request, host, &pools.used, &pools.held);
                let most = portion.most.min(left).min(shared);
                if most < portion.least || taken.contains(&id) {
                    continue;
                }
                let Some(count) = claim(id, portion.least, most) else { continue };
                self.allocations.draw(&request, count, host, &mut pools);
                left -= count;
                taken.insert(id);
                shares.push((id, count));
            }
        }
        Distribution { shares, shared_used: pools.used }
    }

    /// Distributes over `rooms`, which are hosts in the order of preference, each with the number
    /// of tasks that fit there.
    pub fn distribute(self, tasks: u32, rooms: HostTasks, pools: PoolUse) -> Distribution {
        self.closest(tasks, rooms, |rooms| {
            let by_host = BTreeMap::from_iter(rooms.iter().copied());
            let claim =
                |id, least, most: u32| Some(most.min(by_host[&id])).filter(|&count| count >= least);
            self.distribute_by(tasks, rooms.iter().map(|(id, _)| *id), pools.clone(), claim)
        })
    }

    /// Distributes onto as few hosts as possible. The order of `rooms` decides only among hosts
    /// with equal room.
    pub fn distribute_densely(
        self,
        tasks: u32,
        mut rooms: HostTasks,
        pools: PoolUse,
    ) -> Distribution {
        let most = self.layout.most_per_host().min(tasks);
        rooms.retain(|(_, room)| *room > 0);
        rooms.sort_by_key(|(_, room)| Reverse(most.min(*room)));
        self.distribute(tasks, rooms, pools)
    }

    /// The tasks that would fit on the host if `used` were in use there.
    pub fn room_with(self, id: HostId, used: &Used) -> u32 {
        let host = &self.allocations.hosts[id];
        let Ok(request) = self.allocations.request_on(self.shape, host) else { return 0 };
        self.allocations.room(&request, host, used).min(self.layout.most_per_host())
    }

    /// The room that one host's tasks would take from `start` on.
    pub fn room_for(
        self,
        share: (HostId, u32),
        start: Timestamp,
        used: Used,
        distribution: &Distribution,
    ) -> ReservedRoom {
        let Self { allocations, shape, .. } = self;
        let request =
            allocations.request_on(shape, &allocations.hosts[share.0]).unwrap_or_default();
        ReservedRoom::for_tasks(
            allocations,
            share,
            &request,
            start,
            used,
            &distribution.shared_used,
        )
    }

    pub fn unused_pools(self) -> PoolUse {
        vec![0; self.allocations.shared_used.len()].into()
    }

    /// What the job would get if the open hosts were idle.
    pub fn distribute_when_idle(self) -> Distribution {
        let hosts = self.allocations.hosts.iter().enumerate();
        let open = hosts.filter(|(_, host)| host.state == HostState::Ok);
        let rooms = open.map(|(id, _)| (id, self.room_with(id, &Used::default()))).collect();
        self.distribute_densely(self.layout.least_tasks(), rooms, self.unused_pools())
    }

    /// The tasks that could start on the host now, without delaying any of `reservations`.
    pub fn room_now(self, id: HostId, reservations: &Reservations, now: Timestamp) -> u32 {
        let (allocations, host) = (self.allocations, &self.allocations.hosts[id]);
        let Some(request) = allocations.could_take(self.shape, host, now) else { return 0 };
        if request.exclusive && !host.allocations.is_empty() {
            return 0;
        }
        let end = end_if_started(self.shape, now);
        let mut most = self.room_with(id, &host.used);
        for JobReservation { room, .. } in reservations.on(id) {
            if !outlasts(end, room.start) {
                continue;
            }
            // Which GPUs the tasks would get matters too, so each number of tasks is tried.
            let is_harmless = |&tasks: &u32| {
                let grant = host.used.next_grant(&*host.offer, &request, tasks);
                !room.is_crowded_by(allocations, id, &grant, end)
            };
            most = (1..=most).take_while(is_harmless).count() as u32;
        }
        most
    }

    /// The use of the shared resources that a job which starts now must allow for, including the
    /// reservations that it would outlast.
    pub fn pools_now(self, reservations: &Reservations, now: Timestamp) -> PoolUse {
        let (mut used, end) =
            (self.allocations.shared_used.clone(), end_if_started(self.shape, now));
        let outlasted = reservations.drawing().filter(|it| outlasts(end, it.room.start));
        for &(pool, then) in outlasted.flat_map(|reservation| &reservation.room.shared) {
            used[pool] = used[pool].max(then);
        }
        used.into()
    }

    /// As many of the job's least tasks as could start now on `hosts`.
    pub fn distribute_now(
        self,
        hosts: impl Iterator<Item = HostId>,
        reservations: &Reservations,
        now: Timestamp,
    ) -> Distribution {
        let rooms = hosts.map(|id| (id, self.room_now(id, reservations, now))).collect();
        self.distribute_densely(self.layout.least_tasks(), rooms, self.pools_now(reservations, now))
    }

    pub fn is_enough(self, distribution: &Distribution) -> bool {
        distribution.tasks() >= self.layout.least_tasks()
    }
}
