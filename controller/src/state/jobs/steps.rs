//! Steps: sets of tasks inside a running job, and what each takes out of the job's grant.
//!
//! What a step's tasks run, and all that they do, passes between its client and the shepherds and
//! is never logged.

use serde::{Deserialize, Serialize};
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::StepInfo;
use xce_model::limits::{NAME_BYTES, STEPS_PER_JOB};
use xce_model::resources::{Grant, Used};
use xce_model::text::clip;
use xce_model::{AttemptId, JobRef, hostlist};
use xce_protocol::message::{NewStep, Sharing, StepId, StepMember, StepPlacement, StepShape};

use super::attempt::Attempt;
use super::job::Job;
use super::lookup::{check_element, one_element};
use super::step_placement::{is_on_every_host, place};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StepAllocation {
    /// The key that makes the request safe to repeat. See [`NewStep::key`].
    pub key: u128,
    /// The step's tasks in each member, with what they keep from other steps there.
    pub members: Vec<(StepMember, Grant)>,
    /// The step's record, until the attempt takes it over.
    pub record: Option<Box<StepInfo>>,
}

/// What would become of a request for a step.
pub enum StepProspect {
    /// The request has been made before, and got this step.
    Repeat(StepPlacement),
    Fits {
        attempt: AttemptId,
        generation: u32,
        step: StepAllocation,
    },
    /// The step must wait, usually because other steps hold the resources.
    Waits,
}

/// Refuses a request that was made for another generation than the present one.
pub fn check_generation(job: JobRef, present: u32, given: Option<u32>) -> Result<(), Fault> {
    match given.filter(|&given| given != present) {
        Some(given) => Err(FaultKind::Conflict
            .because(format!("job {job} is in generation {present}, not {given}"))),
        None => Ok(()),
    }
}

impl StepAllocation {
    pub fn placement(&self, id: StepId) -> StepPlacement {
        StepPlacement { id, shares: self.members.iter().map(|(tasks, _)| tasks.clone()).collect() }
    }

    pub fn has_member(&self, id: u32) -> bool {
        // The members are in the order of their ids, unless the step has named its hosts in another.
        self.members.binary_search_by_key(&id, |(tasks, _)| tasks.member).is_ok()
            || self.members.iter().any(|(tasks, _)| tasks.member == id)
    }
}

fn record_of(name: &[u8], members: &[(StepMember, Grant)]) -> StepInfo {
    let mut hosts = Vec::from_iter(members.iter().map(|(tasks, _)| &tasks.host));
    hosts.dedup();
    let mut record = StepInfo {
        name: name[..name.len().min(NAME_BYTES)].into(),
        hosts: clip(&hostlist::compress(&hosts)),
        host_count: hosts.len() as u32,
        ..StepInfo::default()
    };
    for (tasks, grant) in members {
        record.tasks += tasks.tasks.len() as u32;
        record.resources += &grant.resources;
    }
    record
}

impl Job {
    pub fn step(&self, id: StepId) -> Option<&StepAllocation> {
        self.progress()?.steps.get(&(id.index, id.number))
    }

    pub fn steps_of(&self, index: u32) -> impl Iterator<Item = (StepId, &StepAllocation)> {
        let steps = self.progress().map(|it| it.steps.range((index, 0)..=(index, u32::MAX)));
        let with_id = |(&(index, number), step)| (StepId { job: self.id, index, number }, step);
        steps.into_iter().flatten().map(with_id)
    }

    pub fn step_with_key(&self, index: u32, key: u128) -> Option<StepPlacement> {
        let mut steps = self.steps_of(index);
        steps.find(|(_, step)| step.key == key).map(|(id, step)| step.placement(id))
    }

    /// What the element's steps have taken, for each of the attempt's members in order.
    fn used_by_steps(&self, index: u32, attempt: &Attempt) -> Vec<Used> {
        let mut used = vec![Used::default(); attempt.members.len()];
        for (tasks, grant) in self.steps_of(index).flat_map(|(_, step)| &step.members) {
            if let Ok(position) = attempt.members.binary_search_by_key(&tasks.member, |it| it.id) {
                used[position].add(grant);
            }
        }
        used
    }

    /// Whether the step fits beside the element's other steps.
    pub fn has_room_for_step(&self, index: u32, step: &StepAllocation) -> bool {
        let Some(attempt) = self.attempt(index) else { return false };
        let used = self.used_by_steps(index, attempt);
        let fits = |(tasks, grant): &(StepMember, Grant)| {
            let position = attempt.members.binary_search_by_key(&tasks.member, |it| it.id);
            position
                .is_ok_and(|at| used[at].has_room_for(&attempt.members[at].grant, grant, |_| true))
        };
        self.steps_of(index).count() < STEPS_PER_JOB && step.members.iter().all(fits)
    }

    pub fn step_prospect(&self, request: &NewStep) -> Result<StepProspect, Fault> {
        let NewStep { job: target, key, shape, name } = request;
        check_element(&self.results, *target)?;
        let index = one_element(&self.results, *target)?;
        if let Some(placement) = self.step_with_key(index, *key) {
            return Ok(StepProspect::Repeat(placement));
        }
        let refuse = |why: String| FaultKind::Conflict.because(format!("job {target} {why}"));
        let attempt = self.attempt(index).ok_or_else(|| refuse("is not running".into()))?;
        if attempt.is_prefetched() {
            // The job may be running, with the report of its start still on its way.
            return Ok(StepProspect::Waits);
        }
        let generation = attempt.generation();
        check_generation(*target, generation, shape.generation)?;

        let idle = vec![Used::default(); attempt.members.len()];
        let mut members = place(attempt, shape, &idle).map_err(refuse)?;
        if self.steps_of(index).count() >= STEPS_PER_JOB {
            return Ok(StepProspect::Waits);
        }
        if shape.sharing == Sharing::Own {
            // A step that may choose among the hosts is as large as it would be alone.
            let alone = members.iter().map(|(it, _)| it.tasks.len() as u32).sum();
            let tasks = (!is_on_every_host(shape)).then_some(alone);
            let used = self.used_by_steps(index, attempt);
            match place(attempt, &StepShape { tasks, ..shape.clone() }, &used) {
                Ok(beside_others) => members = beside_others,
                Err(_) => return Ok(StepProspect::Waits),
            }
        }
        let attempt = AttemptId { job: self.id, index, number: attempt.number, member: 0 };
        let record = (!name.is_empty()).then(|| Box::new(record_of(name, &members)));
        if shape.sharing != Sharing::Own {
            for (_, grant) in &mut members {
                *grant = Grant::default();
            }
        }
        Ok(StepProspect::Fits {
            attempt,
            generation,
            step: StepAllocation { key: *key, members, record },
        })
    }
}
