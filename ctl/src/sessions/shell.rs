//! `xcectl shell`: a terminal inside a running job.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use clap::Args;
use xce_cli::tasks::{TaskDisplay, follow};
use xce_cli::{CommandResult, GlobalOptions, examples, terminal};
use xce_model::JobRef;
use xce_model::job::Words;
use xce_protocol::message::Session;
use xceclient::TaskSpec;

use crate::members::named_or_own;

/// The job's `SHELL` may be missing on its host, or in its image.
const ANY_SHELL: [&str; 3] = [
    "/bin/sh",
    "-c",
    r#"for shell in "$SHELL" bash sh; do command -v "$shell" > /dev/null && exec "$shell"; done"#,
];
/// The variables that describe the user's terminal.
const OF_THE_TERMINAL: [&str; 2] = ["TERM", "COLORTERM"];

#[derive(Args)]
#[command(override_usage = "xcectl shell [OPTIONS] [ID] [-- COMMAND...]", after_help = examples!(
    "shell 12",
    "shell 12_3 -- nvidia-smi",
    "shell 12 --host node7 -- top",
))]
pub struct Shell {
    /// A running job of yours [default: the one that this shell holds or runs in]
    id: Option<JobRef>,
    /// One of the job's hosts [default: its first]
    #[arg(long)]
    host: Option<String>,
    /// A program and its arguments [default: your shell]
    #[arg(last = true, value_name = "COMMAND")]
    words: Vec<OsString>,
}

impl Shell {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let mut spec = TaskSpec::session(Session::Command, self.host);
        spec.command = match self.words.is_empty() {
            true => Words::new(ANY_SHELL)?,
            false => Words::new(self.words.iter().map(|word| word.as_bytes()))?,
        };
        spec.terminal = terminal::size_if_interactive();
        for name in OF_THE_TERMINAL {
            if let Ok(value) = std::env::var(name) {
                spec.variables.push(format!("{name}={value}").into());
            }
        }
        let (job, client) = (named_or_own(self.id, "give a running job's id")?, global.client()?);
        super::check_running(&client, job)?;
        follow(&client, job, &spec, TaskDisplay::default())
    }
}
