//! The steps of a row's attempt, of which the job's own command is the one called `batch`.

use std::time::Duration;

use xce_model::Timestamp;
use xce_model::job::{AttemptInfo, Exit, ProcessUse, StepInfo};
use xce_model::units::Size;

use super::states::{self, State};
use super::{JobRow, Tres};

pub const BATCH: &str = "batch";

#[derive(Clone)]
pub struct Step {
    /// The step's number, which the script does not have.
    pub number: Option<u32>,
    pub name: String,
    pub hosts: String,
    pub tasks: u32,
    pub allocated: Tres,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    pub state: State,
    pub exit: Option<Exit>,
    /// The sums over all tasks, once they are known.
    pub used: Option<ProcessUse>,
    /// The highest peak of memory of any task, with that task's rank and host.
    pub largest_task: Option<(Size, u32, String)>,
}

impl Step {
    /// What follows the dot in the step's id.
    pub fn id(&self) -> String {
        self.number.map_or(BATCH.into(), |number| number.to_string())
    }

    pub fn elapsed(&self) -> Duration {
        self.ended_at.unwrap_or_else(Timestamp::now).since(self.started_at)
    }
}

impl JobRow {
    pub fn steps(&self) -> Vec<Step> {
        let Some(attempt) = &self.attempt else { return Vec::new() };
        let batch = self.is_batch().then(|| self.batch_step(attempt));
        batch.into_iter().chain(attempt.steps.iter().map(|step| self.numbered_step(step))).collect()
    }

    /// The state of a step that has lasted as long as its attempt.
    fn state_of_last_step(&self) -> State {
        match self.state {
            states::RUNNING | states::SUSPENDED | states::OUT_OF_MEMORY => self.state,
            _ => states::CANCELLED,
        }
    }

    fn batch_step(&self, attempt: &AttemptInfo) -> Step {
        let all = self.allocated();
        let here = || attempt.members.iter().filter(|member| member.host == attempt.host);
        let mut allocated = Tres { nodes: 1, ..all };
        if all.nodes > 1 {
            allocated.cpus = here().map(|member| member.cpus).sum();
            allocated.gpus = here().map(|member| member.gpus.len() as u32).sum();
            allocated.mem = Size(match self.options().mem_per_node() {
                Some(_) => all.mem.0 / u64::from(all.nodes),
                None => all.mem.0 / u64::from(all.cpus.max(1)) * u64::from(allocated.cpus),
            });
        }
        // The attempt's figures take in its steps.
        let mut of_steps = ProcessUse::default();
        for outcome in attempt.steps.iter().filter_map(|step| step.outcome.as_ref()) {
            of_steps += outcome.used;
        }
        let used = attempt.outcome.as_ref().map(|outcome| ProcessUse {
            cpu_time: outcome.cpu_time.saturating_sub(of_steps.cpu_time),
            system_time: outcome.system_time.saturating_sub(of_steps.system_time),
            peak_mem: outcome.peak_mem,
        });
        let exit = attempt.outcome.as_ref().and_then(|outcome| outcome.exit);
        let has_exited = [states::COMPLETED, states::FAILED].contains(&self.state)
            && exit.and_then(Exit::signal).is_none();
        Step {
            number: None,
            name: BATCH.into(),
            hosts: attempt.host.clone(),
            tasks: 1,
            allocated,
            started_at: attempt.started_at,
            ended_at: self.job.ended_at,
            state: if has_exited { self.state } else { self.state_of_last_step() },
            exit,
            used,
            largest_task: used.map(|used| (used.peak_mem, 0, attempt.host.clone())),
        }
    }

    fn numbered_step(&self, step: &StepInfo) -> Step {
        let (outcome, resources) = (step.outcome.as_ref(), &step.resources);
        let exit = outcome.and_then(|outcome| outcome.exit);
        let state = match exit {
            Some(Exit::Code(0)) => states::COMPLETED,
            Some(Exit::Code(_)) => states::FAILED,
            None if step.ended_at.is_none() => self.state_of_last_step(),
            _ => states::CANCELLED,
        };
        Step {
            number: Some(step.number),
            name: step.name.to_string(),
            hosts: step.hosts.clone(),
            tasks: step.tasks,
            allocated: Tres {
                cpus: resources.cpus,
                gpus: resources.gpus.as_f64().ceil() as u32,
                mem: resources.mem,
                nodes: step.host_count,
            },
            started_at: step.started_at,
            ended_at: step.ended_at.or(self.job.ended_at),
            state,
            exit,
            used: outcome.map(|outcome| outcome.used),
            largest_task: outcome.map(|outcome| outcome.largest_task.clone()),
        }
    }
}
