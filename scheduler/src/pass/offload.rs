//! Making room for a job of a higher queue by having suspended jobs lend their GPUs.
//!
//! Moving a GPU's contents to the host takes seconds, and may fail. So the waiting job only reserves
//! the room, and starts in a later pass.

use std::cmp::Reverse;

use xce_model::account::Holding;
use xce_model::allocations::{Host, HostId, Losses};
use xce_model::cluster::Preempt;
use xce_model::resources::{GpuShare, Resource, ResourceRequest, Used};
use xce_model::scheduler_interface::{Activity, Allocation, Decision};
use xce_model::shape::Shape;
use xce_model::units::Size;

use super::Pass;
use super::order::Turn;
use super::place::HostSearch;
use super::preempt::HOSTS_COMPARED;
use super::victims::Right;

/// With less host memory to spare than this, no GPU's contents would fit.
const LEAST_ROOM: Size = Size(64 << 20);

struct OffloadPlan {
    host: HostId,
    request: ResourceRequest,
    /// The victims as they are once they have been told.
    victims: Vec<Allocation>,
    /// What is in use on the host once the victims have lent their GPUs.
    used: Used,
    holding: Holding,
}

fn as_lending(allocation: &Allocation, activity: Activity) -> Allocation {
    Allocation { activity, ..allocation.clone() }
}

fn exchange(used: &mut Used, old: &Allocation, new: &Allocation) {
    used.remove_allocation(old);
    used.add_allocation(new);
}

/// The most that the allocation can have on its GPUs, if their sizes are known.
fn most_gpu_mem(host: &Host, allocation: &Allocation) -> Option<u64> {
    let mem_of = |held: &GpuShare| {
        let device = host.offer.gpus.iter().find(|gpu| gpu.id == held.id)?;
        Some(device.mem_of(held.share).0).filter(|&bytes| bytes > 0)
    };
    allocation.grant.gpus.iter().map(mem_of).sum()
}

impl Pass<'_> {
    /// Returns whether the element has a reservation for GPUs that are being lent.
    pub(super) fn offload_for(&mut self, turn: Turn, search: &HostSearch) -> bool {
        let shape = self.scheduler.classes.all[turn.class].shape.clone();
        let hosts = self.scheduler.index.fresh(search.since).filter(|&id| search.avoid != Some(id));
        let plans = hosts.filter_map(|id| self.plan_offload(&shape, id)).take(HOSTS_COMPARED);
        let cost = |plan: &OffloadPlan| {
            plan.victims.iter().map(|it| it.grant.resources.gpus.0).sum::<u32>()
        };
        let Some(OffloadPlan { host, request, victims, used, holding }) =
            plans.min_by_key(|it| (cost(it), it.host))
        else {
            return false;
        };
        for victim in victims {
            self.decisions
                .push(Decision::Offload { attempt: victim.attempt, room: victim.offloaded });
            self.allocate_on_trial(host, victim);
        }
        self.reserve_for_element((turn.head.0, &shape), host, &request, used);
        self.promise(shape, holding);
        true
    }

    fn plan_offload(&self, shape: &Shape, id: HostId) -> Option<OffloadPlan> {
        let (allocations, host) =
            (&self.scheduler.allocations, &self.scheduler.allocations.hosts[id]);
        let is_contested = self.reservations.on(id).next().is_some();
        if !host.offer.offloads_gpus
            || is_contested
            || host.prefetch.is_some()
            || shape.request.exclusive
        {
            return None;
        }
        let request = allocations.could_take(shape, host, self.now)?.into_owned();
        let lacks = |used: &Used| allocations.shortage(used, host, &request).is_some();
        if request.gpu_share().0 == 0
            || allocations.shared_shortage(&allocations.shared_used, host, &request).is_some()
        {
            return None;
        }
        let holding = self.holding_within_limits(shape, &[(id, 1)]).ok()?;
        let all = host.allocations.values().map(|it| (id, it));
        let possible =
            self.possible_victims((shape, Right::Queue(Preempt::Suspend)), all, &Losses::new());
        let (mut used, mut lenders, mut is_under_way) = (host.used.clone(), Vec::new(), false);
        for other in host.allocations.values() {
            if other.activity == Activity::Offloading {
                exchange(&mut used, other, &as_lending(other, Activity::Offloaded));
                is_under_way = true;
            } else if possible.iter().any(|(_, victim)| victim.attempt == other.attempt) {
                let keeps_gpus = other.keeps_gpus || other.grant.gpus.is_empty();
                let lending = if keeps_gpus { Activity::Preempted } else { Activity::Offloaded };
                exchange(&mut used, other, &as_lending(other, lending));
                lenders.extend((!keeps_gpus).then_some(other));
            }
        }
        if lacks(&used) {
            return None;
        }
        // Start with all GPUs lent, and spare each job that leaves enough. The most important and the
        // oldest are spared first. CPUs can be had at once, when the waiting job starts.
        lenders.sort_by_key(|it| {
            (Reverse(allocations.queue_priority(&it.shape)), it.since, it.attempt)
        });
        let mut victims = Vec::new();
        for lender in lenders {
            let [lent, kept] =
                [Activity::Offloaded, Activity::Preempted].map(|it| as_lending(lender, it));
            exchange(&mut used, &lent, &kept);
            if lacks(&used) {
                exchange(&mut used, &kept, &lent);
                victims.push(as_lending(lender, Activity::Offloading));
            }
        }
        let mut spare = used.free(&*host.offer, Resource::Mem) - request.total(1, 1).mem.0;
        for (left, victim) in (1..=victims.len() as u64).rev().zip(&mut victims) {
            let room = (spare / left).min(most_gpu_mem(host, victim).unwrap_or(u64::MAX));
            if spare / left < LEAST_ROOM.0 {
                return None;
            }
            victim.offloaded = Size(room);
            used.resources.mem.0 += room;
            spare -= room;
        }
        (is_under_way || !victims.is_empty()).then_some(OffloadPlan {
            host: id,
            request,
            victims,
            used,
            holding,
        })
    }
}
