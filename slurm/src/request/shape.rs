//! The shape of a job: its tasks and nodes, and the CPUs, GPUs and memory of each.

use anyhow::{Context, Result, anyhow, ensure};
use xce_model::host::HostInfo;
use xce_model::hostlist;
use xce_model::job::JobOption;
use xce_model::units::Size;

use super::{JobRequest, gpu_count, gres, node_count};
use crate::values;

/// How many tasks there are, and on how many hosts if that is fixed.
#[derive(Clone, Copy)]
pub struct JobShape {
    pub tasks: u32,
    pub nodes: Option<u32>,
    /// The job needs a fixed number of nodes, and its options name none.
    pub are_nodes_assumed: bool,
    cpus: u32,
    gpus: WholeGpus,
    /// The GPUs that the job asks for in all, if they are divided among its nodes.
    pub gpus_to_divide: Option<u32>,
}

#[derive(Clone, Copy)]
enum WholeGpus {
    PerTask(u32),
    PerNode(u32),
}

impl JobShape {
    pub const ONE_TASK: Self = Self {
        tasks: 1,
        nodes: None,
        are_nodes_assumed: false,
        cpus: 1,
        gpus: WholeGpus::PerTask(0),
        gpus_to_divide: None,
    };

    /// The fewest of these hosts that could hold the job, or a few more if that lets the job's GPUs
    /// divide evenly.
    pub fn nodes_needed(&self, hosts: &[HostInfo]) -> Option<u32> {
        let needs_gpus = !matches!(self.gpus, WholeGpus::PerTask(0) | WholeGpus::PerNode(0));
        let offers = hosts.iter().map(|host| &host.offer);
        let offers = Vec::from_iter(offers.filter(|offer| !needs_gpus || !offer.gpus.is_empty()));
        let most_tasks = offers.iter().map(|offer| offer.cpus).max()? / self.cpus;
        let for_cpus = self.tasks.div_ceil(Some(most_tasks).filter(|&most| most > 0)?);
        let Some(gpus) = self.gpus_to_divide else { return Some(for_cpus) };
        let most_gpus = offers.iter().map(|offer| offer.gpus.len() as u32).max()?;
        let least = for_cpus.max(gpus.div_ceil(most_gpus.max(1)));
        let mut possible = least..=self.tasks.min(offers.len() as u32);
        Some(possible.find(|&nodes| gpus.is_multiple_of(nodes)).unwrap_or(least))
    }
}

impl WholeGpus {
    /// A task's part of an amount that is asked for each GPU, on the node with the fewest tasks.
    fn part_of_task(self, per_gpu: u64, least_tasks_per_node: u32) -> u64 {
        match self {
            Self::PerTask(count) => per_gpu.saturating_mul(count.into()),
            Self::PerNode(count) => {
                per_gpu.saturating_mul(count.into()).div_ceil(least_tasks_per_node.into())
            }
        }
    }
}

