//! Writing results and messages. Nothing here panics when a stream has been closed.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::sync::OnceLock;

use anyhow::Result;
use xce_model::json::{self, ToJson};
use xce_model::text::printable;

use crate::status;

/// The error for a stdout that nobody reads any more. It ends the program quietly.
#[derive(Debug)]
pub struct ClosedPipe;

impl Display for ClosedPipe {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("the output was closed")
    }
}

impl std::error::Error for ClosedPipe {}

pub fn write_failure(cause: io::Error) -> anyhow::Error {
    match cause.kind() {
        ErrorKind::BrokenPipe => ClosedPipe.into(),
        _ => anyhow::anyhow!("cannot write the output: {cause}"),
    }
}

/// Writes the bytes to stdout unchanged, and flushes them.
pub fn bytes(bytes: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()).map_err(write_failure)
}

pub fn line(text: impl Display) -> Result<()> {
    bytes(printable(text.to_string()) + "\n")
}

pub fn object(value: &impl ToJson) -> Result<()> {
    bytes(json::pretty(value) + "\n")
}

static PROGRAM: OnceLock<&str> = OnceLock::new();

/// Sets the name that messages start with, for a program that was called by another than `xcectl`.
pub fn set_program(name: &'static str) {
    PROGRAM.get_or_init(|| name);
}

pub fn program() -> &'static str {
    PROGRAM.get().unwrap_or(&"xcectl")
}

/// Writes a message to stderr. The message may go on in indented lines. Any other line end is shown
/// as an escape, so that a job's name cannot pose as a message.
pub fn note(text: impl Display) {
    let lines: Vec<_> = text.to_string().split("\n    ").map(printable).collect();
    let _ = io::stderr().write_all(format!("{}: {}\n", program(), lines.join("\n    ")).as_bytes());
}

/// Prints help, the version or a usage error, and returns the exit status.
pub fn help_or_usage_error(error: &clap::Error) -> u8 {
    if !error.use_stderr() {
        return error.print().map_or(status::CLOSED_PIPE, |()| status::SUCCESS);
    }
    // A usage error quotes the arguments, which may hold terminal escapes.
    let lines: Vec<_> = error.to_string().lines().map(printable).collect();
    let _ = writeln!(std::io::stderr(), "{}", lines.join("\n"));
    status::USAGE
}

/// One JSON array, with an object on each line, written as its pages arrive.
#[derive(Default)]
pub struct JsonArray {
    has_begun: bool,
}

impl JsonArray {
    pub fn extend(&mut self, rows: &[impl ToJson]) -> Result<()> {
        let mut text = String::new();
        for row in rows {
            text += if std::mem::replace(&mut self.has_begun, true) { ",\n" } else { "[\n" };
            text += &json::compact(row);
        }
        bytes(text)
    }

    pub fn finish(self) -> Result<()> {
        bytes(if self.has_begun { "\n]\n" } else { "[]\n" })
    }
}

pub fn array(rows: &[impl ToJson]) -> Result<()> {
    let mut array = JsonArray::default();
    array.extend(rows)?;
    array.finish()
}
