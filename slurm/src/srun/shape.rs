//! Translating the options of an `srun` inside a job into the shape of a step.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use xce_model::job::{JobOption, RosterEntry};
use xce_model::units::{Gpus, Size};
use xce_protocol::message::{Sharing, StepShape};

use super::{CpuBinding, GpuBinding, RunningJob};
use crate::flags::Flags;
use crate::request::{GpuRequest, Gres, NOT_CYCLIC, is_cyclic};
use crate::{values, warn};

pub struct Step {
    pub shape: StepShape,
    /// Without a binding, each task sees the GPUs that the controller gives it.
    pub gpu_binding: Option<GpuBinding>,
    pub cpu_binding: CpuBinding,
    /// Whether the step has only the CPUs that it asks for, and not all of the job's on its nodes.
    pub is_exact: bool,
}

/// `flags` has the options of the command line over those of the variables, and `given` the former alone.
pub fn of(job: &RunningJob, flags: &Flags, given: &Flags) -> Result<Step> {
    for (name, _) in flags.read("gres", Gres::parse)?.unwrap_or_default().others {
        ensure!(
            job.options().resources().any(|(held, _)| *held == name),
            "Invalid generic resource (gres) specification: job {} has no {name}",
            job.id
        );
    }
    let mut gpus = GpuRequest::of(flags)?;
    // The variables hold the job's total, which a step on some of the nodes cannot have.
    if !given.has("gpus") && job.options().gpus_per_node().is_some() && gpus.in_all != Some(0) {
        gpus.in_all = None;
    }
    let cpus = flags.read("cpus-per-task", values::count)?;
    let Spread { tasks, nodes, hosts, mut shape } = spread(job, (flags, given), &gpus, cpus)?;
    let (gpu_option, gpu_binding) = gpus_of(job, &gpus, (tasks, nodes))?;
    let per_gpu = |each: u64| match gpu_option {
        Some(JobOption::GpusPerNode(count)) => {
            each.saturating_mul(count.into()).div_ceil((tasks / nodes).into())
        }
        Some(JobOption::Gpus(count)) => each.saturating_mul(count.devices().into()),
        _ => 0,
    };
    let asks_for_exact = flags.has_any(&["exact", "exclusive"]);
    let for_gpus = (if asks_for_exact && gpus.per_task.is_some() { flags } else { given })
        .read("cpus-per-gpu", values::count)?
        .filter(|_| per_gpu(1) > 0)
        .map(|each| per_gpu(each.into()).try_into().unwrap_or(u32::MAX));
    let cpus = cpus.or(for_gpus);
    let is_exact = cpus.is_some() || asks_for_exact;
    let cpus = cpus.unwrap_or(1).max(1);
    if !flags.has("overcommit") {
        check_room(job, &hosts, (tasks, nodes), cpus)?;
    }
    if flags.has_any(&["overlap", "overcommit"]) {
        shape.sharing = Sharing::Overlap;
    }
    shape.resources.set(JobOption::Cpus(if flags.has("overcommit") { 1 } else { cpus }));
    if !is_exact {
        shape.resources.set(JobOption::Exclusive);
    }
    let held = if is_exact { Cpus::PerTask(cpus) } else { all_cpus(job, &hosts, tasks) };
    shape.resources.extend(memory_of(job, flags, held, gpu_option.as_ref())?);
    shape.resources.extend(gpu_option);
    let chosen = flags.read("gpu-bind", GpuBinding::parse)?;
    Ok(Step {
        shape,
        gpu_binding: chosen.or(gpu_binding),
        cpu_binding: CpuBinding::of(flags)?,
        is_exact,
    })
}

/// A step's tasks and nodes, and the hosts that the nodes may be.
struct Spread {
    tasks: u32,
    nodes: u32,
    hosts: Vec<RosterEntry>,
    shape: StepShape,
}

