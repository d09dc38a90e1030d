//! Translating the options of an `srun` inside a job into the shape of a step.

use anyhow::{Result, anyhow, bail, ensure};
use xce_model::JobRef;
use xce_model::hostlist;
use xce_model::job::{JobInfo, JobOption, variables};
use xce_model::units::Gpus;
use xce_protocol::message::{Sharing, StepShape};
use xceclient::Client;

use crate::flags::Flags;
use crate::job_helper::{TASKS_PER_GPU, variable};
use crate::{request, values};

/// The options with which a step chooses its GPUs.
pub const GPU_OPTIONS: [&str; 5] =
    ["gres", "gpus", "gpus-per-node", "gpus-per-task", "ntasks-per-gpu"];

/// What a step asks of its job's GPUs.
#[derive(Clone, Copy, PartialEq, Eq)]
enum StepGpus {
    /// Each task has the GPUs that the job has for a task.
    AsInJob,
    PerTask(u32),
    PerNode(u32),
    InAll(u32),
}

impl StepGpus {
    fn of(flags: &Flags) -> Result<Self> {
        let read = |name| anyhow::Ok(flags.read(name, request::gpu_count)?.map(|(_, count)| count));
        let is_none = flags.text("gres").is_some_and(|gres| gres == "none");
        let gres = request::gres(flags)?.map(|(_, count)| count).or(is_none.then_some(0));
        Ok(match (read("gpus-per-task")?, read("gpus-per-node")?.or(gres), read("gpus")?) {
            (Some(count), ..) => Self::PerTask(count),
            (_, Some(count), _) => Self::PerNode(count),
            (.., Some(0)) => Self::PerNode(0),
            (.., Some(count)) => Self::InAll(count),
            (None, None, None) => Self::AsInJob,
        })
    }
}

/// The step's shape, and the hosts that the step may use.
pub fn of(client: &Client, job: JobRef, flags: &Flags) -> Result<(StepShape, Vec<String>)> {
    let (detail, roster) = (client.job(job), client.members(job, None));
    let (info, roster) =
        (detail.wait()?.info, roster.wait()?.ok_or_else(|| anyhow!("job {job} has ended"))?);
    check_amounts(flags, &info)?;
    let excluded = flags.read("exclude", hostlist::expand)?.unwrap_or_default();
    let listed = flags.read("nodelist", hostlist::expand)?;
    let is_limited = listed.is_some() || !excluded.is_empty();
    let mut hosts =
        listed.unwrap_or_else(|| roster.hosts().iter().map(|(host, _)| host.to_string()).collect());
    hosts.retain(|host| !excluded.contains(host));
    let usable = roster.hosts().into_iter().filter(|(host, _)| hosts.iter().any(|it| it == host));
    let slots = Vec::from_iter(usable.map(|(_, slots)| slots));

    let mut shape = StepShape {
        tasks: flags.read("ntasks", values::count)?,
        nodes: flags.read("nodes", request::node_count)?,
        tasks_per_node: flags.read("ntasks-per-node", values::count)?,
        hosts: if is_limited { hosts.clone() } else { Vec::new() },
        now: flags.has("immediate"),
        ..StepShape::default()
    };
    add_gpus(&mut shape, flags, &info, &slots)?;
    add_cpus(&mut shape, flags, &info, &slots)?;
    Ok((shape, hosts))
}

/// How many tasks the step has on hosts with these slots, unless that depends on which of the hosts
/// it gets.
fn task_count(shape: &StepShape, slots: &[u32]) -> Option<u32> {
    let hosts = shape.nodes.unwrap_or(slots.len() as u32);
    let by_node = shape.tasks_per_node.map(|each| each.saturating_mul(hosts));
    let as_the_job = (hosts as usize == slots.len()).then(|| slots.iter().sum());
    shape.tasks.or(by_node).or(as_the_job)
}

fn add_gpus(shape: &mut StepShape, flags: &Flags, job: &JobInfo, slots: &[u32]) -> Result<()> {
    let gpus = StepGpus::of(flags)?;
    if let Some(each) = flags.read("ntasks-per-gpu", values::count)? {
        return group_by_gpu(shape, each, gpus, job, slots);
    }
    let option = match gpus {
        StepGpus::AsInJob => {
            let of_job = variable(TASKS_PER_GPU).filter(|_| !flags.has("jobid"));
            shape.tasks_per_gpu = of_job.and_then(|each| each.parse().ok()).unwrap_or(0);
            None
        }
        StepGpus::PerTask(count) => {
            let needed = count.saturating_mul(task_count(shape, slots).unwrap_or(1));
            let has = job.gpus.devices();
            ensure!(
                needed <= has,
                "--gpus-per-task: job {} has {has} GPU(s), not {needed}",
                job.id
            );
            Some(JobOption::Gpus(Gpus::whole(count)))
        }
        StepGpus::PerNode(count) => Some(JobOption::GpusPerNode(count)),
        StepGpus::InAll(count) => Some(divide_gpus(shape, count, slots)?),
    };
    shape.resources.extend(option);
    Ok(())
}

