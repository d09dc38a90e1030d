//! One connection to a controller: joining, requests, heartbeats and timeouts.

use std::time::{Duration, Instant};

use xce_model::cluster::Timing;
use xce_model::fault::{Fault, FaultKind};
use xce_model::units::Span;
use xce_protocol::message::{
    Answer, Conf, Join, Order, Redirect, RefusedOrder, Reply, Report, Request, Welcome, WorkerJoin,
};
use xce_protocol::net::{Amendment, Frame, FrameKind, Link, LinkError, Outgoing};

/// Batches of reports take the even request ids, and all other requests the odd ones.
pub const HELLO_ID: u32 = 1;
const CONF_ID: u32 = 3;
const JOIN_ID: u32 = 5;
/// Only one renewal of the lease is under way at a time.
const LEASE_ID: u32 = 7;

/// A joined connection that has lasted this long counts as having worked.
const STABLE_AFTER: Duration = Duration::from_secs(1);

/// What the controller has sent.
pub enum Incoming {
    /// An order that cannot be read, and must go back to the controller.
    Unreadable(RefusedOrder),
    Timing(Timing),
    Controllers(Vec<String>),
    Amendment(Amendment),
    Welcome(Welcome),
    Order(Order),
    /// The length of the lease that was asked for and of the shortest own lease of an attempt, or `None`
    /// if it was refused.
    Lease(Option<(Duration, Option<Duration>)>),
    /// The reports that were sent under this request id are committed.
    Acknowledged(u32),
    /// No heartbeat is needed for this long.
    Rest(Duration),
}

/// Why a connection cannot go on.
pub enum Disconnect {
    /// Another connection may do better.
    Transient(String),
    /// The controller does not lead.
    Redirect(Redirect),
    /// The controller has turned the worker away, and trying again is unlikely to help.
    Refused(Fault),
    /// The worker's certificate has expired.
    Expired,
}

impl From<LinkError> for Disconnect {
    fn from(error: LinkError) -> Self {
        match error {
            LinkError::Rejected(why) => Self::Refused(FaultKind::Denied.because(why)),
            LinkError::Expired => Self::Expired,
            other => Self::Transient(other.to_string()),
        }
    }
}

pub struct Connection {
    link: Link,
    opened_at: Instant,
    /// When to try another controller, unless this one has spoken by then.
    give_up_at: Option<Instant>,
    is_joined: bool,
    has_acknowledged: bool,
    sequence: u32,
    last_sent: Instant,
    last_heard: Instant,
    last_heartbeat: Instant,
    /// When the latest rest from heartbeats ends, once the controller has shown that it grants rests.
    rest_until: Option<Instant>,
}

impl Connection {
    /// Takes a link on which the hello is queued, and asks for the settings and to join.
    pub fn open(
        mut link: Link,
        join: WorkerJoin,
        greeting_limit: Option<Duration>,
        now: Instant,
    ) -> Result<Self, Disconnect> {
        let join = Request::Join(Join::Worker(join));
        for (id, request) in [(CONF_ID, Request::ClusterConf(Conf::Read)), (JOIN_ID, join)] {
            let frame = Outgoing::request(id, &request);
            link.send(&frame.map_err(|why| Disconnect::Refused(why.into()))?);
        }
        Ok(Self {
            link,
            opened_at: now,
            give_up_at: greeting_limit.map(|limit| now + limit),
            is_joined: false,
            has_acknowledged: false,
            sequence: JOIN_ID,
            last_sent: now,
            last_heard: now,
            last_heartbeat: now,
            rest_until: None,
        })
    }

    pub fn is_joined(&self) -> bool {
        self.is_joined
    }

    pub fn is_resting(&self, now: Instant) -> bool {
        self.rest_until.is_some_and(|end| now < end)
    }

    pub fn opened_at(&self) -> Instant {
        self.opened_at
    }

    /// Whether the connection did more than join. A controller that hangs up after every join must
    /// be dialled ever more slowly.
    pub fn has_worked(&self, now: Instant) -> bool {
        self.has_acknowledged || (self.is_joined && now >= self.opened_at + STABLE_AFTER)
    }

    /// Call this until it returns `None`.
    pub fn receive(&mut self, now: Instant) -> Result<Option<Incoming>, Disconnect> {
        while let Some(frame) = self.link.receive()? {
            (self.last_heard, self.give_up_at) = (now, None);
            if frame.kind == FrameKind::Order || frame.id == 0 {
                self.rest_until = self.rest_until.map(|end| end.min(now));
            }
            if let Some(incoming) = interpret(&frame)? {
                if let Incoming::Rest(length) = incoming {
                    self.rest_until = Some(now + length);
                }
                self.is_joined |= matches!(incoming, Incoming::Welcome(_));
                self.has_acknowledged |= matches!(incoming, Incoming::Acknowledged(_));
                return Ok(Some(incoming));
            }
        }
        Ok(None)
    }

    /// Sends a request whose answer does not matter. Before the join it is dropped.
    pub fn send(&mut self, request: &Request, now: Instant) {
        if self.is_joined {
            let id = match request {
                Request::RenewLease(_) => LEASE_ID,
                _ => self.next_even_id() + 1,
            };
            self.send_as(id, request, now);
        }
    }

