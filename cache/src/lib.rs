//! The results of workflows' steps, stored by content in a folder that the hosts share.
//!
//! `xcectl` reads it to leave out the steps that are up to date. A shepherd, acting as the job's
//! owner, takes an [`OutputClaim`] on each step that is left, looks again, and stores what the step makes.
//!
//! Nothing is synced, and nothing is trusted: records carry a checksum and copies are hashed as
//! they are restored. So a crash, a race or a careless `rm` costs a rerun and no more.

mod content;
mod foreign_files;
mod hasher;
mod output_claim;
mod store;
#[cfg(test)]
mod tests;
mod trim;

use std::io;
use std::path::Path;

use serde::Serialize;
use xce_model::job::Digest;
use xce_model::text::printable;

pub use content::Content;
pub use hasher::ContentHasher;
pub use output_claim::OutputClaim;
pub use store::{Record, Store, key};
pub use trim::{Retention, Trimmed};

/// A failure, whose text says what could not be done to which path.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

pub type Result<T> = std::result::Result<T, Error>;

fn cannot<E: Into<io::Error>>(verb: &str, path: &Path) -> impl FnOnce(E) -> Error {
    move |cause| {
        Error(format!(
            "cannot {verb} {}: {}",
            printable(path.as_os_str().as_encoded_bytes()),
            cause.into()
        ))
    }
}

/// Hashes a value's encoding. Every list and string is encoded with its length, so no two values
/// run together.
pub fn digest_of(value: &impl Serialize) -> Digest {
    blake3::hash(&xce_protocol::codec::positional::encode(value)).into()
}

fn hex(digest: &Digest) -> String {
    blake3::Hash::from_bytes(*digest).to_hex().to_string()
}

fn from_hex(text: impl AsRef<[u8]>) -> Option<Digest> {
    blake3::Hash::from_hex(text).ok().map(Into::into)
}
