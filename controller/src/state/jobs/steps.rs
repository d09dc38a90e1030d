//! Steps: sets of tasks inside a running job, and what each takes out of the job's grant.
//!
//! What a step's tasks run, and all that they do, passes between its client and the shepherds and
//! is never logged.

use serde::{Deserialize, Serialize};
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::Options;
use xce_model::limits::{TASK_SETS, TASKS};
use xce_model::resources::{Grant, ResourceRequest, Used};
use xce_model::text::suggestion;
use xce_model::units::Gpus;
use xce_model::{AttemptId, JobRef};
use xce_protocol::message::{
    NewStep, Sharing, StepId, StepMember, StepPlacement, StepShape, TaskGrant,
};

use super::attempt::{Attempt, Member};
use super::job::Job;
use super::view::{check_element, one_element};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StepAllocation {
    /// The key that makes the request safe to repeat. See [`NewStep::key`].
    pub key: u128,
    /// The step's tasks in each member, with what they keep from other steps there.
    pub members: Vec<(StepMember, Grant)>,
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
        self.members.iter().any(|(tasks, _)| tasks.member == id)
    }
}

impl Attempt {
    pub fn generation(&self) -> u32 {
        self.gang.as_ref().map_or(0, |gang| gang.roster.generation)
    }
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
        self.steps_of(index).count() < TASK_SETS && step.members.iter().all(fits)
    }

    pub fn step_prospect(&self, request: &NewStep) -> Result<StepProspect, Fault> {
        let NewStep { job: target, key, shape } = request;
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
        if self.steps_of(index).count() >= TASK_SETS {
            return Ok(StepProspect::Waits);
        }
        if shape.sharing == Sharing::Own {
            // A step of no stated size is as large as it would be alone.
            let tasks = Some(members.iter().map(|(it, _)| it.tasks.len() as u32).sum());
            let used = self.used_by_steps(index, attempt);
            match place(attempt, &StepShape { tasks, ..shape.clone() }, &used) {
                Ok(beside_others) => members = beside_others,
                Err(_) => return Ok(StepProspect::Waits),
            }
        }
        let attempt = AttemptId { job: self.id, index, number: attempt.number, member: 0 };
        Ok(StepProspect::Fits { attempt, generation, step: StepAllocation { key: *key, members } })
    }
}

/// One member, as a step that is being placed sees it.
struct CandidateMember<'a> {
    member: &'a Member,
    request: ResourceRequest,
    used: &'a Used,
    /// How many of the step's tasks fit.
    room: u32,
}

impl<'a> CandidateMember<'a> {
    fn new(attempt: &Attempt, member: &'a Member, asked: &Options, used: &'a Used) -> Self {
        let mut for_tasks = member.grant.resources.clone();
        for_tasks -= &attempt.shape.request.per_host;
        let each = for_tasks.part(member.tasks);
        let mut request = asked.resource_request();
        request.per_task.cpus = asked.cpus().unwrap_or(each.cpus).max(1);
        if !names_gpus(asked) {
            request.per_task.gpus = each.gpus;
        }
        if request.per_host.mem == ResourceRequest::ALL_MEMORY {
            request.per_host.mem = member.grant.resources.mem;
        }
        if member.grant.resources.mem_limit().is_none() {
            // The job has no limit, so there is nothing to divide.
            (request.per_task.mem, request.per_host.mem) = Default::default();
        }
        let room = used.room(&member.grant, &request, |_| true).min(TASKS);
        Self { member, request, used, room }
    }

    /// Grants `count` tasks in this member. Tasks beyond its room, which only overlapping steps
    /// have, reuse the same GPUs in turn.
    fn grant(&self, count: u32, shape: &StepShape) -> (StepMember, Grant) {
        let grant = self.used.next_grant(&self.member.grant, &self.request, count.min(self.room));
        let ids = Vec::from_iter(grant.gpus.iter().map(|gpu| gpu.id.clone()));
        let gpus_by_task: Vec<Vec<String>> = match self.request.per_task.gpus {
            Gpus(0) if names_gpus(&shape.resources) => vec![ids],
            Gpus(0) => vec![self.member.grant.gpu_ids()],
            each => ids.chunks(each.devices() as usize).map(Vec::from).collect(),
        };
        let task = |gpus| TaskGrant { cpus: self.request.per_task.cpus, gpus };
        let tasks = gpus_by_task.into_iter().cycle().take(count as usize).map(task).collect();
        let taken = if shape.sharing == Sharing::Own { grant } else { Grant::default() };
        (StepMember { member: self.member.id, host: self.member.host.clone(), tasks }, taken)
    }
}

fn names_gpus(asked: &Options) -> bool {
    asked.gpus().is_some() || asked.gpus_per_node().is_some()
}

