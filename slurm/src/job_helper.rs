//! What runs on a job's hosts just before a script or a task: it turns XCE's variables into Slurm's,
//! opens the files that XCE could not name, and then becomes the user's program.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{File, OpenOptions};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bstr::BString;
use rustix::process::set_parent_process_death_signal;
use xce_cli::{CommandResult, status};
use xce_model::hostlist;
use xce_model::job::variables as xce;
use xce_model::signal::Signal;
use xce_model::{Invalid, invalid};
use xce_protocol::message::JobVerb;
use xce_system::user_name;
use xceclient::calling_job;

use crate::{client, file_pattern, own_path, say, values};

/// The first words of `xcectl`'s hidden commands. Queued jobs' scripts contain them, so they cannot
/// change.
pub const SCRIPT: &str = "slurm-script";
pub const TASK: &str = "slurm-task";
pub const ALLOCATED: &str = "slurm-allocated";
pub const SIGNALLER: &str = "slurm-alarm";

/// The variables through which the hidden commands get their settings.
pub const STREAMS: [&str; 3] = ["XCE_SLURM_STDIN", "XCE_SLURM_STDOUT", "XCE_SLURM_STDERR"];
pub const APPEND: &str = "XCE_SLURM_APPEND";
pub const ALARM: &str = "XCE_SLURM_SIGNAL";
pub const STEP_SECONDS: &str = "XCE_SLURM_STEP_SECONDS";

/// The job's `--ntasks-per-gpu`, which its steps inherit.
pub const TASKS_PER_GPU: &str = "SLURM_NTASKS_PER_GPU";
const COMMAND_NOT_FOUND: u8 = 2;

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn script(interpreter: &[u8], words: &[OsString]) -> CommandResult {
    let own = xce_model::job::interpreter_words(interpreter);
    let words: Vec<_> =
        own.map(|word| OsStr::from_bytes(word).to_owned()).chain(words.to_vec()).collect();
    SlurmVariables::of_job()?.become_program(&words)
}

/// Slurm's variables, to be added to this process's own for the user's program.
#[derive(Default)]
pub struct SlurmVariables(pub BTreeMap<String, OsString>);

impl SlurmVariables {
    pub fn set(&mut self, names: &[&str], value: impl ToString) {
        self.0.extend(names.iter().map(|name| (name.to_string(), value.to_string().into())));
    }

    fn get(&self, name: &str) -> Option<BString> {
        self.0
            .get(name)
            .cloned()
            .or_else(|| std::env::var_os(name))
            .map(|value| value.into_vec().into())
    }

    /// The variables of a whole job. Also starts the process that sends `--signal`, if the job
    /// asked for one.
    pub fn of_job() -> Result<Self> {
        let (mut variables, job) = (Self::default(), calling_job()?);
        let host = variable(xce::HOST).unwrap_or_default();
        let listed = variable(xce::HOSTFILE).map(std::fs::read_to_string).transpose()?;
        let listed = listed.unwrap_or_else(|| format!("{host}:1"));
        let line = |line| {
            str::rsplit_once(line, ':').and_then(|(host, n)| Some((host, n.parse::<u32>().ok()?)))
        };
        let (hosts, tasks): (Vec<_>, Vec<_>) = listed.lines().filter_map(line).unzip();
        let here: u32 = variable(xce::CPUS).and_then(|cpus| cpus.parse().ok()).unwrap_or(1);
        let cpus = tasks.iter().map(|count| count * here / tasks[0].max(1));

        variables.set(&["SLURM_JOB_ID", "SLURM_JOBID"], values::raw_id(job));
        if let Some(index) = job.index {
            variables.set(&["SLURM_ARRAY_JOB_ID"], job.job);
            variables.set(&["SLURM_ARRAY_TASK_ID"], index);
        }
        variables.set(&["SLURM_JOB_NODELIST", "SLURM_NODELIST"], hostlist::compress(&hosts));
        variables.set(&["SLURM_JOB_NUM_NODES", "SLURM_NNODES"], hosts.len());
        variables.set(&["SLURM_TASKS_PER_NODE"], compress_counts(&tasks));
        variables.set(&["SLURM_JOB_CPUS_PER_NODE"], compress_counts(&Vec::from_iter(cpus)));
        variables.set(&["SLURM_CPUS_ON_NODE"], here);
        variables.set(&["SLURMD_NODENAME"], &host);
        variables.set(&["SLURM_NODEID", "SLURM_PROCID", "SLURM_LOCALID"], 0);
        // The controller may have chosen these, or an update may have changed them.
        for (theirs, ours) in
            [("SLURM_JOB_PARTITION", xce::QUEUE), ("SLURM_JOB_ACCOUNT", xce::ACCOUNT)]
        {
            if let Some(value) = variable(ours) {
                variables.set(&[theirs], value);
            }
        }
        variables.set(&["SLURM_JOB_USER"], user_name());
        variables.set(&["SLURM_JOB_UID"], rustix::process::getuid().as_raw());
        variables.set(&["SLURM_CLUSTER_NAME"], "xce");
        variables.set(&["SLURM_TASK_PID"], std::process::id());
        if let Some(gpus) = variable(xce::GPUS) {
            variables.set(&["SLURM_GPUS_ON_NODE"], gpus.split(',').count());
            variables.set(&["SLURM_JOB_GPUS"], gpus);
        }
        // An update or `--mem-growth` may have changed the memory since `sbatch` set these.
        if let Some(bytes) = variable(xce::MEM).and_then(|bytes| bytes.parse::<u64>().ok()) {
            for (name, parts) in [("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_CPU", here.max(1))] {
                if variable(name).is_some() {
                    variables.set(&[name], (bytes >> 20) / u64::from(parts));
                }
            }
        }
        let number = |name| variable(name).and_then(|text| text.parse::<u32>().ok()).unwrap_or(0);
        let starts = number(xce::ATTEMPT).saturating_sub(number(xce::UNSTARTED_ATTEMPTS));
        if starts > 1 {
            variables.set(&["SLURM_RESTART_COUNT"], starts - 1);
        }
        // Open MPI would prefer Slurm's way of starting daemons to the one that XCE has set up.
        let frameworks = ["OMPI_MCA_plm", "OMPI_MCA_ras", "PRTE_MCA_plm", "PRTE_MCA_ras"];
        for name in frameworks.into_iter().filter(|name| variable(name).is_none()) {
            variables.set(&[name], "^slurm");
        }
        if let Some(alarm) = variable(ALARM) {
            let mut signaller = Command::new(own_path()?);
            signaller.args([SIGNALLER, &alarm]).stdin(Stdio::null()).stdout(Stdio::null());
            // The signaller ends with the script, or the job would seem to have left a process behind.
            let end_with_parent =
                || Ok(set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?);
            // SAFETY: the closure makes one system call, and allocates nothing.
            unsafe { signaller.pre_exec(end_with_parent) }.spawn()?;
        }
        Ok(variables)
    }

