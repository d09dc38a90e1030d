//! Running a job again soon after a fault, on the hosts that it still has.

use std::time::Duration;

use xce_model::cluster::Timing;
use xce_model::job::{JobOption, Layout, Options, Outcome, StopCause};
use xce_model::scheduler_interface::Change;
use xce_model::{AttemptId, Timestamp};

use super::State;
use crate::state::cluster::Rule;
use crate::state::jobs::Attempt;

/// A job that takes checkpoints and reports none is presumed to have taken one after this long.
const PRESUMED_CHECKPOINT: Duration = Duration::from_secs(3600);

impl State {
    /// Gives a short wait for a silent host to a parallel job that loses little by a restart. A site
    /// that never gives a host up wants no such default.
    pub(super) fn default_to_quick_restart(&self, options: &mut Options) {
        let Ok(Some(layout)) = Layout::of(options) else { return };
        let wait = self.conf().timing.lost_after();
        if (layout.is_elastic() || options.takes_checkpoints())
            && options.is_requeueable()
            && options.host_lost_after().is_none()
            && Timing::QUICK_RESTART < wait
            && wait < Timing::NEVER
            && self.cluster.follows(Rule::RestartsAreQuick)
        {
            options.set(JobOption::HostLostAfter(Timing::QUICK_RESTART));
        }
    }

    /// Stops the members that are left of a job that is not elastic.
    pub(super) fn stop_remaining_members(&mut self, whole: AttemptId) {
        let Some(attempt) = self.jobs.attempt(whole) else { return };
        let rule = Rule::RestartsAreQuick;
        let knows_the_cause =
            |host| self.hosts.get(host).is_some_and(|it| it.offer.level >= rule.level());
        let has_failed = attempt.has_failed()
            && self.cluster.follows(rule)
            && attempt.members.iter().all(|member| knows_the_cause(&member.host));
        self.stop_members(
            whole,
            if has_failed { StopCause::JobFailed } else { StopCause::JobOver },
        );
    }

    /// An elastic job goes on without a member, so only another job is interrupted by one's fault.
    pub(super) fn note_interruption(&mut self, id: AttemptId, at: Timestamp) {
        let attempt = self.jobs.edit_attempt(id);
        if attempt.elastic().is_none() && self.cluster.follows(Rule::GoodputIsCounted) {
            attempt.note_interruption(at);
        }
    }

    pub(super) fn publish_restart_claim(&mut self, whole: AttemptId) {
        let claim = self.jobs.attempt(whole).and_then(Attempt::restart_claim);
        self.out.change(Change::Restarting { attempt: whole, claim });
    }

    /// Lets the element's next attempt go first, if a host or a stall has ended this one.
    pub(super) fn keep_place(&mut self, id: AttemptId, attempt: &Attempt, outcome: &Outcome) {
        let wants_to = attempt.gang.is_some() || attempt.shape.host_lost_after.is_some();
        if attempt.stop_cause() == Some(StopCause::Stalled) {
            self.keep_place_after_stall(id, attempt);
        } else if wants_to
            && outcome.ending.is_host_failure()
            && attempt.intent.is_none()
            && self.cluster.follows(Rule::RestartsAreQuick)
        {
            let mut hosts = attempt.roster_hosts();
            hosts.retain(|host| *host != attempt.host);
            self.jobs.edit(id.job).set_former_hosts(id.index, Some(hosts));
        }
    }

    /// A job can stall at will, and must not get round its time limit by that.
    fn keep_place_after_stall(&mut self, id: AttemptId, attempt: &Attempt) {
        let (job, now) = (self.jobs.edit(id.job), self.out.now);
        let ran = &mut job.progress_mut().notes.entry(id.index).or_default().run_before_stalls;
        *ran += attempt.elapsed(now);
        match attempt.shape.time_limit {
            Some(limit) if *ran >= limit => *ran = Duration::ZERO,
            _ => job.set_former_hosts(id.index, Some(attempt.roster_hosts())),
        }
    }

    /// The bound on infrastructure failures is for jobs that get nowhere. A long job that goes on
    /// from its checkpoints must outlive any number of hosts.
    pub(super) fn forgive_failures_after_progress(&mut self, id: AttemptId, attempt: &Attempt) {
        let job = &self.jobs[id.job];
        let Some(notes) = job.notes(id.index).filter(|it| it.infrastructure_failures > 0) else {
            return;
        };
        let has_progressed = match notes.checkpoints {
            Some(taken) => taken.last_at >= attempt.since,
            None => {
                job.spec.options.takes_checkpoints()
                    && attempt.stall.is_none()
                    && attempt.elapsed(self.out.now) >= PRESUMED_CHECKPOINT
            }
        };
        if has_progressed && self.cluster.follows(Rule::RestartsAreQuick) {
            let notes = self.jobs.edit(id.job).progress_mut().notes.entry(id.index);
            notes.or_default().infrastructure_failures = 0;
        }
    }
}
