//! AMD's GPUs, through what the kernel's compute driver and DRM show in sysfs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use xce_model::gpu::Gpu;
use xce_model::units::Size;

use super::{Device, Energy, Measurement, names_in, read_number, read_text};

const KFD: &str = "/sys/class/kfd/kfd";
/// The `type` of a link that is xGMI.
const XGMI: u64 = 11;

#[derive(Default)]
pub struct Amd {
    /// Each device's folder in sysfs, and the compute driver's number for it, by the device's id.
    sources: BTreeMap<String, (PathBuf, String)>,
}

/// Reads a file whose lines each hold a name and a number.
fn properties(folder: &Path) -> BTreeMap<String, u64> {
    let text = read_text(folder.join("properties")).unwrap_or_default();
    let pairs = text.lines().filter_map(|line| line.split_once(' '));
    pairs.filter_map(|(name, value)| Some((name.into(), value.parse().ok()?))).collect()
}

impl Amd {
    /// Lists the devices in the order of the driver's nodes, by which ROCm numbers them.
    pub fn devices(&mut self) -> Vec<Device> {
        let nodes = Path::new(KFD).join("topology/nodes");
        let mut gpus = BTreeMap::new();
        for number in names_in(&nodes).filter_map(|name| name.parse::<u64>().ok()) {
            let folder = nodes.join(number.to_string());
            let own = properties(&folder);
            // The other nodes are CPUs.
            if own.get("simd_count").is_some_and(|&count| count > 0) {
                gpus.insert(number, (folder, own));
            }
        }
        let id_of = |node: &u64| Some(gpus.keys().position(|known| known == node)?.to_string());
        self.sources.clear();
        let mut devices = Vec::new();
        for (position, (node, own)) in gpus.values().enumerate() {
            let Some(minor) = own.get("drm_render_minor") else { continue };
            let folder = PathBuf::from(format!("/sys/class/drm/renderD{minor}/device"));
            let unique = own.get("unique_id").filter(|&&id| id > 0);
            let name = |file| read_text(file).filter(|name| !name.is_empty());
            let gpu = Gpu {
                model: name(folder.join("product_name"))
                    .or_else(|| name(node.join("name")))
                    .unwrap_or_default(),
                mem: Size(read_number(folder.join("mem_info_vram_total")).unwrap_or(0)),
                uuid: unique.map(|id| format!("GPU-{id:016x}")).unwrap_or_default(),
                ..Gpu::named(position.to_string())
            };
            let mut device = Device {
                gpu,
                files: vec![format!("/dev/dri/renderD{minor}").into()],
                ..Device::default()
            };
            device.locate(&folder);
            for link in names_in(node.join("io_links")) {
                let link = properties(&node.join("io_links").join(link));
                if link.get("type") == Some(&XGMI)
                    && let Some(peer) = link.get("node_to").and_then(id_of)
                {
                    device.links.insert(peer, 1);
                }
            }
            let number = read_text(node.join("gpu_id")).unwrap_or_default();
            self.sources.insert(device.gpu.id.clone(), (folder, number));
            devices.push(device);
        }
        devices
    }

    pub fn measure(&self, id: &str) -> Option<Measurement> {
        let (folder, number) = self.sources.get(id)?;
        // Every process that has opened the driver is listed, whichever devices it uses.
        let holding = |pid: String| {
            let bytes = read_number(format!("{KFD}/proc/{pid}/vram_{number}"))
                .filter(|&bytes| bytes > 0)?;
            Some((pid.parse().ok()?, Size(bytes)))
        };
        let microwatts = names_in(folder.join("hwmon")).find_map(|monitor| {
            let file = |name| read_number::<u64>(folder.join("hwmon").join(&monitor).join(name));
            file("power1_average").or_else(|| file("power1_input"))
        });
        let errors = read_text(folder.join("ras/umc_err_count")).unwrap_or_default();
        Some(Measurement {
            utilisation: read_number(folder.join("gpu_busy_percent")),
            mem_used: Size(read_number(folder.join("mem_info_vram_used")).unwrap_or(0)),
            energy: microwatts.map_or(Energy::Unknown, |power| Energy::Milliwatts(power / 1000)),
            processes: names_in(format!("{KFD}/proc")).filter_map(holding).collect(),
            memory_errors: errors
                .lines()
                .find_map(|line| line.strip_prefix("ue: ")?.parse().ok())
                .unwrap_or(0),
            is_lost: !folder.exists(),
        })
    }
}
