//! `xcectl access`.

use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::Subcommand;
use xce_protocol::message::{Access, Role};
use xce_protocol::system::write_atomically;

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
        let text = client.issue_access(Access::Issue { role, name, admin, user }).wait()?;
        save(&text, &output)?;
        Ok(status::SUCCESS)
    }
}

pub fn save(text: &str, output: &Path) -> anyhow::Result<()> {
    if output == Path::new("-") || output == Path::new("/dev/stdout") {
        return print::bytes(text);
    }
    check_replaceable(output)?;
    write_atomically(output, 0o600, text.as_bytes())
        .with_context(|| format!("cannot write {}", output.display()))
}

/// A new file would take the place of a device or a pipe.
pub fn check_replaceable(path: &Path) -> anyhow::Result<()> {
    let is_special = path.metadata().is_ok_and(|existing| !existing.is_file());
    anyhow::ensure!(!is_special, "{} is not a plain file", path.display());
    Ok(())
}
