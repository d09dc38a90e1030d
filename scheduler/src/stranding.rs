//! How much GPU capacity a placement would strand, judged by the jobs that have started lately.
//!
//! Capacity is stranded in three ways. The rest of a shared device is too small for the usual
//! shares. A host has too few whole devices left for the usual large jobs. And a host has too few
//! CPUs, or too little memory, to feed its free devices. The first two are the fragmentation of Weng
//! and others (USENIX ATC 2023). Each can be worked out from a few numbers, whatever the jobs.

use xce_model::allocations::Host;
use xce_model::resources::{Resource, Resources};
use xce_model::units::{Gpus, Size};

const DEVICE: u32 = Gpus::DEVICE;
/// The counts are halved at this many jobs, so that they follow a changing workload.
const JOBS_REMEMBERED: f32 = 8192.0;
const MOST_DEVICES_COUNTED: usize = 64;

/// What is free on a host that has GPUs.
#[derive(Clone, Default)]
pub struct GpuRoom {
    pub cpus: u32,
    mem: u64,
    whole: u32,
    /// What is free of each device that is partly in use, in rising order.
    parts: Vec<u32>,
    /// All that is free of the devices.
    pub gpus: u32,
}

impl GpuRoom {
    pub fn of(host: &Host) -> Self {
        let mem = host.used.free(&*host.offer, Resource::Mem);
        let mut room = Self { cpus: host.free_cpus(), mem, ..Self::default() };
        for (_, free) in host.used.free_gpus(&*host.offer) {
            room.gpus += free;
            match free {
                0 => {}
                DEVICE => room.whole += 1,
                part => room.parts.push(part),
            }
        }
        room.parts.sort_unstable();
        room
    }
}

/// The sizes of the recent jobs that had GPUs, each counted by what it took on one host.
pub struct Workload {
    jobs: f32,
    /// By thousandths of a device: the jobs that need more than this of one.
    larger_than_share: Vec<f32>,
    /// By whole devices: the jobs that need more than this many.
    larger_than_count: Vec<f32>,
    /// The jobs' sums of thousandths of a GPU, of CPUs and of bytes.
    gpus: f32,
    cpus: f32,
    mem: f32,
}

/// Until jobs have been seen, one GPU is taken to need eight CPUs and 32 GiB.
impl Default for Workload {
    fn default() -> Self {
        let mut workload = Self {
            jobs: 0.0,
            larger_than_share: vec![0.0; DEVICE as usize + 1],
            larger_than_count: vec![0.0; MOST_DEVICES_COUNTED],
            gpus: 0.0,
            cpus: 0.0,
            mem: 0.0,
        };
        workload.note(&Resources {
            cpus: 8,
            mem: Size(32 << 30),
            gpus: Gpus(DEVICE),
            ..Resources::default()
        });
        workload
    }
}

impl Workload {
    pub fn note(&mut self, taken: &Resources) {
        if taken.gpus.0 == 0 {
            return;
        }
        if self.jobs >= JOBS_REMEMBERED {
            let sums = [&mut self.jobs, &mut self.gpus, &mut self.cpus, &mut self.mem];
            for count in
                self.larger_than_share.iter_mut().chain(&mut self.larger_than_count).chain(sums)
            {
                *count /= 2.0;
            }
        }
        let shares = self.larger_than_share.iter_mut().take(taken.gpus.0.min(DEVICE) as usize);
        let counts = self.larger_than_count.iter_mut().take((taken.gpus.0 / DEVICE) as usize);
        for count in shares.chain(counts) {
            *count += 1.0;
        }
        self.jobs += 1.0;
        self.gpus += taken.gpus.0 as f32;
        self.cpus += taken.cpus as f32;
        self.mem += taken.mem.0 as f32;
    }

    /// How many more thousandths of a GPU would be stranded on the host once it has given this
    /// much, or `None` if it has not that much free.
    pub fn stranded_by(&self, room: &GpuRoom, wanted: &Resources) -> Option<f32> {
        let (cpus, mem) =
            (room.cpus.checked_sub(wanted.cpus)?, room.mem.checked_sub(wanted.mem.0)?);
        let (mut whole, mut change) = (room.whole, 0.0);
        match wanted.gpus.0 {
            share @ 1..DEVICE => {
                let part = room.parts.iter().copied().find(|&free| free >= share);
                whole = whole.checked_sub(part.is_none().into())?;
                let free = part.unwrap_or(DEVICE);
                change = self.too_small(free - share) - self.too_small(free);
            }
            devices => whole = whole.checked_sub(devices / DEVICE)?,
        }
        change += self.too_few(whole) - self.too_few(room.whole);
        let unfed = self.unfed(room.gpus - wanted.gpus.0, cpus, mem);
        Some(change + unfed - self.unfed(room.gpus, room.cpus, room.mem))
    }

    /// What is free of one device, weighted by the chance that it is too little for a job.
    fn too_small(&self, free: u32) -> f32 {
        free as f32 * self.larger_than_share[free as usize] / self.jobs
    }

    /// A host's whole devices, weighted by the chance that they are too few for a job.
    fn too_few(&self, whole: u32) -> f32 {
        let larger = self.larger_than_count.get(whole as usize).unwrap_or(&0.0);
        (whole * DEVICE) as f32 * larger / self.jobs
    }

    /// The part of these GPUs for which the CPUs or the memory would not be enough.
    fn unfed(&self, gpus: u32, cpus: u32, mem: u64) -> f32 {
        // Jobs that ask for no memory make the second share infinite or not a number, and `min`
        // passes over both.
        let fed = self.gpus * (cpus as f32 / self.cpus).min(mem as f32 / self.mem);
        (gpus as f32 - fed).max(0.0)
    }
}
