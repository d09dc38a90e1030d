//! Carrying out commands on the parts of the state.
//!
//! A command checks everything before its first change. What follows from its changes (demands,
//! dependants, a job's end) is worked out once, afterwards, in [`State::settle`].

mod accounts;
mod attempt_end;
mod calls;
mod consequences;
mod control;
mod deliveries;
mod dispatch;
mod elastic;
mod first_failure;
mod load;
mod lost_hosts;
mod member_end;
mod memory;
mod notify;
mod offload;
mod orders;
mod preemption;
mod prefetch;
mod queries;
mod queue_choice;
mod requeue;
mod resolve;
mod restart;
mod stalls;
mod start;
mod steps;
mod submit;
mod suspension;
#[cfg(test)]
mod tests;
mod unadopted;
mod update;
mod workers;

use std::sync::Arc;

use xce_model::Timestamp;
use xce_model::allocations::Allocations;
use xce_model::cluster::{ClusterConf, Reservation};
use xce_model::event::EventKind;
use xce_model::fault::{Fault, FaultKind};
use xce_protocol::message::{HostControl, Order};

pub use calls::CALL_BLOCK;
pub use load::LoadSamples;
pub use submit::{Preview, request_digest};

use super::cluster::{Cluster, MemberChange, ProvisionChange, Rule, TrustChange};
use super::command::{Audited, Command, LogRecord};
use super::effects::{Effects, Publisher};
use super::hosts::{Hosts, Presence};
use super::jobs::{Job, Jobs};
use super::snapshot::Snapshot;
use super::user_records::{Accounts, Quotas, Receipt};
use crate::tokens::TokenMint;

pub struct State {
    cluster: Cluster,
    hosts: Hosts,
    accounts: Accounts,
    jobs: Jobs,
    out: Publisher,
    tokens: TokenMint,
}

/// The fault for a decision that is out of date, or that was never valid.
fn stale(why: impl ToString) -> Fault {
    FaultKind::Conflict.because(why)
}

