//! Asking members to leave: for the job's owner, for more urgent work, or for a drain.

use xce_model::AttemptId;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{Ending, JobOption, Outcome, StopCause};
use xce_protocol::message::Resize;

use crate::state::control::Selection;
use crate::state::dispatch::stale;
use crate::state::{Attempt, Presence, State};

/// Refuses a request that was made for another generation than the present one.
pub fn check_generation(
    job: impl std::fmt::Display,
    present: u32,
    given: Option<u32>,
) -> Result<(), Fault> {
    match given.filter(|&given| given != present) {
        Some(given) => Err(stale(format!("job {job} is in generation {present}, not {given}"))),
        None => Ok(()),
    }
}

impl State {
    pub(in crate::state) fn resize(
        &mut self,
        selection: &Selection,
        resize: &Resize,
    ) -> Result<u64, Fault> {
        let (target, job) = (selection.target, &self.stored.jobs[&selection.target.job]);
        let refuse = |why: String| Err(FaultKind::Conflict.because(format!("job {target} {why}")));
        let Some((min, max)) = job.shape(0).layout.and_then(|layout| layout.range()) else {
            return refuse("is not elastic; that takes --nodes or --tasks MIN:MAX".into());
        };
        if job.results.is_array() && target.index.is_none() {
            return refuse(format!("is an array; name one element, as in {target}_1"));
        }
        let running = self.selected_attempts(selection, |attempt| !attempt.is_ending());
        let Some((whole, gang)) = running.first().and_then(|&id| Some((id, self.gang(id)?))) else {
            return Ok(0);
        };
        check_generation(target, gang.roster.generation, resize.generation)?;

        let mut staying: Vec<_> = gang.staying().map(|(id, _)| id).collect();
        if let Some(rank) = resize.remove.iter().find(|&&rank| rank as usize >= staying.len()) {
            return refuse(format!("has no rank {rank}"));
        }
        let mut ranks = 0..;
        let is_named = |_: &mut u32| ranks.next().is_some_and(|rank| resize.remove.contains(&rank));
        let mut leavers: Vec<_> = staying.extract_if(.., is_named).collect();
        let size = resize.size.unwrap_or(staying.len() as u32);
        if size == 0
            && gang.is_finishing
            && job.spec.options.has(JobOption::KeepOpen)
            && leavers.is_empty()
        {
            self.gang_mut(whole).target = 0;
            self.settle_gang(whole);
            return Ok(1);
        }
        if !(min..=max).contains(&size) {
            let advice =
                if resize.size.is_none() { "; give a size too, to have them replaced" } else { "" };
            return refuse(format!("takes {min} to {max} members, not {size}{advice}"));
        }
        // Those on a host that has fallen silent go first, as they may be gone already.
        let is_silent = |member: &u32| {
            let host = self.attempt(AttemptId { member: *member, ..whole }).map(|it| &it.host);
            host.and_then(|name| self.stored.hosts.get(name))
                .is_some_and(|it| it.presence == Presence::Silent)
        };
        staying.sort_by_key(is_silent);
        leavers.extend(staying.drain(staying.len().min(size as usize)..));

        let gang = self.gang_mut(whole);
        (gang.target, gang.is_finishing) = (size, false);
        self.dismiss(whole, &leavers, StopCause::Resized);
        Ok(1)
    }

    /// The members learn of the generation without them, and are then stopped.
    fn dismiss(&mut self, whole: AttemptId, leavers: &[u32], cause: StopCause) {
        for &id in leavers {
            let Some(member) = self.gang_mut(whole).member_mut(id) else { continue };
            member.is_leaving = true;
            let host = member.attempt.host.clone();
            self.note_loss(whole, host, Ending::Stopped(cause));
        }
        if !leavers.is_empty() {
            self.announce(whole, &[]);
        }
        leavers.iter().for_each(|&member| self.stop(AttemptId { member, ..whole }, cause));
        self.settle_gang(whole);
    }

    /// Whether this is a member that is not leaving, of a job that can do without one.
    fn is_spare(&self, id: AttemptId) -> bool {
        let bounds = self.attempt(id.whole()).and_then(Attempt::bounds);
        let stays = self.attempt(id).is_some_and(|member| member.intent.is_none());
        id.is_member() && stays && bounds.is_some_and(|bounds| bounds.surplus > 0)
    }

    pub(in crate::state) fn shrink(&mut self, id: AttemptId) -> Result<(), Fault> {
        if !self.is_spare(id) {
            return Err(stale(format!("member {id} cannot be spared")));
        }
        self.dismiss(id.whole(), &[id.member], StopCause::Resized);
        Ok(())
    }

    /// The member must make way. Unless it can be spared, its whole job goes with it.
    pub(in crate::state) fn preempt_member(&mut self, id: AttemptId) {
        if self.is_spare(id) {
            return self.dismiss(id.whole(), &[id.member], StopCause::Resized);
        }
        let Some(host) = self.attempt(id).map(|member| member.host.clone()) else { return };
        if self.gang(id).is_some_and(|gang| gang.layout.is_elastic()) {
            let outcome = Outcome::bare(Ending::Stopped(StopCause::Preempted), self.stored.now);
            self.gang_mut(id).verdict.get_or_insert((host, outcome));
        }
        self.stop(id.whole(), StopCause::Preempted);
    }

    /// An elastic job leaves a host that drains. Another moves if it `asked` to, as any job does.
    pub(in crate::state) fn drain_member(&mut self, id: AttemptId, asked: bool) {
        let stays = self.attempt(id).is_some_and(|member| member.intent.is_none());
        let Some(whole) = self.attempt(id.whole()).filter(|it| stays && !it.is_ending()) else {
            return;
        };
        let Some(gang) = &whole.gang else { return };
        if !gang.layout.is_elastic() {
            if asked && whole.shape.requeueable {
                self.stop(id.whole(), StopCause::Drained);
            }
        } else if self.is_spare(id) || (whole.shape.requeueable && !gang.is_finishing) {
            self.dismiss(id.whole(), &[id.member], StopCause::Drained);
        }
    }
}
