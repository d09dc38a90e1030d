//! One connection: its frames, its heartbeats, and the limits on what it may keep open.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Sender;
use rustix::net::sockopt;
use rustls::ServerConfig;
use xce_model::cluster::Timing;
use xce_model::fault::{Fault, FaultKind};
use xce_model::identity::Role;
use xce_model::limits::{BYTES_IN_TRANSIT, FRAME_BYTES, OPEN_REQUESTS};
use xce_model::units::Size;
use xce_protocol::codec::level::FIRST_LEVEL;
use xce_protocol::message::{Opcode, Reply};
use xce_protocol::net::{Credential, Frame, FrameKind, Link, LinkError, Outgoing};

use super::acceptor::{Accepted, ConnectionPermit};
use super::outbox::Outbox;
use super::rest::Rest;
use super::{EndpointId, Item, Peer, VcpuQueues};

/// The time allowed from accepting a connection to its first frame.
pub const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// The limit on a connection's first frame, which is a hello unless it comes from another
/// controller.
const FIRST_FRAME_BYTES: usize = 64 << 10;
/// The most frames that one wake-up reads from an endpoint.
const FRAMES_PER_TURN: usize = 64;
/// An endpoint is not read while it has this many bytes of unanswered requests, or unread answers.
const OPEN_BYTES: usize = FRAME_BYTES;
const BACKLOG_BYTES: usize = 1 << 20;
/// An answer that may be delayed waits this long for each open connection, since a busy controller takes about that long
/// to get round to each worker again.
const DELAY_PER_CONNECTION: Duration = Duration::from_micros(50);

pub enum FromController {
    /// The body of a frame.
    Frame(Vec<u8>),
    HungUp,
}

/// Where an event loop's frames go, and how their answers come back.
pub struct Routes {
    pub outbox: Outbox,
    pub vcpus: VcpuQueues,
    /// Raft's messages go straight to the commit thread, since all the vcpus may be waiting for
    /// that thread.
    pub raft_messages: Sender<FromController>,
}

/// What a peer's silence so far calls for.
pub enum Silence {
    /// A controller's silence is Raft's concern.
    Untimed,
    CheckAgainAt(Duration),
    Close,
}

pub struct Endpoint {
    pub id: EndpointId,
    pub address: SocketAddr,
    pub link: Link,
    /// Set from the first frame until the endpoint starts to close.
    pub peer: Option<Arc<Peer>>,
    pub heard_at: Duration,
    pub rest: Rest,
    /// The number of the one timer on the endpoint's silence that counts.
    pub silence_timer: u32,
    /// The socket or the TLS session may have more for us.
    pub is_readable: bool,
    pub is_queued: bool,
    pub is_closing: bool,
    /// What the latest read has queued may wait for the answer to an open request.
    pub may_delay_write: bool,
    is_congested: bool,
    open_requests: usize,
    open_bytes: usize,
    permit: ConnectionPermit,
}

impl Endpoint {
    pub fn new(
        Accepted { socket, address, generation, permit }: Accepted,
        slot: usize,
        tls: Arc<ServerConfig>,
        now: Duration,
    ) -> Result<Self, LinkError> {
        // Clients send no heartbeats when idle, so the kernel must notice one whose host has died.
        sockopt::set_socket_keepalive(&socket, true)
            .and_then(|()| sockopt::set_tcp_keepidle(&socket, Duration::from_secs(60)))
            .and_then(|()| sockopt::set_tcp_keepintvl(&socket, Duration::from_secs(10)))
            .map_err(io::Error::from)?;
        Ok(Self {
            id: EndpointId { slot, generation },
            address,
            link: Link::accept(socket, tls)?,
            peer: None,
            heard_at: now,
            rest: Rest::default(),
            silence_timer: 0,
            is_readable: true,
            is_queued: false,
            is_closing: false,
            may_delay_write: false,
            is_congested: false,
            open_requests: 0,
            open_bytes: 0,
            permit,
        })
    }

    pub fn role(&self) -> Option<Role> {
        self.peer.as_ref().map(|peer| peer.identity.role)
    }

    pub fn wants_input(&self) -> bool {
        self.is_readable && !self.is_closing && !self.is_congested && !self.is_saturated()
    }

    /// The peer is at its request limit and we have stopped reading, so its silence is not a
    /// timeout.
    fn is_saturated(&self) -> bool {
        self.open_requests >= OPEN_REQUESTS || self.open_bytes >= OPEN_BYTES
    }

    /// From when the peer's silence counts.
    pub fn silent_since(&self) -> Duration {
        self.heard_at.max(self.rest.until)
    }

    /// `cost` is what the request was counted as while it was open.
    pub fn answer(&mut self, frame: &Outgoing, cost: usize) {
        self.link.send(frame);
        self.open_requests -= 1;
        self.open_bytes -= cost;
    }

    /// How long an answer that may be delayed waits for another frame to take it along.
    pub fn answer_delay(&self, timing: &Timing) -> Duration {
        let delay = DELAY_PER_CONNECTION * self.permit.open_connections() as u32;
        delay.min(timing.heartbeat_period() / 2)
    }

    /// Tells the peer why its connection is about to close.
    pub fn refuse(&mut self, fault: Fault) {
        self.link.send(&Outgoing::answer(0, &Err(fault)));
    }

