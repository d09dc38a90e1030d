//! The thread that asks the drivers what the GPUs are, and what they are doing.
//!
//! A driver can hang for as long as a device is unwell, so nothing else runs on this thread.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use xce_model::gpu::GpuReading;
use xce_model::worker_settings::WorkerSettings;

use super::amd::Amd;
use super::health::Health;
use super::inventory::chosen_ids;
use super::numbering::{LOST, keep_ids};
use super::nvidia::Nvidia;
use super::{Device, Energy, GpuProcess, Inventory, Measurement, SAMPLE_INTERVAL, Sample, offload};
use crate::processes::{Pid, Process};

/// What the monitor has found in one round.
pub struct Round {
    /// The devices, if they have changed.
    pub inventory: Option<Inventory>,
    pub samples: Vec<Sample>,
}

/// The daemon's handle on the thread.
#[derive(Default)]
pub struct GpuMonitor {
    must_forget_faults: Arc<AtomicBool>,
}

impl GpuMonitor {
    /// Starts the thread, and waits for its first inventory. The devices are listed again after each
    /// `refresh`, and `faults` is where their faults are kept.
    pub fn start(
        settings: &WorkerSettings,
        refresh: Duration,
        faults: PathBuf,
        report: impl Fn(Round) + Send + 'static,
    ) -> io::Result<(Self, Inventory)> {
        let monitor = Self::default();
        if chosen_ids(settings).is_some_and(|ids| ids.is_empty()) {
            return Ok((monitor, Inventory::default()));
        }
        let (sender, first) = crossbeam_channel::bounded(1);
        let mut sender = Some(sender);
        let report = move |round: Round| match sender.take() {
            Some(sender) => {
                let _ = sender.send(round.inventory);
            }
            None => report(round),
        };
        let thread = Thread {
            settings: settings.clone(),
            refresh,
            health: Health::load(faults),
            must_forget_faults: monitor.must_forget_faults.clone(),
            report: Box::new(report),
            can_hide: None,
            nvidias: Vec::new(),
            amds: Vec::new(),
            reported: None,
            last_energy: BTreeMap::new(),
            last_sample: Instant::now(),
        };
        std::thread::Builder::new().name("xce-gpus".into()).spawn(move || thread.run())?;
        Ok((monitor, first.recv().map_err(io::Error::other)?.unwrap_or_default()))
    }

    /// Puts failed devices back into service. One that is still unwell soon leaves again.
    pub fn forget_faults(&self) {
        self.must_forget_faults.store(true, Relaxed);
    }
}

struct Thread {
    settings: WorkerSettings,
    refresh: Duration,
    health: Health,
    must_forget_faults: Arc<AtomicBool>,
    report: Box<dyn FnMut(Round) + Send>,
    /// Whether mount namespaces can be made, which is tried when the first device is found.
    can_hide: Option<bool>,
    /// The devices that each maker's driver has listed so far.
    nvidias: Vec<Device>,
    amds: Vec<Device>,
    reported: Option<Inventory>,
    last_energy: BTreeMap<String, u64>,
    last_sample: Instant,
}

struct Drivers<'a> {
    nvidia: Option<Nvidia<'a>>,
    amd: Amd,
}

impl Drivers<'_> {
    fn measure(&self, id: &str) -> Option<Measurement> {
        self.nvidia.as_ref().and_then(|nvidia| nvidia.measure(id)).or_else(|| self.amd.measure(id))
    }
}

impl Thread {
    /// NVML is started afresh after it has failed, or a device has, since it would not see the repair.
    fn run(mut self) {
        loop {
            let (nvml, mut failure) = match Nvml::init() {
                Ok(nvml) => (Some(nvml), None),
                Err(NvmlError::LibloadingError(_)) => (None, None),
                Err(error) => (None, Some(error)),
            };
            let can_offload = nvml.is_some() && offload::is_supported();
            let mut drivers =
                Drivers { nvidia: nvml.as_ref().map(Nvidia::new), amd: Amd::default() };
            loop {
                let mut inventory = self.list(&mut drivers, failure.take());
                inventory.can_offload = can_offload;
                let has_lost_any =
                    self.sample_until(Instant::now() + self.refresh, &drivers, &inventory);
                let is_unreachable = |device: &Device| device.gpu.fault.is_some();
                if nvml.is_none()
                    || has_lost_any
                    || inventory.failure.is_some()
                    || self.nvidias.iter().any(is_unreachable)
                {
                    break;
                }
            }
        }
    }

    fn list(&mut self, drivers: &mut Drivers, mut failure: Option<NvmlError>) -> Inventory {
        match drivers.nvidia.as_mut().map(Nvidia::devices) {
            Some(Ok(devices)) => self.nvidias = keep_ids(&self.nvidias, devices),
            Some(Err(error)) => failure = Some(error),
            None => {}
        }
        let failure = failure.map(|error| format!("NVML fails: {error}"));
        let mut devices = self.nvidias.clone();
        for device in &mut devices {
            device.gpu.fault = failure.clone().or(device.gpu.fault.take());
        }
        // Both makers number their devices from 0, so a host can offer those of only one.
        if devices.is_empty() {
            self.amds = keep_ids(&self.amds, drivers.amd.devices());
            devices.clone_from(&self.amds);
        }
        let has_devices = !devices.is_empty() || !self.settings.gpu.is_empty();
        let can_hide =
            has_devices && *self.can_hide.get_or_insert_with(crate::device_masks::are_possible);
        let mut inventory = Inventory::new(&self.settings, devices, can_hide);
        inventory.failure = failure;
        inventory
    }

