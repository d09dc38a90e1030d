//! What is measured of GPUs, and the uses for which a job is ended.

use std::fmt;
use std::ops::AddAssign;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::units::{Size, Span};

/// One device at one moment.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuReading {
    pub id: String,
    /// The percentage of the time in which the device was busy. A MIG instance has none.
    pub utilisation: Option<u8>,
    pub mem_used: Size,
}

/// What an attempt did with its GPUs. Times are summed over its devices, and weighted by its share
/// of each.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuUse {
    /// The time for which the utilisation was measured, and how much of it the devices were busy.
    pub measured: Duration,
    pub busy: Duration,
    /// The most memory that the attempt held on any one device.
    pub peak_mem: Size,
    pub millijoules: u64,
}

impl GpuUse {
    /// The busy share of the time, from 0 to 1.
    pub fn utilisation(&self) -> Option<f64> {
        (!self.measured.is_zero()).then(|| self.busy.div_duration_f64(self.measured))
    }

    pub fn joules(&self) -> f64 {
        self.millijoules as f64 / 1e3
    }
}

impl AddAssign for GpuUse {
    fn add_assign(&mut self, more: Self) {
        self.measured = self.measured.saturating_add(more.measured);
        self.busy = self.busy.saturating_add(more.busy);
        self.peak_mem = self.peak_mem.max(more.peak_mem);
        self.millijoules = self.millijoules.saturating_add(more.millijoules);
    }
}

impl fmt::Display for GpuUse {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(share) = self.utilisation() {
            write!(f, "{:.0}% busy, ", 100.0 * share)?;
        }
        write!(f, "{} at most", self.peak_mem)?;
        match self.joules() / 3600.0 {
            0.0 => Ok(()),
            watt_hours if watt_hours < 1000.0 => write!(f, ", {watt_hours:.2} Wh"),
            watt_hours => write!(f, ", {:.1} kWh", watt_hours / 1000.0),
        }
    }
}

/// Why a job's use of GPUs has ended it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum GpuOffence {
    /// The job used the device with this id, which it was not given.
    Trespass(String),
    /// The job used more than this much of a device that it shares.
    OverShare(Size),
    /// The job's devices were idle for this long, which is its queue's limit.
    Idle(Duration),
}

impl GpuOffence {
    /// The code of the job's reason.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Trespass(_) => "gpu_not_granted",
            Self::OverShare(_) => "out_of_gpu_memory",
            Self::Idle(_) => "gpu_idle",
        }
    }
}

/// Shows the offence in words that follow "it".
impl fmt::Display for GpuOffence {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Trespass(id) => write!(f, "used GPU {id}, which it was not given"),
            Self::OverShare(limit) => write!(f, "used more than its {limit} of a GPU's memory"),
            Self::Idle(time) => write!(f, "left its GPUs idle for {}", Span(*time)),
        }
    }
}
