//! A host's record, and what changes it: joins, silence, and administrators.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xce_model::event::EventKind;
use xce_model::fault::{Fault, FaultKind};
use xce_model::host::{HostState, Offer};
use xce_model::job::{Ending, Outcome, StopCause};
use xce_model::schedule::Change;
use xce_model::text::suggestion;
use xce_model::{AttemptId, Timestamp};
use xce_protocol::message::{Action, HostVerb, Incarnation, Order, WorkerJoin};

use super::job::Phase;
use super::{Connection, State};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Host {
    /// As its worker declared it.
    pub offer: Offer,
    pub admin_labels: BTreeMap<String, String>,
    pub session: u128,
    pub incarnation: Incarnation,
    pub release: String,
    /// The number of its latest [`Connection`].
    pub connection: u64,
    pub presence: Presence,
    /// Each of these three holds its reason.
    pub closed: Option<String>,
    pub unhealthy: Option<String>,
    pub draining: Option<String>,
    /// The drain is its worker's own, by a signal or for idleness, and ends with that process.
    pub drains_itself: bool,
    /// When its shown state last changed.
    pub since: Timestamp,
    /// The attempts sent ahead, by ticket, which is their order on the worker.
    pub backlog: BTreeMap<u64, AttemptId>,
    /// The backlog has been asked back, and takes no more until it is empty.
    pub recalled: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Presence {
    Connected,
    /// It was connected to the last leader, and has not yet had its time to find this one.
    Expected,
    Silent,
    /// Its worker left in order.
    Gone,
}

impl Host {
    pub fn state(&self) -> HostState {
        match self.presence {
            Presence::Gone => HostState::Gone,
            Presence::Silent => HostState::Unavail,
            _ if self.draining.is_some() => HostState::Draining,
            _ if self.closed.is_some() || self.unhealthy.is_some() => HostState::Closed,
            _ => HostState::Ok,
        }
    }

    pub fn reason(&self) -> Option<String> {
        let reason = self.draining.as_ref().or(self.closed.as_ref()).or(self.unhealthy.as_ref());
        reason.filter(|reason| !reason.is_empty()).cloned()
    }

    /// The host as schedulers see it.
    pub(super) fn as_change(&self, name: &str) -> Change {
        let mut offer = self.offer.clone();
        offer.labels.extend(self.admin_labels.clone());
        let connected = self.presence == Presence::Connected;
        Change::Host { name: name.into(), offer: Arc::new(offer), state: self.state(), connected }
    }
}

impl State {
    /// Changes a host, and tells everyone who must know.
    pub(super) fn edit_host(&mut self, name: &str, edit: impl FnOnce(&mut Host)) {
        let Some(host) = self.stored.hosts.get_mut(name) else { return };
        let before = (host.state(), host.reason());
        edit(host);
        let (state, reason) = (host.state(), host.reason());
        if state != before.0 {
            host.since = self.stored.now;
        }
        let change = host.as_change(name);
        self.publish(change);
        self.unsettled_hosts.insert(name.into());
        if (state, &reason) != (before.0, &before.1) {
            self.event(EventKind::Host { name: name.into(), state, reason });
        }
    }

    /// The host, if this is still its latest connection.
    pub(super) fn current(&self, from: &Connection) -> Result<&Host, Fault> {
        let host = self.stored.hosts.get(&from.host).filter(|host| host.connection == from.number);
        host.ok_or_else(|| FaultKind::Again.because("a later connection has replaced this one"))
    }

    /// Everything that the host's worker should have: running attempts, then its backlog.
    pub fn attempts_on(&self, name: &str) -> Vec<AttemptId> {
        let running =
            self.allocations.host(name).into_iter().flat_map(|host| host.allocations.keys());
        let ahead = self.stored.hosts.get(name).into_iter().flat_map(|host| host.backlog.values());
        running.chain(ahead).copied().collect()
    }

    pub(super) fn join(&mut self, join: WorkerJoin) -> Result<Connection, Fault> {
        let name = &join.name;
        if let Some(known) = self.stored.hosts.get(name) {
            check_rival(known, &join)?;
        }
        self.stored.provisions.admit(&join, &self.stored.conf, self.stored.now)?;
        if self.stored.hosts.get(name).is_some_and(|known| known.incarnation != join.incarnation) {
            self.give_up_attempts(name);
        }
        self.stored.connections += 1;
        let number = self.stored.connections;
        self.stored.hosts.entry(name.clone()).or_insert_with(|| Host {
            offer: Offer::default(),
            admin_labels: BTreeMap::new(),
            session: join.session,
            incarnation: join.incarnation,
            release: String::new(),
            connection: number,
            presence: Presence::Gone,
            closed: None,
            unhealthy: None,
            draining: None,
            drains_itself: false,
            since: Timestamp::default(),
            backlog: BTreeMap::new(),
            recalled: false,
        });
        self.edit_host(name, |host| {
            // An administrator's drain outlasts a crash, but not the worker's leaving.
            let is_new = host.presence == Presence::Gone || host.incarnation != join.incarnation;
            if is_new || (host.drains_itself && host.session != join.session) {
                host.draining = None;
            }
            (host.session, host.incarnation) = (join.session, join.incarnation);
            (host.offer, host.release) = (join.offer, join.release);
            (host.connection, host.presence) = (number, Presence::Connected);
            host.unhealthy = join.unhealthy.as_deref().map(super::view::clip);
        });
        self.reconcile(name, join.attempts.into_iter().collect());
        if join.draining {
            self.drain(name, None, true);
        } else if self.stored.hosts[name].draining.is_some() {
            self.order(name, Order::Drain(true));
        }
        Ok(Connection { host: join.name, number })
    }

    /// Brings the worker's list of attempts and ours into line, as either side may have missed
    /// messages.
    fn reconcile(&mut self, name: &str, mut held: BTreeSet<AttemptId>) {
        let expected = self.attempts_on(name);
        let (known, unknown): (Vec<_>, Vec<_>) =
            expected.into_iter().partition(|id| held.remove(id));
        self.act(name, Vec::from_iter(held), Action::Stop(StopCause::Superseded));
        for id in known {
            self.repeat_orders(id);
        }
        for id in unknown {
            self.resolve_unknown(id, true);
        }
        if self.stored.hosts[name].recalled {
            self.order(name, Order::RevokePrefetch);
        }
    }

    /// Deals with an attempt of which its worker has no record, and which it may still be given.
    pub(super) fn resolve_unknown(&mut self, id: AttemptId, may_resend: bool) {
        let Some(attempt) = self.attempt(id) else { return };
        match attempt.phase {
            Phase::Prefetch(_) => self.take_back(id),
            Phase::Assigned if may_resend && attempt.intent.is_none() => self.repeat_orders(id),
            Phase::Assigned => self.end_unreported(id, Ending::NotStarted),
            Phase::Started => self.end_unreported(id, Ending::HostLost),
        }
    }

    fn repeat_orders(&mut self, id: AttemptId) {
        let Some(attempt) = self.attempt(id) else { return };
        let host = attempt.host.clone();
        let pause = if attempt.pause.is_some() { Action::Suspend } else { Action::Resume };
        let actions = match attempt.stop_cause() {
            Some(cause) => vec![Action::Stop(cause)],
            None if attempt.is_ahead() => Vec::new(),
            None => attempt
                .shape
                .time_limit
                .map(Action::SetTimeLimit)
                .into_iter()
                .chain([pause])
                .collect(),
        };
        // The worker may know it only as part of its backlog, where it would wait for ever.
        if attempt.phase == Phase::Assigned {
            self.order_start(&host, &[id]);
        }
        self.repeat_roster(id, &host);
        actions.into_iter().for_each(|action| self.act(&host, vec![id], action));
        self.tell_sets(id);
    }

    fn end_unreported(&mut self, id: AttemptId, ending: Ending) {
        self.conclude(id, Outcome::bare(ending, self.stored.now));
    }

    /// Those in the backlog may have started too, so they also count as lost.
    pub(super) fn give_up_attempts(&mut self, name: &str) {
        for id in self.attempts_on(name) {
            self.end_unreported(id, Ending::HostLost);
        }
    }

    pub(super) fn expect_hosts(&mut self) {
        for (name, host) in &self.stored.hosts.clone() {
            if host.presence == Presence::Connected {
                self.edit_host(name, |host| host.presence = Presence::Expected);
            }
            self.unsettled_hosts.insert(name.clone());
        }
    }

    pub(super) fn disconnect(&mut self, from: &Connection) -> Result<(), Fault> {
        if self.current(from)?.presence != Presence::Gone {
            self.edit_host(&from.host, |host| host.presence = Presence::Silent);
        }
        Ok(())
    }

    /// Jobs that asked for it checkpoint and move. The others run to their end.
    pub(super) fn drain(&mut self, name: &str, reason: Option<String>, by_itself: bool) {
        self.edit_host(name, |host| {
            host.drains_itself = by_itself && (host.draining.is_none() || host.drains_itself);
            host.draining = Some(reason.or(host.draining.take()).unwrap_or_default());
        });
        for id in self.attempts_on(name) {
            let asked =
                self.job(id.job).is_some_and(|job| job.spec.options.checkpoint_before().is_some());
            let movable =
                self.attempt(id).is_some_and(|a| a.shape.requeueable && a.intent.is_none());
            if id.is_member() {
                self.drain_member(id, asked);
            } else if asked && movable {
                self.stop(id, StopCause::Drained);
            }
        }
    }

    pub(super) fn control_hosts(&mut self, names: &[String], verb: &HostVerb) -> Result<(), Fault> {
        names.iter().try_for_each(|name| self.check_host_verb(name, verb))?;
        for name in names {
            match verb {
                HostVerb::Open => {
                    self.edit_host(name, |host| (host.closed, host.draining) = (None, None));
                    self.order(name, Order::Drain(false));
                }
                HostVerb::Close { reason } => {
                    self.edit_host(name, |host| {
                        host.closed = Some(reason.clone().unwrap_or_default())
                    });
                }
                HostVerb::Drain { reason } => {
                    self.drain(name, reason.clone(), false);
                    self.order(name, Order::Drain(true));
                }
                HostVerb::Label(labels) => self.edit_host(name, |host| {
                    for (key, value) in labels {
                        match value {
                            Some(value) => host.admin_labels.insert(key.clone(), value.clone()),
                            None => host.admin_labels.remove(key),
                        };
                    }
                }),
                HostVerb::Remove => self.remove_host(name),
            }
        }
        Ok(())
    }

    pub(super) fn remove_host(&mut self, name: &str) {
        self.give_up_attempts(name);
        self.edit_host(name, |host| host.presence = Presence::Gone);
        self.stored.hosts.remove(name);
        self.publish(Change::HostRemoved(name.into()));
    }

    fn check_host_verb(&self, name: &str, verb: &HostVerb) -> Result<(), Fault> {
        let host = self.stored.hosts.get(name).ok_or_else(|| self.no_such_host(name))?;
        let refuse = |why: &str| Err(FaultKind::Conflict.because(format!("host {name} {why}")));
        match (verb, host.presence) {
            (HostVerb::Drain { .. }, Presence::Gone) => refuse("has already left"),
            (HostVerb::Remove, Presence::Connected | Presence::Expected) => {
                refuse("has a worker; drain it first")
            }
            (HostVerb::Open, _) if host.closed.is_none() && host.draining.is_none() => {
                match &host.unhealthy {
                    Some(cause) => refuse(&format!("opens by itself once it is healthy: {cause}")),
                    None => Ok(()),
                }
            }
            _ => Ok(()),
        }
    }

    pub(super) fn no_such_host(&self, name: &str) -> Fault {
        let near = suggestion(name, self.stored.hosts.keys().map(String::as_str));
        FaultKind::NotFound.because(format!("there is no host {name:?}{near}"))
    }
}

/// Tells a second live worker from the first one coming back.
fn check_rival(known: &Host, join: &WorkerJoin) -> Result<(), Fault> {
    let same_folder = known.incarnation.folder == join.incarnation.folder;
    let kind = match known.presence {
        _ if known.session == join.session => return Ok(()),
        Presence::Connected if !same_folder => FaultKind::Conflict,
        // A restart, whose old connection has not yet been seen to close.
        Presence::Connected => FaultKind::Again,
        // The host's own worker may be on its way back.
        Presence::Expected if !same_folder => FaultKind::Again,
        _ => return Ok(()),
    };
    Err(kind.because(format!("another worker is running under the name {}", join.name)))
}
