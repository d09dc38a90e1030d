//! The processes that `xced` starts: its local worker and API server, and the command of
//! `xced -- COMMAND`.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitCode, ExitStatus};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::Context;
use crossbeam_channel::{Receiver, Sender};
use rustix::process::{Pid, Resource, Rlimit, Signal};
use xce_model::job::variables;

use crate::shared::Event;
use crate::site_programs::search_path;

/// A program that keeps crashing is started no more often than this.
const RESTART_INTERVAL: Duration = Duration::from_secs(1);

/// The limit on descriptors that `xced` was started with, which its children get back.
static INHERITED_LIMIT: OnceLock<Rlimit> = OnceLock::new();

/// Each worker and client takes a descriptor, and the usual soft limit is 1024.
pub fn raise_descriptor_limit() {
    let limit = INHERITED_LIMIT.get_or_init(|| rustix::process::getrlimit(Resource::Nofile));
    let _ =
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..*limit });
}

pub struct Child {
    pid: Pid,
    /// Disconnects once the process has been reaped.
    reaped: Receiver<()>,
}

impl Child {
    /// `exited` makes the event that says how the child ended.
    pub fn spawn(
        mut command: Command,
        events: Sender<Event>,
        exited: fn(ExitStatus) -> Event,
    ) -> std::io::Result<Self> {
        if let Some(&limit) = INHERITED_LIMIT.get() {
            // SAFETY: the closure makes one system call, and neither allocates nor locks.
            unsafe {
                command.pre_exec(move || Ok(rustix::process::setrlimit(Resource::Nofile, limit)?))
            };
        }
        // Only this process tells systemd when the service is ready.
        let mut child = command.env_remove("NOTIFY_SOCKET").spawn()?;
        let pid = Pid::from_child(&child);
        let (alive, reaped) = crossbeam_channel::bounded(0);
        crate::spawn("reaper", move || {
            let status = child.wait();
            drop::<Sender<()>>(alive);
            let _ = events.send(status.map_or_else(|error| Event::Failed(error.into()), exited));
        })?;
        Ok(Self { pid, reaped })
    }

    /// Returns whether the child ended within that time.
    pub fn wait(&self, timeout: Duration) -> bool {
        self.reaped.recv_timeout(timeout).is_err_and(|error| error.is_disconnected())
    }

    pub fn signal(&self, signal: i32) {
        if let Some(signal) = Signal::from_named_raw(signal).filter(|_| !self.wait(Duration::ZERO))
        {
            let _ = rustix::process::kill_process(self.pid, signal);
        }
    }

    /// Passes on a signal that `xced` got, unless a terminal has already sent it to both.
    pub fn forward(&self, signal: i32) {
        let terminal = std::fs::File::open("/dev/tty").ok();
        let is_in_foreground = terminal.and_then(xce_system::is_in_foreground) == Some(true);
        if signal != Signal::INT.as_raw() || !is_in_foreground {
            self.signal(signal);
        }
    }
}

/// Whether to restart a program that has failed, which is so only if a signal killed it. A failure
/// before the cluster is `ready` is an error, since the program's settings must be wrong.
pub fn await_restart(
    failure: String,
    status: ExitStatus,
    ready: bool,
    started: Instant,
) -> anyhow::Result<bool> {
    anyhow::ensure!(ready, failure);
    tracing::error!("{failure}");
    let restarts = status.signal().is_some();
    if restarts {
        std::thread::sleep(RESTART_INTERVAL.saturating_sub(started.elapsed()));
    }
    Ok(restarts)
}

pub fn run_command(
    program: &OsStr,
    arguments: &[OsString],
    access: &Path,
    events: Sender<Event>,
) -> anyhow::Result<Child> {
    let mut command = Command::new(program);
    command.args(arguments).env("PATH", search_path()?).env(variables::ACCESS, access);
    Child::spawn(command, events, Event::CommandExited)
        .with_context(|| format!("cannot run {program:?}"))
}

/// The exit code as a shell reports it.
pub fn exit_code(status: ExitStatus) -> ExitCode {
    ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}

/// A path as one word for a shell.
pub fn quote(path: &Path) -> String {
    let text = path.to_string_lossy();
    shlex::try_quote(&text).map_or_else(|_| text.to_string(), Into::into)
}
