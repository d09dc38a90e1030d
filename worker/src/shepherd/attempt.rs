//! The life of one attempt: prolog, pre-exec commands, the job, post-exec commands, epilog.
//!
//! Each part ends with all of its descendants before the next begins.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use xce_model::Timestamp;
use xce_model::job::{Ending, Exit, Outcome, StopCause, variables};
use xce_model::units::Size;

use super::control::Control;
use super::error_log::ErrorLog;
use super::flow_step::FlowStep;
use super::gpu_watch::GpuWatch;
use super::in_container::JobImage;
use super::member_files::MemberFiles;
use super::part::{ExitSummary, NO_PROCESS, Part};
use super::process::oom_score::OomScore;
use super::process::prepared_job::{PreparedJob, as_path, c_string, variable};
use super::process::pump::Pump;
use super::process::spawn::{ProcessImage, Spawner, with_umask};
use super::process::streams::{Streams, cannot_use};
use super::process::{host_fault, slurm_variables, take_passing_fault};
use super::runner::Runner;
use super::sandbox::Sandbox;
use super::stall_watch::StallWatch;
use super::steps::LaunchContext;
use super::watch::Watch;
use super::{Shepherd, memory};
use crate::account::Account;
use crate::cgroup::JobCgroup;
use crate::channel::{Launch, Notice, Setup};
use crate::device_masks::DeviceMasks;
use crate::runtime_folder::Spare;

/// A sandbox is handed on only after a job shorter than this. Beside a longer job, a new sandbox
/// costs nothing.
const SHORT_JOB: Duration = Duration::from_millis(100);
const HEARTBEAT_FILE: &str = ".xce-heartbeat";

pub struct Attempt<'a> {
    pub(super) setup: &'a Setup,
    pub(super) worker: &'a Account,
    pub(super) worker_umask: u32,
    pub(super) null: &'a File,
    pub(super) kept: &'a mut Option<Sandbox>,
    pub(super) spare: &'a Spare,
    masks: &'a mut DeviceMasks,
    pub(super) prepared: &'a PreparedJob,
    pub(super) launch: &'a Launch,
    pub(super) runner: Runner<'a>,
    pub(super) outcome: Outcome,
    /// A checkpoint folder that was made for this attempt, and that no other job uses.
    own_folder: Option<PathBuf>,
    pub(super) log: ErrorLog,
    pub(super) image: Option<Rc<JobImage<'a>>>,
}

impl<'a> Attempt<'a> {
    pub(super) fn new(
        shepherd: &'a mut Shepherd,
        prepared: &'a PreparedJob,
        launch: &'a Launch,
    ) -> Self {
        let Shepherd {
            setup,
            worker,
            worker_umask,
            null,
            socket,
            switch,
            journal,
            lease,
            spawner,
            kept,
            spare,
            masks,
            ..
        } = shepherd;
        let mut control =
            Control::new(socket, switch, lease, &launch.assignment, setup.site.kill_grace);
        control.gpus = GpuWatch::new(&launch.gpus, prepared.job_launch.gpu_idle_timeout);
        let mut entries = launch.assignment.membership.iter().flat_map(|it| &it.roster.members);
        let own = entries.find(|entry| entry.id == launch.attempt.member);
        control.address = own.map(|entry| entry.address.clone()).unwrap_or_default();
        control.may_rerun = prepared.job_launch.spec.options.is_requeueable();
        Self {
            setup,
            worker,
            worker_umask: *worker_umask,
            null,
            kept,
            spare,
            masks,
            prepared,
            launch,
            runner: Runner { prepared, launch, spawner, journal, control, has_begun: false },
            outcome: Outcome::bare(Ending::Finished, launch.at),
            own_folder: None,
            log: ErrorLog::default(),
            image: None,
        }
    }

