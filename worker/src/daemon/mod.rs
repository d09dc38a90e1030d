//! The daemon: one thread that waits for the controller, the shepherds, signals and background work.
//!
//! Each part below owns its state. Only the [`event_loop`] knows them all, and it passes what one
//! part reports to the parts that must hear of it.

mod controller;
mod event_loop;
mod folders;
mod host;
mod relays;
mod shepherds;
mod shutdown;
mod steady_clock;
mod thread_pool;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::bail;
use signal_hook_mio::v1_0::Signals;
use xce_protocol::net::{Backoff, Dialler};
use xce_system::{FolderLock, LockError};

use crate::config::Config;
use event_loop::Daemon;

/// How long a worker that has just been told to exit, or killed, may take to let go of its folder.
const LOCK_WAIT: Duration = Duration::from_secs(2);
const LOCK_RETRY: Duration = Duration::from_millis(10);

pub fn run(config: Config) -> anyhow::Result<()> {
    // The handlers come first, since without them a signal that asks for a drain would kill.
    let signals = Signals::new(shutdown::signals())?;
    let dialler = Dialler::new(&config.access, Backoff::WORKER)?;
    let _lock = lock(&config.state_dir)?;
    if let Some(socket) = &config.settings.login_socket {
        crate::login::serve(socket, &config.access)?;
    }
    let daemon = Daemon::start(config, dialler, signals)?;
    // The worker is ready once it has adopted its jobs. If readiness waited for the join, a host
    // could not boot before the controller.
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
    daemon.run()
}

fn lock(folder: &Path) -> anyhow::Result<FolderLock> {
    let deadline = Instant::now() + LOCK_WAIT;
    loop {
        match FolderLock::acquire(folder) {
            Err(LockError::Held { .. }) if Instant::now() < deadline => {
                std::thread::sleep(LOCK_RETRY);
            }
            Err(held @ LockError::Held { .. }) => {
                bail!("{held}. For a second worker, pass another --name or --state-dir")
            }
            acquired => return Ok(acquired?),
        }
    }
}
