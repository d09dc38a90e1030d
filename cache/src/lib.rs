//! The results of workflows' steps, stored by content in a folder that the hosts share.
//!
//! `xcectl` reads the cache to leave out the steps that are up to date. A shepherd, acting as the
//! job's owner, takes an [`OutputClaim`] on each step that is left, looks again, stores what the
//! step makes, and leaves a [`Receipt`] for the steps that follow.
//!
//! Nothing is synced, and nothing is trusted: records carry a checksum and copies are hashed as
//! they are restored. So a crash, a race or a careless `rm` costs a rerun and no more.

mod aside;
mod content;
mod dependencies;
mod hasher;
mod inputs;
mod lag;
mod lock;
mod output_claim;
mod receipt;
mod record;
mod restore;
mod store;
#[cfg(test)]
mod tests;
mod tree;
mod trim;

use std::io;
use std::path::Path;

use serde::Serialize;
use xce_model::job::Digest;
use xce_model::text::printable;

pub use content::Content;
pub use dependencies::Dependencies;
pub use hasher::ContentHasher;
pub use lag::{LAG_LIMIT, Sighting, wait_for_view};
pub use lock::PlanningLock;
pub use output_claim::{Commit, OutputClaim};
pub use receipt::Receipt;
pub use record::Record;
pub use store::Store;
pub use tree::link_targets;
pub use trim::{Retention, Trimmed};

/// A failure, whose text says what could not be done to which path.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

pub type Result<T> = std::result::Result<T, Error>;

fn cannot<E: Into<io::Error>>(verb: &str, path: &Path) -> impl FnOnce(E) -> Error {
    move |cause| Error(format!("cannot {verb} {}: {}", shown(path), cause.into()))
}

fn shown(path: &Path) -> String {
    printable(path.as_os_str().as_encoded_bytes())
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

/// The first 64 bits of a digest.
pub fn short(digest: &Digest) -> u64 {
    digest.iter().take(8).fold(0, |number, &byte| number << 8 | u64::from(byte))
}
