//! The commands that a leader logs as time passes. The timers start afresh with each leader, so no
//! host or client is given up for time in which no controller was listening.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use xce_model::JobId;
use xce_protocol::message::{JobVerb, StepId};

use super::client_timeouts::Absences;
use super::own_leases::OwnLeases;
use super::{Clock, Io, LiveState};
use crate::state::{Actor, Command, ControlCommand, FromHistory, HostConnection, Presence, State};

const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(1);
/// Added to the silence limit after a restart, for a worker that is between two dials.
const REDIAL_ALLOWANCE: Duration = Duration::from_secs(2);

/// Ended jobs stay in memory, and in `xcectl jobs`, for this long, unless there are too many.
const ENDED_JOB_LIFE: Duration = Duration::from_secs(300);
const MOST_ENDED_JOBS: usize = 10_000;
const EVICTED_AT_ONCE: usize = 2000;

/// How long a client may go on repeating a request, and how long a `--key` outlives its job.
const SESSION_LIFE: Duration = Duration::from_secs(3600);
const NAMED_KEY_LIFE: Duration = Duration::from_secs(86_400);

/// An attached job is cancelled once nobody has waited on it for this many silence limits.
const ORPHAN_SILENCE_LIMITS: u32 = 5;

#[derive(Default)]
pub struct Timers {
    hosts: HashMap<String, HostTimer>,
    host_deadlines: BTreeSet<(Duration, String)>,
    own_leases: OwnLeases,
    /// Attached jobs and steps that have no client.
    orphan_jobs: Absences<JobId>,
    orphan_steps: Absences<StepId>,
    next_housekeeping: Duration,
    began: Duration,
    /// When a host that was expected has last come back.
    last_return: Duration,
}

struct HostTimer {
    connection: u64,
    presence: Presence,
    started: Duration,
    deadline: Duration,
}

impl Timers {
    pub fn new(clock: Clock) -> Self {
        Self { began: clock.uptime, ..Self::default() }
    }

    /// Starts, keeps or stops a host's timer, after anything about it has changed.
    pub fn watch_host(&mut self, state: &State, name: &str, clock: Clock) {
        self.own_leases.watch_host(state, name, clock.uptime);
        let old = self.hosts.remove(name);
        if let Some(old) = &old {
            self.host_deadlines.remove(&(old.deadline, name.into()));
        }
        let Some(host) = state.hosts().by_name().get(name) else { return };
        if old.as_ref().is_some_and(|old| old.presence == Presence::Expected)
            && host.presence == Presence::Connected
        {
            self.last_return = clock.uptime;
        }
        let timing = state.conf().timing;
        let timeout = match host.presence {
            Presence::Expected => timing.silence_limit() + REDIAL_ALLOWANCE,
            Presence::Silent if state.own_waits_on(name).any(|own| own.is_none()) => {
                let Some(time) = host.given_up_after(&timing) else { return };
                time
            }
            _ => return,
        };
        let (connection, presence) = (host.connection, host.presence);
        let running = old.filter(|old| (old.connection, old.presence) == (connection, presence));
        let started = running.map_or(clock.uptime, |old| old.started);
        let deadline = started + timeout;
        self.host_deadlines.insert((deadline, name.into()));
        self.hosts.insert(name.into(), HostTimer { connection, presence, started, deadline });
    }

    /// The time until the next timer is due.
    pub fn sleep(&self, clock: Clock) -> Duration {
        let hosts = self.host_deadlines.first().map(|(deadline, _)| *deadline);
        hosts
            .into_iter()
            .chain(self.own_leases.deadline())
            .fold(self.next_housekeeping, Duration::min)
            .saturating_sub(clock.uptime)
    }

