//! The thread that owns the connection, and how callers reach it.

mod book;
mod connection;
mod dialer;
mod driver;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::JoinHandle;

use crossbeam_channel::Sender;
use mio::{Poll, Token, Waker};
use nix::sys::signal::{SigSet, SigmaskHow};
use xce_model::identity::Bearer;
use xce_protocol::message::{Reply, Request};

pub(crate) use self::book::UNASSIGNED_KEY;
use self::dialer::Dialer;
use self::driver::Driver;
use crate::pending::Responder;
use crate::{Error, Pending, Result, Settings};

const WAKER: Token = Token(0);
const LINK: Token = Token(1);

/// Names a request for as long as it is open, whatever its ids on the wire. Later requests have
/// higher tickets.
pub(crate) type Ticket = u64;

enum Command {
    Start(Ticket, Box<Request>, Option<Bearer>, Responder),
    Withdraw(Ticket),
    Interrupt(Ticket),
    Stop,
}

pub(crate) struct Mailbox {
    commands: Sender<Command>,
    waker: Waker,
    next_ticket: AtomicU64,
    /// The process that has the thread. A forked child inherits the mailbox but no thread.
    process: u32,
}

impl Mailbox {
    pub fn withdraw(&self, ticket: Ticket) {
        if !self.is_inherited() {
            self.post(Command::Withdraw(ticket));
        }
    }

    pub fn interrupt(&self, ticket: Ticket) {
        self.post(Command::Interrupt(ticket));
    }

    fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    fn post(&self, command: Command) {
        // If the thread has gone, the command is dropped, and its responder says so.
        if self.commands.send(command).is_ok() {
            let _ = self.waker.wake();
        }
    }
}

/// The I/O thread's handle. Dropping it fails the open requests, closes the connection and joins
/// the thread.
pub(crate) struct IoThread {
    mailbox: Arc<Mailbox>,
    thread: Option<JoinHandle<()>>,
}

impl IoThread {
    pub fn spawn(settings: Settings) -> Result<Self> {
        let dialer = Dialer::new(settings)?;
        let poll = Poll::new().map_err(|cause| Error::system("make an epoll instance", cause))?;
        let waker = Waker::new(poll.registry(), WAKER)
            .map_err(|cause| Error::system("make an eventfd", cause))?;
        let (commands, inbox) = crossbeam_channel::unbounded();
        let mailbox = Arc::new(Mailbox {
            commands,
            waker,
            next_ticket: AtomicU64::new(0),
            process: std::process::id(),
        });
        let driver = Driver::new(poll, inbox, dialer);
        let thread = spawn_without_signals(move || driver.run())
            .map_err(|cause| Error::system("start a thread", cause))?;
        Ok(Self { mailbox, thread: Some(thread) })
    }

    pub fn start<T>(
        &self,
        request: Request,
        token: Option<Bearer>,
        extract: fn(Reply) -> Option<T>,
    ) -> Pending<T> {
        if self.mailbox.is_inherited() {
            let advice = "a client cannot be used across fork; connect again in the child";
            return Pending::failed(Error::System(advice.into()));
        }
        let ticket = self.mailbox.next_ticket.fetch_add(1, Ordering::Relaxed);
        let (pending, responder) = Pending::new(extract);
        self.mailbox.post(Command::Start(ticket, request.into(), token, responder));
        pending.withdrawn_at(self.mailbox.clone(), ticket)
    }
}

impl Drop for IoThread {
    fn drop(&mut self) {
        match self.thread.take() {
            Some(thread) if !self.mailbox.is_inherited() => {
                self.mailbox.post(Command::Stop);
                // A panic needs no report here, because dropped responders have already told the
                // callers.
                let _ = thread.join();
            }
            absent => std::mem::forget(absent),
        }
    }
}

/// The host program's signals must never land on this thread, and a write to a dead socket must
/// not raise SIGPIPE there. Inheriting the mask leaves no moment at which either could happen.
fn spawn_without_signals(work: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread = std::thread::Builder::new().name("xce-client".into()).spawn(work);
    before.thread_set_mask()?;
    thread
}
