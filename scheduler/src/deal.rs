//! Dividing a parallel job's tasks among hosts.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use xce_model::Timestamp;
use xce_model::host::HostState;
use xce_model::job::Layout;
use xce_model::limits::MEMBERS;
use xce_model::schedule::Shape;

use crate::hold::{Hold, end_if_started, outlasts};
use xce_model::allocations::{Allocations, HostId, Used, shared_draws};

/// Hosts, each with a number of tasks.
pub type Shares = Vec<(HostId, u32)>;

pub struct Deal {
    pub shares: Shares,
    /// The use of the shared resources with those tasks added.
    pub shared_used: Vec<u64>,
}

impl Deal {
    pub fn tasks(&self) -> u32 {
        self.shares.iter().map(|(_, tasks)| tasks).sum()
    }
}

#[derive(Clone, Copy)]
pub struct Dealer<'a> {
    pub allocations: &'a Allocations,
    pub shape: &'a Shape,
    pub layout: Layout,
}

impl<'a> Dealer<'a> {
    /// An ordinary job is dealt as one task.
    pub fn new(allocations: &'a Allocations, shape: &'a Shape) -> Self {
        Self { allocations, shape, layout: shape.layout.unwrap_or(Layout::Packed { tasks: 1 }) }
    }

    /// Deals as many of `tasks` as it can. Each host in turn is asked to `claim` from a least to a
    /// most of them, and is held to what it answers.
    pub fn deal_by(
        self,
        tasks: u32,
        hosts: impl Iterator<Item = HostId> + Clone,
        mut shared_used: Vec<u64>,
        mut claim: impl FnMut(HostId, u32, u32) -> Option<u32>,
    ) -> Deal {
        let (allocations, mut shares, mut taken) =
            (self.allocations, Shares::new(), BTreeSet::new());
        for portion in self.layout.portions(tasks) {
            let mut left = portion.tasks;
            for id in hosts.clone() {
                if left == 0 || shares.len() == MEMBERS as usize {
                    break;
                }
                let host = &allocations.hosts[id];
                let Ok(need) = allocations.need_on(self.shape, host) else { continue };
                let most =
                    portion.most.min(left).min(allocations.shared_room(&need, host, &shared_used));
                let is_open = most >= portion.least && !taken.contains(&id);
                let Some(count) = is_open.then(|| claim(id, portion.least, most)).flatten() else {
                    continue;
                };
                for (position, each) in shared_draws(&allocations.conf, &need, &host.name) {
                    shared_used[position] += each * u64::from(count);
                }
                left -= count;
                taken.insert(id);
                shares.push((id, count));
            }
        }
        Deal { shares, shared_used }
    }

    /// `rooms` are hosts in the order of preference, each with the tasks that fit there.
    pub fn deal(self, tasks: u32, rooms: &[(HostId, u32)], shared_used: Vec<u64>) -> Deal {
        let by_host: std::collections::BTreeMap<_, _> = rooms.iter().copied().collect();
        let claim =
            |id, least, most: u32| Some(most.min(by_host[&id])).filter(|&count| count >= least);
        self.deal_by(tasks, rooms.iter().map(|(id, _)| *id), shared_used, claim)
    }

    /// The same onto as few hosts as can be, with the order deciding only among equals.
    pub fn deal_densely(self, tasks: u32, mut rooms: Shares, shared_used: Vec<u64>) -> Deal {
        let most = self.layout.most_per_host().min(tasks);
        rooms.retain(|(_, room)| *room > 0);
        rooms.sort_by_key(|(_, room)| Reverse(most.min(*room)));
        self.deal(tasks, &rooms, shared_used)
    }

    /// The tasks that would fit on the host if `used` were in use there.
    pub fn room_with(self, id: HostId, used: &Used) -> u32 {
        let host = &self.allocations.hosts[id];
        let room = self
            .allocations
            .need_on(self.shape, host)
            .map(|need| self.allocations.room(self.shape, &need, host, used));
        room.unwrap_or(0).min(self.layout.most_per_host())
    }

    pub fn nothing_shared(self) -> Vec<u64> {
        vec![0; self.allocations.shared_used.len()]
    }

    /// What it would get if the open hosts were idle.
    pub fn deal_when_idle(self) -> Deal {
        let open = self
            .allocations
            .hosts
            .iter()
            .enumerate()
            .filter(|(_, host)| host.state == HostState::Ok);
        let rooms = open.map(|(id, _)| (id, self.room_with(id, &Used::default()))).collect();
        self.deal_densely(self.layout.least_tasks(), rooms, self.nothing_shared())
    }

    /// The tasks that could start on the host now, without delaying any of `holds`.
    pub fn room_now(self, id: HostId, holds: &[Hold], now: Timestamp) -> u32 {
        let (allocations, shape, host) =
            (self.allocations, self.shape, &self.allocations.hosts[id]);
        let need = allocations
            .could_take(shape, host, now)
            .filter(|_| !shape.exclusive || host.allocations.is_empty());
        let Some(need) = need else { return 0 };
        let end = end_if_started(shape, now);
        let in_the_way =
            holds.iter().filter(|hold| hold.room.host == id && outlasts(end, hold.room.start));
        in_the_way.fold(self.room_with(id, &host.used), |most, hold| {
            // Which GPUs a task would get matters too, so they are tried one by one.
            let (mut used, mut room) = (host.used.clone(), hold.room.clone());
            let fits = |_: &u32| {
                let grant = host.member_holding(shape, &need, 1, &used);
                let is_crowding = room.is_crowded_by(allocations, id, &grant, end);
                used.take(&grant);
                room.used.take(&grant);
                !is_crowding
            };
            (0..most).take_while(fits).count() as u32
        })
    }

    /// The use of the shared resources that a start now has to reckon with.
    pub fn shared_now(self, holds: &[Hold], now: Timestamp) -> Vec<u64> {
        let (mut used, end) =
            (self.allocations.shared_used.clone(), end_if_started(self.shape, now));
        let outlasted = holds.iter().filter(|hold| outlasts(end, hold.room.start));
        for &(position, then) in outlasted.flat_map(|hold| &hold.room.shared) {
            used[position] = used[position].max(then);
        }
        used
    }

    /// As many of the job's least tasks as could start now on `hosts`.
    pub fn deal_now(
        self,
        hosts: impl Iterator<Item = HostId>,
        holds: &[Hold],
        now: Timestamp,
    ) -> Deal {
        let rooms = hosts.map(|id| (id, self.room_now(id, holds, now))).collect();
        self.deal_densely(self.layout.least_tasks(), rooms, self.shared_now(holds, now))
    }

    pub fn is_enough(self, deal: &Deal) -> bool {
        deal.tasks() >= self.layout.least_tasks()
    }
}
