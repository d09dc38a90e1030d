//! A `[[provisioner]]` table as the settings file has it, with its checks and defaults.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use xce_model::cluster::GroupConf;
use xce_model::gpu::Gpu;
use xce_model::host::Offer;
use xce_model::job::Runtime;
use xce_model::provision::{Backend, ProvisionerConf};
use xce_model::text::check_name;
use xce_model::units::{Size, Span};
use xce_model::worker_settings::WorkerSettings;

use super::checks::{ConfigError, at, check_list, require};

const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
const RETRY_DELAY: Duration = Duration::from_secs(10);
const START_TIMEOUT: Duration = Duration::from_secs(600);
const CHECK_INTERVAL: Duration = Duration::from_secs(30);
const MOST_WORKERS: u32 = 2000;
const MOST_GPUS: u32 = 1024;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Provisioner {
    pub name: String,
    max_workers: u32,
    max_workers_per_user: Option<u32>,
    #[serde(default)]
    users: Vec<String>,
    cpus: u32,
    mem: Option<Size>,
    #[serde(default)]
    gpus: u32,
    time: Option<Span>,
    idle_timeout: Option<Span>,
    retry_delay: Option<Span>,
    start_timeout: Option<Span>,
    sbatch: Option<Vec<String>>,
    pub log_dir: Option<PathBuf>,
    check_interval: Option<Span>,
    start: Option<String>,
    stop: Option<String>,
    #[serde(default)]
    setup: String,
    program: Option<String>,
    #[serde(default)]
    worker: WorkerSettings,
}

impl Provisioner {
    pub(super) fn conf(&self) -> ProvisionerConf {
        let or = |given: Option<Span>, default| given.map_or(default, |span| span.0);
        let idle_timeout = or(self.idle_timeout, IDLE_TIMEOUT);
        let worker = WorkerSettings {
            cpus: Some(self.cpus),
            mem: self.mem,
            // Only the host knows which GPUs it was given. A worker that is to have none must not
            // offer the GPUs that it detects.
            gpus: (self.gpus == 0).then(Vec::new),
            idle_timeout: Some(Span(idle_timeout)),
            ..self.worker.clone()
        };
        let gpus = (0..self.gpus).map(|id| Gpu::named(id.to_string())).collect();
        let mut offer = Offer { gpus, ..worker.declared_offer() };
        if let Some(runtimes @ [_, ..]) = worker.containers.as_deref() {
            offer.labels.insert(Runtime::LABEL.into(), Runtime::label(runtimes));
        }
        let (mut users, mut start_timeout) = (self.users.clone(), self.start_timeout);
        let backend = match self.sbatch.clone() {
            Some(options) => {
                // Only root can run sbatch as another user.
                if !rustix::process::geteuid().is_root() {
                    users = vec![xce_system::user_name()];
                }
                let log_dir = self.log_dir.as_ref().map(|path| path.to_string_lossy().into());
                let check_interval = or(self.check_interval, CHECK_INTERVAL);
                Backend::Slurm { options, log_dir, check_interval }
            }
            None => {
                start_timeout.get_or_insert(Span(START_TIMEOUT));
                let [start, stop] =
                    [&self.start, &self.stop].map(|it| it.clone().unwrap_or_default());
                Backend::Commands { start, stop }
            }
        };
        ProvisionerConf {
            name: self.name.clone(),
            users,
            max_workers: self.max_workers,
            max_workers_per_user: self.max_workers_per_user.unwrap_or(self.max_workers),
            offer,
            time: self.time.map(|time| time.0),
            idle_timeout,
            retry_delay: or(self.retry_delay, RETRY_DELAY),
            start_timeout: start_timeout.map(|timeout| timeout.0),
            backend,
            setup: self.setup.clone(),
            program: self.program.clone(),
            worker_settings: toml::to_string(&worker).unwrap_or_default(),
        }
    }

    pub(super) fn check(
        &self,
        position: usize,
        groups: &[GroupConf],
        kill_grace: Duration,
    ) -> Result<(), ConfigError> {
        let check = |key: &str, holds, otherwise: &str| {
            at(&[&"provisioner", &position, &key], require(holds, otherwise))
        };
        let (is_slurm, commands) = (self.sbatch.is_some(), [&self.start, &self.stop]);
        let kinds = "give either `sbatch`, a list of its options, or both `start` and `stop`";
        check("name", commands.iter().all(|command| command.is_some() != is_slurm), kinds)?;
        check("name", !is_slurm || self.time.is_some(), "Slurm's allocations need a `time`")?;
        check("log_dir", is_slurm || self.log_dir.is_none(), "this goes with `sbatch`")?;
        check(
            "check_interval",
            is_slurm || self.check_interval.is_none(),
            "this goes with `sbatch`",
        )?;
        let counts = format!("the limit must be between 1 and {MOST_WORKERS}");
        check("max_workers", (1..=MOST_WORKERS).contains(&self.max_workers), &counts)?;
        check("max_workers_per_user", self.max_workers_per_user != Some(0), &counts)?;
        check("gpus", self.gpus <= MOST_GPUS, &format!("a host has at most {MOST_GPUS} GPUs"))?;
        for (key, span) in [
            ("idle_timeout", self.idle_timeout),
            ("retry_delay", self.retry_delay),
            ("start_timeout", self.start_timeout),
            ("check_interval", self.check_interval),
        ] {
            check(key, span != Some(Span::default()), "this cannot be zero")?;
        }
        let worker = &self.worker;
        for (key, is_given) in [
            ("enabled", worker.enabled.is_some()),
            ("name", worker.name.is_some()),
            ("access", worker.access.is_some()),
            ("state_dir", worker.state_dir.is_some()),
            ("cpus", worker.cpus.is_some()),
            ("mem", worker.mem.is_some()),
            ("gpus", worker.gpus.is_some()),
            ("idle_timeout", worker.idle_timeout.is_some()),
            ("lifetime", worker.lifetime.is_some()),
        ] {
            let own = require(!is_given, "the provisioner sets this, from its own keys");
            at(&[&"provisioner", &position, &"worker", &key], own)?;
        }
        let conf = self.conf();
        let is_long_enough = conf.longest_job(kill_grace).is_none_or(|time| !time.is_zero());
        check("time", is_long_enough, "this leaves no time for jobs, after `kill_grace`")?;
        let place = |key: &str, check| at(&[&"provisioner", &position, &key], check);
        place("name", check_name("host", &conf.host_name(u64::MAX)))?;
        place("users", check_list("user", &self.users, groups))?;
        place(if self.cpus == 0 { "cpus" } else { "worker" }, conf.offer.check())
    }
}
