//! What is in use out of a capacity, and what more would fit.

use std::collections::BTreeMap;

use super::{Grant, Resource, ResourceRequest, Resources};
use crate::gpu::{Gpu, best_linked};
use crate::units::Gpus;

/// A source of resources: a host's offer or, for steps, a member's grant.
pub trait Capacity {
    /// The amount of one resource, in the units of [`Resources::amount`].
    fn amount(&self, resource: Resource) -> u64;

    /// Each GPU's id, with how much of that GPU there is.
    fn gpus(&self) -> impl Iterator<Item = (&str, Gpus)>;

    /// What is known of the GPUs. A grant knows nothing, as any of its devices will do for a step.
    fn devices(&self) -> &[Gpu] {
        &[]
    }

    fn cpus(&self) -> u32 {
        self.amount(Resource::Cpus) as u32
    }
}

impl Capacity for Grant {
    fn amount(&self, resource: Resource) -> u64 {
        self.resources.amount(resource)
    }

    fn gpus(&self) -> impl Iterator<Item = (&str, Gpus)> {
        let mut devices: Vec<(&str, Gpus)> = Vec::new();
        for gpu in &self.gpus {
            match devices.iter_mut().find(|(id, _)| *id == gpu.id) {
                Some((_, held)) => held.0 += gpu.share.0,
                None => devices.push((&gpu.id, gpu.share)),
            }
        }
        devices.into_iter()
    }
}

/// The sum of some grants. The sum is kept apart from the capacity, which can shrink below it.
///
/// A method's `is_local` picks the counted resources that the capacity must supply. The other
/// counted resources are shared, and their pools limit them.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Used {
    pub resources: Resources,
    /// The share in use of each GPU, by device id.
    gpus: BTreeMap<String, Gpus>,
}

/// How many tasks fit into `free` once `fixed` is taken out. Any number of tasks fit if they take
/// nothing.
#[inline]
pub(crate) fn tasks_fitting(free: u64, fixed: u64, each: u64) -> u32 {
    let Some(left) = free.checked_sub(fixed) else { return 0 };
    left.checked_div(each).and_then(|count| count.try_into().ok()).unwrap_or(u32::MAX)
}

impl Used {
    pub fn free(&self, capacity: &impl Capacity, resource: Resource) -> u64 {
        capacity.amount(resource).saturating_sub(self.resources.amount(resource))
    }

