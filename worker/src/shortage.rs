//! Telling a passing shortage from a lasting error.

use std::io;

use rustix::io::Errno;

/// Whether the system is short of descriptors, processes or memory, so that waiting may help.
pub fn is_shortage(error: &io::Error) -> bool {
    let errno = Errno::from_io_error(error);
    matches!(errno, Some(Errno::MFILE | Errno::NFILE | Errno::AGAIN | Errno::NOMEM))
}
