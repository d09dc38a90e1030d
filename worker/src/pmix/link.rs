//! The PMIx server's end of its link to the shepherd, which all of the server's threads use.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bstr::BString;
use rustix::event::{PollFd, PollFlags};
use xce_protocol::message::Puts;

use super::{FromServer, ToServer};
use crate::channel::Channel;

type Continuation = Box<dyn FnOnce(Puts) + Send>;

pub struct ShepherdLink(Mutex<Inner>);

struct Inner {
    channel: Channel<ToServer, FromServer>,
    /// What to do when each open barrier is over, with the oldest first.
    barriers: VecDeque<Continuation>,
}

fn wait_for(socket: impl AsFd, flags: PollFlags) {
    let _ = rustix::event::poll(&mut [PollFd::new(&socket, flags)], None);
}

impl Inner {
    fn send(&mut self, message: &FromServer) {
        self.channel.queue(message);
        while self.channel.has_backlog() {
            wait_for(&self.channel, PollFlags::OUT);
            self.channel.flush();
        }
    }
}

impl ShepherdLink {
    pub fn on_standard_input() -> io::Result<Self> {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        Ok(Self(Mutex::new(Inner { channel: Channel::new(socket)?, barriers: VecDeque::new() })))
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn send(&self, message: &FromServer) {
        self.lock().send(message);
    }

    /// Enters the step's next barrier, and calls `then` with what all the servers have brought.
    pub fn gather(&self, bytes: BString, then: impl FnOnce(Puts) + Send + 'static) {
        let mut inner = self.lock();
        inner.barriers.push_back(Box::new(then));
        inner.send(&FromServer::Gather(bytes));
    }

    pub fn end_barrier(&self, puts: Puts) {
        let oldest = self.lock().barriers.pop_front();
        if let Some(then) = oldest {
            then(puts);
        }
    }

    /// Waits for the next message. Returns `None` once the shepherd has closed the link.
    pub fn receive(&self) -> Option<ToServer> {
        loop {
            let mut inner = self.lock();
            let is_open = inner.channel.fill(true);
            match inner.channel.pop() {
                None if is_open => drop(inner),
                message => return message,
            }
            wait_for(io::stdin(), PollFlags::IN);
        }
    }
}