    /// Reports round after round, and says whether a device was found to be lost.
    fn sample_until(&mut self, end: Instant, drivers: &Drivers, inventory: &Inventory) -> bool {
        let mut has_lost_any = false;
        loop {
            if self.must_forget_faults.swap(false, Relaxed) {
                self.health.return_to_service();
            }
            let (samples, lost) = self.sample(drivers, inventory);
            has_lost_any |= !lost.is_empty();
            let fault_of = |id: &str| match lost.iter().any(|it| it == id) {
                true => Some(LOST.into()),
                false => self.health.fault(id).cloned(),
            };
            let present = inventory.clone().with_faults(fault_of);
            let changed = (self.reported.as_ref() != Some(&present)).then(|| present.clone());
            let pause =
                if samples.is_empty() { self.refresh } else { SAMPLE_INTERVAL.min(self.refresh) };
            if changed.is_some() || !samples.is_empty() {
                (self.report)(Round { inventory: changed, samples });
            }
            self.reported = Some(present);
            self.wait(self.last_sample + pause, drivers, inventory);
            if Instant::now() >= end {
                return has_lost_any;
            }
        }
    }

    /// Waits until the time has come, or a device has failed. A late thread still asks for faults once.
    fn wait(&mut self, until: Instant, drivers: &Drivers, inventory: &Inventory) {
        let mut is_first = true;
        while std::mem::take(&mut is_first) || Instant::now() < until {
            let left = until.saturating_duration_since(Instant::now());
            let Some(nvidia) = &drivers.nvidia else { return std::thread::sleep(left) };
            let Some((cause, hit)) = nvidia.wait_for_fault(left) else { continue };
            for offered in inventory.offered() {
                if offered.detected_as.as_ref().is_some_and(|id| hit.contains(id)) {
                    self.health.note_fault(&offered.id, &cause);
                }
            }
            return;
        }
    }

    /// Measures the offered devices. Returns their samples, and the ids of those that are lost.
    fn sample(&mut self, drivers: &Drivers, inventory: &Inventory) -> (Vec<Sample>, Vec<String>) {
        let interval = std::mem::replace(&mut self.last_sample, Instant::now()).elapsed();
        let (mut samples, mut lost) = (Vec::new(), Vec::new());
        for offered in inventory.offered() {
            let measured = offered.detected_as.as_ref().and_then(|id| drivers.measure(id));
            let Some(measured) = measured.or(offered.is_missing.then(Measurement::lost)) else {
                continue;
            };
            let id = offered.id.clone();
            match measured.is_lost {
                true => lost.push(id.clone()),
                false => self.health.note_memory_errors(&id, measured.memory_errors),
            }
            let millijoules = match measured.energy {
                Energy::Unknown => 0,
                Energy::Milliwatts(power) => (power as f64 * interval.as_secs_f64()) as u64,
                Energy::Total(total) => total
                    .saturating_sub(self.last_energy.insert(id.clone(), total).unwrap_or(total)),
            };
            let process = |(pid, mem)| GpuProcess { pid, mem, ancestors: ancestors(pid) };
            samples.push(Sample {
                has_failed: measured.is_lost || self.health.fault(&id).is_some(),
                reading: GpuReading {
                    id,
                    utilisation: measured.utilisation,
                    mem_used: measured.mem_used,
                },
                interval,
                millijoules,
                processes: measured.processes.into_iter().map(process).collect(),
            });
        }
        distrust_foreign_pids(&mut samples);
        (samples, lost)
    }
}

/// Many drivers give the host's pids to a worker in a container. One that names no process shows that,
/// and the others then name the wrong processes.
fn distrust_foreign_pids(samples: &mut [Sample]) {
    /// The kernel gives its first pid namespace this fixed number.
    const HOSTS_NAMESPACE: u64 = 0xEFFF_FFFC;
    let is_in_container =
        || std::fs::metadata("/proc/self/ns/pid").is_ok_and(|it| it.ino() != HOSTS_NAMESPACE);
    let mut processes = samples.iter().flat_map(|sample| &sample.processes);
    if processes.any(|it| it.pid > 0 && it.ancestors.is_empty()) && is_in_container() {
        for process in samples.iter_mut().flat_map(|sample| &mut sample.processes) {
            process.ancestors.clear();
        }
    }
}

fn ancestors(pid: Pid) -> Vec<Pid> {
    /// Pids are reused, so a chain that is read while processes come and go could be a circle.
    const DEEPEST: usize = 4096;
    let parent = |&pid: &Pid| Some(Process::read(pid).ok()??.parent);
    std::iter::successors(parent(&pid), parent).take(DEEPEST).collect()
}
