//! When a leader asks the scheduler, and what it logs of the answer.

use xce_model::fault::FaultKind;
use xce_model::schedule::Decision;
use xce_protocol::message::{NewStep, Reply, Report};

use super::{Core, Outside, Probe};
use crate::state::{Command, Connection, ElementPlacement, StartStep, StepProspect, Submit, view};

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
        let successor = (self.may_decide() && !self.outside.is_delegated())
            .then(|| self.world.write().place_successor(&from.host, &reports, self.clock.wall));
        self.log(Command::Reports { from, reports }, caller);
        if let Some(dispatch) = successor.flatten() {
            self.log_decision(Command::Dispatch(vec![dispatch]), None);
        }
    }

    pub(super) fn queue_probe(&mut self, probe: Probe, caller: Option<O::Caller>) {
        if let (Some(tenure), Some(caller)) = (&mut self.tenure, caller) {
            tenure.probes.push_back((probe, caller));
        }
    }

    pub(super) fn queue_step(&mut self, request: NewStep, caller: Option<O::Caller>) {
        if let (Some(tenure), Some(caller)) = (&mut self.tenure, caller) {
            tenure.steps.push_back((request, caller));
        }
    }

    pub(super) fn place_steps(&mut self) {
        while self.tenure.as_ref().is_some_and(|tenure| self.has_applied(tenure.last_step))
            && let Some((request, caller)) =
                self.tenure.as_mut().and_then(|it| it.steps.pop_front())
        {
            let job = self.world.read().state.job(request.job.job).cloned();
            let job = job.ok_or_else(|| view::no_such_job(request.job));
            let answer = match job.and_then(|job| job.step_prospect(&request)) {
                Ok(StepProspect::Fits { attempt, generation, step }) => {
                    let command = Command::StartStep(StartStep { attempt, generation, step });
                    if let (Some(index), Some(tenure)) =
                        (self.log(command, Some(caller)), &mut self.tenure)
                    {
                        tenure.last_step = index;
                    }
                    continue;
                }
                Ok(StepProspect::Repeat(placement)) => Ok(Reply::TaskSet(placement)),
                Ok(StepProspect::Waits) => {
                    Err(FaultKind::Again.because("another task set was quicker"))
                }
                Err(fault) => Err(fault),
            };
            self.outside.answer(caller, answer);
        }
    }

    pub(super) fn log_decisions(&mut self, decisions: Vec<Decision>, caller: Option<O::Caller>) {
        let dispatches = self.world.read().state.resolve(decisions);
        self.log_decision(Command::Dispatch(dispatches), caller);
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
            return self.log_decisions(decisions, None);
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
            Ok(Some(probe)) if dry_run => {
                Ok(Reply::DryRun(probe.map(|placements| hosts_of(&placements))))
            }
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

/// The hosts of these placements, with a run of one host named once.
fn hosts_of(placements: &[ElementPlacement]) -> Vec<String> {
    let members = placements.iter().flat_map(|placement| &placement.members);
    let mut hosts = Vec::from_iter(members.map(|member| member.host.clone()));
    hosts.dedup();
    hosts
}
