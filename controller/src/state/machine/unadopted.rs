//! Members whose workers cannot command their shepherds, because another release started them.
//!
//! Such a worker can only signal the member's processes. It is told what it needs to stand in for
//! the shepherd, and the verbs for which signals are not enough are refused.

use std::collections::BTreeSet;

use xce_model::AttemptId;
use xce_model::fault::{Fault, FaultKind};
use xce_protocol::message::{JobVerb, Order, Supervision};

use super::State;
use super::control::ElementSelection;

impl State {
    /// Records which of the host's members its worker has not adopted.
    pub(super) fn mark_unadopted(&mut self, host: &str, unadopted: BTreeSet<AttemptId>) {
        for id in self.members_on(host) {
            let is_unadopted = unadopted.contains(&id);
            if self.jobs.member(id).is_some_and(|(_, member)| member.is_unadopted != is_unadopted)
                && let Some(member) = self.jobs.edit_attempt(id).member_mut(id.member)
            {
                member.is_unadopted = is_unadopted;
                self.settle_attempt(id.whole());
            }
        }
    }

    /// Tells an unadopted member's worker how to stand in for the shepherd.
    pub(super) fn order_supervision(&mut self, id: AttemptId) {
        let unadopted = self.jobs.member(id).filter(|(_, member)| member.is_unadopted);
        let Some((attempt, member)) = unadopted else { return };
        let options = &self.jobs[id.job].spec.options;
        let runs_command = attempt.elastic().is_some() || member.is_first();
        let elapsed = attempt.elapsed(self.out.now);
        let supervision = Supervision {
            is_flow_step: runs_command && options.files().is_some(),
            checkpoint_signal: options.checkpoint_signal().filter(|_| runs_command),
            checkpoint_before: options.checkpoint_before(),
            checkpoint_every: options.checkpoint_every(),
            needs_timers: attempt.pause.is_none() && !member.paused_for.is_zero(),
            time_left: attempt.shape.time_limit.map(|limit| limit.saturating_sub(elapsed)),
        };
        self.out.order(&member.host, Order::Supervise { attempt: id, supervision });
    }

    /// Refuses a verb that only a shepherd could carry out, if it concerns an unadopted member.
    pub(super) fn check_unadopted(
        &self,
        selection: &ElementSelection,
        verb: &JobVerb,
    ) -> Result<(), Fault> {
        let consequence = match verb {
            JobVerb::Update(options) if options.time().is_some() => "its time limit cannot change",
            JobVerb::Suspend => "its time limit would run on while it was suspended",
            JobVerb::Resize(_) => "its members cannot be told of a new size",
            JobVerb::SignalTasks(_) | JobVerb::SignalStep { .. } => {
                "its tasks cannot be signalled apart from its command"
            }
            _ => return Ok(()),
        };
        let affected = self.selected_attempts(selection, |attempt| {
            let would_run_on = attempt.pause.is_none() && attempt.shape.time_limit.is_some();
            attempt.has_unadopted_member() && (*verb != JobVerb::Suspend || would_run_on)
        });
        if affected.is_empty() {
            return Ok(());
        }
        Err(FaultKind::Conflict.because(format!(
            "another release of XCE started job {}, so {consequence}",
            selection.target
        )))
    }
}
