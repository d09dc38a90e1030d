//! `xcectl access`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::Subcommand;
use xce_protocol::message::{Access, Role};
use xce_protocol::system::replace_file;

use crate::cli::{Global, examples};
use crate::{Outcome, print, status};

/// Makes credentials
#[derive(Subcommand)]
#[command(after_help = examples!("access issue --role worker -o worker.access"))]
pub enum AccessCommand {
    /// Writes a new access file, which only its owner can read
    #[command(after_help = examples!(
        "access issue --role worker -o worker.access",
        "access issue --role client --name ann -o ann.access",
    ))]
    Issue {
        /// client, worker, scheduler, apiserver or controller
        #[arg(long)]
        role: Role,
        /// A client's Unix user [default: you], or the one host that a worker may be [default: any]
        #[arg(long)]
        name: Option<String>,
        /// Makes the client an administrator
        #[arg(long)]
        admin: bool,
        /// Binds a worker to this user's jobs
        #[arg(long)]
        user: Option<String>,
        /// The file to write, or - for stdout
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
    },
}

impl AccessCommand {
    pub fn execute(self, global: &Global) -> Outcome {
        let Self::Issue { role, mut name, admin, user, output } = self;
        let client = global.client()?;
        if role == Role::Client && name.is_none() {
            name = Some(client.greeting().wait()?.name);
        }
        save(&output, || client.issue_access(Access::Issue { role, name, admin, user }).wait())?;
        Ok(status::SUCCESS)
    }
}

/// `issue` is called only once the file is known to be writable.
pub fn save(
    output: &Path,
    issue: impl FnOnce() -> xceclient::Result<String>,
) -> anyhow::Result<()> {
    if output == Path::new("-") || output == Path::new("/dev/stdout") {
        return print::bytes(issue()?);
    }
    check_replaceable(output)?;
    let written = replace_file(output, 0o600, |file| {
        file.write_all(issue().map_err(io::Error::other)?.as_bytes())
    });
    written.map_err(|error| match error.downcast::<xceclient::Error>() {
        Ok(refusal) => refusal.into(),
        Err(error) => anyhow::anyhow!("cannot write {}: {error}", output.display()),
    })
}

/// A new file would take the place of a device or a pipe.
pub fn check_replaceable(path: &Path) -> anyhow::Result<()> {
    let is_special = path.metadata().is_ok_and(|existing| !existing.is_file());
    anyhow::ensure!(!is_special, "{} is not a plain file", path.display());
    Ok(())
}
