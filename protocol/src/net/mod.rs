//! Getting messages from one process to another: access files, TLS, frames and links.

mod access;
mod frame;
mod link;
pub mod tls;

pub use access::{AccessFile, Candidacy};
pub use frame::{Frame, FrameKind, HEADER_BYTES, Outgoing};
pub use link::{Link, LinkError};
