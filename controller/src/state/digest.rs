//! Short hashes, which stand for environments, settings and requests.

use serde::{Deserialize, Serialize};
use xce_protocol::codec;

/// The first half of a value's SHA-256.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Digest(pub [u8; 16]);

impl Digest {
    pub fn of(value: &impl Serialize) -> Self {
        let hash = ring::digest::digest(&ring::digest::SHA256, &codec::encode(value));
        Self(*hash.as_ref().first_chunk().expect("SHA-256 has 32 bytes"))
    }
}
