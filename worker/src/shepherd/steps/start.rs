//! Starting a step's tasks: their variables, their GPUs and their streams.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::rc::Rc;

use rustix::process::{Resource, Rlimit};
use xce_model::job::paths::{OutputOwner, uses_any};
use xce_model::job::{Sink, Terminal, Words, variables};
use xce_model::text::printable;
use xce_protocol::message::{Session, Sharing, TaskGrant, TaskLaunch};

use super::binding::CpuBinder;
use super::pmix::Pmix;
use super::task::{OutputFiles, Task};
use crate::channel::{Launch, Setup};
use crate::shepherd::in_container::JobImage;
use crate::shepherd::process::appender::Appender;
use crate::shepherd::process::oom_score::OomScore;
use crate::shepherd::process::prepared_job::{
    PreparedJob, as_path, c_string, changed_limits, name_of, search, value_of, variable,
};
use crate::shepherd::process::spawn::{
    EXTRA_DESCRIPTOR, ProcessImage, SpawnStage, Spawner, with_umask,
};
use crate::shepherd::process::streams::open_output;
use crate::shepherd::process::terminal;
use crate::tunnel;

/// What an attempt's tasks have in common with its command.
pub struct LaunchContext<'a> {
    pub setup: &'a Setup,
    pub prepared: &'a PreparedJob,
    pub launch: &'a Launch,
    pub null: &'a File,
    /// XCE's own variables for the attempt.
    pub variables: Vec<CString>,
    /// Slurm's variables for the attempt. Sessions get them, and `srun` gives tasks their own.
    pub slurm_variables: Vec<CString>,
    /// The image that every task runs in, if the job has one.
    pub image: Option<Rc<JobImage<'a>>>,
    /// The folder that XCE has made for the attempt's temporary files.
    pub private_folder: PathBuf,
}

/// What the tasks of one step have in common.
struct TaskTemplate<'a> {
    context: &'a LaunchContext<'a>,
    number: u32,
    launch: &'a TaskLaunch,
    cgroup: Option<BorrowedFd<'a>>,
    pmix: Option<&'a Pmix>,
    cwd: CString,
    variables: Vec<CString>,
    command: Command,
    image: Option<&'a JobImage<'a>>,
    umask: u32,
    limits: Vec<(Resource, Rlimit)>,
}

struct Command {
    /// The program's file, or why there is none.
    program: Result<CString, String>,
    arguments: Vec<CString>,
}

impl Command {
    /// A program in an image is left for the container's runtime to find.
    fn of(words: &Words, is_in_image: bool, cwd: &CStr, variables: &[CString]) -> Self {
        let name = words.c_strings().next().unwrap_or_default();
        Self {
            program: if is_in_image { Ok(name.into()) } else { search(name, cwd, variables) },
            arguments: words.c_strings().map(Into::into).collect(),
        }
    }
}

/// The shepherd's end of a stream, which does not block, and the task's end.
type Ends = (Option<OwnedFd>, Option<OwnedFd>);

fn ends(ours: impl Into<OwnedFd>, theirs: impl Into<OwnedFd>) -> io::Result<Ends> {
    let ours = ours.into();
    rustix::io::ioctl_fionbio(&ours, true)?;
    Ok((Some(ours), Some(theirs.into())))
}

/// A task's standard input, output and error, and the master side of its terminal if it has one.
struct TaskStreams {
    ends: [Ends; 3],
    terminal: Option<OwnedFd>,
}

fn cannot_make_pipe(error: io::Error) -> String {
    format!("cannot make a pipe: {error}")
}

fn terminal_streams(size: Terminal) -> io::Result<TaskStreams> {
    let (master, slave) = terminal::open(size)?;
    let both = || ends(master.try_clone()?, slave.try_clone()?);
    Ok(TaskStreams { ends: [both()?, both()?, (None, Some(slave))], terminal: Some(master) })
}

