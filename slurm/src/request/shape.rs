//! The shape of a job: its nodes and tasks, and the CPUs, GPUs and memory of each.

use anyhow::{Context, Result, ensure};
use xce_model::host::Offer;
use xce_model::job::{Extent, JobOption};
use xce_model::units::{Gpus, Size};

use super::{GpuRequest, Gres, JobRequest};
use crate::flags::Flags;
use crate::values::{self, MIB};
use crate::warn;

#[derive(Clone, Copy)]
enum MemoryPer {
    Node(u64),
    Cpu(u64),
    Gpu(u64),
}

/// The options that shape a job, as numbers.
struct Asked {
    nodes: Option<(u32, u32)>,
    tasks: Option<u32>,
    tasks_per_node: Option<u32>,
    cpus_per_task: Option<u32>,
    cpus_per_gpu: Option<u32>,
    least_cpus: Option<u32>,
    gpus: GpuRequest,
    mem: Option<MemoryPer>,
    disk: Option<u64>,
    resources: Vec<(String, u64)>,
    is_exclusive: bool,
    overcommits: bool,
}

impl Asked {
    fn of(flags: &Flags, listed_hosts: Option<u32>) -> Result<Self> {
        let (count, size) =
            (|name| flags.read(name, values::count), |name| flags.read(name, values::mebibytes));
        let mem = [
            size("mem")?.map(MemoryPer::Node),
            size("mem-per-cpu")?.map(MemoryPer::Cpu),
            size("mem-per-gpu")?.map(MemoryPer::Gpu),
        ];
        ensure!(
            mem.iter().flatten().count() < 2,
            "--mem, --mem-per-cpu and --mem-per-gpu exclude each other"
        );
        flags.allow_only("exclusive", &[""])?;
        let mut asked = Self {
            nodes: flags.read("nodes", values::node_range)?,
            tasks: count("ntasks")?,
            tasks_per_node: count("ntasks-per-node")?,
            cpus_per_task: count("cpus-per-task")?,
            cpus_per_gpu: count("cpus-per-gpu")?,
            least_cpus: count("mincpus")?,
            gpus: GpuRequest::of(flags)?.without_zeros(),
            mem: mem.into_iter().flatten().next(),
            disk: size("tmp")?,
            resources: flags.read("gres", Gres::parse)?.unwrap_or_default().others,
            is_exclusive: flags.has("exclusive"),
            overcommits: flags.has("overcommit"),
        };
        ensure!(
            asked.cpus_per_task.is_none() || asked.cpus_per_gpu.is_none(),
            "--cpus-per-gpu cannot go with --cpus-per-task"
        );
        if let Some(listed) = listed_hosts {
            let (least, most) = asked.nodes.unwrap_or((listed, listed));
            ensure!(
                least <= listed,
                "--nodelist: a job stays within its list in XCE, so it must have as many hosts as --nodes"
            );
            asked.nodes = Some((listed.min(most), listed.min(most)));
        }
        asked.settle_gpus()?;
        Ok(asked)
    }

    /// Works out the numbers of nodes, tasks and GPUs that follow from each other.
    fn settle_gpus(&mut self) -> Result<()> {
        if let Some((total, each)) = self.gpus.in_all.zip(self.gpus.per_node) {
            let nodes = total / each;
            let is_allowed = self.nodes.is_none_or(|(least, most)| (least..=most).contains(&nodes));
            ensure!(
                total.is_multiple_of(each) && is_allowed,
                "--gpus must be --gpus-per-node times the number of nodes"
            );
            self.nodes = Some((nodes, nodes));
        }
        let nodes = self.nodes.map(|(least, _)| least);
        let by_node = self.tasks_per_node.map(|each| each.saturating_mul(nodes.unwrap_or(1)));
        let by_gpus = self.gpus.implied_tasks(nodes.unwrap_or(1));
        if let Some((total, each)) = self.gpus.in_all.zip(self.gpus.per_task) {
            let agrees =
                total.is_multiple_of(each) && self.tasks.is_none_or(|tasks| Some(tasks) == by_gpus);
            ensure!(agrees, "--gpus must be --gpus-per-task times the number of tasks");
            self.tasks = by_gpus;
        }
        self.tasks = self.tasks.or(by_node).or(by_gpus);
        if self.gpus.per_task.is_some() {
            self.tasks = self.tasks.or(nodes);
        }
        if let Some(each) = self.gpus.tasks_per_gpu.filter(|_| by_gpus.is_none()) {
            let tasks =
                self.tasks.context("--ntasks-per-gpu needs --ntasks, or a number of GPUs")?;
            self.gpus.in_all = Some(tasks.div_ceil(each));
        }
        let least_nodes = nodes.unwrap_or(1).min(self.tasks.unwrap_or(u32::MAX));
        ensure!(
            self.gpus.in_all.is_none_or(|total| total >= least_nodes),
            "--gpus must be at least one for each node"
        );
        Ok(())
    }

