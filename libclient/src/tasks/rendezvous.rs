//! The variables by which the tasks of `torch.distributed` and JAX find each other.

use xce_model::fault::FaultKind;
use xce_model::job::{Words, variables};
use xce_model::{Invalid, JobRef, invalid};
use xce_protocol::message::{Reply, RunTasks, StepPlacement, StepRequest};

use super::{StepSender, TaskSpec, Tasks};
use crate::{Client, Error, Result, Waker};

const LOOPBACK: &str = "127.0.0.1";

impl Client {
    /// Like [`Self::run_tasks`], with the variables that `torchrun` would give each task, and JAX's.
    pub fn run_tasks_with_rendezvous(&self, job: JobRef, spec: &TaskSpec) -> Result<Tasks> {
        self.run_tasks_with(job, spec, |plan| match self.rendezvous(plan) {
            Ok((address, ports)) => add_variables(plan, spec, &address, ports),
            // The first member has gone, which the launch reports for each of its tasks.
            Err(error) if error.is(FaultKind::Conflict) => Ok(()),
            Err(error) => Err(invalid!("cannot choose the tasks' port: {error}")),
        })
    }

    /// Asks the first task's host for its address, and for free ports.
    fn rendezvous(&self, plan: &StepPlacement) -> Result<(String, [u16; 2])> {
        let first = plan.shares.first().ok_or_else(Error::unfitting_answer)?;
        let sender = StepSender { client: self.clone(), waker: Waker::new()? };
        let request = StepRequest::Rendezvous;
        let mut open =
            sender.send(RunTasks::Forward { step: plan.id, member: first.member, request });
        let reply = loop {
            sender.waker.clear();
            match sender.take(&mut open) {
                Some(answer) => break answer?,
                None => sender.waker.wait(None),
            };
        };
        let Reply::Rendezvous { address, ports } = reply else {
            return Err(Error::unfitting_answer());
        };
        let is_on_one_host = plan.shares.iter().all(|share| share.host == first.host);
        Ok((if is_on_one_host { LOOPBACK.into() } else { address }, ports))
    }
}

/// Whether the user has set the variable. Inside a task, it would be that task's own.
fn is_given(spec: &TaskSpec, name: &str) -> bool {
    let prefix = format!("{name}=");
    spec.variables.iter().any(|entry| entry.starts_with(prefix.as_bytes()))
        || (std::env::var_os(name).is_some() && std::env::var_os(variables::TASK_SET).is_none())
}

fn add_variables(
    plan: &mut StepPlacement,
    spec: &TaskSpec,
    address: &str,
    [torch, jax]: [u16; 2],
) -> Result<(), Invalid> {
    let size: usize = plan.shares.iter().map(|share| share.tasks.len()).sum();
    let coordinator = match address.contains(':') {
        true => format!("[{address}]:{jax}"),
        false => format!("{address}:{jax}"),
    };
    let mut ranks = 0..;
    for (node, on_host) in plan.shares.chunk_by_mut(|one, other| one.host == other.host).enumerate()
    {
        let local_size: usize = on_host.iter().map(|share| share.tasks.len()).sum();
        let tasks = on_host.iter_mut().flat_map(|share| &mut share.tasks);
        for ((local_rank, task), rank) in tasks.enumerate().zip(&mut ranks) {
            let all = [
                ("MASTER_ADDR", address.to_owned()),
                ("MASTER_PORT", torch.to_string()),
                ("RANK", usize::to_string(&rank)),
                ("WORLD_SIZE", size.to_string()),
                ("LOCAL_RANK", local_rank.to_string()),
                ("LOCAL_WORLD_SIZE", local_size.to_string()),
                ("NODE_RANK", node.to_string()),
                ("GROUP_RANK", node.to_string()),
                ("JAX_COORDINATOR_ADDRESS", coordinator.clone()),
                ("JAX_NUM_PROCESSES", size.to_string()),
                ("JAX_PROCESS_ID", rank.to_string()),
            ];
            let ours = all.into_iter().filter(|(name, _)| !is_given(spec, name));
            task.variables = Words::new(ours.map(|(name, value)| format!("{name}={value}")))?;
        }
    }
    Ok(())
}
