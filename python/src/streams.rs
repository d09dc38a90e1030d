//! Answers that come a piece at a time.

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use xce_model::job::{CallEnd, EndedCall};
use xce_model::text::printable;
use xce_model::{BString, JobId};
use xceclient::CallWatch;

use crate::error::{exception, without_gil};

type Pieces = dyn Iterator<Item = xceclient::Result<BString>> + Send + Sync;

/// The pages of a listing as JSON, or the chunks of a log.
#[pyclass(module = "xce._native")]
pub struct Stream(Box<Pieces>);

impl Stream {
    pub fn new(
        pieces: impl Iterator<Item = xceclient::Result<BString>> + Send + Sync + 'static,
    ) -> Self {
        Self(Box::new(pieces))
    }
}

#[pymethods]
impl Stream {
    fn __iter__(this: PyRef<Self>) -> PyRef<Self> {
        this
    }

    fn __next__<'py>(&mut self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyBytes>>> {
        let piece = without_gil(py, || self.0.next().transpose())?;
        Ok(piece.map(|bytes| PyBytes::new(py, &bytes)))
    }
}

/// A call's index, with the bytes that it returned or with the code and the text of a reason.
pub type CallRow = (u32, Py<PyAny>);

pub fn call_row(py: Python, call: EndedCall) -> PyResult<CallRow> {
    let outcome = match call.end {
        CallEnd::Returned { bytes, .. } => PyBytes::new(py, &bytes).into_any(),
        CallEnd::NoResult(reason) => {
            (reason.code, printable(reason.text)).into_pyobject(py)?.into_any()
        }
    };
    Ok((call.index, outcome.unbind()))
}

/// A job with its calls that have ended, or with the exception that ends its watch.
type WatchAnswer = (u64, Vec<CallRow>, Option<PyErr>);

#[pyclass(frozen, module = "xce._native")]
pub struct Watch(pub CallWatch);

#[pymethods]
impl Watch {
    fn add(&self, job: u64, indexes: Vec<u32>) {
        self.0.add(JobId(job), indexes.into_iter().collect());
    }

    fn next(&self, py: Python) -> PyResult<Option<WatchAnswer>> {
        Ok(match py.detach(|| self.0.next()) {
            Some((job, Ok(calls))) => {
                let rows: PyResult<_> = calls.into_iter().map(|call| call_row(py, call)).collect();
                Some((job.0, rows?, None))
            }
            Some((job, Err(error))) => Some((job.0, Vec::new(), Some(exception(error)))),
            None => None,
        })
    }

    fn close(&self) {
        self.0.close();
    }
}