    /// The GPUs in all, if they must be divided among the nodes.
    fn gpus_to_divide(&self) -> Option<u32> {
        self.gpus.in_all.filter(|_| self.gpus.per_node.is_none() && self.gpus.per_task.is_none())
    }

    fn most_tasks_per_node(&self) -> Option<u32> {
        let by_gpus =
            self.gpus.per_node.zip(self.gpus.per_task).map(|(on_node, each)| on_node / each);
        self.tasks_per_node.into_iter().chain(by_gpus).min()
    }

    /// Whether anything is asked for each node, so that the job's nodes must be counted.
    fn is_by_node(&self) -> bool {
        self.gpus.per_node.or(self.gpus_to_divide()).or(self.least_cpus).is_some()
            || matches!(self.mem, Some(MemoryPer::Node(_)))
            || self.disk.is_some()
            || !self.resources.is_empty()
            || self.is_exclusive
    }

    fn tasks_fitting(&self, offer: &Offer) -> u32 {
        let cpus = self.cpus_per_task.unwrap_or(1);
        let by_gpus = self.gpus.per_task.map(|each| offer.gpus.len() as u32 / each);
        let by_mem = match self.mem {
            Some(MemoryPer::Cpu(each)) => {
                (offer.mem.0 / MIB).checked_div(each.saturating_mul(cpus.into()))
            }
            _ => None,
        };
        let has_gpus = offer.gpus.len() as u32
            >= self.gpus.per_node.or(self.gpus.in_all.map(|_| 1)).unwrap_or(0);
        let most =
            by_gpus.into_iter().chain(by_mem.map(|it| it as u32)).fold(offer.cpus / cpus, u32::min);
        if has_gpus { most } else { 0 }
    }

    /// The fewest of these hosts that could hold the job, or a few more if that lets its GPUs divide evenly.
    fn nodes_needed(&self, offers: &[Offer]) -> u32 {
        let most_tasks =
            offers.iter().map(|offer| self.tasks_fitting(offer)).max().filter(|&most| most > 0);
        let for_tasks = self.tasks.zip(most_tasks).map_or(1, |(tasks, most)| tasks.div_ceil(most));
        let most_gpus =
            offers.iter().map(|offer| offer.gpus.len() as u32).max().filter(|&most| most > 0);
        let Some((gpus, most_gpus)) = self.gpus_to_divide().zip(most_gpus) else {
            return for_tasks;
        };
        let least = for_tasks.max(gpus.div_ceil(most_gpus));
        let most = self.tasks.unwrap_or(least).min(offers.len() as u32);
        (least..=most).find(|&nodes| gpus.is_multiple_of(nodes)).unwrap_or(least)
    }
}

