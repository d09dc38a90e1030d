//! The function process's own side: loading a library, and calling into it.

use std::ffi::{CString, OsStr, c_int};
use std::fs::File;
use std::io::{self, IoSliceMut, Read, Seek, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use bstr::ByteSlice;
use libloading::os::unix::{Library, RTLD_NOW};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use xce_model::Timestamp;
use xce_model::job::{FinishedCall, Function};
use xce_model::limits::FUNCTION_RESULT_BYTES;
use xce_protocol::codec;

use super::{CallAnswer, CallRequest, NAME, RUN_BYTES, RUN_TIME};

/// `xce_call` in `include/xce_function.h`.
#[repr(C)]
struct CallFrame {
    input: *const u8,
    input_length: usize,
    output: *mut u8,
    output_capacity: usize,
    output_length: usize,
    job_id: u64,
    index: i64,
    attempt: u32,
}

type EntryPoint = unsafe extern "C" fn(*mut CallFrame) -> c_int;

pub fn main() -> ExitCode {
    match serve() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "{NAME}: {error}");
            ExitCode::FAILURE
        }
    }
}

fn serve() -> io::Result<()> {
    rustix::thread::set_name(&CString::new(NAME)?)?;
    // Rust ignores SIGPIPE and catches the other two signals, which no C function would expect.
    for signal in [libc::SIGPIPE, libc::SIGSEGV, libc::SIGBUS] {
        // SAFETY: it installs no handler.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    let link = io::stdin().as_fd().try_clone_to_owned()?;
    // One process serves one library. For another library, the shepherd starts another process.
    let mut server = Server { library: None, output: vec![0; FUNCTION_RESULT_BYTES] };
    while let Some([input, output, errors, call_file, tickets]) = receive(&link)? {
        rustix::stdio::dup2_stdin(input)?;
        rustix::stdio::dup2_stdout(output)?;
        rustix::stdio::dup2_stderr(errors)?;
        server.run(call_file.into(), &tickets)?;
        rustix::io::write(&link, &[0])?;
    }
    // Threads of the library may still be running its code.
    std::mem::forget(server);
    Ok(())
}

/// The descriptors for the next run, or `None` once the shepherd is gone.
fn receive(link: &OwnedFd) -> io::Result<Option<[OwnedFd; 5]>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(5))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::io::retry_on_intr(|| {
        let flags = RecvFlags::CMSG_CLOEXEC;
        rustix::net::recvmsg(link, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)
    })?;
    match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(descriptors)) => {
            let too_few = |_| io::Error::other("there are too many open files");
            Vec::from_iter(descriptors).try_into().map(Some).map_err(too_few)
        }
        _ => Ok(None),
    }
}

struct Server {
    library: Option<Library>,
    output: Vec<u8>,
}

impl Server {
    fn run(&mut self, mut call_file: File, tickets: &OwnedFd) -> io::Result<()> {
        let mut bytes = Vec::new();
        call_file.rewind()?;
        call_file.read_to_end(&mut bytes)?;
        let mut request: CallRequest = codec::decode(&bytes).map_err(io::Error::other)?;
        request.variables.iter().for_each(|entry| replace_variable(entry));
        let entry = match self.find(&request.function) {
            Ok(entry) => entry,
            Err(why) => {
                return call_file.write_all(&CallAnswer::CannotLoad(why.to_string()).to_bytes());
            }
        };
        // The input ends in a NUL that its length does not count, so that C can use it as a string.
        request.input.push(0);

        let (began, mut written, mut cpu_time) = (Instant::now(), 0, usage().0);
        for (position, &index) in request.indexes.iter().enumerate() {
            let take_ticket = || rustix::net::recv(tickets, &mut [0], RecvFlags::DONTWAIT);
            let has_room = || written < RUN_BYTES && began.elapsed() < RUN_TIME;
            if position > 0 && !(has_room() && take_ticket() == Ok((1, 1))) {
                break;
            }
            let attempt = if position == 0 { request.attempt } else { 1 };
            let answer = self.call(entry, &request, (index, attempt), &mut cpu_time);
            let bytes = answer.to_bytes();
            call_file.write_all(&bytes)?;
            written += bytes.len();
            if !matches!(answer, CallAnswer::Returned { .. }) {
                break;
            }
        }
        Ok(())
    }

    fn find(&mut self, function: &Function) -> Result<EntryPoint, libloading::Error> {
        let library = match self.library.take() {
            Some(loaded) => loaded,
            None => {
                // Without a slash, the loader would search the system's folders instead.
                let path = Path::new(".").join(OsStr::from_bytes(&function.library));
                let path: std::path::PathBuf = path.components().collect();
                // SAFETY: running the library's code is what this process is for. It is the job's
                // owner's, and whatever the library does to it ends with it.
                unsafe { Library::open(Some(path), RTLD_NOW) }?
            }
        };
        // SAFETY: calling the library is what this process is for. The header gives the type, and
        // the library is never unloaded.
        unsafe {
            self.library.insert(library).get::<EntryPoint>(&function.symbol).map(|symbol| *symbol)
        }
    }

    fn call(
        &mut self,
        entry: EntryPoint,
        request: &CallRequest,
        (index, attempt): (u32, u32),
        cpu_time_so_far: &mut Duration,
    ) -> CallAnswer {
        let mut frame = CallFrame {
            input: request.input.as_ptr(),
            input_length: request.input.len() - 1,
            output: self.output.as_mut_ptr(),
            output_capacity: self.output.len(),
            output_length: 0,
            job_id: request.job.0,
            index: if request.is_array { index.into() } else { -1 },
            attempt,
        };
        let began = Instant::now();
        // SAFETY: both buffers are as long as the frame says, and outlive the call. A null stream
        // stands for all of them.
        let status = unsafe {
            let status = entry(&mut frame);
            libc::fflush(std::ptr::null_mut());
            status
        };
        let run_time = began.elapsed();
        let Some(result) = self.output.get(..frame.output_length) else {
            return CallAnswer::Overflowed(frame.output_length);
        };
        let (total, peak_mem) = usage();
        let cpu_time = total.saturating_sub(std::mem::replace(cpu_time_so_far, total));
        let (code, ended_at) = (u8::try_from(status).unwrap_or(u8::MAX), Timestamp::now());
        let call =
            FinishedCall { index, code, ended_at, run_time, cpu_time, result: result.into() };
        CallAnswer::Returned { call, peak_mem }
    }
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
    crate::processes::time_and_peak(&usage)
}
