//! The few calls and types of libpmix that a launcher needs. They have kept their binary layout
//! since PMIx 2, so one build works with whichever library the host has.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::marker::PhantomData;
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, ensure};
use crossbeam_channel::Sender;
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW, Symbol};

const FILE: &str = "libpmix.so.2";

pub type Status = c_int;
pub const SUCCESS: Status = 0;
pub const NOT_SUPPORTED: Status = -47;
/// The call is complete, and its callback will not be called.
pub const DONE_AT_ONCE: Status = -157;
/// The rank that stands for all ranks of a namespace.
pub const ALL_RANKS: u32 = u32::MAX - 1;

/// `pmix_proc_t`.
#[repr(C)]
pub struct Process {
    namespace: [u8; 256],
    pub rank: u32,
}

/// `pmix_info_t`, which borrows its text.
#[repr(C)]
pub struct Info<'a> {
    key: [u8; 512],
    flags: u32,
    value: Value,
    text: PhantomData<&'a CStr>,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    number: u32,
    text: *const c_char,
    largest: [usize; 3],
}

fn padded<const N: usize>(text: &[u8]) -> [u8; N] {
    let (mut array, length) = ([0; N], text.len().min(N - 1));
    array[..length].copy_from_slice(&text[..length]);
    array
}

impl<'a> Info<'a> {
    fn new(key: &str, kind: u16, data: Data) -> Self {
        let value = Value { kind, data };
        Self { key: padded(key.as_bytes()), flags: 0, value, text: PhantomData }
    }

    pub fn flag(key: &str) -> Self {
        Self::new(key, 1, Data { flag: true })
    }

    pub fn text(key: &str, text: &'a CStr) -> Self {
        Self::new(key, 3, Data { text: text.as_ptr() })
    }

    pub fn number(key: &str, number: u32) -> Self {
        Self::new(key, 14, Data { number })
    }

    pub fn rank(key: &str, number: u32) -> Self {
        Self::new(key, 40, Data { number })
    }
}

/// A pointer that is only passed on, or ignored.
pub type Opaque = *mut c_void;
pub type FenceDone = unsafe extern "C" fn(
    Status,
    *const u8,
    usize,
    Opaque,
    Option<unsafe extern "C" fn(Opaque)>,
    Opaque,
);
type ClientEvent = unsafe extern "C" fn(*const Process, Opaque, Opaque, Opaque) -> Status;
type Abort = unsafe extern "C" fn(
    *const Process,
    Opaque,
    c_int,
    Opaque,
    Opaque,
    usize,
    Opaque,
    Opaque,
) -> Status;
type Fence = unsafe extern "C" fn(
    *const Process,
    usize,
    Opaque,
    usize,
    *const u8,
    usize,
    FenceDone,
    Opaque,
) -> Status;
type JobControl = extern "C" fn(Opaque, Opaque, usize, Opaque, usize, Opaque, Opaque) -> Status;

/// `pmix_server_module_t`. The library refuses the requests whose callbacks are null.
#[repr(C)]
pub struct Callbacks {
    client_connected: ClientEvent,
    client_finalized: usize,
    abort: Abort,
    fence: Fence,
    before_job_control: [usize; 15],
    job_control: JobControl,
    /// Room for the callbacks of any later release.
    later: [usize; 64],
}

impl Callbacks {
    pub const fn new(client_connected: ClientEvent, abort: Abort, fence: Fence) -> Self {
        Self {
            client_connected,
            client_finalized: 0,
            abort,
            fence,
            before_job_control: [0; 15],
            job_control: refuse_job_control,
            later: [0; 64],
        }
    }
}

/// The library itself removes the files that a rank has asked it to, such as shared memory, but only
/// if there is a callback for job control.
extern "C" fn refuse_job_control(
    _: Opaque,
    _: Opaque,
    _: usize,
    _: Opaque,
    _: usize,
    _: Opaque,
    _: Opaque,
) -> Status {
    NOT_SUPPORTED
}

type OperationDone = unsafe extern "C" fn(Status, Opaque);

