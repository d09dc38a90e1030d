//! The lease: the leader's promise not to give this host's jobs up before some time.
//!
//! Once the lease has ended, a job may be run again elsewhere, so its shepherd freezes it. The
//! daemon may be the very thing that has stopped, so the lease's end is kept in a file, which each
//! shepherd reads by itself. Times here are uptimes, which go on while the machine sleeps.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use xce_model::cluster::Timing;
use xce_protocol::message::Order;

/// A lease is renewed this many times in its length.
pub const RENEWALS: u32 = 4;
/// How soon a worker asks again for a lease that the controller was not sure enough to grant.
pub const RETRY_PAUSE: Duration = Duration::from_millis(200);

pub fn uptime() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Boottime).try_into().unwrap_or_default()
}

/// From when and until when a lease holds.
#[derive(Debug, Default, Clone, Copy)]
pub struct Term {
    pub since: Duration,
    pub end: Duration,
}

impl Term {
    /// The end for an attempt, which may have a length of its own.
    pub fn end_for(self, own: Option<Duration>) -> Duration {
        match own {
            Some(length) if !self.since.is_zero() => self.since + length,
            Some(_) => Duration::ZERO,
            None => self.end,
        }
    }
}

/// The daemon's side of the lease. It does no I/O.
#[derive(Debug, Default)]
pub struct Lease {
    /// `None` until this daemon has been granted a lease.
    end: Option<Duration>,
    /// When the lease was asked for, from which attempts count their own leases.
    since: Duration,
    renewal: Renewal,
    /// The answer that is on its way may be older than an order that has come.
    is_answer_outdated: bool,
    is_unpublished: bool,
}

#[derive(Debug, Default, Clone, Copy)]
enum Renewal {
    /// There is no connection, or the controller on it has extended the lease without an end.
    #[default]
    Off,
    DueAt(Duration),
    AskedAt(Duration),
}

impl Lease {
    pub fn handle_joined(&mut self, now: Duration) {
        self.renewal = Renewal::DueAt(now);
    }

    pub fn handle_disconnect(&mut self) {
        self.renewal = Renewal::Off;
    }

    /// If it is time to ask for a renewal, returns the request's body.
    pub fn poll_renewal(&mut self, now: Duration) -> Option<Option<Duration>> {
        self.deadline().filter(|&due| due <= now)?;
        self.renewal = Renewal::AskedAt(now);
        Some(self.end.map(|end| end.saturating_sub(now)))
    }

    /// The lease counts from the request, since the answer may have been long on its way.
    pub fn handle_granted(&mut self, length: Duration, shortest_own: Option<Duration>) {
        let Renewal::AskedAt(asked_at) = self.renewal else { return };
        let end = asked_at + length;
        // The leader goes on allowing for a longer lease until it hears that this one has replaced it.
        let may_be_shorter = self.end.is_none_or(|old| end < old);
        let is_due = std::mem::take(&mut self.is_answer_outdated) || may_be_shorter;
        let shortest = shortest_own.map_or(length, |own| own.min(length));
        let pause = if is_due { Duration::ZERO } else { shortest / RENEWALS };
        self.renewal = Renewal::DueAt(asked_at + pause);
        self.set(asked_at, end);
    }

    /// The controller is not sure that it still leads.
    pub fn handle_refused(&mut self, now: Duration) {
        if let Renewal::AskedAt(_) = self.renewal {
            self.renewal = Renewal::DueAt(now + RETRY_PAUSE);
        }
    }

    /// The settings have changed, and with them perhaps the length of a lease.
    pub fn renew_soon(&mut self) {
        if let Renewal::DueAt(due) = &mut self.renewal {
            *due = Duration::ZERO;
        }
    }

    pub fn handle_extended(&mut self, now: Duration) {
        self.renewal = Renewal::Off;
        self.set(now + Timing::NEVER, now + Timing::NEVER);
    }

    /// Renews the lease in time for the attempts of this order that have leases of their own.
    pub fn handle_order(&mut self, order: &Order) {
        let shortest = match order {
            Order::Start { attempts, .. } => attempts.iter().filter_map(|(_, it)| it.lease).min(),
            Order::Prefetch { assignment, .. } => assignment.lease,
            _ => None,
        };
        match (&mut self.renewal, shortest) {
            (Renewal::DueAt(due), Some(own)) => *due = (*due).min(self.since + own / RENEWALS),
            (Renewal::AskedAt(_), Some(_)) => self.is_answer_outdated = true,
            _ => {}
        }
    }

    fn set(&mut self, since: Duration, end: Duration) {
        (self.since, self.end, self.is_unpublished) = (since, Some(end), true);
    }

    /// A new term for the shepherds. Publish it only after the orders that came before it, or an
    /// attempt that has been given up would thaw.
    pub fn poll_term(&mut self) -> Option<Term> {
        let end = self.end.filter(|_| std::mem::take(&mut self.is_unpublished))?;
        Some(Term { since: self.since, end })
    }

    pub fn deadline(&self) -> Option<Duration> {
        if let Renewal::DueAt(due) = self.renewal { Some(due) } else { None }
    }
}

/// The lease's term, as sixteen bytes that are overwritten in place, which works on a full disk too.
pub struct LeaseFile(File);

impl LeaseFile {
    /// A lease of an earlier daemon stays as it is, since that daemon's shepherds go by it.
    pub fn create(path: &Path) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        let file = Self(
            options.read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?,
        );
        file.write(file.read())?;
        Ok(file)
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        File::open(path).map(Self)
    }

    pub fn write(&self, Term { since, end }: Term) -> io::Result<()> {
        let numbers = [end, since].map(|time| (time.as_micros() as u64).to_le_bytes());
        self.0.write_all_at(numbers.as_flattened(), 0)
    }

    /// A lease that cannot be read has ended.
    pub fn read(&self) -> Term {
        let mut numbers = [[0; 8]; 2];
        if self.0.read_at(numbers.as_flattened_mut(), 0).is_err() {
            return Term::default();
        }
        let [end, since] = numbers.map(|bytes| Duration::from_micros(u64::from_le_bytes(bytes)));
        Term { since, end }
    }
}