    pub fn take_due(&mut self, live: &LiveState, clock: Clock, io: &impl Io) -> Vec<Command> {
        let state = &live.state;
        let mut due = self.own_leases.take_due(&live.renewals, clock.uptime);
        while self.host_deadlines.first().is_some_and(|(deadline, _)| *deadline <= clock.uptime)
            && let Some((_, host)) = self.host_deadlines.pop_first()
            && let Some(timer) = self.hosts.remove(&host)
        {
            // While thousands of workers are still coming back, this one may only be waiting for
            // its turn.
            let deadline = self.last_return + state.conf().timing.silence_limit();
            if timer.presence == Presence::Expected && clock.uptime < deadline {
                self.host_deadlines.insert((deadline, host.clone()));
                self.hosts.insert(host, HostTimer { deadline, ..timer });
                continue;
            }
            let connection = HostConnection { host, number: timer.connection };
            due.push(match timer.presence {
                Presence::Expected => Command::Disconnected(connection),
                _ => Command::Lost(connection),
            });
        }
        if state.next_tick().is_some_and(|at| at <= clock.wall) {
            due.push(Command::Tick);
        }
        if self.next_housekeeping <= clock.uptime {
            self.next_housekeeping = clock.uptime + HOUSEKEEPING_INTERVAL;
            let orphans = self.cancel_orphans(state, clock, |job| io.is_awaited(job));
            let unattended = state.jobs().attended_steps().filter(|&step| !io.is_attended(step));
            let steps =
                self.orphan_steps.take_overdue(unattended, orphan_timeout(state), clock.uptime);
            if !steps.is_empty() {
                due.push(Command::FinishSteps(steps));
            }
            // On a full disk, history may lack what would be evicted.
            let eviction = io.has_room().then(|| self.evict(state, clock)).flatten();
            due.extend([eviction, self.expire_keys(state, clock), orphans].into_iter().flatten());
        }
        due
    }

    fn evict(&mut self, state: &State, clock: Clock) -> Option<Command> {
        let surplus = state.jobs().end_times().len().saturating_sub(MOST_ENDED_JOBS);
        let old = state
            .jobs()
            .end_times()
            .take(EVICTED_AT_ONCE)
            .take_while(|&at| at + ENDED_JOB_LIFE <= clock.wall);
        let count = old.count().max(surplus).min(EVICTED_AT_ONCE);
        if count == EVICTED_AT_ONCE {
            self.next_housekeeping = clock.uptime + HOUSEKEEPING_INTERVAL / 100;
        }
        (count > 0).then_some(Command::Evict { count: count as u32 })
    }

    fn cancel_orphans(
        &mut self,
        state: &State,
        clock: Clock,
        is_awaited: impl Fn(JobId) -> bool,
    ) -> Option<Command> {
        let unattended = state.jobs().attached().iter().copied().filter(|&job| !is_awaited(job));
        let overdue =
            self.orphan_jobs.take_overdue(unattended, orphan_timeout(state), clock.uptime);
        let jobs: Vec<_> = overdue.into_iter().map(Into::into).collect();
        (!jobs.is_empty()).then(|| {
            Command::Control(ControlCommand {
                affiliation: Default::default(),
                reviews: Default::default(),
                actor: Actor { user: String::new(), admin: true },
                key: None,
                verb: JobVerb::Cancel,
                jobs,
                only_states: Vec::new(),
                from_history: FromHistory::default(),
            })
        })
    }

    /// Clients that waited out a long absence must first get their chance to repeat themselves.
    fn expire_keys(&self, state: &State, clock: Clock) -> Option<Command> {
        let (sessions_before, named_before) =
            (clock.wall - SESSION_LIFE, clock.wall - NAMED_KEY_LIFE);
        let settled = clock.uptime >= self.began + SESSION_LIFE / 12;
        (settled && state.accounts().keys.has_older(sessions_before, named_before))
            .then_some(Command::ExpireKeys { sessions_before, named_before })
    }
}

/// How long the client of an attached job or of a step may be away.
fn orphan_timeout(state: &State) -> Duration {
    state.conf().timing.silence_limit() * ORPHAN_SILENCE_LIMITS + REDIAL_ALLOWANCE
}
