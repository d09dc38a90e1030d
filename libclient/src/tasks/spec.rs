//! What to start as tasks, and the one parser of its options, for the command line and for C.

use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::time::Duration;

use bstr::{BString, ByteSlice};
use xce_model::job::{
    Environment, JobOption, JobSpec, Sink, Terminal, Words, parse_option, variables,
};
use xce_model::text::{printable, suggestion};
use xce_model::{Invalid, hostlist, invalid};
use xce_protocol::message::{Session, Sharing, StepShape, TaskInput, TaskProgram};

#[derive(Debug, Clone, Default)]
pub struct TaskSpec {
    pub command: Words,
    pub shape: StepShape,
    /// Variables as `NAME=value`, on top of this process's own.
    pub variables: Vec<BString>,
    /// The folder to run in, relative to the current one.
    pub cwd: BString,
    pub input: TaskInput,
    /// Where stdout and stderr go. `None` makes the output come back as events. A file's pattern
    /// may hold `%t`, the rank.
    pub outputs: [Option<Sink>; 2],
    /// Whether the other tasks go on when one fails. If not, the first failure ends them.
    pub keep_going: bool,
    /// The task that gets the input has a terminal of this size.
    pub terminal: Option<Terminal>,
    pub session: Option<Session>,
    /// The name in the step's record. The default is the program's.
    pub name: BString,
    /// The tasks are ended after this long.
    pub time_limit: Option<Duration>,
    /// The other tasks are killed this long after the first has ended.
    pub wait_after_first: Option<Duration>,
    /// The status of a task that cannot be started, in place of a shell's 127.
    pub unstarted_status: Option<u8>,
    pub empties_outputs: bool,
    pub binds_cpus: bool,
    /// What the tasks inherit, in place of this process's variables, umask and limits.
    pub environment: Option<Environment>,
}

/// Each option's name, what help calls its value unless it is a flag, and its help.
#[rustfmt::skip]
pub const TASK_OPTIONS: &[(&str, Option<&str>, &str)] = &[
    ("tasks", Some("N"), "How many to start [default: one in each slot]"),
    ("nodes", Some("N"), "On exactly this many of the job's hosts"),
    ("tasks-per-node", Some("N"), "Tasks on each host, or with --tasks the most"),
    ("cpus", Some("N"), "CPUs for each task, out of the job's [default: what the job has for each]"),
    ("gpus", Some("N"), "GPUs for each task, likewise"),
    ("mem", Some("SIZE"), "Memory that each task keeps from other task sets"),
    ("gpus-per-node", Some("N"), "GPUs on each host, which all of its tasks see"),
    ("mem-per-node", Some("SIZE"), "Memory on each host that it keeps from other task sets, or all"),
    ("host", Some("HOSTS"), "Only on these hosts, such as n[1-4] or @group, ranked in this order; may be repeated"),
    ("overlap", None, "Shares slots with other tasks, and may start more tasks than there are slots"),
    ("now", None, "Fails, instead of waiting, while other tasks have the slots"),
    ("time", Some("TIME"), "Ends the tasks after this long"),
    ("bind-cpus", None, "Binds each task to CPUs of its own, if the worker pins jobs"),
    ("name", Some("NAME"), "The task set's name in the job's record [default: the program's]"),
    ("generation", Some("N"), "Fails unless the job is in this generation"),
    ("keep-going", None, "Lets the other tasks go on when one fails"),
    ("stdin", Some("RANK"), "Who gets standard input: a rank, all or none [default: 0]"),
    ("stdout", Some("PATH"), "Appends output to a file on each task's host, or none; %t is the rank"),
    ("stderr", Some("PATH"), "Likewise for errors"),
    ("env", Some("K=V"), "Sets a variable; may be repeated"),
    ("cwd", Some("DIR"), "The folder to run in [default: this one]"),
];

