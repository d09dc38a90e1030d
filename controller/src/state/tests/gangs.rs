//! What must hold for parallel jobs and their task sets, after any command.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use xce_model::job::Roster;
use xce_model::{AttemptId, JobId};
use xce_protocol::message::{Sharing, StepId};

use crate::state::{Attempt, Job, State};

/// Every generation that there has been, by job, element and number.
#[derive(Default)]
pub struct Chronicle(BTreeMap<(JobId, u32, u32), (u32, Arc<Roster>)>);

impl Chronicle {
    pub fn audit(&mut self, state: &State) {
        for job in state.stored.jobs.values() {
            for (id, attempt) in job.attempts() {
                self.audit_gang(state, id, attempt);
            }
            audit_sets(job);
        }
    }

    fn audit_gang(&mut self, state: &State, id: AttemptId, attempt: &Attempt) {
        let Some((gang, layout)) = attempt.gang.as_ref().zip(attempt.shape.layout) else { return };
        let (roster, key) = (gang.roster(), |generation| (id.job, id.index, generation));
        let is_new = !self.0.contains_key(&key(roster.generation));
        let earlier =
            self.0.range(key(0)..key(roster.generation)).next_back().map(|(_, it)| it.clone());
        assert!(
            self.0.range(key(roster.generation + 1)..key(u32::MAX)).next().is_none(),
            "a generation came back"
        );
        let known = self.0.entry(key(roster.generation)).or_insert((id.number, roster.clone()));
        assert_eq!(*known, (id.number, roster.clone()), "a generation changed");

        let hosts: Vec<_> =
            roster.hosts().into_iter().map(|(host, slots)| (host.to_owned(), slots)).collect();
        assert!(
            layout.allows_shares(&hosts) && roster.members.is_sorted_by_key(|member| member.id)
        );
        if is_new && earlier.is_none_or(|(number, _)| number != id.number) {
            assert!(layout.allows_start(&hosts), "{id} started as {hosts:?}");
        }
        let parts = || attempt.parts(id);
        assert!(layout.range().is_none_or(|(_, max)| parts().count() <= max as usize));
        for (member, part) in parts() {
            let booked =
                state.allocations.host(&part.host).and_then(|host| host.allocations.get(&member));
            assert_eq!(booked, Some(&part.allocation(member)));
            let must_go = attempt.is_ending() || roster.rank_of(member.member).is_none();
            assert_eq!(part.stop_cause().is_some(), must_go, "{member}");
        }
    }

    /// Whether a worker's idea of a generation is the one that there was.
    pub fn confirms(&self, id: AttemptId, roster: &Arc<Roster>) -> bool {
        self.0.get(&(id.job, id.index, roster.generation)).is_none_or(|(_, known)| known == roster)
    }
}

pub fn sets_of(job: &Job) -> impl Iterator<Item = StepId> {
    let keys = job.progress().into_iter().flat_map(|progress| progress.sets.keys());
    keys.map(|&(index, number)| StepId { job: job.id, index, number })
}

fn audit_sets(job: &Job) {
    let mut taken = BTreeSet::new();
    for (id, set) in sets_of(job).filter_map(|id| Some((id, job.set(id)?))) {
        let attempt = job.attempt(id.index).expect("a set ends with its attempt");
        for share in &set.shares {
            let slots = attempt.part(share.member).map_or(u32::MAX, |(_, slots)| slots);
            for &slot in &share.slots {
                let is_first =
                    set.sharing != Sharing::Own || taken.insert((id.index, share.member, slot));
                assert!(
                    slot < slots && is_first,
                    "{id} has slot {slot} of member {}",
                    share.member
                );
            }
        }
    }
}
