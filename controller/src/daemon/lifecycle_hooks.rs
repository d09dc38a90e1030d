//! The hooks around this controller's start and shutdown. They come from its own file.

use std::path::Path;

use anyhow::anyhow;
use xce_model::json::Value;
use xce_system::host_name;

use super::credentials;
use crate::config::{HookSettings, Reloader};
use crate::hooks::Runner;
use crate::site_programs;

pub struct LifecycleHooks {
    pub runner: Runner,
    hooks: HookSettings,
    facts: Value,
}

impl LifecycleHooks {
    pub fn new(hooks: HookSettings, reloader: &Reloader, state: &Path) -> anyhow::Result<Self> {
        let runner = Runner {
            folder: reloader.folder().into(),
            admin_access: state.join(credentials::ADMIN_FILE),
            path: site_programs::search_path()?,
        };
        let facts = [("host", host_name()), ("state_dir", state.to_string_lossy().into())];
        Ok(Self { runner, hooks, facts: Value::from_iter(facts) })
    }

    /// This is the only lifecycle hook whose failure stops anything.
    pub fn before_start(&self) -> anyhow::Result<()> {
        self.run("before_start", &self.hooks.before_start)
    }

    pub fn after_start(&self) {
        self.notify("after_start", &self.hooks.after_start);
    }

    /// Each of the shutdown hooks runs once, however often it is called.
    pub fn before_shutdown(&mut self) {
        let line = self.hooks.before_shutdown.take();
        self.notify("before_shutdown", &line);
    }

    pub fn after_shutdown(&mut self) {
        let line = self.hooks.after_shutdown.take();
        self.notify("after_shutdown", &line);
    }

    fn notify(&self, name: &str, line: &Option<String>) {
        if let Err(error) = self.run(name, line) {
            tracing::warn!("{error}");
        }
    }

    fn run(&self, name: &str, line: &Option<String>) -> anyhow::Result<()> {
        let Some(line) = line else { return Ok(()) };
        let ran = self.runner.run((name, line), self.facts.clone(), self.hooks.conf().timeout);
        ran.map(drop).map_err(|failure| anyhow!(failure.of(&format!("the hook {name}"))))
    }
}
