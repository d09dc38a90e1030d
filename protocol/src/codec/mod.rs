//! Values to bytes and back, in a format that can grow.
//!
//! Numbers, text, lists and enums are written as bincode's standard configuration writes them. A
//! struct, or a variant with named fields, is a *record*: each field is written as its tag, its
//! length and its value, and the tag 0 ends the record. A field's tag is its position, from 1.
//!
//! A field whose bytes are all zero (0, `false`, `None`, an empty list, an enum's first variant) is
//! left out, and a missing field is read as that zero value. So a new field changes no byte until
//! it is used, and its zero must mean what the releases without it did.
//!
//! `schema.txt` lists every field and variant with the level that added it. See [`level`].

mod decoder;
mod encoder;
pub mod level;
pub mod positional;

use serde::Serialize;
use serde::de::DeserializeOwned;

use decoder::{Decoder, Mode};
use encoder::{Additions, Encoder};
use level::Addition;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("{0}")]
    Malformed(String),
    /// The name of a type, `field` or `variant`, and a tag that only a newer level can have.
    #[error("{0} has no {1} {2} at this program's level")]
    Unknown(&'static str, &'static str, u32),
}

/// bincode writes any number below this limit as one byte. Most numbers are that small, and the encoder and
/// the decoder spare them the call.
const ONE_BYTE_NUMBERS: u8 = 251;

/// The zero values of all types fit in these bytes.
static ZEROS: [u8; 256] = [0; 256];

/// Whether the struct of this name is written as bare values in order, and so can never grow.
///
/// Ids and durations are small and frequent. `Hello` and `Fault` must be readable in every protocol
/// version, and `Claims` are signed. The parts of job options go into the digests behind `--key`,
/// which must be the same in every release.
#[inline]
pub fn is_positional(name: &str) -> bool {
    matches!(
        name,
        "AttemptId" | "JobRef" | "DemandId" | "StepId" | "CredentialId" | "Position" | "Duration"
    ) || matches!(name, "Hello" | "Token" | "Fault" | "Claims")
        || matches!(name, "Array" | "Dependency" | "Function" | "Requirement" | "Terminal")
}

pub fn encode<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(128);
    encode_into(value, &mut bytes);
    bytes
}

pub fn encode_into<T: Serialize + ?Sized>(value: &T, bytes: &mut Vec<u8>) {
    let written = value.serialize(&mut Encoder::new(bytes, Additions::Written));
    written.expect("every XCE type can be encoded");
}

/// Encodes the record that has these fields, each of which is encoded already.
pub fn encode_record_of(fields: &[&[u8]], bytes: &mut Vec<u8>) {
    for (tag, field) in (1u32..).zip(fields) {
        encode_into(&(tag, bstr::BStr::new(field)), bytes);
    }
    bytes.push(0);
}

/// Encodes a value for a reader of an older level. Newer fields are left out, and so is each list
/// element or optional value that holds a newer variant. Fails on a newer variant anywhere else.
pub fn encode_for<T: Serialize + ?Sized>(
    level: u16,
    value: &T,
    bytes: &mut Vec<u8>,
) -> Result<(), Addition> {
    if level >= level::LEVEL {
        encode_into(value, bytes);
        return Ok(());
    }
    let mut encoder = Encoder::new(bytes, Additions::LeftOutAbove(level));
    match value.serialize(&mut encoder) {
        Ok(()) => Ok(()),
        Err(_) => Err(encoder.newest.expect("only a newer variant fails to encode")),
    }
}

/// Encodes a value whole, and returns the newest addition that it uses.
pub fn encode_noting_level<T: Serialize + ?Sized>(
    value: &T,
    bytes: &mut Vec<u8>,
) -> Option<Addition> {
    let mut encoder = Encoder::new(bytes, Additions::Noted);
    value.serialize(&mut encoder).expect("every XCE type can be encoded");
    encoder.newest
}

/// Decodes a statement of fact, such as an answer. Unknown fields are skipped.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    decode_whole(bytes, Mode::Lenient)
}

/// Decodes an instruction or stored state. An unknown field is an error, because skipping it would
/// change the meaning.
pub fn decode_strict<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    decode_whole(bytes, Mode::Strict)
}

/// Decodes strictly from the start of `bytes`, and leaves them at what follows the value.
pub fn decode_next<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<T, DecodeError> {
    decode_start(bytes, Mode::Strict)
}

/// Like [`decode_next`], for records that are the bare values of their level 1 fields.
pub fn decode_next_untagged<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<T, DecodeError> {
    decode_start(bytes, Mode::Untagged)
}

fn decode_start<T: DeserializeOwned>(bytes: &mut &[u8], mode: Mode) -> Result<T, DecodeError> {
    let mut decoder = Decoder { input: bytes, mode };
    let value = T::deserialize(&mut decoder).map_err(|error| *error.0)?;
    *bytes = decoder.input;
    Ok(value)
}

