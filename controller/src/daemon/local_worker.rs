//! The local worker: an ordinary `xce-worker` with a folder of its own, so that it and its jobs
//! outlive a controller that is killed.

use std::fs::OpenOptions;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::Context;
use crossbeam_channel::Sender;
use rustix::process::Signal;
use xce_model::identity::Role;
use xce_model::worker_settings::WorkerSettings;
use xce_protocol::net::Identity;
use xce_system::{FolderLock, LockError, host_name, write_atomically};

use super::children::{self, Child};
use super::controller::Controller;
use super::credentials;
use crate::shared::Event;
use crate::site_programs::program_folder;

/// How long a worker may take to exit, beyond any grace that its jobs get.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct LocalWorker {
    launcher: Launcher,
    child: Child,
    started: Instant,
}

struct Launcher {
    name: String,
    settings: PathBuf,
    log: PathBuf,
    /// Where the log ended before the latest start.
    log_start: u64,
    events: Sender<Event>,
    /// The cluster is a throw-away one, so the worker must not outlive it.
    bound: bool,
}

impl LocalWorker {
    pub fn start(
        controller: &Controller,
        mut settings: WorkerSettings,
        events: Sender<Event>,
        bound: bool,
    ) -> anyhow::Result<Self> {
        let file = |name: &str| controller.folder.join(name);
        let (access, folder) = (file("worker.access"), file("worker"));
        retire_predecessor(&folder)?;
        credentials::provide(
            &controller.shared,
            &access,
            &Identity { login: settings.login_socket.is_some(), ..Identity::of_role(Role::Worker) },
            controller.addresses(),
        )?;
        let name = settings.name.get_or_insert_with(host_name).clone();
        // Relative to the settings file, so that the state folder's path need not be UTF-8.
        (settings.enabled, settings.access, settings.state_dir) =
            (None, Some("worker.access".into()), Some("worker".into()));
        let text = format!(
            "# Written by xced at each start, from [local_worker].\n{}",
            toml::to_string(&settings)?
        );
        write_atomically(&file("worker.conf"), 0o600, text.as_bytes())?;
        Launcher {
            name,
            settings: file("worker.conf"),
            log: file("worker.log"),
            log_start: 0,
            events,
            bound,
        }
        .launch()
    }

    pub fn has_joined(&self, controller: &Controller) -> bool {
        controller.shared.workers.is_connected(&self.launcher.name)
    }

    /// Starts the worker again if it crashed.
    pub fn after_exit(self, status: ExitStatus, ready: bool) -> anyhow::Result<Option<Self>> {
        if status.success() {
            tracing::info!("the local worker has left");
            return Ok(None);
        }
        let failure = format!("the local worker failed ({status}): {}", self.launcher.log_tail());
        if !children::await_restart(failure, status, ready, self.started)? {
            return Ok(None);
        }
        self.launcher.launch().map(Some)
    }

    /// With a grace period the worker stops its jobs. Without one, it leaves them for the next
    /// worker to adopt.
    pub fn stop(&self, grace: Option<Duration>) {
        self.child.signal(if grace.is_some() { Signal::TERM } else { Signal::HUP }.as_raw());
        if !self.child.wait(EXIT_TIMEOUT + grace.unwrap_or_default() * 2) {
            tracing::warn!("the local worker did not exit, and is killed");
            self.child.signal(Signal::KILL.as_raw());
        }
    }
}

impl Launcher {
    fn launch(mut self) -> anyhow::Result<LocalWorker> {
        // The worker does not share xced's stderr, whose reader must see it end when xced does.
        let log = OpenOptions::new().create(true).append(true).mode(0o600).open(&self.log)?;
        self.log_start = log.metadata()?.len();
        let program = program_folder()?.join("xce-worker");
        let mut command = Command::new(&program);
        command
            .arg("-c")
            .arg(&self.settings)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log);
        let death_signal = self.bound.then_some(Signal::TERM);
        // SAFETY: the closure makes two system calls, and neither allocates nor locks.
        unsafe {
            command.pre_exec(move || {
                // A session of its own puts the worker out of reach of the terminal's Ctrl-C.
                rustix::process::setsid()?;
                Ok(rustix::process::set_parent_process_death_signal(death_signal)?)
            })
        };
        let child = Child::spawn(command, self.events.clone(), Event::WorkerExited)
            .with_context(|| format!("cannot start the local worker, {}", program.display()))?;
        Ok(LocalWorker { launcher: self, child, started: Instant::now() })
    }

    fn log_tail(&self) -> String {
        let mut text = String::new();
        let _ = std::fs::File::open(&self.log).and_then(|mut log| {
            log.seek(SeekFrom::Start(self.log_start))?;
            log.read_to_string(&mut text)
        });
        let lines: Vec<_> = text.lines().collect();
        format!(
            "{} (see {})",
            lines[lines.len().saturating_sub(2)..].join("\n"),
            self.log.display()
        )
    }
}

/// A killed controller leaves its worker running. That worker is made to hand its jobs to a new
/// one, which has the present settings and program.
fn retire_predecessor(folder: &Path) -> anyhow::Result<()> {
    let deadline = Instant::now() + EXIT_TIMEOUT;
    let mut told = None;
    loop {
        match FolderLock::acquire(folder) {
            Err(LockError::Held { holder: Some(holder), .. }) if Instant::now() < deadline => {
                if told.replace(holder) != Some(holder) {
                    let _ = rustix::process::kill_process(holder, Signal::HUP);
                }
                std::thread::sleep(Duration::from_millis(5));
            }
            result => return Ok(result.map(drop)?),
        }
    }
}
