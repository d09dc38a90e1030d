//! The site's programs that run at the cluster's turning points. Each gets one JSON object on its
//! standard input. None runs on the event loop, a vcpu or the commit thread.

pub mod events;
pub mod submit;

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use xce_model::cluster::HooksConf;
use xce_model::job::variables;
use xce_model::json;
use xce_model::json::Value;
use xce_model::units::Span;

use crate::program::{self, Failure};

/// `[hooks]`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Hooks {
    pub before_start: Option<String>,
    pub after_start: Option<String>,
    pub before_shutdown: Option<String>,
    pub after_shutdown: Option<String>,
    on_submit: Option<String>,
    on_job_end: Option<String>,
    on_host_change: Option<String>,
    pub timeout: Option<Span>,
}

impl Hooks {
    const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

    /// The part that is replicated, so that every leader enforces the same rules.
    pub fn conf(&self) -> HooksConf {
        HooksConf {
            on_submit: self.on_submit.clone(),
            on_job_end: self.on_job_end.clone(),
            on_host_change: self.on_host_change.clone(),
            timeout: self.timeout.map_or(Self::DEFAULT_TIMEOUT, |span| span.0),
        }
    }
}

/// Where hooks run, and how they reach the cluster.
#[derive(Clone)]
pub struct Runner {
    pub folder: PathBuf,
    pub admin_access: PathBuf,
    /// `PATH`, with XCE's programs first.
    pub path: std::ffi::OsString,
}

impl Runner {
    pub fn run(
        &self,
        (name, line): (&str, &str),
        facts: Value,
        timeout: Duration,
    ) -> Result<Vec<u8>, Failure> {
        let input = json::compact(&json::merged(Value::from_iter([("hook", name)]), facts)) + "\n";
        let mut command = program::shell(line);
        command.current_dir(&self.folder).env("PATH", &self.path);
        program::run(command.env(variables::ACCESS, &self.admin_access), input.as_bytes(), timeout)
    }
}
