//! The orders in which hosts are searched, so that a search seldom looks at many.
//!
//! A host gets a new *stamp*, from a rising counter, whenever it may have gained room. A shape that
//! fitted nowhere at one stamp need only be tried on the *fresh* hosts, whose stamps are higher.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included, Unbounded};

use xce_model::Timestamp;
use xce_model::cluster::Placement;
use xce_model::resources::Resource;

use crate::reservation::latest_end;
use crate::stranding::GpuRoom;
use xce_model::allocations::{Host, HostId};

/// A host's free CPUs, and then how long ago it was last chosen. Packing goes up this order.
/// Spreading goes down it, and so rotates among equal hosts.
pub type RoomKey = (u32, Reverse<u64>, HostId);

#[derive(Default)]
pub struct HostIndex {
    entries: Vec<IndexedHost>,
    /// The hosts that take work, in the order of their free CPUs.
    by_room: BTreeSet<RoomKey>,
    /// Those of `by_room` that have no GPUs.
    plain_by_room: BTreeSet<RoomKey>,
    /// The same hosts by their free CPUs, and then their free memory.
    by_memory: BTreeSet<(u32, u64, HostId)>,
    /// The hosts that take work, by the next time at which an allocation is sure to end there.
    by_end: BTreeSet<(Timestamp, HostId)>,
    /// All hosts, by their latest stamp.
    by_stamp: BTreeMap<u64, HostId>,
    /// Those of `by_stamp` that take work and have a CPU free.
    with_cpus_by_stamp: BTreeMap<u64, HostId>,
    stamp: u64,
    turns: u64,
}

#[derive(Default, Clone)]
struct IndexedHost {
    /// Where the host is in the indexes, if it takes work.
    keys: Option<Keys>,
    next_end: NextEnd,
    stamp: u64,
    turn: u64,
    /// What is free, if the host takes work and has GPUs.
    gpu_room: Option<GpuRoom>,
}

#[derive(Clone, Copy)]
struct Keys {
    room: RoomKey,
    free_mem: u64,
    next_end: Timestamp,
    is_plain: bool,
}

/// The earliest time at which one of a host's allocations is sure to end, and how many have that time. The count
/// spares most changes a walk over all of them.
#[derive(Default, Clone)]
struct NextEnd {
    time: Timestamp,
    count: u32,
}

impl NextEnd {
    fn add(&mut self, time: Timestamp) {
        if self.count == 0 || time < self.time {
            *self = Self { time, count: 0 };
        }
        self.count += u32::from(time == self.time);
    }
}

/// Moves a host in one index from its old keys to its new ones.
fn rekey<K: Ord>(
    index: &mut BTreeSet<K>,
    both: [Option<Keys>; 2],
    key: impl Fn(Keys) -> Option<K>,
) {
    let [old, new] = both.map(|keys| keys.and_then(&key));
    if old != new {
        if let Some(old) = old {
            index.remove(&old);
        }
        index.extend(new);
    }
}

fn latest_first(by_stamp: &BTreeMap<u64, HostId>, since: u64) -> impl Iterator<Item = HostId> {
    by_stamp.iter().rev().take_while(move |(stamp, _)| **stamp > since).map(|(_, id)| *id)
}

impl IndexedHost {
    fn free_cpus(&self) -> u32 {
        self.keys.map_or(0, |keys| keys.room.0)
    }
}

impl HostIndex {
    /// Follows a change to the host's allocations, of which one may have replaced another.
    pub fn reallocate(
        &mut self,
        id: HostId,
        host: &Host,
        old_end: Option<Timestamp>,
        new_end: Option<Timestamp>,
    ) {
        let next_end = &mut self.entries[id].next_end;
        if let Some(end) = new_end {
            next_end.add(end);
        }
        if old_end == Some(next_end.time) {
            next_end.count -= 1;
            if next_end.count == 0 {
                *next_end = NextEnd::default();
                for allocation in host.allocations.values() {
                    next_end.add(latest_end(allocation));
                }
            }
        }
        self.update(id, host);
    }

