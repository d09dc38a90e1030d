//! The snapshot: one file, replaced atomically, that holds the state as of one log entry.
//!
//! It is [`MAGIC`], a CRC-32 of the rest, and the sealed position and state.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, ensure};
use xce_protocol::system::write_atomically;

use super::{Position, seal, unseal};
use crate::state::Stored;

const FILE: &str = "snapshot";
const MAGIC: &[u8; 8] = b"XCE snap";

pub fn encode(position: Position, stored: &Stored) -> Vec<u8> {
    let sealed = seal(&(position, stored));
    [&MAGIC[..], &crc32fast::hash(&sealed).to_le_bytes(), &sealed].concat()
}

pub fn decode(bytes: &[u8]) -> anyhow::Result<(Position, Stored)> {
    let rest = bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk);
    let (checksum, sealed) = rest.context("it is not a snapshot")?;
    ensure!(
        *checksum == crc32fast::hash(sealed).to_le_bytes(),
        "it is damaged: its checksum is wrong"
    );
    unseal(sealed)
}

/// Returns the file's size.
pub fn write(folder: &Path, position: Position, stored: &Stored) -> anyhow::Result<u64> {
    let (path, bytes) = (folder.join(FILE), encode(position, stored));
    write_atomically(&path, 0o600, &bytes)
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(bytes.len() as u64)
}

/// An empty state, if there is no snapshot yet.
pub fn read(folder: &Path) -> anyhow::Result<(Position, Stored)> {
    let path = folder.join(FILE);
    match std::fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Default::default()),
        read => (read.map_err(Into::into).and_then(|bytes| decode(&bytes)))
            .with_context(|| format!("cannot read {}", path.display())),
    }
}
