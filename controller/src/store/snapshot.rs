//! The snapshot: one file, replaced atomically, that holds the state as of one log entry.
//!
//! It is [`MAGIC`], a CRC-32 of the rest, and the sealed position and state.

use std::io::{self, BufWriter, Cursor, ErrorKind, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::{Context, ensure};
use xce_protocol::codec;
use xce_system::replace_file;

use super::{Position, unseal};
use crate::state::{FORMAT, Stored};

const FILE: &str = "snapshot";
const MAGIC: &[u8; 8] = b"XCE snap";
const BUFFER_BYTES: usize = 256 << 10;

struct Checksummed<W>(W, crc32fast::Hasher);

impl<W: Write> Write for Checksummed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&taken| self.1.update(&bytes[..taken]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Bit by bit, since the allocator would long keep the room of a whole copy. Returns the size.
fn stream(out: &mut (impl Write + Seek), position: Position, stored: &Stored) -> io::Result<u64> {
    out.write_all(&[&MAGIC[..], &[0; 4]].concat())?;
    let mut body = BufWriter::with_capacity(BUFFER_BYTES, Checksummed(out, Default::default()));
    codec::write(&(FORMAT, position, stored), &mut body)?;
    let Checksummed(out, checksum) = body.into_inner()?;
    let size = out.stream_position()?;
    out.seek(SeekFrom::Start(MAGIC.len() as u64))?;
    out.write_all(&checksum.finalize().to_le_bytes()).map(|()| size)
}

pub fn encode(position: Position, stored: &Stored) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    stream(&mut bytes, position, stored).expect("a vector takes any write");
    bytes.into_inner()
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
    let (path, mut size) = (folder.join(FILE), 0);
    replace_file(&path, 0o600, |file| stream(file, position, stored).map(|all| size = all))
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(size)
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
