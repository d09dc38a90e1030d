//! The connection to the controller: dialling, joining, heartbeats, and doing it all again.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use mio::{Registry, Token};
use xce_model::cluster::Timing;
use xce_model::fault::{Fault, FaultKind};
use xce_model::units::Span;
use xce_protocol::message::{
    Answer, Conf, Hello, Join, Order, Redirect, RefusedOrder, Reply, Report, Request, Welcome,
    WorkerJoin,
};
use xce_protocol::net::{AccessFile, Frame, FrameKind, Link, LinkError, Outgoing, tls};

use crate::state_folder::Controllers;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// How long one of several controllers gets to say its first word. It doubles with each silence.
const FIRST_WORD_LIMIT: Duration = Duration::from_millis(750);

/// Reports take the even request ids, and all else the odd ones.
const HELLO: u32 = 1;
const CONF: u32 = 3;
const JOIN: u32 = 5;

/// How to reach the controllers at present.
pub struct Route {
    pub access: AccessFile,
    tls: Arc<rustls::ClientConfig>,
    addresses: Vec<SocketAddr>,
    /// Where the last controller said that the leader is.
    leader: Option<SocketAddr>,
}

impl Route {
    /// Reads the file afresh, since a controller rewrites it when it moves. May block.
    pub fn find(path: &Path, known: &Controllers, leader: Option<&str>) -> anyhow::Result<Self> {
        let access = AccessFile::read(path)?;
        let addresses = access.resolve_with(known.beside(&access));
        let addresses = addresses
            .with_context(|| format!("cannot resolve {}", access.controllers.join(", ")))?;
        let leader = leader.and_then(|leader| leader.to_socket_addrs().ok()?.next());
        Ok(Self { tls: tls::client_config(&access)?, access, addresses, leader })
    }
}

pub enum Event {
    /// An order that must go back to the controller.
    Unreadable(RefusedOrder),
    Timing(Timing),
    Controllers(Vec<String>),
    Renewed(String),
    Welcome(Welcome),
    Order(Order),
    /// The reports that were sent under this id are committed.
    Acknowledged(u32),
}

/// Why a connection cannot go on.
pub enum Breach {
    Passing(String),
    Redirect(Redirect),
    /// Trying again is unlikely to help.
    Refused(Fault),
    Expired,
}

impl From<LinkError> for Breach {
    fn from(error: LinkError) -> Self {
        match error {
            LinkError::Rejected(why) => Self::Refused(FaultKind::Denied.because(why)),
            LinkError::Expired => Self::Expired,
            other => Self::Passing(other.to_string()),
        }
    }
}

enum State {
    Pausing { until: Instant },
    Resolving,
    Open(Box<Connection>),
}

struct Connection {
    link: Link,
    is_joined: bool,
    opened: Instant,
    /// Until it has spoken, if there are others to try.
    give_up_at: Option<Instant>,
    last_sent: Instant,
    last_heard: Instant,
    last_heartbeat: Instant,
}

pub struct Uplink {
    state: State,
    pub timing: Timing,
    /// The address that was last dialled.
    pub address: Option<SocketAddr>,
    pause: Duration,
    /// The address that the last controller gave for the leader.
    pub leader: Option<String>,
    was_redirected: bool,
    /// Whether to dial the same address next, as a lone controller is likeliest to come back there.
    stays: bool,
    is_of_group: bool,
    silences: u32,
    sequence: u32,
}

impl Uplink {
    pub fn new(now: Instant) -> Self {
        Self {
            state: State::Pausing { until: now },
            timing: Timing::default(),
            address: None,
            pause: FIRST_PAUSE,
            leader: None,
            was_redirected: false,
            stays: false,
            is_of_group: false,
            silences: 0,
            sequence: JOIN,
        }
    }

    pub fn is_joined(&self) -> bool {
        matches!(&self.state, State::Open(connection) if connection.is_joined)
    }

