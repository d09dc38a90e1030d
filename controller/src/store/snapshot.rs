//! The snapshot: one file, replaced atomically, that holds the state as of one log entry.
//!
//! The file is [`MAGIC`] and a CRC-32 of the rest. The rest is the format, the cluster's level, the
//! position, the state without its jobs, and then the jobs in blocks, each after its length. With
//! blocks, writing needs no copy of all the jobs in memory, and several threads can read them.

use std::fs::File;
use std::io::{self, Cursor, ErrorKind, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use xce_protocol::codec::{self, DecodeError, level::LEVEL};
use xce_system::replace_file;

use super::{FORMAT, Position, check_level, unsealed};
use crate::state::{Interner, Job, Snapshot};

const MAGIC: &[u8; 8] = b"XCE snap";
const BLOCK_BYTES: usize = 128 << 10;
/// The log's syncs may have to wait for the snapshot's, so a large snapshot is synced in parts of this size.
const SYNCED_BYTES: usize = 4 << 20;
const MOST_THREADS: usize = 8;

pub fn path_in(folder: &Path) -> PathBuf {
    folder.join("snapshot")
}

/// Writes a whole snapshot file to `out`, and returns its size.
fn stream(
    out: &mut (impl Write + Seek),
    position: Position,
    state: &Snapshot,
    sync: impl Fn() -> io::Result<()>,
) -> io::Result<u64> {
    out.write_all(&[&MAGIC[..], &[0; 4]].concat())?;
    let mut checksum = crc32fast::Hasher::new();
    let mut unsynced = 0;
    let mut write = |bytes: &[u8]| {
        checksum.update(bytes);
        for part in bytes.chunks(SYNCED_BYTES) {
            out.write_all(part)?;
            unsynced += part.len();
            if unsynced >= SYNCED_BYTES {
                unsynced = 0;
                sync()?;
            }
        }
        io::Result::Ok(())
    };
    write(&codec::encode(&(FORMAT, state.cluster.level(), position, state)))?;
    let (mut jobs, mut block) = (state.jobs.by_id().values().peekable(), Vec::new());
    while let Some(job) = jobs.next() {
        codec::encode_into(job, &mut block);
        if block.len() >= BLOCK_BYTES || jobs.peek().is_none() {
            write(&codec::encode(&block.len()))?;
            write(&block)?;
            block.clear();
        }
    }
    let size = out.stream_position()?;
    out.seek(SeekFrom::Start(MAGIC.len() as u64))?;
    out.write_all(&checksum.finalize().to_le_bytes())?;
    Ok(size)
}

pub fn encode(position: Position, state: &Snapshot) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    stream(&mut bytes, position, state, || Ok(())).expect("a vector takes any write");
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
    let mut blocks = Vec::new();
    while !bytes.is_empty() {
        let length = codec::decode_next(&mut bytes)?;
        blocks.push(bytes.split_off(..length).context("its last block of jobs is cut short")?);
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    let parts = blocks.chunks(blocks.len().div_ceil(threads).max(1));
    std::thread::scope(|scope| {
        for decoder in Vec::from_iter(parts.map(|part| scope.spawn(|| decode_jobs(part)))) {
            let jobs = decoder.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            state.jobs.load(jobs?);
        }
        Ok((position, state))
    })
}

/// Each job is interned as it is read, so that copies of equal options never pile up.
fn decode_jobs(blocks: &[&[u8]]) -> Result<Vec<Arc<Job>>, DecodeError> {
    let (mut jobs, mut interner) = (Vec::new(), Interner::default());
    for mut block in blocks.iter().copied() {
        while !block.is_empty() {
            let mut job = codec::decode_next(&mut block)?;
            interner.intern(&mut job);
            jobs.push(Arc::new(job));
        }
    }
    Ok(jobs)
}

/// Replaces the folder's snapshot atomically, and returns the new file's size.
pub fn write(folder: &Path, position: Position, state: &Snapshot) -> anyhow::Result<u64> {
    let (path, mut size) = (path_in(folder), 0);
    let fill = |file: &mut File| {
        size = stream(&mut &*file, position, state, || file.sync_data())?;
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
