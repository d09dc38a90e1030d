//! Which of a running job's slots each of its task sets has. What a task set's tasks run, and all
//! that they do, passes between its client and the shepherds and is never logged.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use xce_model::AttemptId;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{Member, Roster};
use xce_model::limits::{TASK_SETS, TASKS};
use xce_model::text::suggestion;
use xce_protocol::message::{
    NewStep, Order, Sharing, StepId, StepMember, StepPlacement, StepShape,
};

use super::gang::check_generation;
use super::view::{check_element, no_such_job, one_element};
use super::{Job, Receipt, State};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TaskSet {
    key: u128,
    pub sharing: Sharing,
    pub shares: Vec<StepMember>,
}

/// What would become of a request for a task set.
pub enum Prospect {
    Repeat(StepPlacement),
    Fits(Vec<StepMember>),
    /// The slots are not to be had yet.
    Waits,
}

impl Job {
    pub fn set(&self, id: StepId) -> Option<&TaskSet> {
        self.progress()?.sets.get(&(id.index, id.number))
    }

    fn sets_of(&self, index: u32) -> impl Iterator<Item = (StepId, &TaskSet)> {
        let sets = self
            .progress()
            .into_iter()
            .flat_map(move |it| it.sets.range((index, 0)..=(index, u32::MAX)));
        sets.map(|(&(index, number), set)| (StepId { job: self.id, index, number }, set))
    }

    pub fn has_sets(&self) -> bool {
        self.progress().is_some_and(|progress| !progress.sets.is_empty())
    }
}

impl State {
    pub fn prospect(&self, request: &NewStep) -> Result<Prospect, Fault> {
        let NewStep { job: target, key, shape } = request;
        let job = self.job(target.job).ok_or_else(|| no_such_job(*target))?;
        check_element(&job.results, *target)?;
        let index = one_element(&job.results, *target)?;
        if let Some((id, set)) = job.sets_of(index).find(|(_, set)| set.key == *key) {
            return Ok(Prospect::Repeat(StepPlacement { id, shares: set.shares.clone() }));
        }
        let refuse = |why: &str| FaultKind::Conflict.because(format!("job {target} {why}"));
        let attempt = job.attempt(index).ok_or_else(|| refuse("is not running"))?;
        if attempt.is_ahead() {
            // It may be running, with the report of its start still on its way.
            return Ok(Prospect::Waits);
        }
        let roster = self.roster(attempt);
        check_generation(target, roster.generation, shape.generation)?;

        let members = eligible(&roster, shape).map_err(|why| refuse(&why))?;
        let on_idle_job = deal(&members, shape, &BTreeSet::new()).map_err(|why| refuse(&why))?;
        let others = || job.sets_of(index).map(|(_, set)| set);
        if others().count() >= TASK_SETS {
            return Ok(Prospect::Waits);
        }
        let wanted = shape.sharing.thousandths();
        if wanted == 0 {
            return Ok(Prospect::Fits(on_idle_job));
        }
        let mut loads = BTreeMap::<_, u32>::new();
        for (set, share) in others().flat_map(|set| set.shares.iter().map(move |it| (set, it))) {
            for &slot in &share.slots {
                *loads.entry((share.member, slot)).or_default() += set.sharing.thousandths();
            }
        }
        let full = loads.into_iter().filter(|(_, load)| load + wanted > Sharing::WHOLE_SLOT);
        let taken = full.map(|(slot, _)| slot);
        // A task set of no stated size is as large as it would be alone.
        let tasks = Some(on_idle_job.iter().map(|share| share.slots.len() as u32).sum());
        let shares = deal(&members, &StepShape { tasks, ..shape.clone() }, &taken.collect());
        Ok(shares.map_or(Prospect::Waits, Prospect::Fits))
    }

    pub(super) fn reserve_set(&mut self, request: &NewStep) -> Result<Receipt, Fault> {
        let shares = match self.prospect(request)? {
            Prospect::Repeat(plan) => return Ok(Receipt::TaskSet(plan)),
            Prospect::Fits(shares) => shares,
            Prospect::Waits => return Err(FaultKind::Again.because("another task set was quicker")),
        };
        let (job, index) = (request.job.job, request.job.index.unwrap_or(0));
        let progress = self.edit(job).progress_mut();
        let made = &mut progress.notes.entry(index).or_default().sets;
        let number = std::mem::replace(made, made.saturating_add(1));
        let set =
            TaskSet { key: request.key, sharing: request.shape.sharing, shares: shares.clone() };
        progress.sets.insert((index, number), set);
        Ok(Receipt::TaskSet(StepPlacement { id: StepId { job, index, number }, shares }))
    }

