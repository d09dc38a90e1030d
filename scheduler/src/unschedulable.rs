//! Why a shape could not run even on an idle cluster. That depends on the hosts alone, and on no policy.

use std::borrow::Cow;

use xce_model::allocations::{Allocations, Host, HostId};
use xce_model::host::HostState;
use xce_model::resources::{Resource, ResourceRequest, Used};
use xce_model::shape::Shape;
use xce_model::units::Gpus;

use crate::distribution::Distributor;
use crate::{PendingReason, ResourceAmount};

/// A host that a shape may use, and the shape's request on that host.
pub(crate) type Suitable<'a> = (HostId, &'a Host, Cow<'a, ResourceRequest>);

/// Why no open host could run the shape, even if the cluster were idle.
pub fn unschedulable_reason(allocations: &Allocations, shape: &Shape) -> Option<PendingReason> {
    let fitting = || {
        suitable(allocations, shape)
            .filter(|(_, host, request)| allocations.fits_when_idle(host, request))
    };
    if fitting().any(|(_, host, _)| host.state == HostState::Ok) {
        return gang_unschedulable_reason(allocations, shape);
    }
    let not_open = |(_, host, _): Suitable| PendingReason::HostsNotOpen {
        host: host.name.clone(),
        state: host.state,
    };
    let open = || suitable(allocations, shape).filter(|(_, host, _)| host.state == HostState::Ok);
    let too_few = || {
        let mut large_enough = open().filter(|(_, host, request)| {
            allocations.shortage(&Used::default(), host, request).is_none()
        });
        let (_, host, request) = large_enough.next()?;
        let (name, needs) = allocations.shared_shortage(&[], host, &request)?;
        let count = allocations
            .conf
            .shared_resource(&name, &host.name)
            .map_or(0, |at| allocations.conf.resources[at].count);
        Some(PendingReason::TooFewShared { name, needs, count })
    };
    let too_large = || {
        let (needs, host, has) =
            nearest_miss(allocations, open(), |_| Cow::Owned(Used::default()))?;
        let offer = &allocations.host(&host)?.offer;
        let failed = Gpus::whole((offer.gpus.len() - offer.gpus_in_service().count()) as u32);
        if let (ResourceAmount::Gpus(needs), ResourceAmount::Gpus(has)) = (&needs, &has)
            && needs.0 <= has.0 + failed.0
        {
            return Some(PendingReason::GpusFailed { host });
        }
        Some(PendingReason::TooLarge { needs, host, has })
    };
    (fitting().next().map(not_open).or_else(too_few).or_else(too_large))
        .or_else(|| suitable(allocations, shape).next().map(not_open))
        .or_else(|| Some(mismatch(allocations, shape)))
}

pub(crate) fn suitable<'a>(
    allocations: &'a Allocations,
    shape: &'a Shape,
) -> impl Iterator<Item = Suitable<'a>> {
    let present =
        allocations.hosts.iter().enumerate().filter(|(_, host)| host.state != HostState::Gone);
    present.filter_map(|(id, host)| Some((id, host, allocations.request_on(shape, host).ok()?)))
}

/// The mismatch of the host that passes the most checks.
fn mismatch(allocations: &Allocations, shape: &Shape) -> PendingReason {
    let present = allocations.hosts.iter().filter(|host| host.state != HostState::Gone);
    match present.filter_map(|host| allocations.request_on(shape, host).err()).max() {
        None => PendingReason::NoHosts,
        Some(mismatch) => PendingReason::Mismatch(Box::new(mismatch.explain(shape))),
    }
}

/// Finds the host that comes closest to fitting: the one that passes the most resource checks,
/// and has most of the resource that it lacks. Returns the amount needed, the host, and the
/// amount that it has.
pub(crate) fn nearest_miss<'a>(
    allocations: &Allocations,
    hosts: impl Iterator<Item = Suitable<'a>>,
    used: impl Fn(&'a Host) -> Cow<'a, Used>,
) -> Option<(ResourceAmount, String, ResourceAmount)> {
    let miss = |(_, host, request): Suitable<'a>| {
        let (used, offer) = (used(host), &*host.offer);
        let resource = allocations.shortage(&used, host, &request)?;
        let needs = ResourceAmount::of(resource, request.amounts(1, offer).amount(resource));
        let has = match resource {
            Resource::Gpus => {
                let share = request.gpu_share().0;
                let with_room =
                    used.free_gpus_for(offer, &request).filter(|(_, free)| *free >= share);
                Gpus::whole(with_room.count() as u32).0.into()
            }
            _ => used.free(offer, resource),
        };
        Some((needs, host, ResourceAmount::of(resource, has)))
    };
    let nearest =
        hosts.filter_map(miss).reduce(|best, other| if other.2 > best.2 { other } else { best });
    nearest.map(|(needs, host, has)| (needs, host.name.clone(), has))
}

/// Why all of the open hosts together could not run the job, even if they were idle.
pub(crate) fn gang_unschedulable_reason(
    allocations: &Allocations,
    shape: &Shape,
) -> Option<PendingReason> {
    let (layout, distributor) = (shape.layout?, Distributor::new(allocations, shape));
    let distribution = distributor.distribute_when_idle();
    if distributor.is_enough(&distribution) {
        return None;
    }
    let too_small = PendingReason::ClusterTooSmall {
        layout,
        within: shape.within.clone(),
        fit: distribution.tasks(),
    };
    Some(too_few_shared(allocations, shape).unwrap_or(too_small))
}

/// A shared resource of which the job's tasks together need more than all of its pools have.
fn too_few_shared(allocations: &Allocations, shape: &Shape) -> Option<PendingReason> {
    let needed = shape.request.per_task.times(shape.tasks().least_tasks()).named;
    needed.into_iter().find_map(|(name, needs)| {
        let pools = allocations.conf.resources.iter().filter(|pool| pool.name == name);
        let count = pools.map(|pool| pool.count).reduce(u64::saturating_add)?;
        (needs > count).then_some(PendingReason::TooFewShared { name, needs, count })
    })
}
