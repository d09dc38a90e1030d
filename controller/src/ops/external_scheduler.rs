//! The opcodes of an external scheduler.

use xce_model::fault::FaultKind;
use xce_model::identity::Role;
use xce_model::job::Explanation;
use xce_model::limits::{ELEMENTS_PER_DISPATCH, JOBS_PER_LIST, LABEL_BYTES};
use xce_model::scheduler_interface::{Change, Decision};
use xce_model::text::check_name;
use xce_model::{JobId, invalid};
use xce_protocol::codec;
use xce_protocol::message::Reply;

use super::{Action, Context, Handled};
use crate::commit::Proposal;
use crate::shared::Trigger;

/// The limit on one reason, which is enough to quote a label in the text and again in the facts.
const REASON_BYTES: usize = 3 * LABEL_BYTES;

impl Context<'_> {
    pub(super) fn join_as_scheduler(&self, name: String) -> Handled {
        let identity = &self.peer.identity;
        if identity.role != Role::Scheduler {
            return Err(FaultKind::Denied
                .because(format!("the {} role cannot join as a scheduler", identity.role)));
        }
        let name = identity.name.clone().unwrap_or(name);
        check_name("scheduler", &name)?;

        // The feed begins under the state's lock, so that it follows on exactly from the copy.
        let live = self.shared.live.read();
        self.shared.external.attach(self.peer, name)?;
        let copy = live.state.snapshot();
        drop(live);

        let all = copy.all_changes().collect();
        self.shared.external.with(self.peer, |scheduler| scheduler.start_feed(all))?;
        Ok(Action::Reply(Reply::Done))
    }

    pub(super) fn changes(&self, wait: bool) -> Handled {
        // The lock is held throughout, or a page could end in the middle of a batch and claim to be
        // the last.
        let live = self.shared.live.read();
        let (mut changes, more) =
            self.shared.external.with(self.peer, |scheduler| scheduler.take_changes())?;
        if changes.is_empty() && wait {
            return Ok(Action::Park { trigger: Trigger::Anything, seen: live.applied.index });
        }
        for change in &mut changes {
            if let Change::Conf(conf) = change {
                *conf = conf.without_commands().into();
            }
        }
        Ok(Action::Reply(Reply::Changes { changes, more }))
    }

    pub(super) fn dispatch(&self, decisions: Vec<Decision>) -> Handled {
        self.shared.external.with(self.peer, |_| ())?;
        let elements = decisions.iter().map(|decision| match decision {
            Decision::Start { count, .. } | Decision::Prefetch { count, .. } => {
                u64::from(*count).max(1)
            }
            Decision::StartParallel { placements, .. } | Decision::Grow { placements, .. } => {
                placements.len().max(1) as u64
            }
            _ => 1,
        });
        if elements.sum::<u64>() > ELEMENTS_PER_DISPATCH {
            return Err(invalid!(
                "one jobdispatch may place at most {ELEMENTS_PER_DISPATCH} elements"
            )
            .into());
        }
        Ok(Action::Propose(Proposal::Decisions(decisions)))
    }

    pub(super) fn set_reasons(&self, mut reasons: Vec<(JobId, Explanation)>) -> Handled {
        let too_long = |(_, why): &(_, Explanation)| codec::encode(why).len() > REASON_BYTES;
        if reasons.len() > JOBS_PER_LIST || reasons.iter().any(too_long) {
            return Err(invalid!(
                "one request takes {JOBS_PER_LIST} reasons of {REASON_BYTES} bytes each"
            )
            .into());
        }
        reasons.iter().try_for_each(|(_, why)| check_name("reason", &why.reason.code))?;
        let live = self.shared.live.read();
        reasons.retain(|(id, _)| live.state.job(*id).is_some_and(|job| job.ended_at.is_none()));
        self.shared.external.with(self.peer, |scheduler| scheduler.reasons.extend(reasons))?;
        Ok(Action::Reply(Reply::Done))
    }

    pub(super) fn clear_reasons(&self, jobs: &[JobId]) -> Handled {
        self.shared.external.with(self.peer, |scheduler| {
            for job in jobs {
                scheduler.reasons.remove(job);
            }
        })?;
        Ok(Action::Reply(Reply::Done))
    }
}
