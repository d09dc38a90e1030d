//! The ways in which the daemon ends.

use std::time::{Duration, Instant};

use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use xce_model::Timestamp;

use super::Daemon;

/// How long a worker that is done waits for a controller that does not answer. Whatever it has not
/// reported stays in the journal.
const FAREWELL: Duration = Duration::from_secs(3);

/// The signals to listen for. Under `nohup`, a closed terminal must go on meaning nothing.
pub fn signals() -> impl Iterator<Item = libc::c_int> {
    // SAFETY: zeros are a valid action, and with no new action the call only reads the present one.
    let ignores_hangup = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGHUP, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    };
    [SIGTERM, SIGINT, SIGUSR1, SIGCHLD].into_iter().chain((!ignores_hangup).then_some(SIGHUP))
}

impl Daemon {
    pub(super) fn hear_signals(&mut self) {
        for signal in self.signals.pending() {
            match signal {
                SIGCHLD => self.pool.reap(),
                SIGHUP => self.is_handing_over = true,
                SIGUSR1 => {
                    tracing::info!("draining: leaving once the running jobs have ended");
                    self.attempts.handle_drain();
                }
                _ if self.attempts.is_stopping() => {}
                _ => {
                    tracing::info!("stopping: running jobs are ended, and will be requeued");
                    self.attempts.handle_stop(Timestamp::now());
                }
            }
        }
    }

    /// Takes the next step towards leaving, and returns when there may be another.
    pub(super) fn wind_down(&mut self) -> Option<Instant> {
        [self.keep_to_lifetime(), self.leave_when_done()].into_iter().flatten().min()
    }

    /// It goes by the wall clock, as the allocation that it runs in does.
    fn keep_to_lifetime(&mut self) -> Option<Instant> {
        let end = self.config.leaves_at.filter(|_| !self.attempts.is_stopping())?;
        let now = Timestamp::now();
        if now < end {
            return self.now.checked_add(end.since(now));
        }
        tracing::info!("its time is up: running jobs are ended, and will be requeued");
        self.attempts.handle_stop(now);
        Some(self.now)
    }

    fn leave_when_done(&mut self) -> Option<Instant> {
        let (now, attempts) = (self.now, &mut self.attempts);
        self.idle_since = attempts.is_idle().then(|| self.idle_since.unwrap_or(now));
        if !attempts.is_draining() {
            self.give_up_at = None;
            let timeout = self.config.settings.idle_timeout?;
            match self.idle_since? + timeout.0 {
                expiry if expiry > now => return Some(expiry),
                _ => tracing::info!("leaving, as there has been nothing to do for {timeout}"),
            }
            attempts.handle_drain();
        }
        // A stop cannot wait for a client that keeps reading, and a drain does.
        let lingers = self.relays.lingers_until(now);
        let is_done =
            if attempts.is_stopping() { attempts.is_idle() } else { attempts.holds_nothing() };
        let patience = if self.has_joined { FAREWELL } else { Duration::ZERO };
        self.give_up_at = match lingers {
            Some(_) if !attempts.is_stopping() => None,
            _ => is_done.then(|| self.give_up_at.unwrap_or(now + patience)),
        };
        let last_call = self.give_up_at.filter(|_| lingers.is_some()).map(|at| at - patience / 2);
        let lingers = lingers.into_iter().chain(last_call).min().filter(|&until| until > now);
        if lingers.is_none() {
            attempts.leave_if_drained();
        }
        lingers.or(self.give_up_at)
    }

    pub(super) fn is_finished(&self) -> bool {
        let is_ending_jobs = self.attempts.is_stopping() && !self.attempts.is_idle();
        self.is_handing_over
            || self.attempts.has_left()
            || self.give_up_at.is_some_and(|at| at <= self.now)
            || (self.failure.is_some() && !is_ending_jobs)
    }
}