/// The `entries` that `overrides` does not name, and then the `overrides`.
fn overridden<'e>(
    entries: impl Iterator<Item = &'e CStr>,
    overrides: &'e [CString],
) -> impl Iterator<Item = &'e CStr> {
    let names: Vec<_> = overrides.iter().map(|entry| name_of(entry.to_bytes())).collect();
    let kept = entries.filter(move |entry| !names.contains(&name_of(entry.to_bytes())));
    kept.chain(overrides.iter().map(CString::as_c_str))
}

impl LaunchContext<'_> {
    /// Starts a step's tasks. Returns each rank with its task, or with why it has none.
    pub fn start(
        &self,
        number: u32,
        launch: &TaskLaunch,
        cgroup: Option<BorrowedFd>,
        pmix: Option<&Pmix>,
        mut binder: Option<CpuBinder>,
    ) -> Vec<(u32, Result<Task, String>)> {
        let program = &launch.program;
        let cwd = match program.session {
            Some(_) => self.prepared.cwd.clone(),
            None => c_string(program.cwd.to_vec()),
        };
        let variables = self.step_variables(launch, &cwd);
        let umask = program.umask.unwrap_or(self.prepared.umask);
        let limits = match program.limits.is_empty() {
            true => self.prepared.limits.clone(),
            false => changed_limits(&program.limits),
        };
        let session = program.session.as_ref();
        let tunnel = session
            .and_then(|it| tunnel::command_line(it, &self.private_folder, self.image.is_some()));
        let image = self.image.as_deref().filter(|_| tunnel.is_none());
        let command = match tunnel {
            Some(arguments) => Command { program: Ok(c"/proc/self/exe".into()), arguments },
            None => Command::of(&program.command, image.is_some(), &cwd, &variables),
        };

        let template = TaskTemplate {
            context: self,
            number,
            launch,
            cgroup,
            pmix,
            cwd,
            variables,
            command,
            image,
            umask,
            limits,
        };
        let mut spawner = Spawner::new();
        let start = |(position, grant): (u32, &TaskGrant)| {
            let rank = launch.first_rank.saturating_add(position);
            let bound = binder.as_mut().map_or(Ok(Vec::new()), |binder| binder.bind_next(grant));
            let started = bound.and_then(|cpus| {
                Ok(Task { cpus, ..template.start(&mut spawner, position, rank, grant)? })
            });
            (rank, started)
        };
        (0..).zip(&launch.tasks).map(start).collect()
    }

    /// The variables that all of a step's tasks here get.
    fn step_variables(&self, launch: &TaskLaunch, cwd: &CStr) -> Vec<CString> {
        let (program, prepared) = (&launch.program, self.prepared);
        let is_inherited = |it: &&CStr| !variables::is_never_inherited(name_of(it.to_bytes()));
        let of_the_client = || program.variables.c_strings().filter(is_inherited);
        if program.session.is_some() {
            let mut own = Vec::from_iter(of_the_client().map(CString::from));
            own.extend(self.variables.iter().chain(&self.slurm_variables).cloned());
            own.push(variable(variables::SESSION, "1"));
            return overridden(prepared.common_variables(), &own).map(CString::from).collect();
        }

        // The client passes on neither XCE's variables nor the launchers', so the job's `--env`
        // decides them.
        let is_ours =
            |name| variables::is_never_inherited(name) || variables::is_for_launchers(name);
        let given =
            prepared.job_launch.spec.options.variables().filter(|entry| is_ours(name_of(entry)));
        let mut own: Vec<_> = given.map(|entry| c_string(entry.to_vec())).collect();
        own.extend(prepared.job_variables.iter().chain(&self.variables).cloned());
        own.push(variable("PWD", cwd.to_bytes()));
        // The client passes `TMPDIR` on only if it was asked for by name.
        let is_tmpdir = |entry: &CStr| name_of(entry.to_bytes()) == variables::TMPDIR.as_bytes();
        if let Some(chosen) = program.variables.c_strings().find(|entry| is_tmpdir(entry)) {
            own.retain(|entry| !is_tmpdir(entry));
            own.push(chosen.into());
        }
        // Open MPI names shared memory after the machine, which other members may be on too. A lone task
        // gets no folder, since an `mpirun` in it would pass the folder on to other hosts.
        let has_other_members =
            launch.sharing == Sharing::Launcher || launch.tasks.len() < launch.size as usize;
        if has_other_members
            && (launch.first_local_rank > 0 || self.setup.site.host != xce_system::host_name())
        {
            let tmpdir = value_of(&own, variables::TMPDIR);
            own.extend(tmpdir.map(|folder| variable(variables::OPEN_MPI_SHARED_MEMORY, folder)));
        }
        overridden(of_the_client(), &own).map(CString::from).collect()
    }
}

