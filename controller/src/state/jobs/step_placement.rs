//! Placing a step's tasks among the members of its job, with the arithmetic that places jobs on
//! hosts.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use xce_model::job::Options;
use xce_model::limits::TASKS;
use xce_model::resources::{Grant, ResourceRequest, Used};
use xce_model::text::suggestion;
use xce_model::units::Gpus;
use xce_protocol::message::{Sharing, StepMember, StepShape, TaskGrant};

use super::attempt::Attempt;
use super::member::Member;

const NO_ROOM: &str = "has too few CPUs or GPUs, or too little memory, for one such task";

/// One member, as a step that is being placed sees it.
struct CandidateMember<'a> {
    member: &'a Member,
    request: ResourceRequest,
    used: &'a Used,
    /// How many of the step's tasks fit.
    room: u32,
}

impl<'a> CandidateMember<'a> {
    fn new(attempt: &Attempt, member: &'a Member, shape: &StepShape, used: &'a Used) -> Self {
        let asked = &shape.resources;
        let mut for_tasks = member.grant.resources.clone();
        for_tasks -= &attempt.shape.request.per_host;
        let each = for_tasks.part(member.tasks);
        let mut request = asked.resource_request();
        // In a job of whole cores, a step counts cores too.
        let of_job = &attempt.shape.request;
        let is_counted_in_cores = of_job.whole_cores && !of_job.exclusive;
        let threads = if is_counted_in_cores { each.cpus / of_job.per_task.cpus.max(1) } else { 1 };
        request.per_task.cpus =
            asked.cpus().map_or(each.cpus, |cpus| cpus.saturating_mul(threads)).max(1);
        if !names_gpus(asked) && shape.tasks_per_gpu == 0 {
            request.per_task.gpus = each.gpus;
        }
        if request.per_host.mem == ResourceRequest::ALL_MEMORY {
            request.per_host.mem = member.grant.resources.mem;
        }
        if member.grant.resources.mem_limit().is_none() {
            // The job has no limit, so there is nothing to divide.
            (request.per_task.mem, request.per_host.mem) = Default::default();
        }
        let mut room = used.room(&member.grant, &request, |_| true).min(TASKS);
        if shape.tasks_per_gpu > 0 {
            let whole = used.free_gpus(&member.grant).filter(|(_, free)| *free >= Gpus::DEVICE);
            room = room.min(shape.tasks_per_gpu.saturating_mul(whole.count() as u32));
        }
        Self { member, request, used, room }
    }

    /// Grants `count` tasks in this member. Tasks beyond its room, which only overlapping steps
    /// have, reuse the same GPUs in turn.
    fn grant(&self, count: u32, shape: &StepShape) -> (StepMember, Grant) {
        let (mut request, fitting) = (self.request.clone(), count.min(self.room));
        if shape.tasks_per_gpu > 0 {
            request.per_host.gpus = Gpus::whole(fitting.div_ceil(shape.tasks_per_gpu));
        }
        let grant = self.used.next_grant(&self.member.grant, &request, fitting);
        let ids = Vec::from_iter(grant.gpus.iter().map(|gpu| gpu.id.clone()));
        let gpus_by_task: Vec<Vec<String>> = match self.request.per_task.gpus {
            _ if shape.tasks_per_gpu > 0 => {
                let of_task = |task: u32| vec![ids[(task / shape.tasks_per_gpu) as usize].clone()];
                (0..fitting).map(of_task).collect()
            }
            Gpus(0) if names_gpus(&shape.resources) => vec![ids],
            Gpus(0) => vec![self.member.grant.gpu_ids()],
            each => ids.chunks(each.devices() as usize).map(Vec::from).collect(),
        };
        let cpus = grant.resources.cpus / fitting.max(1);
        let task = |gpus| TaskGrant { cpus, gpus, ..TaskGrant::default() };
        let tasks = gpus_by_task.into_iter().cycle().take(count as usize).map(task).collect();
        (StepMember { member: self.member.id, host: self.member.host.clone(), tasks }, grant)
    }
}

fn names_gpus(asked: &Options) -> bool {
    asked.gpus().is_some() || asked.gpus_per_node().is_some()
}

/// Whether the step names no number of tasks or of hosts, and so takes its size from the job.
pub(super) fn is_on_every_host(shape: &StepShape) -> bool {
    shape.tasks.is_none() && shape.nodes.is_none()
}

