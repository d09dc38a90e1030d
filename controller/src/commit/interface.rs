//! What the commit core is fed, and what it asks of the controller around it.

use std::sync::Arc;

use xce_model::job::Controlled;
use xce_model::scheduler_interface::Decision;
use xce_model::{JobId, Timestamp};
use xce_protocol::codec;
use xce_protocol::message::{Answer, ControllerControl, NewStep, Order, StepId};

use super::{LiveState, PassOutcome, SharedScheduler};
use crate::replica::Envelope;
use crate::state::{Command, Delivery, Effects, HostConnection, Snapshot, SubmitCommand};
use crate::store::{Position, Write};

pub enum Input<Caller> {
    /// The proposal is dropped unless this controller still leads in `term`.
    Propose {
        proposal: Box<Proposal>,
        /// The proposal's command, as the newest level writes it.
        encoded: Option<Vec<u8>>,
        caller: Option<Caller>,
        term: u64,
    },
    Envelope(Box<Envelope>),
    /// Another controller has closed its connection to this one.
    HungUp,
    /// The last [`Io::write`] is durable.
    Written,
    /// The pass that the last [`Io::pass`] began is over.
    Passed(PassOutcome),
    /// The position and size of the last [`Io::snapshot`], if it is durable.
    Snapshotted(Option<(Position, u64)>),
    /// The state that the last [`Io::fetch`] downloaded and made durable, if it succeeded.
    Fetched(Option<Box<LiveState>>),
    /// Hands over the lead and ends, or with `everywhere` makes the other controllers end too.
    Stop {
        everywhere: bool,
    },
}

impl<Caller> Input<Caller> {
    /// Encodes a command on the proposer's thread, which spares the commit thread that work.
    pub fn proposing(proposal: Proposal, caller: Option<Caller>, term: u64) -> Self {
        let encoded = match &proposal {
            Proposal::Command(command) => Some(codec::encode(command)),
            _ => None,
        };
        Self::Propose { proposal: Box::new(proposal), encoded, caller, term }
    }
}

pub enum Proposal {
    Command(Command),
    Probe(Probe),
    Controllers(ControllerControl),
    /// An external scheduler's decisions, and a step, are resolved before they are logged.
    Decisions(Vec<Decision>),
    Step(NewStep),
}

/// A `--now` job, which is placed before it is logged, or a dry run, which is never logged.
pub struct Probe {
    pub submit: SubmitCommand,
    pub dry_run: bool,
}

/// All that the core does to the world around it. The methods may be called with the live state
/// locked, so none of them may take that lock.
pub trait Io {
    /// Whoever waits for the answer to a proposal.
    type Caller;

    fn answer(&mut self, caller: Self::Caller, answer: Answer);

    /// Makes the caller's link the one for its host's orders, unless it has closed meanwhile.
    fn welcome(
        &mut self,
        caller: Self::Caller,
        connection: &HostConnection,
        live: &LiveState,
    ) -> bool;

    /// An order for a host with no link is dropped: the next join makes up for it.
    fn order(&mut self, host: &str, order: Order, live: &LiveState);

    /// Closes the link of the host's worker, if it has one.
    fn hang_up(&mut self, host: &str);

    /// Answers a verb once the workers have confirmed the orders that they have had so far. Each
    /// delivery that is not confirmed adds a refusal to the answer.
    fn answer_once_confirmed(
        &mut self,
        caller: Self::Caller,
        controlled: Controlled,
        deliveries: Vec<Delivery>,
    );

    /// Called after each entry is applied. It may take the records for history out of the effects.
    fn applied(&mut self, live: &LiveState, effects: &mut Effects);

    /// Called when this controller's role has changed. If it no longer leads, all peers must be
    /// redirected.
    fn role_changed(&mut self, live: &LiveState);

    /// Called when this controller is elected. Its log ends at `last_index`, so whatever history
    /// holds of later entries never happened.
    fn elected(&mut self, last_index: u64);

    fn send(&mut self, address: &str, envelope: Envelope);

    fn write(&mut self, write: Write);

    fn snapshot(&mut self, position: Position, stored: Snapshot);

    /// Gets the state and the history from the controller at this address.
    fn fetch(&mut self, address: String);

    /// Whether an external scheduler is in charge.
    fn has_external_scheduler(&self) -> bool;

    /// Whether some client waits for the job's end.
    fn is_awaited(&self, job: JobId) -> bool;

    /// Whether the step's client is connected.
    fn is_attended(&self, step: StepId) -> bool;

    fn has_room(&self) -> bool;

    /// Whether history has fallen so far behind that commits must wait for it.
    fn is_history_behind(&self) -> bool;

    /// Makes a pass of the scheduler, or begins one elsewhere that ends with [`Input::Passed`].
    fn pass(&mut self, scheduler: &Arc<SharedScheduler>, now: Timestamp) -> Option<PassOutcome>;
}