impl TaskSpec {
    pub fn new<W: AsRef<[u8]>>(words: impl IntoIterator<Item = W>) -> Result<Self, Invalid> {
        Ok(Self { command: Words::new(words)?, ..Self::default() })
    }

    /// A session on one of the job's hosts, or on its first.
    pub fn session(session: Session, host: Option<String>) -> Self {
        let hosts = Vec::from_iter(host);
        let shape =
            StepShape { tasks: Some(1), hosts, sharing: Sharing::Launcher, ..StepShape::default() };
        Self { shape, input: TaskInput::Rank(0), session: Some(session), ..Self::default() }
    }

    /// Takes one of [`TASK_OPTIONS`], spelt as freely as a job's option.
    pub fn set(&mut self, name: &str, value: Option<&[u8]>) -> Result<(), Invalid> {
        let plain = name.trim_start_matches('-').to_ascii_lowercase().replace('_', "-");
        let Some((name, value_name, _)) = TASK_OPTIONS.iter().find(|(known, ..)| *known == plain)
        else {
            let near = suggestion(&plain, TASK_OPTIONS.iter().map(|(known, ..)| *known));
            return Err(invalid!("unknown task option `{}`{near}", printable(name)));
        };
        let text = value.unwrap_or_default().to_str_lossy().trim().to_ascii_lowercase();
        match (value_name, value) {
            (Some(value_name), None) => {
                return Err(invalid!("--{name}: needs a value ({value_name})"));
            }
            (None, _) if !matches!(&*text, "" | "1" | "true" | "yes") => {
                return Err(invalid!("--{name}: takes no value"));
            }
            _ => {}
        }
        let number = |least: u32| {
            let number = text.parse().ok().filter(|&number| number >= least);
            number.ok_or_else(|| {
                invalid!("--{name}: \"{}\" is not a whole number from {least} up", printable(&text))
            })
        };
        match *name {
            "tasks" => self.shape.tasks = Some(number(1)?),
            "nodes" => self.shape.nodes = Some(number(1)?),
            "tasks-per-node" => self.shape.tasks_per_node = Some(number(1)?),
            "generation" => self.shape.generation = Some(number(0)?),
            "host" => {
                let hosts = hostlist::expand(&value.unwrap_or_default().to_str_lossy())?;
                if hosts.is_empty() {
                    return Err(invalid!("--host: names no host"));
                }
                self.shape.hosts.extend(hosts);
            }
            "overlap" => self.shape.sharing = Sharing::Overlap,
            "now" => self.shape.now = true,
            "bind-cpus" => self.binds_cpus = true,
            "keep-going" => self.keep_going = true,
            "stdin" if text == "all" => self.input = TaskInput::All,
            "stdin" if text == "none" => self.input = TaskInput::None,
            "stdin" => self.input = TaskInput::Rank(number(0)?),
            _ => match parse_option(name, value)? {
                JobOption::Stdout(sink) => self.outputs[0] = Some(sink),
                JobOption::Stderr(sink) => self.outputs[1] = Some(sink),
                JobOption::Env(entry) => self.variables.push(entry),
                JobOption::Cwd(folder) => self.cwd = folder,
                JobOption::Name(name) => self.name = name,
                JobOption::Time(limit) => self.time_limit = Some(limit),
                resource => self.shape.resources.set(resource),
            },
        }
        Ok(())
    }

    /// Sessions and launchers' daemons have no name, and so leave no record.
    pub(super) fn record_name(&self) -> BString {
        let program = || self.command.iter().next()?.rsplit_str("/").next();
        match self.shape.sharing {
            Sharing::Launcher => BString::default(),
            _ if self.name.is_empty() => program().unwrap_or_default().into(),
            _ => self.name.clone(),
        }
    }