    /// Each GPU's id, with the thousandths that are free on it.
    pub fn free_gpus<'a>(
        &self,
        capacity: &'a impl Capacity,
    ) -> impl Iterator<Item = (&'a str, u32)> {
        let load = |id| self.gpus.get(id).map_or(0, |load| load.0);
        capacity.gpus().map(move |(id, has)| (id, has.0.saturating_sub(load(id))))
    }

    /// Those of [`Self::free_gpus`] that will do for the request.
    pub fn free_gpus_for<'a>(
        &self,
        capacity: &'a impl Capacity,
        request: &ResourceRequest,
    ) -> impl Iterator<Item = (&'a str, u32)> {
        let is_ruled_out =
            |id| capacity.devices().iter().any(|gpu| gpu.id == id && !request.admits_gpu(gpu));
        self.free_gpus(capacity)
            .filter(move |&(id, _)| request.gpu_filter.is_none() || !is_ruled_out(id))
    }

    /// How many tasks of the request this one resource has room for.
    fn room_in(
        &self,
        capacity: &impl Capacity,
        request: &ResourceRequest,
        resource: Resource,
    ) -> u32 {
        let (fixed, each) = (request.per_host.amount(resource), request.per_task.amount(resource));
        let free = match resource {
            Resource::Cpus if request.exclusive && self.resources.cpus > 0 => return 0,
            _ if fixed == 0 && each == 0 => return u32::MAX,
            // A share cannot span two devices, so what is left over on each is of no use.
            Resource::Gpus => {
                let share = request.gpu_share().0;
                self.free_gpus_for(capacity, request)
                    .map(|(_, free)| u64::from(free - free % share))
                    .sum()
            }
            _ => self.free(capacity, resource),
        };
        tasks_fitting(free, fixed, each)
    }

    /// How many tasks of the request would fit.
    pub fn room(
        &self,
        capacity: &impl Capacity,
        request: &ResourceRequest,
        is_local: impl Fn(&str) -> bool,
    ) -> u32 {
        let rooms = kinds(request.names(), is_local).map(|it| self.room_in(capacity, request, it));
        rooms.fold(u32::MAX, u32::min)
    }

    /// The first resource that has no room for even one task of the request.
    pub fn shortage<'a>(
        &self,
        capacity: &impl Capacity,
        request: &'a ResourceRequest,
        is_local: impl Fn(&str) -> bool,
    ) -> Option<Resource<'a>> {
        kinds(request.names(), is_local).find(|&it| self.room_in(capacity, request, it) == 0)
    }

    /// Whether the grant would fit, on the very GPUs that it names.
    pub fn has_room_for(
        &self,
        capacity: &impl Capacity,
        grant: &Grant,
        is_local: impl Fn(&str) -> bool,
    ) -> bool {
        let names = grant.resources.named.iter().map(|(name, _)| name.as_str());
        let is_free = |(wanted, share): (&str, Gpus)| {
            self.free_gpus(capacity).any(|(id, free)| id == wanted && free >= share.0)
        };
        kinds(names, is_local).all(|resource| match resource {
            Resource::Gpus => grant.has_all_gpus() && Capacity::gpus(grant).all(is_free),
            _ => grant.resources.amount(resource) <= self.free(capacity, resource),
        })
    }

    /// Chooses GPUs for this many tasks, or as many GPUs as there is room for. Whole ones are the
    /// best linked. A share goes to the fullest device with room for it, which keeps whole ones
    /// free.
    pub fn choose_gpus(
        &self,
        capacity: &impl Capacity,
        request: &ResourceRequest,
        tasks: u32,
    ) -> Vec<String> {
        let share = request.gpu_share().0;
        let Some(wanted) = request.total(tasks, 1).gpus.0.checked_div(share) else {
            return Vec::new();
        };
        let mut devices = Vec::from_iter(self.free_gpus_for(capacity, request));
        if let (Gpus::DEVICE, known @ [_, _, ..]) = (share, capacity.devices()) {
            let is_free = |&at: &usize| devices.contains(&(&known[at].id, share));
            let chosen =
                best_linked(known, (0..known.len()).filter(is_free).collect(), wanted as usize);
            return chosen.into_iter().map(|at| known[at].id.clone()).collect();
        }
        devices.sort_by_key(|(_, free)| *free);
        let shares = devices
            .into_iter()
            .flat_map(|(id, free)| std::iter::repeat_n(id, (free / share) as usize));
        shares.take(wanted as usize).map(String::from).collect()
    }

    /// The grant that this many tasks would get next.
    pub fn next_grant(
        &self,
        capacity: &impl Capacity,
        request: &ResourceRequest,
        tasks: u32,
    ) -> Grant {
        request.grant(tasks, capacity, self.choose_gpus(capacity, request, tasks))
    }

    pub fn add(&mut self, grant: &Grant) {
        self.resources += &grant.resources;
        for gpu in &grant.gpus {
            self.gpus.entry(gpu.id.clone()).or_default().0 += gpu.share.0;
        }
    }

    pub fn remove(&mut self, grant: &Grant) {
        self.resources -= &grant.resources;
        for gpu in &grant.gpus {
            let Some(load) = self.gpus.get_mut(&gpu.id) else { continue };
            load.0 = load.0.saturating_sub(gpu.share.0);
            if load.0 == 0 {
                self.gpus.remove(&gpu.id);
            }
        }
    }

    /// Counts every GPU of the capacity as full.
    pub fn fill_gpus(&mut self, capacity: &impl Capacity) {
        self.gpus = capacity.gpus().map(|(id, has)| (id.to_owned(), has)).collect();
    }
}