/// Applies `--ntasks-per-gpu`. A step that names no number of tasks gets that number from its GPUs.
fn group_by_gpu(
    shape: &mut StepShape,
    each: u32,
    gpus: StepGpus,
    job: &JobInfo,
    slots: &[u32],
) -> Result<()> {
    shape.tasks_per_gpu = each;
    let is_sized = shape.tasks.is_some() || shape.tasks_per_node.is_some();
    let most = match gpus {
        StepGpus::PerTask(_) => bail!("--ntasks-per-gpu cannot go with --gpus-per-task"),
        StepGpus::PerNode(0) => bail!("--ntasks-per-gpu needs GPUs"),
        StepGpus::PerNode(count) => {
            let most = count.saturating_mul(each);
            shape.tasks_per_node = Some(shape.tasks_per_node.map_or(most, |own| own.min(most)));
            return Ok(());
        }
        StepGpus::InAll(count) => count.saturating_mul(each),
        StepGpus::AsInJob => {
            let is_on_every_host = shape.nodes.is_none() && shape.hosts.is_empty();
            if is_sized || !is_on_every_host || variable("SLURM_NTASKS").is_some() {
                return Ok(());
            }
            job.gpus.devices().saturating_mul(each)
        }
    };
    ensure!(most > 0, "--ntasks-per-gpu: job {} has no GPUs", job.id);
    if !is_sized {
        shape.tasks = Some(most);
    }
    ensure!(
        task_count(shape, slots).is_none_or(|tasks| tasks <= most),
        "--ntasks is more than --gpus and --ntasks-per-gpu allow"
    );
    Ok(())
}

/// Turns the step's total of GPUs into a request for each node, or else for each task.
fn divide_gpus(shape: &mut StepShape, total: u32, slots: &[u32]) -> Result<JobOption> {
    let tasks = task_count(shape, slots);
    let by_tasks = match shape.tasks_per_node {
        Some(most) => tasks.map(|tasks| tasks.div_ceil(most)),
        None => tasks,
    };
    // As in Slurm, every node of the step has at least one of the GPUs.
    let nodes = shape.nodes.unwrap_or(total.min(slots.len() as u32).min(by_tasks.unwrap_or(1)));
    let per_task = tasks.filter(|&tasks| total.is_multiple_of(tasks)).map(|tasks| total / tasks);
    // Hosts with unequal slots may have unequal GPUs too.
    let is_uneven = nodes > 1 && slots.iter().any(|&count| count != slots[0]);
    match per_task {
        Some(count) if is_uneven || !total.is_multiple_of(nodes) => {
            Ok(JobOption::Gpus(Gpus::whole(count)))
        }
        _ if total.is_multiple_of(nodes) => {
            (shape.tasks, shape.nodes) = (tasks, Some(nodes));
            Ok(JobOption::GpusPerNode(total / nodes))
        }
        _ => bail!("--gpus: a step's GPUs must divide evenly among its nodes, or among its tasks"),
    }
}

/// Sets the step's CPUs, and whether it shares them with other steps.
fn add_cpus(shape: &mut StepShape, flags: &Flags, job: &JobInfo, slots: &[u32]) -> Result<()> {
    let (tasks, each) = (task_count(shape, slots), flags.read("cpus-per-task", values::count)?);
    let here: u64 = variable(variables::CPUS).and_then(|cpus| cpus.parse().ok()).unwrap_or(0);
    let has = u64::from(job.cpus).max(here.saturating_mul(slots.len() as u64));
    let needed = u64::from(tasks.unwrap_or(1)) * u64::from(each.unwrap_or(1));
    let overcommits = flags.has("overcommit");
    ensure!(
        needed <= has || overcommits,
        "More processors requested than permitted: {needed}, of job {}'s {has}",
        job.id
    );
    // More tasks than the job has may still fit its CPUs, as when it has asked for whole hosts.
    let outnumbers = !slots.is_empty() && tasks.is_some_and(|tasks| tasks > slots.iter().sum());
    // A step that overlaps would not keep the GPUs that it names from other steps.
    let names_gpus = GPU_OPTIONS.iter().any(|name| flags.has(name));
    if flags.has("overlap") || (outnumbers && (overcommits || !names_gpus)) {
        shape.sharing = Sharing::Overlap;
    }
    let least = (outnumbers && shape.sharing == Sharing::Own).then_some(1);
    shape.resources.extend(each.filter(|_| !overcommits).or(least).map(JobOption::Cpus));
    Ok(())
}

/// Refuses a step that asks for more memory or GPUs than its job has.
fn check_amounts(flags: &Flags, job: &JobInfo) -> Result<()> {
    for name in ["mem", "mem-per-cpu"] {
        let asked = flags.read(name, values::mebibytes)?.unwrap_or(0);
        if let Some(has) = job.mem.filter(|has| asked > has.0 >> 20) {
            bail!("--{name}: job {} has only {has} of memory", job.id);
        }
    }
    let counts = ["gpus", "gpus-per-node", "gpus-per-task"]
        .map(|name| Ok((name, flags.read(name, request::gpu_count)?)));
    for count in counts.into_iter().chain([request::gres(flags).map(|gpus| ("gres", gpus))]) {
        if let (name, Some((_, asked))) = count? {
            let has = job.gpus.devices();
            ensure!(asked <= has, "--{name}: job {} has {has} GPU(s)", job.id);
        }
    }
    Ok(())
}
