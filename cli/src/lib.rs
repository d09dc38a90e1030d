//! What `xcectl`'s own commands, its workflows and the Slurm look-alikes share.
//!
//! Results go to stdout and all else to stderr, both through [`print`], which also keeps users'
//! bytes from acting on the terminal.

pub mod allocation;
pub mod attach;
mod columns;
pub mod format;
mod global;
pub mod print;
pub mod progress;
pub mod replies;
pub mod status;
mod stdio;
pub mod table;
pub mod tasks;
pub mod terminal;
pub mod tunnel;

pub use columns::Columns;
pub use global::GlobalOptions;

/// A command's exit status, or why it could not do its work.
pub type CommandResult = anyhow::Result<u8>;

/// The examples at the end of a command's help.
#[macro_export]
macro_rules! examples {
    ($($arguments:literal),* $(,)?) => { concat!("Examples:" $(, "\n  xcectl ", $arguments)*) };
}
