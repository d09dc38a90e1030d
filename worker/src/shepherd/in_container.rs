//! Running an attempt that has an image inside a container.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Instant;

use rustix::process::{Resource, getrlimit};
use xce_model::job::{Ending, variables};

use super::attempt::Attempt;
use super::flow_step::paths_outside;
use super::part::Part;
use super::process::prepared_job::{as_path, c_string, name_of};
use super::process::spawn::Spawner;
use crate::container::{self, Container};

/// The variables that name files or folders of XCE's own.
const MOUNTED: [&str; 5] = [
    variables::TMPDIR,
    variables::ACCESS,
    variables::CHECKPOINT_DIR,
    variables::HOSTFILE,
    variables::MEMBERS_FILE,
];

/// The command lines that start and remove a container, each with the runtime's program first.
pub struct Wrapper {
    /// The start of the command line that runs the container. The job's command follows it.
    pub lead: Vec<CString>,
    removal: Option<Vec<CString>>,
}

impl Attempt<'_> {
    /// The container's command lines, or `None` for a job without an image.
    pub(super) fn wrapper(
        &self,
        script: Option<&Path>,
        has_terminal: bool,
        variables: &[CString],
    ) -> Result<Option<Wrapper>, Ending> {
        let (prepared, options) = (self.prepared, &self.prepared.job_launch.spec.options);
        let Some(image) = options.image() else { return Ok(None) };
        let found = self.setup.site.runtime_for(options);
        let (runtime, program) = found.ok_or_else(|| {
            Ending::LaunchFailed(format!(
                "{} has no container runtime for this image",
                self.setup.site.host
            ))
        })?;
        let all = prepared.common_variables().chain(variables.iter().map(CString::as_c_str));
        let all: Vec<_> = all.map(|entry| entry.to_bytes()).collect();
        let paths = MOUNTED.iter().filter_map(|name| {
            all.iter().find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
        });
        let limit = |resource: Resource| {
            let changed = prepared.limits.iter().find(|(changed, _)| *changed == resource);
            (resource, changed.map_or_else(|| getrlimit(resource), |(_, limit)| *limit).current)
        };
        let name = format!("xce-{}", self.setup.id.marker(self.launch.attempt).replace('+', "-"));
        let cwd = as_path(prepared.cwd.to_bytes());
        let declared = options.files().map(|files| paths_outside(files, cwd)).unwrap_or_default();
        let container = Container {
            image,
            name: &name,
            cwd,
            mounts: paths
                .map(as_path)
                .filter(|it| it.is_absolute() && it.exists())
                .chain(script)
                .chain(declared.iter().map(|path| &**path))
                .chain(self.runner.control.member_files.as_ref().map(|files| &*files.folder))
                .collect(),
            variables: all.iter().map(|entry| name_of(entry)).collect(),
            gpus: &self.launch.assignment.gpus,
            limits: [Resource::Nofile, Resource::Nproc].map(limit),
            has_terminal,
            is_root: rustix::process::geteuid().is_root(),
        };
        let line = |arguments: Vec<bstr::BString>| {
            let program = c_string(program.as_os_str().as_bytes());
            [program].into_iter().chain(arguments.into_iter().map(c_string)).collect()
        };
        let removal = container::removal(*runtime, &name).map(line);
        Ok(Some(Wrapper { lead: line(container.arguments(*runtime)), removal }))
    }

    /// Removes the container when the runtime was killed with the job, and so could not clear up.
    pub(super) fn remove_container(&mut self, wrapper: &Wrapper, variables: &[CString]) {
        let Some(line @ [program, ..]) = wrapper.removal.as_deref() else { return };
        let image =
            self.owner_image(program, line.iter().map(CString::as_c_str).collect(), variables);
        if let Ok(unique_pid) = self.runner.spawn(&image, Spawner::spawn) {
            let deadline = Instant::now() + self.setup.site.script_timeout;
            self.runner.watch(unique_pid, Part::SiteScript { deadline });
        }
    }
}
