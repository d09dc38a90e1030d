//! The host's GPUs: finding them, measuring them, watching their health, and moving their contents.
//!
//! One thread of the daemon, the [`monitor`], talks to the drivers. The daemon passes each round of
//! [`Sample`]s on to the shepherds, and each shepherd judges its own job by them.

mod amd;
mod health;
mod inventory;
pub mod monitor;
mod numbering;
mod nvidia;
pub mod offload;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use xce_model::gpu::{Gpu, GpuReading};
use xce_model::units::Size;

pub use inventory::{GpuView, Inventory};

use crate::processes::Pid;

pub const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

/// A device as its driver reports it.
#[derive(Debug, Clone, Default, PartialEq)]
struct Device {
    /// The device as it is offered, but for its links.
    gpu: Gpu,
    /// The id under which a driver lists the device now, if one does.
    drivers_id: Option<String>,
    /// For a MIG instance, the id of the GPU that it is a part of.
    parent: Option<String>,
    /// The number of direct links to other devices, by their ids.
    links: BTreeMap<String, u8>,
    /// The files through which a process uses the device.
    files: Vec<PathBuf>,
}

/// What a driver says of one device at one moment.
#[derive(Debug, Default)]
struct Measurement {
    utilisation: Option<u8>,
    mem_used: Size,
    energy: Energy,
    /// The processes that use the device, with the memory that each holds there.
    processes: Vec<(Pid, Size)>,
    /// The uncorrectable memory errors since the driver was loaded.
    memory_errors: u64,
    is_lost: bool,
}

impl Measurement {
    fn lost() -> Self {
        Self { is_lost: true, ..Self::default() }
    }
}

#[derive(Debug, Default, Clone, Copy)]
enum Energy {
    #[default]
    Unknown,
    /// Millijoules since the driver was loaded.
    Total(u64),
    Milliwatts(u64),
}

/// What one device has done since the last round.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename = "GpuSample")]
pub struct Sample {
    pub reading: GpuReading,
    pub interval: Duration,
    pub millijoules: u64,
    pub processes: Vec<GpuProcess>,
    /// The device has failed, so nothing that is computed on it can be trusted.
    pub has_failed: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GpuProcess {
    pub pid: Pid,
    pub mem: Size,
    /// A job's shepherd is among the ancestors of each of the job's processes. There are none if the
    /// process cannot be traced, and it may then be any job's.
    pub ancestors: Vec<Pid>,
}

fn read_text(path: impl AsRef<Path>) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().into())
}

fn read_number<T: std::str::FromStr>(path: impl AsRef<Path>) -> Option<T> {
    read_text(path)?.parse().ok()
}

/// The names in a folder, or none if it cannot be read.
fn names_in(folder: impl AsRef<Path>) -> impl Iterator<Item = String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

impl Device {
    /// Adds what Linux knows of any PCI device, from the device's folder in sysfs.
    fn locate(&mut self, folder: &Path) {
        self.gpu.numa_node = read_number(folder.join("numa_node"));
        // The real path leads from the root complex, through a root port and any switches, to the
        // device.
        let path = folder.canonicalize().unwrap_or_default();
        let parts = path.iter().filter_map(|part| part.to_str());
        let addresses = Vec::from_iter(parts.skip_while(|part| !part.starts_with("pci")).skip(1));
        if let [_root_port, switch, _, _, ..] = addresses[..] {
            self.gpu.pci_switch = switch.into();
        }
        let is_node = |name: &String| name.starts_with("card") || name.starts_with("renderD");
        let nodes = names_in(folder.join("drm")).filter(is_node);
        self.files.extend(nodes.map(|name| Path::new("/dev/dri").join(name)));
    }
}