    /// Sends batches for as long as `next_batch`, which is given a request id, has any.
    pub fn send_reports(
        &mut self,
        now: Instant,
        mut next_batch: impl FnMut(u32) -> Option<Vec<Report>>,
    ) {
        while self.is_joined {
            let id = self.next_even_id();
            let Some(reports) = next_batch(id) else { return };
            self.send_as(id, &Request::Notify(reports), now);
        }
    }

    /// Sends a heartbeat if one is due, checks the timeouts, and writes out all that was sent.
    pub fn flush(
        &mut self,
        timing: &Timing,
        is_idle: bool,
        now: Instant,
    ) -> Result<(), Disconnect> {
        if !is_idle {
            self.rest_until = self.rest_until.map(|end| end.min(now));
        }
        if self.next_heartbeat(timing).is_some_and(|due| due <= now) {
            let may_rest = is_idle && self.rest_until.is_some();
            self.send(&if may_rest { Request::Rest(()) } else { Request::Nop(()) }, now);
            self.last_heartbeat = now;
        }
        let limit = timing.silence_limit();
        if now >= self.after_rest(self.last_heard) + limit {
            return Err(Disconnect::Transient(format!("it has said nothing for {}", Span(limit))));
        }
        if self.give_up_at.is_some_and(|at| at <= now) {
            return Err(Disconnect::Transient("it does not answer".into()));
        }
        Ok(self.link.flush()?)
    }

    pub fn deadline(&self, timing: &Timing) -> Instant {
        let others = self.next_heartbeat(timing).into_iter().chain(self.give_up_at);
        others.fold(self.after_rest(self.last_heard) + timing.silence_limit(), Instant::min)
    }

    /// A heartbeat is due when either side has been quiet, since the controller's answer to it is
    /// how the worker hears from the controller.
    fn next_heartbeat(&self, timing: &Timing) -> Option<Instant> {
        let quiet_since = self.last_sent.min(self.last_heard).max(self.last_heartbeat);
        self.is_joined.then(|| self.after_rest(quiet_since + timing.heartbeat_period()))
    }

    fn after_rest(&self, time: Instant) -> Instant {
        self.rest_until.map_or(time, |end| end.max(time))
    }

    fn next_even_id(&mut self) -> u32 {
        self.sequence = if self.sequence < u32::MAX / 2 { self.sequence + 1 } else { JOIN_ID };
        self.sequence * 2
    }

    fn send_as(&mut self, id: u32, request: &Request, now: Instant) {
        match Outgoing::request(id, request) {
            Ok(frame) => {
                self.link.send(&frame);
                self.last_sent = now;
            }
            Err(why) => tracing::error!("cannot send a {}: {why}", request.opcode().name()),
        }
    }
}

fn interpret(frame: &Frame) -> Result<Option<Incoming>, Disconnect> {
    let unreadable =
        |why| Disconnect::Transient(format!("it sent a message that cannot be read: {why}"));
    let answer: Answer = match frame.kind {
        FrameKind::Order => {
            return Ok(Some(match frame.order() {
                Ok(order) => Incoming::Order(order),
                Err(cause) => Incoming::Unreadable(RefusedOrder {
                    order: frame.body.clone().into(),
                    cause: cause.to_string(),
                }),
            }));
        }
        FrameKind::Answer => frame.answer().map_err(unreadable)?,
        FrameKind::Request(_) => return Ok(None),
    };
    let is_for_reports = frame.id > JOIN_ID && frame.id.is_multiple_of(2);
    match answer {
        Ok(Reply::Conf(conf)) => Ok(Some(Incoming::Timing(conf.timing))),
        Ok(Reply::Controllers(addresses)) => Ok(Some(Incoming::Controllers(addresses))),
        Ok(Reply::Renewed(certificate)) => {
            Ok(Some(Incoming::Amendment(Amendment::Certificate(certificate))))
        }
        Ok(Reply::Recertified(new)) => Ok(Some(Incoming::Amendment(Amendment::NewCa(new)))),
        Ok(Reply::Redirect(redirect)) => Err(Disconnect::Redirect(redirect)),
        Ok(Reply::Welcome(welcome)) => Ok(Some(Incoming::Welcome(welcome))),
        Ok(Reply::Lease(length)) => Ok(Some(Incoming::Lease(Some((length, None))))),
        Ok(Reply::OwnLeases { length, shortest }) => {
            Ok(Some(Incoming::Lease(Some((length, Some(shortest))))))
        }
        Ok(Reply::Rest(length)) => Ok(Some(Incoming::Rest(length))),
        Err(_) if frame.id == LEASE_ID => Ok(Some(Incoming::Lease(None))),
        Ok(_) => Ok(is_for_reports.then_some(Incoming::Acknowledged(frame.id))),
        Err(fault) => match fault.kind {
            FaultKind::Again => Err(Disconnect::Transient(fault.text)),
            FaultKind::Conflict | FaultKind::Denied | FaultKind::Unsupported
                if frame.id <= JOIN_ID =>
            {
                Err(Disconnect::Refused(fault))
            }
            FaultKind::Invalid if frame.id == JOIN_ID => Err(Disconnect::Refused(fault)),
            _ if frame.id <= JOIN_ID || is_for_reports => Err(Disconnect::Transient(fault.text)),
            _ => {
                tracing::warn!("the controller refused a request: {fault}");
                Ok(None)
            }
        },
    }
}
