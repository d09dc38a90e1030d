//! Epilogs that have failed. What they should have cleaned up may still be there, so the host stays
//! closed, and each is run again until it passes.

use std::collections::VecDeque;
use std::time::Instant;

use bstr::BString;
use xce_model::AttemptId;

use super::HealthResult;
use super::launch_fault::pause_after;
use crate::channel::SiteSettings;
use crate::shepherd::health;

struct FailedEpilog {
    attempt: AttemptId,
    cause: String,
    variables: Vec<BString>,
}

#[derive(Default)]
pub struct FailedEpilogs {
    queue: VecDeque<FailedEpilog>,
    /// How often the first in the queue has failed again.
    repeats: u32,
    /// When to run the first in the queue. It is `None` while that runs, and if there is none.
    next_run: Option<Instant>,
}

impl FailedEpilogs {
    pub fn handle_failure(
        &mut self,
        attempt: AttemptId,
        cause: String,
        variables: Vec<BString>,
        now: Instant,
    ) {
        if self.queue.is_empty() {
            self.next_run = Some(now + pause_after(0));
        }
        self.queue.push_back(FailedEpilog { attempt, cause, variables });
    }

    pub fn has(&self, attempt: AttemptId) -> bool {
        self.queue.iter().any(|epilog| epilog.attempt == attempt)
    }

    /// If an epilog is due, returns it. It blocks, and its result goes to [`Self::handle_result`].
    pub fn poll_run(
        &mut self,
        site: &SiteSettings,
        now: Instant,
    ) -> Option<impl FnOnce() -> HealthResult + use<>> {
        self.next_run.take_if(|due| *due <= now)?;
        let variables = self.queue.front()?.variables.clone();
        let (script, timeout) = (site.epilog.clone().unwrap_or_default(), site.script_timeout);
        Some(move || health::run_script("epilog", &script, &variables, timeout))
    }

    pub fn handle_result(&mut self, result: HealthResult, now: Instant) {
        let Some(epilog) = self.queue.front_mut() else { return };
        match result.unwrap_or_else(|error| Err(format!("cannot run the epilog: {error}"))) {
            Ok(()) => {
                tracing::info!("the epilog of job {} has passed", epilog.attempt);
                self.queue.pop_front();
                (self.repeats, self.next_run) = (0, self.queue.front().map(|_| now));
            }
            Err(cause) => {
                epilog.cause = cause;
                self.repeats = self.repeats.saturating_add(1);
                self.next_run = Some(now + pause_after(self.repeats));
            }
        }
    }

    /// Why the host is closed, if it is.
    pub fn reason(&self) -> Option<String> {
        Some(self.queue.front()?.cause.clone())
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_run
    }
}
