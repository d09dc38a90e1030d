//! Timing the hosts whose jobs have their own `--host-lost-after`, and those declared down.
//!
//! Such a wait may be shorter than it takes to notice a silent connection. So it counts from the
//! host's last renewal of its lease, whether or not the host still seems connected.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use parking_lot::Mutex;
use xce_model::cluster::Timing;
use xce_model::fault::{Fault, FaultKind};

use crate::state::{Command, HostConnection, Presence, State};

/// How long the worker of a host that was declared down gets to show that its jobs are gone.
const DOWN_WAIT: Duration = Duration::from_millis(300);
/// After a longer pause between two rounds, the leader itself may be why no renewal has come.
const LONGEST_ROUND: Duration = Duration::from_secs(2);

/// Each host's last renewal. One lock covers granting a lease and finding that it has ended.
#[derive(Default)]
pub struct Renewals(Mutex<HashMap<String, Renewal>>);

#[derive(Default)]
struct Renewal {
    at: Duration,
    /// The connection that gets no more leases, since some of its jobs are being given up.
    barred: Option<u64>,
}

impl Renewals {
    pub fn record(&self, from: &HostConnection, now: Duration) -> Result<(), Fault> {
        let mut all = self.0.lock();
        let renewal = all.entry(from.host.clone()).or_default();
        if renewal.barred == Some(from.number) {
            return Err(FaultKind::Again.because("the lease has ended; join again"));
        }
        renewal.at = renewal.at.max(now);
        Ok(())
    }

    /// Bars the connection, unless it has renewed its lease after `cutoff`. Fails with when it did.
    fn bar(&self, from: &HostConnection, cutoff: Duration) -> Result<(), Duration> {
        let mut all = self.0.lock();
        let renewal = all.entry(from.host.clone()).or_default();
        if renewal.at > cutoff {
            return Err(renewal.at);
        }
        renewal.barred = Some(from.number);
        Ok(())
    }
}

#[derive(Default)]
pub struct OwnLeases {
    hosts: HashMap<String, Timer>,
    deadlines: BTreeSet<(Duration, String)>,
    last_round: Duration,
    /// The end of the leader's last long pause.
    awake_since: Duration,
}

struct Timer {
    connection: u64,
    wait: Duration,
    is_down: bool,
    /// The wait counts from here at the earliest, since the worker did not know of it before.
    started: Duration,
    deadline: Duration,
}

impl OwnLeases {
    pub fn watch_host(&mut self, state: &State, name: &str, now: Duration) {
        let old = self.hosts.remove(name);
        if let Some(old) = &old {
            self.deadlines.remove(&(old.deadline, name.into()));
        }
        let Some(host) = state.hosts().get(name) else { return };
        let (connection, is_down) = (host.connection, host.is_down);
        let mut waits = state.own_waits_on(name);
        let wait = match host.presence {
            _ if is_down => waits.next().map(|_| DOWN_WAIT),
            // The worker may take longer than the wait to notice that the last leader has died.
            Presence::Expected => None,
            _ if host.lost_after >= Timing::NEVER => None,
            _ => waits.flatten().min(),
        };
        let Some(wait) = wait else { return };
        let running = old.filter(|old| old.connection == connection && old.wait <= wait);
        let started = running.map_or(now, |old| old.started);
        let deadline = started + wait;
        self.deadlines.insert((deadline, name.into()));
        self.hosts.insert(name.into(), Timer { connection, wait, is_down, started, deadline });
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    pub fn take_due(&mut self, renewals: &Renewals, now: Duration) -> Vec<Command> {
        if now > std::mem::replace(&mut self.last_round, now) + LONGEST_ROUND {
            self.awake_since = now;
        }
        let mut due = Vec::new();
        while self.deadline().is_some_and(|deadline| deadline <= now)
            && let Some((_, host)) = self.deadlines.pop_first()
            && let Some(timer) = self.hosts.get_mut(&host)
        {
            let from = HostConnection { host, number: timer.connection };
            let cutoff = now.saturating_sub(timer.wait);
            let barred = match timer.is_down {
                true => renewals.bar(&from, Duration::MAX),
                false if self.awake_since > cutoff => Err(self.awake_since),
                false => renewals.bar(&from, cutoff),
            };
            match barred {
                Ok(()) if timer.is_down => due.push(Command::Fenced(from)),
                Ok(()) => due.push(Command::Unrenewed { from, time: timer.wait }),
                Err(since) => {
                    timer.deadline = since + timer.wait;
                    self.deadlines.insert((timer.deadline, from.host));
                }
            }
        }
        due
    }
}
