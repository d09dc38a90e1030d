//! A job's options: a list of tagged values, so that new ones leave stored jobs readable.

use std::mem::discriminant;
use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::slurm::SlurmJob;
use super::{
    Array, Attach, AutoMem, Condition, Dependency, Extent, Files, FlowStep, Function, Inputs,
    QueueChoice, Requirement, Sink, Warning,
};
use crate::JobRef;
use crate::notify::NotifyEvent;
use crate::signal::Signal;
use crate::time::When;
use crate::units::{Gpus, Size};

/// A new option goes at the end, named as its flag is. [`super::OPTIONS`] says what each one means.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum JobOption {
    Name(BString),
    Queue(String),
    Cpus(u32),
    Mem(Size),
    Disk(Size),
    Gpus(Gpus),
    Resource(Box<(String, u64)>),
    Require(Box<Requirement>),
    Type(String),
    Exclusive,
    Time(Duration),
    Priority(i32),
    Hold,
    Array(Box<Array>),
    After(Box<Dependency>),
    Begin(When),
    Retries(u32),
    RetryDelay(Duration),
    /// The memory for the next attempt, in percent of the last attempt's.
    MemGrowth(u32),
    NoRequeue,
    Now,
    Key(BString),
    /// A variable to set, as `NAME=value`.
    Env(BString),
    Cwd(BString),
    Stdout(Sink),
    Stderr(Sink),
    PreExec(BString),
    PostExec(BString),
    CheckpointSignal(Signal),
    CheckpointEvery(Duration),
    CheckpointBefore(Duration),
    CheckpointDir(BString),
    Account(BString),
    Comment(BString),
    /// Set by `xcectl run`: streams without a [`Sink`] go to the client instead of a file.
    Attach(Attach),
    /// A function to call in place of a command.
    Function(Box<Function>),
    /// The bytes that the function gets.
    Input(BString),
    Image(BString),
    /// Set by a workflow: the job's place in its run.
    FlowStep(Box<FlowStep>),
    /// Set by a workflow: the files that the step reads and writes.
    Files(Box<Files>),
    Nodes(Extent),
    Tasks(Extent),
    TasksPerNode(u32),
    Replace(u32),
    KeepOpen,
    GpusPerNode(u32),
    /// `None` is all of the host's memory.
    MemPerNode(Option<Size>),
    ResourcePerJob(Box<(String, u64)>),
    MemAuto(AutoMem),
    /// Set by the controller: the most that the site's submit hook lets `--mem-growth` reach.
    MemCeiling(Size),
    GpuModel(Vec<String>),
    GpuMem(Size),
    WholeCores,
    Within(String),
    RetryOn(Vec<u8>),
    Preemptible,
    /// Set by the controller: the queues besides [`Self::Queue`] that take the job, until one starts it.
    OtherQueues(Vec<QueueChoice>),
    Notify(Vec<NotifyEvent>),
    NotifyTo(Vec<String>),
    /// A pattern for [`super::paths`].
    Stdin(BString),
    Append,
    Warn(Warning),
    Group(String),
    /// Set by `sbatch`, `salloc` and `srun`.
    Slurm(Box<SlurmJob>),
    HostLostAfter(Duration),
    StallAfter(Duration),
    /// The bytes that the function gets for each element. Workers' copies of the job lack them.
    Inputs(Arc<Inputs>),
    Pool(BString),
    /// Set by the Python package: the job's command is the helper that calls its function.
    OwnHelper,
}

/// How far an option can be changed after submission, from least to most.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mutability {
    Fixed,
    /// A change counts for the attempts that have not started.
    WhileWaiting,
    Always,
}

impl JobOption {
    pub fn mutability(&self) -> Mutability {
        use JobOption::*;
        match self {
            Name(_) | Comment(_) | Account(_) | Priority(_) | Time(_) | Retries(_)
            | RetryDelay(_) | MemGrowth(_) | Array(_) | MemCeiling(_) => Mutability::Always,
            Mem(_) | MemPerNode(_) | RetryOn(_) | Notify(_) | NotifyTo(_) => Mutability::Always,
            Within(_) | Queue(_) | Type(_) | Begin(_) | NoRequeue | Preemptible | MemAuto(_) => {
                Mutability::WhileWaiting
            }
            HostLostAfter(_) => Mutability::WhileWaiting,
            _ if self.is_per_element() => Mutability::WhileWaiting,
            _ => Mutability::Fixed,
        }
    }

    /// Whether one element of an array can have a value of its own.
    pub fn is_per_element(&self) -> bool {
        use JobOption::*;
        matches!(self, Cpus(_) | Mem(_) | Disk(_) | Gpus(_) | Resource(_) | Require(_) | Exclusive)
            || matches!(self, GpusPerNode(_) | MemPerNode(_) | ResourcePerJob(_))
            || matches!(self, GpuModel(_) | GpuMem(_) | WholeCores)
            || matches!(self, Time(_) | Priority(_))
    }

