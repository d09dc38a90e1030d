//! Having the kernel send a signal when a socket has data, or has lost its peer.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use rustix::fs::OFlags;

use crate::processes::Pid;

/// Makes the socket raise this signal, and never block. The signal goes to nobody until the socket
/// has an [owner](set_owner).
pub fn enable(socket: &UnixStream, signal: libc::c_int) -> io::Result<()> {
    const F_SETSIG: libc::c_int = 10;
    control(socket, F_SETSIG, signal)?;
    Ok(rustix::fs::fcntl_setfl(socket, OFlags::ASYNC | OFlags::NONBLOCK)?)
}

/// Directs the signal at a process, or with a negative pid at its group. The kernel remembers the
/// target itself and not its number, so the signal never reaches a later holder of that number.
pub fn set_owner(socket: &UnixStream, pid: Pid) -> io::Result<()> {
    control(socket, libc::F_SETOWN, pid)
}

fn control(socket: &UnixStream, command: libc::c_int, value: libc::c_int) -> io::Result<()> {
    // SAFETY: the descriptor is open, and both commands take an integer.
    match unsafe { libc::fcntl(socket.as_raw_fd(), command, value) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
