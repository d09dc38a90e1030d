//! What a shepherd is recognised by: its name, its first argument and its id.

use std::fmt;

use serde::{Deserialize, Serialize};
use xce_model::AttemptId;

/// The `argv[0]` that makes the worker's program a shepherd, and the process's name in `ps`.
pub const NAME: &str = "xce-shepherd";
/// The first argument of a shepherd that runs jobs. The arguments after it are only a label for
/// later workers to read, so their order must never change.
pub const LABEL_FLAG: &str = "--worker";

/// A random id, which names a shepherd's socket and starts the name of every file that it makes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ShepherdId(pub u64);

impl ShepherdId {
    pub fn random() -> Self {
        // The id is kept short, to leave a job room for socket paths in its TMPDIR.
        Self(xce_system::random_id() as u64 >> 16)
    }

    pub fn parse(text: &str) -> Option<Self> {
        u64::from_str_radix(text, 16).ok().map(Self)
    }

    /// The value of `XCE_MARKER` in an attempt's processes.
    pub fn marker(self, attempt: AttemptId) -> String {
        format!("{self}.{attempt}")
    }
}

impl fmt::Display for ShepherdId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:012x}", self.0)
    }
}
