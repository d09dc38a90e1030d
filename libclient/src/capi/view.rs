//! The cluster as a policy in C sees it, kept up to date from the controller's changes.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char};

use xce_model::Timestamp;
use xce_model::allocations::{Allocations, Host, HostId};
use xce_model::job::Layout;
use xce_model::scheduler_interface::{Change, Decision, Demand, DemandId};
use xce_model::units::Gpus;

use super::strings::c_string;

/// A job's elements that wait for nothing but resources. Amounts are for one element. Fields may
/// be added at the end.
#[repr(C)]
pub struct xce_demand {
    pub job_id: u64,
    pub user: *const c_char,
    pub queue: *const c_char,
    pub priority: i32,
    /// How many elements may start now.
    pub count: u32,
    pub cpus: u32,
    /// The GPUs, in thousandths of a device.
    pub gpus: u32,
    /// The memory in bytes, or 0 if the job asked for none.
    pub mem: u64,
    /// The time limit in microseconds, or 0 if the job has none.
    pub time_limit: u64,
    /// When the job was submitted, in microseconds since the Unix epoch.
    pub submitted_at: u64,
    /// For a parallel job, the tasks that it needs to start, each with the amounts above. Otherwise 0.
    pub tasks: u32,
    /// The most tasks that one host may take.
    pub tasks_per_host: u32,
    /// How many hosts the tasks must be spread over evenly, or 0 if any number will do.
    pub hosts: u32,
}

/// A host that takes work, in the units of xce_demand. Fields may be added at the end.
#[repr(C)]
pub struct xce_host {
    pub name: *const c_char,
    pub cpus: u32,
    pub free_cpus: u32,
    pub gpus: u32,
    pub free_gpus: u32,
    pub mem: u64,
    pub free_mem: u64,
}

struct HeldDemand {
    demand: Demand,
    for_c: xce_demand,
    /// What `for_c` points into.
    _names: [CString; 2],
}

struct HeldHost {
    id: HostId,
    for_c: xce_host,
    /// What `for_c` points into.
    _name: CString,
}

#[derive(Default)]
pub(super) struct ClusterView {
    allocations: Allocations,
    demands: BTreeMap<DemandId, HeldDemand>,
    /// The keys of `demands`, so that they can be found by position.
    oldest_first: Vec<DemandId>,
    hosts: Vec<HeldHost>,
}

impl ClusterView {
    pub fn update(&mut self, changes: Vec<Change>) {
        for change in changes {
            match change {
                Change::Demand(demand) => {
                    self.demands.insert(demand.id, demand.into());
                }
                Change::DemandRemoved(id) => {
                    self.demands.remove(&id);
                }
                other => self.allocations.handle(&other),
            }
        }
        self.oldest_first = self.demands.keys().copied().collect();
        let open = self.allocations.hosts.iter().enumerate().filter(|(_, host)| host.takes_work());
        self.hosts = open.map(|(id, host)| HeldHost::new(id, host)).collect();
    }

    pub fn demand(&self, position: usize) -> Option<&xce_demand> {
        self.entry(position).map(|entry| &entry.for_c)
    }

    pub fn host(&self, position: usize) -> Option<&xce_host> {
        self.hosts.get(position).map(|host| &host.for_c)
    }

    pub fn fits(&self, demand: usize, host: usize) -> bool {
        self.entry(demand).zip(self.hosts.get(host)).is_some_and(|(entry, host)| {
            self.allocations.admit_element(&entry.demand.shape, host.id, Timestamp::now()).is_ok()
        })
    }

    /// The decision to start elements on a host, or `None` if either position is past the end.
    pub fn start(&self, demand: usize, host: usize, count: u32) -> Option<Decision> {
        let host = self.allocations.hosts[self.hosts.get(host)?.id].name.clone();
        Some(Decision::Start { demand: *self.oldest_first.get(demand)?, host, count })
    }

    /// The decision to start a parallel job. `tasks` has the count for the host at each position.
    pub fn start_parallel(&self, demand: usize, tasks: &[u32]) -> Option<Decision> {
        let shares =
            self.hosts.get(..tasks.len())?.iter().zip(tasks).filter(|(_, tasks)| **tasks > 0);
        let placements =
            shares.map(|(host, tasks)| (self.allocations.hosts[host.id].name.clone(), *tasks));
        Some(Decision::StartParallel {
            demand: *self.oldest_first.get(demand)?,
            placements: placements.collect(),
        })
    }

    fn entry(&self, position: usize) -> Option<&HeldDemand> {
        self.demands.get(self.oldest_first.get(position)?)
    }
}

impl From<Demand> for HeldDemand {
    fn from(demand: Demand) -> Self {
        let shape = &demand.shape;
        // Only `xce_scheduler_fits` can say what a request for each host leaves room for.
        let first_task = shape.request.total(1, shape.layout.is_none().into());
        let names = [&shape.user, &shape.queue].map(c_string);
        let for_c = xce_demand {
            job_id: demand.id.job.0,
            user: names[0].as_ptr(),
            queue: names[1].as_ptr(),
            priority: shape.priority,
            count: demand.count,
            cpus: first_task.cpus,
            gpus: first_task.gpus.0,
            mem: first_task.mem.0,
            time_limit: shape.time_limit.map_or(0, |limit| limit.as_micros() as u64),
            submitted_at: demand.submitted_at.0,
            tasks: shape.layout.map_or(0, Layout::least_tasks),
            tasks_per_host: shape.layout.map_or(0, Layout::most_per_host),
            hosts: shape.layout.and_then(Layout::least_hosts).unwrap_or(0),
        };
        Self { demand, for_c, _names: names }
    }
}

impl HeldHost {
    fn new(id: HostId, host: &Host) -> Self {
        let (name, offer) = (c_string(&host.name), &host.offer);
        let gpus = (offer.gpus_in_service().count() as u32).saturating_mul(Gpus::DEVICE);
        let for_c = xce_host {
            name: name.as_ptr(),
            cpus: offer.cpus,
            free_cpus: host.free_cpus(),
            gpus,
            free_gpus: host.used.free_gpus(&**offer).map(|(_, free)| free).sum(),
            mem: offer.mem.0,
            free_mem: offer.mem.0.saturating_sub(host.used.resources.mem.0),
        };
        Self { id, for_c, _name: name }
    }
}
