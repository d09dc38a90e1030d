//! `srun`. It starts a step in a job, which it first allocates if it is in none.

mod binding;
mod job;
mod multi_prog;
mod shape;
mod streams;
mod tasks;

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bstr::{BString, ByteSlice, ByteVec};
use xce_cli::allocation::Allocation;
use xce_cli::tasks::{TaskDisplay, monitor};
use xce_cli::{CommandResult, format, print, status, terminal};
use xce_model::fault::FaultKind;
use xce_model::job::slurm::own_id;
use xce_model::job::{Exit, JobOption, JobSpec, Sink, variables};
use xce_model::units::LONGEST_DURATION;
use xce_model::{Invalid, JobRef, invalid};
use xce_protocol::message::{StepPlacement, TaskInput};
use xceclient::{Client, Settings, TaskSpec, Tasks, calling_job};

use binding::CpuBinding;
pub use binding::GpuBinding;
pub use job::RunningJob;
use multi_prog::Programs;

use crate::compat::find_on_path;
use crate::environment::{Inheritance, Variables, entry};
use crate::flags::Flags;
use crate::options::{MEMORY, Program};
use crate::request::{self, GPU_OPTIONS, JobRequest};
use crate::{OUT_OF_MEMORY, ids, salloc, values, variable};

/// The status of a task whose program cannot be run.
const NOT_FOUND: u8 = 2;
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// The options that a job of `srun`'s own has taken, and that must not be applied to its step again.
const OF_THE_JOB: &[&str] = &[
    "time",
    "nodes",
    "nodelist",
    "nodefile",
    "exclude",
    "exclusive",
    "immediate",
    "mem",
    "mem-per-cpu",
    "mem-per-gpu",
    "gres",
    "gpus",
    "gpus-per-node",
    "cpus-per-gpu",
];

pub fn main(words: &[OsString]) -> CommandResult {
    let given = Program::Srun.parser().parse(words)?;
    ensure!(!given.operands.is_empty(), "No command given to execute");
    ensure!(
        given.operands.iter().all(|word| word != ":"),
        "heterogeneous jobs are not supported by XCE"
    );
    // Inside a job, giving up on an absent controller would fail the job.
    let own = calling_job().ok();
    let client = Client::new(Settings {
        connect_timeout: own.map(|_| LONGEST_DURATION),
        ..Settings::default()
    })?;
    let in_variables = variable("SLURM_JOB_ID");
    let named = given.text("jobid").or(in_variables.clone().filter(|_| own.is_none()));
    let job = match named {
        Some(id) => Some(
            *ids::resolve(&client, &[&id])?
                .known
                .first()
                .with_context(|| format!("Invalid job id specified: {id}"))?,
        ),
        None => own,
    };
    let mut flags = Program::Srun.options_in_variables()?;
    if let Some(tasks) = Programs::of(&given)?.and_then(|programs| programs.task_count())
        && !flags.has("ntasks")
    {
        flags.set("ntasks", tasks.to_string());
    }
    let Some(job) = job else {
        flags.overrule(given, &[MEMORY]);
        return in_own_job(&client, flags);
    };

    ensure!(!given.has("test-only"), "--test-only is not supported by XCE for a step");
    let job = RunningJob::find(&client, job)?;
    let id = own_id(job.options(), job.id.job, job.id.index.unwrap_or(0)).to_string();
    let is_described = own == Some(job.id) || in_variables == Some(id);
    let mut inherited = Variables::new();
    if is_described {
        let all = std::env::vars_os()
            .map(|(name, value)| (BString::from(name.as_bytes()), BString::from(value.as_bytes())));
        inherited.extend(all.filter(|(name, _)| {
            variables::describes_slurms_job(name) && !tasks::is_of_one_step(name)
        }));
    } else {
        flags.remove(&[&["nodes", "ntasks", "ntasks-per-node"], MEMORY, GPU_OPTIONS].concat());
    }
    flags.overrule(given.clone(), &[MEMORY, GPU_OPTIONS]);
    run_step(&client, &job, (&flags, &given), inherited)
}