    pub(super) fn finish_set(&mut self, id: StepId) {
        let Some(job) = self.job(id.job).filter(|job| job.set(id).is_some()) else { return };
        let Some(number) = job.attempt(id.index).map(|attempt| attempt.number) else { return };
        let set = self.edit(id.job).progress_mut().sets.remove(&(id.index, id.number));
        for StepMember { member, .. } in set.into_iter().flat_map(|set| set.shares) {
            self.tell_sets(AttemptId { job: id.job, index: id.index, number, member });
        }
    }

    /// Tells a member which of its task sets go on, if its job has ever had any.
    pub(super) fn tell_sets(&mut self, id: AttemptId) {
        let Some((job, attempt)) = self.job(id.job).zip(self.attempt(id)) else { return };
        let made = job.notes(id.index).map_or(0, |notes| notes.sets);
        if made > 0 {
            let live = job.sets_of(id.index).map(|(set, _)| set.number).collect();
            self.order(&attempt.host.clone(), Order::Sets { attempt: id, made, live });
        }
    }

    /// The task sets whose clients should be there. One inside a suspended job cannot be.
    pub fn attended_sets(&self) -> impl Iterator<Item = StepId> {
        self.with_sets.iter().flat_map(|id| {
            let job = &self.stored.jobs[id];
            let sets = job.progress().into_iter().flat_map(|progress| progress.sets.keys());
            let awake =
                sets.filter(|(index, _)| job.attempt(*index).is_some_and(|it| it.pause.is_none()));
            awake.map(|&(index, number)| StepId { job: job.id, index, number })
        })
    }
}

/// The members that the task set may use, by host, in the order of its ranks.
fn eligible<'a>(roster: &'a Roster, shape: &StepShape) -> Result<Vec<Vec<&'a Member>>, String> {
    let all: Vec<_> = roster.hosts().into_iter().map(|(host, _)| host).collect();
    let mut hosts = Vec::new();
    for name in &shape.hosts {
        let unknown = || format!("has no host {name:?}{}", suggestion(name, all.iter().copied()));
        let host = all.iter().find(|host| *host == name).ok_or_else(unknown)?;
        hosts.extend((!hosts.contains(host)).then_some(*host));
    }
    let on = |host: &&str| roster.members.iter().filter(|member| member.host == *host).collect();
    Ok(if hosts.is_empty() { all } else { hosts }.iter().map(on).collect())
}

