//! What the host has to offer.

use std::num::NonZero;

use nvml_wrapper::Nvml;
use rustix::thread::CpuSet;
use xce_model::host::{Gpu, Offer};
use xce_model::job::variables;
use xce_model::units::Size;
use xce_model::worker_settings::Scalar;
use xce_protocol::codec::level::LEVEL;

use crate::config::{Config, gpu_ids};
use crate::{cgroup, processes};

/// Free space that changes by less than a tenth, or by less than this, is not worth a report.
const DISK_STEP: u64 = 64 << 20;

pub struct Hardware {
    pub offer: Offer,
    /// The CPUs to pin jobs to. The list is empty if the host declares more CPUs than it has.
    pub pinnable: Vec<usize>,
}

/// Detects what the settings leave open, which may block. What cannot be read now stays as in
/// `last`.
pub fn detect(config: &Config, last: Offer) -> Hardware {
    let settings = &config.settings;
    let cpus = || std::thread::available_parallelism().ok().map(NonZero::get);
    let disk = || {
        let space = rustix::fs::statvfs(&config.scratch_dir).ok()?;
        Some(smoothed(space.f_bavail.saturating_mul(space.f_frsize), last.disk))
    };
    let gpus = settings.gpu.is_empty().then(|| gpus(settings.gpus.as_deref())).flatten();
    let offer = Offer {
        cpus: settings.cpus.or_else(|| cpus()?.try_into().ok()).unwrap_or(last.cpus),
        mem: settings.mem.or_else(memory).unwrap_or(last.mem),
        disk: settings.disk.or_else(disk).unwrap_or(last.disk),
        gpus: gpus.unwrap_or(last.gpus),
        level: LEVEL,
        ..last
    };
    let mut pinnable = allowed_cpus();
    if pinnable.len() < offer.cpus as usize {
        pinnable.clear();
    }
    Hardware { offer, pinnable }
}

fn allowed_cpus() -> Vec<usize> {
    let allowed = rustix::thread::sched_getaffinity(Some(rustix::process::getpid()));
    let allowed = allowed.unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect()
}

fn memory() -> Option<Size> {
    let installed = processes::kilobytes_field("/proc/meminfo", "MemTotal:")?;
    Some(Size(cgroup::memory_limit().map_or(installed, |limit| limit.min(installed))))
}

fn smoothed(now: u64, last: Size) -> Size {
    let is_slight = now.abs_diff(last.0) < DISK_STEP.max(last.0 / 10);
    if is_slight && last.0 > 0 { last } else { Size(now) }
}

/// The GPUs with these ids, or else those that `CUDA_VISIBLE_DEVICES` names, or else all. Each has
/// what NVML knows of it.
fn gpus(chosen: Option<&[Scalar]>) -> Option<Vec<Gpu>> {
    let chosen = chosen.map(|ids| Vec::from_iter(ids.iter().map(|id| id.0.clone())));
    let named = chosen.or_else(|| Some(visible_gpus(&std::env::var(variables::GPUS).ok()?)));
    if named.as_ref().is_some_and(Vec::is_empty) {
        return Some(Vec::new());
    }
    let nvml = Nvml::init().ok();
    let all = || Some((0..nvml.as_ref()?.device_count().ok()?).map(|it| it.to_string()).collect());
    let ids: Vec<String> = named.or_else(all)?;
    Some(ids.into_iter().map(|id| describe(nvml.as_ref(), id)).collect())
}

fn describe(nvml: Option<&Nvml>, id: String) -> Gpu {
    let device = nvml.and_then(|nvml| match id.parse() {
        Ok(index) => nvml.device_by_index(index).ok(),
        Err(_) => nvml.device_by_uuid(id.as_str()).ok(),
    });
    let Some(device) = device else { return Gpu::named(id) };
    let mem = device.memory_info().map_or(0, |memory| memory.total);
    Gpu { id, model: device.name().unwrap_or_default(), mem: Size(mem) }
}

/// As for CUDA, the list ends at the first entry that names no device, such as `-1`.
fn visible_gpus(list: &str) -> Vec<String> {
    let is_id =
        |id: &String| id.parse::<u32>().is_ok() || id.starts_with("GPU-") || id.starts_with("MIG-");
    gpu_ids(list).take_while(is_id).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn free_space_is_reported_only_when_it_really_changes() {
        let last = Size(100 << 30);
        assert_eq!(smoothed(95 << 30, last), last);
        assert_eq!(smoothed(80 << 30, last), Size(80 << 30));
        assert_eq!(smoothed(1 << 20, Size(0)), Size(1 << 20));
    }

    #[test]
    fn the_usual_ways_to_hide_gpus_offer_none() {
        assert_eq!(visible_gpus("3, GPU-ab,-1,7"), ["3", "GPU-ab"]);
        assert!(["", "-1", "NoDevFiles"].iter().all(|list| visible_gpus(list).is_empty()));
    }
}
