//! What workers report. A report can come twice, or for an attempt that was given up: then it
//! changes nothing.

use xce_model::event::EventKind;
use xce_model::fault::Fault;
use xce_model::job::{Ending, Outcome};
use xce_model::{AttemptId, BString, Timestamp};
use xce_protocol::message::Report;

use super::view::clip;
use super::{Connection, Phase, Presence, State, Status};

/// An array's row lists no more hosts than this.
const HOSTS_LISTED: usize = 16;

impl State {
    pub(super) fn take_reports(
        &mut self,
        from: &Connection,
        reports: Vec<Report>,
    ) -> Result<(), Fault> {
        self.current(from)?;
        let host = from.host.as_str();
        let text = |cause: BString| clip(&cause.to_string());
        for report in reports {
            match report {
                Report::Started { attempt, at } if self.is_on(attempt, host) => {
                    self.started(attempt, at)
                }
                Report::Ended { attempt, mut outcome } => {
                    let calls = outcome.calls.as_mut().map(|it| std::mem::take(&mut it.followers));
                    let peak_mem = outcome.peak_mem;
                    if self.is_on(attempt, host) {
                        self.ended(attempt, host, outcome);
                    }
                    if let Some(calls) = calls {
                        self.take_calls(attempt.job, host, calls, peak_mem);
                    }
                }
                Report::Returned { job, indexes } => {
                    let backlog = self.stored.hosts[host].backlog.values().copied();
                    let returned = backlog.filter(|id| id.job == job && indexes.contains(id.index));
                    returned.collect::<Vec<_>>().into_iter().for_each(|id| self.take_back(id));
                }
                Report::Suspended { attempt } if self.is_on(attempt, host) => {
                    self.show_as(attempt, Status::Running, Status::Suspended);
                }
                Report::Resumed { attempt } if self.is_on(attempt, host) => {
                    self.show_as(attempt, Status::Suspended, Status::Running);
                }
                Report::Fault { cause } => self.close_for(host, text(cause)),
                Report::Health { failure } => {
                    self.edit_host(host, |host| host.unhealthy = failure.map(text));
                }
                Report::Draining => self.drain(host, None, true),
                Report::Leaving => self.leave(host),
                Report::Started { .. } | Report::Suspended { .. } | Report::Resumed { .. } => {}
            }
        }
        Ok(())
    }

    pub(super) fn ended(&mut self, id: AttemptId, host: &str, outcome: Outcome) {
        if let Ending::HostFault(cause) = &outcome.ending {
            self.close_for(host, clip(cause));
        }
        // A restarted worker knows the result, but has not kept the report of the start.
        if outcome.exit.is_some() {
            self.started(id, outcome.ended_at - outcome.run_time);
        }
        self.conclude(id, outcome);
    }

    fn is_on(&self, id: AttemptId, host: &str) -> bool {
        self.attempt(id).is_some_and(|attempt| attempt.host == host && attempt.gang.is_none())
    }

    fn started(&mut self, id: AttemptId, at: Timestamp) {
        let Some(attempt) = self.attempt(id).filter(|attempt| attempt.phase != Phase::Started)
        else {
            return;
        };
        // The worker's clock is believed only as far as ours agrees.
        let (host, at) = (attempt.host.clone(), at.clamp(attempt.since, self.stored.now));
        if attempt.is_ahead() {
            self.occupy(id);
            if self.stored.jobs[&id.job].is_frozen() {
                self.pause(id, false);
            }
        }
        self.edit_attempt(id, |attempt| (attempt.phase, attempt.since) = (Phase::Started, at));
        if id.is_member() {
            return self.started(id.whole(), at);
        }
        let job = self.edit(id.job);
        let (reference, is_array) = (job.reference(id.index), job.results.is_array());
        let progress = job.progress_mut();
        if !is_array {
            (progress.first_started_at, progress.hosts) = (None, Vec::new());
        }
        progress.first_started_at.get_or_insert(at);
        if progress.hosts.len() < HOSTS_LISTED && !progress.hosts.contains(&host) {
            progress.hosts.push(host.clone());
        }
        self.note_hosts(id);
        self.event(EventKind::Started { job: reference, attempt: id.number, host });
    }

    pub(super) fn show_as(&mut self, id: AttemptId, from: Status, to: Status) {
        let job = self.edit(id.job);
        if job.results.status(id.index) == Some(from) {
            job.results.set_one(id.index, to);
            let job = job.reference(id.index);
            let suspended = to == Status::Suspended;
            self.event(if suspended {
                EventKind::Suspended { job }
            } else {
                EventKind::Resumed { job }
            });
        }
    }

    /// The first cause is kept, as later ones tend to follow from it.
    fn close_for(&mut self, name: &str, cause: String) {
        self.edit_host(name, |host| host.closed = host.closed.take().or(Some(cause)));
    }

    /// A leaving worker holds nothing, so whatever is still ours was on its way there.
    fn leave(&mut self, name: &str) {
        for id in self.attempts_on(name) {
            self.resolve_unknown(id, false);
        }
        self.edit_host(name, |host| (host.presence, host.draining) = (Presence::Gone, None));
    }
}
