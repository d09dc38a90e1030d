//! `srun`. Inside a job it starts a step. Outside one it first submits a job, and continues as that
//! job's command.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use xce_cli::CommandResult;
use xce_cli::tasks::{TaskDisplay, follow};
use xce_model::JobRef;
use xce_model::hostlist;
use xce_model::job::{JobOption, JobSpec};
use xce_protocol::message::TaskInput;
use xceclient::{Client, TaskSpec, calling_job};

use crate::flags::{Flags, Syntax};
use crate::job_helper::{self, SlurmVariables};
use crate::request::{self, JobRequest};
use crate::{client, own_path, step_shape, values};

const SYNTAX: Syntax = Syntax {
    program: "srun",
    options: &[
        request::OPTIONS,
        request::WITHOUT_EFFECT,
        "jobid= label/l unbuffered/u pty overlap overcommit/O immediate/I? kill-on-bad-exit/K?",
        // A task set has slots of its own, and no task is bound to a core.
        "exact cpu-bind|cpu_bind= mpi= wait/W= preserve-env/E",
    ],
    takes_command: true,
};

pub fn main(words: &[OsString]) -> CommandResult {
    let flags = SYNTAX.parse(words)?;
    let program = flags.operands.first().context("No command given to execute")?;
    let named = flags.read("jobid", values::job_ids)?.and_then(|jobs| jobs.first().copied());
    let job = named.or_else(|| calling_job().ok());
    // SAFETY: the client's thread, which is the only other, starts after this.
    unsafe { request::export(&flags, job.is_none()) };
    let client = client()?;
    if let Some(job) = job {
        return step(&client, job, &flags, SlurmVariables::default());
    }
    let mut request =
        JobRequest::new(&flags, Path::new(program).file_name().unwrap_or_default().as_bytes())?;
    request.complete(&client, "srun")?;
    if flags.has("immediate") {
        request.options.set(JobOption::Now);
    }
    request.options.set(JobOption::NoRequeue);
    let own = [own_path()?.into(), job_helper::ALLOCATED.into()];
    let mut spec =
        JobSpec::command(own.iter().chain(words).map(|word: &OsString| word.as_bytes()))?;
    spec.options = request.options;
    xce_cli::attach::run(client, spec, flags.has("pty"))
}

/// Continues `srun` as the command of the job that [`main`] submitted.
pub fn in_own_job(mut variables: SlurmVariables, words: &[OsString]) -> CommandResult {
    let mut flags = SYNTAX.parse(words)?;
    // These options have already shaped the job, and must not be applied to its step again.
    let of_job = ["chdir", "time", "nodes", "ntasks", "ntasks-per-node", "nodelist", "exclude"];
    for name in of_job.into_iter().chain(step_shape::GPU_OPTIONS) {
        flags.remove(name);
    }
    let is_single = variables.0.get("SLURM_TASKS_PER_NODE").is_some_and(|tasks| tasks == "1");
    if flags.has("pty") || (is_single && !flags.has("label")) {
        add_streams(&flags, &mut variables)?;
        return variables.task(&flags.operands);
    }
    step(&client()?, calling_job()?, &flags, variables)
}

/// Adds the variables that redirect the tasks' streams, and returns which tasks get this process's
/// input.
fn add_streams(flags: &Flags, variables: &mut SlurmVariables) -> Result<TaskInput> {
    let nowhere = bstr::BString::from("/dev/null");
    let file = |name| match flags.text(name).map(|text| text.to_ascii_lowercase()).as_deref() {
        None | Some("all") => None,
        Some("none") => Some(&nowhere),
        _ => flags.bytes(name),
    };
    let rank = flags.text("input").and_then(|rank| rank.parse().ok());
    let streams = [
        file("input").filter(|_| rank.is_none()),
        file("output"),
        file("error").or(file("output")),
    ];
    for entry in request::redirections(flags, streams)? {
        let (name, value) = bstr::ByteSlice::split_once_str(&entry[..], "=").unwrap_or_default();
        variables.0.insert(
            String::from_utf8_lossy(name).into(),
            std::ffi::OsStr::from_bytes(value).into(),
        );
    }
    Ok(match (rank, streams[0]) {
        (Some(rank), _) => TaskInput::Rank(rank),
        (None, Some(_)) => TaskInput::None,
        (None, None) => TaskInput::All,
    })
}

fn step(
    client: &Client,
    job: JobRef,
    flags: &Flags,
    mut variables: SlurmVariables,
) -> CommandResult {
    let input = add_streams(flags, &mut variables)?;
    if flags.has("pty") {
        let is_here =
            !flags.has("jobid") && !flags.has("nodelist") && std::io::stdin().is_terminal();
        ensure!(is_here, "--pty needs a job of its own, or a job that already has a terminal");
        return variables.task(&flags.operands);
    }
    let (shape, hosts) = step_shape::of(client, job, flags)?;
    variables.set(&["SLURM_STEP_NODELIST"], hostlist::compress(&hosts));
    variables.set(&["SLURM_STEP_NUM_NODES"], hosts.len());
    // Some callers unset these variables before `srun`, and still count on their tasks having them.
    variables.set(&["SLURM_JOB_ID", "SLURM_JOBID"], values::raw_id(job));
    if let Some(cpus) = flags.text("cpus-per-task") {
        variables.set(&["SLURM_CPUS_PER_TASK"], cpus);
    }
    let limit = flags.read("time", values::time_limit)?.flatten();
    if let Some(limit) = limit {
        variables.set(&[job_helper::STEP_SECONDS], limit.as_secs());
    }
    let cwd = flags.bytes("chdir").cloned().unwrap_or_default();
    variables.empty_shared_outputs(Path::new(std::ffi::OsStr::from_bytes(&cwd)))?;
    let own = [own_path()?.into(), job_helper::TASK.into()];
    let entry = |(name, value): (String, OsString)| {
        [name.as_bytes(), b"=", value.as_bytes()].concat().into()
    };
    let spec = TaskSpec {
        shape,
        input,
        variables: variables.0.into_iter().map(entry).collect(),
        cwd,
        keep_going: flags.text("kill-on-bad-exit").is_none_or(|value| value == "0"),
        ..TaskSpec::new(own.iter().chain(&flags.operands).map(|word: &OsString| word.as_bytes()))?
    };
    let display = TaskDisplay {
        label: flags.has("label"),
        unbuffered: flags.has("unbuffered"),
        verbose: false,
    };
    follow(client, job, &spec, display)
}
