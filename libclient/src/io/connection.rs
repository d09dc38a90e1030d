//! One connection to a controller: its hello, its heartbeats, and how it ends.

use std::time::{Duration, Instant};

use xce_model::cluster::Timing;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::variables;
use xce_protocol::message::{Answer, Greeting, Hello, Redirect, Reply, Request};
use xce_protocol::net::{Amendment, FrameKind, Link, LinkError, Outgoing};

use crate::Error;

/// The least silence that counts as a lost connection. A busy controller is not a dead one, however
/// tight the workers' heartbeat settings are.
const SHORTEST_SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// The silence limit with several controllers. It is short, so that a leader whose machine has died
/// is soon left for its successor.
const GROUP_SILENCE_LIMIT: Duration = Duration::from_secs(2);

pub(super) enum Disconnect {
    /// The controller does not lead.
    Redirect(Redirect),
    /// Another connection may do better.
    Transient(String),
    /// One side does not trust the other's certificate.
    Rejected(&'static str),
    Expired,
    /// The controller takes no more from this user just now.
    Busy(Fault),
    /// The controller turned the whole connection away.
    Refused(Error),
    /// The controller cannot be understood.
    Malformed(String),
}

impl From<LinkError> for Disconnect {
    fn from(error: LinkError) -> Self {
        match error {
            LinkError::Rejected(cause) => Self::Rejected(cause),
            LinkError::Expired => Self::Expired,
            LinkError::Oversized(cause) => Self::Malformed(cause.0),
            other => Self::Transient(other.to_string()),
        }
    }
}

pub(super) enum Incoming {
    Greeting(Greeting),
    Controllers(Vec<String>),
    Amendment(Amendment),
    Answer(u32, Answer),
}

enum ConnectionPhase {
    Greeting { hello_id: u32, deadline: Instant },
    Open(Timing),
}

pub(super) struct Connection {
    link: Link,
    phase: ConnectionPhase,
    is_to_group: bool,
    last_heard: Instant,
    last_sent: Instant,
}

impl Connection {
    pub fn hello() -> Hello {
        Hello::new(std::env::var(variables::JOB_TOKEN).ok().and_then(|token| token.parse().ok()))
    }

    /// Takes a link on which the hello is queued, so requests may follow at once. The connection
    /// counts as lost unless the hello is answered within `limit`.
    pub fn open(link: Link, hello_id: u32, now: Instant, limit: Duration) -> Self {
        let phase = ConnectionPhase::Greeting { hello_id, deadline: now + limit };
        Self { link, phase, is_to_group: false, last_heard: now, last_sent: now }
    }

    pub fn is_greeted(&self) -> bool {
        matches!(self.phase, ConnectionPhase::Open(_))
    }

    /// Whether the controller may have received a request. Nothing is sent before the TLS handshake
    /// is over.
    pub fn may_have_delivered(&self) -> bool {
        self.link.peer_certificate().is_some()
    }

    /// Starts counting the controller's silence anew.
    pub fn reset_silence(&mut self, now: Instant) {
        self.last_heard = now;
    }

    pub fn send(&mut self, frame: &Outgoing, now: Instant) {
        self.link.send(frame);
        self.last_sent = now;
    }

    /// Sends one of the connection's own requests, all of which are a few bytes long.
    pub fn send_own(&mut self, id: u32, request: &Request, now: Instant) {
        if let Ok(frame) = Outgoing::request(id, request) {
            self.send(&frame, now);
        }
    }

    pub fn flush(&mut self) -> Result<(), Disconnect> {
        Ok(self.link.flush()?)
    }

    pub fn receive(&mut self) -> Result<Option<Incoming>, Disconnect> {
        let Some(frame) = self.link.receive()? else { return Ok(None) };
        if frame.kind != FrameKind::Answer {
            return Err(Disconnect::Malformed("it sent something other than an answer".into()));
        }
        let answer: Answer =
            frame.answer().map_err(|cause| Disconnect::Malformed(cause.to_string()))?;
        let to_hello = matches!(self.phase, ConnectionPhase::Greeting { hello_id, .. } if hello_id == frame.id);
        match answer {
            Ok(Reply::Hello(greeting)) if to_hello => {
                self.phase = ConnectionPhase::Open(greeting.timing);
                Ok(Some(Incoming::Greeting(greeting)))
            }
            Ok(Reply::Controllers(addresses)) => {
                self.is_to_group = addresses.len() > 1;
                Ok(Some(Incoming::Controllers(addresses)))
            }
            Ok(Reply::Renewed(certificate)) => {
                Ok(Some(Incoming::Amendment(Amendment::Certificate(certificate))))
            }
            Ok(Reply::Recertified(new)) => Ok(Some(Incoming::Amendment(Amendment::NewCa(new)))),
            Ok(Reply::Redirect(elsewhere)) => Err(Disconnect::Redirect(elsewhere)),
            Err(fault) if to_hello || frame.id == 0 => Err(match fault.kind {
                FaultKind::Again => Disconnect::Busy(fault),
                _ => Disconnect::Refused(fault.into()),
            }),
            answer => Ok(Some(Incoming::Answer(frame.id, answer))),
        }
    }

    /// When the connection counts as lost, unless the controller is heard from first.
    pub fn lost_at(&self) -> Instant {
        match self.phase {
            ConnectionPhase::Greeting { deadline, .. } => deadline,
            ConnectionPhase::Open(_) if self.is_to_group => self.last_heard + GROUP_SILENCE_LIMIT,
            ConnectionPhase::Open(timing) => {
                self.last_heard + timing.silence_limit().max(SHORTEST_SILENCE_LIMIT)
            }
        }
    }

    pub fn heartbeat_at(&self) -> Option<Instant> {
        match self.phase {
            ConnectionPhase::Greeting { .. } => None,
            ConnectionPhase::Open(_) if self.is_to_group => {
                Some(self.last_sent + GROUP_SILENCE_LIMIT / 4)
            }
            ConnectionPhase::Open(timing) => Some(self.last_sent + timing.heartbeat_period()),
        }
    }
}
