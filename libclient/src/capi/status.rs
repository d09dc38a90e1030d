//! Status codes, each thread's last error, and the guard that stops panics at the boundary.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use xce_model::Invalid;
use xce_model::fault::FaultKind;
use xce_model::text::printable;

use super::strings::c_string;
use crate::Error;

/// How a call went. The numbers never change, and more may be added.
#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum xce_status {
    XCE_OK = 0,
    /// A required pointer was NULL.
    XCE_NULL_ARGUMENT = 1,
    /// An argument is malformed, or past a limit.
    XCE_INVALID = 2,
    /// The time given to a wait ran out. The job goes on.
    XCE_TIMEOUT = 3,
    /// The access file is missing or damaged, or is not for this cluster.
    XCE_BAD_ACCESS = 4,
    /// No controller answered in time. Nothing was changed.
    XCE_UNREACHABLE = 5,
    /// A change was sent, and then the controller was lost. It may or may not have been made.
    XCE_OUTCOME_UNKNOWN = 6,
    /// The caller has no right to do this.
    XCE_DENIED = 7,
    /// There is no such job, host, queue or output.
    XCE_NOT_FOUND = 8,
    /// The request does not fit the present state of a job, a queue or a key. Nothing was changed.
    XCE_CONFLICT = 9,
    /// The job cannot start at once, which the option "now" or a dry run asked about.
    XCE_CANNOT_START = 10,
    /// The worker that has the output is not connected.
    XCE_HOST_AWAY = 11,
    /// The controller and this library do not understand each other.
    XCE_UNSUPPORTED = 12,
    /// This process lacks something, such as a thread or a descriptor.
    XCE_SYSTEM = 13,
    /// The controller, a worker or this library failed.
    XCE_INTERNAL = 14,
    /// The controller's disk is full. Nothing was changed.
    XCE_NO_SPACE = 15,
}

pub(super) struct CError(pub xce_status, pub String);

pub(super) type CResult<T = ()> = Result<T, CError>;

impl From<Error> for CError {
    fn from(error: Error) -> Self {
        use xce_status::*;
        let status = match &error {
            Error::Invalid(_) => XCE_INVALID,
            Error::Access(_) => XCE_BAD_ACCESS,
            Error::Unreachable(_) => XCE_UNREACHABLE,
            Error::OutcomeUnknown(_) | Error::Partial { .. } => XCE_OUTCOME_UNKNOWN,
            Error::Protocol(_) => XCE_UNSUPPORTED,
            Error::System(_) => XCE_SYSTEM,
            Error::Refused(fault) => match fault.kind {
                FaultKind::Invalid => XCE_INVALID,
                FaultKind::Denied => XCE_DENIED,
                FaultKind::NotFound => XCE_NOT_FOUND,
                FaultKind::Conflict => XCE_CONFLICT,
                FaultKind::Unsupported => XCE_UNSUPPORTED,
                FaultKind::Again => XCE_UNREACHABLE,
                FaultKind::HostAway => XCE_HOST_AWAY,
                FaultKind::NoSpace => XCE_NO_SPACE,
                FaultKind::CannotStart => XCE_CANNOT_START,
                FaultKind::Withdrawn | FaultKind::Internal => XCE_INTERNAL,
            },
        };
        Self(status, error.to_string())
    }
}

impl From<Invalid> for CError {
    fn from(invalid: Invalid) -> Self {
        Error::from(invalid).into()
    }
}

thread_local! {
    static LAST_ERROR: RefCell<Option<CString>> = const { RefCell::new(None) };
}

/// Does a function's work, and turns a failure or a panic into a status and the last error.
pub(super) fn guard(work: impl FnOnce() -> CResult) -> xce_status {
    let panicked = |_| Err(CError(xce_status::XCE_INTERNAL, "libxceclient has a bug".into()));
    let Err(CError(status, text)) = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(panicked)
    else {
        return xce_status::XCE_OK;
    };
    // A call from an exit handler may come after the thread's storage has gone.
    let _ = LAST_ERROR.try_with(|last| last.replace(Some(c_string(printable(text)))));
    status
}

/// [`guard`], for a function that returns a handle or NULL.
pub(super) fn guard_new<T>(make: impl FnOnce() -> CResult<T>) -> Option<Box<T>> {
    let mut made = None;
    guard(|| {
        made = Some(Box::new(make()?));
        Ok(())
    });
    made
}

/// [`guard`], for a function that frees a handle.
pub(super) fn guard_free<T>(handle: Option<Box<T>>) {
    guard(|| {
        drop(handle);
        Ok(())
    });
}

/// Why this thread's last failed call failed, in words that are safe to print. The text is empty
/// before the first failure, is never NULL, and lasts until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn xce_last_error() -> *const c_char {
    let text = LAST_ERROR.try_with(|last| last.borrow().as_ref().map(|text| text.as_ptr()));
    text.ok().flatten().unwrap_or(c"".as_ptr())
}
