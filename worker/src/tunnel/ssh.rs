//! Serving one SSH connection on the standard streams, with the host's own OpenSSH.
//!
//! The controller has already made sure that the client is the job's owner, and that this is the
//! job's host. So the server gets a new host key each time, and trusts the key that the client names.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, ensure};
use bstr::ByteSlice;

const SSHD: &str = "/usr/sbin/sshd";
const SSH_KEYGEN: &str = "/usr/bin/ssh-keygen";
/// The empty folder in which an `sshd` that runs as root confines itself.
const PRIVILEGE_SEPARATION_FOLDER: &str = "/run/sshd";
const HOST_KEY: &str = "host_key";
const AUTHORIZED_KEYS: &str = "authorized_keys";

const SETTINGS: &str = "\
AuthenticationMethods publickey
StrictModes no
PidFile none
LogLevel FATAL
PrintLastLog no
PrintMotd no
X11Forwarding yes
AcceptEnv LANG LC_*
Subsystem sftp internal-sftp
";

/// The variables that describe the login, and not the job.
const OF_THE_LOGIN: [&str; 9] =
    ["HOME", "USER", "LOGNAME", "SHELL", "TERM", "PWD", "OLDPWD", "SHLVL", "_"];
/// `sshd` gives up on a session with 1,000 variables.
const MOST_VARIABLES: usize = 900;

pub fn serve(public_key: &[u8], job_folder: &Path, has_image: bool) -> anyhow::Result<ExitCode> {
    ensure!(Path::new(SSHD).exists(), "the job's host has no {SSHD}; use `xcectl shell`");
    if rustix::process::geteuid().is_root() {
        fs::create_dir_all(PRIVILEGE_SEPARATION_FOLDER)?;
    }
    let folder = tempfile::Builder::new().prefix(".ssh").tempdir_in(job_folder)?;
    let (folder, settings_file) = (folder.path(), folder.path().join("sshd_config"));

    // The job's own variables could give OpenSSH the wrong libraries.
    let mut keygen = Command::new(SSH_KEYGEN);
    keygen.env_clear().stdin(Stdio::null()).stdout(Stdio::null());
    keygen.args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(folder.join(HOST_KEY));
    let made = keygen.status().with_context(|| format!("cannot run {SSH_KEYGEN}"))?;
    ensure!(made.success(), "cannot make a host key");
    fs::write(folder.join(AUTHORIZED_KEYS), public_key)?;
    let mut settings = settings(folder);
    if has_image {
        settings.extend(into_image(folder)?);
    }
    fs::write(&settings_file, settings)?;

    let mut server = Command::new(SSHD);
    server.env_clear().args(["-i", "-e", "-f"]).arg(&settings_file);
    server.status().with_context(|| format!("cannot run {SSHD}"))?;
    // The server's status is 255 after an ordinary logout too. Its messages say what has failed.
    Ok(ExitCode::SUCCESS)
}

/// Writes the script that stands in for every command of the client, and returns its setting.
fn into_image(folder: &Path) -> anyhow::Result<Vec<u8>> {
    let xcectl = std::env::current_exe()?.with_file_name("xcectl");
    let script = folder.join("into-image");
    fs::write(&script, include_str!("into-image.sh"))?;
    let words = [Path::new("/bin/sh"), &script, &xcectl].map(|path| path.as_os_str().as_bytes());
    Ok([b"ForceCommand ", &shlex::bytes::try_join(words)?[..], b"\n"].concat())
}

fn settings(folder: &Path) -> Vec<u8> {
    let quoted = |text: &[u8]| [b" \"", text, b"\""].concat();
    let path = |name| folder.join(name).as_os_str().as_bytes().to_vec();
    let mut text = Vec::from(SETTINGS);
    text.extend(b"HostKey");
    text.extend(quoted(&path(HOST_KEY)));
    text.extend(b"\nAuthorizedKeysFile");
    text.extend(quoted(&path(AUTHORIZED_KEYS).replace("%", "%%")));
    text.extend(b"\nSetEnv");
    // XCE's own variables come last, and must not be the ones that are left out.
    for entry in job_variables().iter().rev().take(MOST_VARIABLES) {
        text.extend(quoted(entry));
    }
    text.push(b'\n');
    text
}

/// This process's variables as `NAME=value`, but for those that `sshd`'s settings cannot express.
fn job_variables() -> Vec<Vec<u8>> {
    let mut entries = Vec::new();
    for (name, value) in std::env::vars_os() {
        let entry = [name.as_bytes(), b"=", value.as_bytes()].concat();
        let is_of_the_login = OF_THE_LOGIN.iter().any(|known| name == *known);
        if !is_of_the_login && entry.find_byteset(b"\"\\\n\r").is_none() {
            entries.push(entry);
        }
    }
    entries
}
