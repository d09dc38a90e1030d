//! The `xced` program: its command line, and the life of the process.

mod arguments;
mod children;
mod controller;
mod credentials;
mod embedded;
mod founding;
mod lifecycle_hooks;
mod local_apiserver;
mod local_worker;
mod replay;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use crossbeam_channel::{Receiver, Sender};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use xce_model::Invalid;
use xce_model::job::JobState;
use xce_system::{default_state_dir, user_name};

use crate::commit::{Ending, Proposal, RaftRole};
use crate::config::{Config, Reloader};
use crate::shared::Event;
use crate::state::{Audited, Command, Digest};
use arguments::{Arguments, Paths, Task};
use children::Child;
use controller::Controller;
pub use embedded::EmbeddedController;
use lifecycle_hooks::LifecycleHooks;
use local_apiserver::LocalApiserver;
use local_worker::LocalWorker;

/// The command line, for the man page and the completions.
pub fn command() -> clap::Command {
    <Arguments as clap::CommandFactory>::command()
}

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    // A command's output should not be mixed with the cluster's chatter.
    let level =
        if arguments.command.is_empty() { tracing::Level::INFO } else { tracing::Level::WARN };
    let logger = tracing_subscriber::fmt().with_writer(std::io::stderr).log_internal_errors(false);
    logger.with_max_level(level).with_target(false).init();
    run(arguments).unwrap_or_else(|error| {
        eprintln!("xced: {error:#}");
        ExitCode::FAILURE
    })
}

impl Paths {
    fn read_config(&self) -> Result<Config, Invalid> {
        Ok(self.config.as_deref().map(Config::read).transpose()?.unwrap_or_default())
    }

    fn folder(&self, config: &Config) -> anyhow::Result<PathBuf> {
        let folder = self.state_dir.clone().or(config.state_dir.clone()).or_else(default_state_dir);
        Ok(std::path::absolute(folder.context("there is no home folder; pass --state-dir")?)?)
    }
}

fn carry_out(task: Task) -> anyhow::Result<()> {
    let folder = |paths: &Paths| paths.folder(&paths.read_config()?);
    match task {
        Task::Init { config, out } => founding::init(&Config::read(&config)?.candidate, &out),
        Task::Restore { backup, name, new_epoch: to } => {
            founding::restore(&backup, &folder(&to.paths)?, name.as_deref(), to.skip_ids.into())
        }
        Task::Recover { new_epoch: to, discard_from } => {
            founding::recover(&folder(&to.paths)?, to.skip_ids.into(), discard_from)
        }
        Task::Replay(paths) => replay::replay(&folder(&paths)?),
    }
}

fn run(Arguments { task, paths, access, check, command }: Arguments) -> anyhow::Result<ExitCode> {
    if let Some(task) = task {
        return carry_out(task).map(|()| ExitCode::SUCCESS);
    }
    let mut config = paths.read_config()?;
    if let Some(path) = paths.config.as_ref().filter(|_| check) {
        println!("{} is valid", path.display());
        return Ok(ExitCode::SUCCESS);
    }
    let runs_command = !command.is_empty();
    let mut temporary = None;
    if runs_command && paths.config.is_none() && access.is_none() {
        config.listen = Some("127.0.0.1:0".into());
        if paths.state_dir.is_none() {
            let folder = tempfile::Builder::new().prefix("xced-").tempdir();
            config.state_dir = Some(
                temporary.insert(folder.context("cannot make a temporary folder")?).path().into(),
            );
        }
    }
    let folder = paths.folder(&config)?;

    let (sender, events) = crossbeam_channel::unbounded();
    forward_signals(sender.clone())?;
    let reloader = Reloader(paths.config.map(std::path::absolute).transpose()?);
    let hooks = LifecycleHooks::new(config.hooks.clone(), &reloader, &folder)?;
    hooks.before_start()?;
    let (access, runner) = (access.as_deref(), hooks.runner.clone());
    let controller = Controller::start(&config, &folder, access, reloader, runner, sender.clone())?;
    let mut daemon = Daemon {
        controller,
        hooks,
        worker: None,
        apiserver: None,
        command: None,
        events,
        sender,
        compared: None,
    };
    let result = daemon.serve(&config, &command);
    daemon.stop(runs_command);
    result
}