fn in_own_job(client: &Client, mut flags: Flags) -> CommandResult {
    let name = Path::new(&flags.operands[0]).file_name().unwrap_or_default();
    check_step_options(&flags)?;
    let options = JobRequest::new(&flags, client, name.as_bytes())?.finish()?;
    if flags.has("test-only") {
        request::say_when_it_would_start(
            client,
            JobSpec { options, ..JobSpec::command(["true"])? },
        )?;
        return Ok(status::SUCCESS);
    }
    let mut allocation = Allocation::submit(client.clone(), options.clone())?;
    if allocation.await_start(salloc::patience(&flags)?)?.is_err() {
        return Ok(status::FAILURE);
    }
    allocation.keep_in_background()?;

    flags.remove(OF_THE_JOB);
    if let Some(tasks) = options.slurm().and_then(|slurm| slurm.tasks) {
        flags.set("ntasks", tasks.to_string());
    }
    if flags.has("pty") && !flags.has("cpus-per-task") {
        // The user's shell is to start further steps, which must not wait for the shell to end.
        flags.set("overlap", "");
    }
    let inherited = options
        .variables()
        .filter_map(|it| it.split_once_str("="))
        .map(|(name, value)| (name.into(), value.into()));
    let ran = RunningJob::find(client, allocation.id.into())
        .and_then(|job| run_step(client, &job, (&flags, &flags), inherited.collect()));
    let ended = allocation.release(*ran.as_ref().unwrap_or(&status::FAILURE));
    let Some(job) =
        ended.filter(|job| job.reason.as_ref().is_some_and(|reason| reason.code != "exit"))
    else {
        return ran;
    };
    print::note(format::ending(&job));
    let is_out_of_memory = job.reason.is_some_and(|reason| reason.code == "out_of_memory");
    Ok(if is_out_of_memory {
        OUT_OF_MEMORY
    } else {
        ran.unwrap_or(status::FAILURE).max(status::FAILURE)
    })
}

fn check_step_options(flags: &Flags) -> Result<()> {
    request::check_values(flags)?;
    CpuBinding::of(flags)?;
    match flags
        .text("mpi")
        .filter(|kind| !["none", "pmi2"].contains(&kind.as_str()) && !kind.starts_with("pmix"))
    {
        Some(kind) => bail!("--mpi={kind} is not supported by XCE, which has none, pmi2 and pmix"),
        None => Ok(()),
    }
}

/// `inherited` has those of Slurm's variables that describe the job.
fn run_step(
    client: &Client,
    job: &RunningJob,
    (flags, given): (&Flags, &Flags),
    inherited: Variables,
) -> CommandResult {
    check_step_options(flags)?;

    let step = shape::of(job, flags, given)?;
    let mut spec = task_spec(job, flags, inherited)?;
    spec.shape = step.shape.clone();
    let files = streams::plan(&mut spec, job, flags)?;
    if flags.has("pty")
        && let Some(size) = terminal::size_if_interactive()
    {
        (spec.terminal, spec.input, spec.outputs) =
            (Some(size), TaskInput::Rank(0), [Some(Sink::Discard), Some(Sink::Discard)]);
    }
    let programs = Programs::of(flags)?;
    let threads = threads_to_bind(client, job, &step, flags)?;
    let amend = |placement: &mut StepPlacement| {
        for share in &mut placement.shares {
            let threads = threads.get(&share.host).copied().unwrap_or(1);
            share.tasks.iter_mut().for_each(|task| task.cpus = task.cpus.saturating_mul(threads));
        }
        if let Some(programs) = &programs {
            programs.assign(placement, flags)?;
        }
        tasks::describe(placement, job, &step, flags)?;
        files.open(job, placement.id.number).map_err(|error| invalid!("{error:#}"))
    };
    let tasks = start(client, job.id, &mut spec, flags, amend)
        .with_context(|| format!("Unable to create step for job {}", job.id))?;
    let display = TaskDisplay {
        label: flags.has("label"),
        unbuffered: flags.has_any(&["unbuffered", "pty"]),
        verbose: given.has("verbose"),
    };
    let (status, outcome) = monitor(tasks, job.id, &spec, display)?;
    // Slurm's status is the highest of all tasks, with those that a failure has had ended.
    Ok(if spec.keep_going {
        status
    } else {
        status.max(outcome.exit.map_or(0, Exit::shell_status))
    })
}

