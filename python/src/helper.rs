//! An interpreter as the helper process of function tasks.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use xce_function::{Call, CallRequest, Callee, Server};
use xce_model::BString;
use xce_model::limits::FUNCTION_RESULT_BYTES;

use crate::streams::call_row;

#[pyclass(frozen, module = "xce._native")]
pub struct Helper(Server);

#[pymethods]
impl Helper {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(Server::new()?))
    }

    fn wait(&self, py: Python) -> PyResult<Option<bool>> {
        Ok(py.detach(|| self.0.wait())?)
    }

    fn hand_over(&self) -> PyResult<()> {
        Ok(self.0.hand_over()?)
    }

    /// Makes a run's calls. `load` gets the job's input, XCE's variables and some results of the job's
    /// dependencies. It gives the function that gets each element's input.
    fn run(&self, load: Bound<PyAny>) -> PyResult<()> {
        Ok(self.0.run(&mut Interpreter { load, function: None })?)
    }
}

struct Interpreter<'py> {
    load: Bound<'py, PyAny>,
    function: Option<Bound<'py, PyAny>>,
}

impl Callee for Interpreter<'_> {
    fn load(&mut self, request: &CallRequest) -> Result<(), String> {
        let variables = Vec::from_iter(request.variables.iter().map(|it| OsStr::from_bytes(it)));
        let py = self.load.py();
        let rows = request
            .dependency_results
            .iter()
            .map(|(job, call)| Ok((job.0, call_row(py, call.clone())?)));
        let loaded = rows
            .collect::<PyResult<Vec<_>>>()
            .and_then(|rows| self.load.call1((request.input.as_slice(), variables, rows)));
        self.function = Some(loaded.map_err(|error| error.value(py).to_string())?);
        Ok(())
    }

    fn call(&mut self, Call { request, index, .. }: Call) -> Result<(u8, BString), usize> {
        let function = self.function.as_ref().expect("a run loads its function first");
        let input = request.inputs.get(&index).map_or(&[][..], |input| input);
        let returned = function.call1((input,)).and_then(|it| it.extract::<(u8, PyBackedBytes)>());
        match returned {
            Ok((_, bytes)) if bytes.len() > FUNCTION_RESULT_BYTES => Err(bytes.len()),
            Ok((code, bytes)) => Ok((code, bytes[..].into())),
            // The function catches all that a call raises, so the interpreter itself is broken.
            Err(error) => {
                error.print(function.py());
                std::process::exit(1)
            }
        }
    }
}
