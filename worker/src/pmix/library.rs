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
pub const NOT_FOUND: Status = -46;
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
/// Hands the library the bytes of a fence or of one rank, and the function that frees them.
pub type DataReady = unsafe extern "C" fn(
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
    DataReady,
    Opaque,
) -> Status;
type FetchData = unsafe extern "C" fn(*const Process, Opaque, usize, DataReady, Opaque) -> Status;
type JobControl = extern "C" fn(Opaque, Opaque, usize, Opaque, usize, Opaque, Opaque) -> Status;

/// `pmix_server_module_t`. The library refuses the requests whose callbacks are null.
#[repr(C)]
pub struct Callbacks {
    client_connected: ClientEvent,
    client_finalized: usize,
    abort: Abort,
    fence: Fence,
    fetch_data: FetchData,
    before_job_control: [usize; 14],
    job_control: JobControl,
    /// Room for the callbacks of any later release.
    later: [usize; 64],
}

impl Callbacks {
    pub const fn new(
        client_connected: ClientEvent,
        abort: Abort,
        fence: Fence,
        fetch_data: FetchData,
    ) -> Self {
        Self {
            client_connected,
            client_finalized: 0,
            abort,
            fence,
            fetch_data,
            before_job_control: [0; 14],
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

/// # Safety
/// There must be that many bytes for as long as the result is used, or the pointer must be null.
pub unsafe fn borrowed<'a>(bytes: *const u8, length: usize) -> &'a [u8] {
    // SAFETY: the caller vouches for the bytes.
    unsafe { std::ptr::slice_from_raw_parts(bytes, length).as_ref() }.unwrap_or_default()
}

/// The library's wait for the bytes of a fence or of one rank.
pub struct DataWait {
    ready: DataReady,
    argument: usize,
}

impl DataWait {
    /// # Safety
    /// The library must have passed both to a callback, which must then return [`SUCCESS`].
    pub unsafe fn new(ready: DataReady, argument: Opaque) -> Self {
        Self { ready, argument: argument.expose_provenance() }
    }

    pub fn answer(self, bytes: Vec<u8>) {
        unsafe extern "C" fn release(bytes: Opaque) {
            // SAFETY: this is the box that `answer` has handed to the library.
            drop(unsafe { Box::from_raw(bytes.cast::<Vec<u8>>()) });
        }
        let (start, length) = (if bytes.is_empty() { null() } else { bytes.as_ptr() }, bytes.len());
        let argument = std::ptr::with_exposed_provenance_mut(self.argument);
        let owner = Box::into_raw(Box::new(bytes)).cast();
        // SAFETY: any thread may answer, and the bytes stay until the library releases them.
        unsafe { (self.ready)(SUCCESS, start, length, argument, Some(release), owner) };
    }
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

    /// The library's release, such as `4.2.2`.
    pub fn release(&self) -> Result<String> {
        // SAFETY: the type is that of pmix.h, and the function returns a static C string.
        let text = unsafe {
            CStr::from_ptr(self
                .function::<unsafe extern "C" fn() -> *const c_char>("PMIx_Get_version")?(
            ))
        };
        let mut words = text.to_str()?.split_whitespace();
        let release = words.find(|word| word.starts_with(|first: char| first.is_ascii_digit()));
        Ok(release.context("the PMIx library names no release")?.into())
    }

    /// Has the library's thread call `then` with what a local rank has published for other hosts. The
    /// library answers in turn, but keeps a request for a rank that has yet to publish until it has.
    pub fn request_data(
        &self,
        namespace: &str,
        rank: u32,
        then: impl FnOnce(&[u8]) + Send + 'static,
    ) -> Result<()> {
        type Then = Box<dyn FnOnce(&[u8]) + Send>;
        type Answer = unsafe extern "C" fn(Status, *const u8, usize, Opaque);
        type Request = unsafe extern "C" fn(*const Process, Answer, Opaque) -> Status;
        unsafe extern "C" fn answer(_: Status, bytes: *const u8, length: usize, then: Opaque) {
            // SAFETY: `request_data` has handed this box over, and the callback is called once.
            unsafe { Box::from_raw(then.cast::<Then>())(borrowed(bytes, length)) }
        }
        let process = Process { namespace: padded(namespace.as_bytes()), rank };
        let then = Box::into_raw(Box::new(Box::new(then) as Then)).cast();
        // SAFETY: the type is that of pmix_server.h, and the library copies the process.
        let status = unsafe {
            self.function::<Request>("PMIx_server_dmodex_request")?(&process, answer, then)
        };
        ensure!(status == SUCCESS, "{FILE} does not give a task's data (status {status})");
        Ok(())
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
