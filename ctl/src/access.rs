//! `xcectl access`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::{ArgGroup, Args, Subcommand};
use xce_cli::{CommandResult, GlobalOptions, examples, print, status};
use xce_model::identity::{CredentialId, Role};
use xce_model::json;
use xce_model::units::Span;
use xce_model::user_policy::Revocation;
use xce_protocol::message::{Access, Filter};
use xce_protocol::net::AccessFile;
use xce_system::replace_file;
use xceclient::Client;

/// How long a controller on this machine gets to write its new admin.access.
const ADMIN_FILE_WAIT: Duration = Duration::from_secs(3);

/// Makes and revokes credentials, and replaces the cluster's CA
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
        /// Lets a worker vouch for its host's users, for `xcectl login`
        #[arg(long)]
        login: bool,
        /// Ends it after this long [default: it renews itself for as long as it is used]
        #[arg(long, value_name = "TIME")]
        expires: Option<Span>,
        #[command(flatten)]
        destination: AccessFileTarget,
    },
    /// Ends credentials and tokens for good, and closes their connections
    #[command(group = ArgGroup::new("which").required(true), after_help = examples!(
        "access revoke ann.access",
        "access revoke 065d3a1f0c2b10-9f2e41aa",
        "access revoke --user ann",
    ))]
    Revoke {
        /// An access file, or an id from `xcectl events --admin`; with all that it has issued
        #[arg(value_name = "FILE|ID", group = "which")]
        credential: Option<PathBuf>,
        /// All that this user has so far: files, tokens, bound workers' and jobs' own
        #[arg(long, group = "which")]
        user: Option<String>,
        /// All that were issued so far with one of these hosts as their --name, such as n[1-4]
        #[arg(long, group = "which")]
        host: Option<String>,
        /// Spares the access files and logins that it has issued or vouched for
        #[arg(long)]
        keep_issued: bool,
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
    /// Gives the cluster a new CA, to which workers and users move as they connect
    ///
    /// Every administrator's access file and token ends at once, and each controller writes a new
    /// admin.access. The old CA is trusted until `retire-ca`.
    #[command(after_help = examples!("access replace-ca"))]
    ReplaceCa,
    /// Ends all trust in the CA that was replaced
    #[command(after_help = examples!("access retire-ca"))]
    RetireCa {
        /// Goes ahead although some hosts or controllers have not moved to the new CA
        #[arg(long)]
        force: bool,
    },
}

impl AccessCommand {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let client = global.client()?;
        match self {
            Self::Issue { role, mut name, admin, user, login, expires, destination } => {
                if role == Role::Client && name.is_none() {
                    name = Some(client.greeting().wait()?.name);
                }
                let request = Access::Issue {
                    role,
                    name,
                    admin,
                    user,
                    login,
                    life: expires.map(|span| span.0),
                };
                destination.save(|| client.issue_access(request).wait())?;
            }
            Self::Revoke { credential, user, host, keep_issued } => {
                let one = credential.map(|given| id_of(&given)).transpose()?.map(Revocation::One);
                let mut revocations = Vec::from_iter(one.or(user.map(Revocation::User)));
                let hosts = if host.is_some() { client.hosts()? } else { Vec::new() };
                let known = Vec::from_iter(hosts.iter().map(|host| host.name.as_str()));
                if let Some(list) = host {
                    let named = client.conf().wait()?.select_hosts(&[list], &known)?;
                    revocations.extend(named.into_iter().map(Revocation::Host));
                }
                ensure!(!revocations.is_empty(), "name what to revoke");
                for revocation in revocations {
                    let is_known = is_known(&client, &revocation, &known)?;
                    client.revoke(revocation.clone(), keep_issued).wait()?;
                    if !is_known {
                        print::note(
                            "warning: the cluster has no job or host of that name, so check its spelling",
                        );
                    }
                    print::note(format_args!(
                        "{revocation} is revoked; jobs go on until they are cancelled"
                    ));
                }
            }
            Self::ReplaceCa => replace_ca(&client, &AccessFile::locate(global.access.as_deref())?)?,
            Self::RetireCa { force } => {
                client.retire_ca(force).wait()?;
                print::note(
                    "the old CA is retired; take a new backup, since older ones have the old key",
                );
            }
            Self::Token { name, admin, expires } => {
                let (token, claims) = client.issue_token(name, admin, expires.0).wait()?;
                match global.json {
                    true => print::object(&json::IssuedTokenView::new(&token, &claims))?,
                    false => print::line(token.0)?,
                }
            }
        }
        Ok(status::SUCCESS)
    }
}

