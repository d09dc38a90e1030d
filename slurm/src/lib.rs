//! Slurm's commands, as a translation onto the client library. `xcectl` is each of them when it is
//! run under that name.
//!
//! Whatever is accepted means what it means in Slurm, and all else is refused by name. [`options`]
//! has the decision for each option and variable.

mod accounting;
mod columns;
mod compat;
mod environment;
mod flags;
mod ids;
mod listing;
mod options;
mod request;
mod salloc;
pub mod sbatch;
mod scancel;
mod scontrol;
mod sinfo;
mod squeue;
mod srun;
mod values;

use std::ffi::OsString;
use std::path::Path;

use xce_cli::print::{self, ClosedPipe};
use xce_cli::{CommandResult, status};
use xceclient::{Client, Settings};

pub use compat::Compat;

/// The release that `--version` reports. Programs compare it with the releases in which Slurm
/// gained features.
const SLURM_RELEASE: &str = "22.05.8";
/// The status of `srun` and `sbatch --wait` for a job that has run out of memory.
const OUT_OF_MEMORY: u8 = 253;

type Main = fn(&[OsString]) -> CommandResult;

const PROGRAMS: [(&str, Main); 13] = [
    ("sacct", accounting::sacct::main),
    ("sacctmgr", accounting::sacctmgr::main),
    ("salloc", salloc::main),
    ("sbatch", sbatch::main),
    ("scancel", scancel::main),
    ("scontrol", scontrol::main),
    ("seff", accounting::seff::main),
    ("sinfo", sinfo::main),
    ("sprio", accounting::sprio::main),
    ("squeue", squeue::main),
    ("srun", srun::main),
    ("sshare", accounting::sshare::main),
    ("sstat", accounting::sstat::main),
];

/// Runs the look-alike that this process was started as, if it is one.
pub fn run_if_called(words: &[OsString]) -> Option<u8> {
    let (path, arguments) = words.split_first()?;
    let called = Path::new(path).file_name()?;
    let (name, main) = PROGRAMS.iter().find(|(name, _)| *name == called)?;
    print::set_program(name);
    let outcome = match arguments {
        [only] if only == "--version" || only == "-V" => {
            print::line(format_args!("slurm {SLURM_RELEASE}")).map(|()| status::SUCCESS)
        }
        _ => main(arguments),
    };
    Some(outcome.unwrap_or_else(|error| match error.downcast_ref::<clap::Error>() {
        _ if error.is::<ClosedPipe>() => status::CLOSED_PIPE,
        Some(help) => print::help_or_usage_error(help),
        None => {
            print::note(format_args!("error: {error:#}"));
            status::FAILURE
        }
    }))
}

fn warn(text: impl std::fmt::Display) {
    print::note(format_args!("warning: {text}"));
}

fn client() -> xceclient::Result<Client> {
    Client::new(Settings::default())
}

/// A variable of this process, unless it is unset or empty.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
