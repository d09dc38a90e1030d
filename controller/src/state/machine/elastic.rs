//! Elastic jobs: new generations, as members join, fail, or are asked to leave.

use std::collections::BTreeMap;
use std::sync::Arc;

use xce_model::AttemptId;
use xce_model::event::EventKind;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{Ending, JobOption, Outcome, Roster, StopCause};
use xce_protocol::message::{Order, Resize};

use super::control::ElementSelection;
use super::{State, stale};
use crate::state::cluster::Rule;
use crate::state::command::MemberPlacement;
use crate::state::hosts::Presence;
use crate::state::jobs::{Gang, Member, Shortfall, check_generation};

impl State {
    fn edit_gang(&mut self, whole: AttemptId) -> &mut Gang {
        self.jobs
            .edit_attempt(whole)
            .gang
            .as_mut()
            .expect("the caller knows that the job is parallel")
    }

    /// Starts a new generation of the members that stay, and tells their workers. The last
    /// `newcomers` members get the roster with their start order instead. A parallel job's first
    /// roster is made here too.
    pub(super) fn announce_roster(&mut self, whole: AttemptId, newcomers: usize) {
        let Some(attempt) = self.jobs.attempt(whole) else { return };
        let members = self.roster_entries(attempt);
        let size = members.len() as u32;
        let job = self.jobs.edit(whole.job);
        let counter = &mut job.progress_mut().notes.entry(whole.index).or_default().generations;
        let generation = std::mem::replace(counter, *counter + 1);
        let (reference, roster) =
            (job.reference(whole.index), Arc::new(Roster { generation, members }));

        let gang = self.edit_gang(whole);
        gang.roster = roster.clone();
        let (is_first, kept) = (gang.last_member as usize == newcomers, size - newcomers as u32);
        let members = &mut self.jobs.edit_attempt(whole).members;
        let older = members.len() - newcomers;
        let (old, new) = members.split_at_mut(older);
        for (rank, member) in (kept..).zip(new) {
            (member.rank, member.size, member.generation) = (rank, size, generation);
        }
        let mut by_host = BTreeMap::<&str, Vec<AttemptId>>::new();
        for member in old {
            by_host.entry(&member.host).or_default().push(AttemptId { member: member.id, ..whole });
        }
        for (host, attempts) in by_host {
            self.out.order(host, Order::Roster { attempts, roster: roster.clone() });
        }
        self.jobs.edit(whole.job).note_roster_hosts(whole.index);
        if !is_first {
            self.out.event(EventKind::Resized { job: reference, generation, size, kept });
        }
    }

    pub(super) fn grow(
        &mut self,
        whole: AttemptId,
        members: Vec<MemberPlacement>,
    ) -> Result<(), Fault> {
        let attempt = self.jobs.attempt(whole).filter(|_| !whole.is_member());
        let bounds = attempt.and_then(|attempt| attempt.elastic_bounds());
        let bounds = bounds.ok_or_else(|| stale(format!("attempt {whole} is not elastic")))?;
        let count = members.len() as u32;
        if !(bounds.missing.max(1)..=bounds.room).contains(&count) {
            return Err(stale(format!("attempt {whole} cannot take {count} more members")));
        }
        self.start_members(whole, members)
    }

    fn start_members(
        &mut self,
        whole: AttemptId,
        members: Vec<MemberPlacement>,
    ) -> Result<(), Fault> {
        let shape = self.jobs.edit_attempt(whole).shape.clone();
        let grants = self.admit_members((whole, &shape), &members)?;
        let newcomers = self.add_members(whole, members, grants);
        self.order_starts(&newcomers);
        Ok(())
    }

    /// Starts a member in the place of one that has just failed, and says whether that was possible.
    fn replace_member(&mut self, whole: AttemptId, failed: &Member) -> bool {
        let gpus = failed.grant.gpus.iter().map(|gpu| gpu.id.clone()).collect();
        let same = MemberPlacement { host: failed.host.clone(), tasks: failed.tasks, gpus };
        self.jobs.edit_attempt(whole).pause.is_none()
            && self.start_members(whole, vec![same]).is_ok()
    }

