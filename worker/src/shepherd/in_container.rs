//! Running an attempt's command and its tasks inside the job's image.

use std::cell::Cell;
use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Instant;

use bstr::ByteSlice;
use rustix::process::{Resource, getrlimit};
use xce_model::job::{Ending, Runtime, variables};

use super::attempt::Attempt;
use super::flow_step::paths_outside;
use super::part::Part;
use super::process::host_fault;
use super::process::prepared_job::{
    PreparedJob, as_path, c_string, name_of, value_in, value_of, variable,
};
use super::process::spawn::{ProcessImage, Spawner};
use super::sandbox::Sandbox;
use crate::container::client::ClientFiles;
use crate::container::login::LoginSession;
use crate::container::{
    Container, MPI_DEFAULTS, Mount, Variable, apptainer, describes_the_host, podman,
};

/// The variables that name files or folders of XCE's own.
const MOUNTED: [&str; 3] = [variables::TMPDIR, variables::ACCESS, variables::CHECKPOINT_DIR];

/// What all the containers of one attempt have in common. The command and each task get their own.
pub struct JobImage<'a> {
    pub runtime: Runtime,
    program: CString,
    prepared: &'a PreparedJob,
    gpus: &'a [String],
    name: String,
    mounts: Vec<Mount>,
    _client: ClientFiles,
    _login: Option<LoginSession>,
    /// The job may have several containers on one host.
    is_parallel: bool,
    /// The variables that the runtime needs for itself.
    own_variables: Vec<CString>,
    writable_cgroup: Option<PathBuf>,
    /// How many containers have been started.
    count: Cell<u32>,
}

/// The runtime's command line and variables, for one process in a container.
pub struct Wrapped {
    /// The container's name.
    pub name: String,
    arguments: Vec<CString>,
    variables: Vec<CString>,
    cwd: CString,
}

impl Wrapped {
    /// The runtime's process, which is started in place of the `inner` one.
    pub fn around<'w>(&'w self, inner: ProcessImage<'w>) -> ProcessImage<'w> {
        ProcessImage {
            program: &self.arguments[0],
            arguments: self
                .arguments
                .iter()
                .map(CString::as_c_str)
                .chain(inner.arguments)
                .collect(),
            variables: self.variables.iter().map(CString::as_c_str).collect(),
            cwd: &self.cwd,
            ..inner
        }
    }
}

impl JobImage<'_> {
    /// Prepares a container for a process, whose first argument is looked up in the image.
    pub fn wrap(&self, inner: &ProcessImage) -> Wrapped {
        let prepared = self.prepared;
        let named = |name: &str| value_in(inner.variables.iter().copied(), name);
        let is_started_from_a_container = named(variables::CONTAINER).is_some();
        let (job_folder, cwd) = (as_path(prepared.cwd.to_bytes()), as_path(inner.cwd.to_bytes()));
        // A folder that a caller in a container has entered may be the image's own.
        let folders = [job_folder].into_iter().chain((!is_started_from_a_container).then_some(cwd));
        let ours = MOUNTED.into_iter().filter_map(named).map(as_path);
        let paths = folders.chain(ours.filter(|path| path.is_absolute() && path.exists()));
        let mounts = paths.map(Mount::in_place);

        let limit = |resource: Resource| {
            let changed = inner.limits.iter().find(|(changed, _)| *changed == resource);
            (resource, changed.map_or_else(|| getrlimit(resource), |(_, limit)| *limit).current)
        };
        let name = format!("{}.{}", self.name, self.count.replace(self.count.get() + 1));
        let container = Container {
            image: prepared.job_launch.spec.options.image().map_or(&[], |image| image),
            job_folder,
            attempt: &self.name,
            name: &name,
            cwd,
            mounts: self.mounts.iter().cloned().chain(mounts).collect(),
            variables: self.inner_variables(&inner.variables, is_started_from_a_container),
            gpus: self.gpus,
            limits: [Resource::Nofile, Resource::Nproc].map(limit),
            has_terminal: inner.has_terminal,
            has_extra_descriptor: inner.extra_descriptor.is_some(),
            is_root: rustix::process::geteuid().is_root(),
            writable_cgroup: self.writable_cgroup.as_deref(),
        };
        let invocation = container.invocation(self.runtime);
        let variables = invocation.variables.into_iter().map(c_string);
        Wrapped {
            arguments: self.command_line(invocation.arguments),
            variables: variables.chain(self.own_variables.iter().cloned()).collect(),
            cwd: prepared.cwd.clone(),
            name,
        }
    }

    /// The variables that go into the container. Those that describe a host's software go only if
    /// they were asked for by name, or come from a container of the same image.
    fn inner_variables<'v>(
        &'v self,
        entries: &[&'v CStr],
        is_from_image: bool,
    ) -> Vec<Variable<'v>> {
        let job_launch = &self.prepared.job_launch;
        let given: HashSet<_> =
            job_launch.spec.options.variables().map(|it| it.as_slice()).collect();
        let inherited: HashSet<_> =
            job_launch.environment.variables.c_strings().map(CStr::to_bytes).collect();
        let runtime = self.runtime.name().as_bytes();
        let mut all = vec![Variable {
            name: variables::CONTAINER.as_bytes(),
            value: runtime,
            is_chosen: true,
        }];
        // A task gets the binds that the job has asked for, and not the list of its caller's mounts.
        let is_rewritten = |entry: &&CStr| {
            is_from_image && apptainer::describes_its_container(name_of(entry.to_bytes()))
        };
        let kept = entries.iter().copied().filter(|entry| !is_rewritten(entry));
        let restored = self.prepared.common_variables().filter(is_rewritten);
        for entry in kept.chain(restored).map(CStr::to_bytes) {
            let (name, value) = entry.split_once_str("=").unwrap_or((entry, b""));
            let is_chosen = given.contains(entry)
                || !inherited.contains(entry)
                || variables::is_never_inherited(name);
            let is_carried_in = match describes_the_host(name) {
                true => given.contains(entry) || (is_from_image && name != b"HOSTNAME"),
                false => name != variables::CONTAINER.as_bytes(),
            };
            if is_carried_in {
                all.push(Variable {
                    name,
                    value,
                    is_chosen: is_chosen || describes_the_host(name),
                });
            }
        }
        for (name, value) in MPI_DEFAULTS {
            let (name, value) = (name.as_bytes(), value.as_bytes());
            if self.is_parallel && all.iter().all(|variable| variable.name != name) {
                all.push(Variable { name, value, is_chosen: false });
            }
        }
        all
    }

    fn command_line(&self, arguments: Vec<bstr::BString>) -> Vec<CString> {
        [self.program.clone()].into_iter().chain(arguments.into_iter().map(c_string)).collect()
    }
}

