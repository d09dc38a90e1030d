//! `xcectl resubmit`.

use std::ffi::OsString;

use clap::Args;
use xce_cli::{CommandResult, GlobalOptions, examples};
use xce_model::JobRef;
use xce_model::job::{JobState, Revision};
use xceclient::Resubmission;

use crate::job_options::JobOptions;
use crate::submit::{self, Mode};

#[derive(Args)]
#[command(after_help = examples!(
    "resubmit 12",
    "resubmit 12 --mem 16G --time 4h",
    "resubmit 12 --state failed --without gpu-model",
    "resubmit 12 -- ./train --epochs 20",
))]
pub struct Resubmit {
    /// An ended job of yours, or an array element as ID_INDEX
    id: JobRef,
    /// Another command [default: the job's command or script]
    #[arg(last = true, value_name = "COMMAND")]
    words: Vec<OsString>,
    /// Only the array's elements in these states, such as failed
    #[arg(short, long = "state", value_name = "STATE", value_delimiter = ',')]
    states: Vec<JobState>,
    /// Leaves out these options of the earlier job, such as time,require
    #[arg(long, value_name = "OPTION", value_delimiter = ',')]
    without: Vec<String>,
    /// Takes this shell's variables, umask and limits, in place of those that the job had
    #[arg(long)]
    fresh_env: bool,
    #[command(flatten)]
    mode: Mode,
    #[command(flatten)]
    options: JobOptions,
}

impl Resubmit {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let Self { id, words, states, without, fresh_env, mode, options } = self;
        let program = (!words.is_empty()).then(|| submit::command(&words)).transpose()?;
        let mut copy = Resubmission {
            job: id,
            only_states: states,
            revision: Revision { program, options: options.parse()?, without },
            environment: fresh_env.then(xce_system::capture_environment),
        };
        copy.resolve_folder()?;
        let client = global.client()?;
        match mode.dry_run {
            true => submit::print_verdict(&client.dry_resubmit(copy).wait()?, global),
            false => mode.finish(&client, &client.resubmit(copy).wait()?, global),
        }
    }
}
