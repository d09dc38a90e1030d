//! The API server that `apiserver.listen` asks for: an ordinary `xce-apiserver`, which holds
//! nothing and so ends with the controller.

use std::fs::File;
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::Context;
use crossbeam_channel::Sender;
use rustix::process::Signal;
use serde::Deserialize;
use xce_model::identity::Role;
use xce_model::{Invalid, invalid};
use xce_protocol::net::Identity;
use xce_system::SettingsFile;

use super::children::{self, Child};
use super::controller::Controller;
use super::{Event, credentials};
use crate::config::has_port;

const EXIT_PATIENCE: Duration = Duration::from_secs(5);
const LOG_FILE: &str = "apiserver.log";

/// The `[apiserver]` table. Each key is the option of that name.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ApiserverSettings {
    pub listen: Option<String>,
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    pub url: Option<String>,
}

impl ApiserverSettings {
    pub fn resolve_paths(&mut self, file: &SettingsFile) {
        for path in [&mut self.tls_cert, &mut self.tls_key].into_iter().flatten() {
            *path = file.resolve(path);
        }
    }

    /// Fails with the key. The API server itself checks what takes a look-up or a file.
    pub fn check(&self) -> Result<(), (&'static str, Invalid)> {
        let address = self.listen.as_ref().and_then(|listen| listen.parse::<SocketAddr>().ok());
        match (&self.tls_cert, &self.tls_key) {
            _ if !self.listen.as_deref().is_none_or(has_port) => {
                Err(("listen", invalid!("write an address and a port, such as \"127.0.0.1:7480\"")))
            }
            (Some(_), None) => Err(("tls_cert", invalid!("it needs a tls_key too"))),
            (None, Some(_)) => Err(("tls_key", invalid!("it needs a tls_cert too"))),
            (None, None) if address.is_some_and(|address| !address.ip().is_loopback()) => Err((
                "listen",
                invalid!("this is not on loopback, so it needs tls_cert and tls_key"),
            )),
            _ => Ok(()),
        }
    }
}

pub struct LocalApiserver {
    settings: ApiserverSettings,
    child: Child,
    started: Instant,
}

impl LocalApiserver {
    pub fn start(
        controller: &Controller,
        settings: ApiserverSettings,
        events: Sender<Event>,
    ) -> anyhow::Result<Self> {
        let (access, identity) =
            (controller.folder.join("apiserver.access"), Identity::of_role(Role::Apiserver));
        credentials::provide(&controller.shared, &access, &identity, controller.addresses())?;
        let program = children::program_folder()?.join("xce-apiserver");
        let mut command = Command::new(&program);
        let ApiserverSettings { listen, tls_cert, tls_key, url } = settings.clone();
        let (listen, url) = (listen.map(Into::into), url.map(Into::into));
        let options = [
            ("--access", Some(access)),
            ("--listen", listen),
            ("--tls-cert", tls_cert),
            ("--tls-key", tls_key),
            ("--url", url),
        ];
        for (option, value) in options {
            command.args(value.iter().flat_map(|value| [option.as_ref(), value.as_os_str()]));
        }
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::create(controller.folder.join(LOG_FILE))?);
        // Out of reach of the terminal's Ctrl-C, which `xced -- COMMAND` may survive.
        command.process_group(0);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe {
            command.pre_exec(|| {
                Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
            })
        };
        let child = Child::spawn(command, events, Event::ApiserverExited)
            .with_context(|| format!("cannot start the API server, {}", program.display()))?;
        Ok(Self { settings, child, started: Instant::now() })
    }

    /// Starts it again if it was killed.
    pub fn after_exit(
        self,
        controller: &Controller,
        status: ExitStatus,
        ready: bool,
        events: Sender<Event>,
    ) -> anyhow::Result<Option<Self>> {
        let log = std::fs::read_to_string(controller.folder.join(LOG_FILE)).unwrap_or_default();
        let failure =
            format!("the API server failed ({status}): {}", log.lines().last().unwrap_or_default());
        if !children::await_restart(failure, status, ready, self.started)? {
            return Ok(None);
        }
        // The cluster can do without it.
        Ok(Self::start(controller, self.settings, events)
            .inspect_err(|error| tracing::error!("{error:#}"))
            .ok())
    }

    pub fn stop(&self) {
        self.child.signal(Signal::TERM.as_raw());
        self.child.wait(EXIT_PATIENCE);
    }
}
