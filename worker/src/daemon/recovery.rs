//! Picking up where an earlier daemon left off.

use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use xce_model::Timestamp;

use super::sockets::Sockets;
use super::{Daemon, Done};
use crate::journal::Entries;
use crate::shepherd_id::ShepherdId;
use crate::sweep::Orphan;
use crate::{channel, sweep};

/// A shepherd that is stuck on a dead mount says nothing, and is then adopted by the journal alone.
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
    for (&id, line) in survivors {
        if line.is_none() || !unfinished().any(|entry| entry.shepherd == id) {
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

impl Daemon {
    pub(super) fn recover(&mut self, mut survivors: Survivors, entries: Entries) -> io::Result<()> {
        self.replay_reports(&entries);
        let mut adopted = 0;
        for (&attempt, entry) in entries.iter().filter(|(_, entry)| entry.outcome.is_none()) {
            let (shepherd, segment) = (entry.shepherd, entry.segment);
            match survivors.remove(&shepherd).flatten() {
                Some(socket) if entry.channel == channel::VERSION => {
                    let key = self.pool.adopt(socket, attempt, entry)?;
                    self.hear_shepherd(key, true);
                    adopted += 1;
                }
                Some(socket) => self.incompatible.watch(socket, attempt, entry)?,
                None => self.sweep(Orphan { attempt, shepherd, segment, is_fresh: false }),
            }
        }
        self.update_health();
        for (id, _) in survivors.into_iter().filter(|(_, line)| line.is_none()) {
            self.remove_leftovers(id);
        }
        if adopted > 0 {
            tracing::info!("adopted {adopted} running job(s) from the last worker");
        }
        Ok(())
    }

    /// In the order of time, since a start may have taken over from the end before it.
    fn replay_reports(&mut self, entries: &Entries) {
        let mut events = Vec::new();
        for (&attempt, entry) in entries {
            events.push((entry.at, attempt, None));
            let end = |outcome: &xce_model::job::Outcome| outcome.ended_at.max(entry.at);
            events.extend(
                entry.outcome.as_ref().map(|outcome| (end(outcome), attempt, Some(outcome))),
            );
        }
        events.sort_by_key(|&(time, ..)| time);
        for (time, attempt, outcome) in events {
            let Some(outcome) = outcome else {
                self.attempts.handle_adopted(attempt, time);
                self.attempts.handle_adopted_batch(attempt, entries[&attempt].batch.clone());
                continue;
            };
            let fault = entries[&attempt].fault.clone();
            self.attempts.handle_ended(attempt, outcome.clone(), fault, Timestamp::now());
        }
    }

    pub(super) fn sweep(&mut self, orphan: Orphan) {
        let site = self.site.clone();
        self.sweepers.run(move || Done::Swept(orphan, sweep::sweep(&site, orphan)));
    }

    pub(super) fn remove_leftovers(&mut self, shepherd: ShepherdId) {
        let site = self.site.clone();
        self.sweepers.run(move || {
            sweep::remove_leftovers(&site, shepherd);
            Done::Nothing
        });
    }
}
