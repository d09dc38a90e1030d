//! Reading a job's output for a client. Every function here may block.

use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::FallocateFlags;
use xce_model::AttemptId;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::paths::Destination;
use xce_model::limits::CHUNK_BYTES;
use xce_model::text::printable;
use xce_protocol::message::{OutputChunk, OutputCursor, OutputSource, Stream};

use crate::account::Accounts;
use crate::state_folder::StateFolder;

pub const SPOOL_LIFE: Duration = Duration::from_secs(24 * 3600);
/// The part of a spool that a client has read is freed in steps of this size.
const HOLE_BYTES: u64 = 64 << 10;

pub struct Read {
    pub source: OutputSource,
    pub cursor: OutputCursor,
}

/// How far an attempt had come before a read began. A later look could miss the last bytes.
#[derive(Clone, Copy)]
pub struct Progress {
    pub has_ended: bool,
    /// The attempt's own files have yet to be emptied of an earlier job's output.
    pub has_old_output: bool,
}

/// An offset, and the bytes there.
type Chunk = (u64, Vec<u8>);

impl Read {
    /// The streams that are asked for, with their cursors.
    pub fn streams(&self) -> impl Iterator<Item = (usize, &Destination, u64)> {
        let streams = self.source.streams.iter().zip(self.cursor).enumerate();
        streams.filter_map(|(stream, (destination, cursor))| Some((stream, destination, cursor?)))
    }

    /// Reads the next chunk.
    pub fn perform(
        &self,
        Progress { has_ended, has_old_output }: Progress,
        state: &StateFolder,
        accounts: &Accounts,
    ) -> Result<OutputChunk, Fault> {
        let attempt = self.source.attempt;
        let reads = self.streams().map(|(stream, destination, cursor)| {
            let chunk = match destination {
                Destination::File { shared: false, .. } if has_old_output => {
                    Ok((cursor, Vec::new()))
                }
                Destination::File { path, .. } => self.read_file(path, cursor, has_ended, accounts),
                Destination::Client => read_spool(&state.spool(attempt, stream), cursor),
                Destination::Discard | Destination::WithStdout => Ok((cursor, Vec::new())),
            };
            chunk.map(|chunk| (stream, chunk))
        });
        // A flood on one stream must not hide the other stream, and a fault must not hide what can
        // still be read.
        let best = reads.min_by_key(|read| match read {
            Ok((_, (_, bytes))) if bytes.is_empty() => 3,
            Ok((_, (_, bytes))) => u8::from(bytes.len() == CHUNK_BYTES),
            Err(_) => 2,
        });
        let (stream, (offset, bytes)) = best.transpose()?.unwrap_or_default();
        let end = has_ended && bytes.is_empty();
        if end {
            for (stream, ..) in self.streams().filter(|(_, to, _)| **to == Destination::Client) {
                let _ = fs::remove_file(state.spool(attempt, stream));
            }
        }
        let stream = [Stream::Stdout, Stream::Stderr][stream];
        Ok(OutputChunk { attempt: attempt.number, stream, offset, bytes: bytes.into(), end })
    }

    fn read_file(
        &self,
        path: &[u8],
        cursor: u64,
        has_ended: bool,
        accounts: &Accounts,
    ) -> Result<Chunk, Fault> {
        let lookup = accounts.look_up(&self.source.user).map_err(|error| fault(path, &error))?;
        let read = || {
            let file = open_regular(Path::new(OsStr::from_bytes(path)))?;
            let first = match self.source.tail {
                Some(tail) => file.metadata()?.len().saturating_sub(tail.into()),
                None => 0,
            };
            read_chunk(&file, cursor.max(first))
        };
        let chunk = match lookup.map_err(|why| FaultKind::Denied.because(why))? {
            Some(owner) => owner.act(read),
            None => read(),
        };
        match chunk {
            Err(error) if error.kind() == ErrorKind::NotFound && !has_ended => Ok((cursor, vec![])),
            chunk => chunk.map_err(|error| fault(path, &error)),
        }
    }
}

fn open_regular(path: &Path) -> io::Result<File> {
    let regular = |metadata: fs::Metadata| match metadata.is_file() {
        true => Ok(()),
        false => Err(io::Error::new(ErrorKind::InvalidInput, "it is not a regular file")),
    };
    // Merely opening a device or a FIFO has effects, so look first, and again in case it changed.
    regular(path.metadata()?)?;
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = OpenOptions::new().read(true).custom_flags(flags).open(path)?;
    regular(file.metadata()?).map(|()| file)
}

