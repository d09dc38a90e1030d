//! The terminal that this process was started from.

use std::time::Duration;

use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, OptionalActions, Termios};
use xce_model::job::Terminal;

/// How often a background process checks whether it has been brought to the foreground, since no
/// signal tells it.
pub const BACKGROUND_PAUSE: Duration = Duration::from_millis(250);

pub fn size() -> Terminal {
    let sizes = [stdin(), stdout(), stderr()].map(termios::tcgetwinsize);
    match sizes.into_iter().flatten().find(|size| size.ws_row > 0 && size.ws_col > 0) {
        Some(size) => Terminal { rows: size.ws_row, columns: size.ws_col },
        None => Terminal { rows: 24, columns: 80 },
    }
}

/// The terminal's size, if a person both types and reads there.
pub fn size_if_interactive() -> Option<Terminal> {
    (termios::isatty(stdin()) && termios::isatty(stdout())).then(size)
}

/// Whether reading standard input would stop this process with SIGTTIN.
pub fn is_in_background() -> bool {
    xce_system::is_in_foreground(stdin()) == Some(false)
}

/// Keeps the terminal in raw mode until it is dropped. Every key then arrives as bytes, even
/// Ctrl-C.
pub struct RawMode(Termios);

impl RawMode {
    pub fn enter() -> Option<Self> {
        let normal = termios::tcgetattr(stdin()).ok().filter(|_| !is_in_background())?;
        let mut raw = normal.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw).ok()?;
        Some(Self(normal))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // Restoring the mode fails only if the terminal has gone.
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

/// Whether this process was started with the signal ignored, as `nohup` does with SIGHUP.
pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    }
}
