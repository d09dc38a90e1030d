//! Amounts of resources: what a job requests, what it is granted, and what is in use.
//!
//! The same arithmetic divides a host's offer among jobs, and a job's grant among its steps.

mod used;

use std::ops::{AddAssign, SubAssign};

use serde::{Deserialize, Serialize};

pub(crate) use used::tasks_fitting;
pub use used::{Capacity, Used};

use crate::gpu::{Gpu, GpuFilter};
use crate::units::{Gpus, Size};

/// Counted resources such as licences, sorted by name. No count is zero.
pub type NamedCounts = Vec<(String, u64)>;

/// An amount of each kind of resource. Arithmetic saturates.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Resources {
    pub cpus: u32,
    pub mem: Size,
    pub disk: Size,
    pub gpus: Gpus,
    /// Counted resources. Each belongs to the host, unless the cluster's settings declare it as
    /// shared.
    pub named: NamedCounts,
}

/// One kind of resource.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resource<'a> {
    Cpus,
    Mem,
    Disk,
    Gpus,
    Named(&'a str),
}

impl Resources {
    /// The amount of one resource: in CPUs, bytes, thousandths of a GPU, or units of a counted
    /// resource.
    #[inline]
    pub fn amount(&self, resource: Resource) -> u64 {
        match resource {
            Resource::Cpus => self.cpus.into(),
            Resource::Mem => self.mem.0,
            Resource::Disk => self.disk.0,
            Resource::Gpus => self.gpus.0.into(),
            Resource::Named(name) => {
                self.named.iter().find(|(own, _)| own == name).map_or(0, |(_, count)| *count)
            }
        }
    }

    /// The memory, unless none was requested.
    pub fn mem_limit(&self) -> Option<Size> {
        Some(self.mem).filter(|mem| mem.0 > 0)
    }

    pub fn times(&self, factor: u32) -> Self {
        let mut product = self.clone();
        product.combine(self, |amount, _| amount.saturating_mul(factor.into()));
        product
    }

    /// One of `parts` equal parts, rounded down.
    pub fn part(&self, parts: u32) -> Self {
        let mut part = self.clone();
        part.combine(self, |amount, _| amount / u64::from(parts.max(1)));
        part
    }

    /// Raises each amount to at least that in `other`.
    pub fn raise_to(&mut self, other: &Self) {
        self.combine(other, u64::max);
    }

    /// Applies `operation` to each pair of amounts. The operation must leave an amount alone if the
    /// other is 0.
    fn combine(&mut self, other: &Self, operation: impl Fn(u64, u64) -> u64) {
        let narrow = |own: u32, other: u32| {
            operation(own.into(), other.into()).try_into().unwrap_or(u32::MAX)
        };
        self.cpus = narrow(self.cpus, other.cpus);
        self.mem.0 = operation(self.mem.0, other.mem.0);
        self.disk.0 = operation(self.disk.0, other.disk.0);
        self.gpus.0 = narrow(self.gpus.0, other.gpus.0);
        for (name, count) in &other.named {
            match self.named.binary_search_by(|(own, _)| own.cmp(name)) {
                Ok(at) => self.named[at].1 = operation(self.named[at].1, *count),
                Err(at) => self.named.insert(at, (name.clone(), operation(0, *count))),
            }
        }
        self.named.retain(|(_, count)| *count > 0);
    }
}

impl AddAssign<&Self> for Resources {
    fn add_assign(&mut self, more: &Self) {
        self.combine(more, u64::saturating_add);
    }
}

impl SubAssign<&Self> for Resources {
    fn sub_assign(&mut self, less: &Self) {
        self.combine(less, u64::saturating_sub);
    }
}

