//! Finding the shepherds that have outlived an earlier daemon.

use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::RecvFlags;

use super::sockets::Sockets;
use crate::channel;
use crate::journal::Entries;
use crate::shepherd_id::ShepherdId;

/// How long shepherds get to greet. One that is stuck on a dead mount says nothing, and is then
/// adopted by the journal alone.
const GREETING_WAIT: Duration = Duration::from_secs(5);

/// Every shepherd that had a socket, with a connection to it if it lives.
pub type Survivors = HashMap<ShepherdId, Option<UnixStream>>;

/// Connects to the shepherds of earlier daemons, and waits for their greetings. Call this before
/// reading the journal, which is complete once each survivor has greeted.
pub fn connect_all(sockets: &Sockets) -> io::Result<Survivors> {
    let mut survivors = Survivors::new();
    for id in sockets.list()? {
        survivors.insert(id, sockets.connect(id)?.filter(channel::is_trusted));
    }
    let deadline = Instant::now() + GREETING_WAIT;
    for socket in survivors.values_mut() {
        if socket.as_ref().is_some_and(|socket| !await_greeting(socket, deadline)) {
            *socket = None;
        }
    }
    Ok(survivors)
}

/// Forgets the sockets of the shepherds that have no attempt to finish.
pub fn dismiss_idle(sockets: &Sockets, survivors: &mut Survivors, entries: &Entries) {
    let unfinished = || entries.values().filter(|entry| entry.outcome.is_none());
    for (&id, socket) in survivors {
        if socket.is_none() || !unfinished().any(|entry| entry.shepherd == id) {
            sockets.remove(id);
        }
    }
}

/// Waits for the first byte from a shepherd of any release, and says whether the shepherd is still
/// there. The byte is left unread.
fn await_greeting(socket: &UnixStream, deadline: Instant) -> bool {
    let _ = rustix::io::retry_on_intr(|| {
        let timeout = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
        rustix::event::poll(&mut [PollFd::new(socket, PollFlags::IN)], timeout.as_ref())
    });
    let peeked = rustix::net::recv(socket, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT);
    matches!(peeked, Ok((1.., _)) | Err(Errno::AGAIN))
}
