//! A shortcut for backfilling. After one job has ended, thousands of shapes may wait and hardly any
//! fit the room that it left. A few comparisons rule those out before they are put in order.

use xce_model::Timestamp;
use xce_model::allocations::HostId;
use xce_model::resources::Used;
use xce_model::units::Gpus;

use super::Pass;
use super::place::FEW_HOSTS;
use crate::Scheduler;
use crate::fair_share::{NodeId, ROOT};
use crate::shape_classes::{Child, Summary};

/// The classes of one queue that may fit somewhere, and the nodes that lead to them.
pub struct Candidates {
    classes: Vec<bool>,
    nodes: Vec<bool>,
}

impl Candidates {
    pub fn include(&self, child: Child) -> bool {
        match child {
            Child::Class(class) => self.classes[class],
            Child::Node(node) => self.nodes[node],
        }
    }
}

/// The room on a host that has been refreshed since the last pass.
struct Gap {
    free: Free,
    /// If the host has a reservation: the time limit, in microseconds, from which a job would still run at its
    /// start, and what is left for such a job.
    reserved: Option<(u64, Free)>,
}

struct Free {
    cpus: u32,
    mem: u64,
    /// The most that is free of one GPU, and of all.
    gpu_share: u32,
    gpus: u32,
}

// These tests use `&` and `|`, because a processor cannot predict their branches.
impl Free {
    #[inline]
    fn covers(&self, class: &Summary) -> bool {
        (class.cpus <= self.cpus)
            & (class.mem <= self.mem)
            & (class.gpus <= self.gpus)
            & (class.gpus.min(Gpus::DEVICE) <= self.gpu_share)
    }
}

impl Gap {
    #[inline]
    fn may_take(&self, class: &Summary) -> bool {
        let spares =
            |(too_long, left): &(u64, Free)| (class.time_limit < *too_long) | left.covers(class);
        self.free.covers(class) & self.reserved.as_ref().is_none_or(spares)
    }
}

impl Pass<'_> {
    fn gap(&self, id: HostId) -> Gap {
        let host = &self.scheduler.allocations.hosts[id];
        let free = |used: &Used| Free {
            cpus: host.offer.cpus.saturating_sub(used.resources.cpus),
            mem: host.offer.mem.0.saturating_sub(used.resources.mem.0),
            gpu_share: used.free_gpus(&*host.offer).map(|(_, free)| free).max().unwrap_or(0),
            gpus: used.free_gpus(&*host.offer).map(|(_, free)| free).sum(),
        };
        let room = self.reservations.iter().map(|it| &it.room).find(|room| room.host == id);
        let too_long = |start: Timestamp| {
            if start == Timestamp::NEVER { 0 } else { start.0.saturating_sub(self.now.0) + 1 }
        };
        Gap {
            free: free(&host.used),
            reserved: room.map(|room| (too_long(room.start), free(&room.used))),
        }
    }

    /// Leaves out only the classes that certainly cannot start, and marks them as checked, as their turns would
    /// have. Returns `None` if the shortcut would not pay, or if a class that fits nowhere has more to do in its
    /// turn: preempt, shrink an elastic job, or revoke a prefetch queue.
    pub(super) fn candidates(&mut self, queue: usize) -> Option<Candidates> {
        let Scheduler { allocations, index, prefetching_hosts, elastic_jobs, .. } =
            &*self.scheduler;
        if allocations.conf.queues[queue].preempt.is_some()
            || !prefetching_hosts.is_empty()
            || !elastic_jobs.is_empty()
            || index.fresh(self.since).nth(FEW_HOSTS).is_some()
        {
            return None;
        }
        let gaps = index.fresh(self.since).map(|id| self.gap(id));
        let (gaps, stamp) = (Vec::from_iter(gaps.filter(|gap| gap.free.cpus > 0)), index.stamp());
        let Scheduler { classes, shares, .. } = &mut *self.scheduler;
        let mut found = Candidates {
            classes: vec![false; classes.summaries.len()],
            nodes: vec![false; shares.node_count()],
        };
        let since = self.since;
        for (id, class) in classes.summaries.iter_mut().enumerate() {
            let is_listed = class.listed_in == Some(queue as u16);
            let is_judged = (class.checked >= since) & !class.is_unschedulable & !class.has_type;
            let is_ruled_out =
                is_judged & !gaps.iter().fold(false, |any, gap| any | gap.may_take(class));
            class.checked = if is_listed & is_ruled_out { stamp } else { class.checked };
            if !is_listed | is_ruled_out {
                continue;
            }
            found.classes[id] = true;
            let mut node = class.parent as NodeId;
            while node != ROOT && !std::mem::replace(&mut found.nodes[node], true) {
                node = shares.parent(node);
            }
        }
        Some(found)
    }
}
