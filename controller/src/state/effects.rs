//! What a command tells the world: events, changes for schedulers, and orders for workers.

use std::sync::Arc;

use xce_model::allocations::Allocations;
use xce_model::event::{Event, EventKind};
use xce_model::job::{AttemptInfo, Environment};
use xce_model::scheduler_interface::Change;
use xce_model::text::clip;
use xce_model::{AttemptId, JobId, Timestamp};
use xce_protocol::message::{Action, Order};

use super::jobs::Job;

/// What the world must be told after a record. Only a leader acts on the orders.
#[derive(Debug, Default)]
pub struct Effects {
    pub orders: Vec<(String, Order)>,
    pub changes: Vec<Change>,
    pub archive: Vec<Archived>,
    /// The jobs that changed, and whether each has now ended.
    pub jobs: Vec<(JobId, bool)>,
    pub hosts: Vec<String>,
    pub has_revoked: bool,
    pub has_set_clock: bool,
}

/// What goes to history.
#[derive(Debug, Clone, PartialEq)]
pub enum Archived {
    Event(Event),
    Attempt { id: AttemptId, user: Arc<String>, attempt: Box<AttemptInfo> },
    Job(Arc<Job>, Arc<Environment>),
    Load(super::LoadSamples),
}

/// Collects the effects of the record that is being applied. The publisher also keeps the
/// controller's own allocations up to date from the changes, just as each scheduler does.
pub struct Publisher {
    /// The latest time that any record carried.
    pub now: Timestamp,
    last_event: u64,
    pub allocations: Allocations,
    pub effects: Effects,
}

impl Publisher {
    pub fn new(now: Timestamp, last_event: u64, allocations: Allocations) -> Self {
        Self { now, last_event, allocations, effects: Effects::default() }
    }

    pub fn last_event(&self) -> u64 {
        self.last_event
    }

    pub fn event(&mut self, kind: EventKind) {
        self.last_event += 1;
        let event = Event { sequence: self.last_event, at: self.now, kind };
        self.effects.archive.push(Archived::Event(event));
    }

    pub fn audit(&mut self, user: String, action: &str) {
        self.event(EventKind::Administered { user, action: clip(action) });
    }

    pub fn change(&mut self, change: Change) {
        self.allocations.handle(&change);
        self.effects.changes.push(change);
    }

    pub fn order(&mut self, host: &str, order: Order) {
        self.effects.orders.push((host.into(), order));
    }

    /// Orders an action on an attempt. The action joins the previous order where it can, so that
    /// cancelling an array takes few messages.
    pub fn act(&mut self, host: &str, id: AttemptId, action: Action) {
        match self.effects.orders.last_mut() {
            Some((to, Order::Act { attempts, action: same })) if to == host && *same == action => {
                attempts.push(id);
            }
            _ => self.order(host, Order::Act { attempts: vec![id], action }),
        }
    }
}
