//! `srun`. Inside a job it starts a step. Outside one it first submits a job, and continues as that
//! job's command.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use xce_cli::CommandResult;
use xce_cli::tasks::{TaskDisplay, follow};
use xce_model::JobRef;
use xce_model::job::{JobInfo, JobOption, JobSpec, Options};
use xce_model::units::Gpus;
use xce_protocol::message::{Sharing, StepShape, TaskInput};
use xceclient::{Client, TaskSpec, calling_job};

use crate::flags::{Flags, Syntax};
use crate::job_helper::{self, SlurmVariables};
use crate::request::{self, JobRequest};
use crate::{client, hostlist, own_path, values};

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
    request.complete(&client)?;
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
    for name in
        ["chdir", "time", "nodes", "ntasks", "ntasks-per-node", "nodelist", "exclude"].iter()
    {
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
    let mpi = flags.text("mpi").filter(|kind| kind.starts_with("pmix"));
    ensure!(mpi.is_none(), "--mpi=pmix is not supported; start Open MPI programs with mpirun");
    let input = add_streams(flags, &mut variables)?;
    if flags.has("pty") {
        let is_here =
            !flags.has("jobid") && !flags.has("nodelist") && std::io::stdin().is_terminal();
        ensure!(is_here, "--pty needs a job of its own, or a job that already has a terminal");
        return variables.task(&flags.operands);
    }
    let (shape, hosts) = shape(client, job, flags)?;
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
    let own = [own_path()?.into(), job_helper::TASK.into()];
    let entry = |(name, value): (String, OsString)| {
        [name.as_bytes(), b"=", value.as_bytes()].concat().into()
    };
    let spec = TaskSpec {
        shape,
        input,
        variables: variables.0.into_iter().map(entry).collect(),
        cwd: flags.bytes("chdir").cloned().unwrap_or_default(),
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

/// The step's shape, and the hosts that the step may use.
fn shape(client: &Client, job: JobRef, flags: &Flags) -> Result<(StepShape, Vec<String>)> {
    let (detail, roster) = (client.job(job), client.members(job, None));
    let (info, roster) =
        (detail.wait()?.info, roster.wait()?.ok_or_else(|| anyhow!("job {job} has ended"))?);
    let count = |name| flags.read(name, values::count);
    let (nodes, tasks_per_node) =
        (flags.read("nodes", request::node_count)?, count("ntasks-per-node")?);
    let excluded = flags.read("exclude", hostlist::expand)?.unwrap_or_default();
    let listed = flags.read("nodelist", hostlist::expand)?;
    let is_limited = listed.is_some() || !excluded.is_empty();
    let mut hosts =
        listed.unwrap_or_else(|| roster.hosts().iter().map(|(host, _)| host.to_string()).collect());
    hosts.retain(|host| !excluded.contains(host));

    let slots: u32 = roster
        .hosts()
        .iter()
        .filter(|(host, _)| hosts.iter().any(|it| it == host))
        .map(|(_, n)| n)
        .sum();
    let tasks = count("ntasks")?;
    let wanted = tasks
        .or(tasks_per_node.map(|each| each.saturating_mul(nodes.unwrap_or(hosts.len() as u32))));
    // More tasks than the job has may still fit its CPUs, as when it has asked for whole hosts.
    let outnumbers = wanted.is_some_and(|wanted| wanted > slots && slots > 0);
    let here = std::env::var(xce_model::job::variables::CPUS).ok();
    let here = here.and_then(|cpus| cpus.parse().ok()).unwrap_or(0);
    let cpus = u64::from(info.cpus).max(here * hosts.len() as u64);
    let each = count("cpus-per-task")?;
    let needed = u64::from(wanted.unwrap_or(1)) * u64::from(each.unwrap_or(1));
    ensure!(
        needed <= cpus || flags.has("overcommit"),
        "More processors requested than permitted: {needed}, of job {job}'s {cpus}"
    );
    check_amounts(flags, &info)?;
    let overlaps = flags.has("overlap") || outnumbers;
    let sharing = if overlaps { Sharing::Overlap } else { Sharing::Own };
    let mut resources = step_gpus(flags)?;
    resources.extend(each.filter(|_| !flags.has("overcommit")).map(JobOption::Cpus));
    let only = if is_limited { hosts.clone() } else { Vec::new() };
    let now = flags.has("immediate");
    Ok((
        StepShape {
            tasks,
            nodes,
            tasks_per_node,
            hosts: only,
            sharing,
            generation: None,
            now,
            resources,
        },
        hosts,
    ))
}

/// The GPUs that a step asks for. If it names none, its tasks have those of the job's tasks.
fn step_gpus(flags: &Flags) -> Result<Options> {
    let per_task = flags.read("gpus-per-task", request::gpu_count)?;
    let per_node = flags.read("gpus-per-node", request::gpu_count)?.or(request::gres(flags)?);
    Ok(Options::from_iter(match (per_task, per_node) {
        (Some((_, count)), _) => Some(JobOption::Gpus(Gpus::whole(count))),
        (None, per_node) => per_node.map(|(_, count)| JobOption::GpusPerNode(count)),
    }))
}

/// Refuses a step that asks for more memory or GPUs than its job has.
fn check_amounts(flags: &Flags, job: &JobInfo) -> Result<()> {
    for name in ["mem", "mem-per-cpu"] {
        let asked = flags.read(name, values::mebibytes)?.unwrap_or(0);
        if let Some(has) = job.mem.filter(|has| asked > has.0 >> 20) {
            bail!("--{name}: job {} has only {has} of memory", job.id);
        }
    }
    let counts = ["gpus", "gpus-per-node", "gpus-per-task"]
        .map(|name| Ok((name, flags.read(name, request::gpu_count)?)));
    for count in counts.into_iter().chain([request::gres(flags).map(|gpus| ("gres", gpus))]) {
        if let (name, Some((_, asked))) = count? {
            let has = job.gpus.as_f64().ceil();
            ensure!(f64::from(asked) <= has, "--{name}: job {} has {has} GPU(s)", job.id);
        }
    }
    Ok(())
}