impl<'a> Attempt<'a> {
    /// Whether the job's runtime makes a cgroup for each container, as Podman does where it may.
    pub(super) fn makes_cgroups(&self) -> bool {
        let options = &self.prepared.job_launch.spec.options;
        self.setup.owner.is_none()
            && options.image().is_some()
            && matches!(self.setup.site.runtime_for(options), Some((Runtime::Podman, _)))
    }

    /// Gets ready to start containers, if the job has an image.
    pub(super) fn job_image(&self, sandbox: &Sandbox) -> Result<Option<JobImage<'a>>, Ending> {
        let (prepared, site) = (self.prepared, &self.setup.site);
        let options = &prepared.job_launch.spec.options;
        if options.image().is_none() {
            return Ok(None);
        }
        let cannot =
            |why| Ending::LaunchFailed(format!("{} cannot run the image: {why}", site.host));
        let (runtime, program) =
            site.runtime_for(options).ok_or_else(|| cannot("it has no runtime for it".into()))?;
        let marker = self.setup.id.marker(self.launch.attempt);
        let client = ClientFiles::create(site.runtime.join(format!("{marker}.client")))
            .map_err(|error| host_fault("cannot write the container's files", &error))?;

        let cwd = as_path(prepared.cwd.to_bytes());
        let declared = options.files().map(|files| paths_outside(files, cwd)).unwrap_or_default();
        let members = self.runner.control.member_files.as_ref().map(|files| &files.folder);
        let paths = declared.iter().chain(&sandbox.scratch.script).chain(members);
        let mounts = paths.map(|path| Mount::in_place(path)).chain(client.mounts.iter().cloned());

        let mut own_variables = host_variables(prepared);
        let mut login = None;
        if *runtime == Runtime::Podman {
            if self.setup.owner.is_some() {
                login = LoginSession::open(&prepared.job_launch.user);
            }
            let own = podman::own_variables().map_err(|error| cannot(error.to_string()))?;
            own_variables.extend(own.into_iter().map(c_string));
        }
        let cgroup = sandbox.cgroup.as_ref().filter(|_| self.makes_cgroups());
        Ok(Some(JobImage {
            runtime: *runtime,
            program: c_string(program.as_os_str().as_bytes()),
            prepared,
            gpus: &self.launch.assignment.gpus,
            name: format!("xce-{}", marker.replace('+', "-")),
            mounts: mounts.collect(),
            _client: client,
            _login: login,
            is_parallel: members.is_some(),
            own_variables,
            writable_cgroup: cgroup.map(|cgroup| cgroup.name.clone()),
            count: Cell::new(0),
        }))
    }

    /// Removes Podman's records of the attempt's containers, unless there was only the command's and
    /// that `has_succeeded`. A Podman that is killed cannot clear up.
    pub(super) fn remove_containers(&mut self, has_succeeded: bool) {
        let Some(image) = self.image.clone().filter(|it| it.runtime == Runtime::Podman) else {
            return;
        };
        podman::forget_dead_pause();
        if image.count.get() <= u32::from(has_succeeded) {
            return;
        }
        podman::forget_killed_containers();
        let line = image.command_line(podman::removal(&image.name));
        let is_own = |entry: &&CStr| {
            let name = name_of(entry.to_bytes());
            describes_the_host(name)
                || image.own_variables.iter().any(|it| name_of(it.to_bytes()) == name)
        };
        let of_the_job = self.prepared.common_variables().filter(|entry| !is_own(entry));
        let process = ProcessImage {
            variables: of_the_job
                .chain(image.own_variables.iter().map(CString::as_c_str))
                .collect(),
            ..self.owner_image(&line[0], line.iter().map(CString::as_c_str).collect(), &[])
        };
        if let Ok(unique_pid) = self.runner.spawn(&process, Spawner::spawn) {
            let deadline = Instant::now() + self.setup.site.script_timeout;
            self.runner.watch(unique_pid, Part::SiteScript { deadline });
            podman::forget_dead_pause();
        }
    }
}

/// The submitter's variables that describe the host, for the runtime itself. The runtime's helpers
/// are looked for first where the worker has found the runtime.
fn host_variables(prepared: &PreparedJob) -> Vec<CString> {
    let inherited = prepared.job_launch.environment.variables.c_strings();
    let mut all: Vec<CString> =
        inherited.filter(|it| describes_the_host(name_of(it.to_bytes()))).map(Into::into).collect();
    let workers = std::env::var_os("PATH").unwrap_or_default();
    let path = bstr::join(":", [workers.as_bytes()].into_iter().chain(value_of(&all, "PATH")));
    all.retain(|entry| name_of(entry.to_bytes()) != b"PATH");
    all.push(variable("PATH", path));
    all
}
