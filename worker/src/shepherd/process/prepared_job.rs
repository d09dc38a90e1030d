//! What is worked out once for all the elements of a job: its program, variables and limits.

use std::cell::{Cell, OnceCell};
use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use bstr::ByteSlice;
use rustix::fs::{Access, AtFlags, CWD};
use rustix::process::{Resource, Rlimit};
use xce_model::AttemptId;
use xce_model::job::paths::ElementPaths;
use xce_model::job::{Layout, ResourceLimit, variables};
use xce_model::text::printable;
use xce_protocol::message::JobLaunch;

use crate::channel::{Launch, Setup, SiteSettings};
use crate::runtime_folder;

pub const SHELL: &CStr = c"/bin/sh";
const DEFAULT_PATH: &[u8] = b"/usr/local/bin:/usr/bin:/bin";

pub struct PreparedJob {
    pub job_launch: Arc<JobLaunch>,
    pub cwd: CString,
    pub umask: u32,
    /// The submitter's resource limits, where they differ from the shepherd's own.
    pub limits: Vec<(Resource, Rlimit)>,
    /// For a script: its interpreter, and perhaps one argument.
    pub interpreter: Vec<CString>,
    /// The submitter's variables, with those of `--env`.
    user_variables: Vec<CString>,
    /// XCE's own variables that are the same for every element.
    pub job_variables: Vec<CString>,
    /// Since when the job's folders have been unusable on this host, if they are.
    pub folders_failing_since: Cell<Option<Instant>>,
    host: String,
    sets_tmpdir: bool,
    sets_device_order: bool,
    program: OnceCell<CString>,
}

/// A C string that ends at the first NUL in `bytes`, as the kernel would read it.
pub fn c_string(bytes: impl Into<Vec<u8>>) -> CString {
    let mut bytes = bytes.into();
    bytes.truncate(bytes.find_byte(0).unwrap_or(bytes.len()));
    CString::new(bytes).unwrap_or_default()
}

pub fn variable(name: &str, value: impl AsRef<[u8]>) -> CString {
    c_string([name.as_bytes(), b"=", value.as_ref()].concat())
}

pub fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

pub fn name_of(entry: &[u8]) -> &[u8] {
    entry.split_once_str("=").map_or(entry, |(name, _)| name)
}

pub fn value_of<'a>(entries: &'a [CString], name: &str) -> Option<&'a [u8]> {
    value_in(entries.iter().map(CString::as_c_str), name)
}

/// The value in the first of the `NAME=value` entries that has this name.
pub fn value_in<'a>(mut entries: impl Iterator<Item = &'a CStr>, name: &str) -> Option<&'a [u8]> {
    entries.find_map(|entry| entry.to_bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"="))
}

impl PreparedJob {
    const DEVICE_ORDER: &str = "CUDA_DEVICE_ORDER";

    pub fn new(job_launch: Arc<JobLaunch>, site: &SiteSettings, default_umask: u32) -> Self {
        let cwd = c_string(job_launch.spec.options.cwd().map_or(&b"/"[..], |cwd| cwd));
        let user_variables = user_variables(&job_launch, &cwd);
        let access = runtime_folder::access_file(&site.runtime);
        let account =
            job_launch.spec.options.account().map(|name| variable(variables::ACCOUNT, name));
        Self {
            umask: job_launch.environment.umask.unwrap_or(default_umask),
            limits: changed_limits(&job_launch.environment.limits),
            interpreter: job_launch
                .spec
                .script
                .as_ref()
                .map(|text| interpreter(text))
                .unwrap_or_default(),
            job_variables: [
                variable(variables::JOB_ID, job_launch.job.to_string()),
                variable(variables::QUEUE, &job_launch.queue),
                variable(variables::HOST, &site.host),
                variable(variables::WORKER, site.tag.as_str()),
                variable(variables::ACCESS, access.as_os_str().as_bytes()),
                variable(variables::JOB_TOKEN, job_launch.token.expose()),
            ]
            .into_iter()
            .chain(account)
            .collect(),
            sets_tmpdir: value_of(&user_variables, variables::TMPDIR).is_some(),
            sets_device_order: value_of(&user_variables, Self::DEVICE_ORDER).is_some(),
            host: site.host.clone(),
            program: OnceCell::new(),
            folders_failing_since: Cell::new(None),
            user_variables,
            cwd,
            job_launch,
        }
    }

