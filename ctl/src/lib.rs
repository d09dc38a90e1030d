//! `xcectl`, the command that users and administrators drive a cluster with, and
//! [`scheduler`], the other program that is nothing but a client.
//!
//! Results go to stdout and all else to stderr, both through [`print`], which also keeps users'
//! bytes from acting on the terminal.

mod access;
mod cli;
mod cluster;
mod control;
mod controllers;
mod doctor;
mod events;
mod flow;
mod hosts;
mod job_options;
mod jobs;
mod login;
mod logs;
mod members;
mod print;
mod queues;
mod replay;
mod results;
mod run;
pub mod scheduler;
mod show;
mod slurm;
mod submit;
mod table;
mod tasks;
mod top;
mod usage;
mod wait;
mod web;
mod words;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use xce_model::Invalid;
use xce_model::job::variables;

use crate::cli::{Cli, Command};
use crate::print::{ClosedPipe, note};

/// For the fuzzers.
#[doc(hidden)]
pub mod parsers {
    pub use crate::slurm::hostlist::{compress, expand};
    pub use crate::slurm::sbatch::read_directives as read_sbatch_directives;
}

/// A command's exit status, or why it could not do its work.
type Outcome = anyhow::Result<u8>;

/// Exit statuses.
mod status {
    pub const SUCCESS: u8 = 0;
    pub const FAILURE: u8 = 1;
    pub const USAGE: u8 = 2;
    pub const TIMEOUT: u8 = 124;
    /// From `run` and `tasks`, whose lower statuses are their commands'.
    pub const OWN_FAILURE: u8 = 125;
    pub const CLOSED_PIPE: u8 = for_signal(libc::SIGPIPE);

    /// As a shell reports a process that the signal ended.
    pub const fn for_signal(signal: i32) -> u8 {
        128 + signal as u8
    }

    pub fn of(succeeded: bool) -> u8 {
        if succeeded { SUCCESS } else { FAILURE }
    }
}

/// For the man pages and the completions.
pub fn command() -> clap::Command {
    <Cli as clap::CommandFactory>::command()
}

pub fn main() -> ExitCode {
    // An arena of its own would cost the client's thread more than all that it allocates.
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a parameter, and no other thread exists yet.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
    let words = arguments();
    if let Some(status) = slurm::run_if_called(&words) {
        return status.into();
    }
    let cli = match Cli::read(&words) {
        Ok(cli) => cli,
        Err(error) => return cli::report(&error).into(),
    };
    let is_run = matches!(cli.command, Command::Run(_) | Command::Tasks(_) | Command::Rsh(_));
    let failure = if is_run { status::OWN_FAILURE } else { status::FAILURE };
    cli.execute().unwrap_or_else(|error| report(&error, failure)).into()
}

/// Under the launchers' name for it, this program is `xcectl rsh`.
fn arguments() -> Vec<OsString> {
    let mut words: Vec<_> = std::env::args_os().collect();
    if words.first().is_some_and(|name| Path::new(name).ends_with(variables::RSH)) {
        words.splice(..1, ["xcectl".into(), "rsh".into()]);
    }
    words
}

fn report(error: &anyhow::Error, failure: u8) -> u8 {
    if error.is::<ClosedPipe>() {
        return status::CLOSED_PIPE;
    }
    note(format_args!("{error:#}"));
    let was_not_sent = matches!(error.downcast_ref(), Some(xceclient::Error::Invalid(_)));
    if was_not_sent || error.is::<Invalid>() { status::USAGE } else { failure }
}