impl JobRequest<'_> {
    /// Works out the tasks, nodes, CPUs and GPUs. A request by node is spread over `assumed` nodes,
    /// unless the options say how many.
    pub(super) fn shape(&mut self, assumed: u32) -> Result<JobShape> {
        let flags = self.flags;
        let count = |name| flags.read(name, values::count);
        let (per_node, listed) =
            (count("ntasks-per-node")?, flags.read("nodelist", hostlist::expand)?);
        let (counted, listed) =
            (flags.read("nodes", node_count)?, listed.map(|hosts| hosts.len() as u32));
        ensure!(
            counted.zip(listed).is_none_or(|(counted, listed)| counted <= listed),
            "--nodelist: a job stays within its list in XCE, so it must have as many hosts as --nodes"
        );
        let mut nodes = counted.or(listed);
        let gres = gres(flags)?;
        let on_each_node = flags.read("gpus-per-node", gpu_count)?.or(gres);
        let (mut in_all, each) =
            (flags.read("gpus", gpu_count)?, flags.read("gpus-per-task", gpu_count)?);
        let implied = per_node.map(|each| each.saturating_mul(nodes.unwrap_or(1)));
        let per_gpu = count("ntasks-per-gpu")?;
        if let Some(per_gpu) = per_gpu {
            ensure!(each.is_none(), "--ntasks-per-gpu cannot go with --gpus-per-task");
            if in_all.is_none() && on_each_node.is_none() {
                let tasks = count("ntasks")?.or(implied);
                let tasks =
                    tasks.context("--ntasks-per-gpu needs --ntasks, or a number of GPUs")?;
                in_all = Some((None, tasks.div_ceil(per_gpu)));
            }
        }
        let all_gpus = |nodes: Option<u32>| match &on_each_node {
            Some((_, count)) => count.saturating_mul(nodes.unwrap_or(1)),
            None => in_all.as_ref().map_or(0, |(_, count)| *count),
        };

        let by_gpus = per_gpu.map(|each| each.saturating_mul(all_gpus(nodes)));
        let given = count("ntasks")?.or(implied).or(by_gpus);
        let tasks = given.or(nodes).unwrap_or(1).max(1);
        // What is asked by node, or does not divide among the tasks, needs a known number of nodes.
        let asks_by_node = on_each_node.is_some()
            || (each.is_none() && !all_gpus(nodes).is_multiple_of(tasks))
            || ["mem", "tmp", "exclusive"].iter().any(|name| flags.has(name));
        let are_nodes_assumed = asks_by_node && nodes.is_none() && per_node.is_none();
        nodes =
            nodes.or(per_node.map(|most| tasks.div_ceil(most))).or(asks_by_node.then_some(assumed));
        nodes = nodes.map(|nodes| nodes.min(tasks));
        ensure!(
            per_node.zip(nodes).is_none_or(|(most, nodes)| tasks.div_ceil(nodes) <= most),
            "--ntasks is more than --nodes and --ntasks-per-node allow"
        );

        let total = all_gpus(nodes);
        let gpus = match (&each, nodes) {
            (Some((_, count)), _) => WholeGpus::PerTask(*count),
            (None, Some(nodes)) if total.is_multiple_of(nodes) => WholeGpus::PerNode(total / nodes),
            (None, _) if total.is_multiple_of(tasks) => WholeGpus::PerTask(total / tasks),
            // All of a job's nodes have the same GPUs, and a share of one could go to another job.
            (None, _) => WholeGpus::PerNode(total.div_ceil(nodes.unwrap_or(1))),
        };
        let is_divided = on_each_node.is_none() && matches!(gpus, WholeGpus::PerNode(1..));
        let gpus_to_divide = is_divided.then_some(total);
        // A model alone would ask for one GPU, so it does not go with a count of 0.
        let asked = [each, on_each_node, in_all].into_iter().flatten();
        if let Some(model) = asked.filter(|(_, count)| *count > 0).find_map(|(model, _)| model) {
            self.set("gres", "gpu-model", model)?;
        }
        let part = |each: u32| gpus.part_of_task(each.into(), tasks / nodes.unwrap_or(1));
        let for_gpus = count("cpus-per-gpu")?.map(|each| part(each).try_into().unwrap_or(u32::MAX));
        let cpus = count("cpus-per-task")?.or(for_gpus.filter(|&cpus| cpus > 0));

        for (name, value) in [
            ("NTASKS", given),
            ("NPROCS", given),
            ("NTASKS_PER_NODE", per_node),
            ("NTASKS_PER_GPU", per_gpu),
            ("CPUS_PER_TASK", cpus),
        ] {
            if let Some(value) = value {
                self.variable(&format!("SLURM_{name}"), value.to_string());
            }
        }
        let cpus = cpus.unwrap_or(1);
        Ok(JobShape { tasks, nodes, are_nodes_assumed, cpus, gpus, gpus_to_divide })
    }

    /// Sets the options for the job's shape, in place of those for an earlier shape.
    pub(super) fn amounts(&mut self) -> Result<()> {
        use JobOption::{Gpus, GpusPerNode, Mem, MemPerNode};
        let (flags, JobShape { tasks, nodes, cpus, gpus, .. }) = (self.flags, self.shape);
        self.options.retain(|it| !matches!(it, Gpus(_) | GpusPerNode(_) | Mem(_) | MemPerNode(_)));
        if tasks > 1 {
            self.set("ntasks", "tasks", tasks.to_string())?;
            if let Some(nodes) = nodes {
                self.set("nodes", "nodes", nodes.to_string())?;
            }
        }
        self.options.set(JobOption::Cpus(cpus));
        match gpus {
            WholeGpus::PerTask(0) | WholeGpus::PerNode(0) => {}
            WholeGpus::PerTask(count) => self.set("gpus", "gpus", count.to_string())?,
            WholeGpus::PerNode(count) => self.set("gres", "gpus-per-node", count.to_string())?,
        }

        let size = |name| flags.read(name, values::mebibytes);
        let (by_node, by_cpu, by_gpu) = (size("mem")?, size("mem-per-cpu")?, size("mem-per-gpu")?);
        ensure!(
            [by_node, by_cpu, by_gpu].iter().flatten().count() < 2,
            "--mem, --mem-per-cpu and --mem-per-gpu exclude each other"
        );
        if let Some(mem) = by_node {
            self.variable("SLURM_MEM_PER_NODE", mem.to_string());
        }
        if let Some(mem) = by_cpu {
            self.variable("SLURM_MEM_PER_CPU", mem.to_string());
        }
        // The node with the fewest tasks must still get all that was asked for.
        let least_tasks = tasks / nodes.unwrap_or(1);
        let share = |on_node: u64| on_node.div_ceil(least_tasks.into());
        let bytes = |mebibytes: Option<u64>| {
            mebibytes.filter(|&m| m > 0).map(|m| Size(m.saturating_mul(1 << 20)))
        };
        let times = |each: Option<u64>, count: u32| bytes(Some(each?.saturating_mul(count.into())));
        self.options.extend(times(by_cpu, cpus).map(Mem));
        self.options.extend(match gpus {
            WholeGpus::PerTask(count) => times(by_gpu, count).map(Mem),
            WholeGpus::PerNode(count) => times(by_gpu, count).map(|mem| MemPerNode(Some(mem))),
        });
        if by_node.is_some() {
            // To Slurm, 0 is all of the node's memory.
            self.options.set(MemPerNode(bytes(by_node)));
        }
        self.options.extend(bytes(size("tmp")?.map(share)).map(JobOption::Disk));
        ensure!(
            flags.text("exclusive").is_none_or(|how| how.is_empty()),
            "--exclusive takes no value in XCE"
        );
        if flags.has("exclusive") {
            self.options.set(JobOption::Exclusive);
        }

        for licence in flags.list("licenses") {
            let (name, count) = licence.split_once([':', '*']).unwrap_or((&licence, "1"));
            let count = values::count(count).map_err(|cause| anyhow!("--licenses: {cause}"))?;
            self.set("licenses", "resource-per-job", format!("{name}={count}"))?;
        }
        Ok(())
    }
}
