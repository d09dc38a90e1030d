//! The replicated state machine: records go in, effects come out.
//!
//! It opens no socket or file, reads no clock, draws no randomness and depends on no hash order,
//! so live traffic and recovery run this same code and reach the same state.
//!
//! A command edits jobs through [`State::edit`] and hosts through [`State::edit_host`], and checks
//! everything before its first edit. What follows from the edits (demands, dependants, a job's
//! end) is worked out once, afterwards, in `settle.rs`.

mod calls;
mod command;
mod conclude;
mod configure;
mod control;
mod depend;
mod dispatch;
mod elements;
mod feed;
mod flow;
mod gang;
mod host;
mod job;
mod keys;
mod likeness;
mod load;
mod members;
mod prefetch;
mod provisions;
mod reports;
mod sets;
mod settle;
mod submit;
#[cfg(test)]
mod tests;
mod trust;
mod update;
pub mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};
use xce_model::allocations::Allocations;
use xce_model::cluster::{ClusterConf, Reservation, ResourceConf};
use xce_model::event::{Event, EventKind};
use xce_model::fault::Fault;
use xce_model::job::{AttemptInfo, Counts, Environment};
use xce_model::schedule::{Change, Usage};
use xce_model::{AttemptId, JobId, Timestamp};
use xce_protocol::message::{HostControl, Order};

pub use calls::BLOCK;
pub use command::{
    Actor, Command, Connection, Control, Digest, FORMAT, Recalled, Receipt, Record, Remains, Submit,
};
pub use elements::{Results, Status};
pub use gang::FIRST_MEMBER;
pub use host::{Host, Presence};
pub use job::{Attempt, Job, Phase};
pub use members::{MemberChange, Members, Profile};
pub use provisions::{Provision, ProvisionChange, Stage, Supply};
pub use sets::Prospect;
pub use submit::{Preview, request_digest};
pub use trust::{Deed, TrustChange};

use crate::tokens::TokenMint;

/// What a snapshot holds. The large maps share their nodes with copies, so taking one is cheap.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Stored {
    /// The latest time that any record carried.
    pub now: Timestamp,
    /// Raised by a restore, so that workers can tell it from the cluster that it replaces.
    pub epoch: u64,
    pub last_job: JobId,
    pub last_event: u64,
    /// Numbers connections and backlog tickets.
    connections: u64,
    tickets: u64,
    pub members: Members,
    pub conf: Arc<ClusterConf>,
    /// Of the settings as they were last read from a file, which `conf` may since have left.
    pub conf_digest: Option<Digest>,
    /// The counts in the file, as `conf` has those that an administrator set since.
    resources_in_file: Vec<ResourceConf>,
    switches: BTreeMap<String, configure::Switches>,
    pub reservations: Vec<Reservation>,
    pub hosts: OrdMap<String, Host>,
    /// Live jobs, and ended ones until they are evicted.
    #[serde(deserialize_with = "likeness::read_jobs")]
    pub jobs: OrdMap<JobId, Arc<Job>>,
    /// With the number of jobs that use each.
    environments: OrdMap<Digest, (Arc<Environment>, u64)>,
    keys: keys::Keys,
    users: BTreeMap<String, UserRecord>,
    pub trust: trust::Trust,
    pub provisions: provisions::Provisions,
    /// The last event whose hook has run, while events have hooks.
    pub hooked_event: Option<u64>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct UserRecord {
    usage: Usage,
    /// The run time of their latest single jobs, averaged, and those jobs' name.
    pace: Option<(xce_model::BString, std::time::Duration)>,
}

/// The stored state, and indexes that can be rebuilt from it.
pub struct State {
    stored: Stored,
    tokens: TokenMint,
    allocations: Allocations,
    dependants: BTreeSet<depend::Edge>,
    /// Jobs that time alone will unblock.
    wakeups: BTreeSet<(Timestamp, JobId)>,
    /// Ended jobs that are still in memory.
    ended: BTreeSet<(Timestamp, JobId)>,
    /// Live jobs that need a client.
    attached: BTreeSet<JobId>,
    /// Live jobs that have task sets.
    with_sets: BTreeSet<JobId>,
    /// The elements of live jobs, by queue.
    counts: BTreeMap<String, Counts>,
    loads: load::Loads,
    likeness: likeness::Likeness,
    unsettled_jobs: BTreeSet<JobId>,
    unsettled_hosts: BTreeSet<String>,
    unsettled_users: BTreeSet<String>,
    effects: Effects,
}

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
}

/// What goes to history.
#[derive(Debug, Clone, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "the largest is also the commonest")]
pub enum Archived {
    Event(Event),
    Attempt(AttemptId, AttemptInfo),
    Job(Arc<Job>, Arc<Environment>),
}

impl State {
    pub fn new(stored: Stored, tokens: TokenMint) -> Self {
        let mut state = Self {
            stored,
            tokens,
            allocations: Allocations::default(),
            dependants: BTreeSet::new(),
            wakeups: BTreeSet::new(),
            ended: BTreeSet::new(),
            attached: BTreeSet::new(),
            with_sets: BTreeSet::new(),
            counts: BTreeMap::new(),
            loads: load::Loads::default(),
            likeness: Default::default(),
            unsettled_jobs: BTreeSet::new(),
            unsettled_hosts: BTreeSet::new(),
            unsettled_users: BTreeSet::new(),
            effects: Effects::default(),
        };
        state.rebuild_indexes();
        state
    }

