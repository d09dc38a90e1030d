//! Starting and stopping one worker: through Slurm, or with the site's own commands.

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use bstr::ByteSlice;
use nix::unistd::User;
use xce_model::provision::{Backend, ProvisionerConf};

use super::script::Script;
use crate::site_programs::{self, one_line};

/// The time limit for each of Slurm's commands, and for the site's `stop`.
pub const COMMAND_LIMIT: Duration = Duration::from_secs(120);

/// One worker, with all that the commands need to know of it.
#[derive(Clone)]
pub struct Instance {
    pub conf: ProvisionerConf,
    pub cluster: u128,
    pub host: String,
    pub user: String,
    /// Where the site's commands run.
    pub folder: PathBuf,
}

impl Instance {
    /// Slurm knows the worker's job by this name, so no id of Slurm's has to survive a crash.
    fn job_name(&self) -> String {
        format!("xce-{:08x}-{}", self.cluster as u32, self.host)
    }

    pub fn start(
        &self,
        access: &str,
        program: PathBuf,
        kill_grace: Duration,
    ) -> Result<(), String> {
        let (conf, host, default_program) = (&self.conf, &*self.host, &*program);
        let script = |log| Script { conf, host, access, default_program, kill_grace, log }.text();
        match &conf.backend {
            Backend::Commands { start, .. } => {
                let limit = conf.start_timeout.unwrap_or(COMMAND_LIMIT);
                let ran = site_programs::run(&mut self.site(start), script(None).as_bytes(), limit);
                ran.map(drop).map_err(|failure| failure.of("the start command"))
            }
            Backend::Slurm { options, .. } => {
                let log = self.log()?;
                let mut sbatch = self.as_user("sbatch")?;
                sbatch.args(self.allocation()).args(options);
                sbatch
                    .arg(format!("--output={log}"))
                    .arg(format!("--job-name={}", self.job_name()));
                let ran =
                    site_programs::run(&mut sbatch, script(Some(&log)).as_bytes(), COMMAND_LIMIT);
                ran.map(drop).map_err(|failure| failure.of("sbatch"))
            }
        }
    }

    /// Stops the worker, which may never have started, or may have ended already.
    pub fn stop(&self) -> Result<(), String> {
        let (what, mut command) = match &self.conf.backend {
            Backend::Commands { stop, .. } => ("the stop command", self.site(stop)),
            Backend::Slurm { .. } => {
                let mut scancel = self.as_user("scancel")?;
                scancel.args(["--name", &self.job_name(), "--user", &self.user]);
                ("scancel", scancel)
            }
        };
        site_programs::run(&mut command, &[], COMMAND_LIMIT)
            .map(drop)
            .map_err(|failure| failure.of(what))
    }

    /// Why the worker's Slurm job has ended, as far as its log tells. The file is the user's to
    /// replace, so it is read as the user.
    pub fn log_tail(&self) -> String {
        let read = || {
            let (log, mut tail) = (self.log().ok()?, self.as_user("tail").ok()?);
            let words =
                site_programs::run(tail.args(["-c", "300", "--", &log]), &[], COMMAND_LIMIT);
            Some(format!(": {} (see {log})", one_line(&words.ok()?)))
        };
        read().unwrap_or_default()
    }

    fn site(&self, line: &str) -> Command {
        let mut command = site_programs::shell(line);
        command
            .current_dir(&self.folder)
            .env("XCE_WORKER_NAME", &self.host)
            .env("XCE_WORKER_USER", &self.user);
        command
    }

    fn allocation(&self) -> Vec<String> {
        let offer = &self.conf.offer;
        let minutes = self.conf.time.unwrap_or_default().as_secs().div_ceil(60);
        let fixed = ["--nodes=1", "--ntasks=1", "--no-requeue", "--chdir=/"].map(String::from);
        let sizes = [
            Some(format!("--time={minutes}")),
            Some(format!("--cpus-per-task={}", offer.cpus)),
            (offer.mem.0 > 0).then(|| format!("--mem={}M", offer.mem.0.div_ceil(1 << 20))),
            (!offer.gpus.is_empty()).then(|| format!("--gres=gpu:{}", offer.gpus.len())),
        ];
        fixed.into_iter().chain(sizes.into_iter().flatten()).collect()
    }

    fn account(&self) -> Result<User, String> {
        let found = User::from_name(&self.user).ok().flatten();
        found.ok_or_else(|| format!("the controller's machine has no user {}", self.user))
    }

    fn log(&self) -> Result<String, String> {
        let folder = match &self.conf.backend {
            Backend::Slurm { log_dir: Some(folder), .. } => folder.into(),
            _ => self.account()?.dir,
        };
        Ok(folder.join(self.job_name() + ".log").to_string_lossy().into())
    }

    /// Slurm charges the allocation to the user whose jobs it is for. `sbatch` passes its
    /// environment on, so another user's gets only what Slurm's commands need.
    fn as_user(&self, program: &str) -> Result<Command, String> {
        let mut command = slurm(program);
        if self.user != xce_system::user_name() {
            let account = self.account()?;
            let needed =
                std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "SLURM_CONF");
            command.env_clear().envs(needed).env("HOME", &account.dir).env("USER", &self.user);
            command.uid(account.uid.into()).gid(account.gid.into());
        }
        Ok(command)
    }
}

/// One of Slurm's commands, free of the variables with which people change their defaults.
fn slurm(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        let starts = |prefix: &str| name.as_encoded_bytes().starts_with(prefix.as_bytes());
        if ["SQUEUE_", "SCANCEL_", "XCE_"].into_iter().any(starts) {
            command.env_remove(name);
        }
    }
    command.current_dir("/");
    command
}

/// Those of the workers for which Slurm has a job that waits or runs.
pub fn listed_in_slurm(instances: &[Instance]) -> Result<BTreeSet<String>, String> {
    let users: BTreeSet<_> = instances.iter().map(|instance| instance.user.as_str()).collect();
    let mut squeue = slurm("squeue");
    squeue.args(["--all", "--noheader", "--format=%j", "--user", &Vec::from_iter(users).join(",")]);
    let names = instances.iter().map(Instance::job_name).collect::<Vec<_>>();
    squeue.args(["--name", &names.join(",")]);
    let output =
        site_programs::run(&mut squeue, &[], COMMAND_LIMIT).map_err(|it| it.of("squeue"))?;
    let listed: BTreeSet<_> = output.lines().collect();
    let found = instances.iter().zip(&names).filter(|(_, name)| listed.contains(name.as_bytes()));
    Ok(found.map(|(instance, _)| instance.host.clone()).collect())
}