    /// Runs the attempt. Returns its outcome, and the `fault` of [`crate::channel::Notice::Ended`].
    pub fn run(mut self) -> (Outcome, Option<String>) {
        let site = &self.setup.site;
        let mut fault = None;
        let function_process = self.kept.as_ref().and_then(|kept| kept.function_process.as_ref());
        if function_process.is_some_and(|function_process| !self.can_use(function_process)) {
            *self.kept = None;
        }
        let prolog = self.run_site_script("prolog", &site.prolog);
        if site.prolog.is_some() && prolog != Err(Ending::NotStarted) {
            self.runner.control.tell(&Notice::PrologEnded { has_passed: prolog.is_ok() });
        }
        match prolog {
            Err(ending) => {
                self.outcome.ending = ending;
                fault = take_passing_fault(&mut self.outcome.ending);
            }
            Ok(()) => {
                self.outcome.ending = self.run_as_owner().err().unwrap_or(Ending::Finished);
                if self.outcome.ending == Ending::Cached {
                    self.outcome.exit = Some(Exit::Code(0));
                }
                // The attempt that has superseded this one may be using the checkpoint folder.
                if self.runner.control.stop != Some(StopCause::Superseded)
                    && let Some(folder) = &self.own_folder
                {
                    // Only an empty folder is removed.
                    let _ = std::fs::remove_dir(folder);
                }
                if self.runner.has_begun
                    && let Err(Ending::HostFault(cause)) =
                        self.run_site_script("epilog", &site.epilog)
                {
                    let variables = self.site_script_entries();
                    self.runner
                        .control
                        .tell(&Notice::EpilogFailed { cause: cause.clone(), variables });
                    fault = Some(cause);
                }
                fault = fault.or_else(|| take_passing_fault(&mut self.outcome.ending));
            }
        }
        self.check_health_after_fault();
        self.finish_spools();
        let failed_task = self.runner.control.steps.failed_task;
        self.outcome.failed_task =
            failed_task.filter(|_| self.launch.assignment.membership.is_some()).map(Box::new);
        self.outcome.gpu_use = self.runner.control.gpus.used.map(Box::new);
        self.outcome.ended_at = Timestamp::now();
        (self.outcome, fault)
    }

    /// Passes the rest of an attached job's output on. An attempt that is stopped before it can do
    /// so is no success.
    fn finish_spools(&mut self) {
        let mut is_whole = self.runner.drain_pump();
        if let Some(pump) = &mut self.runner.control.pump
            && is_whole
            && !self.log.for_client.is_empty()
        {
            pump.add_last_lines(&self.log.for_client);
            is_whole = self.runner.drain_pump();
        }
        let control = &mut self.runner.control;
        if let Some(cause) = control.stop.filter(|_| !is_whole && self.outcome.is_success()) {
            self.outcome.ending = Ending::Stopped(cause);
        }
        self.outcome.spooled = control.pump.take().map_or([0; 2], Pump::finish);
    }

    fn run_as_owner(&mut self) -> Result<(), Ending> {
        let (prepared, attempt) = (self.prepared, self.launch.attempt);
        self.runner.await_runnable()?;
        self.hide_devices(&self.launch.gpus.hidden)?;
        if !self.launch.runs_command() {
            return self.hold_slots();
        }
        let step = FlowStep::begin(prepared, attempt, &mut self.runner)?;
        let sandbox = self.sandbox()?;
        let streams = self.open_streams()?;
        let ran = self.run_commands(step, sandbox, &streams);
        if let Err(ending) = &ran {
            self.explain_ending(ending, &streams);
        }
        ran
    }

    fn open_streams(&mut self) -> Result<Streams, Ending> {
        let (prepared, launch) = (self.prepared, self.launch);
        loop {
            let opened = with_umask(prepared.umask, || {
                Streams::open(prepared.paths(launch.attempt.index), launch, &self.setup.site.state)
            });
            match opened {
                Ok((streams, pump)) => {
                    self.runner.control.pump = pump;
                    if streams.has_emptied_a_file {
                        self.runner.control.tell(&Notice::OutputEmptied);
                    }
                    return Ok(streams);
                }
                Err(ending @ Ending::LaunchFailed(_)) => {
                    let may_retry = self.runner.wait_for_folders();
                    self.runner.await_runnable()?;
                    if !may_retry {
                        return Err(check_folder(prepared).err().unwrap_or(ending));
                    }
                }
                Err(ending) => return Err(ending),
            }
        }
    }

