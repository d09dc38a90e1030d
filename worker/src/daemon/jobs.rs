//! The daemon's dealings with its shepherds.

use std::io;

use xce_model::job::{Ending, Outcome};
use xce_model::{AttemptId, IndexSet, Timestamp};

use super::pool::Tidings;
use super::{Daemon, Done, throttle};
use crate::channel::{Command, Launch, Notice};
use crate::ledger::{Verdict, Work};
use crate::sweep::{Fate, Orphan};

/// If this many shepherds in a row die before they do anything, the host is at fault.
const MOST_STILLBORN: u32 = 8;

impl Daemon {
    pub(super) fn hear_shepherd(&mut self, key: usize, is_closing: bool) {
        for tidings in self.pool.hear(key, is_closing, self.now) {
            match tidings {
                Tidings::Notice(attempt, notice) => self.heed(attempt, notice),
                Tidings::Orphaned(orphan) => self.sweep(orphan),
                Tidings::DiedIdle(shepherd) => self.remove_remains(shepherd),
            }
        }
    }

    fn heed(&mut self, attempt: AttemptId, notice: Notice) {
        match notice {
            Notice::Ended { outcome, fault, .. } => {
                self.stillborn = 0;
                self.conclude(attempt, outcome, fault);
            }
            Notice::Suspended(suspended) => self.ledger.handle_suspended(attempt, suspended),
            Notice::Output => self.relays.handle_news(attempt, self.now),
            Notice::Taken(ticket) => self.relays.handle_taken(ticket),
            Notice::Unfollowed => self.ledger.handle_unfollowed(attempt, Timestamp::now()),
            Notice::Answered(ticket, answer) => self.errands.handle_answer(ticket, *answer),
            Notice::Adopted => {}
        }
    }

    pub(super) fn handle_swept(&mut self, orphan: Orphan, fate: Fate) {
        let attempt = orphan.attempt;
        let ending = match fate {
            Fate::Ended { outcome, fault } => {
                if let Some(attempt) = outcome.successor_of(attempt) {
                    self.sweep(Orphan { attempt, ..orphan });
                }
                return self.conclude(attempt, outcome, fault);
            }
            Fate::NeverStarted if self.stillborn < MOST_STILLBORN => Ending::NotStarted,
            Fate::NeverStarted => Ending::HostFault("shepherds die as soon as they start".into()),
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
                return self.ledger.handle_handed_back(attempt, Timestamp::now());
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
        self.ledger.handle_ended(attempt, outcome, fault, Timestamp::now());
    }

    /// Passes on what the ledger has for the shepherds.
    pub(super) fn dispatch(&mut self) {
        while let Some((attempt, action)) = self.ledger.poll_action() {
            if !self.incompatible.has(attempt) {
                self.pool.send(attempt, Command::Act(action));
            } else if let Some(suspended) = self.incompatible.act(attempt, action, &self.site) {
                self.ledger.handle_suspended(attempt, suspended);
            }
        }
        let mut ledger = std::mem::take(&mut self.ledger);
        let (time, followed) = (Timestamp::now(), ledger.has_work_ahead());
        self.relaunch_at = None;
        let mut loans = ledger.lend(|plan| self.site.allows_followers(plan));
        ledger.launch_waiting(time, |attempt, work| {
            let followers = loans.remove(&attempt).unwrap_or_default();
            let verdict =
                self.launch(attempt, work, time, (followed, followers)).unwrap_or_else(|error| {
                    if crate::is_scarcity(&error) {
                        self.pool.handle_shortage(self.now);
                        return Verdict::Full;
                    }
                    tracing::error!("cannot run job {attempt}: {error}");
                    Verdict::Failed(Ending::HostFault(error.to_string()))
                });
            if matches!(verdict, Verdict::Full | Verdict::Later) {
                self.relaunch_at = Some(self.now + throttle::STEP);
            }
            verdict
        });
        ledger.reclaim_unlaunched(time);
        self.ledger = ledger;
        while let Some(attempt) = self.ledger.poll_ended() {
            self.relays.handle_ended(attempt, self.now);
            self.errands.handle_ended(attempt);
        }
    }

    fn launch(
        &mut self,
        attempt: AttemptId,
        Work { plan, grant }: &Work,
        at: Timestamp,
        (followed, followers): (bool, IndexSet),
    ) -> io::Result<Verdict> {
        if !self.pool.has_room(self.now) {
            return Ok(Verdict::Full);
        }
        let owner = match self.accounts.cached(&plan.user) {
            Some(Ok(owner)) => owner,
            Some(Err(why)) => return Ok(Verdict::Failed(Ending::LaunchFailed(why))),
            None => {
                self.look_up(&plan.user);
                return Ok(Verdict::Later);
            }
        };
        if self.runtime_fault.is_some() {
            self.mend_runtime();
        }
        if let Some(fault) = &self.runtime_fault {
            let is_scarcity = fault.downcast_ref().is_some_and(crate::is_scarcity);
            let failed = Verdict::Failed(Ending::HostFault(format!("{fault:#}")));
            return Ok(if is_scarcity { Verdict::Full } else { failed });
        }
        let segment = self.journal.assign(attempt).map_err(doing("write the worker's journal"))?;
        let launch = Launch {
            attempt,
            grant: grant.clone(),
            at,
            segment,
            cpus: vec![],
            followed,
            followers,
        };
        self.pool.launch(&self.site, owner, plan, launch).map_err(doing("start a shepherd"))?;
        let waiting = self.relays.waiting_input(attempt).chain(self.errands.waiting(attempt));
        waiting.for_each(|command| self.pool.send(attempt, command));
        Ok(Verdict::Launched)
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
    move |error| match crate::is_scarcity(&error) {
        true => error,
        false => io::Error::other(format!("cannot {what}: {error}")),
    }
}
