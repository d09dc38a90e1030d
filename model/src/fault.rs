//! Why a request was refused.

use serde::{Deserialize, Serialize};

use crate::Invalid;

/// A refusal. Its layout is the same in every protocol version.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{text}")]
pub struct Fault {
    pub kind: FaultKind,
    pub text: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum FaultKind {
    /// The request is malformed, or past a limit.
    Invalid,
    /// The sender has no right to make the request.
    Denied,
    NotFound,
    /// The request conflicts with the present state of a job, a queue, a key or a host's name.
    Conflict,
    /// The opcode is unknown, or the two sides have no protocol version in common.
    Unsupported,
    /// Nothing was done, and the same request may succeed shortly. Clients send it again.
    Again,
    /// The worker that has the output is not connected.
    HostAway,
    /// A `--now` job cannot start at once.
    CannotStart,
    Withdrawn,
    /// The controller or the worker failed, such as at reading a file.
    Internal,
    /// The controller's disk is full.
    NoSpace,
}

impl FaultKind {
    pub fn because(self, text: impl ToString) -> Fault {
        Fault { kind: self, text: text.to_string() }
    }
}

impl From<Invalid> for Fault {
    fn from(invalid: Invalid) -> Self {
        Self { kind: FaultKind::Invalid, text: invalid.0 }
    }
}
