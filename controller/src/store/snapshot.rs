//! The snapshot: one file, replaced atomically, that holds the state as of one log entry.
//!
//! The file is [`MAGIC`] and a CRC-32 of the rest. The rest is the format, the cluster's level, the
//! position, the state without its jobs, and then each job by itself, so that no copy of all the
//! jobs is ever held in memory while writing.

use std::io::{self, Cursor, ErrorKind, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use xce_protocol::codec::{self, level::LEVEL};
use xce_system::replace_file;

use super::{FORMAT, Position, check_level, unsealed};
use crate::state::Snapshot;

const MAGIC: &[u8; 8] = b"XCE snap";
const BUFFER_BYTES: usize = 256 << 10;

pub fn path_in(folder: &Path) -> PathBuf {
    folder.join("snapshot")
}

/// Writes a whole snapshot file to `out`, and returns its size.
fn stream(out: &mut (impl Write + Seek), position: Position, state: &Snapshot) -> io::Result<u64> {
    out.write_all(&[&MAGIC[..], &[0; 4]].concat())?;
    let (mut buffer, mut checksum) = (Vec::with_capacity(BUFFER_BYTES), crc32fast::Hasher::new());
    let mut flush = |buffer: &mut Vec<u8>| {
        checksum.update(buffer);
        out.write_all(buffer)?;
        buffer.clear();
        io::Result::Ok(())
    };
    codec::encode_into(&(FORMAT, state.cluster.level(), position, state), &mut buffer);
    for job in state.jobs.by_id().values() {
        if buffer.len() > BUFFER_BYTES / 2 {
            flush(&mut buffer)?;
        }
        codec::encode_into(job, &mut buffer);
    }
    flush(&mut buffer)?;
    let size = out.stream_position()?;
    out.seek(SeekFrom::Start(MAGIC.len() as u64))?;
    out.write_all(&checksum.finalize().to_le_bytes())?;
    Ok(size)
}

pub fn encode(position: Position, state: &Snapshot) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    stream(&mut bytes, position, state).expect("a vector takes any write");
    bytes.into_inner()
}

/// What follows the checksum in a snapshot file, if that checksum is right.
pub fn verified(file: &[u8]) -> anyhow::Result<&[u8]> {
    let rest = file.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk);
    let (checksum, sealed) = rest.context("it is not a snapshot")?;
    let is_whole = *checksum == crc32fast::hash(sealed).to_le_bytes();
    ensure!(is_whole, "it is damaged: its checksum is wrong");
    Ok(sealed)
}

pub fn decode(file: &[u8]) -> anyhow::Result<(Position, Snapshot)> {
    let mut bytes = unsealed(verified(file)?)?;
    check_level(codec::decode_next(&mut bytes)?, LEVEL)?;
    let (position, mut state): (Position, Snapshot) = codec::decode_next(&mut bytes)?;
    let jobs = std::iter::from_fn(|| (!bytes.is_empty()).then(|| codec::decode_next(&mut bytes)));
    state.jobs.load(jobs)?;
    Ok((position, state))
}

/// Replaces the folder's snapshot atomically, and returns the new file's size.
pub fn write(folder: &Path, position: Position, state: &Snapshot) -> anyhow::Result<u64> {
    let (path, mut size) = (path_in(folder), 0);
    let fill = |file: &mut _| {
        size = stream(file, position, state)?;
        Ok(())
    };
    replace_file(&path, 0o600, fill).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(size)
}

/// The bytes of the snapshot file, or `None` if there is no snapshot yet.
pub fn read_file(folder: &Path) -> io::Result<Option<Vec<u8>>> {
    match std::fs::read(path_in(folder)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => read.map(Some),
    }
}

/// Reads the folder's snapshot, or returns an empty state if there is none yet.
pub fn read(folder: &Path) -> anyhow::Result<(Position, Snapshot)> {
    let read = || read_file(folder)?.map_or(Ok(Default::default()), |file| decode(&file));
    read().with_context(|| format!("cannot read {}", path_in(folder).display()))
}