    pub fn paths(&self, index: u32) -> ElementPaths<'_> {
        ElementPaths {
            spec: &self.job_launch.spec,
            user: &self.job_launch.user,
            job: self.job_launch.job,
            index,
            host: &self.host,
        }
    }

    /// The name by which the user knows an element: `JOB`, or `JOB_INDEX` in an array.
    pub fn element_name(&self, attempt: AttemptId) -> String {
        match self.job_launch.spec.options.array() {
            Some(_) => format!("{}_{}", attempt.job, attempt.index),
            None => attempt.job.to_string(),
        }
    }

    pub fn common_variables(&self) -> impl Iterator<Item = &CStr> {
        self.user_variables.iter().chain(&self.job_variables).map(CString::as_c_str)
    }

    pub fn attempt_variables(&self, launch: &Launch, setup: &Setup) -> Vec<CString> {
        let Launch { attempt, assignment, .. } = launch;

        let mut all = vec![
            variable(variables::ATTEMPT, attempt.number.to_string()),
            variable(variables::CPUS, assignment.cpus.to_string()),
            variable(variables::GPUS, launch.gpus.visible_ids(&assignment.gpus)),
            variable(variables::MARKER, setup.id.marker(*attempt)),
        ];
        all.extend(assignment.mem.map(|mem| variable(variables::MEM, mem.0.to_string())));
        if let count @ 1.. = assignment.unstarted_attempts {
            all.push(variable(variables::UNSTARTED_ATTEMPTS, count.to_string()));
        }
        all.extend(place_variables(launch, &setup.site.host));
        if self.job_launch.spec.options.array().is_some() {
            all.push(variable(variables::ARRAY_INDEX, attempt.index.to_string()));
        }
        if !assignment.gpus.is_empty() && !self.sets_device_order {
            // Without this variable CUDA numbers the devices by speed, and not as they were
            // detected.
            all.push(variable(Self::DEVICE_ORDER, "PCI_BUS_ID"));
        }
        all
    }

    /// The variables that name the attempt's folders. The site's scripts get none of them, as the
    /// job's owner controls what is there.
    pub fn folder_variables(&self, index: u32, tmpdir: &Path) -> impl Iterator<Item = CString> {
        let checkpoints = variable(variables::CHECKPOINT_DIR, self.paths(index).checkpoint_dir());
        let tmpdir = variable(variables::TMPDIR, tmpdir.as_os_str().as_bytes());
        [checkpoints].into_iter().chain((!self.sets_tmpdir).then_some(tmpdir))
    }

    /// The job's variables for the site's scripts, which include nothing that a user chose.
    pub fn site_variables(&self) -> Vec<CString> {
        let is_withheld = |entry: &&CString| {
            let withheld = [variables::ACCESS, variables::JOB_TOKEN, variables::ACCOUNT];
            withheld.map(str::as_bytes).contains(&name_of(entry.to_bytes()))
        };
        let public = self.job_variables.iter().filter(|entry| !is_withheld(entry)).cloned();
        [variable("XCE_JOB_USER", &self.job_launch.user)].into_iter().chain(public).collect()
    }

    /// The file to execute, found as a shell would find it, by the job's own `PATH`.
    pub fn program(&self) -> Result<&CStr, String> {
        if let Some(program) = self.program.get() {
            return Ok(program);
        }
        let interpreter = self.interpreter.first().map(CString::as_c_str);
        let name = interpreter.or_else(|| self.job_launch.spec.command.c_strings().next());
        let found = self.search(name.unwrap_or_default())?;
        Ok(self.program.get_or_init(|| found))
    }

    pub fn search(&self, name: &CStr) -> Result<CString, String> {
        search(name, &self.cwd, &self.user_variables)
    }
}

/// Finds a program as a shell would, in that folder and with those variables.
pub fn search(name: &CStr, cwd: &CStr, variables: &[CString]) -> Result<CString, String> {
    if name.to_bytes().contains(&b'/') {
        return Ok(name.into());
    }
    let (cwd, file) = (as_path(cwd.to_bytes()), as_path(name.to_bytes()));
    let folders = value_of(variables, "PATH").unwrap_or(DEFAULT_PATH).split_str(":");
    let candidates = folders.map(|folder| cwd.join(as_path(folder)).join(file));
    let mut files = candidates.filter(|candidate| candidate.is_file()).peekable();
    // If none can be executed, trying the first gives the right error.
    let first = files.peek().cloned();
    let may_execute = |path: &std::path::PathBuf| {
        rustix::fs::accessat(CWD, path, Access::EXEC_OK, AtFlags::EACCESS).is_ok()
    };
    match files.find(may_execute).or(first) {
        Some(path) => Ok(c_string(path.as_os_str().as_bytes())),
        None => Err(format!(
            "cannot run {}: No such file or directory in the job's PATH",
            printable(name.to_bytes())
        )),
    }
}

