//! What the host offers and whether it is healthy, both of which are checked from time to time.

mod detect;
pub mod failed_epilogs;
pub mod failed_prologs;
pub mod launch_fault;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use xce_model::Invalid;
use xce_model::gpu::GpuReading;
use xce_model::host::{Containment, Offer, Platform};
use xce_model::job::Runtime;

use crate::channel::SiteSettings;
use crate::config::Config;
use crate::gpu::{Inventory, Sample};
use crate::shepherd::health;
use crate::shortage::is_shortage;
pub use detect::{Cpu, Hardware, most_memory_for_jobs};

const REFRESH_INTERVAL: Duration = Duration::from_secs(30);
const GPU_READINGS_INTERVAL: Duration = Duration::from_secs(5);
const SHORTAGE_RETRY: Duration = Duration::from_secs(1);

/// The health check's verdict, or the error that kept the check from starting.
pub type HealthResult = io::Result<Result<(), String>>;

pub struct HostMonitor {
    config: Arc<Config>,
    hardware: Hardware,
    /// The controller has yet to hear of the present offer.
    is_offer_unsent: bool,
    /// A random number that chooses the first CPU to pin jobs to.
    first_cpu: usize,
    /// When to detect the hardware again. It is `None` while a detection is under way.
    next_refresh: Option<Instant>,
    /// When to run the health check. It is `None` while one runs, and if the site has none.
    next_health_check: Option<Instant>,
    next_gpu_readings: Instant,
    has_checked_health: bool,
    health_failure: Option<String>,
}

impl HostMonitor {
    /// Detects the hardware, which may block. With `only_user`, the host takes no other's jobs.
    pub fn new(
        config: Arc<Config>,
        site: &SiteSettings,
        only_user: Option<String>,
        gpus: &Inventory,
    ) -> Result<Self, Invalid> {
        let containment =
            site.cgroups.as_ref().map_or(Containment::Sampling, |_| Containment::Cgroup);
        let leaves_at = config.leaves_at;
        let mut offer =
            Offer { only_user, containment, leaves_at, ..config.settings.declared_offer() };
        gpus.describe_in(&mut offer);
        offer.platform = Some(Box::new(Platform {
            systemd: xce_system::systemd_release(),
            ..xce_system::platform(&config.state_dir)
        }));
        let runtimes: Vec<_> = site.containers.iter().map(|(runtime, _)| *runtime).collect();
        if !runtimes.is_empty() {
            offer.labels.insert(Runtime::LABEL.into(), Runtime::label(&runtimes));
        }
        let hardware = detect::detect(&config, offer);
        hardware.offer.check()?;
        let (has_health_check, now) = (config.settings.health_check.is_some(), Instant::now());
        Ok(Self {
            hardware,
            is_offer_unsent: true,
            first_cpu: xce_system::random_id() as usize,
            next_refresh: Some(now + refresh_interval(&config)),
            next_health_check: has_health_check.then_some(now),
            next_gpu_readings: now,
            has_checked_health: !has_health_check,
            health_failure: None,
            config,
        })
    }

    pub fn offer(&self) -> &Offer {
        &self.hardware.offer
    }

    /// The CPUs to pin jobs to, the preferred one first.
    pub fn pinnable_cpus(&self) -> Vec<Cpu> {
        let mut cpus = self.hardware.pinnable.clone();
        if cpus.len() > self.offer().cpus as usize {
            // Workers that share a machine should not all begin with its first CPU.
            let start = self.first_cpu % cpus.len();
            cpus.rotate_left(start);
        }
        cpus
    }

    /// The offer for a join, which spares the controller a separate update.
    pub fn offer_for_join(&mut self) -> Offer {
        self.is_offer_unsent = false;
        self.offer().clone()
    }

    /// The offer, if the controller has yet to hear of it.
    pub fn poll_unsent_offer(&mut self) -> Option<Offer> {
        std::mem::take(&mut self.is_offer_unsent).then(|| self.offer().clone())
    }

    pub fn resend_offer(&mut self) {
        self.is_offer_unsent = true;
    }

    /// If a detection is due, returns it. It may block, and goes to [`Self::handle_detected`].
    pub fn poll_refresh(&mut self, now: Instant) -> Option<impl FnOnce() -> Hardware + use<>> {
        self.next_refresh.take_if(|due| *due <= now)?;
        let (config, last) = (self.config.clone(), self.offer().clone());
        Some(move || detect::detect(&config, last))
    }

    pub fn handle_detected(&mut self, detected: Hardware, now: Instant) {
        // The GPUs may have changed while the detection was under way.
        let Offer { cpus, mem, disk, threads_per_core, .. } = detected.offer;
        let hardware = Hardware {
            offer: Offer { cpus, mem, disk, threads_per_core, ..self.offer().clone() },
            ..detected
        };
        self.next_refresh = Some(now + refresh_interval(&self.config));
        self.is_offer_unsent |= hardware.offer != self.hardware.offer;
        self.hardware = hardware;
    }

    pub fn handle_gpus(&mut self, gpus: &Inventory) {
        gpus.describe_in(&mut self.hardware.offer);
        self.is_offer_unsent = true;
    }

    /// The GPUs' readings, if it is time for the controller to have them.
    pub fn poll_gpu_readings(
        &mut self,
        samples: &[Sample],
        now: Instant,
    ) -> Option<Vec<GpuReading>> {
        if samples.is_empty() || now < self.next_gpu_readings {
            return None;
        }
        self.next_gpu_readings = now + GPU_READINGS_INTERVAL.min(refresh_interval(&self.config));
        Some(samples.iter().map(|sample| sample.reading.clone()).collect())
    }

    /// If a health check is due, returns it. It blocks, and goes to [`Self::handle_health`].
    pub fn poll_health_check(
        &mut self,
        now: Instant,
    ) -> Option<impl FnOnce() -> HealthResult + use<>> {
        self.next_health_check.take_if(|due| *due <= now)?;
        let config = self.config.clone();
        Some(move || {
            let script = config.settings.health_check.as_deref().unwrap_or_default();
            health::check(script, &config.name, config.script_timeout)
        })
    }

    pub fn handle_health(&mut self, checked: HealthResult, now: Instant) {
        let failure = match checked {
            Ok(verdict) => verdict.err(),
            Err(error) if is_shortage(&error) => {
                self.next_health_check = Some(now + SHORTAGE_RETRY);
                return;
            }
            Err(error) => Some(format!("cannot run the health check: {error}")),
        };
        self.has_checked_health = true;
        self.next_health_check = Some(now + self.config.health_check_interval);
        if failure != self.health_failure {
            match &failure {
                Some(cause) => tracing::error!("{cause}"),
                None => tracing::info!("the health check passes again"),
            }
            self.health_failure = failure;
        }
    }

    /// Whether the first health check is over, or the site has none.
    pub fn has_checked_health(&self) -> bool {
        self.has_checked_health
    }

    pub fn health_failure(&self) -> Option<&String> {
        self.health_failure.as_ref()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_refresh.into_iter().chain(self.next_health_check).min()
    }
}

/// A site that checks the host's health often wants to see a lost device just as soon.
pub fn refresh_interval(config: &Config) -> Duration {
    REFRESH_INTERVAL.min(config.health_check_interval)
}
