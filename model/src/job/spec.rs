//! A job as it is submitted, and the checks that both client and controller make on it.

use std::borrow::Cow;
use std::collections::BTreeSet;

use bstr::{BStr, BString, ByteSlice};
use serde::{Deserialize, Serialize};

use super::{
    AutoMem, Condition, JobOption, JobScript, Layout, Options, Requirement, Sink, Words, paths,
    variables,
};
use crate::cluster::Timing;
use crate::host::check_label;
use crate::limits::{
    ARRAY_ELEMENTS, COMMAND_BYTES, HOST_LIST_BYTES, JOB_OPTIONS, JOBS_PER_LIST, LABEL_BYTES,
    SCRIPT_BYTES,
};
use crate::notify::{MOST_RECIPIENTS, NotifyEvent, check_address};
use crate::text::{check_name, printable};
use crate::units::{LONGEST_DURATION, Size};
use crate::{Invalid, invalid};

/// Linux's limit on one argument or variable.
const WORD_BYTES: usize = 128 * 1024 - 1;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct JobSpec {
    /// The program and its arguments. With a script, the first word is only the script's name.
    pub command: Words,
    pub script: Option<BString>,
    pub options: Options,
}

impl JobSpec {
    pub fn command<W: AsRef<[u8]>>(words: impl IntoIterator<Item = W>) -> Result<Self, Invalid> {
        Ok(Self { command: Words::new(words)?, ..Self::default() })
    }

    /// `words` are the script's name and its arguments. The options start as its directives.
    pub fn script<W: AsRef<[u8]>>(
        script: JobScript,
        words: impl IntoIterator<Item = W>,
    ) -> Result<Self, Invalid> {
        Ok(Self { command: Words::new(words)?, script: Some(script.text), options: script.options })
    }

    /// The name that was given, or else the function's or the program's.
    pub fn name(&self) -> &BStr {
        let program = || self.command.iter().next()?.rsplit_str("/").next();
        let given = self.options.name().map(|name| name.as_slice());
        let symbol = || Some(self.options.function()?.symbol.as_slice());
        let name = given.or_else(symbol).or_else(program).unwrap_or_default();
        name[..name.len().min(LABEL_BYTES)].as_bstr()
    }

    /// What jobs that do the same work have in common: their name or, for a workflow's steps, the
    /// workflow's name and the step's without its item.
    pub fn kind(&self) -> Cow<'_, BStr> {
        let name = self.name();
        let Some(step) = self.options.step() else { return name.into() };
        let family = name.split_str("[").next().unwrap_or_default();
        Cow::Owned(bstr::join("/", [&step.flow_name[..], family]).into())
    }

    pub fn check(&self) -> Result<(), Invalid> {
        match self.options.function() {
            Some(_) => self.check_function()?,
            None if self.command.iter().next().is_none_or(|program| program.is_empty()) => {
                return Err(invalid!("the job has no command"));
            }
            None if self.options.input().is_some() => {
                return Err(invalid!("--input is for --function"));
            }
            None if self.options.inputs().is_some() => {
                return Err(invalid!("a list of inputs is for --function"));
            }
            None if self.options.pool().is_some() => {
                return Err(invalid!("--pool is for --function"));
            }
            None => {}
        }
        within("the command line", self.command.byte_len(), COMMAND_BYTES)?;
        self.command.iter().try_for_each(|word| within("an argument", word.len(), WORD_BYTES))?;
        within("the script", self.script.as_ref().map_or(0, |text| text.len()), SCRIPT_BYTES)?;
        self.options.check()?;
        Layout::of(&self.options)?;
        self.check_combination()
    }

    fn check_function(&self) -> Result<(), Invalid> {
        let has_command = self.command.byte_len() > 0;
        if has_command != self.options.has(JobOption::OwnHelper) || self.script.is_some() {
            return Err(invalid!(
                "--function takes the place of a command; pass bytes with --input"
            ));
        }
        if let Some(inputs) = self.options.inputs() {
            inputs.check_against(self.options.array())?;
        }
        if self.options.stall_after().is_some() {
            return Err(invalid!(
                "--function cannot go with --stall-after; limit a call with --time"
            ));
        }
        match self.options.image() {
            Some(_) => Err(invalid!("--function cannot go with --image")),
            None => Ok(()),
        }
    }

    fn check_combination(&self) -> Result<(), Invalid> {
        let options = &self.options;
        let refuse_if =
            |wrong: bool, why: &str| if wrong { Err(invalid!("{why}")) } else { Ok(()) };
        let waits = options.has(JobOption::Hold)
            || options.begin().is_some()
            || options.dependencies().next().is_some();
        let sized = options.cpus().is_some()
            || options.mem().is_some()
            || options.mem_auto().is_some()
            || options.gpus().is_some()
            || options.gpu_filter().is_some()
            || options.has(JobOption::WholeCores)
            || options.is_sized_per_node();
        let timed_checkpoints = options.checkpoint_every().or(options.checkpoint_before());
        refuse_if(
            options.cwd().is_none_or(|cwd| !cwd.starts_with(b"/")),
            "the job needs an absolute --cwd",
        )?;
        refuse_if(
            options.has(JobOption::Now) && waits,
            "--now cannot go with --hold, --begin or a dependency",
        )?;
        refuse_if(
            options.task_type().is_some() && sized,
            "--type takes its cost from the host, so it cannot go with a request for CPUs, memory or GPUs",
        )?;
        refuse_if(
            (options.mem().is_some() || options.mem_auto().is_some())
                && options.mem_per_node().is_some(),
            "--mem is for each task and --mem-per-node for each host; give one of them",
        )?;
        refuse_if(
            options.gpus().is_some() && options.gpus_per_node().is_some(),
            "--gpus is for each task and --gpus-per-node for each host; give one of them",
        )?;
        refuse_if(
            options.retry_on().is_some() && options.retries().is_none(),
            "--retry-on needs --retries, the number of further attempts",
        )?;
        refuse_if(
            options.has(JobOption::Now) && options.queue_names().count() > 1,
            "--now takes one queue",
        )?;
        let request = || options.resource_request();
        refuse_if(
            options.gpu_filter().is_some() && request().gpu_share().0 == 0,
            "--gpu-model and --gpu-mem choose among GPUs, and the job asks for none",
        )?;
        let per_task = BTreeSet::from_iter(options.resources().map(|(name, _)| name));
        refuse_if(
            options.job_resources().any(|(name, _)| per_task.contains(name)),
            "--resource and --resource-per-job name the same resource; give one of them",
        )?;
        refuse_if(
            timed_checkpoints.is_some() && options.checkpoint_signal().is_none(),
            "--checkpoint-every and --checkpoint-before need --checkpoint-signal",
        )?;
        refuse_if(
            options.array().is_none()
                && options.dependencies().any(|(on, _)| on == Condition::Each),
            "--after-each pairs the elements of two arrays, so it needs --array",
        )?;
        refuse_if(
            options.stdin().is_some()
                && (options.attach().is_some() || options.function().is_some()),
            "--stdin cannot go with `run` or --function, which have inputs of their own",
        )?;
        refuse_if(
            options.slurm().is_some() && options.step().is_some(),
            "a workflow's step cannot be one of Slurm's jobs",
        )?;
        refuse_if(
            options.attach().is_some() && options.array().is_some(),
            "`run` follows one process; use `submit --wait` for an array",
        )
    }
}

