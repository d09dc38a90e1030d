//! `xcectl access`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::Subcommand;
use xce_protocol::message::{Access, Role};
use xce_protocol::system::replace_file;
use xce_protocol::units::Span;
use xceclient::json;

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
    /// Prints a bearer token for the REST API, which acts with your rights
    #[command(after_help = examples!("access token", "access token --name ann --expires 90d"))]
    Token {
        /// Makes it this user's, with no more than a user's rights
        #[arg(long)]
        name: Option<String>,
        /// Makes that user an administrator
        #[arg(long)]
        admin: bool,
        /// How long it lasts
        #[arg(long, value_name = "TIME", default_value = "30d")]
        expires: Span,
    },
}

impl AccessCommand {
    pub fn execute(self, global: &Global) -> Outcome {
        let client = global.client()?;
        match self {
            Self::Issue { role, mut name, admin, user, output } => {
                if role == Role::Client && name.is_none() {
                    name = Some(client.greeting().wait()?.name);
                }
                let request = Access::Issue { role, name, admin, user };
                save(&output, || client.issue_access(request).wait())?;
            }
            Self::Token { name, admin, expires } => {
                let (token, claims) = client.issue_token(name, admin, expires.0).wait()?;
                match global.json {
                    true => print::object(&json::token(&token, &claims))?,
                    false => print::line(token.0)?,
                }
            }
        }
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
