//! Exit statuses.

pub const SUCCESS: u8 = 0;
pub const FAILURE: u8 = 1;
pub const USAGE: u8 = 2;
pub const TIMEOUT: u8 = 124;
/// The failure of `run` or `tasks` itself. Their lower statuses are those of the user's command.
pub const OWN_FAILURE: u8 = 125;
pub const CANNOT_RUN: u8 = 127;
pub const CLOSED_PIPE: u8 = for_signal(libc::SIGPIPE);

/// The status that a shell reports for a process that the signal ended.
pub const fn for_signal(signal: i32) -> u8 {
    128 + signal as u8
}

pub fn of(succeeded: bool) -> u8 {
    if succeeded { SUCCESS } else { FAILURE }
}
