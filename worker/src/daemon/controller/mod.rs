//! The worker's link to the leading controller, which is dialled again whenever it is lost.

mod connection;

use std::time::Instant;

use anyhow::anyhow;
use mio::{Registry, Token};
use xce_model::cluster::Timing;
use xce_model::fault::{Fault, FaultKind};
use xce_model::host::Offer;
use xce_model::text::printable;
use xce_protocol::message::{Hello, Redirect, Request, WorkerJoin};
use xce_protocol::net::{Dialler, Link, LinkError};

use crate::attempts::{AttemptTable, Urgency};
use connection::{Connection, HELLO_ID};
pub use connection::{Disconnect, Incoming};

/// The result of a dial, with the dialler that was lent to a background thread for it.
pub struct Dialled {
    dialler: Dialler,
    link: Result<Link, LinkError>,
}

/// A refusal of the worker's first join, which ends the worker.
pub struct Refusal {
    pub error: anyhow::Error,
    /// Another worker has the host's name, so the controller has given this worker's jobs up.
    pub is_name_taken: bool,
}

pub struct ControllerLink {
    registry: Registry,
    token: Token,
    /// The dialler is `None` while a background thread dials with it.
    dialler: Option<Dialler>,
    connection: Option<Connection>,
    timing: Timing,
    /// When the gathered reports must be sent.
    reports_due: Option<Instant>,
    has_ever_joined: bool,
    /// The last cause of a disconnect that was logged, so that it is not logged at every retry.
    logged_cause: Option<String>,
}

impl ControllerLink {
    pub fn new(dialler: Dialler, registry: Registry, token: Token) -> Self {
        Self {
            registry,
            token,
            dialler: Some(dialler),
            connection: None,
            timing: Timing::default(),
            reports_due: None,
            has_ever_joined: false,
            logged_cause: None,
        }
    }

    pub fn is_joined(&self) -> bool {
        self.connection.as_ref().is_some_and(Connection::is_joined)
    }

    pub fn is_resting(&self, now: Instant) -> bool {
        self.connection.as_ref().is_some_and(|connection| connection.is_resting(now))
    }

    pub fn has_ever_joined(&self) -> bool {
        self.has_ever_joined
    }

    /// The dialler, which is at hand whenever there is a connection.
    pub fn dialler(&mut self) -> Option<&mut Dialler> {
        self.dialler.as_mut()
    }

    pub fn set_timing(&mut self, timing: Timing) {
        self.timing = timing;
    }

    /// If it is time to dial, returns the dial, which may block. Pass its result to [`Self::open`].
    pub fn poll_dial(&mut self, now: Instant) -> Option<impl FnOnce() -> Dialled + use<>> {
        let is_due = self.dial_at().is_some_and(|at| at <= now);
        let mut dialler = self.dialler.take_if(|_| is_due)?;
        Some(move || {
            let link = dialler.dial(HELLO_ID, Hello::new(None), Instant::now());
            Dialled { dialler, link }
        })
    }

    /// Asks to join over a link that has just been dialled.
    pub fn open(
        &mut self,
        dialled: Dialled,
        join: WorkerJoin,
        now: Instant,
    ) -> Result<(), Disconnect> {
        let dialler = self.dialler.insert(dialled.dialler);
        let mut link = dialled.link.map_err(|error| match error {
            LinkError::Unresolved(cause) => {
                let names = dialler.access().controllers.join(", ");
                Disconnect::Transient(format!("cannot resolve {names}: {cause}"))
            }
            other => other.into(),
        })?;
        link.register(&self.registry, self.token).map_err(LinkError::Io)?;
        self.connection = Some(Connection::open(link, join, dialler.greeting_limit(), now)?);
        Ok(())
    }

    /// Call this until it returns `None`.
    pub fn receive(&mut self, now: Instant) -> Result<Option<Incoming>, Disconnect> {
        self.connection.as_mut().map_or(Ok(None), |connection| connection.receive(now))
    }

    /// The daemon has accepted the controller's welcome.
    pub fn handle_joined(&mut self, name: &str, offer: &Offer) {
        self.logged_cause = None;
        let address = self.address();
        match std::mem::replace(&mut self.has_ever_joined, true) {
            true => tracing::info!("worker {name} is back with the controller at {address}"),
            false => tracing::info!(
                "worker {name} joined the controller at {address} with {} CPU(s), {} of memory \
                 and {} GPU(s)",
                offer.cpus,
                offer.mem,
                offer.gpus.len()
            ),
        }
    }

