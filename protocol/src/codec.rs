//! Values to bytes and back. This is the only module that knows about bincode.

use std::io;

use bincode::config::{Config, Configuration, Limit, LittleEndian, Varint};
use serde::Serialize;
use serde::de::DeserializeOwned;

use xce_model::limits::FRAME_BYTES;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct DecodeError(String);

pub fn encode<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_into(value, &mut bytes);
    bytes
}

pub fn encode_into<T: Serialize + ?Sized>(value: &T, bytes: &mut Vec<u8>) {
    write(value, bytes).expect("every XCE type can be encoded, and a vector takes any write");
}

/// For a value too large to be held twice.
pub fn write<T: Serialize + ?Sized>(value: &T, out: &mut impl io::Write) -> io::Result<()> {
    match bincode::serde::encode_into_std_write(value, out, bincode::config::standard()) {
        Ok(_) => Ok(()),
        Err(bincode::error::EncodeError::Io { inner, .. }) => Err(inner),
        Err(error) => Err(io::Error::other(error)),
    }
}

/// The limit keeps a forged length from exhausting memory. It counts integers at their full
/// width, hence the factor.
const LIMITED: Configuration<LittleEndian, Varint, Limit<{ 8 * FRAME_BYTES }>> =
    bincode::config::standard().with_limit();

/// Decodes a message.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    decode_with(bytes, LIMITED).and_then(whole)
}

/// Decodes the start of a message, to which a later version may have added.
pub fn decode_prefix<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    decode_with(bytes, LIMITED).map(|(value, _)| value)
}

/// Decodes a value of any size. Only for bytes that XCE itself stored.
pub fn decode_trusted<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    decode_with(bytes, bincode::config::standard()).and_then(whole)
}

/// The value, and the number of bytes left over.
fn decode_with<T: DeserializeOwned>(
    bytes: &[u8],
    config: impl Config,
) -> Result<(T, usize), DecodeError> {
    match bincode::serde::borrow_decode_from_slice(bytes, config) {
        Ok((value, used)) => Ok((value, bytes.len() - used)),
        Err(bincode::error::DecodeError::OtherString(text)) => Err(DecodeError(text)),
        Err(error) => Err(DecodeError(error.to_string())),
    }
}

fn whole<T>((value, left_over): (T, usize)) -> Result<T, DecodeError> {
    match left_over {
        0 => Ok(value),
        _ => Err(DecodeError(format!("{left_over} bytes left over"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forged_length_is_an_error_and_not_an_allocation() {
        let nine_bytes = [253, 255, 255, 255, 255, 255, 255, 255, 127];
        assert!(decode::<String>(&nine_bytes).is_err());
        assert!(decode::<bstr::BString>(&nine_bytes).is_err());
        assert!(decode::<Vec<u64>>(&nine_bytes).is_err());
    }

    #[test]
    fn trailing_bytes_are_refused() {
        assert_eq!(decode::<u8>(&[7]), Ok(7));
        assert!(decode::<u8>(&[7, 0]).is_err());
    }
}