/// Deals the task set's tasks to the hosts in turn. The error is in words that follow the job's id.
fn deal(
    hosts: &[Vec<&Member>],
    shape: &StepShape,
    taken: &BTreeSet<(u32, u32)>,
) -> Result<Vec<StepMember>, String> {
    let free_slots = |members: &Vec<&Member>| {
        let slots =
            members.iter().flat_map(|member| (0..member.slots).map(|slot| (member.id, slot)));
        (members[0].host.clone(), slots.filter(|slot| !taken.contains(slot)).collect::<Vec<_>>())
    };
    let mut free: Vec<_> =
        hosts.iter().map(free_slots).filter(|(_, slots)| !slots.is_empty()).collect();
    if let Some(nodes) = shape.nodes {
        if free.len() < nodes as usize {
            return Err(format!("has {} host(s) for the task set, not {nodes}", free.len()));
        }
        while free.len() > nodes as usize {
            let fullest = free.iter().enumerate().rev().min_by_key(|(_, (_, slots))| slots.len());
            free.remove(fullest.map_or(0, |(position, _)| position));
        }
    }

    let per_host = shape.tasks_per_node.unwrap_or(TASKS);
    let fitting = |slots: &Vec<_>| per_host.min(slots.len() as u32);
    let room =
        |slots: &Vec<_>| if shape.sharing.thousandths() > 0 { fitting(slots) } else { per_host };
    let natural = free.iter().map(|(_, slots)| shape.tasks_per_node.unwrap_or(fitting(slots)));
    let tasks = shape.tasks.unwrap_or(natural.fold(0, u32::saturating_add));
    let all_room = free.iter().map(|(_, slots)| room(slots)).fold(0, u32::saturating_add);
    if tasks == 0 || free.is_empty() {
        return Err("has no members now".into());
    } else if tasks > TASKS {
        return Err(format!("may start at most {TASKS} tasks in a task set"));
    } else if tasks > all_room {
        return Err(format!(
            "has slots for {all_room} such task(s), not {tasks}; submit it with more --tasks, or pass --overlap"
        ));
    } else if shape.nodes.is_some_and(|nodes| tasks < nodes) {
        return Err(format!("cannot put {tasks} task(s) on {} hosts", free.len()));
    }

    // Slots are shared only once each has a task.
    let (mut counts, mut left) = (vec![0; free.len()], tasks);
    for limit in [&fitting as &dyn Fn(&Vec<_>) -> u32, &room] {
        let mut open: Vec<_> = (0..free.len()).collect();
        while left > 0 && !open.is_empty() {
            open.retain(|&host| {
                let takes_one = left > 0 && counts[host] < limit(&free[host].1);
                (counts[host], left) =
                    (counts[host] + u32::from(takes_one), left - u32::from(takes_one));
                takes_one
            });
        }
    }

    let mut shares: Vec<StepMember> = Vec::new();
    for ((host, slots), count) in free.into_iter().zip(counts) {
        let mut chosen: Vec<_> = slots.into_iter().cycle().take(count as usize).collect();
        chosen.sort_by_key(|(member, _)| *member);
        shares.extend(chosen.chunk_by(|one, other| one.0 == other.0).map(|same| StepMember {
            member: same[0].0,
            host: host.clone(),
            slots: same.iter().map(|(_, slot)| *slot).collect(),
        }));
    }
    Ok(shares)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two slots on `a`, and on `b` two members with one each.
    fn dealt(shape: StepShape, taken: &[(u32, u32)]) -> Result<Vec<(u32, Vec<u32>)>, String> {
        let member = |(id, host, slots): (u32, &str, u32)| Member {
            id,
            host: host.into(),
            address: host.into(),
            slots,
        };
        let roster = Roster {
            generation: 0,
            members: [(1, "a", 2), (2, "b", 1), (3, "b", 1)].map(member).into(),
        };
        let shares = deal(&eligible(&roster, &shape)?, &shape, &taken.iter().copied().collect())?;
        Ok(shares.into_iter().map(|share| (share.member, share.slots)).collect())
    }

    fn tasks(count: u32) -> StepShape {
        StepShape { tasks: Some(count), ..StepShape::default() }
    }

    #[test]
    fn tasks_go_to_the_hosts_in_turn_and_around_what_is_taken() {
        assert_eq!(
            dealt(StepShape::default(), &[]).unwrap(),
            [(1, vec![0, 1]), (2, vec![0]), (3, vec![0])]
        );
        assert_eq!(dealt(tasks(2), &[]).unwrap(), [(1, vec![0]), (2, vec![0])]);
        assert_eq!(dealt(tasks(2), &[(1, 0), (2, 0)]).unwrap(), [(1, vec![1]), (3, vec![0])]);
        let one_host = StepShape { nodes: Some(1), ..tasks(2) };
        assert_eq!(dealt(one_host, &[(1, 0)]).unwrap(), [(2, vec![0]), (3, vec![0])]);
        let backwards = StepShape { hosts: vec!["b".into(), "a".into()], ..tasks(2) };
        assert_eq!(dealt(backwards, &[]).unwrap(), [(2, vec![0]), (1, vec![0])]);
    }

    #[test]
    fn only_overlapping_tasks_outnumber_the_slots() {
        assert!(dealt(tasks(5), &[]).unwrap_err().contains("slots for 4 such task(s), not 5"));
        let overlapping = StepShape { sharing: Sharing::Overlap, ..tasks(6) };
        assert_eq!(
            dealt(overlapping, &[]).unwrap(),
            [(1, vec![0, 1, 0]), (2, vec![0, 0]), (3, vec![0])]
        );
    }
}