    /// Whether it is time to find a [`Route`], and then to dial or hang up.
    pub fn poll_redial(&mut self, now: Instant) -> bool {
        let is_due = matches!(self.state, State::Pausing { until } if until <= now);
        if is_due {
            self.state = State::Resolving;
        }
        is_due
    }

    pub fn dial(
        &mut self,
        route: &Route,
        join: WorkerJoin,
        (registry, token): (&Registry, Token),
        now: Instant,
    ) -> Result<(), Breach> {
        let last = route.addresses.iter().position(|&address| Some(address) == self.address);
        let next = last.map_or(0, |last| last + usize::from(!self.stays)) % route.addresses.len();
        let address = route.leader.unwrap_or(route.addresses[next]);
        self.was_redirected = route.leader.is_some();
        self.is_of_group |= route.access.controllers.len() > 1;
        self.address = Some(address);
        let mut link = Link::dial(address, route.tls.clone())?;
        link.register(registry, token).map_err(LinkError::Io)?;
        for (id, request) in [
            (HELLO, Request::Hello(Hello::new(None))),
            (CONF, Request::ClusterConf(Conf::Read)),
            (JOIN, Request::Join(Join::Worker(join))),
        ] {
            link.send(&Outgoing::request(id, &request).map_err(|why| Breach::Refused(why.into()))?);
        }
        let (last_sent, last_heard, last_heartbeat) = (now, now, now);
        let give_up_at =
            self.is_of_group.then(|| now + FIRST_WORD_LIMIT * (1 << self.silences.min(8)));
        let connection = Connection {
            link,
            is_joined: false,
            opened: now,
            give_up_at,
            last_sent,
            last_heard,
            last_heartbeat,
        };
        self.state = State::Open(Box::new(connection));
        Ok(())
    }

    pub fn hang_up(&mut self, leader: Option<String>, now: Instant) {
        if let State::Open(connection) = &self.state {
            self.silences += u32::from(connection.give_up_at.is_some_and(|at| at <= now));
            if connection.is_joined && now >= connection.opened + LONGEST_PAUSE {
                self.pause = FIRST_PAUSE;
            }
        }
        self.stays = self.is_joined() && !self.is_of_group;
        // Controllers that point at each other must not be followed at full speed.
        let pause =
            if leader.is_some() && !self.was_redirected { Duration::ZERO } else { self.pause };
        self.state = State::Pausing { until: now + pause };
        self.pause = LONGEST_PAUSE.min(self.pause + pause / 2);
        self.leader = leader;
    }

    /// Call until it returns `None`.
    pub fn receive(&mut self, now: Instant) -> Result<Option<Event>, Breach> {
        while let State::Open(connection) = &mut self.state {
            let Some(frame) = connection.link.receive()? else { break };
            (connection.last_heard, connection.give_up_at, self.silences) = (now, None, 0);
            let Some(event) = interpret(&frame)? else { continue };
            match event {
                Event::Welcome(_) => connection.is_joined = true,
                Event::Acknowledged(_) => self.pause = FIRST_PAUSE,
                Event::Controllers(ref all) => self.is_of_group = all.len() > 1,
                Event::Timing(_) | Event::Renewed(_) | Event::Order(_) | Event::Unreadable(_) => {}
            }
            return Ok(Some(event));
        }
        Ok(None)
    }

    /// Sends a request whose answer does not matter, unless it is not joined.
    pub fn tell(&mut self, request: &Request, now: Instant) {
        let id = self.next_even_id() + 1;
        self.send(id, request, now);
    }

    /// Sends batches for as long as `next_batch`, which is given a request id, has any.
    pub fn notify(&mut self, now: Instant, mut next_batch: impl FnMut(u32) -> Option<Vec<Report>>) {
        while self.is_joined() {
            let id = self.next_even_id();
            let Some(reports) = next_batch(id) else { return };
            self.send(id, &Request::Notify(reports), now);
        }
    }

