//! Why a request came to nothing.

use xce_model::Invalid;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::Controlled;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The failure of a request. Its text may quote users' bytes, so show it through
/// [`xce_model::text::printable`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The request is wrong in itself, and was not sent.
    #[error(transparent)]
    Invalid(#[from] Invalid),
    /// The access file is missing or damaged, or is not for this cluster.
    #[error("{0}")]
    Access(String),
    /// No controller answered within the connect timeout.
    #[error("{0}")]
    Unreachable(String),
    /// The connection was lost after a change had been sent, and did not come back.
    #[error("the request was sent but not answered, so it may or may not have been done: {0}")]
    OutcomeUnknown(Box<Error>),
    /// A verb on many jobs failed after the controller had answered for the first of them.
    #[error(
        "only the first {jobs} jobs were answered for, with {} refusals among them: {cause}",
        answer.refused.len()
    )]
    Partial { jobs: usize, answer: Controlled, cause: Box<Error> },
    #[error(transparent)]
    Refused(#[from] Fault),
    /// The controller's answer makes no sense to this release.
    #[error("cannot understand the controller: {0}")]
    Protocol(String),
    /// This process lacks something, such as a thread or a descriptor.
    #[error("{0}")]
    System(String),
}

impl Error {
    /// Whether the controller refused the request in this way.
    pub fn is(&self, kind: FaultKind) -> bool {
        matches!(self, Self::Refused(fault) if fault.kind == kind)
    }

    pub(crate) fn unfitting_answer() -> Self {
        Self::Protocol("its answer does not fit the request".into())
    }

    pub(crate) fn system(action: &str, cause: impl Into<std::io::Error>) -> Self {
        Self::System(format!("cannot {action}: {}", cause.into()))
    }
}
