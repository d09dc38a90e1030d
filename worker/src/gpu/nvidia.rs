//! NVIDIA's GPUs and their MIG instances, through NVML.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::PciInfo;
use nvml_wrapper::{Device as Handle, EventSet, Nvml};
use xce_model::gpu::Gpu;
use xce_model::units::Size;

use super::{Device, Energy, Measurement, read_text};

/// The most NVLinks that any device has.
const MOST_LINKS: u32 = 18;

pub struct Nvidia<'a> {
    nvml: &'a Nvml,
    /// Each device's handle, and that of the whole GPU that it is or is a part of, by the device's id.
    handles: BTreeMap<String, (Handle<'a>, Handle<'a>)>,
    /// The ids of the devices that were already lost when they were listed.
    lost: Vec<String>,
    events: Option<EventSet<'a>>,
}

/// Whether an Xid error shows that the device is unfit, by the actions in NVIDIA's catalogue. An error
/// that the catalogue lacks counts as fatal, and so does 94, which is an uncorrectable memory error.
fn is_fatal(xid: u64) -> bool {
    let ends_one_program = matches!(
        xid,
        8 | 11 | 13 | 25 | 31 | 32 | 39..=41 | 43 | 45 | 60 | 68..=72 | 75..=77 | 80 | 82..=86 | 88
            | 89 | 96..=105 | 109 | 126..=135 | 139
    );
    let needs_no_action = matches!(
        xid,
        14 | 37 | 38 | 44 | 63 | 66 | 67 | 92 | 93 | 106
            ..=108 | 121 | 137 | 141 | 152 | 153 | 157 | 160 | 161
    );
    !ends_one_program && !needs_no_action
}

fn pci_address(pci: &PciInfo) -> String {
    format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device)
}

fn describe(id: String, handle: &Handle) -> Gpu {
    Gpu {
        model: handle.name().unwrap_or_default(),
        mem: Size(handle.memory_info().map_or(0, |memory| memory.total)),
        uuid: handle.uuid().unwrap_or_default(),
        ..Gpu::named(id)
    }
}

/// The address at the other end of each of the device's active links.
fn link_ends(handle: &Handle) -> Vec<String> {
    let links = (0..MOST_LINKS).map(|number| handle.link_wrapper_for(number));
    let active = links.filter(|link| link.is_active().unwrap_or(false));
    // Behind an NVSwitch, some drivers name no address.
    active
        .map(|link| link.remote_pci_info().map(|pci| pci_address(&pci)).unwrap_or_default())
        .collect()
}

/// The links between two GPUs. A link that leads to no GPU leads to a switch, which joins them all.
fn links_between(ends: &BTreeMap<String, Vec<String>>, own: &str, peer: &str) -> u8 {
    let to_switches =
        |address: &str| ends[address].iter().filter(|end| !ends.contains_key(*end)).count();
    let direct = ends[own].iter().filter(|end| *end == peer).count();
    (direct + to_switches(own).min(to_switches(peer))) as u8
}

impl<'a> Nvidia<'a> {
    pub fn new(nvml: &'a Nvml) -> Self {
        Self { nvml, handles: BTreeMap::new(), lost: Vec::new(), events: None }
    }

    /// Lists the devices in NVML's order, which is that of their PCI addresses.
    pub fn devices(&mut self) -> Result<Vec<Device>, NvmlError> {
        let (mut devices, mut addresses, mut ends) = (Vec::new(), Vec::new(), BTreeMap::new());
        let count = self.nvml.device_count()?;
        let known = Vec::from_iter(std::mem::take(&mut self.handles).into_keys());
        self.lost.clear();
        for index in 0..count {
            let id = index.to_string();
            let mut device = Device { gpu: Gpu::named(&id), ..Device::default() };
            let handle = match self.nvml.device_by_index(index) {
                Ok(handle) => handle,
                Err(error) => {
                    if !matches!(error, NvmlError::NoPermission) {
                        self.lost.push(id);
                    }
                    device.gpu.fault = Some(format!("NVML cannot reach it: {error}"));
                    devices.push(device);
                    continue;
                }
            };
            device.gpu = describe(id.clone(), &handle);
            device
                .files
                .extend(handle.minor_number().map(|minor| format!("/dev/nvidia{minor}").into()));
            let address = handle.pci_info().map(|pci| pci_address(&pci));
            if let Ok(address) = &address {
                device.locate(&Path::new("/sys/bus/pci/devices").join(address));
            }
            if handle.mig_mode().is_ok_and(|mode| mode.current == 1) {
                devices.extend(self.instances(index, &device));
                continue;
            }
            if let Ok(address) = address {
                ends.insert(address.clone(), link_ends(&handle));
                addresses.push((devices.len(), address));
            }
            self.handles.insert(id, (handle, self.nvml.device_by_index(index)?));
            devices.push(device);
        }
        for (own, own_address) in &addresses {
            for (peer, peer_address) in addresses.iter().filter(|(peer, _)| peer != own) {
                let id = devices[*peer].gpu.id.clone();
                devices[*own].links.insert(id, links_between(&ends, own_address, peer_address));
            }
        }
        if self.handles.keys().ne(&known) {
            self.events = self.subscribe();
        }
        Ok(devices)
    }

