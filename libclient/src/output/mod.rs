//! Reading a job's output, across its attempts.

mod read_ahead;

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use bstr::BString;
use nix::unistd::User;
use rustix::fs::{Mode, OFlags};
use xce_model::fault::FaultKind;
use xce_model::host::{HostInfo, HostState};
use xce_model::job::paths::{Destination, ElementPaths};
use xce_model::job::{JobDetail, JobInfo, MemberInfo};
use xce_model::limits::CHUNK_BYTES;
use xce_model::{JobRef, invalid};
use xce_protocol::message::{OutputChunk, ReadOutput, Reply, Request, Stream};
use xce_system::user_name;

pub use read_ahead::ReadAhead;

use crate::pending_answer::expecting;
use crate::{Client, Pending, Result};

/// How long to leave a worker that is not connected before asking for it again.
pub const HOST_AWAY_PAUSE: Duration = Duration::from_millis(250);

/// How many other hosts are asked for the file of a host that has left.
const STAND_INS: usize = 4;

/// How far a job's output has been read. It does no I/O.
#[derive(Debug, Clone)]
pub struct OutputPosition {
    next: ReadOutput,
    /// Whether the output is a spool. Each attempt has a spool of its own, whereas all attempts
    /// append to one file.
    is_spool: bool,
}

/// What an answer to [`Client::read_output`] comes to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum OutputProgress {
    Bytes(Stream, BString),
    /// Nothing yet; ask again.
    More,
    End,
}

impl OutputPosition {
    /// The start of a stream that goes to a file. With `follow` it ends only with the job.
    pub fn in_file(job: JobRef, stream: Stream, follow: bool) -> Self {
        let mut cursor = [None; 2];
        cursor[stream as usize] = Some(0);
        Self {
            next: ReadOutput {
                job,
                attempt: None,
                member: None,
                cursor,
                wait: follow,
                through: None,
                tail: None,
            },
            is_spool: false,
        }
    }

    /// The start of an attached job's output. `streams` says, by [`Stream`], which are spooled.
    pub fn in_spool(job: JobRef, streams: [bool; 2]) -> Self {
        let cursor = streams.map(|is_spooled| is_spooled.then_some(0));
        Self {
            next: ReadOutput {
                job,
                attempt: Some(1),
                member: None,
                cursor,
                wait: true,
                through: None,
                tail: None,
            },
            is_spool: true,
        }
    }

    pub fn advance(&mut self, answer: Option<OutputChunk>) -> OutputProgress {
        let Some(output) = answer else { return OutputProgress::End };
        self.next.attempt = Some(output.attempt);
        if !output.bytes.is_empty() {
            let end = output.offset.saturating_add(output.bytes.len() as u64);
            self.next.cursor[output.stream as usize] = Some(end);
            return OutputProgress::Bytes(output.stream, output.bytes);
        }
        if !self.next.wait {
            return OutputProgress::End;
        }
        if output.end && self.next.member.is_some() {
            return OutputProgress::End;
        }
        if output.end {
            self.skip_to(output.attempt.saturating_add(1));
        }
        OutputProgress::More
    }

    /// The same stream, from another byte on.
    pub fn at(&self, offset: u64, follow: bool) -> Self {
        let cursor = self.next.cursor.map(|own| own.and(Some(offset)));
        Self { next: ReadOutput { cursor, wait: follow, ..self.next.clone() }, ..*self }
    }

    /// Moves on to an attempt, if that is a later one, and says whether it was.
    pub fn skip_to(&mut self, attempt: u32) -> bool {
        let is_later = self.next.attempt.is_some_and(|current| current < attempt);
        if is_later {
            self.next.attempt = Some(attempt);
            if self.is_spool {
                self.next.cursor = self.next.cursor.map(|offset| offset.and(Some(0)));
            }
        }
        is_later
    }
}

impl Client {
    /// Asks for the next chunk. Hand the answer to [`OutputPosition::advance`].
    pub fn read_output(&self, position: &OutputPosition) -> Pending<Option<OutputChunk>> {
        self.request(
            Request::Output(position.next.clone()),
            expecting!(Reply::Output(read) => read),
        )
    }