/// Makes a call that reports its end to a callback, and waits for that.
fn complete(what: &str, call: impl FnOnce(OperationDone, Opaque) -> Status) -> Result<()> {
    unsafe extern "C" fn report(status: Status, sender: Opaque) {
        // SAFETY: `complete` has handed this box over, and the callback is called once.
        let _ = unsafe { Box::from_raw(sender.cast::<Sender<Status>>()) }.send(status);
    }
    let (sender, ended) = crossbeam_channel::bounded::<Status>(1);
    let status = match call(report, Box::into_raw(Box::new(sender)).cast()) {
        SUCCESS => ended.recv()?,
        other => other,
    };
    ensure!(matches!(status, SUCCESS | DONE_AT_ONCE), "{FILE} cannot {what} (status {status})");
    Ok(())
}

/// The library, running as a server.
pub struct PmixServer(Library);

impl PmixServer {
    pub fn start(callbacks: &'static Callbacks, settings: &[Info]) -> Result<Self> {
        type Init = unsafe extern "C" fn(*const Callbacks, *const Info, usize) -> Status;
        // SAFETY: loading runs only the library's own initialisers. Its plugins need its symbols.
        let library = unsafe { Library::open(Some(FILE), RTLD_NOW | RTLD_GLOBAL) };
        let server = Self(library.context("install the system's PMIx library, or use mpirun")?);
        // SAFETY: the type is that of pmix_server.h, and the library only reads the arguments.
        let status = unsafe {
            server.function::<Init>("PMIx_server_init")?(
                callbacks,
                settings.as_ptr(),
                settings.len(),
            )
        };
        ensure!(status == SUCCESS, "{FILE} cannot start (status {status})");
        Ok(server)
    }

    /// # Safety
    /// `F` must be the function's type.
    unsafe fn function<F>(&self, name: &str) -> Result<Symbol<F>> {
        // SAFETY: the caller vouches for the type.
        Ok(unsafe { self.0.get(name.as_bytes()) }?)
    }

    pub fn register_namespace(&self, name: &str, local_ranks: u32, facts: &[Info]) -> Result<()> {
        type Register = unsafe extern "C" fn(
            *const [u8; 256],
            c_int,
            *const Info,
            usize,
            OperationDone,
            Opaque,
        ) -> Status;
        // SAFETY: the type is that of pmix_server.h.
        let register = unsafe { self.function::<Register>("PMIx_server_register_nspace") }?;
        let (name, count) = (padded(name.as_bytes()), c_int::try_from(local_ranks)?);
        // SAFETY: the arguments outlive the operation, which `complete` waits for.
        complete("register the tasks", |done, data| unsafe {
            register(&name, count, facts.as_ptr(), facts.len(), done, data)
        })
    }

    /// Lets a rank connect, which runs as this process's own user.
    pub fn register_rank(&self, namespace: &str, rank: u32) -> Result<()> {
        type Register = unsafe extern "C" fn(
            *const Process,
            libc::uid_t,
            libc::gid_t,
            *const c_void,
            OperationDone,
            Opaque,
        ) -> Status;
        // SAFETY: the type is that of pmix_server.h.
        let register = unsafe { self.function::<Register>("PMIx_server_register_client") }?;
        let process = Process { namespace: padded(namespace.as_bytes()), rank };
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        // SAFETY: the arguments outlive the operation, which `complete` waits for.
        complete("register a task", |done, data| unsafe {
            register(&process, uid, gid, null(), done, data)
        })
    }

    /// The variables that the library wants a rank to have, each as `NAME=value`.
    pub fn variables_for(&self, namespace: &str, rank: u32) -> Result<Vec<CString>> {
        type Setup = unsafe extern "C" fn(*const Process, *mut *mut *mut c_char) -> Status;
        let (process, mut list) =
            (Process { namespace: padded(namespace.as_bytes()), rank }, null_mut());
        // SAFETY: the type is that of pmix_server.h, and a null list is an empty one.
        let status =
            unsafe { self.function::<Setup>("PMIx_server_setup_fork")?(&process, &mut list) };
        ensure!(status == SUCCESS && !list.is_null(), "{FILE} names no port (status {status})");
        // SAFETY: the list holds C strings, and ends in null. It is never freed.
        let entries = (0..).map_while(|position| unsafe {
            list.add(position).read().as_ref().map(|entry| CStr::from_ptr(entry).to_owned())
        });
        Ok(entries.collect())
    }

    /// Removes what the ranks have left. Nothing may use the library afterwards.
    pub fn finalize(&self) {
        // SAFETY: the type is that of pmix_server.h.
        unsafe {
            if let Ok(finalize) =
                self.function::<unsafe extern "C" fn() -> Status>("PMIx_server_finalize")
            {
                finalize();
            }
        }
    }
}