    pub fn read(
        &mut self,
        routes: &Routes,
        timing: &Timing,
        now: Duration,
    ) -> Result<(), LinkError> {
        let mut requests = Vec::new();
        let mut read_frames = || {
            for _ in 0..FRAMES_PER_TURN {
                if !self.wants_input() {
                    break;
                }
                match self.link.receive()? {
                    Some(frame) => requests.extend(self.route(frame, routes, timing, now)?),
                    None => self.is_readable = false,
                }
            }
            Ok(())
        };
        let result = read_frames();
        // The frames that came before an error or a close are still handled.
        if let Some(peer) = self.peer.as_ref().filter(|_| !requests.is_empty()) {
            peer.deliver(requests);
        }
        result
    }

    /// Deals with a heartbeat or one of Raft's messages, and returns any other frame for the vcpus.
    fn route(
        &mut self,
        frame: Frame,
        routes: &Routes,
        timing: &Timing,
        now: Duration,
    ) -> Result<Option<Item>, LinkError> {
        self.heard_at = now;
        if self.peer.is_none() {
            let certificate = self.link.peer_certificate();
            let holder = certificate.and_then(|der| Some((Credential::read(der)?, der.to_vec())));
            let holder = holder.ok_or(LinkError::Rejected("its certificate names no role"))?;
            let outbox = routes.outbox.clone();
            self.peer = Some(Peer::new(self.id, self.address, holder, outbox, &routes.vcpus));
        } else if let Some(reply) = self.answer_heartbeat(frame.kind, timing, now) {
            // A worker renews its lease as a rest ends, and the two answers can share a packet.
            self.may_delay_write =
                self.open_requests > 0 && matches!(reply, Reply::Rest(length) if !length.is_zero());
            self.link.send(&Outgoing::answer(frame.id, &Ok(reply)));
            return Ok(None);
        }
        let is_raft = frame.kind == FrameKind::Request(Opcode::Raft as u16);
        if is_raft && self.role() == Some(Role::Controller) {
            // Raft sends again whatever a full queue drops.
            let _ = routes.raft_messages.try_send(FromController::Frame(frame.body));
            return Ok(None);
        }
        self.open_requests += 1;
        self.open_bytes += frame.body.len();
        Ok(Some(Item::Frame(frame)))
    }

    /// The answer to a frame, if it is a heartbeat. No vcpu sees heartbeats, so that no slow request
    /// can delay one.
    fn answer_heartbeat(
        &mut self,
        kind: FrameKind,
        timing: &Timing,
        now: Duration,
    ) -> Option<Reply> {
        let is_new_worker =
            |it: &Arc<Peer>| it.identity.role == Role::Worker && it.level() > FIRST_LEVEL;
        let may_rest = self.peer.as_ref().is_some_and(is_new_worker);
        if may_rest && kind == FrameKind::Request(Opcode::Rest as u16) {
            return Some(Reply::Rest(self.rest.grant(timing, self.permit.open_connections(), now)));
        }
        if kind != FrameKind::Request(Opcode::Nop as u16) {
            return None;
        }
        self.rest.end(now);
        Some(if may_rest { Reply::Rest(Duration::ZERO) } else { Reply::Done })
    }

    pub fn write(&mut self) -> Result<(), LinkError> {
        self.link.flush()?;
        let is_congested = self.link.backlog() > BACKLOG_BYTES;
        if std::mem::replace(&mut self.is_congested, is_congested) != is_congested
            && let Some(peer) = &self.peer
        {
            peer.set_congested(is_congested);
        }
        Ok(())
    }

    /// Fails if the connection keeps more in memory than its sender may have there.
    pub fn check_memory(&self) -> Result<(), Fault> {
        let link = &self.link;
        let is_controller = || {
            let credential = link.peer_certificate().and_then(|der| Credential::read(der));
            credential.is_some_and(|it| it.identity.role == Role::Controller)
        };
        match self.peer.as_ref().map(|peer| peer.quota.get()) {
            None if !self.is_closing && link.unread() > FIRST_FRAME_BYTES && !is_controller() => {
                Err(FaultKind::Invalid.because("the first frame must be a hello"))
            }
            Some(Some(quota)) if !quota.hold(link.unread() + self.open_bytes + link.backlog()) => {
                let most = Size(BYTES_IN_TRANSIT as u64);
                Err(FaultKind::Again
                    .because(format!("one user may have {most} on its way at a time")))
            }
            _ => Ok(()),
        }
    }

    /// A client's connection is closed once it has been unused for `idle_limit`.
    pub fn judge_silence(
        &mut self,
        silence_limit: Duration,
        idle_limit: Duration,
        now: Duration,
    ) -> Silence {
        let (limit, what) = match self.role() {
            None => (HANDSHAKE_LIMIT, "did not finish its handshake in"),
            Some(Role::Controller) => return Silence::Untimed,
            // An API server sends heartbeats only while it has a request open.
            Some(Role::Apiserver) if self.open_requests > 0 => {
                (silence_limit, "has been silent for")
            }
            // A silent client with an open request may only have been stopped, as by Ctrl-Z.
            Some(Role::Client | Role::Job | Role::Apiserver) => {
                let is_idle = self.open_requests == 0 && self.link.backlog() == 0;
                if is_idle && self.heard_at + idle_limit <= now {
                    return Silence::Close;
                }
                return Silence::CheckAgainAt(now + silence_limit.min(idle_limit));
            }
            Some(_) => (silence_limit, "has been silent for"),
        };
        if self.is_saturated() {
            self.heard_at = now;
        }
        let deadline = self.silent_since() + limit;
        if deadline <= now {
            tracing::warn!("dropping the connection from {}: it {what} {limit:?}", self.address);
            return Silence::Close;
        }
        Silence::CheckAgainAt(deadline.min(self.rest.until.max(now) + silence_limit))
    }
}
