//! The commands around a job: the site's prolog and epilog, and the pre-exec and post-exec commands.

use std::ffi::CString;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::time::Instant;

use bstr::BString;
use xce_model::job::{Ending, Exit, StopCause, variables};

use super::attempt::Attempt;
use super::part::{ExitSummary, Part};
use super::process::host_fault;
use super::process::oom_score::OomScore;
use super::process::prepared_job::{SHELL, as_path, c_string, variable};
use super::process::spawn::{Failure, ProcessImage, Spawner};
use super::process::streams::Streams;
use super::sandbox::Sandbox;
use super::stall_watch::StallCommand;
use crate::cgroup::JobCgroup;
use crate::channel::{Launch, Notice};
use crate::site_script::{self, CapturedStderr};

impl Attempt<'_> {
    pub(super) fn run_pre_execs(
        &mut self,
        sandbox: &mut Sandbox,
        streams: &Streams,
        variables: &[CString],
    ) -> Result<(), Ending> {
        let job_launch = &self.prepared.job_launch;
        let commands = [
            ("the queue's", job_launch.queue_pre_exec.as_ref().map(|command| command.as_bytes())),
            ("the", job_launch.spec.options.pre_exec().map(|command| command.as_slice())),
        ];
        for (whose, command) in commands {
            let Some(command) = command else { continue };
            self.runner.await_runnable()?;
            let part = Part::PreExec { cgroup: sandbox.usable_cgroup()? };
            let summary = self.run_hook(command, part, streams, variables)?;
            self.explain_leftovers(&summary, "pre-exec", streams);
            self.outcome.run_time = self.runner.control.clock.elapsed(Instant::now());
            summary.cut_short.map_or(Ok(()), Err)?;
            if let Some(exit) = summary.exit.filter(|&exit| exit != Exit::Code(0)) {
                return Err(Ending::PreExecFailed(format!("{whose} pre-exec command {exit}")));
            }
        }
        Ok(())
    }

    /// Returns the exit of the job's own post-exec command, if that ran to its end.
    pub(super) fn run_post_execs(
        &mut self,
        sandbox: &mut Sandbox,
        streams: &Streams,
        variables: &[CString],
    ) -> Option<Exit> {
        let (job_launch, timeout) = (&self.prepared.job_launch, self.setup.site.script_timeout);
        // The owner's command must not stretch the job beyond its queue's limit, whereas the
        // queue's command is the site's own choice.
        let commands = [
            (
                job_launch.spec.options.post_exec().map(|it| it.as_slice()),
                self.runner.control.kill_grace,
            ),
            (job_launch.queue_post_exec.as_ref().map(|it| it.as_bytes()), timeout),
        ];
        let mut exits = [None; 2];
        for ((command, least), exit) in commands.into_iter().zip(&mut exits) {
            let Some(command) = command else { continue };
            // Once the job has been stopped, nobody is left to stop a command that hangs.
            let most = match self.runner.control.stop {
                Some(StopCause::Superseded) => break,
                Some(_) if !self.runner.control.lease.is_held() => break,
                Some(_) => Some(timeout),
                None => None,
            };
            let ran = sandbox.usable_cgroup().and_then(|cgroup| {
                self.run_hook(command, Part::PostExec { cgroup, least, most }, streams, variables)
            });
            if let Ok(summary) = &ran {
                self.explain_post_exec(summary, streams);
            }
            // 127 is a shell's status for a command that cannot be run.
            *exit = ran.map_or(Some(Exit::Code(127)), |summary| summary.exit);
            if self.outcome.post_exec.is_none_or(|exit| exit == Exit::Code(0)) {
                self.outcome.post_exec = *exit;
            }
        }
        exits[0]
    }

    fn run_hook(
        &mut self,
        command: &[u8],
        part: Part,
        streams: &Streams,
        variables: &[CString],
    ) -> Result<ExitSummary, Ending> {
        let command = c_string(command);
        let image = self.owner_image(SHELL, vec![c"sh", c"-c", &command], variables);
        let cgroup = part.cgroup().map(|cgroup| cgroup.folder.as_fd());
        let image = ProcessImage { stdio: streams.for_hook(self.null), cgroup, ..image };
        let spawned = self.runner.spawn(&image, Spawner::spawn);
        let unique_pid = spawned.map_err(|failure| self.runner.ending_for(failure, &image))?;
        let mut summary = self.runner.watch(unique_pid, part);
        if summary.exit != Some(Exit::Code(0))
            && part.cgroup().is_some_and(JobCgroup::ran_out_of_memory)
        {
            summary.cut_short.get_or_insert(Ending::OutOfMemory);
        }
        Ok(summary)
    }

    pub(super) fn run_site_script(
        &mut self,
        what: &str,
        script: &Option<String>,
    ) -> Result<(), Ending> {
        let Some(script) = script.as_deref().map(c_string) else { return Ok(()) };
        let cannot_run = |error: io::Error| host_fault(&format!("cannot run the {what}"), &error);
        let stderr = CapturedStderr::new().map_err(cannot_run)?;
        // The site's scripts see all of the host's devices, under their own ids.
        self.hide_devices(&[])?;
        let own = site_script::worker_variables()
            .map(|(name, value)| c_string([name.as_bytes(), b"=", value.as_bytes()].concat()));
        let variables: Vec<_> = own.chain(self.site_script_variables()).collect();
        let image = ProcessImage {
            program: SHELL,
            arguments: vec![c"sh", c"-c", &script],
            variables: variables.iter().map(CString::as_c_str).collect(),
            cwd: c"/",
            stdio: [self.null.as_fd(), self.null.as_fd(), stderr.as_fd()],
            has_terminal: false,
            umask: self.worker_umask,
            limits: &[],
            account: None,
            cgroup: None,
            extra_descriptor: None,
            oom_score: OomScore::SiteScript,
        };
        let (worker, is_other_user) = (self.worker, self.setup.owner.is_some());
        let as_worker = |spawner: &mut Spawner, image: &ProcessImage| match is_other_user {
            true => worker.act(|| Ok(spawner.spawn(image))).unwrap_or(Err(Failure::DENIED)),
            false => spawner.spawn(image),
        };
        let spawned = self.runner.spawn(&image, as_worker);
        let unique_pid = spawned.map_err(|failure| cannot_run(failure.errno.into()))?;
        let timeout = self.setup.site.script_timeout;
        let summary =
            self.runner.watch(unique_pid, Part::SiteScript { deadline: Instant::now() + timeout });
        let exit = summary.exit.filter(|_| summary.cut_short.is_none());
        stderr.check_exit(what, exit, timeout).map_err(Ending::HostFault)
    }

    /// A parallel job runs again only once all of its members have ended. So a host that fails this
    /// check is closed before the job can come back to it.
    pub(super) fn check_health_after_fault(&mut self) {
        let has_failed = match self.runner.control.stop {
            Some(cause) => matches!(cause, StopCause::JobFailed | StopCause::Stalled),
            None => self.runner.has_begun && self.outcome.is_fault(),
        };
        if has_failed
            && self.launch.assignment.membership.is_some()
            && let Err(Ending::HostFault(cause)) =
                self.run_site_script("health check", &self.setup.site.health_check)
        {
            self.runner.control.tell(&Notice::Unhealthy(cause));
        }
    }

    pub(super) fn stall_command(&self) -> Option<StallCommand> {
        let (site, attempt) = (&self.setup.site, self.launch.attempt);
        let element = self.prepared.element_name(attempt);
        Some(StallCommand {
            script: site.on_stall.clone()?,
            variables: self.site_script_entries(),
            timeout: site.script_timeout,
            folder: as_path(self.prepared.cwd.to_bytes()).into(),
            file_name: format!("xce-{element}.{}.{}.stacks", attempt.number, site.host),
        })
    }

    /// The variables that tell a site script about the attempt.
    fn site_script_variables(&self) -> Vec<CString> {
        let mut variables = self.prepared.site_variables();
        let unconfined = Launch { gpus: Default::default(), ..self.launch.clone() };
        variables.extend(self.prepared.attempt_variables(&unconfined, self.setup));
        variables.extend(self.exit_code_variable());
        variables
    }

    /// The same variables, for a script that runs under a shepherd of its own.
    pub(super) fn site_script_entries(&self) -> Vec<BString> {
        self.site_script_variables().into_iter().map(|entry| entry.into_bytes().into()).collect()
    }

    pub(super) fn exit_code_variable(&self) -> Option<CString> {
        Some(variable(variables::EXIT_CODE, self.outcome.exit?.shell_status().to_string()))
    }
}