    /// One stream of a job or an element, from its start. Standard error that is merged into
    /// standard output gives the two together.
    pub fn log(&self, job: &JobDetail, stream: Stream, follow: bool) -> Result<JobLog> {
        let id = job.info.reference();
        if job.info.counts.is_some() {
            return Err(invalid!("job {id} is an array; name an element, as {id}_INDEX").into());
        }
        let denied = || FaultKind::Denied.because(format!("job {id} belongs to {}", job.info.user));
        let destinations = job.output.as_ref().ok_or_else(denied)?;
        let stream = match destinations[stream as usize] {
            Destination::WithStdout => Stream::Stdout,
            _ => stream,
        };
        let not_kept = |why| FaultKind::NotFound.because(format!("job {id} {why}"));
        let path = match &destinations[stream as usize] {
            Destination::File { path, .. } => path.clone(),
            Destination::Client => {
                Err(not_kept("sends its output to `xcectl run`, not to a file"))?
            }
            _ => Err(not_kept("was told to discard that output"))?,
        };
        let position = OutputPosition::in_file(id, stream, follow);
        Ok(JobLog {
            client: self.clone(),
            position,
            ahead: ReadAhead::default(),
            stream,
            path,
            host: None,
            local: None,
        })
    }
}

/// Where a log has been found.
pub enum LogSource {
    Worker(OutputPosition),
    File(File),
}

/// A job's output file, read through its worker or, once that has left, from where it lies.
pub struct JobLog {
    client: Client,
    position: OutputPosition,
    ahead: ReadAhead,
    stream: Stream,
    path: BString,
    /// Where the file is, if not on the host of the latest attempt.
    host: Option<String>,
    local: Option<File>,
}

impl JobLog {
    /// Switches to the log of one member of an elastic job's latest attempt, which ends with that
    /// member.
    pub fn of_member(mut self, job: &JobDetail, member: &MemberInfo) -> Self {
        (self.position.next.attempt, self.position.next.member) =
            (Some(job.info.attempt), Some(member.id));
        if let Some(Destination::File { path, .. }) =
            member_output(job, member).map(|it| it[self.stream as usize].clone())
        {
            self.path = path;
        }
        self.host = Some(member.host.clone());
        self
    }

    /// Skips what lies further than this many bytes before the log's end.
    pub fn tail(mut self, bytes: u32) -> Self {
        self.position.next.tail = Some(bytes);
        self
    }

    /// The log's position, for a caller that must not block.
    pub fn position(&self) -> &OutputPosition {
        &self.position
    }

    /// Looks for the file of a job whose worker is not connected: on this machine, and then on a
    /// few other hosts, which may share its file system. The call blocks.
    pub fn find_elsewhere(&self, job: &JobDetail) -> Result<LogSource> {
        let JobInfo { user, queue, .. } = &job.info;
        let cause = match open_plain_file(&self.path, user) {
            Ok(file) => return Ok(LogSource::File(file)),
            Err(cause) if *user == user_name() => cause.to_string(),
            // The cause could tell the owner about files that only this process may see.
            Err(_) => format!("this machine has no such plain file that belongs to {user}"),
        };
        let conf = self.client.conf().wait()?;
        let may_stand_in = |host: &HostInfo| {
            !matches!(host.state, HostState::Gone | HostState::Unavail)
                && conf.queue_uses(queue, &host.name)
                && host.offer.only_user.as_ref().is_none_or(|only| only == user)
        };
        for host in self.client.hosts()?.into_iter().filter(may_stand_in).take(STAND_INS) {
            let next =
                ReadOutput { through: Some(host.name), wait: false, ..self.position.next.clone() };
            let position = OutputPosition { next, ..self.position };
            if self.client.read_output(&position).wait().is_ok() {
                return Ok(LogSource::Worker(position));
            }
        }
        let host = self.host.as_ref().or(job.attempts.last().map(|attempt| &attempt.host));
        Err(FaultKind::HostAway
            .because(format!(
                "the output is in {} on {}, whose worker is not connected, and it cannot be read from \
                 here or on another host: {cause}",
                self.path,
                host.map_or("its host", String::as_str)
            ))
            .into())
    }

    /// Blocks until there are bytes. `None` is the end.
    pub fn next_chunk(&mut self) -> Result<Option<BString>> {
        loop {
            if let Some(file) = &self.local {
                let read = read_local(file, &mut self.position.next, self.stream);
                return read
                    .map_err(|cause| crate::Error::system(&format!("read {}", self.path), cause));
            }
            let answer = self.ahead.read(&self.client, &self.position).wait();
            match self.ahead.advance(&mut self.position, answer) {
                Ok(OutputProgress::Bytes(_, bytes)) => return Ok(Some(bytes)),
                Ok(OutputProgress::More) => {}
                Ok(OutputProgress::End) => return Ok(None),
                Err(error) if error.is(FaultKind::HostAway) => self.handle_host_away()?,
                Err(error) => return Err(error),
            }
        }
    }

