//! What a `[[provisioner]]` is, as replicated state.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::host::Offer;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProvisionerConf {
    pub name: String,
    /// The users for whose jobs the provisioner starts workers. An empty list means all users.
    pub users: Vec<String>,
    pub max_workers: u32,
    pub max_workers_per_user: u32,
    /// What each worker is sure to offer.
    pub offer: Offer,
    /// How long each worker's allocation lasts.
    pub time: Option<Duration>,
    pub idle_timeout: Duration,
    /// The pause after a first failure.
    pub retry_delay: Duration,
    /// How long a worker may take from being asked for to joining.
    pub start_timeout: Option<Duration>,
    pub backend: Backend,
    /// Shell lines to run on the host, before its worker.
    pub setup: String,
    /// The path of `xce-worker` on the host, if it differs from the controller's path.
    pub program: Option<String>,
    /// The text of each worker's settings file.
    pub worker_settings: String,
}

/// How a provisioner gets its hosts.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Backend {
    Slurm { options: Vec<String>, log_dir: Option<String>, check_interval: Duration },
    Commands { start: String, stop: String },
}

impl ProvisionerConf {
    /// The host name of the worker with this number. Numbers begin at 1, and none is used twice.
    pub fn host_name(&self, number: u64) -> String {
        format!("{}-{number}", self.name)
    }

    /// How long before its allocation ends a worker must begin to stop its jobs.
    pub fn notice(kill_grace: Duration) -> Duration {
        kill_grace + Duration::from_secs(2)
    }

    /// The longest time limit that a new worker is sure to take, after the time that it needs to
    /// start and to stop.
    pub fn longest_job(&self, kill_grace: Duration) -> Option<Duration> {
        let time = self.time?;
        Some(time.saturating_sub(Self::notice(kill_grace) + Duration::from_secs(60).min(time / 10)))
    }
}
