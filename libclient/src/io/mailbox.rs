//! How callers' threads reach the I/O thread.

use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_channel::Sender;
use xce_model::identity::Bearer;
use xce_protocol::message::Request;

use crate::answer_slot::Responder;
use crate::{Error, Result};

/// Names a request for as long as it is open, whatever its ids on the wire. Later requests have
/// higher tickets.
pub(crate) type Ticket = u64;

pub(super) enum IoCommand {
    Start(Ticket, Box<Request>, Option<Bearer>, Responder),
    Withdraw(Ticket),
    Interrupt(Ticket),
    Stop,
}

pub(crate) struct Mailbox {
    commands: Sender<IoCommand>,
    waker: mio::Waker,
    next_ticket: AtomicU64,
    /// The process that has the thread. A forked child inherits the mailbox but no thread.
    process: u32,
}

impl Mailbox {
    pub(super) fn new(commands: Sender<IoCommand>, waker: mio::Waker) -> Self {
        Self { commands, waker, next_ticket: AtomicU64::new(0), process: std::process::id() }
    }

    pub fn start(
        &self,
        request: Request,
        token: Option<Bearer>,
        responder: Responder,
    ) -> Result<Ticket> {
        if self.is_inherited() {
            let advice = "a client cannot be used across fork; connect again in the child";
            return Err(Error::System(advice.into()));
        }
        let ticket = self.next_ticket.fetch_add(1, Ordering::Relaxed);
        self.post(IoCommand::Start(ticket, request.into(), token, responder));
        Ok(ticket)
    }

    pub fn withdraw(&self, ticket: Ticket) {
        if !self.is_inherited() {
            self.post(IoCommand::Withdraw(ticket));
        }
    }

    pub fn interrupt(&self, ticket: Ticket) {
        self.post(IoCommand::Interrupt(ticket));
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    pub(super) fn post(&self, command: IoCommand) {
        // If the thread has gone, the command is dropped, and its responder says so.
        if self.commands.send(command).is_ok() {
            let _ = self.waker.wake();
        }
    }
}