    fn handle_host_away(&mut self) -> Result<()> {
        let job = self.client.job(self.position.next.job).wait()?;
        if self.host.is_none() && self.position.skip_to(job.info.attempt) {
            return Ok(());
        }
        let mut members = job
            .attempts
            .iter()
            .filter(|it| Some(it.number) == self.position.next.attempt)
            .flat_map(|it| &it.members);
        let has_left =
            members.any(|it| Some(it.id) == self.position.next.member && it.reason.is_some());
        if self.position.next.wait && !job.info.state.has_ended() && !has_left {
            std::thread::sleep(HOST_AWAY_PAUSE);
            return Ok(());
        }
        match self.find_elsewhere(&job)? {
            LogSource::File(file) => self.local = Some(file),
            LogSource::Worker(position) => self.position = position,
        }
        Ok(())
    }
}

/// Reads the next chunk from a file on this machine, as a worker would, and moves the cursor past it.
fn read_local(file: &File, next: &mut ReadOutput, stream: Stream) -> io::Result<Option<BString>> {
    let offset = next.cursor[stream as usize].get_or_insert(0);
    if let Some(tail) = next.tail {
        *offset = file.metadata()?.len().saturating_sub(tail.into()).max(*offset);
    }
    let mut bytes = vec![0; CHUNK_BYTES];
    let length = file.read_at(&mut bytes, *offset)?;
    bytes.truncate(length);
    *offset += length as u64;
    Ok((length > 0).then(|| bytes.into()))
}

/// Where a member's streams go. `None` for those who may not see the job's options.
pub fn member_output(job: &JobDetail, member: &MemberInfo) -> Option<[Destination; 2]> {
    let info = &job.info;
    let paths = ElementPaths {
        spec: job.spec.as_ref()?,
        user: &info.user,
        job: info.id,
        index: info.index.unwrap_or(0),
        host: &member.host,
    };
    Some(paths.streams_of(member.output_owner()))
}

/// Opens a job's output on this machine. The path is the job's choice, so it may name a pipe or a
/// device that would never end, or a file that the job's owner could not read but an administrator
/// would print. Both are refused.
fn open_plain_file(path: &[u8], owner: &str) -> io::Result<File> {
    // The path is the job's choice, and merely opening a device can act on it. So the file is only
    // located until it has been checked.
    let located = OFlags::PATH | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(OsStr::from_bytes(path), located, Mode::empty())?);
    let found = file.metadata()?;
    let is_owners = || {
        User::from_name(owner).is_ok_and(|it| it.is_some_and(|it| it.uid.as_raw() == found.uid()))
    };
    match found.is_file() {
        true if owner == user_name() || is_owners() => {
            File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))
        }
        true => Err(io::Error::other(format!("it does not belong to {owner}"))),
        false => Err(io::Error::other("it is not a plain file")),
    }
}

#[cfg(test)]
mod tests {
    use xce_model::JobId;

    use super::*;

    const JOB: JobRef = JobRef { job: JobId(1), index: None };

    fn output(attempt: u32, bytes: &str, end: bool) -> Option<OutputChunk> {
        Some(OutputChunk { attempt, stream: Stream::Stdout, offset: 0, bytes: bytes.into(), end })
    }

    #[test]
    fn a_file_carries_on_into_the_next_attempt_and_a_spool_starts_anew() {
        for (mut position, cursor) in [
            (OutputPosition::in_file(JOB, Stream::Stdout, true), [Some(3), None]),
            (OutputPosition::in_spool(JOB, [true, false]), [Some(0), None]),
        ] {
            let step = position.advance(output(1, "abc", false));
            assert_eq!(step, OutputProgress::Bytes(Stream::Stdout, "abc".into()));
            assert_eq!(position.advance(output(1, "", true)), OutputProgress::More);
            assert_eq!((position.next.attempt, position.next.cursor), (Some(2), cursor));
            assert_eq!(position.advance(None), OutputProgress::End);
        }
    }

    #[test]
    fn without_following_it_ends_with_what_there_is() {
        let mut position = OutputPosition::in_file(JOB, Stream::Stdout, false);
        assert_eq!(position.advance(output(1, "", false)), OutputProgress::End);
    }

    #[test]
    fn the_tail_of_a_local_file_is_read_without_its_start() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml");
        let (file, whole) = (File::open(path).unwrap(), std::fs::read(path).unwrap());
        for (tail, expected) in [(10, &whole[whole.len() - 10..]), (u32::MAX, &whole[..])] {
            let start = OutputPosition::in_file(JOB, Stream::Stderr, false).next;
            let mut next = ReadOutput { tail: Some(tail), ..start };
            assert_eq!(
                read_local(&file, &mut next, Stream::Stderr).unwrap(),
                Some(expected.into())
            );
            assert_eq!(read_local(&file, &mut next, Stream::Stderr).unwrap(), None);
        }
    }
}
