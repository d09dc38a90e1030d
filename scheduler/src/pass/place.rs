//! Finding a host for one element, and starting it there.

use std::sync::Arc;

use xce_model::AttemptId;
use xce_model::account::AccountId;
use xce_model::cluster::Placement;
use xce_model::resources::Grant;
use xce_model::scheduler_interface::{Allocation, Decision, DemandId};
use xce_model::shape::Shape;

use super::Pass;
use super::pack_gpus::RankedHosts;
use super::victims::Right;
use crate::host_index::RoomKey;
use crate::reservation::end_if_started;
use crate::shape_classes::{Class, ClassId};
use xce_model::allocations::{AdmissionRefusal, Breach, HostId};

/// Up to this many refreshed hosts are tried directly, instead of by a walk over all with room.
const FEW_HOSTS: usize = 16;

/// One class's search, over the elements that it starts in one pass.
#[derive(Default)]
pub struct HostSearch {
    /// Only hosts refreshed after this stamp can have room.
    pub since: u64,
    /// The host on which the job has just failed, if the job should stay off it.
    pub avoid: Option<HostId>,
    /// The host of the last element, under the key that it had before it took that element.
    last: Option<RoomKey>,
    /// An obstacle that stamps do not track, such as a shared resource, was in the way. A failure
    /// then says nothing about later passes.
    inconclusive: bool,
    /// The hosts with GPUs are ranked when the first element needs one.
    pub gpu_hosts: Option<RankedHosts>,
    /// The element must stay within this account's guarantee.
    pub guarantor: Option<AccountId>,
    /// The limits that have ruled out hosts with room.
    pub breaches: Vec<Breach>,
}

impl HostSearch {
    pub fn new(pass: &Pass, class: ClassId) -> Self {
        let classes = &pass.scheduler.classes;
        Self::of_shape(pass, &classes.all[class].shape, classes.checked(class))
    }

    pub fn of_shape(pass: &Pass, shape: &Shape, since: u64) -> Self {
        let avoid = pass.scheduler.avoided_host(shape, pass.now);
        let inconclusive = shape.avoid.is_some()
            || (shape.layout.is_some() && shape.request.names().next().is_some());
        Self { since, avoid, inconclusive, ..Self::anywhere() }
    }

    pub fn anywhere() -> Self {
        Self::default()
    }
}

/// The CPUs that a host must have free to be worth a try. What a task type costs is known only at
/// each host.
pub fn least_cpus(shape: &Shape) -> u32 {
    if shape.task_type.is_some() { 1 } else { shape.request.per_task.cpus }
}

fn least_mem(shape: &Shape) -> u64 {
    if shape.task_type.is_some() { 0 } else { shape.request.per_task.mem.0 }
}

