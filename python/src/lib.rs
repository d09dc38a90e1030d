//! `xce._native`: the Rust client and a helper's loop, for the Python package around them.
//!
//! Answers cross as the JSON of `xcectl --json`, and bytes as bytes. `python/xce/_native.pyi` has the
//! types. Whatever waits does so without the GIL, and runs Python's signal handlers meanwhile.

mod client;
mod error;
mod helper;
mod spec;
mod streams;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use super::client::{Connection, Verb};
    #[pymodule_export]
    use super::helper::Helper;
    #[pymodule_export]
    use super::spec::{Environment, Spec};
    #[pymodule_export]
    use super::streams::{Stream, Watch};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const MOST_DEPENDENCIES: usize = xce_model::limits::JOBS_PER_LIST;
}