impl State {
    /// `tokens` is the mint of the cluster's first CA.
    pub fn new(snapshot: Snapshot, tokens: TokenMint) -> Self {
        let mut allocations = Allocations::default();
        for change in snapshot.changes_but_demands() {
            allocations.handle(&change);
        }
        let Snapshot { now, last_event, cluster, hosts, mut accounts, jobs } = snapshot;
        accounts.quotas = Quotas::of(jobs.by_id().values().map(|job| &**job));
        let out = Publisher::new(now, last_event, allocations);
        let tokens = cluster.trust.token_mint().unwrap_or(tokens);
        Self { cluster, hosts, accounts, jobs: Jobs::new(jobs, now), out, tokens }
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            now: self.out.now,
            last_event: self.out.last_event(),
            cluster: self.cluster.clone(),
            hosts: self.hosts.clone(),
            accounts: self.accounts.clone(),
            jobs: self.jobs.table().clone(),
        }
    }

    pub fn apply(
        &mut self,
        LogRecord { at, command }: LogRecord,
    ) -> (Result<Receipt, Fault>, Effects) {
        let receipt = self.execute_at(at, command);
        (receipt, self.settle())
    }

    /// Runs a command, which is the first half of [`Self::apply`]. [`Self::settle`] must follow,
    /// after any number of commands.
    pub fn execute_at(&mut self, at: Timestamp, command: Command) -> Result<Receipt, Fault> {
        let samples = self.load_samples_until(at);
        self.out.effects.archive.extend(samples.map(super::Archived::Load));
        self.out.now = self.out.now.max(at);
        self.execute(command)
    }

    fn execute(&mut self, command: Command) -> Result<Receipt, Fault> {
        match command {
            Command::Submit(submit) => return self.submit(submit),
            Command::Control(control) => return self.control(control),
            Command::Dispatch(dispatches) => return Ok(self.dispatch(dispatches)),
            Command::Join(join) => return self.join(join).map(Receipt::Joined),
            Command::StartStep(start) => return self.start_step(start).map(Receipt::Step),
            Command::Configure(conf) => {
                self.configure(*conf);
                return Ok(Receipt::Configured);
            }
            Command::Audited(Audited { by, action, command }) => {
                let receipt = command.map_or(Ok(Receipt::Done), |inner| self.execute(*inner))?;
                self.out.audit(by, &action);
                return Ok(receipt);
            }
            Command::Lead { name } => {
                self.out.event(EventKind::Leader { name });
                self.hosts.expect_all(&mut self.out);
            }
            Command::FinishSteps(steps) => {
                for id in steps {
                    self.finish_step(id, None);
                }
            }
            Command::EndStep { step, outcome } => self.finish_step(step, Some(outcome)),
            Command::Member(change) => self.change_members(change)?,
            Command::Trust(change) => {
                self.out.effects.has_revoked |= !matches!(change, TrustChange::Appoint(_));
                self.cluster.trust.apply(change)?;
                if let Some(tokens) = self.cluster.trust.token_mint() {
                    self.tokens = tokens;
                }
            }
            Command::Provision(change) => self.change_provisions(change),
            Command::Hooked { event } => self.cluster.settings.note_hooked(event),
            Command::Notified { user, number } => self.accounts.notices.confirm(&user, number),
            Command::ExtendLeases => self.hosts.extend_leases(&mut self.out),
            Command::LeaseShortened(from) => self.hosts.forget_long_lease(&from)?,
            Command::Tick => self.tick(),
            Command::SetClock(now) => self.set_clock(now),
            Command::Evict { count } => self.jobs.evict(count),
            Command::ExpireKeys { sessions_before, named_before } => {
                self.accounts.keys.expire(sessions_before, named_before);
            }
            Command::Reports { from, reports } => self.take_reports(&from, reports)?,
            Command::Offer { from, offer } => {
                self.hosts.current(&from)?;
                self.hosts.set_offer(&from.host, offer, &mut self.out);
                self.stop_stranded_lenders(&from.host);
            }
            Command::Disconnected(from) => self.hosts.disconnect(&from, &mut self.out)?,
            Command::Lost(from) => self.lose_host(&from)?,
            Command::Unrenewed { from, time } => self.end_own_leases(&from, time)?,
            Command::Fenced(from) => self.fence(&from)?,
            Command::Hosts(control) => self.control_hosts(control)?,
            Command::Queue(control) => {
                self.cluster.settings.control_queue(&control, &mut self.out)?;
                self.hosts.unsettle_prefetch_queues();
            }
            Command::SetResource { name, host_group, count } => {
                self.cluster.settings.set_resource((&name, &host_group), count, &mut self.out)?;
                self.hosts.unsettle_prefetch_queues();
            }
        }
        Ok(Receipt::Done)
    }

    fn configure(&mut self, conf: ClusterConf) {
        let old = self.cluster.conf();
        if conf.timing.lost_after() < old.timing.lost_after() {
            self.hosts.remember_leases(old.timing.lost_after());
        }
        if conf.timing != old.timing {
            self.hosts.order_all(&Order::Timing(conf.timing), &mut self.out);
        }
        if conf.provisioners != old.provisioners {
            self.cluster.provisions.forget_failures();
        }
        let keeps_host_groups = self.cluster.follows(Rule::HostGroupsOutlastTheFile);
        if self.cluster.settings.configure(conf, &self.jobs, keeps_host_groups, &mut self.out) {
            self.hosts.unsettle_prefetch_queues();
            self.renew_budgets();
        }
    }

    fn control_hosts(&mut self, control: HostControl) -> Result<(), Fault> {
        match control {
            HostControl::Change { hosts, verb } => return self.apply_host_verb(&hosts, &verb),
            HostControl::Reserve { name, hosts, users, start, length } => {
                let (hosts, start) = (hosts.into(), start.resolve(self.out.now));
                let reservation = Reservation { name, hosts, users, start, end: start + length };
                self.cluster.settings.reserve(reservation, &self.hosts, &mut self.out)?;
            }
            HostControl::Unreserve { name } => {
                self.cluster.settings.unreserve(&name, &mut self.out)?;
            }
        }
        self.hosts.unsettle_prefetch_queues();
        Ok(())
    }

    fn change_members(&mut self, change: MemberChange) -> Result<(), Fault> {
        let level = self.cluster.level();
        self.cluster.change_members(change, &mut self.out)?;
        if self.cluster.level() > level {
            self.hosts.order_all(&Order::ResendOffer, &mut self.out);
        }
        Ok(())
    }

    fn change_provisions(&mut self, change: ProvisionChange) {
        match change {
            ProvisionChange::Retire { host } => {
                if self.hosts.get(&host).is_some() {
                    self.drain(&host, Some("another worker needs its place".into()), false);
                    self.out.order(&host, Order::Drain(true));
                }
            }
            ProvisionChange::Release { host } => {
                let was_provided = self.cluster.provisions.by_host.remove(&host).is_some();
                let presence = self.hosts.get(&host).map(|it| it.presence);
                if was_provided && presence.is_some_and(|it| it != Presence::Connected) {
                    self.remove_host(&host);
                }
            }
            other => {
                let conf = self.cluster.conf().clone();
                self.cluster.provisions.advance(other, &conf, self.out.now);
            }
        }
    }

    fn set_clock(&mut self, now: Timestamp) {
        let old = std::mem::replace(&mut self.out.now, now);
        self.out.effects.has_set_clock = true;
        self.renew_budgets();
        let is_affected = |job: &&Arc<Job>| match job.ended_at {
            Some(end) => end > now,
            None => job.submitted_at > now || job.progress().is_some(),
        };
        let affected = self.jobs.table().by_id().values().filter(is_affected);
        for (id, ended_at) in Vec::from_iter(affected.map(|job| (job.id, job.ended_at))) {
            self.jobs.edit(id).follow_clock_step(old, now);
            if let Some(end) = ended_at {
                self.jobs.set_end(id, Some((end - old.since(now)).min(now)));
                self.archive(id);
            }
            for whole in Vec::from_iter(self.jobs[id].attempts().map(|(whole, _)| whole)) {
                self.publish_attempt(whole);
            }
        }
    }

    fn tick(&mut self) {
        while let Some(id) = self.jobs.pop_due(self.out.now) {
            if self.jobs.get(id).is_some_and(|job| job.ended_at.is_none()) {
                self.jobs.edit(id);
                self.resume_overdue(id);
                self.expire_attempts(id);
            }
        }
        if self.allocations().next_renewal().is_some_and(|end| end <= self.out.now) {
            self.renew_budgets();
        }
        if self.cluster.settings.next_reservation_end().is_some_and(|end| end <= self.out.now) {
            self.cluster.settings.drop_ended_reservations(&mut self.out);
            self.hosts.unsettle_prefetch_queues();
        }
    }
}
