//! Accepting, reading, writing and timing out, each with a cap on the work of one wake-up.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use mio::net::TcpListener;
use mio::{Events, Interest, Poll, Token, Waker};
use rustls::ServerConfig;
use slab::Slab;
use xce_model::cluster::Timing;
use xce_model::fault::FaultKind;
use xce_model::identity::Role;
use xce_model::limits::{BYTES_IN_TRANSIT, FRAME_BYTES, OPEN_REQUESTS};
use xce_model::units::Size;
use xce_model::user_policy::UsersConf;
use xce_protocol::codec::level::FIRST_LEVEL;
use xce_protocol::message::{Opcode, Reply};
use xce_protocol::net::{Credential, FrameKind, Link, LinkError, Outgoing};

use super::outbox::{Inbox, Message};
use super::rest::Rest;
use super::wheel::Wheel;
use super::{EndpointId, Item, Outbox, Peer, outbox};
use crate::keyring::Keyring;
use crate::metrics::Stopwatch;

const LISTENER: Token = Token(usize::MAX);
const WAKER: Token = Token(usize::MAX - 1);

/// The time allowed from accepting a connection to its first frame.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// The shorter time allowed while other connections wait to be accepted.
const CROWDED_HANDSHAKE_LIMIT: Duration = Duration::from_secs(2);
/// The limit on a connection's first frame, which is a hello unless it comes from another
/// controller.
const FIRST_FRAME_BYTES: usize = 64 << 10;
/// Descriptors that connections never take, so that history, snapshots and hooks always have some.
const SPARE_DESCRIPTORS: u64 = 512;
/// Closing with unread input resets the connection, so a peer first gets time to read why.
const LINGER: Duration = Duration::from_secs(1);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// The most that one wake-up does for the listener, and for each endpoint.
const ACCEPTS_PER_TURN: usize = 64;
const FRAMES_PER_TURN: usize = 64;
/// An endpoint is not read while it has this many bytes of unanswered requests, or unread answers.
const OPEN_BYTES: usize = FRAME_BYTES;
const BACKLOG_BYTES: usize = 1 << 20;

pub struct EventLoop {
    poll: Poll,
    listener: TcpListener,
    tls: Arc<ServerConfig>,
    endpoints: Slab<Endpoint>,
    generations: u64,
    /// Endpoints with something to do. Buffered plaintext raises no event, so they are remembered.
    ready: VecDeque<EndpointId>,
    may_accept: bool,
    /// No connection is accepted until a [`Timer::Accept`] fires.
    is_pausing: bool,
    most_endpoints: usize,
    /// Accepting has had to pause, and the warning about that has been given.
    is_crowded: bool,
    timers: Wheel<Timer>,
    timing: Timing,
    idle_limit: Duration,
    started: Instant,
    inbox: Inbox,
    outbox: Outbox,
    vcpus: Sender<Arc<Peer>>,
    /// Raft's messages go straight to the commit thread, since all the vcpus may be waiting for
    /// that thread.
    raft_messages: Sender<FromController>,
}

pub enum FromController {
    /// The body of a frame.
    Frame(Vec<u8>),
    HungUp,
}

enum Timer {
    /// The timer counts only while it is the endpoint's latest, which has this number.
    Silence(EndpointId, u32),
    Linger(EndpointId),
    Accept,
    Pause(Arc<Peer>),
}

struct Endpoint {
    link: Link,
    generation: u64,
    address: SocketAddr,
    /// Set from the first frame until the endpoint starts to close.
    peer: Option<Arc<Peer>>,
    heard_at: Duration,
    rest: Rest,
    silence_timer: u32,
    open_requests: usize,
    open_bytes: usize,
    /// The socket or the TLS session may have more for us.
    readable: bool,
    queued: bool,
    congested: bool,
    closing: bool,
}

impl Endpoint {
    /// The peer is at its request limit and we have stopped reading, so its silence is not a
    /// timeout.
    fn is_saturated(&self) -> bool {
        self.open_requests >= OPEN_REQUESTS || self.open_bytes >= OPEN_BYTES
    }

