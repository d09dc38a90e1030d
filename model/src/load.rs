//! How full the cluster is and how long its queue is, now and in the past.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Timestamp;

/// The hosts that are up, what jobs hold of them, and the elements that wait and run. The amounts
/// have fractions because a past load is a mean.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub cpus: f64,
    pub cpus_used: f64,
    pub mem: f64,
    pub mem_used: f64,
    pub gpus: f64,
    pub gpus_used: f64,
    pub pending: f64,
    pub running: f64,
}

impl Load {
    /// The mean of this load and another, which has this share of the whole weight.
    pub fn blend(self, other: Self, share: f64) -> Self {
        let mean = |field: fn(&Self) -> f64| field(&self) + (field(&other) - field(&self)) * share;
        Self {
            cpus: mean(|it| it.cpus),
            cpus_used: mean(|it| it.cpus_used),
            mem: mean(|it| it.mem),
            mem_used: mean(|it| it.mem_used),
            gpus: mean(|it| it.gpus),
            gpus_used: mean(|it| it.gpus_used),
            pending: mean(|it| it.pending),
            running: mean(|it| it.running),
        }
    }
}

/// The mean load in each step of a period, by the step's start. A step of which nothing is known
/// is left out.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct LoadHistory {
    pub step: Duration,
    pub means: Vec<(Timestamp, Load)>,
}
