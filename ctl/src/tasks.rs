//! `xcectl tasks`, and `xcectl rsh`, through which MPI's own launchers reach a job's hosts.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;

use anyhow::Context;
use bstr::ByteSlice;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use xce_cli::tasks::{TaskDisplay, follow, monitor};
use xce_cli::{CommandResult, GlobalOptions, examples};
use xce_model::JobRef;
use xce_model::job::variables;
use xce_protocol::message::{Sharing, StepShape, TaskInput};
use xceclient::{TASK_OPTIONS, TaskSpec};

use crate::job_options::{as_written, raw_flag};
use crate::members::named_or_own;

#[derive(Args)]
#[command(override_usage = "xcectl tasks [OPTIONS] -- COMMAND...", after_help = examples!(
    "tasks -- ./mpi_program",
    "tasks --label --tasks-per-node 1 -- hostname",
    "tasks --job 12 --overlap --host node7 --tasks 1 -- nvidia-smi",
))]
pub struct TasksCommand {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    words: Vec<OsString>,
    /// A running job of yours [default: the one that runs this]
    #[arg(long, value_name = "ID")]
    job: Option<JobRef>,
    /// Puts the task's rank before each line
    #[arg(short, long)]
    label: bool,
    /// Prints output as it comes, instead of in whole lines
    #[arg(short, long)]
    unbuffered: bool,
    /// Reports each task's start and end
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    options: TaskOptions,
}

#[derive(Args)]
#[command(after_help = examples!("rsh node7 'cd /data && ls'"))]
pub struct Rsh {
    /// Passes no input on
    #[arg(short = 'n')]
    no_input: bool,
    /// One of the hosts of the job that runs this
    host: String,
    /// They are joined with spaces, and given to a shell
    #[arg(
        required = true,
        trailing_var_arg = true,
        allow_hyphen_values = true,
        value_name = "WORD"
    )]
    words: Vec<OsString>,
}

impl TasksCommand {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let Self { words, job, label, unbuffered, verbose, options } = self;
        let mut spec = TaskSpec::new(words.iter().map(|word| word.as_bytes()))?;
        spec.input = TaskInput::Rank(0);
        for (name, value) in options.0 {
            spec.set(name, value.as_deref().map(OsStrExt::as_bytes))?;
        }
        let job = named_or_own(job, "pass --job with a running job's id")?;
        let tasks = global.patient_client()?.run_tasks_with_rendezvous(job, &spec)?;
        Ok(monitor(tasks, job, &spec, TaskDisplay { label, unbuffered, verbose })?.0)
    }
}

impl Rsh {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let line = self.words.iter().map(|word| word.as_bytes()).collect::<Vec<_>>().join(&b' ');
        let spec = TaskSpec {
            shape: StepShape {
                tasks: Some(1),
                hosts: vec![self.host],
                sharing: Sharing::Launcher,
                ..StepShape::default()
            },
            input: if self.no_input { TaskInput::None } else { TaskInput::Rank(0) },
            ..TaskSpec::new([&b"/bin/sh"[..], b"-c", &line])?
        };
        let job = named_or_own(None, "use `xcectl tasks --job`")?;
        follow(&global.patient_client()?, job, &spec, TaskDisplay::default())
    }
}

/// Becomes the program, with XCE's variables as the parent process has them. The parent is a
/// launcher's proxy on this host, which has given its ranks those of the job's first host.
pub fn run_on_own_host(program: &OsStr, arguments: &[OsString]) -> CommandResult {
    let parents = std::fs::read(format!("/proc/{}/environ", std::os::unix::process::parent_id()));
    let parents = parents.context("cannot read the launcher's variables")?;
    let mut command = std::process::Command::new(program);
    for (name, value) in parents.split_str("\0").filter_map(|entry| entry.split_once_str("=")) {
        if variables::is_never_inherited(name) && !name.starts_with(b"PMI_") {
            command.env(OsStr::from_bytes(name), OsStr::from_bytes(value));
        }
    }
    Err(command.args(arguments).exec()).with_context(|| format!("cannot run {}", program.display()))
}

/// The task options as they were written. Their table is shared with the C library.
struct TaskOptions(Vec<(&'static str, Option<OsString>)>);

impl Args for TaskOptions {
    fn augment_args(command: Command) -> Command {
        let flags =
            TASK_OPTIONS.iter().map(|&(name, value_name, help)| raw_flag(name, value_name, help));
        command.args(flags.map(|flag| flag.help_heading("Task options")))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for TaskOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let names = TASK_OPTIONS.iter().map(|&(name, value_name, _)| (name, name, value_name));
        Ok(Self(as_written(matches, names)))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}