/// The members with room that the step may use, by host, in the order of its ranks.
fn candidates<'a>(
    attempt: &'a Attempt,
    shape: &StepShape,
    used: &'a [Used],
) -> Result<Vec<Vec<CandidateMember<'a>>>, String> {
    let mut by_host: Vec<Vec<CandidateMember>> = Vec::new();
    for (member, used) in attempt.members.iter().zip(used).filter(|(it, _)| !it.is_leaving) {
        let candidate = CandidateMember::new(attempt, member, &shape.resources, used);
        match by_host.iter_mut().rev().find(|candidates| candidates[0].member.host == member.host) {
            Some(candidates) => candidates.push(candidate),
            None => by_host.push(vec![candidate]),
        }
    }
    if by_host.is_empty() {
        return Err("has no members now".into());
    }
    let hosts = || attempt.staying().map(|member| member.host.as_str());
    if let Some(name) = shape.hosts.iter().find(|name| hosts().all(|host| host != *name)) {
        return Err(format!("has no host {name:?}{}", suggestion(name, hosts())));
    }
    if !shape.hosts.is_empty() {
        let rank = |candidates: &Vec<CandidateMember>| {
            shape.hosts.iter().position(|it| *it == candidates[0].member.host)
        };
        by_host.retain(|candidates| rank(candidates).is_some());
        by_host.sort_by_cached_key(rank);
    }
    for candidates in &mut by_host {
        candidates.retain(|candidate| candidate.room > 0);
    }
    by_host.retain(|candidates| !candidates.is_empty());
    match by_host.is_empty() {
        true => Err("has too few CPUs or GPUs, or too little memory, for one such task".into()),
        false => Ok(by_host),
    }
}

/// Places the step's tasks on the hosts in turn. The error is in words that follow the job's id.
fn place(
    attempt: &Attempt,
    shape: &StepShape,
    used: &[Used],
) -> Result<Vec<(StepMember, Grant)>, String> {
    let room_on = |candidates: &Vec<CandidateMember>| {
        candidates.iter().map(|candidate| candidate.room).sum::<u32>()
    };
    let mut hosts = candidates(attempt, shape, used)?;
    if let Some(nodes) = shape.nodes {
        if hosts.len() < nodes as usize {
            return Err(format!("has {} host(s) for the task set, not {nodes}", hosts.len()));
        }
        while hosts.len() > nodes as usize {
            let fullest =
                hosts.iter().enumerate().rev().min_by_key(|(_, candidates)| room_on(candidates));
            hosts.remove(fullest.map_or(0, |(position, _)| position));
        }
    }

    let per_host = shape.tasks_per_node.unwrap_or(TASKS);
    let fitting = Vec::from_iter(hosts.iter().map(|candidates| per_host.min(room_on(candidates))));
    let allowed = match shape.sharing {
        Sharing::Own => fitting.clone(),
        Sharing::Overlap | Sharing::Launcher => vec![per_host; hosts.len()],
    };
    let own_tasks = |candidates: &Vec<CandidateMember>| {
        candidates.iter().map(|it| it.room.min(it.member.tasks)).sum()
    };
    let by_default = hosts
        .iter()
        .map(|candidates| shape.tasks_per_node.unwrap_or_else(|| own_tasks(candidates)));
    let by_default = Vec::from_iter(by_default);
    let sum = |counts: &[u32]| counts.iter().copied().fold(0, u32::saturating_add);
    let tasks = shape.tasks.unwrap_or(sum(&by_default));
    if tasks > TASKS {
        return Err(format!("may start at most {TASKS} tasks in a task set"));
    } else if tasks > sum(&allowed) {
        return Err(format!(
            "has slots for {} such task(s), not {tasks}; submit it with more --tasks, or pass --overlap",
            sum(&allowed)
        ));
    } else if shape.nodes.is_some_and(|nodes| tasks < nodes) {
        return Err(format!("cannot put {tasks} task(s) on {} hosts", hosts.len()));
    }

    let as_the_job = Vec::from_iter(by_default.iter().zip(&fitting).map(|(a, b)| *a.min(b)));
    let mut members = Vec::new();
    for (candidates, count) in
        hosts.iter().zip(round_robin(tasks, &[&as_the_job, &fitting, &allowed]))
    {
        let rooms = Vec::from_iter(candidates.iter().map(|candidate| candidate.room));
        let counts = round_robin(count, &[&rooms, &vec![TASKS; candidates.len()]]);
        let with_tasks = candidates.iter().zip(counts).filter(|(_, count)| *count > 0);
        members.extend(with_tasks.map(|(candidate, count)| candidate.grant(count, shape)));
    }
    Ok(members)
}

/// Hands out `tasks` one at a time, up to the first list of limits, and then up to each further one.
fn round_robin(mut tasks: u32, limits: &[&Vec<u32>]) -> Vec<u32> {
    let mut counts = vec![0; limits[0].len()];
    for limit in limits {
        let mut open = Vec::from_iter(0..counts.len());
        while tasks > 0 && !open.is_empty() {
            open.retain(|&position| counts[position] < limit[position]);
            for &position in open.iter().take(tasks as usize) {
                counts[position] += 1;
            }
            tasks = tasks.saturating_sub(open.len() as u32);
        }
    }
    counts
}