    /// The answer to a frame, if it is a heartbeat. Heartbeats are answered by the event loop, so that no
    /// slow request can delay one.
    fn answer_heartbeat(
        &mut self,
        kind: FrameKind,
        timing: &Timing,
        connections: usize,
        now: Duration,
    ) -> Option<Reply> {
        let may_rest = self
            .peer
            .as_ref()
            .is_some_and(|it| it.identity.role == Role::Worker && it.level() > FIRST_LEVEL);
        if may_rest && kind == FrameKind::Request(Opcode::Rest as u16) {
            return Some(Reply::Rest(self.rest.grant(timing, connections, now)));
        }
        if kind != FrameKind::Request(Opcode::Nop as u16) {
            return None;
        }
        self.rest.end(now);
        Some(if may_rest { Reply::Rest(Duration::ZERO) } else { Reply::Done })
    }

    /// From when the peer's silence counts.
    fn silent_since(&self) -> Duration {
        self.heard_at.max(self.rest.until)
    }

    fn wants_input(&self) -> bool {
        self.readable && !self.closing && !self.congested && !self.is_saturated()
    }
}

impl EventLoop {
    pub fn new(
        listener: std::net::TcpListener,
        tls: Arc<ServerConfig>,
        vcpus: Sender<Arc<Peer>>,
        raft_messages: Sender<FromController>,
    ) -> io::Result<Self> {
        let poll = Poll::new()?;
        listener.set_nonblocking(true)?;
        // After a restart every worker dials at once. The kernel caps this at `somaxconn`.
        rustix::net::listen(&listener, i32::MAX)?;
        let mut listener = TcpListener::from_std(listener);
        poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
        let (outbox, inbox) = outbox::channel(Waker::new(poll.registry(), WAKER)?);
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
        let descriptors = limit.current.unwrap_or(u32::MAX.into());
        Ok(Self {
            poll,
            listener,
            tls,
            endpoints: Slab::new(),
            generations: 0,
            ready: VecDeque::new(),
            may_accept: true,
            most_endpoints: (descriptors - SPARE_DESCRIPTORS.min(descriptors / 2)) as usize,
            is_pausing: false,
            is_crowded: false,
            timers: Wheel::new(),
            timing: Timing::default(),
            idle_limit: UsersConf::default().idle_timeout.0,
            started: Instant::now(),
            inbox,
            outbox,
            vcpus,
            raft_messages,
        })
    }

    pub fn outbox(&self) -> Outbox {
        self.outbox.clone()
    }

    /// Runs until [`Outbox::stop`]. Dropping the loop then closes every connection.
    pub fn run(&mut self, wake_ups: &Stopwatch) -> io::Result<()> {
        let mut events = Events::with_capacity(1024);
        loop {
            let busy = self.may_accept || !self.ready.is_empty();
            let next_timer = || Some(self.timers.next_deadline()?.saturating_sub(self.now()));
            match self
                .poll
                .poll(&mut events, if busy { Some(Duration::ZERO) } else { next_timer() })
            {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                result => result?,
            }
            let woke = Instant::now();
            for event in &events {
                self.note(event);
            }
            let mut stopping = false;
            for message in self.inbox.take() {
                stopping |= matches!(message, Message::Stop);
                self.handle(message);
            }
            self.accept();
            for id in std::mem::take(&mut self.ready) {
                self.serve(id);
            }
            if stopping {
                return Ok(());
            }
            for timer in self.timers.expire(self.now()) {
                match timer {
                    Timer::Silence(id, number) => self.check_silence(id, number),
                    Timer::Linger(id) => self.remove(id),
                    Timer::Accept => (self.may_accept, self.is_pausing) = (true, false),
                    Timer::Pause(peer) => peer.end_turn(true),
                }
            }
            wake_ups.stop(woke);
        }
    }

    fn now(&self) -> Duration {
        self.started.elapsed()
    }

    fn endpoint(&mut self, id: EndpointId) -> Option<&mut Endpoint> {
        self.endpoints.get_mut(id.slot).filter(|endpoint| endpoint.generation == id.generation)
    }

    /// Returns the endpoint, and queues it to be served in this turn.
    fn touch(&mut self, id: EndpointId) -> Option<&mut Endpoint> {
        if !std::mem::replace(&mut self.endpoint(id)?.queued, true) {
            self.ready.push_back(id);
        }
        self.endpoint(id)
    }

