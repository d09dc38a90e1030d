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

/// A lease is renewed this many times in its length.
const RENEWALS: u32 = 4;
const RETRY_PAUSE: Duration = Duration::from_millis(200);

pub fn uptime() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Boottime).try_into().unwrap_or_default()
}

/// The daemon's side of the lease. It does no I/O.
#[derive(Debug, Default)]
pub struct Lease {
    /// `None` until this daemon has been granted a lease.
    end: Option<Duration>,
    renewal: Renewal,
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
    pub fn handle_granted(&mut self, length: Duration) {
        let Renewal::AskedAt(asked_at) = self.renewal else { return };
        let end = asked_at + length;
        // The leader goes on allowing for a longer lease until it hears that this one has replaced it.
        let may_be_shorter = self.end.is_none_or(|old| end < old);
        let pause = if may_be_shorter { Duration::ZERO } else { length / RENEWALS };
        self.renewal = Renewal::DueAt(asked_at + pause);
        self.set_end(end);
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
        self.set_end(now + Timing::NEVER);
    }

    fn set_end(&mut self, end: Duration) {
        (self.end, self.is_unpublished) = (Some(end), true);
    }

    /// A new end for the shepherds. Publish it only after the orders that came before it, or an
    /// attempt that has been given up would thaw.
    pub fn poll_end(&mut self) -> Option<Duration> {
        self.end.filter(|_| std::mem::take(&mut self.is_unpublished))
    }

    pub fn deadline(&self) -> Option<Duration> {
        if let Renewal::DueAt(due) = self.renewal { Some(due) } else { None }
    }
}

/// The lease's end, as eight bytes that are overwritten in place, which works on a full disk too.
pub struct LeaseFile(File);

impl LeaseFile {
    /// A lease of an earlier daemon stays as it is, since that daemon's shepherds go by it.
    pub fn create(path: &Path) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        let file = Self(
            options.read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?,
        );
        file.write(file.end())?;
        Ok(file)
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        File::open(path).map(Self)
    }

    pub fn write(&self, end: Duration) -> io::Result<()> {
        self.0.write_all_at(&(end.as_micros() as u64).to_le_bytes(), 0)
    }

    /// A lease that cannot be read has ended.
    pub fn end(&self) -> Duration {
        let mut bytes = [0; 8];
        match self.0.read_exact_at(&mut bytes, 0) {
            Ok(()) => Duration::from_micros(u64::from_le_bytes(bytes)),
            Err(_) => Duration::ZERO,
        }
    }

    /// The time until the lease ends, which is zero once it has.
    pub fn left(&self) -> Duration {
        self.end().saturating_sub(uptime())
    }
}