    /// Whether the two options ask for the same resource in different ways, and so cannot go
    /// together.
    pub fn excludes(&self, other: &Self) -> bool {
        let one_way = |pair: (&Self, &Self)| match pair {
            (Self::Resource(each), Self::ResourcePerJob(once)) => each.0 == once.0,
            (Self::Mem(_) | Self::MemAuto(_), Self::MemPerNode(_))
            | (Self::Gpus(_), Self::GpusPerNode(_)) => true,
            _ => false,
        };
        one_way((self, other)) || one_way((other, self))
    }

    /// Whether this option takes the place of `other`, rather than adding to it.
    pub fn replaces(&self, other: &Self) -> bool {
        fn variable(entry: &[u8]) -> Option<&[u8]> {
            entry.split(|&byte| byte == b'=').next()
        }
        match (self, other) {
            (Self::Resource(new), Self::Resource(old))
            | (Self::ResourcePerJob(new), Self::ResourcePerJob(old)) => new.0 == old.0,
            (Self::Require(new), Self::Require(old)) => {
                (&new.label, new.negated) == (&old.label, old.negated)
            }
            (Self::Env(new), Self::Env(old)) => variable(new) == variable(old),
            (Self::After(new), Self::After(old)) => new == old,
            (Self::Mem(_) | Self::MemAuto(_), Self::Mem(_) | Self::MemAuto(_)) => true,
            _ => discriminant(self) == discriminant(other),
        }
    }
}

/// A job's options. Clones share one list until one of them is changed.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Options(Arc<Vec<JobOption>>);

impl<'de> Deserialize<'de> for Options {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Allow twice the limit, because a queue's defaults come on top of a user's options.
        let list = crate::limits::at_most::<_, _, { 2 * crate::limits::JOB_OPTIONS }>(deserializer);
        list.map(|list| Self(Arc::new(list)))
    }
}

/// Defines a getter for each option that occurs at most once.
macro_rules! getters {
    ($($name:ident: $variant:ident -> $(&$borrowed:ty)? $(=$copied:ty)?;)*) => {
        $(getters!(@one $name $variant $(&$borrowed)? $(=$copied)?);)*
    };
    (@one $name:ident $variant:ident &$borrowed:ty) => {
        pub fn $name(&self) -> Option<&$borrowed> {
            self.iter().find_map(|option| -> Option<&$borrowed> {
                if let JobOption::$variant(value) = option { Some(value) } else { None }
            })
        }
    };
    (@one $name:ident $variant:ident =$copied:ty) => {
        pub fn $name(&self) -> Option<$copied> {
            self.iter().find_map(|option| {
                if let JobOption::$variant(value) = option { Some(*value) } else { None }
            })
        }
    };
}

impl Options {
    /// Adds an option in place of any earlier one for the same thing, so the last word wins.
    pub fn set(&mut self, option: JobOption) {
        let list = Arc::make_mut(&mut self.0);
        list.retain(|old| !option.replaces(old));
        list.push(option);
    }

    /// Adds the next option of a list that a user wrote. This differs from [`Self::set`] only in that
    /// exclusions add up, since a job must not run where the first of two has forbidden it to.
    pub fn add(&mut self, mut option: JobOption) -> Result<(), crate::Invalid> {
        if let JobOption::Require(new) = &mut option
            && new.negated
            && let Some(old) = self.requirements().find(|it| it.negated && it.label == new.label)
        {
            let further = new.values.iter().filter(|value| !old.values.has(value));
            new.values = Vec::from_iter(old.values.iter().chain(further).cloned()).into();
            option.check()?;
        }
        self.set(option);
        Ok(())
    }

    /// Sets options on a job that already has its own. Each also takes the place of one that it
    /// excludes, so that `--mem-per-node` can be given to a job that had `--mem`.
    pub fn amend(&mut self, changes: &Self) {
        self.retain(|old| changes.iter().all(|new| !new.excludes(old)));
        self.extend(changes.iter().cloned());
    }

    pub fn retain(&mut self, keep: impl FnMut(&JobOption) -> bool) {
        Arc::make_mut(&mut self.0).retain(keep);
    }

    pub fn iter(&self) -> std::slice::Iter<'_, JobOption> {
        self.0.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether an option without a value, such as [`JobOption::Hold`], is set.
    pub fn has(&self, flag: JobOption) -> bool {
        self.0.contains(&flag)
    }

