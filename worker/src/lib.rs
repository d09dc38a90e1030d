//! `xce-worker`: offers a host to the controller, and runs what it is sent.
//!
//! One program plays two parts. The [`daemon`] is an event loop around the table of [`attempts`],
//! which holds all of its bookkeeping and does no I/O. Each busy slot has a [`shepherd`], a small
//! process that runs one attempt at a time and outlives the daemon. The two talk over a
//! [`channel`], and what must survive the daemon's death is in the [`journal`].

#[cfg(test)]
#[macro_use]
extern crate xce_test_runner;

mod account;
pub mod attempts;
mod cgroup;
mod channel;
mod config;
mod container;
mod daemon;
mod device_masks;
mod gpu;
mod journal;
pub mod lease;
mod login;
mod pmix;
mod predecessors;
mod processes;
mod runtime_folder;
mod shepherd;
mod shepherd_id;
mod shortage;
mod site_script;
mod state_folder;
mod sweep;
mod topology;
mod tunnel;
mod worker_tag;

use std::io;
use std::process::ExitCode;

/// The parsers of outside input, exported for the fuzzers.
#[doc(hidden)]
pub mod parsers {
    pub use crate::shepherd::steps::pmi::{Pmi, Response};
}

const USAGE_ERROR: u8 = 2;

/// The command line's definition, for the man page and the completions.
pub fn command() -> clap::Command {
    <config::Flags as clap::CommandFactory>::command()
}

pub fn main() -> ExitCode {
    // The unit tests' executable starts here too, and the tests run it again as their shepherds.
    #[cfg(test)]
    if !shepherd::is_requested() && !xce_function::is_requested() {
        return xce_test_runner::main();
    }
    if shepherd::is_requested() {
        return shepherd::main();
    }
    if xce_function::is_requested() {
        return xce_function::main();
    }
    if pmix::is_requested() {
        return pmix::main();
    }
    if tunnel::is_requested() {
        return tunnel::main();
    }
    if gpu::offload::is_requested() {
        return gpu::offload::main();
    }
    let config = match config::Config::from_command_line() {
        Ok(config) => config,
        Err(invalid) => {
            eprintln!("xce-worker: {invalid}");
            return ExitCode::from(USAGE_ERROR);
        }
    };
    let log = tracing_subscriber::fmt().with_writer(io::stderr).with_target(false);
    log.log_internal_errors(false).init();
    match daemon::run(config) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xce-worker: {error:#}");
            ExitCode::FAILURE
        }
    }
}
