//! The vocabulary that every part of XCE shares: ids, job options, messages and their framing,
//! access files, and TLS links.
//!
//! Values travel and are stored as bincode, which has no schema. So enums only grow at the end,
//! fields are never reordered, and golden-byte tests pin the result.

pub mod cluster;
pub mod codec;
pub mod gauges;
pub mod host;
pub mod ids;
pub mod indexes;
pub mod job;
pub mod limits;
pub mod message;
pub mod net;
pub mod provision;
pub mod schedule;
pub mod settings;
pub mod signal;
pub mod system;
pub mod text;
pub mod time;
pub mod units;
pub mod users;

pub use bstr::{BStr, BString};
pub use ids::{AttemptId, JobId, JobRef};
pub use indexes::IndexSet;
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