    pub(super) fn elastic_member_ended(
        &mut self,
        whole: AttemptId,
        member: Member,
        outcome: Outcome,
    ) {
        // A member that has failed for the loss of another's host is reported long before that loss.
        if let Some(known) = &mut self.jobs.edit_attempt(whole).conclusion
            && (&known.outcome.ending, &outcome.ending) == (&Ending::Finished, &Ending::HostLost)
            && !member.is_leaving
            && self.cluster.follows(Rule::RestartsAreQuick)
        {
            (known.host, known.outcome.ending) = (member.host.clone(), Ending::HostLost);
        }
        if member.is_leaving || self.jobs.edit_attempt(whole).is_ending() {
            return;
        }
        let may_replace = self.jobs[whole.job].spec.options.replace().unwrap_or(0);
        let gang = self.edit_gang(whole);
        let loss = match &outcome.ending {
            _ if outcome.is_success() => {
                (gang.is_finishing, gang.shortfall) = (true, None);
                return self.announce_roster(whole, 0);
            }
            Ending::HostLost | Ending::Stopped(_) => Some(outcome.ending.clone()),
            Ending::NotStarted | Ending::HostFault(_) => Some(Ending::HostLost),
            Ending::TimeLimit => None,
            _ if gang.replaced >= may_replace => None,
            _ => {
                gang.replaced += 1;
                if self.replace_member(whole, &member) {
                    return;
                }
                Some(outcome.ending.clone())
            }
        };
        // A job that is finishing cannot make up for the member, and is not done without it.
        let (outcome, cause) = match loss {
            Some(ending) if !self.edit_gang(whole).is_finishing => {
                self.note_loss(whole, member.host, ending);
                return self.announce_roster(whole, 0);
            }
            Some(ending) => (Outcome { ending, ..outcome }, StopCause::Resized),
            None => (outcome, StopCause::JobOver),
        };
        self.jobs.edit_attempt(whole).decide(member.host, outcome);
        self.stop_members(whole, cause);
    }

    /// Records why the job is below its least size, if it now is.
    fn note_loss(&mut self, whole: AttemptId, host: String, ending: Ending) {
        if self.jobs.edit_attempt(whole).members_missing() > 0 {
            self.edit_gang(whole).shortfall.get_or_insert(Shortfall { host, ending, until: None });
        }
    }

    pub(super) fn resize(
        &mut self,
        selection: &ElementSelection,
        resize: &Resize,
    ) -> Result<u64, Fault> {
        let (target, job) = (selection.target, &self.jobs[selection.target.job]);
        let refuse = |why: String| Err(FaultKind::Conflict.because(format!("job {target} {why}")));
        let Some((min, max)) = job.shape(0).tasks().range() else {
            return refuse("is not elastic; that takes --nodes or --tasks MIN:MAX".into());
        };
        if job.results.is_array() && target.index.is_none() {
            return refuse(format!("is an array; name one element, as in {target}_1"));
        }
        let running = selection.attempts(job, |attempt| !attempt.is_ending());
        let Some((whole, attempt)) =
            running.first().and_then(|&id| Some((id, job.attempt(id.index)?)))
        else {
            return Ok(0);
        };
        check_generation(target, attempt.generation(), resize.generation)?;

        let ranked = Vec::from_iter(attempt.staying());
        if let Some(rank) = resize.remove.iter().find(|&&rank| rank as usize >= ranked.len()) {
            return refuse(format!("has no rank {rank}"));
        }
        let (mut leavers, mut staying): (Vec<_>, Vec<_>) =
            (0..).zip(ranked).partition(|(rank, _)| resize.remove.contains(rank));
        let size = resize.size.unwrap_or(staying.len() as u32);
        let is_kept_open = job.spec.options.has(JobOption::KeepOpen)
            && attempt.elastic().is_some_and(|gang| gang.is_finishing);
        if size == 0 && is_kept_open && leavers.is_empty() {
            self.edit_gang(whole).target = 0;
            self.settle_attempt(whole);
            return Ok(1);
        }
        if !(min..=max).contains(&size) {
            let advice =
                if resize.size.is_none() { "; give a size too, to have them replaced" } else { "" };
            return refuse(format!("takes {min} to {max} members, not {size}{advice}"));
        }
        // Members on a host that has fallen silent go first, as they may be gone already.
        let presence = |member: &Member| self.hosts.get(&member.host).map(|host| host.presence);
        staying.sort_by_key(|(_, member)| presence(member) == Some(Presence::Silent));
        leavers.extend(staying.into_iter().skip(size as usize));
        let leavers = Vec::from_iter(leavers.into_iter().map(|(_, member)| member.id));

        let gang = self.edit_gang(whole);
        (gang.target, gang.is_finishing) = (size, false);
        self.dismiss(whole, &leavers, StopCause::Resized);
        Ok(1)
    }

    /// Announces a generation without the leaving members, and then stops them.
    pub(super) fn dismiss(&mut self, whole: AttemptId, leavers: &[u32], cause: StopCause) {
        for &id in leavers {
            let Some(member) = self.jobs.edit_attempt(whole).member_mut(id) else { continue };
            member.is_leaving = true;
            let host = member.host.clone();
            self.note_loss(whole, host, Ending::Stopped(cause));
        }
        if !leavers.is_empty() {
            self.announce_roster(whole, 0);
        }
        for &member in leavers {
            self.stop_member(AttemptId { member, ..whole }, cause);
        }
        self.settle_attempt(whole);
    }

    /// Whether the member is not being stopped, and its job can do without one member.
    pub(super) fn is_spare(&self, id: AttemptId) -> bool {
        self.jobs.member(id).is_some_and(|(attempt, member)| {
            member.stop_cause.is_none() && attempt.elastic_bounds().is_some_and(|it| it.surplus > 0)
        })
    }
}
