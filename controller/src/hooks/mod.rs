//! The site's programs that run when the controller starts or stops, a job is submitted or ends, or
//! a host changes. Each gets one JSON object on its standard input. None runs on the event loop, a
//! vcpu or the commit thread.

pub mod events;
pub mod fence;
pub mod submit;

use std::path::PathBuf;
use std::time::Duration;

use xce_model::job::variables;
use xce_model::json;
use xce_model::json::Value;

use crate::site_programs::{self, ProgramFailure};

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
    ) -> Result<Vec<u8>, ProgramFailure> {
        let input = json::compact(&json::merged(Value::from_iter([("hook", name)]), facts)) + "\n";
        let mut command = site_programs::shell(line);
        command.current_dir(&self.folder).env("PATH", &self.path);
        site_programs::run(
            command.env(variables::ACCESS, &self.admin_access),
            input.as_bytes(),
            timeout,
        )
    }
}
