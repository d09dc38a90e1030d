//! The job's end of `xcectl forward` and of `ssh ID.xce`.
//!
//! This process is the one task of a session, so it runs as the job's owner and inside the job's
//! limits. Its standard input and output carry one connection, and the host opens no port for it.
//! It runs outside the job's image, whose containers share the host's network.

mod port;
mod ssh;

use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::ExitCode;

use xce_protocol::message::Session;

use crate::shepherd::process::prepared_job::c_string;

/// The `argv[0]` that selects this mode, and the process's name in `ps`.
const NAME: &str = "xce-tunnel";
const PORT: &str = "port";
const SSH: &str = "ssh";
const SSH_INTO_IMAGE: &str = "ssh-into-image";

pub fn is_requested() -> bool {
    std::env::args_os().next().is_some_and(|name| name == NAME)
}

/// The command line of the process that serves the session, unless the session runs a command.
/// `folder` is one that only the job's owner can read, and that goes with the job.
pub fn command_line(session: &Session, folder: &Path, has_image: bool) -> Option<Vec<CString>> {
    match session {
        Session::Command => None,
        Session::Port(port) => Some([NAME, PORT, &port.to_string()].map(c_string).into()),
        Session::Ssh(key) => {
            let words =
                [NAME, if has_image { SSH_INTO_IMAGE } else { SSH }, key].map(c_string).into_iter();
            Some(words.chain([c_string(folder.as_os_str().as_bytes())]).collect())
        }
    }
}

pub fn main() -> ExitCode {
    serve(&Vec::from_iter(std::env::args_os().skip(1))).unwrap_or_else(|error| {
        eprintln!("{error:#}");
        ExitCode::FAILURE
    })
}

fn serve(arguments: &[OsString]) -> anyhow::Result<ExitCode> {
    match arguments {
        [kind, port] if kind == PORT => port::serve(port.to_string_lossy().parse()?),
        [kind, key, folder] if kind == SSH || kind == SSH_INTO_IMAGE => {
            ssh::serve(key.as_bytes(), Path::new(folder), kind == SSH_INTO_IMAGE)
        }
        _ => anyhow::bail!("{NAME} is started only by a shepherd"),
    }
}