impl TaskTemplate<'_> {
    fn start(
        &self,
        spawner: &mut Spawner,
        position: u32,
        rank: u32,
        grant: &TaskGrant,
    ) -> Result<Task, String> {
        let (LaunchContext { setup, null, .. }, launch) = (self.context, self.launch);
        let own_command = grant
            .command
            .as_ref()
            .map(|words| Command::of(words, self.image.is_some(), &self.cwd, &self.variables));
        let command = own_command.as_ref().unwrap_or(&self.command);
        let program = command.program.as_ref().map_err(String::clone)?;
        let (pmi, socket) = match launch.sharing {
            Sharing::Launcher => (None, None),
            _ => UnixStream::pair()
                .and_then(|(ours, theirs)| ends(ours, theirs))
                .map_err(cannot_make_pipe)?,
        };
        let mut files = OutputFiles::default();
        let TaskStreams { ends: [(input, stdin), (output, stdout), (errors, stderr)], terminal } =
            self.streams(rank, &mut files)?;

        let own = self.own_variables(position, rank, grant, socket.is_some());
        let mut image = ProcessImage {
            program,
            arguments: command.arguments.iter().map(CString::as_c_str).collect(),
            variables: overridden(self.variables.iter().map(CString::as_c_str), &own).collect(),
            cwd: &self.cwd,
            stdio: [&stdin, &stdout, &stderr]
                .map(|end| end.as_ref().map_or(null.as_fd(), AsFd::as_fd)),
            has_terminal: terminal.is_some(),
            umask: self.umask,
            limits: &self.limits,
            account: setup.owner.as_ref(),
            cgroup: self.cgroup,
            extra_descriptor: socket.as_ref().map(AsFd::as_fd),
            oom_score: OomScore::of_job(self.context.launch.assignment.mem),
        };
        let job_image = self.image;
        let wrapped = job_image.map(|job_image| job_image.wrap(&image));
        if let Some(wrapped) = &wrapped {
            image = wrapped.around(image);
        }
        let mut spawned = spawner.spawn(&image);
        if image.resort_to_shell(spawned) {
            spawned = spawner.spawn(&image);
        }
        let unique_pid = spawned.map_err(|failure| {
            let (verb, path) = match failure.stage {
                SpawnStage::Prepare | SpawnStage::Execute => ("run", image.program),
                SpawnStage::EnterFolder => ("enter the folder", image.cwd),
            };
            format!(
                "cannot {verb} {}: {}",
                printable(path.to_bytes()),
                io::Error::from(failure.errno)
            )
        })?;
        let (unwritten, request) = Default::default();
        Ok(Task {
            rank,
            pid: unique_pid.pid,
            outputs: [output, errors],
            input,
            unwritten,
            terminal,
            reports_end_of_output: matches!(launch.program.session, Some(Session::Port(_))),
            pmi,
            request,
            is_in_barrier: false,
            exited: None,
            container: job_image.zip(wrapped).map(|(image, wrapped)| (image.runtime, wrapped.name)),
            used: Default::default(),
            cpus: Vec::new(),
            files,
        })
    }

    fn streams(&self, rank: u32, files: &mut OutputFiles) -> Result<TaskStreams, String> {
        let program = &self.launch.program;
        let input = match (program.input.reaches(rank), program.terminal) {
            (true, Some(size)) => {
                return terminal_streams(size)
                    .map_err(|error| format!("cannot open a terminal: {error}"));
            }
            (true, None) => io::pipe()
                .and_then(|(reader, writer)| ends(writer, reader))
                .map_err(cannot_make_pipe)?,
            (false, _) => (None, None),
        };
        let [output, errors] =
            program.outputs.each_ref().map(|sink| self.open(sink.as_ref(), rank, files));
        Ok(TaskStreams { ends: [input, output?, errors?], terminal: None })
    }

    fn open(
        &self,
        sink: Option<&Sink>,
        rank: u32,
        files: &mut OutputFiles,
    ) -> Result<Ends, String> {
        let LaunchContext { prepared, launch, .. } = self.context;
        match sink {
            None => io::pipe()
                .and_then(|(reader, writer)| ends(reader, writer))
                .map_err(cannot_make_pipe),
            Some(Sink::Discard) => Ok((None, None)),
            Some(Sink::File(pattern)) => {
                let output_owner = OutputOwner {
                    rank,
                    step: self.number,
                    node: self.launch.node,
                    ..launch.output_owner()
                };
                let is_own = uses_any(pattern, b"t") || self.launch.size == 1;
                let is_first_here =
                    rank == self.launch.first_rank && self.launch.first_local_rank == 0;
                let truncate = self.launch.program.empties_outputs
                    && (is_own || (is_first_here && uses_any(pattern, b"hn")));
                let path = prepared.paths(launch.attempt.index).task_file(
                    self.cwd.to_bytes(),
                    pattern,
                    output_owner,
                );
                let file = with_umask(self.umask, || {
                    open_output(as_path(&path), as_path(self.cwd.to_bytes()), truncate)
                });
                if let (Ok(file), Some(_)) = (&file, prepared.job_launch.spec.options.stall_after())
                {
                    files.watched.extend(file.try_clone());
                }
                // Tasks on other hosts may write to the same file, unless each rank has its own.
                let opened = file.and_then(|file| match uses_any(pattern, b"t") {
                    true => Ok((file.into(), None)),
                    false => Appender::for_shared(file),
                });
                let (end, appender) = opened
                    .map_err(|error| format!("cannot write {}: {error}", printable(&path)))?;
                files.appenders.extend(appender);
                Ok((None, Some(end)))
            }
        }
    }

    fn own_variables(
        &self,
        position: u32,
        rank: u32,
        grant: &TaskGrant,
        has_pmi: bool,
    ) -> Vec<CString> {
        let launch = self.launch;
        if launch.program.session.is_some() {
            return Vec::new();
        }
        let mut numbers = vec![
            (variables::TASK_SET, self.number),
            (variables::RANK, rank),
            (variables::SIZE, launch.size),
            (variables::NODE_RANK, launch.node),
            (variables::LOCAL_RANK, launch.first_local_rank.saturating_add(position)),
            (variables::LOCAL_SIZE, launch.local_size),
        ];
        let mut all = Vec::from_iter(self.pmix.into_iter().flat_map(|pmix| pmix.variables(rank)));
        if has_pmi {
            numbers.extend([
                (variables::CPUS, grant.cpus),
                (variables::PMI_FD, EXTRA_DESCRIPTOR as u32),
                (variables::PMI_RANK, rank),
                (variables::PMI_SIZE, launch.size),
            ]);
            all.push(variable(variables::GPUS, self.context.launch.gpus.visible_ids(&grant.gpus)));
        }
        all.extend(numbers.into_iter().map(|(name, number)| variable(name, number.to_string())));
        let is_free = |entry: &&CStr| !variables::is_never_inherited(name_of(entry.to_bytes()));
        all.extend(grant.variables.c_strings().filter(is_free).map(CString::from));
        all
    }
}
