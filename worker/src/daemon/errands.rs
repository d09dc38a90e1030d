//! What the controller has for a shepherd about its job's tasks and members. It is kept here too,
//! since an attempt may not have its shepherd yet, or may be handed back and get another.

use std::collections::BTreeMap;
use std::sync::Arc;

use xce_model::AttemptId;
use xce_model::fault::FaultKind;
use xce_model::job::Roster;
use xce_protocol::message::{Answer, Relay, StepRequest};

use super::Daemon;
use crate::channel::Command;

struct Open {
    relay: u64,
    attempt: AttemptId,
    set: u32,
    request: StepRequest,
}

pub struct StepRelays {
    last_ticket: u64,
    open: BTreeMap<u64, Open>,
    rosters: BTreeMap<AttemptId, Arc<Roster>>,
    answers: Vec<Relay>,
}

impl StepRelays {
    /// A shepherd may yet answer an earlier daemon's tickets, so each daemon's start elsewhere.
    pub fn new(random: u128) -> Self {
        let (open, rosters, answers) = Default::default();
        Self { last_ticket: random as u64 >> 1, open, rosters, answers }
    }

    /// The commands for a shepherd that has just been given the attempt.
    pub fn waiting(&self, attempt: AttemptId) -> impl Iterator<Item = Command> {
        let open = self.open.iter().filter(move |(_, open)| open.attempt == attempt);
        let open = open.map(|(&ticket, it)| Command::StepRequest {
            ticket,
            step: it.set,
            request: it.request.clone(),
        });
        self.rosters.get(&attempt).cloned().map(Command::Roster).into_iter().chain(open)
    }

    pub fn handle_answer(&mut self, ticket: u64, result: Answer) {
        self.answers
            .extend(self.open.remove(&ticket).map(|open| Relay { relay: open.relay, result }));
    }

    pub fn handle_ended(&mut self, attempt: AttemptId) {
        self.rosters.remove(&attempt);
        let result = || Err(FaultKind::Conflict.because("the job has ended there"));
        let open = self.open.extract_if(.., |_, open| open.attempt == attempt);
        self.answers.extend(open.map(|(_, open)| Relay { relay: open.relay, result: result() }));
    }

    pub fn handle_abandon(&mut self, relay: u64) {
        self.open.retain(|_, open| open.relay != relay);
    }

    pub fn handle_disconnect(&mut self) {
        self.open.clear();
        self.answers.clear();
    }

    pub fn poll_answers(&mut self) -> impl Iterator<Item = Relay> {
        self.answers.drain(..)
    }
}

impl Daemon {
    pub(super) fn pass_errand(
        &mut self,
        relay: u64,
        attempt: AttemptId,
        set: u32,
        request: StepRequest,
    ) {
        if self.incompatible.has(attempt) {
            let result = Err(super::incompatible::refusal());
            return self.errands.answers.push(Relay { relay, result });
        }
        self.errands.last_ticket += 1;
        let ticket = self.errands.last_ticket;
        self.pool
            .send(attempt, Command::StepRequest { ticket, step: set, request: request.clone() });
        self.errands.open.insert(ticket, Open { relay, attempt, set, request });
        if !self.attempts.is_unfinished(attempt) {
            self.errands.handle_ended(attempt);
        }
    }

    pub(super) fn pass_roster(&mut self, attempts: Vec<AttemptId>, roster: Arc<Roster>) {
        for attempt in attempts.into_iter().filter(|&attempt| self.attempts.is_unfinished(attempt))
        {
            self.pool.send(attempt, Command::Roster(roster.clone()));
            self.errands.rosters.insert(attempt, roster.clone());
        }
    }
}