/// The variables that say where the attempt stands among its job's hosts and members.
fn place_variables(launch: &Launch, host: &str) -> Vec<CString> {
    use variables::{GENERATION, HOSTS, MEMBER, RANK, SIZE};
    let Some(membership) = &launch.assignment.membership else {
        return [(HOSTS, host), (RANK, "0"), (SIZE, "1"), (GENERATION, "0")]
            .map(|(name, value)| variable(name, value))
            .into();
    };
    let hosts: Vec<_> = membership.roster.hosts().into_iter().map(|(host, _)| host).collect();
    let numbers = [
        (RANK, membership.rank),
        (SIZE, membership.size),
        (GENERATION, membership.generation),
        (MEMBER, launch.attempt.member),
    ];
    let numbers = numbers.into_iter().map(|(name, number)| variable(name, number.to_string()));
    // Linux allows one variable only 128 KiB.
    let is_listed =
        !membership.is_abridged && hosts.len() <= xce_model::limits::LISTED_MEMBERS as usize;
    numbers.chain(is_listed.then(|| variable(HOSTS, hosts.join(",")))).collect()
}

fn user_variables(job_launch: &JobLaunch, cwd: &CStr) -> Vec<CString> {
    let given = job_launch.spec.options.variables().map(|entry| entry.as_slice());
    let mut all: Vec<_> = given.map(c_string).collect();
    if value_of(&all, "PWD").is_none() {
        all.push(variable("PWD", cwd.to_bytes()));
    }
    for entry in variables::NO_BINDING {
        if all.iter().all(|set| name_of(set.to_bytes()) != name_of(entry.as_bytes())) {
            all.push(c_string(entry));
        }
    }
    let is_parallel = matches!(Layout::of(&job_launch.spec.options), Ok(Some(_)));
    let entries = job_launch.environment.variables.c_strings().map(CStr::to_bytes);
    let submitter = variables::Submitter::with(entries);
    let is_inherited = |entry: &&CStr| {
        let name = name_of(entry.to_bytes());
        let is_ours = variables::is_never_inherited(name)
            || (is_parallel && variables::is_for_launchers(name));
        !is_ours
            && !submitter.is_described_by(entry.to_bytes())
            && all.iter().all(|set| name_of(set.to_bytes()) != name)
    };
    let inherited = job_launch.environment.variables.c_strings().filter(is_inherited);
    let mut inherited: Vec<_> = inherited.map(CString::from).collect();
    inherited.append(&mut all);
    inherited
}

pub fn changed_limits(wanted: &[ResourceLimit]) -> Vec<(Resource, Rlimit)> {
    wanted.iter().filter_map(changed_limit).collect()
}

/// The submitter's soft limit, as far as this host allows, or `None` if the shepherd has that limit
/// already.
fn changed_limit(wanted: &ResourceLimit) -> Option<(Resource, Rlimit)> {
    let resource = *xce_system::INHERITED_LIMITS.get(usize::from(wanted.resource))?;
    let own = rustix::process::getrlimit(resource);
    let current = wanted.soft.into_iter().chain(own.maximum).min();
    (current != own.current).then_some((resource, Rlimit { current, ..own }))
}

/// Reads `#!` as the kernel does. Running the interpreter ourselves works on a `noexec` mount.
fn interpreter(script: &[u8]) -> Vec<CString> {
    let line = script.lines().next().and_then(|line| line.strip_prefix(b"#!")).unwrap_or_default();
    let words: Vec<_> = xce_model::job::interpreter_words(line).map(c_string).collect();
    if words.is_empty() { vec![SHELL.into()] } else { words }
}

#[cfg(test)]
mod tests {
    use xce_model::job::{Environment, JobOption, JobSpec, Words};

    use super::*;

    #[test]
    fn the_interpreter_takes_one_argument() {
        assert_eq!(interpreter(b"echo\n#!/bin/bash"), [c"/bin/sh"]);
        assert_eq!(interpreter(b"#! /bin/bash \necho"), [c"/bin/bash"]);
        assert_eq!(interpreter(b"#!/usr/bin/env  -S a b\n"), [c"/usr/bin/env", c"-S a b"]);
    }

    #[test]
    fn a_job_inherits_nothing_that_xce_or_env_sets() {
        let mut spec = JobSpec::default();
        spec.options.set(JobOption::Env("B=new".into()));
        let exported = ["A=1", "B=old", "PWD=/old", "CUDA_VISIBLE_DEVICES=0", "XCE_JOB_ID=9"];
        let variables = Words::new(exported).unwrap();
        let job_launch = JobLaunch {
            spec: spec.into(),
            environment: Environment { variables, ..Environment::default() }.into(),
            ..crate::attempts::tests::job_launch(1)
        };
        let mut given = user_variables(&job_launch, c"/new");
        given.retain(|entry| !variables::NO_BINDING.contains(&entry.to_str().unwrap()));
        assert_eq!(given, [c"A=1", c"B=new", c"PWD=/new"]);
    }
}