    /// Runs the program as one task of a step, or as the only task of its job.
    pub fn task(mut self, words: &[OsString]) -> CommandResult {
        for (theirs, ours, default) in [
            (&["SLURM_PROCID"][..], xce::RANK, "0"),
            (&["SLURM_LOCALID"], xce::LOCAL_RANK, "0"),
            (&["SLURM_NODEID"], xce::NODE_RANK, "0"),
            (&["SLURM_STEP_ID", "SLURM_STEPID"], xce::TASK_SET, "0"),
            (&["SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"], xce::SIZE, "1"),
            (&["SLURMD_NODENAME"], xce::HOST, ""),
        ] {
            self.set(theirs, variable(ours).as_deref().unwrap_or(default));
        }
        self.set(&["SLURM_TASK_PID"], std::process::id());
        if variable(xce::SIZE).is_none_or(|size| size == "1") {
            self.set(&["SLURM_STEP_NODELIST"], variable(xce::HOST).unwrap_or_default());
        }
        if let Some(seconds) = variable(STEP_SECONDS).and_then(|seconds| seconds.parse().ok()) {
            // SAFETY: `alarm` only sets this process's timer, which outlasts the `exec`.
            unsafe { libc::alarm(seconds) };
        }
        self.become_program(words)
    }

    fn replaces_output(&self) -> bool {
        self.get(APPEND).is_none() && self.get("SLURM_RESTART_COUNT").is_none()
    }

    /// Empties the output files that all the tasks of a step will share, which no task can safely
    /// do. `cwd` is the step's folder.
    pub fn empty_shared_outputs(&self, cwd: &Path) -> Result<()> {
        let patterns = STREAMS[1..].iter().filter_map(|name| self.get(name));
        let shared = patterns.filter(|pattern| !file_pattern::uses_any(pattern, "tnNsJ"));
        for pattern in shared.filter(|_| self.replaces_output()) {
            let name = file_pattern::expand(&pattern, |name| self.get(name));
            let path = cwd.join(OsStr::from_bytes(&name));
            // A name such as `/dev/stdout` means another file to a task than it does here.
            if path.is_file() && !xce_model::job::paths::names_a_descriptor(&name) {
                File::create(&path).with_context(|| format!("cannot open {}", path.display()))?;
            }
        }
        Ok(())
    }

