//! A helper's side of the exchange with its shepherd, whatever kind of function it calls.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, IoSliceMut, Read, Seek, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};

use bstr::{BString, ByteSlice};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use xce_model::Timestamp;
use xce_model::job::FinishedCall;
use xce_protocol::codec;

use crate::{CallAnswer, CallRequest, NEW_JOB, RUN_BYTES, RUN_TIME};

/// What a helper calls.
pub trait Callee {
    /// Gets ready for a run. The error says why the function cannot be loaded.
    fn load(&mut self, request: &CallRequest) -> Result<(), String>;

    /// Gives the call's code and result, or the length of a result that is over the limit.
    fn call(&mut self, call: Call) -> Result<(u8, BString), usize>;
}

pub struct Call<'a> {
    pub request: &'a CallRequest,
    pub index: u32,
    pub attempt: u32,
}

pub struct Server {
    link: OwnedFd,
}

impl Server {
    /// Takes the link to the shepherd from standard input.
    pub fn new() -> io::Result<Self> {
        Ok(Self { link: io::stdin().as_fd().try_clone_to_owned()? })
    }

    /// Puts the link back on standard input, for a program that replaces this one.
    pub fn hand_over(&self) -> io::Result<()> {
        Ok(rustix::stdio::dup2_stdin(&self.link)?)
    }

    /// Waits for a run without taking it, and says whether it is of another job than the last. Gives
    /// `None` once the shepherd is gone.
    pub fn wait(&self) -> io::Result<Option<bool>> {
        let mut byte = [0];
        let peek = || rustix::net::recv(&self.link, &mut byte, RecvFlags::PEEK);
        let (count, _) = rustix::io::retry_on_intr(peek)?;
        Ok((count == 1).then_some(byte == [NEW_JOB]))
    }

    /// Makes the calls of the next run.
    pub fn run(&self, callee: &mut impl Callee) -> io::Result<()> {
        let [input, output, errors, call_file, tickets] = receive(&self.link)?;
        rustix::stdio::dup2_stdin(input)?;
        rustix::stdio::dup2_stdout(output)?;
        rustix::stdio::dup2_stderr(errors)?;
        make_calls(callee, call_file.into(), &tickets)?;
        rustix::io::write(&self.link, &[0])?;
        Ok(())
    }
}

/// The descriptors for the next run.
fn receive(link: &OwnedFd) -> io::Result<[OwnedFd; 5]> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(5))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::io::retry_on_intr(|| {
        let flags = RecvFlags::CMSG_CLOEXEC;
        rustix::net::recvmsg(link, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)
    })?;
    match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(descriptors)) => {
            let too_few = |_| io::Error::other("there are too many open files");
            Vec::from_iter(descriptors).try_into().map_err(too_few)
        }
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

fn make_calls(callee: &mut impl Callee, mut call_file: File, tickets: &OwnedFd) -> io::Result<()> {
    let mut bytes = Vec::new();
    call_file.rewind()?;
    call_file.read_to_end(&mut bytes)?;
    let request: CallRequest = codec::decode(&bytes).map_err(io::Error::other)?;
    request.variables.iter().for_each(|entry| replace_variable(entry));
    if let Err(why) = callee.load(&request) {
        return call_file.write_all(&CallAnswer::CannotLoad(why).to_bytes());
    }

    let (began, mut written, mut cpu_time) = (Instant::now(), 0, usage().0);
    for (position, &index) in request.indexes.iter().enumerate() {
        let take_ticket = || rustix::net::recv(tickets, &mut [0], RecvFlags::DONTWAIT);
        let has_room = || written < RUN_BYTES && began.elapsed() < RUN_TIME;
        if position > 0 && !(has_room() && take_ticket() == Ok((1, 1))) {
            break;
        }
        let attempt = if position == 0 { request.attempt } else { 1 };
        let answer = measure(callee, Call { request: &request, index, attempt }, &mut cpu_time);
        let bytes = answer.to_bytes();
        call_file.write_all(&bytes)?;
        written += bytes.len();
        if !matches!(answer, CallAnswer::Returned { .. }) {
            break;
        }
    }
    Ok(())
}

fn measure(callee: &mut impl Callee, call: Call, cpu_time_so_far: &mut Duration) -> CallAnswer {
    let (index, began) = (call.index, Instant::now());
    let (code, result) = match callee.call(call) {
        Ok(returned) => returned,
        Err(length) => return CallAnswer::Overflowed(length),
    };
    let run_time = began.elapsed();
    let (total, peak_mem) = usage();
    let cpu_time = total.saturating_sub(std::mem::replace(cpu_time_so_far, total));
    let call = FinishedCall { index, code, ended_at: Timestamp::now(), run_time, cpu_time, result };
    CallAnswer::Returned { call, peak_mem }
}

fn replace_variable(entry: &[u8]) {
    let Some((name, value)) = entry.split_once_str("=") else { return };
    let (name, value) = (OsStr::from_bytes(name), OsStr::from_bytes(value));
    if std::env::var_os(name).is_some_and(|old| old != value) {
        // SAFETY: the library may have threads. But replacing a variable only swaps one pointer,
        // and neither moves the list nor frees the old value.
        unsafe { std::env::set_var(name, value) };
    }
}

/// The process's CPU time, and its peak of resident bytes.
fn usage() -> (Duration, u64) {
    // SAFETY: all of its fields are integers, and the call only writes to it.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    xce_system::time_and_peak(&usage)
}
