//! When a leader asks the scheduler, and what it logs of the answer.

use xce_model::fault::FaultKind;
use xce_model::scheduler_interface::Decision;
use xce_protocol::message::{NewStep, Reply};

use super::leadership::LeaderState;
use super::{Core, Io, PassOutcome, Probe};
use crate::state::{
    Command, Dispatch, ElementPlacement, StartStep, StepProspect, SubmitCommand, lookup,
};

/// Every other request waits while an entry is applied, so one entry places about this many elements at most.
const ELEMENTS_PER_ENTRY: u32 = 500;

impl<O: Io> Core<O> {
    pub(super) fn submit(
        &mut self,
        mut submit: SubmitCommand,
        encoded: Option<Vec<u8>>,
        caller: Option<O::Caller>,
    ) {
        if self.in_flight.is_empty() && self.may_place_early() {
            let early = self.live.read().place_early(&submit, self.clock.wall);
            submit.placements = early.unwrap_or_default();
        }
        if submit.placements.is_empty() {
            self.log_encoded(Command::Submit(submit), encoded, caller);
        } else {
            self.log_decision(Command::Submit(submit), caller);
        }
    }

    /// The start of the one job that waits for an end which this command reports.
    pub(super) fn place_successor(&self, command: &Command) -> Option<Dispatch> {
        match command {
            Command::Reports { from, reports } if self.may_place_early() => {
                self.live.read().place_successor(&from.host, reports, self.clock.wall)
            }
            _ => None,
        }
    }

    fn may_place_early(&self) -> bool {
        self.may_decide() && !self.io.has_external_scheduler()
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

    pub(super) fn log_decision(&mut self, command: Command, caller: Option<O::Caller>) {
        if let (Some(index), Some(leader)) = (self.log(command, caller), &mut self.leader) {
            leader.last_decision = index;
        }
    }

    /// Only one pass or decision is under way at a time, so the scheduler always sees what it decided.
    fn may_decide(&self) -> bool {
        let has_caught_up =
            |it: &LeaderState<_>| it.decisions.is_empty() && self.has_applied(it.last_decision);
        self.passing_in.is_none() && self.leader.as_ref().is_some_and(has_caught_up)
    }

    /// Changes must not pile up while no pass takes them.
    pub(super) fn feed_idle_scheduler(&self) {
        let is_open = self.leader.as_ref().is_some_and(|leader| self.is_open_in(leader.term));
        if !is_open || self.io.has_external_scheduler() {
            let scheduler = self.live.read().scheduler.clone();
            scheduler.feed_if_free();
        }
    }

    pub(super) fn handle_passed(&mut self, outcome: PassOutcome) {
        let is_wanted = self.passing_in.take().is_some_and(|term| self.is_open_in(term));
        if is_wanted && !self.io.has_external_scheduler() {
            self.take_outcome(outcome);
        } else {
            self.live.read().scheduler.reconsider();
        }
    }

    fn take_outcome(&mut self, PassOutcome { decisions, wakeup }: PassOutcome) {
        if let Some(leader) = &mut self.leader {
            (leader.decisions, leader.next_pass) = (decisions.into(), wakeup);
        }
        self.log_next_decisions();
    }

    /// Logs the next part of a pass's decisions, once the part before has been applied.
    fn log_next_decisions(&mut self) {
        let is_ready = self.leader.as_ref().is_some_and(|it| self.has_applied(it.last_decision));
        let Some(leader) = self.leader.as_mut().filter(|_| is_ready) else { return };
        let (mut part, mut elements) = (Vec::new(), 0);
        while elements < ELEMENTS_PER_ENTRY
            && let Some(decision) = leader.decisions.pop_front()
        {
            elements += match decision {
                Decision::Start { count, .. } | Decision::Prefetch { count, .. } => count,
                _ => 1,
            };
            part.push(decision);
        }
        if !part.is_empty() {
            self.log_decisions(part, None);
        }
    }

    pub(super) fn schedule(&mut self) {
        self.log_next_decisions();
        let (may_decide, is_external) = (self.may_decide(), self.io.has_external_scheduler());
        let Some(leader) = self.leader.as_mut().filter(|_| may_decide) else { return };
        let (scheduler, now) = (self.live.read().scheduler.clone(), self.clock.wall);
        if std::mem::replace(&mut leader.has_external_scheduler, is_external) != is_external {
            scheduler.reconsider();
        }
        let is_due = leader.next_pass.is_some_and(|time| time <= now);
        if !is_external && (is_due || scheduler.wants_pass()) {
            // A probe must follow a pass at once, or it could overtake a job that came in between.
            let outcome = match leader.probes.is_empty() {
                true => self.io.pass(&scheduler, now),
                false => Some(scheduler.pass(now)),
            };
            match outcome {
                Some(outcome) => self.take_outcome(outcome),
                None => self.passing_in = Some(leader.term),
            }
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
        let (live, now) = (self.live.read(), self.clock.wall);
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