    fn note(&mut self, event: &mio::event::Event) {
        let Token(slot) = event.token();
        self.may_accept |= event.token() == LISTENER && !self.is_pausing;
        let Some(endpoint) = self.endpoints.get_mut(slot) else { return };
        let id = EndpointId { slot, generation: endpoint.generation };
        let hung_up = event.is_read_closed() || event.is_error();
        endpoint.readable |= event.is_readable() || hung_up;
        // An endpoint that is not being read would never be seen to close.
        if hung_up && !endpoint.wants_input() {
            self.remove(id);
        } else {
            self.touch(id);
        }
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Answer { to, frame, cost } => {
                if let Some(endpoint) = self.touch(to) {
                    endpoint.link.send(&frame);
                    endpoint.open_requests -= 1;
                    endpoint.open_bytes -= cost;
                }
            }
            Message::Order { to, frame } => {
                let now = self.now();
                let Some(endpoint) = self.touch(to) else { return };
                endpoint.link.send(&frame);
                if endpoint.rest.handle_order(now) {
                    self.check_silence_at(to, now + self.timing.silence_limit());
                }
            }
            Message::Close(id) => self.linger(id),
            Message::Broadcast { frame, then_close } => {
                let peers =
                    self.endpoints.iter().filter_map(|(_, endpoint)| endpoint.peer.as_ref());
                let served = peers.filter(|peer| peer.identity.role != Role::Controller);
                for to in served.map(|peer| peer.id).collect::<Vec<_>>() {
                    self.handle(Message::Order { to, frame: frame.clone() });
                    if then_close {
                        self.linger(to);
                    }
                }
            }
            Message::Timing(timing) => {
                // Peers have kept to the old interval, and are only now being told the new one.
                let now = self.now();
                for (_, endpoint) in &mut self.endpoints {
                    endpoint.heard_at = now;
                }
                self.timing = timing;
            }
            Message::Review { idle_limit } => {
                self.idle_limit = idle_limit;
                for peer in self.endpoints.iter().filter_map(|(_, it)| it.peer.as_ref()) {
                    peer.review();
                }
            }
            Message::Pause(peer, time) => self.timers.insert(self.now() + time, Timer::Pause(peer)),
            Message::Keys(keyring) => self.use_keys(&keyring),
            Message::Stop => {}
        }
    }

    /// A peer whose CA is no longer trusted loses its connection, and dials again with the access
    /// file that it has now.
    fn use_keys(&mut self, keyring: &Keyring) {
        self.tls = keyring.server_tls.clone();
        if keyring.trusts_old_ca() {
            return;
        }
        let untrusted = self.endpoints.iter().filter(|(_, endpoint)| {
            let certificate = endpoint.link.peer_certificate();
            certificate.is_none_or(|der| !keyring.authority.has_signed(der))
        });
        let ids =
            untrusted.map(|(slot, endpoint)| EndpointId { slot, generation: endpoint.generation });
        for id in ids.collect::<Vec<_>>() {
            self.remove(id);
        }
    }

    fn accept(&mut self) {
        for _ in 0..ACCEPTS_PER_TURN {
            if !self.may_accept {
                return;
            }
            if self.endpoints.len() >= self.most_endpoints {
                return self.pause_accepting("the limit on open files allows no more");
            }
            match self.listener.accept() {
                Ok((socket, address)) => {
                    if let Err(error) = self.add(socket, address) {
                        tracing::warn!("cannot take the connection from {address}: {error}");
                    }
                }
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    (self.may_accept, self.is_crowded) = (false, false);
                }
                Err(error) => self.pause_accepting(error),
            }
        }
    }

    /// Connections in the backlog raise no second event, so a timer tries again. Meanwhile,
    /// connections that have not sent a first frame make room for them.
    fn pause_accepting(&mut self, why: impl std::fmt::Display) {
        let now = self.now();
        if !std::mem::replace(&mut self.is_crowded, true) {
            tracing::warn!("new connections must wait, with {} open: {why}", self.endpoints.len());
        }
        self.endpoints
            .retain(|_, it| it.peer.is_some() || now < it.heard_at + CROWDED_HANDSHAKE_LIMIT);
        (self.may_accept, self.is_pausing) = (false, true);
        self.timers.insert(now + ACCEPT_RETRY, Timer::Accept);
    }

    fn add(&mut self, socket: mio::net::TcpStream, address: SocketAddr) -> Result<(), LinkError> {
        // Clients send no heartbeats when idle, so the kernel must notice one whose host has died.
        rustix::net::sockopt::set_socket_keepalive(&socket, true).map_err(io::Error::from)?;
        rustix::net::sockopt::set_tcp_keepidle(&socket, Duration::from_secs(60))
            .and_then(|()| {
                rustix::net::sockopt::set_tcp_keepintvl(&socket, Duration::from_secs(10))
            })
            .map_err(io::Error::from)?;
        let mut link = Link::accept(socket, self.tls.clone())?;
        self.generations += 1;
        let id = EndpointId { slot: self.endpoints.vacant_key(), generation: self.generations };
        link.register(self.poll.registry(), Token(id.slot))?;
        let now = self.now();
        self.endpoints.insert(Endpoint {
            link,
            generation: id.generation,
            address,
            peer: None,
            heard_at: now,
            rest: Rest::default(),
            silence_timer: 0,
            open_requests: 0,
            open_bytes: 0,
            readable: true,
            queued: false,
            congested: false,
            closing: false,
        });
        self.check_silence_at(id, now + HANDSHAKE_LIMIT.min(self.timing.silence_limit()));
        self.touch(id);
        Ok(())
    }

    fn serve(&mut self, id: EndpointId) {
        let Some(endpoint) = self.endpoint(id) else { return };
        endpoint.queued = false;
        let address = endpoint.address;
        match self.read(id).and_then(|()| self.write(id)) {
            Ok(()) => self.check_memory(id),
            Err(LinkError::Closed | LinkError::Io(_)) => self.remove(id),
            Err(error) => {
                tracing::warn!("dropping the connection from {address}: {error}");
                if let (LinkError::Oversized(cause), Some(endpoint)) = (error, self.touch(id)) {
                    endpoint
                        .link
                        .send(&Outgoing::answer(0, &Err(FaultKind::Invalid.because(cause))));
                }
                self.linger(id);
            }
        }
    }

    fn read(&mut self, id: EndpointId) -> Result<(), LinkError> {
        let (now, connections) = (self.now(), self.endpoints.len());
        let endpoint = &mut self.endpoints[id.slot];
        let (mut items, rested_until) = (Vec::new(), endpoint.rest.until);
        let mut read_frames = || {
            for _ in 0..FRAMES_PER_TURN {
                if !endpoint.wants_input() {
                    break;
                }
                let Some(frame) = endpoint.link.receive()? else {
                    endpoint.readable = false;
                    break;
                };
                endpoint.heard_at = now;
                if endpoint.peer.is_none() {
                    let certificate = endpoint.link.peer_certificate();
                    let holder =
                        certificate.and_then(|der| Some((Credential::read(der)?, der.to_vec())));
                    let holder =
                        holder.ok_or(LinkError::Rejected("its certificate names no role"))?;
                    let (outbox, vcpus) = (self.outbox.clone(), self.vcpus.clone());
                    endpoint.peer = Some(Peer::new(id, endpoint.address, holder, outbox, vcpus));
                } else if let Some(reply) =
                    endpoint.answer_heartbeat(frame.kind, &self.timing, connections, now)
                {
                    endpoint.link.send(&Outgoing::answer(frame.id, &Ok(reply)));
                    continue;
                }
                let role = endpoint.peer.as_ref().map(|peer| peer.identity.role);
                let is_raft = frame.kind == FrameKind::Request(Opcode::Raft as u16);
                if is_raft && role == Some(Role::Controller) {
                    // Raft sends again whatever a full queue drops.
                    let _ = self.raft_messages.try_send(FromController::Frame(frame.body));
                    continue;
                }
                endpoint.open_requests += 1;
                endpoint.open_bytes += frame.body.len();
                items.push(Item::Frame(frame));
            }
            Ok(())
        };
        let result = read_frames();
        // The frames that came before an error or a close are still handled.
        if let Some(peer) = endpoint.peer.as_ref().filter(|_| !items.is_empty()) {
            peer.deliver(items);
        }
        if endpoint.rest.until < rested_until {
            self.check_silence_at(id, now + self.timing.silence_limit());
        }
        result
    }

    fn write(&mut self, id: EndpointId) -> Result<(), LinkError> {
        let endpoint = &mut self.endpoints[id.slot];
        endpoint.link.flush()?;
        let congested = endpoint.link.backlog() > BACKLOG_BYTES;
        if std::mem::replace(&mut endpoint.congested, congested) != congested
            && let Some(peer) = &endpoint.peer
        {
            peer.set_congested(congested);
        }
        if endpoint.wants_input() {
            self.touch(id);
        }
        Ok(())
    }

    /// Closes a connection that would keep more in memory than its sender may have there.
    fn check_memory(&mut self, id: EndpointId) {
        let Endpoint { link, peer, open_bytes, closing, .. } = &mut self.endpoints[id.slot];
        let is_controller = || {
            let credential = link.peer_certificate().and_then(|der| Credential::read(der));
            credential.is_some_and(|it| it.identity.role == Role::Controller)
        };
        let fault = match peer.as_ref().map(|peer| peer.quota.get()) {
            None if !*closing && link.unread() > FIRST_FRAME_BYTES && !is_controller() => {
                FaultKind::Invalid.because("the first frame must be a hello")
            }
            Some(Some(quota)) if !quota.hold(link.unread() + *open_bytes + link.backlog()) => {
                let most = Size(BYTES_IN_TRANSIT as u64);
                FaultKind::Again.because(format!("one user may have {most} on its way at a time"))
            }
            _ => return,
        };
        // The connection closes at once, since lingering would keep the memory.
        link.send(&Outgoing::answer(0, &Err(fault)));
        let _ = link.flush();
        self.remove(id);
    }

    fn check_silence_at(&mut self, id: EndpointId, time: Duration) {
        let Some(endpoint) = self.endpoint(id) else { return };
        endpoint.silence_timer = endpoint.silence_timer.wrapping_add(1);
        let timer = Timer::Silence(id, endpoint.silence_timer);
        self.timers.insert(time, timer);
    }

    fn check_silence(&mut self, id: EndpointId, timer: u32) {
        let (now, silence_limit, idle_limit) =
            (self.now(), self.timing.silence_limit(), self.idle_limit);
        let is_timed =
            |endpoint: &&mut Endpoint| !endpoint.closing && endpoint.silence_timer == timer;
        let Some(endpoint) = self.endpoint(id).filter(is_timed) else { return };
        // If this process was the one that stalled, the peer's words may be waiting in the socket.
        if endpoint.silent_since() + silence_limit.min(idle_limit).min(HANDSHAKE_LIMIT) <= now {
            endpoint.readable = true;
            self.serve(id);
        }

        let Some(endpoint) = self.endpoint(id) else { return };
        if let Some(peer) = &endpoint.peer {
            peer.review_if_due();
        }
        let (limit, what) = match endpoint.peer.as_ref().map(|peer| peer.identity.role) {
            None => (HANDSHAKE_LIMIT, "did not finish its handshake in"),
            Some(Role::Controller) => return,
            // An API server sends heartbeats only while it has a request open.
            Some(Role::Apiserver) if endpoint.open_requests > 0 => {
                (silence_limit, "has been silent for")
            }
            // A silent client with an open request may only have been stopped, as by Ctrl-Z.
            Some(Role::Client | Role::Job | Role::Apiserver) => {
                let is_idle = endpoint.open_requests == 0 && endpoint.link.backlog() == 0;
                if is_idle && endpoint.heard_at + idle_limit <= now {
                    return self.remove(id);
                }
                return self.check_silence_at(id, now + silence_limit.min(idle_limit));
            }
            Some(_) => (silence_limit, "has been silent for"),
        };
        if endpoint.is_saturated() {
            endpoint.heard_at = now;
        }
        let deadline = endpoint.silent_since() + limit;
        if deadline <= now {
            tracing::warn!(
                "dropping the connection from {}: it {what} {limit:?}",
                endpoint.address
            );
            return self.remove(id);
        }
        let latest = endpoint.rest.until.max(now) + silence_limit;
        self.check_silence_at(id, deadline.min(latest));
    }

    fn linger(&mut self, id: EndpointId) {
        let deadline = self.now() + LINGER;
        if let Some(endpoint) = self.endpoint(id).filter(|endpoint| !endpoint.closing) {
            endpoint.closing = true;
            if let Some(peer) = endpoint.peer.take() {
                peer.mark_closed();
            }
            self.timers.insert(deadline, Timer::Linger(id));
        }
    }

    fn remove(&mut self, id: EndpointId) {
        if self.endpoint(id).is_none() {
            return;
        }
        if let Some(peer) = self.endpoints.remove(id.slot).peer {
            if peer.identity.role == Role::Controller {
                let _ = self.raft_messages.try_send(FromController::HungUp);
            }
            peer.mark_closed();
        }
    }
}
