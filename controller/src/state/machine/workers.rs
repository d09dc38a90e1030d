//! What happens to the attempts on a host when its worker joins, reports, drains or is lost.
//!
//! A report that comes twice, or for an attempt that was given up, changes nothing.

use std::collections::BTreeSet;

use xce_model::event::EventKind;
use xce_model::fault::Fault;
use xce_model::job::{Ending, Outcome, StopCause};
use xce_model::text::clip;
use xce_model::{AttemptId, Timestamp};
use xce_protocol::message::{Action, HostVerb, Order, Report, WorkerJoin};

use super::State;
use crate::state::cluster::Rule;
use crate::state::hosts::HostConnection;
use crate::state::jobs::{MemberPhase, Pause, Status};

impl State {
    pub(super) fn join(&mut self, join: WorkerJoin) -> Result<HostConnection, Fault> {
        let name = &join.name;
        let known = self.hosts.get(name);
        if let Some(known) = known {
            known.check_duplicate_worker(&join)?;
        }
        let has_lost_its_journal = known.is_some_and(|it| it.incarnation != join.incarnation);
        let was_declared_down = known.is_some_and(|it| it.is_down);
        let conf = self.conf().clone();
        self.cluster.provisions.admit(&join, &conf, self.out.now)?;
        if has_lost_its_journal || was_declared_down {
            self.give_up_members(name);
        }
        if has_lost_its_journal {
            self.keep_drained_host_out(name);
        }
        let number = self.hosts.connect(&join, &mut self.out);
        self.mark_unadopted(name, join.unadopted.into_iter().collect());
        self.reconcile(name, join.attempts.into_iter().collect());
        if join.draining {
            self.drain(name, None, true);
        } else if self.hosts.named(name)?.draining.is_some() {
            self.out.order(name, Order::Drain(true));
        }
        self.stop_stranded_lenders(name);
        self.resize_oldest_waiting();
        Ok(HostConnection { host: join.name, number })
    }

    fn keep_drained_host_out(&mut self, name: &str) {
        if self.cluster.follows(Rule::DrainOutlastsTheWorker) {
            self.hosts.close_if_drained(name);
        }
    }

    /// Reconciles the worker's list of attempts with the controller's, because either side may have
    /// missed messages.
    fn reconcile(&mut self, name: &str, mut held: BTreeSet<AttemptId>) {
        let (mut known, mut unknown) = (Vec::new(), Vec::new());
        for id in self.members_on(name) {
            if held.remove(&id) {
                known.push(id);
            } else {
                unknown.push(id);
            }
        }
        for id in held {
            self.out.act(name, id, Action::Stop(StopCause::Superseded));
        }
        for id in known {
            self.repeat_orders(id);
            self.repeat_stall_orders(id);
        }
        for id in unknown {
            self.resolve_unknown(id, true);
        }
        if self.hosts.get(name).is_some_and(|host| host.is_revoked) {
            self.out.order(name, Order::RevokePrefetch);
        }
    }

    /// Deals with a member of which its worker has no record.
    fn resolve_unknown(&mut self, id: AttemptId, may_resend: bool) {
        let Some((_, member)) = self.jobs.member(id) else { return };
        match member.phase {
            MemberPhase::Prefetched(_) => self.take_back(id),
            MemberPhase::Assigned if may_resend && member.stop_cause.is_none() => {
                self.repeat_orders(id)
            }
            MemberPhase::Assigned => {
                self.end_member(id, Outcome::bare(Ending::NotStarted, self.out.now))
            }
            MemberPhase::Started => {
                self.end_member(id, Outcome::bare(Ending::HostLost, self.out.now))
            }
        }
    }

    /// Drains a host. Elastic jobs leave it. Other jobs checkpoint and move if they asked to, and
    /// otherwise run to their end.
    pub(super) fn drain(&mut self, name: &str, reason: Option<String>, by_itself: bool) {
        self.hosts.drain(name, reason, by_itself, &mut self.out);
        for id in self.members_on(name) {
            let Some((attempt, member)) = self.jobs.member(id) else { continue };
            if member.stop_cause.is_some() || attempt.intent.is_some() || attempt.is_ending() {
                continue;
            }
            let asked_to_move = self.jobs[id.job].spec.options.checkpoint_before().is_some();
            let requeueable = attempt.shape.requeueable;
            match attempt.elastic() {
                Some(gang) if self.is_spare(id) || (requeueable && !gang.is_finishing) => {
                    self.dismiss(id.whole(), &[id.member], StopCause::Drained);
                }
                None if asked_to_move && requeueable => self.stop(id.whole(), StopCause::Drained),
                _ => {}
            }
        }
    }

    pub(super) fn apply_host_verb(
        &mut self,
        names: &[String],
        verb: &HostVerb,
    ) -> Result<(), Fault> {
        for name in names {
            self.hosts.check_verb(name, verb)?;
        }
        for name in names {
            match verb {
                HostVerb::Open => self.hosts.open(name, &mut self.out),
                HostVerb::Close { reason } => {
                    self.hosts.close(name, reason.clone().unwrap_or_default(), &mut self.out);
                }
                HostVerb::Drain { reason } => {
                    self.drain(name, reason.clone(), false);
                    self.out.order(name, Order::Drain(true));
                }
                HostVerb::Label(labels) => self.hosts.set_labels(name, labels, &mut self.out),
                HostVerb::Down { reason } => self.declare_down(name, reason.clone()),
                HostVerb::Remove => self.remove_host(name),
            }
        }
        Ok(())
    }

