//! A shortcut for backfilling. After one job has ended, a thousand shapes may wait and hardly any
//! fit the room that it left. A few comparisons rule those out before they are put in order.

use xce_model::Timestamp;
use xce_model::cluster::QueueConf;
use xce_model::resources::ResourceRequest;
use xce_model::units::Gpus;

use super::Pass;
use super::place::FEW_HOSTS;
use crate::Scheduler;
use crate::reservation::{end_if_started, outlasts};
use crate::shape_classes::ClassId;
use xce_model::allocations::HostId;
use xce_model::resources::Used;

/// The room on the hosts that have been refreshed since the last pass.
pub struct Gaps {
    gaps: Vec<Gap>,
    since: u64,
    now: Timestamp,
}

struct Gap {
    free: Free,
    /// The start of the host's reservation, if it has one, and what is left for a job that still
    /// runs then.
    reserved: Option<(Timestamp, Free)>,
}

struct Free {
    cpus: u32,
    mem: u64,
    /// The most that is free of one GPU, and of all.
    gpu_share: u32,
    gpus: u32,
}

impl Free {
    fn covers(&self, request: &ResourceRequest) -> bool {
        let gpus = match request.has_unsized_share() {
            true => 1,
            false => request.per_task.gpus.0 + request.per_host.gpus.0,
        };
        request.per_task.cpus <= self.cpus
            && request.per_task.mem.0 <= self.mem
            && gpus <= self.gpus
            && gpus.min(Gpus::DEVICE) <= self.gpu_share
    }
}

impl Pass<'_> {
    /// Returns `None` if the shortcut would not pay, or if a class that fits nowhere has more to do
    /// in its turn: preempt, shrink an elastic job, or revoke a prefetch queue.
    pub(super) fn gaps(&self, queue: &QueueConf) -> Option<Gaps> {
        let Scheduler { allocations, index, prefetching_hosts, elastic_jobs, .. } =
            &*self.scheduler;
        if queue.preempt.is_some()
            || !prefetching_hosts.is_empty()
            || !elastic_jobs.is_empty()
            || index.fresh(self.since).nth(FEW_HOSTS).is_some()
        {
            return None;
        }
        let gap = |id: HostId| {
            let offer = &allocations.hosts[id].offer;
            let free = |used: &Used| Free {
                cpus: offer.cpus.saturating_sub(used.resources.cpus),
                mem: offer.mem.0.saturating_sub(used.resources.mem.0),
                gpu_share: used.free_gpus(&**offer).map(|(_, free)| free).max().unwrap_or(0),
                gpus: used.free_gpus(&**offer).map(|(_, free)| free).sum(),
            };
            let reservation =
                self.reservations.iter().find(|reservation| reservation.room.host == id);
            Gap {
                free: free(&allocations.hosts[id].used),
                reserved: reservation
                    .map(|reservation| (reservation.room.start, free(&reservation.room.used))),
            }
        };
        Some(Gaps {
            gaps: index.fresh(self.since).map(gap).collect(),
            since: self.since,
            now: self.now,
        })
    }
}

impl Gaps {
    /// Returns false only if the class certainly cannot start. The class is then marked as checked,
    /// as its turn would have marked it.
    pub fn may_take(&self, scheduler: &mut Scheduler, class: ClassId) -> bool {
        let class = &mut scheduler.classes.all[class];
        let (request, end) = (&class.shape.request, end_if_started(&class.shape, self.now));
        let fits = |gap: &Gap| {
            gap.free.covers(request)
                && gap
                    .reserved
                    .as_ref()
                    .is_none_or(|(start, left)| !outlasts(end, *start) || left.covers(request))
        };
        let judged = class.checked >= self.since
            && !class.is_unschedulable
            && class.shape.task_type.is_none();
        let ruled_out = judged && !self.gaps.iter().any(fits);
        if ruled_out {
            class.checked = scheduler.index.stamp();
        }
        !ruled_out
    }
}
