//! What the event loop does with the shepherds' notices and exits, and what it sends to them.

use mio::Token;
use xce_model::job::{Ending, Outcome, StopCause};
use xce_model::{AttemptId, Timestamp};
use xce_protocol::message::{Relay, Request};

use super::Daemon;
use super::background::Done;
use crate::channel::{Command, Notice};
use crate::daemon::shepherds::{LaunchParts, PoolEvent};
use crate::journal::Record;
use crate::shepherd_id::ShepherdId;
use crate::sweep::{self, Orphan, SweepResult};

impl Daemon {
    /// Passes on the actions and the launches that the attempt table has for the shepherds.
    pub(super) fn send_to_shepherds(&mut self) {
        while let Some((attempt, action)) = self.attempts.poll_action() {
            if !self.incompatible.has(attempt) {
                self.pool.send(attempt, Command::Act(action));
            } else if let Some(suspended) =
                self.incompatible.act(attempt, action, self.folders.site())
            {
                self.attempts.handle_suspended(attempt, suspended);
            }
        }
        let Self { pool, journal, folders, streams, steps, .. } = self;
        let parts = LaunchParts { pool, journal, folders, streams, steps };
        self.launcher.launch_waiting(&mut self.attempts, parts, self.now);
        self.pool.free_warm_memory(self.host.offer().mem.0);
        if let Some(cause) = self.launcher.take_fault() {
            self.close_until_it_passes(cause);
        }
        for (attempt, cpus) in self.pool.take_moves() {
            self.journal.amend(attempt, &Record::Moved { attempt, cpus });
        }
        while let Some(look_up) = self.launcher.poll_look_up() {
            self.background.read(move || Done::LookedUp(look_up()));
        }
        while let Some(attempt) = self.attempts.poll_ended() {
            self.streams.handle_ended(attempt, self.now);
            self.steps.handle_ended(attempt);
        }
        while self.job_signals.poll_settled(self.now)
            && let Some(relay) = self.attempts.poll_confirmation()
        {
            let result = Ok(self.job_signals.confirmation(self.now));
            self.controller.send(&Request::Relay(Relay { relay, result }), self.now);
        }
    }

    pub(super) fn handle_shepherd_ready(&mut self, token: Token, is_closing: bool) {
        for event in self.pool.handle_ready(token, is_closing, self.now) {
            match event {
                PoolEvent::Notice(attempt, notice) => self.handle_notice(attempt, notice),
                PoolEvent::Orphaned(orphan) => self.sweep(orphan),
                PoolEvent::DiedIdle(shepherd) => self.remove_leftovers(shepherd),
            }
        }
    }

    /// A sweep reads the outcome that the shepherd has left in the journal, and kills only if there
    /// is none.
    pub(super) fn handle_incompatible_ready(&mut self) {
        for orphan in self.incompatible.poll_exited() {
            self.sweep(orphan);
        }
    }

    pub(super) fn sweep(&mut self, orphan: Orphan) {
        let site = self.folders.site().clone();
        self.background.sweep(move || Done::Swept(orphan, sweep::sweep(&site, orphan)));
    }

    pub(super) fn remove_leftovers(&mut self, shepherd: ShepherdId) {
        let site = self.folders.site().clone();
        self.background.sweep(move || {
            sweep::remove_leftovers(&site, shepherd);
            Done::Nothing
        });
    }

    pub(super) fn handle_swept(&mut self, orphan: Orphan, result: SweepResult) {
        let (outcome, fault) = match result {
            SweepResult::Ended { outcome, fault } => (outcome, fault),
            SweepResult::NeverStarted => self.launcher.handle_early_death(),
        };
        if let Some(attempt) = outcome.successor_of(orphan.attempt) {
            self.sweep(Orphan { attempt, ..orphan });
        }
        self.handle_ended(orphan.attempt, outcome, fault);
    }

