//! The `runtasks` opcode. Tasks that are started together on a running job's hosts are a *step*,
//! which messages to users call a task set.
//!
//! The controller logs only which slots a step has. Everything else passes through the controller,
//! between the client that leads the step and the shepherds of the job's members. Each
//! [`StepRequest`] is safe to repeat, so a step notices no failover.

use std::fmt;
use std::mem::discriminant;
use std::sync::Arc;

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::Stream;
use xce_model::job::{
    Exit, JobOption, Options, ProcessUse, ResourceLimit, Sink, StepOutcome, Terminal, Words,
};
use xce_model::signal::Signal;
use xce_model::{Invalid, JobId, JobRef, invalid};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum RunTasks {
    /// Sets slots aside for a new step. The answer is the step's [`StepPlacement`].
    Reserve(NewStep),
    /// Stays open for as long as the client leads the step. A step that nobody attends is soon
    /// finished, as its client must have died.
    Attend(StepId),
    /// Passes a request to the shepherd of one member. A `Conflict` means that the member or the
    /// step is gone.
    Forward { step: StepId, member: u32, request: StepRequest },
    /// Frees the step's slots, and kills any task that still runs.
    Finish(StepId),
    /// Like `Finish`, for a step whose tasks have all ended.
    End { step: StepId, outcome: StepOutcome },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StepId {
    pub job: JobId,
    pub index: u32,
    /// Steps are numbered from 0, and the count goes on through all of the element's attempts.
    pub number: u32,
}

impl fmt::Display for StepId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "task set {} of job {}", self.number, self.job)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NewStep {
    pub job: JobRef,
    /// A random key. A repeat of the request gets the step that the first request made.
    pub key: u128,
    pub shape: StepShape,
    /// The name in the step's record. A step without one leaves no record.
    pub name: BString,
}

/// Which of a job's slots a step wants. By default that is all of them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StepShape {
    pub tasks: Option<u32>,
    /// The step runs on exactly this many hosts.
    pub nodes: Option<u32>,
    pub tasks_per_node: Option<u32>,
    /// The step runs only on these hosts, and its tasks are ranked in this order.
    pub hosts: Vec<String>,
    pub sharing: Sharing,
    /// The step is refused unless the job is in this generation.
    pub generation: Option<u32>,
    /// The step is refused, instead of waiting, while other steps have the slots.
    pub now: bool,
    /// What the step's tasks take out of the job's resources, as any of the options `--cpus`,
    /// `--mem`, `--gpus`, `--mem-per-node`, `--gpus-per-node` and `--exclusive`. By default a task takes the CPUs
    /// and the GPUs that the job has for each task.
    pub resources: Options,
    /// Unless this is 0, the step takes one whole GPU for each group of this many tasks in a member,
    /// and each task sees only its group's GPU.
    pub tasks_per_gpu: u32,
}

impl StepShape {
    pub fn check_resources(&self) -> Result<(), Invalid> {
        use JobOption::{Cpus, Exclusive, Gpus, GpusPerNode, Mem, MemPerNode};
        let options = || self.resources.iter();
        if !options().all(|it| {
            matches!(it, Cpus(_) | Mem(_) | Gpus(_) | MemPerNode(_) | GpusPerNode(_) | Exclusive)
        }) {
            return Err(invalid!("a task set can ask only for CPUs, memory and GPUs"));
        }
        // A request may repeat its options thousands of times, so only one of each kind is compared.
        let mut kinds = Vec::<&JobOption>::new();
        for option in options() {
            if kinds.iter().all(|&known| discriminant(known) != discriminant(option)) {
                kinds.push(option);
            }
        }
        if kinds.iter().any(|one| kinds.iter().any(|other| one.excludes(other))) {
            return Err(invalid!(
                "ask for memory and GPUs either for each task or for each host, not both"
            ));
        }
        if self.tasks_per_gpu > 0 && options().any(|it| matches!(it, Gpus(_) | GpusPerNode(_))) {
            return Err(invalid!("ask for a number of GPUs or for tasks on each GPU, not both"));
        }
        self.resources.check()
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sharing {
    /// The step's tasks have resources that no other such step has.
    #[default]
    Own,
    /// The step's tasks take nothing from other steps, and may be more than there is room for.
    Overlap,
    /// As with `Overlap`, but a task sees all that its member has, and may leave daemons behind.
    /// This is for launchers that start tasks of their own.
    Launcher,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepPlacement {
    pub id: StepId,
    /// The step's tasks in each member. Ranks count on from one member to the next.
    pub shares: Vec<StepMember>,
}

/// A step's tasks in one member.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepMember {
    pub member: u32,
    pub host: String,
    pub tasks: Vec<TaskGrant>,
}

/// What one task is told that it has.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskGrant {
    pub cpus: u32,
    /// The ids of the GPUs that the task sees.
    pub gpus: Vec<String>,
    /// Variables of this task alone, as `NAME=value`. The step's client adds them.
    pub variables: Words,
    /// The CPUs that the client has chosen for the task, which count if [`TaskProgram::binds_cpus`].
    pub cpu_ids: Vec<u32>,
    /// What this task runs in place of [`TaskProgram::command`].
    pub command: Option<Words>,
}

/// A request for the shepherd of one member. `Launch` and `Read` are answered with
/// [`super::Reply::Tasks`], `Measure` with `LiveUsage`, and the others with `Done`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum StepRequest {
    /// Starts the tasks unless that has been done, and then reads their reports from number 0.
    Launch(Box<TaskLaunch>),
    /// Waits for the reports from number `from` on. Earlier reports are forgotten.
    Read {
        from: u64,
    },
    /// Signals the tasks. `serial` tells a second signal from a repeat of the first.
    Signal {
        serial: u64,
        signal: Signal,
    },
    /// Sends the tasks TERM, and KILL after the grace period.
    Stop,
    /// Input, which is answered once the tasks have taken it. `offset` counts the bytes that were
    /// sent before.
    Input {
        offset: u64,
        bytes: BString,
    },
    EndInput,
    /// Every rank has entered PMI barrier number `round`. `puts` holds what the ranks put before
    /// it.
    Release {
        round: u32,
        puts: Arc<Puts>,
    },
    /// Measures all of the attempt's processes, whatever the step. See [`super::Query::LiveUsage`].
    Measure,
    /// The client's terminal has changed its size.
    Resize(Terminal),
    /// Measures the processes of this step alone.
    MeasureStep,
    /// Asks where the step's tasks can meet on this member's host. [`super::Reply::Rendezvous`] answers.
    Rendezvous,
}

