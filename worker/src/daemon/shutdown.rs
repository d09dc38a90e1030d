//! When the daemon exits: after a drain, a stop, a handover, an idle timeout or a failure.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use xce_model::Timestamp;
use xce_model::units::Span;

use super::steady_clock::SteadyClock;
use crate::attempts::AttemptTable;
use crate::config::Config;

/// How long a worker that is done waits for a controller that does not answer. Whatever it has not
/// reported stays in the journal.
const LAST_REPORT_WAIT: Duration = Duration::from_secs(3);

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

pub struct Shutdown {
    lifetime: Option<Span>,
    clock: SteadyClock,
    idle_timeout: Option<Span>,
    idle_since: Option<Instant>,
    /// When to exit even though the controller has not acknowledged the last report.
    give_up_at: Option<Instant>,
    /// The worker exits at once, and leaves its jobs running for the next worker.
    is_handing_over: bool,
    /// The signal handler sets this flag, before the event loop gets to the signal.
    was_signalled_to_stop: Arc<AtomicBool>,
    failure: Option<anyhow::Error>,
}

impl Shutdown {
    pub fn new(config: &Config) -> io::Result<Self> {
        let was_signalled_to_stop = Arc::<AtomicBool>::default();
        for signal in [SIGTERM, SIGINT] {
            signal_hook::flag::register(signal, was_signalled_to_stop.clone())?;
        }
        Ok(Self {
            lifetime: config.settings.lifetime,
            clock: SteadyClock::new(),
            idle_timeout: config.settings.idle_timeout,
            idle_since: None,
            give_up_at: None,
            is_handing_over: false,
            was_signalled_to_stop,
            failure: None,
        })
    }

    /// HUP hands over, USR1 drains, and any other signal stops the jobs.
    pub fn handle_signal(&mut self, signal: libc::c_int, attempts: &mut AttemptTable) {
        match signal {
            SIGHUP => self.is_handing_over = true,
            SIGUSR1 => {
                tracing::info!("draining: leaving once the running jobs have ended");
                attempts.handle_drain();
            }
            _ if attempts.is_stopping() => {}
            _ => {
                tracing::info!("stopping: running jobs are ended, and will be requeued");
                attempts.handle_stop(Timestamp::now());
            }
        }
    }

    /// The controller has ordered a drain, or has called one off.
    pub fn handle_drain_order(&mut self, drain: bool, attempts: &mut AttemptTable) {
        let was_draining = attempts.is_draining();
        attempts.handle_drain_order(drain);
        match (was_draining, attempts.is_draining()) {
            (false, true) => {
                tracing::info!("the controller is draining this host: leaving once no job runs")
            }
            (true, false) => tracing::info!("the drain is called off"),
            _ => {}
        }
        self.idle_since = None;
    }

    /// The worker cannot go on, and exits with this error once no job is being stopped.
    pub fn fail(&mut self, error: anyhow::Error) {
        self.failure = Some(error);
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn was_signalled_to_stop(&self) -> bool {
        self.was_signalled_to_stop.load(Ordering::SeqCst)
    }

    pub fn is_handing_over(&self) -> bool {
        self.is_handing_over
    }

    /// Takes the next step towards leaving, and returns when there may be another. Clients may still
    /// fetch output until `linger_until`.
    pub fn advance(
        &mut self,
        attempts: &mut AttemptTable,
        linger_until: Option<Instant>,
        has_ever_joined: bool,
        now: Instant,
    ) -> Option<Instant> {
        let end_of_life = self.enforce_lifetime(attempts, now);
        let idle_expiry = self.enforce_idle_timeout(attempts, now);
        let report_wait = if has_ever_joined { LAST_REPORT_WAIT } else { Duration::ZERO };
        let next_step = self.leave_when_drained(attempts, linger_until, report_wait, now);
        [end_of_life, idle_expiry, next_step].into_iter().flatten().min()
    }

    /// The worker's result, once it is time to exit.
    pub fn poll_exit(
        &mut self,
        attempts: &AttemptTable,
        now: Instant,
    ) -> Option<anyhow::Result<()>> {
        let is_ending_jobs = attempts.is_stopping() && !attempts.is_idle();
        let is_finished = self.is_handing_over
            || attempts.has_left()
            || self.give_up_at.is_some_and(|at| at <= now)
            || (self.failure.is_some() && !is_ending_jobs);
        if !is_finished {
            return None;
        }
        Some(self.failure.take().map_or(Ok(()), Err))
    }

    fn enforce_lifetime(&self, attempts: &mut AttemptTable, now: Instant) -> Option<Instant> {
        let lifetime = self.lifetime.filter(|_| !attempts.is_stopping())?;
        let left = lifetime.0.saturating_sub(self.clock.elapsed());
        if !left.is_zero() {
            return now.checked_add(left);
        }
        tracing::info!("its time is up: running jobs are ended, and will be requeued");
        attempts.handle_stop(Timestamp::now());
        Some(now)
    }

    fn enforce_idle_timeout(
        &mut self,
        attempts: &mut AttemptTable,
        now: Instant,
    ) -> Option<Instant> {
        self.idle_since = attempts.is_idle().then(|| self.idle_since.unwrap_or(now));
        let timeout = self.idle_timeout.filter(|_| !attempts.is_draining())?;
        let expiry = self.idle_since? + timeout.0;
        if expiry > now {
            return Some(expiry);
        }
        tracing::info!("leaving, as there has been nothing to do for {timeout}");
        attempts.handle_drain();
        None
    }

    fn leave_when_drained(
        &mut self,
        attempts: &mut AttemptTable,
        linger_until: Option<Instant>,
        report_wait: Duration,
        now: Instant,
    ) -> Option<Instant> {
        if !attempts.is_draining() {
            self.give_up_at = None;
            return None;
        }
        // A drain waits for a client that keeps reading output, and a stop cannot.
        let is_done = match attempts.is_stopping() {
            true => attempts.is_idle(),
            false => attempts.holds_nothing() && linger_until.is_none(),
        };
        self.give_up_at = is_done.then(|| self.give_up_at.unwrap_or(now + report_wait));
        // Under a stop, clients get half of the time, and the last report the other half.
        let cutoff = self.give_up_at.map(|at| at - report_wait / 2);
        let linger_until =
            linger_until.map(|until| cutoff.map_or(until, |cutoff| until.min(cutoff)));
        let linger_until = linger_until.filter(|&until| until > now);
        if linger_until.is_none() {
            attempts.leave_if_drained();
        }
        linger_until.or(self.give_up_at)
    }
}