/// `own` is the caller's access file, which a controller replaces if it is the one in its state folder.
fn replace_ca(client: &Client, own: &Path) -> anyhow::Result<()> {
    let old = AccessFile::read(own)?;
    client.replace_ca().wait()?;
    let is_replaced = || AccessFile::read(own).is_ok_and(|new| new.ca != old.ca);
    let deadline = Instant::now() + ADMIN_FILE_WAIT;
    while !is_replaced() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
    if !is_replaced() {
        print::note(format_args!(
            "{} has ended; each controller has a new admin.access in its state folder",
            own.display()
        ));
    }
    print::note("the cluster has a new CA; the old one is trusted until `xcectl access retire-ca`");
    Ok(())
}

/// Whether the cluster has seen the host or user. It keeps no list of what it has issued, so even a
/// misspelt name can be revoked, and deserves a warning. `hosts` must be sorted.
fn is_known(client: &Client, revocation: &Revocation, hosts: &[&str]) -> xceclient::Result<bool> {
    Ok(match revocation {
        Revocation::One(_) => true,
        Revocation::Host(name) => hosts.binary_search(&name.as_str()).is_ok(),
        Revocation::User(name) => {
            let filter = Filter { user: Some(name.clone()), all: true, ..Filter::default() };
            client.jobs(filter).limit(1).next().transpose()?.is_some()
        }
    })
}

fn id_of(given: &Path) -> anyhow::Result<CredentialId> {
    if let Some(id) = given.to_str().and_then(|text| text.parse().ok()) {
        return Ok(id);
    }
    let credential = AccessFile::read(given)?.credential()?;
    ensure!(
        credential.identity.role != Role::Controller,
        "a controller's file has the CA's key, so revoking it would stop nobody"
    );
    ensure!(credential.identity.role != Role::Job, "all jobs share that file; cancel the job");
    Ok(credential.id)
}

/// Where a new access file goes.
#[derive(Args)]
pub struct AccessFileTarget {
    /// The file to write, or - for stdout
    #[arg(short, long, value_name = "FILE")]
    pub output: PathBuf,
    /// Replaces the file if it exists; the credential in it stays valid
    #[arg(long)]
    pub force: bool,
}

impl AccessFileTarget {
    /// Writes the access file that `issue` returns. `issue` is called only once the file is known
    /// to be writable.
    pub fn save(&self, issue: impl FnOnce() -> xceclient::Result<String>) -> anyhow::Result<()> {
        let Self { output, force } = self;
        if output == Path::new("-") || output == Path::new("/dev/stdout") {
            return print::bytes(issue()?);
        }
        check_replaceable(output)?;
        let is_free = output.metadata().map_or(true, |found| found.len() == 0);
        ensure!(is_free || *force, "{} exists; --force replaces it", output.display());
        let written = replace_file(output, 0o600, |file| {
            file.write_all(issue().map_err(io::Error::other)?.as_bytes())
        });
        written.map_err(|error| match error.downcast::<xceclient::Error>() {
            Ok(refusal) => refusal.into(),
            Err(error) => anyhow::anyhow!("cannot write {}: {error}", output.display()),
        })
    }
}

/// Fails for a device or a pipe, which writing by rename would replace with a plain file.
pub fn check_replaceable(path: &Path) -> anyhow::Result<()> {
    let is_special = path.metadata().is_ok_and(|existing| !existing.is_file());
    ensure!(!is_special, "{} is not a plain file", path.display());
    Ok(())
}
