//! One thread's share of the connections: reading, writing and timing out, each with a cap on the work
//! of one wake-up.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use mio::{Events, Poll, Token, Waker};
use rustls::ServerConfig;
use slab::Slab;
use xce_model::cluster::Timing;
use xce_model::fault::FaultKind;
use xce_model::identity::Role;
use xce_model::user_policy::UsersConf;
use xce_protocol::net::{LinkError, Outgoing};

use super::acceptor::{Accepted, Acceptor};
use super::endpoint::{Endpoint, FromController, HANDSHAKE_LIMIT, Routes, Silence};
use super::outbox::{self, EventLoops, Inbox, Message};
use super::wheel::Wheel;
use super::{EndpointId, Peer, VcpuQueues};
use crate::keyring::Keyring;
use crate::metrics::Stopwatch;

const LISTENER: Token = Token(usize::MAX);
const WAKER: Token = Token(usize::MAX - 1);

/// The time allowed for a connection's first frame while other connections wait to be accepted.
const CROWDED_HANDSHAKE_LIMIT: Duration = Duration::from_secs(2);
/// Closing with unread input resets the connection, so a peer first gets time to read why.
const LINGER: Duration = Duration::from_secs(1);

pub struct EventLoop {
    poll: Poll,
    /// The first loop accepts for all of them.
    acceptor: Option<Acceptor>,
    tls: Arc<ServerConfig>,
    endpoints: Slab<Endpoint>,
    /// Endpoints with something to do. Buffered plaintext raises no event, so they are remembered.
    ready: VecDeque<EndpointId>,
    timers: Wheel<Timer>,
    timing: Timing,
    idle_limit: Duration,
    started: Instant,
    inbox: Inbox,
    routes: Routes,
}

enum Timer {
    /// The timer counts only while it is the endpoint's latest, which has this number.
    Silence(EndpointId, u32),
    /// A delayed answer must leave now, unless another frame has taken it along.
    Flush(EndpointId),
    Linger(EndpointId),
    Pause(Arc<Peer>),
}

impl EventLoop {
    /// Makes `count` loops that share the listener's connections, and the means to reach them all.
    pub fn sharing(
        listener: TcpListener,
        count: usize,
        tls: &Arc<ServerConfig>,
        vcpus: &VcpuQueues,
        raft_messages: &Sender<FromController>,
    ) -> io::Result<(Vec<Self>, EventLoops)> {
        let new = |_| Self::new(tls.clone(), vcpus.clone(), raft_messages.clone());
        let mut all = (0..count).map(new).collect::<io::Result<Vec<_>>>()?;
        let event_loops = EventLoops::new(all.iter().map(|it| it.routes.outbox.clone()));
        let source = (all[0].poll.registry(), LISTENER);
        all[0].acceptor = Some(Acceptor::new(listener, source, event_loops.clone())?);
        Ok((all, event_loops))
    }

    fn new(
        tls: Arc<ServerConfig>,
        vcpus: VcpuQueues,
        raft_messages: Sender<FromController>,
    ) -> io::Result<Self> {
        let poll = Poll::new()?;
        let (outbox, inbox) = outbox::channel(Waker::new(poll.registry(), WAKER)?);
        Ok(Self {
            poll,
            acceptor: None,
            tls,
            endpoints: Slab::new(),
            ready: VecDeque::new(),
            timers: Wheel::new(),
            timing: Timing::default(),
            idle_limit: UsersConf::default().idle_timeout.0,
            started: Instant::now(),
            inbox,
            routes: Routes { outbox, vcpus, raft_messages },
        })
    }

