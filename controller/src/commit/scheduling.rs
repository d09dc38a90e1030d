//! When a leader asks the scheduler, and what it logs of the answer.

use xce_model::fault::FaultKind;
use xce_model::scheduler_interface::Decision;
use xce_protocol::message::{NewStep, Reply, Report};

use super::{Core, Io, Probe};
use crate::state::{
    Command, ElementPlacement, HostConnection, StartStep, StepProspect, SubmitCommand, lookup,
};

impl<O: Io> Core<O> {
    pub(super) fn submit(&mut self, mut submit: SubmitCommand, caller: Option<O::Caller>) {
        if self.in_flight.is_empty() && !self.io.has_external_scheduler() {
            let early = self.live.write().place_early(&submit, self.clock.wall);
            submit.placements = early.unwrap_or_default();
        }
        if submit.placements.is_empty() {
            self.log(Command::Submit(submit), caller);
        } else {
            self.log_decision(Command::Submit(submit), caller);
        }
    }

    pub(super) fn report(
        &mut self,
        from: HostConnection,
        reports: Vec<Report>,
        caller: Option<O::Caller>,
    ) {
        let mut successor = None;
        if self.may_decide() && !self.io.has_external_scheduler() {
            successor = self.live.write().place_successor(&from.host, &reports, self.clock.wall);
        }
        self.log(Command::Reports { from, reports }, caller);
        if let Some(dispatch) = successor {
            self.log_decision(Command::Dispatch(vec![dispatch]), None);
        }
    }

    pub(super) fn queue_probe(&mut self, probe: Probe, caller: Option<O::Caller>) {
        if let (Some(leader), Some(caller)) = (&mut self.leader, caller) {
            leader.probes.push_back((probe, caller));
        }
    }

    pub(super) fn queue_step(&mut self, request: NewStep, caller: Option<O::Caller>) {
        if let (Some(leader), Some(caller)) = (&mut self.leader, caller) {
            leader.steps.push_back((request, caller));
        }
    }

    pub(super) fn place_steps(&mut self) {
        while self.leader.as_ref().is_some_and(|leader| self.has_applied(leader.last_step))
            && let Some((request, caller)) =
                self.leader.as_mut().and_then(|it| it.steps.pop_front())
        {
            let job = self.live.read().state.job(request.job.job).cloned();
            let job = job.ok_or_else(|| lookup::no_such_job(request.job));
            let answer = match job.and_then(|job| job.step_prospect(&request)) {
                Ok(StepProspect::Fits { attempt, generation, step }) => {
                    let command = Command::StartStep(StartStep { attempt, generation, step });
                    if let (Some(index), Some(leader)) =
                        (self.log(command, Some(caller)), &mut self.leader)
                    {
                        leader.last_step = index;
                    }
                    continue;
                }
                Ok(StepProspect::Repeat(placement)) => Ok(Reply::Step(placement)),
                Ok(StepProspect::Waits) => {
                    Err(FaultKind::Again.because("another task set was quicker"))
                }
                Err(fault) => Err(fault),
            };
            self.io.answer(caller, answer);
        }
    }

    pub(super) fn log_decisions(&mut self, decisions: Vec<Decision>, caller: Option<O::Caller>) {
        let dispatches = self.live.read().state.resolve(decisions);
        self.log_decision(Command::Dispatch(dispatches), caller);
    }

    fn log_decision(&mut self, command: Command, caller: Option<O::Caller>) {
        if let (Some(index), Some(leader)) = (self.log(command, caller), &mut self.leader) {
            leader.last_decision = index;
        }
    }

    /// Only one decision is in flight at a time, so the scheduler always sees what it decided.
    fn may_decide(&self) -> bool {
        self.leader.as_ref().is_some_and(|leader| self.has_applied(leader.last_decision))
    }

    pub(super) fn schedule(&mut self) {
        let (may_decide, is_external) = (self.may_decide(), self.io.has_external_scheduler());
        let Some(leader) = self.leader.as_mut().filter(|_| may_decide) else { return };
        let mut live = self.live.write();
        if std::mem::replace(&mut leader.has_external_scheduler, is_external) != is_external {
            live.scheduler.reconsider();
        }
        let pass = || live.scheduler.pass(self.clock.wall);
        let decisions = if is_external { Vec::new() } else { self.io.time_pass(pass) };
        drop(live);
        if !decisions.is_empty() {
            return self.log_decisions(decisions, None);
        }
        while self.may_decide()
            && let Some((probe, caller)) = self.leader.as_mut().and_then(|t| t.probes.pop_front())
        {
            self.probe(probe, caller, is_external);
        }
    }

    fn probe(
        &mut self,
        Probe { mut submit, dry_run }: Probe,
        caller: O::Caller,
        is_external: bool,
    ) {
        let (mut live, now) = (self.live.write(), self.clock.wall);
        if is_external {
            // A pass that is not carried out shows what this policy would keep for blocked jobs.
            live.scheduler.reconsider();
            live.scheduler.pass(now);
        }
        let probe = live.check_current(self.clock.uptime).and_then(|()| live.probe(&submit, now));
        if is_external {
            live.scheduler.reconsider();
        }
        drop(live);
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
        self.io.answer(caller, answer);
    }
}

/// The hosts of these placements, with a run of one host named once.
fn hosts_of(placements: &[ElementPlacement]) -> Vec<String> {
    let members = placements.iter().flat_map(|placement| &placement.members);
    let mut hosts = Vec::from_iter(members.map(|member| member.host.clone()));
    hosts.dedup();
    hosts
}