impl JobRequest<'_> {
    pub(super) fn add_shape(&mut self, listed_hosts: Option<u32>) -> Result<()> {
        let asked = Asked::of(self.flags, listed_hosts)?;
        let nodes = self.count_nodes(&asked)?;
        let tasks = asked.tasks.filter(|_| !asked.overcommits).or(nodes).unwrap_or(1);
        if tasks > 1 {
            self.options.set(JobOption::Tasks(Extent::Exactly(tasks)));
            self.options.extend(nodes.map(|nodes| JobOption::Nodes(Extent::Exactly(nodes))));
        }
        let on_each_node = asked
            .gpus
            .per_node
            .or(asked.gpus_to_divide().map(|total| divide(total, nodes.unwrap_or(1))));
        let for_each_task = asked.gpus.per_task.filter(|_| on_each_node.is_none());
        self.options.extend(on_each_node.map(JobOption::GpusPerNode));
        self.options.extend(for_each_task.map(|count| JobOption::Gpus(Gpus::whole(count))));
        if let Some(model) = &asked.gpus.model {
            self.set("gres", "gpu-model", model)?;
        }

        // The node with the fewest tasks must still get all that was asked for each node.
        let share = |on_node: u64| on_node.div_ceil((tasks / nodes.unwrap_or(1)).into());
        let by_gpu = |each: u64| match on_each_node {
            Some(count) => share(each.saturating_mul(count.into())),
            None => each.saturating_mul(for_each_task.unwrap_or(0).into()),
        };
        let least = [
            asked.cpus_per_gpu.map(|each| by_gpu(each.into())),
            asked.least_cpus.map(|it| share(it.into())),
        ];
        let cpus =
            least.into_iter().flatten().fold(asked.cpus_per_task.unwrap_or(1).into(), u64::max);
        self.options.set(JobOption::Cpus(cpus.try_into().unwrap_or(u32::MAX)));
        let bytes = |mebibytes: u64| (mebibytes > 0).then(|| Size(mebibytes.saturating_mul(MIB)));
        self.options.extend(match (asked.mem, on_each_node) {
            (None, _) => None,
            // To Slurm, 0 is all of the node's memory.
            (Some(MemoryPer::Node(mem) | MemoryPer::Cpu(mem @ 0)), _) => {
                Some(JobOption::MemPerNode(bytes(mem)))
            }
            (Some(MemoryPer::Cpu(each)), _) => bytes(each.saturating_mul(cpus)).map(JobOption::Mem),
            (Some(MemoryPer::Gpu(each)), Some(count)) => {
                Some(JobOption::MemPerNode(bytes(each.saturating_mul(count.into()))))
            }
            (Some(MemoryPer::Gpu(each)), None) => bytes(by_gpu(each)).map(JobOption::Mem),
        });
        self.options.extend(asked.disk.and_then(|disk| bytes(share(disk))).map(JobOption::Disk));
        for (name, count) in &asked.resources {
            ensure!(
                self.conf()?.resources.iter().all(|shared| shared.name != *name),
                "--gres: the hosts share {name}, so ask for it with --licenses"
            );
            self.set("gres", "resource", format!("{name}={}", share(*count)))?;
        }
        if asked.is_exclusive {
            let for_tasks =
                for_each_task.map(|each| each.saturating_mul(tasks.div_ceil(nodes.unwrap_or(1))));
            self.take_whole_nodes(&asked, on_each_node.or(for_tasks))?;
        }

        (self.slurm.tasks, self.slurm.cpus_per_task) = (asked.tasks, asked.cpus_per_task);
        for name in asked.tasks.map_or(&[][..], |_| &["SLURM_NTASKS", "SLURM_NPROCS"]) {
            self.variable(name, asked.tasks.unwrap_or(1).to_string());
        }
        if let Some(MemoryPer::Gpu(each)) = asked.mem {
            self.slurm.has_own_mem_variable = true;
            self.variable("SLURM_MEM_PER_GPU", each.to_string());
        }
        self.check_distribution(tasks, nodes)
    }

    /// The job's number of nodes, unless any number will do.
    fn count_nodes(&self, asked: &Asked) -> Result<Option<u32>> {
        let most_tasks = asked.most_tasks_per_node();
        ensure!(most_tasks != Some(0), "--gpus-per-task is more than a node's GPUs");
        let by_tasks = asked.tasks.zip(most_tasks).map(|(tasks, most)| tasks.div_ceil(most));
        let is_single = asked.tasks.unwrap_or(1) == 1 && asked.gpus_to_divide().unwrap_or(1) == 1;
        let needed = || match by_tasks {
            _ if is_single || (asked.overcommits && by_tasks.is_none()) => anyhow::Ok(1),
            Some(nodes) => Ok(nodes),
            None => Ok(asked.nodes_needed(&self.possible_offers()?)),
        };
        let nodes = match asked.nodes {
            Some((least, most)) if least == most => Some(least),
            Some((least, most)) => Some(needed()?.clamp(least, most)),
            None if by_tasks.is_some() || asked.is_by_node() => Some(needed()?),
            None => None,
        };
        ensure!(by_tasks <= nodes, "--ntasks is more than --nodes and --ntasks-per-node allow");
        if let Some((tasks, nodes)) = asked.tasks.zip(nodes).filter(|(tasks, nodes)| tasks < nodes)
        {
            warn(format_args!(
                "{tasks} task(s) cannot fill {nodes} nodes, so the job gets {tasks}"
            ));
        }
        Ok(nodes.map(|nodes| nodes.min(asked.tasks.unwrap_or(nodes))))
    }

    /// In Slurm an exclusive job has all of its nodes' GPUs, and `--mem-per-cpu` counts all of their CPUs.
    /// Such amounts can be named only if the possible nodes are alike.
    fn take_whole_nodes(&mut self, asked: &Asked, on_each_node: Option<u32>) -> Result<()> {
        self.options.set(JobOption::Exclusive);
        let mut offers = self.possible_offers()?;
        offers.retain(|offer| asked.tasks_fitting(offer) > 0);
        let alike = |amount: &dyn Fn(&Offer) -> u64| {
            let first = amount(offers.first()?);
            offers.iter().all(|offer| amount(offer) == first).then_some(first)
        };
        match alike(&|offer| offer.gpus.len() as u64) {
            Some(0) => {}
            Some(count)
                if asked.gpus.model.is_none()
                    || offers
                        .iter()
                        .all(|it| it.gpus.iter().all(|gpu| gpu.model == it.gpus[0].model)) =>
            {
                self.options.amend(
                    &[JobOption::GpusPerNode(on_each_node.unwrap_or(0).max(count as u32))]
                        .into_iter()
                        .collect(),
                );
                self.slurm.step_gpus = Some(on_each_node.unwrap_or(0));
                if let Some(MemoryPer::Gpu(each)) = asked.mem {
                    let mem = Size(each.saturating_mul(MIB).saturating_mul(count));
                    self.options.amend(&[JobOption::MemPerNode(Some(mem))].into_iter().collect());
                }
            }
            _ if offers.is_empty() => {}
            _ => warn(
                "--exclusive: the nodes differ in their GPUs, so the job gets only those that it asks for",
            ),
        }
        let default = || self.first_queue().ok()?.default_mem.map(|mem| mem.0 / MIB);
        let each = match asked.mem {
            Some(MemoryPer::Cpu(each @ 1..)) => each,
            None => default().unwrap_or(0),
            Some(_) => 0,
        };
        let on_node = |offer: &Offer| {
            each.saturating_mul(MIB).saturating_mul(offer.cpus.into()).min(offer.mem.0)
        };
        if let Some(mem) = offers.iter().map(on_node).min().filter(|&mem| mem > 0) {
            self.options.amend(&[JobOption::MemPerNode(Some(Size(mem)))].into_iter().collect());
            self.slurm.has_own_mem_variable = true;
            self.variable("SLURM_MEM_PER_CPU", each.to_string());
        }
        Ok(())
    }

    fn check_distribution(&self, tasks: u32, nodes: Option<u32>) -> Result<()> {
        let is_cyclic = is_cyclic(self.flags)?;
        ensure!(
            !is_cyclic || tasks == 1 || nodes.is_some_and(|nodes| nodes == 1 || nodes == tasks),
            "{NOT_CYCLIC}"
        );
        Ok(())
    }
}

pub const NOT_CYCLIC: &str =
    "--distribution=cyclic is not supported by XCE for several tasks on each of several nodes";

/// Whether ranks are to go round the nodes.
pub fn is_cyclic(flags: &Flags) -> Result<bool> {
    let text = flags.text("distribution").unwrap_or_default().to_ascii_lowercase();
    let is_known = |level: &str| matches!(level, "" | "*" | "block" | "cyclic" | "fcyclic");
    ensure!(text.split(':').all(is_known), "--distribution={text} is not supported by XCE");
    Ok(text.starts_with("cyclic"))
}

fn divide(gpus: u32, nodes: u32) -> u32 {
    let each = gpus.div_ceil(nodes);
    if !gpus.is_multiple_of(nodes) {
        warn(format_args!(
            "{gpus} GPU(s) do not divide among {nodes} nodes, so each node gets {each}"
        ));
    }
    each
}