    fn handle_notice(&mut self, attempt: AttemptId, notice: Notice) {
        match notice {
            Notice::Ended { mut outcome, fault, .. } => {
                self.launcher.handle_reported_end();
                if self.may_have_died_with_worker(&outcome) {
                    outcome.ending = Ending::Stopped(StopCause::WorkerStopped);
                    let ended = Record::Ended { attempt, outcome: outcome.clone(), fault: None };
                    self.journal.amend(attempt, &ended);
                }
                self.handle_ended(attempt, outcome, fault);
            }
            Notice::Suspended(suspended) => self.attempts.handle_suspended(attempt, suspended),
            Notice::Output => self.streams.handle_output(attempt, self.now),
            Notice::Taken(ticket) => self.streams.handle_taken(ticket),
            Notice::BatchReturned => self.attempts.handle_batch_returned(attempt, Timestamp::now()),
            Notice::Answered(ticket, answer) => self.steps.handle_answer(ticket, *answer),
            Notice::Unspooled { stream, offset, bytes } => {
                self.streams.spools.handle_unspooled(attempt, stream, (offset, bytes), self.now);
                self.streams.handle_output(attempt, self.now);
            }
            Notice::UnclaimedMemory(_) => self.pool.protect_claims(self.host.offer().mem.0),
            Notice::Signalled(refusal) => {
                self.job_signals.handle_answer(attempt, refusal, self.now)
            }
            Notice::EpilogFailed { cause, variables } => {
                self.failed_epilogs.handle_failure(attempt, cause, variables, self.now);
                self.update_health();
            }
            Notice::Offloaded(result) => {
                if let Err(cause) = &result {
                    tracing::warn!("job {attempt} keeps its GPUs, as {cause}");
                }
                self.attempts.handle_offloaded(attempt, result);
            }
            Notice::PrologEnded { has_passed: true } => {
                self.failed_prologs.handle_pass(attempt.job)
            }
            Notice::PrologEnded { has_passed: false } => {
                self.failed_prologs.handle_failure(attempt, self.now)
            }
            Notice::OutputEmptied => self.attempts.handle_output_emptied(attempt),
            Notice::Quiet(is_quiet) => self.attempts.handle_quiet(attempt, is_quiet),
            Notice::Inspected(idle_ranks) => self.attempts.handle_inspected(attempt, idle_ranks),
            // The shepherd may be an earlier worker's, and only a check of this one could open the host again.
            Notice::Unhealthy(cause) if self.folders.site().health_check.is_some() => {
                self.host.handle_health(Ok(Err(cause)), self.now);
                self.update_health();
            }
            Notice::Adopted | Notice::Unhealthy(_) => {}
        }
    }

    /// Whether a job's exit has crossed the worker's stop on its way here. The signal that stopped
    /// the worker may have reached the job too. With a post-exec command or an epilog the job may
    /// have exited long ago, and only its shepherd can tell.
    fn may_have_died_with_worker(&self, outcome: &Outcome) -> bool {
        self.shutdown.was_signalled_to_stop()
            && outcome.ending == Ending::Finished
            && outcome.calls.is_none()
            && outcome.post_exec.is_none()
            && self.folders.site().epilog.is_none()
    }

    fn close_until_it_passes(&mut self, cause: String) {
        self.launch_fault.handle_fault(cause, self.now);
        self.update_health();
    }

    fn handle_ended(&mut self, attempt: AttemptId, mut outcome: Outcome, fault: Option<String>) {
        self.job_signals.handle_ended(attempt, self.now);
        if self.incompatible.handle_ended(attempt, &mut outcome) {
            self.update_health();
        }
        if outcome.exit.is_some() {
            self.launch_fault.handle_job_ran();
        }
        let is_jobs_fault = self.failed_prologs.take_blame(attempt);
        if let (Ending::NotStarted, Some(cause)) = (&outcome.ending, &fault) {
            // The shepherd is about to exit, and must not be given another attempt.
            self.pool.retire_idle();
            match is_jobs_fault {
                true => outcome.ending = Ending::PreExecFailed(cause.clone()),
                false => self.close_until_it_passes(cause.clone()),
            }
            return self.attempts.handle_ended(attempt, outcome, None, Timestamp::now());
        }
        match &outcome.ending {
            Ending::NotStarted => {
                self.pool.handle_shortage(self.now);
                self.folders.repair_runtime();
                return self.attempts.handle_handed_back(attempt, Timestamp::now());
            }
            Ending::ShepherdDied => tracing::warn!("the shepherd of job {attempt} died"),
            _ => {}
        }
        if let Some(cause) = &fault {
            tracing::error!("after job {attempt}, {cause}");
        }
        if outcome.spooled != [0; 2] {
            self.streams.expect_fetch(attempt, self.now);
            self.streams.spools.handle_ended(attempt, &outcome, self.now);
        }
        if let Some(successor) = outcome.successor_of(attempt) {
            self.journal.assign_beside(successor, attempt);
        }
        // An epilog that failed while no daemon listened cannot be run again, so it takes an
        // administrator to open the host.
        let fault = fault.filter(|_| !self.failed_epilogs.has(attempt));
        self.attempts.handle_ended(attempt, outcome, fault, Timestamp::now());
    }
}
