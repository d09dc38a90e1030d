//! Using the standard streams from a poll loop, without ever blocking on them.

use std::os::fd::BorrowedFd;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::FileType;
use rustix::io::Errno;
use rustix::pipe::PIPE_BUF;
use rustix::stdio::stdin;
use xce_model::limits::CHUNK_BYTES;
use xce_protocol::message::Stream;

use crate::print;

/// Whether a descriptor can be used without blocking, which includes failing at once.
pub fn is_ready(descriptor: PollFd) -> bool {
    rustix::event::poll(&mut [descriptor], Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

fn descriptor(stream: Stream) -> BorrowedFd<'static> {
    match stream {
        Stream::Stdout => rustix::stdio::stdout(),
        Stream::Stderr => rustix::stdio::stderr(),
    }
}

pub fn room_in(stream: Stream) -> PollFd<'static> {
    PollFd::from_borrowed_fd(descriptor(stream), PollFlags::OUT)
}

/// Writes as much as fits without blocking, and returns how much. The descriptor is shared with
/// other processes and so cannot be made non-blocking, but a pipe that polls as writable takes
/// `PIPE_BUF` bytes at once.
pub fn write_some(stream: Stream, bytes: &[u8]) -> Result<usize> {
    let mut written = 0;
    while written < bytes.len() && is_ready(room_in(stream)) {
        let piece = &bytes[written..bytes.len().min(written + PIPE_BUF)];
        match rustix::io::write(descriptor(stream), piece) {
            Ok(taken) => written += taken,
            Err(Errno::AGAIN | Errno::INTR) => break,
            Err(errno) => return Err(print::write_failure(errno.into())),
        }
    }
    Ok(written)
}

/// Reads what standard input has now, which may be nothing. `None` is the end of the input.
pub fn read_some() -> Result<Option<Vec<u8>>> {
    let mut bytes = Vec::with_capacity(CHUNK_BYTES);
    match rustix::io::read(stdin(), rustix::buffer::spare_capacity(&mut bytes)) {
        Ok(1..) | Err(Errno::AGAIN | Errno::INTR) => Ok(Some(bytes)),
        // `nohup` leaves a descriptor that cannot be read, to say that there is no input.
        Ok(0) | Err(Errno::BADF) => Ok(None),
        // A terminal that has hung up no longer answers as a terminal.
        Err(Errno::IO) if is_device(stdin()) => Ok(None),
        Err(errno) => anyhow::bail!("cannot read standard input: {}", std::io::Error::from(errno)),
    }
}

fn is_device(file: BorrowedFd) -> bool {
    let kind = rustix::fs::fstat(file).map(|stat| FileType::from_raw_mode(stat.st_mode));
    kind == Ok(FileType::CharacterDevice)
}