/// PMI's keys, with their values.
pub type Puts = Vec<(String, BString)>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskLaunch {
    pub program: Arc<TaskProgram>,
    /// The number of tasks in the whole step.
    pub size: u32,
    pub first_rank: u32,
    pub tasks: Vec<TaskGrant>,
    pub sharing: Sharing,
    /// The position of the member's host among the step's hosts.
    pub node: u32,
    /// How many of the step's tasks on that host have a lower rank, and how many are there in all.
    pub first_local_rank: u32,
    pub local_size: u32,
    /// `PMI_process_mapping`, if the hosts' shares are regular enough to fit one value.
    pub mapping: Option<String>,
}

/// What all of a step's tasks have in common.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskProgram {
    pub command: Words,
    /// The client's variables, each as `NAME=value`. XCE adds its own.
    pub variables: Words,
    pub cwd: BString,
    pub input: TaskInput,
    /// Where each [`Stream`] goes. `None` goes to the client, and files are appended to.
    pub outputs: [Option<Sink>; 2],
    /// The client's umask and soft limits. Where they are missing, the tasks get the job's.
    pub umask: Option<u32>,
    pub limits: Vec<ResourceLimit>,
    /// A random number that only the step's tasks know.
    pub secret: u128,
    /// The task that gets the input has a terminal of this size in place of its three streams.
    pub terminal: Option<Terminal>,
    pub session: Option<Session>,
    /// The files that belong to one task or one host are emptied first.
    pub empties_outputs: bool,
    /// Each task is bound to CPUs of its own among the job's.
    pub binds_cpus: bool,
}

/// A way into a job for its owner. A session starts as the job's command does, with
/// [`TaskProgram::variables`] on top of the job's. It gets none of the job's signals, and is hung up
/// when the job ends.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Session {
    /// Runs [`TaskProgram::command`].
    Command,
    /// Joins the input and the output to a TCP port of the host. An empty [`TaskReport::Output`] says
    /// that the port has no more to send.
    Port(u16),
    /// Joins the input and the output to an SSH server, which lets this public key in.
    Ssh(String),
}

/// Variables hold secrets, which must not reach a log.
impl fmt::Debug for TaskProgram {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "TaskProgram({:?})", self.command)
    }
}

/// Which tasks get the client's input. The others read `/dev/null`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum TaskInput {
    #[default]
    None,
    Rank(u32),
    All,
}

impl TaskInput {
    pub fn reaches(self, rank: u32) -> bool {
        self == Self::All || self == Self::Rank(rank)
    }
}

/// What a shepherd tells a step's client.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum TaskReport {
    Started {
        rank: u32,
        pid: u32,
    },
    /// The task could not be started.
    Failed {
        rank: u32,
        cause: String,
    },
    Output {
        rank: u32,
        stream: Stream,
        bytes: BString,
    },
    /// The task has exited. This report comes after all of the task's output.
    Ended {
        rank: u32,
        exit: Exit,
        used: ProcessUse,
    },
    /// The task has asked, through PMI, for the whole step to end with this code.
    Aborted {
        rank: u32,
        code: u8,
    },
    /// All of the member's tasks that still run have entered the next PMI barrier.
    Barrier {
        puts: Puts,
    },
}