impl Pass<'_> {
    pub(super) fn find_host(
        &self,
        class: &Class,
        search: &mut HostSearch,
    ) -> Option<(HostId, Grant)> {
        let (allocations, index, shape) =
            (&self.scheduler.allocations, &self.scheduler.index, &*class.shape);
        if !index.has_room(least_cpus(shape), least_mem(shape)) {
            return None;
        }
        if allocations.is_used_up(&shape.request) {
            search.inconclusive = true;
            return None;
        }
        let placement = class.queue.map(|queue| allocations.conf.queues[queue].placement)?;
        if placement == Placement::Spread || !index.has_gpu_hosts() {
            return self.find_host_by_cpus(shape, placement, search);
        }
        // Work without GPUs goes to their hosts only when no other has room.
        let plain = match shape.request.gpu_share().0 {
            0 => self.find_host_by_cpus(shape, placement, search),
            _ => None,
        };
        plain.or_else(|| self.find_gpu_host(shape, search))
    }

    fn find_host_by_cpus(
        &self,
        shape: &Shape,
        placement: Placement,
        search: &mut HostSearch,
    ) -> Option<(HostId, Grant)> {
        let (index, cpus) = (&self.scheduler.index, least_cpus(shape));
        let (since, last) = (search.since, search.last);
        let mut attempt = |key: RoomKey| Some((key, self.try_host(shape, key.2, search)?));
        let is_searched = |id| placement == Placement::Spread || index.gpu_room(id).is_none();
        let roomy = |id| index.room_key(id).filter(|(free, ..)| *free >= cpus && is_searched(id));

        let found = if index.fresh_with_cpus(since).nth(FEW_HOSTS).is_none() {
            let fitting = index.fresh_with_cpus(since).filter_map(roomy).filter_map(attempt);
            match placement {
                Placement::Pack => fitting.min_by_key(|(key, _)| *key),
                Placement::Spread => fitting.max_by_key(|(key, _)| *key),
            }
        } else {
            // Going on from the last host keeps a long array from passing the same ones again and
            // again. The walk from the start then catches those that have moved in the order.
            let same = last.filter(|_| placement == Placement::Pack).and_then(|(.., id)| roomy(id));
            let onward =
                last.into_iter().flat_map(|key| index.with_room(cpus, placement, Some(key)));
            let all = same.into_iter().chain(onward).chain(index.with_room(cpus, placement, None));
            all.filter(|&(.., id)| {
                index.is_fresh(id, since) && index.has_free(id, cpus, least_mem(shape))
            })
            .find_map(&mut attempt)
        };
        let (key, grant) = found?;
        search.last = Some(key);
        Some((key.2, grant))
    }

    pub(super) fn try_host(
        &self,
        shape: &Shape,
        id: HostId,
        search: &mut HostSearch,
    ) -> Option<Grant> {
        let allocations = &self.scheduler.allocations;
        if search.avoid == Some(id) {
            return None;
        }
        let admitted = allocations.admit_element(shape, id, self.now);
        search.inconclusive |= admitted == Err(AdmissionRefusal::SharedResource);
        if let Err(AdmissionRefusal::Limit(holder)) = admitted
            && search.breaches.iter().all(|known| known.holder != holder)
        {
            search.breaches.extend(self.holding_within_limits(shape, &[(id, 1)]).err());
        }
        let (grant, end) = (admitted.ok()?, end_if_started(shape, self.now));
        if let Some(account) = search.guarantor {
            self.holding_by_right((shape, Some(Right::Guarantee(account))), &[(id, 1)])?;
        }
        let drains = self.reservations.are_drained_by(
            allocations,
            &allocations.hosts[id],
            &grant.resources,
            end,
        );
        search.inconclusive |= drains;
        let crowds = self
            .reservations
            .on(id)
            .any(|reservation| reservation.room.is_crowded_by(allocations, id, &grant, end));
        (!drains && !crowds).then_some(grant)
    }

    pub(super) fn start(&mut self, demand: DemandId, shape: &Arc<Shape>, id: HostId, grant: Grant) {
        let host = &self.scheduler.allocations.hosts[id].name;
        match self.decisions.last_mut() {
            Some(Decision::Start { demand: same, host: there, count })
                if (*same, &*there) == (demand, host) =>
            {
                *count += 1
            }
            _ => self.decisions.push(Decision::Start { demand, host: host.clone(), count: 1 }),
        }
        let attempt = self.trial.new_attempt(demand.job);
        self.allocate_start(attempt, shape, id, grant);
    }

    pub(super) fn allocate_start(
        &mut self,
        attempt: AttemptId,
        shape: &Arc<Shape>,
        id: HostId,
        grant: Grant,
    ) {
        let scheduler = &mut *self.scheduler;
        let end = end_if_started(shape, self.now);
        if !self.reservations.is_empty() {
            let allocations = &scheduler.allocations;
            let (host, held) =
                (&allocations.hosts[id].name, allocations.pools_held_by(attempt.whole()));
            let per_job = allocations.pools_of(&shape.request.per_job, host);
            let mut draws = Vec::from_iter(per_job.filter(|(pool, _)| !held.contains(pool)));
            draws.extend(allocations.pools_of(&grant.resources.named, host));
            self.reservations.admit(id, &grant, &draws, end);
        }

        scheduler.index.take_turn(id);
        let host = scheduler.allocations.hosts[id].name.clone();
        self.allocate_on_trial(
            id,
            Allocation::started(attempt, host, shape.clone(), grant, self.now),
        );
    }

    /// Records that a class fits nowhere now.
    pub(super) fn note_failure(&mut self, id: ClassId, search: &HostSearch) {
        self.note_limits(id, &search.breaches);
        if !search.inconclusive {
            self.scheduler.classes.all[id].checked = self.scheduler.index.stamp();
        }
    }
}
