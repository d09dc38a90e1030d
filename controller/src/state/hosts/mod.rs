//! The hosts that have joined: their state, their connections, and their prefetch queues.

mod host;
mod suspicion;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};
use xce_model::cluster::Timing;
use xce_model::event::EventKind;
use xce_model::fault::{Fault, FaultKind};
use xce_model::host::Offer;
use xce_model::scheduler_interface::Change;
use xce_model::text::{clip, suggestion};
use xce_model::{AttemptId, IndexSet, JobId};
use xce_protocol::message::{HostVerb, Order, WorkerJoin};

pub use host::{HostConnection, HostRecord, Presence};
pub use suspicion::Evidence;

use super::effects::Publisher;

/// The table of hosts. A host that has changed is *unsettled* until the end of the command, when
/// its prefetch queue is checked again.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Hosts {
    last_connection: u64,
    last_ticket: u64,
    by_name: OrdMap<String, HostRecord>,
    #[serde(skip)]
    unsettled: BTreeSet<String>,
}

impl Hosts {
    pub fn by_name(&self) -> &OrdMap<String, HostRecord> {
        &self.by_name
    }

    pub fn get(&self, name: &str) -> Option<&HostRecord> {
        self.by_name.get(name)
    }

    /// Looks up a name that a user gave. The error suggests a similar name.
    pub fn named(&self, name: &str) -> Result<&HostRecord, Fault> {
        self.get(name).ok_or_else(|| {
            let near = suggestion(name, self.by_name.keys().map(String::as_str));
            FaultKind::NotFound.because(format!("there is no host {name:?}{near}"))
        })
    }

    /// The connection's host, or a fault if a later connection has replaced this one.
    pub fn current(&self, from: &HostConnection) -> Result<&HostRecord, Fault> {
        let host = self.get(&from.host).filter(|host| host.connection == from.number);
        host.ok_or_else(|| FaultKind::Again.because("a later connection has replaced this one"))
    }

    pub fn unsettle(&mut self, name: &str) {
        if !self.unsettled.contains(name) {
            self.unsettled.insert(name.into());
        }
    }

    /// Marks every prefetch queue for a new check, after a change to the rules of placement.
    pub fn unsettle_prefetch_queues(&mut self) {
        let hosts = self.by_name.iter().filter(|(_, host)| !host.prefetched.is_empty());
        self.unsettled.extend(hosts.map(|(name, _)| name.clone()));
    }

    pub fn take_unsettled(&mut self) -> BTreeSet<String> {
        std::mem::take(&mut self.unsettled)
    }

    /// Changes a host, and publishes the change to schedulers and as an event.
    fn edit(&mut self, name: &str, out: &mut Publisher, edit: impl FnOnce(&mut HostRecord)) {
        let Some(host) = self.by_name.get_mut(name) else { return };
        let before = (host.state(), host.reason());
        edit(host);
        let (state, reason) = (host.state(), host.reason());
        if state != before.0 {
            host.since = out.now;
        }
        out.change(host.as_change(name));
        if (state, &reason) != (before.0, &before.1) {
            out.event(EventKind::Host { name: name.into(), state, reason });
        }
        self.unsettle(name);
    }

    /// Records a worker's join, and returns the number of its connection.
    pub fn connect(&mut self, join: &WorkerJoin, out: &mut Publisher) -> u64 {
        self.last_connection += 1;
        let number = self.last_connection;
        self.by_name.entry(join.name.clone()).or_insert_with(|| HostRecord::unseen(join));
        self.edit(&join.name, out, |host| {
            // An administrator's drain outlasts a crash, but not the worker's leaving.
            let is_new = host.presence == Presence::Gone || host.incarnation != join.incarnation;
            if is_new || (host.drains_itself && host.session != join.session) {
                host.draining = None;
            }
            (host.session, host.incarnation) = (join.session, join.incarnation);
            (host.join_sequence, host.is_down) = (join.sequence, false);
            host.strays.retain(|id| join.attempts.contains(id));
            (host.offer, host.release) = (join.offer.clone(), join.release.clone());
            (host.connection, host.presence) = (number, Presence::Connected);
            host.unhealthy = join.unhealthy.as_deref().map(clip);
        });
        number
    }

    pub fn disconnect(&mut self, from: &HostConnection, out: &mut Publisher) -> Result<(), Fault> {
        if self.current(from)?.presence != Presence::Gone {
            self.edit(&from.host, out, |host| host.presence = Presence::Silent);
        }
        Ok(())
    }

    /// A new leader has no connections, and gives the workers time to find it.
    pub fn expect_all(&mut self, out: &mut Publisher) {
        for (name, host) in &self.by_name.clone() {
            if host.presence == Presence::Connected {
                self.edit(name, out, |host| host.presence = Presence::Expected);
            }
            self.unsettle(name);
        }
    }

    pub fn order_all(&mut self, order: &Order, out: &mut Publisher) {
        for name in self.by_name.keys() {
            out.order(name, order.clone());
            self.unsettled.insert(name.clone());
        }
    }

    /// Notes that any worker may now hold a lease that goes with this `lost_after`.
    pub fn remember_leases(&mut self, lost_after: Duration) {
        for name in Vec::from_iter(self.by_name.keys().cloned()) {
            let host = &mut self.by_name[&name];
            host.lost_after = host.lost_after.max(lost_after);
        }
    }

    pub fn extend_leases(&mut self, out: &mut Publisher) {
        for name in Vec::from_iter(self.by_name.keys().cloned()) {
            let host = &mut self.by_name[&name];
            if host.presence == Presence::Connected {
                host.lost_after = Timing::NEVER;
                out.order(&name, Order::ExtendLease);
            }
        }
    }