#[cfg(test)]
mod tests {
    use xce_model::Timestamp;
    use xce_model::host::{Gpu, Offer};
    use xce_model::job::{JobOption, parse_option};
    use xce_model::shape::Shape;

    use super::*;
    use crate::state::MemberPhase;

    fn options(flags: &str) -> Options {
        let parse = |flag: &str| -> JobOption {
            let (name, value) = flag.split_once('=').unwrap();
            parse_option(name, Some(value.as_bytes())).unwrap()
        };
        flags.split_whitespace().map(parse).collect()
    }

    /// A job with two tasks on `a`, and on `b` two members with one each.
    fn job(flags: &str) -> Attempt {
        let shape = Shape::of("ann", &options(&format!("tasks=4 {flags}")));
        let offer = Offer {
            gpus: (0..4).map(|id| Gpu::named(id.to_string())).collect(),
            ..Offer::default()
        };
        let mut attempt = Attempt::new(1, shape.into(), "a".into(), Timestamp(0));
        for (host, tasks) in [("a", 2), ("b", 1), ("b", 1)] {
            let grant = Used::default().next_grant(&offer, &attempt.shape.request, tasks);
            attempt.add_member((host.into(), tasks), grant, MemberPhase::Started, Timestamp(0));
        }
        attempt
    }

    /// Places the steps one beside the other, and shows each task of the last as `member:GPUs`.
    fn last_of(attempt: &Attempt, steps: &[StepShape]) -> Result<String, String> {
        let (mut used, mut shown) = (vec![Used::default(); 3], Vec::new());
        for shape in steps {
            shown.clear();
            for (StepMember { member, tasks, .. }, grant) in place(attempt, shape, &used)? {
                used[member as usize - 1].add(&grant);
                shown.extend(tasks.iter().map(|task| format!("{member}:{}", task.gpus.concat())));
            }
        }
        Ok(shown.join(" "))
    }

    fn tasks(count: u32, flags: &str) -> StepShape {
        StepShape { tasks: Some(count), resources: options(flags), ..StepShape::default() }
    }

    #[test]
    fn tasks_go_to_the_hosts_in_turn_and_around_what_is_taken() {
        let placed = |steps: &[StepShape]| last_of(&job("gpus=1"), steps).unwrap();
        assert_eq!(placed(&[StepShape::default()]), "1:0 1:1 2:0 3:0");
        assert_eq!(placed(&[tasks(2, "")]), "1:0 2:0");
        assert_eq!(placed(&[tasks(2, ""), tasks(2, "")]), "1:1 3:0");
        assert_eq!(
            placed(&[tasks(1, ""), StepShape { nodes: Some(1), ..tasks(2, "") }]),
            "2:0 3:0"
        );
        let backwards = StepShape { hosts: vec!["b".into(), "a".into()], ..tasks(2, "") };
        assert_eq!(placed(&[backwards]), "2:0 1:0");
    }

    #[test]
    fn only_overlapping_tasks_outnumber_the_room() {
        let error = last_of(&job(""), &[tasks(5, "")]).unwrap_err();
        assert!(error.contains("slots for 4 such task(s), not 5"));
        let overlapping = StepShape { sharing: Sharing::Overlap, ..tasks(6, "") };
        assert_eq!(last_of(&job("gpus=1"), &[overlapping]).unwrap(), "1:0 1:1 1:0 2:0 2:0 3:0");
    }

    #[test]
    fn a_step_takes_what_it_asks_for_out_of_the_grant() {
        let (job, on_a) = (job("cpus=2 gpus-per-node=2 mem=4M"), vec!["a".to_owned()]);
        let step = |count, flags| StepShape { hosts: on_a.clone(), ..tasks(count, flags) };
        assert_eq!(last_of(&job, &[step(2, "")]).unwrap(), "1:01 1:01");
        assert_eq!(last_of(&job, &[step(1, "cpus=1 gpus=1"), step(1, "gpus=1")]).unwrap(), "1:1");
        assert_eq!(last_of(&job, &[step(4, "cpus=1 gpus=0")]).unwrap(), "1: 1: 1: 1:");
        assert_eq!(last_of(&job, &[step(3, "cpus=1 gpus-per-node=1")]).unwrap(), "1:0 1:0 1:0");
        for too_much in ["cpus=5", "gpus=3", "mem=9M"] {
            assert!(last_of(&job, &[step(1, too_much)]).unwrap_err().contains("for one such task"));
        }
        assert!(last_of(&job, &[step(1, "mem-per-node=all"), step(1, "mem=1M")]).is_err());
    }
}
