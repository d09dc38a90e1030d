//! The id of a shepherd.

use std::fmt;

use serde::{Deserialize, Serialize};
use xce_model::AttemptId;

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
