//! A [`Link`] for a thread that may block, such as a probe or a controller's sender to a peer.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};
use rustls::ClientConfig;

use super::{Link, LinkError, Outgoing};
use crate::message::{Answer, Reply, Request};

/// Sends requests to the controller at one address, and returns the answer to the last of them, or
/// the first refusal or redirect.
pub fn ask(
    address: SocketAddr,
    tls: &Arc<ClientConfig>,
    requests: &[Request],
    timeout: Duration,
) -> Result<Answer, LinkError> {
    let mut link = BlockingLink::connect(address, tls, timeout)?;
    for (id, request) in (1..).zip(requests) {
        link.queue(id, request)?;
    }
    link.answer_to(requests.len() as u32)
}

pub struct BlockingLink {
    link: Link,
    poll: Poll,
    /// How long the socket may make no progress before a call fails.
    timeout: Option<Duration>,
}

impl BlockingLink {
    /// Connects to the first of a name's addresses that completes the TLS handshake.
    pub fn connect(
        name: impl ToSocketAddrs,
        tls: &Arc<ClientConfig>,
        timeout: Duration,
    ) -> Result<Self, LinkError> {
        let mut connected = Err(LinkError::Unresolved(ErrorKind::NotFound.into()));
        for address in name.to_socket_addrs().map_err(LinkError::Unresolved)? {
            connected =
                connected.or_else(|_| Self::new(Link::dial(address, tls.clone())?, timeout));
        }
        connected
    }

    /// Completes the TLS handshake of a link that has just been dialled.
    pub(super) fn new(mut link: Link, timeout: Duration) -> Result<Self, LinkError> {
        let poll = Poll::new()?;
        link.register(poll.registry(), Token(0))?;
        let mut blocking = Self { link, poll, timeout: Some(timeout) };
        while !blocking.link.advance_handshake()? {
            blocking.wait()?;
        }
        Ok(blocking)
    }

    /// With `None`, calls wait until the kernel gives the connection up.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// Queues a request, which leaves with the next call that waits.
    pub fn queue(&mut self, id: u32, request: &Request) -> Result<(), LinkError> {
        self.link.send(&Outgoing::request(id, request).map_err(LinkError::Oversized)?);
        Ok(())
    }

    /// Sends a request that gets no answer, and returns once the kernel has all of it.
    pub fn send(&mut self, id: u32, request: &Request) -> Result<(), LinkError> {
        self.queue(id, request)?;
        loop {
            self.link.flush()?;
            if self.link.is_flushed() {
                return Ok(());
            }
            self.wait()?;
        }
    }

    /// Waits for the answer to the request `id`, or for a refusal or a redirect before it.
    pub fn answer_to(&mut self, id: u32) -> Result<Answer, LinkError> {
        loop {
            while let Some(frame) = self.link.receive()? {
                let answer = frame.answer().map_err(io::Error::other)?;
                if frame.id == id || matches!(answer, Err(_) | Ok(Reply::Redirect(_))) {
                    return Ok(answer);
                }
            }
            self.link.flush()?;
            self.wait()?;
        }
    }

    fn wait(&mut self) -> io::Result<()> {
        let (started, mut events) = (Instant::now(), Events::with_capacity(1));
        loop {
            let left = self.timeout.map(|timeout| timeout.saturating_sub(started.elapsed()));
            match self.poll.poll(&mut events, left) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Ok(()) if events.is_empty() => return Err(ErrorKind::TimedOut.into()),
                polled => return polled,
            }
        }
    }
}

/// The socket, for setting options on it.
impl AsFd for BlockingLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.link.socket().as_fd()
    }
}
