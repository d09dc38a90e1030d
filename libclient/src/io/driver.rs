//! The I/O thread's loop, which moves requests and answers between the table of open requests and a
//! connection.

use std::ops::ControlFlow;
use std::time::Instant;

use crossbeam_channel::Receiver;
use mio::{Events, Poll};
use xce_protocol::message::{Hello, Request};
use xce_protocol::net::{Dialler, LinkError};
use xce_system::random_id;

use super::LINK;
use super::connection::{Connection, Disconnect, Incoming};
use super::in_flight::InFlightRequests;
use super::mailbox::IoCommand;
use super::unreachable::{self, ConnectTimeout};
use crate::Error;

pub(super) struct Driver {
    poll: Poll,
    inbox: Receiver<IoCommand>,
    dialler: Dialler,
    timeout: ConnectTimeout,
    hello: Hello,
    requests: InFlightRequests,
    connection: Option<Connection>,
}

impl Driver {
    pub fn new(
        poll: Poll,
        inbox: Receiver<IoCommand>,
        dialler: Dialler,
        timeout: ConnectTimeout,
    ) -> Self {
        let (hello, requests) = (Connection::hello(), InFlightRequests::new(random_id()));
        Self { poll, inbox, dialler, timeout, hello, requests, connection: None }
    }

    pub fn run(mut self) {
        let mut events = Events::with_capacity(4);
        loop {
            let now = Instant::now();
            if self.take_commands(now).is_break() {
                return;
            }
            let socket_is_ready = events.iter().any(|event| event.token() == LINK);
            if let Err(disconnect) = self.exchange(socket_is_ready, now) {
                self.handle_disconnect(disconnect);
            }
            let timeout = self.deadline().map(|at| at.saturating_duration_since(Instant::now()));
            if let Err(cause) = self.poll.poll(&mut events, timeout)
                && cause.kind() != std::io::ErrorKind::Interrupted
            {
                return self.requests.fail_all(&Error::system("wait for the controller", cause));
            }
        }
    }

    fn take_commands(&mut self, now: Instant) -> ControlFlow<()> {
        // Only the commands that are here already are taken, so that busy callers cannot starve the
        // socket.
        for command in self.inbox.try_iter().take(self.inbox.len()) {
            match (command, &mut self.connection) {
                (IoCommand::Start(ticket, request, token, responder), connection) => {
                    if let Some(idle) = connection.as_mut().filter(|_| self.requests.is_empty()) {
                        idle.reset_silence(now);
                    }
                    self.requests.admit(ticket, *request, token, responder);
                }
                (IoCommand::Withdraw(ticket), connection) => {
                    if let (Some(id), Some(connection)) =
                        (self.requests.withdraw(ticket), connection)
                    {
                        connection.send_own(self.requests.fresh_id(), &Request::Withdraw(id), now);
                    }
                }
                (IoCommand::Interrupt(ticket), connection) => {
                    if let (Some(id), Some(connection)) =
                        (self.requests.interrupt(ticket), connection)
                    {
                        connection.send_own(self.requests.fresh_id(), &Request::Withdraw(id), now);
                    }
                }
                (IoCommand::Stop, _) => return ControlFlow::Break(()),
            }
        }
        ControlFlow::Continue(())
    }

    /// Dials if need be, takes in what has arrived, and sends what is due.
    fn exchange(&mut self, socket_is_ready: bool, now: Instant) -> Result<(), Disconnect> {
        if socket_is_ready {
            self.receive(now)?;
        }
        if self.connection.is_none() && !self.requests.is_empty() && self.dialler.ready_at() <= now
        {
            self.connection = Some(self.dial(now)?);
        }
        let Some(connection) = &mut self.connection else { return Ok(()) };
        while let Some(frame) = self.requests.poll_frame(now) {
            connection.send(&frame, now);
        }
        if !self.requests.is_empty() {
            if connection.lost_at() <= now {
                return Err(Disconnect::Transient("it is silent".into()));
            }
            if connection.heartbeat_at().is_some_and(|at| at <= now) {
                connection.send_own(self.requests.fresh_id(), &Request::Nop(()), now);
            }
        }
        // What the controller sent before hanging up may hold answers, or a better reason than a
        // broken pipe.
        connection.flush().map_err(|broken| match self.receive(now) {
            Ok(()) | Err(Disconnect::Transient(_)) => broken,
            Err(reason) => reason,
        })
    }

