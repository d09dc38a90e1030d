//! Checking the job or element that a request names.

use xce_model::fault::{Fault, FaultKind};
use xce_model::{JobRef, invalid};

use super::elements::ElementResults;

pub fn no_such_job(target: JobRef) -> Fault {
    FaultKind::NotFound.because(format!("there is no job {target}"))
}

pub fn check_element(results: &ElementResults, target: JobRef) -> Result<(), Fault> {
    match target.index {
        Some(index) if !results.is_array() || results.status(index).is_none() => {
            Err(no_such_job(target))
        }
        _ => Ok(()),
    }
}

/// The index that a request for a single element means.
pub fn one_element(results: &ElementResults, target: JobRef) -> Result<u32, Fault> {
    match target.index {
        None if results.is_array() => {
            Err(invalid!("job {target} is an array; name one element, as in {target}_1").into())
        }
        index => Ok(index.unwrap_or(0)),
    }
}
