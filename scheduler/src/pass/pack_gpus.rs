//! Choosing among the hosts that have GPUs, by how little a job would strand there.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use xce_model::allocations::HostId;
use xce_model::resources::{Grant, ResourceRequest, Resources};
use xce_model::shape::Shape;

use super::Pass;
use super::place::HostSearch;

/// What a task would strand on a host, and then the host's free GPUs and CPUs. Less is better.
type Fit = (i32, u32, u32, HostId);

/// The hosts that one class has yet to try in a pass, the best first.
pub type RankedHosts = BinaryHeap<Reverse<Fit>>;

/// Differences of less than a tenth of a thousandth of a GPU are only rounding.
const STEPS_PER_THOUSANDTH: f32 = 10.0;

/// What one task takes, if that is the same on every host.
fn fixed_amounts(shape: &Shape) -> Option<Resources> {
    let request = &shape.request;
    let varies = shape.task_type.is_some()
        || request.whole_cores
        || request.exclusive
        || request.has_unsized_share()
        || request.per_host.mem == ResourceRequest::ALL_MEMORY;
    (!varies).then(|| request.total(1, 1))
}

impl Pass<'_> {
    fn fit(&self, shape: &Shape, fixed: Option<&Resources>, id: HostId) -> Option<Fit> {
        let scheduler = &*self.scheduler;
        let room = scheduler.index.gpu_room(id)?;
        let stranded = match fixed {
            Some(amounts) => scheduler.workload.stranded_by(room, amounts),
            None => {
                let host = &scheduler.allocations.hosts[id];
                let request = scheduler.allocations.request_on(shape, host).ok()?;
                scheduler.workload.stranded_by(room, &request.amounts(1, &*host.offer))
            }
        };
        Some(((stranded? * STEPS_PER_THOUSANDTH).round() as i32, room.gpus, room.cpus, id))
    }

    /// The hosts with GPUs that may have room for a task, of those refreshed after `since`.
    pub(super) fn rank_gpu_hosts(&self, shape: &Shape, since: u64) -> RankedHosts {
        let fixed = fixed_amounts(shape);
        let fit = |id| self.fit(shape, fixed.as_ref(), id).map(Reverse);
        match since {
            0 => (0..self.scheduler.allocations.hosts.len()).filter_map(fit).collect(),
            _ => self.scheduler.index.fresh_with_cpus(since).filter_map(fit).collect(),
        }
    }

    pub(super) fn find_gpu_host(
        &self,
        shape: &Shape,
        search: &mut HostSearch,
    ) -> Option<(HostId, Grant)> {
        let fixed = fixed_amounts(shape);
        let mut ranked =
            search.gpu_hosts.take().unwrap_or_else(|| self.rank_gpu_hosts(shape, search.since));
        let mut found = None;
        while found.is_none()
            && let Some(Reverse(known @ (.., id))) = ranked.pop()
        {
            // A host that has taken a job in this pass goes back to its new place in the order.
            let Some(fit) = self.fit(shape, fixed.as_ref(), id) else { continue };
            if fit == known {
                found = self.try_host(shape, id, search).map(|grant| (id, grant));
            }
            if fit != known || found.is_some() {
                ranked.push(Reverse(fit));
            }
        }
        search.gpu_hosts = Some(ranked);
        found
    }
}
