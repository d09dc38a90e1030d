//! Appending to an output file that processes on other hosts append to as well.
//!
//! NFS has no atomic append: each host writes at what it takes for the end of the file, over the
//! lines of the others. Taking a lock makes the host ask for the file's size, and releasing the lock
//! sends the bytes. So the job writes to a pipe, and a thread appends whole lines under a lock. The
//! shepherd's own thread must stay free to freeze the job while the file server is away.

use std::fs::{File, TryLockError};
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bstr::ByteSlice;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::OFlags;
use xce_system::NetworkFileSystem;

/// The most bytes that are appended under one lock, which is also the longest line that stays whole.
const BATCH_BYTES: u64 = 1 << 20;
/// How long the start of a line waits for its end.
const LINE_WAIT: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// The lock is polled, since NFS may take many seconds to tell a waiting host that it is free.
const LOCK_PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(100));
/// A lock that is held for longer than a dead host's would last is the job's own, and is ignored.
const LOCK_PATIENCE: Duration = Duration::from_secs(120);

/// Once the handle is dropped, all that was written before is in the file. The thread goes on until
/// the pipe has no writer.
pub struct Appender(Arc<Mutex<Relay>>);

struct Relay {
    /// The pipe is `None` once it has ended, or the file has refused a write.
    source: Option<Arc<PipeReader>>,
    file: File,
    pending: Vec<u8>,
}

impl Appender {
    /// What a job should write to in order to append to a file that other hosts share.
    pub fn for_shared(file: File) -> io::Result<(OwnedFd, Option<Self>)> {
        let is_safe = NetworkFileSystem::of(&file).is_none_or(|found| found.appends_atomically);
        if is_safe || !file.metadata()?.is_file() {
            return Ok((file.into(), None));
        }
        Self::start(file).map(|(pipe, appender)| (pipe, Some(appender)))
    }

    fn start(file: File) -> io::Result<(OwnedFd, Self)> {
        let (reader, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&reader, true)?;
        // A larger pipe takes fewer locks. The user's allowance may be used up.
        let _ = rustix::pipe::fcntl_setpipe_size(&reader, BATCH_BYTES as usize / 4);
        rustix::fs::fcntl_setfl(&writer, OFlags::APPEND)?;
        let relay = Relay { source: Some(Arc::new(reader)), file, pending: Vec::new() };
        let shared = Arc::new(Mutex::new(relay));
        let appender = Self(shared.clone());
        std::thread::Builder::new().spawn(move || relay_until_the_end(&shared))?;
        Ok((writer.into(), appender))
    }

    /// Whether the descriptor is the job's end of an appender. No other pipe is marked for appending.
    pub fn is_behind(end: BorrowedFd) -> bool {
        const PIPEFS_MAGIC: u32 = 0x5049_5045;
        rustix::fs::fstatfs(end).is_ok_and(|found| found.f_type as u32 == PIPEFS_MAGIC)
            && rustix::fs::fcntl_getfl(end).is_ok_and(|flags| flags.contains(OFlags::APPEND))
    }
}

impl Drop for Appender {
    fn drop(&mut self) {
        locked(&self.0).advance(true);
    }
}

fn locked(relay: &Mutex<Relay>) -> MutexGuard<'_, Relay> {
    relay.lock().unwrap_or_else(PoisonError::into_inner)
}

fn relay_until_the_end(shared: &Mutex<Relay>) {
    loop {
        let relay = locked(shared);
        let Some(source) = relay.source.clone() else { return };
        let timeout = (!relay.pending.is_empty()).then_some(&LINE_WAIT);
        drop(relay);
        let ready =
            rustix::event::poll(&mut [PollFd::new(&source.as_fd(), PollFlags::IN)], timeout);
        locked(shared).advance(ready == Ok(0));
    }
}

impl Relay {
    /// Appends the whole lines that have come, or with `takes_all` every byte.
    fn advance(&mut self, takes_all: bool) {
        let Some(source) = self.source.as_deref() else { return };
        let read = source.take(BATCH_BYTES).read_to_end(&mut self.pending);
        let has_ended = read.is_ok_and(|count| (count as u64) < BATCH_BYTES);
        let length = match self.pending.rfind_byte(b'\n') {
            _ if takes_all || has_ended => self.pending.len(),
            Some(last) => last + 1,
            None if self.pending.len() as u64 >= BATCH_BYTES => self.pending.len(),
            None => 0,
        };
        let has_failed = length > 0 && append(&self.file, &self.pending[..length]).is_err();
        self.pending.drain(..length);
        // On a full disk the job's next write fails, as it would on the file itself.
        if has_ended || has_failed {
            self.source = None;
        }
    }
}

fn append(mut file: &File, bytes: &[u8]) -> io::Result<()> {
    let (started, (mut pause, longest)) = (Instant::now(), LOCK_PAUSES);
    // On a mount without locks, an unguarded write is still better than none.
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock))
        && started.elapsed() < LOCK_PATIENCE
    {
        std::thread::sleep(pause);
        pause = longest.min(pause * 2);
    }
    let written = file.write_all(bytes);
    let _ = file.unlock();
    written
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_stay_whole_and_a_drop_leaves_nothing_behind() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let start = || Appender::start(File::options().append(true).open(&file).unwrap()).unwrap();
        let [(slow, of_slow), (quick, of_quick)] = [start(), start()];
        assert!(Appender::is_behind(slow.as_fd()));
        rustix::io::write(&slow, b"one\ntw").unwrap();
        locked(&of_slow.0).advance(false);
        rustix::io::write(&quick, b"other\n").unwrap();
        drop(of_quick);
        rustix::io::write(&slow, b"o").unwrap();
        drop(of_slow);
        assert_eq!(std::fs::read_to_string(&file).unwrap(), "one\nother\ntwo");
    }
}
