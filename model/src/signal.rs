//! Signals by name and by number.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Invalid, invalid};

/// A Linux signal number. Reads `USR1`, `sigusr1` or `10`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signal(pub u8);

impl Signal {
    pub const KILL: Self = Self(nix::sys::signal::SIGKILL as u8);
    pub const CONT: Self = Self(nix::sys::signal::SIGCONT as u8);

    /// A name such as `SIGUSR1`. The real-time signals have none.
    pub fn name(self) -> Option<&'static str> {
        nix::sys::signal::Signal::try_from(i32::from(self.0)).ok().map(|known| known.as_str())
    }

    pub fn can_be_caught(self) -> bool {
        use nix::sys::signal::{SIGKILL, SIGSTOP};
        self.is_valid() && ![SIGKILL as u8, SIGSTOP as u8].contains(&self.0)
    }

    pub fn is_valid(self) -> bool {
        (1..=64).contains(&self.0)
    }
}

/// The value that a shepherd queues with a signal for all of a job's processes. A process that
/// passes signals on to the job's tasks learns from it that they must not get this one again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Broadcast {
    /// A user has signalled the job, on all of its hosts.
    ToJob = 0x7863_6501,
    /// The signal is the TERM that ends this member, and other members may go on.
    EndOfMember = 0x7863_6502,
}

impl Broadcast {
    pub fn from_value(value: usize) -> Option<Self> {
        [Self::ToJob, Self::EndOfMember].into_iter().find(|&kind| kind as usize == value)
    }
}

impl FromStr for Signal {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let upper = text.trim().to_ascii_uppercase();
        let name = format!("SIG{}", upper.strip_prefix("SIG").unwrap_or(&upper));
        let by_name = name.parse::<nix::sys::signal::Signal>().map(|signal| signal as u8);
        (by_name.ok().or(upper.parse().ok()).map(Self))
            .filter(|signal| signal.is_valid())
            .ok_or_else(|| invalid!("{text:?} is not a signal; write USR1, TERM or a number"))
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.name() {
            Some(name) => f.write_str(name),
            None => write!(f, "signal {}", self.0),
        }
    }
}
