//! Accepting connections, and dealing them out among the event loops.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Registry, Token};

use super::outbox::{EventLoops, Message};

/// Descriptors that connections never take, so that history, snapshots and hooks always have some.
const SPARE_DESCRIPTORS: u64 = 512;
const ACCEPTS_PER_TURN: usize = 64;
/// Connections in the backlog raise no second event, so accepting is tried again after this time.
const RETRY: Duration = Duration::from_millis(100);

/// A connection on its way to its event loop.
pub struct Accepted {
    pub socket: TcpStream,
    pub address: SocketAddr,
    /// No two connections of one process have the same.
    pub generation: u64,
    pub permit: ConnectionPermit,
}

/// Each open connection holds one, whichever event loop it belongs to.
pub struct ConnectionPermit(Arc<()>);

impl ConnectionPermit {
    pub fn open_connections(&self) -> usize {
        // The acceptor holds a permit too.
        Arc::strong_count(&self.0) - 1
    }
}

pub struct Acceptor {
    listener: TcpListener,
    event_loops: EventLoops,
    permit: ConnectionPermit,
    most_connections: usize,
    generations: u64,
    /// The backlog may have connections.
    is_ready: bool,
    paused_until: Duration,
    /// Accepting has had to pause, and the warning about that has been given.
    is_crowded: bool,
}

impl Acceptor {
    pub fn new(
        listener: std::net::TcpListener,
        (registry, token): (&Registry, Token),
        event_loops: EventLoops,
    ) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        // After a restart every worker dials at once. The kernel caps this at `somaxconn`.
        rustix::net::listen(&listener, i32::MAX)?;
        let mut listener = TcpListener::from_std(listener);
        registry.register(&mut listener, token, Interest::READABLE)?;
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
        let descriptors = limit.current.unwrap_or(u32::MAX.into());
        Ok(Self {
            listener,
            event_loops,
            permit: ConnectionPermit(Arc::default()),
            most_connections: (descriptors - SPARE_DESCRIPTORS.min(descriptors / 2)) as usize,
            generations: 0,
            is_ready: true,
            paused_until: Duration::ZERO,
            is_crowded: false,
        })
    }

    pub fn handle_readable(&mut self) {
        self.is_ready = true;
    }

    /// When [`Self::accept`] next has something to do without a new event.
    pub fn deadline(&self) -> Option<Duration> {
        self.is_ready.then_some(self.paused_until)
    }

    pub fn accept(&mut self, now: Duration) {
        for _ in 0..ACCEPTS_PER_TURN {
            if !self.is_ready || now < self.paused_until {
                return;
            }
            if self.permit.open_connections() >= self.most_connections {
                return self.pause("the limit on open files allows no more", now);
            }
            match self.listener.accept() {
                Ok((socket, address)) => self.deal(socket, address),
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    (self.is_ready, self.is_crowded) = (false, false);
                }
                Err(error) => self.pause(error, now),
            }
        }
    }

    fn deal(&mut self, socket: TcpStream, address: SocketAddr) {
        self.generations += 1;
        let (generation, permit) = (self.generations, ConnectionPermit(self.permit.0.clone()));
        let accepted = Accepted { socket, address, generation, permit };
        self.event_loops.in_turn(generation).post(Message::Accepted(accepted));
    }

    fn pause(&mut self, why: impl std::fmt::Display, now: Duration) {
        if !std::mem::replace(&mut self.is_crowded, true) {
            let open = self.permit.open_connections();
            tracing::warn!("new connections must wait, with {open} open: {why}");
        }
        self.event_loops.make_room();
        self.paused_until = now + RETRY;
    }
}