    /// Runs the pre-exec commands, the job and the post-exec commands.
    fn run_commands(
        &mut self,
        step: Option<FlowStep>,
        mut sandbox: Sandbox,
        streams: &Streams,
    ) -> Result<(), Ending> {
        let prepared = self.prepared;
        let paths = prepared.paths(self.launch.attempt.index);
        let options = &paths.spec.options;
        if options.checkpoint_signal().is_some() || options.checkpoint_dir().is_some() {
            // Making the checkpoint folder must not create a mistyped working folder.
            while let Err(ending) = check_folder(prepared) {
                if !self.runner.wait_for_folders() {
                    return Err(ending);
                }
            }
            let folder = paths.checkpoint_dir();
            let path = as_path(&folder);
            let is_own = options.checkpoint_dir().is_none() && !path.exists();
            with_umask(prepared.umask, || std::fs::create_dir_all(path))
                .map_err(|error| cannot_use("make the folder", &folder, &error))?;
            self.own_folder = is_own.then(|| path.into());
        }
        let mut variables = self.prepare_for_steps(&sandbox)?;
        if let Some(stall) = &mut self.runner.control.stall {
            stall.outputs.extend(streams.watched.iter().filter_map(|file| file.try_clone().ok()));
        }

        self.runner.control.start_clock();
        self.run_pre_execs(&mut sandbox, streams, &variables)?;
        sandbox.usable_cgroup()?;
        let summary = match options.function() {
            None => self.run_job(&sandbox, streams, &variables)?,
            Some(function) => {
                let given = options.input().cloned().map(Ok);
                let input = given.or_else(|| step.as_ref().map(FlowStep::bytes_in)).transpose()?;
                self.runner.await_runnable()?;
                self.call(function, input.unwrap_or_default(), &mut sandbox, streams, &variables)?
            }
        };
        let mut ending = self.record(&summary, &sandbox);

        self.explain_leftovers(&summary, "command", streams);
        if summary.exit != Some(Exit::Code(0))
            && let Some(limit) = sandbox.cgroup.as_ref().and_then(JobCgroup::reached_process_limit)
        {
            self.explain_process_limit(limit, streams);
        }
        let errors = streams.for_job(self.null)[2];
        let failed = step.as_ref().and_then(|step| step.failed_command(&variables, errors));
        let step = step.filter(|_| ending.is_none() && self.outcome.is_success());
        if let Some(step) = &step {
            let result = self.outcome.calls.as_ref().map(|calls| &calls.result);
            ending = failed.map(Ending::BadOutput).or_else(|| step.verify(result).err());
        }
        variables.extend(self.exit_code_variable());
        let post_exec = self.run_post_execs(&mut sandbox, streams, &variables);
        if let Some(step) = step.filter(|_| ending.is_none()) {
            ending = step.commit(post_exec, errors, &mut self.runner).err();
        }

        let is_reusable =
            ending.is_none() && summary.ended_cleanly && self.outcome.run_time < SHORT_JOB;
        let is_wanted =
            sandbox.function_process.is_some() || (self.launch.expects_next && is_reusable);
        if sandbox.has_call_under_way() || (is_wanted && sandbox.scratch.is_untouched()) {
            *self.kept = Some(Sandbox { is_new: false, ..sandbox });
        }
        ending.map_or(Ok(()), Err)
    }

    /// Runs a member that has nothing but tasks, until it is stopped.
    fn hold_slots(&mut self) -> Result<(), Ending> {
        let sandbox = self.sandbox()?;
        self.prepare_for_steps(&sandbox)?;
        self.runner.control.start_clock();
        let part = Part::Job {
            options: &self.prepared.job_launch.spec.options,
            cgroup: sandbox.cgroup.as_ref(),
            errors: None,
            runtime: self.image.as_ref().map(|image| image.runtime),
        };
        // There is no process to note in the journal. A sweep finds the tasks by their marker.
        self.runner.has_begun = true;
        let summary = Watch::new(&mut self.runner.control, part, NO_PROCESS).run_until(|| false);
        let ending = self.record(&summary, &sandbox);
        self.remove_containers(false);
        ending.map_or(Ok(()), Err)
    }

    /// Gets ready for steps and for changes to the job's members, and returns XCE's variables.
    fn prepare_for_steps(&mut self, sandbox: &Sandbox) -> Result<Vec<CString>, Ending> {
        let Self { setup, prepared, launch, null, .. } = *self;
        let (control, attempt) = (&mut self.runner.control, launch.attempt);
        let mut variables = prepared.attempt_variables(launch, setup);
        variables.extend(prepared.folder_variables(attempt.index, &sandbox.scratch.tmpdir));
        if let Some(membership) = launch.assignment.membership.as_ref().filter(|it| !it.is_abridged)
        {
            let folder = setup.site.runtime.join(setup.id.marker(attempt) + ".members");
            let roster = control.roster.as_ref().unwrap_or(&membership.roster);
            let files = MemberFiles::create(folder, attempt.member, roster, prepared)
                .map_err(|error| host_fault("cannot write the job's host files", &error))?;
            variables.extend(files.variables(prepared));
            control.member_files = Some(files);
        }
        if let Some(limit) = prepared.job_launch.spec.options.stall_after() {
            let heartbeat = sandbox.scratch.tmpdir.join(HEARTBEAT_FILE);
            variables.push(variable(variables::HEARTBEAT, heartbeat.as_os_str().as_bytes()));
            self.runner.control.stall =
                Some(StallWatch::new(limit, heartbeat, self.stall_command()));
        }
        self.image = self.job_image(sandbox)?.map(Rc::new);
        let (image, own) = (self.image.clone(), variables.clone());
        let private_folder = sandbox.scratch.tmpdir.clone();
        let slurm_variables = slurm_variables::of(prepared, launch, setup);
        variables.extend(slurm_variables.iter().cloned());
        self.runner.control.steps.context = Some(LaunchContext {
            setup,
            prepared,
            launch,
            null,
            variables: own,
            slurm_variables,
            image,
            private_folder,
        });
        Ok(variables)
    }

