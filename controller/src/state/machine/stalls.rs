//! Jobs that show no progress. Each shepherd judges only its own member, so a job has stalled once
//! all of its members are quiet. None is stopped before all have been inspected, since the end of
//! one rank changes what the others are doing.

use xce_model::AttemptId;
use xce_model::event::EventKind;
use xce_model::job::StopCause;
use xce_protocol::message::Action;

use super::State;
use crate::state::jobs::Stall;

impl State {
    pub(super) fn set_quiet(&mut self, id: AttemptId, is_quiet: bool) {
        if let Some(member) = self.jobs.edit_attempt(id).member_mut(id.member) {
            member.is_quiet = is_quiet;
        }
        self.follow_stall(id.whole());
    }

    pub(super) fn take_inspection(&mut self, id: AttemptId, idle_ranks: Vec<u32>) {
        if let Some(stall) = &mut self.jobs.edit_attempt(id).stall
            && stall.uninspected.remove(&id.member)
        {
            stall.idle_ranks.extend(idle_ranks);
        }
        self.follow_stall(id.whole());
    }

    /// A worker that has been away may have missed the order to inspect, or a sign of progress.
    pub(super) fn repeat_stall_orders(&mut self, id: AttemptId) {
        let Some((attempt, member)) = self.jobs.member(id) else { return };
        if attempt.stall.as_ref().is_some_and(|it| it.uninspected.contains(&id.member)) {
            self.out.act(&member.host, id, Action::Inspect);
        }
        if member.is_quiet {
            self.set_quiet(id, false);
        }
    }

    /// Begins the inspection if every member is quiet, and stops the attempt once that is over.
    pub(super) fn follow_stall(&mut self, whole: AttemptId) {
        let Some(attempt) = self.jobs.attempt(whole) else { return };
        if attempt.is_ending() || attempt.members.is_empty() {
            return;
        }
        if let Some(stall) = &attempt.stall {
            let may_answer = |&id: &u32| attempt.member(id).is_some_and(|it| !it.is_unadopted);
            if !stall.uninspected.iter().any(may_answer) {
                self.stop(whole, StopCause::Stalled);
            }
        } else if attempt.members.iter().all(|member| member.is_quiet)
            && attempt.pause.is_none()
            && let Some(after) = self.jobs[whole.job].spec.options.stall_after()
        {
            let uninspected = attempt.members.iter().map(|member| member.id).collect();
            let stall = Stall { after, uninspected, idle_ranks: Default::default() };
            self.jobs.edit_attempt(whole).stall = Some(Box::new(stall));
            self.jobs.edit_attempt(whole).note_interruption(self.out.now - after);
            self.out.event(EventKind::Stalled { job: self.jobs[whole.job].reference(whole.index) });
            self.tell(whole, Action::Inspect);
        }
    }
}
