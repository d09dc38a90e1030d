//! When a leader asks the scheduler, and what it logs of the answer.

use xce_model::fault::FaultKind;
use xce_protocol::message::{Reply, Report};

use super::{Core, Outside, Probe};
use crate::state::{Command, Connection, Submit};

impl<O: Outside> Core<O> {
    pub(super) fn submit(&mut self, mut submit: Submit, caller: Option<O::Caller>) {
        if self.in_flight.is_empty() && !self.outside.is_delegated() {
            let early = self.world.write().place_early(&submit, self.clock.wall);
            submit.placements = early.unwrap_or_default();
        }
        match submit.placements.is_empty() {
            true => drop(self.log(Command::Submit(submit), caller)),
            false => self.log_decision(Command::Submit(submit), caller),
        }
    }

    pub(super) fn report(
        &mut self,
        from: Connection,
        reports: Vec<Report>,
        caller: Option<O::Caller>,
    ) {
        let heir = (self.may_decide() && !self.outside.is_delegated())
            .then(|| self.world.write().place_heir(&from.host, &reports, self.clock.wall));
        self.log(Command::Reports { from, reports }, caller);
        if let Some(decision) = heir.flatten() {
            self.log_decision(Command::Decide(vec![decision]), None);
        }
    }

    pub(super) fn queue_probe(&mut self, probe: Probe, caller: Option<O::Caller>) {
        if let (Some(tenure), Some(caller)) = (&mut self.tenure, caller) {
            tenure.probes.push_back((probe, caller));
        }
    }

    fn log_decision(&mut self, command: Command, caller: Option<O::Caller>) {
        if let (Some(index), Some(tenure)) = (self.log(command, caller), &mut self.tenure) {
            tenure.last_decision = index;
        }
    }

    /// Only one decision is in flight at a time, so the scheduler always sees what it decided.
    fn may_decide(&self) -> bool {
        self.tenure.as_ref().is_some_and(|tenure| self.has_applied(tenure.last_decision))
    }

    pub(super) fn schedule(&mut self) {
        let (may_decide, delegated) = (self.may_decide(), self.outside.is_delegated());
        let Some(tenure) = self.tenure.as_mut().filter(|_| may_decide) else { return };
        let mut world = self.world.write();
        if std::mem::replace(&mut tenure.is_delegated, delegated) != delegated {
            world.scheduler.reconsider();
        }
        let pass = || world.scheduler.pass(self.clock.wall);
        let decisions = if delegated { Vec::new() } else { self.outside.time_pass(pass) };
        drop(world);
        if !decisions.is_empty() {
            return self.log_decision(Command::Decide(decisions), None);
        }
        while self.may_decide()
            && let Some((probe, caller)) = self.tenure.as_mut().and_then(|t| t.probes.pop_front())
        {
            self.probe(probe, caller, delegated);
        }
    }

    fn probe(&mut self, Probe { mut submit, dry_run }: Probe, caller: O::Caller, delegated: bool) {
        let (mut world, now) = (self.world.write(), self.clock.wall);
        if delegated {
            // A pass that is not carried out shows what this policy would keep for blocked jobs.
            world.scheduler.reconsider();
            world.scheduler.pass(now);
        }
        let probe = world.check_current(self.clock.uptime).and_then(|()| world.probe(&submit, now));
        delegated.then(|| world.scheduler.reconsider());
        drop(world);
        let answer = match probe {
            Err(fault) => Err(fault),
            Ok(None) if dry_run => {
                Err(FaultKind::Conflict.because("that key has already made this job"))
            }
            Ok(Some(probe)) if dry_run => Ok(Reply::DryRun(
                probe.map(|hosts| hosts.into_iter().map(|(host, _)| host).collect()),
            )),
            Ok(Some(Err(why))) => Err(FaultKind::CannotStart
                .because(format!("the job cannot start now: it {}", why.reason.text))),
            Ok(placed) => {
                submit.placements = placed.and_then(Result::ok).unwrap_or_default();
                return self.log_decision(Command::Submit(submit), Some(caller));
            }
        };
        self.outside.answer(caller, answer);
    }
}
