//! Picking up where an earlier daemon left off.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use xce_model::Timestamp;

use super::pool::Line;
use super::sockets::Sockets;
use super::{Daemon, Done};
use crate::channel::{self, Channel, Notice, ShepherdId};
use crate::journal::Entries;
use crate::sweep::{self, Orphan};

/// A shepherd that is stuck on a dead mount says nothing, and is then adopted by the journal alone.
const GREETING_WAIT: Duration = Duration::from_secs(5);

/// Every shepherd that had a socket, with a line to it if it lives.
pub type Survivors = HashMap<ShepherdId, Option<Line>>;

/// Call this before reading the journal, which is complete once each survivor has answered.
pub fn call_roll(sockets: &Sockets) -> io::Result<Survivors> {
    let mut survivors = Survivors::new();
    for id in sockets.list()? {
        let line = sockets.connect(id)?.map(Channel::new).transpose()?;
        survivors.insert(id, line.filter(Channel::is_trusted));
    }
    let deadline = Instant::now() + GREETING_WAIT;
    for line in survivors.values_mut() {
        line.take_if(|line| !await_greeting(line, deadline));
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

/// Says whether the shepherd is still there.
fn await_greeting(line: &mut Line, deadline: Instant) -> bool {
    loop {
        let is_alive = line.fill(true);
        if let Some(Notice::Adopted { version }) = line.pop() {
            if version > channel::VERSION {
                tracing::warn!("a shepherd is of a newer release; it may not obey every order");
            }
            return is_alive;
        }
        let left = deadline.saturating_duration_since(Instant::now());
        if !is_alive || left.is_zero() {
            return is_alive;
        }
        let timeout = Timespec::try_from(left).ok();
        let _ = rustix::event::poll(&mut [PollFd::new(line, PollFlags::IN)], timeout.as_ref());
    }
}

impl Daemon {
    pub(super) fn recover(&mut self, mut survivors: Survivors, entries: Entries) -> io::Result<()> {
        self.replay_reports(&entries);
        let mut adopted = 0;
        for (&attempt, entry) in entries.iter().filter(|(_, entry)| entry.outcome.is_none()) {
            if let Some(line) = survivors.remove(&entry.shepherd).flatten() {
                let key = self.pool.adopt(line, attempt, entry)?;
                self.hear_shepherd(key, true);
                adopted += 1;
            } else {
                let (shepherd, segment) = (entry.shepherd, entry.segment);
                self.sweep(Orphan { attempt, shepherd, segment, is_fresh: false });
            }
        }
        for (id, _) in survivors.into_iter().filter(|(_, line)| line.is_none()) {
            self.remove_remains(id);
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
                self.ledger.handle_adopted(attempt, time);
                self.ledger.handle_adopted_followers(attempt, entries[&attempt].followers.clone());
                continue;
            };
            let fault = entries[&attempt].fault.clone();
            self.ledger.handle_ended(attempt, outcome.clone(), fault, Timestamp::now());
        }
    }

    pub(super) fn sweep(&mut self, orphan: Orphan) {
        let site = self.site.clone();
        self.sweepers.run(move || Done::Swept(orphan.attempt, sweep::sweep(&site, orphan)));
    }

    pub(super) fn remove_remains(&mut self, shepherd: ShepherdId) {
        let site = self.site.clone();
        self.sweepers.run(move || {
            sweep::remove_remains(&site, shepherd);
            Done::Nothing
        });
    }
}