    pub fn forget_long_lease(&mut self, from: &HostConnection) -> Result<(), Fault> {
        self.current(from)?;
        self.by_name[&from.host].lost_after = Duration::ZERO;
        self.unsettle(&from.host);
        Ok(())
    }

    pub fn add_stray(&mut self, name: &str, member: AttemptId) {
        if let Some(host) = self.by_name.get_mut(name) {
            host.strays.insert(member);
        }
    }

    pub fn forget_stray(&mut self, name: &str, member: AttemptId) {
        if self.get(name).is_some_and(|host| host.strays.contains(&member)) {
            self.by_name[name].strays.remove(&member);
        }
    }

    pub fn forget_strays(&mut self, name: &str) {
        if let Some(host) = self.by_name.get_mut(name) {
            host.strays.clear();
        }
    }

    /// A host on which one of these elements may be running still, though it has been given up.
    pub fn with_stray(&self, job: JobId, indexes: &IndexSet) -> Option<&str> {
        let is_theirs = |id: &AttemptId| id.job == job && indexes.contains(id.index);
        let (name, _) = self.by_name.iter().find(|(_, host)| host.strays.iter().any(is_theirs))?;
        Some(name)
    }

    pub fn set_offer(&mut self, name: &str, offer: Offer, out: &mut Publisher) {
        self.edit(name, out, |host| host.offer = offer);
    }

    pub fn set_health(&mut self, name: &str, failure: Option<String>, out: &mut Publisher) {
        self.edit(name, out, |host| host.unhealthy = failure);
    }

    /// Sets an administrator's labels, and takes away those that are `None`.
    pub fn set_labels(
        &mut self,
        name: &str,
        labels: &BTreeMap<String, Option<String>>,
        out: &mut Publisher,
    ) {
        self.edit(name, out, |host| {
            for (key, value) in labels {
                match value {
                    Some(value) => host.admin_labels.insert(key.clone(), value.clone()),
                    None => host.admin_labels.remove(key),
                };
            }
        });
    }

    pub fn open(&mut self, name: &str, out: &mut Publisher) {
        self.edit(name, out, |host| {
            (host.closed, host.draining, host.suspicion) = (None, None, None);
            host.is_down = false;
        });
        out.order(name, Order::Drain(false));
    }

    pub fn close(&mut self, name: &str, reason: String, out: &mut Publisher) {
        self.edit(name, out, |host| host.closed = Some(reason));
    }

    pub fn declare_down(&mut self, name: &str, reason: Option<String>, out: &mut Publisher) {
        let reason = reason.unwrap_or_else(|| "declared down".into());
        self.edit(name, out, |host| {
            (host.closed, host.is_down) = (Some(reason), true);
            if host.presence == Presence::Expected {
                host.presence = Presence::Silent;
            }
        });
    }

    /// Closes a host that has failed. The first cause is kept, as later ones tend to follow from it.
    pub fn close_for_fault(&mut self, name: &str, cause: &str, out: &mut Publisher) {
        self.edit(name, out, |host| host.closed = host.closed.take().or_else(|| Some(clip(cause))));
    }

    pub fn drain(
        &mut self,
        name: &str,
        reason: Option<String>,
        by_itself: bool,
        out: &mut Publisher,
    ) {
        self.edit(name, out, |host| {
            host.drains_itself = by_itself && (host.draining.is_none() || host.drains_itself);
            host.draining = Some(reason.or(host.draining.take()).unwrap_or_default());
        });
    }

    /// Turns an administrator's drain into a closure with the same reason, for a worker that has gone.
    pub fn close_if_drained(&mut self, name: &str) {
        if let Some(host) = self.by_name.get_mut(name).filter(|host| !host.drains_itself)
            && let Some(reason) = host.draining.clone()
            && (!reason.is_empty() || host.closed.is_none())
        {
            host.closed = Some(reason);
        }
    }

    /// Records that the host's worker has shut down cleanly.
    pub fn leave(&mut self, name: &str, out: &mut Publisher) {
        self.edit(name, out, |host| (host.presence, host.draining) = (Presence::Gone, None));
    }

    /// Forgets a host that holds nothing.
    pub fn remove(&mut self, name: &str, out: &mut Publisher) {
        self.edit(name, out, |host| host.presence = Presence::Gone);
        self.by_name.remove(name);
        out.change(Change::HostRemoved(name.into()));
    }

    pub fn check_verb(&self, name: &str, verb: &HostVerb) -> Result<(), Fault> {
        let host = self.named(name)?;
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

    /// Adds an attempt to the end of the host's prefetch queue, and returns its ticket.
    pub fn enqueue(&mut self, name: &str, id: AttemptId) -> u64 {
        self.last_ticket += 1;
        self.by_name[name].prefetched.insert(self.last_ticket, id);
        self.unsettle(name);
        self.last_ticket
    }

    pub fn dequeue(&mut self, name: &str, tickets: impl IntoIterator<Item = u64>) {
        let host = &mut self.by_name[name];
        for ticket in tickets {
            host.prefetched.remove(&ticket);
        }
        self.unsettle(name);
    }

    /// Asks the worker to give its prefetch queue back.
    pub fn revoke_prefetch(&mut self, name: &str, out: &mut Publisher) {
        if self.get(name).is_some_and(|host| !host.prefetched.is_empty() && !host.is_revoked) {
            self.by_name[name].is_revoked = true;
            self.unsettle(name);
            out.order(name, Order::RevokePrefetch);
        }
    }

    /// A revoked queue takes elements again once it is empty.
    pub fn end_revocation_if_empty(&mut self, name: &str) {
        if self.get(name).is_some_and(|host| host.is_revoked && host.prefetched.is_empty()) {
            self.by_name[name].is_revoked = false;
        }
    }
}
