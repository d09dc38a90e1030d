//! The `xced` program: its command line, and the life of the process.

mod arguments;
mod children;
mod controller;
mod credentials;
mod founding;
mod local_apiserver;
mod local_worker;
mod turning_points;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use crossbeam_channel::{Receiver, Sender};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use xce_model::job::JobState;
use xce_model::{Invalid, invalid};
use xce_system::{default_state_dir, user_name};

use crate::commit::{Ending, Proposal, Standing};
use crate::config::Config;
use crate::state::{Audited, Command, Digest};
use arguments::{Arguments, Place, Task};
use children::Child;
pub use children::program_folder;
use controller::Controller;
pub use local_apiserver::ApiserverSettings;
use local_apiserver::LocalApiserver;
use local_worker::LocalWorker;
use turning_points::TurningPoints;

/// What the main thread waits for.
pub enum Event {
    Signal(i32),
    Shutdown,
    Failed(anyhow::Error),
    /// The commit thread is over.
    Ended(Ending),
    /// The list of controllers, this one's standing, or which credentials count has changed.
    ClusterChanged,
    WorkerExited(ExitStatus),
    ApiserverExited(ExitStatus),
    CommandExited(ExitStatus),
}

/// Reads the settings file again.
pub struct Reloader(Option<PathBuf>);

impl Reloader {
    /// Where the file's commands run.
    pub fn folder(&self) -> &Path {
        self.0.as_deref().and_then(Path::parent).unwrap_or(Path::new("."))
    }

    pub fn read(&self) -> Result<Config, Invalid> {
        let path = self
            .0
            .as_ref()
            .ok_or_else(|| invalid!("the controller was started without a file (-c)"))?;
        Config::read(path)
    }
}

/// For the man page and the completions.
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

impl Place {
    fn read_config(&self) -> Result<Config, Invalid> {
        Ok(self.config.as_deref().map(Config::read).transpose()?.unwrap_or_default())
    }

    fn folder(&self, config: &Config) -> anyhow::Result<PathBuf> {
        let folder = self.state_dir.clone().or(config.state_dir.clone()).or_else(default_state_dir);
        Ok(std::path::absolute(folder.context("there is no home folder; pass --state-dir")?)?)
    }
}

fn carry_out(task: Task) -> anyhow::Result<()> {
    let folder = |place: &Place| place.folder(&place.read_config()?);
    match task {
        Task::Init { config, out } => founding::init(&Config::read(&config)?.candidate, &out),
        Task::Restore { backup, name, refounding: to } => {
            founding::restore(&backup, &folder(&to.place)?, name.as_deref(), to.skip_ids.into())
        }
        Task::Recover(to) => founding::recover(&folder(&to.place)?, to.skip_ids.into()),
    }
}

fn run(Arguments { task, place, access, check, command }: Arguments) -> anyhow::Result<ExitCode> {
    if let Some(task) = task {
        return carry_out(task).map(|()| ExitCode::SUCCESS);
    }
    let mut config = place.read_config()?;
    if let Some(path) = place.config.as_ref().filter(|_| check) {
        println!("{} is valid", path.display());
        return Ok(ExitCode::SUCCESS);
    }
    let runs_command = !command.is_empty();
    let mut temporary = None;
    if runs_command && place.config.is_none() && access.is_none() {
        config.listen = Some("127.0.0.1:0".into());
        if place.state_dir.is_none() {
            let folder = tempfile::Builder::new().prefix("xced-").tempdir();
            config.state_dir = Some(
                temporary.insert(folder.context("cannot make a temporary folder")?).path().into(),
            );
        }
    }
    let folder = place.folder(&config)?;

    let (sender, events) = crossbeam_channel::unbounded();
    forward_signals(sender.clone())?;
    let reloader = Reloader(place.config.map(std::path::absolute).transpose()?);
    let hooks = TurningPoints::new(config.hooks.clone(), &reloader, &folder)?;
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
        signals.forever().for_each(|signal| drop(events.send(Event::Signal(signal))));
    })?;
    Ok(())
}

struct Daemon {
    controller: Controller,
    hooks: TurningPoints,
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
            // One of a group may never lead, and so never see its worker.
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
            let patience = if ready { Self::COMPARISON_POLL } else { Self::JOIN_POLL };
            let Ok(event) = self.events.recv_timeout(patience) else {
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
                // The command ends the run, and its code is ours.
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
        let Standing::Leads { term, .. } = shared.world.read().standing else {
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

    /// In a group the file only seeds the settings, so an edit that has no effect must be said.
    fn compare_settings(&mut self) {
        let shared = &self.controller.shared;
        let world = shared.world.read();
        let state = &world.state;
        let (applied, members) = (
            state.cluster().settings.file_digest(),
            Vec::from_iter(state.cluster().members().candidates().cloned()),
        );
        if members.len() < 2 || applied.is_none() || !world.is_settled() {
            return;
        }
        drop(world);
        let digest = Digest::of(&(applied, &members));
        let is_news = self.compared.replace(digest) != Some(digest);
        let Some(Ok(file)) = is_news.then(|| shared.reloader.read()) else { return };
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
        let grace = self.controller.shared.world.read().state.conf().timing.kill_grace;
        self.worker.take().inspect(|worker| worker.stop(end_jobs.then_some(grace)));
        self.apiserver.take().inspect(LocalApiserver::stop);
        self.controller.stop(everywhere);
        self.hooks.after_shutdown();
    }

    fn stop(mut self, end_jobs: bool) {
        self.command.take().inspect(|command| command.signal(SIGTERM));
        self.stop_serving(end_jobs, false);
        if !self.controller.is_lone() {
            return tracing::info!("stopped; running jobs go on");
        }
        let queues = self.controller.shared.world.read().state.queue_rows();
        let running: u64 = queues
            .iter()
            .map(|q| q.counts[JobState::Running] + q.counts[JobState::Suspended])
            .sum();
        tracing::info!(
            "stopped; running jobs go on ({running} now), and the next start picks them up"
        );
    }
}