    fn dial(&mut self, now: Instant) -> Result<Connection, LinkError> {
        let id = self.requests.fresh_id();
        let mut link = self.dialler.dial(id, self.hello.clone(), now)?;
        link.register(self.poll.registry(), LINK)?;
        let limit = self.timeout.for_greeting(&self.dialler);
        // Looking the address up may have taken a while.
        Ok(Connection::open(link, id, Instant::now(), limit))
    }

    fn receive(&mut self, now: Instant) -> Result<(), Disconnect> {
        let Some(connection) = &mut self.connection else { return Ok(()) };
        // Part of a large frame moving either way is a sign of life too.
        connection.reset_silence(now);
        while let Some(incoming) = connection.receive()? {
            match incoming {
                Incoming::Greeting(greeting) => {
                    self.timeout.handle_answer();
                    self.dialler.handle_success(now);
                    self.requests.handle_greeting(greeting);
                }
                Incoming::Controllers(addresses) => {
                    if let Some(update) = self.dialler.handle_controllers(addresses) {
                        // A file that cannot be changed works while one of its controllers does.
                        let _ = update.write();
                    }
                }
                Incoming::Amendment(amendment) => {
                    // If the file cannot be changed, the next connection gets another renewal, and
                    // `xcectl doctor` warns of the expiry.
                    let _ = self.dialler.update(amendment).write();
                }
                Incoming::Answer(id, answer) => {
                    self.requests.handle_answer(
                        id,
                        answer,
                        now,
                        self.timeout.for_request(&self.dialler),
                    );
                }
            }
        }
        Ok(())
    }

    fn handle_disconnect(&mut self, disconnect: Disconnect) {
        let (lost, now) = (self.connection.take(), Instant::now());
        let was_greeted = lost.as_ref().is_some_and(Connection::is_greeted);
        let was_turned_away = !was_greeted
            && !matches!(disconnect, Disconnect::Transient(_) | Disconnect::Malformed(_));
        self.requests
            .handle_disconnect(!was_turned_away && lost.is_some_and(|c| c.may_have_delivered()));
        match disconnect {
            Disconnect::Redirect(elsewhere) => {
                self.timeout.handle_answer();
                self.dialler.handle_redirect(elsewhere);
                if !was_greeted {
                    self.handle_failure("", now);
                }
            }
            Disconnect::Transient(_) | Disconnect::Busy(_) if was_greeted => {}
            Disconnect::Busy(fault) => {
                self.timeout.handle_answer();
                let since = self.dialler.handle_busy(now);
                self.requests.expire(
                    since,
                    now,
                    self.timeout.for_request(&self.dialler),
                    &fault.into(),
                );
            }
            Disconnect::Expired => self.requests.fail_all(&unreachable::expired(&self.dialler)),
            Disconnect::Transient(cause) => self.handle_failure(&cause, now),
            Disconnect::Rejected(cause) => {
                self.requests.fail_all(&unreachable::rejected(&self.dialler, cause))
            }
            Disconnect::Refused(error) => self.requests.fail_all(&error),
            Disconnect::Malformed(cause) => self.requests.fail_all(&Error::Protocol(cause)),
        }
    }

    fn handle_failure(&mut self, cause: &str, now: Instant) {
        if let Some(since) = self.dialler.handle_failure(now) {
            let timeout = self.timeout.for_request(&self.dialler);
            let error = unreachable::no_leader(&self.dialler, timeout, cause);
            self.requests.expire(since, now, timeout, &error);
        }
    }

    /// When the loop must next wake. An idle client has no deadline, and so costs nothing.
    fn deadline(&self) -> Option<Instant> {
        match &self.connection {
            _ if self.requests.is_empty() => None,
            None => Some(self.dialler.ready_at()),
            Some(open) => {
                let timers = [Some(open.lost_at()), open.heartbeat_at(), self.requests.deadline()];
                timers.into_iter().flatten().min()
            }
        }
    }
}