fn forward_signals(events: Sender<Event>) -> anyhow::Result<()> {
    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    crate::spawn("signals", move || {
        for signal in signals.forever() {
            let _ = events.send(Event::Signal(signal));
        }
    })?;
    Ok(())
}

struct Daemon {
    controller: Controller,
    hooks: LifecycleHooks,
    worker: Option<LocalWorker>,
    apiserver: Option<LocalApiserver>,
    command: Option<Child>,
    events: Receiver<Event>,
    sender: Sender<Event>,
    /// The cluster's settings and controllers when they were last compared with the file.
    compared: Option<Digest>,
}

impl Daemon {
    /// How often a local worker that has not yet joined is looked for.
    const JOIN_POLL: Duration = Duration::from_millis(2);

    const COMPARISON_POLL: Duration = Duration::from_secs(1);

    fn serve(&mut self, config: &Config, command: &[OsString]) -> anyhow::Result<ExitCode> {
        let is_head_node = !config.candidate.is_empty() || self.controller.has_fixed_address();
        let mut wants_worker = config.local_worker.enabled.unwrap_or(!is_head_node);
        let (mut ready, mut wanted_apiserver) = (false, config.apiserver.clone());
        loop {
            // One of several controllers may never lead, so it starts its worker without waiting
            // for that.
            let (is_lone, leads) = (self.controller.is_lone(), self.controller.leads());
            if (leads || !is_lone) && std::mem::take(&mut wants_worker) {
                let (settings, events) = (config.local_worker.clone(), self.sender.clone());
                let bound = !command.is_empty();
                self.worker = Some(LocalWorker::start(&self.controller, settings, events, bound)?);
            }
            if let Some(settings) = wanted_apiserver.take_if(|_| leads || !is_lone) {
                let events = self.sender.clone();
                self.apiserver = Some(LocalApiserver::start(&self.controller, settings, events)?);
            }
            let serves =
                || self.apiserver.is_none() || !self.controller.shared.apiservers.urls().is_empty();
            let has_joined = |worker: &LocalWorker| worker.has_joined(&self.controller);
            if !ready
                && (!is_lone || leads && serves() && self.worker.as_ref().is_none_or(has_joined))
            {
                ready = true;
                self.hooks.after_start();
                self.announce(command)?;
            }
            let timeout = if ready { Self::COMPARISON_POLL } else { Self::JOIN_POLL };
            let Ok(event) = self.events.recv_timeout(timeout) else {
                self.compare_settings();
                continue;
            };
            match (event, &self.command) {
                (Event::Failed(error), _) => return Err(error),
                (Event::ClusterChanged, _) => self.controller.renew_admin_access(),
                (Event::CommandExited(status), _) => return Ok(children::exit_code(status)),
                (Event::WorkerExited(status), _) => {
                    if let Some(worker) = self.worker.take() {
                        self.worker = worker.after_exit(status, ready)?;
                    }
                }
                (Event::ApiserverExited(status), _) => {
                    if let Some(server) = self.apiserver.take() {
                        let events = self.sender.clone();
                        self.apiserver =
                            server.after_exit(&self.controller, status, ready, events)?;
                    }
                }
                (Event::Signal(SIGHUP), None) => self.reload(),
                (Event::Signal(signal), Some(command)) => command.forward(signal),
                // The process goes on until the command ends, and exits with the command's code.
                (Event::Shutdown | Event::Ended(_), Some(_)) => self.stop_serving(true, true),
                (Event::Shutdown, None) => {
                    self.stop_serving(false, true);
                    return Ok(ExitCode::SUCCESS);
                }
                (Event::Ended(Ending::Removed), None) => {
                    tracing::warn!("this controller has been removed from the cluster");
                    return Ok(ExitCode::SUCCESS);
                }
                (Event::Signal(_) | Event::Ended(Ending::Stopped), None) => {
                    return Ok(ExitCode::SUCCESS);
                }
            }
        }
    }