    /// Sends a request whose answer does not matter. Unless the worker is joined, it is dropped.
    pub fn send(&mut self, request: &Request, now: Instant) {
        if let Some(connection) = &mut self.connection {
            connection.send(request, now);
        }
    }

    /// Sends the table's reports if they are due. With `at_once`, none is held back to share a batch.
    pub fn send_reports(&mut self, attempts: &mut AttemptTable, at_once: bool, now: Instant) {
        self.reports_due = match attempts.urgency().filter(|_| self.is_joined()) {
            Some(Urgency::Within(time)) if !at_once => {
                self.reports_due.into_iter().chain([now + time]).min()
            }
            urgency => urgency.map(|_| now),
        };
        if let Some(connection) = &mut self.connection
            && self.reports_due.is_some_and(|due| due <= now)
        {
            self.reports_due = None;
            connection.send_reports(now, |id| attempts.poll_reports(id));
        }
    }

    /// Writes out all that was sent, with a heartbeat if one is due.
    pub fn flush(&mut self, is_idle: bool, now: Instant) -> Result<(), Disconnect> {
        self.connection
            .as_mut()
            .map_or(Ok(()), |connection| connection.flush(&self.timing, is_idle, now))
    }

    /// Closes the connection, and logs why unless `is_quiet`. Only a worker that has never joined
    /// gives up, since a later refusal may pass and its jobs should outlast it.
    pub fn close(&mut self, reason: Disconnect, is_quiet: bool, now: Instant) -> Option<Refusal> {
        let (address, lost) = (self.address(), self.connection.take());
        let dialler = self.dialler.as_mut()?;
        schedule_redial(dialler, lost.as_ref(), &reason, now);
        let cause = match reason {
            Disconnect::Expired if self.has_ever_joined => dialler.access().expiry_notice(),
            Disconnect::Expired => {
                let fault = FaultKind::Denied.because(dialler.access().expiry_notice());
                return Some(Refusal::new(fault, &address, dialler));
            }
            Disconnect::Refused(fault) if self.has_ever_joined => fault.text,
            Disconnect::Refused(fault) => return Some(Refusal::new(fault, &address, dialler)),
            Disconnect::Redirect(Redirect { leader: Some(_), .. }) => return None,
            Disconnect::Redirect(Redirect { why, .. }) | Disconnect::Transient(why) => why,
        };
        if self.logged_cause.as_ref() != Some(&cause) && !is_quiet {
            tracing::warn!("no controller at {address}: {}; trying again", printable(&cause));
            self.logged_cause = Some(cause);
        }
        None
    }

    /// When the link next needs attention. A dial counts only if the daemon `may_dial`.
    pub fn deadline(&self, may_dial: bool) -> Option<Instant> {
        let timers = self.connection.as_ref().map(|connection| connection.deadline(&self.timing));
        [timers, self.reports_due, self.dial_at().filter(|_| may_dial)].into_iter().flatten().min()
    }

    fn dial_at(&self) -> Option<Instant> {
        self.dialler.as_ref().filter(|_| self.connection.is_none()).map(Dialler::ready_at)
    }

    /// The controller that was last dialled, for messages.
    fn address(&self) -> String {
        let Some(dialler) = &self.dialler else { return String::new() };
        let listed = || dialler.access().controllers.join(", ");
        dialler.address().map_or_else(listed, |address| address.to_string())
    }
}

fn schedule_redial(
    dialler: &mut Dialler,
    lost: Option<&Connection>,
    reason: &Disconnect,
    now: Instant,
) {
    let worked = lost.filter(|connection| connection.has_worked(now));
    if let Some(connection) = worked {
        // The pause counts from the time given here, so a successor that is named is dialled at once.
        let names_leader = matches!(reason, Disconnect::Redirect(Redirect { leader: Some(_), .. }));
        dialler.handle_success(if names_leader { connection.opened_at() } else { now });
    }
    if let Disconnect::Redirect(redirect) = reason {
        dialler.handle_redirect(redirect.clone());
    }
    if worked.is_none() {
        dialler.handle_failure(now);
    }
}

impl Refusal {
    fn new(fault: Fault, address: &str, dialler: &Dialler) -> Self {
        let check = format!("Check the access file {}", dialler.path().display());
        let remedy = match fault.kind {
            FaultKind::Denied => {
                check + "; `xcectl access issue --role worker` makes one for a worker"
            }
            FaultKind::Conflict => "Give this one another name with --name".into(),
            _ => check,
        };
        let why = printable(fault.text);
        Self {
            error: anyhow!("cannot join the controller at {address}: {why}. {remedy}"),
            is_name_taken: fault.kind == FaultKind::Conflict,
        }
    }
}
