//! `xcectl ssh-config`, and the proxy command through which OpenSSH then reaches a job.

use std::fs;
use std::io::{ErrorKind, IsTerminal};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use bstr::ByteSlice;
use clap::Args;
use rustix::stdio::{stdin, stdout};
use xce_cli::{CommandResult, GlobalOptions, examples, print, status, tunnel};
use xce_model::{JobRef, invalid};
use xce_protocol::message::Session;
use xce_protocol::net::AccessFile;
use xceclient::TaskSpec;

const DOMAIN: &str = ".xce";

#[derive(Args)]
#[command(after_help = examples!("ssh-config --install", "ssh-config"))]
pub struct SshConfig {
    /// Makes ~/.ssh/config include the lines, instead of printing them
    #[arg(long)]
    install: bool,
}

#[derive(Args)]
#[command(after_help = examples!("ssh-proxy --key id_ed25519.pub node7.12.xce"))]
pub struct SshProxy {
    /// The file of the public key that the job's SSH server is to let in
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// ID.xce, or HOST.ID.xce
    name: String,
}

impl SshConfig {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let user = global.client()?.greeting().wait()?.name;
        let access = std::path::absolute(AccessFile::locate(global.access.as_deref())?)?;
        let folder =
            AccessFile::user_path().context("cannot find your home folder")?.with_file_name("ssh");
        let key = own_key(&folder)?;
        let lines = settings(&user, &access, &key)?;
        if self.install {
            install(&folder.join("config"), &lines)?;
            print::note("`ssh ID.xce` now enters your job ID");
        } else {
            print::bytes(lines)?;
            if std::io::stdout().is_terminal() {
                print::note("put these lines at the top of ~/.ssh/config, or pass --install");
            }
        }
        Ok(status::SUCCESS)
    }
}

/// The key opens nothing by itself, as a server accepts it only in a tunnel that its owner has opened.
fn own_key(folder: &Path) -> anyhow::Result<PathBuf> {
    let key = folder.join("id_ed25519");
    if !key.exists() {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let mut keygen = Command::new("ssh-keygen");
        keygen.args(["-q", "-t", "ed25519", "-N", "", "-C", "xce", "-f"]).arg(&key);
        let made = keygen.stdin(Stdio::null()).status().context("cannot run ssh-keygen")?;
        ensure!(made.success(), "ssh-keygen could not make {}", key.display());
    }
    Ok(key)
}

/// A path as OpenSSH's settings take it, where `%` starts a token.
fn setting_text(path: &Path) -> anyhow::Result<String> {
    let text = path.to_str().filter(|text| !text.contains(['"', '\\', '\n']));
    let text =
        text.with_context(|| format!("OpenSSH's settings cannot name {}", path.display()))?;
    Ok(text.replace('%', "%%"))
}

fn settings(user: &str, access: &Path, key: &Path) -> anyhow::Result<String> {
    let word = |path: &Path| anyhow::Ok(shlex::try_quote(&setting_text(path)?)?.into_owned());
    let (xcectl, access) = (word(&xce_system::xcectl_path()?)?, word(access)?);
    let (public_key, key) = (word(&key.with_extension("pub"))?, setting_text(key)?);
    // The tunnel's TLS has already shown which host this is, so its key needs no check.
    Ok(format!(
        "Host *{DOMAIN}
    User \"{user}\"
    ProxyCommand {xcectl} --access {access} ssh-proxy --key {public_key} '%n'
    IdentityFile \"{key}\"
    IdentitiesOnly yes
    StrictHostKeyChecking no
    UserKnownHostsFile /dev/null
    LogLevel ERROR
"
    ))
}

/// The `Include` line goes first, since below a `Host` line it would count only for that host.
fn install(own_file: &Path, lines: &str) -> anyhow::Result<()> {
    fs::write(own_file, lines).with_context(|| format!("cannot write {}", own_file.display()))?;
    let folder = std::env::home_dir().context("cannot find your home folder")?.join(".ssh");
    fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    let path = folder.join("config");
    // The file is often a link into a folder of dotfiles, and must stay one.
    let path = path.canonicalize().unwrap_or(path);
    let old = match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        read => read.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let include = format!("Include \"{}\"", own_file.display());
    if old.lines().all(|line| line.trim_ascii() != include.as_bytes()) {
        xce_system::write_atomically(&path, 0o600, &[include.as_bytes(), b"\n", &old].concat())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

impl SshProxy {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let name = self
            .name
            .strip_suffix(DOMAIN)
            .ok_or_else(|| invalid!("write ID.xce or HOST.ID.xce"))?;
        let (host, id) =
            name.rsplit_once('.').map_or((None, name), |(host, id)| (Some(host.into()), id));
        let (job, client): (JobRef, _) = (id.parse()?, global.client()?);
        let key = fs::read_to_string(&self.key).with_context(|| {
            format!("cannot read {}; run `xcectl ssh-config` again", self.key.display())
        })?;
        super::check_running(&client, job)?;
        let session = client.run_tasks(job, &TaskSpec::session(Session::Ssh(key), host))?;
        // OpenSSH sends HUP as it leaves. The end of the input follows, and ends the session in order.
        signal_hook::flag::register(libc::SIGHUP, Default::default())?;
        tunnel::relay(session, stdin(), stdout())?;
        Ok(status::SUCCESS)
    }
}