    getters! {
        name: Name -> &BString;
        queue: Queue -> &str;
        cpus: Cpus -> =u32;
        mem: Mem -> =Size;
        gpu_models: GpuModel -> &[String];
        gpu_mem: GpuMem -> =Size;
        within: Within -> &str;
        retry_on: RetryOn -> &[u8];
        other_queues: OtherQueues -> &[QueueChoice];
        mem_auto: MemAuto -> =AutoMem;
        mem_ceiling: MemCeiling -> =Size;
        disk: Disk -> =Size;
        gpus: Gpus -> =Gpus;
        gpus_per_node: GpusPerNode -> =u32;
        mem_per_node: MemPerNode -> =Option<Size>;
        task_type: Type -> &str;
        time: Time -> =Duration;
        priority: Priority -> =i32;
        array: Array -> &Array;
        begin: Begin -> =When;
        retries: Retries -> =u32;
        stall_after: StallAfter -> =Duration;
        host_lost_after: HostLostAfter -> =Duration;
        retry_delay: RetryDelay -> =Duration;
        mem_growth: MemGrowth -> =u32;
        key: Key -> &BString;
        cwd: Cwd -> &BString;
        stdout: Stdout -> &Sink;
        stderr: Stderr -> &Sink;
        pre_exec: PreExec -> &BString;
        post_exec: PostExec -> &BString;
        checkpoint_signal: CheckpointSignal -> =Signal;
        checkpoint_every: CheckpointEvery -> =Duration;
        checkpoint_before: CheckpointBefore -> =Duration;
        checkpoint_dir: CheckpointDir -> &BString;
        account: Account -> &BString;
        comment: Comment -> &BString;
        attach: Attach -> =Attach;
        nodes: Nodes -> =Extent;
        tasks: Tasks -> =Extent;
        tasks_per_node: TasksPerNode -> =u32;
        replace: Replace -> =u32;
        function: Function -> &Function;
        input: Input -> &BString;
        inputs: Inputs -> &Inputs;
        pool: Pool -> &BString;
        image: Image -> &BString;
        step: FlowStep -> &FlowStep;
        files: Files -> &Files;
        stdin: Stdin -> &BString;
        warning: Warn -> =Warning;
        group: Group -> &str;
        slurm: Slurm -> &SlurmJob;
        notify: Notify -> &[NotifyEvent];
        notify_to: NotifyTo -> &[String];
    }

    /// The queues that the job has named, before and after the controller has accepted it.
    pub fn queue_names(&self) -> impl Iterator<Item = &str> {
        let others = self.other_queues().into_iter().flatten().map(|choice| choice.name.as_str());
        self.queue().into_iter().flat_map(|list| list.split(',')).chain(others)
    }

    /// What the job's owner wants messages about. An address alone asks to hear of the end.
    pub fn notified_events(&self) -> &[NotifyEvent] {
        let implied = || self.notify_to().map(|_| &[NotifyEvent::End][..]);
        self.notify().or_else(implied).unwrap_or_default()
    }

    /// Whether memory is asked for by an amount, for each task or each host.
    pub fn has_fixed_mem(&self) -> bool {
        self.mem().is_some() || self.mem_per_node().is_some()
    }

    /// Whether XCE may end the job and run it again by itself. An attached job has consumed input
    /// that a second run would not get.
    pub fn is_requeueable(&self) -> bool {
        !self.has(JobOption::NoRequeue) && self.attach().is_none()
    }

    pub fn takes_checkpoints(&self) -> bool {
        self.checkpoint_signal().is_some() || self.checkpoint_dir().is_some()
    }

    pub fn resources(&self) -> impl Iterator<Item = &(String, u64)> {
        self.iter().filter_map(|option| match option {
            JobOption::Resource(resource) => Some(&**resource),
            _ => None,
        })
    }

    pub fn job_resources(&self) -> impl Iterator<Item = &(String, u64)> {
        self.iter().filter_map(|option| match option {
            JobOption::ResourcePerJob(resource) => Some(&**resource),
            _ => None,
        })
    }

    pub fn requirements(&self) -> impl Iterator<Item = &Requirement> {
        self.iter().filter_map(|option| match option {
            JobOption::Require(requirement) => Some(&**requirement),
            _ => None,
        })
    }

    pub fn dependencies(&self) -> impl Iterator<Item = (Condition, JobRef)> {
        let lists = self.iter().filter_map(|option| match option {
            JobOption::After(dependency) => Some(dependency),
            _ => None,
        });
        lists.flat_map(|list| list.jobs.iter().map(|&job| (list.condition, job)))
    }

    /// The `NAME=value` entries of `--env`.
    pub fn variables(&self) -> impl Iterator<Item = &BString> {
        self.iter().filter_map(|option| match option {
            JobOption::Env(entry) => Some(entry),
            _ => None,
        })
    }
}

impl Extend<JobOption> for Options {
    fn extend<I: IntoIterator<Item = JobOption>>(&mut self, options: I) {
        for option in options {
            self.set(option);
        }
    }
}

impl FromIterator<JobOption> for Options {
    fn from_iter<I: IntoIterator<Item = JobOption>>(options: I) -> Self {
        let mut all = Self::default();
        all.extend(options);
        all
    }
}

impl IntoIterator for Options {
    type Item = JobOption;
    type IntoIter = std::vec::IntoIter<JobOption>;

    fn into_iter(self) -> Self::IntoIter {
        Arc::unwrap_or_clone(self.0).into_iter()
    }
}
