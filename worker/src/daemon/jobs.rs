//! The daemon's dealings with its shepherds.

use std::io;

use xce_model::job::{Ending, Outcome};
use xce_model::{AttemptId, IndexSet, Timestamp};

use super::pool::PoolEvent;
use super::{Daemon, Done, throttle};
use crate::attempts::{LaunchResult, Work};
use crate::channel::{Command, Launch, Notice};
use crate::sweep::{Orphan, SweepResult};

/// If this many shepherds in a row die before they do anything, the host is at fault.
const MOST_STILLBORN: u32 = 8;

impl Daemon {
    pub(super) fn hear_shepherd(&mut self, key: usize, is_closing: bool) {
        for events in self.pool.hear(key, is_closing, self.now) {
            match events {
                PoolEvent::Notice(attempt, notice) => self.heed(attempt, notice),
                PoolEvent::Orphaned(orphan) => self.sweep(orphan),
                PoolEvent::DiedIdle(shepherd) => self.remove_leftovers(shepherd),
            }
        }
    }

    fn heed(&mut self, attempt: AttemptId, notice: Notice) {
        match notice {
            Notice::Ended { outcome, fault, .. } => {
                self.stillborn = 0;
                self.conclude(attempt, outcome, fault);
            }
            Notice::Suspended(suspended) => self.attempts.handle_suspended(attempt, suspended),
            Notice::Output => self.relays.handle_output(attempt, self.now),
            Notice::Taken(ticket) => self.relays.handle_taken(ticket),
            Notice::BatchReturned => self.attempts.handle_batch_returned(attempt, Timestamp::now()),
            Notice::Answered(ticket, answer) => self.errands.handle_answer(ticket, *answer),
            Notice::Adopted => {}
        }
    }

    pub(super) fn handle_swept(&mut self, orphan: Orphan, result: SweepResult) {
        let attempt = orphan.attempt;
        let ending = match result {
            SweepResult::Ended { outcome, fault } => {
                if let Some(attempt) = outcome.successor_of(attempt) {
                    self.sweep(Orphan { attempt, ..orphan });
                }
                return self.conclude(attempt, outcome, fault);
            }
            SweepResult::NeverStarted if self.stillborn < MOST_STILLBORN => Ending::NotStarted,
            SweepResult::NeverStarted => {
                Ending::HostFault("shepherds die as soon as they start".into())
            }
        };
        self.stillborn += 1;
        self.conclude(attempt, Outcome::bare(ending, Timestamp::now()), None);
    }

    fn conclude(&mut self, attempt: AttemptId, mut outcome: Outcome, fault: Option<String>) {
        if self.incompatible.handle_ended(attempt, &mut outcome) {
            self.update_health();
        }
        match &outcome.ending {
            Ending::NotStarted => {
                self.pool.handle_shortage(self.now);
                self.mend_runtime();
                return self.attempts.handle_handed_back(attempt, Timestamp::now());
            }
            Ending::HostFault(cause) => tracing::error!("cannot run job {attempt}: {cause}"),
            Ending::ShepherdDied => tracing::warn!("the shepherd of job {attempt} died"),
            _ => {}
        }
        if let Some(cause) = &fault {
            tracing::error!("after job {attempt}, {cause}");
        }
        if outcome.spooled != [0; 2] {
            self.relays.expect_fetch(attempt, self.now);
        }
        if let Some(successor) = outcome.successor_of(attempt) {
            self.journal.assign_beside(successor, attempt);
        }
        self.attempts.handle_ended(attempt, outcome, fault, Timestamp::now());
    }

    /// Passes on what the ledger has for the shepherds.
    pub(super) fn dispatch(&mut self) {
        while let Some((attempt, action)) = self.attempts.poll_action() {
            if !self.incompatible.has(attempt) {
                self.pool.send(attempt, Command::Act(action));
            } else if let Some(suspended) = self.incompatible.act(attempt, action, &self.site) {
                self.attempts.handle_suspended(attempt, suspended);
            }
        }
        let mut attempts = std::mem::take(&mut self.attempts);
        let (time, expects_next) = (Timestamp::now(), attempts.has_prefetched_work());
        self.relaunch_at = None;
        let mut batches =
            attempts.assign_batches(|job_launch| self.site.allows_batching(job_launch));
        attempts.launch_waiting(time, |attempt, work| {
            let batch = batches.remove(&attempt).unwrap_or_default();
            let verdict =
                self.launch(attempt, work, time, (expects_next, batch)).unwrap_or_else(|error| {
                    if crate::shortage::is_shortage(&error) {
                        self.pool.handle_shortage(self.now);
                        return LaunchResult::Full;
                    }
                    tracing::error!("cannot run job {attempt}: {error}");
                    LaunchResult::Failed(Ending::HostFault(error.to_string()))
                });
            if matches!(verdict, LaunchResult::Full | LaunchResult::Later) {
                self.relaunch_at = Some(self.now + throttle::STEP);
            }
            verdict
        });
        attempts.reclaim_unlaunched(time);
        self.attempts = attempts;
        while let Some(attempt) = self.attempts.poll_ended() {
            self.relays.handle_ended(attempt, self.now);
            self.errands.handle_ended(attempt);
        }
    }

    fn launch(
        &mut self,
        attempt: AttemptId,
        Work { job_launch, assignment }: &Work,
        at: Timestamp,
        (expects_next, batch): (bool, IndexSet),
    ) -> io::Result<LaunchResult> {
        if !self.pool.has_room(self.now) {
            return Ok(LaunchResult::Full);
        }
        let owner = match self.accounts.cached(&job_launch.user) {
            Some(Ok(owner)) => owner,
            Some(Err(why)) => return Ok(LaunchResult::Failed(Ending::LaunchFailed(why))),
            None => {
                self.look_up(&job_launch.user);
                return Ok(LaunchResult::Later);
            }
        };
        if self.runtime_fault.is_some() {
            self.mend_runtime();
        }
        if let Some(fault) = &self.runtime_fault {
            let is_shortage = fault.downcast_ref().is_some_and(crate::shortage::is_shortage);
            let failed = LaunchResult::Failed(Ending::HostFault(format!("{fault:#}")));
            return Ok(if is_shortage { LaunchResult::Full } else { failed });
        }
        let segment = self.journal.assign(attempt).map_err(doing("write the worker's journal"))?;
        let launch = Launch {
            attempt,
            assignment: assignment.clone(),
            at,
            segment,
            cpus: vec![],
            expects_next,
            batch,
        };
        self.pool
            .launch(&self.site, owner, job_launch, launch)
            .map_err(doing("start a shepherd"))?;
        let waiting = self.relays.waiting_input(attempt).chain(self.errands.waiting(attempt));
        waiting.for_each(|command| self.pool.send(attempt, command));
        Ok(LaunchResult::Launched)
    }

    fn look_up(&mut self, user: &str) {
        if self.looking_up.insert(user.into()) {
            let (accounts, user) = (self.accounts.clone(), user.to_owned());
            self.readers.run(move || {
                if accounts.look_up(&user).is_err() {
                    std::thread::sleep(throttle::STEP);
                }
                Done::LookedUp(user)
            });
        }
    }
}

/// Says what failed, but leaves a shortage recognisable.
fn doing(what: &'static str) -> impl Fn(io::Error) -> io::Error {
    move |error| match crate::shortage::is_shortage(&error) {
        true => error,
        false => io::Error::other(format!("cannot {what}: {error}")),
    }
}
