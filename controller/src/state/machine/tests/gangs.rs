//! What must hold for parallel jobs and their steps, after any command.

use std::collections::BTreeMap;
use std::sync::Arc;

use xce_model::job::Roster;
use xce_model::resources::Used;
use xce_model::{AttemptId, JobId};
use xce_protocol::message::StepId;

use crate::state::{Attempt, Job, State};

/// Every generation that there has been, by job, element and number.
#[derive(Default)]
pub struct Generations(BTreeMap<(JobId, u32, u32), (u32, Arc<Roster>)>);

impl Generations {
    pub fn audit(&mut self, state: &State) {
        for job in state.jobs().table().by_id().values() {
            for (id, attempt) in job.attempts() {
                self.audit_gang(state, id, attempt);
            }
            audit_steps(job);
        }
    }

    fn audit_gang(&mut self, state: &State, id: AttemptId, attempt: &Attempt) {
        let Some((gang, layout)) = attempt.gang.as_ref().zip(attempt.shape.layout) else { return };
        let (roster, key) = (gang.roster.clone(), |generation| (id.job, id.index, generation));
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
        assert!(layout.range().is_none_or(|(_, max)| attempt.members.len() <= max as usize));
        for member in &attempt.members {
            let host = state.allocations().host(&member.host);
            let allocated =
                host.and_then(|host| host.allocations.get(&AttemptId { member: member.id, ..id }));
            assert_eq!(allocated, Some(&attempt.allocation(id, member)));
            let must_go = attempt.is_ending() || roster.rank_of(member.id).is_none();
            assert_eq!(member.stop_cause.is_some(), must_go, "member {} of {id}", member.id);
        }
    }

    /// Whether a worker's idea of a generation is the one that there was.
    pub fn confirms(&self, id: AttemptId, roster: &Arc<Roster>) -> bool {
        self.0.get(&(id.job, id.index, roster.generation)).is_none_or(|(_, known)| known == roster)
    }
}

pub fn steps_of(job: &Job) -> impl Iterator<Item = StepId> {
    let keys = job.progress().into_iter().flat_map(|progress| progress.steps.keys());
    keys.map(|&(index, number)| StepId { job: job.id, index, number })
}

fn audit_steps(job: &Job) {
    let mut taken = BTreeMap::<_, Used>::new();
    for id in steps_of(job) {
        let attempt = job.attempt(id.index).expect("a step ends with its attempt");
        for (tasks, grant) in &job.step(id).unwrap().members {
            let Some(member) = attempt.member(tasks.member) else { continue };
            let used = taken.entry((id.index, member.id)).or_default();
            assert!(
                used.has_room_for(&member.grant, grant, |_| true),
                "{id} exceeds its job's grant"
            );
            used.add(grant);
        }
    }
}