    /// Sends a heartbeat if one is due, and writes out all that was sent.
    pub fn flush(&mut self, now: Instant) -> Result<(), Breach> {
        if self.next_heartbeat().is_some_and(|due| due <= now) {
            self.tell(&Request::Nop(()), now);
            if let State::Open(connection) = &mut self.state {
                connection.last_heartbeat = now;
            }
        }
        let State::Open(connection) = &mut self.state else { return Ok(()) };
        let limit = self.timing.silence_limit();
        if now >= connection.last_heard + limit {
            return Err(Breach::Passing(format!("it has said nothing for {}", Span(limit))));
        }
        if connection.give_up_at.is_some_and(|at| at <= now) {
            return Err(Breach::Passing("it does not answer".into()));
        }
        Ok(connection.link.flush()?)
    }

    pub fn deadline(&self) -> Option<Instant> {
        match &self.state {
            State::Pausing { until } => Some(*until),
            State::Resolving => None,
            State::Open(connection) => {
                let silence = connection.last_heard + self.timing.silence_limit();
                [Some(silence), self.next_heartbeat(), connection.give_up_at]
                    .into_iter()
                    .flatten()
                    .min()
            }
        }
    }

    /// The controller must hear from us, and its answer is how we hear from it.
    fn next_heartbeat(&self) -> Option<Instant> {
        let State::Open(connection) = &self.state else { return None };
        let quiet_since = connection.last_sent.min(connection.last_heard);
        let due = quiet_since.max(connection.last_heartbeat) + self.timing.heartbeat_period();
        connection.is_joined.then_some(due)
    }

    fn next_even_id(&mut self) -> u32 {
        self.sequence = if self.sequence < u32::MAX / 2 { self.sequence + 1 } else { JOIN };
        self.sequence * 2
    }

    fn send(&mut self, id: u32, request: &Request, now: Instant) {
        let State::Open(connection) = &mut self.state else { return };
        match Outgoing::request(id, request) {
            Ok(frame) if connection.is_joined => {
                connection.link.send(&frame);
                connection.last_sent = now;
            }
            Ok(_) => {}
            Err(why) => tracing::error!("cannot send a {}: {why}", request.opcode().name()),
        }
    }
}

fn interpret(frame: &Frame) -> Result<Option<Event>, Breach> {
    let unreadable = |why| Breach::Passing(format!("it sent a message that cannot be read: {why}"));
    let answer: Answer = match frame.kind {
        FrameKind::Order => {
            return Ok(Some(match frame.order() {
                Ok(order) => Event::Order(order),
                Err(cause) => Event::Unreadable(RefusedOrder {
                    order: frame.body.clone().into(),
                    cause: cause.to_string(),
                }),
            }));
        }
        FrameKind::Answer => frame.answer().map_err(unreadable)?,
        FrameKind::Request(_) => return Ok(None),
    };
    let is_for_reports = frame.id > JOIN && frame.id.is_multiple_of(2);
    match answer {
        Ok(Reply::Conf(conf)) => Ok(Some(Event::Timing(conf.timing))),
        Ok(Reply::Controllers(addresses)) => Ok(Some(Event::Controllers(addresses))),
        Ok(Reply::Renewed(certificate)) => Ok(Some(Event::Renewed(certificate))),
        Ok(Reply::Redirect(elsewhere)) => Err(Breach::Redirect(elsewhere)),
        Ok(Reply::Welcome(welcome)) => Ok(Some(Event::Welcome(welcome))),
        Ok(_) => Ok(is_for_reports.then_some(Event::Acknowledged(frame.id))),
        Err(fault) => match fault.kind {
            FaultKind::Again => Err(Breach::Passing(fault.text)),
            FaultKind::Conflict | FaultKind::Denied | FaultKind::Unsupported
                if frame.id <= JOIN =>
            {
                Err(Breach::Refused(fault))
            }
            FaultKind::Invalid if frame.id == JOIN => Err(Breach::Refused(fault)),
            _ if frame.id <= JOIN || is_for_reports => Err(Breach::Passing(fault.text)),
            _ => {
                tracing::warn!("the controller refused a request: {fault}");
                Ok(None)
            }
        },
    }
}
