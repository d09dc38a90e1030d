//! What each of a step's tasks is told: its variables, and the GPUs that it sees.

use std::net::ToSocketAddrs;

use xce_cli::format::joined;
use xce_model::job::Words;
use xce_model::job::slurm::{Variables, compress_counts};
use xce_model::{Invalid, hostlist};
use xce_protocol::message::{StepMember, StepPlacement};

use super::RunningJob;
use super::shape::Step;
use crate::flags::Flags;

/// The variables that a task must not inherit from the script or the task that has called `srun`.
pub fn is_of_one_step(name: &[u8]) -> bool {
    (name.starts_with(b"SLURM_STEP") && name != b"SLURM_STEP_GRES") || name == b"SLURM_GPUS_ON_NODE"
}

fn count(members: &[StepMember]) -> u32 {
    members.iter().map(|member| member.tasks.len() as u32).sum()
}

pub fn describe(
    placement: &mut StepPlacement,
    job: &RunningJob,
    step: &Step,
    flags: &Flags,
) -> Result<(), Invalid> {
    let common = step_variables(placement, flags);
    let job_hosts = job.hosts_by_name();
    let mut first_rank = 0;
    for (node, members) in
        placement.shares.chunk_by_mut(|one, next| one.host == next.host).enumerate()
    {
        let (host, tasks_here) = (members[0].host.clone(), count(members));
        let tasks = || members.iter().flat_map(|member| &member.tasks);
        let mut gpus = Vec::new();
        for id in tasks().flat_map(|task| &task.gpus) {
            if !gpus.contains(id) {
                gpus.push(id.clone());
            }
        }
        let of_job = job_hosts.get(host.as_str()).map_or(0, |it| it.cpus);
        let mut on_host = Variables::default();
        on_host.add_host(
            &host,
            if step.is_exact {
                tasks().map(|task| task.cpus).sum::<u32>().min(of_job)
            } else {
                of_job
            },
        );
        on_host.set("SLURM_NODEID", node);
        on_host.set("SLURM_GTIDS", joined(first_rank..first_rank + tasks_here, ","));
        if !gpus.is_empty() {
            on_host.set("SLURM_GPUS_ON_NODE", gpus.len());
        }
        for (local_rank, task) in
            members.iter_mut().flat_map(|member| &mut member.tasks).enumerate()
        {
            if let Some(binding) = step.gpu_binding.as_ref().filter(|_| tasks_here > 1) {
                task.gpus = binding.choose(&gpus, local_rank, tasks_here as usize)?;
            }
            task.cpu_ids = step.cpu_binding.choose(local_rank);
            let mut own = Variables::default();
            own.set("SLURM_PROCID", first_rank as usize + local_rank);
            own.set("SLURM_LOCALID", local_rank);
            if !task.gpus.is_empty() {
                own.set("SLURM_STEP_GPUS", task.gpus.join(","));
            }
            task.variables =
                Words::new(common.entries().chain(on_host.entries()).chain(own.entries()))?;
        }
        first_rank += tasks_here;
    }
    Ok(())
}

fn step_variables(placement: &StepPlacement, flags: &Flags) -> Variables {
    let by_host = || placement.shares.chunk_by(|one, next| one.host == next.host);
    let counts = Vec::from_iter(by_host().map(count));
    let (nodes, tasks) = (counts.len().to_string(), count(&placement.shares).to_string());
    let mut variables = Variables::default();
    let mut set = |names: &[&'static str], value: &str| {
        for name in names {
            variables.set(name, value);
        }
    };
    set(&["SLURM_STEP_ID", "SLURM_STEPID"], &placement.id.number.to_string());
    set(
        &["SLURM_STEP_NODELIST"],
        &hostlist::compress(&Vec::from_iter(by_host().map(|it| &it[0].host))),
    );
    set(&["SLURM_STEP_NUM_NODES"], &nodes);
    set(&["SLURM_STEP_NUM_TASKS"], &tasks);
    set(&["SLURM_STEP_TASKS_PER_NODE"], &compress_counts(&counts));
    if !flags.has("preserve-env") {
        set(&["SLURM_NNODES"], &nodes);
        set(&["SLURM_NTASKS", "SLURM_NPROCS"], &tasks);
        set(&["SLURM_TASKS_PER_NODE"], &compress_counts(&counts));
    }
    for (option, name) in
        [("cpus-per-task", "SLURM_CPUS_PER_TASK"), ("ntasks-per-node", "SLURM_NTASKS_PER_NODE")]
    {
        if let Some(value) = flags.text(option) {
            set(&[name], &value);
        }
    }
    variables
}

/// The address of this host, which programs use as the place for their ranks to meet.
pub fn launch_address() -> String {
    let addresses = Vec::from_iter(
        (xce_system::host_name(), 0).to_socket_addrs().into_iter().flatten().map(|it| it.ip()),
    );
    let best = addresses.iter().min_by_key(|address| (address.is_loopback(), address.is_ipv6()));
    best.filter(|address| !address.is_loopback())
        .map_or_else(xce_system::host_name, ToString::to_string)
}
