//! GPUs: the devices of a host, what a job asks of them, and what it does with them.

mod filter;
mod links;
mod usage;

use serde::{Deserialize, Serialize};

pub use filter::{GpuFilter, names_model};
pub(crate) use links::best_linked;
pub use usage::{GpuOffence, GpuReading, GpuUse};

use crate::JobId;
use crate::units::{Gpus, Size};

/// One GPU, or one MIG instance. An attribute that is not known is empty, or zero.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    /// The id that `CUDA_VISIBLE_DEVICES` takes outside of a confined job.
    pub id: String,
    pub model: String,
    pub mem: Size,
    pub uuid: String,
    pub numa_node: Option<u16>,
    /// The number of NVLink or xGMI links to each of the host's GPUs, in the order of its offer.
    pub links: Vec<u8>,
    /// The address of the PCIe switch that the device is behind.
    pub pci_switch: String,
    /// Why the device is out of service, if it is.
    pub fault: Option<String>,
}

impl Gpu {
    pub fn named(id: impl Into<String>) -> Self {
        Self { id: id.into(), ..Self::default() }
    }

    /// The memory that goes with a share of this device.
    pub fn mem_of(&self, share: Gpus) -> Size {
        Size((u128::from(self.mem.0) * u128::from(share.share()) / u128::from(Gpus::DEVICE)) as u64)
    }
}

/// What keeps a host's jobs from the GPUs that they were not given.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum GpuConfinement {
    /// Nothing but `CUDA_VISIBLE_DEVICES`.
    #[default]
    Variable,
    /// The worker watches the devices' processes, and ends a job that trespasses.
    Watched,
    /// The job cannot open the other devices, since its mount namespace hides them.
    Kernel,
}

impl GpuConfinement {
    pub fn name(self) -> &'static str {
        match self {
            Self::Variable => "variable",
            Self::Watched => "watched",
            Self::Kernel => "kernel",
        }
    }
}

/// What is going on on one device.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuStatus {
    /// The sum of the shares that jobs hold.
    pub held: Gpus,
    pub jobs: Vec<JobId>,
    /// The worker's latest reading, if it can measure the device.
    pub reading: Option<GpuReading>,
}

/// A row of `xcectl gpus`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GpuInfo {
    pub host: String,
    pub device: Gpu,
    /// The ids of the devices that this one is linked to.
    pub linked: Vec<String>,
    pub status: GpuStatus,
    /// `free`, `shared`, `used` or `failed`, or the state of a host that takes no work.
    pub state: &'static str,
    pub reason: Option<String>,
}
