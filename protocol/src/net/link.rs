//! One TLS connection that carries frames and never blocks.

use std::collections::VecDeque;
use std::io::{self, BufRead, ErrorKind, Write};
use std::net::SocketAddr;
use std::sync::Arc;

use mio::net::TcpStream;
use mio::{Interest, Registry, Token};
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{AlertDescription, CertificateError, ClientConfig, Connection, ServerConfig};

use super::tls::CONTROLLER_NAME;
use super::{Frame, Outgoing};
use xce_model::Invalid;

/// An empty buffer keeps at most this much memory, as a controller has many thousands of links.
const IDLE_BUFFER_BYTES: usize = 2048;

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("the connection was closed")]
    Closed,
    #[error("the connection was closed in the middle of a frame")]
    Truncated,
    #[error(transparent)]
    Oversized(Invalid),
    /// Our certificate has expired by the controller's clock. [`super::Credential::expiry_notice`]
    /// has a fuller message.
    #[error("our certificate has expired")]
    Expired,
    /// One side does not trust the other's certificate, so trying again will not help.
    #[error("{0}")]
    Rejected(&'static str),
    #[error("TLS failed: {0}")]
    Tls(rustls::Error),
    /// The name of no controller could be looked up.
    #[error(transparent)]
    Unresolved(io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<rustls::Error> for LinkError {
    fn from(error: rustls::Error) -> Self {
        use AlertDescription::{BadCertificate, CertificateExpired, DecryptError, UnknownCA};
        use CertificateError::{BadSignature, UnknownIssuer};
        Self::Rejected(match error {
            rustls::Error::InvalidCertificate(UnknownIssuer | BadSignature) => {
                "the peer's certificate belongs to another cluster, or to one whose CA has been replaced"
            }
            rustls::Error::AlertReceived(UnknownCA | DecryptError | BadCertificate) => {
                "the peer refused our certificate, which belongs to another cluster"
            }
            rustls::Error::AlertReceived(CertificateExpired) => return Self::Expired,
            other => return Self::Tls(other),
        })
    }
}

/// A connection for edge-triggered polling. After any event, call [`Link::receive`] until it returns
/// `None`, or remember to come back: plaintext that is already buffered raises no new event. Call
/// [`Link::flush`] after any event, after receiving, and after sending.
pub struct Link {
    socket: TcpStream,
    tls: Connection,
    incoming: Vec<u8>,
    /// Bytes at the front of `incoming` that were already returned as frames.
    consumed: usize,
    outgoing: VecDeque<u8>,
}

impl Link {
    /// Starts to connect. Frames can be sent at once, and leave when the handshake is over.
    pub fn dial(address: SocketAddr, config: Arc<ClientConfig>) -> Result<Self, LinkError> {
        let name = ServerName::try_from(CONTROLLER_NAME).expect("the constant is a DNS name");
        let tls = rustls::ClientConnection::new(config, name)?;
        Self::new(TcpStream::connect(address)?, tls.into())
    }

    pub fn accept(socket: TcpStream, config: Arc<ServerConfig>) -> Result<Self, LinkError> {
        Self::new(socket, rustls::ServerConnection::new(config)?.into())
    }

    fn new(socket: TcpStream, tls: Connection) -> Result<Self, LinkError> {
        socket.set_nodelay(true)?;
        Ok(Self { socket, tls, incoming: Vec::new(), consumed: 0, outgoing: VecDeque::new() })
    }

    /// Registers the socket for reading and writing. Dropping the link ends the registration.
    pub fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        registry.register(&mut self.socket, token, Interest::READABLE | Interest::WRITABLE)
    }

    /// The peer's verified certificate, once the handshake is over.
    pub fn peer_certificate(&self) -> Option<&CertificateDer<'static>> {
        self.tls.peer_certificates().filter(|_| !self.tls.is_handshaking())?.first()
    }

    /// Takes the handshake as far as the socket allows, and says whether it is over.
    pub(super) fn advance_handshake(&mut self) -> Result<bool, LinkError> {
        while self.tls.is_handshaking() && self.read_more()? {}
        self.flush()?;
        Ok(!self.tls.is_handshaking())
    }

    pub(super) fn socket(&self) -> &TcpStream {
        &self.socket
    }

    pub fn send(&mut self, frame: &Outgoing) {
        self.send_bytes(frame.as_bytes());
    }

    /// Queues bytes that need not be a frame.
    pub fn send_bytes(&mut self, bytes: &[u8]) {
        self.outgoing.extend(bytes);
    }

    /// Bytes that are queued because the peer has not taken earlier ones.
    pub fn backlog(&self) -> usize {
        self.outgoing.len()
    }

    /// Bytes that have arrived, and have not yet been returned as a frame.
    pub fn unread(&self) -> usize {
        self.incoming.len() - self.consumed
    }

    /// Whether the kernel has everything that was sent.
    pub fn is_flushed(&self) -> bool {
        self.outgoing.is_empty() && !self.tls.wants_write()
    }

    /// Writes as much as the socket takes.
    pub fn flush(&mut self) -> Result<(), LinkError> {
        loop {
            while !self.outgoing.is_empty() {
                match self.tls.writer().write(self.outgoing.as_slices().0)? {
                    0 => break,
                    taken => {
                        self.outgoing.drain(..taken);
                    }
                }
            }
            if self.outgoing.is_empty() {
                self.outgoing.shrink_to(IDLE_BUFFER_BYTES);
            }
            if !self.tls.wants_write() {
                return Ok(());
            }
            match self.tls.write_tls(&mut self.socket) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error.into()),
                _ => {}
            }
        }
    }

    /// The next frame, or `None` once the socket has no more to give.
    pub fn receive(&mut self) -> Result<Option<Frame>, LinkError> {
        loop {
            let unread = &self.incoming[self.consumed..];
            if let Some((frame, used)) = Frame::parse(unread).map_err(LinkError::Oversized)? {
                self.consumed += used;
                return Ok(Some(frame));
            }
            self.incoming.drain(..std::mem::take(&mut self.consumed));
            if !self.read_more()? {
                if self.incoming.is_empty() {
                    self.incoming.shrink_to(IDLE_BUFFER_BYTES);
                }
                return Ok(None);
            }
        }
    }

    /// Makes one step of progress, or returns false if the socket would block.
    fn read_more(&mut self) -> Result<bool, LinkError> {
        let mut reader = self.tls.reader();
        match reader.fill_buf() {
            Ok(plaintext) if !plaintext.is_empty() => {
                let length = plaintext.len();
                self.incoming.extend_from_slice(plaintext);
                reader.consume(length);
                return Ok(true);
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ if self.incoming.is_empty() => return Err(LinkError::Closed),
            _ => return Err(LinkError::Truncated),
        }
        match self.tls.read_tls(&mut self.socket) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
            Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error.into()),
            _ => {}
        }
        if let Err(error) = self.tls.process_new_packets() {
            // The alert tells the peer why; if it cannot be sent, the close says enough.
            let _ = self.tls.write_tls(&mut self.socket);
            return Err(error.into());
        }
        Ok(true)
    }
}