    pub fn apply(&mut self, record: Record) -> (Result<Receipt, Fault>, Effects) {
        self.stored.now = self.stored.now.max(record.at);
        let receipt = self.execute(record.command);
        self.settle();
        (receipt, std::mem::take(&mut self.effects))
    }

    fn execute(&mut self, command: Command) -> Result<Receipt, Fault> {
        match command {
            Command::Submit(submit) => return self.submit(submit),
            Command::Control(control) => return self.control(control),
            Command::Join(join) => return self.join(join).map(Receipt::Joined),
            Command::Lead { name } => {
                self.event(EventKind::Leader { name });
                self.expect_hosts();
            }
            Command::Configure(conf) => {
                self.configure(*conf);
                return Ok(Receipt::Configured);
            }
            Command::ReserveSet(request) => return self.reserve_set(&request),
            Command::FinishSets(sets) => sets.into_iter().for_each(|id| self.finish_set(id)),
            Command::Member(change) => self.change_members(change)?,
            Command::Deed(deed) => return self.carry_out(deed),
            Command::Trust(change) => self.change_trust(change),
            Command::Provision(change) => self.change_provisions(change),
            Command::Hooked { event } => {
                self.stored.hooked_event = self.stored.hooked_event.map(|last| last.max(event));
            }
            Command::Tick => self.tick(),
            Command::Evict { count } => self.evict(count),
            Command::ExpireKeys { sessions_before, named_before } => {
                self.stored.keys.expire(sessions_before, named_before);
            }
            Command::Decide(decisions) => return Ok(self.decide(decisions)),
            Command::Reports { from, reports } => self.take_reports(&from, reports)?,
            Command::Offer { from, offer } => {
                self.current(&from)?;
                self.edit_host(&from.host, |host| host.offer = offer);
            }
            Command::Disconnected(from) => self.disconnect(&from)?,
            Command::Lost(from) => {
                if self.current(&from)?.presence == Presence::Silent {
                    self.give_up_attempts(&from.host);
                }
            }
            Command::Hosts(HostControl::Change { hosts, verb }) => {
                self.control_hosts(&hosts, &verb)?
            }
            Command::Hosts(HostControl::Reserve { name, hosts, users, start, length }) => {
                let start = start.resolve(self.stored.now);
                self.reserve(Reservation { name, hosts, users, start, end: start + length })?;
            }
            Command::Hosts(HostControl::Unreserve { name }) => self.unreserve(&name)?,
            Command::Queue(control) => self.control_queue(&control)?,
            Command::SetResource { name, host_group, count } => {
                self.set_resource(&name, host_group, count)?;
            }
        }
        Ok(Receipt::Done)
    }

    pub fn stored(&self) -> &Stored {
        &self.stored
    }

    pub fn allocations(&self) -> &Allocations {
        &self.allocations
    }

    pub fn job(&self, id: JobId) -> Option<&Arc<Job>> {
        self.stored.jobs.get(&id)
    }

    /// The attempt, if it is still the one that its element counts on.
    pub fn attempt(&self, id: AttemptId) -> Option<&Attempt> {
        let whole = self.job(id.job)?.attempt(id.index).filter(|it| it.number == id.number)?;
        if id.is_member() { whole.part(id.member).map(|(member, _)| member) } else { Some(whole) }
    }

    /// When a [`Command::Tick`] will next have something to do.
    pub fn next_tick(&self) -> Option<Timestamp> {
        let reservations = self.stored.reservations.iter().map(|reserved| reserved.end);
        reservations.chain(self.wakeups.first().map(|(at, _)| *at)).min()
    }

    /// When each ended job in memory ended, in the order of eviction.
    pub fn end_times(&self) -> impl ExactSizeIterator<Item = Timestamp> {
        self.ended.iter().map(|(at, _)| *at)
    }

    pub fn attached_jobs(&self) -> &BTreeSet<JobId> {
        &self.attached
    }

    pub fn has_keys_to_expire(&self, sessions_before: Timestamp, named_before: Timestamp) -> bool {
        self.stored.keys.has_older(sessions_before, named_before)
    }

    fn tick(&mut self) {
        while let Some(&(at, id)) = self.wakeups.first()
            && at <= self.stored.now
        {
            self.wakeups.pop_first();
            if self.job(id).is_some_and(|job| job.ended_at.is_none()) {
                self.edit(id);
                self.review_gangs(id);
            }
        }
        self.expire_reservations();
    }

    fn evict(&mut self, count: u32) {
        for _ in 0..count {
            let Some(job) = self.ended.pop_first().and_then(|(_, id)| self.stored.jobs.remove(&id))
            else {
                return;
            };
            let users = &mut self.stored.environments[&job.environment].1;
            *users -= 1;
            if *users == 0 {
                self.stored.environments.remove(&job.environment);
            }
        }
    }

    fn event(&mut self, kind: EventKind) {
        self.stored.last_event += 1;
        let event = Event { sequence: self.stored.last_event, at: self.stored.now, kind };
        self.effects.archive.push(Archived::Event(event));
    }

    fn publish(&mut self, change: Change) {
        self.allocations.handle(&change);
        self.effects.changes.push(change);
    }

    fn order(&mut self, host: &str, order: Order) {
        self.effects.orders.push((host.into(), order));
    }
}
