//! Slurm's commands, as a translation onto the client library. `xcectl` is each of them when it is
//! run under that name. The controller knows nothing of this.

mod columns;
mod fields;
mod file_pattern;
mod flags;
mod job_helper;
mod listing;
mod request;
mod sacct;
pub mod sbatch;
mod scancel;
mod scontrol;
mod sinfo;
mod squeue;
mod srun;
mod step_shape;
mod values;

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use bstr::ByteSlice;
use clap::Args;
use xce_cli::print::{self, ClosedPipe};
use xce_cli::{CommandResult, examples, status};
use xce_model::text::printable;
use xceclient::{Client, Settings};

use crate::job_helper::SlurmVariables;

/// The release that `--version` reports. Programs compare it with the releases in which Slurm
/// gained features.
const SLURM_RELEASE: &str = "22.05.8";

type Program = fn(&[OsString]) -> CommandResult;

const PROGRAMS: [(&str, Program); 7] = [
    ("sacct", sacct::main),
    ("sbatch", sbatch::main),
    ("scancel", scancel::main),
    ("scontrol", scontrol::main),
    ("sinfo", sinfo::main),
    ("squeue", squeue::main),
    ("srun", srun::main),
];

/// Runs the look-alike, or the helper inside a job, that this process was started as. Returns
/// `None` if it is neither.
pub fn run_if_called(words: &[OsString]) -> Option<u8> {
    let (path, arguments) = words.split_first()?;
    let called = Path::new(path).file_name()?;
    let (name, outcome) = match PROGRAMS.iter().find(|(name, _)| *name == called) {
        Some((name, _)) if matches!(arguments, [only] if only == "--version" || only == "-V") => {
            (*name, print::line(format_args!("slurm {SLURM_RELEASE}")).map(|()| status::SUCCESS))
        }
        Some((name, program)) => (*name, program(arguments)),
        None => ("xcectl", run_helper(arguments)?),
    };
    Some(outcome.unwrap_or_else(|error| match error.downcast_ref::<clap::Error>() {
        _ if error.is::<ClosedPipe>() => status::CLOSED_PIPE,
        Some(help) => print::help_or_usage_error(help),
        None => {
            say(name, format_args!("error: {error:#}"));
            status::FAILURE
        }
    }))
}

/// Runs one of the hidden commands that jobs call.
fn run_helper(words: &[OsString]) -> Option<CommandResult> {
    let (first, rest) = words.split_first()?;
    let mut parts = first.as_bytes().splitn_str(2, " ");
    Some(match parts.next()?.to_str().ok()? {
        job_helper::SCRIPT => job_helper::script(parts.next()?, rest),
        job_helper::TASK => SlurmVariables::default().task(rest),
        job_helper::ALLOCATED => {
            SlurmVariables::of_job().and_then(|variables| srun::in_own_job(variables, rest))
        }
        job_helper::SIGNALLER => job_helper::signal_before_limit(rest.first()?),
        _ => return None,
    })
}

fn say(program: &str, text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "{program}: {}", printable(text.to_string()));
}

fn client() -> xceclient::Result<Client> {
    Client::new(Settings::default())
}

/// This program's path. Jobs run the program again on their hosts, to get Slurm's variables.
fn own_path() -> anyhow::Result<PathBuf> {
    xce_system::xcectl_path().context("cannot find this program's own path")
}

#[derive(Args)]
#[command(after_help = examples!("compat /opt/xce/slurm"))]
pub struct Compat {
    /// The folder for sbatch, srun, squeue, sacct, scancel, sinfo and scontrol
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

impl Compat {
    pub fn execute(self) -> CommandResult {
        let (own, folder) = (own_path()?, std::path::absolute(&self.folder)?);
        let links = PROGRAMS.map(|(name, _)| folder.join(name));
        let is_ours =
            |link: &Path| link.read_link().is_ok_and(|to| to.file_name() == own.file_name());
        if let Some(other) =
            links.iter().find(|link| link.symlink_metadata().is_ok() && !is_ours(link))
        {
            anyhow::bail!("{} is another program; name a folder of its own", other.display());
        }
        std::fs::create_dir_all(&folder)
            .with_context(|| format!("cannot make {}", folder.display()))?;
        for link in links {
            let _ = std::fs::remove_file(&link);
            std::os::unix::fs::symlink(&own, &link)
                .with_context(|| format!("cannot make {}", link.display()))?;
        }
        let quoted = shlex::bytes::try_quote(folder.as_os_str().as_bytes())?;
        print::note(format_args!("to use them: export PATH={}:\"$PATH\"", printable(quoted)));
        Ok(status::SUCCESS)
    }
}
