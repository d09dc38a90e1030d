//! Getting messages from one process to another: access files, TLS, frames, links and the dialler.

mod access;
mod blocking;
mod credential;
mod dialler;
mod frame;
mod link;
pub mod tls;

pub use access::{AccessFile, Amendment, Candidacy};
pub use blocking::{BlockingLink, ask};
pub use credential::{Credential, Identity, Validity};
pub use dialler::{AccessUpdate, Backoff, Dialler};
pub use frame::{Frame, FrameKind, HEADER_BYTES, Outgoing, version_mismatch};
pub use link::{Link, LinkError};