fn read_spool(path: &Path, cursor: u64) -> Result<Chunk, Fault> {
    let read = || {
        let file = OpenOptions::new().read(true).write(true).open(path)?;
        // A client can be ahead of the spool, having read from the shepherd's memory or given up.
        let offset = cursor.min(file.metadata()?.len());
        let bytes = if offset == cursor { read_chunk(&file, cursor)?.1 } else { Vec::new() };
        if offset >= HOLE_BYTES {
            // On a file system without holes, the space is freed when the spool is removed.
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = rustix::fs::fallocate(&file, flags, 0, offset - offset % HOLE_BYTES);
        }
        io::Result::Ok((cursor, bytes))
    };
    match read() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok((cursor, Vec::new())),
        chunk => chunk.map_err(|error| fault(path.as_os_str().as_encoded_bytes(), &error)),
    }
}

fn read_chunk(file: &File, cursor: u64) -> io::Result<Chunk> {
    let length = file.metadata()?.len();
    let offset = if cursor > length { 0 } else { cursor };
    let mut bytes = vec![0; (length - offset).min(CHUNK_BYTES as u64) as usize];
    let read = file.read_at(&mut bytes, offset)?;
    bytes.truncate(read);
    Ok((offset, bytes))
}

fn fault(path: &[u8], error: &io::Error) -> Fault {
    let kind = match error.kind() {
        _ if crate::shortage::is_shortage(error) => FaultKind::Again,
        ErrorKind::NotFound => FaultKind::NotFound,
        ErrorKind::PermissionDenied => FaultKind::Denied,
        ErrorKind::InvalidInput => FaultKind::Invalid,
        _ => FaultKind::Internal,
    };
    kind.because(format!("cannot read {}: {error}", printable(path)))
}

/// Removes the spools that nobody has touched for a day, unless they are `in_use`.
pub fn expire_spools(state: &StateFolder, in_use: &[PathBuf], now: SystemTime) {
    for spool in fs::read_dir(state.spools()).into_iter().flatten().flatten() {
        let age =
            spool.metadata().ok().and_then(|found| now.duration_since(found.modified().ok()?).ok());
        if age > Some(SPOOL_LIFE) && !in_use.contains(&spool.path()) {
            let _ = fs::remove_file(spool.path());
        }
    }
}

pub fn remove_spools_of(state: &StateFolder, attempts: &[AttemptId]) {
    for &attempt in attempts {
        for stream in 0..2 {
            // A stream without output has no spool.
            let _ = fs::remove_file(state.spool(attempt, stream));
        }
    }
}

pub fn remove_spools(state: &StateFolder) {
    for spool in fs::read_dir(state.spools()).into_iter().flatten().flatten() {
        let _ = fs::remove_file(spool.path());
    }
}

#[cfg(test)]
mod tests {
    use xce_model::JobId;

    use super::*;

    const ATTEMPT: AttemptId = AttemptId { job: JobId(1), index: 0, number: 1, member: 0 };

    fn read(
        state: &StateFolder,
        to: &Destination,
        at: u64,
        ended: bool,
    ) -> Result<OutputChunk, Fault> {
        let (user, streams) = (xce_system::user_name(), [to.clone(), to.clone()]);
        let source = OutputSource { attempt: ATTEMPT, user, streams, tail: None };
        Read { source, cursor: [Some(at), None] }.perform(
            Progress { has_ended: ended, has_old_output: false },
            state,
            &Accounts::new(),
        )
    }

    #[test]
    fn a_spool_is_deleted_by_the_read_that_finds_its_end() {
        let root = tempfile::tempdir().unwrap();
        let state = StateFolder::prepare(root.path()).unwrap();
        fs::write(state.spool(ATTEMPT, 0), "hello").unwrap();
        let read = |at, ended| read(&state, &Destination::Client, at, ended).unwrap();
        assert_eq!((read(2, true).bytes, read(2, true).end), ("llo".into(), false));
        assert!(!read(5, false).end);
        assert!(read(5, true).end && !state.spool(ATTEMPT, 0).exists());
        assert_eq!((read(5, true).offset, read(5, true).end), (5, true));
    }

    #[test]
    fn a_file_may_be_missing_only_while_the_job_runs() {
        let root = tempfile::tempdir().unwrap();
        let state = StateFolder::prepare(root.path()).unwrap();
        let path = root.path().join("out");
        let file = |path: &str| Destination::File { path: path.into(), shared: false };
        let out = file(path.to_str().unwrap());
        assert_eq!(read(&state, &out, 0, false).unwrap().bytes, "");
        assert_eq!(read(&state, &out, 0, true).unwrap_err().kind, FaultKind::NotFound);
        assert_eq!(read(&state, &file("/dev/zero"), 0, true).unwrap_err().kind, FaultKind::Invalid);

        fs::write(path, "new").unwrap();
        let shortened = read(&state, &out, 100, false).unwrap();
        assert_eq!((shortened.offset, shortened.bytes), (0, "new".into()));
    }
}
