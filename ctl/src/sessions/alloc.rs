//! `xcectl alloc`: a local shell that holds an allocation.

use std::ffi::OsString;

use clap::Args;
use xce_cli::allocation::{Allocation, command_or_shell};
use xce_cli::{CommandResult, GlobalOptions, examples, format, print};
use xce_model::job::variables;

use crate::job_options::JobOptions;

#[derive(Args)]
#[command(override_usage = "xcectl alloc [OPTIONS] [-- COMMAND...]", after_help = examples!(
    "alloc --nodes 2 --gpus-per-node 4 --time 1h",
    "alloc --tasks 8 -- ./try-settings.sh",
))]
pub struct Alloc {
    /// A command to run here [default: your shell]
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    words: Vec<OsString>,
    #[command(flatten)]
    options: JobOptions,
}

impl Alloc {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let mut allocation = Allocation::submit(global.client()?, self.options.parse()?)?;
        let roster = match allocation.await_start(None)? {
            Ok(roster) => roster,
            Err(status) => return Ok(status),
        };
        if self.words.is_empty() {
            let hosts = format::joined(roster.hosts().into_iter().map(|(host, _)| host), ",");
            print::note(format_args!(
                "job {} holds {hosts} until this shell ends; `xcectl tasks` and `xcectl shell` run there",
                allocation.id
            ));
        }
        let mut command = command_or_shell(&self.words);
        if let Some(access) = &global.access {
            command.env(variables::ACCESS, std::path::absolute(access)?);
        }
        allocation.run(command, &roster)
    }
}