    /// Runs until [`EventLoops::stop`]. Dropping the loop then closes its connections.
    pub fn run(&mut self, wake_ups: &Stopwatch) -> io::Result<()> {
        let mut events = Events::with_capacity(1024);
        loop {
            match self.poll.poll(&mut events, self.timeout()) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                result => result?,
            }
            let woke = Instant::now();
            for event in &events {
                self.note(event);
            }
            if let Some(acceptor) = &mut self.acceptor {
                acceptor.accept(woke - self.started);
            }
            let mut is_stopping = false;
            for message in self.inbox.take() {
                is_stopping |= matches!(message, Message::Stop);
                self.handle(message);
            }
            for id in std::mem::take(&mut self.ready) {
                self.serve(id);
            }
            if is_stopping {
                return Ok(());
            }
            for timer in self.timers.expire(self.now()) {
                match timer {
                    Timer::Silence(id, number) => self.check_silence(id, number),
                    Timer::Flush(id) => self.serve(id),
                    Timer::Linger(id) => self.remove(id),
                    Timer::Pause(peer) => peer.end_turn(true),
                }
            }
            wake_ups.stop(woke);
        }
    }

    fn timeout(&self) -> Option<Duration> {
        if !self.ready.is_empty() {
            return Some(Duration::ZERO);
        }
        let accept = self.acceptor.as_ref().and_then(Acceptor::deadline);
        let deadline = accept.into_iter().chain(self.timers.next_deadline()).min()?;
        Some(deadline.saturating_sub(self.now()))
    }

    fn now(&self) -> Duration {
        self.started.elapsed()
    }

    fn endpoint(&mut self, id: EndpointId) -> Option<&mut Endpoint> {
        self.endpoints.get_mut(id.slot).filter(|endpoint| endpoint.id == id)
    }

    fn ids_where(&self, is_wanted: impl Fn(&Endpoint) -> bool) -> Vec<EndpointId> {
        self.endpoints.iter().filter(|(_, it)| is_wanted(it)).map(|(_, it)| it.id).collect()
    }

    /// Returns the endpoint, and queues it to be served in this turn.
    fn touch(&mut self, id: EndpointId) -> Option<&mut Endpoint> {
        if !std::mem::replace(&mut self.endpoint(id)?.is_queued, true) {
            self.ready.push_back(id);
        }
        self.endpoint(id)
    }

    fn note(&mut self, event: &mio::event::Event) {
        if let (LISTENER, Some(acceptor)) = (event.token(), &mut self.acceptor) {
            return acceptor.handle_readable();
        }
        let Some(endpoint) = self.endpoints.get_mut(event.token().0) else { return };
        let (id, has_hung_up) = (endpoint.id, event.is_read_closed() || event.is_error());
        endpoint.is_readable |= event.is_readable() || has_hung_up;
        // An endpoint that is not being read would never be seen to close.
        if has_hung_up && !endpoint.wants_input() {
            self.remove(id);
        } else {
            self.touch(id);
        }
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Accepted(accepted) => {
                let address = accepted.address;
                if let Err(error) = self.add(accepted) {
                    tracing::warn!("cannot take the connection from {address}: {error}");
                }
            }
            Message::Answer { to, frame, cost, may_be_delayed } => {
                let Some(endpoint) = self.endpoint(to) else { return };
                endpoint.answer(&frame, cost);
                if may_be_delayed && !endpoint.wants_input() {
                    self.flush_later(to);
                } else {
                    self.touch(to);
                }
            }
            Message::Order(peer, order) => {
                if let Some(frame) = peer.encode_order(order) {
                    self.send_unasked(peer.id, &frame);
                }
            }
            Message::Tell { to, frame } => self.send_unasked(to, &frame),
            Message::Close(id) => self.linger(id),
            Message::Broadcast { frame, then_close } => {
                for id in
                    self.ids_where(|it| it.role().is_some_and(|role| role != Role::Controller))
                {
                    self.send_unasked(id, &frame);
                    if then_close {
                        self.linger(id);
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
            Message::MakeRoom => {
                let now = self.now();
                self.endpoints.retain(|_, it| {
                    it.peer.is_some() || now < it.heard_at + CROWDED_HANDSHAKE_LIMIT
                });
            }
            Message::Pause(peer, time) => self.timers.insert(self.now() + time, Timer::Pause(peer)),
            Message::Keys(keyring) => self.use_keys(&keyring),
            Message::Stop => {}
        }
    }

    fn send_unasked(&mut self, to: EndpointId, frame: &Outgoing) {
        let now = self.now();
        let Some(endpoint) = self.touch(to) else { return };
        endpoint.link.send(frame);
        if endpoint.rest.handle_order(now) {
            self.check_silence_at(to, now + self.timing.silence_limit());
        }
    }

    /// A peer whose CA is no longer trusted loses its connection, and dials again with the access
    /// file that it has now.
    fn use_keys(&mut self, keyring: &Keyring) {
        self.tls = keyring.server_tls.clone();
        if keyring.trusts_old_ca() {
            return;
        }
        let is_untrusted = |endpoint: &Endpoint| {
            endpoint.link.peer_certificate().is_none_or(|der| !keyring.authority.has_signed(der))
        };
        for id in self.ids_where(is_untrusted) {
            self.remove(id);
        }
    }

    fn add(&mut self, accepted: Accepted) -> Result<(), LinkError> {
        let (slot, now) = (self.endpoints.vacant_key(), self.now());
        let mut endpoint = Endpoint::new(accepted, slot, self.tls.clone(), now)?;
        endpoint.link.register(self.poll.registry(), Token(slot))?;
        let id = endpoint.id;
        self.endpoints.insert(endpoint);
        self.check_silence_at(id, now + HANDSHAKE_LIMIT.min(self.timing.silence_limit()));
        self.touch(id);
        Ok(())
    }

    fn serve(&mut self, id: EndpointId) {
        let now = self.now();
        let Some(endpoint) = self.endpoints.get_mut(id.slot).filter(|it| it.id == id) else {
            return;
        };
        endpoint.is_queued = false;
        let rested_until = endpoint.rest.until;
        let read = endpoint.read(&self.routes, &self.timing, now);
        let is_delayed = std::mem::take(&mut endpoint.may_delay_write);
        let served = read.and_then(|()| if is_delayed { Ok(()) } else { endpoint.write() });
        if let Err(error) = served {
            return self.handle_failure(id, error);
        }
        if let Err(fault) = endpoint.check_memory() {
            // The connection closes at once, since lingering would keep the memory.
            endpoint.refuse(fault);
            let _ = endpoint.link.flush();
            return self.remove(id);
        }
        let has_cut_its_rest_short = endpoint.rest.until < rested_until;
        if endpoint.wants_input() {
            self.touch(id);
        }
        if is_delayed {
            self.flush_later(id);
        }
        if has_cut_its_rest_short {
            self.check_silence_at(id, now + self.timing.silence_limit());
        }
    }

    fn flush_later(&mut self, id: EndpointId) {
        let delay = self.endpoints[id.slot].answer_delay(&self.timing);
        self.timers.insert(self.now() + delay, Timer::Flush(id));
    }

    fn handle_failure(&mut self, id: EndpointId, error: LinkError) {
        if matches!(error, LinkError::Closed | LinkError::Io(_)) {
            return self.remove(id);
        }
        tracing::warn!("dropping the connection from {}: {error}", self.endpoints[id.slot].address);
        if let LinkError::Oversized(cause) = error
            && let Some(endpoint) = self.touch(id)
        {
            endpoint.refuse(FaultKind::Invalid.because(cause));
        }
        self.linger(id);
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
        let is_timed = |it: &&mut Endpoint| !it.is_closing && it.silence_timer == timer;
        let Some(endpoint) = self.endpoint(id).filter(is_timed) else { return };
        // If this process was the one that stalled, the peer's words may be waiting in the socket.
        if endpoint.silent_since() + silence_limit.min(idle_limit).min(HANDSHAKE_LIMIT) <= now {
            endpoint.is_readable = true;
            self.serve(id);
        }

        let Some(endpoint) = self.endpoint(id) else { return };
        if let Some(peer) = &endpoint.peer {
            peer.review_if_due();
        }
        match endpoint.judge_silence(silence_limit, idle_limit, now) {
            Silence::Untimed => {}
            Silence::CheckAgainAt(time) => self.check_silence_at(id, time),
            Silence::Close => self.remove(id),
        }
    }

    fn linger(&mut self, id: EndpointId) {
        let deadline = self.now() + LINGER;
        if let Some(endpoint) = self.endpoint(id).filter(|endpoint| !endpoint.is_closing) {
            endpoint.is_closing = true;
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
                let _ = self.routes.raft_messages.try_send(FromController::HungUp);
            }
            peer.mark_closed();
        }
    }
}
