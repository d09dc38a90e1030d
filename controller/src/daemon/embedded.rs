//! A controller that runs inside another program, without a local worker, lifecycle hooks or signal
//! handlers. `benches/scale` gives one 100,000 workers.

use std::path::Path;

use crossbeam_channel::Receiver;

use super::arguments::Paths;
use super::controller::Controller;
use super::lifecycle_hooks::LifecycleHooks;
use crate::config::Reloader;
use crate::net::InProcessTransport;
use crate::shared::Event;

/// Dropping this stops the controller in an orderly way. The threads that only wait for work stay.
pub struct EmbeddedController {
    controller: Controller,
    events: Receiver<Event>,
}

impl EmbeddedController {
    /// The arguments are those of `xced`: `--config`, `--state-dir` and `--access`.
    pub fn start(file: &Path, folder: &Path, access: Option<&Path>) -> anyhow::Result<Self> {
        let paths = Paths { config: Some(file.into()), state_dir: Some(folder.into()) };
        let (config, reloader) = (paths.read_config()?, Reloader(Some(file.into())));
        let folder = paths.folder(&config)?;
        let hooks = LifecycleHooks::new(config.hooks.clone(), &reloader, &folder)?.runner;
        let (sender, events) = crossbeam_channel::unbounded();
        let controller = Controller::start(&config, &folder, access, reloader, hooks, sender)?;
        Ok(Self { controller, events })
    }

    /// Fails if the controller has failed.
    pub fn leads(&self) -> anyhow::Result<bool> {
        for event in self.events.try_iter() {
            if let Event::Failed(error) = event {
                return Err(error);
            }
        }
        Ok(self.controller.leads())
    }

    /// Ends the controller as a failed disk would, with no hand-over and no snapshot.
    pub fn crash(self) {
        let _ = self.controller.shared.reports.send(Err(anyhow::anyhow!("it was told to crash")));
    }

    pub fn transport(&self) -> std::io::Result<InProcessTransport> {
        InProcessTransport::new(self.controller.vcpus.clone())
    }
}

impl Drop for EmbeddedController {
    fn drop(&mut self) {
        self.controller.stop(false);
    }
}