    /// The program to launch, with this process's variables, folder, umask and limits. It is held to
    /// the same bounds as a job. `is_in_job` says that this process belongs to the tasks' job.
    pub(super) fn program(&self, is_in_job: bool) -> Result<TaskProgram, Invalid> {
        let common = TaskProgram {
            command: self.command.clone(),
            input: self.input,
            outputs: self.outputs.clone(),
            secret: xce_system::random_id(),
            terminal: self.terminal,
            session: self.session.clone(),
            empties_outputs: self.empties_outputs,
            binds_cpus: self.binds_cpus,
            ..TaskProgram::default()
        };
        if self.session.is_some() {
            return Ok(TaskProgram { variables: Words::new(&self.variables)?, ..common });
        }
        let given = Path::new(std::ffi::OsStr::from_bytes(&self.cwd));
        let cwd = std::path::absolute(Path::new(".").join(given));
        let cwd = cwd.map_err(|cause| {
            invalid!("cannot find the current folder ({cause}); give an absolute --cwd")
        })?;
        let cwd = BString::from(
            cwd.components().collect::<std::path::PathBuf>().into_os_string().into_vec(),
        );
        let set = self.variables.iter().cloned().map(JobOption::Env);
        let options = set.chain([JobOption::Cwd(cwd.clone())]).collect();
        let as_job = JobSpec { command: self.command.clone(), script: None, options };
        as_job.check()?;

        let mut environment =
            self.environment.clone().unwrap_or_else(xce_system::capture_environment);
        let submitter =
            variables::Submitter::with(environment.variables.iter().map(|it| it.as_bytes()));
        // The job has inherited nothing that describes its submitter, so inside the job any such
        // variable was set on purpose.
        let is_kept = |entry: &&[u8]| {
            self.variables.iter().all(|set| name_of(set) != name_of(entry))
                && (is_in_job || !submitter.is_described_by(entry))
        };
        let tmpdir = chosen_tmpdir().filter(|_| is_in_job);
        let captured = environment.variables.iter().map(|entry| entry.as_bytes());
        let inherited = captured.chain(tmpdir.as_deref()).filter(is_kept);
        environment.variables =
            Words::new(inherited.chain(as_job.options.variables().map(|it| it.as_slice())))?;
        environment.check()?;
        let Environment { variables, umask, limits, .. } = environment;
        Ok(TaskProgram { variables, cwd, umask, limits, ..common })
    }
}

fn name_of(entry: &[u8]) -> &[u8] {
    entry.split_once_str("=").map_or(entry, |(name, _)| name)
}

/// This process's `TMPDIR` as `NAME=value`, unless it is the private folder that XCE has made on
/// this host. That folder's name starts with its shepherd's id, as the job's marker does.
fn chosen_tmpdir() -> Option<Vec<u8>> {
    let folder = std::env::var_os(variables::TMPDIR)?;
    let marker = std::env::var(variables::MARKER).ok()?;
    let (shepherd, _) = marker.split_once('.')?;
    let name = Path::new(&folder).file_name().unwrap_or_default();
    let is_private = name.as_bytes().starts_with(shepherd.as_bytes());
    (!is_private).then(|| [variables::TMPDIR.as_bytes(), b"=", folder.as_bytes()].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_option_changes_the_spec_and_a_bad_one_is_named() {
        for (name, value_name, _) in TASK_OPTIONS {
            let (mut spec, value) = (
                TaskSpec::default(),
                match *name {
                    "env" => "A=2",
                    "mem" | "mem-per-node" => "2G",
                    "time" => "2m",
                    _ => "2",
                },
            );
            spec.set(name, value_name.map(|_| value.as_bytes())).unwrap();
            assert_ne!(format!("{spec:?}"), format!("{:?}", TaskSpec::default()), "{name}");
        }
        let error = |name, value: &str| {
            TaskSpec::default().set(name, Some(value.as_bytes())).unwrap_err().0
        };
        assert_eq!(error("task", "1"), "unknown task option `task`; did you mean `tasks`?");
        assert_eq!(error("tasks", "0"), "--tasks: \"0\" is not a whole number from 1 up");
        assert_eq!(error("overlap", "no"), "--overlap: takes no value");
    }
}
