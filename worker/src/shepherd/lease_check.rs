//! A shepherd's view of the worker's [lease](crate::lease).

use std::time::{Duration, Instant, SystemTime};

use crate::lease::{LeaseFile, uptime};

/// A lease that holds is read again this often, since timers stand still while the machine sleeps.
const HELD_PAUSE: Duration = Duration::from_secs(1);
/// The first and the longest pause between two readings of a lease that has ended.
const ENDED_PAUSE: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(200));

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Held,
    Ended {
        pause: Duration,
    },
    /// There is a new lease. A command that the daemon sent before it may still be unread, and may
    /// say that the attempt has been given up.
    Renewed,
}

pub struct LeaseCheck<'a> {
    file: &'a LeaseFile,
    /// The length of the attempt's own lease, if it has one.
    pub own: Option<Duration>,
    state: State,
    /// Until when the last reading, of a lease that held, is good.
    good_until: Option<Instant>,
    /// When the lease was last found to have ended.
    pub ended_at: Option<SystemTime>,
}

impl<'a> LeaseCheck<'a> {
    pub fn new(file: &'a LeaseFile, own: Option<Duration>) -> Self {
        Self { file, own, state: State::Held, good_until: None, ended_at: None }
    }

    pub fn is_held(&self) -> bool {
        self.state == State::Held
    }

    /// Reads the lease, and returns when to read it again. Handle the daemon's commands in between.
    pub fn poll(&mut self, now: Instant) -> Instant {
        if let Some(until) = self.good_until.filter(|&until| now < until) {
            return until;
        }
        let left = self.file.read().end_for(self.own).saturating_sub(uptime());
        let (first, longest) = ENDED_PAUSE;
        self.state = match (left.is_zero(), self.state) {
            (true, State::Ended { pause }) => State::Ended { pause: longest.min(pause * 2) },
            (true, _) => {
                self.ended_at = Some(SystemTime::now());
                State::Ended { pause: first }
            }
            (false, State::Ended { .. }) => State::Renewed,
            (false, _) => State::Held,
        };
        match self.state {
            State::Held => *self.good_until.insert(now + left.min(HELD_PAUSE)),
            State::Ended { pause } => now + pause,
            State::Renewed => now,
        }
    }
}