    pub fn update(&mut self, id: HostId, host: &Host) {
        if self.entries.len() <= id {
            self.entries.resize(id + 1, IndexedHost::default());
        }
        let entry = &mut self.entries[id];
        let (had_cpus, old) = (entry.free_cpus() > 0, entry.keys);
        entry.gpu_room =
            (host.takes_work() && !host.offer.gpus.is_empty()).then(|| GpuRoom::of(host));
        entry.keys = host.takes_work().then(|| Keys {
            room: (host.free_cpus(), Reverse(entry.turn), id),
            free_mem: host.used.free(&*host.offer, Resource::Mem),
            next_end: entry.next_end.time,
            is_plain: entry.gpu_room.is_none(),
        });
        match (had_cpus, entry.free_cpus() > 0) {
            (true, false) => self.with_cpus_by_stamp.remove(&entry.stamp),
            (false, true) => self.with_cpus_by_stamp.insert(entry.stamp, id),
            _ => None,
        };
        let both = [old, entry.keys];
        rekey(&mut self.by_room, both, |it| Some(it.room));
        rekey(&mut self.plain_by_room, both, |it| it.is_plain.then_some(it.room));
        rekey(&mut self.by_memory, both, |it| Some((it.room.0, it.free_mem, id)));
        rekey(&mut self.by_end, both, |it| Some((it.next_end, id)));
    }

    /// Sends the host to the back of the rotation, from its next update on.
    pub fn take_turn(&mut self, id: HostId) {
        self.turns += 1;
        self.entries[id].turn = self.turns;
    }

    /// Gives the host a new stamp, so that shapes which did not fit there are tried again.
    pub fn refresh(&mut self, id: HostId) {
        self.stamp += 1;
        let old = std::mem::replace(&mut self.entries[id].stamp, self.stamp);
        self.by_stamp.remove(&old);
        self.by_stamp.insert(self.stamp, id);
        if self.with_cpus_by_stamp.remove(&old).is_some() {
            self.with_cpus_by_stamp.insert(self.stamp, id);
        }
    }

    pub fn stamp(&self) -> u64 {
        self.stamp
    }

    pub fn is_fresh(&self, id: HostId, since: u64) -> bool {
        self.entries[id].stamp > since
    }

    /// The hosts refreshed after `since`, latest first.
    pub fn fresh(&self, since: u64) -> impl Iterator<Item = HostId> {
        latest_first(&self.by_stamp, since)
    }

    /// Those of the [fresh](Self::fresh) hosts that take work and have a CPU free.
    pub fn fresh_with_cpus(&self, since: u64) -> impl Iterator<Item = HostId> {
        latest_first(&self.with_cpus_by_stamp, since)
    }

    pub fn room_key(&self, id: HostId) -> Option<RoomKey> {
        self.entries[id].keys.map(|keys| keys.room)
    }

    pub fn gpu_room(&self, id: HostId) -> Option<&GpuRoom> {
        self.entries.get(id)?.gpu_room.as_ref()
    }

    pub fn has_gpu_hosts(&self) -> bool {
        self.by_room.len() > self.plain_by_room.len()
    }

    pub fn has_free(&self, id: HostId, cpus: u32, mem: u64) -> bool {
        self.entries[id].keys.is_some_and(|keys| keys.room.0 >= cpus && keys.free_mem >= mem)
    }

    /// Whether any host has both free. Many may have CPUs left and no memory, and a search would try them all.
    pub fn has_room(&self, cpus: u32, mem: u64) -> bool {
        let with_most_mem = |&(free, ..): &(u32, u64, HostId)| {
            self.by_memory.range(..(free, 0, 0)).next_back().copied()
        };
        let best = std::iter::successors(self.by_memory.last().copied(), with_most_mem);
        best.take_while(|(free, ..)| *free >= cpus).any(|(_, free, _)| free >= mem)
    }

    pub fn most_free_cpus(&self) -> u32 {
        self.by_room.last().map_or(0, |(cpus, ..)| *cpus)
    }

    /// The hosts with at least `cpus` free, best first, from after `resume` if that is given.
    /// Packing leaves out the hosts that have GPUs, since more than their CPUs decides among those.
    pub fn with_room(
        &self,
        cpus: u32,
        placement: Placement,
        resume: Option<RoomKey>,
    ) -> impl Iterator<Item = RoomKey> {
        let least = (cpus, Reverse(u64::MAX), 0);
        let hosts = if placement == Placement::Pack { &self.plain_by_room } else { &self.by_room };
        let mut range = hosts.range(match (placement, resume.filter(|key| *key > least)) {
            (Placement::Pack, Some(key)) => (Excluded(key), Unbounded),
            (Placement::Spread, Some(key)) => (Included(least), Excluded(key)),
            (_, None) => (Included(least), Unbounded),
        });
        std::iter::from_fn(move || match placement {
            Placement::Pack => range.next().copied(),
            Placement::Spread => range.next_back().copied(),
        })
    }

    /// The hosts that take work, with the earliest time at which each frees anything.
    pub fn by_next_end(&self) -> impl Iterator<Item = (Timestamp, HostId)> {
        self.by_end.iter().copied()
    }
}
