//! What a host offers, and how it is shown.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::gpu::{Gpu, GpuConfinement, GpuInfo, GpuStatus};
use crate::limits::LABEL_BYTES;
use crate::resources::{Capacity, Resource, Resources};
use crate::text::check_name;
use crate::units::{Gpus, Size};
use crate::{Invalid, Timestamp, invalid};

/// Everything that a worker declares about its host.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    pub cpus: u32,
    pub mem: Size,
    /// Free space in the scratch folder.
    pub disk: Size,
    pub gpus: Vec<Gpu>,
    pub labels: BTreeMap<String, String>,
    /// Counted resources of this host alone.
    pub resources: BTreeMap<String, u64>,
    pub types: BTreeMap<String, Cost>,
    pub types_only: bool,
    /// Set by a worker that is not root, and so can run only this user's jobs.
    pub only_user: Option<String>,
    pub containment: Containment,
    /// When the host's worker will stop whatever still runs, and leave.
    pub leaves_at: Option<Timestamp>,
    /// The newest level of the formats that the host's worker can read.
    pub level: u16,
    pub gpu_confinement: GpuConfinement,
    /// The driver can move a job's GPU memory to the host, and back.
    pub offloads_gpus: bool,
    /// The CPUs that one core has, or 0 if that is not known.
    pub threads_per_core: u32,
    /// Why the GPUs' driver cannot be asked, though it is installed.
    pub gpu_failure: Option<String>,
    pub platform: Option<Box<Platform>>,
}

/// What a daemon runs on.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Platform {
    /// The kernel's release, as `uname -r` prints it.
    pub kernel: String,
    pub glibc: Option<String>,
    /// The release of systemd, if that runs the machine and the daemon depends on it.
    pub systemd: Option<String>,
    /// The kind of file system that the state folder is on, if that is a network's.
    pub remote_state: Option<String>,
}

impl Capacity for Offer {
    #[inline]
    fn amount(&self, resource: Resource) -> u64 {
        match resource {
            Resource::Cpus => self.cpus.into(),
            Resource::Mem => self.mem.0,
            Resource::Disk => self.disk.0,
            Resource::Gpus => Gpus::whole(self.gpus_in_service().count() as u32).0.into(),
            Resource::Named(name) => self.resources.get(name).copied().unwrap_or(0),
        }
    }

    fn gpus(&self) -> impl Iterator<Item = (&str, Gpus)> {
        self.gpus_in_service().map(|gpu| (gpu.id.as_str(), Gpus::whole(1)))
    }

    fn devices(&self) -> &[Gpu] {
        &self.gpus
    }
}

/// What one task of a type takes on one host.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cost {
    pub cpus: u32,
    pub mem: Size,
    pub gpus: Gpus,
    pub resources: BTreeMap<String, u64>,
}

impl Default for Cost {
    fn default() -> Self {
        Self { cpus: 1, mem: Size(0), gpus: Gpus(0), resources: BTreeMap::new() }
    }
}

impl From<&Cost> for Resources {
    fn from(cost: &Cost) -> Self {
        let named = Vec::from_iter(cost.resources.clone());
        Self { cpus: cost.cpus, mem: cost.mem, disk: Size(0), gpus: cost.gpus, named }
    }
}

/// How a worker enforces a job's memory limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Containment {
    #[default]
    Sampling,
    Cgroup,
}

impl Containment {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sampling => "sampling",
            Self::Cgroup => "cgroup",
        }
    }
}

impl Offer {
    /// The label of a host that parallel jobs use only if they cannot start without it.
    pub const SUSPECT_LABEL: &str = "suspect";
    const MOST_CPUS: u32 = 1 << 16;
    pub const MOST_ENTRIES: usize = 1024;

    pub fn gpus_in_service(&self) -> impl Iterator<Item = &Gpu> {
        self.gpus.iter().filter(|gpu| gpu.fault.is_none())
    }