/// The members with room that the step may use, by host, in the order of its ranks.
fn candidates<'a>(
    attempt: &'a Attempt,
    shape: &StepShape,
    used: &'a [Used],
) -> Result<Vec<Vec<CandidateMember<'a>>>, String> {
    let mut by_host: Vec<Vec<CandidateMember>> = Vec::new();
    let mut positions = HashMap::new();
    for (member, used) in attempt.members.iter().zip(used).filter(|(it, _)| !it.is_leaving) {
        let candidate = CandidateMember::new(attempt, member, shape, used);
        let position = *positions.entry(&member.host).or_insert(by_host.len());
        match by_host.get_mut(position) {
            Some(candidates) => candidates.push(candidate),
            None => by_host.push(vec![candidate]),
        }
    }
    if by_host.is_empty() {
        return Err("has no members now".into());
    }
    let hosts = || attempt.staying().map(|member| member.host.as_str());
    if let Some(name) = shape.hosts.iter().find(|name| !positions.contains_key(name)) {
        return Err(format!("has no host {name:?}{}", suggestion(name, hosts())));
    }
    if !shape.hosts.is_empty() {
        let ranks: HashMap<_, _> =
            shape.hosts.iter().enumerate().rev().map(|(rank, host)| (host, rank)).collect();
        let rank =
            |candidates: &Vec<CandidateMember>| ranks.get(&candidates[0].member.host).copied();
        by_host.retain(|candidates| rank(candidates).is_some());
        by_host.sort_by_cached_key(rank);
    }
    // A step of no stated size runs on all of these hosts, so it cannot leave out a full member.
    let is_full = |candidate: &&CandidateMember| candidate.room == 0;
    if is_on_every_host(shape)
        && let Some((full, beside)) =
            by_host.iter().find_map(|all| Some((all.iter().find(is_full)?, all)))
        && (shape.tasks_per_node.is_none() || beside.iter().all(|candidate| candidate.room == 0))
    {
        return Err(format!("{NO_ROOM} on {}", full.member.host));
    }
    for candidates in &mut by_host {
        candidates.retain(|candidate| candidate.room > 0);
    }
    by_host.retain(|candidates| !candidates.is_empty());
    match by_host.is_empty() {
        true => Err(NO_ROOM.into()),
        false => Ok(by_host),
    }
}

/// Places the step's tasks on the hosts in turn. The error is in words that follow the job's id.
pub(super) fn place(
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
        let mut roomiest = Vec::from_iter(0..hosts.len());
        roomiest.sort_by_cached_key(|&position| Reverse(room_on(&hosts[position])));
        let kept = BTreeSet::from_iter(roomiest.into_iter().take(nodes as usize));
        hosts = (0..)
            .zip(hosts)
            .filter(|(position, _)| kept.contains(position))
            .map(|(_, it)| it)
            .collect();
    }

    let per_host = shape.tasks_per_node.unwrap_or(TASKS);
    let fitting = Vec::from_iter(hosts.iter().map(|candidates| per_host.min(room_on(candidates))));
    let allowed = match shape.sharing {
        Sharing::Own => fitting.clone(),
        Sharing::Overlap | Sharing::Launcher => vec![per_host; hosts.len()],
    };
    let own_tasks =
        |candidates: &Vec<CandidateMember>| candidates.iter().map(|it| it.member.tasks).sum();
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
            "has slots for {} such task(s), not {tasks}; start fewer tasks, or pass --overlap",
            sum(&allowed)
        ));
    } else if shape.nodes.is_some_and(|nodes| tasks < nodes) {
        return Err(format!("cannot put {tasks} task(s) on {} hosts", hosts.len()));
    }
    if shape.tasks.is_none()
        && let Some(short) = (0..hosts.len()).find(|&host| by_default[host] > allowed[host])
    {
        let (host, room, wanted) =
            (&hosts[short][0].member.host, allowed[short], by_default[short]);
        return Err(format!("has slots for {room} such task(s) on {host}, not {wanted}"));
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
    use xce_model::gpu::Gpu;
    use xce_model::host::Offer;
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
    fn a_step_of_no_stated_size_has_a_task_in_each_slot_or_is_refused() {
        let job = job("cpus=2 gpus-per-node=4 mem-per-node=1G");
        let step = |flags| StepShape { resources: options(flags), ..StepShape::default() };
        assert_eq!(last_of(&job, &[step("cpus=1 gpus=2")]).unwrap(), "1:01 1:23 2:01 3:01");
        for (too_much, refusal) in [
            ("gpus=3", "slots for 3 such task(s), not 4"),
            ("mem=600M", "slots for 3 such task(s), not 4"),
            ("cpus=1 gpus=3 mem=1M", "slots for 3 such task(s), not 4"),
            ("cpus=3", "for one such task on b"),
        ] {
            let error = last_of(&job, &[step(too_much)]).unwrap_err();
            assert!(error.contains(refusal), "{too_much}: {error}");
        }
        // Host `b` has room for all four tasks, but two of them belong on `a`.
        let on_a = StepShape { hosts: vec!["a".into()], ..tasks(3, "cpus=1") };
        assert!(last_of(&job, &[on_a, step("cpus=1")]).unwrap_err().contains("on a, not 2"));
    }

    #[test]
    fn each_group_of_tasks_sees_one_gpu() {
        let job = job("cpus=2 gpus-per-node=2");
        let step = |count, tasks_per_gpu| StepShape {
            hosts: vec!["a".into()],
            tasks_per_gpu,
            ..tasks(count, "cpus=1")
        };
        assert_eq!(last_of(&job, &[step(4, 2)]).unwrap(), "1:0 1:0 1:1 1:1");
        assert_eq!(last_of(&job, &[step(1, u32::MAX), step(2, 2)]).unwrap(), "1:1 1:1");
        assert!(last_of(&job, &[step(3, 1)]).unwrap_err().contains("slots for 2 such task(s)"));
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