fn spread(
    job: &RunningJob,
    (flags, given): (&Flags, &Flags),
    gpus: &GpuRequest,
    cpus: Option<u32>,
) -> Result<Spread> {
    let count = |name| flags.read(name, values::count);
    let mut per_node = count("ntasks-per-node")?;
    let (usable, listed) = usable_hosts(job, flags)?;
    let mut nodes = count_nodes(flags, given, usable.len() as u32, listed)?;

    let by_cpus = |each: u32| {
        usable.iter().take(nodes as usize).map(|host| job.counted_cpus(host) / each).sum::<u32>()
    };
    let by_gpus = || {
        gpus.implied_tasks(nodes).or(gpus.tasks_per_gpu.map(|each| each.saturating_mul(job.gpus)))
    };
    let tasks = count("ntasks")?.or(per_node.map(|each| each.saturating_mul(nodes)));
    let tasks = tasks
        .or_else(by_gpus)
        .or(cpus.map(|each| by_cpus(each).max(nodes)))
        .unwrap_or(nodes)
        .max(1);
    nodes = nodes.min(tasks);
    ensure!(
        nodes as usize <= usable.len(),
        "Only allocated {} nodes asked for {nodes}",
        usable.len()
    );
    if let Some(most) = per_node.take_if(|most| most.saturating_mul(nodes) < tasks) {
        warn(format_args!(
            "{tasks} tasks do not fit on {nodes} node(s) with --ntasks-per-node={most}, which is ignored"
        ));
    }
    ensure!(!is_cyclic(flags)? || nodes == 1 || nodes == tasks, "{NOT_CYCLIC}");

    let is_chosen = listed > 0 || flags.has("relative");
    let mut hosts = if is_chosen { usable[..nodes as usize].to_vec() } else { usable };
    if listed > 0 {
        hosts.sort_by_key(|host| host.id);
    }
    let is_limited = is_chosen || hosts.len() < job.hosts.len();
    let shape = StepShape {
        tasks: Some(tasks),
        nodes: Some(nodes),
        tasks_per_node: per_node,
        hosts: hosts.iter().filter(|_| is_limited).map(|host| host.host.clone()).collect(),
        ..StepShape::default()
    };
    Ok(Spread { tasks, nodes, hosts, shape })
}

fn check_room(
    job: &RunningJob,
    hosts: &[RosterEntry],
    (tasks, nodes): (u32, u32),
    cpus: u32,
) -> Result<()> {
    let mut room = Vec::from_iter(hosts.iter().map(|host| job.counted_cpus(host) / cpus));
    room.sort_unstable_by(|one, other| other.cmp(one));
    let room = &room[..nodes as usize];
    ensure!(
        !room.contains(&0) && tasks <= room.iter().sum(),
        "Unable to create step for job {}: More processors requested than permitted",
        job.id
    );
    Ok(())
}

/// What a step holds that has all of the job's CPUs on its nodes.
fn all_cpus(job: &RunningJob, hosts: &[RosterEntry], tasks: u32) -> Cpus {
    let least_on_node = hosts.iter().map(|host| job.counted_cpus(host)).min().unwrap_or(1);
    let of_each_slot = job.options().cpus().unwrap_or(1);
    let in_job: u32 = job.hosts.iter().map(|host| job.counted_cpus(host)).sum();
    let is_uneven = hosts.iter().any(|host| job.counted_cpus(host) != least_on_node);
    match is_uneven && in_job == tasks.saturating_mul(of_each_slot) {
        true => Cpus::PerTask(of_each_slot),
        false => Cpus::All { least_on_node },
    }
}

/// The job's hosts that the step may use, and how many of the first it must.
fn usable_hosts(job: &RunningJob, flags: &Flags) -> Result<(Vec<RosterEntry>, u32)> {
    let excluded = flags.read("exclude", values::hosts)?.unwrap_or_default();
    let listed = flags
        .read("nodelist", values::hosts)?
        .or(flags.read("nodefile", values::hosts_in_file)?)
        .unwrap_or_default();
    let (job_hosts, mut passed_over) = (job.hosts_by_name(), HashSet::<_>::from_iter(&excluded));
    let mut usable = Vec::new();
    for name in &listed {
        match job_hosts.get(name.as_str()) {
            Some(&host) if !passed_over.contains(name) => usable.push(host.clone()),
            _ => bail!("Requested node configuration is not available: the step cannot use {name}"),
        }
    }
    passed_over.extend(&listed);
    let first = flags
        .text("relative")
        .map(|text| text.parse().context("--relative"))
        .transpose()?
        .unwrap_or(0);
    let (before, after) = job
        .hosts
        .split_at_checked(first)
        .filter(|(_, after)| !after.is_empty())
        .context("--relative: the job has too few nodes")?;
    let others = after.iter().chain(before).filter(|host| !passed_over.contains(&host.host));
    usable.extend(others.cloned());
    ensure!(!usable.is_empty(), "--exclude leaves none of the job's nodes");
    Ok((usable, listed.len() as u32))
}

fn count_nodes(flags: &Flags, given: &Flags, usable: u32, listed: u32) -> Result<u32> {
    Ok(match flags.read("nodes", values::node_range)? {
        Some((least, most)) if given.has("nodes") => usable.clamp(least, most),
        Some((_, most)) => most.max(listed).min(usable),
        None if listed > 0 => listed,
        None => usable,
    })
}