/// The threads that each host has in a core, if the step's tasks are to be bound to whole cores though
/// the controller counts its CPUs in threads.
fn threads_to_bind(
    client: &Client,
    job: &RunningJob,
    step: &shape::Step,
    flags: &Flags,
) -> Result<HashMap<String, u32>> {
    let wants_cores = job.options().has(JobOption::WholeCores) || request::counts_cores(flags)?;
    if step.cpu_binding != CpuBinding::Own || !wants_cores || job.is_counted_in_cores() {
        return Ok(HashMap::new());
    }
    let hosts = client.hosts()?.into_iter();
    Ok(hosts.map(|host| (host.name, host.offer.threads_per_core.max(1))).collect())
}

/// Unlike a shell, Slurm also looks for a program in the working folder.
fn with_program_found(mut words: Vec<BString>, flags: &Flags) -> Vec<BString> {
    let folder = flags.bytes("chdir").map(|it| it.to_path_lossy()).unwrap_or_default();
    if let Some(name) = words.first_mut().filter(|name| !name.contains(&b'/')) {
        let program = Path::new(OsStr::from_bytes(name));
        if folder.join(program).is_file() && find_on_path(program).is_none() {
            name.insert_str(0, "./");
        }
    }
    words
}

fn task_spec(job: &RunningJob, flags: &Flags, mut inherited: Variables) -> Result<TaskSpec> {
    let Inheritance { environment, named } = Inheritance::of(flags, false)?;
    for (name, value) in job.variables().0 {
        inherited.entry(name.into()).or_insert(value);
    }
    inherited.insert("SLURM_LAUNCH_NODE_IPADDR".into(), tasks::launch_address().into());
    inherited
        .extend(environment.umask.map(|mask| ("SLURM_UMASK".into(), format!("{mask:04o}").into())));
    let cwd = flags.bytes("chdir").cloned().unwrap_or_default();
    let words = flags.operands.iter().map(|word| word.as_bytes().into()).collect();
    let seconds = |text: &str| {
        text.parse()
            .map(Duration::from_secs)
            .map_err(|_| invalid!("{text:?} is not a number of seconds"))
    };
    Ok(TaskSpec {
        variables: inherited.iter().map(|(name, value)| entry(name, value)).chain(named).collect(),
        environment: Some(environment),
        name: flags.bytes("job-name").cloned().unwrap_or_default(),
        keep_going: flags.text("kill-on-bad-exit").is_none_or(|value| value == "0"),
        time_limit: flags.read("time", values::time_limit)?.flatten(),
        wait_after_first: flags.read("wait", seconds)?.filter(|wait| !wait.is_zero()),
        unstarted_status: Some(NOT_FOUND),
        binds_cpus: CpuBinding::of(flags)? != CpuBinding::None,
        cwd,
        ..TaskSpec::new(with_program_found(words, flags))?
    })
}

/// Starts the tasks, and says so if they must first wait for other steps.
fn start(
    client: &Client,
    job: JobRef,
    spec: &mut TaskSpec,
    flags: &Flags,
    amend: impl Fn(&mut StepPlacement) -> Result<(), Invalid>,
) -> Result<Tasks> {
    let give_up_at = salloc::patience(flags)?.map(|patience| Instant::now() + patience);
    spec.shape.now = true;
    loop {
        match (client.run_tasks_with(job, spec, &amend), give_up_at) {
            (Err(error), Some(at)) if error.is(FaultKind::CannotStart) => {
                ensure!(Instant::now() < at, "Requested nodes are busy");
                std::thread::sleep(RETRY_PAUSE);
            }
            (Err(error), None) if error.is(FaultKind::CannotStart) && spec.shape.now => {
                if !flags.has("quiet") {
                    print::note(format_args!(
                        "Job {job} step creation temporarily disabled, retrying (Requested nodes are busy)"
                    ));
                }
                spec.shape.now = false;
            }
            (started, _) => return Ok(started?),
        }
    }
}
