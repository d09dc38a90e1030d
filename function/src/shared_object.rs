//! The worker's own helper, which calls C functions in a shared object.

use std::ffi::{CString, OsStr, c_int};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use bstr::BString;
use libloading::os::unix::{Library, RTLD_NOW};
use xce_model::job::Function;
use xce_model::limits::FUNCTION_RESULT_BYTES;

use crate::{Call, CallRequest, Callee, NAME, Server};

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
    shared_input: *const u8,
    shared_input_length: usize,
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
    let server = Server::new()?;
    let mut callee = SharedObject { output: vec![0; FUNCTION_RESULT_BYTES], ..Default::default() };
    while server.wait()?.is_some() {
        server.run(&mut callee)?;
    }
    // Threads of the library may still be running its code.
    std::mem::forget(callee);
    Ok(())
}

/// One process serves one library. For another library, the shepherd starts another process.
#[derive(Default)]
struct SharedObject {
    library: Option<Library>,
    entry: Option<EntryPoint>,
    shared_input: Vec<u8>,
    output: Vec<u8>,
}

impl SharedObject {
    fn find(&mut self, function: &Function) -> Result<EntryPoint, libloading::Error> {
        let library = match self.library.take() {
            Some(loaded) => loaded,
            None => {
                // Without a slash, the loader would search the system's folders instead.
                let path = Path::new(".").join(OsStr::from_bytes(&function.library));
                let path: PathBuf = path.components().collect();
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
}

impl Callee for SharedObject {
    fn load(&mut self, request: &CallRequest) -> Result<(), String> {
        self.entry = Some(self.find(&request.function).map_err(|why| why.to_string())?);
        self.shared_input = terminated(&request.input);
        Ok(())
    }

    fn call(&mut self, Call { request, index, attempt }: Call) -> Result<(u8, BString), usize> {
        let entry = self.entry.expect("a run loads its function first");
        let own_input = request.inputs.get(&index).map(|input| terminated(input));
        let input = own_input.as_ref().unwrap_or(&self.shared_input);
        let mut frame = CallFrame {
            input: input.as_ptr(),
            input_length: input.len() - 1,
            output: self.output.as_mut_ptr(),
            output_capacity: self.output.len(),
            output_length: 0,
            job_id: request.job.0,
            index: if request.is_array { index.into() } else { -1 },
            attempt,
            shared_input: self.shared_input.as_ptr(),
            shared_input_length: self.shared_input.len() - 1,
        };
        // SAFETY: the buffers are as long as the frame says, and outlive the call. A null stream
        // stands for all of them.
        let status = unsafe {
            let status = entry(&mut frame);
            libc::fflush(std::ptr::null_mut());
            status
        };
        let result = self.output.get(..frame.output_length).ok_or(frame.output_length)?;
        Ok((u8::try_from(status).unwrap_or(u8::MAX), result.into()))
    }
}

/// An input ends in a NUL that its length does not count, so that C can use it as a string.
fn terminated(input: &[u8]) -> Vec<u8> {
    [input, b"\0"].concat()
}
