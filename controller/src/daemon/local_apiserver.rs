//! The API server that `apiserver.listen` asks for: an ordinary `xce-apiserver`, which holds
//! nothing and so ends with the controller.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::Context;
use crossbeam_channel::Sender;
use rustix::process::Signal;
use xce_model::identity::Role;
use xce_protocol::net::Identity;

use super::children::{self, Child};
use super::controller::Controller;
use super::credentials;
use crate::config::ApiserverSettings;
use crate::shared::Event;
use crate::site_programs::program_folder;

const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
const LOG_FILE: &str = "apiserver.log";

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
        let program = program_folder()?.join("xce-apiserver");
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
        // A process group of its own keeps the server from the terminal's Ctrl-C, which `xced --
        // COMMAND` may survive.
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

    /// Starts the API server again if it was killed.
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
        // The cluster can do without its API server, so a failed restart is only logged.
        Ok(Self::start(controller, self.settings, events)
            .inspect_err(|error| tracing::error!("{error:#}"))
            .ok())
    }

    pub fn stop(&self) {
        self.child.signal(Signal::TERM.as_raw());
        self.child.wait(EXIT_TIMEOUT);
    }
}