    fn run_job(
        &mut self,
        sandbox: &Sandbox,
        streams: &Streams,
        variables: &[CString],
    ) -> Result<ExitSummary, Ending> {
        self.runner.await_runnable()?;
        let (prepared, cgroup) = (self.prepared, sandbox.cgroup.as_ref());
        let job_image = self.image.clone();
        let program = match job_image {
            // The runtime looks for the program in the image.
            Some(_) => c"",
            None => prepared.program().map_err(Ending::LaunchFailed)?,
        };
        let script =
            sandbox.scratch.script.as_ref().map(|path| c_string(path.as_os_str().as_bytes()));
        let words =
            prepared.job_launch.spec.command.c_strings().skip(usize::from(script.is_some()));
        let lead = prepared.interpreter.iter().chain(&script).map(CString::as_c_str);
        let mut image = ProcessImage {
            stdio: streams.for_job(self.null),
            has_terminal: streams.has_terminal,
            cgroup: cgroup.map(|cgroup| cgroup.folder.as_fd()),
            ..self.owner_image(program, lead.chain(words).collect(), variables)
        };
        let wrapped = job_image.as_ref().map(|job_image| job_image.wrap(&image));
        if let Some(wrapped) = &wrapped {
            image = wrapped.around(image);
        }
        let mut spawned = self.runner.spawn(&image, Spawner::spawn);
        if image.resort_to_shell(spawned) {
            spawned = self.runner.spawn(&image, Spawner::spawn);
        }
        let unique_pid = spawned.map_err(|failure| self.runner.ending_for(failure, &image))?;
        let mut summary = self.runner.watch(
            unique_pid,
            Part::Job {
                options: &prepared.job_launch.spec.options,
                cgroup,
                errors: streams.errors(),
                runtime: job_image.map(|image| image.runtime),
            },
        );
        if summary.cut_short.is_none() {
            let run_time = self.runner.control.clock.elapsed(Instant::now());
            let is_in_allocation = self.setup.site.is_in_allocation;
            summary.cut_short = self.runner.eviction(summary.exit, run_time, is_in_allocation);
            summary.run_time = Some(run_time);
        }
        if summary.cut_short.is_none() && summary.exit != Some(Exit::Code(0)) {
            summary.cut_short = self.runner.gpu_failure();
        }
        self.remove_containers(summary.ended_cleanly && summary.exit == Some(Exit::Code(0)));
        Ok(summary)
    }

    /// Notes what the job used, and returns the ending unless the job ended by itself.
    fn record(&mut self, summary: &ExitSummary, sandbox: &Sandbox) -> Option<Ending> {
        let cgroup = sandbox.cgroup.as_ref();
        // The peak of a cgroup that was handed on may be an earlier element's.
        let peak = cgroup.filter(|_| sandbox.is_new).and_then(JobCgroup::peak);
        let peak = peak.unwrap_or(0).max(memory::peak(summary));
        self.outcome.exit = summary.exit;
        let elapsed = || self.runner.control.clock.elapsed(Instant::now());
        self.outcome.run_time = summary.run_time.unwrap_or_else(elapsed);
        (self.outcome.cpu_time, self.outcome.system_time) = (summary.cpu_time, summary.system_time);
        self.outcome.peak_mem = Size(peak);
        let was_killed =
            summary.exit != Some(Exit::Code(0)) && cgroup.is_some_and(JobCgroup::ran_out_of_memory);
        summary.cut_short.clone().or(was_killed.then_some(Ending::OutOfMemory))
    }

    pub(super) fn owner_image<'i>(
        &self,
        program: &'i CStr,
        arguments: Vec<&'i CStr>,
        variables: &'i [CString],
    ) -> ProcessImage<'i>
    where
        'a: 'i,
    {
        let prepared = self.prepared;
        ProcessImage {
            program,
            arguments,
            variables: prepared.common_variables().chain(variables.iter().map(|v| &**v)).collect(),
            cwd: &prepared.cwd,
            stdio: [self.null.as_fd(); 3],
            has_terminal: false,
            umask: prepared.umask,
            limits: &prepared.limits,
            account: self.setup.owner.as_ref(),
            cgroup: None,
            extra_descriptor: None,
            oom_score: OomScore::of_job(self.runner.control.mem_limit),
        }
    }

    pub(super) fn hide_devices(&mut self, files: &[PathBuf]) -> Result<(), Ending> {
        self.masks
            .hide_only(files)
            .map_err(|error| host_fault("cannot hide the other GPUs", &error))
    }
}

/// Fails unless the job's working folder is there.
fn check_folder(prepared: &PreparedJob) -> Result<(), Ending> {
    let cwd = prepared.cwd.to_bytes();
    as_path(cwd).metadata().map(drop).map_err(|error| cannot_use("enter the folder", cwd, &error))
}