    fn announce(&mut self, command: &[OsString]) -> anyhow::Result<()> {
        let admin_access = self.controller.admin_access();
        if let Some((program, arguments)) = command.split_first() {
            self.command = Some(children::run_command(
                program,
                arguments,
                &admin_access,
                self.sender.clone(),
            )?);
            return Ok(());
        }
        let how = match credentials::make_default(&admin_access) {
            true => "try `xcectl jobs`".into(),
            false => format!("to use it: export XCE_ACCESS={}", children::quote(&admin_access)),
        };
        let (address, folder) = (self.controller.address, self.controller.folder.display());
        for url in self.controller.shared.apiservers.urls() {
            tracing::info!(
                "the web page is at {url}; `xcectl web` prints a link that signs you in"
            );
        }
        tracing::info!("ready on {address}, with its state in {folder}; {how}");
        let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
        Ok(())
    }

    fn reload(&self) {
        let shared = &self.controller.shared;
        let RaftRole::Leader { term, .. } = shared.live.read().role else {
            return tracing::warn!("only the leader applies its file; `xcectl reload` finds it");
        };
        match shared.reloader.read() {
            Ok(config) => {
                let command = Some(Command::Configure(Box::new(config.cluster())).into());
                let (by, action) = (user_name(), "reloaded the settings with SIGHUP".into());
                shared.propose(
                    Proposal::Command(Command::Audited(Audited { by, action, command })),
                    None,
                    term,
                );
                tracing::info!("the settings have been read again");
            }
            Err(error) => tracing::error!("the settings are unchanged: {error}"),
        }
    }

    /// With several controllers, the file only seeds the settings, so an edit that has no effect
    /// gets a warning.
    fn compare_settings(&mut self) {
        let shared = &self.controller.shared;
        let live = shared.live.read();
        let state = &live.state;
        let (applied, members) = (
            state.cluster().settings.file_digest(),
            Vec::from_iter(state.cluster().members().candidates().cloned()),
        );
        if members.len() < 2 || applied.is_none() || !live.is_settled() {
            return;
        }
        drop(live);
        let digest = Digest::of(&(applied, &members));
        let is_news = self.compared.replace(digest) != Some(digest);
        if !is_news {
            return;
        }
        let Ok(file) = shared.reloader.read() else { return };
        if applied != Some(Digest::of(&file.cluster())) {
            tracing::warn!(
                "this controller's file differs from the cluster's settings, which stay as they \
                 are; `xcectl reload` applies the leader's file"
            );
        }
        if let Some(stranger) = file.candidate.iter().find(|listed| !members.contains(listed)) {
            tracing::warn!(
                "this controller's file lists {} at {}, but the cluster does not; only `xcectl \
                 controller` changes its controllers",
                stranger.name,
                stranger.address()
            );
        }
    }

    /// With `end_jobs`, the local worker stops its jobs first, while it can still report them.
    fn stop_serving(&mut self, end_jobs: bool, everywhere: bool) {
        self.hooks.before_shutdown();
        let grace = self.controller.shared.live.read().state.conf().timing.kill_grace;
        if let Some(worker) = self.worker.take() {
            worker.stop(end_jobs.then_some(grace));
        }
        if let Some(server) = self.apiserver.take() {
            server.stop();
        }
        self.controller.stop(everywhere);
        self.hooks.after_shutdown();
    }

    fn stop(mut self, end_jobs: bool) {
        if let Some(command) = self.command.take() {
            command.signal(SIGTERM);
        }
        self.stop_serving(end_jobs, false);
        if !self.controller.is_lone() {
            return tracing::info!("stopped; running jobs go on");
        }
        let queues = self.controller.shared.live.read().state.queue_rows();
        let running: u64 = queues
            .iter()
            .map(|q| q.counts[JobState::Running] + q.counts[JobState::Suspended])
            .sum();
        tracing::info!(
            "stopped; running jobs go on ({running} now), and the next start picks them up"
        );
    }
}