/// What the step takes of the job's GPUs, and how they are bound unless `--gpu-bind` says otherwise.
fn gpus_of(
    job: &RunningJob,
    asked: &GpuRequest,
    (tasks, nodes): (u32, u32),
) -> Result<(Option<JobOption>, Option<GpuBinding>)> {
    let of_job =
        job.options().slurm().and_then(|slurm| slurm.step_gpus).or(job.options().gpus_per_node());
    let per_task = asked.per_task.filter(|&each| each > 0);
    let mut binding =
        per_task.map(GpuBinding::PerTask).or(asked.tasks_per_gpu.map(GpuBinding::Single));
    let (option, total) = match (asked.per_node, asked.per_task, asked.in_all, asked.tasks_per_gpu)
    {
        (Some(each), ..) => (JobOption::GpusPerNode(each), each.saturating_mul(nodes)),
        (None, Some(each), ..) => (JobOption::Gpus(Gpus::whole(each)), each.saturating_mul(tasks)),
        (None, None, Some(total), _) if total.is_multiple_of(nodes) => {
            (JobOption::GpusPerNode(total / nodes), total)
        }
        (None, None, Some(total), _) if total.is_multiple_of(tasks) => {
            binding.get_or_insert(GpuBinding::None);
            (JobOption::Gpus(Gpus::whole(total / tasks)), total)
        }
        (None, None, Some(_), _) => {
            bail!("--gpus: a step's GPUs must divide evenly among its nodes, or among its tasks")
        }
        (None, None, None, Some(each)) => {
            let on_node = tasks.div_ceil(nodes).div_ceil(each);
            (JobOption::GpusPerNode(on_node), on_node.saturating_mul(nodes))
        }
        (None, None, None, None) => return Ok((of_job.map(JobOption::GpusPerNode), None)),
    };
    ensure!(
        total <= job.gpus,
        "Invalid generic resource (gres) specification: job {} has {} GPU(s), not {total}",
        job.id,
        job.gpus
    );
    Ok((Some(option), binding))
}

/// The CPUs that a step holds.
#[derive(Clone, Copy)]
enum Cpus {
    PerTask(u32),
    All { least_on_node: u32 },
}

/// The memory that the step keeps from others. Unless it says otherwise, that is what its job asked for
/// each node, each CPU or each GPU.
fn memory_of(
    job: &RunningJob,
    flags: &Flags,
    cpus: Cpus,
    gpus: Option<&JobOption>,
) -> Result<Option<JobOption>> {
    let size = |name| {
        anyhow::Ok(
            flags
                .read(name, values::mebibytes)?
                .map(|mebibytes| mebibytes.saturating_mul(values::MIB)),
        )
    };
    let times = |bytes: u64, count: u32| {
        Some(Size(bytes.saturating_mul(count.into()))).filter(|size| size.0 >= values::MIB)
    };
    let for_each_task =
        |bytes, count| times(bytes, count).filter(|_| !flags.has("overcommit")).map(JobOption::Mem);
    let for_each_node =
        |bytes, count| times(bytes, count).map(|size| JobOption::MemPerNode(Some(size)));
    let options = job.options();
    let of_job = options.mem().map(|mem| mem.0 / u64::from(options.cpus().unwrap_or(1)));
    Ok(match (size("mem")?, size("mem-per-cpu")?, size("mem-per-gpu")?, cpus) {
        (Some(bytes), ..) => for_each_node(bytes, 1),
        (_, Some(each), _, Cpus::PerTask(cpus)) => for_each_task(each, cpus),
        (_, Some(each), _, Cpus::All { .. }) if of_job == Some(each) => {
            Some(JobOption::MemPerNode(None))
        }
        (_, Some(each), _, Cpus::All { least_on_node }) => {
            let most = options.mem_per_node().flatten().map_or(u64::MAX, |mem| mem.0);
            for_each_node(each.saturating_mul(least_on_node.into()).min(most.max(each)), 1)
        }
        (_, _, Some(each), _) => match gpus {
            Some(JobOption::GpusPerNode(count)) => for_each_node(each, *count),
            Some(JobOption::Gpus(count)) => for_each_task(each, count.devices()),
            _ => None,
        },
        (.., Cpus::PerTask(cpus)) if options.mem_per_node().is_none() => {
            of_job.and_then(|each| for_each_task(each, cpus))
        }
        _ => (of_job.is_some() || options.mem_per_node().is_some())
            .then_some(JobOption::MemPerNode(None)),
    })
}