    /// The instances of a GPU that is in MIG mode. CUDA can use those, and not the GPU itself.
    fn instances(&mut self, index: u32, whole: &Device) -> Vec<Device> {
        let nvml = self.nvml;
        let slots = nvml.device_by_index(index).and_then(|parent| parent.mig_device_count());
        let mut instances = Vec::new();
        for slot in 0..slots.unwrap_or(0) {
            let Ok(parent) = nvml.device_by_index(index) else { continue };
            let Ok(handle) = parent.mig_device_by_index(slot) else { continue };
            let Ok(uuid) = handle.uuid() else { continue };
            let Gpu { numa_node, pci_switch, .. } = whole.gpu.clone();
            let mut files = whole.files.clone();
            files.extend(self.capability_files(&parent, &handle).into_iter().flatten());
            instances.push(Device {
                gpu: Gpu { numa_node, pci_switch, ..describe(uuid.clone(), &handle) },
                drivers_id: None,
                parent: Some(whole.gpu.id.clone()),
                links: BTreeMap::new(),
                files,
            });
            self.handles.insert(uuid, (handle, parent));
        }
        instances
    }

    /// The files that give access to an instance's memory and to its processors.
    fn capability_files(&self, parent: &Handle, instance: &Handle) -> Option<[PathBuf; 2]> {
        let library = self.nvml.lib();
        let calls = [&library.nvmlDeviceGetGpuInstanceId, &library.nvmlDeviceGetComputeInstanceId];
        let [memory, compute] = calls.map(|call| {
            let mut id = 0;
            // SAFETY: the handle is of this library, and `id` outlives the call.
            let status = unsafe { call.as_ref().ok()?(instance.handle(), &mut id) };
            (status == 0).then_some(id)
        });
        let minors = read_text("/proc/driver/nvidia-caps/mig-minors")?;
        let file = |capability: String| {
            let minor = minors.lines().find_map(|line| line.strip_prefix(&capability))?;
            Some(PathBuf::from(format!("/dev/nvidia-caps/nvidia-cap{}", minor.trim())))
        };
        let folder = format!("gpu{}/gi{}", parent.minor_number().ok()?, memory?);
        Some([file(format!("{folder}/access"))?, file(format!("{folder}/ci{}/access", compute?))?])
    }

    fn subscribe(&self) -> Option<EventSet<'a>> {
        let wanted = EventTypes::CRITICAL_XID_ERROR;
        let mut set = self.nvml.create_event_set().ok()?;
        for (_, whole) in self.handles.values() {
            // A refusal would free the set, with the other devices in it.
            if whole.supported_event_types().is_ok_and(|kinds| kinds.contains(wanted)) {
                set = whole.register_events(wanted, set).ok()?;
            }
        }
        Some(set)
    }

    /// Waits for an error that is a device's own fault. Returns the error's description and the ids
    /// of the devices that it concerns, or `None` once the time is over or after any other event.
    pub fn wait_for_fault(&self, timeout: Duration) -> Option<(String, Vec<String>)> {
        let millis = timeout.as_micros().div_ceil(1000) as u32;
        let event = match self.events.as_ref().map(|set| set.wait(millis)) {
            Some(Ok(event)) => event,
            Some(Err(NvmlError::Timeout)) => return None,
            _ => {
                std::thread::sleep(timeout);
                return None;
            }
        };
        let cause = match event.event_data? {
            XidError::Value(xid) if !is_fatal(xid) => return None,
            XidError::Value(xid) => format!("it raised Xid {xid}"),
            XidError::Unknown => "it raised an unknown Xid".into(),
        };
        // SAFETY: the handles are only compared.
        let is_hit = |whole: &Handle| unsafe { whole.handle() == event.device.handle() };
        let hit = self.handles.iter().filter(|(_, (_, whole))| is_hit(whole));
        Some((cause, hit.map(|(id, _)| id.clone()).collect()))
    }

    pub fn measure(&self, id: &str) -> Option<Measurement> {
        if self.lost.iter().any(|lost| lost == id) {
            return Some(Measurement::lost());
        }
        let (handle, whole) = self.handles.get(id)?;
        let memory = handle.memory_info();
        let mem_used = Size(memory.as_ref().map_or(0, |memory| memory.used));
        let lists = [handle.running_compute_processes(), handle.running_graphics_processes()];
        // A driver that refuses the list leaves the memory to a process that cannot be traced.
        let unlisted = lists[0].is_err().then_some((0, mem_used));
        let processes = lists.into_iter().flatten().flatten().map(|process| {
            let bytes =
                if let UsedGpuMemory::Used(bytes) = process.used_gpu_memory { bytes } else { 0 };
            (process.pid as _, Size(bytes))
        });
        Some(Measurement {
            utilisation: handle.utilization_rates().ok().map(|rates| rates.gpu.min(100) as u8),
            energy: match handle.total_energy_consumption() {
                Ok(total) => Energy::Total(total),
                Err(_) => {
                    handle.power_usage().map_or(Energy::Unknown, |it| Energy::Milliwatts(it.into()))
                }
            },
            // A process that both computes and draws is in both lists.
            processes: BTreeMap::from_iter(processes.chain(unlisted)).into_iter().collect(),
            memory_errors: whole
                .total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile)
                .unwrap_or(0),
            is_lost: matches!(memory, Err(NvmlError::GpuLost | NvmlError::ResetRequired)),
            mem_used,
        })
    }
}
