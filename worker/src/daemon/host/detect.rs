//! What the host has to offer.

use std::num::NonZero;

use rustix::thread::CpuSet;

use xce_model::host::Offer;

use xce_model::units::Size;

use xce_protocol::codec::level::LEVEL;

use crate::config::Config;
use crate::{cgroup, processes, topology};

/// Free space that changes by less than a tenth, or by less than this, is not worth a report.
const DISK_STEP: u64 = 64 << 20;

pub struct Hardware {
    pub offer: Offer,
    /// The CPUs to pin jobs to. The list is empty if the host declares more CPUs than it has.
    pub pinnable: Vec<Cpu>,
}

/// One of the CPUs that Linux schedules, which is a thread of a core.
#[derive(Debug, Clone, Copy)]
pub struct Cpu {
    pub id: usize,
    /// The lowest id among the CPUs of the same core.
    pub core: usize,
    pub node: u16,
}

impl Cpu {
    fn read(id: usize) -> Self {
        Self { id, core: topology::core_of(id), node: topology::node_of(id) }
    }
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
    let mut offer = Offer {
        cpus: settings.cpus.or_else(|| cpus()?.try_into().ok()).unwrap_or(last.cpus),
        mem: settings.mem.or_else(memory).unwrap_or(last.mem),
        disk: settings.disk.or_else(disk).unwrap_or(last.disk),

        level: LEVEL,
        ..last
    };
    let mut pinnable = allowed_cpus();
    if pinnable.len() < offer.cpus as usize {
        pinnable.clear();
    }
    let threads = |cpu: &Cpu| pinnable.iter().filter(|other| other.core == cpu.core).count() as u32;
    offer.threads_per_core =
        pinnable.iter().map(threads).max().filter(|&most| most > 1).unwrap_or(0);
    Hardware { offer, pinnable }
}

fn allowed_cpus() -> Vec<Cpu> {
    let allowed = rustix::thread::sched_getaffinity(Some(rustix::process::getpid()));
    let allowed = allowed.unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).map(Cpu::read).collect()
}

/// The memory that is kept back for the system and for XCE's daemons.
fn reserve(installed: u64) -> u64 {
    (installed / 50).clamp(256 << 20, 8 << 30).min(installed / 4)
}

fn installed_memory() -> Option<u64> {
    processes::kilobytes_field("/proc/meminfo", "MemTotal:")
}

fn memory() -> Option<Size> {
    let spare = installed_memory().map(|installed| installed - reserve(installed))?;
    Some(Size(cgroup::memory_limit().map_or(spare, |limit| limit.min(spare))))
}

/// What the kernel lets all jobs use together. It lies above the offer, so that jobs which keep to
/// their claims never reach it, and a smaller `declared` offer does not kill the jobs that run.
pub fn most_memory_for_jobs(declared: Option<Size>) -> Size {
    let offered = memory().max(declared).map_or(u64::MAX, |size| size.0);
    Size(offered.saturating_add(installed_memory().map_or(0, reserve) / 2))
}

fn smoothed(now: u64, last: Size) -> Size {
    let is_slight = now.abs_diff(last.0) < DISK_STEP.max(last.0 / 10);
    if is_slight && last.0 > 0 { last } else { Size(now) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reserve_suits_small_and_large_hosts() {
        let reserves = [512 << 20, 4 << 30, 100 << 30, 2 << 40].map(reserve);
        assert_eq!(reserves, [128 << 20, 256 << 20, 2 << 30, 8 << 30]);
    }

    #[test]
    fn free_space_is_reported_only_when_it_really_changes() {
        let last = Size(100 << 30);
        assert_eq!(smoothed(95 << 30, last), last);
        assert_eq!(smoothed(80 << 30, last), Size(80 << 30));
        assert_eq!(smoothed(1 << 20, Size(0)), Size(1 << 20));
    }
}
