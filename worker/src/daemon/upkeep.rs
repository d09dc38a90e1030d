//! What the daemon does from time to time: checking the host's health, and looking at it afresh.

use std::io;
use std::time::{Duration, Instant};

use super::detect::{self, Hardware};
use super::{Daemon, Done, output};
use crate::shepherd::health;

const REFRESH_INTERVAL: Duration = Duration::from_secs(30);
const SHORTAGE_RETRY: Duration = Duration::from_secs(1);

/// A time is `None` while its task is under way.
pub struct Upkeep {
    next_refresh: Option<Instant>,
    next_health_check: Option<Instant>,
    pub has_checked_health: bool,
    health_failure: Option<String>,
}

impl Upkeep {
    pub fn new(has_health_check: bool, now: Instant) -> Self {
        Self {
            next_refresh: Some(now + REFRESH_INTERVAL),
            next_health_check: has_health_check.then_some(now),
            has_checked_health: !has_health_check,
            health_failure: None,
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_refresh.into_iter().chain(self.next_health_check).min()
    }
}

impl Daemon {
    pub(super) fn keep_up(&mut self) {
        let now = self.now;
        self.pool.retire_expired(now);
        self.incompatible.advance_stops(now, self.site.kill_grace);
        if self.upkeep.next_refresh.take_if(|due| *due <= now).is_some() {
            self.mend_runtime();
            let (config, last) = (self.config.clone(), self.offer.clone());
            let state = self.site.state.clone();
            let spools = |attempt| [0, 1].map(|stream| state.spool(attempt, stream));
            let in_use: Vec<_> = self.attempts.live().flat_map(spools).collect();
            self.chores.run(move || {
                output::expire_spools(&state, &in_use);
                Done::Detected(Box::new(detect::detect(&config, last)))
            });
        }
        if self.upkeep.next_health_check.take_if(|due| *due <= now).is_some() {
            let config = self.config.clone();
            self.chores.run(move || {
                let script = config.settings.health_check.as_deref().unwrap_or_default();
                Done::Health(health::check(script, &config.name, config.script_timeout))
            });
        }
    }

    pub(super) fn handle_detected(&mut self, Hardware { offer, mut pinnable }: Hardware) {
        // A site that watches the host's health closely wants to see a lost device as soon.
        let interval = REFRESH_INTERVAL.min(self.config.health_check_interval);
        self.upkeep.next_refresh = Some(self.now + interval);
        if pinnable.len() > offer.cpus as usize {
            // Workers that share a machine should not all begin with its first CPU.
            let start = (self.session % pinnable.len() as u128) as usize;
            pinnable.rotate_left(start);
        }
        self.pool.pinnable = pinnable;
        self.is_offer_new |= offer != self.offer;
        self.offer = offer;
    }

    pub(super) fn handle_health(&mut self, checked: io::Result<Result<(), String>>) {
        let failure = match checked {
            Ok(verdict) => verdict.err(),
            Err(error) if crate::shortage::is_shortage(&error) => {
                self.upkeep.next_health_check = Some(self.now + SHORTAGE_RETRY);
                return;
            }
            Err(error) => Some(format!("cannot run the health check: {error}")),
        };
        self.upkeep.has_checked_health = true;
        self.upkeep.next_health_check = Some(self.now + self.config.health_check_interval);
        if failure != self.upkeep.health_failure {
            match &failure {
                Some(cause) => tracing::error!("{cause}"),
                None => tracing::info!("the health check passes again"),
            }
        }
        self.upkeep.health_failure = failure;
        self.update_health();
    }

    pub(super) fn update_health(&mut self) {
        let failure = self.upkeep.health_failure.clone();
        self.attempts.handle_health(failure.or_else(|| self.incompatible.host_reason()));
    }
}
