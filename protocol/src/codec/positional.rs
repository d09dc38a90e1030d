//! Plain bincode, with no tags, for bytes that are signed or hashed and so can never change: bearer
//! tokens and the workflow cache.

use bincode::config::{Config, standard};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::DecodeError;

/// The bincode configuration that this format and the tagged one share.
pub(super) const fn config() -> impl Config {
    standard()
}

pub fn encode<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    bincode::serde::encode_to_vec(value, config()).expect("every XCE type can be encoded")
}

/// Decodes bytes whose signature or checksum has been verified. A forged length would make bincode
/// abort the process.
pub fn decode_trusted<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    match decode_trusted_start(bytes)? {
        (value, []) => Ok(value),
        (_, rest) => Err(DecodeError::Malformed(format!("{} bytes left over", rest.len()))),
    }
}

/// Like [`decode_trusted`], but returns the bytes that follow the value too.
pub fn decode_trusted_start<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, &[u8]), DecodeError> {
    match bincode::serde::borrow_decode_from_slice(bytes, config()) {
        Ok((value, used)) => Ok((value, &bytes[used..])),
        Err(error) => Err(DecodeError::Malformed(error.to_string())),
    }
}
