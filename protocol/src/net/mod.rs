//! Getting messages from one process to another: access files, TLS, frames and links.

mod access;
mod credential;
mod frame;
mod line;
mod link;
pub mod tls;

pub use access::{AccessFile, Amendment, Candidacy};
pub use credential::{Credential, Identity, Validity};
pub use frame::{Frame, FrameKind, HEADER_BYTES, Outgoing, version_mismatch};
pub use line::ask;
pub use link::{Link, LinkError};