    pub(super) fn remove_host(&mut self, name: &str) {
        self.give_up_members(name);
        self.hosts.remove(name, &mut self.out);
    }

    pub(super) fn take_reports(
        &mut self,
        from: &HostConnection,
        reports: Vec<Report>,
    ) -> Result<(), Fault> {
        self.hosts.current(from)?;
        for report in reports {
            self.take_report(&from.host, report);
        }
        Ok(())
    }

    fn take_report(&mut self, host: &str, report: Report) {
        let is_here = |id| self.jobs.member(id).is_some_and(|(_, member)| member.host == host);
        match report {
            Report::Started { attempt, at } if is_here(attempt) => self.started(attempt, at),
            Report::Ended { attempt, mut outcome } => {
                let calls = outcome.calls.as_mut().map(|it| std::mem::take(&mut it.followers));
                let peak_mem = outcome.peak_mem;
                self.hosts.forget_stray(host, attempt);
                if is_here(attempt) {
                    self.ended(attempt, host, outcome);
                }
                if let Some(calls) = calls {
                    self.take_calls(attempt.job, host, calls, peak_mem);
                }
            }
            Report::Returned { job, indexes } => {
                let queue = self.hosts.get(host).into_iter().flat_map(|it| it.prefetched.values());
                let returned = queue.filter(|id| id.job == job && indexes.contains(id.index));
                for id in Vec::from_iter(returned.copied()) {
                    self.take_back(id);
                }
            }
            Report::Suspended { attempt } if is_here(attempt) => {
                self.show_as(attempt, Status::Running, Status::Suspended);
            }
            Report::Resumed { attempt } if is_here(attempt) => {
                self.show_as(attempt, Status::Suspended, Status::Running);
            }
            Report::Offloaded { attempt, result } if is_here(attempt) => {
                self.offloaded(attempt, result)
            }
            Report::Quiet { attempt, is_quiet } if is_here(attempt) => {
                self.set_quiet(attempt, is_quiet)
            }
            Report::Inspected { attempt, idle_ranks } if is_here(attempt) => {
                self.take_inspection(attempt, idle_ranks)
            }
            Report::Started { .. }
            | Report::Quiet { .. }
            | Report::Inspected { .. }
            | Report::Suspended { .. }
            | Report::Resumed { .. }
            | Report::Offloaded { .. } => {}
            Report::Fault { cause } => {
                self.hosts.close_for_fault(host, &cause.to_string(), &mut self.out);
            }
            Report::Health { failure } => {
                let failure = failure.map(|cause| clip(&cause.to_string()));
                self.hosts.set_health(host, failure, &mut self.out);
            }
            Report::Draining => self.drain(host, None, true),
            Report::Leaving => {
                // A leaving worker holds nothing, so any member still recorded here never reached
                // it.
                for id in self.members_on(host) {
                    self.resolve_unknown(id, false);
                }
                self.keep_drained_host_out(host);
                self.hosts.leave(host, &mut self.out);
            }
        }
    }

    pub(super) fn ended(&mut self, id: AttemptId, host: &str, outcome: Outcome) {
        if let Ending::HostFault(cause) = &outcome.ending {
            self.hosts.close_for_fault(host, cause, &mut self.out);
        }
        // A restarted worker knows the result, but has not kept the report of the start.
        if outcome.exit.is_some() {
            self.started(id, outcome.ended_at - outcome.run_time);
        }
        self.end_member(id, outcome);
    }

    fn started(&mut self, id: AttemptId, at: Timestamp) {
        let Some((attempt, member)) = self.jobs.member(id) else { return };
        if member.phase == MemberPhase::Started {
            return;
        }
        // The worker's clock may be wrong, so its time is clamped to what the controller knows.
        let at = at.max(member.since).min(self.out.now);
        if attempt.is_prefetched() {
            self.promote_prefetched(id);
            if self.jobs[id.job].is_frozen() {
                self.pause(id, Pause::suspension(self.out.now, self.suspension_left(id)));
            }
        }
        let attempt = self.jobs.edit_attempt(id);
        if let Some(member) = attempt.member_mut(id.member) {
            (member.phase, member.since) = (MemberPhase::Started, at);
        }
        let is_first = !std::mem::replace(&mut attempt.has_started, true);
        if is_first {
            attempt.since = at;
            let (host, job) = (attempt.host.clone(), self.jobs.edit(id.job));
            job.note_start(id.index, &host, at);
            let job = job.reference(id.index);
            self.out.event(EventKind::Started { job, attempt: id.number, host });
        }
        self.publish_member(id);
    }

    /// Moves an element between running and suspended, once the processes have really stopped or
    /// continued.
    pub(super) fn show_as(&mut self, id: AttemptId, from: Status, to: Status) {
        let job = self.jobs.edit(id.job);
        if job.results.status(id.index) == Some(from) {
            job.results.set_one(id.index, to);
            let job = job.reference(id.index);
            self.out.event(match to {
                Status::Suspended => EventKind::Suspended { job },
                _ => EventKind::Resumed { job },
            });
        }
    }
}
