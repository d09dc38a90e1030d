//! The `xced` program: its command line, and the life of the process.

mod children;
mod controller;
mod credentials;
mod local_worker;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use crossbeam_channel::{Receiver, Sender};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use xce_protocol::cluster::ClusterConf;
use xce_protocol::job::JobState;
use xce_protocol::system::default_state_dir;
use xce_protocol::{Invalid, invalid};

use crate::config::Config;
use crate::state::Command;
use children::Child;
use controller::Controller;
use local_worker::LocalWorker;

const EXAMPLES: &str = "\
Examples:
  xced                                  Run a controller and a local worker, with the defaults
  xced -c conf/controller.conf          The same, from a file
  xced -c controller.conf --check       Only check the file
  xced -- xcectl run -- hostname        Run one command on a throw-away cluster";

/// The XCE controller. It runs in the foreground; stopping it leaves running jobs alone.
#[derive(Parser)]
#[command(name = "xced", version, after_help = EXAMPLES)]
struct Arguments {
    /// The settings, in TOML
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where the log, the history and the credentials are kept [default: ~/.local/state/xce]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Check the settings, and exit
    #[arg(long, requires = "config", conflicts_with = "command")]
    check: bool,
    /// Run this with XCE_ACCESS set, then stop the cluster and its jobs, and exit with its code
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// What the main thread waits for.
pub enum Event {
    Signal(i32),
    Shutdown,
    Failed(anyhow::Error),
    WorkerExited(ExitStatus),
    CommandExited(ExitStatus),
}

/// Reads the settings file again.
pub struct Reloader(Option<PathBuf>);

impl Reloader {
    pub fn read(&self) -> Result<ClusterConf, Invalid> {
        let path = self
            .0
            .as_ref()
            .ok_or_else(|| invalid!("the controller was started without a file (-c)"))?;
        Ok(Config::read(path)?.cluster())
    }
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

fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let mut config = arguments.config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
    if let Some(path) = arguments.config.as_ref().filter(|_| arguments.check) {
        println!("{} is valid", path.display());
        return Ok(ExitCode::SUCCESS);
    }
    let runs_command = !arguments.command.is_empty();
    let mut temporary = None;
    if runs_command && arguments.config.is_none() {
        config.listen = Some("127.0.0.1:0".into());
        if arguments.state_dir.is_none() {
            let folder = tempfile::Builder::new().prefix("xced-").tempdir();
            config.state_dir = Some(
                temporary.insert(folder.context("cannot make a temporary folder")?).path().into(),
            );
        }
    }
    let folder = arguments.state_dir.or(config.state_dir.clone()).or_else(default_state_dir);
    let folder = std::path::absolute(folder.context("there is no home folder; pass --state-dir")?)?;

    let (sender, events) = crossbeam_channel::unbounded();
    forward_signals(sender.clone())?;
    let reloader = Reloader(arguments.config.map(std::path::absolute).transpose()?);
    let controller = Controller::start(&config, &folder, reloader, sender.clone())?;
    let mut daemon = Daemon { controller, worker: None, command: None, events, sender };
    let result = daemon.serve(&config, &arguments.command);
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
    worker: Option<LocalWorker>,
    command: Option<Child>,
    events: Receiver<Event>,
    sender: Sender<Event>,
}

impl Daemon {
    /// How often a local worker that has not yet joined is looked for.
    const JOIN_POLL: Duration = Duration::from_millis(2);

    fn serve(&mut self, config: &Config, command: &[OsString]) -> anyhow::Result<ExitCode> {
        if config.local_worker.enabled != Some(false) {
            let (settings, events) = (config.local_worker.clone(), self.sender.clone());
            self.worker =
                Some(LocalWorker::start(&self.controller, settings, events, !command.is_empty())?);
        }
        let mut ready = false;
        loop {
            if !ready
                && self.worker.as_ref().is_none_or(|worker| worker.has_joined(&self.controller))
            {
                ready = true;
                self.announce(command)?;
            }
            let Ok(event) =
                self.events.recv_timeout(if ready { Duration::MAX } else { Self::JOIN_POLL })
            else {
                continue;
            };
            match (event, &self.command) {
                (Event::Failed(error), _) => return Err(error),
                (Event::CommandExited(status), _) => return Ok(children::exit_code(status)),
                (Event::WorkerExited(status), _) => {
                    if let Some(worker) = self.worker.take() {
                        self.worker = worker.after_exit(status, ready)?;
                    }
                }
                (Event::Signal(SIGHUP), None) => self.reload(),
                (Event::Signal(signal), Some(command)) => command.forward(signal),
                // The command ends the run, and its code is ours.
                (Event::Shutdown, Some(_)) => self.stop_serving(true),
                (Event::Signal(_) | Event::Shutdown, None) => return Ok(ExitCode::SUCCESS),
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
        tracing::info!("ready on {address}, with its state in {folder}; {how}");
        Ok(())
    }

    fn reload(&self) {
        let shared = &self.controller.shared;
        match shared.reloader.read() {
            Ok(conf) => {
                shared.propose(Command::Configure(conf));
                tracing::info!("the settings have been read again");
            }
            Err(error) => tracing::error!("the settings are unchanged: {error}"),
        }
    }

    /// With `end_jobs`, the local worker stops its jobs first, while it can still report them.
    fn stop_serving(&mut self, end_jobs: bool) {
        let grace = self.controller.shared.world.read().state.stored().conf.timing.kill_grace;
        self.worker.take().inspect(|worker| worker.stop(end_jobs.then_some(grace)));
        self.controller.stop();
    }

    fn stop(mut self, end_jobs: bool) {
        self.command.take().inspect(|command| command.signal(SIGTERM));
        self.stop_serving(end_jobs);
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
