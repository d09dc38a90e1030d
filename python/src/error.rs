//! The client's errors as Python's exceptions, and waits that Ctrl-C ends.

use pyo3::import_exception;
use pyo3::prelude::*;
use xce_model::fault::FaultKind;
use xce_model::text::printable;

import_exception!(xce.errors, Error);
import_exception!(xce.errors, InvalidError);
import_exception!(xce.errors, DeniedError);
import_exception!(xce.errors, NotFoundError);
import_exception!(xce.errors, ConflictError);
import_exception!(xce.errors, CannotStartError);
import_exception!(xce.errors, UnreachableError);
import_exception!(xce.errors, OutcomeUnknownError);

pub fn exception(error: impl Into<xceclient::Error>) -> PyErr {
    use xceclient::Error::*;
    let error = error.into();
    let text = printable(error.to_string());
    match error {
        Invalid(_) => InvalidError::new_err(text),
        Access(_) | Unreachable(_) => UnreachableError::new_err(text),
        OutcomeUnknown(_) | Partial { .. } => OutcomeUnknownError::new_err(text),
        Refused(fault) => match fault.kind {
            FaultKind::Invalid => InvalidError::new_err(text),
            FaultKind::Denied => DeniedError::new_err(text),
            FaultKind::NotFound => NotFoundError::new_err(text),
            FaultKind::Conflict | FaultKind::HostAway => ConflictError::new_err(text),
            FaultKind::CannotStart => CannotStartError::new_err(text),
            _ => Error::new_err(text),
        },
        Protocol(_) | System(_) => Error::new_err(text),
    }
}

/// Runs the handlers of pending signals. What one raises is left for [`without_gil`] to find.
pub fn is_interrupted() -> bool {
    let has_raised = |py: Python| {
        PyErr::occurred(py) || py.check_signals().map_err(|raised| raised.restore(py)).is_err()
    };
    Python::try_attach(has_raised).unwrap_or(false)
}

/// Lets other threads run while `work` waits for the controller.
pub fn without_gil<T: Send>(
    py: Python,
    work: impl FnOnce() -> xceclient::Result<T> + Send,
) -> PyResult<T> {
    let result = py.detach(work);
    match PyErr::take(py) {
        Some(raised) => Err(raised),
        None => result.map_err(exception),
    }
}
