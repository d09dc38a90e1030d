//! Step requests and rosters on their way to a shepherd. The daemon keeps a copy of each, since an
//! attempt may not have its shepherd yet, or may be handed back and get another.

use std::collections::BTreeMap;
use std::sync::Arc;

use xce_model::AttemptId;
use xce_model::fault::FaultKind;
use xce_model::job::Roster;
use xce_protocol::message::{Answer, Relay, StepRequest};

use crate::channel::Command;

struct OpenRequest {
    relay: u64,
    attempt: AttemptId,
    step: u32,
    request: StepRequest,
}

pub struct StepRelays {
    last_ticket: u64,
    open: BTreeMap<u64, OpenRequest>,
    rosters: BTreeMap<AttemptId, Arc<Roster>>,
    answers: Vec<Relay>,
}

impl StepRelays {
    /// A shepherd may still answer an earlier daemon's tickets, so each daemon's tickets start at a
    /// random number.
    pub fn new(random: u128) -> Self {
        let (open, rosters, answers) = Default::default();
        Self { last_ticket: random as u64 >> 1, open, rosters, answers }
    }

    /// The commands for a shepherd that has just been given the attempt.
    pub fn waiting(&self, attempt: AttemptId) -> impl Iterator<Item = Command> {
        let open = self.open.iter().filter(move |(_, open)| open.attempt == attempt);
        let open = open.map(|(&ticket, it)| Command::StepRequest {
            ticket,
            step: it.step,
            request: it.request.clone(),
        });
        self.rosters.get(&attempt).cloned().map(Command::Roster).into_iter().chain(open)
    }

    /// Keeps a request until it is answered, and returns the command for the attempt's shepherd.
    pub fn handle_request(
        &mut self,
        relay: u64,
        attempt: AttemptId,
        step: u32,
        request: StepRequest,
    ) -> Command {
        self.last_ticket += 1;
        self.open.insert(
            self.last_ticket,
            OpenRequest { relay, attempt, step, request: request.clone() },
        );
        Command::StepRequest { ticket: self.last_ticket, step, request }
    }

    /// Keeps an attempt's newest roster, and returns the command for its shepherd.
    pub fn handle_roster(&mut self, attempt: AttemptId, roster: Arc<Roster>) -> Command {
        self.rosters.insert(attempt, roster.clone());
        Command::Roster(roster)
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