/// What a job or a step asks for.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ResourceRequest {
    /// What each task needs. Its GPUs are whole devices, or a share of one.
    pub per_task: Resources,
    /// What is needed once on each host, however many tasks run there. Its GPUs are whole devices,
    /// and cannot go with GPUs per task.
    pub per_host: Resources,
    /// Shared resources that all of a parallel job's members hold together.
    pub per_job: NamedCounts,
    /// The job takes all the CPUs of a host on which nothing else runs.
    pub exclusive: bool,
    pub gpu_filter: Option<Box<GpuFilter>>,
    /// The CPUs are counted in cores, each with all of its threads.
    pub whole_cores: bool,
}

impl ResourceRequest {
    /// Stands in `per_host.mem` for all the memory of whichever host is chosen.
    pub const ALL_MEMORY: Size = Size(u64::MAX);

    /// What this many tasks take on this many hosts, apart from `per_job`.
    pub fn total(&self, tasks: u32, hosts: u32) -> Resources {
        let mut total = self.per_task.times(tasks);
        total += &self.per_host.times(hosts);
        total
    }

    /// What this many tasks take out of one capacity.
    pub fn amounts(&self, tasks: u32, capacity: &impl Capacity) -> Resources {
        let mut amounts = self.total(tasks, 1);
        if self.exclusive {
            amounts.cpus = amounts.cpus.max(capacity.cpus());
        }
        amounts
    }

    /// The grant for this many tasks, on the GPUs with these ids.
    pub fn grant(&self, tasks: u32, capacity: &impl Capacity, gpu_ids: Vec<String>) -> Grant {
        let share = self.gpu_share();
        let gpus = gpu_ids.into_iter().map(|id| GpuShare { id, share }).collect();
        Grant { resources: self.amounts(tasks, capacity), gpus }
    }

    /// How much the request takes of each GPU that it is given.
    pub fn gpu_share(&self) -> Gpus {
        Gpus(self.per_task.gpus.max(self.per_host.gpus).share())
    }

    /// That share, if the request names one that is less than a whole GPU.
    pub fn fraction_of_gpu(&self) -> Option<Gpus> {
        Some(self.gpu_share()).filter(|share| (1..Gpus::DEVICE).contains(&share.0))
    }

    pub fn admits_gpu(&self, gpu: &Gpu) -> bool {
        self.gpu_filter.as_ref().is_none_or(|filter| filter.admits(gpu, self.gpu_share()))
    }

    /// Whether the share of a GPU is known only once the host is.
    pub fn has_unsized_share(&self) -> bool {
        self.gpu_filter.as_ref().is_some_and(|filter| filter.sizes_the_share)
    }

    /// What such a share has come to in a grant.
    pub fn sized_share_in(&self, grant: &Grant) -> Option<Gpus> {
        grant.gpus.first().filter(|_| self.has_unsized_share()).map(|gpu| gpu.share)
    }

    /// The names of the counted resources in the request. A name may come more than once.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let all = self.per_task.named.iter().chain(&self.per_host.named).chain(&self.per_job);
        all.map(|(name, _)| name.as_str())
    }
}

/// What one member of a job holds on its host, or one step holds inside that member.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// The resources of all the tasks together.
    pub resources: Resources,
    /// The GPUs in the order of the tasks. Tasks that share a GPU each list it.
    pub gpus: Vec<GpuShare>,
}

/// A whole GPU, or a share of one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuShare {
    /// The device's id. See [`crate::gpu::Gpu::id`].
    pub id: String,
    pub share: Gpus,
}

impl Grant {
    pub fn of_cpus(cpus: u32) -> Self {
        Self { resources: Resources { cpus, ..Resources::default() }, gpus: Vec::new() }
    }

    /// The ids of the grant's GPUs, each once.
    pub fn gpu_ids(&self) -> Vec<String> {
        Capacity::gpus(self).map(|(id, _)| id.to_owned()).collect()
    }

    /// Whether the grant names a device for every GPU that it counts.
    pub fn has_all_gpus(&self) -> bool {
        let named: u64 = self.gpus.iter().map(|gpu| u64::from(gpu.share.0)).sum();
        named == u64::from(self.resources.gpus.0)
    }
}
