//! `xcectl`, the command that users and administrators drive a cluster with, and
//! [`scheduler`], the other program that is nothing but a client.

mod access;
mod accounts;
mod backup;
mod cluster;
mod commands;
mod control;
mod controllers;
mod doctor;
mod events;
mod gpus;
mod help;
mod hosts;
mod job_options;
mod jobs;
mod login;
mod logs;
mod members;
mod queues;
mod replay;
mod resubmit;
mod results;
mod run;
pub mod scheduler;
mod sessions;
mod shared_resources;
mod show;
mod submit;
mod tasks;
mod top;
mod usage;
mod wait;
mod web;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use xce_cli::print::{self, ClosedPipe, note};
use xce_cli::status;
use xce_model::Invalid;
use xce_model::job::variables;

use crate::commands::{Cli, Command};

/// The command line's definition, from which the man pages and the completions are made.
pub fn command() -> clap::Command {
    <Cli as clap::CommandFactory>::command()
}

pub fn main() -> ExitCode {
    // A malloc arena for the client's thread would cost more than all that the thread allocates.
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` only sets a parameter, and no other thread exists yet.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
    let words = arguments();
    if let Some(status) = xce_slurm::run_if_called(&words) {
        return status.into();
    }
    if let [_, command, program, arguments @ ..] = &words[..]
        && command == variables::ON_OWN_HOST
    {
        let failure = tasks::run_on_own_host(program, arguments);
        return failure.unwrap_or_else(|error| report(&error, status::OWN_FAILURE)).into();
    }
    let cli = match Cli::read(&words) {
        Ok(cli) => cli,
        Err(error) => return print::help_or_usage_error(&error).into(),
    };
    let is_run = matches!(
        cli.command,
        Command::Run(_)
            | Command::Tasks(_)
            | Command::Rsh(_)
            | Command::Shell(_)
            | Command::Alloc(_)
    );
    let failure = if is_run { status::OWN_FAILURE } else { status::FAILURE };
    cli.execute().unwrap_or_else(|error| report(&error, failure)).into()
}

/// The command line. When an MPI launcher runs this program as its remote shell, the line becomes
/// that of `xcectl rsh`.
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