    pub fn check(&self) -> Result<(), Invalid> {
        if !(1..=Self::MOST_CPUS).contains(&self.cpus) {
            return Err(invalid!("a host must have 1 to {} CPUs", Self::MOST_CPUS));
        }
        let lists = [self.gpus.len(), self.labels.len(), self.resources.len(), self.types.len()];
        if lists.iter().any(|&length| length > Self::MOST_ENTRIES) {
            let most = Self::MOST_ENTRIES;
            return Err(invalid!(
                "a host may have at most {most} GPUs, labels, resources or types"
            ));
        }
        for (position, Gpu { id, model, uuid, links, pci_switch, fault, .. }) in
            self.gpus.iter().enumerate()
        {
            // The id of a MIG slice may hold slashes.
            check_name("GPU", &id.replace('/', "-"))?;
            for text in [model, uuid, pci_switch].into_iter().chain(fault) {
                check_label("GPU", text)?;
            }
            if links.len() > self.gpus.len() {
                return Err(invalid!("GPU {id} has links to devices that the host lacks"));
            }
            if self.gpus[..position].iter().any(|earlier| earlier.id == *id) {
                return Err(invalid!("GPU {id} is listed twice"));
            }
        }
        check_label("GPU", self.gpu_failure.as_deref().unwrap_or_default())?;
        if let Some(Platform { kernel, glibc, systemd, remote_state }) = self.platform.as_deref() {
            for text in [glibc, systemd, remote_state].into_iter().flatten().chain([kernel]) {
                check_label("platform", text)?;
            }
        }
        self.labels.iter().try_for_each(|(key, value)| check_label(key, value))?;
        self.resources.keys().try_for_each(|name| check_name("resource", name))?;
        for (name, cost) in &self.types {
            check_name("task type", name)?;
            if cost.cpus == 0 || !cost.gpus.is_valid() {
                return Err(invalid!("the task type {name} must cost at least one CPU"));
            }
            if let Some(lacking) = cost.resources.keys().find(|r| !self.resources.contains_key(*r))
            {
                return Err(invalid!(
                    "the task type {name} costs {lacking:?}, which the host does not declare"
                ));
            }
        }
        Ok(())
    }
}

pub fn check_label(key: &str, value: &str) -> Result<(), Invalid> {
    check_name("label", key)?;
    match value.len() > LABEL_BYTES {
        true => Err(invalid!("the label {key} is longer than {LABEL_BYTES} bytes")),
        false => Ok(()),
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum HostState {
    Ok,
    Closed,
    Draining,
    Unavail,
    Gone,
}

impl HostState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Closed => "closed",
            Self::Draining => "draining",
            Self::Unavail => "unavail",
            Self::Gone => "gone",
        }
    }
}

/// A row of `xcectl hosts`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostInfo {
    pub name: String,
    pub state: HostState,
    /// Why the host is closed or draining.
    pub reason: Option<String>,
    /// When the host entered its present state.
    pub since: Timestamp,
    /// The host's offer, with the administrator's labels merged in.
    pub offer: Offer,
    pub cpus_used: u32,
    pub mem_used: Size,
    pub disk_used: Size,
    /// The sum of all GPU shares in use, which need not be a valid request.
    pub gpus_used: Gpus,
    pub resources_used: BTreeMap<String, u64>,
    /// The number of attempts that hold resources on the host.
    pub jobs: u32,
    /// The worker's release.
    pub version: String,
    /// The status of each of the offer's GPUs, in the same order.
    pub gpu_statuses: Vec<GpuStatus>,
    /// The names of the present and future reservations that take in the host.
    pub reservations: Vec<String>,
}

impl HostInfo {
    pub fn gpu_rows(&self) -> impl Iterator<Item = GpuInfo> {
        let gpus = &self.offer.gpus;
        gpus.iter().zip(&self.gpu_statuses).map(move |(device, status)| {
            let (state, reason) = match status.held.0 {
                _ if device.fault.is_some() => ("failed", device.fault.clone()),
                _ if self.state != HostState::Ok => (self.state.name(), self.reason.clone()),
                0 => ("free", None),
                1..Gpus::DEVICE => ("shared", None),
                _ => ("used", None),
            };
            let peers = gpus.iter().zip(&device.links).filter(|(_, links)| **links > 0);
            let linked = peers.map(|(peer, _)| peer.id.clone()).collect();
            GpuInfo {
                host: self.name.clone(),
                device: device.clone(),
                linked,
                status: status.clone(),
                state,
                reason,
            }
        })
    }

    /// The mean utilisation of the GPUs that are measured, in percent.
    pub fn gpu_utilisation(&self) -> Option<u32> {
        let each =
            || self.gpu_statuses.iter().filter_map(|status| status.reading.as_ref()?.utilisation);
        each().map(u32::from).sum::<u32>().checked_div(each().count() as u32)
    }
}
