//! Which account a job may charge, and charging it.

use std::time::Duration;

use xce_model::account::Holding;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{JobOption, Options};
use xce_model::scheduler_interface::Change;
use xce_model::shape::Shape;
use xce_model::text::{printable, suggestion};
use xce_model::{AttemptId, BStr, invalid};

use super::State;
use crate::state::cluster::Rule;
use crate::state::command::Affiliation;
use crate::state::jobs::Member;

/// The most accounts that a refusal lists.
const ACCOUNTS_NAMED: usize = 8;

impl State {
    /// Gives a new job its user's default account, or checks the one that it names.
    pub(super) fn assign_account(
        &self,
        options: &mut Options,
        user: &str,
        affiliation: &Affiliation,
    ) -> Result<(), Fault> {
        let (tree, conf) = (&self.allocations().accounts, self.conf());
        if let Some(name) = options.account() {
            return self.check_account(name.as_ref(), user, affiliation);
        }
        match tree.of_user(conf, user, &affiliation.unix_groups).next() {
            Some(default) => {
                options.set(JobOption::Account(conf.accounts[default].name.as_str().into()))
            }
            None if tree.is_empty() || affiliation.is_admin => {}
            None => {
                return Err(FaultKind::Denied
                    .because(format!("{user} is a member of no account; ask an administrator")));
            }
        }
        Ok(())
    }

    /// Without any accounts in the settings, the name is a free label.
    pub(super) fn check_account(
        &self,
        name: &BStr,
        user: &str,
        affiliation: &Affiliation,
    ) -> Result<(), Fault> {
        let (tree, conf) = (&self.allocations().accounts, self.conf());
        let own = || tree.of_user(conf, user, &affiliation.unix_groups);
        match tree.id(name) {
            _ if tree.is_empty() => Ok(()),
            Some(id) if affiliation.is_admin || own().any(|it| it == id) => Ok(()),
            Some(_) => {
                let mut names = Vec::from_iter(
                    own().take(ACCOUNTS_NAMED).map(|id| conf.accounts[id].name.as_str()),
                );
                names.dedup();
                let instead = if names.is_empty() { "none".into() } else { names.join(", ") };
                Err(FaultKind::Denied
                    .because(format!("{user} is not a member of account {name}, but of {instead}")))
            }
            None => {
                let name = printable(name);
                let near =
                    suggestion(&name, conf.accounts.iter().map(|account| account.name.as_str()));
                Err(FaultKind::NotFound.because(format!("there is no account \"{name}\"{near}")))
            }
        }
    }

    /// Refuses a job that could not keep to some limit even if nothing else ran.
    pub(super) fn check_within_limits(&self, user: &str, options: &Options) -> Result<(), Fault> {
        let allocations = self.allocations();
        let Some(shape) = allocations.has_limits().then(|| Shape::of(user, options)) else {
            return Ok(());
        };
        match allocations.lasting_breach(&shape, self.out.now) {
            Some(breach) => {
                Err(invalid!("the job {}", allocations.explain_breach(&shape, &breach).reason.text)
                    .into())
            }
            None => Ok(()),
        }
    }

    /// Refuses a new time limit for running attempts if a budget lacks the hours that it would set aside.
    pub(super) fn check_hours_left(
        &self,
        running: &[AttemptId],
        limit: Duration,
    ) -> Result<(), Fault> {
        let (allocations, mut members) = (self.allocations(), Vec::new());
        let attempts = running.iter().filter_map(|&id| Some((id, self.jobs.attempt(id)?)));
        for (whole, attempt) in attempts {
            for member in &attempt.members {
                let (host, own_limit) =
                    (self.host_id(&member.host)?, limit.saturating_sub(member.late));
                members.push((host, attempt.allocation(whole, member), own_limit));
            }
        }
        let Some(breach) = allocations.breach_by_more_time(members, self.out.now) else {
            return Ok(());
        };
        let shape = Shape { time_limit: Some(limit), ..Shape::default() };
        let why = allocations.explain_breach(&shape, &breach).reason.text;
        Err(FaultKind::Conflict.because(format!("the job {why}")))
    }

    /// Counts the time for which a member has run against the budgets above it and, if a worker has measured
    /// that time, against its user's fair share.
    pub(super) fn charge(
        &mut self,
        shape: &Shape,
        member: &Member,
        ran: Duration,
        was_measured: bool,
    ) {
        let (allocations, conf, now) = (&self.out.allocations, self.cluster.conf(), self.out.now);
        let mut holding = match allocations.host(&member.host) {
            Some(host) => Holding::of_member(shape, &member.grant, &host.offer),
            None => member.grant.resources.clone().into(),
        };
        for account in allocations.accounts_of(shape) {
            self.accounts.spend(&conf.accounts[account], &holding.resources, ran, now);
        }
        if !was_measured {
            return;
        }
        if member.is_first() {
            holding += &Holding::of_job(shape);
        }
        let weight = match self.cluster.follows(Rule::FairShareWeighsAllResources) {
            true => allocations.weight_of(&holding),
            false => member.grant.resources.cpus.into(),
        };
        let account =
            shape.account_in(&allocations.accounts).map(|id| conf.accounts[id].name.as_str());
        self.accounts.charge(&shape.user, (account, weight), ran, now, conf.fair_share.half_life.0);
    }

    /// Publishes every budget anew, since its period or its settings may have changed.
    pub(super) fn renew_budgets(&mut self) {
        let spent = self.accounts.spent(&self.cluster.conf().accounts, self.out.now);
        if !spent.is_empty() {
            self.out.change(Change::Spent(spent));
        }
    }
}
