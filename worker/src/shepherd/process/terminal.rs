//! Pseudo-terminals, for attached jobs and for tasks.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;
use xce_model::job::Terminal;

/// Returns the master side and the slave side.
pub fn open(size: Terminal) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    // Users can use up all terminals, which counts as a shortage to wait out.
    let master = rustix::pty::openpt(flags)
        .map_err(|errno| if errno == Errno::NOSPC { Errno::AGAIN } else { errno })?;
    rustix::pty::unlockpt(&master)?;
    resize(&master, size)?;
    let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    Ok((master, slave))
}

pub fn resize(master: &OwnedFd, size: Terminal) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(rustix::termios::tcsetwinsize(master, size)?)
}