    fn open(&self, stream: usize) -> Result<Option<File>> {
        let Some(pattern) = self.get(STREAMS[stream]) else { return Ok(None) };
        let path = file_pattern::expand(&pattern, |name| self.get(name));
        let path = Path::new(OsStr::from_bytes(&path));
        let open = || {
            if stream == 0 {
                return File::open(path);
            }
            if let Some(folder) = path.parent() {
                std::fs::create_dir_all(folder)?;
            }
            let file = OpenOptions::new().create(true).append(true).open(path)?;
            // The file may be truncated only if its name is this process's alone, since others may
            // be writing to it.
            let has = |letters| file_pattern::uses_any(&pattern, letters);
            let is_alone = match self.get("SLURM_STEP_ID") {
                Some(_) => has("t") || self.get("SLURM_NTASKS").is_some_and(|count| count == "1"),
                None => {
                    has("ajJ")
                        || self.get("SLURM_ARRAY_TASK_COUNT").is_none_or(|count| count == "1")
                }
            };
            if is_alone && self.replaces_output() && file.metadata()?.is_file() {
                file.set_len(0)?;
            }
            Ok(file)
        };
        open().map(Some).with_context(|| format!("cannot open {}", path.display()))
    }

    /// Replaces this process with the program. Returns only if the program could not be started.
    pub fn become_program(self, words: &[OsString]) -> CommandResult {
        let (program, arguments) = words.split_first().context("no command was given")?;
        // This process's own streams are redirected, so that a failure to start is written there
        // too. The error stream comes first, as it must carry any failure to open the others.
        if let Some(file) = self.open(2)? {
            rustix::stdio::dup2_stderr(file)?;
            if variable(xce::TASK_SET).is_none() {
                link_errors();
            }
        }
        if let Some(file) = self.open(1)? {
            rustix::stdio::dup2_stdout(file)?;
        }
        if let Some(file) = self.open(0)? {
            rustix::stdio::dup2_stdin(file)?;
        }
        let mut command = Command::new(program);
        command.args(arguments).envs(&self.0);
        for name in STREAMS.into_iter().chain([APPEND, ALARM, STEP_SECONDS]) {
            command.env_remove(name);
        }
        say("xcectl", format_args!("error: cannot run {}: {}", program.display(), command.exec()));
        Ok(COMMAND_NOT_FOUND)
    }
}

/// Shows the shepherd where the job's errors now go, so that it can say there why it ends the job.
fn link_errors() -> Option<()> {
    let [tmpdir, access] =
        [xce::TMPDIR, xce::ACCESS].map(|name| std::env::var_os(name).map(PathBuf::from));
    // The private folder lies beside the job's access file. A folder of the user's is left alone.
    let tmpdir = tmpdir.filter(|it| it.parent() == access.as_deref().and_then(Path::parent))?;
    let errors = std::fs::read_link("/proc/self/fd/2").ok()?;
    std::os::unix::fs::symlink(errors, tmpdir.join(xce::ERRORS_LINK)).ok()
}

/// The value of `--signal=[B:]SIG[@SECONDS]`: a signal to send shortly before the time limit.
pub struct TimeLimitSignal {
    is_for_script: bool,
    signal: Signal,
    before: Duration,
}

impl std::str::FromStr for TimeLimitSignal {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (whom, rest) = text.split_once(':').unwrap_or(("", text));
        let (signal, before) = rest.split_once('@').unwrap_or((rest, "60"));
        let seconds =
            before.parse::<u16>().map_err(|_| invalid!("{before:?} is not a number of seconds"))?;
        let (is_for_script, before) =
            (whom.contains(['B', 'b']), Duration::from_secs(seconds.into()));
        Ok(Self { is_for_script, signal: signal.parse()?, before })
    }
}

/// Sleeps beside the script until the time limit is near, and then has the signal sent. This
/// process ends with the job.
pub fn signal_before_limit(alarm: &OsStr) -> CommandResult {
    let (TimeLimitSignal { is_for_script, signal, before }, began) =
        (alarm.to_string_lossy().parse()?, Instant::now());
    let job = calling_job()?;
    // The limit may be the queue's, and may be raised meanwhile.
    while let Some(limit) = client()?.job(job).wait()?.info.time_limit {
        let left = limit.saturating_sub(before).saturating_sub(began.elapsed());
        if left.is_zero() {
            let verb = match is_for_script {
                true => JobVerb::Signal { signal, main_only: true },
                false => JobVerb::SignalTasks(signal),
            };
            client()?.control(verb, vec![job], Vec::new()).wait()?;
            break;
        }
        std::thread::sleep(left);
    }
    Ok(status::SUCCESS)
}

/// Writes counts as Slurm does, such as `2(x3),1`.
fn compress_counts(counts: &[u32]) -> String {
    let run = |run: &[u32]| match run.len() {
        1 => run[0].to_string(),
        times => format!("{}(x{times})", run[0]),
    };
    Vec::from_iter(counts.chunk_by(PartialEq::eq).map(run)).join(",")
}