/// The kinds of resource to check, in the order in which a shortage is reported.
fn kinds<'a>(
    names: impl Iterator<Item = &'a str>,
    is_local: impl Fn(&str) -> bool,
) -> impl Iterator<Item = Resource<'a>> {
    let named = names.filter(move |name| is_local(name)).map(Resource::Named);
    [Resource::Cpus, Resource::Mem, Resource::Disk, Resource::Gpus].into_iter().chain(named)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::gpu::Gpu;
    use crate::host::Offer;
    use crate::units::Size;

    fn host(gpus: u32) -> Offer {
        let gpus = (0..gpus).map(|id| Gpu::named(id.to_string())).collect();
        Offer { cpus: 16, mem: Size(64), gpus, ..Offer::default() }
    }

    fn request(per_task: (u32, u64, u32), per_host: (u64, u32)) -> ResourceRequest {
        let amounts = |(cpus, mem, gpus)| Resources {
            cpus,
            mem: Size(mem),
            gpus: Gpus(gpus),
            ..Resources::default()
        };
        let (per_task, per_host) = (amounts(per_task), amounts((0, per_host.0, per_host.1)));
        ResourceRequest { per_task, per_host, ..ResourceRequest::default() }
    }

    #[test]
    fn gpus_for_a_host_stay_whole_whatever_its_tasks() {
        let (host, request) = (host(4), request((1, 0, 0), (0, 2000)));
        let mut used = Used::default();
        for expected in [["0", "1"], ["2", "3"]] {
            let grant = used.next_grant(&host, &request, 3);
            assert_eq!(grant.gpu_ids(), expected);
            assert!(grant.gpus.iter().all(|gpu| gpu.share == Gpus(Gpus::DEVICE)));
            used.add(&grant);
        }
        assert_eq!(used.shortage(&host, &request, |_| true), Some(Resource::Gpus));
    }

    #[test]
    fn a_share_goes_to_the_fullest_gpu_and_never_spans_two() {
        let (host, mut used) = (host(2), Used::default());
        used.add(&request((1, 0, 600), (0, 0)).grant(1, &host, vec!["1".into()]));
        let shares = request((1, 0, 400), (0, 0));
        assert_eq!(used.room(&host, &shares, |_| true), 3);
        assert_eq!(used.choose_gpus(&host, &shares, 3), ["1", "0", "0"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn exactly_as_many_tasks_fit_as_there_is_said_to_be_room_for(
            requests in prop::collection::vec(
                (1..4u32, 0..8u64, 0..20u64, prop::sample::select(&[(0, 0), (300, 0), (500, 0), (1000, 0), (2000, 0), (0, 1000), (0, 3000)])),
                1..12,
            ),
        ) {
            let (host, mut used, mut grants) = (host(5), Used::default(), Vec::new());
            for (cpus, mem, host_mem, (gpus, host_gpus)) in requests {
                let request = request((cpus, mem, gpus), (host_mem, host_gpus));
                let room = used.room(&host, &request, |_| true);
                let fits = |tasks| used.has_room_for(&host, &used.next_grant(&host, &request, tasks), |_| true);
                prop_assert!(room == 0 || fits(room));
                prop_assert!(!fits(room + 1));
                prop_assert_eq!(used.shortage(&host, &request, |_| true).is_some(), room == 0);
                if room > 0 {
                    let grant = used.next_grant(&host, &request, room.min(2));
                    prop_assert_eq!(Used::default().room(&grant, &request, |_| true), room.min(2));
                    used.add(&grant);
                    grants.push(grant);
                }
            }
            for grant in &grants {
                used.remove(grant);
            }
            prop_assert_eq!(used, Used::default());
        }
    }
}