fn decode_whole<T: DeserializeOwned>(mut bytes: &[u8], mode: Mode) -> Result<T, DecodeError> {
    let value = decode_start(&mut bytes, mode)?;
    match bytes.len() {
        0 => Ok(value),
        left_over => Err(DecodeError::Malformed(format!("{left_over} bytes left over"))),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::time::Duration;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde::Deserialize;
    use xce_model::gpu::Gpu;
    use xce_model::host::Offer;
    use xce_model::job::{JobOption, JobSpec};
    use xce_model::units::Size;

    use super::*;

    #[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
    struct Old {
        name: String,
        count: u32,
    }

    #[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
    struct New {
        name: String,
        count: u32,
        parts: Vec<Old>,
        limit: Option<Duration>,
        weights: BTreeMap<String, i64>,
    }

    #[test]
    fn a_record_is_tags_lengths_and_values_without_its_zeros() {
        assert_eq!(
            encode(&Old { name: "ab".into(), count: 300 }),
            [1, 3, 2, b'a', b'b', 2, 3, 251, 44, 1, 0]
        );
        assert_eq!(encode(&Old { name: String::new(), count: 7 }), [2, 1, 7, 0]);
        assert_eq!(encode(&New::default()), [0]);

        let mut joined = Vec::new();
        encode_record_of(&[&encode("ab"), &encode(&300u32)], &mut joined);
        assert_eq!(joined, encode(&Old { name: "ab".into(), count: 300 }));
    }

    #[test]
    fn a_missing_field_is_zero_and_an_unknown_one_is_skipped_only_in_facts() {
        let old = Old { name: "a".into(), count: 1 };
        let unused = New { name: "a".into(), count: 1, ..New::default() };
        assert_eq!(decode_strict(&encode(&old)), Ok(unused.clone()));
        assert_eq!(encode(&unused), encode(&old));

        let used = encode(&New { limit: Some(Duration::ZERO), ..unused });
        assert_eq!(decode(&used), Ok(old));
        let refusal = decode_strict::<Old>(&used).unwrap_err();
        assert_eq!(refusal.to_string(), "Old has no field 4 at this program's level");
    }

    #[test]
    fn an_older_reader_gets_no_newer_field_or_option() {
        let gpu = Gpu { model: "A100".into(), mem: Size(80 << 30), ..Gpu::named("0") };
        let offer = Offer { cpus: 4, gpus: vec![gpu], ..Offer::default() };
        let mut spec = JobSpec::command(["true"]).unwrap();
        spec.options.extend([JobOption::GpusPerNode(2), JobOption::Hold]);

        let mut bytes = Vec::new();
        encode_for(1, &(&offer, &spec), &mut bytes).unwrap();
        let (old_offer, old_spec): (Offer, JobSpec) = decode(&bytes).unwrap();
        assert_eq!(old_offer, Offer { gpus: vec![Gpu::named("0")], ..offer });
        assert_eq!(Vec::from_iter(old_spec.options.iter()), [&JobOption::Hold]);

        let newest = |spec: &JobSpec| encode_noting_level(spec, &mut Vec::new());
        assert_eq!(newest(&spec).map(|it| (it.level, it.name)), Some((2, "GpusPerNode")));
        assert_eq!(newest(&old_spec), None);
        assert!(encode_for(1, &JobOption::GpusPerNode(2), &mut bytes).is_err());
    }

    #[test]
    fn a_forged_length_is_an_error_and_not_an_allocation() {
        let nine_bytes = [253, 255, 255, 255, 255, 255, 255, 255, 127];
        assert!(decode::<String>(&nine_bytes).is_err());
        assert!(decode::<bstr::BString>(&nine_bytes).is_err());
        assert!(decode::<Vec<u64>>(&nine_bytes).is_err());
        assert!(decode::<Old>(&[&[1], &nine_bytes[..]].concat()).is_err());
    }

    #[test]
    fn stray_bytes_and_repeated_tags_are_refused() {
        assert!(decode::<u8>(&[7, 0]).is_err());
        assert!(decode::<Old>(&[2, 2, 7, 7, 0]).is_err());
        assert!(decode::<Old>(&[2, 1, 7, 2, 1, 8, 0]).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn fields_of_any_length_come_back_whole(
            lengths in prop::collection::vec(prop_oneof![0..4usize, 240..260usize, 65_520..65_540usize], 0..4),
            count in any::<u32>(),
            weight in any::<i64>(),
        ) {
            let part = |length| Old { name: "\0".repeat(length), count };
            let parts = lengths.into_iter().map(part).collect();
            let value = New { parts, weights: [(String::new(), weight)].into(), ..New::default() };
            prop_assert_eq!(decode_strict(&encode(&value)), Ok(value));
        }
    }
}
