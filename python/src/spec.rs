//! What a submission is made of.

use std::ffi::OsString;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use xce_model::job::{JobOption, JobScript, JobSpec, OptionSyntax, Options};
use xce_model::json::parse_options;
use xce_model::{Invalid, invalid};

use crate::error::exception;

/// An option's value as the command line would have it, or else as JSON.
#[derive(FromPyObject)]
pub enum OptionValue {
    Written(PyBackedBytes),
    Json(String),
}

pub type GivenOptions = Vec<(String, OptionValue)>;

pub fn parse(given: GivenOptions) -> Result<Options, Invalid> {
    let mut options = Options::default();
    for (name, value) in given {
        let syntax = OptionSyntax::find(&name)?;
        match value {
            OptionValue::Written(bytes) => options.add(syntax.parse(Some(&bytes))?)?,
            OptionValue::Json(text) => {
                let value = serde_json::from_str(&text).map_err(|why| invalid!("{name}: {why}"))?;
                options.extend(parse_options(syntax, &value)?);
            }
        }
    }
    Ok(options)
}

#[pyclass(frozen, module = "xce._native")]
pub struct Spec(pub JobSpec);

#[pymethods]
impl Spec {
    /// With a script, the first word of `command` is the script's name.
    #[new]
    #[pyo3(signature = (command, script=None, is_helper=false))]
    fn new(command: Vec<PyBackedBytes>, script: Option<&[u8]>, is_helper: bool) -> PyResult<Self> {
        let name = command.first().map(xce_model::text::printable).unwrap_or_default();
        let job = match script {
            Some(text) => JobScript::read(&name, text).and_then(|it| JobSpec::script(it, command)),
            None => JobSpec::command(command),
        };
        let mut job = job.map_err(exception)?;
        if is_helper {
            job.options.set(JobOption::OwnHelper);
        }
        Ok(Self(job))
    }

    #[pyo3(signature = (options, inputs=None))]
    fn amended(&self, options: GivenOptions, inputs: Option<Vec<PyBackedBytes>>) -> PyResult<Self> {
        let mut job = self.0.clone();
        job.options.amend(&parse(options).map_err(exception)?);
        if let Some(inputs) = inputs {
            job.options.set_inputs(inputs).map_err(exception)?;
        }
        Ok(Self(job))
    }
}

/// This process's variables, umask and limits, as they were when the object was made.
#[pyclass(frozen, module = "xce._native")]
pub struct Environment {
    pub captured: xce_model::job::Environment,
    variables: Vec<(OsString, OsString)>,
}

#[pymethods]
impl Environment {
    #[new]
    fn new() -> Self {
        Self {
            captured: xce_system::capture_environment(),
            variables: std::env::vars_os().collect(),
        }
    }

    fn is_current(&self) -> bool {
        Vec::from_iter(std::env::vars_os()) == self.variables
    }
}
