//! The socket that carries messages between the daemon and a shepherd.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;
use xce_protocol::codec;

const READ_BYTES: usize = 16 * 1024;

/// Whether the process at the other end of the socket runs as the worker's own user.
pub fn is_trusted(socket: &UnixStream) -> bool {
    xce_system::peer_user(socket).is_ok_and(|user| user == rustix::process::getuid())
}

/// Length-prefixed messages over a socket that never blocks.
pub struct Channel<In, Out> {
    socket: UnixStream,
    incoming: Vec<u8>,
    outgoing: VecDeque<u8>,
    messages: PhantomData<fn(Out) -> In>,
}

impl<In: DeserializeOwned, Out: Serialize> Channel<In, Out> {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { socket, incoming: Vec::new(), outgoing: VecDeque::new(), messages: PhantomData })
    }

    pub fn queue(&mut self, message: &Out) {
        let body = codec::encode(message);
        self.outgoing.extend((body.len() as u32).to_le_bytes());
        self.outgoing.extend(&body);
    }

    /// Writes as much as the socket takes. If the peer is gone, reading will say so.
    pub fn flush(&mut self) {
        while !self.outgoing.is_empty() {
            match self.socket.write(self.outgoing.make_contiguous()) {
                Ok(written) => {
                    self.outgoing.drain(..written);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(_) => self.outgoing.clear(),
            }
        }
        self.outgoing.shrink_to(READ_BYTES);
    }

    pub fn has_backlog(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// Reads what has arrived, and says whether the peer is still there. A short read is taken as
    /// the last, which saves a call but can miss the end of the stream, unless `to_the_end`.
    pub fn fill(&mut self, to_the_end: bool) -> bool {
        loop {
            self.incoming.reserve(READ_BYTES);
            let room = self.incoming.capacity() - self.incoming.len();
            match rustix::io::read(&self.socket, rustix::buffer::spare_capacity(&mut self.incoming))
            {
                Ok(0) => return false,
                Ok(read) if read < room && !to_the_end => return true,
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return errno == Errno::AGAIN,
            }
        }
    }

    /// The next message among those that were read. Messages that cannot be decoded are skipped.
    pub fn pop(&mut self) -> Option<In> {
        loop {
            let (length, rest) = self.incoming.split_first_chunk()?;
            let body = rest.get(..u32::from_le_bytes(*length) as usize)?;
            let (message, used) = (codec::decode(body), length.len() + body.len());
            self.incoming.drain(..used);
            self.incoming.shrink_to(2 * READ_BYTES);
            if let Ok(message) = message {
                return Some(message);
            }
        }
    }
}

impl<In, Out> AsFd for Channel<In, Out> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::channel::Notice;

    fn pair<A: Serialize, B: DeserializeOwned>() -> (Channel<(), A>, Channel<B, ()>) {
        let (near, far) = UnixStream::pair().unwrap();
        (Channel::new(near).unwrap(), Channel::new(far).unwrap())
    }

    #[test]
    fn a_message_larger_than_the_socket_arrives_whole() {
        let (mut sender, mut receiver) = pair::<String, String>();
        let large = "x".repeat(3 << 20);
        sender.queue(&large);
        while sender.has_backlog() {
            assert_eq!(receiver.pop(), None);
            sender.flush();
            assert!(receiver.fill(false));
        }
        // A process that another test is starting may hold a copy of the descriptor.
        sender.socket.shutdown(std::net::Shutdown::Both).unwrap();
        assert!(!receiver.fill(true));
        assert_eq!(receiver.pop(), Some(large));
    }

    #[test]
    fn a_message_of_a_later_release_is_skipped() {
        let (mut sender, mut receiver) = pair::<(u8, u8), Notice>();
        // Each pair is the tag of a variant, and its value.
        sender.queue(&(200, 0));
        sender.queue(&(2, 1));
        sender.flush();
        receiver.fill(false);
        assert_eq!(receiver.pop(), Some(Notice::Suspended(true)));
    }
}
