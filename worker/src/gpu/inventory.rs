//! Which of the host's devices the worker offers, and what each job may see of them.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use xce_model::gpu::{Gpu, GpuConfinement};
use xce_model::host::Offer;
use xce_model::job::variables;
use xce_model::units::{Gpus, Size};
use xce_model::worker_settings::{GpuSettings, WorkerSettings, split_gpu_ids};
use xce_protocol::message::Assignment;

use super::Device;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Inventory {
    /// Every known device in the order in which CUDA or ROCm numbers them, and then the others.
    devices: Vec<Device>,
    offered: Vec<Offered>,
    confinement: GpuConfinement,
    pub(super) can_offload: bool,
    /// Why a driver that is installed cannot be asked.
    pub(super) failure: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Offered {
    /// The id under which the device is offered, which may be its UUID.
    pub id: String,
    /// The device's position in [`Inventory::devices`].
    position: usize,
    /// The driver's id for the device, if a driver reports it.
    pub detected_as: Option<String>,
    /// A driver has reported the device, and no longer does.
    pub is_missing: bool,
}

/// What one attempt may see and use of the host's GPUs.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct GpuView {
    pub own: Vec<OwnGpu>,
    /// The files of the other devices.
    pub hidden: Vec<PathBuf>,
    /// The attempt's devices are sampled.
    pub is_measured: bool,
    /// The attempt is ended if it takes what it was not given.
    pub is_enforced: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OwnGpu {
    pub id: String,
    /// The id by which the job's programs know the device.
    visible_as: String,
    pub share: Gpus,
    /// The memory that goes with the share, if the device is shared and its size is known.
    pub mem_limit: Option<Size>,
    pub numa_node: Option<u16>,
}

impl GpuView {
    /// The value of `CUDA_VISIBLE_DEVICES` that names these of the attempt's devices.
    pub fn visible_ids(&self, ids: &[String]) -> String {
        let visible = ids.iter().map(|id| {
            self.own.iter().find(|gpu| gpu.id == *id).map_or(id.as_str(), |gpu| &gpu.visible_as)
        });
        Vec::from_iter(visible).join(",")
    }
}

/// The ids that the settings or the worker's own `CUDA_VISIBLE_DEVICES` restrict it to.
pub(super) fn chosen_ids(settings: &WorkerSettings) -> Option<Vec<String>> {
    if let Some(ids) = &settings.gpus {
        return Some(ids.iter().map(|id| id.0.clone()).collect());
    }
    if !settings.gpu.is_empty() {
        return Some(settings.gpu.iter().map(|table| table.id.0.clone()).collect());
    }
    Some(visible_gpus(&std::env::var(variables::GPUS).ok()?))
}

/// As for CUDA, the list ends at the first entry that names no device, such as `-1`.
fn visible_gpus(list: &str) -> Vec<String> {
    let is_id =
        |id: &String| id.parse::<u32>().is_ok() || id.starts_with("GPU-") || id.starts_with("MIG-");
    split_gpu_ids(list).take_while(is_id).collect()
}

impl Device {
    /// As for CUDA, the start of a UUID is enough.
    fn is_named(&self, id: &str) -> bool {
        self.gpu.id == id || (id.len() > "GPU-".len() && self.gpu.uuid.starts_with(id))
    }

    /// What a `[[gpu]]` table says takes the place of what was detected.
    fn declare(&mut self, table: &GpuSettings) {
        if let Some(model) = &table.model {
            self.gpu.model.clone_from(&model.0);
        }
        self.gpu.mem = table.mem.unwrap_or(self.gpu.mem);
        self.gpu.numa_node = table.numa_node.or(self.gpu.numa_node);
        self.links.extend(table.linked.iter().map(|peer| (peer.0.clone(), 1)));
        self.files.extend_from_slice(&table.files);
    }
}

impl Inventory {
    /// `can_hide` says whether the worker may make mount namespaces.
    pub(super) fn new(settings: &WorkerSettings, mut devices: Vec<Device>, can_hide: bool) -> Self {
        let detected = devices.len();
        for table in &settings.gpu {
            let position = position_or_add(&mut devices, &table.id.0);
            devices[position].declare(table);
        }
        let all = || {
            // The offer keeps its order when a device goes missing.
            let mut all = Vec::from_iter(&devices);
            all.sort_by_key(|it| it.parent.as_ref().unwrap_or(&it.gpu.id).parse::<u32>().ok());
            all.into_iter().map(|device| device.gpu.id.clone()).collect()
        };
        let mut offered = Vec::new();
        for id in chosen_ids(settings).unwrap_or_else(all) {
            let instances = devices.iter().filter(|device| device.parent.as_ref() == Some(&id));
            let instances = Vec::from_iter(instances.map(|device| device.gpu.id.clone()));
            for id in if instances.is_empty() { vec![id] } else { instances } {
                let position = position_or_add(&mut devices, &id);
                let detected_as = devices[position].drivers_id.clone();
                let is_missing = position < detected && detected_as.is_none();
                offered.push(Offered { id, position, detected_as, is_missing });
            }
        }
        for device in &mut devices {
            device.files.retain(|file| file.exists());
        }
        let working = || offered.iter().filter(|it| devices[it.position].gpu.fault.is_none());
        let confinement = match working().next() {
            _ if settings.confine_gpus == Some(false) => GpuConfinement::Variable,
            Some(_) if can_hide && working().all(|it| !devices[it.position].files.is_empty()) => {
                GpuConfinement::Kernel
            }
            Some(_) if working().all(|it| it.detected_as.is_some()) => GpuConfinement::Watched,
            _ => GpuConfinement::Variable,
        };
        Self { devices, offered, confinement, can_offload: false, failure: None }
    }

    pub(super) fn offered(&self) -> &[Offered] {
        &self.offered
    }

    /// Takes devices out of service for the causes that `fault_of` gives for their ids.
    pub(super) fn with_faults(mut self, fault_of: impl Fn(&str) -> Option<String>) -> Self {
        for Offered { id, position, .. } in &self.offered {
            let fault = &mut self.devices[*position].gpu.fault;
            *fault = fault_of(id).or(fault.take());
        }
        self
    }

    pub fn describe_in(&self, offer: &mut Offer) {
        let links = |own: &Offered, peer: &Offered| {
            let to = |from: &Offered, to: &Offered| {
                self.devices[from.position].links.get(&self.devices[to.position].gpu.id).copied()
            };
            to(own, peer).max(to(peer, own)).unwrap_or(0)
        };
        let describe = |own: &Offered| {
            let mut links = Vec::from_iter(self.offered.iter().map(|peer| links(own, peer)));
            if links.iter().all(|&count| count == 0) {
                links.clear();
            }
            Gpu { id: own.id.clone(), links, ..self.devices[own.position].gpu.clone() }
        };
        offer.gpus = self.offered.iter().map(describe).collect();
        (offer.gpu_confinement, offer.offloads_gpus) = (self.confinement, self.can_offload);
        offer.gpu_failure.clone_from(&self.failure);
    }

    /// `may_hide` is false for a job whose container runtime hides the other devices itself.
    pub fn view(&self, assignment: &Assignment, may_hide: bool) -> GpuView {
        let hides = may_hide && self.confinement == GpuConfinement::Kernel;
        let granted =
            Vec::from_iter(self.offered.iter().filter(|it| assignment.gpus.contains(&it.id)));
        let own = |(number, id): (usize, &String)| {
            let position = granted.iter().find(|it| it.id == *id).map(|it| it.position);
            let device = position.map(|position| &self.devices[position]);
            let share = assignment.gpu_shares.get(number).copied().unwrap_or(Gpus::whole(1));
            // CUDA and ROCm number only the devices that they can open. A UUID stays what it is.
            let visible_as = match position.filter(|_| id.parse::<u32>().is_ok()) {
                Some(own) if hides => {
                    granted.iter().filter(|other| other.position < own).count().to_string()
                }
                Some(own) => self.devices[own].drivers_id.as_ref().unwrap_or(id).clone(),
                None => id.clone(),
            };
            let shared = device.filter(|device| share.0 < Gpus::DEVICE && device.gpu.mem.0 > 0);
            let mem_limit = shared.map(|device| device.gpu.mem_of(share));
            OwnGpu {
                id: id.clone(),
                visible_as,
                share,
                mem_limit,
                numa_node: device.and_then(|it| it.gpu.numa_node),
            }
        };
        let needed = |file: &PathBuf| {
            granted.iter().any(|it| self.devices[it.position].files.contains(file))
        };
        let files = self.devices.iter().flat_map(|device| &device.files);
        let hidden = BTreeSet::from_iter(files.filter(|file| hides && !needed(file)));
        GpuView {
            own: assignment.gpus.iter().enumerate().map(own).collect(),
            hidden: hidden.into_iter().cloned().collect(),
            is_measured: granted.iter().any(|it| it.detected_as.is_some()),
            is_enforced: self.confinement != GpuConfinement::Variable,
        }
    }
}

/// The position of the device with this id, which is added if nothing is known of it.
fn position_or_add(devices: &mut Vec<Device>, id: &str) -> usize {
    devices.iter().position(|device| device.is_named(id)).unwrap_or_else(|| {
        devices.push(Device { gpu: Gpu::named(id), ..Device::default() });
        devices.len() - 1
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_ways_to_hide_gpus_offer_none() {
        assert_eq!(visible_gpus("3, GPU-ab,-1,7"), ["3", "GPU-ab"]);
        assert!(["", "-1", "NoDevFiles"].iter().all(|list| visible_gpus(list).is_empty()));
    }
}