impl Options {
    pub(super) fn is_sized_per_node(&self) -> bool {
        self.gpus_per_node().is_some() || self.mem_per_node().is_some()
    }

    /// Checks each option by itself.
    pub fn check(&self) -> Result<(), Invalid> {
        if self.iter().len() > JOB_OPTIONS {
            return Err(invalid!("a job may have at most {JOB_OPTIONS} options"));
        }
        if self.dependencies().count() > JOBS_PER_LIST {
            return Err(invalid!("a job may depend on at most {JOBS_PER_LIST} others"));
        }
        self.iter().try_for_each(JobOption::check)
    }
}

impl JobOption {
    pub(super) fn check(&self) -> Result<(), Invalid> {
        let require = |holds: bool, why: &str| if holds { Ok(()) } else { Err(invalid!("{why}")) };
        match self {
            Self::Name(text)
            | Self::Key(text)
            | Self::Account(text)
            | Self::Cwd(text)
            | Self::Pool(text) => {
                require(!text.is_empty(), "cannot be empty")?;
                plain(text, LABEL_BYTES)
            }
            Self::Comment(text) => plain(text, LABEL_BYTES),
            Self::Image(image) => {
                require(!image.is_empty() && !image.starts_with(b"-"), "must name an image")?;
                plain(image, LABEL_BYTES)
            }
            Self::Function(function) => function.check(),
            Self::Inputs(inputs) => inputs.check(),
            Self::Notify(events) => {
                require(events.len() <= NotifyEvent::ALL.len(), "names an event twice")
            }
            Self::NotifyTo(addresses) => {
                require(
                    (1..=MOST_RECIPIENTS).contains(&addresses.len()),
                    "takes 1 to 8 addresses",
                )?;
                addresses.iter().try_for_each(|address| check_address(address))
            }
            Self::Input(bytes) => {
                within("the input", bytes.len(), crate::limits::FUNCTION_INPUT_BYTES)
            }
            Self::FlowStep(step) => plain(&step.flow_name, crate::limits::NAME_BYTES),
            Self::Files(files) => {
                require(files.cache.starts_with('/'), "the cache needs an absolute path")
            }
            Self::PreExec(command) | Self::PostExec(command) => plain(command, WORD_BYTES),
            Self::Stdout(Sink::File(pattern))
            | Self::Stderr(Sink::File(pattern))
            | Self::Stdin(pattern)
            | Self::CheckpointDir(pattern) => {
                plain(pattern, LABEL_BYTES).and_then(|()| paths::check_pattern(pattern))
            }
            Self::Queue(list) => {
                require(
                    list.split(',').count() <= crate::limits::QUEUES_PER_JOB,
                    "names more than 8 queues",
                )?;
                list.split(',').try_for_each(|name| check_name("queue", name))
            }
            Self::RetryOn(codes) => require(
                (1..=255).contains(&codes.len()) && !codes.contains(&0),
                "must be exit codes from 1 to 255",
            ),
            Self::Type(name) => check_name("task type", name),
            Self::Within(level) => check_name("level", level),
            Self::GpuModel(models) => {
                let is_name = |model: &String| model.contains(char::is_alphanumeric);
                require(
                    !models.is_empty() && models.iter().all(is_name),
                    "must name a model, such as h100",
                )?;
                plain(models.join(",").as_bytes(), crate::limits::NAME_BYTES)
            }
            Self::Resource(resource) | Self::ResourcePerJob(resource) => {
                check_name("resource", &resource.0)?;
                require(resource.1 > 0, "the count must be at least 1")
            }
            Self::Require(wanted) if wanted.is_on_hosts() => within(
                "the list of hosts, with its ranges written out,",
                wanted.list_bytes(),
                HOST_LIST_BYTES,
            ),
            Self::Require(wanted) => {
                let has_host = wanted.labels().any(|label| label == Requirement::HOST_LABEL);
                require(!has_host, "host cannot be one of several labels")?;
                plain(wanted.label.as_bytes(), LABEL_BYTES)?;
                let values = wanted.values.join(",");
                wanted.labels().try_for_each(|label| check_label(label, &values))
            }
            Self::Group(name) => plain(name.as_bytes(), crate::limits::NAME_BYTES),
            Self::Warn(warning) => {
                require(warning.signal.is_valid(), "must be a signal")?;
                require(warning.before <= LONGEST_DURATION, "is longer than ten years")
            }
            Self::Slurm(slurm) => {
                slurm.labels.iter().try_for_each(|(_, text)| plain(text.as_bytes(), LABEL_BYTES))
            }
            Self::Cpus(count) | Self::TasksPerNode(count) => {
                require(*count > 0, "must be at least 1")
            }
            Self::Nodes(extent) | Self::Tasks(extent) => extent.check(),
            Self::GpuMem(size) | Self::Mem(size) | Self::MemPerNode(Some(size)) => {
                require(size.0 >= 1 << 20, "must be at least 1M")
            }
            Self::MemAuto(AutoMem { most: Some(most), least }) => {
                require(most.0 >= 1 << 20 && most >= least, "must be at least 1M")
            }
            Self::GpusPerNode(count) => require(*count <= 1_000_000, "must be at most a million"),
            Self::Gpus(gpus) => require(gpus.is_valid(), "must be whole GPUs, or a share of one"),
            Self::Time(time) | Self::CheckpointEvery(time) | Self::CheckpointBefore(time) => {
                require(
                    time.as_millis() > 0 && *time <= LONGEST_DURATION,
                    "must be between a millisecond and ten years",
                )
            }
            Self::HostLostAfter(time) => Timing::check_own_wait(*time),
            Self::StallAfter(time) => require(
                time.as_secs() > 0 && *time <= LONGEST_DURATION,
                "must be between a second and ten years",
            ),
            Self::RetryDelay(time) => {
                require(*time <= LONGEST_DURATION, "is longer than ten years")
            }
            Self::MemGrowth(percent) => {
                require((110..=10_000).contains(percent), "must be between 1.1 and 100")
            }
            Self::CheckpointSignal(signal) => {
                require(signal.can_be_caught(), "must be a signal that a job can catch")
            }
            Self::After(dependency) => require(!dependency.jobs.is_empty(), "names no job"),
            Self::Array(array) => {
                require(array.throttle != Some(0), "the number after % must be at least 1")?;
                match (1..=ARRAY_ELEMENTS).contains(&array.indexes.len()) {
                    true => Ok(()),
                    false => Err(invalid!("an array must have 1 to {ARRAY_ELEMENTS} elements")),
                }
            }
            Self::Env(entry) => match entry.split_once_str("=") {
                None | Some((b"", _)) => Err(invalid!("write it as NAME=value")),
                Some((name, _))
                    if variables::is_never_inherited(name)
                        && name != variables::TMPDIR.as_bytes() =>
                {
                    Err(invalid!("XCE sets {} itself", printable(name)))
                }
                Some(_) => plain(entry, WORD_BYTES),
            },
            _ => Ok(()),
        }
    }
}

/// Checks that the text can become a C string of at most `most` bytes.
pub(super) fn plain(text: &[u8], most: usize) -> Result<(), Invalid> {
    match text.contains(&0) {
        true => Err(invalid!("cannot hold a NUL byte")),
        false => within("the value", text.len(), most),
    }
}

pub(super) fn within(what: &str, bytes: usize, most: usize) -> Result<(), Invalid> {
    match bytes > most {
        true => Err(invalid!("{what} is larger than the limit of {}", Size(most as u64))),
        false => Ok(()),
    }
}
