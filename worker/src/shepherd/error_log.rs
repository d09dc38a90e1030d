//! Writing XCE's own lines to a job's error stream.

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::time::SystemTime;

use rustix::fs::FileType;

use super::process::appender::Appender;

/// The lines that are kept until the attempt ends, since an attached job's error stream is no file.
#[derive(Default)]
pub struct ErrorLog {
    /// The lines for an attached client, which gets them after the job's own output.
    pub for_client: String,
}

pub fn last_change(file: BorrowedFd) -> Option<SystemTime> {
    File::from(file.try_clone_to_owned().ok()?).metadata().ok()?.modified().ok()
}

/// Appends the line to the stream if that leads to a regular file. Anything else could block, or be
/// a terminal or a pipe whose reader expects only the job's own bytes.
pub fn append_to_file(errors: BorrowedFd, line: &str) {
    let Ok(stat) = rustix::fs::fstat(errors) else { return };
    if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile
        && !Appender::is_behind(errors)
    {
        return;
    }
    let mut last = [b'\n'];
    if stat.st_size > 0
        && let Ok(file) = File::open(format!("/proc/self/fd/{}", errors.as_raw_fd()))
    {
        let _ = file.read_at(&mut last, stat.st_size as u64 - 1);
    }
    let lead = if last == [b'\n'] { "" } else { "\n" };
    // On a full disk the reason is still in the job's record.
    let _ = rustix::io::write(errors, format!("{lead}{line}").as_bytes());
}
