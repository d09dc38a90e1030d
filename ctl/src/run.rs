//! `xcectl run`: a job that behaves like a local command.

use std::ffi::OsString;

use clap::Args;
use xce_cli::{CommandResult, GlobalOptions, attach, examples};

use crate::job_options::JobOptions;

#[derive(Args)]
#[command(override_usage = "xcectl run [OPTIONS] -- COMMAND...", after_help = examples!(
    "run -- hostname",
    "run --cpus 8 --mem 16G -- make -j8",
    "run --pty --gpus 1 -- bash",
))]
pub struct RunCommand {
    /// The program and its arguments
    #[arg(required_unless_present = "function", trailing_var_arg = true, value_name = "COMMAND")]
    words: Vec<OsString>,
    /// Gives the job a terminal, as an interactive shell needs
    #[arg(long)]
    pty: bool,
    #[command(flatten)]
    options: JobOptions,
}

impl RunCommand {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let mut spec = crate::submit::command(&self.words)?;
        spec.options = self.options.parse()?;
        attach::run(global.client()?, spec, self.pty)
    }
}
