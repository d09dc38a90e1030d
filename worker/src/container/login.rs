//! Keeping a job's owner logged in, as far as systemd is concerned, while the job uses Podman.
//!
//! Podman's state is in `/run/user/UID` if the user has first run Podman in a login session. systemd
//! hides that folder's contents at the user's first login, and removes them at the last logout.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::account::privileged;

/// How long a job waits for its session. PAM itself waits two minutes for logind.
const PATIENCE: Duration = Duration::from_secs(150);

/// A login session whose only process reads this socket, and so ends when the socket is closed.
pub struct LoginSession {
    _socket: UnixStream,
}

impl LoginSession {
    /// Opens a session for the user, if the host has logind and that does the user's other jobs no
    /// harm. It needs a worker that runs as root.
    pub fn open(user: &str) -> Option<Self> {
        privileged(|| logout_spares_shared_memory().then(|| Self::start(user).ok())?)
    }

    /// The session's process is systemd's child, so that the shepherd does not take it for the job's.
    fn start(user: &str) -> io::Result<Self> {
        let (mut socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let mut client = command("systemd-run")
            .args(["--quiet", "--collect", "--pipe", "--description=XCE job under Podman"])
            .args(["runuser", "--login", "--shell=/bin/cat", "--", user])
            .stdin(OwnedFd::from(theirs.try_clone()?))
            .stdout(OwnedFd::from(theirs))
            .spawn()?;
        let echoed = socket.write_all(b"\n").and_then(|()| socket.read_exact(&mut [0]));
        client.kill()?;
        client.wait()?;
        match echoed {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
            // A late session is kept too, since its end would remove the folder under the job.
            _ => Ok(Self { _socket: socket }),
        }
    }
}

/// With `RemoveIPC`, the session's end would take the shared memory of all of the user's jobs along.
fn logout_spares_shared_memory() -> bool {
    let mut ask = command("busctl");
    ask.args(["get-property", "org.freedesktop.login1", "/org/freedesktop/login1"]);
    ask.args(["org.freedesktop.login1.Manager", "RemoveIPC"]);
    ask.output().is_ok_and(|answer| answer.stdout.trim_ascii() == b"b false")
}

fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.arg("--system").env_remove("NOTIFY_SOCKET").stderr(Stdio::null());
    command.gid(rustix::process::getgid().as_raw());
    command
}
