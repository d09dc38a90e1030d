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
    /// Starts the lone controller of a settings file, and waits until it leads.
    pub fn start(file: &Path) -> anyhow::Result<Self> {
        let (paths, reloader) =
            (Paths { config: Some(file.into()), state_dir: None }, Reloader(Some(file.into())));
        let config = paths.read_config()?;
        let folder = paths.folder(&config)?;
        let hooks = LifecycleHooks::new(config.hooks.clone(), &reloader, &folder)?.runner;
        let (sender, events) = crossbeam_channel::unbounded();
        let embedded = Self {
            controller: Controller::start(&config, &folder, None, reloader, hooks, sender)?,
            events,
        };
        while !embedded.controller.leads() {
            if let Event::Failed(error) = embedded.events.recv()? {
                return Err(error);
            }
        }
        Ok(embedded)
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
