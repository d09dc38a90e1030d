//! The types that every part of XCE shares: ids, job options, resources, allocations, settings and
//! outcomes. Nothing here opens a socket or a file.

pub mod account;
pub mod allocations;
pub mod cluster;
pub mod event;
pub mod fault;
pub mod gpu;
pub mod host;
pub mod hostlist;
pub mod identity;
pub mod ids;
pub mod indexes;
pub mod job;
pub mod json;
pub mod limits;
pub mod load;
pub mod metrics;
mod name_list;
pub mod notify;
pub mod provision;
mod queue_limits;
pub mod resources;
pub mod scheduler_interface;
pub mod shape;
pub mod signal;
pub mod text;
pub mod time;
pub mod units;
pub mod user_policy;
pub mod worker_settings;

pub use bstr::{BStr, BString};
pub use ids::{AttemptId, JobId, JobRef};
pub use indexes::IndexSet;
pub use name_list::NameList;
pub use time::Timestamp;

/// A value that a user wrote and that cannot be used. The text says why, and what would do.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// Builds an [`Invalid`] from a format string.
#[macro_export]
macro_rules! invalid {
    ($($format:tt)*) => { $crate::Invalid(format!($($format)*)) };
}
